"""VRAM adds to RAM, decoding shares misses with the bus, and a second run starts warm. Answers are transformers'."""

import bisect
import contextlib
import os
import re
from pathlib import Path

import pytest
from support.feeding import backend_of, counts_of, fed
from support.gpus import COPY_SECONDS, LARGE, vram_for
from support.rewriting import as_fp8, as_mxfp8, edited_safetensors, with_weights
from support.tiny import TOKEN_IDS, assert_close

import hybridload
from hybridload._native import DecodingRates
from hybridload.architecture.decoder import record_decoder
from hybridload.backends import cpu_weights, cuda_weights
from hybridload.backends.gpu import open_gpu
from hybridload.loading.load import open_to_run
from hybridload.options import LoadOptions
from hybridload.planning.best_plan import plan_for

pytestmark = pytest.mark.slow
OPTIONS = {"device": "cuda", "context": 48, "threads": 1}
EXPERT = 3 * 64 * 256 * 2  # bytes
CHOICES = 4 * 2  # of a token, in all layers
# The seconds of a fetch, where the CPU takes one for an expert.
NEVER, HALF, ALWAYS = 0, 0.9, 1e-3


@pytest.fixture
def reference(tiny):
    return tiny("qwen3_moe", **LARGE)


def least_ram_without_disk(path, vram):
    parts = open_to_run(path, LoadOptions(**OPTIONS))[1]
    program = record_decoder(parts.spec, parts.table)
    with contextlib.closing(open_gpu("cuda")) as gpu:

        def is_enough(ram):
            try:
                return not plan_for(parts, program, LoadOptions(**OPTIONS, vram=vram, ram=ram), [gpu]).disk.total
            except hybridload.HybridLoadError:
                return False

        budgets = range(2**26, 2**30, 2**10)
        return budgets[bisect.bisect_left(budgets, True, key=is_enough)]


@pytest.fixture
def load(monkeypatch):
    measure = cuda_weights.measure_speeds

    def get(path, experts, *, fetch=NEVER, missing="shared", is_tight=False, spare_ram=0):
        def fixed(gpu, expert_layer):
            assert not fetch or measure(gpu, expert_layer).decoding.fetch > 0
            decoding = DecodingRates(fetch=fetch, on_cpu=1)
            times = {"copy": COPY_SECONDS[missing], "first_token": 1, "further_token": 1}
            return gpu.extension.Speeds(**times, overlaps=True, decoding=decoding)

        monkeypatch.setattr(cuda_weights, "measure_speeds", fixed)
        vram = vram_for(path, experts=experts, **OPTIONS)
        ram = least_ram_without_disk(path, vram) + spare_ram if is_tight else None
        return hybridload.load(path, vram=vram, ram=ram, **OPTIONS)

    return get


def fetched_and_returned(model):
    return backend_of(model).stages[-1]._gpu.native.moves()


def shift_the_routing(model):
    """Repeats a few tokens, each of which makes other experts hot."""
    for token_id in TOKEN_IDS[:3]:
        fed(model, [token_id] * 7, [1] * 7)


@pytest.mark.parametrize(("missing", "fetch"), [("shared", NEVER), ("streamed", HALF)])
def test_a_model_that_fits_in_vram_and_ram_together_never_reads_the_disk(reference, gpu, load, missing, fetch):
    with load(reference.gguf, 0.8, missing=missing, fetch=fetch, is_tight=True) as model:
        plan, before = model.plan, backend_of(model).expert_counts()
        assert plan.gpu.experts + plan.ram.experts == 32 * EXPERT
        assert plan.stages[0].cache_slots + plan.stages[1].gpu.exclusive == 32 > plan.stages[0].cache_slots
        assert plan.stages[1].gpu.lasting_slots < plan.stages[1].gpu.slots  # a prompt borrows some
        shift_the_routing(model)
        assert fetched_and_returned(model)[1] >= EXPERT
        assert_close(fed(model, TOKEN_IDS, [44, 1, 1, 1, 1]), reference.logits())
        counts = backend_of(model).expert_counts().since(before)
    assert counts.bytes_from_disk == 0 < counts.bytes_to_gpu


