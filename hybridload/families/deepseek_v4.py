"""DeepSeek-V4: compressed attention, hyper-connections (mHC), and experts that the first layers choose by token id."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hybridload.architecture import readers
from hybridload.architecture.family import Family, Fields, GgufFields
from hybridload.architecture.metadata import rope_from_gguf
from hybridload.architecture.mtp_spec import GGUF_NAMES, MtpSpec
from hybridload.architecture.spec import Layer, Spec
from hybridload.architecture.tensors import build_table
from hybridload.blocks.compressed_attention import CompressedAttention, EntryIndexer
from hybridload.blocks.feed_forward import Experts
from hybridload.families import hyper_connections
from hybridload.families.deepseek import EXPERT_KEYS
from hybridload.families.deepseek_v32 import INDEXER_KEYS
from hybridload.formats import limits
from hybridload.schema.config import Config
from hybridload.schema.rope import MOST_POSITIONS, Rope, read_rope, rope_parameters, rotary_share
from hybridload.schema.rows import Naming
from hybridload.schema.table import Table

_WINDOW, _SPARSE, _HEAVY = _KINDS = ("sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention")
_KIND_OF_RATIO = {0: _WINDOW, 4: _SPARSE, 128: _HEAVY}
_SQRT_SOFTPLUS = 4  # GGUF's expert_gating_func
_MOST_HASHED = 2048  # experts, as their numbers are looked up in F16
_FIXED = {
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "num_key_value_heads": 1,
}
_KEYS = {
    **{name: key for name, key in EXPERT_KEYS.items() if name != "first_k_dense_replace"},
    **INDEXER_KEYS,
    **hyper_connections.KEYS,
    "q_lora_rank": ("attention.q_lora_rank", int),
    "o_groups": ("attention.output_group_count", int),
    "o_lora_rank": ("attention.output_lora_rank", int),
    "sliding_window": ("attention.sliding_window", int),
    "qk_rope_head_dim": ("rope.dimension_count", int),
}
_YARN_KEYS = {"factor": "factor", "beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}
_NAMES = {
    "input_layernorm.": "attn_norm.",
    "post_attention_layernorm.": "ffn_norm.",
    "mlp.": "ffn.",
    "mlp.gate.e_score_correction_bias": "ffn.gate.bias",
    **{
        f"mlp.{experts}.{matrix}_proj.": f"ffn.{experts}.w{number}."
        for experts in ("experts.{}", "shared_experts")
        for number, matrix in enumerate(("gate", "down", "up"), 1)
    },
}
_MTP_NAMES = {
    "layers.0.": "mtp.0.",
    "embed.": "mtp.0.emb.tok_emb.",
    **{name: f"mtp.0.{name}" for name in ("hc_head_", "norm.", "head.")},
}
_AS_SAVED = {"": "model.", ".attn.kv_norm.": ".attn.norm."}  # by transformers
# From the release's names to those of transformers' modules, in this order.
_IN_MEMORY = {
    **hyper_connections.IN_MEMORY,
    **{f".{own}": f".{usual}" for usual, own in reversed(_NAMES.items())},
    ".indexer.compressor.": ".indexer.",
    ".indexer.": ".compressor.indexer.",
    ".weights_proj.": ".scorer.weights_proj.",
    **{f".w{matrix}.": f".{matrix}_proj." for matrix in ("q_a", "q_b", "kv", "gate", "o_a", "o_b")},
    ".q_norm.": ".q_a_norm.",
    "compressor.norm.": "compressor.kv_norm.",
    "indexer.norm.": "indexer.kv_norm.",
    ".ape": ".position_bias",
    ".attn_sink": ".sinks",
    ".attn.": ".self_attn.",
    "embed.": "embed_tokens.",
    "model.head.": "lm_head.",
    "hc_head_": "hc_head.hc_",
}


def _rope_fields(config: Config) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Gives the RoPE of the layers with only a window, and that of the others, which alone are stretched.

    YaRN's scale is not applied.
    """
    width, nested = readers.head_width(config), config.block("rope_parameters")
    share = rotary_share(config.integer("qk_rope_head_dim", width // 8, most=width), width)
    share, theta = config.number("partial_rotary_factor", share), config.number("compress_rope_theta", 160_000.0)
    if "main" in nested and "compress" in nested:  # as transformers saves them
        return config.section(nested).block("main"), config.section(nested).block("compress")
    flat = rope_parameters(config) | {"partial_rotary_factor": share}
    main = {"rope_theta": config.section(flat).number("rope_theta"), "partial_rotary_factor": share}
    return main, {"attention_factor": 1.0, **flat, "rope_theta": theta}


def _kinds(config: Config) -> list[str]:
    """Reads each layer's kind. The release lists ratios, with one more for each MTP layer."""
    count, ratios = readers.layer_count(config), config.items("compress_ratios", int)
    if not ratios or config.has("layer_types"):
        return readers.kinds_of_layers(config, "layer_types", _KINDS, lambda index: 1 if index > 1 and index % 2 else 2)
    valid = len(ratios) >= count and set(ratios[:count]) <= _KIND_OF_RATIO.keys()
    config.require(valid, f"should have 0, 4 or 128 in compress_ratios for each of its {count} layers")
    return [_KIND_OF_RATIO[each] for each in ratios[:count]] if valid else [_WINDOW] * count


def window_attention(config: Config) -> tuple[CompressedAttention, Rope]:
    """Reads the attention of a layer with only a window, and the RoPE of the layers that have entries too."""
    config.refuse("attention_bias")
    heads, width = config.integer("num_attention_heads", most=limits.HEAD_WIDTH), readers.head_width(config)
    near, far = (read_rope(config, width, fields, interleaved=True) for fields in _rope_fields(config))
    groups, rank = config.integer("o_groups", most=limits.HEAD_WIDTH), config.integer("q_lora_rank")
    config.require(heads * width % groups == 0, f"has o_groups = {groups}, which does not divide its heads' values")
    window = CompressedAttention(
        heads=heads,
        head_dim=width,
        q_lora_rank=rank,
        output_groups=groups,
        output_rank=config.integer("o_lora_rank"),
        window=config.integer("sliding_window", most=MOST_POSITIONS),
        rope=near,
    )
    return window, far


def entry_indexer(config: Config, rope: Rope, ratio: int) -> EntryIndexer:
    """Reads the sizes of an indexer."""
    return EntryIndexer(
        heads=config.integer("index_n_heads", most=limits.HEAD_WIDTH),
        head_dim=config.integer("index_head_dim", least=2 * len(rope.frequencies), most=limits.HEAD_WIDTH),
        top_k=config.integer("index_topk", most=limits.SELECTED),
        ratio=ratio,
        rope=None,
        q_lora_rank=config.integer("q_lora_rank"),
    )


def _attention_by_kind(config: Config) -> dict[str, CompressedAttention]:
    window, far = window_attention(config)
    older = {_SPARSE: config.get("compress_rate_csa", None), _HEAVY: config.get("compress_rate_hca", None)}
    rates = {_SPARSE: 4, _HEAVY: 128, **config.block("compress_rates"), **{x: n for x, n in older.items() if n}}
    sparse, heavy = (readers.compression_ratio(config.section(rates), kind) for kind in (_SPARSE, _HEAVY))
    return {
        _WINDOW: window,
        _SPARSE: replace(window, rope=far, ratio=sparse, indexer=entry_indexer(config, far, sparse)),
        _HEAVY: replace(window, rope=far, ratio=heavy),
    }


def routed_experts(config: Config, *, hashed: bool) -> Experts:
    """Reads a layer's experts, which a table chooses by token id if they are `hashed`."""
    for name, value in _FIXED.items():
        config.only(name, value)
    config.refuse("mlp_bias")
    experts = readers.experts(config, config.spelling("moe_intermediate_size", "intermediate_size"), renormalize=True)
    config.require(not hashed or experts.count <= _MOST_HASHED, f"hashes tokens to more than {_MOST_HASHED} experts")
    scale, expert = config.number("routed_scaling_factor"), hyper_connections.clamped(config, experts.expert)
    router = replace(experts.router, scoring="sqrtsoftplus", scale=scale, by_token_id=hashed, choice_bias=not hashed)
    return replace(experts, expert=expert, shared=expert, router=router)


def _describe(config: Config) -> Spec:
    kinds, by_kind, hashed = _kinds(config), _attention_by_kind(config), config.integer("num_hash_layers", 3, least=0)
    routing = readers.kinds_of_layers(config, "mlp_layer_types", ("moe", "hash_moe"), lambda index: index < hashed)
    merge = hyper_connections.sinkhorn_streams(config)

    def layer_at(index: int) -> Layer:
        experts = routed_experts(config, hashed=routing[index] == "hash_moe")
        return hyper_connections.in_streams(merge, Layer.of(by_kind[kinds[index]], experts))

    return replace(readers.model(config, layer_at), merge=merge)


def _mtp_layer(config: Config, _: Spec) -> Layer:
    layer = Layer.of(_attention_by_kind(config)[_WINDOW], routed_experts(config, hashed=False))
    return hyper_connections.in_streams(hyper_connections.sinkhorn_streams(config), layer)


def _table(spec: Spec, naming: Naming) -> Table:
    table = build_table(spec, naming)
    table.add_aliases(_AS_SAVED, {"": "model.", **_IN_MEMORY})
    for layer in spec.experts:  # for images, and a bias that layers which choose by token id ignore
        table.unused |= {f"blk.{layer}.exp_probs_b_vl.bias", *(f"layers.{layer}.ffn.gate.bias{x}" for x in ("", "_vl"))}
    return table


def fields_from_gguf(fields: GgufFields) -> Fields:
    """Reads the keys that V4.1 has too."""
    fields.only("expert_gating_func", _SQRT_SOFTPLUS)
    fields.only("rope.scaling.attn_factor", 1)
    count, rope = fields.integer("block_count", most=limits.LAYERS), rope_from_gguf(fields)
    rope.pop("partial_rotary_factor", None)
    if f"blk.{count - 1}.nextn.eh_proj.weight" in fields.tensors:  # some files announce layers that they left out
        count = fields.layer_count()
    ratios = fields.items("attention.compress_ratios", int)[:count]
    fields.require(len(ratios) == count, f"lacks attention.compress_ratios for each of its {count} layers")
    return {
        "num_hidden_layers": count,
        "intermediate_size": fields.integer("expert_feed_forward_length"),  # one field to transformers
        "num_hash_layers": fields.integer("hash_layer_count", least=0),
        "compress_ratios": ratios,
        "rope_theta": rope.pop("rope_theta", 10_000.0),
        "rope_parameters": rope,
        "compress_rope_theta": fields.number("attention.compress_rope_freq_base"),
        "swiglu_limit": hyper_connections.limit_from_gguf(fields, count),
    }


def _from_gguf(fields: GgufFields) -> Fields:
    values = fields_from_gguf(fields)
    ratios = values["compress_ratios"]
    if others := set(ratios) - _KIND_OF_RATIO.keys():
        fields.require(len(set(ratios) - {0, 4}) == 1, "has more than three kinds of attention.compress_ratios")
        values["layer_types"] = [_KIND_OF_RATIO.get(ratio, _HEAVY) for ratio in ratios]
        values["compress_rates"] = {_SPARSE: 4, _HEAVY: min(others)}
    return values


def _to_gguf(config: Config, spec: Spec) -> Fields:
    near, far = map(config.section, _rope_fields(config))
    keys: Fields = {
        **hyper_connections.limit_to_gguf(config, spec),
        "attention.head_count_kv": 1,
        "attention.compress_ratios": [x.ratio for layer in spec.layers if (x := layer.find(CompressedAttention))],
        "attention.compress_rope_freq_base": far.number("rope_theta"),
        "rope.freq_base": near.number("rope_theta"),
        "embedding_length_out": spec.state_width,
        "hash_layer_count": sum(block.router.by_token_id for block in spec.experts.values()),
        "expert_feed_forward_length": spec.experts[0].expert.width,
        "expert_gating_func": _SQRT_SOFTPLUS,
        "expert_shared_count": 1,
        "expert_weights_norm": True,
    }
    if far.get("rope_type", None) == "yarn":
        keys |= {
            f"rope.scaling.{key}": far.number(name, zero=True) for name, key in _YARN_KEYS.items() if far.has(name)
        }
        original = far.integer("original_max_position_embeddings", spec.context, most=MOST_POSITIONS)
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.original_context_length": original}
    return keys


DEEPSEEK_V4 = Family(
    name="deepseek_v4",
    model_types=("deepseek_v4",),
    class_name="DeepseekV4ForCausalLM",
    architecture="deepseek4",
    describe=_describe,
    defaults={
        **hyper_connections.DEFAULTS,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "head_dim": 512,
        "routed_scaling_factor": 1.5,
        "sliding_window": 128,
        "index_topk": 512,
    },
    naming=Naming(layers="layers", embedding="embed", final_norm="norm", head="head", hf=_NAMES),
    gguf_keys=_KEYS,
    harmless_fields=("expert_dtype", "dspark_", "vision_", "rope_theta"),  # the last beside nested rope_parameters
    harmless_keys=("feed_forward_length", "nextn_predict_layers"),  # the tensors tell the second
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
    table=_table,
    mtp=MtpSpec(
        layer=_mtp_layer,
        hf=_MTP_NAMES,
        gguf=GGUF_NAMES | {"output_hc_": "output_hc_"},
        keeps_streams=True,
        needs_side_file=True,
    ),
    head_required_in_gguf=True,
)
