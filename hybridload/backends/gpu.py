"""Opens a GPU, and explains its failures."""

import contextlib
import importlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from hybridload import _native, system
from hybridload.backends.page_layout import erase_on_gpu
from hybridload.backends.scratch import GpuSizes
from hybridload.errors import DeviceLostError, PassInterruptedError, UnavailableError
from hybridload.utils import Bytes
from hybridload.views import View

if TYPE_CHECKING:
    from hybridload import _cuda

log = logging.getLogger(__name__)

_OLDEST = 80  # compute capability 8.0
# VRAM that a plan leaves free, as kernels, graphs and page tables come after it. A desktop's needs change, and WSL
# spills to RAM without an error.
_MARGIN, _MARGIN_BESIDE_A_DESKTOP = 2**29, 2**30


def _emulated_cards() -> list[str]:
    """Returns the profiles that HYBRIDLOAD_GPU names, as in "emulator:3060,3060"."""
    wish = os.environ.get("HYBRIDLOAD_GPU", "")
    kind, _, profiles = wish.partition(":")
    if wish and kind != "emulator":
        raise UnavailableError(f"HYBRIDLOAD_GPU is {wish!r}. Unset it, or set it to 'emulator'.", device="cuda")
    return (profiles or "plain").split(",") if wish else []


def is_emulated() -> bool:
    """Returns whether HYBRIDLOAD_GPU asks for the emulator, which runs the CUDA kernels on the CPU."""
    return bool(_emulated_cards())


class Gpu:
    """One model's hold on a GPU. Closing it returns all of its memory."""

    def __init__(self, extension: Any, index: int) -> None:
        self.extension, self.index, self.name = extension, index, f"cuda:{index}"
        self.is_emulated = hasattr(extension, "controls")
        self.card: _cuda.CardInfo = extension.card(index)
        self.margin = _MARGIN_BESIDE_A_DESKTOP if self.card.has_watchdog else _MARGIN
        self.chunk = self.scratch_bytes = 0  # the most that a pass may take
        self.slot_bytes = self.carried_bytes = 0
        self.uploads: dict[View, _cuda.Matrices] = {}  # so that programs with the same weights share them
        self._has_warned = False

    @cached_property
    def native(self) -> "_cuda.Gpu":
        """Starts the card up at its first use, as CUDA's context then takes VRAM until the process ends."""
        native: _cuda.Gpu = self.extension.Gpu(self.index)
        return native

    @property
    def _is_started(self) -> bool:
        return "native" in vars(self)

    def reserve(self, machine: _native.Machine, sizes: GpuSizes) -> int:
        """Allocates the planned memory, and returns the pool's number of slots, which shrinks if VRAM is short."""
        self.chunk, self.scratch_bytes, self.slot_bytes = sizes.chunk, sizes.scratch, sizes.slot_bytes
        self.carried_bytes = sizes.carried
        self.native.reserve(machine, sizes.reserved)
        slots = sizes.slots
        while True:
            size = max(sizes.scratch, sizes.pool - (sizes.slots - slots) * sizes.slot_bytes)
            try:
                self.native.make_pool(
                    size=size, slot_bytes=sizes.slot_bytes, slots=slots, experts=sizes.experts, most_tokens=sizes.chunk
                )
                break
            except self.extension.OutOfMemory:
                if size == sizes.scratch or not slots:
                    raise
                slots = slots * 3 // 4
        if slots < sizes.slots:
            self.warn(f"The GPU has less free memory than it had, so it keeps fewer experts: {slots} of {sizes.slots}.")
        return slots

    def allocate(self, size: int) -> "GpuBuffer":
        """Returns a part of the reserved memory."""
        return GpuBuffer(self, self.native.allocate(size))

    def warn(self, *warnings: str) -> None:
        """Logs the extension's warnings, and these. Later ones are only information, as they tend to share a cause."""
        for warning in (*(self.native.take_warnings() if self._is_started else ()), *warnings):
            log.log(logging.INFO if self._has_warned else logging.WARNING, "%s", warning)
            self._has_warned = True

    @contextlib.contextmanager
    def explaining(self, situation: str, remedy: str) -> Iterator[None]:
        """Turns a CUDA error in the block into one of ours, and logs the warnings that the block has caused."""
        try:
            yield
            self.warn()
        except self.extension.Lost as error:
            remedy = "This process cannot use it again. Restart, or pass device='cpu'."
            raise DeviceLostError(f"{self.name} failed {situation} ({error}). {remedy}", device=self.name) from None
        except self.extension.GpuError as error:
            kind = PassInterruptedError if isinstance(error, self.extension.Interrupted) else UnavailableError
            raise kind(f"{self.name} failed {situation} ({error}). {remedy}", device=self.name) from None

    def loading(self) -> contextlib.AbstractContextManager[None]:
        """Turns a CUDA error in the block into one of ours, with a remedy for a model that is loading."""
        return self.explaining("while the model was loading", "Pass a smaller `vram`, or device='cpu'.")

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Turns a CUDA error in the block into one of ours, with a remedy for a model that is running."""
        return self.explaining("while the model was running", "If it does so again, restart, or pass device='cpu'.")

    def close(self) -> None:
        """Frees all of its VRAM and pinned RAM."""
        self.uploads.clear()
        if self._is_started:
            self.native.close()


@dataclass(frozen=True)
class GpuBuffer:
    """VRAM for one layer's states."""

    gpu: Gpu
    native: "_cuda.Buffer"

    def copy(self, to: int, source: int, size: int) -> None:
        with self.gpu.running():
            self.native.copy(to, source, size)

    def zero(self, start: int, size: int) -> None:
        with self.gpu.running():
            self.native.zero(start, size)

    def read(self, start: int, into: Bytes) -> None:
        with self.gpu.running():
            self.native.read(start, into)

    def write(self, start: int, data: Bytes) -> None:
        with self.gpu.running():
            self.native.write(start, data)

    erase = staticmethod(erase_on_gpu)


