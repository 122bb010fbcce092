"""Ling 3 as it is published, its variants, and each term that it has beyond Kimi-Linear's."""

import json

import numpy as np
import pytest
import torch
from support.converting import convert
from support.exercising import refusal
from support.feeding import fed, logits_of
from support.hyper_connected import pack_experts, rounded_to_fp4
from support.mtp import with_mtp
from support.peer import assert_llama_cpp_agrees
from support.rewriting import changed, edited_gguf, edited_safetensors
from support.streaming import assert_same_bits
from support.tiny import ROUNDED, TOKEN_IDS, UNROUNDED, YARN, assert_close, edit_json, errors
from support.vocabularies import TEXTS, pipeline_of, vocabulary_with, with_rule

import hybridload
from hybridload.architecture.family import GgufFields
from hybridload.architecture.metadata import gguf_from_config
from hybridload.checkpoint.identity import from_config, from_metadata
from hybridload.formats.headers import read_header

FAMILY = "bailing_hybrid"
# What public copies of a Ling-3.0-tiny's config and of a multimodal Ling's text_config have in common.
_RELEASED = {
    **dict.fromkeys(("kda_safe_gate", "linear_silu", "moe_router_enable_expert_bias", "no_kda_lora"), True),
    **dict.fromkeys(("norm_topk_prob", "use_qk_norm"), True),
    **dict.fromkeys(("mtp_use_kda", "scale_router_input", "up_proj_norm", "use_kda_lora", "use_mla_nope"), False),
    **dict.fromkeys(("use_nGPT", "value_norm"), False),
    **dict.fromkeys(("head_dim", "qk_nope_head_dim", "v_head_dim"), 128),
    "auto_map": {"AutoConfig": "configuration_bailing_moe_v3.BailingMoeV3Config"},
    "gated_attention_proj_granularity_type": "head_wise",
    "group_norm_size": 1,
    "kda_lower_bound": -5,
    "kv_lora_rank": 512,
    "n_group": 8,
    "num_experts_per_tok": 8,
    "num_kv_heads_for_linear_attn": 0,
    "partial_rotary_factor": 0.5,
    "qk_rope_head_dim": 64,
    "rms_norm_eps": 1e-6,
    "rope_theta": 6_000_000,
    "rotary_dim": 64,
    "routed_scaling_factor": 2.5,
    "router_dtype": "fp32",
    "score_function": "sigmoid",
    "short_conv_kernel_size": 4,
    "topk_group": 4,
    "vocab_size": 157_184,
}
TINY = _RELEASED | {
    **dict.fromkeys(("attention_dropout", "embedding_dropout", "output_dropout", "mtp_loss_scaling_factor"), 0.0),
    **dict.fromkeys(("expert_swiglu_limit_list", "share_expert_swiglu_limit_list")),
    **dict.fromkeys(("moe_intermediate_size", "moe_shared_expert_intermediate_size"), 512),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 16),
    "rope_interleave": True,
    "seq_aux": True,
    "use_bias": False,
    "use_qkv_bias": False,
    "architectures": ["BailingMoeV3ForCausalLM"],
    "first_k_dense_replace": 1,
    "hidden_size": 1536,
    "intermediate_size": 4608,
    "layer_group_size": 4,
    "max_position_embeddings": 131_072,
    "max_window_layers": 20,
    "num_experts": 128,
    "num_hidden_layers": 24,
    "num_shared_experts": 1,
    "q_lora_rank": 256,
    "qk_head_dim": 192,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
MULTIMODAL = _RELEASED | {
    **dict.fromkeys(("image_patch_token", "image_start_token", "video_patch_token", "video_start_token"), 157_157),
    **dict.fromkeys(("moe_intermediate_size", "moe_shared_expert_intermediate_size"), 768),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 32),
    "expert_swiglu_limit_list": [0] * 35 + [4] * 7,
    "first_k_dense_replace": 2,
    "hidden_size": 2560,
    "intermediate_size": 6144,
    "layer_group_size": 6,
    "max_position_embeddings": 262_144,
    "mrope_section": [8, 12, 12],
    "num_experts": 512,
    "num_hidden_layers": 42,
    "num_nextn_predict_layers": 1,
    "q_lora_rank": None,
    "share_expert_swiglu_limit_list": [0] * 34 + [5] * 6 + [7] * 2,
}
RULE = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"


