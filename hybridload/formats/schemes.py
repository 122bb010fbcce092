"""Tells from a config and tensors' names alone whether a model is quantized in a way that we cannot run."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

Settings = Mapping[str, Any]  # a quantization_config

# Older quantizers keep their settings in a file of their own.
SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
_OLD_SPELLINGS = {"w_bit": "bits", "q_group_size": "group_size"}

_FOUR_BIT_TELLTALES = (".qweight", ".weight_packed", ".weight_scale_2")
_FOREIGN_TELLTALES = {
    ".weight.absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
    ".biases": "MLX",
    ".trellis": "EXL3",
    ".q_invperm": "EXL2",
    ".W_q": "HQQ",
    "_proj.B": "Marlin",
    ".pre_quant_scale": "ModelOpt's scaling of activations (pre_quant_scale)",
}
_TELLTALES = (*_FOUR_BIT_TELLTALES, *_FOREIGN_TELLTALES, ".scales")
_METHODS = {"gptq": "GPTQ", "awq": "AWQ", "hqq": "HQQ", "exl2": "EXL2", "exl3": "EXL3"}
_WITH_TELLTALES = (*_METHODS, "bitsandbytes", "auto-round")  # weights without any are not quantized in these ways
_MAY_BE_PLAIN_FP8 = ("fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "compressed-tensors", "modelopt", "modelopt_mixed")
_COMPRESSED_FORMATS = (
    *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
    *("float-quantized", "naive-quantized", "mixed-precision", "dense"),
)


def section(settings: object, name: str) -> Settings:
    """The object under a key of some settings, or an empty one if there is anything else."""
    value = settings.get(name) if isinstance(settings, Mapping) else None
    return value if isinstance(value, Mapping) else {}


def _has(names: Collection[str], *endings: str) -> bool:
    return any(name.endswith(endings) for name in names)


def is_four_bit(names: Collection[str]) -> bool:
    """Whether some tensors' names are those of a 4-bit scheme."""
    return _has(names, *_FOUR_BIT_TELLTALES)


def settings_of(config: Mapping[str, Any], files: Mapping[str, Settings]) -> Settings:
    """A model's quantization_config, from its config and from `files`, the contents of any SETTINGS_FILES."""
    settings: dict[str, Any] = {}
    for name, contents in files.items():
        own = section(contents, "quantization") or contents
        settings = {"quant_method": SETTINGS_FILES[name], **{_OLD_SPELLINGS.get(key, key): own[key] for key in own}}
    if "group_size" in section(config, "quantization"):
        settings = {"quant_method": "MLX"}
    places = (config, section(config, "text_config"))
    own_sections = (section(place, key) for place in places for key in ("quantization_config", "compression_config"))
    return {**settings, **next(filter(None, own_sections), {})}


def method_of(settings: Settings) -> str:
    """The `quant_method`, or an empty string."""
    return str(settings.get("quant_method") or "")


def layout_name(settings: Settings) -> str:
    """GPTQ's and AWQ's own word for how their tensors are laid out."""
    if settings.get("is_marlin_format"):
        return "marlin"
    is_gptq = method_of(settings) == "gptq"
    keys = ("checkpoint_format", "format") if is_gptq else ("version", "checkpoint_format", "format")
    return str(next(filter(None, map(settings.get, keys)), "gptq" if is_gptq else "gemm")).lower()


def weight_settings(settings: Settings) -> list[Settings]:
    """The settings of each set of modules that is quantized in its own way."""
    groups = section(settings, "config_groups")
    if compressed := [weights for name in groups if (weights := section(groups[name], "weights"))]:
        return compressed
    overrides = section(settings, "dynamic")  # GPTQModel's
    return [settings, *({**settings, **section(overrides, pattern)} for pattern in overrides)]


def _group_variants(size: object, unit: int) -> Iterator[str]:
    if isinstance(size, int) and size > 0 and size % unit:
        yield f"with groups of {size}"


def _qweight_variants(settings: Settings) -> Iterator[str]:
    for each in weight_settings(settings):
        if each.get("bits", 4) != 4:
            yield f"in {each['bits']} bits"
        yield from _group_variants(each.get("group_size"), 32)
    if (layout := layout_name(settings)) not in ("gptq", "gptq_v2", "gemm"):
        yield f"in the {'GEMV' if layout == 'gemv' else layout.title()} layout"
    if str(settings.get("backend")).lower() == "llm-awq":
        yield "in the layout of llm-awq"
    if settings.get("pack_dtype", "int32") != "int32":
        yield f"packed into {settings['pack_dtype']}"
    if settings.get("zero_point") is False and method_of(settings) == "awq":
        yield "without zero points"
    if settings.get("rotation"):
        yield "with rotated activations"


