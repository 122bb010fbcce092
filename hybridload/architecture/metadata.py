"""Translates between GGUF metadata and config.json."""

import math
from itertools import product
from typing import Any

import numpy as np

from hybridload.architecture import readers
from hybridload.architecture.family import Family, Fields, GgufFields, Keys
from hybridload.architecture.pooling import pooling_from_gguf, pooling_to_gguf
from hybridload.architecture.spec import Spec
from hybridload.architecture.tensors import EMBEDDING, HEAD
from hybridload.blocks.attention import Attention
from hybridload.blocks.text_embedding import CLASSIFIER
from hybridload.formats import limits
from hybridload.schema.config import Config
from hybridload.schema.rope import (
    MOST_POSITIONS,
    Rope,
    base_frequencies,
    llama3_divisors,
    rope_parameters,
    rotary_share,
    yarn_magnitude,
)
from hybridload.utils import Floats

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
UNROTATED = 1e30  # the divisor of a pair that does not turn

_COMMON: Keys = {
    "max_position_embeddings": ("context_length", int),
    "hidden_size": ("embedding_length", int),
    "intermediate_size": ("feed_forward_length", int),
    "num_attention_heads": ("attention.head_count", int),
    "num_key_value_heads": ("attention.head_count_kv", int),
    "head_dim": ("attention.key_length", int),
    "rms_norm_eps": ("attention.layer_norm_rms_epsilon", float),
    "num_experts_per_tok": ("expert_used_count", int),
}
_ROPE: Keys = {
    "rope_theta": ("rope.freq_base", float),
    "factor": ("rope.scaling.factor", float),
    "original_max_position_embeddings": ("rope.scaling.original_context_length", int),
    "beta_fast": ("rope.scaling.yarn_beta_fast", float),
    "beta_slow": ("rope.scaling.yarn_beta_slow", float),
    "truncate": ("rope.scaling.yarn_truncate", bool),
}


def _renamed(fields: GgufFields, keys: Keys) -> Fields:
    return {name: fields.values[key] for name, (key, _) in keys.items() if fields.has(key)}


def _factors(fields: GgufFields, name: str) -> list[float]:
    tensor = fields.tensors.get(name)
    if (
        tensor is None
        or tensor.type.name != "F32"
        or len(tensor.shape) != 1
        or not 0 < tensor.shape[0] <= limits.HEAD_WIDTH
    ):
        fields.complain(f"lacks a usable {name}", "Convert the model again.")
        return [1.0]
    return [float(str(value)) for value in tensor.values()]


def _from_divisors(divisors: list[float], theta: float, context: int) -> Fields:
    """Recovers Llama 3's scaling from the divisors that a GGUF keeps of it. Any others stay as a list."""
    frequencies, factor = base_frequencies(theta, 2 * len(divisors)), max(divisors)
    highs, originals = (4.0, 32.0), (8192, *(2**power for power in range(4, 21)))  # Step's high_freq_factor is 32
    for high, original in product(highs, originals) if 1 < factor < 1e6 else ():
        if np.allclose(llama3_divisors(frequencies, factor, 1, high, original), divisors, rtol=1e-5):
            settings = {"factor": factor, "low_freq_factor": 1.0, "high_freq_factor": high}
            return {"rope_type": "llama3", **settings, "original_max_position_embeddings": original}
    lists = {"short_factor": divisors, "long_factor": divisors}
    return {"rope_type": "longrope", **lists, "factor": 1.0, "original_max_position_embeddings": context}


def _yarn_scale(fields: GgufFields) -> Fields:
    """Reads yarn_attn_factor, which converters write from either attention_factor or attn_factor.

    transformers obeys only the first, and llama.cpp neither. Releases use the second to cancel YaRN's own scale.
    """
    usual = yarn_magnitude(fields.number("rope.scaling.factor", 1.0))
    stated = fields.number("rope.scaling.yarn_attn_factor", usual)
    scale = usual if math.isclose(stated * usual, 1, rel_tol=1e-3) else stated
    if not math.isclose(scale, usual, rel_tol=1e-3):
        fields.report_guess(
            f"{fields.origin} has rope.scaling.yarn_attn_factor = {stated}, which llama.cpp ignores. It is taken as "
            "transformers' attention_factor."
        )
    scale *= fields.number("rope.scaling.attn_factor", 1.0)
    return {} if scale == usual else {"attention_factor": scale}


