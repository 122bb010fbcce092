# Written by tools/stubs.py from the bindings in csrc/.
# ruff: noqa
# fmt: off
# mypy: disable-error-code="type-arg"
from collections.abc import Sequence
import enum
import os
from pathlib import Path
from typing import Annotated

import numpy
from numpy.typing import NDArray


class ForkError(RuntimeError):
    pass

class ReadError(Exception):
    path: Path
    reason: str

def file_status(path: str | os.PathLike) -> tuple[int, int, int, int, int] | None:
    """
    Device, inode, size, mtime and ctime, as a WeightFile sees them; None for no file.
    """

def reserve(size: int) -> NDArray[numpy.uint8]:
    """
    Zeroed memory that takes RAM only as it is written, and can be freed page by page.
    """

class WeightFile:
    def __init__(self, arg: str | os.PathLike, /) -> None: ...

    @property
    def size(self) -> int: ...

    @property
    def device(self) -> int: ...

    @property
    def inode(self) -> int: ...

    def bytes(self) -> NDArray[numpy.uint8]: ...

    def version(self) -> list[int] | None:
        """
        Inode, size, mtime, ctime and a hash of a few pages; None once it has been touched.
        """

    def madvise(self, arg0: int, arg1: int, arg2: int, /) -> None: ...

    def sample(self, arg: Sequence[int], /) -> None: ...

class FileGroup:
    def __init__(self, arg: tuple, /) -> None: ...

    def check(self, since: int | None = ...) -> int: ...

def strings_size(arg0: NDArray[numpy.uint8], arg1: int, /) -> int | None: ...

def strings(arg0: NDArray[numpy.uint8], arg1: int, /) -> list: ...

class ScaleType(enum.Enum):
    F32 = 0

    F16 = 1

    BF16 = 2

    F8_E4M3 = 3

    F8_E8M0 = 4

class ZeroPacking(enum.Enum):
    in_order = 0

    awq = 1

    gptq = 2

    gptqmodel = 3

class ColumnPacking(enum.Enum):
    GPTQ = 0

    AWQ = 1

class ColumnMajor:
    def __init__(self, arg0: ColumnPacking, arg1: int, arg2: int, /) -> None: ...

    def repack(self, stored: NDArray[numpy.uint8], first: int, output: NDArray[numpy.uint8]) -> None: ...

def instruction_sets() -> list[str]: ...

class Kernels:
    @staticmethod
    def automatic() -> Kernels: ...

    @staticmethod
    def emulated_amx() -> Kernels: ...

    @staticmethod
    def named(arg: str, /) -> Kernels: ...

    def matrix(self, type: str, data: NDArray[numpy.uint8], stored_columns: int, first: int, step: int, rows: int, transposed: bool = ..., skipped_rows: int = ...) -> Matrix:
        """A view of packed rows. `data` starts after the `skipped_rows`."""

    def quantize(self, type: str, values: NDArray[numpy.float32], output: NDArray[numpy.uint8]) -> None: ...

class MatrixView:
    @property
    def rows(self) -> int: ...

    @property
    def columns(self) -> int: ...

    @property
    def may_round(self) -> bool: ...

    @may_round.setter
    def may_round(self, arg: bool, /) -> None: ...

class Matrix(MatrixView):
    def set_scales(self, scales: NDArray[numpy.uint8], type: ScaleType, block_rows: int, block_columns: int, *, column_major: bool, factor: float, zeros: NDArray[numpy.uint8] | None, zero_packing: ZeroPacking, groups: NDArray[numpy.uint8] | None) -> None: ...

    def read_scales(self, scales: NDArray[numpy.float32], zeros: NDArray[numpy.uint8]) -> None:
        """Fills both, which are [rows, blocks]. The factor is left out."""

    @property
    def interleaved_bytes(self) -> int: ...

    def interleaved(self, output: NDArray[numpy.uint8]) -> Matrix:
        """
        Writes an interleaved copy to `output`, and returns the matrix that multiplies from it.
        """

    def copy_to(self, copies: WeightCopies, *, frees_rows: bool = ...) -> bool:
        """
        Has later programs multiply from a copy, as far as it is written. False without room.
        """

    def move_to(self, arg: WeightCopies, /) -> None:
        """
        Writes a copy now, if there is room. The matrix can then only be multiplied.
        """

    def set_bias(self, arg: NDArray[numpy.float32], /) -> None: ...

    def dequantize(self, output: NDArray[numpy.float32]) -> None: ...

