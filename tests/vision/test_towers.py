"""Each vision tower against transformers, and its files against llama.cpp's converter."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from support.converting import convert
from support.rewriting import GgufContents, edited_safetensors
from support.tiny import assert_close, edit_json
from support.tiny_vision import RECIPES, VARIANTS, picture
from support.towers import assert_same_weights, features_of, tower_of

from hybridload.architecture.spec import spec_differences
from hybridload.backends import encoder, scratch
from hybridload.backends.scratch import CHUNK
from hybridload.loading.vision_tower import plan_tower
from hybridload.options import LoadOptions

CONVERT_ALL = """
import json, runpy, sys
source, jobs = sys.argv[1], json.loads(sys.argv[2])
sys.path[:0] = [source, source + "/gguf-py"]
for folder, path in jobs:
    sys.argv = ["convert", folder, "--mmproj", "--outfile", path, "--outtype", "f32"]
    runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""
# Keys that mtmd ignores, which the two converters fill differently.
IGNORED = {"qwen3_vl": "epsilon", "qwen3_5": "epsilon", "gemma4_unified": "audio"}


@pytest.mark.parametrize("name", RECIPES | VARIANTS)
def test_features_from_safetensors_are_those_of_transformers(tiny_vision, name):
    model, upright = tiny_vision(name), picture(20, 47, seed=1)
    assert_close(features_of(model.folder, upright), model.features(upright))


@pytest.mark.parametrize("name", RECIPES)
def test_features_from_an_mmproj_are_those_of_transformers(tiny_vision, name, device):
    model = tiny_vision(name)
    assert_close(features_of(model.gguf, picture(), device), model.features(picture()))


def test_the_projector_takes_a_large_image_in_several_passes(tiny_vision, tmp_path, monkeypatch):
    model, image = tiny_vision("qwen3_vl"), picture(23 * 8, 23 * 8)
    monkeypatch.setitem(RECIPES["qwen3_vl"].preprocessing["size"], "longest_edge", 600 * 8**2)
    folder = shutil.copytree(model.folder, tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", max_pixels=600 * 8**2)
    features = features_of(folder, image)
    assert len(features) > CHUNK
    assert_close(features, model.features(image))


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4", "gemma4_unified"])
def test_the_chunks_of_a_tile_change_no_bit(tiny_vision, name, monkeypatch):
    whole = features_of(tiny_vision(name).folder, picture())
    for module in (encoder, scratch):
        monkeypatch.setattr(module, "TOWER_CHUNK", 23)
    np.testing.assert_array_equal(features_of(tiny_vision(name).folder, picture()), whole)


def test_a_large_image_takes_little_more_than_its_activations(tiny_vision, tmp_path):
    """What lasts does not grow with the tile, but for each thread's copy of one head's keys and values."""
    folder, lasting = shutil.copytree(tiny_vision("qwen3_vl").folder, tmp_path / "model"), []
    for tokens in (1024, 4096):
        edit_json(folder / "preprocessor_config.json", max_pixels=tokens * 8**2)
        plan = plan_tower(tower := tower_of(folder), LoadOptions(threads=1, context=tower.spec.context))
        lasting.append(plan.ram.scratch - plan.stages[0].tile_bytes)
    assert lasting[1] - lasting[0] < 2**21
    assert plan.stages[0].tile_bytes < 4 * 4096 * 4 * 12 * tower.spec.hidden  # 12 hidden states for each patch


@pytest.fixture(scope="module")
def converted(tiny_vision, llama_cpp_source, python, tmp_path_factory):
    """The folder of the mmproj files that llama.cpp's converter writes."""
    root = tmp_path_factory.mktemp("converted")
    for name in RECIPES:
        folder = shutil.copytree(tiny_vision(name).folder, root / name)
        config = json.loads((folder / "config.json").read_text())
        if name == "gemma4_unified":  # the converter insists on audio
            (folder / "config.json").write_text(json.dumps(config | {"audio_config": {"audio_embed_dim": 8}}))
        elif name == "gemma3":  # as the releases have it
            with edited_safetensors(folder) as tensors:
                for old in [each for each in tensors if each.startswith("vision_tower.")]:
                    tensors[old.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(old)
    jobs = [[str(root / name), str(root / f"mmproj-{name}.gguf")] for name in RECIPES]
    result = python("-c", CONVERT_ALL, llama_cpp_source, json.dumps(jobs))
    assert result.returncode == 0, result.stderr[-3000:]
    return root


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.slow
def test_an_mmproj_is_the_one_of_llama_cpps_converter(tiny_vision, converted, name):
    model, path = tiny_vision(name), converted / f"mmproj-{name}.gguf"
    ours, theirs = GgufContents(model.mmproj), GgufContents(path)
    if name == "mistral3":  # mtmd demands this tensor, which the converter looks for among the tower's
        row = model.reference.get_input_embeddings().weight[model.tokenizer.convert_tokens_to_ids("[IMG_BREAK]")]
        theirs.put("v.token_embd.img_break", row.detach().numpy())
    assert ours.tensors.keys() == theirs.tensors.keys()
    for tensor in theirs.tensors:
        np.testing.assert_allclose(ours.values(tensor), theirs.values(tensor), rtol=0, atol=1e-7, err_msg=tensor)
        assert ours.values(tensor).shape == theirs.values(tensor).shape
    for key, value in theirs.keys.items():
        if key.startswith("clip.") and IGNORED.get(name, "?") not in key:
            assert ours.keys[key.replace("vision.projector_type", "projector_type")] == pytest.approx(value), key


@pytest.mark.parametrize("name", RECIPES)
def test_an_mmproj_of_llama_cpps_converter_gives_the_original_tower(tiny_vision, converted, name):
    """It has no key for the size of Qwen's images or Gemma 4's."""
    model, path = tiny_vision(name), converted / f"mmproj-{name}.gguf"
    tower = tower_of(model.folder, mmproj=path)
    assert tower.source.path == path
    assert_same_weights(tower, original := tower_of(model.folder))
    assert spec_differences(replace(tower.spec, context=0), replace(original.spec, context=0)) == []
    sizes = {"min_pixels": 0, "max_pixels": 0, "mean": (), "std": ()}
    assert replace(tower.settings, **sizes) == replace(original.settings, **sizes)
    assert tower.settings.mean + tower.settings.std == pytest.approx(original.settings.mean + original.settings.std)


@pytest.mark.parametrize("name", RECIPES | VARIANTS)
def test_transformers_loads_what_comes_back_from_a_gguf(tiny_vision, tmp_path, name):
    model = tiny_vision(name)
    folder = convert(model.gguf, tmp_path / "back")
    reference, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert reference.config.model_type == name.replace("smolvlm", "idefics3").removesuffix("_e2b")
    assert not any(report.values()), report
    assert_close(replace(model, reference=reference).features(picture()), model.features(picture()), 1e-5)
    ids = torch.arange(3, 40)[None]
    torch.testing.assert_close(reference(ids).logits, model.reference(ids).logits, atol=1e-4, rtol=0)
    for field in filter(None, (RECIPES | VARIANTS)[name].tokens.values()):
        assert getattr(reference.config, field) == getattr(model.reference.config, field)
    assert_close(features_of(folder, picture()), model.features(picture()))
