"""draft="mtp". test_against_llama_cpp.py has the files of llama.cpp's converter."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.adapters import adapted
from support.drafting import GREEDY
from support.mock_hub import serving_hub
from support.mtp import (
    LONG_PROMPT,
    PREDICTING_FAMILIES,
    PROMPT,
    drafted_rounds,
    llama_cpp_draft_logits,
    logits_in,
    with_mtp,
)
from support.rewriting import GgufContents, edited_safetensors
from support.tiny import UNROUNDED, errors

import hybridload
from hybridload import HybridLoadError
from hybridload.families import all_families


def test_every_family_with_such_a_layer_is_tested():
    assert {family.name for family in all_families() if family.mtp} == set(PREDICTING_FAMILIES)


@pytest.mark.parametrize("family", PREDICTING_FAMILIES)
def test_it_drafts_from_the_logits_that_llama_cpp_gets_from_our_gguf(tiny, family, tmp_path, monkeypatch):
    folder = with_mtp(tiny, family, tmp_path / "hf")
    path, *side_files = hybridload.convert(folder, tmp_path / "model.gguf", type="F32", threads=1)
    rounds = drafted_rounds(folder, monkeypatch, PROMPT if family in ("deepseek_v32", "glm_moe_dsa") else LONG_PROMPT)
    expected = llama_cpp_draft_logits(path, side_files and side_files[0], rounds)
    assert errors(logits_in(rounds), expected).max() < UNROUNDED
    assert [token for _, draft_tokens, _ in rounds for token in draft_tokens] == logits_in(rounds)[:, :300].argmax(
        1
    ).tolist()


@pytest.mark.parametrize("family", ["glm4_moe", "qwen4_exp", "step3p5"])
def test_it_drafts_alike_on_a_gpu(tiny, gpu, family, tmp_path, monkeypatch):
    folder = with_mtp(tiny, family, tmp_path)
    on_cpu, on_gpu = (logits_in(drafted_rounds(folder, monkeypatch, device=each)) for each in ("cpu", "cuda"))
    assert errors(on_gpu, on_cpu).max() < UNROUNDED


def test_it_drafts_for_a_model_with_an_adapter(tiny, tmp_path, monkeypatch):
    folder = with_mtp(tiny, "glm4_moe", tmp_path / "hf")
    adapter = adapted(tiny("glm4_moe"), tmp_path / "adapter", target_modules=["q_proj", "lm_head", "embed_tokens"])
    assert drafted_rounds(folder, monkeypatch, lora=adapter.folder)  # which also compares with the plain reply


@pytest.mark.parametrize(
    "family", ["deepseek_v3", "glm5_next", "qwen4_exp", "deepseek_v4", "nemotron_h_moe", "step3p5"]
)
def test_it_comes_back_unchanged_from_a_gguf(tiny, family, tmp_path):
    folder = with_mtp(tiny, family, tmp_path / "hf")
    hybridload.convert(folder, tmp_path / "model.gguf", threads=1)
    hybridload.convert(tmp_path / "model.gguf", tmp_path / "back", threads=1)
    before, after = (load_file(*each.glob("*.safetensors")) for each in (folder, tmp_path / "back"))
    for name in before.keys() - load_file(tiny(family).folder / "model.safetensors").keys():
        torch.testing.assert_close(after[name].float(), before[name].float(), rtol=0, atol=2e-7, msg=name)


@pytest.fixture(scope="module")
def apart(tiny, tmp_path_factory):
    """A model without the layer, a side file's contents, and a file with both."""
    folder = tmp_path_factory.mktemp("apart")
    (whole,) = hybridload.convert(with_mtp(tiny, "qwen3_5", folder / "hf"), folder / "whole.gguf", threads=1)
    side = GgufContents(whole)
    side.tensors = {name: each for name, each in side.tensors.items() if name[:4] != "blk." or name[:6] == "blk.4."}
    return GgufContents(tiny("qwen3_5").gguf), side, whole


def test_a_side_file_is_found_or_named(apart, tmp_path, monkeypatch):
    trunk, side, whole = apart
    path, expected = trunk.write(tmp_path / "tiny-BF16.gguf"), logits_in(drafted_rounds(whole, monkeypatch))
    with pytest.raises(FileNotFoundError, match=r"tiny-BF16\.gguf has no multi-token prediction layer"):
        hybridload.load(path, draft="mtp")
    named = side.write(tmp_path / "elsewhere/head.gguf")
    np.testing.assert_array_equal(logits_in(drafted_rounds(path, monkeypatch, draft=named)), expected)
    named.rename(tmp_path / "mtp-tiny-BF16.gguf")
    np.testing.assert_array_equal(logits_in(drafted_rounds(tmp_path, monkeypatch)), expected)