@pytest.mark.parametrize("form", ["fp8", "mxfp8", "transposed"])
def test_other_layouts_come_back_unchanged_or_else_stay_on_the_gpu(tiny, gpu, load, tmp_path, form):
    source = tiny("gpt_oss", num_hidden_layers=4, intermediate_size=256)
    path, expected = source.folder, source.logits
    if form == "fp8":
        as_fp8(source := tiny("qwen3_moe", num_hidden_layers=4, moe_intermediate_size=512), tmp_path, [32, 32])
        path, expected = tmp_path / "fp8", lambda: with_weights(source, tmp_path / "plain")
    if form == "mxfp8":  # whose scales lie in the cache too
        source = tiny("qwen3_moe", num_hidden_layers=4, moe_intermediate_size=512)
        path, expected = source.copy(tmp_path / "packed"), lambda: with_weights(source, tmp_path / "plain")
        with edited_safetensors(path) as tensors, edited_safetensors(source.copy(tmp_path / "plain")) as values:
            for name in [name for name in tensors if ".experts." in name]:
                stored, values[name] = as_mxfp8(tensors[name].float())
                tensors |= {name.removesuffix("weight") + ending: each for ending, each in stored.items()}
    with load(path, 0.9, missing="on the CPU", is_tight=True) as model:
        assert model.plan.stages[1].gpu.exclusive > 0
        before = backend_of(model).expert_counts()
        shift_the_routing(model)
        assert (fetched_and_returned(model)[1] > 0) == (form != "transposed")
        assert_close(fed(model, TOKEN_IDS, [48]), expected())
        assert backend_of(model).expert_counts().since(before).bytes_from_disk == 0


def test_beyond_the_two_together_the_rest_streams_from_disk(reference, gpu, load):
    with load(reference.gguf, 0.8, fetch=HALF, is_tight=True, spare_ram=-4 * EXPERT) as model:
        plan = model.plan
        assert plan.gpu.experts + plan.ram.experts + plan.disk.experts == 32 * EXPERT
        assert plan.stages[1].gpu.exclusive > 0
        shift_the_routing(model)
        assert_close(fed(model, TOKEN_IDS, [44, 1, 1, 1, 1]), reference.logits())
        assert fetched_and_returned(model)[0] == 0 < backend_of(model).expert_counts().disk_reads


