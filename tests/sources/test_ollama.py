"""GGUFs spelt as the versions of Ollama's converter spell them give transformers' logits, with no warning."""

import functools
import re
import struct

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file
from support.exercising import refusal
from support.feeding import logits_of
from support.mtp import drafted_rounds, logits_in, with_mtp
from support.ollama import Blob
from support.rewriting import GgufContents
from support.tiny import UNROUNDED, assert_close, errors
from support.variety import LONGROPE

import hybridload
from hybridload.checkpoint.identity import vet
from hybridload.options import SourceOptions
from hybridload.sources.hub import Preview


@pytest.fixture
def check(tmp_path, caplog):
    def check(blob):
        path = blob.write(tmp_path)
        assert_close(logits_of(path), blob.model.logits())
        assert caplog.text == ""
        return path

    return check


def test_llama_with_a_rotary_width_that_ignores_head_dim(tiny, check):
    blob = Blob(tiny("mistral"))
    blob.keys |= {"attention.head_dim": 16, "rope.dimension_count": 64 // 8, "attention.layer_norm_epsilon": 1e-5}
    check(blob)


def test_mixtral_with_up_and_down_under_each_others_names(tiny, check):
    blob = Blob(tiny("mixtral"))
    blob.rename({"ffn_up_exps": "ffn_down_exps", "ffn_down_exps": "ffn_up_exps"})
    check(blob)


def test_phi3_with_empty_rope_factors(tiny, check):
    blob = Blob(tiny("phi3"))
    blob.keys |= {"rope.scaling.original_context_length": 0}
    for kind in ("long", "short"):
        blob.contents.tensors[f"rope_factors_{kind}.weight"] = np.ones(0, np.float32), gguf.GGMLQuantizationType.F32
    check(blob)


def test_phi3_with_a_rotary_width_that_ignores_the_partial_factor(tiny, check):
    factors = dict.fromkeys(("short_factor", "long_factor"), LONGROPE["long_factor"][:2])
    blob = Blob(tiny("phi3", rope_parameters={**LONGROPE, **factors, "partial_rotary_factor": 0.5}))
    blob.drop("rope.scaling.type")
    blob.keys["rope.dimension_count"] = 8
    check(blob)


def test_qwen3_moe_with_its_own_key_for_renormalizing_and_none_for_the_width(tiny, check):
    blob = Blob(tiny("qwen3_moe"))
    blob.model = tiny("qwen3_moe", norm_topk_prob=False)
    blob.drop("expert_feed_forward_length")
    blob.keys |= {"norm_top_k_prob": False, "rope.mrope_section": [4, 2, 2]}
    check(blob)


def test_deepseek_with_zeros_for_what_the_config_lacks(tiny, tmp_path):
    model = tiny("deepseek_v3", n_group=1, topk_group=1, rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    blob = Blob(model)
    blob.drop("attention.key_length_mla", "attention.value_length_mla", "expert_group_count", "expert_group_used_count")
    blob.keys |= {"attention.key_length": 48, "attention.value_length": 32, "attention.head_count_kv": 8}
    blob.keys |= {"expert_gating_func": 0, "rope.scaling.factor": 0.0, "rope.scaling.yarn_log_multiplier": 0.0}
    blob.keys |= {"rope.scaling.original_context_length": 0, "source_quantization": "hf_fp8"}
    for index, layer in enumerate(model.reference.model.layers):
        del blob.contents.tensors[f"blk.{index}.attn_k_b.weight"], blob.contents.tensors[f"blk.{index}.attn_v_b.weight"]
        blob.contents.put(f"blk.{index}.attn_kv_b.weight", layer.self_attn.kv_b_proj.weight.detach())
    assert_close(logits_of(blob.write(tmp_path)), model.logits())


@pytest.mark.parametrize("first_version", [True, False])
def test_glm4moelite_whose_mla_keys_hold_the_latents_sizes(tiny, check, first_version):
    blob = Blob(tiny("glm4_moe_lite", qk_nope_head_dim=24, v_head_dim=48), "glm4moelite")
    blob.drop("attention.key_length_mla", "attention.value_length_mla", "expert_group_count", "expert_group_used_count")
    blob.keys |= {"attention.key_length": 40, "attention.value_length": 48, "attention.head_count_kv": 8}
    blob.keys |= {} if first_version else {"attention.key_length_mla": 48, "attention.value_length_mla": 32}
    check(blob)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe"])
def test_qwen3_vl_with_its_vision_model_inside(tiny, check, family):
    blob = Blob(tiny(family))
    blob.drop("rope.dimension_sections", "n_deepstack_layers", "expert_feed_forward_length")
    blob.keys |= {"rope.mrope_section": [3, 3, 2]} | ({"norm_top_k_prob": True} if family == "qwen3_vl_moe" else {})
    blob.add_vision()
    check(blob)


@pytest.mark.parametrize("first_version", [True, False])
def test_ministral3_with_its_own_rope_keys_and_no_pre_tokenizer(tiny, check, tmp_path, first_version):
    blob = Blob(tiny("ministral3"))
    blob.drop("attention.temperature_scale", "rope.scaling.yarn_log_multiplier")
    blob.keys |= {"rope.scaling_beta": 0.4, "image_token_index": 10, "spatial_merge_size": 2}
    if not first_version:
        blob.keys |= {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 1.0}
        blob.keys |= {"rope.scaling.beta_fast": 32.0, "rope.scaling.beta_slow": 1.0}
    blob.contents.keys["tokenizer.ggml.pre"] = "default"
    blob.add_vision()
    (converted,) = hybridload.convert(check(blob), tmp_path / "out/converted.gguf", threads=1)
    assert GgufContents(converted).keys["tokenizer.ggml.pre"] == "tekken"


def test_mistral_small_3_under_ministrals_architecture(tiny, check):
    blob = Blob(tiny("mistral"), "mistral3")
    blob.keys |= dict.fromkeys(("rope.scaling_beta", "rope.scaling.factor", "rope.scaling.beta_fast"), 0.0)
    blob.add_vision()
    assert_close(logits_of(check(blob), config=blob.model.folder), blob.model.logits())


def test_multimodal_gemma3_without_epsilon_or_any_rope_key(tiny, check):
    full = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
    rope = {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    blob = Blob(tiny("gemma3", rope_parameters=rope, rms_norm_eps=1e-6, max_position_embeddings=131_072))
    blob.drop("attention.layer_norm_rms_epsilon", *(key for key in blob.keys if key.startswith("rope.")))
    blob.add_vision()
    blob.keys["mm.tokens_per_image"] = 256
    check(blob)


@pytest.mark.parametrize("first_version", [True, False])
def test_text_gemma3_with_its_own_rope_keys(tiny, check, first_version):
    rope = {"full_attention": {"rope_theta": 5e4}, "sliding_attention": {"rope_theta": 300.0}}
    blob = Blob(tiny("gemma3", rope_parameters={kind: {"rope_type": "default", **each} for kind, each in rope.items()}))
    blob.keys["rope.local.freq_base"] = blob.keys.pop("rope.freq_base_swa")
    if first_version:
        blob.keys |= {"rope.global.freq_base": blob.keys.pop("rope.freq_base"), "final_logit_softcapping": 30.0}
    else:
        blob.keys["attention.sliding_window_pattern"] = [True] * 5 + [False]
    check(blob)


def gptoss(tiny):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}
    blob = Blob(tiny("gpt_oss", rope_parameters={**yarn, "truncate": False}), "gptoss")
    blob.drop("rope.scaling.type", "rope.scaling.yarn_truncate", "expert_feed_forward_length", "rope.dimension_count")
    blob.rename({"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"})
    return blob


@pytest.mark.parametrize("joined", [False, True])
def test_gptoss_under_its_own_names(tiny, check, tmp_path, joined):
    blob = gptoss(tiny)
    contents = blob.contents
    for name in [name for name in contents.tensors if joined and "ffn_gate_exps" in name]:
        gate, up = contents.values(name), contents.values(name.replace("gate", "up"))
        del contents.tensors[name], contents.tensors[name.replace("gate", "up")]
        contents.put(name.replace("gate", "gate_up"), np.stack([gate, up], 2).reshape(8, 64, *gate.shape[2:]))
    contents.keys |= {"tokenizer.ggml.pre": "default", "tokenizer.ggml.eos_token_ids": [2, 7]}
    del contents.keys["hybridload.eos_token_ids"]
    (converted,) = hybridload.convert(check(blob), tmp_path / "out/converted.gguf", threads=1)
    keys = GgufContents(converted).keys
    assert (keys["general.architecture"], keys["tokenizer.ggml.pre"]) == ("gpt-oss", "gpt-4o")
    assert 7 in keys["hybridload.eos_token_ids"]
    vet(Preview("org/repository/blob", "gguf", "gptoss"), SourceOptions())


def test_the_first_gptoss_files_are_told_to_be_pulled_again(tiny, tmp_path):
    path = gptoss(tiny).write(tmp_path)
    data, name = bytearray(path.read_bytes()), b"blk.0.ffn_down_exps.weight"
    struct.pack_into("<I", data, data.index(name) + len(name) + 4 + 3 * 8, 4)
    path.write_bytes(data)
    assert "Pull the model again" in str(refusal(path))


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5", "qwen3_5_moe"])
def test_qwen_hybrids_whose_kv_heads_alone_tell_the_layers_apart(tiny, check, family):
    blob = Blob(tiny(family, layer_types=["linear_attention", "full_attention"] * 2))
    blob.drop("attention.recurrent_layers", "full_attention_interval")
    blob.keys |= {"attention.head_count_kv": [0, 2, 0, 2]}
    blob.keys |= {} if family == "qwen3_5" else {"norm_top_k_prob": True, "feed_forward_length": 0}
    blob.rename({"ssm_dt.bias": "ssm_dt"})
    if family != "qwen3_next":
        blob.keys |= dict.fromkeys(("mrope_sections", "rope.mrope_section", "rope.dimension_sections"), [2, 1, 1])  # noqa: RUF024
        blob.keys |= {"rope.mrope_interleaved": True, "ssm.v_head_reordered": True}
        blob.keys |= {"image_token_id": 5, "vision_start_token_id": 6, "vision_end_token_id": 7}
        blob.contents.put("mtp.fc.weight", np.ones((64, 128)))
        blob.add_vision()
    check(blob)


def test_qwen3_next_under_the_name_of_its_successor(tiny, check):
    check(Blob(tiny("qwen3_next"), "qwen35moe"))


def test_value_heads_in_another_order_are_refused(tiny, tmp_path):
    blob = Blob(tiny("qwen3_5"))
    blob.keys["ssm.v_head_reordered"] = False
    assert "ssm.v_head_reordered" in str(refusal(blob.write(tmp_path)))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_qwens_mtp_layer_under_its_original_names_and_with_unshifted_norms(tiny, tmp_path, monkeypatch, family):
    folder, blob = with_mtp(tiny, family, tmp_path / "hf"), Blob(tiny(family))
    in_blob = {"input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm"}
    in_blob |= {r"self_attn\.o_proj": "attn_output", r"self_attn\.(.)_proj": r"attn_\1", r"self_attn\.": "attn_"}
    in_blob |= {r"mlp\.gate\.": "ffn_gate_inp.", r"mlp\.shared_expert_gate": "ffn_gate_inp_shexp"}
    in_blob |= {r"mlp\.shared_expert\.(\w+)_proj": r"ffn_\1_shexp", r"mlp\.(\w+)_proj": r"ffn_\1"}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.startswith("mtp."):
            respelt = functools.reduce(lambda text, rule: re.sub(*rule, text), in_blob.items(), name)
            blob.contents.put(respelt, tensor.float())
    found, expected = (logits_in(drafted_rounds(each, monkeypatch)) for each in (blob.write(tmp_path), folder))
    assert errors(found, expected).max() < UNROUNDED


def test_gemma4_with_its_own_name_for_the_experts_scales_and_an_audio_model(tiny, check):
    blob = Blob(tiny("gemma4"))
    blob.rename({"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"})
    blob.keys["audio.block_count"] = 1
    for name in ("a.blk.0.ln1.weight", "model.vision_tower.std_bias"):
        blob.contents.put(name, np.ones(8))
    check(blob)


@pytest.mark.parametrize(
    ("family", "architecture"),
    [("nemotron_h_moe", None), ("nemotron_h_moe", "nemotron_h_omni"), ("nemotron_h", "nemotron_h_omni")],
)
def test_nemotron_with_its_own_latent_names_and_no_pre_tokenizer(tiny, check, tmp_path, family, architecture):
    blob = Blob(tiny(family), architecture)
    blob.drop("moe_latent_size")
    blob.rename({"ffn_latent_down": "ffn_latent_in", "ffn_latent_up": "ffn_latent_out"})
    blob.contents.keys["tokenizer.ggml.pre"] = "default"
    del blob.contents.keys["tokenizer.ggml.add_bos_token"]
    (converted,) = hybridload.convert(check(blob), tmp_path / "out/converted.gguf", threads=1)
    keys = GgufContents(converted).keys
    assert (keys["general.architecture"], keys["tokenizer.ggml.pre"]) == (family, "tekken")
    assert len(hybridload.load_tokenizer(converted).encode("a")) == 1


# "abc" is a + bc if the merges are taken in their order, and ab + c if the later token is taken to be the better one.
GEMMA_TOKENS = ["<pad>", "<eos>", "<bos>", "<unk>", "<|turn>", "bc", "ab", "\u2581a", "a", "b", "c", "\u2581"]
_RISING = [float(index) for index in range(len(GEMMA_TOKENS))]


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gemma4", {"model": "llama", "pre": "gemma4", "scores": _RISING, "add_bos_token": False}),
        ("gemma4", {"model": "gemma4", "add_bos_token": False}),
        ("gemma3", {"model": "llama", "pre": "default", "scores": [-each for each in _RISING]}),
    ],
)
def test_gemmas_text_has_a_bos_no_space_before_it_and_the_right_merges(tmp_path, family, keys):
    keys = {"tokens": GEMMA_TOKENS, "token_type": [3] * 5 + [1] * 7, "merges": ["b c", "a b", "\u2581 a"], **keys}
    contents = GgufContents()
    contents.keys = {f"tokenizer.ggml.{key}": value for key, value in (keys | {"bos_token_id": 2}).items()}
    contents.keys["general.architecture"] = family
    ids = hybridload.load_tokenizer(contents.write(tmp_path / "blob.gguf")).encode("abc<|turn>abc a")
    assert [GEMMA_TOKENS[each] for each in ids] == ["<bos>", "a", "bc", "<|turn>", "a", "bc", "\u2581a"]


