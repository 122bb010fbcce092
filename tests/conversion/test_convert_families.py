"""Every other test reads GGUFs that we wrote. These hold them against llama.cpp and transformers."""

import numpy as np
import pytest
import torch
from support.converting import convert, saved_tensors
from support.kimi_k3 import with_queries_folded
from support.peer import assert_llama_cpp_agrees, llama_cpp_logits
from support.tiny import FAMILIES, RUN_BY_TRANSFORMERS, TOKEN_IDS, auto_class, errors

ADDS_ONE_TO_NORMS = ("gemma3", "qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen4_exp", "step3p5", "minimax_m3")


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gives_the_reference_logits(tiny, family, tmp_path):
    model = tiny(family)
    assert_llama_cpp_agrees(model, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_runs_it_quantized(tiny, family, tmp_path):
    """It takes some tensors only in F32. Rounding may flip a choice of experts, so the median counts."""
    model = tiny(family)
    logits = llama_cpp_logits(convert(model.folder, tmp_path / "model.gguf", type="Q8_0"), TOKEN_IDS)
    assert np.median(errors(logits, model.logits())) < 0.1


@pytest.mark.parametrize("family", FAMILIES)
def test_the_way_back_restores_the_tensors_and_loads_in_transformers(tiny, family, tmp_path):
    model = tiny(family)
    folder = convert(model.gguf, tmp_path / "back")
    original, restored = with_queries_folded(saved_tensors(model.folder)), saved_tensors(folder)
    assert restored.keys() == original.keys()
    for name, tensor in original.items():
        if family in ADDS_ONE_TO_NORMS and "norm" in name:
            torch.testing.assert_close(restored[name].float(), tensor.float(), rtol=0, atol=2e-7)
        else:
            assert restored[name].dtype == tensor.dtype, name
            assert torch.equal(restored[name], tensor), name
    if family in RUN_BY_TRANSFORMERS and family != "minicpm":  # whose reference is a Granite
        loaded, report = auto_class(model.reference.config).from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        assert not any(report.values())
        with torch.no_grad():
            np.testing.assert_allclose(loaded(torch.tensor([TOKEN_IDS])).logits[0], model.logits(), atol=2e-3)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_round_trip_is_exact_with_grouped_heads_and_biases(tiny, family, tmp_path):
    model = tiny(family, hidden_size=128, **({"attention_bias": True} if family == "llama" else {}))
    assert_llama_cpp_agrees(model, tmp_path)
    restored = saved_tensors(convert(model.gguf, tmp_path / "back"))
    assert all(torch.equal(restored[name], tensor) for name, tensor in saved_tensors(model.folder).items())


@pytest.mark.parametrize("family", ["olmoe", "qwen2_moe", "gpt_oss"])
def test_a_tied_head_is_copied_where_llama_cpp_wants_one(tiny, family, tmp_path):
    model = tiny(family, tie_word_embeddings=True)
    assert_llama_cpp_agrees(model, tmp_path)


@pytest.mark.parametrize("family", ["phi3", "minicpm"])
def test_llama_cpp_takes_the_long_rope_factors(tiny, family, tmp_path):
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 5.0, 8.0]}
    original = {"original_max_position_embeddings": 32}
    model = tiny(
        family, rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, **factors, **original}, **original
    )
    assert_llama_cpp_agrees(model, tmp_path)
