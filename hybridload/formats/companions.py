"""Joins the tensors that are one weight only together: quantized values with their scales and zero points.

This covers FP8, MXFP4, compressed-tensors, ModelOpt, AWQ, GPTQ, and ktransformers' raw bytes with their type.
In the 4-bit schemes, nibbles fill each byte and word from the low end.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial

from hybridload import _native
from hybridload.errors import listed
from hybridload.findings import Findings
from hybridload.formats.schemes import Settings, layout_name, method_of, section, weight_settings
from hybridload.formats.stored import ColumnGroups, Scales, StoredTensor, ZeroPoints
from hybridload.formats.tensor_types import FLOATS, TYPES, ggml_type
from hybridload.utils import Shape

# For quantizing activations or a cache, which we keep more precise than that.
_ACTIVATION_SCALES = (
    *(".input_scale", ".input_global_scale", ".input_zero_point", ".activation_scale", ".qscale_act"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale"),
    *(".self_attn.q.scale", ".q_cache.scale", ".k_cache.scale", ".v_cache.scale"),  # AngelSlim's, as in Hy3
)
_BLOCK = 32  # columns that the kernels decode together
_MOST_SHARDS = 64


@lru_cache
def _block(length: int, scales: int, declared: int | None) -> int | None:
    """How many values share each of `scales` scales. Edge blocks may be partial."""
    exact = length // scales if scales and length % scales == 0 else None
    options = (length, declared, 128, exact)
    return next((size for size in options if size and math.ceil(length / size) == scales), None)


@lru_cache
def _sharded_blocks(rows: int, scales: int, block: int) -> tuple[int, tuple[int, ...]] | None:
    """Finds the blocks of a matrix whose tensor-parallel shards were quantized one by one, as MiMo's attention was.

    Each shard then ends in a partial block, which shows as more scales than the whole would have. Returns the size of
    smaller blocks that are all alike, and for each of those the number of the scale.
    """
    for shards in range(2, min(scales, _MOST_SHARDS) + 1):
        length, own = rows // shards, scales // shards
        if rows % shards == scales % shards == 0 and own == math.ceil(length / block) > 1 and length % block:
            size = math.gcd(length, block)
            return size, tuple(row // length * own + row % length // block for row in range(0, rows, size))
    return None


def _scales(weight: StoredTensor, scale: StoredTensor, block: tuple[int | None, int | None]) -> Scales | None:
    if len(weight.shape) not in (2, 3) or scale.type.name not in (*FLOATS, "U8", "F8_E8M0"):
        return None
    *leading, rows, columns = weight.shape
    count = math.prod(scale.shape)
    if count == 1:
        return Scales(scale.reshaped(1, 1), rows, columns)
    grid: Shape = scale.shape + (1,) * (len(weight.shape) - len(scale.shape))
    if len(grid) == 4 and grid[1::2] == (1, 1):  # ModelOpt keeps an axis for the inside of each block
        grid = grid[::2]
    if list(grid[:-2]) != leading:
        return None
    block_rows, block_columns = _block(rows, grid[-2], block[0]), _block(columns, grid[-1], block[1])
    stored_rows: tuple[int, ...] = ()
    if block[0] and block_rows != block[0] and not leading:
        block_rows, stored_rows = _sharded_blocks(rows, grid[-2], block[0]) or (block_rows, ())
    if not (block_rows and block_columns):
        return None
    if grid[-1] > 1 and (block_columns % 32 or not weight.type.name.startswith(("F8", "F4"))):
        return None
    return Scales(
        scale if grid == scale.shape else scale.reshaped(*grid), block_rows, block_columns, stored_rows=stored_rows
    )


def _declared_block(settings: Settings) -> tuple[int | None, int | None]:
    match settings:
        case {"weight_block_size": [int(rows), int(columns)]} if rows > 0 and columns > 0:
            return rows, columns
    return None, None


class _MisfitError(Exception):
    """Why a module's tensors are not one weight, in words that hold for every such module."""


