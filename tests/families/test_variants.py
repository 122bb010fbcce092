"""The other forms that Gemma 4, Nemotron, Kimi-Linear and the sparse families come in, and those that are refused."""

import json

import numpy as np
import pytest
from support import kimi_k3
from support.converting import convert, gguf_types
from support.drafting import GREEDY, blurred, fix_draft_length
from support.exercising import refusal
from support.feeding import fed, logits_of
from support.peer import assert_llama_cpp_agrees
from support.rewriting import changed, edited_gguf
from support.streaming import assert_same_bits
from support.tiny import LONG_IDS, TOKEN_IDS, YARN, assert_close, edit_json

import hybridload
from hybridload import HybridLoadError
from hybridload.architecture.family import GgufFields
from hybridload.checkpoint.identity import from_config, from_metadata
from hybridload.formats.headers import read_header

DENSE_GEMMA = {"enable_moe_block": False, "num_experts": None, "top_k_experts": None, "moe_intermediate_size": None}
NO_CAP = {"final_logit_softcapping": None}
STRETCHED = {
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "factor": 4.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma4", DENSE_GEMMA),
        ("gemma4", {"attention_k_eq_v": False, "rope_parameters": STRETCHED, **NO_CAP}),
        ("gemma4", {"num_experts": 64}),  # as many as it is wide, so that the router's scale could pass for theirs
        ("nemotron_h_moe", {"moe_latent_size": None, "n_group": 4, "topk_group": 2}),
        ("nemotron_h", {"mlp_bias": True}),
        ("bailing_hybrid", {"num_shared_experts": 2, "q_lora_rank": None, "rope_parameters": YARN}),
    ],
)
def test_a_variant_runs_from_both_formats_and_in_llama_cpp(tiny, tmp_path, family, changes):
    model = tiny(family, **changes)
    for path in (model.folder, model.gguf):
        assert_close(logits_of(path), model.logits())
    assert_llama_cpp_agrees(model, tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("nemotron_h_moe", {"hybrid_override_pattern": "*-EM"}),
        ("nemotron_h", {"use_bias": True, "use_conv_bias": False}),
        ("kimi_linear", {"norm_topk_prob": False}),
        ("deepseek_v32", {"rope_parameters": {**YARN, "mscale": 0.7, "mscale_all_dim": 0.7}}),
    ],
)
def test_a_variant_that_no_gguf_can_describe_runs_from_safetensors(tiny, tmp_path, family, changes):
    model = tiny(family, **changes)
    assert_close(logits_of(model.folder), model.logits())
    with pytest.raises(HybridLoadError, match="cannot describe"):
        convert(model.folder, tmp_path / "model.gguf")


@pytest.mark.parametrize(
    "family", ["gemma4", "gemma4_e2b", "nemotron_h_moe", "kimi_linear", "kimi_k3", "bailing_hybrid"]
)
def test_a_long_text_agrees_with_transformers_also_after_going_far_back(tiny, family):
    reference, ids = tiny(family, max_position_embeddings=1024), LONG_IDS[:700]
    with hybridload.load(reference.folder, threads=2) as model:
        logits = model.logits(ids)
        np.testing.assert_array_equal(fed(model, ids, [255, 2, 1, 441, 1]), logits)
        for length in (690, 300, 700):
            assert model.generate(ids[:length], max_new_tokens=1).token_ids == [logits[length - 1, :300].argmax()]
    assert_close(logits, reference.logits(ids))


@pytest.mark.parametrize("family", ["gemma4", "gemma4_e2b", "nemotron_h_moe", "kimi_linear", "kimi_k31"])
def test_rejected_drafts_leave_no_trace_in_a_window_or_a_state(tiny, family, monkeypatch, tmp_path):
    fix_draft_length(monkeypatch, 4)
    target = tiny(family, tie_word_embeddings=False)
    with hybridload.load(target.folder, draft=blurred(target, tmp_path), quant="F32", threads=1) as model:
        reply = model.generate(TOKEN_IDS, **GREEDY)
        logits = model.logits(ids := TOKEN_IDS + reply.token_ids)
    assert 0 < reply.stats.accepted_tokens < reply.stats.drafted_tokens
    assert reply.token_ids == logits[len(TOKEN_IDS) - 1 : -1, :300].argmax(1).tolist()
    assert_close(logits, target.logits(ids))


@pytest.mark.parametrize("form", ["folder", "gguf"])
@pytest.mark.parametrize("family", ["gemma4", "nemotron_h_moe"])
def test_stacked_and_ungated_experts_stream_from_disk(tiny, family, form):
    assert_same_bits(getattr(tiny(family, moe_intermediate_size=256), form), 0.7)


def test_nemotrons_grouped_norm_survives_the_ktransformers_layout(tiny, tmp_path):
    model = tiny("nemotron_h_moe")
    assert_close(logits_of(convert(model.folder, tmp_path / "merged", format="ktransformers")), model.logits())


def test_kimi_as_transformers_saves_it(tiny, tmp_path):
    model = tiny("kimi_linear")
    edit_json(model.save(tmp_path) / "config.json", drop=["linear_attn_config"])
    assert_close(logits_of(tmp_path), model.logits())


