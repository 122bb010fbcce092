"""Models as they are published: their own configs, head sizes, wrappers, layouts, types and templates."""

import copy
import json
import logging
import math

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import minimax_m3
from support import tiny as tiny_models
from support.converting import convert
from support.exercising import refusal
from support.feeding import backend_of, fed, logits_of
from support.four_bit import SCHEMES
from support.mistral_format import in_mistrals_format
from support.mtp import with_mtp
from support.ollama import Blob
from support.peer import llama_cpp_logits
from support.releases import RELEASES
from support.rewriting import GgufContents, as_fp8, changed, edited_gguf, edited_safetensors, with_weights
from support.streaming import assert_same_bits
from support.tiny import ROUNDED, TOKEN_IDS, TinyModel, assert_close, edit_json, errors
from support.variety import GROUP_KEYS

import hybridload
from hybridload.architecture.family import GgufFields
from hybridload.architecture.metadata import gguf_from_config
from hybridload.architecture.spec import spec_differences
from hybridload.checkpoint.identity import from_config, from_metadata, vet
from hybridload.formats.headers import read_header
from hybridload.options import SourceOptions
from hybridload.sources.hub import Preview

pytestmark = pytest.mark.slow
every_release = pytest.mark.parametrize("family", RELEASES)

# Gate and up together are square, and so do not show which way they are stored.
SMALLER = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32}
SMALLER |= {"num_hidden_layers": 2, "num_experts": 16, "num_local_experts": 16, "n_routed_experts": 16}
_ONE_SPARSE_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "q_lora_rank": 32, "index_topk": 8}
_LFM2_HEADS = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 1}  # of 64, with no field for it
# A layer of each kind, and a window or a selection that a short text outgrows.
SHORTER = {
    "gemma4": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8},
    "gemma4_e2b": {"num_hidden_layers": 4, "sliding_window": 8, "vocab_size_per_layer_input": 320}
    | tiny_models.kinds_of_layers("gemma4_e2b", 4),
    "qwen3_5": {"layer_types": ["linear_attention", "full_attention"]},
    "deepseek_v32": _ONE_SPARSE_LAYER,
    "glm_moe_dsa": {**_ONE_SPARSE_LAYER, "indexer_types": ["full"]},
    "mistral_large4": {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 0], "kv_source_layers": [0, 1, 1]}
    | {"indexer_types": ["full", "shared", "full"], "layer_types": None, "mlp_layer_types": None, "index_topk": 8},
    "mimo_v2": {"hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 1], "sliding_window_size": 8}
    # transformers has a class for V2-Flash only, and takes its RoPE for granted
    | {"model_type": "mimo_v2_flash", "rope_theta": 5e6, "attention_projection_layout": "split"},
    "hy_v3": {"expert_hidden_dim": 32},
    "step3p5": {"moe_num_experts": 16, "share_expert_dim": 32, "moe_layers_enum": "1", "sliding_window": 8}
    | {name: each[:5] for name, each in RELEASES["step3p5"]["text_config"].items() if isinstance(each, list)},
    "minimax_m3": {"dense_intermediate_size": 64, "shared_intermediate_size": 32, "moe_layer_freq": [0, 1]}
    | {"sparse_attention_config": {"sparse_attention_freq": [0, 1], "sparse_block_size": 2, "sparse_topk_blocks": 4}},
    "nemotron_h_moe": {"num_hidden_layers": 3, "hybrid_override_pattern": "M*E"},
    "lfm2": {"full_attn_idxs": [1], "block_ff_dim": 400, **_LFM2_HEADS},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, **_LFM2_HEADS},
    "kimi_linear": {
        "linear_attn_config": RELEASES["kimi_linear"]["linear_attn_config"]
        | {"kda_layers": [1], "full_attn_layers": [2]}
    },
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
VISION = {
    "minimax_m3_vl": minimax_m3.VISION,
    "gemma4": {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    | {"hidden_size": 16, "intermediate_size": 16, "position_embedding_size": 16, "patch_size": 2},
    "mistral3": {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
    | {"hidden_size": 16, "intermediate_size": 16, "image_size": 8, "patch_size": 2},
    "step3p7": {"layers": 1, "heads": 2, "width": 16, "image_size": 8, "patch_size": 2},
    "qwen3_vl": {"depth": 1, "num_heads": 2, "hidden_size": 16, "intermediate_size": 16, "patch_size": 2}
    | {"out_hidden_size": 64, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
}
VISION["mistral_large4"] = VISION["mistral3"]
VISION["qwen3_5"] = VISION["qwen3_vl"] | {"deepstack_visual_indexes": []}


def _small_release(family, folder):
    """With the release's own class, config and heads, but narrow and shallow."""
    fields = copy.deepcopy(RELEASES[family])
    fields.pop("quantization_config", None)
    text = fields.get("text_config", fields)
    text |= {name: size for name, size in SMALLER.items() if name in text} | TOKENS | SHORTER.get(family, {})
    build = transformers.AutoModelForCausalLM
    if text is not fields:
        fields["vision_config"] = VISION[fields["model_type"].removesuffix("_moe")]
        fields |= {"projector_hidden_size": 16} if family == "minimax_m3" else {}
        build = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(**copy.deepcopy(fields))
    model = TinyModel(folder, build.from_config(config, dtype=torch.float32).eval())
    tiny_models.randomize(model.reference)
    model.save(folder)
    (folder / "config.json").write_text(json.dumps(fields))
    if family == "qwen3_vl_moe":
        with edited_safetensors(folder) as tensors:
            tensors |= {name: each.mT for name, each in tensors.items() if ".experts." in name}
            assert tensors["model.language_model.layers.0.mlp.experts.down_proj"].shape == (16, 32, 64)
    return model


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    built = {}

    def get(family):
        if family not in built:
            built[family] = _small_release(family, tmp_path_factory.mktemp(family) / "hf")
        return built[family]

    return get


@every_release
def test_the_config_passes_as_it_is(family):
    identity = from_config(RELEASES[family], "config.json")
    assert identity.family.name == family.removesuffix("_e2b")
    assert identity.findings == []


@every_release
def test_the_releases_heads_agree_with_transformers_however_they_are_fed(release, family):
    model = release(family)
    assert_close(logits_of(model.gguf), model.logits())
    with hybridload.load(model.folder, threads=1, context=64) as loaded:
        whole = loaded.logits(TOKEN_IDS)
        np.testing.assert_array_equal(fed(loaded, TOKEN_IDS, [5, 1, 17, 2, 23]), whole)
    assert_close(whole, model.logits())


@every_release
def test_the_releases_heads_run_on_a_gpu(release, gpu, family):
    model = release(family)
    with hybridload.load(model.folder, device="cuda", context=48, threads=1) as loaded:
        assert loaded.plan.gpu_layers == model.reference.config.get_text_config().num_hidden_layers
        assert_close(fed(loaded, TOKEN_IDS[:11], [10, 1]), model.logits()[:11])


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "mistral4"])
def test_experts_stream_from_disk_as_the_release_stacks_them(release, family):
    assert_same_bits(release(family).folder, 0.9)


@pytest.mark.parametrize("form", ["folder", "gguf"])
@pytest.mark.parametrize("family", ["step3p5", "hy_v3", "mistral_large4"])
def test_experts_stream_from_disk_under_the_familys_own_names(tiny, family, form):
    assert_same_bits(getattr(tiny(family, num_hidden_layers=5, moe_intermediate_size=256), form), 0.6)


@pytest.mark.parametrize(
    ("family", "template", "ending"),
    [
        ("deepseek_v32", "deepseek-ai-DeepSeek-V3.2", "Hello<｜Assistant｜><think></think>"),
        ("deepseek_v4", "deepseek-ai-DeepSeek-V4-Flash-0731", "Hello<｜Assistant｜></think>"),
        ("gemma4", "google-gemma-4-31B-it", "Hello<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"),
        ("nemotron_h_moe", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "Hello<|im_end|>\n<|im_start|>assistant\n<think>\n"),
        ("glm4_moe_lite", "GLM-4.7-Flash", "<|user|>Hello<|assistant|><think>"),
        ("ministral3", "mistralai-Ministral-3-14B-Reasoning-2512", "[/SYSTEM_PROMPT][INST]Hello[/INST]"),
        ("step3p5", "StepFun3.5-Flash", "Hello<|im_end|>\n<|im_start|>assistant\n<think>\n"),
        ("hy_v3", "tencent-Hy3", "Hello<｜hy_Assistant:opensource｜><think:opensource></think:opensource>"),
        ("minimax_m2", "MiniMax-M2", "]~b]user\nHello[e~[\n]~b]ai\n<think>\n"),
        ("minimax_m3", "MiniMax-M3", "]~b]user\nHello[e~[\n]~b]ai\n"),
    ],
)
def test_the_template_renders_as_in_transformers(tiny, llama_cpp_source, tmp_path, family, template, ending):
    text = (llama_cpp_source / f"models/templates/{template}.jinja").read_text()
    (tiny(family).copy(tmp_path) / "chat_template.jinja").write_text(text)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    token_ids = hybridload.load_tokenizer(tmp_path).encode_chat(messages)
    assert token_ids == theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert theirs.decode(token_ids).endswith(ending)


def test_glm_skips_its_mtp_layer_and_takes_its_config_beside_a_gguf(tiny, tmp_path, caplog):
    model = tiny("glm4_moe_lite")
    with edited_safetensors(model.copy(tmp_path)) as tensors:
        last = {name: each for name, each in tensors.items() if ".layers.2." in name}
        tensors |= {name.replace(".layers.2.", ".layers.3."): each.clone() for name, each in last.items()}
        tensors["model.layers.3.eh_proj.weight"] = torch.ones(64, 128)
    edit_json(tmp_path / "config.json", drop=["mlp_layer_types"], num_nextn_predict_layers=1)
    with caplog.at_level(logging.INFO, "hybridload"):
        assert_close(logits_of(tmp_path), model.logits())
    assert "multi-token prediction layers" in caplog.text
    assert_close(logits_of(model.gguf, config=tmp_path), model.logits())


def test_glm_obeys_its_list_of_dense_layers(tiny):
    model = tiny("glm4_moe_lite", mlp_layer_types=["dense", "dense", "sparse"])
    for path in (model.folder, model.gguf):
        assert_close(logits_of(path), model.logits())


@pytest.mark.parametrize("dense", [1, 3])
def test_a_glm_gguf_without_its_routing_keys_is_recognised(tiny, dense):
    original = from_config(RELEASES["glm4_moe_lite"] | {"first_k_dense_replace": dense}, "config.json")
    keys, _ = gguf_from_config(original.family, original.config(), original.spec)
    keys = {key: value for key, value in keys.items() if key not in (*GROUP_KEYS, "expert_gating_func")}
    tensors = read_header(tiny("glm4_moe_lite").gguf).tensors
    tensors["token_embd.weight"] = tensors["token_embd.weight"].reshaped(154_880, 2048)
    older = from_metadata(GgufFields(keys | {"block_count": 48, "nextn_predict_layers": 1}, "", tensors), "deepseek2")
    assert (older.family.name, older.findings.texts("warning")) == ("glm4_moe_lite", [])
    assert spec_differences(original.spec, older.spec) == []
    assert transformers.Glm4MoeLiteConfig.from_dict(older.values).mlp_layer_types.count("dense") == dense


def test_gemma_4_12b_runs_and_its_conversions_keep_its_suppressed_tokens(tmp_path):
    text = {**SMALLER, **TOKENS, **SHORTER["gemma4"], "head_dim": 16, "global_head_dim": 32, "attention_k_eq_v": True}
    text = {name: value for name, value in text.items() if "expert" not in name and "moe" not in name}
    config = transformers.Gemma4UnifiedConfig(
        text_config=text, vision_config={"mm_embed_dim": 32, "output_proj_dims": 32}
    )
    model = TinyModel(tmp_path / "hf", transformers.Gemma4UnifiedForConditionalGeneration(config).eval())
    tiny_models.randomize(model.reference)
    model.save(model.folder)
    favourite = int(model.logits()[-1, :300].argmax())
    edit_json(model.folder / "generation_config.json", suppress_tokens=[favourite])
    assert GgufContents(model.gguf).keys["tokenizer.ggml.suppress_tokens"] == [favourite]
    for path in (model.folder, model.gguf, convert(model.gguf, tmp_path / "back")):
        with hybridload.load(path, threads=1) as loaded:
            assert_close(loaded.logits(TOKEN_IDS), model.logits())
            assert loaded.generate(TOKEN_IDS, max_new_tokens=1, temperature=0).token_ids != [favourite]
    as_text = transformers.AutoModelForCausalLM.from_pretrained(convert(model.folder, tmp_path / "text"))
    np.testing.assert_allclose(TinyModel(None, as_text.float()).logits(), model.logits(), atol=0.02)


@pytest.mark.parametrize("family", ["glm4_moe_lite", "deepseek_v3"])
def test_the_norms_of_small_latents_take_the_files_epsilon_as_in_llama_cpp(tiny, tmp_path, family):
    contents = GgufContents.cached(tiny(family).gguf)
    contents.widen()
    for name in [name for name in contents.tensors if name.endswith(("attn_q_a.weight", "attn_kv_a_mqa.weight"))]:
        contents.put(name, contents.values(name) * 0.003)  # their mean square is then about the epsilon, 1e-5
    path = contents.write(tmp_path / "small.gguf")
    assert np.median(errors(logits_of(path), llama_cpp_logits(path))) < 0.003


def test_glm5_next_under_the_name_that_it_was_first_published_with(tiny, tmp_path, caplog):
    blob = Blob(tiny("glm5_next"), "glm5next")
    blob.keys["attention.indexer.index_share_mtp"] = True
    assert_close(logits_of(blob.write(tmp_path)), blob.model.logits())
    assert caplog.text == ""
    vet(Preview("org/repository/model.gguf", "gguf", "glm5next"), SourceOptions())


@pytest.mark.parametrize(
    ("limit", "runs"),
    [([0, 1e308], True), ([0.0, math.inf], True), ([0, 100.0], False), ([0.1, math.inf], False), ("none", False)],
)
def test_a_time_step_limit_is_refused_only_if_it_limits(limit, runs):
    identity = from_config(RELEASES["nemotron_h_moe"] | {"time_step_limit": limit}, "config.json")
    assert (identity.findings.texts("unsupported") == []) == runs


def test_minimax_in_fp8(tiny, tmp_path):
    model = tiny("minimax_m2")
    as_fp8(model, tmp_path, [32, 32])
    assert_close(logits_of(tmp_path / "fp8"), with_weights(model, tmp_path / "plain"))


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("minimax_m2", "qk_norm_type", "per_head"),
        ("minimax_m2", "attn_type_list", [0, 1]),
        ("minimax_m2", "scoring_func", "softmax"),
        ("minimax_m2", "rotary_dim", 4),
        ("qwen3_vl_moe", "norm_topk_prob", False),
        ("mistral4", "scoring_func", "sigmoid"),
        ("step3p5", "moe_router_activation", "softmax"),
        ("step3p5", "sink", True),
        ("step3p5", "yarn_only_types", ["full_attention", "sliding_attention"]),
        ("step3p5", "rope_theta", [500.0, 50.0, 5.0]),
        ("step3p5", "partial_rotary_factors", [0.5, 1.0, 0.5]),
        ("step3p5", "swiglu_limits", [0.0, -1.0, 0.0]),
        ("hy_v3", "route_norm", False),
        ("mistral_large4", "q_lora_rank", 32),
        ("mistral_large4", "norm_topk_prob", False),
    ],
)
def test_a_variant_that_transformers_would_misread_is_refused(tiny, tmp_path, family, name, value):
    edit_json(tiny(family).copy(tmp_path) / "config.json", **{name: value})
    assert f"{name} = " in str(refusal(tmp_path))


