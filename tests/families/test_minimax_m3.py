"""MiniMax-M3: its block-sparse attention, and its releases' layouts."""

import numpy as np
import pytest
from support.batches import SAMPLED, alone, load, tokens_of, words
from support.drafting import GREEDY, blurred, fix_draft_length
from support.feeding import fed, logits_of
from support.four_bit import Compressed
from support.minimax_m3 import as_released
from support.peer import assert_llama_cpp_agrees
from support.releases import RELEASES
from support.rewriting import as_mxfp8, changed, edited_gguf, edited_safetensors
from support.streaming import assert_same_bits
from support.tiny import LONG_IDS, ROUNDED, UNROUNDED, assert_close, edit_json, errors

import hybridload
from hybridload.backends.layout import runnable_layout
from hybridload.checkpoint.identity import vet
from hybridload.options import SourceOptions
from hybridload.sources.hub import Preview

pytestmark = pytest.mark.slow

# With one layer, a near tie between blocks reaches no other position.
ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"]}
RELEASED_BLOCKS = {"index_block_size": 128, "index_topk_blocks": 3, "max_position_embeddings": 1024}
TEXT = RELEASES["minimax_m3"]["text_config"]


@pytest.mark.parametrize(
    "changes",
    [
        {"index_local_blocks": 2, "index_block_size": 2, "index_topk_blocks": 7},
        {"index_local_blocks": 2, "index_topk_blocks": 2},
        {"index_n_heads": 4, "num_key_value_heads": 4},
    ],
    ids=["two local blocks", "only local blocks", "four heads"],
)
def test_blocks_are_chosen_as_in_transformers(tiny, device, changes):
    model = tiny("minimax_m3", **ONE_LAYER, **changes)
    with load(model, device=device, context=48) as loaded:
        assert loaded.plan.gpu_layers == (device == "cuda")
        assert_close(fed(loaded, LONG_IDS[:48], [42, 5, 1]), model.logits(LONG_IDS[:48]))


@pytest.mark.parametrize(("kv_type", "bound"), [("F16", UNROUNDED), ("Q8_0", ROUNDED)])
def test_blocks_of_the_released_size_in_either_type_of_cache(tiny, device, kv_type, bound):
    end, sizes = (790, [60, 4, 1, 1]) if device == "cpu" else (518, [9, 2, 1])
    model, ids, first = tiny("minimax_m3", **ONE_LAYER, **RELEASED_BLOCKS), LONG_IDS[:end], end - sum(sizes)
    with load(model, device=device, context=end, kv_type=kv_type) as loaded:
        logits = fed(loaded, ids, sizes, first)
    assert_close(logits, model.logits(ids)[first:], bound)
    dense = logits_of(model.folder, ids, overrides={"index_topk_blocks": 8})
    assert np.median(errors(dense[first:], logits)) > bound


@pytest.mark.parametrize("changes", [{"max_position_embeddings": 1024}, RELEASED_BLOCKS], ids=["gathered", "in place"])
def test_a_long_text_gives_the_same_bits_however_it_is_fed(tiny, changes):
    ids = LONG_IDS[:700]
    with load(tiny("minimax_m3", **changes), threads=2) as loaded:
        logits = loaded.logits(ids)
        np.testing.assert_array_equal(fed(loaded, ids, [13, 5, 365, 1, 1, 1, 123, 5, 185, 1]), logits)
        for length in (690, 390, 700, 20):
            assert loaded.generate(ids[:length], max_new_tokens=1).token_ids == [logits[length - 1, :300].argmax()]


def test_prompts_in_one_batch_keep_their_own_blocks(tiny, device):
    model, prompts = tiny("minimax_m3"), [words(size, size) for size in (30, 3, 21)]
    settings = SAMPLED | {"max_new_tokens": 12 if device == "cpu" else 3}
    with load(model, parallel=3, device=device, context=48) as loaded:
        replies = loaded.generate_many(prompts, **settings)
    assert tokens_of(replies) == alone(model, prompts, settings, device=device, context=48)


def test_rejected_drafts_leave_no_trace_in_the_index(tiny, monkeypatch, tmp_path):
    fix_draft_length(monkeypatch, 5)
    model, prompt = tiny("minimax_m3"), LONG_IDS[:30]
    with load(model, draft=blurred(model, tmp_path)) as loaded:
        reply = loaded.generate(prompt, **GREEDY)
    assert [reply.token_ids] == alone(model, [prompt], GREEDY)
    assert 0 < reply.stats.accepted_tokens < reply.stats.drafted_tokens


