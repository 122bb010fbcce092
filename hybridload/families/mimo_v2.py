"""MiMo-V2 and its successors: a short window with sinks on most layers, and values narrower than keys."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hybridload.architecture import readers
from hybridload.architecture.family import Family, Fields, GgufFields
from hybridload.architecture.metadata import rope_from_gguf, window_from_gguf
from hybridload.architecture.mtp_spec import GGUF_NAMES, MtpSpec
from hybridload.architecture.spec import Layer, Spec
from hybridload.blocks.attention import Attention
from hybridload.families.deepseek import EXPERT_KEYS, SIGMOID, grouped_experts, routing_from_gguf
from hybridload.families.llama import WINDOW_KEY
from hybridload.formats import limits
from hybridload.schema.config import Config
from hybridload.schema.rope import read_rope, rope_parameters
from hybridload.schema.rows import Naming

_SWA_THETA, _VALUE_SCALE, _FLASH_SHAPE = 10_000.0, 0.707, (48, 256)  # V2-Flash's; its layers and experts
_SINKS = {"self_attn.sinks": "self_attn.attention_sink_bias"}
_LAYOUT = "attention_projection_layout"
_FLAGS = {  # a release's lists of 0 and 1, and transformers' names for the list and for both
    "hybrid_layer_pattern": ("layer_types", {0: "full_attention", 1: "sliding_attention"}),
    "moe_layer_freq": ("mlp_layer_types", {0: "dense", 1: "sparse"}),
}


def _respell(release: Mapping[str, Any]) -> Fields:
    """Rewrites the fields that transformers ignores, since it takes V2-Flash's values for them."""
    values = dict(release)
    for own, (name, kinds) in _FLAGS.items():
        if isinstance(values.get(own), list):
            values.setdefault(name, [kinds.get(each) if isinstance(each, int) else each for each in values.pop(own)])
    quantization = Config(values, "").block("quantization_config")
    if values.get(_LAYOUT) == "fused_qkv" and quantization.get("quant_method") == "fp8":
        del values[_LAYOUT]  # see `_qkv_shards`
    if "layernorm_epsilon" in values:
        values["rms_norm_eps"] = values.pop("layernorm_epsilon")
    if isinstance(size := values.get("sliding_window_size"), int):  # without the token itself, as in SGLang
        values["sliding_window"] = size + 1
        del values["sliding_window_size"]
    if "sliding_attention" not in Config(values, "").block("rope_parameters"):
        full = {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.334}
        full |= rope_parameters(Config(values, ""))
        sliding = {"rope_theta": values.get("swa_rope_theta", _SWA_THETA), "rope_type": "default"}
        sliding["partial_rotary_factor"] = full["partial_rotary_factor"]
        values["rope_parameters"] = {"full_attention": full, "sliding_attention": sliding}
        values.pop("swa_rope_theta", None)
    return values


def _qkv_shards(config: Config, kv_heads: int) -> int:
    """The FP8 releases fuse Q, K and V by shard, one for each KV head. A copy in another type may have sorted them."""
    config.only(_LAYOUT, "split", "fused_qkv")
    if config.get(_LAYOUT, None) == "fused_qkv" and not config.has("qkv_shards"):
        config.complain(
            "has a fused qkv_proj that is not in the releases' FP8, and does not tell the order of its rows",
            f"Use the release or a GGUF. Or pass overrides={{'qkv_shards': {kv_heads}}} if the rows are in the "
            "release's order, and 1 if all of Q comes first.",
        )
    shards = config.integer("qkv_shards", kv_heads)
    config.require(kv_heads % shards == 0, f"has {kv_heads} KV heads, which do not go into {shards} shards")
    return shards


def _attentions(config: Config) -> tuple[Attention, Attention]:
    """Reads full attention, and that with a window."""
    block, width = readers.attention(config), config.integer("v_head_dim", most=limits.HEAD_WIDTH)
    for name, value in (("num_attention_heads", block.heads), ("head_dim", block.head_dim), ("v_head_dim", width)):
        config.only(f"swa_{name}", value)
    kv_heads = config.integer("swa_num_key_value_heads", 2 * block.kv_heads)
    shares = block.heads % kv_heads == 0 and kv_heads % block.kv_heads == 0
    config.require(shares, f"has {block.heads} heads and {block.kv_heads} KV heads, which do not go with {kv_heads}")
    full = replace(
        block,
        output_bias=False,
        sinks=config.flag("add_full_attention_sink_bias"),
        v_head_dim=width,
        value_scale=config.number("attention_value_scale", 1.0),
        qkv_shards=_qkv_shards(config, block.kv_heads),
    )
    return full, replace(
        full,
        kv_heads=kv_heads,
        rope=read_rope(config, block.head_dim, rope_parameters(config, "sliding_attention")),
        window=readers.window(config),
        sinks=config.flag("add_swa_attention_sink_bias", True),
    )