@pytest.mark.parametrize("family", ["ministral3", "mistral4"])
def test_mistrals_fp8_with_a_scale_for_each_matrix_and_its_inputs(tiny, tmp_path, family):
    model = tiny(family)
    with (
        edited_safetensors(model.copy(tmp_path / "fp8")) as packed,
        edited_safetensors(model.copy(tmp_path / "plain")) as plain,
    ):
        for name in [name for name in packed if "_proj" in name]:
            scale = packed[name].abs().amax((-2, -1), keepdim=True) / 440
            packed[name] = (packed[name] / scale).to(torch.float8_e4m3fn)
            plain[name] = packed[name].float() * scale.float()
            packed[f"{name}_scale_inv"] = scale if scale.ndim == 3 else scale[0, 0]
            inputs = f"{name}_activation_scale".replace("weight_", "")
            packed[inputs] = torch.ones(scale.shape[:-2])
    edit_json(tmp_path / "fp8/config.json", quantization_config=RELEASES[family]["quantization_config"])
    assert_close(logits_of(tmp_path / "fp8"), with_weights(model, tmp_path / "plain"))


def test_a_mistral4_gguf_without_its_temperature_gets_the_releases(tiny, tmp_path, caplog):
    model, lacking = tiny("mistral4"), ["attention.temperature_scale", "attention.temperature_length"]
    assert_close(logits_of(changed(model, tmp_path, without=lacking)), model.logits())
    assert "no attention.temperature_scale" in caplog.text
    original = from_config(RELEASES["mistral4"], "config.json")
    keys, _ = gguf_from_config(original.family, original.config(), original.spec)
    keys = {key: value for key, value in keys.items() if key not in lacking}
    published = from_metadata(GgufFields(keys, "", read_header(model.gguf).tensors), "mistral4")
    assert (spec_differences(original.spec, published.spec), published.findings.texts("warning")) == ([], [])


