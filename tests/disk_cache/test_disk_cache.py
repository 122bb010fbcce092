"""Prompts are found on disk after a restart or an eviction, by the same model only, and with the same bits."""

import contextlib
import errno
import logging
import math
import os
import shutil
import signal
import tempfile
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from support.adapters import ATTENTION, adapted
from support.drafting import draft_of, fix_draft_length
from support.feeding import backend_of
from support.mtp import with_mtp
from support.serving import PATIENCE, serve_command, user, wait_until
from support.tiny import LONG_IDS, edit_json
from support.variety import LONGROPE

import hybridload
from hybridload import system
from hybridload.backends.interface import Output, Span
from hybridload.backends.kv_cache import Capacity
from hybridload.cli import main, reading
from hybridload.disk_cache import background_writer, cache_folder, disk_tier, weight_hashes
from hybridload.disk_cache.cache_folder import CacheFolder
from hybridload.disk_cache.weight_hashes import HashedFile
from hybridload.errors import BudgetError
from hybridload.formats.stored import MappedFile
from hybridload.planning import planner
from hybridload.utils import collector_paused

LONG = {"max_position_embeddings": 8192}
PROMPT, OTHER = LONG_IDS[:600], LONG_IDS[600:1300]
GREEDY = {"max_new_tokens": 4, "ignore_eos": True}


@pytest.fixture
def folder(tmp_path):
    return CacheFolder(tmp_path / "cache")


@pytest.fixture
def load(folder):
    def load(path, **options):
        return hybridload.load(path, **{"threads": 1, "device": "cpu", "cache_dir": folder.path.parent, **options})

    return load


@pytest.fixture
def cached(load):
    """Runs a prompt in a new model, and returns how many of its tokens were cached."""

    def cached(path, prompt=PROMPT, request=(), **options):
        with load(path, **options) as model:
            return model.generate([*prompt, 5], max_new_tokens=1, **dict(request)).stats.cached_tokens

    return cached


@pytest.fixture
def writes(monkeypatch):
    """Gets the secret and the data of each entry that is written."""
    written, write = [], cache_folder.write_encrypted

    def watched(stream, secret, pieces):
        write(stream, secret, pieces)
        written.append((secret, np.concatenate(pieces).tobytes()))

    monkeypatch.setattr(cache_folder, "write_encrypted", watched)
    return written


@pytest.fixture
def llama(tiny):
    return tiny(**LONG)


def outcome(model, prompt):
    """How many tokens were cached, and the reply's tokens with their exact log-probabilities."""
    reply = model.generate(prompt, logprobs=5, **GREEDY)
    return reply.stats.cached_tokens, (reply.token_ids, reply.logprobs)


KINDS_OF_STATE = pytest.mark.parametrize(
    ("family", "kv_type"),
    [
        ("llama", "F16"),
        ("llama", "Q8_0"),
        ("deepseek_v32", "F16"),  # latent and indexer keys
        ("qwen3_5", "F16"),  # recurrent
        ("gpt_oss", "F16"),  # a ring
        ("deepseek_v4", "Q8_0"),  # compressed entries
        ("qwen4_exp", "F16"),  # gathered keys
        pytest.param("deepseek_v41", "F16", marks=pytest.mark.slow),  # caches that layers share, and Engram's tokens
    ],
)


@KINDS_OF_STATE
def test_a_conversation_goes_on_after_a_restart_with_the_same_bits(tiny, load, family, kv_type):
    path = tiny(family, **LONG).folder
    with load(path, kv_type=kv_type) as model:
        longer = [*PROMPT, *model.generate(PROMPT, **GREEDY).token_ids, *OTHER[:9]]
    with load(path, kv_type=kv_type, cache_dir=None) as model:
        assert (expected := outcome(model, longer))[0] == 0
    with load(path, kv_type=kv_type, threads=2) as model:
        assert outcome(model, longer) == (len(PROMPT) + 3, expected[1])


def test_a_gpu_finds_its_own_entries_and_not_the_cpus(tiny, load, cached, gpu):
    assert_only_its_own_entries_are_found(tiny, load, cached, "cuda")


