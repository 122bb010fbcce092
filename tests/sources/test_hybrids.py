"""Models put together from several sources, at load time."""

import copy
import logging
import re
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from support.feeding import logits_of
from support.rewriting import GgufContents, edited_gguf, edited_safetensors
from support.tiny import DISTINCT_FAMILIES, DISTINCT_MOE_FAMILIES, UNROUNDED, TinyModel, assert_close, errors

import hybridload
from hybridload import HybridLoadError

both_directions = pytest.mark.parametrize(("main", "second"), [("folder", "gguf"), ("gguf", "folder")])


def blend(first, second, is_second):
    """transformers' logits with some weights from a second model. They must be far from the first's own."""
    blended, others = copy.deepcopy(first.reference), second.reference.state_dict()
    blended.load_state_dict({name: each for name, each in others.items() if is_second(name)}, strict=False)
    logits = TinyModel(None, blended).logits()
    assert np.median(errors(logits, first.logits())) > 0.05
    return logits


@both_directions
@pytest.mark.parametrize("family", DISTINCT_MOE_FAMILIES)
def test_experts_from_the_other_format(tiny, family, main, second):
    first, other = tiny(family), tiny(family, seed=1)
    logits = logits_of(getattr(first, main), experts=getattr(other, second))
    assert_close(logits, blend(first, other, lambda name: ".experts." in name))


@pytest.mark.slow
@both_directions
@pytest.mark.parametrize("family", DISTINCT_FAMILIES)
def test_an_overlay_from_the_other_format(tiny, family, main, second):
    first, other = tiny(family), tiny(family, seed=1)
    norm = "token_embd_norm.weight" if family.startswith("lfm2") else "output_norm.weight"
    overlay = dict.fromkeys(["*layers.0.*", norm], getattr(other, second))
    logits = logits_of(getattr(first, main), overlay=overlay)
    taken = re.compile(r"(model\.)?(language_model\.)?(layers\.0\.|norm|embedding_norm)")
    assert_close(logits, blend(first, other, taken.match))


def test_queries_and_keys_from_different_formats_still_meet(tiny):
    assert_close(logits_of(tiny().folder, overlay={"*.q_proj.weight": tiny().gguf}), tiny().logits())


def test_single_experts_and_their_files(tiny):
    first, other = tiny("qwen3_moe"), tiny("qwen3_moe", seed=1)
    with hybridload.open(first.gguf, overlay={"*.experts.3.*": other.folder}) as checkpoint:
        stack = checkpoint["blk.1.ffn_down_exps.weight"]
        assert (stack[2].files, stack[3].files) == ((first.gguf,), (other.folder / "model.safetensors",))
        for model, expert in ((first, 2), (other, 3)):
            assert torch.equal(stack[expert].torch(), model.reference.model.layers[1].mlp.experts.down_proj[expert])


def without_experts(model, folder):
    with edited_safetensors(model.copy(folder)) as tensors:
        for name in [name for name in tensors if ".experts." in name]:
            del tensors[name]
    return folder


def test_halves_that_are_whole_only_together_are_combined(tiny, tmp_path, caplog):
    model = tiny("deepseek_v2")
    with pytest.raises(HybridLoadError, match="Pass `experts` with a source that has them"):
        hybridload.load(without_experts(model, tmp_path))
    with edited_gguf(model.gguf, tmp_path / "experts.gguf") as contents:
        contents.tensors = {name: each for name, each in contents.tensors.items() if "_exps" in name}
    with caplog.at_level(logging.INFO):
        assert_close(logits_of(tmp_path), model.logits())
    assert "are combined" in caplog.text


def test_a_whole_model_is_never_blended_unasked(tiny, tmp_path):
    other = tiny("deepseek_v2", seed=1)
    shutil.copy(other.gguf, without_experts(tiny("deepseek_v2"), tmp_path))
    assert_close(logits_of(tmp_path), other.logits())


@pytest.mark.parametrize(
    ("other", "changes", "fact"),
    [
        ("qwen2_moe", {}, r"disagree on family \(qwen3_moe and qwen2_moe\)"),
        ("qwen3_moe", {"num_experts": 4}, r"disagree on experts \(8 and 4\)"),
        ("qwen3_moe", {"num_hidden_layers": 3}, r"disagree on layers \(2 and 3\)"),
        ("qwen3_moe", {"moe_intermediate_size": 64}, r"as \[8, 64, 64\], but .* calls for \[8, 32, 64\]"),
    ],
)
def test_sources_that_disagree_are_refused(tiny, other, changes, fact):
    with pytest.raises(HybridLoadError, match=fact):
        hybridload.load(tiny("qwen3_moe").folder, experts=tiny(other, **changes).gguf)


def test_a_source_that_would_supply_nothing_is_refused(tiny):
    with pytest.raises(HybridLoadError, match="`experts` matches no tensor"):
        hybridload.load(tiny().folder, experts=tiny().gguf)
    with pytest.raises(HybridLoadError, match=r"The overlay '\*\.atn\.\*' matches no tensor"):
        hybridload.load(tiny().folder, overlay={"*.atn.*": tiny().gguf})


def test_a_config_of_another_model_is_refused(tiny):
    with pytest.raises(HybridLoadError, match="disagree on family"):
        hybridload.load(tiny("granite").gguf, config=tiny("llama").folder)


@pytest.mark.parametrize("type", ["Q8_0", "F32"])
def test_ktransformers_merged_files(tiny, tmp_path, type):
    """GGUF's names on Hugging Face's layouts, experts as flat bytes with a type (none for F32), shards from 0."""
    model = tiny("deepseek_v3")
    contents, shards = GgufContents(model.gguf), [{}, {}]
    for name in contents.tensors:
        shard, values = shards[name.startswith("blk.")], contents.values(name)
        if "_exps" in name:
            shard[name] = gguf.quantize(values, gguf.GGMLQuantizationType[type]).view(np.uint8).ravel()
            if type != "F32":
                shard[name.replace(".weight", ".ggml_type")] = np.array(gguf.GGMLQuantizationType[type].value)
        elif not name.endswith(("attn_k_b.weight", "attn_v_b.weight")):
            shard[name] = values
    for index, layer in enumerate(model.reference.model.layers):
        shards[1][f"blk.{index}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.detach().numpy()
    for number, shard in enumerate(shards):
        save_file(shard, tmp_path / f"model-0000{number}-of-00001.safetensors")
    bound = UNROUNDED if type == "F32" else 0.05
    assert_close(logits_of(tmp_path, config=model.folder), model.logits(), bound)
    with hybridload.open(tmp_path, config=model.folder) as checkpoint:
        assert checkpoint["model.layers.1.mlp.experts.5.up_proj.weight"].type == type