def test_a_gguf_from_mistrals_own_format_has_deepseeks_architecture(tiny, tmp_path, caplog):
    model = tiny("mistral4")
    path = Blob(model, "deepseek2").write(tmp_path)
    assert_close(logits_of(path), model.logits())
    assert_close(logits_of(path, config=model.folder), model.logits())
    assert caplog.text == ""


def test_a_temperature_in_another_family_is_named_in_a_warning(tiny, tmp_path, caplog):
    edit_json(tiny("ministral3").copy(tmp_path) / "config.json", model_type="mistral")
    hybridload.open(tmp_path).close()
    assert "are ignored: llama_4_scaling_beta" in caplog.text


def test_qwen3_vl_as_transformers_saves_it_converts_to_a_qwen3(release, tmp_path):
    model = release("qwen3_vl_moe")
    saved = model.save(tmp_path / "saved")
    text = json.loads((saved / "config.json").read_text())["text_config"]
    edit_json(saved / "config.json", text_config={name: text[name] for name in text.keys() - {"norm_topk_prob"}})
    assert_close(logits_of(saved), model.logits())
    converted = convert(saved, tmp_path / "text")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(converted, dtype=torch.float32)
    np.testing.assert_allclose(TinyModel(None, reloaded).logits(), model.logits(), atol=1e-4)
    assert_close(logits_of(model.gguf, config=converted), model.logits())