@pytest.mark.parametrize("config", [TINY, {"model_type": "bailing_moe_v3_vl", "text_config": MULTIMODAL}])
def test_the_releases_config_passes_as_it_is(config):
    identity = from_config(config, "config")
    assert (identity.family.name, identity.findings.refusals, identity.findings.texts("warning")) == (FAMILY, [], [])
    assert [len(rope.frequencies) for rope in identity.spec.ropes] == [32]


def test_yarn_may_have_vllms_name():
    stretch = {"factor": 4.0, "original_max_position_embeddings": 131_072}
    usual, named = (from_config(TINY | {"rope_scaling": stretch | {"type": x}}, "") for x in ("yarn", "deepseek_yarn"))
    assert named.spec.ropes == usual.spec.ropes != from_config(TINY, "").spec.ropes


@pytest.mark.slow
def test_the_releases_heads_agree_on_each_device_and_in_llama_cpp(tiny, gpu, tmp_path):
    names = ("num_attention_heads", "num_key_value_heads", "head_dim", "kv_lora_rank", "qk_nope_head_dim")
    names += ("qk_rope_head_dim", "v_head_dim", "n_group", "topk_group", "num_experts_per_tok", "q_lora_rank")
    model = tiny(FAMILY, num_experts=32, **{name: MULTIMODAL[name] for name in names})
    assert_llama_cpp_agrees(model, tmp_path)
    with hybridload.load(model.gguf, device="cpu", threads=1, context=64) as loaded:
        assert_close(whole := loaded.logits(TOKEN_IDS), model.logits())
        np.testing.assert_array_equal(fed(loaded, TOKEN_IDS, [5, 1, 17, 2, 23]), whole)
    with hybridload.load(model.folder, device="cuda", context=48, threads=1) as loaded:
        assert loaded.plan.gpu_layers == 3
        assert_close(fed(loaded, TOKEN_IDS[:11], [10, 1]), model.logits()[:11])


def test_every_norm_takes_the_configs_epsilon(tiny):
    model = tiny(FAMILY, rms_norm_eps=0.5)
    latent = model.reference.model.layers[2].self_attn
    latent.q_a_layernorm.variance_epsilon = latent.kv_a_layernorm.variance_epsilon = 0.5  # transformers fixes these
    for path in (model.folder, model.gguf):
        assert_close(logits_of(path), model.logits())


def test_its_clamped_experts_stream_from_disk(tiny):
    assert_same_bits(tiny(FAMILY, moe_intermediate_size=256).folder, 0.7)


def test_the_text_model_of_a_multimodal_one_runs_from_both_formats(tiny, tmp_path):
    model, sections = tiny(FAMILY), [2, 3, 3]
    with edited_safetensors(model.copy(tmp_path)) as tensors:
        tensors |= {f"{name}.weight": torch.ones(4) for name in ("model.visual.merger.norm", "linear_proj.0")}
    text = json.loads((tmp_path / "config.json").read_text()) | {"mrope_section": sections}
    del text["model_type"], text["architectures"]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bailing_moe_v3_vl", "text_config": text}))
    assert_close(logits_of(tmp_path), model.logits())
    assert_close(logits_of(changed(model, tmp_path, {"rope.dimension_sections": [*sections, 0]})), model.logits())


@pytest.mark.parametrize("exponents", [torch.uint8, torch.float8_e8m0fnu], ids=str)
def test_its_fp4_experts_run_in_place(tiny, tmp_path, exponents):
    model = tiny(FAMILY)
    with edited_safetensors(model.copy(tmp_path / "plain")) as plain:
        plain |= {name: rounded_to_fp4(each) for name, each in plain.items() if ".experts." in name}
    with edited_safetensors(pack_experts(model.copy(tmp_path / "fp4"))) as packed:
        for name in [name for name in packed if name.endswith(".scale")]:
            packed[name.replace(".scale", ".weight_scale_inv")] = packed.pop(name).view(exponents)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "routed_experts_quant_method": "mxfp4"}
    edit_json(tmp_path / "fp4/config.json", quantization_config=settings)
    assert_close(logits_of(tmp_path / "fp4"), logits_of(tmp_path / "plain"), ROUNDED)


