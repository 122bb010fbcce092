"""Layers that read an earlier layer's KV cache, as in Gemma 4 E2B, and the tokens that skip them."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.adapters import adapted, module_names
from support.drafting import GREEDY, WatchedHead
from support.eagle_head import EagleHead
from support.feeding import backend_of, fed, logits_of
from support.gpus import vram_for
from support.releases import RELEASES
from support.rewriting import edited_gguf, edited_safetensors
from support.tiny import LONG_IDS, TOKEN_IDS, assert_close

import hybridload
from hybridload.architecture.decoder import record_decoder
from hybridload.backends.interface import Span
from hybridload.backends.layerwise import LayerwisePasses
from hybridload.checkpoint.identity import from_config
from hybridload.program import operations as ops

PROMPTS = [TOKEN_IDS[:5], TOKEN_IDS[7:30], TOKEN_IDS[:1], TOKEN_IDS[30:]]
ON_GPU = {"device": "cuda", "context": 48, "threads": 1}


@pytest.fixture
def reference(tiny):
    return tiny("gemma4_e2b")


def assert_only_some_tokens_agree(model, reference):
    """In one pass, whose spans have several tokens with logits, one or none."""
    pipeline = backend_of(model)
    pages = np.full_like(pipeline.stages[0].states.page_tables[0], -1)
    for counts in ([2, 0, 1, 3], [1, 1, 0, 0], [2, 0, 0, 0]):
        for prompts in (PROMPTS, [each[: count + 1] for each, count in zip(PROMPTS, (2, 1, 0, 2))]):  # as a graph too
            tables = ([number, *pages[1:]] for number in range(4))
            spans = [
                Span(n, np.int32(x), ids, 0, count) for n, (x, ids, count) in enumerate(zip(tables, prompts, counts))
            ]
            logits = np.vstack([output.logits for output in pipeline.forward(spans)])
            expected = [np.asarray(reference.logits(ids))[len(ids) - count :] for ids, count in zip(prompts, counts)]
            assert_close(logits, np.vstack(expected))


def test_tokens_without_logits_stop_after_the_last_layer_that_writes(reference):
    with hybridload.open(reference.folder) as checkpoint:
        operations = record_decoder(checkpoint.parts.spec, checkpoint.parts.table).operations
    steps = [getattr(each, "stores", "drop") for each in operations if isinstance(each, ops.Attend | ops.KeepLogitRows)]
    assert steps == [True, True, True, "drop", False, False, False]


def test_e4b_shares_the_caches_of_its_layers_22_and_23():
    text = RELEASES["gemma4_e2b"]["text_config"] | {"hidden_size": 2560, "intermediate_size": 10_240}
    text |= {"num_hidden_layers": 42, "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 7}
    text |= {"num_key_value_heads": 2, "num_kv_shared_layers": 18, "use_double_wide_mlp": False}
    identity = from_config(RELEASES["gemma4_e2b"] | {"text_config": text}, "config.json")
    assert identity.findings == []
    read = [state.layer for index, layer in enumerate(identity.spec.layers) for state in layer.states(index)]
    assert read == [*range(24), *[22, 22, 22, 22, 22, 23] * 3]


@pytest.mark.slow
def test_all_tokens_go_on_to_the_layers_that_an_eagle3_head_reads(reference, tmp_path, monkeypatch):
    head, prompt = EagleHead.random(eagle_aux_hidden_state_layer_ids=(layers := [1, 4, 5])), TOKEN_IDS[:12]
    with hybridload.load(reference.folder, draft="none", threads=1) as model:
        expected = model.generate(prompt, **GREEDY | {"max_new_tokens": 6}).token_ids
    with hybridload.load(reference.folder, draft=head.save(tmp_path / "head"), threads=1) as model:
        (watched := WatchedHead(model, monkeypatch)).generate(prompt, expected)
    for tokens, draft_tokens, logits in watched.rounds:
        assert_close(logits, head.logits(reference.reference, tokens, draft_tokens, layers))


def test_the_tokens_that_go_on_keep_their_positions(reference, device):
    with hybridload.load(reference.folder, device=device, threads=1) as model:
        assert_only_some_tokens_agree(model, reference)


@pytest.mark.slow
@pytest.mark.parametrize("layers", [1, 2, 4])
def test_a_gpu_keeps_its_own_copy_of_a_cache_that_the_cpu_fills(reference, gpu, layers):
    vram = vram_for(reference.gguf, layers=layers, **ON_GPU)
    with hybridload.load(reference.gguf, vram=vram, **ON_GPU) as model:
        assert model.plan.gpu_layers == layers
        assert_close(fed(model, TOKEN_IDS, [2, 4, 1, 1], skipped=40), reference.logits()[40:])
    assert not gpu or gpu.peak_allocated <= model.plan.gpu.total - 2**22


@pytest.mark.slow
def test_so_does_each_of_several_gpus(reference, emulated_cards):
    emulated_cards("plain", "plain", "plain")
    with hybridload.load(reference.gguf, device="cuda:0,1,2", threads=1) as model:
        assert_only_some_tokens_agree(model, reference)


def test_a_prompt_that_goes_layer_by_layer_may_outgrow_a_shared_ring(tiny):
    with hybridload.load(tiny("gemma4_e2b", max_position_embeddings=2**17).folder, threads=2, parallel=1) as model:
        pipeline, ids = backend_of(model), LONG_IDS + LONG_IDS[:500]
        states = pipeline.stages[0].states
        assert 0 < 256 * states.layout.ring(states.layout.states[1]) < len(ids) - 500
        pages = np.arange(states.page_tables.shape[1], dtype=np.int32)
        passes = [[Span(0, pages, ids[start : start + 500], start, 1)] for start in range(0, len(ids), 500)]
        layerwise, logits = LayerwisePasses(pipeline, passes), []
        while len(logits) < len(passes):
            logits += [result.outputs[0].logits for result in filter(None, [layerwise.step()])]
        np.testing.assert_array_equal(logits, [pipeline.forward(each)[0].logits for each in passes])


def test_the_keys_and_values_that_a_release_has_in_the_reading_layers_are_left_alone(reference, tmp_path):
    with edited_safetensors(reference.copy(tmp_path / "hf")) as tensors:
        for name in ("k_proj", "v_proj", "k_norm"):
            tensors[f"model.layers.5.self_attn.{name}.weight"] = torch.ones(4)
    with edited_gguf(reference.gguf, tmp_path / "model.gguf") as contents:
        for name in ("k", "v", "k_norm"):
            contents.tensors[f"blk.5.attn_{name}.weight"] = contents.tensors[f"blk.2.attn_{name}.weight"]
    for path in (tmp_path / "hf", tmp_path / "model.gguf"):
        assert_close(logits_of(path), reference.logits())


@pytest.mark.slow
def test_so_is_a_lora_of_them(reference, tmp_path):
    tuned = adapted(reference, tmp_path, target_modules=module_names(reference))
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    own = {name: each for name, each in tensors.items() if "layers.2.self_attn.k_proj" in name}
    save_file(tensors | {name.replace("layers.2", "layers.5"): each.clone() for name, each in own.items()}, path)
    assert len(own) == 2
    assert_close(logits_of(reference.gguf, lora=tmp_path), tuned.logits())


def test_the_table_of_per_layer_embeddings_takes_no_budget_and_is_not_quantized(tiny):
    def plan_of(rows):
        with hybridload.load(tiny("gemma4_e2b", vocab_size_per_layer_input=rows).folder, quant="Q8_0") as model:
            assert model.generate(TOKEN_IDS, **GREEDY).token_ids
            return model.plan

    assert plan_of(320).ram.dense == plan_of(3200).ram.dense
