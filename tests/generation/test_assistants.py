"""Gemma 4's assistant models as drafts, against transformers."""

import shutil

import pytest
import transformers
from support.assistant import assistant_logits, build_assistant
from support.converting import convert
from support.drafting import GREEDY, WatchedHead, draft_of, fix_draft_length
from support.feeding import backend_of
from support.releases import RELEASES
from support.tiny import LONG_IDS, ROUNDED, TOKEN_IDS, UNROUNDED, assert_close, edit_json

import hybridload
from hybridload.checkpoint.identity import from_config
from hybridload.speculative.assistant import AssistantDraft

PROMPT, OPTIONS = TOKEN_IDS[:20], {"threads": 1, "context": 64}


@pytest.fixture(scope="module")
def pair(tiny, tmp_path_factory):
    target = tiny("gemma4_e2b")
    return target, build_assistant(target, tmp_path_factory.mktemp("assistant") / "hf")


def assert_drafts_agree(target, assistant, path, monkeypatch, expected_from=None, **options):
    prompts = [PROMPT, [*PROMPT[:15], 7, 8, 9]]  # the second begins in the prefix cache
    with hybridload.load(target.folder, draft="none", **OPTIONS | options) as model:
        expected = [model.generate(each, **GREEDY | {"max_new_tokens": 8}).token_ids for each in prompts]
    with hybridload.load(target.folder, draft=path, **OPTIONS | options) as model, monkeypatch.context() as patch:
        watched = WatchedHead(model, patch)
        for prompt, tokens in zip(prompts, expected):
            reply = watched.generate(prompt, tokens)
            for tokens, draft_tokens, logits in watched.rounds:
                assert_close(
                    logits, assistant_logits(expected_from or assistant.reference, target, tokens, draft_tokens)
                )
        assert reply.stats.cached_tokens
        return model.plan


def test_its_logits_are_those_of_transformers(pair, device, monkeypatch):
    assert_drafts_agree(*pair, pair[1].folder, monkeypatch, device=device)


@pytest.mark.slow
@pytest.mark.parametrize(("kv_type", "bound"), [("F16", UNROUNDED), ("Q8_0", ROUNDED)])
def test_it_reads_a_ring_that_has_gone_round_and_come_back_from_disk(tiny, pair, monkeypatch, tmp_path, kv_type, bound):
    target, assistant = tiny("gemma4_e2b", max_position_embeddings=2**17), pair[1]
    earlier, options = (LONG_IDS * 2)[:1700], {"device": "cpu", "threads": 1, "parallel": 1, "kv_type": kv_type}
    prompt = [*earlier, 5, 6, 7]
    with hybridload.load(target.folder, draft="none", **options) as model:
        expected = model.generate(prompt, **GREEDY | {"max_new_tokens": 8}).token_ids
    options |= {"draft": assistant.folder, "cache_dir": tmp_path}
    with hybridload.load(target.folder, **options) as model:
        assert backend_of(model).states.state_bytes
        model.generate(earlier, max_new_tokens=1)
    with hybridload.load(target.folder, **options) as model:
        watched = WatchedHead(model, monkeypatch)
        assert watched.generate(prompt, expected).stats.cached_tokens == len(earlier)
    tokens, draft_tokens, logits = watched.rounds[0]
    assert_close(logits, assistant_logits(assistant.reference, target, tokens, draft_tokens), bound)


@pytest.mark.slow
def test_it_converts_both_ways(pair, monkeypatch, tmp_path):
    target, assistant = pair
    back = transformers.AutoModelForCausalLM.from_pretrained(convert(assistant.gguf, tmp_path / "back")).float()
    assert_drafts_agree(target, assistant, assistant.gguf, monkeypatch)
    assert_drafts_agree(target, assistant, tmp_path / "back", monkeypatch, expected_from=back)


@pytest.mark.slow
def test_the_unified_one_drafts_for_a_model_whose_layers_share_nothing(tiny, monkeypatch, tmp_path):
    target = tiny("gemma4", enable_moe_block=False)
    assistant = build_assistant(target, tmp_path / "hf", "gemma4_unified_assistant")
    for path in (assistant.folder, assistant.gguf):
        assert_drafts_agree(target, assistant, path, monkeypatch)


@pytest.mark.slow
def test_all_logits_are_computed_where_it_has_centroids(pair, monkeypatch, tmp_path):
    assistant = build_assistant(pair[0], tmp_path / "hf", use_ordered_embeddings=True, num_centroids=32)
    assistant.reference.config.use_ordered_embeddings = False
    assert_drafts_agree(pair[0], assistant, assistant.folder, monkeypatch)


