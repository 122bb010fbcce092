"""Qwen3.8-Flash-Next: Qwen3.5's MoE with gated hyper-connections, sparse attention and hashed n-gram embeddings."""

import math
from dataclasses import replace

from hybridload.architecture import readers
from hybridload.architecture.family import Family, Fields, GgufFields
from hybridload.architecture.mtp_spec import MtpSpec
from hybridload.architecture.spec import Layer, Spec
from hybridload.blocks.attention import Attention
from hybridload.blocks.base import Block, Sublayer
from hybridload.blocks.indexers import BlockIndexer
from hybridload.blocks.ngram_embedding import NGRAM_TABLE, NgramEmbedding, hash_multipliers, primes_from
from hybridload.blocks.streams import GatedStreams
from hybridload.families import qwen
from hybridload.families.qwen_next import MTP_NAMES, QWEN3_5_MOE, delta_net
from hybridload.formats import limits
from hybridload.schema.config import Config
from hybridload.schema.rows import Naming

_KINDS = ("linear_attention", "full_attention", "indexed_attention", "qwen_sparse_attention")  # the last three are one
_PADDING = "make_ngram_vocab_size_divisible_by"
_KEYS = {
    "hc_count": ("hyper_connection.count", int),
    "hc_lowrank": ("hyper_connection.low_rank", int),
    "indexer_n_heads": ("attention.indexer.head_count", int),
    "indexer_head_dim": ("attention.indexer.key_length", int),
    "indexer_budget": ("attention.indexer.top_k", int),
    "ngram_size": ("ple.ngram_size", int),
    "heads_per_ngram": ("ple.heads_per_ngram", int),
    "ple_conv_kernel_size": ("ple.conv_kernel", int),
    "image_token_id": ("ple.image_token_id", int),
}
# The hash's constants: GGUF's keys, by the names of their tensors in safetensors. A config may state them so too.
_CONSTANTS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
    "ngram_heads_offsets": "ple.head_offsets",
}
_MTP_NAMES = {
    **MTP_NAMES,
    "model.layers.0.e_proj.": "mtp.fc_embedding.",
    "model.layers.0.h_proj.": "mtp.fc_hidden.",
    "model.hyper_connection_mixer.": "mtp.hyper_connection_mixer.",
}
_RELEASE_SHAPE, _RELEASE_RATIO, _RELEASE_SHARDS = (48, 512), 4, 128  # the shape is its layers and experts


def _sparse_attention(config: Config) -> Attention:
    config.only("attn_output_gate", True)
    config.only("indexer_kv_heads", 1)
    attention = replace(readers.attention(config), qk_norm="head", gated=True)
    ratio, top_k = readers.selected_blocks(config, "indexer_compress_ratio", "indexer_budget")
    heads, width = (config.integer(name, most=limits.HEAD_WIDTH) for name in ("indexer_n_heads", "indexer_head_dim"))
    rotary = 2 * len(attention.ropes[0].frequencies)
    config.require(rotary <= width, f"rotates {rotary} values, but has indexer_head_dim = {width}")
    indexer = BlockIndexer(heads=heads, head_dim=width, top_k=top_k, ratio=ratio, rope=attention.rope)
    return replace(attention, indexer=indexer)


def _end_id(config: Config, vocabulary: int) -> int:
    ids = config.get("eos_token_id")
    first = config.section({"eos_token_id": ids[0] if isinstance(ids, list) and ids else ids})
    return first.integer("eos_token_id", least=0, most=vocabulary - 1)


