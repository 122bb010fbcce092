"""Gemma 4: Gemma 3's four norms, wider heads in the global layers, and perhaps experts beside the dense block.

E2B and E4B have per-layer embeddings, and their later layers read the KV caches of earlier ones.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from hybridload.architecture import readers
from hybridload.architecture.family import Family, Fields, GgufFields
from hybridload.architecture.metadata import UNROTATED, rope_from_gguf
from hybridload.architecture.spec import ImageInputs, Layer, Spec
from hybridload.architecture.tensors import EMBEDDING, build_table
from hybridload.blocks.attention import Attention
from hybridload.blocks.base import Norm, Sublayer
from hybridload.blocks.feed_forward import DenseAndExperts, FeedForward, stacked_experts
from hybridload.blocks.per_layer_embedding import PER_LAYER_TABLE, PerLayerEmbedding
from hybridload.blocks.shared_attention import SharedAttention
from hybridload.families.gemma3 import sandwiched
from hybridload.families.llama import WINDOW_KEY
from hybridload.program.settings import Gating
from hybridload.schema.config import Config
from hybridload.schema.rope import MOST_POSITIONS, rope_parameters, rotary_share
from hybridload.schema.rows import Naming
from hybridload.schema.table import Table

_GELU = Gating("gelu_tanh")
_FULL, _SLIDING = "full_attention", "sliding_attention"
_SIZES = {"head_dim", "num_key_value_heads"}
_PATTERN, _KV_HEADS = "attention.sliding_window_pattern", "attention.head_count_kv"
_SHARED, _PER_LAYER, _WIDTHS = "attention.shared_kv_layers", "embedding_length_per_layer_input", "feed_forward_length"
_LOCAL_THETA = 10_000.0
_UNIFIED = ("gemma4_unified_text", "gemma4_unified")  # the 12B's model_types; it differs only in how it takes images


def _sizes_by_layer(config: Config, kinds: list[str]) -> list[Fields]:
    """Reads the head sizes in which each layer departs from the config's.

    The releases give the global layers' head sizes once. transformers saves them layer by layer.
    """
    if not config.has("per_layer_config"):
        sizes = {"head_dim": config.integer("global_head_dim")}
        if config.flag("attention_k_eq_v") and config.has("num_global_key_value_heads"):
            sizes["num_key_value_heads"] = config.integer("num_global_key_value_heads")
        return [sizes if kind == _FULL else {} for kind in kinds]
    listed = {str(layer).lstrip("0") or "0": sizes for layer, sizes in config.block("per_layer_config").items()}
    only_sizes = all(isinstance(sizes, Mapping) and sizes.keys() <= _SIZES for sizes in listed.values())
    if not only_sizes or listed.keys() - map(str, range(len(kinds))):
        config.only("per_layer_config")
        listed = {}
    return [listed.get(str(index), {}) for index in range(len(kinds))]


def _attention(config: Config, kind: str, sizes: Fields) -> Attention:
    rope = rope_parameters(config, kind)
    config.section(rope).choice("rope_type", ("proportional",) if kind == _FULL else ("default",), "default")
    block = readers.attention(config.section({**config.values, **sizes}) if sizes else config, rope)
    block = replace(block, scale=1.0, qk_norm="head", value_norm=True)
    if kind == _FULL:
        return replace(block, values_from_keys=config.flag("attention_k_eq_v"))
    return replace(block, window=config.integer("sliding_window", most=MOST_POSITIONS))


def attention_by_layer(config: Config) -> list[Attention]:
    """Reads each layer's attention, as if all had keys and values of their own."""
    config.refuse("attention_bias", "attn_logit_softcapping")
    config.only("use_bidirectional_attention", "vision", False)
    kinds = readers.layer_types(config, _SLIDING, lambda index: (index + 1) % 6 > 0)
    kinds[-1] = _FULL  # as transformers makes it, whatever is listed
    return [_attention(config, *each) for each in zip(kinds, _sizes_by_layer(config, kinds))]


def _with_shared_kv(config: Config, blocks: list[Attention]) -> list[Attention]:
    """Each of the last num_kv_shared_layers reads the cache of the last layer of its kind before them."""
    first = len(blocks) - config.integer("num_kv_shared_layers", 0, least=0, most=len(blocks) - 1)
    sources, shared = {block.window: index for index, block in enumerate(blocks[:first])}, [*blocks]
    for index, block in list(enumerate(blocks))[first:]:
        source = sources.get(block.window, 0)
        config.require(blocks[source] == block, f"has no layer like layer {index} whose KV cache that could share")
        shared[source], shared[index] = replace(block, lends_kv=True), SharedAttention(**vars(block), source=source)
    return shared