def test_gemma3_without_a_template_chats_in_gemmas_turns(tmp_path, llama_cpp_source):
    tokens = ["<unk>", "<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>", *(f"<0x{n:02X}>" for n in range(256))]
    keys = {"model": "llama", "tokens": tokens, "token_type": [3] * 5 + [6] * 256, "add_padding_token": False}
    contents = GgufContents()
    contents.keys = {"general.architecture": "gemma3", **{f"tokenizer.ggml.{key}": each for key, each in keys.items()}}
    ours = hybridload.load_tokenizer(contents.write(tmp_path / "blob.gguf"))
    template = llama_cpp_source / "models/templates/google-gemma-2-2b-it.jinja"  # Gemma 3 kept its turns
    contents.keys["tokenizer.chat_template"] = template.read_text()
    theirs = hybridload.load_tokenizer(contents.write(tmp_path / "whole.gguf"))
    chat = [{"role": role, "content": f" From the {role}. "} for role in ("user", "assistant", "user")]
    assert ours.encode_chat(chat) == theirs.encode_chat(chat)


@pytest.mark.parametrize("family", ["lfm2", "lfm2_moe"])
def test_lfm2_with_the_usual_name_for_its_last_norm_and_a_width_that_is_not_adjusted(tiny, check, family):
    blob = Blob(tiny(family))
    blob.rename({"token_embd_norm": "output_norm"})
    blob.drop("rope.dimension_count", "expert_weights_scale")
    blob.keys["feed_forward_length"] = blob.model.reference.config.intermediate_size
    check(blob)
