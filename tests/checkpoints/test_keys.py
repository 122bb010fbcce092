"""A config field or GGUF key that could change the result is obeyed, or refused by name."""

import copy
import dataclasses
import inspect
import json
import logging
import math
import re

import numpy as np
import pytest
import torch
import transformers
from support.exercising import refusal
from support.feeding import logits_of
from support.peer import llama_cpp_logits
from support.rewriting import GgufContents, changed, edited_gguf, edited_safetensors
from support.tiny import ROUNDED, RUN_BY_TRANSFORMERS, TOKEN_IDS, YARN, assert_close, edit_json
from support.variety import GROUP_KEYS, every_family

import hybridload
from hybridload.architecture.family import GgufFields
from hybridload.architecture.unread_settings import HARMLESS_KEYS, unknown_among
from hybridload.checkpoint.identity import from_config, from_metadata
from hybridload.families import all_families
from hybridload.formats.headers import read_header
from hybridload.integrations.load_transformers import with_floats

in_transformers = pytest.mark.parametrize("family", [name for name in RUN_BY_TRANSFORMERS if name != "minicpm"])


def keys_that_llama_cpp_reads(source, architecture):
    def text(name):
        return (source / "src" / name).read_text()

    spelt = dict(re.findall(r'\{\s*(LLM_KV_\w+),\s*"%s\.([^"]+)"', text("llama-arch.cpp")))
    for_all = re.search(r"\nvoid llama_model_base::load_hparams\(.*?\n\}", text("llama-model.cpp"), re.DOTALL)[0]
    for_all = re.sub(r"if \(arch == LLM_ARCH_WAVTOKENIZER_DEC\) \{.*?\}", "", for_all, flags=re.DOTALL)
    files = {
        "granitemoe": "granite-moe",
        "glm4moe": "glm4-moe",
        "gpt-oss": "openai-moe",
        "nemotron_h_moe": "nemotron-h",
        "mistral4": "deepseek2",
    }
    own = text(f"models/{files.get(architecture, architecture.replace('_', '-'))}.cpp")
    for parent in re.findall(r"^ +llama_model_(\w+)::load_arch_hparams\(ml\);", own, re.MULTILINE):
        own += text(f"models/{parent}.cpp") if (source / f"src/models/{parent}.cpp").exists() else ""
    own += " LLM_KV_ATTENTION_SLIDING_WINDOW_PATTERN" * ("load_swa_pattern" in own)
    return {spelt[name] for name in re.findall(r"LLM_KV_\w+", for_all + own) if name in spelt}


@every_family
def test_each_key_that_llama_cpp_reads_has_an_effect_or_is_listed_as_harmless(tiny, llama_cpp_source, family):
    (ours,) = (each for each in all_families() if each.name == family.removesuffix("_e2b"))
    header, prefix = read_header(tiny(family).gguf), f"{ours.architecture}."
    keys = {key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)}

    def reading(**more):
        identity = from_metadata(GgufFields(keys | more, "file", header.tensors), ours.architecture)
        return identity.values, identity.findings.problems, identity.findings.texts("unsupported")

    theirs = keys_that_llama_cpp_reads(llama_cpp_source, ours.architecture)
    assert {"attention.causal", "rope.freq_base", "attention.layer_norm_rms_epsilon"} <= theirs
    to_try = set(unknown_among(theirs, (*HARMLESS_KEYS, *ours.harmless_keys)))
    if "rope.scaling.factor" in keys:  # which llama.cpp prefers too
        to_try.remove("rope.scale_linear")
    if "rope_freqs.weight" in header.tensors:  # which is all that there is to llama3 scaling
        to_try.remove("rope.scaling.original_context_length")
    as_it_is = reading()
    assert [key for key in to_try if reading(**{key: 5}) == as_it_is] == []