def load_extension(device: str) -> Any:
    """Imports the CUDA extension or its emulator, or says why `device` cannot be used."""
    if is_emulated():
        name, lacking, remedy = "_cuda_emulator", "the emulator", "Build it in place: pip install --editable ."
    elif system.GPU_OBSTACLE:
        raise UnavailableError(system.GPU_OBSTACLE, device=device)
    elif system.has_nvidia_driver():
        name, lacking = "_cuda", "its GPU back end"
        remedy = "Install it again, now that there is a driver: HYBRIDLOAD_CUDA=1 pip install ."
    else:
        message = "There is no NVIDIA driver here, so no GPU can be used. Pass device='cpu'."
        raise UnavailableError(message, device=device)
    try:
        extension = importlib.import_module(f"hybridload.{name}")
    except ImportError as error:
        raise UnavailableError(f"hybridload was built without {lacking} ({error}). {remedy}", device=device) from None
    if profiles := _emulated_cards():
        try:
            extension.Controls.plug_in(profiles)
        except ValueError as error:
            message = f"HYBRIDLOAD_GPU is wrong: {error}. Name h100, 3060 or wsl, as in 'emulator:3060,3060'."
            raise UnavailableError(message, device=device) from None
    return extension


def gpu_names() -> list[str]:
    """Returns the names of all GPUs, the thread's current one first. If there is none, `open_gpu` will say why."""
    extension = load_extension("cuda")
    with contextlib.suppress(extension.GpuError):
        if count := extension.device_count():
            return [f"cuda:{index}" for index in dict.fromkeys([extension.current_device(), *range(count)])]
    return ["cuda"]


def open_gpu(device: str) -> Gpu:
    """Opens the GPU "cuda" or "cuda:N", or says why it cannot be used."""
    extension = load_extension(device)
    try:
        count = extension.device_count()
        index = int(device.partition(":")[2] or (extension.current_device() if count else 0))
        if index >= count:
            problem = f"does not exist: CUDA sees {count} GPU(s). Check CUDA_VISIBLE_DEVICES"
        elif (capability := extension.card(index).capability) < _OLDEST:
            problem = f"has compute capability {capability / 10}. Use a GPU with {_OLDEST / 10} or more"
        else:
            return Gpu(extension, index)
    except extension.GpuError as error:
        problem = f"cannot be started ({error}). Update the driver (a build with CUDA 13 needs 580 or later)"
    raise UnavailableError(f"The device {device!r} {problem}, or pass device='cpu'.", device=device)