@pytest.mark.slow
def test_steps_side_file_has_three_layers_of_which_the_first_drafts(tiny, tmp_path, monkeypatch):
    folder = with_mtp(tiny, "step3p5", tmp_path / "hf")
    side = GgufContents(hybridload.convert(folder, tmp_path / "whole.gguf", threads=1)[0])
    first = {name: each for name, each in side.tensors.items() if name.startswith("blk.3.")}
    side.tensors = {name: each for name, each in side.tensors.items() if not name.startswith("blk.")}
    side.tensors |= {name.replace(".3.", f".{layer}."): each for name, each in first.items() for layer in (3, 4, 5)}
    side.keys |= {"step35.block_count": 6, "step35.nextn_predict_layers": 3}
    rounds = drafted_rounds(tiny("step3p5").gguf, monkeypatch, LONG_PROMPT, draft=side.write(tmp_path / "mtp.gguf"))
    assert errors(logits_in(rounds), logits_in(drafted_rounds(folder, monkeypatch, LONG_PROMPT))).max() < UNROUNDED


def test_only_the_side_file_that_goes_with_the_model_is_downloaded(apart, tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as hub:
        for contents, name in zip((*apart[:2], apart[1]), ("tiny-BF16", "MTP/mtp-tiny-BF16", "MTP/mtp-tiny-Q8_0")):
            contents.write(hub.repo / f"{name}.gguf")
        hybridload.load("org/repo", draft="mtp", threads=1).close()
        assert hub.downloads == ["tiny-BF16.gguf", "MTP/mtp-tiny-BF16.gguf"]
        hub.stop()
        hybridload.load("org/repo", draft="mtp", threads=1).close()


def test_what_cannot_draft_is_refused_by_name(tiny, apart, tmp_path):
    side_file = apart[1].write(tmp_path / "mtp.gguf")
    for family, draft, message in [
        ("minimax_m2", "mtp", "minimax_m2 model, for which no multi-token prediction layer is supported"),
        ("glm4_moe", "mtp", "has no multi-token prediction layer"),
        ("qwen3_5_moe", side_file, r"lacks blk\.4\.ffn_gate_inp\.weight"),
    ]:
        with pytest.raises(HybridLoadError, match=message):
            hybridload.load(tiny(family).folder, draft=draft)


def test_a_broken_layer_stops_only_the_draft(tiny, tmp_path, caplog):
    with edited_safetensors(folder := with_mtp(tiny, "qwen3_5", tmp_path / "hf")) as tensors:
        tensors["mtp.layers.0.gate.weight"] = tensors.pop("mtp.fc.weight")
    with pytest.raises(HybridLoadError, match=r"(?s)lacks mtp\.fc\.weight.*no place in it: mtp\.layers\.0\.gate"):
        hybridload.load(folder, draft="mtp")
    (path,) = hybridload.convert(folder, tmp_path / "model.gguf", threads=1)
    assert "is left out" in caplog.text
    with hybridload.load(path, threads=1) as model:
        assert model.generate(PROMPT, **GREEDY).token_ids


def split_off_mtp(tiny, folder, name, *, indexed):
    """Moves the layer to a file of its own, which the index does not list."""
    with edited_safetensors(with_mtp(tiny, "qwen3_5", folder)) as tensors:
        save_file({key: tensors.pop(key) for key in list(tensors) if key.startswith("mtp.")}, folder / name)
    if indexed:
        index = {"weight_map": dict.fromkeys(tensors, "model.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


@pytest.mark.parametrize(("name", "indexed"), [("mtp.safetensors", True), ("model_extra.safetensors", False)])
def test_safetensors_beside_the_model_are_found_and_converted(tiny, apart, tmp_path, monkeypatch, name, indexed):
    folder = split_off_mtp(tiny, tmp_path / "hf", name, indexed=indexed)
    expected = logits_in(drafted_rounds(apart[2], monkeypatch))
    assert errors(logits_in(drafted_rounds(folder, monkeypatch)), expected).max() < UNROUNDED
    (converted,) = hybridload.convert(folder, tmp_path / "model.gguf", threads=1)
    np.testing.assert_array_equal(logits_in(drafted_rounds(converted, monkeypatch)), expected)


def test_a_conversion_says_that_it_leaves_out_a_damaged_side_file(tiny, tmp_path, caplog):
    path = split_off_mtp(tiny, tmp_path / "hf", "mtp.safetensors", indexed=True) / "mtp.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    hybridload.convert(path.parent, tmp_path / "model.gguf", threads=1)
    assert f"is left out: {path}" in caplog.text


@pytest.mark.parametrize("indexed", [True, False])
def test_safetensors_beside_a_model_on_the_hub_come_with_it(tiny, tmp_path, monkeypatch, indexed):
    with serving_hub(tmp_path, monkeypatch) as hub:
        split_off_mtp(tiny, hub.repo, "model_mtp.safetensors", indexed=indexed)
        (converted,) = hybridload.convert("org/repo", tmp_path / "model.gguf", threads=1)
    assert "blk.4.nextn.eh_proj.weight" in GgufContents(converted).tensors
