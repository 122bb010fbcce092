"""A real GPU, through torch. This is the only Python that the emulated GPU of the tests does not run."""

import contextlib
import gc
from collections.abc import Iterator
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor

from hybridload.backends.torch.gpu import Capture, Event, Gpu, Step, first_line
from hybridload.errors import UnavailableError

_OLDEST = (8, 0)  # compute capability


class _Graphs:
    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self.open: torch.cuda.CUDAGraph | None = None

    def begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        self.open = graph

    def end(self) -> Step:
        graph, self.open = self.open, None
        assert graph is not None, "a capture has begun"
        graph.capture_end()
        return graph.replay


class CudaGpu(Gpu):
    def __init__(self, index: int, kernels: ModuleType) -> None:
        super().__init__()
        self.name, self.device, self._kernels = f"cuda:{index}", torch.device("cuda", index), kernels
        self._copies = torch.cuda.Stream(self.device)
        self._captures = torch.cuda.Stream(self.device)

    def free_memory(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def give_back(self) -> None:
        gc.collect()
        with contextlib.suppress(RuntimeError):  # a GPU that has failed may fail every call
            torch.cuda.empty_cache()

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def pin(self, size: int) -> Tensor:
        with torch.cuda.device(self.device):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def launch(self, kernel: str, *arguments: Any) -> None:
        addressed = (each.data_ptr() if isinstance(each, Tensor) else each for each in arguments)
        with torch.cuda.device(self.device):
            getattr(self._kernels, kernel)(*addressed, torch.cuda.current_stream().cuda_stream)

    def copy(self, destination: Tensor, source: Tensor) -> None:
        destination.copy_(source, non_blocking=True)

    def send(self, destination: Tensor, source: Tensor, after: Event | None) -> Event:
        if after is not None:
            self._copies.wait_event(cast(torch.cuda.Event, after))
        with torch.cuda.device(self.device), torch.cuda.stream(self._copies):  # or leaving would start up GPU 0
            destination.copy_(source, non_blocking=True)
        destination.record_stream(self._copies)  # or torch might hand its memory out again too early
        return cast(Event, self._copies.record_event())

    def mark(self) -> Event:
        return cast(Event, torch.cuda.current_stream(self.device).record_event())

    def wait(self, event: Event) -> None:
        torch.cuda.current_stream(self.device).wait_event(cast(torch.cuda.Event, event))

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Capture]:
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()  # graphs cannot use torch's spare memory, nor free it while they are captured
        graphs, was_collecting = _Graphs(), gc.isenabled()
        with torch.cuda.device(self.device), torch.cuda.stream(self._captures):
            square = self.zeros(2, 8, 8)
            torch.bmm(square, square)  # cuBLAS sets up each thread and stream on first use, which cannot be captured
            self._captures.synchronize()
            gc.disable()  # destroying an old graph would spoil the capture
            try:
                yield graphs
            finally:
                if was_collecting:
                    gc.enable()
                if graphs.open is not None:
                    with contextlib.suppress(RuntimeError):
                        graphs.end()


def cuda_gpu(device: str, kernels: ModuleType) -> Gpu:
    if not torch.backends.cuda.is_built():
        command = "pip install --force-reinstall torch"
        raise UnavailableError(f"This torch was built without CUDA. For the GPU, run: {command}", device=device)
    try:
        count = torch.cuda.device_count()
        index = int(device.partition(":")[2] or (torch.cuda.current_device() if count else 0))
        capability = torch.cuda.get_device_capability(index) if index < count else None
        if capability and capability >= _OLDEST:
            return CudaGpu(index, kernels)
    except RuntimeError as error:
        problem = f"cannot be started ({first_line(error)}). Check that the driver is new enough for torch"
    else:
        if capability:
            problem = f"has compute capability {capability[0]}.{capability[1]}. Use a GPU with 8.0 or more"
        else:
            problem = f"does not exist: torch sees {count} GPU(s). Check CUDA_VISIBLE_DEVICES"
    raise UnavailableError(f"The device {device!r} {problem}, or pass device='cpu'.", device=device)
