"""Chooses the native kernels for this CPU."""

import os

from hybridload import _native
from hybridload.errors import UnavailableError


def instruction_set() -> str:
    available = _native.instruction_sets()
    chosen = os.environ.get("HYBRIDLOAD_ISA") or available[0]
    if chosen not in available:
        raise UnavailableError(
            f"HYBRIDLOAD_ISA is {chosen!r}, which this CPU lacks. Unset it, or choose from: {', '.join(available)}.",
            available=available,
        )
    return chosen


def kernels() -> _native.Kernels:
    return _native.Kernels.named(instruction_set())
