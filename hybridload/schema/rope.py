"""Reads rotary position embeddings (RoPE) from a config, whatever their spelling and scaling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybridload.schema.config import Config

MOST_POSITIONS = 2**31 - 2**16
KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
_TOP_LEVEL = ("rope_theta", "partial_rotary_factor")
# On text alone, multimodal RoPE is the ordinary kind. The last is vLLM's name for YaRN in latent attention.
_ALIASES = {"su": "longrope", "mrope": "default", "deepseek_yarn": "yarn"}

Frequencies = NDArray[np.float64]


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding, with its scaling already applied to the frequencies."""

    frequencies: tuple[float, ...]  # radians per position, for each pair of values
    scale: float = 1.0  # of the cosines and sines
    interleaved: bool = False  # pairs are neighbours, rather than half the rotary width apart
    reach: int = 0  # positions that the scaling was made for, if it says
    # longrope alone: a context beyond `short_context` uses other frequencies throughout.
    long_frequencies: tuple[float, ...] = ()
    short_context: int = 0
    learned: str = ""  # LeRoPE: the part that has the logarithm of a further factor for each frequency

    def inverse(self) -> "Rope":
        """The rotation that undoes this one."""
        return replace(self, frequencies=tuple(-each for each in self.frequencies))

    def frequencies_for(self, context: int) -> tuple[float, ...]:
        """The frequencies to use with a context of that length."""
        return self.long_frequencies if 0 < self.short_context < context else self.frequencies


