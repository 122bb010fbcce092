"""Step-3.5-Flash and Step-3.7-Flash.

Sliding layers have more heads than the global ones, and another RoPE. Each head has a gate, each norm has 1 added, and
some layers clamp their SwiGLU.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hybridload.architecture import readers
from hybridload.architecture.family import Family, Fields, GgufFields
from hybridload.architecture.metadata import rope_from_gguf, window_from_gguf
from hybridload.architecture.mtp_spec import HF_NAMES, MtpSpec
from hybridload.architecture.spec import Layer, Spec
from hybridload.blocks.attention import Attention
from hybridload.blocks.feed_forward import Experts, FeedForward, stacked_by_matrix
from hybridload.families.deepseek import SIGMOID
from hybridload.families.llama import WINDOW_KEY
from hybridload.schema.config import Config
from hybridload.schema.rope import MOST_POSITIONS, rope_parameters
from hybridload.schema.rows import Naming

_FULL, _SLIDING = "full_attention", "sliding_attention"
_HEADS, _KV_HEADS = "attention.head_count", "attention.head_count_kv"
_LIMITS = {"swiglu_limits": "swiglu_clamp_exp", "swiglu_limits_shared": "swiglu_clamp_shexp"}
_ROPE_LISTS = {"rope_theta": "rope_theta", "partial_rotary_factors": "partial_rotary_factor"}
# The release's own code reads these, and transformers has no other values.
_FIXED = {
    **dict.fromkeys(("use_moe", "use_moe_router_bias", "norm_expert_weight"), True),
    **dict.fromkeys(("use_head_wise_attn_gate", "zero_centered"), True),
    "moe_router_activation": "sigmoid",
    "moe_every_n_layer": 1,
    "moe_layer_offset": 0,
    "att_impl_type": "GQA",
    "yarn_only_types": [_FULL],
    "hidden_act": "silu",
}


def _rope_by_kind(fields: Fields, kinds: list[str]) -> Fields | None:
    """Gathers each kind of layer's RoPE, or gives None if layers of one kind differ. Only global ones are scaled."""
    scaling = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if not isinstance(scaling, dict) or {_FULL, _SLIDING} & scaling.keys():
        return None
    by_kind = {kind: {**scaling} if kind == _FULL and scaling else {"rope_type": "default"} for kind in kinds}
    for listed, name in _ROPE_LISTS.items():
        by_layer = fields[listed] if isinstance(fields.get(listed), list) else [fields.get(listed)] * len(kinds)
        last = dict(zip(kinds, by_layer))
        if by_layer != [last.get(kind) for kind in kinds]:
            return None
        by_kind = {kind: rope | ({name: last[kind]} if last[kind] else {}) for kind, rope in by_kind.items()}
    return by_kind


def _respell(values: Mapping[str, Any]) -> Fields:
    """The releases list each layer's RoPE, and their lists go on for the MTP layers. What is irregular stays."""
    count, kinds = values.get("num_hidden_layers"), values.get("layer_types")
    if not (isinstance(count, int) and isinstance(kinds, list) and all(each in (_FULL, _SLIDING) for each in kinds)):
        return dict(values)
    lists = ("layer_types", *_LIMITS, *_ROPE_LISTS)
    fields = {name: each[:count] if name in lists and isinstance(each, list) else each for name, each in values.items()}
    if kinds[count:]:
        fields["mtp_layer_types"] = kinds[count : count + 1]
    if not (by_kind := _rope_by_kind(fields, kinds[:count])):
        return fields
    others = {name: each for name, each in fields.items() if name not in ("rope_scaling", *_ROPE_LISTS)}
    return others | {"rope_parameters": by_kind}


