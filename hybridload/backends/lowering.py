"""Turns the records of operations without a matrix into `_native.Operation`s, which every device's program takes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybridload import _native
from hybridload.backends.kv_cache import StateLayout
from hybridload.checkpoint.parts import Parts
from hybridload.program.operations import Operation, Taps, Vector
from hybridload.program.settings import BlockRule, Gating
from hybridload.program.slots import Slot
from hybridload.schema.rope import Rope
from hybridload.schema.states import KvState, RecurrentState, State
from hybridload.utils import Floats

_ENUMS = {"function": _native.MathFunction, "scoring": _native.Scoring}  # by the name of a record's field


def native(slot: Slot) -> _native.Slot:
    """Returns a slot as C++ takes it."""
    return _native.Slot(slot.offset, slot.heads, slot.width, slot.step)


def optional(slot: Slot | None) -> _native.Slot | None:
    """Returns a slot that may be absent as C++ takes it."""
    return native(slot) if slot else None


def native_gating(gating: Gating) -> _native.Gating:
    """Returns an activation function as C++ takes it."""
    return _native.Gating(_native.Activation[gating.activation], gating.alpha, gating.limit, gating.gated)


def gather(x: Slot, columns: NDArray[np.integer[Any]], output: Slot) -> _native.Operation:
    """Returns an operation that copies those columns of x, for a matrix that is stored out of order."""
    return _native.Operation.Gather(native(x), columns.astype(np.int32), native(output))


def _native_state(number: int, state: State, layout: StateLayout) -> _native.State:
    if isinstance(state, RecurrentState):
        return _native.State(number)
    return _native.State(number, layout.kv_type, layout.ring(state), state.window, state.ratio)


class Lowering:
    """Converts records for C++, with one model's small weights and its layout of states. It knows no operation."""

    def __init__(self, parts: Parts, layout: StateLayout | None) -> None:
        self._parts, self._context = parts, layout.context if layout else 0
        self.states = {each: _native_state(i, each, layout) for i, each in enumerate(layout.states)} if layout else {}

    def operation(self, record: Operation) -> _native.Operation:
        """Returns the C++ operation that has the record's name, made from the record's fields and checked."""
        make = getattr(_native.Operation, type(record).__name__)
        operation: _native.Operation = make(**{name: self._field(name, value) for name, value in vars(record).items()})
        return operation

    def _field(self, name: str, value: object) -> object:
        match value:
            case Slot():
                return native(value)
            case Vector():
                return self._vector(value)
            case Taps():
                return self._taps(value)
            case tuple():
                return np.array(value, np.float32)
            case Rope():
                logarithms = self._parts.vector(value.learned) if value.learned else 0
                return np.array(value.frequencies_for(self._context)) * np.exp(logarithms, dtype=np.float64)
            case KvState() | RecurrentState():
                return self.states[value]
            case Gating():
                return native_gating(value)
            case BlockRule():
                return _native.BlockRule(**vars(value))
            case str():
                return _ENUMS[name][value]
        return value

    def _vector(self, vector: Vector) -> Floats:
        values = self._parts.vector(vector.name)
        values = values if vector.items is None else values[vector.items]
        values = np.exp(values) if vector.exponential else values
        return (values * np.float32(vector.factor) + np.float32(vector.offset)) * np.float32(vector.scale)

    def _taps(self, taps: Taps) -> Floats:
        """Returns [taps, channels], flattened."""
        stored = self._parts.view(taps.name).values().T
        dilated = np.zeros(((len(stored) - 1) * taps.dilation + 1, stored.shape[1]), np.float32)
        dilated[:: taps.dilation] = stored
        return dilated.ravel()