def _packed_variants(settings: Settings) -> Iterator[str]:
    groups = section(settings, "config_groups")
    for layout in (each.get("format") for each in (settings, *(section(groups, name) for name in groups))):
        if layout and layout not in _COMPRESSED_FORMATS:
            yield f"in the format {layout}"
    for weights in weight_settings(settings):
        kind, bits = weights.get("type", "int"), weights.get("num_bits", 4)
        if (kind, bits) == ("float", 8):
            continue
        if bits != 4:
            yield f"in {bits} bits"
        if weights.get("strategy") == "block":
            yield "with scales for blocks of rows"
        yield from _group_variants(weights.get("group_size"), 16 if kind == "float" else 32)


def _compressed_variants(settings: Settings) -> Iterator[str]:
    """Yields the features of compressed-tensors that we cannot run, even with FP8.

    A transform of weights alone is not one, as it has been folded into them.
    """
    if (sparsity := section(settings, "sparsity_config").get("format") or "dense") != "dense":
        yield f"in the format {sparsity}"
    transforms = section(section(settings, "transform_config"), "config_groups")
    for uses in (section(transforms, name).get("apply") for name in transforms):
        places = [use.get("location") for use in uses if isinstance(use, dict)] if isinstance(uses, list) else []
        if any(not str(place).startswith("weight_") for place in places):
            yield "with rotated activations (transform_config)"


def _modelopt_variants(settings: Settings) -> Iterator[str]:
    layers = section(settings, "quantized_layers")
    for algorithm in (str(each.get("quant_algo")) for each in (settings, *(section(layers, name) for name in layers))):
        if any(word in algorithm for word in ("AWQ", "INT", "SVD")):
            yield f"as {algorithm}"


# A method, its name, the ending that shows that it was used, and its variants that we cannot run.
_VARIANTS: tuple[tuple[str, str, str, Callable[[Settings], Iterator[str]]], ...] = (
    ("gptq", "GPTQ", ".qweight", _qweight_variants),
    ("awq", "AWQ", ".qweight", _qweight_variants),
    ("compressed-tensors", "compressed-tensors", ".weight_packed", _packed_variants),
    ("compressed-tensors", "compressed-tensors", ".weight_scale", _compressed_variants),
    ("modelopt", "ModelOpt", ".weight_scale", _modelopt_variants),
    ("modelopt_mixed", "ModelOpt", ".weight_scale", _modelopt_variants),
)


def stale_scheme(settings: Settings, names: Collection[str]) -> str | None:
    """The scheme that the settings name although the weights are plain, as they often do after a merge; else None."""
    method = method_of(settings)
    return (
        _METHODS.get(method, method) if method in (*_WITH_TELLTALES, "MLX") and not _has(names, *_TELLTALES) else None
    )


def foreign_scheme(settings: Settings, names: Collection[str]) -> str | None:
    """The name of a quantization scheme, or of a variant of one, that we recognise and cannot run."""
    if stale_scheme(settings, names):
        return None
    method, found = method_of(settings), [name for name in names if name.endswith(_TELLTALES)]
    if method and method not in (*_MAY_BE_PLAIN_FP8, "gptq", "awq"):
        return _METHODS.get(method, method)
    for own_method, name, ending, variants in _VARIANTS:
        if method == own_method and _has(names, ending) and (variant := next(variants(settings), None)):
            return f"{name} {variant}"
    if _has(found, ".qweight") and method not in ("gptq", "awq"):
        return "AWQ or GPTQ, but without its quantization_config"
    is_compressed = method == "compressed-tensors" and section(settings, "config_groups")
    has_packed_experts = settings.get("moe_quant_format") == "nvfp4-pack-quantized"  # MiniMax's, beside MXFP8
    if _has(found, ".weight_packed") and not (is_compressed or has_packed_experts):
        return "compressed-tensors, but without its quantization_config"
    return next((scheme for ending, scheme in _FOREIGN_TELLTALES.items() if _has(found, ending)), None)


def integer_scheme(settings: Settings, names: Collection[str]) -> str | None:
    """The name of a scheme with 8-bit integer weights, or None.

    Integer weights have the names of FP8 ones, so until their types are known only the config tells them apart.
    """
    has_integers = any(each.get("type") == "int" for each in weight_settings(settings)) and not is_four_bit(names)
    if (has_integers or settings.get("format") == "int-quantized") and _has(names, ".weight_scale"):
        return "compressed-tensors to integers, as in W8A8"
    return None


def unsupported_scheme(origin: object, scheme: str) -> str:
    """The message for a model that is quantized in a way that we cannot run."""
    return (
        f"{origin} is quantized with {scheme}, which is not supported. "
        "Use a GGUF of this model, or its safetensors in BF16, FP8, INT4, NVFP4, or 4-bit AWQ or GPTQ."
    )
