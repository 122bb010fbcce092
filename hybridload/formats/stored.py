"""Tensors as they lie in mapped files, with their scales, and how they are handed to the kernels to be decoded."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from hybridload import _native, system
from hybridload.errors import FormatError, OptionError, UnsupportedError
from hybridload.findings import Findings
from hybridload.formats.tensor_types import COLUMN_MAJOR, INTEGER_FOUR_BIT, SCALED_APART, TensorType
from hybridload.utils import Bytes, Floats, Shape, kernels

Format = Literal["gguf", "safetensors", "pytorch"]
_GROUP = 32  # values that the kernels round at a time


def read_failure(error: _native.ReadError) -> FormatError:
    """The error for users, when the extension could not read a file."""
    remedy = "Check the file and its disk, and then put the same bytes back or open it again."
    return FormatError.at(error.path, f"could not be read: {error.reason}. {remedy}")


def packed_as(values: Floats, target: TensorType) -> Bytes:
    """Rounds floats to a type that our kernels can write: a float type, Q8_0 or Q4_0. Releases the GIL."""
    flat = np.pad(values.ravel(), (0, -values.size % _GROUP)) if values.size % _GROUP else values.ravel()
    packed = np.empty(target.bytes_of(flat.size), np.uint8)
    kernels().quantize(target.name, flat, packed)
    return packed[: target.bytes_of(values.size)]


class MappedFile:
    """A memory-mapped file, which stays readable if it is renamed or deleted. Arrays keep it mapped past `close`."""

    is_remote = False
    identity: Hashable  # equal for two names of one file

    def __init__(self, path: Path) -> None:
        try:
            mapping = _native.WeightFile(path)
        except _native.ReadError as error:
            raise FormatError.at(path, f"cannot be read: {error.reason}.") from None
        self.path, self.size, self.identity = path, mapping.size, (mapping.device, mapping.inode)
        self._held: tuple[_native.WeightFile, Bytes] | None = mapping, mapping.bytes()

    def _open(self) -> tuple[_native.WeightFile, Bytes]:
        if (held := self._held) is None:
            raise OptionError(f"{self.path} has been closed. Read its weights inside the `with` block.", path=self.path)
        return held

    @property
    def mapping(self) -> _native.WeightFile:
        return self._open()[0]

    @property
    def is_closed(self) -> bool:
        return self._held is None

    def read(self, offset: int, size: int) -> Bytes:
        """A view of some bytes. Those that the file has lost read as zeros; a `FileWatch` tells whether it has."""
        return self._open()[1][offset : offset + size]

    def prefix(self, size: int) -> Bytes:
        """The first `size` bytes, if it has so many, and any further ones that cost nothing."""
        return self.read(0, self.size)

    def advise(self, advice: str, offset: int, size: int) -> None:
        """Tells the system how some bytes will be used, as `madvise` does."""
        system.advise(self.mapping, advice, offset, size)

    def close(self) -> None:
        """Lets go of the mapping, which lasts as long as any array of it."""
        self._held = None


@dataclass(frozen=True, eq=False)
class LoadedBytes:
    """Bytes that we did not map ourselves: torch did, or they were computed from the file at `path`."""

    data: Bytes
    path: Path
    mapped_from: MappedFile | None = None  # if they change with that file

    def read(self, offset: int, size: int) -> Bytes:
        """A view of some bytes."""
        return self.data[offset : offset + size]


@dataclass(frozen=True, eq=False)
class ZeroPoints:
    """The zero points of a 4-bit tensor: one for each scale, in words of eight rows."""

    tensor: "StoredTensor"
    packing: _native.ZeroPacking

    @cached_property
    def are_centred(self) -> bool:
        """Whether all are 8, as GPTQ stores them for symmetric weights."""
        is_less_one = self.packing in (_native.ZeroPacking.gptq, _native.ZeroPacking.gptqmodel)
        return bool((self.tensor.data() == (0x77 if is_less_one else 0x88)).all())


@dataclass(frozen=True, eq=False)
class ColumnGroups:
    """`g_idx`, which says for each column which of its row's scales it takes."""

    tensor: "StoredTensor"
    size: int

    @cached_property
    def are_shuffled(self) -> bool:
        if self.tensor.is_remote:  # rather than make a request for each matrix, plan for the larger form
            return True
        groups, in_order = self.tensor.data().view("<i4"), np.arange(self.tensor.shape[0]) // self.size
        if np.array_equal(groups, in_order) or (groups == -1).all():  # compressed-tensors' word for no order
            return False
        if groups.min() < 0 or groups.max() > in_order[-1]:
            problem = f"has groups in {self.tensor.name} for which there are no scales. Download it again."
            raise FormatError.at(self.tensor.storage.path, problem)
        return True


