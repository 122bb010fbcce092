"""Kimi-K3 and K3.1 as they are published, and each term that they add to Kimi-Linear."""

import json

import numpy as np
import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from support.converting import convert, gguf_types
from support.feeding import fed, logits_of
from support.peer import assert_llama_cpp_agrees
from support.rewriting import changed, edited_safetensors, with_weights
from support.streaming import assert_same_bits
from support.tiny import TOKEN_IDS, UNROUNDED, assert_close, errors

import hybridload
from hybridload.checkpoint.identity import from_config

_FULL = [*range(4, 93, 4), 93]
_MXFP4 = {"format": "mxfp4-pack-quantized"}
_WEIGHTS = {"group_size": 32, "num_bits": 4, "scale_dtype": "torch.uint8", "strategy": "group", "type": "float"}
# The release's text_config, without the fields that transformers gives every config.
RELEASE = {
    "model_type": "kimi_linear",
    "architectures": ["KimiLinearForCausalLM"],
    "auto_map": {"AutoConfig": "configuration_kimi_k3.KimiLinearConfig"},
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "attn_res_block_size": 12,
    "first_k_dense_replace": 1,
    "hidden_act": "situ",
    "hidden_size": 7168,
    "intermediate_size": 33_792,
    "kv_lora_rank": 512,
    "latent_moe_use_norm": True,
    "linear_attn_config": {
        "full_attn_layers": _FULL,
        "gate_lower_bound": -5.0,
        "head_dim": 128,
        "kda_layers": [number for number in range(1, 94) if number not in _FULL],
        "num_heads": 96,
        "short_conv_kernel_size": 4,
        "use_full_rank_gate": True,
    },
    "max_position_embeddings": 1_048_576,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "moe_intermediate_size": 3072,
    "moe_layer_freq": 1,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "num_attention_heads": 96,
    "num_expert_group": 1,
    "num_experts": 896,
    "num_experts_per_token": 16,
    "num_hidden_layers": 93,
    "num_key_value_heads": 96,
    "num_nextn_predict_layers": 0,
    "num_shared_experts": 2,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "quantization_config": {
        **_MXFP4,
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": {**_MXFP4, "targets": ["Linear"], "weights": _WEIGHTS}},
    },
    "rms_norm_eps": 1e-5,
    "routed_expert_hidden_size": 3584,
    "routed_scaling_factor": 1.0,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "use_grouped_topk": True,
    "v_head_dim": 128,
    "vocab_size": 163_840,
}
DSA = {"index_head_dim": 128, "index_num_heads": 32, "index_topk": 2048, "dsa_layers": _FULL}
DSA |= {"index_k_norm_type": "layernorm", "index_rope_dim": 0, "index_skip_topk_offset": 1, "index_topk_freq": 1}
both = pytest.mark.parametrize("family", ["kimi_k3", "kimi_k31"])


def wrapped(family, text):
    return {"model_type": family, "text_config": text, "vision_config": {"patch_size": 14}}