def _per_layer_embedding(config: Config, index: int) -> tuple[Sublayer, ...]:
    if not (width := config.integer("hidden_size_per_layer_input", least=0)):
        return ()
    vocabulary = config.integer("vocab_size_per_layer_input", least=config.integer("vocab_size"))
    block = PerLayerEmbedding(
        width=width, layers=readers.layer_count(config), vocabulary=vocabulary, is_first=not index
    )
    return (Sublayer(block, output_norm=Norm("post_norm", "post_per_layer_input_norm")),)


def layer_with(config: Config, attention: Attention, index: int) -> Layer:
    """Reads the rest of the layer that has this attention."""
    config.choice("hidden_activation", ("gelu_pytorch_tanh",), "gelu_pytorch_tanh")
    is_wide = config.flag("use_double_wide_mlp") and isinstance(attention, SharedAttention)
    dense = FeedForward(config.integer("intermediate_size") * (2 if is_wide else 1), _GELU)
    first, second = sandwiched(attention, dense).sublayers
    if config.flag("enable_moe_block"):
        experts = readers.experts(config, "moe_intermediate_size", renormalize=True)
        experts = replace(experts, expert=replace(experts.expert, gating=_GELU))
        second = Sublayer(DenseAndExperts(dense, experts), output_norm=second.output_norm)
    return Layer((first, second, *_per_layer_embedding(config, index)), scaled=True)


def _describe(config: Config) -> Spec:
    if config.values.get("model_type") in _UNIFIED:
        config.add_defaults({"hidden_size_per_layer_input": 0, "sliding_window": 1024})
    blocks = _with_shared_kv(config, attention_by_layer(config))
    spec = readers.model(config, lambda index: layer_with(config, blocks[index], index))
    cap = config.number("final_logit_softcapping", 0, zero=True)
    return replace(spec, embedding_scale=math.sqrt(spec.hidden), logit_cap=cap)


def _images(config: Config) -> ImageInputs:
    usual = "vision" if config.values.get("model_type") in _UNIFIED else None
    is_bidirectional = config.values.get("use_bidirectional_attention", usual) == "vision"
    padding = config.integer("pad_token_id", 0, least=0, most=config.integer("vocab_size") - 1)
    return ImageInputs(bidirectional="sliding_layers" if is_bidirectional else None, token_id=padding)


def _table(spec: Spec, naming: Naming) -> Table:
    table = build_table(spec, naming)
    table.add_aliases({".experts.{}.": ".moe.experts.{}."})  # as some NVFP4 exports have them
    return table


def _global_rope_from_gguf(fields: GgufFields) -> Fields:
    """Reads the global layers' proportional RoPE. Only rope_freqs.weight shows which pairs do not rotate."""
    fields.only("rope.dimension_count", fields.get("attention.key_length"))
    fields.only("rope.scaling.attn_factor", 1)
    rope = rope_from_gguf(fields)
    divisors = rope.pop("short_factor", [])
    turning = [each for each in divisors if each < UNROTATED / 2]
    if len(set(turning)) != 1 or turning != divisors[: len(turning)]:
        fields.complain("has no rope_freqs.weight of proportional RoPE", "Convert the model again.")
        return rope
    settings = {"partial_rotary_factor": rotary_share(2 * len(turning), 2 * len(divisors)), "factor": turning[0]}
    return {"rope_type": "proportional", "rope_theta": rope.get("rope_theta"), **settings}


