"""A model's weights as the CPU's kernels take them. Routed experts are mapped or copied, or come through a cache."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TypeVar

from hybridload import _native, system
from hybridload.backends.hot_experts import HotExperts
from hybridload.backends.interface import ExpertCounts
from hybridload.backends.layout import Layout, runnable_layout
from hybridload.backends.lowering import native_gating
from hybridload.backends.resources import Lease
from hybridload.backends.weight_copies import WeightCopies
from hybridload.blocks.feed_forward import Experts
from hybridload.checkpoint.parts import Parts
from hybridload.errors import UnavailableError
from hybridload.formats.file_watch import FileWatch, files_of, reading
from hybridload.formats.stored import MappedFile, read_failure
from hybridload.formats.tensor_types import COLUMN_MAJOR
from hybridload.program.operations import lora_names
from hybridload.progress import Progress
from hybridload.utils import Bytes, Floats

Item = TypeVar("Item")
_Lora = tuple[_native.Matrix, _native.Matrix]  # lora_a and lora_b
_PINNED_PIECE = 2**28  # bytes; where a driver has a quota, it pins some of the pieces
_TIMED_SLOTS = 24  # the first piece has the experts whose copies are timed
_UNPINNED = 2**31  # bytes of the available memory that are never locked


def _repacked(layout: Layout) -> _native.Matrix:
    """Copies a matrix into the kernels' layout, and drops the file's pages, which are not needed again."""
    tensor = layout.tensor
    with reading([tensor]):
        matrix = tensor.matrix(layout.rows)
    if isinstance(tensor.storage, MappedFile):
        tensor.storage.advise("DONTNEED", tensor.offset, tensor.size)
    return matrix


def _extents(layout: Layout) -> list[_native.Extent | None]:
    """Where the expert cache reads a matrix and its scales; None for what is not in a file."""
    extents: list[_native.Extent | None] = []
    for tensor, span in (each or (None, range(0)) for each in layout.extents()):
        if tensor and isinstance(tensor.storage, MappedFile):
            file, start = tensor.storage.mapping, tensor.offset + span.start
            extents.append(_native.Extent(file, start, len(span), span.start, tensor.column_major))
        else:
            extents.append(None)
    return extents


def matrix_of(layout: Layout, bias: Floats | None = None, *, is_streamed: bool = False) -> _native.Matrix:
    """Returns a matrix as the kernels take it, repacked if its type needs that. The cache repacks what it streams."""
    if layout.tensor.type.name in COLUMN_MAJOR and not is_streamed:
        matrix = _repacked(layout)
    else:
        matrix = layout.tensor.matrix(layout.rows, transposed=layout.transposed, repack=False)
    if bias is not None:
        matrix.set_bias(bias)
    return matrix


def gate_up_down(matrices: Sequence[Item]) -> tuple[Item, Item, Item]:
    """Returns an MLP's gate, up and down. Without a gate, up stands in for it, and the kernels take it only once."""
    return matrices[0], matrices[-2], matrices[-1]


def loras_of(parts: Parts, names: Sequence[str]) -> tuple[list[_Lora], ...]:
    """Returns the LoRA matrices of gate, up and down: a pair for each expert, or none. They point into `parts`."""

    def stack(name: str) -> list[_native.Matrix]:
        views = parts.views(f"{name}.weight") if f"{name}.weight" in parts else ()
        return [matrix_of(runnable_layout(view)) for view in views]

    return gate_up_down([list(zip(stack(first), stack(second))) for first, second in map(lora_names, names)])


