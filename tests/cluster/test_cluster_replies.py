"""On a cluster, a model computes the bits of one machine, and only hidden states travel."""

import contextlib
import gc
import threading
from dataclasses import replace

import numpy as np
import pytest
from support.adapters import DENSE, adapted
from support.assistant import build_assistant
from support.drafting import GREEDY, WatchedHead, blurred, fix_draft_length
from support.eagle_head import EagleHead
from support.image_chats import asking
from support.machines import FakeMachine
from support.mtp import with_mtp
from support.streaming import WIDE
from support.tiny import DISTINCT_FAMILIES, TOKEN_IDS, assert_close
from support.tiny_vision import picture
from support.variety import every_family

import hybridload
from hybridload.backends.cpu_backend import CpuBackend
from hybridload.backends.kv_cache import Capacity
from hybridload.backends.resources import RESOURCES
from hybridload.checkpoint.parts import Parts
from hybridload.cluster import remote_stage
from hybridload.cluster.same_weights import fingerprint
from hybridload.generation import scheduler
from hybridload.loading import machine_worker
from hybridload.loading.stages import plan_stages
from hybridload.speculative import policy
from hybridload.speculative.drafter import Drafter
from hybridload.speculative.ngram import Guess

DEEP = {"num_hidden_layers": 4, "max_position_embeddings": 2048}
OPTIONS = {"threads": 1, "device": "cpu", "draft": "none"}
PATIENCE = 60


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(5, 300, count).tolist()


@contextlib.contextmanager
def both(path, **options):
    """The model on one machine, and on the cluster."""
    options = OPTIONS | options
    with hybridload.load(path, **options) as alone, hybridload.load(path, cluster="auto", **options) as split:
        yield alone, split


def ids_of(replies):
    return [each.token_ids for each in replies]


@pytest.fixture
def by_layer(monkeypatch):
    """Every prompt runs as a large model's would: a layer at a time, each in a call of its own."""
    monkeypatch.setattr(scheduler, "_BRIEF_WORK", 0)
    monkeypatch.setattr(remote_stage, "_SLICE_SECONDS", 0)


QUICK = ["granitemoe", "qwen3_5"]


@pytest.mark.parametrize(
    "family", [*QUICK, *(pytest.param(x, marks=pytest.mark.slow) for x in DISTINCT_FAMILIES if x not in QUICK)]
)
def test_logits_have_the_bits_of_one_machine(tiny, machines, family):
    with both(tiny(family).folder, quant="Q8_0") as (alone, split):
        np.testing.assert_array_equal(split.logits(TOKEN_IDS), alone.logits(TOKEN_IDS))
        assert split.generate([5, 6], **GREEDY).token_ids == alone.generate([5, 6], **GREEDY).token_ids
    assert "forward" in machines[0].calls


def test_three_machines_give_the_logits_of_transformers(tiny, machines):
    machines.append(FakeMachine("cellar"))
    reference = tiny("qwen3_moe", **DEEP)
    with hybridload.load(reference.folder, cluster="auto", quant="F32", **OPTIONS) as model:
        assert [each.machine for each in model.plan.stages] == ["attic", "cellar", "desk"]
        assert_close(model.logits(TOKEN_IDS), reference.logits())
        assert model.generate([5], **GREEDY).stats.ram_hits == 24 * 4 * 2  # tokens, layers, choices


@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_a_batch_of_long_and_short_prompts_has_the_tokens_of_one_machine(tiny, machines, by_layer, family):
    machines.append(FakeMachine("cellar"))
    prompts = [tokens(1100), tokens(1100)[:700] + tokens(5, 1), *(tokens(3 + 20 * seed, seed) for seed in range(2, 7))]
    with both(tiny(family, **DEEP).folder) as (alone, split):
        ours, theirs = (each.generate_many(prompts, **GREEDY) for each in (split, alone))
    assert ids_of(ours) == ids_of(theirs)
    assert ours[1].stats.cached_tokens == theirs[1].stats.cached_tokens