def test_a_forks_gguf_has_other_names_and_may_keep_the_sign_of_a(tiny, tmp_path):
    with edited_gguf(tiny(FAMILY).gguf, path := tmp_path / "fork.gguf") as contents:
        for name in [name for name in contents.tensors if name.endswith(("ssm_f_a.weight", "ssm_g_a.weight"))]:
            contents.tensors[name.replace("_a.", ".")] = contents.tensors.pop(name)
        with hybridload.open(tiny(FAMILY).gguf) as checkpoint:
            contents.put("blk.0.ssm_a", -checkpoint["blk.0.ssm_a"].numpy())
    assert_close(logits_of(path), tiny(FAMILY).logits())


def test_an_early_gguf_of_the_release_gets_the_limits_that_it_lacks(tiny):
    release = from_config(MULTIMODAL | {"model_type": FAMILY}, "config")
    keys = gguf_from_config(release.family, release.config(), release.spec)[0]
    del keys["swiglu_clamp_exp"], keys["swiglu_clamp_shexp"]
    found = from_metadata(GgufFields(keys, "file", read_header(tiny(FAMILY).gguf).tensors), "bailingmoe3")
    assert (found.spec.layers, found.findings.texts("warning")) == (release.spec.layers, [])


def test_the_mtp_layer_keeps_its_own_limit_through_both_formats(tiny, tmp_path):
    back = convert(convert(with_mtp(tiny, FAMILY, tmp_path / "hf"), tmp_path / "first.gguf"), tmp_path / "back")
    keys = read_header(convert(back, tmp_path / "second.gguf")).metadata
    assert list(keys["bailingmoe3.swiglu_clamp_exp"]) == [0, 0.5, 0, 0.25]


def test_it_runs_as_transformers_saves_it(tiny, tmp_path):
    assert_close(logits_of(tiny(FAMILY).save(tmp_path)), tiny(FAMILY).logits())


@pytest.mark.parametrize("changes", [{"kda_safe_gate": False}, {"rope_parameters": YARN | {"mscale_all_dim": 1.0}}])
def test_a_variant_that_llama_cpp_lacks_runs_from_safetensors(tiny, tmp_path, changes):
    model = tiny(FAMILY, **changes)
    assert_close(logits_of(model.folder), model.logits())
    with pytest.raises(hybridload.HybridLoadError, match="cannot describe"):
        convert(model.folder, tmp_path / "model.gguf")


@pytest.mark.parametrize(
    "change",
    [
        {"kda_lower_bound": -1.0},
        {"expert_swiglu_limit_list": [0, 0, 0]},
        {"share_expert_swiglu_limit_list": [0, 0, 0]},
        {"rope_interleave": False},
        {"routed_scaling_factor": 1.0},
        {"topk_group": 4},
    ],
    ids=str,
)
def test_the_tiny_model_depends_on_each_setting(tiny, change):
    assert errors(logits_of(tiny(FAMILY).folder, overrides=change), tiny(FAMILY).logits()).max() > 3 * UNROUNDED


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("architectures", ["BailingMoeV2_5ForCausalLM"]),
        ("no_kda_lora", False),
        ("gated_attention_proj_granularity_type", "element_wise"),
        ("use_mla_nope", True),
    ],
)
def test_other_variants_are_refused_by_name(tiny, tmp_path, name, value):
    edit_json(tiny(FAMILY).copy(tmp_path) / "config.json", **{name: value})
    assert f"sets {name} = {value!r}" in str(refusal(tmp_path))


def test_a_gguf_splits_text_by_the_releases_rule(tiny, tmp_path):
    theirs = pipeline_of(with_rule(tiny(FAMILY).copy(tmp_path / "hf"), RULE))
    path = convert(tmp_path / "hf", tmp_path / "model.gguf")
    ours = hybridload.load_tokenizer(vocabulary_with(path, tmp_path / "as.gguf", {"tokenizer.ggml.pre": "bailingmoe2"}))
    for text in (*TEXTS, "the user'S  \n\n the?!\n and"):
        assert ours.encode(text) == theirs.encode(text).ids
