"""The working memory that a program needs on each device.

This module finds the shapes in a program. The C++ that allocates the buffers turns them into bytes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hybridload import _native
from hybridload.backends.kv_cache import pages_for
from hybridload.backends.layout import aligned
from hybridload.program import operations as ops
from hybridload.program.operations import Operation, Program
from hybridload.program.slots import Row, Slot
from hybridload.schema.rope import Rope
from hybridload.utils import kernels

CHUNK = 512  # tokens in one pass; at this many, unpacking weights is a small part of multiplying them
TOWER_CHUNK = 1024  # patches that a vision tower takes at once on the CPU, in all but its attention
LOGIT_ROWS = 64  # in one pass, unless a caller keeps them all
GPU_EXPERTS_CHUNKS = (2048, 1024)  # for an MoE on a GPU, as each pass may bring every expert across the bus
PREFILL_TOKENS = (32768, 16384, 8192)  # of a prompt that go through one layer before the next, if experts are missing
_DISK_PAGE = 4096


@dataclass(frozen=True, kw_only=True)
class GpuSizes:
    """What a GPU allocates: one block that stays, and a pool that experts and scratch space share."""

    reserved: int  # bytes for dense weights, states and tables
    pool: int
    scratch: int  # of the pool, what a prompt may take
    carried: int = 0  # the first bytes of that, where a long prompt's hidden states wait between two layers
    slot_bytes: int = 0
    slots: int = 0
    experts: int = 0  # of the GPU's layers
    exclusive: int = 0  # how many of those RAM keeps no copy of
    chunk: int

    @property
    def lasting_slots(self) -> int:
        """The slots that no prompt borrows."""
        return min(self.slots, (self.pool - self.scratch) // max(self.slot_bytes, 1))

    @property
    def keeps_all(self) -> bool:
        """Whether every expert stays on the GPU for good."""
        return self.lasting_slots == self.experts


def _product_inputs(operation: Operation) -> list[tuple[int, int]]:
    """The heads and the width of each value that is rounded for a product."""
    match operation:
        case ops.Attend(queries=x) | ops.Select(queries=x) | ops.SelectBlocks(queries=x):
            return [(x.heads, x.width)]
        case ops.AttendBidirectional(queries=queries, keys=keys, values=values):
            return [(queries.heads + 2 * keys.heads, max(keys.width, values.width))]
        case ops.Linear(x=x, weights=weights):
            inputs = [(x.heads, x.width)]
        case ops.BatchedLinear(x=x, weight=weight) | ops.Logits(x=x, weight=weight):
            inputs, weights = [(x.heads, x.width)], (weight,)
        case ops.Mlp(x=x, weights=weights):
            inputs = [(1, x.width), (1, operation.width)]
        case ops.StartExperts(x=x, weights=weights):
            inputs = [(1, x.width), (operation.choices.width, operation.width)]
        case _:
            return []
    return inputs + [(each.lora.low_rank.heads, each.rank) for each in weights if each.lora]


def _selection_scores(operation: Operation, context: int) -> int:
    """The scores that an indexer holds at once for one token."""
    match operation:
        case ops.Select():
            return context // operation.state.ratio + 1
        case ops.SelectBlocks():  # a row for each query head, and one for each choice's scores
            return (context // operation.state.ratio + 1) * (operation.queries.heads + operation.selection.heads)
    return 0


def _machine_buffers(op: Operation, chunk: int, context: int) -> Iterator[Sequence[int]]:
    match op:
        case ops.Mlp() | ops.StartExperts():
            choices = op.choices.width if isinstance(op, ops.StartExperts) else 1
            ranks = [op.weights[index].rank for index in (0, -2, -1)]  # without a gate, up stands in for it
            keeps_floats = bool(op.activated or any(ranks))
            outer = max(op.x.width, op.output.width)
            yield _native.feed_forward_scratch(kernels(), chunk, choices, outer, op.width, ranks, keeps_floats)
        case ops.Attend():
            yield _native.attention_scratch(kernels(), op.keys.width, op.output.width)
        case ops.AttendBidirectional():
            yield _native.bidirectional_scratch(max(chunk, context), op.keys.width, op.values.width)
        case ops.Select() | ops.SelectBlocks():
            yield _native.selection_scratch(kernels(), op.keys.width, _selection_scores(op, context))
        case _:
            yield from (_native.product_scratch(kernels(), chunk, *shape) for shape in _product_inputs(op))


def machine_scratch_bytes(operations: Sequence[Operation], threads: int, chunk: int, context: int) -> int:
    """The most that the buffers of a `_native.Machine` grow to, while it runs those operations."""
    buffers = [sizes for each in operations for sizes in _machine_buffers(each, chunk, context)]
    *shared, per_thread = map(max, zip(*buffers)) if buffers else [0]
    return sum(shared) + threads * per_thread


def cpu_pass_bytes(program: Program, chunk: int, *, reorders: bool = True) -> int:
    """The arrays of one program's pass on the CPU: its activations, logits and any sums for an importance matrix.

    If it `reorders`, a matrix may have its rows or columns in another order, and a product needs room for that.
    """
    linears = (each for each in program.operations if reorders and isinstance(each, ops.Linear))
    as_stored = max((each.x.size + sum(output.size for output in each.outputs) for each in linears), default=0)
    sums = sum(each.sums.nbytes for each in program.operations if isinstance(each, ops.SumSquares))
    return 4 * (chunk * (program.row_width + as_stored) + LOGIT_ROWS * program.vocabulary) + sums


def head_rows(pooled_rows: int) -> int:
    """The rows in one pass of a tower's projector, each of which is made of that many patches."""
    return max(1, min(CHUNK, TOWER_CHUNK // pooled_rows))


def expert_slot_bytes(expert: int, tensors: int) -> int:
    """The RAM in which an expert from disk is cached. The direct read of each tensor starts and ends on a page."""
    return expert + (2 * tensors + 1) * _DISK_PAGE


def gpu_temporaries(operation: Operation, row: Row) -> list[Slot]:
    """The values that stay inside an operation on the CPU, but lie between two kernels on a GPU."""
    match operation:
        case ops.Linear():  # the input, in the order of the stored columns
            return [row.allocate(1, operation.x.width)]
        case ops.Mlp():  # gates and ups
            return [row.allocate(1, width) for width in (operation.width, operation.width)]
        case ops.StartExperts():  # and each expert's result
            widths = operation.width, operation.width, operation.x.width
            return [row.allocate(operation.choices.width, width) for width in widths]
    return []


def _row_after(start: int, operations: list[Operation]) -> int:
    rows = [Row(start) for _ in operations]
    for operation, row in zip(operations, rows):
        gpu_temporaries(operation, row)
    return max((row.width for row in rows), default=start)


def gpu_temporaries_start(program: Program) -> int:
    """Where in a row the other operations' temporaries start: after the experts', as those run beside them."""
    return _row_after(program.row_width, [*program.experts])


def gpu_scratch(program: Program, sequences: int = 0, context: int = 0) -> _native.GpuScratch:
    """The layout of a pass's scratch space on a GPU, which gives its size for any number of tokens."""

    def padded(width: int) -> int:
        return width + -width % _native.GPU_INPUT_PADDING

    inputs = [shape for each in program.operations for shape in _product_inputs(each)]
    attended = [each.output for each in program.operations if isinstance(each, ops.Attend | ops.AttendBidirectional)]
    others = [each for each in program.operations if not isinstance(each, ops.StartExperts)]
    return _native.GpuScratch(
        row_floats=_row_after(gpu_temporaries_start(program), [*others]),
        input_values=max((heads * padded(width) for heads, width in inputs), default=0),
        input_heads=max((heads for heads, _ in inputs), default=0),
        partial_floats=max((each.heads * _native.gpu_partial_floats(each.width) for each in attended), default=0),
        top_k=max((each.choices.width for each in program.experts), default=0),
        experts=max((each.count for each in program.experts), default=0),
        vocabulary=program.vocabulary,
        page_entries=sequences * pages_for(context),
        index_entries=max(_selection_scores(each, context) for each in program.operations),
    )


def _constant_bytes(operation: Operation) -> Iterator[int]:
    """Of each array that lowering makes of a record's fields, beyond what the model's weights count."""
    for value in vars(operation).values():
        match value:
            case (float() | int(), *_):
                yield 4 * len(value)
            case Rope():
                yield 8 * len(value.frequencies)
            case ops.Vector():  # it may be a piece of a part, which is aligned on its own
                yield 1
            case ops.Taps() if isinstance(operation, ops.Convolve) and value.dilation > 1:
                yield 4 * operation.state.floats


def gpu_constant_bytes(program: Program) -> int:
    """What a program keeps on a GPU beside its weights: constants, its latest logits, and its experts' addresses."""
    constants = sum(aligned(size) for each in program.operations for size in _constant_bytes(each))
    return constants + _native.gpu_kept_bytes(program.vocabulary, sum(each.count for each in program.experts))