@pytest.mark.slow
@every_family
def test_every_family_may_be_cut_after_each_layer(tiny, machines, by_layer, monkeypatch, family):
    """Carried values, shared KV caches and the lookup's own states must hold while passes overlap and are reused."""
    long, read, view = tokens(1100), set(), Parts.view
    prompts, settings = [long, long[:700] + tokens(5, 1), tokens(9, 2)], GREEDY | {"max_new_tokens": 4, "logprobs": 2}

    def replies_of(model):
        replies = model.generate_many(prompts, **settings)
        replies.append(model.generate([*long, *replies[0].token_ids, 5], **settings))
        assert replies[-1].stats.cached_tokens >= len(long)
        return [(each.token_ids, each.logprobs) for each in replies]

    def watched(parts, name, item=0):
        read.add((parts.share, name))
        return view(parts, name, item)

    folder = tiny(family, max_position_embeddings=2048).folder
    with hybridload.load(folder, **OPTIONS) as alone:
        expected, layers = replies_of(alone), len(alone.plan.stages[0].layers)
    machines += [FakeMachine(f"pc{number}") for number in range(layers - 2)]
    monkeypatch.setattr(Parts, "view", watched)
    with hybridload.load(folder, cluster="auto", **OPTIONS) as split:
        assert replies_of(split) == expected
        for share in (each.worker._parts for each in machines):  # all that it reads was compared with our copy
            assert {name for layers, name in read if layers == share.layers} <= fingerprint(share).hashes.keys()


def test_a_prefix_is_reused_while_its_states_stay_on_their_machine(tiny, machines):
    with both(tiny("qwen3_5", **DEEP).folder) as (alone, split):
        served = machines[0].worker._stage
        first = split.generate([5, 6, 7], **GREEDY)
        prompt, machines[0].bytes = [5, 6, 7, *first.token_ids, 8], 0
        second = split.generate(prompt, **GREEDY | {"max_new_tokens": 1})
        assert second.stats.cached_tokens == len(prompt) - 2
        assert machines[0].bytes < served._states.state_bytes / 4
        assert split.generate(prompt, **GREEDY).token_ids == alone.generate(prompt, **GREEDY).token_ids

        assert served._saved
        split._engine.scheduler.cache.clear()
        gc.collect()
        split.generate([9], max_new_tokens=1, cache_prompt=False)
        assert not served._saved


def test_a_token_takes_one_call_with_its_hidden_state_and_no_logits(tiny, machines):
    with hybridload.load(tiny(vocab_size=4096).folder, cluster="auto", **OPTIONS) as model:
        model.generate([5], **GREEDY)
    assert machines[0].calls == ["check", *24 * ["forward"]]
    assert machines[0].bytes / 24 < 4096  # a quarter of the logits


def meet(machine, monkeypatch, is_theirs, is_ours):
    """Holds up a call of the machine, and a pass through this one's layers, until both are under way."""
    meeting, forward, met = threading.Barrier(2, timeout=PATIENCE), CpuBackend.forward_segment, []

    def wait(side):
        if side not in met:
            meeting.wait()
            met.append(side)

    def watched(backend, spans, *arguments):
        if backend.program.vocabulary and is_ours(spans):
            wait("ours")
        return forward(backend, spans, *arguments)

    machine.before_call = lambda name, *arguments: is_theirs(name, *arguments) and wait("theirs")
    monkeypatch.setattr(CpuBackend, "forward_segment", watched)
    return met


def test_a_prompts_chunks_overlap(tiny, machines, monkeypatch):
    monkeypatch.setattr(remote_stage, "_SLICE_SECONDS", PATIENCE)
    with hybridload.load(tiny(**DEEP).folder, cluster="auto", **OPTIONS) as model:
        met = meet(
            machines[0],
            monkeypatch,
            lambda *_: machines[0].calls.count("go_on") == 2,
            lambda spans: not spans[0].position,
        )
        model.generate(tokens(1100), max_new_tokens=1)
    assert len(met) == 2


def test_the_decoding_of_two_requests_overlaps(tiny, machines, monkeypatch):
    with hybridload.load(tiny(**DEEP).folder, cluster="auto", **OPTIONS) as model:
        met = meet(
            machines[0],
            monkeypatch,
            lambda name, spans=(): any(each.sequence == 1 and each.position == 8 for each in spans),
            lambda spans: any(each.sequence == 0 and each.position >= 8 for each in spans),
        )
        model.generate_many([[5, 6], [7, 8]], **GREEDY)
    assert len(met) == 2


