"""Models that are spread over two emulated GPUs, against transformers; and which GPUs a model gets by default."""

import logging
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support.adapters import ATTENTION, EXPERTS, adapted
from support.drafting import GREEDY, WatchedHead, assert_greedy
from support.eagle_head import EagleHead
from support.feeding import backend_of, fed
from support.gpus import LARGE, fix_crossover, vram_for
from support.mtp import drafted_rounds, logits_in, with_mtp
from support.tiny import LONG_IDS, TOKEN_IDS, assert_close, errors

import hybridload
from hybridload import HybridLoadError
from hybridload.backends import layerwise, pipeline
from hybridload.errors import OptionError
from hybridload.planning import planner

pytestmark = pytest.mark.slow
SIZES = [38, 4, *[1] * 6]  # a prompt, a draft's worth, and decoding
OPTIONS = {"context": 48, "threads": 1}
ONE = {**OPTIONS, "parallel": 1, "conversations": 1}  # so that the KV cache is small beside the experts
BOTH = {**OPTIONS, "device": "cuda:0,1"}


@pytest.fixture
def cards(emulated_cards):
    return emulated_cards("plain", "plain")


@pytest.fixture
def moe(tiny):
    return tiny("qwen3_moe", **LARGE)


@pytest.fixture
def short_chunks(monkeypatch):
    """Chunks of 16 tokens, so that a prompt of several is quick to emulate."""
    monkeypatch.setattr(planner.Planner, "longest_chunk", lambda *_: 16)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def assert_within_plan(cards, plan):
    for card, stage in zip(cards, plan.stages[1:], strict=True):
        assert 0 < card.peak_allocated <= stage.memory.total - 2**22  # CUDA may round up by that much
        assert card.allocated == card.pinned == 0


@pytest.mark.parametrize(
    "family",
    [
        # Recurrent states; a sliding window; carried n-gram rows; a carried selection; carried choices of experts.
        *("qwen3_next", "gemma3", "qwen4_exp", "glm_moe_dsa", "deepseek_v4"),
        # A copy of an earlier layer's KV cache; attention residuals.
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("deepseek_v41", "kimi_k31")),
    ],
)
def test_states_and_carried_values_cross_between_gpus(tiny, cards, family):
    with hybridload.load(tiny(family).folder, **BOTH) as model:
        assert_close(fed(model, TOKEN_IDS, SIZES), tiny(family).logits())
    assert [stage.device for stage in model.plan.stages if stage.layers] == ["cuda:0", "cuda:1"]
    assert_within_plan(cards, model.plan)


@pytest.mark.parametrize("missing_experts", ["shared", "streamed"])
def test_each_gpu_has_its_own_pool_of_experts(moe, cards, monkeypatch, caplog, missing_experts):
    fix_crossover(monkeypatch, missing_experts)
    with hybridload.load(moe.gguf, vram=vram_for(moe.gguf, experts=0.25, **ONE), **ONE) as model:
        assert_close(fed(model, TOKEN_IDS, SIZES), moe.logits())
        counts = [stage.expert_counts() for stage in backend_of(model).stages[1:]]
    assert all(0 < stage.gpu.slots < stage.gpu.experts for stage in model.plan.stages[1:])
    assert all(each.gpu_hits and each.bytes_to_gpu for each in counts)
    assert_within_plan(cards, model.plan)
    assert not warnings_in(caplog)


def test_a_long_prompt_overlaps_and_the_prefix_cache_goes_back_into_it(tiny, cards, short_chunks, monkeypatch):
    reference, document = tiny("qwen3_5"), LONG_IDS[:72]
    monkeypatch.setattr(pipeline, "run_side_by_side", side_by_side := Mock(wraps=pipeline.run_side_by_side))
    with hybridload.load(reference.folder, **BOTH | {"context": 96}) as model:
        for question in ([5, 6, 7], [8, 9], [10]):
            reply = model.generate(document + question, **GREEDY | {"max_new_tokens": 2})
            assert_greedy(reference, document + question, reply)
    assert max(len(call.args[0]) for call in side_by_side.call_args_list) == 3  # the CPU and both GPUs
    assert reply.stats.cached_tokens > 3 * 16
    assert_within_plan(cards, model.plan)


def test_gpus_that_lack_experts_overlap_on_groups_of_chunks(moe, cards, short_chunks, monkeypatch):
    fix_crossover(monkeypatch, "streamed")
    monkeypatch.setattr(layerwise, "PREFILL_TOKENS", (32,))
    monkeypatch.setattr(layerwise, "run_side_by_side", side_by_side := Mock(wraps=layerwise.run_side_by_side))
    options, prompt = ONE | {"context": 96}, LONG_IDS[:96]
    with hybridload.load(moe.gguf, vram=vram_for(moe.gguf, experts=0.3, **options), **options) as model:
        assert_close(model.logits(prompt), moe.logits(prompt))
        sent = [stage.expert_counts().bytes_to_gpu for stage in backend_of(model).stages[1:]]
    steps = [{job.args[0] for job in call.args[0]} for call in side_by_side.call_args_list]  # of stages at work
    assert sum(stages >= {1, 2} for stages in steps) >= 6  # of the 12 steps that each GPU has
    pools = [stage.gpu for stage in model.plan.stages[1:]]
    assert all(0 < size <= 3 * pool.experts * pool.slot_bytes for size, pool in zip(sent, pools, strict=True))
    assert_within_plan(cards, model.plan)