@pytest.mark.slow
def test_the_last_gpu_takes_it_and_the_layers_whose_caches_it_reads(pair, emulated_cards, monkeypatch):
    target, assistant = pair
    emulated_cards(*["plain"] * 5)
    plan = assert_drafts_agree(target, assistant, assistant.folder, monkeypatch, device="cuda:0,1,2,3,4")
    assert (plan.stages[-1].layers, plan.stages[-1].has_draft) == (range(4, 6), True)


@pytest.mark.slow
def test_a_gpu_without_room_for_those_is_refused_with_the_size_that_would_do(pair, emulator, monkeypatch):
    target, assistant = pair
    with pytest.raises(hybridload.HybridLoadError, match="of VRAM") as refusal:
        hybridload.load(target.folder, draft=assistant.folder, device="cuda", vram="1M", **OPTIONS)
    plan = assert_drafts_agree(*pair, assistant.folder, monkeypatch, device="cuda", vram=refusal.value.needed)
    assert plan.gpu_layers == 2


def test_a_batch_keeps_its_replies_and_a_prompt_its_short_way(pair, monkeypatch, tmp_path):
    target, assistant = pair
    prompts, settings = [PROMPT, TOKEN_IDS[25:], TOKEN_IDS[:1]], GREEDY | {"logprobs": 0}
    (tmp_path / "words.txt").write_text("the user and the assistant say hello")
    fix_draft_length(monkeypatch, 3)
    with hybridload.load(target.folder, draft="none", **OPTIONS) as model:
        expected, operations = model.generate_many(prompts, **settings), backend_of(model).stages[0].program.operations
    options = {"draft": assistant.folder, "draft_vocab": tmp_path / "words.txt", **OPTIONS}
    with hybridload.load(target.folder, **options) as model:
        replies = model.generate_many(prompts, **settings)
        assert backend_of(model).stages[0].program.operations == operations
    assert [each.logprobs for each in replies] == [each.logprobs for each in expected]
    assert all(each.stats.drafted_tokens for each in replies)


@pytest.mark.parametrize(
    ("name", "draft", "is_found"),
    [("mtp-model.gguf", "auto", True), ("mtp-other.gguf", "auto", False), ("MTP/mtp-other.gguf", "mtp", True)],
)
def test_it_is_found_as_a_side_file(pair, tmp_path, name, draft, is_found):
    (tmp_path / "MTP").mkdir()
    shutil.copy(pair[0].gguf, tmp_path / "model.gguf")
    shutil.copy(pair[1].gguf, tmp_path / name)
    with hybridload.load(tmp_path, draft=draft, quant="Q8_0", **OPTIONS) as model:
        assert isinstance(draft_of(model), AssistantDraft) == is_found
        assert model.generate(PROMPT, **GREEDY).token_ids


def test_a_releases_config_passes_as_it_is():
    text = {**RELEASES["gemma4_e2b"]["text_config"], "hidden_size": 256, "intermediate_size": 2048}
    text |= {"num_hidden_layers": 4, "num_kv_shared_layers": 4, "num_attention_heads": 4, "use_double_wide_mlp": False}
    text |= {"layer_types": text["layer_types"][1:5], "final_logit_softcapping": None}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = {"model_type": "gemma4_assistant", "backbone_hidden_size": 1536, "text_config": text}
    config |= {"use_ordered_embeddings": True, "num_centroids": 2048, "centroid_intermediate_top_k": 32}
    config |= {"audio_token_id": 258_881, "boi_token_id": 255_999, "image_token_id": 258_880}
    assert from_config(config, "config.json").findings == []


def test_what_does_not_fit_is_refused(pair, tiny, tmp_path):
    target, assistant = pair

    def refused(words):
        return pytest.raises(hybridload.HybridLoadError, match=words)

    with refused("is an assistant, not a model. Pass it as `draft`"):
        hybridload.load(assistant.gguf)
    with refused("no side file"):
        hybridload.load(target.gguf, draft="mtp")
    with refused("a KV cache of 2 heads that are 32 wide, which the target lacks"):
        hybridload.load(tiny("gemma4").folder, draft=assistant.folder)
    edit_json(assistant.copy(tmp_path) / "config.json", backbone_hidden_size=32)
    with refused("pre_projection"):
        hybridload.load(target.folder, draft=tmp_path)