class CpuWeights:
    """What a network's programs share on the CPU: its weights, the threads, and each layer's routed experts."""

    def __init__(
        self,
        parts: Parts,
        machine: _native.Machine,
        lease: Lease,
        copies: WeightCopies,
        cache_slots: int = 0,
        slot_bytes: int = 0,
        *,
        streams: bool = False,
    ) -> None:
        """Without `cache_slots`, there is no cache of experts. It `streams` if some have room only on disk."""
        self.copies = copies
        self.parts, self.machine, self.lease, self.streams = parts, machine, lease, streams
        self._has_slots = cache_slots > 0
        self._cache = _native.ExpertCache(cache_slots, slot_bytes, streams)
        machine.spread(self._cache.memory())  # a slot has whole rows for the disk and the GPU, so no node owns any
        self.expert_layouts: dict[int, list[list[Layout]]] = {}  # [layer][gate, up or down][expert]
        self.experts: dict[int, _native.Experts] = {}  # by layer, in the order that reading ahead follows
        for layer, block in parts.experts.items():
            self._add_experts(layer, block)
        self._hot = HotExperts(parts, self.experts) if self.experts else None
        weakref.finalize(self, copies.stop)  # also at exit
        if self._hot:
            self._hot.restore(self._cache)
            weakref.finalize(self, self._hot.save)

    def _add_experts(self, layer: int, block: Experts) -> None:
        parts, names, gating = self.parts, block.names(layer), block.expert.gating
        layouts = [[runnable_layout(view, in_order=True) for view in parts.views(f"{name}.weight")] for name in names]
        experts = [gate_up_down(expert) for expert in zip(*layouts)]
        streamed = [self._has_slots and all(isinstance(x.tensor.storage, MappedFile) for x in each) for each in experts]
        expert_layer = self._cache.add_expert_layer(
            [[*map(_extents, each)] if flag else [] for each, flag in zip(experts, streamed)]
        )

        def matrix(name: str, item: int, layout: Layout) -> _native.Matrix:
            return self.copies.add(matrix_of(layout, parts.bias(name, item), is_streamed=streamed[item]), layout.tensor)

        # They are copied in this order. A gate and an up whose rows alternate then free their pages together.
        matrices = [
            gate_up_down([matrix(name, item, layout) for name, layout in zip(names, expert)])
            for item, expert in enumerate(zip(*layouts))
        ]
        loras = loras_of(parts, names)
        self.experts[layer] = _native.Experts(
            self.machine, matrices, loras, native_gating(gating), self._cache, expert_layer
        )
        self.expert_layouts[layer] = layouts

    @cached_property
    def pinnable_pieces(self) -> tuple[Bytes, ...]:
        """The cache's memory in pieces of whole slots, as far as locking them in RAM leaves the system enough."""
        slots = self._cache.memory()
        slot_bytes = slots.shape[1]
        slots = slots[: max(0, system.available_memory() - _UNPINNED) // slot_bytes]
        step = max(_TIMED_SLOTS, _PINNED_PIECE // slot_bytes)
        return tuple(slots[first : first + step].ravel() for first in range(0, len(slots), step))

    def fill_cache(self) -> None:
        """Reads the experts that the GPUs leave to RAM. If not all fit, it reads the hottest of earlier runs."""
        wanted, slot_bytes = self._cache.worth_reading(), self._cache.memory().shape[1]
        if not (total := sum(map(len, wanted)) * slot_bytes):
            return
        watch = FileWatch(self.parts.files())
        with watch.reading(), self.reading(), Progress("Reading the experts", total, "bytes") as progress:
            for expert_layer, experts in enumerate(wanted):
                self._cache.read(expert_layer, experts)
                progress.advance(len(experts) * slot_bytes)

    def expert_files(self, layer: int) -> Iterator[MappedFile]:
        """Returns the files that a layer's experts are read from."""
        return files_of(layout.tensor for stack in self.expert_layouts[layer] for layout in stack)

    def keep_experts(self, layer: int | None) -> None:
        """Evicts none of a layer's experts, nor the next one's if there is room, until the next call."""
        self._cache.keep(-1 if layer is None else list(self.experts).index(layer))

    def forget_experts(self) -> None:
        """Empties the cache of experts that were read from disk, as a file has been written since."""
        self._cache.invalidate()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Explains a failed read, and threads that were lost in a fork. Afterwards it may save the hot experts."""
        try:
            yield
        except _native.ReadError as error:
            raise read_failure(error) from None
        except _native.ForkError as error:
            raise UnavailableError(str(error)) from None
        if self._hot:
            self._hot.note_pass()

    def close(self) -> None:
        """Saves the hot experts, and lets other models plan with this one's RAM, which goes with the last reference."""
        self.copies.stop()
        if self._hot:
            self._hot.save()
        self.lease.release()

    def expert_counts(self) -> ExpertCounts:
        """Returns how often an expert was in RAM, and how often it came from disk."""
        hits, reads, size = self._cache.counts()
        return ExpertCounts(ram_hits=hits, disk_reads=reads, bytes_from_disk=size)