class _Module:
    """The tensors of one quantized module, which share a prefix. Those that are taken are removed."""

    def __init__(self, tensors: dict[str, StoredTensor], prefix: str) -> None:
        self._tensors, self._prefix = tensors, prefix

    def has(self, name: str) -> bool:
        return f"{self._prefix}.{name}" in self._tensors

    def drop(self, name: str) -> None:
        self._tensors.pop(f"{self._prefix}.{name}", None)

    def take(self, name: str, types: tuple[str, ...], *shapes: Shape) -> StoredTensor:
        """Removes and returns a tensor of one of these types and shapes. Without `shapes`, any matrix will do."""
        if (tensor := self._tensors.pop(f"{self._prefix}.{name}", None)) is None:
            raise _MisfitError(f"{name} is missing")
        fits = tensor.shape in shapes if shapes else len(tensor.shape) == 2 and 0 not in tensor.shape
        if tensor.type.name not in types or not fits:
            expected = list(shapes[0]) if shapes else "with two axes"
            raise _MisfitError(f"{name} is {tensor.type.name} {list(tensor.shape)}, and not {types[0]} {expected}")
        return tensor

    def take_number(self, name: str) -> StoredTensor:
        return self.take(name, FLOATS, (), (1,), (1, 1))

    def shape_of(self, name: str) -> Shape:
        return self._tensors[f"{self._prefix}.{name}"].shape if self.has(name) else ()

    def type_of(self, name: str) -> str | None:
        return self._tensors[f"{self._prefix}.{name}"].type.name if self.has(name) else None

    def weight(self, codes: StoredTensor, type_name: str, shape: Shape, scales: Scales) -> StoredTensor:
        if shape[-1] % _BLOCK:
            raise _MisfitError(f"the rows have {shape[-1]} values, which is no multiple of {_BLOCK}")
        return StoredTensor(f"{self._prefix}.weight", codes.storage, codes.offset, shape, TYPES[type_name], scales)


def _group_size(columns: int, groups: int, settings: Settings, unit: int = _BLOCK) -> int:
    """The number of columns that share a scale. The last group may be partial, if the settings give the size."""
    declared = [each.get("group_size") for each in weight_settings(settings)]
    exact = columns // groups if columns % groups == 0 else None
    for size in (columns, *([exact] if exact in declared else declared), exact):
        if isinstance(size, int) and size > 0 and math.ceil(columns / size) == groups and size % unit == 0:
            return size
    raise _MisfitError(f"{groups} scales do not divide a row of {columns} into groups of a multiple of {unit}")


def _row_scales(
    module: _Module, types: tuple[str, ...], shape: Shape, settings: Settings, unit: int = _BLOCK
) -> Scales:
    rows, columns = shape[-2:]
    if math.prod(stored := module.shape_of("weight_scale")) == 1:
        return Scales(module.take("weight_scale", types, stored or ()).reshaped(1, 1), rows, columns)
    groups = max(stored[-1], 1)
    grid = module.take("weight_scale", types, (*shape[:-1], groups))
    return Scales(grid, 1, _group_size(columns, groups, settings, unit))


def _with_groups(module: _Module, name: str, columns: int, scales: Scales) -> Scales:
    if not module.has(name):
        return scales
    return scales._replace(groups=ColumnGroups(module.take(name, ("I32",), (columns,)), scales.block_columns))


def _compressed_int4(module: _Module, settings: Settings) -> StoredTensor:
    """Joins compressed-tensors' INT4.

    Words of eight columns, [rows, columns / 8]. Zero points are words of eight rows, [rows / 8, groups].
    """
    codes = module.take("weight_packed", ("I32",))
    rows, columns = shape = codes.shape[0], 8 * codes.shape[1]
    scales = _with_groups(module, "weight_g_idx", columns, _row_scales(module, FLOATS, shape, settings))
    integers = [each for each in weight_settings(settings) if each.get("type", "int") == "int"]
    symmetric = [each.get("symmetric", True) for each in integers]
    if all(symmetric):
        module.drop("weight_zero_point")
    elif module.has("weight_zero_point") or not any(symmetric):
        words = module.take("weight_zero_point", ("I32",), (math.ceil(rows / 8), scales.tensor.shape[1]))
        if scales.block_rows > 1:
            raise _MisfitError("there are zero points for each row, and one scale for all")
        scales = scales._replace(zeros=ZeroPoints(words, _native.ZeroPacking.in_order))
    if all(each.get("actorder") in ("group", "dynamic", True) for each in integers) and not scales.groups:
        raise _MisfitError("weight_g_idx is missing")
    return module.weight(codes, "INT4", shape, scales)


def _nvfp4(module: _Module, settings: Settings, name: str, factor: str, *, divides: bool) -> StoredTensor:
    """Joins NVFP4: one matrix, or a stack of experts with a global scale for each."""
    stored = module.shape_of(name)
    is_stack = len(stored) == 3 and 0 not in stored
    codes = module.take(name, ("U8",), stored) if is_stack else module.take(name, ("U8",))
    shape = (*stored[:-1], 2 * stored[-1])
    scales = _row_scales(module, ("F8_E4M3",), shape, settings, 16)
    global_scale = module.take(factor, FLOATS, stored[:1]) if is_stack else module.take_number(factor)
    return module.weight(codes, "NVF4_E2M1", shape, scales._replace(global_scale=global_scale, divides=divides))


