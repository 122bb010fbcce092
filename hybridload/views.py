"""Matrices as lazy rearrangements of stored tensors. Nothing is read until values or bytes are asked for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from hybridload.formats import four_bit
from hybridload.formats.file_watch import reading
from hybridload.formats.stored import StoredTensor
from hybridload.formats.tensor_types import GROUPED_FOUR_BIT, TYPES, TensorType
from hybridload.utils import Bytes, Floats

Index = range | NDArray[np.intp]  # a range always ascends
Function = Callable[[Floats], Floats]

SLAB = 2**18  # values: a megabyte of floats, which stays in a core's own cache
_AS_IN_GGUF = {"F4_E2M1": TYPES["MXFP4"], "NVF4_E2M1": TYPES["NVFP4"]}


def _as_slice(index: range) -> slice:
    return slice(index.start, index.stop, index.step)


def _selector(index: Index) -> slice | NDArray[np.intp]:
    return _as_slice(index) if isinstance(index, range) else index


def as_array(index: Index) -> NDArray[np.intp]:
    """The index as an array of numbers."""
    return np.arange(index.start, index.stop, index.step) if isinstance(index, range) else index


def simplified(index: NDArray[np.intp]) -> Index:
    """The same index as a range, if it is one."""
    step = int(index[1] - index[0]) if len(index) > 1 else 1
    if len(index) and step > 0 and (np.diff(index) == step).all():
        return range(int(index[0]), int(index[-1]) + 1, step)
    return index


def row_slabs(rows: int, columns: int, most_values: int) -> Iterator[range]:
    """Cuts a matrix's rows into consecutive ranges that are small enough to be dequantized at once."""
    step = max(1, most_values // max(columns, 1))
    return (range(start, min(start + step, rows)) for start in range(0, rows, step))


def _compose(outer: Index, inner: Index) -> Index:
    if isinstance(outer, range) and isinstance(inner, range):
        return outer[_as_slice(inner)]
    return simplified(as_array(outer)[_selector(inner)])


def _whole_blocks(columns: Index, size: int) -> Index | None:
    """The same columns as the numbers of blocks, if they split none."""
    if len(columns) % size:
        return None
    if isinstance(columns, range) and columns.step == 1:
        return None if columns.start % size else range(columns.start // size, columns.stop // size)
    blocks = as_array(columns)[::size] // size
    return blocks if np.array_equal(as_array(columns), np.add.outer(blocks * size, np.arange(size)).ravel()) else None


@dataclass(frozen=True, kw_only=True, slots=True)
class Lora:
    """The LoRA of one matrix, which adds `scale * lora_b @ lora_a` to it."""

    lora_a: "View"  # [rank, columns]
    lora_b: "View"  # [rows, rank]
    scale: float  # usually alpha / rank

    def transpose(self) -> "Lora":
        """The LoRA of the transposed matrix."""
        return Lora(lora_a=self.lora_b.transpose(), lora_b=self.lora_a.transpose(), scale=self.scale)

    def values(self, rows: Index) -> Floats:
        """What it adds to some rows of the matrix."""
        return (self.lora_b.take(rows).values() @ self.lora_a.values()) * np.float32(self.scale)


@dataclass(frozen=True, eq=False, slots=True)
class View:
    """A matrix that is made from stored tensors, and read only on demand.

    It picks rows and columns of `source`, then perhaps transposes them and applies functions. The source is a 2-D
    stored tensor, or several views on top of each other. A vector is one column.
    """

    source: "StoredTensor | tuple[View, ...]"
    rows: Index
    columns: Index
    transposed: bool = False
    functions: tuple[Function, ...] = ()
    lora: Lora | None = None  # added to a source that is made of views
    factors: "View | None" = None  # multiply such a source, value by value

    @staticmethod
    def of(tensor: StoredTensor) -> "View":
        """The view of a whole 2-D tensor."""
        return View(tensor, range(tensor.shape[0]), range(tensor.shape[1]))

    @staticmethod
    def join(parts: Sequence["View"]) -> "View":
        """Several views of one width, on top of each other."""
        if len(parts) == 1:
            return parts[0]
        return View(tuple(parts), range(sum(part.shape[0] for part in parts)), range(parts[0].shape[1]))

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self.columns), len(self.rows)) if self.transposed else (len(self.rows), len(self.columns))

    def transpose(self) -> "View":
        """The transposed matrix."""
        return replace(self, transposed=not self.transposed)

    def take(self, rows: Index) -> "View":
        """Some of the rows, in the order given."""
        if self.transposed:
            return replace(self, columns=_compose(self.columns, rows))
        return replace(self, rows=_compose(self.rows, rows))

    def take_columns(self, columns: Index) -> "View":
        """Some of the columns, in the order given."""
        return self.transpose().take(columns).transpose()

    def slabs(self, most_values: int = SLAB) -> Iterator["View"]:
        """The matrix in pieces of a few whole rows, so that it never has to be dequantized all at once."""
        return map(self.take, row_slabs(*self.shape, most_values))

    def apply(self, function: Function) -> "View":
        """The matrix after an element-wise function of its float32 values."""
        return replace(self, functions=(*self.functions, function))

    def plus(self, lora: Lora) -> "View":
        """The matrix with a LoRA merged in."""
        return View((self,), range(self.shape[0]), range(self.shape[1]), lora=lora)

    def times(self, factors: "View") -> "View":
        """The element-wise product with a matrix of the same shape."""
        return View((self,), range(self.shape[0]), range(self.shape[1]), factors=factors)

    def tensors(self) -> Iterator[StoredTensor]:
        """The stored tensors that it is made from, without those of a LoRA."""
        if isinstance(self.source, StoredTensor):
            yield self.source
        else:
            yield from (tensor for part in self.source for tensor in part.tensors())
            yield from self.factors.tensors() if self.factors else ()

    @property
    def type(self) -> TensorType | None:
        """The type of its tensors, or None if they differ.

        MXFP4 and NVFP4 have one name each, however they are stored.
        """
        types = {_AS_IN_GGUF.get(each.type.name, each.type) for each in self.tensors()}
        return types.pop() if len(types) == 1 else None

    @property
    def is_grouped_four_bit(self) -> bool:
        return any(each.type.name in GROUPED_FOUR_BIT for each in self.tensors())

    @property
    def is_packed(self) -> bool:
        """Whether it can be had without dequantizing: only plain numbers can be taken out of their rows."""
        if self.functions or self.lora or self.factors or self.type is None or self.is_grouped_four_bit:
            return False
        if isinstance(self.source, tuple) and not all(part.is_packed for part in self.source):
            return False
        width = self.source.shape[1] if isinstance(self.source, StoredTensor) else self.source[0].shape[1]
        whole_rows = not self.transposed and isinstance(self.columns, range) and len(self.columns) == width
        return whole_rows or self.type.block_values == 1

    def _joined_rows(
        self, parts: tuple["View", ...], read: Callable[["View"], NDArray[np.generic]]
    ) -> NDArray[np.generic]:
        rows = as_array(self.rows)
        result = None
        for part, end in zip(parts, accumulate(part.shape[0] for part in parts)):
            start = end - part.shape[0]
            if len(wanted := np.flatnonzero((rows >= start) & (rows < end))):
                block = read(part.take(simplified(rows[wanted] - start)))
                if result is None:
                    result = np.empty((len(rows), block.shape[1]), block.dtype)
                result[wanted] = block
        assert result is not None, "a view of joined parts has rows"
        return result

    def _arrange(self, rows: NDArray[np.generic]) -> NDArray[np.generic]:
        picked = rows[:, _selector(self.columns)]
        return np.ascontiguousarray(picked.T if self.transposed else picked)

    def _narrowed(self) -> "View":
        """The same view, of a source that has no more columns than it needs."""
        source, rows, columns = self.source, self.rows, self.columns
        if not (len(rows) and len(columns)):
            return self
        if isinstance(source, tuple):
            lora = self.lora and replace(self.lora, lora_a=self.lora.lora_a.take_columns(columns))
            narrow = tuple(each.take_columns(columns) for each in source)
            factors = self.factors and self.factors.take_columns(columns)
            return replace(self, source=narrow, columns=range(len(columns)), lora=lora, factors=factors)
        if not isinstance(columns, range) or not source.type.runnable or source.scales:
            return self
        if columns[-1] - columns[0] + 1 + source.type.block_values > source.shape[1]:
            return self
        covering = rows if isinstance(rows, range) else range(int(rows.min()), int(rows.max()) + 1)
        cut, columns = source.cut(covering, columns)
        rows = range(len(rows)) if isinstance(rows, range) else rows - covering.start
        return replace(self, source=cut, rows=rows, columns=columns)

    def values(self) -> Floats:
        """Reads and dequantizes the matrix to float32."""
        with reading(self.tensors()):
            return self._narrowed()._values()

    def _values(self) -> Floats:
        rows: NDArray[np.generic]
        if not isinstance(self.source, StoredTensor):
            rows = self._joined_rows(self.source, View.values)
            if self.lora:
                rows = rows.view(np.float32) + self.lora.values(self.rows)
            if self.factors:
                rows = rows.view(np.float32) * self.factors.take(self.rows).values()
        elif isinstance(self.rows, range):
            rows = self.source.row_values(self.rows)
        else:
            first = int(self.rows.min())
            rows = self.source.row_values(range(first, int(self.rows.max()) + 1))[self.rows - first]
        values = self._arrange(rows).view(np.float32)
        for function in self.functions:
            values = function(values)
        return values

    def packed(self) -> Bytes:
        """The stored bytes as [rows, bytes], with no copy where the rows lie in order. Needs `is_packed`."""
        stored_type = self.type
        assert stored_type is not None
        if isinstance(self.source, StoredTensor):
            tensor, picked = self.source, _selector(self.rows)
            rows = tensor.data().reshape(tensor.shape[0], tensor.type.bytes_of(tensor.shape[1]))[picked]
            if tensor.type.name == "F4_E2M1" and tensor.scales:
                rows = four_bit.as_mxfp4(rows, tensor.scales.tensor.data().reshape(tensor.shape[0], -1)[picked])
        else:
            rows = self._joined_rows(self.source, View.packed).view(np.uint8)
        if stored_type.block_values > 1:
            return np.ascontiguousarray(rows)
        return self._arrange(rows.view(f"u{stored_type.block_bytes}")).view(np.uint8)

    def can_repack(self, target: TensorType) -> bool:
        """Whether these are 4-bit safetensors whose codes and scales fit a GGUF type."""
        if self.functions or self.lora or self.factors or self.transposed:
            return False
        if isinstance(self.source, StoredTensor):
            fits = four_bit.can_hold(target, self.source)
        else:
            fits = all(part.can_repack(target) for part in self.source)
        return fits and _whole_blocks(self.columns, target.block_values) is not None

    def repacked(self, target: TensorType) -> Bytes:
        """The weights in the blocks of a GGUF type, as [rows, bytes]. Needs `can_repack`."""
        if isinstance(self.source, StoredTensor):
            wanted = as_array(self.rows)
            covering = range(int(wanted.min()), int(wanted.max()) + 1)
            rows = four_bit.blocks_of(self.source, covering, target)[wanted - covering.start]
        else:
            rows = self._joined_rows(self.source, lambda part: part.repacked(target)).view(np.uint8)
        blocks = _whole_blocks(self.columns, target.block_values)
        assert blocks is not None
        return rows.reshape(len(rows), -1, target.block_bytes)[:, _selector(blocks)].reshape(len(rows), -1)
