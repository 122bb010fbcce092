"""Requests share passes, pages and prefixes, and each gets the reply that it would get alone."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from support.batches import SAMPLED, alone, load, tokens_of, words
from support.drafting import fix_draft_length
from support.eagle_head import EagleHead
from support.feeding import backend_of, fed, watch_passes
from support.serving import wait_until
from support.streaming import forget_hot_experts
from support.tiny import LONG_IDS, TOKEN_IDS, assert_close
from support.variety import every_family

from hybridload import HybridLoadError
from hybridload.backends.kv_cache import Capacity
from hybridload.errors import ComputeError

LONG = {"max_position_embeddings": 2048}
KINDS_OF_STATE = ["qwen3_moe", "gpt_oss", "qwen3_5"]  # pages alone, with a window's ring, and with linear attention


def assert_no_page_is_lost(model):
    scheduler = model._engine.scheduler
    wait_until(lambda: not scheduler.running)
    pages = scheduler.cache.pages
    assert pages.available == pages.total


@pytest.mark.parametrize(
    "family",
    [
        *(*KINDS_OF_STATE, "deepseek_v3", "gemma4", "nemotron_h_moe", "kimi_linear", "kimi_k3"),
        *(pytest.param(family, marks=pytest.mark.slow) for family in ("gemma4_e2b", "mimo_v2")),
    ],
)
def test_many_prompts_share_passes_and_get_their_own_replies(tiny, family):
    reference, prompts = tiny(family, **LONG), [words(size, size) for size in (40, 3, 700, 1, 250, 17, 90)]
    with load(reference, parallel=4) as model:
        passes = watch_passes(model)
        assert tokens_of(model.generate_many(prompts, **SAMPLED)) == alone(reference, prompts)
        assert_no_page_is_lost(model)
    assert max(map(len, passes)) == 4
    assert max(map(sum, passes)) <= 512
    assert len(passes) < 4 * SAMPLED["max_new_tokens"]


@pytest.mark.slow
@every_family
def test_every_family_gets_its_own_replies_in_a_batch_and_from_a_cached_prefix(tiny, family):
    reference, first = tiny(family), words(1, 70)
    with load(reference, parallel=3) as model:
        passes = watch_passes(model)
        replies = model.generate_many(prompts := [first, words(2, 3), words(3, 21)], **SAMPLED)
        prompts.append([*first, *replies[0].token_ids, *words(4, 9)])
        replies.append(model.generate(prompts[-1], **SAMPLED))
    assert tokens_of(replies) == alone(reference, prompts)
    assert max(map(len, passes)) == 3
    assert replies[-1].stats.cached_tokens >= len(first)


def test_chat_many_is_chat_for_each_and_takes_no_single_prompt(tiny):
    chats = [[{"role": "user", "content": text}] for text in ("Hello", "the user says", "")]
    with load(tiny()) as model:
        assert tokens_of(model.chat_many(chats, **SAMPLED)) == [model.chat(each, **SAMPLED).token_ids for each in chats]
        assert model.generate_many([]) == []
        assert tokens_of(model.generate_many(iter(["a", np.array([5])]), max_new_tokens=0)) == [[], []]
        for call, given in [(model.generate_many, "text"), (model.generate_many, [5, 6]), (model.chat_many, chats[0])]:
            with pytest.raises(HybridLoadError, match="takes a list of prompts"):
                call(given)
        passes = watch_passes(model)
        with pytest.raises(HybridLoadError, match="outside the vocabulary"):
            model.generate_many([[5]] * 40 + [[10**6]])
    assert not passes


def test_streams_that_are_read_in_turn_run_each_prompt_once(tiny):
    reference, prompts = tiny(**LONG), [words(1, 600), words(2, 600)]
    settings = SAMPLED | {"max_new_tokens": 40}
    with load(reference) as model:
        passes = watch_passes(model)
        streams = [model.stream(prompt, **settings) for prompt in prompts]
        assert not passes
        while [next(stream, None) for stream in streams] != [None, None]:
            pass
    assert tokens_of(stream.reply for stream in streams) == alone(reference, prompts, settings)
    assert sum(map(sum, passes)) == 2 * (600 + 39)


@pytest.mark.parametrize("family", KINDS_OF_STATE)
def test_paused_streams_give_up_their_places_and_go_on_later(tiny, family):
    reference, prompts = tiny(family, **LONG), [words(seed, 30) for seed in range(5)]
    settings = SAMPLED | {"max_new_tokens": 40}
    with load(reference, parallel=2, context=256) as model:
        streams = [model.stream(prompt, **settings) for prompt in prompts]
        for stream in streams:
            next(stream)
        for stream in streams:
            list(stream)
    assert tokens_of(stream.reply for stream in streams) == alone(reference, prompts, settings)


def test_threads_join_a_batch_and_a_long_prompt_runs_beside_their_decoding(tiny):
    with load(tiny(**LONG)) as model, ThreadPoolExecutor(3) as threads:
        scheduler, go = model._engine.scheduler, threading.Semaphore(0)
        passes = watch_passes(model, before=lambda _: go.acquire(timeout=60))
        futures = [threads.submit(model.generate, words(0, 5), **SAMPLED)]
        wait_until(lambda: scheduler.running)
        futures += [threads.submit(model.generate, words(size, size), **SAMPLED) for size in (1100, 9)]
        wait_until(lambda: model._engine._worker._inbox.qsize() == 2)
        go.release(100)
        assert [len(each.result().token_ids) for each in futures] == [12] * 3
    assert passes[:5] == [[5], [1], [512], [1], [1]]


@pytest.mark.parametrize("draft", [None, "itself"])
@pytest.mark.parametrize("family", KINDS_OF_STATE)
def test_when_pages_run_out_requests_wait_or_are_recomputed(tiny, monkeypatch, family, draft):
    reference, settings = tiny(family, **LONG), SAMPLED | {"max_new_tokens": 30}
    prompts = [words(0, 250), words(1, 500), words(2, 240), words(3, 1000), words(1, 400), words(4, 10)]
    expected = alone(reference, prompts, settings, context=1024)
    monkeypatch.setattr("hybridload.planning.planner.wished_capacity", lambda *_: Capacity(4, 4))
    fix_draft_length(monkeypatch, 3)
    with load(reference, context=1024, draft=draft and reference.folder) as model:
        assert tokens_of(model.generate_many(prompts, **settings)) == expected
        assert model._engine.scheduler.preemptions > 0
        assert_no_page_is_lost(model)


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("family", KINDS_OF_STATE)
def test_six_agents_compute_their_system_prompt_once(tiny, family, together):
    reference, system = tiny(family, **LONG), [*words(0, 1099), 2]  # it ends a turn, in the middle of a page
    prompts = [[*system, 3 + agent, *words(agent, 20)] for agent in range(6)]
    with load(reference, draft="none") as model:
        passes = watch_passes(model)
        if together:
            replies = model.generate_many(prompts, **SAMPLED)
        else:
            replies = [model.generate(prompt, **SAMPLED) for prompt in prompts]
        assert sorted(reply.stats.cached_tokens for reply in replies) == [0] + [1100] * 5
        assert sum(map(sum, passes)) == 1100 + 6 * (21 + 11)
        pages = model._engine.scheduler.cache.pages
        assert pages.total - pages.free == 4 + 6
        later = [[*prompt, *reply.token_ids, 7, 8] for prompt, reply in zip(prompts, replies)]
        second_turns = model.generate_many(later, **SAMPLED)
    assert [reply.stats.cached_tokens for reply in second_turns] == [1100 + 21 + 11] * 6
    assert tokens_of(replies + second_turns) == alone(reference, prompts + later)


def test_on_a_gpu_a_partial_page_and_a_saved_state_are_shared(tiny, gpu):
    reference, texts = tiny("qwen3_5"), [TOKEN_IDS[:30] + words(seed, 6) for seed in range(3)]
    with load(reference, device="cuda", context=48) as model:
        passes = watch_passes(model)
        replies = model.generate_many(texts, max_new_tokens=4, ignore_eos=True)
        assert sorted(reply.stats.cached_tokens for reply in replies) == [0, 30, 30]
        assert [1, 1, 1] in passes
        for text, reply in zip(texts, replies):
            tokens = text + reply.token_ids
            assert_close(fed(model, tokens, [1], skipped=39), reference.logits(tokens)[39:])
        assert passes[-3:] == [[1]] * 3


@pytest.mark.parametrize("draft", ["ngram", "model", "head"])
@pytest.mark.parametrize("family", ["granite", "qwen3_5"])
def test_drafts_propose_for_the_whole_batch_and_change_no_reply(tiny, monkeypatch, tmp_path, family, draft):
    reference, settings = tiny(family, **LONG), SAMPLED | {"temperature": 0.3}
    prompts = [(LONG_IDS[:270] + words(seed, 4) * 3) for seed in range(4)]
    fix_draft_length(monkeypatch, 3)
    if draft == "head":
        draft = EagleHead.random(eagle_aux_hidden_state_layer_ids=[0, 1, 1]).save(tmp_path / "head")
    elif draft == "ngram":
        prompts = [[*range(300), *prompt[-9:]] for prompt in prompts]  # any token has been seen before
    with load(reference, draft=reference.gguf if draft == "model" else draft) as model:
        replies = model.generate_many(prompts, **settings)
    assert tokens_of(replies) == alone(reference, prompts, settings)
    assert all(reply.stats.drafted_tokens for reply in replies)


def test_a_draft_model_shares_the_prefix_too_and_stays_right(tiny, monkeypatch):
    reference = tiny("qwen3_5", **LONG)
    fix_draft_length(monkeypatch, 3)
    with load(reference, draft=reference.folder) as model:
        prompts = [LONG_IDS[:300] + words(seed, 5) for seed in range(3)]
        replies = model.generate_many(prompts, **SAMPLED | {"temperature": 0})
    assert [reply.stats.acceptance_rate for reply in replies] == [1, 1, 1]


@pytest.mark.parametrize("family", KINDS_OF_STATE)
def test_one_requests_failure_or_cancellation_touches_no_other(tiny, family):
    reference, settings = tiny(family, **LONG), SAMPLED | {"max_new_tokens": 20}
    prompts = [words(seed, 20 + seed) for seed in range(4)]
    with load(reference) as model:
        engine = model._engine
        unreadable, unsampled, cancelled, sound = requests = [engine.completion(each, settings) for each in prompts]
        forward = engine.scheduler.backend.forward

        def failing(spans):
            outputs = forward(spans)  # so that the others' states have moved on
            owners = {each.entry.sequence.number: each.request for each in engine.scheduler.running}
            for span, output in zip(spans, outputs):
                place = owners[span.sequence], span.position + len(span.token_ids)
                if place == (unreadable, 25):
                    raise ComputeError("an expert that only it needs")
                if place == (unsampled, 30):
                    output.logits[:] = np.nan
                if place == (cancelled, 35):
                    cancelled.cancel()
            return outputs

        engine.scheduler.backend.forward = failing
        for request in requests:
            engine.submit(request)
        wait_until(lambda: all(request.is_done for request in requests))
        assert "only it needs" in str(unreadable.error)
        assert "not finite" in str(unsampled.error)
        assert (cancelled.error, cancelled.reply().stop_reason) == (None, "cancelled")
        assert tokens_of([sound.reply()]) == alone(reference, prompts[3:], settings)
        engine.scheduler.backend.forward = forward
        assert tokens_of(model.generate_many(prompts, **settings)) == alone(reference, prompts, settings)
        assert_no_page_is_lost(model)


def test_a_batch_reads_each_expert_from_disk_once(tiny):
    reference = tiny("qwen3_moe", num_hidden_layers=4, moe_intermediate_size=1024)
    prompts, read = [words(seed, 2) for seed in range(8)], {}
    with load(reference, context=16) as roomy:
        ram = roomy.plan.ram.total - roomy.plan.ram.experts // 2
    for parallel in (1, 8):
        with load(reference, context=16, parallel=parallel, ram=ram) as model:
            assert (model.plan.parallel, model.plan.disk.experts > 0) == (parallel, True)
            passes = watch_passes(model)
            replies = model.generate_many(prompts, **SAMPLED)
            total = model._engine.scheduler.backend.expert_counts()
        forget_hot_experts()  # or the next load would read them outside any request
        read[parallel] = sum(reply.stats.bytes_from_disk for reply in replies)
        assert read[parallel] == pytest.approx(total.bytes_from_disk, abs=8)
        assert total.disk_reads <= len(passes) * 4 * 8  # layers, experts
    assert read[8] < read[1]


@pytest.mark.parametrize("family", KINDS_OF_STATE)
def test_a_random_crowd_gets_its_own_replies_from_few_pages(tiny, monkeypatch, family):
    reference, chance = tiny(family, **LONG), random.Random(7)
    stems = [words(seed, 1100) for seed in range(2)]
    prompts = [chance.choice(stems)[: chance.choice([3, 250, 256, 500, 1100])] + words(n, n % 7) for n in range(30)]
    expected = alone(reference, prompts)
    monkeypatch.setattr("hybridload.planning.planner.wished_capacity", lambda *_: Capacity(5, 8))
    with load(reference, parallel=4) as model, ThreadPoolExecutor(8) as threads:

        def answer(number):
            with model.stream(prompts[number], **SAMPLED) as stream:
                for index, _ in enumerate(stream):
                    if number % 5 == 0 and index == 2:
                        break
            return stream.reply.token_ids

        for number, tokens in enumerate(threads.map(answer, range(30))):
            assert tokens == expected[number][: len(tokens) if number % 5 == 0 else None]
        assert_no_page_is_lost(model)


def fail_passes(model, is_failing, harm=lambda spans: spans):
    """A failing pass runs first, on the spans that `harm` makes of its own."""
    backend = backend_of(model)
    forward, passes = backend.forward, itertools.count()

    def failing(spans):
        assert next(passes) < 200, "the scheduler goes round in circles"
        if not is_failing(spans):
            return forward(spans)
        forward(harm(spans))
        raise ComputeError("an unreadable expert")

    backend.forward = failing


def run_together(model, prompts, settings=SAMPLED):
    """They arrive between the same two passes, and none raises its error."""
    engine = model._engine
    requests = [engine.completion(prompt, settings) for prompt in prompts]
    engine._worker.hold_for_fork()
    for request in requests:
        engine.submit(request)
    engine._worker.go_on_in_parent()
    wait_until(lambda: all(request.is_done for request in requests))
    return requests


def test_long_prompts_that_keep_failing_end_though_their_state_goes_far_back(tiny):
    with load(tiny("qwen3_5", **LONG)) as model:
        fail_passes(model, lambda spans: any(299 in span.token_ids for span in spans))
        requests = run_together(model, [[*words(seed, 1100), 299, *words(seed, 800)] for seed in range(2)])
    assert [str(request.error) for request in requests] == ["an unreadable expert"] * 2


def test_a_failed_pass_spoils_no_page_that_others_share(tiny):
    reference, stem = tiny("qwen3_5", **LONG), words(0, 260)
    with load(reference) as model:
        first = [*stem, *model.generate(stem, **SAMPLED).token_ids]
        settings = SAMPLED | {"logprobs": 0}
        fail_passes(  # the first pass of decoding, and then the second request's way back
            model,
            lambda spans: any(each.position > len(first) for each in spans) if spans[1:] else spans[0].sequence == 1,
            lambda spans: [span._replace(token_ids=[7] * len(span.token_ids)) for span in spans],
        )
        sound, failed = run_together(model, [[*first, 5], [*first, 6]], settings)
    assert (sound.error, str(failed.error)) == (None, "an unreadable expert")
    with load(reference) as model:
        assert sound.reply(with_logprobs=True).logprobs == model.generate([*first, 5], **settings).logprobs


def test_a_pass_is_tried_again_after_an_eagle_head_has_drafted_for_it(tiny, monkeypatch, tmp_path):
    reference, prompts = tiny("granite", **LONG), [words(seed, 20) for seed in range(2)]
    fix_draft_length(monkeypatch, 3)
    head = EagleHead.random(eagle_aux_hidden_state_layer_ids=[0, 1, 1]).save(tmp_path / "head")
    with load(reference, draft=head) as model:
        fail_passes(model, lambda spans: [span.n_logits for span in spans] == [4, 4])
        requests = run_together(model, prompts)
    assert [request.error for request in requests] == [None, None]
    assert tokens_of(request.reply() for request in requests) == alone(reference, prompts)


def test_shorter_prompts_that_keep_coming_do_not_starve_a_long_one(tiny):
    with load(tiny(**LONG), parallel=3) as model:
        ends = []
        watch_passes(model, lambda spans: ends.extend(span.position + len(span.token_ids) for span in spans))
        run_together(model, [words(0, 1500), *(words(seed, 512) for seed in range(1, 21))], {"max_new_tokens": 1})
    assert 512 in ends[ends.index(1500) :]


def test_a_request_that_waits_for_pages_is_not_matched_again_in_each_pass(tiny, monkeypatch):
    monkeypatch.setattr("hybridload.planning.planner.wished_capacity", lambda *_: Capacity(2, 2))
    with load(tiny(**LONG), context=512) as model:
        cache = model._engine.scheduler.cache
        cache.match = Mock(wraps=cache.match)
        requests = run_together(model, [words(seed, 300) for seed in range(2)], SAMPLED | {"max_new_tokens": 50})
    assert [len(request.steps) for request in requests] == [50, 50]
    assert cache.match.call_count < 10


def test_a_stream_does_not_lose_its_place_to_a_run_of_accepted_draft_tokens(tiny, monkeypatch):
    reference, settings = tiny(**LONG), {"max_new_tokens": 14, "temperature": 0, "ignore_eos": True}
    fix_draft_length(monkeypatch, 5)
    with load(reference, draft=reference.folder, parallel=1) as model:
        engine, reader = model._engine, threading.Event()
        streamed, other = (engine.completion(words(seed, 20), settings) for seed in range(2))
        streamed.keep_pace_with(reader)
        for request in (streamed, other):
            engine.submit(request)
        wait_until(lambda: other.is_done)
    assert len(streamed.steps) == 14


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5"])
@pytest.mark.parametrize("parallel", [None, 4])
def test_an_automatic_context_leaves_room_for_the_states_of_a_batch(tiny, family, parallel):
    with load(tiny(family, max_position_embeddings=2**24), ram="600M", parallel=parallel) as model:
        assert model.plan.context < 2**24
        assert model.plan.parallel == (parallel or 8)