def _ngrams(config: Config, streams: int) -> NgramEmbedding:
    vocabulary, hidden = config.integer("vocab_size"), config.integer("hidden_size")
    length = config.integer("ngram_size", least=2, most=8)
    heads, width = (
        max(length - 1, 1) * config.integer("heads_per_ngram", most=32),
        config.integer("ple_embed_dim", hidden),
    )
    config.require(width % heads == 0, f"has ple_embed_dim = {width}, which {heads} heads cannot share")
    seed, base = config.integer("seed", 1234, least=0, most=2**63), config.integer("ngram_vocab_size_base", most=2**28)
    most = (2**63 - 1) // max(vocabulary - 1, 1)
    multipliers = readers.hash_constants(
        config, "layer_multipliers", length, most, lambda: hash_multipliers(length, vocabulary, seed)
    )
    sizes = readers.hash_constants(
        config, "ngram_heads_vocab_sizes", heads, limits.DIMENSION, lambda: primes_from(base, heads)
    )
    offsets = readers.hash_constants(
        config, "ngram_heads_offsets", heads, limits.DIMENSION, lambda: [sum(sizes[:n]) for n in range(heads)]
    )
    multiple = config.integer(_PADDING, 128, most=limits.DIMENSION)
    rows, shards = sum(sizes) + -sum(sizes) % multiple, config.integer("split_ngram_parts", most=limits.SHARDS)
    fits = all(size and offset + size <= rows for size, offset in zip(sizes, offsets)) and rows <= limits.DIMENSION
    config.require(fits, f"has n-gram heads that do not fit a table of {rows:,} rows")
    config.require(rows % shards == 0, f"has split_ngram_parts = {shards}, which does not divide {rows:,} rows")
    return NgramEmbedding(
        streams=streams,
        hidden=hidden,
        multipliers=multipliers,
        head_sizes=sizes,
        head_offsets=offsets,
        head_dim=width // heads,
        shards=shards,
        shard_rows=rows // shards,
        end_id=_end_id(config, vocabulary),
        conv_kernel=config.integer("ple_conv_kernel_size", most=1024),
    )


def _describe(config: Config) -> Spec:
    config.refuse("use_sliding_window")
    for name in filter(config.has, _KEYS):  # a GGUF gets them even where no block needs them
        config.integer(name, least=0)
    is_sigmoid = config.choice("output_gate_type", ("silu", "sigmoid"), "silu") == "sigmoid"
    linear = replace(delta_net(config), output_gate="sigmoid" if is_sigmoid else "silu")
    sparse = _sparse_attention(config)
    interval = config.integer("full_attention_interval", 4)
    kinds = readers.kinds_of_layers(config, "layer_types", _KINDS, lambda index: (index + 1) % interval == 0)
    feed_forward_at = qwen.sparse_layers(config, shared=True)
    count, rank = config.integer("hc_count", least=2, most=limits.STREAMS), config.integer("hc_lowrank")
    merge = GatedStreams(count=count, rank=rank, name="output_hc", hf_name="model.hyper_connection_mixer")
    with_ngrams = config.items("ple_layer_ids", int)  # they count from 1
    config.only("ple_layer_ids", with_ngrams[:1])
    config.require(all(0 < each <= len(kinds) for each in with_ngrams), f"has no layer {with_ngrams!r:.40} for n-grams")

    def in_streams(block: Block, name: str, hf_name: str) -> Sublayer:
        return Sublayer(replace(merge, sublayer=Sublayer(block), name=name, hf_name=f"{hf_name}_hyper_connection"))

    def layer_at(index: int) -> Layer:
        ngrams = [Sublayer(_ngrams(config, count))] if index + 1 in with_ngrams[:1] else []
        mixer = in_streams(linear if kinds[index] == "linear_attention" else sparse, "hc_attn", "attn")
        return Layer((*ngrams, mixer, in_streams(feed_forward_at(index), "hc_ffn", "mlp")))

    return replace(readers.model(config, layer_at), merge=merge, has_final_norm=False, norm_offset=1.0)


def _mtp_layer(_: Config, spec: Spec) -> Layer | None:
    """Copies the last layer with attention, without its n-grams."""
    return next((Layer(each.sublayers[-2:]) for each in reversed(spec.layers) if each.find(Attention)), None)


