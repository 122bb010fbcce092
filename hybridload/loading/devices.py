"""Chooses the back end and the device. Without a GPU driver, torch is never imported."""

import importlib
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hybridload import system
from hybridload.errors import OptionError, UnavailableError, require_extra
from hybridload.options import LoadOptions
from hybridload.sizes import parse_size

if TYPE_CHECKING:
    from hybridload.backends.torch.gpu import Gpu

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    backend: str
    gpu: "Gpu | None" = None
    insisted: bool = False  # the user named the GPU, so it must work

    @property
    def device(self) -> str:
        return self.gpu.name if self.gpu else "cpu"


def open_gpu(device: str) -> "Gpu":
    if not system.has_nvidia_driver():
        raise UnavailableError(
            "There is no NVIDIA driver here, so no GPU can be used. Pass device='cpu'.", device=device
        )
    require_extra("torch", "The GPU", "torch")
    try:
        kernels = importlib.import_module("hybridload._cuda")
    except ImportError:
        command = 'HYBRIDLOAD_CUDA=1 pip install ".[torch]"'
        message = (
            f"The GPU needs hybridload's CUDA extension. With nvcc installed, run in hybridload's folder: {command}"
        )
        raise UnavailableError(message, device=device) from None
    from hybridload.backends.torch.cuda import cuda_gpu

    return cuda_gpu(device, kernels)


def fall_back(placement: Placement, options: LoadOptions, error: Exception) -> Placement:
    if placement.insisted:
        raise error
    log.warning("Running on the CPU. %s", str(error))  # a record would keep the error, and its tensors
    return Placement("torch" if options.backend == "torch" else "native")


def place(options: LoadOptions) -> Placement:
    insisted = options.device.startswith("cuda")
    if options.backend == "native" and insisted:
        raise OptionError(
            "The native back end runs on the CPU only. Leave `backend` out, or pass 'torch'.", option="backend"
        )
    if options.backend == "torch":
        require_extra("torch", "backend='torch'", "torch")
    on_cpu = Placement("torch" if options.backend == "torch" else "native", insisted=insisted)
    no_vram = options.vram is not None and not parse_size(options.vram, "vram")
    declined = options.device == "cpu" or options.backend == "native" or no_vram
    if not insisted and (declined or not system.has_nvidia_driver()):
        if options.vram and not declined:
            log.warning("`vram` is not used, as there is no GPU.")
        return on_cpu
    try:
        return Placement("torch", open_gpu(options.device if insisted else "cuda"), insisted)
    except UnavailableError as error:
        return fall_back(on_cpu, options, error)