def test_qwen3_vl_fills_its_own_class_from_transposed_experts(release):
    model = release("qwen3_vl_moe")
    with torch.device("meta"):
        skeleton = type(model.reference)(model.reference.config)
    filled = hybridload.load_into(skeleton, model.folder)
    torch.testing.assert_close(filled.state_dict(), model.reference.state_dict(), rtol=0, atol=0)


def test_a_converted_qwen3_vl_gguf_keeps_what_images_need(tiny, tmp_path):
    path = changed(tiny("qwen3_vl"), tmp_path, {"n_deepstack_layers": 1})
    keys = GgufContents(convert(path, tmp_path / "again.gguf", type="Q8_0")).keys
    assert (keys["qwen3vl.n_deepstack_layers"], keys["qwen3vl.rope.dimension_sections"]) == (1, [3, 3, 2, 0])


def test_steps_rope_scaling_is_recovered_from_a_gguf(release):
    with hybridload.open(release("step3p5").gguf) as checkpoint:
        rope = checkpoint.config["rope_parameters"]["full_attention"]
    assert rope.items() >= RELEASES["step3p5"]["text_config"]["rope_scaling"].items()


def test_step_runs_as_transformers_saves_it_and_keeps_its_lists_fit_for_one_mtp_layer(tiny, release, tmp_path):
    model = release("step3p5")
    assert_close(logits_of(model.save(tmp_path / "saved", save_original_format=False)), model.logits())
    path = with_mtp(tiny, "step3p5", tmp_path / "hf") / "config.json"
    longer = {name: each + each[-1:] * 2 for name, each in json.loads(path.read_text()).items() if type(each) is list}
    edit_json(path, **longer | {"architectures": ["Step3p5ForCausalLM"], "num_nextn_predict_layers": 3})
    text = transformers.AutoConfig.from_pretrained(convert(path.parent, tmp_path / "converted")).text_config
    assert (len(text.layer_types), text.mtp_layer_types, text.num_nextn_predict_layers) == (3, ["sliding_attention"], 1)


