"""What a block is: a part of a layer that declares its tensors and states, and records its forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from hybridload.program.operations import Vector
from hybridload.program.recorder import Recorder
from hybridload.program.slots import Slot
from hybridload.schema.rope import Rope
from hybridload.schema.rows import LayerRows
from hybridload.schema.states import State


@dataclass(frozen=True, kw_only=True)
class LayerScope:
    """What a block records its forward pass with. Its methods take tensor names without the layer's prefix."""

    ops: Recorder
    layer: int  # one past the last for what follows the layers
    prefix: str  # such as "blk.3."
    hidden: int
    epsilon: float  # of the model's norms
    norm_offset: float  # added to the weights of its RMS norms
    angles: Callable[[Rope, int], Slot]  # for a RoPE and a delay
    carried: Mapping[str, Slot]  # see `Component.carried`
    ahead: Slot | None  # for `Attend`, if an image's tokens see each other in this layer

    def vector(self, name: str) -> Vector:
        """Names a vector of this layer, with its suffix."""
        return Vector(self.prefix + name)

    def linear(self, x: Slot, *names: str) -> tuple[Slot, ...]:
        """Multiplies x by each of these matrices, in one operation."""
        return self.ops.linear(x, *(self.prefix + name for name in names))

    def norm(self, x: Slot, name: str) -> Slot:
        """Applies the model's RMS norm to each head of x. The heads share the weights."""
        return self.ops.rms_norm(x, self.prefix + name, self.epsilon, self.norm_offset)

    def grouped_norm(self, x: Slot, groups: int, name: str) -> Slot:
        """Applies an RMS norm to each of that many groups, which have weights of their own."""
        normalized = self.ops.rms_norm(x.split(groups), None, self.epsilon).split(1)
        self.ops.affine(normalized, Vector(f"{self.prefix}{name}.weight", offset=self.norm_offset))
        return normalized

    def rope(self, rope: Rope, *values: Slot, delay: int = 0) -> None:
        """Rotates the values in place, for the token's position less `delay`."""
        angles = self.angles(rope, delay)
        for value in values:
            self.ops.rope(value, angles, rope.interleaved)


class Component(ABC):
    """Anything in a layer that has tensors or states: a block, or a part of one, such as an attention's indexer."""

    @abstractmethod
    def add_tensors(self, rows: LayerRows) -> None:
        """Adds its weights to the tensor table, with their names in both formats. That includes its inner parts'."""

    def states(self, layer: int) -> tuple[State, ...]:
        """The KV caches and recurrent states that it uses for each sequence, which may be another layer's."""
        return ()

    def carried(self, layer: int) -> dict[str, int]:
        """The names and widths of the values that reach it beside the hidden state, from `look_up` or another layer."""
        return {}

    def look_up(self, scope: LayerScope) -> None:  # noqa: B027
        """Fills those carried values that depend on token ids alone. This runs with the embedding, on the CPU."""

    def enter_layer(self, scope: LayerScope, x: Slot) -> None:  # noqa: B027
        """Fills those carried values that depend on the hidden state x, as that enters its layer."""

    @property
    def ropes(self) -> tuple[Rope, ...]:
        """The rotary embeddings that it passes to `LayerScope.rope`."""
        return ()

    @property
    def inner(self) -> tuple["Component", ...]:
        """The components that it is made of, which declare their own states and ropes."""
        return ()

    @property
    def table_size(self) -> int:
        """Roughly how many numbers its rows of the table hold, so that an absurd config is refused before that work."""
        return 0

    def with_inner(self) -> list["Component"]:
        """Lists it and all that it is made of."""
        return [self, *(each for component in self.inner for each in component.with_inner())]


class Block(Component):
    """A component that takes each token's hidden state, and gives something to add to it."""

    @abstractmethod
    def forward(self, scope: LayerScope, x: Slot) -> Slot:
        """Records the operations that compute its result from x, which they leave unchanged."""

    def adds_to(self, x: Slot) -> Slot:
        """The part of the hidden state that its result is added to."""
        return x


class Stem(Component):
    """What an encoder has before its first layer, in place of the plain token embedding. It runs on the CPU."""

    @property
    @abstractmethod
    def input_width(self) -> int:
        """The floats that the caller gives for each token, such as its position's embedding or a patch's pixels."""

    @abstractmethod
    def forward(self, scope: LayerScope, given: Slot, x: Slot) -> None:
        """Records the operations that fill the hidden state x, and any carried values."""


class Head(Component):
    """What an encoder has after its last layer, in place of the logits.

    The caller pools the tokens' rows into fewer, so what comes after that is a program of its own.
    """

    @property
    def aux_layers(self) -> tuple[int, ...]:
        """The layers whose inputs each token's row begins with, before the last layer's output."""
        return ()

    @property
    def pooled_width(self) -> int:
        """The width of the rows that `forward` takes; 0 if the pooled rows are the result."""
        return 0

    @property
    def pooled_rows(self) -> int:
        """How many consecutive tokens are pooled into one row; 0 if it is a whole sequence."""
        return 0

    def before_pooling(self, scope: LayerScope, x: Slot) -> Slot:
        """Records what is done to each token's last hidden state, such as a norm. The width stays."""
        return x

    def forward(self, scope: LayerScope, pooled: Slot) -> Slot:
        """Records what is done to each pooled row, such as a classifier or a projector."""
        return pooled


@dataclass(frozen=True)
class Norm:
    """An RMS norm, by its names in GGUF and in safetensors."""

    name: str
    hf_name: str

    def add_tensors(self, rows: LayerRows, width: int = 0) -> None:
        """Adds its weights, which by default are as wide as the hidden state."""
        rows.norm(self.name, self.hf_name, width or rows.hidden)

    def forward(self, scope: LayerScope, x: Slot) -> Slot:
        """Records the norm of each head of x."""
        return scope.norm(x, self.name)


@dataclass(frozen=True)
class LayerNorm(Norm):
    """A norm that also subtracts the mean, and adds a bias."""

    def add_tensors(self, rows: LayerRows, width: int = 0) -> None:
        super().add_tensors(rows, width)
        rows.row(f"{self.name}.bias", f"{self.hf_name}.bias", width or rows.hidden)

    def forward(self, scope: LayerScope, x: Slot, *, in_place: bool = False) -> Slot:
        return scope.ops.layer_norm(x, scope.prefix + self.name, scope.epsilon, output=x if in_place else None)


@dataclass(frozen=True)
class Sublayer:
    """A block between its norms."""

    block: Block
    norm: Norm | None = None  # of its input
    output_norm: Norm | None = None  # of its result
    post_norm: LayerNorm | None = None  # of the hidden state, once the result is added

    def add_tensors(self, rows: LayerRows) -> None:
        """Adds the weights of the norms and the block."""
        for each in (self.norm, self.block, self.output_norm, self.post_norm):
            if each:
                each.add_tensors(rows)

    def forward(self, scope: LayerScope, x: Slot) -> Slot:
        """Records the block between its norms. The caller adds the result to x, and then applies any `post_norm`."""
        result = self.block.forward(scope, self.norm.forward(scope, x) if self.norm else x)
        return self.output_norm.forward(scope, result) if self.output_norm else result
