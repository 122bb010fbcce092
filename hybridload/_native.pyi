from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

_Bytes = NDArray[np.uint8]
_Floats = NDArray[np.float32]

def instruction_sets() -> list[str]: ...
def strings_size(data: _Bytes, count: int, /) -> int | None: ...
def strings(data: _Bytes, count: int, /) -> list[str]: ...
def sample(logits: _Floats, temperature: float, top_k: int, top_p: float, min_p: float, uniform: float, /) -> int: ...

class Kernels:
    @staticmethod
    def named(instruction_set: str, /) -> Kernels: ...
    def matrix(
        self, type: str, data: _Bytes, stored_columns: int, first: int, step: int, rows: int, transposed: bool = False
    ) -> Matrix: ...
    def quantize(self, type: str, values: _Floats, output: _Bytes) -> None: ...

class Matrix:
    @property
    def rows(self) -> int: ...
    @property
    def columns(self) -> int: ...
    def set_scales(self, scales: _Bytes, exponents: bool, block_rows: int, block_columns: int, /) -> None: ...
    def set_bias(self, bias: _Floats, /) -> None: ...
    def dequantize(self, output: _Floats) -> None: ...

class Machine:
    def __init__(self, kernels: Kernels, threads: int, /) -> None: ...
    def copy(self, destination: _Bytes, source: _Bytes) -> None: ...

class Slot:
    def __init__(self, offset: int, heads: int, width: int, step: int, /) -> None: ...

class Activation(Enum):
    silu = 0
    gelu_tanh = 1
    clamped_swiglu = 2
    sigmoid = 3

class Gating:
    def __init__(self, activation: Activation, alpha: float, limit: float, /) -> None: ...

class Router:
    def __init__(
        self,
        chosen: int,
        sigmoid: bool,
        renormalize: bool,
        scale: float,
        groups: int,
        groups_chosen: int,
        group_votes: int,
        bias: Sequence[float],
        /,
    ) -> None: ...

class ReadError(Exception): ...

class ExpertCache:
    def __init__(self, slots: int, slot_bytes: int, /) -> None: ...
    def add_file(self, path: bytes, device: int, inode: int, /) -> int: ...
    def add_bank(self, experts: Sequence[Sequence[tuple[int, int, int, int]]], /) -> int: ...
    def request(self, bank: int, experts: Sequence[int], is_use: bool, /) -> None: ...
    def next(self) -> list[tuple[int, list[int]]]: ...
    def view(self, address: int, size: int, /) -> _Bytes: ...
    def counts(self) -> list[int]: ...

class Program:
    def embed(self, table: Matrix, scale: float, output: Slot, /) -> None: ...
    def normalize(self, input: Slot, weight: Sequence[float], epsilon: float, output: Slot, /) -> None: ...
    def add(self, target: Slot, source: Slot, scale: float, /) -> None: ...
    def gate(self, target: Slot, gates: Slot, activation: Activation, /) -> None: ...
    def gather(self, offsets: Sequence[int], output: Slot, /) -> None: ...
    def angles(self, frequencies: Sequence[float], scale: float, output: Slot, /) -> None: ...
    def rotate(self, target: Slot, angles: Slot, interleaved: bool, /) -> None: ...
    def keep_wanted(self) -> None: ...
    def linear(self, projections: Sequence[tuple[Matrix, Slot, Slot | None]], /) -> None: ...
    def attend(
        self,
        kernels: Kernels,
        queries: Slot,
        keys: Slot,
        values: Slot | None,
        output: Slot,
        type: str,
        cache: int,
        scale: float,
        window: int,
        sinks: Sequence[float],
    ) -> None: ...
    def delta_net(
        self,
        mixed: Slot,
        rates: Slot,
        decays: Slot,
        output: Slot,
        key_heads: int,
        key_width: int,
        state: int,
        convolution: Sequence[float],
        decay_scales: Sequence[float],
        decay_biases: Sequence[float],
        /,
    ) -> None: ...
    def route(self, scores: Slot, router: Router, choices: Slot, /) -> None: ...
    def mix_experts(
        self,
        input: Slot,
        experts: Sequence[tuple[Matrix, Matrix, Matrix]],
        gating: Gating,
        choices: Slot | None,
        output: Slot,
        cache: ExpertCache,
        bank: int,
    ) -> None: ...
    def run(
        self,
        machine: Machine,
        activations: _Floats,
        output: _Floats,
        token_ids: NDArray[np.int32] | None,
        position: int,
        state: Sequence[_Bytes],
    ) -> None: ...

class Function:
    def __init__(
        self,
        program: Program,
        matrices: object,
        machine: Machine,
        input: Slot,
        output: Slot,
        choices: Slot | None,
        stride: int,
        chunk: int,
        /,
    ) -> None: ...
    def run(self, input: object, choices: object = None) -> object | None:
        """Takes and returns DLPack capsules. The result has the input's shape, but for its width.

        It is None unless the input is contiguous float32 on the host, and of the right width.
        """