def with_release_heads(tiny, family):
    names = ("num_attention_heads", "num_key_value_heads", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim")
    sizes = {name: RELEASE[name] for name in (*names, "v_head_dim")}
    sizes["linear_attn_config"] = RELEASE["linear_attn_config"] | {"kda_layers": [1], "full_attn_layers": [2]}
    sizes |= {"dsa_config": DSA | {"dsa_layers": [2], "index_topk": 8}} if family == "kimi_k31" else {}
    return tiny(family, num_hidden_layers=2, num_experts=32, num_experts_per_tok=16, **sizes)


def as_released(model, root):
    """Inside its multimodal wrapper, with A_log padded to head_dim, and experts in compressed-tensors' MXFP4."""
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    with edited_safetensors(model.copy(root / "plain")) as plain, edited_safetensors(model.copy(root / "hf")) as packed:
        for name in list(packed):
            tensor = packed.pop(name)
            if ".experts." not in name:
                padded = torch.nn.functional.pad(tensor.float(), (0, 8)) if name.endswith("A_log") else tensor
                packed[f"language_model.{name}"] = padded
                continue
            groups = tensor.float().unflatten(1, (-1, 32))
            scales = 2 ** (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
            codes = levels[((groups / scales).abs()[..., None] - levels).abs().argmin(-1)] * groups.sign()
            plain[name] = (codes * scales).flatten(1).bfloat16()
            packed[f"language_model.{name}_packed"] = pack_fp4_to_uint8(codes.flatten(1))
            packed[f"language_model.{name}_scale"] = (scales[..., 0].log2() + 127).to(torch.uint8)
        packed |= {f"{name}.weight": torch.ones(4) for name in ("vision_tower.patch_embed", "mm_projector.post_norm")}
    text = json.loads((root / "hf/config.json").read_text()) | {"quantization_config": RELEASE["quantization_config"]}
    (root / "hf/config.json").write_text(json.dumps(wrapped("kimi_k3", text)))
    return root / "hf", with_weights(model, root / "plain")


@both
def test_the_releases_config_passes_as_it_is(family):
    identity = from_config(wrapped(family, RELEASE | ({"dsa_config": DSA} if family == "kimi_k31" else {})), "config")
    assert (identity.family.name, identity.findings, identity.spec.streams) == (family, [], 9)


def test_the_releases_layout_runs_in_place_streams_and_converts_without_loss(tiny, tmp_path):
    folder, expected = as_released(tiny("kimi_k3", moe_intermediate_size=1024), tmp_path)
    path = convert(folder, tmp_path / "model.gguf")
    assert gguf_types(path)["blk.1.ffn_up_exps.weight"] == "MXFP4"
    logits = logits_of(folder)
    assert_close(logits, expected, 0.03)  # the experts' inputs have 8 bits
    assert errors(logits_of(path), logits).max() < 0.001
    assert_same_bits(folder, 0.7)


@pytest.mark.slow
@both
def test_the_releases_heads_agree_on_each_device_and_in_llama_cpp(tiny, gpu, tmp_path, family):
    model = with_release_heads(tiny, family)
    assert_llama_cpp_agrees(model, tmp_path)
    with hybridload.load(model.gguf, device="cpu", threads=1, context=64) as loaded:
        assert_close(whole := loaded.logits(TOKEN_IDS), model.logits())
        np.testing.assert_array_equal(fed(loaded, TOKEN_IDS, [5, 1, 17, 2, 23]), whole)
    with hybridload.load(model.folder, device="cuda", context=48, threads=1) as loaded:
        assert loaded.plan.gpu_layers == 2
        assert_close(fed(loaded, TOKEN_IDS[:11], [10, 1]), model.logits()[:11])


def test_a_gguf_of_any_shape_needs_no_key_for_expert_groups(tiny, tmp_path, caplog):
    """llama.cpp's converter writes none, and pruned copies have fewer experts than the release."""
    assert_close(
        logits_of(changed(tiny("kimi_k3"), tmp_path, without=["expert_group_count"])), tiny("kimi_k3").logits()
    )
    assert caplog.text == ""


@both
def test_every_norm_takes_the_configs_epsilon(tiny, family):
    model = tiny(family, rms_norm_eps=0.5, embedding_gain=8)
    for path in (model.folder, model.gguf):
        assert_close(logits_of(path), model.logits())


@pytest.mark.parametrize(
    "change",
    [
        {"activation_situ_beta": 4.0},
        {"activation_situ_linear_beta": 25.0},
        {"attn_res_block_size": 3},
        {"linear_attn_config": {"gate_lower_bound": -1.0}},
        {"dsa_config": {"index_topk": 48}},
    ],
    ids=str,
)
def test_the_tiny_model_depends_on_each_setting(tiny, change):
    model, ((name, value),) = tiny("kimi_k31"), change.items()
    value = getattr(model.reference.config, name) | value if isinstance(value, dict) else value
    assert errors(logits_of(model.folder, overrides={name: value}), model.logits()).max() > 3 * UNROUNDED