def test_step_in_fp8_has_a_grid_of_scales_for_each_stack(tiny, tmp_path):
    model = tiny("step3p5")
    with (
        edited_safetensors(model.copy(tmp_path / "fp8")) as packed,
        edited_safetensors(model.copy(tmp_path / "plain")) as plain,
    ):
        for name in [name for name in packed if packed[name].ndim == 3]:
            scales = torch.nn.functional.max_pool2d(packed[name].float().abs(), 32) / 448
            spread = scales.repeat_interleave(32, 1).repeat_interleave(32, 2)
            packed[name], packed[f"{name}_scale_inv"] = (packed[name] / spread).to(torch.float8_e4m3fn), scales
            plain[name] = packed[name].float() * spread
    edit_json(tmp_path / "fp8/config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    assert_close(logits_of(tmp_path / "fp8"), with_weights(model, tmp_path / "plain"))


def test_a_hy3_gguf_from_before_llama_cpp_had_it_names_the_routers_bias_as_others_do(tiny, tmp_path):
    contents = GgufContents.cached(tiny("hy_v3").gguf)
    contents.tensors = {name.replace("probs_b", "probs_b.bias"): each for name, each in contents.tensors.items()}
    assert "blk.1.exp_probs_b.bias" in contents.tensors
    assert_close(logits_of(contents.write(tmp_path / "early.gguf")), tiny("hy_v3").logits())


def test_mistral_large_4_in_fp8_with_its_dspark_draft_as_mistral_publishes_it(tiny, tmp_path, caplog):
    model = tiny("mistral_large4")
    with edited_safetensors(model.copy(tmp_path / "plain")) as plain:
        packed = plain | {"mtp_dspark.backbone.mask_embedding": torch.ones(64)}
        for name in [name for name in plain if name.endswith(("wq.weight", "w1.weight", "w2.weight", "wq_b.weight"))]:
            scales = 2 ** (torch.nn.functional.max_pool2d(plain[name].float().abs()[None], 32)[0] / 448).log2().ceil()
            spread = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)
            packed[name] = (plain[name] / spread).to(torch.float8_e4m3fn)
            packed[name.replace(".weight", ".qscale_weight")], plain[name] = scales, packed[name].float() * spread
    save_file(packed, in_mistrals_format(model, tmp_path / "fp8") / "consolidated.safetensors")
    edit_json(tmp_path / "fp8/config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    assert_close(logits_of(tmp_path / "fp8"), with_weights(model, tmp_path / "plain"))
    assert caplog.text == ""


@pytest.mark.parametrize("sources", [[0, 1, 2], [0, 1, 2, 2], [0, 3, 2, 3], [0, 0, 0, 1], [-1, 1, 2, 3]])
def test_a_layer_reads_only_an_earlier_kv_cache_of_its_own_kind(tiny, tmp_path, sources):
    edit_json(tiny("mistral_large4").copy(tmp_path) / "config.json", kv_source_layers=sources)
    assert "has kv_source_layers that" in str(refusal(tmp_path))


def test_a_shared_latent_is_cached_once(tiny):
    with hybridload.load(tiny("mistral_large4").folder, device="cpu") as model:
        caches = [each for each in backend_of(model).stages[0].program.states if each.name == "attention"]
    assert [(each.layer, each.key_dim) for each in caches] == [(0, 48), (1, 32)]


@pytest.mark.parametrize("family", ["step3p5", "mistral_large4"])
def test_transformers_own_multimodal_class_runs_what_we_convert(release, tmp_path, family):
    model = release(family)
    folder = convert(model.gguf, tmp_path / "back")
    config = transformers.AutoConfig.from_pretrained(folder)
    config.vision_config = model.reference.config.vision_config  # the default one is large
    loaded = type(model.reference).from_pretrained(folder, config=config, dtype=torch.float32)
    np.testing.assert_allclose(TinyModel(None, loaded).logits(), model.logits(), atol=2e-3)
    with pytest.raises(hybridload.HybridLoadError, match="no class without the vision model"):
        hybridload.load_transformers(folder)


def test_step_has_its_qk_norms_whatever_the_config_says_as_in_transformers(tiny, tmp_path):
    edit_json(tiny("step3p5").copy(tmp_path) / "config.json", use_qk_norm=False)
    assert_close(logits_of(tmp_path), with_weights(tiny("step3p5"), tmp_path))


def test_a_step_gguf_whose_rope_divisors_were_computed_for_whole_heads_runs_as_in_llama_cpp(tiny, tmp_path):
    """llama.cpp's converter wrote those at first. No llama3 scaling fits the half of them that is used."""
    model = tiny("step3p5")
    with edited_gguf(model.gguf, path := tmp_path / "early.gguf") as contents:
        contents.put("rope_freqs.weight", np.linspace(1, 8, 16, dtype=np.float32))
    expected = llama_cpp_logits(path)
    assert np.median(errors(expected, model.logits())) > 0.02
    for each in (path, convert(path, tmp_path / "again.gguf"), convert(path, tmp_path / "back")):
        assert np.median(errors(logits_of(each), expected)) < ROUNDED / 2


def test_hy3_in_fp8_with_scales_for_its_inputs_and_its_kv_cache(tiny, tmp_path):
    model = tiny("hy_v3")
    as_fp8(model, tmp_path, [1000, 1000])
    with edited_safetensors(tmp_path / "fp8") as tensors:
        names = ("q_proj.input_scale", "q.scale", "k_cache.scale", "v_cache.scale")
        tensors |= {f"model.layers.0.self_attn.{name}": torch.tensor([0.5]) for name in names}
    assert_close(logits_of(tmp_path / "fp8"), with_weights(model, tmp_path / "plain"))


def test_mistral_large_4_in_nvfp4_and_modelopts_blocks_of_fp8_with_the_originals_config(tiny, tmp_path):
    model = tiny("mistral_large4")
    with edited_safetensors(model.copy(tmp_path / "plain")) as plain:
        packed = dict(plain)
        for name in [name for name in plain if ".experts." in name]:
            tensors, plain[name] = SCHEMES["nvfp4-modelopt"].pack(plain[name].float())
            packed |= {name.removesuffix("weight") + ending: each for ending, each in tensors.items()}
        for name in [name for name in plain if name.endswith("wq.weight")]:
            blocks = plain[name].float().unflatten(1, (-1, 32)).unflatten(0, (-1, 32))
            packed[f"{name}_scale"] = scales = blocks.abs().amax((1, 3), keepdim=True) / 440
            codes = (blocks / scales).to(torch.float8_e4m3fn)
            packed[name], plain[name] = (each.view(plain[name].shape) for each in (codes, codes.float() * scales))
    save_file(packed, in_mistrals_format(model, tmp_path / "nvfp4") / "consolidated.safetensors")
    (tmp_path / "nvfp4/config.json").unlink()
    assert_close(logits_of(tmp_path / "nvfp4", config=model.folder), with_weights(model, tmp_path / "plain"), ROUNDED)


@pytest.mark.parametrize("name", ["Lfm2BidirectionalModel", "Lfm2BidirectionalForMaskedLM"])
def test_lfm2s_encoders_are_refused_before_the_download(name):
    preview = Preview("org/repo/model.safetensors", "safetensors", config=RELEASES["lfm2"] | {"architectures": [name]})
    with pytest.raises(hybridload.HybridLoadError, match=name):
        vet(preview, SourceOptions())
