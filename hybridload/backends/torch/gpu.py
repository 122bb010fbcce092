"""Where tensors live, and all that the back end asks of a GPU. Real ones are in `cuda`; the tests emulate one."""

import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from hybridload import system
from hybridload.errors import HybridLoadError, UnavailableError

log = logging.getLogger(__name__)

Step = Callable[[], None]


@contextlib.contextmanager
def ordinary_tensors() -> Iterator[None]:
    """The caller's thread may be training something, or making inference tensors, which later calls cannot write."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Place:
    """The host."""

    device = torch.device("cpu")

    def reserve(self, size: int) -> Tensor:
        """Zeroed bytes, which the host commits only as they are written."""
        return torch.from_numpy(system.reserve(size))

    def from_host(self, tensor: Tensor) -> Tensor:
        return tensor

    def to_host(self, tensor: Tensor) -> Tensor:
        return tensor


HOST = Place()


class Event(Protocol):
    def synchronize(self) -> None:
        """Blocks the host until its stream has come this far."""


class Capture(Protocol):
    """Records the compute stream's work, without doing it, as graphs that share their memory."""

    def begin(self) -> None: ...

    def end(self) -> Step:
        """Returns what launches the work since `begin`."""


class Gpu(Place, ABC):
    """Has two streams. Everything but `send` is queued on the one that computes."""

    name: str

    def __init__(self) -> None:
        self._has_warned = False

    @abstractmethod
    def free_memory(self) -> int: ...

    @abstractmethod
    def give_back(self) -> None:
        """Leaves the memory of dead tensors to other processes."""

    @abstractmethod
    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor: ...

    @abstractmethod
    def pin(self, size: int) -> Tensor:
        """Page-locked bytes on the host."""

    @abstractmethod
    def launch(self, kernel: str, *arguments: Any) -> None:
        """Calls a function of `hybridload._cuda`, with addresses for the tensors."""

    @abstractmethod
    def copy(self, destination: Tensor, source: Tensor) -> None:
        """Queues a copy to or from the host. Only a source that is not pinned may change before it is done."""

    @abstractmethod
    def send(self, destination: Tensor, source: Tensor, after: Event | None) -> Event:
        """Queues a copy from the host on the second stream."""

    @abstractmethod
    def mark(self) -> Event:
        """The end of the work that has been queued so far."""

    @abstractmethod
    def wait(self, event: Event) -> None:
        """Holds back the work that is queued from now on, but not the host."""

    @abstractmethod
    def capturing(self) -> contextlib.AbstractContextManager[Capture]: ...

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        try:
            with ordinary_tensors():
                yield
        except HybridLoadError:
            raise
        except RuntimeError as error:  # torch's and our launchers' alike
            message = f"{self.name} failed while the model was loading ({first_line(error)})."
            raise UnavailableError(f"{message} Pass a smaller `vram`, or device='cpu'.", device=self.name) from None

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.empty(*shape, dtype=dtype).zero_()

    def reserve(self, size: int) -> Tensor:
        return self.zeros(size, dtype=torch.uint8)

    def from_host(self, tensor: Tensor) -> Tensor:
        result = self.empty(*tensor.shape, dtype=tensor.dtype)
        self.copy(result, tensor.contiguous())
        return result

    def to_host(self, tensor: Tensor) -> Tensor:
        result = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        self.copy(result, tensor.contiguous())
        self.mark().synchronize()
        return result

    def host_buffer(self, size: int) -> Tensor:
        """Bytes for copies to pass through; pinned, if the system allows it."""
        try:
            return self.pin(size)
        except RuntimeError as error:
            self.warn("Memory cannot be pinned, so copies to the GPU are slower", error)
            return HOST.reserve(size)

    def warn(self, consequence: str, error: Exception) -> None:
        """Only the first setback is a warning: the others tend to have the same cause."""
        level, self._has_warned = logging.INFO if self._has_warned else logging.WARNING, True
        log.log(level, "%s (%s).", consequence, first_line(error))


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