def fields_that_transformers_reads(model):
    reference = model.reference
    own = {field.name for field in dataclasses.fields(reference.config)}
    own -= {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    classes = {type(module) for module in reference.modules() if type(module).__module__.startswith("transformers")}
    code = "".join(inspect.getsource(each.__init__) + inspect.getsource(each.forward) for each in classes)
    used = re.findall(r'config\.([a-z]\w+)\b(?!\()|attr\((?:self\.)?config, "(\w+)"', code)
    derived = {name for name, each in vars(type(reference.config)).items() if isinstance(each, property)}
    return own | {plain or quoted for plain, quoted in used} - derived | {"is_causal", "per_layer_config"}


def another(value):
    if isinstance(value, bool):
        return not value
    return type(value)(2 * value or 1) if isinstance(value, int | float) else 5


@in_transformers
@pytest.mark.slow
def test_each_field_that_transformers_reads_is_known_and_those_that_we_skip_change_nothing(tiny, family):
    model = tiny(family)
    values = with_floats(json.loads((model.folder / "config.json").read_text()))
    names = fields_that_transformers_reads(model)
    assert {"hidden_size", "vocab_size"} <= names
    as_it_is = from_config(values, "config")
    expected = np.asarray(model.logits())
    for name in names:
        value = values[name] if name in values else getattr(model.reference.config, name, None)
        other = another(value)
        identity = from_config(values | {name: other}, "config")
        remedy = f"transformers reads {name}: read it in `describe`, refuse it, or list it in `harmless_fields`"
        assert not any(name in line for line in identity.findings.texts("note") if "does not use" in line), remedy
        if identity.spec == as_it_is.spec and not identity.findings.refusals and isinstance(value, bool | int | float):
            config = type(model.reference.config).from_dict(copy.deepcopy(values) | {name: other})
            reference = type(model.reference)(config).eval()
            reference.load_state_dict(model.reference.state_dict())
            if name not in ("num_key_value_heads", "output_router_logits"):  # with these it cannot run, or wants labels
                with torch.no_grad():
                    logits = reference(torch.tensor([TOKEN_IDS])).logits[0]
                np.testing.assert_allclose(logits, expected, atol=1e-4, err_msg=remedy)


@every_family
def test_ordinary_files_open_without_remarks_on_their_keys(tiny, caplog, family):
    model = tiny(family)
    paths = model.folder, model.gguf
    with caplog.at_level(logging.INFO, "hybridload"):
        for path in paths:
            hybridload.open(path).close()
    assert all(record.levelno == logging.INFO for record in caplog.records)
    assert "does not use" not in caplog.text


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {}}),
        ("qwen2", {"use_mrope": False, "sliding_window": 4096, "unsloth_fixed": True, "_name_or_path": "Qwen"}),
        ("deepseek_v3", {"aux_loss_alpha": 0.001, "seq_aux": True, "ep_size": 1, "num_nextn_predict_layers": 1}),
        ("gpt_oss", {"experts_per_token": 2, "initial_context_length": 32}),
        ("qwen3_5", {"attn_output_gate": True, "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1}),
    ],
)
def test_fields_that_releases_add_to_transformers_own_are_known(tiny, tmp_path, caplog, family, fields):
    edit_json(tiny(family).copy(tmp_path) / "config.json", auto_map={"AutoConfig": "own.Config"}, **fields)
    assert_close(logits_of(tmp_path), tiny(family).logits())
    assert caplog.text == ""


def test_an_unknown_field_is_a_note_unless_it_is_in_rope_or_the_model_has_its_own_code(tiny, tmp_path, caplog):
    config = tiny("qwen2").copy(tmp_path) / "config.json"
    for change, level, word in (
        ({"new_idea": 2}, logging.INFO, "new_idea"),
        ({"auto_map": {"AutoConfig": "own.Config"}}, logging.WARNING, "new_idea"),
        ({"rope_parameters": {**YARN, "long_mscale": 1.2}}, logging.WARNING, "long_mscale"),
    ):
        edit_json(config, **change)
        caplog.clear()
        with caplog.at_level(logging.INFO, "hybridload"):
            hybridload.open(tmp_path).close()
        assert [record.levelno for record in caplog.records if word in record.message] == [level]


def test_an_unknown_key_is_named_in_a_warning_and_the_model_runs(tiny, tmp_path, caplog):
    path = changed(tiny("qwen3"), tmp_path, {"attention.new_idea": 0.5, "pooling_type": 0, "attention.causal": True})
    assert_close(logits_of(path), tiny("qwen3").logits())
    (warning,) = caplog.messages
    assert "are ignored: attention.new_idea." in warning


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3", "attention.causal", False),
        ("qwen3", "rope.scaling.attn_factor", 1.5),
        ("qwen3_moe", "expert_group_count", 2),
        ("qwen2", "rope.scaling.yarn_ext_factor", 0.5),
        ("deepseek_v3", "attention.temperature_scale", 0.1),
        ("mistral4", "attention.temperature_length", 16),
        ("mistral4", "rope.scaling.yarn_log_multiplier", 0.5),
        ("gpt_oss", "rope.freq_base_swa", 50.0),
        ("gemma3", "rope.dimension_count_swa", 8),
        ("granite", "rope.scaling.finetuned", False),
    ],
)
def test_a_key_that_we_cannot_obey_is_refused_and_the_tensors_stay_readable(tiny, tmp_path, family, key, value):
    path = changed(tiny(family), tmp_path, {key: value})
    assert f"sets {key} = {value}, which is not supported" in str(refusal(path))
    with hybridload.open(path) as checkpoint:
        assert checkpoint["model.norm.weight"].shape == (64,)


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("llama", "is_causal", False),
        ("qwen3", "per_layer_config", {"0": {"sliding_window": 4}}),
        ("qwen3_next", "hidden_act", "gelu_pytorch_tanh"),
        ("gemma3", "final_logit_softcapping", 30.0),
    ],
)
def test_a_field_that_we_cannot_obey_is_refused_until_it_is_overridden(tiny, tmp_path, family, name, value):
    edit_json(tiny(family).copy(tmp_path) / "config.json", **{name: value})
    assert f"sets {name} = " in str(refusal(tmp_path))
    assert_close(logits_of(tmp_path, overrides={name: None}), tiny(family).logits())


