"""A GPU made of host memory and the emulated kernels, which is as unforgiving as a real one may be.

- A copy happens only when something waits for it, so a missing wait reads stale bytes.
- New memory is full of NaNs.
- Tensors are marked as the GPU's or the host's, and an operation that mixes them or reads a value back fails.
- A capture computes nothing. Its graph repeats the very same operations on the very same memory.
"""

import contextlib
import gc
import weakref
from collections import deque
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hybridload import system
from hybridload.backends.torch import host
from hybridload.backends.torch.gpu import Gpu
from hybridload.errors import UnavailableError
from hybridload.loading import devices

_aten = torch.ops.aten
_SYNCHRONIZING = {_aten._local_scalar_dense, _aten.nonzero, _aten.masked_select, _aten.equal}


def tensors_in(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


class _Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.paused, self.graph = False, None

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self.paused or function.is_view or not any(map(is_on_gpu, inputs := tensors_in(args, kwargs))):
            return function(*args, **kwargs)
        assert all(is_on_gpu(each) or not each.ndim for each in inputs), f"{function} mixes the GPU and the host"
        assert function.overloadpacket not in _SYNCHRONIZING, f"{function} makes the host wait"
        assert function is not _aten.bmm.default or args[0].shape[2] > 1, "torch would compile this with Triton"
        if self.graph is not None and function._schema.is_mutable:
            self.graph.append(lambda: function(*args, **kwargs))
            return args[0]
        result = function(*args, **kwargs)
        for each in tensors_in(result):
            each.untyped_storage().on_gpu = True
        if self.graph is not None:
            self.graph.append(lambda: torch._foreach_copy_(tensors_in(result), tensors_in(function(*args, **kwargs))))
        return result


@dataclass
class _Event:
    gpu: "EmulatedGpu"
    is_send: bool
    time: int

    def synchronize(self):
        self.gpu.deliver(self.time) if self.is_send else self.gpu.catch_up(self.time)


class EmulatedGpu(Gpu):
    name = "emulated"

    def __init__(self, kernels):
        super().__init__()
        self.kernels, self.memory = kernels, 2**32
        self.synchronizations = self.captures = self.pinned = 0
        self._allocations, self.held_at_give_back = [], None
        self._watcher, self._is_strict, self._time = _Watcher(), False, 0
        self._sends, self._copies = deque(), deque()  # (time, what completes it)
        self._reads = []  # (time, first byte, end) of the kernels that the second stream has not waited for

    @contextlib.contextmanager
    def strictly(self):
        """Without this, any tensor passes for the GPU's, as those of a caller who moved them there would."""

        def refusing(export):
            def checked(tensor):
                assert not is_on_gpu(tensor), "the host cannot read the GPU's memory"
                return export(tensor)

            return checked

        with (
            self._watcher,
            mock.patch.object(torch.Tensor, "numpy", refusing(torch.Tensor.numpy)),
            mock.patch.object(host, "to_dlpack", refusing(host.to_dlpack)),
            mock.patch.object(self, "_is_strict", True),
        ):
            yield

    def _unwatched(self, work, *arguments):
        paused, self._watcher.paused = self._watcher.paused, True
        try:
            return work(*arguments)
        finally:
            self._watcher.paused = paused

    def _now(self):
        assert self._watcher.graph is None, "this cannot be captured"
        self._time += 1
        return self._time

    def free_memory(self):
        return self.memory

    def give_back(self):
        self._sends.clear()
        self._copies.clear()
        gc.collect()
        self.held_at_give_back = sum(each().nbytes() for each in self._allocations if each() is not None)

    def empty(self, *shape, dtype=torch.float32):
        tensor = torch.empty(shape, dtype=dtype)
        if tensor.nbytes > self.memory:
            raise torch.OutOfMemoryError("CUDA out of memory.\nAdvice follows.")
        if tensor.nbytes < 2**24:  # anything larger only tests for room
            tensor.untyped_storage().fill_(255)
        tensor.untyped_storage().on_gpu = True
        self._allocations.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    def pin(self, size):
        self.pinned += size
        tensor = torch.empty(size, dtype=torch.uint8)
        tensor.untyped_storage().pinned = True
        return tensor

    def launch(self, kernel, *arguments):
        assert not self._is_strict or all(map(is_on_gpu, tensors_in(arguments))), "a kernel got the host's memory"
        if self._watcher.graph is not None:
            return self._watcher.graph.append(lambda: self.launch(kernel, *arguments))
        form, memory, stride, slots, *_ = arguments
        is_indexed = isinstance(slots, torch.Tensor)
        for slot in self._unwatched(lambda: slots[slots >= 0].tolist()) if is_indexed else range(len(memory)):
            assert slot < len(memory)
            start = memory.data_ptr() + slot * stride
            self._reads.append((self._now(), start, start + form.size))
        addressed = (each.data_ptr() if isinstance(each, torch.Tensor) else each for each in arguments)
        return getattr(self.kernels, kernel)(*addressed, 0)

    def copy(self, destination, source):
        assert not self._is_strict or is_on_gpu(destination) != is_on_gpu(source)
        time, snapshot = self._now(), self._unwatched(source.clone)

        def check_untouched():
            assert torch.equal(source.view(torch.uint8), snapshot.view(torch.uint8)), "a source changed too early"

        if not is_on_gpu(destination):
            self._copies.append((time, lambda: destination.copy_(snapshot)))
        else:
            self._unwatched(destination.copy_, source)
            if getattr(source.untyped_storage(), "pinned", False):
                self._copies.append((time, check_untouched))

    def send(self, destination, source, after):
        self._forget_reads(after.time if after else 0)
        first, end = destination.data_ptr(), destination.data_ptr() + destination.nbytes
        assert not any(first < stop and start < end for _, start, stop in self._reads), "a kernel may still read this"
        self._sends.append((self._now(), lambda: destination.copy_(source)))
        return _Event(self, True, self._time)

    def mark(self):
        return _Event(self, False, self._now())

    def wait(self, event):
        self.deliver(event.time)

    def _forget_reads(self, time):
        self._reads = [read for read in self._reads if read[0] > time]

    def _complete(self, queue, time):
        self._now()
        while queue and queue[0][0] <= time:
            self._unwatched(queue.popleft()[1])

    def deliver(self, time):
        self._complete(self._sends, time)

    def catch_up(self, time):
        self.synchronizations += 1
        self._complete(self._copies, time)
        self._forget_reads(time)

    @contextlib.contextmanager
    def capturing(self):
        if not self._is_strict:
            raise RuntimeError("only watched operations can be captured")
        self.captures += 1
        try:
            yield self
        finally:
            self._watcher.graph = None

    def begin(self):
        self._watcher.graph = []

    def end(self):
        graph, self._watcher.graph = self._watcher.graph, None
        return lambda: self._unwatched(lambda: [operation() for operation in graph])


@contextlib.contextmanager
def installed(gpu):
    """`load` finds this GPU."""
    with (
        mock.patch.object(system, "has_nvidia_driver", lambda: True),
        mock.patch.object(devices, "open_gpu", lambda _: gpu),
    ):
        yield gpu


def emulated():
    reason = "the emulator is built by `python setup.py build_ext --inplace`"
    return EmulatedGpu(pytest.importorskip("hybridload._cuda_emulator", reason=reason))


def real():
    try:
        return devices.open_gpu("cuda")
    except UnavailableError as error:
        pytest.skip(str(error))


EITHER = [pytest.param(emulated, id="emulated"), pytest.param(real, id="cuda", marks=pytest.mark.cuda)]