def _respelled(block: Mapping[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in block.items() if value is not None}
    if kind := fields.pop("type", None):
        fields.setdefault("rope_type", kind)
    if isinstance(fields.get("rope_type"), str):
        fields["rope_type"] = _ALIASES.get(fields["rope_type"], fields["rope_type"])
    return fields


def rope_parameters(config: Config, layer_type: str = "full_attention") -> dict[str, Any]:
    """Merges the old spelling (rope_scaling and top-level fields) with the new one (rope_parameters)."""
    old, new = config.block("rope_scaling"), config.block("rope_parameters")
    if isinstance(new.get(layer_type), Mapping):
        new = new[layer_type]
    top = {name: config.values[name] for name in _TOP_LEVEL if config.has(name)}
    if layer_type == "sliding_attention":  # the old spelling scales the global layers only
        old, top = {}, {"rope_theta": config.get("rope_local_base_freq", None)}
    merged = _respelled(new)
    if old and merged.get("rope_type") == "default":  # scaling added by hand, as model cards tell people to
        del merged["rope_type"]
    for name, value in (*_respelled(top).items(), *_respelled(old).items()):
        if merged.setdefault(name, value) != value:
            config.complain(
                f"contradicts itself: {name} is {merged[name]!r:.40} in rope_parameters and {value!r:.40} outside it",
                "Remove the one that is wrong.",
            )
    if config.has("original_max_position_embeddings"):
        merged["original_max_position_embeddings"] = config.values["original_max_position_embeddings"]
    return merged


def with_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Applies the user's overrides to a config's fields.

    A RoPE field replaces its twin in the other spelling too, so that the two cannot disagree.
    """
    if not overrides.keys() & {"rope_scaling", "rope_parameters", *_TOP_LEVEL}:
        return {**values, **overrides}
    known, asked = (rope_parameters(Config(each, "")) for each in (values, overrides))
    if not all(isinstance(overrides.get(name), Mapping | None) for name in ("rope_scaling", "rope_parameters")):
        return {**values, **overrides}  # for validation to reject
    if overrides.keys() & {"rope_scaling", "rope_parameters"}:
        known = {name: known[name] for name in _TOP_LEVEL if name in known}
    parameters = {"rope_type": "default", **known, **asked}
    for source in (overrides, values):
        by_layer = source.get("rope_parameters")
        if isinstance(by_layer, Mapping) and "sliding_attention" in by_layer:
            parameters = {**by_layer, "full_attention": parameters}
            break
    others = {
        name: value for name, value in {**values, **overrides}.items() if name not in ("rope_scaling", *_TOP_LEVEL)
    }
    return {**others, "rope_parameters": parameters}


def rotary_share(rotary: int, head_width: int) -> float:
    """Turns a rotary width into a partial_rotary_factor that gives that width back, after rounding down."""
    return (rotary if int(rotary / head_width * head_width) == rotary else rotary + 0.5) / head_width


def base_frequencies(theta: float, width: int) -> Frequencies:
    """The frequencies of unscaled RoPE."""
    return np.power(theta, -np.arange(0, width, 2, dtype=np.float64) / width)


def llama3_divisors(frequencies: Frequencies, factor: float, low: float, high: float, original: int) -> Frequencies:
    """What Llama 3's scaling divides each frequency by."""
    turns = original * frequencies / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low or 1e-9), 0, 1)
    return 1 / (kept + (1 - kept) / factor)


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    """YaRN's scale of the cosines and sines, which configs call mscale."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn(fields: Config, theta: float, width: int, factor: float, original: int) -> tuple[Frequencies, float]:
    def pair_with(turns: float) -> float:
        return width * math.log(original / (2 * math.pi * turns)) / (2 * math.log(theta) or 1e-9)

    low = pair_with(fields.number("beta_fast", 0, zero=True) or 32)
    high = pair_with(fields.number("beta_slow", 0, zero=True) or 1)
    if fields.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    stretched = np.clip((np.arange(width // 2) - float(low)) / (float(high - low) or 0.001), 0, 1)
    own, overall = fields.number("mscale", 0, zero=True), fields.number("mscale_all_dim", 0, zero=True)
    scale = yarn_magnitude(factor, own) / yarn_magnitude(factor, overall) if own and overall else yarn_magnitude(factor)
    return 1 - stretched + stretched / factor, fields.number("attention_factor", scale)


def read_rope(config: Config, head_width: int, parameters: Mapping[str, Any], *, interleaved: bool = False) -> Rope:
    """Reads a RoPE from the fields that `rope_parameters` has gathered."""
    fields = config.section(parameters)
    kind = fields.choice("rope_type", KINDS, "default")
    rotary = int(head_width * min(fields.number("partial_rotary_factor", 1.0), 1))
    width = head_width if kind == "proportional" else rotary
    config.require(width > 0 and width % 2 == 0, f"gives a rotary width of {width}, which should be even")
    width = max(2, width - width % 2)
    theta = fields.number("rope_theta")
    frequencies = base_frequencies(theta, width)
    if kind == "proportional":  # the pairs span the whole head, and the slow ones stand still
        frequencies[rotary // 2 :] = 0
        return Rope(tuple((frequencies / fields.number("factor", 1.0)).tolist()), interleaved=interleaved)
    if kind == "default":
        return Rope(tuple(frequencies.tolist()), interleaved=interleaved)
    if kind == "linear":
        return Rope(tuple((frequencies / fields.number("factor")).tolist()), interleaved=interleaved)

    longest = config.integer("max_position_embeddings", most=MOST_POSITIONS)
    original = fields.integer("original_max_position_embeddings", longest, least=2, most=MOST_POSITIONS)
    if kind == "llama3":
        factors = (fields.number(name) for name in ("factor", "low_freq_factor", "high_freq_factor"))
        factor, low, high = factors
        frequencies /= llama3_divisors(frequencies, factor, low, high, original)
        return Rope(tuple(frequencies.tolist()), interleaved=interleaved)

    factor = fields.number("factor", longest / original)
    reach = int(min(original * factor, MOST_POSITIONS))
    if kind == "yarn":
        multipliers, scale = _yarn(fields, theta, width, factor, original)
        return Rope(tuple((frequencies * multipliers).tolist()), scale, interleaved, reach)

    short, long = (tuple((frequencies / fields.numbers(f"{n}_factor", width // 2)).tolist()) for n in ("short", "long"))
    scale = fields.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2))))
    rope = Rope(short, scale, interleaved, reach)
    return rope if long == short else replace(rope, long_frequencies=long, short_context=original)
