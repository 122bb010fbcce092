"""MiMo-V2 and its successors: their fields, and their releases' layouts."""

import numpy as np
import pytest
import torch
from support.converting import convert
from support.feeding import logits_of
from support.mimo_v2 import as_released, in_mxfp4, quantize_attention
from support.mtp import drafted_rounds, logits_in, with_mtp
from support.peer import llama_cpp_logits
from support.releases import RELEASES
from support.rewriting import changed, edited_safetensors, with_weights
from support.streaming import assert_same_bits
from support.tiny import ROUNDED, TOKEN_IDS, UNROUNDED, assert_close, edit_json, errors

import hybridload
from hybridload.blocks.attention import Attention
from hybridload.checkpoint.identity import from_config, vet
from hybridload.options import SourceOptions
from hybridload.sources.hub import Preview

pytestmark = pytest.mark.slow

RELEASE = RELEASES["mimo_v2"]
FP8 = RELEASE["quantization_config"]
# With a release's heads, a shard of full attention ends in half a block of rows.
HEADS = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 192, "v_head_dim": 128}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("layernorm_epsilon", 0.3),
        ("attention_value_scale", 0.4),
        ("sliding_window_size", 8),
        ("rope_theta", 30.0),
        ("swa_rope_theta", 3.0),
        ("partial_rotary_factor", 0.5),
        ("routed_scaling_factor", 2.5),
        ("norm_topk_prob", False),
    ],
)
def test_each_field_of_a_release_counts(tiny, tmp_path, caplog, name, value):
    model = tiny("mimo_v2")
    folder = as_released(model, tmp_path)
    assert_close(logits_of(folder), model.logits())
    edit_json(folder / "config.json", **{name: value})
    assert np.median(errors(logits_of(folder), model.logits())) > 2 * UNROUNDED
    assert caplog.text == ""


@pytest.mark.parametrize("fused", [False, True], ids=["V2-Flash", "V2.5"])
def test_attention_that_was_quantized_in_shards(tiny, device, tmp_path, fused):
    model = tiny("mimo_v2", **HEADS)
    packed, plain = as_released(model, tmp_path / "packed"), model.copy(tmp_path / "plain")
    quantize_attention(packed, plain, 4, fused=fused)
    layout = "fused_qkv" if fused else "split"
    edit_json(packed / "config.json", quantization_config=FP8, attention_projection_layout=layout)
    expected = with_weights(model, plain)
    assert_close(logits_of(packed, TOKEN_IDS[:12], device=device, context=16), expected[:12], ROUNDED)
    if device == "cpu":
        assert_close(logits_of(packed), expected, ROUNDED)
        for path in (convert(packed, tmp_path / "model.gguf"), convert(packed, tmp_path / "converted", type="BF16")):
            assert_close(logits_of(path), expected, ROUNDED)


@pytest.mark.parametrize("shards", [1, 2])
def test_the_order_of_a_fused_matrix_that_is_not_a_releases_must_be_given(tiny, tmp_path, shards):
    model = tiny("mimo_v2")
    with edited_safetensors(as_released(model, tmp_path)) as tensors:
        for at in (f"model.layers.{layer}.self_attn." for layer in range(3)):
            pieces = zip(*(tensors.pop(f"{at}{x}_proj.weight").chunk(shards) for x in "qkv"))
            tensors[f"{at}qkv_proj.weight"] = torch.cat([each for shard in pieces for each in shard])
    edit_json(tmp_path / "config.json", attention_projection_layout="fused_qkv")
    with pytest.raises(hybridload.HybridLoadError, match="qkv_shards"):
        logits_of(tmp_path)
    assert_close(logits_of(tmp_path, overrides={"qkv_shards": shards}), model.logits())


def test_the_mxfp4_experts_of_v2_6_run_stream_and_convert(tiny, device, tmp_path):
    model = tiny("mimo_v2", hidden_size=128, moe_intermediate_size=256, n_routed_experts=16)
    packed, plain = as_released(model, tmp_path / "packed"), model.copy(tmp_path / "plain")
    with edited_safetensors(packed) as tensors, edited_safetensors(plain) as values:
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name], tensors[f"{name}_scale"], values[name] = in_mxfp4(tensors[name])
    edit_json(packed / "config.json", quantization_config=FP8 | {"store_dtype": "mxfp4", "mxfp4_block_size": 32})
    expected = with_weights(model, plain)
    assert_close(logits_of(packed, TOKEN_IDS[:12], device=device, context=16), expected[:12], ROUNDED)
    if device == "cpu":
        assert_same_bits(packed, 0.7)
        path = convert(packed, tmp_path / "model.gguf")
        assert_close(logits_of(path), expected, ROUNDED)
        assert_close(llama_cpp_logits(path), expected, ROUNDED)


def test_the_first_of_a_releases_three_mtp_layers_drafts(tiny, tmp_path, monkeypatch, caplog):
    folder = with_mtp(tiny, "mimo_v2", tmp_path / "hf")
    expected = logits_in(drafted_rounds(folder, monkeypatch))
    with edited_safetensors(folder) as tensors:
        for name in [name for name in tensors if ".mtp." in name]:
            tensors |= {name.replace("layers.0", f"layers.{later}"): tensors[name].flip(0) for later in (1, 2)}
    edit_json(folder / "config.json", num_nextn_predict_layers=None)  # only V2.6 counts them
    np.testing.assert_array_equal(logits_in(drafted_rounds(folder, monkeypatch)), expected)
    assert caplog.text == ""
    path = convert(folder, tmp_path / "model.gguf", type="F32")
    assert errors(logits_in(drafted_rounds(path, monkeypatch)), expected).max() < UNROUNDED


def test_a_gguf_without_the_scale_of_values_is_warned_about(tiny, tmp_path, caplog):
    model = tiny("mimo_v2", attention_value_scale=1.0)
    assert_close(logits_of(changed(model, tmp_path, without=["attention.value_scale"])), model.logits())
    assert "has no attention.value_scale" in caplog.text


def test_the_config_of_v2_5_pro_has_as_many_kv_heads_in_every_layer():
    pattern = [int(layer % 8 < 7) for layer in range(70)]
    pro = {"num_hidden_layers": 70, "hybrid_layer_pattern": pattern, "moe_layer_freq": [0] + [1] * 69}
    pro |= {"num_attention_heads": 128, "swa_num_attention_heads": 128, "num_key_value_heads": 8}
    identity = from_config(RELEASE | pro, "config.json")
    assert identity.findings == []
    blocks = [layer.find(Attention) for layer in identity.spec.layers]
    assert [(each.kv_heads, each.qkv_shards, each.window) for each in blocks] == [(8, 8, 129 * x) for x in pattern]


@pytest.mark.parametrize(
    "changes",
    [
        {"swa_head_dim": 128},
        {"swa_num_attention_heads": 32},
        {"hybrid_block_size": 6},
        {"n_shared_experts": 1},
        {"attention_projection_layout": "other"},
        {"scoring_func": "softmax"},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_other_variants_are_refused_before_the_download(changes):
    with pytest.raises(hybridload.HybridLoadError, match=next(iter(changes))):
        vet(Preview("org/repository/model.safetensors", "safetensors", config=RELEASE | changes), SourceOptions())