@pytest.mark.parametrize(
    ("family", "keys", "without"),
    [
        ("qwen2", {"rope.scaling.attn_factor": 1.3}, []),
        ("qwen2", {"rope.scaling.yarn_attn_factor": 1 / (1 + 0.1 * math.log(8))}, []),
        ("glm4_moe", {"expert_gating_func": 1}, []),
        ("ministral3", {"rope.scaling.yarn_log_multiplier": 0.5, "rope.scaling.yarn_beta_fast": 0.5}, []),
        ("ministral3", {}, ["rope.scaling.yarn_log_multiplier"]),
        ("ministral3", {}, ["rope.scaling.yarn_log_multiplier", "attention.temperature_scale"]),
        ("granite", {}, ["attention.scale", "residual_scale"]),
        ("gemma3", {"attention.sliding_window_pattern": [True, False, False, True, False, True]}, []),
        ("gemma3", {}, ["attention.sliding_window"]),
        ("gpt_oss", {"attention.sliding_window_pattern": [False, True]}, []),
        ("qwen3", {"attention.head_count_kv": [2, 2], "feed_forward_length": [128, 128]}, []),
    ],
)
def test_a_key_is_obeyed_as_llama_cpp_obeys_it(tiny, tmp_path, caplog, family, keys, without):
    path = changed(tiny(family), tmp_path, keys, without)
    assert_close(logits_of(path), llama_cpp_logits(path), ROUNDED)
    assert not [record for record in caplog.records if record.name.startswith("hybridload")]


def test_a_yarn_scale_that_llama_cpp_ignores_is_used_with_a_warning(tiny, caplog):
    model = tiny("qwen2", rope_parameters={**YARN, "attention_factor": 1.4})
    assert_close(logits_of(model.gguf), model.logits())
    assert "yarn_attn_factor = 1.4, which llama.cpp ignores" in caplog.text


def test_weights_with_a_hadamard_transform_are_refused_however_they_are_reached(tiny, tmp_path):
    model = tiny("qwen3_moe")
    with edited_gguf(model.gguf, path := tmp_path / "folded.gguf") as contents:
        contents.keys["prism.hadamard.version"] = 1
    for error in (refusal(path), refusal(path, config=model.folder), refusal(model.folder, experts=path)):
        assert "prism.hadamard.version" in str(error)
    with pytest.raises(hybridload.HybridLoadError, match="Hadamard"):
        hybridload.convert(path, tmp_path / "converted")
    (model.copy(tmp_path / "hf") / "hadamard_packing.json").write_text("{}")
    assert "hadamard_packing.json" in str(refusal(tmp_path / "hf"))


def test_an_older_deepseek_of_an_unknown_shape_says_what_to_pass(tiny, tmp_path, caplog):
    model = tiny("deepseek_v3")
    path = changed(model, tmp_path, without=GROUP_KEYS)
    assert_close(logits_of(path, config=model.folder), model.logits())
    assert caplog.text == ""
    hybridload.load(path).close()
    assert re.search("no expert_group_count.*--config", caplog.text)


@pytest.mark.parametrize(
    ("family", "layers", "experts", "groups", "method", "beta_fast"),
    [  # as the releases' configs have them
        ("deepseek_v3", 61, 256, (8, 4), "noaux_tc", 32),
        ("deepseek_v3", 61, 384, (1, 1), "noaux_tc", 1),
        ("deepseek_v2", 60, 160, (8, 3), "group_limited_greedy", 32),
        ("deepseek_v2", 27, 64, (1, 1), "greedy", 32),
    ],
)
def test_older_files_of_the_releases_are_recognised(tiny, family, layers, experts, groups, method, beta_fast):
    header = read_header(tiny(family).gguf)
    keys = {key[10:]: value for key, value in header.metadata.items() if key.startswith("deepseek2.")}
    keys = {key: value for key, value in keys.items() if key not in GROUP_KEYS}
    keys |= {"block_count": layers, "expert_count": experts, "rope.scaling.original_context_length": 4096}
    older = from_metadata(GgufFields(keys, "file", header.tensors), "deepseek2")
    config = json.loads((tiny(family).folder / "config.json").read_text())
    config |= {"num_hidden_layers": layers, "n_routed_experts": experts, "topk_method": method}
    config |= dict(zip(("n_group", "topk_group"), groups))
    config["rope_parameters"] |= {"beta_fast": beta_fast, "original_max_position_embeddings": 4096}
    assert (older.spec.layers, older.findings.texts("warning")) == (from_config(config, "config").spec.layers, [])
    stated = from_metadata(GgufFields(keys | {"rope.scaling.yarn_beta_fast": 8.0}, "", header.tensors), "deepseek2")
    assert stated.values["rope_parameters"]["beta_fast"] == 8


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_beside_the_weights_is_named_in_a_warning(tiny, tmp_path, caplog, name):
    (tiny().copy(tmp_path / "tuned") / name).write_text("{}")
    hybridload.load(tmp_path / "tuned/model.safetensors").close()
    hybridload.convert(tmp_path / "tuned/model.safetensors", tmp_path / "out.gguf", threads=1)
    assert caplog.text.count(f"{name} belongs to an adapter, which is not applied") == 2


