"""A forward pass as data: a flat list of operations on each token's row of float32 activations.

A program holds no weights, and only names the parts of the tensor table that have them. A record without a matrix has a
struct with the same name and fields in csrc/operations.h, which says how to add one.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from hybridload.program.settings import BlockRule, Gating, NgramHash
from hybridload.program.slots import Slot
from hybridload.schema.rope import Rope
from hybridload.schema.states import KvState, RecurrentState, State
from hybridload.utils import Floats

MathFunction = Literal["sigmoid", "silu", "softplus", "exp", "signed_sqrt", "tanh"]


def lora_names(matrix: str) -> tuple[str, str]:
    """Returns the names of a matrix's lora_a and lora_b in the tensor table. All three are without ".weight"."""
    return f"{matrix}.lora_a", f"{matrix}.lora_b"


@dataclass(frozen=True)
class Lora:
    """A LoRA that is applied while the model runs: a product gains b times `low_rank`, which is a times its input."""

    a: str
    b: str
    low_rank: Slot  # as wide as the rank, with a head for each head or choice of the product


@dataclass(frozen=True)
class Weight:
    """A matrix or a stack of them, with its LoRA. `Linear`, `Mlp` and experts add its bias, if it has one."""

    name: str  # without ".weight"
    lora: Lora | None = None

    @property
    def rank(self) -> int:
        """The rank of its LoRA, or 0."""
        return self.lora.low_rank.width if self.lora else 0


@dataclass(frozen=True)
class Vector:
    """A small part, as (factor * its values or their exponentials + offset) * scale."""

    name: str  # in full
    items: range | None = None  # None for all
    exponential: bool = False
    factor: float = 1.0
    offset: float = 0.0
    scale: float = 1.0


@dataclass(frozen=True)
class Taps:
    """A convolution's kernel. With a dilation, zeros lie between its taps."""

    name: str  # in full
    dilation: int = 1


Constants = Vector | tuple[float, ...]


class Operation:
    """One step of a forward pass. Each subclass is a record that says what it computes for every token."""


# Operations with a matrix, which each back end lowers in its own way.


@dataclass(frozen=True)
class Embed(Operation):
    """Looks up the token's row of a matrix, and scales it."""

    weight: Weight
    scale: float
    output: Slot


@dataclass(frozen=True)
class EmbedNgrams(Operation):
    """Looks up a row of a table for each head, by a hash of the latest token ids."""

    hashing: NgramHash
    name: str
    state: RecurrentState
    output: Slot


@dataclass(frozen=True)
class LookUpChoices(Operation):
    """Looks up the numbers of a token's experts, of which there are `count`, in a table by its id."""

    name: str
    count: int
    output: Slot


@dataclass(frozen=True)
class Linear(Operation):
    """Multiplies one input by several matrices."""

    x: Slot
    weights: tuple[Weight, ...]
    outputs: tuple[Slot, ...]


@dataclass(frozen=True)
class BatchedLinear(Operation):
    """Multiplies each head by its own matrix of a stack."""

    x: Slot
    weight: Weight
    output: Slot


@dataclass(frozen=True)
class Mlp(Operation):
    """Computes down(activation(gate(x)) * up(x)), or down(activation(up(x))). `width` is that of up."""

    x: Slot
    weights: tuple[Weight, ...]
    width: int
    gating: Gating
    output: Slot
    activated: Slot | None = None  # gets the input of down, on the CPU, for an importance matrix


@dataclass(frozen=True)
class StartExperts(Operation):
    """Starts an `Mlp` for each chosen expert, and their weighted sum. A choice with a negative number is left out.

    What comes before `FinishExperts` overlaps with the disk, the bus and the CPU. It must not touch these slots.
    """

    layer: int
    x: Slot
    choices: Slot
    weights: tuple[Weight, ...]
    count: int
    width: int
    gating: Gating
    output: Slot
    activated: Slot | None = None  # with a head for each choice


@dataclass(frozen=True)
class Logits(Operation):
    """Multiplies by the output matrix, into the pass's logits."""

    x: Slot
    weight: Weight


# Operations on one token's row.


@dataclass(frozen=True)
class RmsNorm(Operation):
    """Divides each head by its root mean square, and multiplies it by the weights."""

    x: Slot
    weights: Constants
    epsilon: float
    output: Slot


@dataclass(frozen=True)
class LayerNorm(Operation):
    """Gives each head a mean of 0 and a variance of 1, times the weights, plus the biases. The output may be x."""

    x: Slot
    weights: Vector
    biases: Vector | None
    epsilon: float
    output: Slot


@dataclass(frozen=True)
class Add(Operation):
    """Adds scale * y to x."""

    x: Slot
    y: Slot
    scale: float


@dataclass(frozen=True)
class Gate(Operation):
    """Multiplies x by activation(gates). A head may have a single gate. Unless it is `gated`, x counts as 1."""

    x: Slot
    gates: Slot
    gating: Gating


@dataclass(frozen=True)
class Copy(Operation):
    """Copies x, head by head."""

    x: Slot
    output: Slot