class Scales(NamedTuple):
    """The scales of a quantized tensor that are stored apart from it: one for each block of its rows and columns."""

    tensor: "StoredTensor"
    block_rows: int
    block_columns: int
    column_major: bool = False  # it and the zero points have a row for each block of columns
    zeros: ZeroPoints | None = None
    groups: ColumnGroups | None = None
    global_scale: "StoredTensor | None" = None  # one more factor for the whole matrix, or for each of a stack
    divides: bool = False  # the global scale does
    stored_rows: tuple[int, ...] = ()  # for each block of rows, the row of `tensor` with its scales, if not its own

    @property
    def tensors(self) -> list["StoredTensor"]:
        indices = (each.tensor for each in (self.zeros, self.groups) if each)
        return [self.tensor, *indices, *([self.global_scale] if self.global_scale else [])]

    @property
    def is_act_order(self) -> bool:
        """Whether the columns' groups are shuffled.

        This reads them, since GPTQ stores them even if they are in order.
        """
        return self.groups is not None and self.groups.are_shuffled

    def factor(self) -> float:
        """The global scale as a multiplier, or 1 if there is none."""
        if not self.global_scale:
            return 1.0
        value = self.global_scale.values().ravel()[0]
        with np.errstate(all="ignore"):  # a damaged one shows as weights that are not finite
            return float(np.float32(1) / value if self.divides else value)