def window_from_gguf(fields: GgufFields) -> Fields:
    """Reads which layers have a sliding window: those listed, or all but the last of each period.

    Without the key, the family decides.
    """
    width = fields.get("attention.key_length", None)
    fields.only("attention.key_length_swa", width)
    fields.only("attention.value_length_swa", width)
    fields.only("rope.dimension_count_swa", fields.get("rope.dimension_count", width))
    if not fields.has(key := "attention.sliding_window_pattern"):
        return {}
    if isinstance(pattern := fields.get(key), list):
        slides = [bool(each) for each in pattern]
    else:
        period = fields.integer(key)
        slides = [(index + 1) % period > 0 for index in range(fields.integer("block_count", most=limits.LAYERS))]
    return {"layer_types": ["sliding_attention" if each else "full_attention" for each in slides]}


def rope_from_gguf(fields: GgufFields, share: float = 1.0) -> Fields:
    """Turns a GGUF's RoPE keys and tensors into a config's rope_parameters.

    `share` is how much of the stated rotary width, and of the tensors, the architecture uses.
    """

    def factors(name: str) -> list[float]:
        stored = _factors(fields, name)
        return stored[: math.ceil(share * len(stored))]

    parameters = _renamed(fields, _ROPE)
    kind = fields.get("rope.scaling.type", "linear" if parameters.get("factor", 1) not in (0, 1) else "none")
    parameters["rope_type"] = "default" if kind == "none" else kind
    context = fields.integer("context_length", most=MOST_POSITIONS)
    if fields.has("rope.scale_linear") and "factor" not in parameters:  # the oldest spelling
        parameters |= {"rope_type": "linear", "factor": fields.get("rope.scale_linear")}
    if any(name in fields.tensors for name in ROPE_TENSORS[1:]):
        parameters |= {f"{n}_factor": factors(f"rope_factors_{n}.weight") for n in ("short", "long")}
        parameters["rope_type"] = "longrope"
        parameters.setdefault("original_max_position_embeddings", context)
    elif ROPE_TENSORS[0] in fields.tensors:
        if parameters["rope_type"] != "default":
            fields.complain("scales RoPE in two ways at once", "Pass `config` with the original config.json.")
        parameters |= _from_divisors(factors(ROPE_TENSORS[0]), fields.number("rope.freq_base", 1e4), context)
    if parameters["rope_type"] == "yarn":
        parameters |= _yarn_scale(fields)
    elif parameters["rope_type"] != "longrope":
        fields.only("rope.scaling.attn_factor", 1)
    elif fields.has("rope.scaling.attn_factor"):
        parameters["attention_factor"] = fields.get("rope.scaling.attn_factor")
    width = fields.integer("attention.key_length", fields.implied_head_width()) or 1
    if (rotary := int(share * fields.integer("rope.dimension_count", width, least=0))) != width:
        parameters["partial_rotary_factor"] = rotary_share(rotary, width)
    return parameters


def mrope_sections(config: Config, usual: list[int]) -> Fields:
    """Gives the key by which llama.cpp places images. It must be there even for text."""
    sections = config.section(rope_parameters(config)).items("mrope_section", int) or usual
    return {"rope.dimension_sections": [*sections, 0, 0, 0][:4]}


