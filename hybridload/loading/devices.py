"""Opens the GPUs that a model may use. One that fails is left out, unless the user named it."""

import logging
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar

from hybridload import system
from hybridload.backends.gpu import Gpu, gpu_names, is_emulated, open_gpu
from hybridload.backends.resources import RESOURCES
from hybridload.errors import BudgetError, UnavailableError
from hybridload.options import LoadOptions

log = logging.getLogger(__name__)

Started = TypeVar("Started")


def wanted_device(options: LoadOptions) -> str:
    """Returns "cpu", "auto", or GPUs that the user named and that must work. A `vram` of 0 turns "auto" into "cpu"."""
    no_vram = options.vram is not None and not any(options.vram_sizes)
    return "cpu" if options.device == "auto" and no_vram else options.device


def named_gpus(options: LoadOptions) -> list[str]:
    """Returns the name of each GPU in a `device` that begins with "cuda"."""
    return [f"cuda:{number}" for number in options.gpu_numbers] or ["cuda"]


def choose_gpus(options: LoadOptions) -> list[Gpu]:
    """Opens the GPUs that the user named, or all that work, among which the plan then chooses."""
    if (device := wanted_device(options)) != "auto":
        return [] if device == "cpu" else [open_gpu(name) for name in named_gpus(options)]
    if not (is_emulated() or system.has_nvidia_driver()):
        if options.vram:
            log.warning("`vram` is not used, as there is no GPU.")
        return []
    if system.GPU_OBSTACLE:
        _warn_of_obstacle()
        return []
    try:
        names = gpu_names()
    except UnavailableError as error:
        _warn_of_fallback(error)
        return []
    if names != ["cuda"]:
        options.check_vram_for(len(names), "CUDA sees")
        names = [name for name in names if options.vram_of(name) != 0]
    return _open_working(names)


@cache  # once in a process, however many models it plans
def _warn_of_obstacle() -> None:
    log.warning("Running on the CPU. %s", system.GPU_OBSTACLE)


def _open_working(names: Sequence[str]) -> list[Gpu]:
    gpus = []
    for name in names:
        try:
            gpus.append(open_gpu(name))
        except UnavailableError as error:
            _warn_of_fallback(error, name if gpus or name != names[-1] else None)
    return gpus


def start_or_fall_back(gpus: Sequence[Gpu], options: LoadOptions, start: Callable[[Sequence[Gpu]], Started]) -> Started:
    """Calls `start` with the GPUs. If one fails that the user did not name, it is called again without that one."""
    with RESOURCES.turn_to_load():
        while gpus:
            try:
                return start(gpus)
            except BaseException as error:
                for gpu in gpus:
                    gpu.close()
                if wanted_device(options) != "auto" or not _is_a_gpus_fault(error, options):
                    raise
                names, faulty = [gpu.name for gpu in gpus], vars(error).get("device")
                others = [name for name in names if name != faulty] if faulty in names else []
                _warn_of_fallback(error, faulty if others else None)
            gpus = _open_working(others)
        return start([])


def _is_a_gpus_fault(error: BaseException, options: LoadOptions) -> bool:
    """A budget that the user set, or one that the CPU would not meet either, is no reason to fall back."""
    if "machine" in vars(error):  # another one of a cluster
        return False
    if isinstance(error, BudgetError):
        return options.vram is None and vars(error).get("option") == "vram"
    return isinstance(error, UnavailableError)


def _warn_of_fallback(error: BaseException, left_out: str | None = None) -> None:
    """Without a GPU to leave out, no other is left."""
    outcome = f"{left_out} is left out" if left_out else "Running on the CPU"
    log.warning("%s. %s", outcome, str(error))  # a record would keep the error, and its frames
