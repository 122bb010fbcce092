"""Experts that are read from disk on demand."""

import os
import shutil
import sys

import numpy as np
import pytest
from support.feeding import backend_of
from support.products import slot
from support.rewriting import as_fp8, edited_gguf
from support.streaming import PAGE, WIDE, assert_same_bits, load, load_short
from support.tiny import TOKEN_IDS

import hybridload
from hybridload import _native, system
from hybridload.errors import FormatError
from hybridload.planning.budgets import FREE_SHARE
from hybridload.utils import kernels


@pytest.mark.parametrize("share", [0.2, 0.7])
@pytest.mark.parametrize("form", ["folder", "gguf"])
@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe", "gpt_oss"])  # fused, one by one, and transposed
def test_a_budget_changes_no_bit(tiny, family, form, share):
    assert_same_bits(getattr(tiny(family, **WIDE), form), share + 0.2 * (family == "gpt_oss"))


def test_shards_scales_and_hybrids_stream_too(tiny, tmp_path):
    model = tiny("qwen3_moe", **WIDE)
    as_fp8(model, tmp_path, [32, 32])
    with edited_gguf(model.gguf, quantized := tmp_path / "quantized/model.gguf") as contents:
        for name in [name for name in contents.tensors if "_exps" in name]:
            contents.put(name, contents.values(name), "Q8_0")
    assert_same_bits(model.save(tmp_path / "shards", max_shard_size="70KB"), 0.5)
    assert_same_bits(tmp_path / "fp8", 0.5)
    assert_same_bits(model.folder, 0.5, experts=quantized)
    assert_same_bits(quantized, 0.5)


