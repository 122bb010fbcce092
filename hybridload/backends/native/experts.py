"""Hands experts to the kernels: where they are mapped, or through a cache that reads them from disk."""

import contextlib
from collections.abc import Iterator, Sequence

from hybridload import _native
from hybridload.backends.backend import Traffic
from hybridload.checkpoint.parts import Parts
from hybridload.errors import FormatError
from hybridload.formats.stored import MappedFile
from hybridload.planning.layout import Layout, runnable_layout
from hybridload.schema.blocks import Gating


class ExpertStore:
    def __init__(self, parts: Parts, cache_bytes: int | None = None, slot_bytes: int = 0) -> None:
        """Without `cache_bytes`, every expert stays mapped."""
        self._parts = parts
        self._cache = _native.ExpertCache(0 if cache_bytes is None else cache_bytes // slot_bytes, slot_bytes)
        self._streams = cache_bytes is not None
        self._files: dict[MappedFile, int] = {}
        self._matrices: dict[str, list[_native.Matrix]] = {}  # programs point into them

    def _extent(self, layout: Layout) -> tuple[int, int, int, int] | None:
        """A matrix's file, the start and size of the rows that it spans, and that start within its tensor."""
        tensor = layout.tensor
        if not isinstance(tensor.storage, MappedFile):
            return None
        if tensor.storage not in self._files:
            self._files[tensor.storage] = len(self._files)
            with self.reading():
                self._cache.add_file(bytes(tensor.storage.path), *tensor.storage.identity[:2])
        row_bytes = tensor.size // tensor.shape[0]
        first, end = (0, tensor.shape[0]) if layout.transposed else (layout.rows[0], layout.rows[-1] + 1)
        return (
            self._files[tensor.storage],
            tensor.offset + first * row_bytes,
            (end - first) * row_bytes,
            first * row_bytes,
        )

    def _bind(self, name: str, layouts: Sequence[Layout]) -> list[_native.Matrix]:
        if name not in self._matrices:
            self._matrices[name] = [each.tensor.matrix(each.rows, transposed=each.transposed) for each in layouts]
            for item, matrix in enumerate(self._matrices[name]):
                if (bias := self._parts.bias(name, item)) is not None:
                    matrix.set_bias(bias)
        return self._matrices[name]

    def record(
        self,
        program: _native.Program,
        names: Sequence[str],
        gating: Gating,
        x: _native.Slot,
        choices: _native.Slot | None,
        output: _native.Slot,
    ) -> None:
        layouts = [
            [runnable_layout(view, in_order=True) for view in self._parts.views(f"{name}.weight")] for name in names
        ]
        gate, up, down = (self._bind(name, each) for name, each in zip(names, layouts))
        bank = -1
        if choices is not None:
            extents = [[self._extent(each) if self._streams else None for each in expert] for expert in zip(*layouts)]
            bank = self._cache.add_bank(
                [[] if None in each else [extent for extent in each if extent] for each in extents]
            )
        settings = _native.Gating(_native.Activation[gating.activation], gating.alpha, gating.limit)
        program.mix_experts(x, list(zip(gate, up, down)), settings, choices, output, self._cache, bank)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Explains a failed read."""
        try:
            yield
        except _native.ReadError as error:
            number, _, reason = str(error).partition(" ")
            path = list(self._files)[int(number)].path
            raise FormatError.at(path, f"could not be read: {reason}. Check the file and its disk.") from None

    def traffic(self) -> Traffic:
        hits, reads, size = self._cache.counts()
        return Traffic(ram_hits=hits, disk_reads=reads, bytes_from_disk=size)
