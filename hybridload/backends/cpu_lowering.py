"""Turns a program into the CPU's kernels, which read the weights where they lie."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hybridload import _native
from hybridload.backends.cpu_weights import CpuWeights, gate_up_down, loras_of, matrix_of
from hybridload.backends.kv_cache import StatePool
from hybridload.backends.layout import Layout, runnable_layout
from hybridload.backends.lowering import Lowering, gather, native, native_gating, optional
from hybridload.checkpoint.parts import Parts
from hybridload.errors import FormatError
from hybridload.program import operations as ops
from hybridload.program.operations import Operation, Program, Weight
from hybridload.program.slots import Row, Slot
from hybridload.utils import Floats
from hybridload.views import View, as_array

_Projection = tuple[_native.Matrix, _native.Slot, _native.Slot | None]  # a matrix, its input and its output
_Products = tuple[list[_Projection], list[_native.Operation]]  # with the gathers that put their results in order


class CpuProgram:
    """A program that is ready to run on the CPU, as `native`, on rows of `row_width` floats."""

    def __init__(self, program: Program, parts: Parts, weights: CpuWeights, states: StatePool[Any] | None) -> None:
        self.native = _native.Program()
        self.matrices: list[_native.Matrix] = []  # the native program points into them
        self._parts, self._weights = parts, weights
        self._is_encoder = program.is_encoder
        self._lowering = Lowering(parts, states.layout if states else None)
        self._row = Row(program.row_width)  # for values in the order in which their weights are stored
        self.cuts = [0]  # the native step at which each segment begins, and then their end
        self.stops: dict[ops.AddFeatures, int] = {}  # and that before which each of these lies
        self.whole_steps: list[tuple[int, int]] = []  # the runs of native steps that need all of a sequence at once
        for operation in program.operations:
            self._lower(operation)
            self._row.used = program.row_width
        self.cuts.append(self.native.cut())
        # An odd number of cache lines, so that the tokens' rows do not compete for the same cache sets.
        self.row_width = self._row.width | Row.LINE

    def _matrix(self, layout: Layout, bias: Floats | None = None) -> _native.Matrix:
        """Returns a matrix that is to be multiplied."""
        self.matrices.append(self._weights.copies.add(matrix_of(layout, bias), layout.tensor))
        self.matrices[-1].may_round = self._is_encoder
        return self.matrices[-1]

    def _table(self, view: View) -> _native.Matrix:
        """Returns a matrix whose rows are to be looked up."""
        self.matrices.append(matrix_of(runnable_layout(view, in_order=True)))
        return self.matrices[-1]

    def _in_order(self, view: View, bias: Floats | None = None) -> _native.Matrix:
        return self._matrix(runnable_layout(view, in_order=True), bias)

    def _lower(self, op: Operation) -> None:
        target, parts = self.native, self._parts
        match op:
            case ops.Linear():
                self._multiply(op.x, op.weights, op.outputs, self._as_stored(op))
            case ops.BatchedLinear():
                self._multiply(op.x, [op.weight], [op.output])
            case ops.Logits():
                self._multiply(op.x, [op.weight], [None])
            case ops.Mlp():
                names = [weight.name for weight in op.weights]
                matrices = [self._in_order(parts.view(f"{name}.weight"), parts.bias(name)) for name in names]
                mlp, loras, gating = gate_up_down(matrices), loras_of(parts, names), native_gating(op.gating)
                target.feed_forward(native(op.x), mlp, loras, gating, native(op.output), optional(op.activated))
            case ops.StartExperts():
                experts, activated = self._weights.experts[op.layer], optional(op.activated)
                target.start_experts(native(op.x), experts, native(op.choices), native(op.output), activated)
            case ops.Embed(weight=Weight(name, lora)):
                target.embed(self._table(parts.view(f"{name}.weight")), op.scale, native(op.output))
                if lora:
                    target.embed(self._table(parts.view(f"{lora.a}.weight")), op.scale, native(lora.low_rank))
                    target.linear(self._by_head(lora.low_rank, lora.b, op.output), accumulates=True)
            case ops.LookUpChoices():
                table = _checked_choices(parts.view(f"{op.name}.weight"), op.count)
                target.embed(self._table(table), 1.0, native(op.output))
            case ops.EmbedNgrams(hashing=hashing):
                assert hashing.token_map is not None, "`Checkpoint.read_tokenizer_fields` has found it"
                target.embed_ngrams(
                    shards=[self._table(view) for view in parts.views(f"{op.name}.weight")],
                    multipliers=hashing.multipliers,
                    sizes=hashing.head_sizes,
                    offsets=hashing.head_offsets,
                    token_map=hashing.token_map,
                    pad_id=hashing.pad_id,
                    end_id=hashing.end_id,
                    state=self._lowering.states[op.state],
                    output=native(op.output),
                )
            case ops.SumSquares():
                target.sum_squares(native(op.x), optional(op.choices), op.sums, op.counts)
            case ops.AttendBidirectional():
                begin = target.cut()
                target.add(self._lowering.operation(op))
                self.whole_steps.append((begin, target.cut()))
            case ops.AddFeatures():
                self.stops[op] = target.cut()
            case ops.Cut():
                self.cuts.append(target.cut())
            case _:
                target.add(self._lowering.operation(op))

    def _multiply(
        self, x: Slot, weights: Sequence[Weight], outputs: Sequence[Slot | None], products: _Products | None = None
    ) -> None:
        """Multiplies x by each weight, into its output or else the logits, and applies the weights' LoRAs.

        One job has the matrices and each lora_a, and a second adds the products with each lora_b. The matrices are
        taken in order, head by head, unless `products` has another way.
        """
        pairs = list(zip(weights, outputs))
        projections, gathers = products or ([p for w, output in pairs for p in self._by_head(x, w.name, output)], [])
        loras = [(weight.lora, output) for weight, output in pairs if weight.lora]
        self.native.linear(projections + [p for lora, _ in loras for p in self._by_head(x, lora.a, lora.low_rank)])
        for each in gathers:
            self.native.add(each)
        if loras:
            gains = [p for lora, output in loras for p in self._by_head(lora.low_rank, lora.b, output)]
            self.native.linear(gains, accumulates=True)

    def _by_head(self, x: Slot, name: str, output: Slot | None) -> list[_Projection]:
        heads = enumerate(map(self._in_order, self._parts.views_as_used(f"{name}.weight")))
        return [(matrix, native(x.head(i)), native(output.head(i)) if output else None) for i, matrix in heads]

    def _as_stored(self, op: ops.Linear) -> _Products:
        """Returns the products with the matrices as they lie in their file, which needs no copy of them."""
        projections: list[_Projection] = []
        reordered: dict[object, list[tuple[Layout, Floats | None, Slot]]] = {}
        for weight, output in zip(op.weights, op.outputs):
            layout, bias = runnable_layout(self._parts.view(f"{weight.name}.weight")), self._parts.bias(weight.name)
            if layout.output_order is None:
                projections.append((self._matrix(layout, bias), self._input_for(layout, op.x), native(output)))
            else:  # parts that are interleaved in one tensor need only one product
                reordered.setdefault(layout.tensor, []).append((layout, bias, output))
        gathers = []
        for group in reordered.values():
            layouts, biases, outputs = zip(*group)
            rows = range(min(each.rows.start for each in layouts), max(each.rows.stop for each in layouts))
            places = [as_array(each.output_order) - rows.start for each in layouts]
            matrix = self._matrix(replace(layouts[0], rows=rows), _stored_bias(len(rows), places, biases))
            as_stored = self._row.allocate(1, len(rows))
            projections.append((matrix, self._input_for(layouts[0], op.x), native(as_stored)))
            gathers += [gather(as_stored, each, output) for each, output in zip(places, outputs)]
        return projections, gathers

    def _input_for(self, layout: Layout, x: Slot) -> _native.Slot:
        if layout.input_order is None:
            return native(x)
        as_stored = self._row.allocate(1, x.width)
        self.native.add(gather(x, layout.input_sources(), as_stored))
        return native(as_stored)


def _checked_choices(table: View, count: int) -> View:
    """Returns a table of experts' numbers as a copy, since the kernels trust it and its file may change."""
    if not np.isin(table.values(), np.arange(count)).all():
        tensor = next(table.tensors())
        problem = f"names experts in {tensor.name} that are not among the model's {count}. Download it again."
        raise FormatError.at(tensor.storage.path, problem)
    return table.apply(np.copy)


def _stored_bias(rows: int, places: Sequence[Any], biases: Sequence[Floats | None]) -> Floats | None:
    if all(bias is None for bias in biases):
        return None
    stored = np.zeros(rows, np.float32)
    for own, bias in zip(places, biases):
        stored[own] = 0 if bias is None else bias
    return stored