def test_streaming_starts_by_itself_and_weights_stay_readable(tiny, monkeypatch):
    reference = tiny("granitemoe", **WIDE)
    with load(reference.folder) as whole:
        # Room for about half of the experts. Python's own 64 MiB are in use already, and so are not among the free.
        free = int((whole.plan.ram.total - whole.plan.ram.experts // 2 - 2**26) / FREE_SHARE)
    monkeypatch.setattr(system, "available_memory", lambda: free)
    with load(reference.folder) as model:
        assert model.plan.disk.experts > 0
        stats = model.generate([5], max_new_tokens=30, ignore_eos=True).stats
        experts = model.checkpoint["blk.1.ffn_down_exps.weight"].numpy()
    assert stats.ram_hits + stats.disk_reads == 30 * 2 * 2  # tokens, layers, choices
    assert 1 <= stats.bytes_from_disk / (stats.disk_reads * 3 * 64 * 256 * 2) < 1.2
    (expected,) = (
        each for name, each in reference.reference.model.layers[1].named_parameters() if each.shape == (8, 64, 256)
    )
    np.testing.assert_array_equal(experts, expected.detach())


def test_experts_that_were_quantized_while_loading_must_fit(tiny):
    with pytest.raises(hybridload.HybridLoadError, match="streamed only from GGUF and safetensors"):
        load_short(tiny("granitemoe", **WIDE).folder, 0.5, quant="Q8_0")


@pytest.mark.parametrize("attempt", range(20))  # the reads finish in another order each time
def test_a_prompt_reads_each_expert_once_and_spares_what_decoding_needs(tiny, attempt):
    with load_short(tiny("granitemoe", **WIDE).folder, 0.65) as model:
        backend = backend_of(model)

        def reads(token_ids):
            before = backend.expert_counts()
            model.logits(token_ids)
            return backend.expert_counts().since(before).disk_reads

        assert sum(reads([9]) for _ in range(40)) == 2 * 2
        assert 2 * 4 < reads(TOKEN_IDS * 4) <= 2 * (8 - 2)  # more than the cache has room for
        assert reads([9]) == 0


@pytest.mark.posix
def test_a_short_read_names_the_file_and_the_model_recovers(tiny, tmp_path):
    reference = tiny("granitemoe", **WIDE)
    path = shutil.copy(reference.gguf, tmp_path / "experts.gguf")
    with load_short(reference.folder, 0.3, experts=path) as model:
        expected, contents = model.logits(TOKEN_IDS), path.read_bytes()
        os.truncate(path, len(contents) // 2 + 1)
        with pytest.raises(FormatError, match=r"experts\.gguf could not be read: it ends before byte") as failure:
            model.logits(TOKEN_IDS)
        assert failure.value.path == path
        path.write_bytes(contents)
        np.testing.assert_array_equal(model.logits(TOKEN_IDS), expected)


SIDE = 64
MATRIX_BYTES = 2 * SIDE * SIDE


def small_halves(size):
    """Bytes that are finite F16 values from any offset."""
    return np.random.default_rng(0).integers(0x20, 0x30, size, np.uint8)


def expert_runner(contents, starts, cache, file=None):
    """A function that runs one token through each expert, whose three matrices lie at its `starts`.

    With a `file`, the cache reads them from that instead of `contents`.
    """
    machine, gating = _native.Machine(kernels(), 1), _native.Gating(_native.Activation.silu, 1, 0)
    experts = [tuple(kernels().matrix("F16", contents[at:], SIDE, 0, 1, SIDE) for at in each) for each in starts]
    extents = [[[_native.Extent(file, at, MATRIX_BYTES)] for at in each] if file else [] for each in starts]
    layer = _native.Experts(machine, experts, [[], [], []], gating, cache, cache.add_expert_layer(extents))
    program = _native.Program()
    program.start_experts(slot(0, SIDE), layer, slot(SIDE, 1, heads=2), slot(SIDE + 2, SIDE), None)
    program.add(_native.Operation.FinishExperts())

    def run():
        rows = np.ones((len(starts), 2 * SIDE + 2), np.float32)
        rows[:, SIDE] = range(len(starts))
        program.run(machine, rows, [_native.Span(0, 0, len(rows), 0)])
        return rows[:, SIDE + 2 :]

    return run


def streamed_and_mapped(path, contents, starts, slots):
    """A cache, a function that runs the experts through it, and their results when they are in memory."""
    contents.tofile(path)
    cache = _native.ExpertCache(slots, 16 * PAGE)
    streamed = expert_runner(np.zeros_like(contents), starts, cache, _native.WeightFile(path))
    expected = expert_runner(contents, starts, _native.ExpertCache(0, 0))()
    assert expected.all()
    return cache, streamed, expected


@pytest.mark.posix
def test_a_failed_read_has_its_file_and_its_reason_as_fields(tmp_path):
    path = tmp_path / os.fsdecode(b"7 experts \xff")
    _, run, _ = streamed_and_mapped(path, small_halves(PAGE + MATRIX_BYTES), [[PAGE] * 3], slots=2)
    os.truncate(path, PAGE)
    with pytest.raises(_native.ReadError) as failure:
        run()
    assert (failure.value.path, failure.value.reason) == (path, f"it ends before byte {PAGE + MATRIX_BYTES}")


@pytest.mark.posix
def test_a_failed_read_is_not_remembered(tmp_path):
    path, contents = tmp_path / "experts", small_halves(16 * MATRIX_BYTES)
    cache, run, expected = streamed_and_mapped(path, contents, [[i * MATRIX_BYTES] * 3 for i in range(16)], slots=16)
    for _ in range(20):  # the reads finish in another order each time
        cache.invalidate()
        os.truncate(path, 0)
        with pytest.raises(_native.ReadError):
            run()
        contents.tofile(path)
        np.testing.assert_array_equal(run(), expected)


def test_extents_may_lie_anywhere_up_to_the_files_last_byte(tmp_path):
    contents = small_halves(10 * PAGE + 123)
    starts = [[1, 5001, 10001], [30000, 7, len(contents) - MATRIX_BYTES], [PAGE, PAGE, 0], [20000, 15000, 10000]]
    _, run, expected = streamed_and_mapped(tmp_path / "experts", contents, starts, slots=2)
    np.testing.assert_array_equal(run(), expected)


MEASURE = """
import sys, hybridload
model = hybridload.load(sys.argv[1], device="cpu", threads=2, context=256, ram=int(sys.argv[2]))
model.generate(list(range(3, 200)), max_new_tokens=20, ignore_eos=True)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_peak_memory_stays_within_the_budget(tiny, python, tmp_path):
    with edited_gguf(tiny("granitemoe").gguf, path := tmp_path / "large.gguf") as contents:
        contents.keys["granitemoe.feed_forward_length"] = width = 2**13
        contents.keys["granitemoe.expert_count"] = 32
        for name in list(contents.tensors):
            if "_exps" in name:
                contents.put(name, np.zeros((32, 64, width) if "down" in name else (32, width, 64)), "F16")
            elif "gate_inp" in name:
                contents.put(name, np.random.default_rng(0).standard_normal((32, 64)))
    with load_short(path, 0.2) as model:
        ram = model.plan.ram.total
    assert ram < path.stat().st_size
    assert 1024 * int(python("-c", MEASURE, path, ram, check=True).stdout) <= 1.1 * ram