PAGE: int = ...

GROUP: int = ...

class HostThreads:
    pass

class Machine(HostThreads):
    def __init__(self, kernels: Kernels, threads: int, nodes: Sequence[tuple[int, Sequence[int], int]] = ...) -> None:
        """Each NUMA node is its id, its CPUs, and its share of the threads."""

    @property
    def numa_nodes(self) -> list[int]: ...

    def spread(self, memory: NDArray[numpy.uint8]) -> None:
        """Gives the NUMA nodes its unwritten pages in turn."""

    def start_trace(self) -> None: ...

    def finish_trace(self) -> list[tuple[float, list[float]]]:
        """
        For each job since `start_trace`: the seconds before it, and those of each task.
        """

    @property
    def scratch_bytes(self) -> int: ...

class Span:
    def __init__(self, sequence: int, position: int, tokens: int, n_logits: int) -> None: ...

INTERLEAVED_ROWS: int = ...

COPY_STEP: int = ...

class WeightCopies:
    def __init__(self, machine: Machine, capacity: int, files: tuple) -> None: ...

    @property
    def remaining(self) -> int: ...

    def write(self, bytes: int, evicts: bool) -> None: ...

    def set_strict(self, node: int, is_strict: bool) -> None: ...

    def forget(self, arg: Machine, /) -> None:
        """Waits for the machine's pass, and then returns to the files."""

def kv_page_bytes(heads: int, key_width: int, value_width: int, ratio: int, quantized: bool) -> int: ...

def product_scratch(kernels: Kernels, tokens: int, heads: int, width: int) -> list[int]: ...

def feed_forward_scratch(kernels: Kernels, tokens: int, choices: int, input_width: int, inner_width: int, ranks: Sequence[int], keeps_floats: bool) -> list[int]: ...

def attention_scratch(kernels: Kernels, key_width: int, value_width: int) -> list[int]: ...

def bidirectional_scratch(tokens: int, key_width: int, value_width: int) -> list[int]: ...

def selection_scratch(kernels: Kernels, key_width: int, scores: int) -> list[int]: ...

def gpu_kept_bytes(vocabulary: int, experts: int) -> int: ...

def gpu_partial_floats(value_width: int) -> int: ...

GPU_FEW_TOKENS: int = ...

GPU_LOGIT_ROWS: int = ...

GPU_ALIGNMENT: int = ...

GPU_INPUT_PADDING: int = ...

GPU_MOST_TOP_K: int = ...

GPU_MOST_EXPERTS: int = ...

GPU_MOST_GROUPS: int = ...

GPU_MOST_CONV_KERNEL: int = ...

GPU_MOST_DELTA_KEY: int = ...

class GpuScratch:
    def __init__(self, *, row_floats: int, input_values: int, input_heads: int, partial_floats: int, top_k: int, experts: int, vocabulary: int, page_entries: int, index_entries: int) -> None: ...

    def size(self, arg: int, /) -> int: ...

    def host_size(self, *, tokens: int, expert_layers: int, hidden: int) -> int: ...

class DecodingRates:
    """Seconds for one expert and one token."""

    def __init__(self, *, fetch: float = ..., on_cpu: float = ..., on_gpu: float = ..., from_ram: float = ...) -> None: ...

    @property
    def fetch(self) -> float: ...

    @property
    def on_cpu(self) -> float: ...

    @property
    def on_gpu(self) -> float: ...

    @property
    def from_ram(self) -> float: ...

    def worth_fetching(self, misses: int, hits: int) -> int: ...

class Extent:
    def __init__(self, file: WeightFile, offset: int, size: int, skipped: int = ..., column_major: ColumnMajor | None = ...) -> None: ...

class ExpertCache:
    def __init__(self, slots: int, slot_bytes: int, streams: bool = ...) -> None: ...

    def add_expert_layer(self, arg: Sequence[Sequence[Sequence[Extent | None]]], /) -> int:
        """
        Takes by expert and matrix the values, scales, zero points and groups. What is left out stays mapped.
        """

    def keep(self, expert_layer: int) -> None: ...

    def remember(self, expert_layer: int, history: NDArray[numpy.float32], top_k: int) -> None: ...

    def worth_reading(self) -> list[list[int]]: ...

    def read(self, expert_layer: int, experts: Sequence[int]) -> None:
        """Only while no pass runs."""

    def memory(self) -> NDArray[numpy.uint8]:
        """A row for each slot."""

    def invalidate(self) -> None: ...

    def counts(self) -> list[int]: ...