def attention_from_gguf(fields: GgufFields) -> Fields:
    """Turns the keys of both kinds of attention into config fields."""
    slides, kv_heads = fields.items(_PATTERN, bool), fields.by_layer(_KV_HEADS)
    fields.require(slides[-1:] == [False], f"has no {_PATTERN} that ends in a global layer")
    by_kind = dict(zip(slides, kv_heads))
    fields.only(_KV_HEADS, kv_heads[0], [by_kind.get(each) for each in slides])
    width = fields.integer("attention.key_length_swa")
    fields.only("rope.dimension_count_swa", width)
    local_rope = {"rope_type": "default", "rope_theta": fields.number("rope.freq_base_swa", _LOCAL_THETA)}
    return {
        "layer_types": [_SLIDING if each else _FULL for each in slides],
        "head_dim": width,
        "global_head_dim": fields.integer("attention.key_length"),
        "num_key_value_heads": by_kind.get(True, kv_heads[-1]),
        "num_global_key_value_heads": kv_heads[-1],
        "final_logit_softcapping": fields.number("final_logit_softcapping", 0, zero=True) or None,
        "rope_parameters": {_FULL: _global_rope_from_gguf(fields), _SLIDING: local_rope},
    }


def _from_gguf(fields: GgufFields) -> Fields:
    values, widths = attention_from_gguf(fields), fields.by_layer(_WIDTHS)
    shared = fields.integer(_SHARED, 0, least=0, most=len(widths) - 1)
    first, per_layer = len(widths) - shared, fields.integer(_PER_LAYER, 0, least=0)
    if values["layer_types"][first - 2 : first] != [_SLIDING, _FULL]:  # llama.cpp shares these two, whatever they are
        fields.refuse(_SHARED)
    fields.only(_WIDTHS, widths[0], widths[:1] * first + [2 * widths[0]] * shared)
    table = fields.tensors.get(f"{PER_LAYER_TABLE}.weight") or fields.tensors.get(EMBEDDING)
    return values | {
        "attention_k_eq_v": all(f"blk.{first - 1}.attn_{name}.weight" not in fields.tensors for name in ("v", "qkv")),
        "enable_moe_block": fields.any_layer_has("ffn_gate_inp.weight"),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": shared,
        "hidden_size_per_layer_input": per_layer,
        "vocab_size_per_layer_input": next(iter(table.shape), 0) if table else fields.get("vocab_size", None),
        "use_bidirectional_attention": None if per_layer else "vision",  # which no key says; E2B and E4B are causal
    }


def _to_gguf(config: Config, spec: Spec) -> Fields:
    blocks = [block for layer in spec.layers if (block := layer.find(Attention))]
    local = next((block for block in blocks if block.window), blocks[-1])
    keys: Fields = {
        _PATTERN: [block.window > 0 for block in blocks],
        _KV_HEADS: [block.kv_heads for block in blocks],
        "rope.freq_base_swa": config.section(rope_parameters(config, _SLIDING)).number("rope_theta"),
        "rope.dimension_count_swa": local.head_dim,
        "final_logit_softcapping": spec.logit_cap,  # without which llama.cpp takes 30
        _PER_LAYER: embedding.width if (embedding := spec.layers[0].find(PerLayerEmbedding)) else 0,
        _SHARED: sum(isinstance(block, SharedAttention) for block in blocks),
    }
    widths = [dense.width for layer in spec.layers if (dense := layer.find(FeedForward))]
    keys |= {_WIDTHS: widths} if len(set(widths)) > 1 else {}
    for name in ("key", "value"):
        keys |= {f"attention.{name}_length": blocks[-1].head_dim, f"attention.{name}_length_swa": local.head_dim}
    return keys


GEMMA4 = Family(
    name="gemma4",
    model_types=("gemma4_text", "gemma4", *_UNIFIED),
    class_name="Gemma4ForCausalLM",
    architecture="gemma4",
    describe=_describe,
    defaults={
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262_144,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "rope_parameters": {
            _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            _SLIDING: {"rope_type": "default", "rope_theta": _LOCAL_THETA},
        },
    },
    naming=Naming(hf={"mlp.gate.": "router.proj.", "mlp.experts.": "experts."}, expert_rows=stacked_experts),
    aliases={"num_experts_per_tok": "top_k_experts", "moe_intermediate_size": "expert_intermediate_size"},
    gguf_keys={
        **WINDOW_KEY,
        "num_experts": ("expert_count", int),
        "top_k_experts": ("expert_used_count", int),
        "moe_intermediate_size": ("expert_feed_forward_length", int),
    },
    harmless_fields=(
        "vocab_size_per_layer_input",  # without hidden_size_per_layer_input
        *("global_head_dim", "num_global_key_value_heads"),  # beside per_layer_config
        "num_experts",  # without enable_moe_block
    ),
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
    table=_table,
    images=_images,
    has_assistant=True,
)