@pytest.mark.parametrize(
    "change",
    [{"rms_norm_eps": 0.3}, {"swiglu_limit": 0.7}, {"swiglu_alpha": 0.8}, {"routed_scaling_factor": 3.5}],
    ids=lambda change: next(iter(change)),
)
def test_each_number_is_obeyed(tiny, change):
    model, ((name, _),) = tiny("minimax_m3", **change), change.items()
    assert_close(logits_of(model.folder), model.logits())
    assert np.median(errors(logits_of(model.folder, overrides={name: TEXT[name]}), model.logits())) > 4 * UNROUNDED


def test_m3_1_has_indexers_in_its_dense_layers_too(tiny, tmp_path, caplog):
    model = tiny("minimax_m3", layer_types=["indexed_attention"] * 3)
    for path in (as_released(model, tmp_path / "released"), model.gguf):
        assert_close(logits_of(path), model.logits())
    assert caplog.text == ""
    assert_llama_cpp_agrees(model, tmp_path)


@pytest.mark.parametrize("changes", [{}, {"layer_types": ["indexed_attention"] * 3}], ids=["M3", "M3.1"])
def test_a_gguf_that_does_not_list_its_indexers_is_told_by_its_tensors(tiny, tmp_path, caplog, changes):
    model = tiny("minimax_m3", **changes)
    assert_close(logits_of(changed(model, tmp_path, without=["attention.indexer.types"])), model.logits())
    assert caplog.text == ""


def test_the_first_ggufs_which_lack_the_indexers_attend_densely_with_a_warning(tiny, tmp_path, caplog):
    model = tiny("minimax_m3")
    with edited_gguf(model.gguf, tmp_path / "dense.gguf") as contents:
        contents.keys = {key: value for key, value in contents.keys.items() if ".indexer." not in key}
        contents.tensors = {name: each for name, each in contents.tensors.items() if ".indexer." not in name}
    assert_close(logits_of(tmp_path / "dense.gguf")[:16], model.logits()[:16])
    assert "converted without the indexers" in caplog.text


@pytest.mark.parametrize("experts", ["MXFP8", "NVFP4"])
def test_the_releases_in_mxfp8_run_stream_and_convert(tiny, device, tmp_path, experts):
    model = tiny(
        "minimax_m3", hidden_size=128, intermediate_size=256, shared_intermediate_size=256, num_local_experts=16
    )
    packed, plain = (as_released(model, tmp_path / name) for name in ("packed", "plain"))
    with edited_safetensors(packed) as tensors, edited_safetensors(plain) as values:
        for name in [name for name, each in tensors.items() if ".layers." in name and each.ndim == 2]:
            if name.startswith("language_model") and not name.endswith(".gate.weight"):
                pack = Compressed("NVFP4").pack if experts == "NVFP4" and ".experts." in name else as_mxfp8
                stored, values[name] = pack(tensors.pop(name).float())
                tensors |= {name.removesuffix("weight") + ending: each for ending, each in stored.items()}
    settings = {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]}
    if experts == "NVFP4":
        settings |= {"group_size": 16, "moe_quant_algo": "NVFP4", "moe_quant_format": "nvfp4-pack-quantized"}
    edit_json(packed / "config.json", quantization_config=settings)
    ids = LONG_IDS[:16]  # beyond them, rounding could flip a choice of blocks
    expected = logits_of(plain, ids)
    assert np.median(errors(logits_of(packed, ids, device=device, context=16), expected)) < ROUNDED / 2
    if device == "cpu":
        assert_same_bits(packed, 0.7)
        with hybridload.open(packed) as checkpoint:  # scales that stayed mapped would be outside the budget
            extents = runnable_layout(checkpoint.parts.views("blk.1.ffn_up_exps.weight")[0]).extents()
        assert [len(span) for _, span in filter(None, extents)][1:] == [128 * 256 // (32 if experts == "MXFP8" else 16)]
        (converted,) = hybridload.convert(packed, tmp_path / "model.gguf", threads=1)
        assert np.median(errors(logits_of(converted, ids), expected)) < ROUNDED


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sparse_init_block": 1}, "sparse_init_block = 1"),
        ({"sparse_score_type": "lse"}, "sparse_score_type = 'lse'"),
        ({"sparse_disable_index_value": [0] * 60}, "sparse_disable_index_value = "),
        ({"sparse_num_index_heads": 8}, "index heads and KV heads"),
        ({"sparse_block_size": 96}, "sparse_block_size = 96"),
        ({"sparse_local_block": 17}, "more local blocks"),
        ({"sparse_attention_freq": [1]}, "sparse_attention_freq is not"),
    ],
)
def test_another_kind_of_sparse_attention_is_refused_before_the_download(changes, message):
    text = TEXT | {"sparse_attention_config": TEXT["sparse_attention_config"] | changes}
    preview = Preview(
        "org/repository/model.safetensors", "safetensors", config=RELEASES["minimax_m3"] | {"text_config": text}
    )
    with pytest.raises(hybridload.HybridLoadError, match=message):
        vet(preview, SourceOptions())
