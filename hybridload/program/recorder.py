"""Writes a program, with a slot for each result. The operations' records say exactly what each computes."""

import contextlib
from collections.abc import Iterator, Mapping

from hybridload.program import operations as ops
from hybridload.program.operations import Lora, MathFunction, Operation, Program, Taps, Vector, Weight, lora_names
from hybridload.program.settings import Activation, BlockRule, Gating, Router
from hybridload.program.slots import Row, Slot
from hybridload.schema.rope import Rope
from hybridload.schema.states import KvState, RecurrentState, State
from hybridload.schema.table import Part

MATRIX = "matrix"  # the name under which `record_linear` looks for its weight


def _constants(value: Vector | float) -> ops.Constants:
    return value if isinstance(value, Vector) else (value,)


class Recorder:
    """Lists the operations that a model's blocks ask for, and gives each result its slot in the row of activations.

    Methods that return nothing work in place. Any other operation goes to `emit` as its record.
    """

    def __init__(self, parts: Mapping[str, Part]) -> None:
        self._parts, self._row = parts, Row()  # it reads only the parts' shapes
        self._operations: list[Operation] = []
        self._inputs: list[Slot] = []
        self._vocabulary, self._logit_cap = 0, 0.0
        self.image_positions: ops.ImagePositions | None = None  # if its back end is to fill those
        self.stored = set[State]()  # the KV caches that have all of the pass's tokens by now

    def emit(self, operation: Operation) -> None:
        """Appends an operation whose slots exist already."""
        self._operations.append(operation)
        if isinstance(operation, ops.Attend):
            self.stored.add(operation.state)

    def program(self, *outputs: Slot, logit_rows: bool = False) -> Program:
        """Returns what has been recorded, as a program that hands back these slots."""
        return Program(
            operations=tuple(self._operations),
            row_width=self._row.width,
            inputs=tuple(self._inputs),
            outputs=outputs,
            outputs_logit_rows=logit_rows,
            image_positions=self.image_positions,
            vocabulary=self._vocabulary,
            logit_cap=self._logit_cap,
        )

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Frees the slots that are allocated inside it, when it ends."""
        used = self._row.used
        yield
        self._row.used = used

    def allocate(self, heads: int, width: int) -> Slot:
        """Returns a new slot."""
        return self._row.allocate(heads, width)

    def input(self, width: int, heads: int = 1) -> Slot:
        """Returns a new slot that the program's caller fills."""
        self._inputs.append(self.allocate(heads, width))
        return self._inputs[-1]

    def _part(self, name: str) -> Part:
        return self._parts[f"{name}.weight"]

    def _bias(self, name: str) -> Vector | None:
        return Vector(f"{name}.bias") if f"{name}.bias" in self._parts else None

    def _weight(self, name: str, heads: int = 1) -> Weight:
        """Returns a matrix with its LoRA, if the table has one."""
        a, b = lora_names(name)
        if f"{b}.weight" not in self._parts:
            return Weight(name)
        return Weight(name, Lora(a, b, self.allocate(heads, self._part(b).columns)))

    def embed(self, name: str, scale: float, output: Slot | None = None) -> Slot:
        """Returns the token's embedding."""
        output = output or self.allocate(1, self._part(name).columns)
        self.emit(ops.Embed(self._weight(name), scale, output))
        return output

    def linear(self, x: Slot, *names: str) -> tuple[Slot, ...]:
        """Returns each matrix times all of x's heads together."""
        outputs = tuple(self.allocate(1, self._part(name).rows) for name in names)
        self.emit(ops.Linear(x.split(1), tuple(map(self._weight, names)), outputs))
        return outputs

    def batched_linear(self, x: Slot, name: str) -> Slot:
        """Returns each head times its own matrix of a stack."""
        part = self._part(name)
        output = self.allocate(x.heads, part.columns if part.used_transposed else part.rows)
        self.emit(ops.BatchedLinear(x, self._weight(name, x.heads), output))
        return output

    def mlp(self, x: Slot, names: tuple[str, ...], width: int, gating: Gating) -> Slot:
        """Returns the result of a dense feed-forward block."""
        output = self.allocate(1, self._part(names[-1]).rows)
        self.emit(ops.Mlp(x, tuple(map(self._weight, names)), width, gating, output))
        return output

    def start_experts(
        self, layer: int, x: Slot, choices: Slot, names: tuple[str, ...], count: int, width: int, gating: Gating
    ) -> Slot:
        """Starts a layer's chosen experts, and returns the slot that has their mix after `finish_experts`."""
        output, weights = self.allocate(1, x.width), tuple(self._weight(name, choices.width) for name in names)
        self.emit(ops.StartExperts(layer, x, choices, weights, count, width, gating, output))
        return output

    def finish_experts(self) -> None:
        """Waits for the experts that were started last."""
        self.emit(ops.FinishExperts())

    def cut(self) -> None:
        """Lets a pass stop here, and go on later from the slots that are in use."""
        self.emit(ops.Cut(self._in_use()))

    def add_features(self, layer: int, x: Slot) -> None:
        """Lets images' features into the hidden state that enters a layer."""
        self.emit(ops.AddFeatures(layer, x, self._in_use()))

    def _in_use(self) -> Slot:
        return Slot(0, 1, self._row.used, self._row.used)

    def keep_logit_rows(self, x: Slot) -> Slot:
        """Returns x for the tokens that need logits, and drops the others from the pass."""
        output = self.allocate(1, x.width)
        self.emit(ops.KeepLogitRows(x, output))
        return output

    def logits(self, x: Slot, name: str, cap: float) -> None:
        """Ends the program with the output matrix."""
        self.emit(ops.Logits(x, self._weight(name)))
        self._vocabulary, self._logit_cap = self._part(name).rows, cap

    def rms_norm(self, x: Slot, name: str | None, epsilon: float, offset: float = 0.0, scale: float = 1.0) -> Slot:
        """Returns each head normalized, times (weight + offset) * scale. Without a name, the weight is 1."""
        weights = Vector(f"{name}.weight", offset=offset, scale=scale) if name else ((1 + offset) * scale,) * x.width
        output = self.allocate(x.heads, x.width)
        self.emit(ops.RmsNorm(x, weights, epsilon, output))
        return output

    def layer_norm(self, x: Slot, name: str, epsilon: float, output: Slot | None = None) -> Slot:
        """Returns the LayerNorm of each head, with its bias if it has one. The output may be x itself."""
        output = output or self.allocate(x.heads, x.width)
        self.emit(ops.LayerNorm(x, Vector(f"{name}.weight"), self._bias(name), epsilon, output))
        return output

    def add(self, x: Slot, y: Slot, scale: float = 1.0) -> None:
        """Adds scale * y to x."""
        self.emit(ops.Add(x, y, scale))

    def gate(self, x: Slot, gates: Slot, activation: Activation) -> None:
        """Multiplies x by activation(gates)."""
        self.emit(ops.Gate(x, gates, Gating(activation)))

    def activate(self, x: Slot, activation: Activation) -> None:
        """Sets x to activation(x)."""
        self.emit(ops.Gate(x, x, Gating(activation, gated=False)))

    def multiply(self, x: Slot, factors: Slot) -> None:
        """Multiplies x by the factors, value by value."""
        self.emit(ops.Multiply(x, factors))

    def clamp(self, x: Slot, low: Vector | float, high: Vector | float) -> None:
        """Keeps each value of x between two bounds."""
        self.emit(ops.Clamp(x, _constants(low), _constants(high)))

    def affine(self, x: Slot, scales: Vector | float = 1.0, shifts: Vector | float = 0.0) -> None:
        """Sets x to x * scales + shifts."""
        self.emit(ops.Affine(x, _constants(scales), _constants(shifts)))

    def map(self, x: Slot, function: MathFunction) -> None:
        """Applies a function to each value of x."""
        self.emit(ops.Map(x, function))

    def copy(self, x: Slot, output: Slot) -> None:
        """Copies x to a slot of the same shape."""
        self.emit(ops.Copy(x, output))

    def concatenate(self, *values: Slot) -> Slot:
        """Returns a copy of the values, head by head, side by side."""
        widths = [each.width for each in values]
        output = self.allocate(values[0].heads, sum(widths))
        for value, place in zip(values, output.cut(*widths)):
            if value.width:
                self.copy(value, place)
        return output

    def dot(self, x: Slot, y: Slot) -> Slot:
        """Returns the dot product of each pair of heads."""
        output = self.allocate(x.heads, 1)
        self.emit(ops.Dot(x, y, output))
        return output

    def mix_heads(self, x: Slot, weights: Slot) -> Slot:
        """Returns a weighted sum of x's heads for each column of the weights."""
        output = self.allocate(weights.width, x.width)
        self.emit(ops.MixHeads(x, weights, output))
        return output

    def rope_angles(self, rope: Rope, delay: int = 0, offsets: Slot | None = None, axes: tuple[int, ...] = ()) -> Slot:
        """Returns the cosines and sines for the token's position, less the delay. The others are for M-RoPE."""
        output = self.allocate(2, len(rope.frequencies))
        self.emit(ops.RopeAngles(rope, rope.scale, delay, output, offsets, axes))
        return output

    def rope(self, x: Slot, angles: Slot, interleaved: bool) -> None:
        """Applies RoPE to each head of x."""
        self.emit(ops.ApplyRope(x, angles, interleaved))

    def attend_both_ways(self, queries: Slot, keys: Slot, values: Slot, scale: float) -> Slot:
        """Returns bidirectional attention within each span."""
        output = self.allocate(queries.heads, values.width)
        self.emit(ops.AttendBidirectional(queries, keys, values, scale, output))
        return output

    def route(self, logits: Slot, router: Router, bias: str | None) -> Slot:
        """Returns a token's choices: its experts' numbers, and their weights. Sqrtsoftplus is the caller's to apply."""
        choices = self.allocate(2, router.top_k)
        route = ops.Route(
            logits=logits,
            bias=Vector(bias) if bias else None,
            scoring="as_given" if router.scoring == "sqrtsoftplus" else router.scoring,
            renormalize=router.renormalize,
            scale=router.scale,
            groups=router.groups,
            top_k_groups=router.top_k_groups,
            group_votes=router.group_votes,
            choices=choices,
        )
        self.emit(route)
        return choices

    def weigh_choices(self, numbers: Slot, scores: Slot, scale: float) -> Slot:
        """Returns the choices of experts whose numbers are known, weighted by their scores."""
        choices = self.allocate(2, numbers.width)
        self.copy(numbers, choices.head(0))
        self.emit(ops.WeighChoices(choices, scores, scale))
        return choices

    def compress_keys(self, state: KvState, keys: Slot, values: Slot | None, rule: BlockRule) -> Slot:
        """Returns InfLLM's compressed key, for a token that completes one."""
        output = self.allocate(keys.heads, keys.width)
        self.emit(ops.CompressKeys(state, keys, values, rule, output))
        return output

    def select_blocks(self, state: KvState, queries: Slot, keys: Slot, scale: float, rule: BlockRule) -> Slot:
        """Returns the blocks that each KV head sees."""
        selection = self.allocate((queries if rule.by_products else keys).heads, 1 + rule.blocks)
        self.emit(ops.SelectBlocks(state, queries, keys, scale, rule, selection))
        return selection

    def convolve(self, state: RecurrentState, x: Slot, name: str, dilation: int = 1, *, silu: bool = True) -> None:
        """Applies a causal convolution, its bias if it has one, and perhaps SiLU to x."""
        self.emit(ops.Convolve(state, x, Taps(f"{name}.weight", dilation), self._bias(name), silu))

    def scan(
        self, state: RecurrentState, queries: Slot, keys: Slot, values: Slot, decays: Slot, rates: Slot, corrects: bool
    ) -> Slot:
        """Returns what linear attention or Mamba recalls for each value head."""
        output = self.allocate(values.heads, values.width)
        self.emit(ops.Scan(state, queries, keys, values, decays, rates.split(values.heads), corrects, output))
        return output

    def pool(
        self, state: RecurrentState, x: Slot, ratio: int, width: int, gates: Slot | None = None, name: str | None = None
    ) -> Slot:
        """Returns the mean of x over a group of tokens so far. `name` is that of the gates' biases, if any."""
        output, biases = self.allocate(1, width), Vector(f"{name}.weight") if name else (0.0,) * ratio * x.width
        self.emit(ops.Pool(state, x, gates or x, biases if gates else None, ratio, output))
        return output


def record_linear(rows: int, columns: int) -> Program:
    """Returns a program that multiplies its input by one matrix, which is named MATRIX."""
    row = Row()
    x, output = row.allocate(1, columns), row.allocate(1, rows)
    product = ops.Linear(x, (Weight(MATRIX),), (output,))
    return Program(operations=(product,), row_width=row.width, inputs=(x,), outputs=(output,))