@dataclass(frozen=True)
class Affine(Operation):
    """Sets x to x * scales + shifts. Each has one value for all, one for each head, or one for each place."""

    x: Slot
    scales: Constants
    shifts: Constants


@dataclass(frozen=True)
class Map(Operation):
    """Applies a function to each value, in place."""

    x: Slot
    function: MathFunction


@dataclass(frozen=True)
class Multiply(Operation):
    """Multiplies each value of x by the value in its place of `factors`."""

    x: Slot
    factors: Slot


@dataclass(frozen=True)
class Clamp(Operation):
    """Keeps each value between two bounds, which have one value each."""

    x: Slot
    low: Constants
    high: Constants


@dataclass(frozen=True)
class Center(Operation):
    """Subtracts each head's mean from it."""

    x: Slot


@dataclass(frozen=True)
class ApplyTemperature(Operation):
    """Multiplies x by base + beta * ln(1 + position // length). All heads have the same two, or each has its own."""

    x: Slot
    bases: Constants
    betas: Constants
    length: int


@dataclass(frozen=True)
class Dot(Operation):
    """Takes the dot product of each head of x with that of y."""

    x: Slot
    y: Slot
    output: Slot


@dataclass(frozen=True)
class ScoreHeads(Operation):
    """Takes the dot product of a constant query with the `RmsNorm` of each head. The output has one head."""

    x: Slot
    weights: Vector
    query: Vector
    epsilon: float
    output: Slot


@dataclass(frozen=True)
class Softmax(Operation):
    """Takes a softmax of each head, in place. It is for a few values: one thread takes a head."""

    x: Slot


@dataclass(frozen=True)
class MixHeads(Operation):
    """Sets output[i] to the sum of weights[j, i] * x[j]."""

    x: Slot
    weights: Slot
    output: Slot


@dataclass(frozen=True)
class Sinkhorn(Operation):
    """Takes a softmax of each head of a square matrix, and then scales its columns and rows in turn to sums of 1."""

    x: Slot
    rounds: int
    epsilon: float


@dataclass(frozen=True)
class RopeAngles(Operation):
    """Writes two heads: the scaled cosines and sines for the token's position, less the delay.

    In M-RoPE, a token has a position on each of several axes, such as time, height and width. `offsets` says how far
    each is from its place in the KV cache, and `axes` which of them each pair follows.
    """

    frequencies: Rope  # they may depend on the context
    scale: float
    delay: int
    output: Slot
    offsets: Slot | None = None
    axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class ApplyRope(Operation):
    """Rotates the first pairs of each head, in place."""

    x: Slot
    angles: Slot
    interleaved: bool


@dataclass(frozen=True, kw_only=True)
class Route(Operation):
    """Chooses a token's experts as a `Router` says. `choices` has two heads: their numbers, and their weights."""

    logits: Slot
    bias: Vector | None  # sways the choice, but not the weights
    scoring: Literal["softmax", "sigmoid", "as_given"]
    renormalize: bool
    scale: float
    groups: int
    top_k_groups: int
    group_votes: int
    choices: Slot


@dataclass(frozen=True)
class WeighChoices(Operation):
    """Gives the experts that are chosen in x their scores as weights, scaled to a sum of `scale`."""

    x: Slot
    scores: Slot
    scale: float


@dataclass(frozen=True)
class ScaleChoices(Operation):
    """Multiplies the weight of each expert that is chosen in x by that expert's scale."""

    x: Slot
    scales: Vector


# Operations on all tokens of a span.


@dataclass(frozen=True)
class AttendBidirectional(Operation):
    """Lets each token attend to its whole span, which is one text or image. Nothing is cached."""

    queries: Slot
    keys: Slot
    values: Slot
    scale: float
    output: Slot


# Operations with a KV cache or a recurrent state.


@dataclass(frozen=True)
class Attend(Operation):
    """Caches the keys and values, and attends causally. Without values, the start of each key stands in.

    One softmax may span two caches. The first attention leaves its `totals`, and the second adds to the same output.
    """

    state: KvState
    queries: Slot
    keys: Slot
    values: Slot | None
    scale: float
    output: Slot
    sinks: Vector | None = None
    selection: Slot | None = None  # the only entries that the token sees
    rule: BlockRule | None = None  # if the selection is that of `SelectBlocks`
    totals: Slot | None = None  # for each head, the logarithm of its softmax's denominator
    earlier_totals: Slot | None = None
    ahead: Slot | None = None  # how many later tokens of its span the token sees too: the rest of its image
    stores: bool = True  # otherwise the cache has these positions already, and keys and values only give its shape


@dataclass(frozen=True)
class Select(Operation):
    """Caches the keys, and finds the `top_k` entries with the largest sum of weight * relu(query · key) over the heads.

    `selection` gets a count, and then those entries in order. If it `expands`, it gets their positions instead, and
    those of the entry that is not complete yet.

    `candidates` has the numbers of some blocks of `candidate_block` entries, and only their entries can be chosen. If
    it `picks_candidates`, it writes them instead: the latest block, and the others whose best entries score highest.
    """

    state: KvState
    queries: Slot
    keys: Slot
    weights: Slot | None
    top_k: int
    selection: Slot
    expands: bool
    candidates: Slot | None = None
    candidate_block: int = 0
    picks_candidates: bool = False


