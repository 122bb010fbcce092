"""Sends bytes to the GPU through a few pinned buffers, so that filling one overlaps with copying the others."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hybridload import _native
from hybridload.backends.torch.gpu import Event, Gpu
from hybridload.backends.torch.packing import Piece
from hybridload.planning import footprint


def _cut(rows: NDArray[Any], size: int) -> Iterator[NDArray[Any]]:
    """The same bytes in the same order, in parts of at most that size."""
    if rows.ndim > 1 and rows[0].nbytes > size:
        yield from (part for row in rows for part in _cut(row, size))
    else:
        step = size // rows[0].nbytes
        yield from (rows[start : start + step] for start in range(0, len(rows), step))


class Staging:
    def __init__(self, gpu: Gpu, machine: _native.Machine) -> None:
        self.gpu, self._machine, self._size = gpu, machine, footprint.STAGING_BYTES
        buffers = gpu.host_buffer(footprint.STAGING_BUFFERS * self._size).split(self._size)
        # Each with the end of the last copy out of it, the oldest first.
        self._buffers: deque[tuple[Tensor, Event | None]] = deque((buffer, None) for buffer in buffers)
        self.bytes_sent = 0

    def send(self, destination: Tensor, pieces: Iterable[Piece], after: Event | None) -> Event:
        """Writes into `destination` no sooner than `after`, and returns the arrival. The pieces are free at once."""
        for offset, rows in pieces:
            for part in _cut(rows, self._size):
                buffer, emptied = self._buffers[0]
                if emptied is not None:
                    emptied.synchronize()
                staged = buffer[: part.nbytes]
                if part.flags.c_contiguous:
                    self._machine.copy(staged.numpy(), part.reshape(-1).view(np.uint8))
                else:
                    staged.numpy().view(part.dtype).reshape(part.shape)[...] = part
                arrival = self.gpu.send(destination[offset : offset + part.nbytes], staged, after)
                self._buffers[0] = buffer, arrival
                self._buffers.rotate(-1)
                offset += part.nbytes
                self.bytes_sent += part.nbytes
        return arrival

    def upload(self, size: int, items: Iterable[Iterable[Piece]], count: int) -> Tensor:
        """New memory [count, size] with the items in it, which work that is queued from now on can read."""
        memory = self.gpu.empty(count, size, dtype=torch.uint8)
        unused = self.gpu.mark()  # work that is still queued may have had this memory
        for destination, pieces in zip(memory, items):
            self.gpu.wait(self.send(destination, pieces, unused))
        return memory