def test_two_gpus_find_their_own_entries(tiny, load, cached, emulated_cards):
    emulated_cards("plain", "plain")
    assert_only_its_own_entries_are_found(tiny, load, cached, "cuda:0,1")


def assert_only_its_own_entries_are_found(tiny, load, cached, device):
    path, prompt = tiny("qwen3_5", **LONG).folder, PROMPT[:20]
    cached(path, prompt)
    runs = []
    for _ in range(2):
        with load(path, device=device) as model:
            if not runs:
                first = model.generate(prompt, **GREEDY)
            runs.append(outcome(model, [*prompt, *first.token_ids[:3], 7]))
    (_, (_, from_memory)), (count, (_, from_disk)) = runs
    assert (first.stats.cached_tokens, count) == (0, len(prompt) + 3)
    assert from_disk[0].top == pytest.approx(from_memory[0].top, abs=1e-3)


@KINDS_OF_STATE
def test_a_copy_holds_nothing_of_what_its_memory_held_before(tiny, load, device, family, kv_type):
    """Whatever the page or ring held, its copy is the same. And that copy is all that later tokens need."""
    with load(tiny(family, **LONG).folder, device=device, kv_type=kv_type, cache_dir=None) as model:
        pipeline, pages = backend_of(model), np.zeros(model.plan.context // 256, np.int32)
        states, copies, logits = pipeline.states, [], []
        for stale in (OTHER[:16], OTHER[-70 if device == "cpu" else -17 :]):
            pipeline.forward([Span(0, pages, stale, 0, 0)])
            states.clear(0)
            pipeline.forward([Span(0, pages, PROMPT[:9], 0, 0)])
            copies.append((states.read_page(0, 9), states.read_state(0, 9, 9)))
            if logits:
                states.write_page(0, copies[0][0]), states.write_state(0, copies[0][1])
            logits.append(pipeline.forward([Span(0, pages, [5], 9, 1)])[0].logits)
    assert np.array_equal(np.concatenate(copies[0]), np.concatenate(copies[1]))
    assert np.array_equal(*logits)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_what_leaves_memory_is_found_again_though_there_was_no_time_to_write(tiny, load, monkeypatch, family):
    monkeypatch.setattr(disk_tier.DiskTier, "work", lambda *_, **__: False)
    with load(tiny(family, **LONG).folder, context=768, conversations=1, parallel=1) as model:
        assert model.plan.kv_tokens == 768
        longer = [*PROMPT, *model.generate(PROMPT, **GREEDY).token_ids, 7]
        for first in range(3, 9):
            model.generate([first, *OTHER], **GREEDY)
        assert outcome(model, longer)[0] == len(PROMPT) + 3


@pytest.mark.parametrize("parallel", [1, 2])
def test_a_prompt_that_had_to_wait_for_pages_is_still_read(llama, load, cached, monkeypatch, parallel):
    cached(llama.folder)
    monkeypatch.setattr(planner, "wished_capacity", lambda *_: Capacity(parallel, 4))
    with load(llama.folder, context=1024) as model:
        assert (model.plan.kv_tokens, model.plan.parallel) == (1024, parallel)
        unread = model.stream(OTHER, max_new_tokens=300, ignore_eos=True)
        next(unread)
        assert outcome(model, [*PROMPT, 5, 6])[0] == 601


def test_conversations_that_evict_each_other_are_kept_though_the_time_for_writing_is_spent(llama, load, monkeypatch):
    monkeypatch.setattr(disk_tier.DiskTier, "work", lambda *_, **__: False)
    with load(llama.folder, context=768, conversations=1, parallel=1) as model:
        tier_of(model)._credit = -math.inf
        counts = [outcome(model, each)[0] for each in (PROMPT, OTHER) * 3]
    assert counts == [0, 0, 0, 0, len(PROMPT) - 1, len(OTHER) - 1]


def test_prompts_that_arrive_together_read_their_common_pages_once(llama, load, cached, monkeypatch):
    cached(llama.folder, LONG_IDS[:1024])
    reads, read = [], cache_folder.read_encrypted
    slow_read = lambda *given: time.sleep(0.02) or reads.append(None) or read(*given)  # noqa: E731
    monkeypatch.setattr(cache_folder, "read_encrypted", slow_read)
    with load(llama.folder) as model, ThreadPoolExecutor(4) as pool:
        prompts = [[*LONG_IDS[:1024], last] for last in range(6, 10)]
        counts = [count for count, _ in pool.map(partial(outcome, model), prompts)]
    assert (counts, len(reads)) == ([1024] * 4, 4)


def test_the_plan_has_room_for_what_waits_for_the_disk(tiny, load):
    path = tiny("qwen3_5", **LONG).folder
    with load(path, ram="1G") as model, load(path, ram="1G", cache_size=0) as without:
        states = backend_of(model).states
        assert model.plan.ram.total - without.plan.ram.total == 6 * states.page_bytes + 2 * states.state_bytes


def test_a_budget_that_only_holds_the_model_turns_the_cache_off(llama, load, cached, folder, caplog, monkeypatch):
    monkeypatch.setattr(planner, "_NEGLIGIBLE", 0)
    with pytest.raises(BudgetError) as refusal:
        load(llama.folder, context=8192, conversations=1, ram="1M", cache_dir=None)
    assert cached(llama.folder, context=8192, conversations=1, ram=refusal.value.needed) == 0
    assert (folder.files(), caplog.text.count("cache on disk is off")) == ([], 1)


def test_each_page_is_written_once(llama, cached, writes):
    for length in (300, 300, 600, 900, 900):
        cached(llama.folder, LONG_IDS[:length])
    assert len(writes) == len(dict(writes))
    filled = [len(data) - data.count(0) for _, data in writes]
    assert sum(size > 0.9 * max(filled) for size in filled) == 3  # the others are partial, and zeros beyond that


@pytest.mark.parametrize("kind", ["mtp", "model"])
def test_a_drafts_pages_come_back_too(tiny, load, tmp_path, monkeypatch, kind):
    path = with_mtp(tiny, "qwen3_5", tmp_path / "model")
    edit_json(path / "config.json", **LONG)
    fix_draft_length(monkeypatch, 2)
    runs = []
    for cache_dir in (tmp_path, tmp_path, None):
        with load(path, draft=kind if kind == "mtp" else tiny(**LONG).folder, cache_dir=cache_dir) as model:
            if not runs:
                longer = [*PROMPT, *model.generate(PROMPT, **GREEDY).token_ids, 7]
                runs.append(None)
                continue
            pipeline, inputs = draft_of(model).pipelines[0], []
            forward = pipeline.forward
            monkeypatch.setattr(pipeline, "forward", partial(noting, forward, inputs))
            runs.append((*outcome(model, longer), inputs))
    (count, reply, inputs), (_, expected, all_inputs) = runs[1:]
    assert (count, reply) == (len(PROMPT) + 3, expected)
    assert sum(len(span.token_ids) for span, _ in inputs) < 40
    first, wanted = (next(logits for span, logits in each if span.n_logits) for each in (inputs, all_inputs))
    assert np.allclose(first, wanted, atol=0.1)


def noting(forward, noted, spans):
    outputs = forward(spans)
    noted += zip(spans, (each.logits.copy() for each in outputs))
    return outputs


def test_only_the_same_model_finds_an_entry(tiny, llama, cached, tmp_path, monkeypatch):
    adapter = adapted(llama, tmp_path / "adapter", target_modules=ATTENTION).folder
    stronger = shutil.copytree(adapter, tmp_path / "stronger")
    edit_json(stronger / "adapter_config.json", lora_alpha=7)
    tuned = tiny(seed=1, **LONG).folder
    variants = [
        *({}, {"kv_type": "Q8_0"}, {"quant": "Q8_0"}, {"quant": "Q4_0"}, {"lora": adapter}, {"lora": stronger}),
        *({"overrides": {"rope_theta": 600.0}}, {"overrides": {"rms_norm_eps": 1e-4}}),
        *({"overlay": {f"model.layers.{layer}.*": tuned}} for layer in (0, 1)),
    ]
    assert [cached(llama.folder, **each) for each in variants] == [0] * len(variants)
    assert [cached(llama.folder, context=2048, **each) for each in variants] == [600] * len(variants)
    assert (cached(tuned), cached(llama.copy(tmp_path / "copy"))) == (0, 600)
    monkeypatch.setenv("HYBRIDLOAD_ISA", "portable")
    assert cached(llama.folder) == 0


def test_longropes_two_sets_of_factors_share_nothing(tiny, cached):
    path = tiny("phi3", **LONG, original_max_position_embeddings=1024, rope_parameters=LONGROPE).folder
    assert [cached(path, context=each) for each in (1024, 2048, 768, 4096)] == [0, 0, 600, 600]


def test_other_salts_and_uncached_requests_share_nothing(llama, cached, folder):
    assert (cached(llama.folder, request={"cache_prompt": False}), folder.files()) == (0, [])
    requests = [{}, {"cache_salt": "alice"}, {"cache_prompt": False}, {"cache_salt": "alice"}]
    assert [cached(llama.folder, request=each) for each in requests] == [0, 0, 0, 600]


def patch_in_place(path):
    """Changes one weight that no sampled page has, and puts the file's mtime back."""
    before = path.stat()
    with path.open("r+b") as stream:
        stream.seek(before.st_size // 30 // 2 * 2)
        old = stream.read(1)
        stream.seek(-1, os.SEEK_CUR)
        stream.write(bytes([old[0] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def large_files(monkeypatch):
    """Makes a tiny model's file count as one that takes long to hash. Returns the offsets that have been hashed."""
    offsets, read_once = [], system.read_once
    monkeypatch.setattr(weight_hashes, "_SMALL", 0)
    monkeypatch.setattr(weight_hashes, "_PIECE", 2**15)
    monkeypatch.setattr(background_writer, "_IDLE_SECONDS", 3600)
    monkeypatch.setattr(system, "may_change_unnoticed", lambda _: False)
    monkeypatch.setattr(system, "read_once", lambda *given: offsets.append(given[2]) or read_once(*given))
    return offsets


@pytest.mark.parametrize("is_large", [False, True])
def test_a_file_that_is_patched_in_place_shares_nothing(llama, cached, tmp_path, request, is_large):
    hashed = request.getfixturevalue("large_files") if is_large else []
    path = llama.copy(tmp_path / "model")
    assert [cached(path), cached(path), hashed] == [0, 600, []]
    patch_in_place(path / "model.safetensors")
    assert cached(path) == 0


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a tmpfs")
@pytest.mark.posix
def test_a_file_on_tmpfs_that_is_patched_through_a_mapping_shares_nothing(llama, cached, monkeypatch):
    """Such a write changes none of the file's times."""
    monkeypatch.setattr(weight_hashes, "_SMALL", 0)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as temporary:
        path = llama.copy(Path(temporary) / "model")
        assert [cached(path), cached(path)] == [0, 600]
        weights = np.memmap(path / "model.safetensors")
        weights[len(weights) // 30 // 2 * 2] ^= 1
        assert cached(path) == 0


def test_a_file_that_is_patched_twice_through_one_mapping_shares_nothing(llama, cached, tmp_path, monkeypatch):
    """A write to a page that is still dirty changes none of the file's times."""
    monkeypatch.setattr(weight_hashes, "_SMALL", 0)
    path = llama.copy(tmp_path / "model")
    weights = np.memmap(path / "model.safetensors")
    for bit in (1, 2):
        weights[len(weights) // 30 // 2 * 2] ^= bit
        assert cached(path) == 0


def test_a_file_that_is_patched_under_a_running_model_ends_its_writing(llama, load, folder, tmp_path, caplog):
    with load(path := llama.copy(tmp_path / "model")) as model:
        patch_in_place(path / "model.safetensors")
        model.generate(PROMPT, **GREEDY)
    assert (folder.files(), caplog.text.count("has been touched")) == ([], 1)


def test_a_large_file_is_hashed_once_over_several_runs_and_a_copy_then_shares_its_id(
    llama, folder, large_files, tmp_path
):
    def hashed(path, most_pieces=99):
        file = HashedFile(MappedFile(path), folder)
        for _ in range(most_pieces):
            if not file.is_hashed:
                file.hash_piece()
        file.record()
        return file.id

    original, copy, patched = (llama.copy(tmp_path / name) / "model.safetensors" for name in "abc")
    patch_in_place(patched)
    first_id = hashed(original, 2)
    assert hashed(original) == hashed(original) == first_id
    assert large_files == list(range(0, original.stat().st_size, 2**15))
    assert hashed(copy, 2) != first_id == hashed(copy) == hashed(copy, 0) != hashed(patched)


def test_an_idle_model_hashes_its_files_and_then_finds_the_entries_of_their_copies(
    llama, load, large_files, monkeypatch, tmp_path
):
    monkeypatch.setattr(background_writer, "_IDLE_SECONDS", 0)
    counts = []
    for name in "ab":
        with load(llama.copy(tmp_path / name)) as model:
            (file,) = tier_of(model)._key.files
            wait_until(lambda file=file: file._recorded == file._file.size)  # which comes after any new id
            counts.append(outcome(model, PROMPT)[0])
    assert counts == [0, 599]


def tier_of(model):
    return model._engine.scheduler.disk._tier


@pytest.mark.parametrize(("family", "counts"), [("llama", {256, 603}), ("qwen3_5", {584, 603})])
def test_each_damaged_entry_is_a_miss_and_is_written_again(tiny, load, folder, family, counts):
    path, found = tiny(family, **LONG).folder, set()
    with load(path) as model:
        longer = [*PROMPT, *model.generate(PROMPT, **GREEDY).token_ids, 7]
        expected = outcome(model, longer)[1]
    intact = {each: each.read_bytes() for each in folder.path.iterdir()}
    for victim, data in intact.items():
        folder.clear()
        for each in intact:
            each.write_bytes(intact[each])
        victim.write_bytes(data[:-100] + bytes([data[-100] ^ 1]) + data[-99:])
        with load(path) as model:
            count, reply = outcome(model, longer)
        assert reply == expected
        found.add(count)
        with load(path) as model:
            assert outcome(model, longer)[0] >= len(PROMPT) - 16
    assert counts <= found


def test_a_request_whose_logits_are_not_finite_leaves_nothing(llama, load, folder, monkeypatch):
    with load(llama.folder) as model:
        forward = backend_of(model).forward
        spoil = lambda spans: [Output(np.array(each.rows, np.float32) * np.nan) for each in forward(spans)]  # noqa: E731
        monkeypatch.setattr(backend_of(model), "forward", spoil)
        with pytest.raises(hybridload.HybridLoadError):
            model.generate(PROMPT, **GREEDY)
    assert folder.files() == []


@pytest.mark.posix
def test_a_write_that_the_system_cuts_short_leaves_nothing(llama, cached, folder, caplog):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, limits[1]))
    try:
        assert cached(llama.folder) == 0
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (folder.files(), caplog.text.count(os.strerror(errno.EFBIG))) == ([], 1)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_only_ends_the_writing(llama, load, cached, monkeypatch, caplog, code):
    def refuse(path):
        raise OSError(code, os.strerror(code))

    cached(llama.folder)
    monkeypatch.setattr(system, "create_private", refuse)
    with load(llama.folder) as model:
        assert [outcome(model, each)[0] for each in (OTHER, OTHER[1:], [*PROMPT, 5, 6])] == [0, 0, 601]
    assert [os.strerror(code) in each.message for each in caplog.records if each.levelno >= logging.WARNING] == [True]


def test_a_folder_that_cannot_be_made_is_only_a_warning(llama, cached, caplog):
    assert cached(llama.folder, cache_dir=llama.folder / "config.json") == 0
    assert "Pass another `cache_dir`" in caplog.text


def test_the_cap_keeps_a_prompts_beginning_and_zero_turns_the_cache_off(llama, cached, folder, writes):
    assert (cached(llama.folder, cache_size=0), folder.path.exists()) == (0, False)
    assert [cached(llama.folder, LONG_IDS, cache_size="300K") for _ in range(2)] == [0, 512]
    assert (len(writes), cached(llama.folder, cache_size="0")) == (2, 0)


def test_nothing_is_written_where_computing_is_faster(llama, load, writes, monkeypatch):
    with load(llama.folder) as model:
        monkeypatch.setattr(tier_of(model), "_reading", disk_tier._Speed(amount=1, seconds=1))
        model.generate(PROMPT, **GREEDY)
    assert writes == []


def test_the_first_prompt_is_read_from_a_slow_disk_before_computing_has_been_timed(llama, load, cached, monkeypatch):
    cached(llama.folder)
    with load(llama.folder) as model:
        monkeypatch.setattr(tier_of(model), "_reading", disk_tier._Speed(backend_of(model).states.page_bytes, 1))
        assert outcome(model, [*PROMPT, 5, 6])[0] == 601


@pytest.mark.parametrize(("copying", "writing", "cpus"), [(0.011, 0, 2), (0, 0.011, 1), (0, 0.044, 2)])
def test_a_busy_model_writes_only_in_its_share_of_the_time(folder, monkeypatch, copying, writing, cpus):
    now, copied = [0.0], []

    def copy(number):
        now[0] += copying
        copied.append(number)
        return [np.zeros(8, np.uint8)]

    monkeypatch.setattr(disk_tier, "time", SimpleNamespace(perf_counter=lambda: now[0], monotonic=time.monotonic))
    monkeypatch.setattr(background_writer.BackgroundWriter, "take_processor_seconds", lambda _: writing)
    monkeypatch.setattr(system.running, "usable_cpus", lambda: cpus)
    tier = disk_tier.DiskTier(folder, SimpleNamespace(value=lambda: b"model", files=[]), 8000, threads=1)
    tier.offer([disk_tier.Offer(bytes([each]), 8, partial(copy, each), b"page") for each in range(100)])
    for _ in range(100):
        tier.count_step(0.1)
        tier.work(is_idle=False)
    assert copied == list(range(19))  # 2% of ten seconds
    tier.rescue(b"page")
    assert len(copied) == 64  # and half a second more
    assert not tier.work(is_idle=False)
    tier.close(lambda: False)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_reply_that_closing_cuts_short_leaves_its_prompt(tiny, load, family):
    path = tiny(family, **LONG).folder
    with load(path) as model:
        unread = model.stream(PROMPT, max_new_tokens=100, ignore_eos=True)
        next(unread)
    with load(path) as model:
        assert outcome(model, PROMPT)[0] >= len(PROMPT) - 16


@pytest.mark.parametrize("is_interrupted", [False, True])
@pytest.mark.posix
def test_closing_waits_for_a_slow_disk_until_ctrl_c(llama, load, cached, monkeypatch, is_interrupted):
    """Each entry takes two seconds on the tier's clock."""
    written, write = [], cache_folder.write_encrypted

    def slow_write(*given):
        write(*given)
        written.append(None)
        if is_interrupted and len(written) == 1:
            time.sleep(0.05)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            wait_until(lambda: model._engine._worker._is_interrupted)

    clock = SimpleNamespace(perf_counter=time.perf_counter, monotonic=lambda: 2 * len(written))
    with monkeypatch.context() as patch:
        patch.setattr(disk_tier, "time", clock)
        patch.setattr(disk_tier.DiskTier, "work", lambda *_, **__: False)
        patch.setattr(cache_folder, "write_encrypted", slow_write)
        with load(llama.folder) as model:
            model.generate(LONG_IDS, max_new_tokens=1)
            with pytest.raises(KeyboardInterrupt) if is_interrupted else contextlib.nullcontext():
                model.close()
    assert cached(llama.folder, LONG_IDS) in ((256, 512, 768) if is_interrupted else (len(LONG_IDS),))


def test_closing_frees_the_kv_cache_at_once_and_ends_the_threads(llama, load):
    before = set(threading.enumerate())
    with collector_paused():
        with load(llama.folder) as model:
            model.generate(PROMPT, **GREEDY)
            states = weakref.ref(backend_of(model).states)
        wait_until(lambda: set(threading.enumerate()) <= before)
        assert states() is None


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.posix
def test_a_forked_child_computes_without_the_disk(llama, load, cached):
    cached(llama.folder)
    with load(llama.folder) as model:
        if not (child := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(PATIENCE)
            try:
                os._exit(outcome(model, PROMPT)[0] != 0)
            finally:
                os._exit(2)
        assert (os.waitpid(child, 0)[1], outcome(model, [*PROMPT, 5])[0]) == (0, 600)


def test_little_waits_for_a_slow_disk_and_replies_do_not(llama, load, cached, monkeypatch):
    go, write = threading.Event(), cache_folder.write_encrypted
    monkeypatch.setattr(cache_folder, "write_encrypted", lambda *given: go.wait(PATIENCE) and write(*given))
    with load(llama.folder) as model:
        model.generate(LONG_IDS, **GREEDY)
        wait_until(lambda: len(tier_of(model)._writer.waiting) == 2)
        model.generate(OTHER, **GREEDY)
        assert len(tier_of(model)._writer.waiting) == 2
        go.set()
    assert cached(llama.folder, LONG_IDS) == len(LONG_IDS)


def test_others_go_on_while_a_prompt_is_read(llama, load, cached, monkeypatch):
    cached(llama.folder)
    is_reading, go, read = threading.Event(), threading.Event(), cache_folder.read_encrypted
    slow_read = lambda *given: is_reading.set() or (go.wait(PATIENCE) and read(*given))  # noqa: E731
    monkeypatch.setattr(cache_folder, "read_encrypted", slow_read)
    with load(llama.folder) as model, ThreadPoolExecutor() as pool:
        waiting = pool.submit(outcome, model, [*PROMPT, 5, 6])
        assert is_reading.wait(PATIENCE)
        assert len(model.generate(OTHER, **GREEDY).token_ids) == 4
        assert not waiting.done()
        go.set()
        assert waiting.result()[0] == 601


@pytest.mark.posix
def test_a_server_finds_its_conversation_again_however_it_was_stopped(llama):
    """It is on by default, and nothing that an entry belongs to differs between processes."""
    messages, lengths, counts = user("hello " * 150), [0], []
    for stop in (signal.SIGTERM, signal.SIGKILL, None):
        with serve_command(llama.folder, "--device=cpu") as endpoint:
            usage = endpoint.chat(messages, max_tokens=1).usage
            counts.append(usage.prompt_tokens_details.cached_tokens)
            lengths.append(usage.prompt_tokens)
            messages += [{"role": "assistant", "content": "So."}, *user("again " * 50)]
            if stop == signal.SIGKILL:
                time.sleep(1)
            if stop:
                endpoint.process.send_signal(stop)
                endpoint.process.wait(PATIENCE)
    assert all(count >= length - 16 for count, length in zip(counts, lengths)), (counts, lengths)
    assert not any(b"hello" in each.read_bytes() for each in CacheFolder(system.cache_folder()).path.iterdir())


def test_chat_has_it_by_default_and_the_library_does_not(llama, cached, monkeypatch):
    monkeypatch.setattr(reading, "is_piped", lambda: False)

    def chat(*flags):
        result = CliRunner().invoke(main, ["chat", str(llama.folder), "--device=cpu", "-p", "hello", "-n2", *flags])
        assert result.exit_code == 0, result.output
        return bool(CacheFolder(system.cache_folder()).files())

    cached(llama.folder, cache_dir=None, cache_size="1G")
    assert [chat("--cache-size", "0"), chat()] == [False, True]
