"""Small helpers for the whole package: array types, users' paths and sizes, the CPU kernels, and pausing the GC."""

import contextlib
import gc
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hybridload import _native, system
from hybridload.errors import OptionError, UnavailableError

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Shape = tuple[int, ...]
TokenIds = NDArray[np.intp]
PathLike = str | os.PathLike[str]

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_BLOCK = 256  # tokens that are compared in one go


def user_path(path: PathLike) -> Path:
    """A user's path, with `~` expanded. The system takes it however long it is."""
    return system.long_path(Path(os.path.expanduser(path)))  # noqa: PTH111 - Path.expanduser raises on ~nobody


def parse_size(size: int | str, option: str) -> int:
    """Reads a number of bytes, or "12G", "12GB" or "12GiB", which all mean 12 * 2**30.

    A text such as "16" or "16000" is refused: whoever writes that means gigabytes or megabytes.
    """
    match = re.fullmatch(r"\s*(\d{1,20}(?:\.\d+)?)\s*(?:([KMGT])I?)?(B?)\s*", str(size).upper())
    if not match:
        raise OptionError(f"{option}={size!r} is not a size. Give bytes, or write it like '12G'.", option=option)
    number, prefix = float(match[1]), match[2]
    if isinstance(size, str) and not (prefix or match[3]) and 0 < number < 2**20:
        example = match[1] + ("G" if number < 2048 else "M")
        raise OptionError(f"{option}={size!r} has no unit. Write it like {example!r}.", option=option)
    return int(number * 1024 ** "BKMGT".index(prefix or "B"))


def format_size(size: float) -> str:
    """Writes a number of bytes for people, such as "1.5 GiB"."""
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:.{1 if power else 0}f} {_UNITS[power]}"


def common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """The number of tokens, or characters, with which both sequences begin."""
    size, start = min(len(first), len(second)), 0
    while start < size and first[start : start + _BLOCK] == second[start : start + _BLOCK]:
        start += _BLOCK
    return next((index for index in range(start, size) if first[index] != second[index]), size)


@cache
def _kernels_for(name: str | None) -> _native.Kernels:
    available = _native.instruction_sets()
    if name and name not in available:
        raise UnavailableError(
            f"HYBRIDLOAD_ISA is {name!r}, which this CPU lacks. Unset it, or choose from: {', '.join(available)}.",
            available=available,
        )
    return _native.Kernels.named(name) if name else _native.Kernels.automatic()


def kernels() -> _native.Kernels:
    """The CPU kernels of the best instruction set, or of the one that HYBRIDLOAD_ISA names."""
    return _kernels_for(os.environ.get("HYBRIDLOAD_ISA"))


def instruction_set() -> str:
    """The name of the instruction set that `kernels` uses."""
    return os.environ.get("HYBRIDLOAD_ISA") or _native.instruction_sets()[0]


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Turns the garbage collector off for a block.

    Headers and imports make many objects that all stay. Searching those for cycles would take a third of the time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
