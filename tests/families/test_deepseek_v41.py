"""DeepSeek-V4.1, against llama.cpp: its shared caches, its candidate blocks and its Engram tables."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from support.batches import SAMPLED, alone, tokens_of, words
from support.converting import convert, saved_tensors
from support.deepseek_v41 import DeepseekV41
from support.drafting import GREEDY, fix_draft_length
from support.exercising import refusal
from support.feeding import fed, logits_of
from support.gpus import vram_for
from support.releases import DEEPSEEK_V41
from support.rewriting import changed, edited_safetensors, with_weights
from support.streaming import assert_same_bits
from support.tiny import LONG_IDS, ROUNDED, TOKEN_IDS, assert_close, edit_json, errors

import hybridload
from hybridload.checkpoint.identity import from_config
from hybridload.families import engram
from hybridload.quantization.recipes import RECIPES, wanted_type
from hybridload.text.hf_tokenizers import TokenizerPipeline

FAMILY = "deepseek_v41"
LONG = {"max_position_embeddings": 1024}
SHALLOW = {
    "num_hidden_layers": 3,
    "compress_ratios": [2, 1, 1],
    "kv_source_layer_ids": [0, 1],
    "index_source_layer_ids": [0, 1, 2],
    "candidate_source_layer_id": 1,
    "engram_layer_ids": [0],
    "engram_num_embeddings": [660],
}


def test_the_releases_config_passes_as_it_is_and_implies_its_tables():
    identity = from_config(DEEPSEEK_V41, "config.json")
    assert identity.family.name == FAMILY
    assert identity.findings.texts("problem", "unsupported", "warning") == []
    assert "does not use" not in " ".join(identity.findings.texts("note"))
    keys = engram.to_gguf(identity.spec)
    assert keys["ple.head_offsets"][24] == sum(keys["ple.head_vocab_sizes"][:24]) == 384_006_168
    assert sum(keys["ple.head_vocab_sizes"][24:]) == 384_016_682
    assert keys["ple.layer_multipliers"][::7] == [76_632_096_046_245, 82_619_226_485_591]  # as published GGUFs have


def test_the_tables_are_quantized_as_an_embedding_is_since_no_importance_matrix_covers_them():
    identity = from_config(DEEPSEEK_V41, "config.json")
    spec = replace(identity.spec, layers=identity.spec.layers[:2])
    table = identity.family.table(spec, identity.family.naming)
    names = ("per_layer_token_embd.weight", "token_embd.weight")
    types = {wanted_type(RECIPES["IQ1_S"], table.named(name, "gguf").parts, spec, tied=False) for name in names}
    assert types == {"Q2_K"}


def test_tokens_that_differ_in_case_accents_or_blank_space_are_hashed_alike():
    groups = [
        ["the", " The", "THÉ\n", "ｔhe"],
        [" ", "\n\n", "\t "],
        ["a b", "a\n b"],
        ["ab"],
        ["\ufffdx"],
        ["\ufffdX"],
    ]
    tokens = [token for group in groups for token in group]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({token: n for n, token in enumerate(tokens)}))
    assert engram.token_map(TokenizerPipeline(tokenizer.to_str().encode())) == [
        n for n, group in enumerate(groups) for _ in group
    ]


@pytest.mark.slow
def test_the_releases_heads_agree(tiny, device):
    fields = DEEPSEEK_V41["text_config"]
    sizes = {name: size for name, size in fields.items() if "head" in name and name != "engram_n_heads"}
    sizes |= {"rms_norm_eps": 1e-20, "o_groups": 8} | ({} if device == "cpu" else {"num_attention_heads": 8})
    model, chunks = tiny(FAMILY, **SHALLOW, **sizes), [21, 1, 1, 1] if device == "cpu" else [14, 1]
    with hybridload.load(model.folder, device=device, context=48, threads=1) as loaded:
        assert_close(fed(loaded, TOKEN_IDS, chunks), model.logits(TOKEN_IDS[: sum(chunks)]))


@pytest.mark.slow
def test_long_texts_agree_past_pages_and_windows_however_they_are_fed(tiny):
    reference, ids = tiny(FAMILY, **LONG), LONG_IDS[:300]
    with hybridload.load(reference.folder, threads=2) as model:
        whole = model.logits(ids)
        assert_close(whole, reference.logits(ids))
        np.testing.assert_array_equal(fed(model, ids, [126, 1, 1, 1, 125, 3, 1, 42]), whole)
        for length in (300, 257, 127):
            np.testing.assert_array_equal(fed(model, ids, [1], skipped=length - 1)[0], whole[length - 1])


@pytest.mark.slow
@pytest.mark.parametrize("layers", [1, 2, 4])
def test_a_gpu_may_begin_after_a_source_layer(tiny, gpu, layers):
    reference, options = tiny(FAMILY), {"device": "cuda", "context": 48, "threads": 1}
    vram = vram_for(reference.folder, layers=layers, **options)
    with hybridload.load(reference.folder, vram=vram, **options) as model:
        assert model.plan.gpu_layers == layers
        assert_close(fed(model, TOKEN_IDS, [27, 1, 4, 1]), reference.logits()[:33])


def test_layers_that_share_a_cache_take_no_memory_for_their_own(tiny):
    def bytes_of_a_position(**changes):
        path, sizes = tiny(FAMILY, max_position_embeddings=2**16, **changes).folder, []
        for context in (2**15, 2**16):
            with hybridload.load(path, context=context, parallel=1, conversations=1, cache_size=0) as model:
                sizes.append(model.plan.ram.kv_cache)
        return (sizes[1] - sizes[0]) / 2**15

    assert bytes_of_a_position() == (1 / 2 + 1) * (96 + 64) * 2  # two sources' entries and index keys, in F16


@pytest.mark.slow
def test_batches_and_drafts_give_the_replies_of_one_request_alone(tiny, monkeypatch):
    reference, prompts = tiny(FAMILY, **LONG), [words(size, size) for size in (122, 3, 250, 17)]
    with hybridload.load(reference.folder, parallel=3, threads=1) as model:
        assert tokens_of(model.generate_many(prompts, **SAMPLED)) == alone(reference, prompts)
    fix_draft_length(monkeypatch, 4)
    with hybridload.load(reference.folder, draft=tiny(FAMILY, **LONG, seed=1).folder, threads=1) as model:
        replies = [model.generate(prompt, **GREEDY) for prompt in prompts[::2]]
    assert tokens_of(replies) == alone(reference, prompts[::2], GREEDY)
    assert all(reply.stats.accepted_tokens < reply.stats.drafted_tokens for reply in replies)


@pytest.mark.slow
def test_an_8_bit_cache_only_rounds(tiny, device):
    with hybridload.load(tiny(FAMILY).folder, device=device, kv_type="Q8_0", context=48, threads=1) as model:
        assert_close(fed(model, TOKEN_IDS, [45, 1, 2]), tiny(FAMILY).logits(), ROUNDED)


@pytest.mark.slow
def test_experts_stream_from_disk(tiny):
    assert_same_bits(tiny(FAMILY, moe_intermediate_size=256).folder, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"rms_norm_eps": 0.1},
        {"hc_eps": 0.05},
        {"hc_sinkhorn_iters": 1},
        {"sliding_window": 7},
        {"swiglu_limit": 0.5},
        {"routed_scaling_factor": 1.0},
        {"num_experts_per_tok": 1},
        {"rope_theta": 10.0},
        {"compress_rope_theta": 100.0},
        {"rope_scaling": None},
        {"index_topk": 5},
        {"candidate_topk_blocks": 4},
        {"candidate_block_size": 3},
        {"candidate_source_layer_id": -1},
        {"engram_pad_token_id": 2},
        {"engram_vocab_size": 50},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_setting_that_matters_is_obeyed(tiny, tmp_path, changes):
    edit_json(tiny(FAMILY).copy(tmp_path) / "config.json", **changes)
    expected = with_weights(tiny(FAMILY), tmp_path)
    assert errors(tiny(FAMILY).logits(), expected).max() > 0.03
    assert_close(logits_of(tmp_path), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"compress_ratios": [2, 2, 0, 2, 2, 2], "kv_source_layer_ids": [0, 4], "index_source_layer_ids": [0, 3, 4]},
        {"engram_layer_ids": [], "engram_num_embeddings": []},
        {"vocab_size": 320},
    ],
    ids=["candidates across sources", "no Engram", "a padded embedding"],
)
def test_other_layouts_agree_from_both_formats(tiny, changes):
    model = tiny(FAMILY, **changes)
    ids = [model.reference.config.vocab_size - 1 if place % 9 == 5 else each for place, each in enumerate(TOKEN_IDS)]
    for path in (model.folder, model.gguf):
        assert_close(logits_of(path, ids), model.logits(ids))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("compress_ratios", [0, 4, 4, 1, 1, 1], "0, 1 or 2"),
        ("compress_ratios", [0, 2, 1, 1, 1, 1], "no KV source that fits layer 2"),
        ("kv_source_layer_ids", [3], "no KV source that fits layer 1"),
        ("index_source_layer_ids", [1, 4], "without an indexer"),
        ("candidate_source_layer_id", 2, "no layer with an indexer"),
        ("candidate_source_layer_id", 1, "different ratios"),
        ("candidate_topk_blocks", 2, "fewer than index_topk"),
        ("engram_layer_ids", [3, 1], "in order"),
        ("engram_num_embeddings", [660, 800], "do not fit a table of 800 rows"),
        ("gate_temp", 2.0, "not supported"),
        ("num_hash_layers", 3, "not supported"),
    ],
)
def test_a_variant_that_cannot_run_is_refused_from_its_config_alone(tiny, name, value, message):
    identity = from_config(json.loads((tiny(FAMILY).folder / "config.json").read_text()) | {name: value}, "config")
    (problem,) = identity.findings.refusals
    assert message in problem


def test_another_tokenizer_and_a_forks_gguf_are_refused(tiny, tmp_path):
    edit_json(tiny(FAMILY).copy(tmp_path / "hf") / "config.json", engram_compressed_vocab_size=99)
    assert "Use the model's own tokenizer" in str(refusal(tmp_path / "hf"))
    path = changed(tiny(FAMILY), tmp_path, {"engram.layer_ids": [1, 3]}, ["ple.layers"])
    assert "as a fork of llama.cpp lays them out" in str(refusal(path))


@pytest.mark.slow
def test_a_ggufs_own_hash_survives_the_way_back(tiny, tmp_path):
    usual = convert(tiny(FAMILY).gguf, tmp_path / "usual")
    assert engram.TOKEN_MAP not in (usual / "config.json").read_text()
    assert len(transformers.AutoTokenizer.from_pretrained(usual)) == 300
    path = changed(tiny(FAMILY), tmp_path, {"engram.token_map": [n % 50 for n in range(300)]})
    expected = with_weights(tiny(FAMILY), folder := convert(path, tmp_path / "own"))
    assert np.median(errors(tiny(FAMILY).logits(), expected)) > 0.03
    for each in (path, folder):
        assert_close(logits_of(each), expected)


@pytest.mark.slow
def test_the_releases_layout_runs_and_converts(tiny, tmp_path):
    """It has FP4 and FP8, a tower, a draft and a nested config, and both of Engram's norms have weights."""
    model = tiny(FAMILY)
    folder, factors = DeepseekV41.as_released(model.copy(tmp_path / "hf")), 2.0 ** (torch.arange(256) % 5 - 2)
    with edited_safetensors(folder) as tensors:
        tensors["layers.3.engram.q_weight"] /= factors.view(4, 64)
        tensors["layers.3.engram.k_weight"] *= factors.view(4, 64)
        for name in ("vision.norm.weight", "aligner.w1.bias", "image_start", "mtp.2.norm.weight"):
            tensors[name] = torch.ones(64)
        tensors["layers.0.ffn.gate.bias_vl"] = torch.ones(8)
    edit_json(folder / "config.json", **{name: value for name, value in DEEPSEEK_V41.items() if name != "text_config"})
    path = convert(folder, tmp_path / "model.gguf")
    for each in (folder, path):
        assert_close(logits_of(each), model.logits(), ROUNDED)
    restored, original = saved_tensors(convert(path, tmp_path / "back")), saved_tensors(model.folder)
    for name in (name for name in original if ".engram." in name):
        assert torch.equal(restored[name].float(), original[name].float()), name


@pytest.mark.slow
def test_the_tables_stay_mapped_and_take_no_budget(tiny):
    small, large = tiny(FAMILY), tiny(FAMILY, engram_vocab_size=10_000, engram_num_embeddings=[61_000, 62_000])
    for form, options in (("folder", {}), ("folder", {"quant": "Q8_0"}), ("gguf", {})):
        paths = getattr(small, form), getattr(large, form)
        with hybridload.load(paths[0], **options) as first, hybridload.load(paths[1], **options) as second:
            assert first.plan.ram.total == second.plan.ram.total