def _ratio_from_gguf(fields: GgufFields) -> int:
    """Reads the indexer's ratio. Under some versions of transformers, llama.cpp's converter writes only zeros."""
    key = "attention.compress_ratios"
    if ratios := sorted(set(fields.items(key, int)) - {0}):
        fields.require(len(ratios) == 1, f"has several {key}")
        return int(ratios[0])
    remark = f"{fields.origin} gives no ratio in {key}, so Qwen3.8-Flash-Next's {_RELEASE_RATIO} is used."
    shape = fields.layer_count(), fields.integer("expert_count")
    fields.report_guess(remark, is_known_release=shape == _RELEASE_SHAPE)
    return _RELEASE_RATIO


def _ngrams_from_gguf(fields: GgufFields) -> Fields:
    values: Fields = {name: fields.items(key, int) for name, key in _CONSTANTS.items()}
    for name, key in _CONSTANTS.items():
        fields.require(bool(values[name]), f"lacks {key}")
    sizes, table = values["ngram_heads_vocab_sizes"] or [1], fields.tensors.get(f"{NGRAM_TABLE}.weight")
    usual = sum(sizes) + -sum(sizes) % 128
    rows = table.shape[0] if table and table.shape else usual
    return values | {
        "ple_embed_dim": len(sizes) * fields.integer("embedding_length_per_layer_input"),
        "eos_token_id": fields.integer("ple.eos_token_id", least=0),
        "ngram_vocab_size_base": sizes[0],
        _PADDING: 128 if rows == usual else rows,
        "split_ngram_parts": fields.integer("ple.shard_count", math.gcd(rows, _RELEASE_SHARDS)),
    }


def _from_gguf(fields: GgufFields) -> Fields:
    with_ngrams = [index + 1 for index in fields.items("ple.layers", int)]
    return {
        **QWEN3_5_MOE.from_gguf(fields),
        **(_ngrams_from_gguf(fields) if with_ngrams else {}),
        "ple_layer_ids": with_ngrams,
        "output_gate_type": "sigmoid",
        "indexer_kv_heads": 1,
        "indexer_compress_ratio": _ratio_from_gguf(fields),
    }


def _to_gguf(config: Config, spec: Spec) -> Fields:
    indexers = (layer.find(BlockIndexer) for layer in spec.layers)
    keys = QWEN3_5_MOE.to_gguf(config, spec)
    keys["attention.compress_ratios"] = [indexer.ratio if indexer else 0 for indexer in indexers]
    for index, layer in enumerate(spec.layers):
        if block := layer.find(NgramEmbedding):
            keys |= {_CONSTANTS[name]: list(values) for name, values in block.constants.items()}
            keys |= {"ple.layers": [index], "ple.eos_token_id": block.end_id}
            keys["embedding_length_per_layer_input"] = block.head_dim
            keys["ple.shard_count"] = block.shards  # our own key, for the way back to safetensors
    return keys


QWEN4_EXP = Family(
    name="qwen4_exp",
    model_types=("qwen4_exp_text", "qwen4_exp"),
    class_name="Qwen4ExpForCausalLM",
    architecture="qwen4exp",
    describe=_describe,
    defaults={
        **QWEN3_5_MOE.defaults,
        "partial_rotary_factor": 1.0,
        "hc_count": 4,
        "hc_lowrank": 320,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000,
        "split_ngram_parts": 512,
        "ple_conv_kernel_size": 4,
    },
    naming=Naming(hf=qwen.SHARED_EXPERT),
    gguf_keys={**QWEN3_5_MOE.gguf_keys, **_KEYS},
    harmless_fields=(
        *("mamba_ssm_dtype", "mtp", "number_of_conv_states"),
        *("ngram_", "heads_per_ngram", "split_ngram_parts", "ple_", "seed", _PADDING),  # without ple_layer_ids
    ),
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
    images=QWEN3_5_MOE.images,
    mtp=MtpSpec(
        layer=_mtp_layer,
        hf=_MTP_NAMES,
        count_field="mtp_num_hidden_layers",
        keeps_streams=True,
        norm_by_stream=True,
    ),
)