def test_a_gguf_adapter_in_the_models_folder_is_named_in_a_warning(tiny, tmp_path, caplog):
    GgufContents.cached(tiny().gguf).write(tmp_path / "model.gguf")
    adapter = GgufContents()
    adapter.keys = {"general.architecture": "llama", "general.type": "adapter"}
    adapter.put("blk.0.attn_q.weight.lora_a", np.ones((4, 64)))
    adapter.write(tmp_path / "tuned.gguf")
    assert_close(logits_of(tmp_path), tiny().logits())
    assert "tuned.gguf belongs to an adapter" in caplog.text


@pytest.mark.parametrize(
    "leftover",
    [
        {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
        {"quantization_config": {"quant_method": "gptq", "bits": 4}},
        {"quantization": {"group_size": 64, "bits": 4}},
    ],
)
def test_plain_weights_under_a_leftover_quantization_config_load_and_convert(tiny, tmp_path, leftover):
    edit_json(tiny().copy(tmp_path / "merged") / "config.json", **leftover)
    assert_close(logits_of(tmp_path / "merged"), tiny().logits())
    hybridload.convert(tmp_path / "merged", tmp_path / "out", threads=1)
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())


def test_a_scheme_that_quantizes_plain_weights_as_it_runs_is_still_refused(tiny, tmp_path):
    edit_json(tiny().copy(tmp_path) / "config.json", quantization_config={"quant_method": "bitnet"})
    assert "quantized with bitnet" in str(refusal(tmp_path))


def test_integer_safetensors_are_named_for_what_they_are(tiny, tmp_path):
    with edited_safetensors(tiny().copy(tmp_path)) as tensors:
        name = "model.layers.0.mlp.up_proj.weight"
        tensors[name], tensors[f"{name}_scale"] = tensors[name].to(torch.int8), torch.ones(128, 1)
    message = str(refusal(tmp_path))
    assert "W8A8" in message
    assert "fork" not in message


@pytest.mark.parametrize("at_the_top", [{"tie_word_embeddings": True}, {}])
def test_a_wrapper_ties_the_head_whatever_its_text_config_says(tiny, tmp_path, at_the_top):
    for model, folder in ((tiny("mistral", tie_word_embeddings=True), "tied"), (tiny("mistral"), "with_a_head")):
        config = model.copy(tmp_path / folder) / "config.json"
        text = json.loads(config.read_text()) | {"tie_word_embeddings": False}
        config.write_text(json.dumps({"model_type": "mistral3", "text_config": text, **at_the_top}))
        assert_close(logits_of(config.parent), model.logits())
        with hybridload.open(config.parent) as checkpoint:
            assert checkpoint.config["tie_word_embeddings"] == (folder == "tied")


def test_nested_arrays_are_read(tiny, tmp_path):
    with edited_gguf(tiny().gguf, path := tmp_path / "model.gguf") as contents:
        contents.keys |= {"general.pairs": [[1, 2], [3]], "general.base_model.words": [[["a"], ["b", "c"]]]}
    assert read_header(path).metadata["general.base_model.words"] == [[["a"], ["b", "c"]]]
    assert_close(logits_of(path), tiny().logits())
    (converted,) = hybridload.convert(path, tmp_path / "converted.gguf", threads=1)
    assert_close(llama_cpp_logits(converted), tiny().logits(), ROUNDED)  # which refuses nested arrays


def test_bytes_that_belong_to_no_tensor_are_skipped_with_a_warning(tiny, tmp_path, caplog):
    with (tiny().copy(tmp_path) / "model.safetensors").open("ab") as file:
        file.write(bytes(1234))
    assert_close(logits_of(tmp_path), tiny().logits())
    assert "has 1,234 bytes that belong to no tensor" in caplog.text