def test_a_page_that_is_exchanged_during_a_prompt_is_not_read_again(tiny, machines):
    """The prompt's first page turns out to be cached. Its own copy is freed, and another request writes into that."""
    prompt = tokens(600)
    with both(tiny(**DEEP).folder) as (alone, split):
        split.generate([*prompt[:300], 7], max_new_tokens=1)
        served, cache = machines[0].worker._stage, split._engine.scheduler.cache
        deallocate, commit, go_on = cache.pages.deallocate, cache.commit, served.go_on
        freed, keys, has_begun, has_committed = [], {}, threading.Event(), threading.Event()
        cache.pages.deallocate = lambda page: (deallocate(page), freed.append(page))
        cache.commit = lambda *arguments: (has_begun.wait(PATIENCE), commit(*arguments), has_committed.set())

        def spoil_freed_pages(key, tables):
            is_second_chunk = keys.setdefault(key, len(keys)) == 1
            if is_second_chunk and not has_committed.is_set():
                has_begun.set()
                has_committed.wait(PATIENCE)
                return []  # so that the next call brings the table as it is now
            for page in freed:
                served._states.write_page(page, np.zeros(served._states.page_bytes, np.uint8))
            return go_on(key, tables)

        served.go_on = spoil_freed_pages
        logits = split.logits(prompt)
        assert freed
        np.testing.assert_array_equal(logits, alone.logits(prompt))


@pytest.mark.slow
def test_requests_take_turns_where_another_machine_has_few_pages(tiny, machines, monkeypatch):
    def with_four_pages(*arguments, **keywords):
        plan, network = plan_stages(*arguments, **keywords)
        return replace(plan, capacity=Capacity(4, 4), sequences=4, parallel=4), network

    monkeypatch.setattr(machine_worker, "plan_stages", with_four_pages)
    prompts = [tokens(250, seed) for seed in range(4)]
    with both(tiny(**DEEP).folder, context=512) as (alone, split):
        assert ids_of(split.generate_many(prompts, **GREEDY)) == ids_of(alone.generate_many(prompts, **GREEDY))
        assert split._engine.scheduler.preemptions


def test_passes_of_unequal_size_do_not_keep_drafts_off(tiny, machines, monkeypatch):
    """Three requests overlap as two and one. The time of a plain step must outlast that change of size."""
    monkeypatch.setattr(policy.LookupPolicy, "lengths", lambda _, chances, most: ([*map(len, chances)], np.inf))
    monkeypatch.setattr(Drafter, "_guess", lambda _, each: Guess([5], [1.0]) if each.position < 12 else Guess())
    with hybridload.load(tiny().folder, cluster="auto", **OPTIONS | {"draft": "ngram"}) as model:
        assert all(each.stats.drafted_tokens for each in model.generate_many([[5], [6], [7]], **GREEDY))


@pytest.mark.slow
def test_a_cancelled_prompt_leaves_the_machines_usable(tiny, machines, by_layer):
    with both(tiny("qwen3_5", **DEEP).folder) as (alone, split):
        engine = split._engine
        request = engine.completion(tokens(1500), GREEDY)
        machines[0].before_call = lambda name, *_: machines[0].calls.count("go_on") == 3 and engine.cancel(request)
        with contextlib.suppress(hybridload.HybridLoadError):
            engine.run(request)
        assert request.is_cancelled
        assert split.generate(tokens(40), **GREEDY).token_ids == alone.generate(tokens(40), **GREEDY).token_ids
        assert not machines[0].worker._stage._begun


def test_an_eagle_head_gets_the_hidden_states_of_both_machines(tiny, machines, monkeypatch, tmp_path):
    head = EagleHead.random().save_gguf(tmp_path / "head.gguf", (3, 0, 1))
    with both(tiny(**DEEP).folder, draft=head) as models, hybridload.load(tiny(**DEEP).folder, **OPTIONS) as plain:
        expected, logits = plain.generate(TOKEN_IDS, **GREEDY).token_ids, []
        for model in models:
            (watched := WatchedHead(model, monkeypatch)).generate(TOKEN_IDS, expected)
            logits.append(np.concatenate([each for _, _, each in watched.rounds]))
    np.testing.assert_array_equal(*logits)


