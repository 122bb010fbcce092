"""Every family on a GPU against its reference, placed by a real `vram`: on the emulator, or with `-m cuda` on a GPU."""

import logging

import numpy as np
import pytest
from support.feeding import backend_of, fed
from support.gpus import fix_crossover, vram_for
from support.rewriting import edited_safetensors
from support.tiny import DISTINCT_FAMILIES, DISTINCT_MOE_FAMILIES, FAMILIES, MOE_FAMILIES, TOKEN_IDS, assert_close

import hybridload

pytestmark = pytest.mark.slow
SIZES = [38, 4, *[1] * 6]  # a prompt, a draft's worth, and decoding
OPTIONS = {"device": "cuda", "context": 48, "threads": 1}


@pytest.fixture(autouse=True)
def no_warnings(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.WARNING]


def with_large_experts(tiny, family):
    """So that a prompt borrows only a few of their slots, and a part of them is enough for two layers."""
    if family == "nemotron_h_moe":  # every other layer has experts, of two narrow matrices
        return tiny(family, num_hidden_layers=8, moe_intermediate_size=768)
    if family == "kimi_k3":  # the space that its experts work in is narrow too
        return tiny(family, num_hidden_layers=5, moe_intermediate_size=256, routed_expert_hidden_size=128)
    if family == "deepseek_v41":  # its streams take much scratch space
        return tiny(family, num_hidden_layers=4, moe_intermediate_size=512)
    if family == "minimax_m3":  # its first layer is dense, and a GGUF's shared expert is as wide as the others
        return tiny(family, num_hidden_layers=5, intermediate_size=256, shared_intermediate_size=256)
    width = "moe_intermediate_size" if "moe_intermediate_size" in FAMILIES[family] else "intermediate_size"
    dense = 1 if family in ("step3p5", "lfm2_moe", "mimo_v2") else FAMILIES[family].get("first_k_dense_replace", 0)
    return tiny(family, num_hidden_layers=4 + dense, **{width: 256})


def run_within(gpu, reference, path, vram):
    with hybridload.load(path, vram=vram, **OPTIONS) as model:
        assert_close(fed(model, TOKEN_IDS, SIZES), reference.logits())
        counts = backend_of(model).expert_counts()
    assert model.plan.gpu.total <= vram
    assert not gpu or gpu.peak_allocated <= model.plan.gpu.total - 2**22  # CUDA may round up by that much
    return model.plan, counts


@pytest.mark.parametrize("form", ["folder", "gguf"])
@pytest.mark.parametrize("family", DISTINCT_FAMILIES)
def test_resident(tiny, gpu, family, form):
    reference = tiny(family)
    plan, counts = run_within(gpu, reference, getattr(reference, form), 2**25)
    assert (plan.backend, plan.device) == ("cuda", "cuda:0")
    assert plan.gpu_layers == reference.reference.config.num_hidden_layers
    assert (counts.gpu_hits > 0, counts.ram_hits, counts.bytes_to_gpu) == (family in MOE_FAMILIES, 0, 0)


@pytest.mark.parametrize("family", DISTINCT_FAMILIES)
def test_with_layers_on_the_cpu(tiny, gpu, family):
    reference = tiny(family)
    layers = reference.reference.config.num_hidden_layers // 2
    plan, _ = run_within(gpu, reference, reference.gguf, vram_for(reference.gguf, layers=layers, **OPTIONS))
    assert plan.gpu_layers == layers


@pytest.mark.parametrize("family", DISTINCT_MOE_FAMILIES)
def test_with_experts_offloaded(tiny, gpu, monkeypatch, family):
    reference = with_large_experts(tiny, family)
    fix_crossover(monkeypatch, "shared")
    _, counts = run_within(gpu, reference, reference.gguf, vram_for(reference.gguf, experts=0.3, **OPTIONS))
    assert min(counts.gpu_hits, counts.ram_hits, counts.bytes_to_gpu) > 0
    assert not gpu or (gpu.waits_for_host > 0 and gpu.copy_waits == 0)


@pytest.mark.parametrize("family", DISTINCT_MOE_FAMILIES)
def test_with_experts_streamed(tiny, gpu, monkeypatch, family):
    reference = with_large_experts(tiny, family)
    fix_crossover(monkeypatch, "streamed")
    _, counts = run_within(gpu, reference, reference.folder, vram_for(reference.folder, experts=0.7, **OPTIONS))
    assert counts.bytes_to_gpu > 0
    assert not gpu or gpu.copy_waits == 2  # behind the first layer; the last may have fewer tokens


@pytest.mark.parametrize(("family", "kv_type"), [("qwen3_moe", "F16"), ("deepseek_v3", "Q8_0")])
def test_a_nan_spoils_no_earlier_position(tiny, gpu, tmp_path, family, kv_type):
    reference, place = tiny(family), 41
    assert TOKEN_IDS.index(TOKEN_IDS[place]) == place
    with edited_safetensors(reference.copy(tmp_path)) as weights:
        weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"].clone())
        weights["model.embed_tokens.weight"][TOKEN_IDS[place]] = float("nan")
    with hybridload.load(tmp_path, kv_type=kv_type, **OPTIONS) as model:
        logits = model.logits(TOKEN_IDS)
    with hybridload.load(reference.folder, kv_type=kv_type, **OPTIONS) as model:
        np.testing.assert_array_equal(logits[:place], model.logits(TOKEN_IDS)[:place])
    assert np.isnan(logits[place:]).all()