def config_from_gguf(family: Family, fields: GgufFields) -> Fields:
    """Turns a GGUF's keys and tensor shapes into the fields of a config.json."""
    own = family.from_gguf(fields)
    values: Fields = {
        "model_type": family.model_types[0],
        "architectures": [family.class_name],
        **_renamed(fields, {**_COMMON, **family.gguf_keys}),
        "num_hidden_layers": fields.layer_count(),
        "tie_word_embeddings": HEAD not in fields.tensors,
        "attention_bias": fields.any_layer_has("attn_q.bias", "attn_qkv.bias"),
        "rope_parameters": own.get("rope_parameters") or rope_from_gguf(fields),
    }
    if embedding := fields.tensors.get(EMBEDDING):
        values["vocab_size"] = embedding.shape[0] if embedding.shape else 0
    elif fields.has("vocab_size"):
        values["vocab_size"] = fields.get("vocab_size")
    if fields.any_layer_has("ffn_down.bias"):
        values["mlp_bias"] = True
    reranks = family.is_encoder and CLASSIFIER in fields.tensors
    return values | pooling_from_gguf(fields, is_encoder=family.is_encoder, reranks=reranks) | own


def _keys(config: Config, keys: Keys) -> Fields:
    found = {key: (config.get(name, None), kind) for name, (key, kind) in keys.items()}
    return {key: kind(value) for key, (value, kind) in found.items() if value is not None}


def _main_rope(spec: Spec) -> Rope:
    """Finds the RoPE of the layers with full attention. Those with a window may have another."""
    unbounded = (layer for layer in spec.layers if not ((block := layer.find(Attention)) and block.window))
    return next((rope for layer in unbounded for rope in layer.ropes), spec.ropes[0])


def _rope_to_gguf(config: Config, spec: Spec) -> tuple[Fields, dict[str, Floats]]:
    if not spec.ropes:
        return {}, {}
    fields = config.section(rope_parameters(config))
    kind, rope = "longrope" if fields.has("long_factor") else fields.get("rope_type", "default"), _main_rope(spec)
    width, theta = 2 * len(rope.frequencies), fields.number("rope_theta")
    keys: Fields = {"rope.freq_base": theta, "rope.dimension_count": width}

    def divisors(frequencies: tuple[float, ...]) -> Floats:
        """llama.cpp wants as many as the widest RoPE has pairs."""
        base, padding = base_frequencies(theta, width), max(len(x.frequencies) for x in spec.ropes) - len(frequencies)
        return np.append(base / np.maximum(frequencies, base / UNROTATED), [1] * padding).astype(np.float32)

    if kind in ("linear", "yarn"):
        original = fields.integer("original_max_position_embeddings", spec.context, most=MOST_POSITIONS)
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": spec.context / original, **_keys(fields, _ROPE)}
        if kind == "yarn":
            keys["rope.scaling.original_context_length"] = original
            keys |= _keys(fields, {"attention_factor": ("rope.scaling.yarn_attn_factor", float)})
    elif kind in ("llama3", "proportional"):
        return keys, {ROPE_TENSORS[0]: divisors(rope.frequencies)}
    elif kind == "longrope":
        original = fields.integer("original_max_position_embeddings", spec.context, most=MOST_POSITIONS)
        keys |= {
            "rope.scaling.type": "longrope",
            "rope.scaling.original_context_length": original,
            "rope.scaling.attn_factor": rope.scale,
        }
        short, long = rope.frequencies, rope.frequencies_for(MOST_POSITIONS)
        return keys, {ROPE_TENSORS[1]: divisors(short), ROPE_TENSORS[2]: divisors(long)}
    return keys, {}


def gguf_from_config(family: Family, config: Config, spec: Spec) -> tuple[dict[str, Any], dict[str, Floats]]:
    """Turns a config into GGUF keys, without the architecture's prefix, and the tensors that stand in for some."""
    rope_keys, rope_tensors = _rope_to_gguf(config, spec)
    width = readers.head_width(config)
    keys = {
        "block_count": len(spec.layers),
        **_keys(config, {**_COMMON, **family.gguf_keys}),
        "vocab_size": spec.vocabulary,
        "attention.key_length": width,
        "attention.value_length": width,
        **rope_keys,
        **pooling_to_gguf(spec),
    }
    for block in spec.experts.values():
        keys["expert_count"] = block.count
        keys.setdefault("feed_forward_length", block.expert.width)
    keys |= family.to_gguf(config, spec)
    return {key: value for key, value in keys.items() if value is not None}, rope_tensors