def test_a_nemotron_gguf_skips_its_mtp_layer(tiny, tmp_path):
    model = tiny("nemotron_h_moe")
    with edited_gguf(model.gguf, path := tmp_path / "model.gguf") as contents:
        contents.keys |= {"nemotron_h_moe.block_count": 5, "nemotron_h_moe.nextn_predict_layers": 1}
        contents.keys["nemotron_h_moe.attention.head_count_kv"] += [2]
        contents.keys["nemotron_h_moe.feed_forward_length"] += [32]
        contents.put("blk.4.nextn.eh_proj.weight", np.ones((64, 128)))
    assert_close(logits_of(path), model.logits())


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("gemma4", {"blk.0.ffn_gate_inp.scale": "F32", "blk.0.ffn_down_exps.scale": "F32"}),
        ("glm_moe_dsa", {"blk.0.indexer.proj.weight": "F32", "blk.0.indexer.attn_k.weight": "Q8_0"}),
        ("kimi_linear", {"blk.0.ssm_conv1d_q.weight": "F32", "blk.0.ssm_f_a.weight": "Q8_0"}),
        ("nemotron_h_moe", {"blk.0.ssm_norm.weight": "F32", "blk.0.ssm_in.weight": "Q4_0"}),
    ],
)
def test_small_and_sensitive_tensors_keep_their_bits(tiny, tmp_path, family, expected):
    types = gguf_types(convert(tiny(family).folder, tmp_path / "model.gguf", type="Q4_0"))
    assert {name: types[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("family", "fields", "words"),
    [
        ("gemma4_e2b", {"vocab_size_per_layer_input": 256}, "has vocab_size_per_layer_input = 256"),
        ("gemma4", {"num_kv_shared_layers": 1}, "has no layer like layer 2"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "sets use_bidirectional_attention = 'all'"),
        ("gemma4", {"per_layer_config": {"2": {"intermediate_size": 8}}}, "sets per_layer_config"),
        ("gemma4", {"top_k_experts": "two"}, "has top_k_experts = 'two'"),
        ("deepseek_v32", {"indexer_rope_interleave": True}, "sets indexer_rope_interleave = True"),
        ("deepseek_v32", {"index_head_dim": 8}, "has index_head_dim = 8"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full", "full"]}, "first layer no indexer"),
        ("nemotron_h", {"time_step_limit": [0.0, 0.5]}, "sets time_step_limit"),
        ("nemotron_h", {"num_hidden_layers": 2}, "has num_hidden_layers = 2, but 3"),
        ("nemotron_h_moe", {"mlp_hidden_act": "silu"}, "sets mlp_hidden_act = 'silu'"),
        ("kimi_linear", {"mla_use_nope": False}, "sets mla_use_nope = False"),
        ("kimi_linear", {"linear_attn_config": {"gate_lower_bound": -5}}, "sets 'gate_lower_bound'"),
        ("kimi_k3", {"hidden_act": "silu"}, "sets hidden_act = 'silu'"),
        ("kimi_k31", {"dsa_config": kimi_k3.INDEXER | {"index_topk_freq": 2}}, "sets index_topk_freq = 2"),
        ("kimi_k31", {"dsa_config": kimi_k3.INDEXER | {"index_rope_dim": 8}}, "sets index_rope_dim = 8"),
        ("kimi_k31", {"dsa_config": kimi_k3.INDEXER | {"dsa_layers": []}}, "sets dsa_layers = []"),
        ("kimi_k31", {"dsa_config": kimi_k3.INDEXER | {"new_idea": 2}}, "sets new_idea = 2"),
        ("kimi_linear", {"num_experts_per_tok": 3, "num_experts_per_token": 2}, "contradicts itself"),
    ],
)
def test_a_config_that_we_cannot_obey_is_refused_by_name(tiny, tmp_path, family, fields, words):
    edit_json(tiny(family).copy(tmp_path) / "config.json", **fields)
    assert words in str(refusal(tmp_path))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gemma4_e2b", "feed_forward_length", [128, 128, 128, 128, 256, 256]),
        ("gemma4_e2b", "attention.shared_kv_layers", 2),
        ("nemotron_h_moe", "feed_forward_length", [0, 32, 0, 64]),
    ],
)
def test_a_key_that_we_cannot_obey_is_refused_by_name(tiny, tmp_path, family, key, value):
    assert f"sets {key} = {value}" in str(refusal(changed(tiny(family), tmp_path, {key: value})))


@pytest.mark.parametrize(
    "family", ["gemma4", "gemma4_e2b", "glm_moe_dsa", "nemotron_h_moe", "kimi_linear", "kimi_k31", "bailing_hybrid"]
)
def test_no_bad_value_of_a_field_or_key_escapes_as_an_exception(tiny, family):
    values, header = json.loads((tiny(family).folder / "config.json").read_text()), read_header(tiny(family).gguf)
    architecture = header.metadata["general.architecture"]
    prefix = f"{architecture}."
    keys = {key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)}
    for bad in (None, -1, 0, 2.5, 2**40, "text", [], [0], [[1]], {"0": 1}):
        found = [from_config(values | {name: bad}, "file") for name in values]
        found += [from_metadata(GgufFields(keys | {key: bad}, "file", header.tensors), architecture) for key in keys]
        assert all(each.spec or each.findings.problems or each.unknown for each in found)