def _sliding_heads(config: Config) -> int:
    """The releases give them in a block of settings, and transformers saves them in two other ways."""
    other = config.section(config.block("attention_other_setting"))
    other.only("attention_type", _SLIDING)
    other.only("num_attention_groups", config.get("num_key_value_heads"))
    for name in ("head_dim", "true_head_dim"):
        other.only(name, readers.head_width(config))
    usual = other.integer("num_attention_heads", config.integer("num_attention_heads"))
    heads = config.integer("num_sliding_attention_heads", usual)
    if any(each != {"num_attention_heads": heads} for each in config.block("per_layer_config").values()):
        config.only("per_layer_config")
    return heads


def _attention(config: Config, kind: str) -> Attention:
    sliding = {"num_attention_heads": _sliding_heads(config), "head_dim": readers.head_width(config)}
    sizes = config.section({**config.values, **sliding}) if kind == _SLIDING else config
    block = readers.attention(sizes, rope_parameters(config, kind))
    window = config.integer("sliding_window", most=MOST_POSITIONS) if kind == _SLIDING else 0
    scale = config.number("query_pre_attn_scalar", block.head_dim) ** -0.5
    return replace(block, window=window, scale=scale, qk_norm="head", head_gates=True)


def _mlp_layer_types(config: Config) -> list[str]:
    listed = config.get("moe_layers_enum", None)
    numbers = {str(each).strip() for each in (listed if isinstance(listed, list) else str(listed).split(","))}
    valid = listed is None or all(each.isdecimal() for each in numbers - {""})
    config.require(valid, f"has moe_layers_enum = {listed!r:.60}, which should be the numbers of layers")
    return readers.kinds_of_layers(
        config,
        "mlp_layer_types",
        ("dense", "sparse"),
        lambda index: index > 2 if listed is None else str(index) in numbers,
    )


def _describe(config: Config) -> Spec:
    for name, value in _FIXED.items():
        config.only(name, value)
    config.refuse("sink", "use_rope_layers", "moe_layer_freq", "partial_rotary_factors", "attention_bias", "mlp_bias")
    config.refuse("num_attention_heads_per_layer")
    config.only("gating", True, "per-head")
    kinds, seconds = readers.layer_types(config, _SLIDING, lambda _: False), _mlp_layer_types(config)
    mixers = {kind: _attention(config, kind) for kind in dict.fromkeys(kinds)}
    experts = readers.sigmoid_experts(config, "moe_router_scaling_factor")
    shared = readers.feed_forward(config, config.integer(config.spelling("share_expert_dim", "share_expert_dims")))
    limits, shared_limits = (readers.swiglu_limits(config, name) for name in _LIMITS)

    def layer_at(index: int) -> Layer:
        is_sparse = seconds[index] == "sparse"
        mlp = readers.clamped(shared if is_sparse else readers.feed_forward(config), shared_limits[index])
        sparse = replace(experts, expert=readers.clamped(experts.expert, limits[index]), shared=mlp)
        return Layer.of(mixers[kinds[index]], sparse if is_sparse else mlp)

    return replace(readers.model(config, layer_at), norm_offset=1.0)


def _mtp_layer(config: Config, _: Spec) -> Layer:
    """A GGUF whose MTP layers are in a side file does not list them. The releases' slide."""
    kinds = config.items("mtp_layer_types", str)[:1] or config.items("layer_types", str)
    return Layer.of(_attention(config, _SLIDING if _SLIDING in kinds else _FULL), readers.feed_forward(config))


