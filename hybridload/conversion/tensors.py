"""Tensors that are about to be written, and their bytes, a few rows at a time on several threads."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from hybridload.checkpoint.weight import Weight
from hybridload.conversion.quantizers import quantize
from hybridload.errors import FormatError
from hybridload.formats.stored import Bytes, Floats, LoadedBytes, Shape, StoredTensor
from hybridload.formats.types import FLOATS, TYPES, TensorType
from hybridload.views import View

_SLAB = 2**18  # values in one task: a megabyte of floats, which stays in a core's own cache
_MOST_THREADS = 32  # each has two slabs in flight, so this bounds the memory


def slabs(view: View) -> Iterator[View]:
    rows, columns = view.shape
    step = max(1, _SLAB // max(columns, 1))
    return (view.take(range(start, min(start + step, rows))) for start in range(0, rows, step))


def is_copyable(view: View, target: TensorType) -> bool:
    scaled = any(tensor.scales and tensor.type.name != "F4_E2M1" for tensor in view.tensors())
    return view.type == target and view.is_packed and not scaled


def constant(name: str, values: np.ndarray, type_name: str, origin: Weight) -> "Output":
    storage = LoadedBytes(np.ascontiguousarray(values).reshape(-1).view(np.uint8), origin.files[0])
    return Output(
        name, Weight._as_stored(name, StoredTensor(name, storage, 0, values.shape, TYPES[type_name])), TYPES[type_name]
    )


@dataclass(frozen=True)
class Output:
    name: str
    weight: Weight
    type: TensorType
    importance: Floats | None = None
    flat: bool = False  # written as one row of bytes, as ktransformers wants

    @property
    def shape(self) -> Shape:
        return self.weight.shape

    @property
    def size(self) -> int:
        return self.type.bytes_of(math.prod(self.shape))

    @property
    def is_copy(self) -> bool:
        return all(is_copyable(view, self.type) for view in self.weight._views())

    @property
    def requantizes(self) -> bool:
        was_quantized = any(tensor.type.block_values > 1 for view in self.weight._views() for tensor in view.tensors())
        return was_quantized and self.type.name not in FLOATS and not self.is_copy

    def _encode(self, slab: View, importance: Floats | None) -> Bytes:
        if is_copyable(slab, self.type):
            return slab.packed().ravel()
        values = slab.values()
        if self.type.name != "F32" and not max(values.max(), -values.min()) <= (
            65504 if self.type.name == "F16" else 3e38
        ):
            fault = (
                "too large for F16. Use BF16" if np.isfinite(values).all() else "that are not finite. Download it again"
            )
            raise FormatError.at(self.weight.files[0], f"has values in {self.name} {fault}.")
        return quantize(values, self.type, importance)

    def tasks(self) -> Iterator[Callable[[], Bytes]]:
        for item, view in enumerate(self.weight._views()):
            importance = None
            if self.importance is not None:
                by_item = self.importance.reshape(-1, view.shape[1])
                importance = by_item[item % len(by_item)]
            yield from (partial(self._encode, slab, importance) for slab in slabs(view))


def encoded(outputs: Iterable[Output], threads: int) -> Iterator[tuple[Output, Bytes]]:
    """Each output's bytes, in order and in pieces."""
    threads = min(threads, _MOST_THREADS)
    running: deque[tuple[Output, Future[Bytes]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for output in outputs:
            for task in output.tasks():
                running.append((output, pool.submit(task)))
                if len(running) > 2 * threads:
                    done, future = running.popleft()
                    yield done, future.result()
        yield from ((done, future.result()) for done, future in running)