@dataclass(frozen=True)
class CompressKeys(Operation):
    """Caches the keys. A token that ends a stride gets the mean of the latest kernel's worth, or zeros before that."""

    state: KvState
    keys: Slot
    values: Slot | None  # they only tell how the cache is laid out
    rule: BlockRule
    output: Slot


@dataclass(frozen=True)
class SelectBlocks(Operation):
    """Caches the keys that are scored, and chooses blocks for each KV head of the tokens from `rule.dense_until` on.

    Each head of `selection` gets the number of positions that the token sees, and then their blocks in order.
    """

    state: KvState
    queries: Slot
    keys: Slot
    scale: float
    rule: BlockRule
    selection: Slot


@dataclass(frozen=True)
class Convolve(Operation):
    """Sets x to a causal convolution of each of its channels + biases, and then perhaps applies SiLU."""

    state: RecurrentState
    x: Slot
    taps: Taps
    biases: Vector | None
    silu: bool


@dataclass(frozen=True)
class Scan(Operation):
    """Runs linear attention: each value head's matrix decays, gains rate * key * value^T, and is read with the query.

    A head has one decay, or one for each value of the key. If it `corrects`, by the delta rule, what the key already
    recalls is first taken from the value.
    """

    state: RecurrentState
    queries: Slot
    keys: Slot
    values: Slot
    decays: Slot
    rates: Slot
    corrects: bool
    output: Slot


@dataclass(frozen=True)
class Pool(Operation):
    """Takes the mean of the values of a group of `ratio` tokens so far, weighted by softmax(gates + biases).

    If the values are twice as wide as the output, their first half counts for the next group.
    """

    state: RecurrentState
    values: Slot
    gates: Slot
    biases: Constants | None  # None for a plain mean, which reads no gates
    ratio: int
    output: Slot


# Operations that steer or observe the pass.


@dataclass(frozen=True)
class FinishExperts(Operation):
    """Waits for the output of the latest `StartExperts`."""


@dataclass(frozen=True)
class KeepLogitRows(Operation):
    """Drops the tokens that need no logits from the rest of the pass. Only `output` holds the others' values.

    They keep their positions, and so can still attend to a KV cache that all tokens have been stored in.
    """

    x: Slot
    output: Slot


@dataclass(frozen=True)
class Cut(Operation):
    """Marks a place between two layers, where a pass can stop and go on later. Only `carried` must be kept."""

    carried: Slot


@dataclass(frozen=True)
class AddFeatures(Operation):
    """Gives an image's tokens their features, in the hidden state x as it enters a layer. The back end does this.

    A row of features has one part as wide as x for each of the first layers. That for layer 0 replaces the embedding,
    and any others are added (DeepStack). A GPU's pass comes to the host for it, with the `carried` slots.
    """

    layer: int
    x: Slot
    carried: Slot


@dataclass(frozen=True, eq=False)
class SumSquares(Operation):
    """Adds the squares of each head of x to a row of `sums`, and counts them. Only the CPU has it.

    The row is the head's own, or that of the expert in its place among the `choices`, which may share one head.
    """

    x: Slot
    choices: Slot | None
    sums: Floats
    counts: NDArray[np.int64]


@dataclass(frozen=True)
class ImagePositions:
    """The slots in which the first stage's back end says where each token lies among the images."""

    rope_offsets: Slot | None = None  # for `RopeAngles`; a head for the token, and one for each that a delay reaches
    ahead: Slot | None = None  # for `Attend`
    token_id: int | None = None  # that is looked up for an image's tokens, if not their own


@dataclass(frozen=True, kw_only=True)
class Program:
    """The operations of a forward pass, or of one stage of it, and the slots that it takes and gives."""

    operations: tuple[Operation, ...]
    row_width: int
    inputs: tuple[Slot, ...] = ()  # that the caller fills for each token, such as hidden states
    outputs: tuple[Slot, ...] = ()  # that the caller gets back
    outputs_logit_rows: bool = False  # only for the tokens that need logits
    image_positions: ImagePositions | None = None
    vocabulary: int = 0  # of its logits, if it has any
    logit_cap: float = 0.0  # unless it is 0, the logits become cap * tanh(logits / cap)

    @property
    def states(self) -> list[State]:
        """The KV caches and recurrent states that it writes, in order."""
        writers = (each for each in self.operations if getattr(each, "stores", True))
        return list(dict.fromkeys(each.state for each in writers if hasattr(each, "state")))

    @property
    def is_encoder(self) -> bool:
        """Whether it takes whole texts or images, and so never decodes a token at a time."""
        return any(isinstance(each, AttendBidirectional) for each in self.operations)

    @property
    def experts(self) -> list[StartExperts]:
        """The operation of each layer of routed experts."""
        return [each for each in self.operations if isinstance(each, StartExperts)]