def test_experts_that_only_the_gpu_had_are_read_again_once_the_file_is_touched(reference, gpu, load, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(reference.gguf.read_bytes())
    with load(path, 0.8, fetch=ALWAYS, is_tight=True) as model:
        fed(model, TOKEN_IDS, [1] * 3)
        os.utime(path)
        assert counts_of(model, TOKEN_IDS[::-1], [1] * 3).disk_reads > 0
        assert_close(fed(model, TOKEN_IDS, [40, 4, 1, 1, 1, 1]), reference.logits())


def test_weights_that_lie_on_the_gpu_for_good_take_no_ram(tiny, gpu):
    path = tiny("qwen3_moe", num_hidden_layers=8, moe_intermediate_size=256).gguf
    with hybridload.load(path, **OPTIONS) as model:
        assert counts_of(model, TOKEN_IDS, [9, 1]).ram_hits == 0
        mappings = re.findall(rf"{re.escape(str(path))}\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text())
        assert (model.plan.ram.experts, model.plan.gpu.experts) == (0, 64 * EXPERT)
        assert model.plan.stages[0].cache_slots < 64
    assert 0 < 1024 * sum(map(int, mappings)) < path.stat().st_size - 64 * EXPERT + 2**21  # a fault maps its neighbours


@pytest.mark.parametrize(
    ("rates", "shares"),
    [
        ({"fetch": 120, "on_cpu": 50}, [0, 0, 1, 1, 1, 2, 2, 2]),  # of 1 to 8 misses
        ({"fetch": 60, "on_cpu": 200}, [1, 2, 3, 3, 4, 5, 6, 6]),  # a slow CPU
        ({"fetch": 120, "on_cpu": 50, "from_ram": 50}, [0] * 8),  # it takes all of RAM's bandwidth
        ({"fetch": 120, "on_cpu": 50, "on_gpu": 10}, [0, 0, 0, 1, 1, 1, 2, 2]),
        ({"on_cpu": 50}, [0] * 8),  # nothing is pinned
    ],
)
def test_misses_are_shared_so_that_a_layer_ends_soonest(rates, shares):
    rates = DecodingRates(**rates)
    assert [rates.worth_fetching(misses, 8 - misses) for misses in range(1, 9)] == shares


@pytest.mark.parametrize("form", ["gguf", "folder"])
@pytest.mark.parametrize("size", [1, 4])
def test_decoding_fetches_some_misses_and_counts_each_use_once(reference, gpu, load, form, size):
    with load(getattr(reference, form), 0.6, fetch=HALF) as model:
        before = backend_of(model).expert_counts()
        assert_close(fed(model, TOKEN_IDS, [size] * (24 // size)), reference.logits()[:24])
        counts, (fetched, _) = backend_of(model).expert_counts().since(before), fetched_and_returned(model)
    assert 0 < fetched < counts.ram_hits
    assert counts.bytes_to_gpu >= fetched * EXPERT
    assert size > 1 or counts.gpu_hits + counts.ram_hits == 24 * CHOICES


def test_decoding_notices_a_cpu_that_is_slower_than_at_load(reference, emulator, load):
    """No CPU takes only a nanosecond."""
    with load(reference.gguf, 0.5, fetch=HALF) as model:
        gpu = backend_of(model).stages[-1]._gpu
        rates = DecodingRates(fetch=1.2e-9, on_cpu=1e-9)
        gpu.native.set_speeds(
            gpu.extension.Speeds(copy=1, first_token=1, further_token=1, overlaps=True, decoding=rates)
        )
        assert_close(fed(model, TOKEN_IDS, [1] * 12), reference.logits()[:12])
        assert 1.2 < gpu.native.speeds().decoding_factor <= 4
        assert fetched_and_returned(model)[0] > 0


def test_what_was_fetched_is_kept(reference, gpu, load):
    with load(reference.gguf, 0.5, fetch=ALWAYS) as model:
        first = counts_of(model, [9], [1])  # which shows how many slots to keep empty
        before = fetched_and_returned(model)[0]
        second = counts_of(model, [9], [1])
        fetched = fetched_and_returned(model)[0] - before
        third = counts_of(model, [9], [1])
    assert first.ram_hits == second.ram_hits >= fetched > 0
    assert third.gpu_hits >= second.gpu_hits + fetched


def test_past_a_pinning_quota_kernels_fetch_only_what_is_pinned(reference, emulator, load, monkeypatch, caplog):
    pin_cache = cuda_weights.GpuExperts.pin_cache

    def refused(experts):
        emulator.refuses_registering = True
        emulator.watch(experts.cpu.pinnable_pieces[1])
        pin_cache(experts)

    monkeypatch.setattr(cpu_weights, "_PINNED_PIECE", 1)
    monkeypatch.setattr(cpu_weights, "_TIMED_SLOTS", 16)  # of 32
    monkeypatch.setattr(cuda_weights.GpuExperts, "pin_cache", refused)
    with load(reference.gguf, 0.5, fetch=ALWAYS) as model:
        assert_close(fed(model, TOKEN_IDS, [1] * 12), reference.logits()[:12])
        assert fetched_and_returned(model)[0] > 0 == emulator.watched_bytes_read
    assert "CUDA pins only" in caplog.text


def test_swaps_in_both_directions_may_arrive_late(reference, emulator, load):
    with load(reference.gguf, 0.8, is_tight=True) as model:
        fed(model, [9] * 7, [1] * 7)
        emulator.late_queries = 5
        token_ids = [TOKEN_IDS[0]] * 12
        assert_close(fed(model, token_ids, [1] * 12), reference.logits(token_ids))
        assert fetched_and_returned(model)[1] > 0


def test_a_second_run_starts_with_the_hot_experts_on_the_gpu(reference, gpu, load):
    first_tokens = []
    for _ in range(2):
        with load(reference.gguf, 0.4, is_tight=True) as model:
            first_tokens.append(counts_of(model, [9], [1]))
            fed(model, [9] * 8, [1] * 8)
    assert first_tokens[0].gpu_hits < first_tokens[1].gpu_hits == CHOICES