def test_an_mtp_layer_runs_on_the_last_gpu(tiny, cards, tmp_path, monkeypatch):
    folder = with_mtp(tiny, "glm4_moe", tmp_path)
    ours, the_cpus = (drafted_rounds(folder, monkeypatch, device=device) for device in ("cuda:0,1", "cpu"))
    assert errors(logits_in(ours), logits_in(the_cpus)).max() < 0.02


def test_an_eagle_head_takes_hidden_states_from_both_gpus(tiny, cards, tmp_path, monkeypatch):
    target, layers = tiny(num_hidden_layers=4), (3, 0, 1)
    head = EagleHead.random(eagle_aux_hidden_state_layer_ids=list(layers))
    with hybridload.load(target.folder, draft=head.save(tmp_path / "head"), quant="F32", **BOTH) as model:
        watched = WatchedHead(model, monkeypatch)
        reply = model.generate(TOKEN_IDS[:12], **GREEDY | {"max_new_tokens": 4})
    assert [stage.has_draft for stage in model.plan.stages] == [False, False, True]
    assert_greedy(target, TOKEN_IDS[:12], reply)
    assert watched.rounds
    for tokens, draft_tokens, logits in watched.rounds:
        assert errors(logits, head.logits(target.reference, tokens, draft_tokens, layers)).max() < 0.02
    assert_within_plan(cards, model.plan)


def test_a_lora_applies_on_both_gpus(moe, cards, tmp_path):
    adapter = adapted(moe, tmp_path, target_modules=[*ATTENTION, "lm_head"], target_parameters=EXPERTS)
    with hybridload.load(moe.gguf, lora=adapter.folder, **BOTH) as model:
        assert_close(model.logits(TOKEN_IDS[:12]), adapter.logits()[:12])
    assert_within_plan(cards, model.plan)


def test_a_transformers_model_spreads_over_both_gpus(moe, cards):
    model = hybridload.load_transformers(moe.gguf, **BOTH)
    before = [card.launches for card in cards]
    with torch.inference_mode():
        assert_close(model(torch.tensor([TOKEN_IDS[:12]])).logits[0].float().numpy(), moe.logits()[:12])
    assert np.greater([card.launches for card in cards], before).all()


def test_a_gpu_that_is_not_needed_is_not_started(moe, cards, caplog):
    cards[1].fails = True
    with hybridload.load(moe.gguf, **OPTIONS) as model:
        assert (model.plan.device, cards[1].peak_allocated, cards[1].launches) == ("cuda:0", 0, 0)
    assert not warnings_in(caplog)


@pytest.mark.parametrize("faulty", [0, 1])
@pytest.mark.parametrize(
    ("fault", "value", "message"),
    [
        ("miscomputes", True, "disagree on BF16"),
        ("fails", True, "illegal memory access"),
        ("capability", 75, "compute capability 7.5"),
        ("memory", 2**21, "of VRAM|Too little memory"),
    ],
)
def test_a_faulty_gpu_is_left_out_unless_it_was_named(moe, cards, caplog, faulty, fault, value, message):
    vram = vram_for(moe.gguf, experts=0.3, **OPTIONS)
    setattr(cards[faulty], fault, value)
    with pytest.raises(HybridLoadError, match=f"(?=.*cuda:{faulty}).*({message})"):
        hybridload.load(moe.gguf, vram=vram, **BOTH)
    with hybridload.load(moe.gguf, vram=vram, **OPTIONS) as model:
        assert model.plan.device == f"cuda:{1 - faulty}"
        assert fault == "fails" or cards[faulty].allocated == 0  # CUDA frees nothing after a kernel's fault
        assert_close(model.logits(TOKEN_IDS[:4]), moe.logits()[:4])
    (warning,) = warnings_in(caplog)
    assert f"cuda:{faulty} is left out" in warning or f"free on cuda:{faulty}" in warning


def test_a_gpu_that_fails_in_a_long_prompt_is_named(tiny, cards, short_chunks):
    with hybridload.load(tiny().folder, **BOTH) as model:
        cards[0].fails = True
        with pytest.raises(HybridLoadError, match="cuda:0 failed while the model was running"):
            model.generate(TOKEN_IDS[:40], max_new_tokens=1)
    assert cards[1].allocated == 0


def test_a_vram_of_0_keeps_a_model_off_that_gpu(moe, cards):
    with hybridload.load(moe.gguf, vram=[0, "1G"], **OPTIONS) as model:
        assert (model.plan.device, model.plan.advice) == ("cuda:1", [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:0,0"}, "each GPU occurs once"),
        ({"device": "cuda:0,cuda:1"}, "as in 'cuda:0,1'"),
        ({"device": "cuda:0,"}, "as in 'cuda:0,1'"),
        ({"vram": []}, "a list with one for each GPU"),
        ({"vram": ["1G", "much"]}, "'much' is not a size"),
        ({"vram": ["1G"] * 3}, "3 sizes, and CUDA sees 2"),
        ({"vram": ["1G"] * 2, "device": "cuda"}, "2 sizes, and device='cuda' names 1"),
    ],
    ids=str,
)
def test_options_that_do_not_suit_the_gpus_are_refused(cards, options, message):
    with pytest.raises(OptionError, match=message):
        hybridload.load("absent", **options)


def test_a_model_needs_a_layer_for_each_gpu(tiny, cards):
    with pytest.raises(OptionError, match="each GPU needs one"):
        hybridload.load(tiny(num_hidden_layers=1).folder, **BOTH)