def _from_gguf(fields: GgufFields) -> Fields:
    fields.only("expert_gating_func", 0, SIGMOID)
    fields.only("rope.scaling.type", "none", "longrope")  # llama.cpp would scale the sliding layers too
    fields.only("rope.scaling.attn_factor", 1)
    count, kinds = fields.layer_count(), window_from_gguf(fields).get("layer_types", [])
    fields.require(len(kinds) >= count, "has no attention.sliding_window_pattern for each layer")
    heads, kv_heads = dict(zip(kinds, fields.by_layer(_HEADS))), fields.by_layer(_KV_HEADS)
    fields.require(fields.by_layer(_HEADS) == [heads.get(each) for each in kinds[:count]], f"has an irregular {_HEADS}")
    whole, theta = rope_from_gguf(fields, share=0.5), fields.number("rope.freq_base_swa", 10_000.0)
    share = 2 * whole.get("partial_rotary_factor", 1)
    local = {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": share}
    return {
        "layer_types": kinds[:count],
        "mtp_layer_types": kinds[count : count + 1] or None,
        "mlp_layer_types": fields.mlp_layer_types(),
        "num_attention_heads": heads.get(_FULL, heads.get(_SLIDING)),
        "num_sliding_attention_heads": heads.get(_SLIDING),
        "num_key_value_heads": kv_heads[0] if len(set(kv_heads)) == 1 else kv_heads,
        "rope_parameters": {_FULL: whole, _SLIDING: local},
        "norm_expert_weight": fields.flag("expert_weights_norm"),
        **{name: fields.numbers_by_layer(key) for name, key in _LIMITS.items()},
    }


def _to_gguf(config: Config, spec: Spec) -> Fields:
    mixers = [block for layer in spec.layers if (block := layer.find(Attention))]
    mlps = [layer.find(FeedForward) or spec.experts[index].shared for index, layer in enumerate(spec.layers)]
    routed = [block and block.expert for block in (layer.find(Experts) for layer in spec.layers)]
    return {
        _HEADS: [block.heads for block in mixers],
        _KV_HEADS: [block.kv_heads for block in mixers],
        "attention.sliding_window": max(block.window for block in mixers),
        "attention.sliding_window_pattern": [block.window > 0 for block in mixers],
        "rope.dimension_count": mixers[0].head_dim,
        "rope.freq_base_swa": float(rope_parameters(config, _SLIDING).get("rope_theta", 10_000.0)),
        "expert_gating_func": SIGMOID,
        "expert_weights_norm": True,
        "leading_dense_block_count": min(spec.experts, default=len(spec.layers)),
        "swiglu_clamp_exp": [block.gating.limit if block else 0.0 for block in routed],
        "swiglu_clamp_shexp": [block.gating.limit if block else 0.0 for block in mlps],
    }


_NAMES = {
    "mlp.gate.": "moe.gate.",
    "mlp.gate.e_score_correction_bias": "moe.router_bias",
    "mlp.experts.": "moe.",
    "mlp.shared_experts.": "share_expert.",
}
_MTP_HEAD = "model.layers.{}.transformer.shared_head."

STEP3P5 = Family(
    name="step3p5",
    model_types=("step3p5", "step3p7"),
    class_name="Step3p7ForConditionalGeneration",
    architecture="step35",
    describe=_describe,
    defaults={"rms_norm_eps": 1e-5, "rope_theta": 10_000.0, "head_dim": 128, "max_position_embeddings": 128_000},
    respell=_respell,
    naming=Naming(hf=_NAMES, expert_rows=stacked_by_matrix, reads_usual_names=True),
    aliases={
        "num_key_value_heads": "num_attention_groups",
        "n_routed_experts": "moe_num_experts",
        "num_experts_per_tok": "moe_top_k",
    },
    gguf_keys={
        **WINDOW_KEY,
        "n_routed_experts": ("expert_count", int),
        "moe_intermediate_size": ("expert_feed_forward_length", int),
        "share_expert_dim": ("expert_shared_feed_forward_length", int),
        "moe_router_scaling_factor": ("expert_weights_scale", float),
    },
    # transformers applies the stored norms whatever use_qk_norm says. A window counts only if a layer slides.
    harmless_fields=("max_seq_len", "need_fp32_gate", "use_qk_norm", "sliding_window"),
    harmless_keys=("leading_dense_block_count", "moe_every_n_layers"),  # the tensors show which layers have experts
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
    mtp=MtpSpec(
        layer=_mtp_layer,
        hf=HF_NAMES | {"model.norm.": f"{_MTP_HEAD}norm.", "lm_head.": f"{_MTP_HEAD}output."},
        reads_normalized=False,
        has_own_head=True,
    ),
    head_required_in_gguf=True,
    wrapper_type="step3p7",
    is_nested_in_wrapper=False,
)