def _compressed_tensors(module: _Module, settings: Settings) -> StoredTensor:
    module.drop("weight_shape")  # the model's own shapes are checked instead
    if module.type_of("weight_packed") != "U8":
        return _compressed_int4(module, settings)
    if module.type_of("weight_scale") not in ("U8", "F8_E8M0"):
        return _nvfp4(module, settings, "weight_packed", "weight_global_scale", divides=True)
    codes = module.take("weight_packed", ("U8",))
    rows, columns = shape = codes.shape[0], 2 * codes.shape[1]
    exponents = module.take("weight_scale", ("U8", "F8_E8M0"), (rows, columns // _BLOCK))
    return module.weight(codes, "F4_E2M1", shape, Scales(exponents, 1, _BLOCK))


def _modelopt(module: _Module, settings: Settings) -> StoredTensor:
    return _nvfp4(module, settings, "weight", "weight_scale_2", divides=False)


def _zero_packing(settings: Settings) -> _native.ZeroPacking:
    if method_of(settings) == "awq":
        return _native.ZeroPacking.awq
    if layout_name(settings) == "gptq_v2":
        return _native.ZeroPacking.in_order
    by_gptqmodel = "gptqmodel" in str(section(settings, "meta").get("quantizer"))
    return _native.ZeroPacking.gptqmodel if by_gptqmodel else _native.ZeroPacking.gptq


def _awq_or_gptq(module: _Module, settings: Settings) -> StoredTensor:
    """Joins AWQ's or GPTQ's tensors.

    Both are column-major, with scales as [groups, rows] and zero points as [groups, rows / 8].
    """
    codes, is_awq = module.take("qweight", ("I32",)), method_of(settings) == "awq"
    rows, columns = (8 * codes.shape[1], codes.shape[0]) if is_awq else (codes.shape[1], 8 * codes.shape[0])
    if rows % 8:
        raise _MisfitError(f"there are {rows} rows, which is no multiple of 8")
    groups = max([1, *module.shape_of("scales")[:1]])
    grid = module.take("scales", FLOATS, (groups, rows))
    zeros = ZeroPoints(module.take("qzeros", ("I32",), (groups, rows // 8)), _zero_packing(settings))
    scales = Scales(grid, 1, _group_size(columns, groups, settings), column_major=True, zeros=zeros)
    scales = _with_groups(module, "g_idx", columns, scales)
    if settings.get("desc_act") and not (is_awq or scales.groups or groups == 1 or settings.get("static_groups")):
        raise _MisfitError("g_idx is missing")
    return module.weight(codes, "AWQ" if is_awq else "GPTQ", (rows, columns), scales)


class _Joiner:
    """Joins a source's tensors, with a method for each scheme.

    Each method takes the name of a tensor, and the ending by which it was found.
    """

    def __init__(self, stored: Mapping[str, StoredTensor], settings: Settings, findings: Findings) -> None:
        self.tensors, self.settings, self.block = dict(stored), settings, _declared_block(settings)
        self.findings = findings
        self.misfits: dict[str, list[StoredTensor]] = defaultdict(list)  # by reason

    def _attach(self, name: str, weight: StoredTensor, scale: StoredTensor) -> None:
        if scales := _scales(weight, scale, self.block):
            self.tensors[name] = StoredTensor(name, weight.storage, weight.offset, weight.shape, weight.type, scales)
        elif scale.name.endswith(".scale"):  # a parameter in its own right
            return
        else:
            self.findings.add(
                "problem",
                f"{scale.name} in {scale.storage.path} is {scale.type.name} {list(scale.shape)}, which cannot scale "
                f"{weight.type.name} {list(weight.shape)}. Check weight_block_size in config.json.",
            )
        del self.tensors[scale.name]

    def drop(self, name: str, _: str) -> None:
        del self.tensors[name]

    def module(self, name: str, ending: str, join: Callable[[_Module, Settings], StoredTensor]) -> None:
        found = self.tensors[name]
        try:
            weight = join(_Module(self.tensors, name.removesuffix(ending)), self.settings)
            if weight.name in self.tensors:
                raise _MisfitError("there is a plain weight as well")
            self.tensors[weight.name] = weight
        except _MisfitError as error:
            self.misfits[str(error)].append(found)

    def scale(self, name: str, ending: str, weights_ending: str = "") -> None:
        base = name.removesuffix(ending) + weights_ending
        if not (weight := self.tensors.get(base)) or weight.scales:
            return
        scale = self.tensors[name]
        # DeepSeek-V4's, MiMo's and Ling's experts have two FP4 values in each byte, and an exponent for every 16 bytes.
        is_fp4 = weight.type.name in ("I8", "U8") and scale.type.name in ("U8", "F8_E8M0") and len(scale.shape) == 2
        if is_fp4 and weight.shape == (scale.shape[0], 16 * scale.shape[1]):
            weight = replace(weight, shape=(scale.shape[0], 32 * scale.shape[1]), type=TYPES["F4_E2M1"])
        self._attach(base, weight, scale)

    def table_scale(self, name: str, ending: str) -> None:
        """One factor for a table of n-grams, whether that is whole or in shards."""
        module, scale = name.removesuffix(".weight_scale"), self.tensors[name]
        shards = [each for each in self.tensors if each.startswith(f"{module}.") and each.endswith(".weight")]
        for shard in shards:
            self.tensors[name] = scale
            self._attach(shard, self.tensors[shard], scale)

    def mxfp4(self, name: str, ending: str) -> None:
        """Joins gpt-oss's MXFP4 blocks, U8 [..., rows, columns / 32, 16], with their scales."""
        blocks, scales = self.tensors[name], self.tensors.get(f"{name.removesuffix(ending)}_scales")
        if scales and len(blocks.shape) > 2 and blocks.shape[-1] == 16 and blocks.type.name == "U8":
            shape = (*blocks.shape[:-2], 32 * blocks.shape[-2])
            self._attach(name, replace(blocks, shape=shape, type=TYPES["F4_E2M1"]), scales)

    def raw_bytes(self, name: str, ending: str) -> None:
        """Gives flat bytes the `ggml_type` beside them, as in ktransformers' merged files.

        The shape is restored when the tensor is matched to its part.
        """
        tensor, base = self.tensors[name], name.removesuffix(ending) + ".weight"
        if base in self.tensors and tensor.type.name == "I64" and tensor.size == 8:
            raw, stored_type = self.tensors[base], ggml_type(int(self.tensors.pop(name).data().view("<i8")[0]))
            values = raw.size // (stored_type.block_bytes or 1) * stored_type.block_values
            self.tensors[base] = replace(raw, shape=(values,), type=stored_type)


# Each scheme, by the ending of a name that only it has. The earlier ones take their scales first.
_SCHEMES: dict[str, Callable[[_Joiner, str, str], None]] = {
    **dict.fromkeys(_ACTIVATION_SCALES, _Joiner.drop),
    ".qweight": partial(_Joiner.module, join=_awq_or_gptq),
    ".weight_packed": partial(_Joiner.module, join=_compressed_tensors),
    ".weight_scale_2": partial(_Joiner.module, join=_modelopt),
    "_blocks": _Joiner.mxfp4,
    ".ggml_type": _Joiner.raw_bytes,
    ".ngram_embedding.weight_scale": _Joiner.table_scale,
    ".qscale_weight": partial(_Joiner.scale, weights_ending=".weight"),  # Mistral's
    "_scale_inv": _Joiner.scale,  # it multiplies too
    "_scale": _Joiner.scale,
    ".scale": partial(_Joiner.scale, weights_ending=".weight"),
}


def _routing_weights(stored: Mapping[str, StoredTensor]) -> set[str]:
    """The names of router weights that only look like scales.

    Gemma 4's GGUFs have two in each layer: one for the router's input, and one with a value for each expert.
    """
    first = "ffn_gate_inp.scale"
    layers = [name.removesuffix(first) for name in stored if name.endswith(first) and math.prod(stored[name].shape) > 1]
    return {layer + name for layer in layers for name in (first, "ffn_down_exps.scale")}


def join_companions(
    stored: Mapping[str, StoredTensor], settings: Settings, findings: Findings
) -> dict[str, StoredTensor]:
    """The tensors with their scales and zero points attached, and no longer listed apart. Misfits become findings."""
    joiner, endings, routing = _Joiner(stored, settings, findings), tuple(_SCHEMES), _routing_weights(stored)
    names = [name for name in stored if name.endswith(endings) and name not in routing]
    for ending, join in _SCHEMES.items():
        for name in [name for name in names if name.endswith(ending)]:
            if name in joiner.tensors:
                join(joiner, name, ending)
    for reason, found in joiner.misfits.items():
        findings.add(
            "problem",
            f"{found[0].storage.path} has 4-bit weights that cannot be read, as {reason}: "
            f"{listed((each.name for each in found), 2)}. Check that the model is whole, and the config its own.",
        )
    return joiner.tensors