class Activation(enum.Enum):
    silu = 0

    gelu = 1

    gelu_tanh = 2

    clamped_swiglu = 3

    sigmoid = 4

    clamped_silu = 5

    relu2 = 6

    silu_then_clamp = 7

    situ = 8

class Scoring(enum.Enum):
    softmax = 0

    sigmoid = 1

    as_given = 2

class MathFunction(enum.Enum):
    sigmoid = 0

    silu = 1

    softplus = 2

    exp = 3

    signed_sqrt = 4

    tanh = 5

class Slot:
    def __init__(self, arg0: int, arg1: int, arg2: int, arg3: int, /) -> None: ...

class Gating:
    def __init__(self, activation: Activation, alpha: float, limit: float, gated: bool = ...) -> None: ...

class State:
    def __init__(self, number: int, kv_type: str = ..., ring: int = ..., window: int = ..., ratio: int = ...) -> None: ...

class BlockRule:
    def __init__(self, *, block: int, kernel: int, stride: int, first_blocks: int, local_blocks: int, top_k: int, coarsening: int, dense_until: int, by_products: bool) -> None: ...

class Operation:
    """An operation without a matrix, which any device's program takes."""

    @staticmethod
    def RmsNorm(x: Slot, weights: NDArray[numpy.float32] | None, epsilon: float, output: Slot) -> Operation: ...

    @staticmethod
    def LayerNorm(x: Slot, weights: NDArray[numpy.float32] | None, biases: NDArray[numpy.float32] | None, epsilon: float, output: Slot) -> Operation: ...

    @staticmethod
    def Add(x: Slot, y: Slot, scale: float) -> Operation: ...

    @staticmethod
    def Gate(x: Slot, gates: Slot, gating: Gating) -> Operation: ...

    @staticmethod
    def KeepLogitRows(x: Slot, output: Slot) -> Operation: ...

    @staticmethod
    def RopeAngles(frequencies: NDArray[numpy.float64] | None, scale: float, delay: int, output: Slot, offsets: Slot | None, axes: NDArray[numpy.float32] | None) -> Operation: ...

    @staticmethod
    def Route(logits: Slot, bias: NDArray[numpy.float32] | None, scoring: Scoring, renormalize: bool, scale: float, groups: int, top_k_groups: int, group_votes: int, choices: Slot) -> Operation: ...

    @staticmethod
    def Copy(x: Slot, output: Slot) -> Operation: ...

    @staticmethod
    def Gather(x: Slot, columns: NDArray[numpy.int32] | None, output: Slot) -> Operation: ...

    @staticmethod
    def ApplyRope(x: Slot, angles: Slot, interleaved: bool) -> Operation: ...

    @staticmethod
    def Affine(x: Slot, scales: NDArray[numpy.float32] | None, shifts: NDArray[numpy.float32] | None) -> Operation: ...

    @staticmethod
    def Map(x: Slot, function: MathFunction) -> Operation: ...

    @staticmethod
    def Multiply(x: Slot, factors: Slot) -> Operation: ...

    @staticmethod
    def Clamp(x: Slot, low: NDArray[numpy.float32] | None, high: NDArray[numpy.float32] | None) -> Operation: ...

    @staticmethod
    def Center(x: Slot) -> Operation: ...

    @staticmethod
    def ApplyTemperature(x: Slot, bases: NDArray[numpy.float32] | None, betas: NDArray[numpy.float32] | None, length: int) -> Operation: ...

    @staticmethod
    def Dot(x: Slot, y: Slot, output: Slot) -> Operation: ...

    @staticmethod
    def ScoreHeads(x: Slot, weights: NDArray[numpy.float32] | None, query: NDArray[numpy.float32] | None, epsilon: float, output: Slot) -> Operation: ...

    @staticmethod
    def MixHeads(x: Slot, weights: Slot, output: Slot) -> Operation: ...

    @staticmethod
    def Softmax(x: Slot) -> Operation: ...

    @staticmethod
    def Sinkhorn(x: Slot, rounds: int, epsilon: float) -> Operation: ...

    @staticmethod
    def WeighChoices(x: Slot, scores: Slot, scale: float) -> Operation: ...

    @staticmethod
    def ScaleChoices(x: Slot, scales: NDArray[numpy.float32] | None) -> Operation: ...

    @staticmethod
    def Attend(queries: Slot, keys: Slot, values: Slot | None, scale: float, state: State, output: Slot, sinks: NDArray[numpy.float32] | None, selection: Slot | None, rule: BlockRule | None, totals: Slot | None, earlier_totals: Slot | None, ahead: Slot | None, stores: bool) -> Operation: ...

    @staticmethod
    def AttendBidirectional(queries: Slot, keys: Slot, values: Slot, scale: float, output: Slot) -> Operation: ...

    @staticmethod
    def Select(queries: Slot, keys: Slot, weights: Slot | None, top_k: int, expands: bool, state: State, selection: Slot, candidates: Slot | None, candidate_block: int, picks_candidates: bool) -> Operation: ...

    @staticmethod
    def CompressKeys(keys: Slot, values: Slot | None, rule: BlockRule, state: State, output: Slot) -> Operation: ...

    @staticmethod
    def SelectBlocks(queries: Slot, keys: Slot, scale: float, rule: BlockRule, state: State, selection: Slot) -> Operation: ...

    @staticmethod
    def Convolve(x: Slot, taps: NDArray[numpy.float32] | None, biases: NDArray[numpy.float32] | None, silu: bool, state: State) -> Operation: ...

    @staticmethod
    def Scan(queries: Slot, keys: Slot, values: Slot, decays: Slot, rates: Slot, corrects: bool, state: State, output: Slot) -> Operation: ...

    @staticmethod
    def Pool(values: Slot, gates: Slot, biases: NDArray[numpy.float32] | None, ratio: int, state: State, output: Slot) -> Operation: ...

    @staticmethod
    def FinishExperts() -> Operation: ...