@dataclass(slots=True, eq=False)
class StoredTensor:
    """A tensor as a file has it: its place, its shape in PyTorch's order, its type and any separate scales."""

    name: str
    storage: MappedFile | LoadedBytes
    offset: int
    shape: Shape
    type: TensorType
    scales: Scales | None = None

    @property
    def size(self) -> int:
        """Its size in bytes, without the scales."""
        return self.type.bytes_of(math.prod(self.shape))

    @property
    def companions(self) -> list["StoredTensor"]:
        return self.scales.tensors if self.scales else []

    @property
    def full_size(self) -> int:
        return self.size + sum(each.size for each in self.companions)

    @property
    def files(self) -> list[Path]:
        return [each.storage.path for each in (self, *self.companions)]

    @property
    def is_remote(self) -> bool:
        return isinstance(self.storage, MappedFile) and self.storage.is_remote

    @property
    def kernel_type(self) -> str:
        """The name of its type in csrc/quant."""
        if not self.scales or self.type.name not in INTEGER_FOUR_BIT:
            return self.type.name
        return "INT4_ACT_ORDER" if self.scales.is_act_order else "INT4_ZEROS" if self.scales.zeros else "INT4"

    @property
    def scale_type(self) -> str:
        """The type in which the kernels get its scales. Those of the larger types are few, and may be widened."""
        assert self.scales is not None
        stored = self.scales.tensor.type.name
        return "F8_E8M0" if stored in ("U8", "F8_E8M0") else stored if self.type.name in SCALED_APART else "F32"

    @property
    def has_many_scales(self) -> bool:
        """Whether its scales are enough to stream with it, as those of the 4-bit types and of MXFP8 are."""
        if not self.scales:
            return False
        return self.type.name in SCALED_APART or (self.scale_type, self.scales.block_rows) == ("F8_E8M0", 1)

    @property
    def column_major(self) -> _native.ColumnMajor | None:
        """What repacks an AWQ or GPTQ tensor into the rows that the kernels need; None for other types."""
        if self.type.name not in COLUMN_MAJOR:
            return None
        return _native.ColumnMajor(_native.ColumnPacking[self.type.name], *self.shape)

    def data(self) -> Bytes:
        """Its bytes, without the scales, as a view of the file."""
        return self.storage.read(self.offset, self.size)

    def item(self, index: int) -> "StoredTensor":
        """One slice along the first axis, such as one expert."""
        scales = self.scales
        if scales and len(scales.tensor.shape) == len(self.shape):
            scales = scales._replace(tensor=scales.tensor.item(index))
        if scales and scales.global_scale and len(self.shape) > 2:
            scales = scales._replace(global_scale=scales.global_scale.item(index))
        offset = self.offset + index * (self.size // self.shape[0])
        return StoredTensor(self.name, self.storage, offset, self.shape[1:], self.type, scales)

    def reshaped(self, *shape: int) -> "StoredTensor":
        """The same bytes in another shape."""
        return replace(self, shape=shape)

    def packed_rows(self, rows: range) -> Bytes:
        """Some consecutive rows of a 2-D tensor as [rows, bytes], repacked if it is column-major."""
        if not (column_major := self.column_major):
            return self.data().reshape(self.shape[0], -1)[rows.start : rows.stop]
        repacked = np.empty((len(rows), self.type.bytes_of(self.shape[1])), np.uint8)
        column_major.repack(self.data(), rows.start, repacked)
        return repacked

    def matrix(self, rows: range, *, transposed: bool = False, repack: bool = True) -> _native.Matrix:
        """Describes some rows of a 2-D tensor, or some of its columns as rows, to the kernels.

        They are the one decoder of each type, so reading values goes through this too. The result owns a copy of
        column-major rows. Without `repack`, the caller must supply those.
        """
        if not self.type.runnable:
            raise UnsupportedError(
                f"{self.name} in {self.files[0]} has the type {self.type.name}, which cannot be dequantized.",
                name=self.name,
                type=self.type.name,
            )
        data, skipped = self.data(), 0
        if repack and self.type.name in COLUMN_MAJOR:
            data, skipped = self.packed_rows(range(rows.start, rows[-1] + 1)).ravel(), rows.start
        matrix = kernels().matrix(
            self.kernel_type, data, self.shape[-1], rows.start, rows.step, len(rows), transposed, skipped
        )
        if scales := self.scales:
            is_widened = self.scale_type == "F32" != scales.tensor.type.name
            grid = scales.tensor.values().ravel().view(np.uint8) if is_widened else scales.tensor.data()
            if scales.stored_rows:
                grid = grid.reshape(scales.tensor.shape[0], -1).take(scales.stored_rows, axis=0).ravel()
            matrix.set_scales(
                grid,
                _native.ScaleType[self.scale_type],
                scales.block_rows,
                scales.block_columns,
                column_major=scales.column_major,
                factor=scales.factor(),
                zeros=scales.zeros.tensor.data() if scales.zeros else None,
                zero_packing=scales.zeros.packing if scales.zeros else _native.ZeroPacking.in_order,
                groups=scales.groups.tensor.data() if scales.groups and scales.is_act_order else None,
            )
        return matrix

    def row_values(self, rows: range) -> Floats:
        """Dequantizes some rows of a 2-D tensor."""
        if self.type.numpy:
            stored = self.data().view(self.type.numpy).reshape(self.shape)
            return stored[rows.start : rows.stop : rows.step].astype(np.float32)
        values = system.floats_to_fill(len(rows), self.shape[-1])
        if values.size:
            self.matrix(rows).dequantize(values)
        return values

    def cut(self, rows: range, columns: range) -> tuple["StoredTensor", range]:
        """A copy of just the blocks that hold some rows and columns, and those columns in it. Needs no scales."""
        unit = self.type.block_values
        step = columns.step if unit == 1 else 1
        first, last = columns[0] // unit, columns[-1] // unit
        blocks = self.data().view(f"V{self.type.block_bytes}").reshape(self.shape[0], -1)
        data = np.ascontiguousarray(blocks[rows.start : rows.stop : rows.step, first : last + 1 : step])
        storage = LoadedBytes(data.ravel().view(np.uint8), self.storage.path)
        cut = StoredTensor(self.name, storage, 0, (len(rows), unit * data.shape[1]), self.type)
        return cut, range(columns.start - first * unit, cut.shape[1], columns.step // step)[: len(columns)]

    def values(self) -> Floats:
        """Dequantizes all of a tensor that has no scales."""
        flat = self.reshaped(math.prod(self.shape[:-1]), self.shape[-1] if self.shape else 1)
        return flat.row_values(range(flat.shape[0])).reshape(self.shape)


@dataclass(eq=False)
class Header:
    """What one file says that it holds."""

    file: MappedFile
    format: Format
    tensors: dict[str, StoredTensor]
    metadata: Mapping[str, Any] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)