def _describe(config: Config) -> Spec:
    config.only("scoring_func", "sigmoid")
    config.only("topk_method", "noaux_tc")
    config.refuse("hybrid_block_size", "n_shared_experts")
    (full, sliding), experts, dense = _attentions(config), grouped_experts(config), readers.feed_forward(config)
    kinds = readers.layer_types(config, "sliding_attention", lambda index: index > 0 and index % 6 < 5)
    seconds = readers.kinds_of_layers(config, "mlp_layer_types", ("dense", "sparse"), lambda index: index > 0)
    blocks = {"full_attention": full, "sliding_attention": sliding, "dense": dense, "sparse": experts}
    return readers.model(config, lambda index: Layer.of(blocks[kinds[index]], blocks[seconds[index]]))


def _value_scale(fields: GgufFields) -> float:
    """The first converter left out the scale."""
    if fields.has(key := "attention.value_scale"):
        return fields.number(key)
    is_flash = (fields.layer_count(), fields.get("expert_count", 0)) == _FLASH_SHAPE
    scale = _VALUE_SCALE if is_flash else 1.0
    fields.report_guess(f"{fields.origin} has no {key}, so {scale} is used.", is_known_release=is_flash)
    return scale


def _from_gguf(fields: GgufFields) -> Fields:
    fields.only("expert_gating_func", SIGMOID)
    fields.only("expert_weights_scale", 1)  # llama.cpp reads neither
    windows, rope = window_from_gguf(fields), rope_from_gguf(fields)
    fields.require(bool(windows), "lacks attention.sliding_window_pattern")
    kinds = windows.get("layer_types", [])[: fields.layer_count()]
    kv_heads = dict(zip(kinds, fields.by_layer("attention.head_count_kv")))
    sinks = {kind: f"blk.{layer}.attn_sinks.weight" in fields.tensors for layer, kind in enumerate(kinds)}
    sliding = {"rope_type": "default", "rope_theta": fields.number("rope.freq_base_swa", _SWA_THETA)}
    sliding["partial_rotary_factor"] = rope.setdefault("partial_rotary_factor", 1.0)
    return {
        **{name: value for name, value in routing_from_gguf(fields).items() if "group" in name},
        "layer_types": kinds,
        "mlp_layer_types": fields.mlp_layer_types(),
        "num_key_value_heads": kv_heads.get("full_attention", 1),
        "swa_num_key_value_heads": kv_heads.get("sliding_attention"),
        "add_full_attention_sink_bias": sinks.get("full_attention", False),
        "add_swa_attention_sink_bias": sinks.get("sliding_attention", True),
        "attention_value_scale": _value_scale(fields),
        "rope_parameters": {"full_attention": rope, "sliding_attention": sliding},
    }


def _to_gguf(config: Config, spec: Spec) -> Fields:
    blocks = [block for layer in spec.layers if (block := layer.find(Attention))]
    return {
        "attention.head_count_kv": [block.kv_heads for block in blocks],
        "attention.sliding_window_pattern": [bool(block.window) for block in blocks],
        "attention.value_length": blocks[0].value_dim,
        "attention.value_scale": blocks[0].value_scale,
        "rope.freq_base_swa": config.section(rope_parameters(config, "sliding_attention")).number("rope_theta"),
    }


MIMO_V2 = Family(
    name="mimo_v2",
    model_types=("mimo_v2_flash", "mimo_v2"),
    class_name="MiMoV2FlashForCausalLM",
    architecture="mimo2",
    describe=_describe,
    defaults={
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e6,
        "partial_rotary_factor": 0.334,
        "head_dim": 192,
        "v_head_dim": 128,
        "sliding_window": 129,
        "attention_value_scale": _VALUE_SCALE,
        "norm_topk_prob": True,
    },
    naming=Naming(hf=_SINKS),
    respell=_respell,
    gguf_keys={
        **{name: EXPERT_KEYS[name] for name in ("n_routed_experts", "moe_intermediate_size", "n_group", "topk_group")},
        **WINDOW_KEY,
        "v_head_dim": ("attention.value_length", int),
    },
    harmless_fields=(
        *("attention_chunk_size", "moe_router_dtype"),  # a second name for the window, and a precision
        *("audio_", "vision_", "processor_config"),
    ),
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
    mtp=MtpSpec(
        layer=lambda config, spec: Layer.of(_attentions(config)[1], readers.feed_forward(config)),
        hf={
            "model.layers.0.": "mtp.layers.0.",
            "model.norm.": "mtp.layers.0.final_layernorm.",
            "model.embed_tokens.": "mtp.embed_tokens.",
            "lm_head.": "mtp.lm_head.",
        },
        gguf={**GGUF_NAMES, "output_norm.": "blk.{}.layer_output_norm."},
        naming=Naming(hf={**_SINKS, "post_attention_layernorm.": "pre_mlp_layernorm."}, gguf_qkv=True),
        reads_normalized=False,
    ),
    head_required_in_gguf=True,
)