class HostExperts:
    pass

class Experts(HostExperts):
    def __init__(self, arg0: Machine, arg1: Sequence[tuple[MatrixView, MatrixView, MatrixView]], arg2: Sequence[Sequence[tuple[MatrixView, MatrixView]]], arg3: Gating, arg4: ExpertCache, arg5: int, /) -> None: ...

    def history(self) -> list[float]:
        """How often each expert has been used, with a slow decay."""

class Program:
    def __init__(self) -> None: ...

    def add(self, arg: Operation, /) -> None: ...

    def embed(self, arg0: MatrixView, arg1: float, arg2: Slot, /) -> None: ...

    def linear(self, projections: Sequence[tuple[MatrixView, Slot, Slot | None]], accumulates: bool = ...) -> None: ...

    def sum_squares(self, x: Slot, choices: Slot | None, sums: NDArray[numpy.float32], counts: NDArray[numpy.int64]) -> None: ...

    def embed_ngrams(self, *, shards: Sequence[MatrixView], multipliers: Sequence[int], sizes: Sequence[int], offsets: Sequence[int], token_map: Sequence[int], pad_id: int, end_id: int, state: State, output: Slot) -> None: ...

    def feed_forward(self, x: Slot, matrices: tuple[MatrixView, MatrixView, MatrixView], loras: Sequence[Sequence[tuple[MatrixView, MatrixView]]], gating: Gating, output: Slot, activated: Slot | None) -> None: ...

    def start_experts(self, x: Slot, experts: Experts, choices: Slot, output: Slot, activated: Slot | None) -> None: ...

    def run(self, machine: Machine, activations: NDArray[numpy.float32], spans: Sequence[Span], *, token_ids: NDArray[numpy.int32] | None = ..., states: Sequence[NDArray[numpy.uint8]] = ..., page_tables: NDArray[numpy.int32] | None = ..., logits: NDArray[numpy.float32] | None = ..., steps: tuple[int, int] | None = ...) -> None: ...

    def cut(self) -> int: ...

class Function:
    def __init__(self, arg0: Program, arg1: object, arg2: Machine, arg3: Slot, arg4: Slot, arg5: Slot | None, arg6: int, arg7: int, /) -> None: ...

    def run(self, input: object, choices: object | None = ...) -> object:
        """
        Takes and returns DLPack capsules. The result has the input's shape, but for its width.

        It is None unless the input is contiguous float32 on the host, and of the right width.
        """

NONE_ALLOWED: int = ...

def sample(logits: NDArray[numpy.float32], temperature: float, top_k: int, top_p: float, min_p: float, uniform: float, adjustments: NDArray[numpy.float32] | None = ..., allowed: NDArray[numpy.uint8] | None = ...) -> int:
    """
    Edits the logits and draws a token. A failure is negative, such as NONE_ALLOWED.
    """
