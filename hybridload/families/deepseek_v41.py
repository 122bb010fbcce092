"""DeepSeek-V4.1: V4 with layers that share their compressed KV cache and selections, single-pass mHC, and Engram."""

from dataclasses import replace

from hybridload.architecture import readers
from hybridload.architecture.family import Family, Fields, GgufFields
from hybridload.architecture.spec import Layer, Spec
from hybridload.architecture.tensors import build_table
from hybridload.blocks.base import Sublayer
from hybridload.blocks.compressed_attention import CompressedAttention
from hybridload.blocks.shared_entries import SharedEntryAttention, SharedKeyIndexer
from hybridload.blocks.streams import SinglePassStreams
from hybridload.families import deepseek_v4, engram, hyper_connections
from hybridload.families.deepseek_v4 import DEEPSEEK_V4
from hybridload.formats import limits
from hybridload.schema.config import Config
from hybridload.schema.rows import Naming
from hybridload.schema.table import Table

_KEYS = {
    "kv_source_layer_ids": ("attention.kv_source_layers", list),
    "index_source_layer_ids": ("attention.indexer.source_layers", list),
    "candidate_source_layer_id": ("attention.indexer.candidate_source_layer", int),
    "candidate_topk_blocks": ("attention.indexer.candidate_top_k_blocks", int),
    "candidate_block_size": ("attention.indexer.candidate_block_size", int),
}
_KEYS_OF_FORKS = ("engram.layer_ids", "engram.layers")


def _with_candidates(config: Config, indexers: dict[int, SharedKeyIndexer]) -> dict[int, SharedKeyIndexer]:
    """Lets one layer's indexer pick the blocks that the later ones choose from."""
    if (picker := config.integer("candidate_source_layer_id", -1, least=-1)) < 0:
        return indexers
    blocks = config.integer("candidate_topk_blocks", most=limits.SELECTED)
    size = config.integer("candidate_block_size", most=limits.HEAD_WIDTH)
    later = {layer: each for layer, each in indexers.items() if layer >= picker}
    config.require(picker in later, f"has candidate_source_layer_id = {picker}, which is no layer with an indexer")
    config.require(len({each.ratio for each in later.values()}) == 1, "shares candidates between different ratios")
    enough = all((blocks - 1) * size + 1 >= each.top_k for each in later.values())
    config.require(enough, f"has {blocks} candidate blocks of {size}, which may hold fewer than index_topk entries")
    return indexers | {
        layer: replace(each, candidates=blocks, candidate_block=size, picks_candidates=layer == picker)
        for layer, each in later.items()
    }


def _attention_by_layer(config: Config) -> list[CompressedAttention]:
    """A layer with a ratio reads the entries of the latest KV source, and the selection of the latest index source."""
    window, far = deepseek_v4.window_attention(config)
    window, count = replace(window, normalizes_queries=False), readers.layer_count(config)
    ratios = config.items("compress_ratios", int)[:count]  # the draft's layers follow
    valid = len(ratios) == count and set(ratios) <= {0, 1, 2}
    config.require(valid, f"should have 0, 1 or 2 in compress_ratios for each of its {count} layers")
    kv, indexed = (set(config.items(f"{kind}_source_layer_ids", int)) for kind in ("kv", "index"))
    sources = {n: max((each for each in kv if each <= n), default=-1) for n, ratio in enumerate(ratios) if ratio}
    config.require(kv <= indexed <= sources.keys(), "has a source layer without compression, or without an indexer")
    for layer, source in sources.items():
        config.require(source >= 0 and ratios[source] == ratios[layer], f"has no KV source that fits layer {layer}")
    sizes = deepseek_v4.entry_indexer(config, far, 1)
    if config.findings.problems:
        return [window] * count
    indexers = {n: SharedKeyIndexer(**vars(replace(sizes, ratio=ratios[n])), source=sources[n]) for n in indexed}
    indexers = _with_candidates(config, indexers)

    def with_entries(layer: int) -> SharedEntryAttention:
        usual = replace(window, rope=far, ratio=ratios[layer], indexer=indexers.get(layer))
        return SharedEntryAttention(**vars(usual), source=sources[layer], is_source=layer in kv)

    return [with_entries(layer) if ratio else window for layer, ratio in enumerate(ratios)]


def _describe(config: Config) -> Spec:
    config.only("gate_temp", 1)
    config.only("num_hash_layers", 0)
    attention, experts = _attention_by_layer(config), deepseek_v4.routed_experts(config, hashed=False)
    experts = replace(experts, router=replace(experts.router, renormalize=experts.router.top_k > 1))
    merge = SinglePassStreams(**vars(hyper_connections.sinkhorn_streams(config)))
    engrams = engram.blocks(config, merge.count)

    def layer_at(index: int) -> Layer:
        first, second = hyper_connections.in_streams(merge, Layer.of(attention[index], experts)).sublayers
        assert isinstance(first.block, SinglePassStreams)
        first = Sublayer(replace(first.block, is_first=index == 0))
        return Layer((Sublayer(engrams[index]), first, second) if index in engrams else (first, second))

    return replace(readers.model(config, layer_at), merge=merge)


def _table(spec: Spec, naming: Naming) -> Table:
    table = build_table(spec, naming)
    engram.add_joined_table(table, spec)
    for layer in spec.experts:  # for images
        table.unused |= {f"blk.{layer}.exp_probs_b_vl.bias", f"layers.{layer}.ffn.gate.bias_vl"}
    return table


def _from_gguf(fields: GgufFields) -> Fields:
    if any(map(fields.has, _KEYS_OF_FORKS)) and not fields.has("ple.layers"):
        fields.complain("has its Engram tables as a fork of llama.cpp lays them out", "Use a GGUF made by llama.cpp.")
    return deepseek_v4.fields_from_gguf(fields) | engram.from_gguf(fields)


def _to_gguf(config: Config, spec: Spec) -> Fields:
    keys = DEEPSEEK_V4.to_gguf(config, spec) | engram.to_gguf(spec)
    del keys["embedding_length_out"]
    return keys


def _to_config(values: Fields) -> Fields:
    """Nests the fields as the release does. Otherwise transformers fails on its RoPE, even to load the tokenizer."""
    outer = {name: values[name] for name in ("architectures", "model_type", "dtype")}
    return outer | {"text_config": values | {"model_type": "deepseek_v41_text"}}


DEEPSEEK_V41 = Family(
    name="deepseek_v41",
    model_types=("deepseek_v41", "deepseek_v41_text"),
    class_name="DeepseekV41ForCausalLM",
    architecture="deepseek41",
    describe=_describe,
    defaults={**DEEPSEEK_V4.defaults, "rms_norm_eps": 1e-20},
    naming=DEEPSEEK_V4.naming,
    gguf_keys={**DEEPSEEK_V4.gguf_keys, **_KEYS, **engram.KEYS},
    harmless_fields=(*DEEPSEEK_V4.harmless_fields, "engram_", "candidate_"),  # the last two where no layer has them
    harmless_keys=DEEPSEEK_V4.harmless_keys,
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
    to_config=_to_config,
    from_tokenizer={engram.TOKEN_MAP: engram.token_map},
    table=_table,
    head_required_in_gguf=True,
)