@pytest.mark.parametrize("kind", ["mtp", *(pytest.param(each, marks=pytest.mark.slow) for each in ("model", "ngram"))])
def test_drafts_change_no_token_of_a_batch(tiny, machines, monkeypatch, tmp_path, kind):
    folder = with_mtp(tiny, "qwen3_5", tmp_path / "model")
    draft = blurred(tiny("qwen3_5"), tmp_path / "draft") if kind == "model" else kind
    prompts = [3 * tokens(6, seed) for seed in range(3)]
    with hybridload.load(folder, **OPTIONS) as plain:
        expected = plain.generate_many(prompts, **GREEDY)
    fix_draft_length(monkeypatch, 3)
    monkeypatch.setattr(policy, "LEAST_SPEED", 0)
    with hybridload.load(folder, cluster="auto", **OPTIONS | {"draft": draft}) as model:
        replies = model.generate_many(prompts, **GREEDY)
    assert ids_of(replies) == ids_of(expected)
    assert sum(each.stats.drafted_tokens for each in replies) > 0


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.2, 0.5, 1, 2, 100])
def test_layers_that_share_kv_caches_may_be_cut_anywhere_before_those_of_an_assistant(
    tiny, machines, monkeypatch, tmp_path, share
):
    target, prompt = tiny("gemma4_e2b", max_position_embeddings=2048), tokens(600)
    assistant = build_assistant(target, tmp_path / "assistant").folder
    with hybridload.load(target.folder, **OPTIONS) as plain:
        expected = plain.generate(prompt, **GREEDY).token_ids
    machines[0].hardware = {"free_ram": int(share * RESOURCES.free_ram())}
    with hybridload.load(target.folder, cluster="auto", **OPTIONS | {"draft": assistant}) as model:
        assert len(model.plan.layers_of("desk")) >= 2
        WatchedHead(model, monkeypatch).generate(prompt, expected)


def test_each_machine_applies_its_part_of_a_lora(tiny, machines, tmp_path):
    tuned = adapted(tiny(), tmp_path / "adapter", target_modules=["q_proj", *DENSE])
    with both(tiny().folder, lora=tuned.folder) as (alone, split):
        np.testing.assert_array_equal(split.logits(TOKEN_IDS), alone.logits(TOKEN_IDS))


@pytest.mark.parametrize("name", ["qwen3_vl", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_images_give_the_bits_of_one_machine(tiny_vision, machines, name):
    chat = asking("the user says", picture(53, 31), "and", picture(20, 45, seed=1))
    machines[0].hardware = {"free_ram": 2**45}  # so that it has all layers but the last, and adds features in them
    with both(tiny_vision(name, **DEEP).folder) as (alone, split):
        assert split.plan.stages[0].layers == range(3)
        np.testing.assert_array_equal(split._engine.chat_logits(chat), alone._engine.chat_logits(chat))


@pytest.mark.slow
def test_machines_that_stream_experts_read_each_once_for_a_long_prompt(tiny, machines):
    folder, prompt = tiny("qwen3_moe", **DEEP | WIDE | {"num_hidden_layers": 12}).folder, tokens(1500)
    with both(folder, context=2048, parallel=1, conversations=1) as (alone, whole):
        expected = alone.generate(prompt, **GREEDY).token_ids
        ram = min(each.ram.total - each.ram.experts // 3 for each in whole.plan.machines.values())
    with hybridload.load(
        folder, cluster="auto", ram=ram, context=2048, parallel=1, conversations=1, **OPTIONS
    ) as model:
        assert all(each.disk.experts and each.stages[0].cache_slots >= 8 for each in model.plan.machines.values())
        assert 0 < model.generate(prompt, max_new_tokens=1).stats.disk_reads <= 12 * 8  # layers, experts
        assert model.generate(prompt, **GREEDY).token_ids == expected


@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("qwen3_5", marks=pytest.mark.slow)])
def test_each_machine_may_have_a_gpu(tiny, machines, emulator, family):
    reference = tiny(family, **DEEP)
    with hybridload.load(reference.folder, cluster="auto", threads=1, context=64, quant="F32", vram="64M") as model:
        assert [each.place for each in model.plan.stages if each.layers] == ["cuda:0 of attic", "cuda:0 of desk"]
        assert_close(model.logits(TOKEN_IDS), reference.logits())
        alone = [model.generate(each, **GREEDY | {"max_new_tokens": 3}) for each in ([5], [6])]
        assert ids_of(model.generate_many([[5], [6]], **GREEDY | {"max_new_tokens": 3})) == ids_of(alone)
    assert emulator.allocated == 0
