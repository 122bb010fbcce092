"""The GPU's memory for experts, and the events that keep copies into it and reads of it apart."""

import itertools
import threading
from collections.abc import Iterable

import torch
from torch import Tensor

from hybridload.backends.torch.gpu import Event, Gpu
from hybridload.backends.torch.packing import Piece
from hybridload.backends.torch.residency import Residency
from hybridload.backends.torch.staging import Staging
from hybridload.planning.footprint import CHUNK, exchange_widths
from hybridload.planning.plan import TRANSIT_SLOTS
from hybridload.schema.blocks import Spec


def _allocate(gpu: Gpu, slots: int, size: int) -> Tensor:
    while True:
        try:
            return gpu.empty(slots + TRANSIT_SLOTS, size, dtype=torch.uint8)
        except torch.OutOfMemoryError as error:
            if not slots:
                raise
            gpu.warn("The GPU has less free memory than planned, so it keeps fewer experts", error)
            slots = slots * 3 // 4


class ExpertSlots:
    """All layers share them. A slot holds one expert's three matrices; the last few are for experts in transit."""

    def __init__(self, staging: Staging, spec: Spec, slots: int, size: int) -> None:
        self.gpu, self._staging = staging.gpu, staging
        self.memory = _allocate(self.gpu, slots, size)
        kept = len(self.memory) - TRANSIT_SLOTS
        self.residency = Residency(len(spec.layers), spec.expert_count, kept)
        self._transit = itertools.cycle(range(kept, len(self.memory)))
        self._arrivals: dict[int, Event] = {}  # of the copies that the compute stream has not been told to await
        self._last_reads: dict[int, Event] = {}
        self.turn = threading.Lock()  # for callers that have no turns of their own
        self.hits = 0

        # What a layer exchanges with the host. Each is written only after the layer's one synchronisation, which
        # also shows that the previous layer's copies are done.
        widths = exchange_widths(spec)
        exchange = self.gpu.host_buffer(4 * CHUNK * sum(widths)).view(torch.float32)
        self.inputs, self.results, slot_numbers = exchange.split([CHUNK * width for width in widths])
        self.slot_numbers = slot_numbers.view(torch.int32)

    def next_transit(self) -> int:
        return next(self._transit)

    def fill(self, slot: int, pieces: Iterable[Piece]) -> None:
        self._arrivals[slot] = self._staging.send(self.memory[slot], pieces, self._last_reads.get(slot))

    def await_arrival(self, slots: Iterable[int]) -> None:
        """To be called before work that reads them is queued."""
        for slot in self._arrivals.keys() & slots:
            self.gpu.wait(self._arrivals.pop(slot))

    def mark_read(self, slots: Iterable[int]) -> None:
        """To be called after it."""
        self._last_reads.update(dict.fromkeys(slots, self.gpu.mark()))
