"""Hyper-connections: the hidden state is several streams, which a sublayer reads a mix of, and writes back to.

A block that wraps a sublayer returns what to add to each stream. One without a sublayer merges the streams into one
hidden state, after the last layer.
"""

from dataclasses import dataclass

from hybridload.blocks.base import Block, Component, LayerScope, Sublayer
from hybridload.program.operations import Sinkhorn, Vector
from hybridload.program.slots import Slot
from hybridload.schema.rows import LayerRows

_READING = "weights of the streams"  # carried from one sublayer to the next


@dataclass(frozen=True, kw_only=True)
class Streams(Block):
    """A block that reads a hidden state of `count` streams."""

    count: int
    sublayer: Sublayer | None = None

    @property
    def inner(self) -> tuple[Component, ...]:
        return (self.sublayer.block,) if self.sublayer else ()


@dataclass(frozen=True, kw_only=True)
class MeanOfStreams(Streams):
    """The plain mean of the streams."""

    def add_tensors(self, rows: LayerRows) -> None:
        pass

    def forward(self, scope: LayerScope, x: Slot) -> Slot:
        streams = x.split(self.count)
        mean = scope.ops.concatenate(streams.head(0))
        for index in range(1, self.count):
            scope.ops.add(mean, streams.head(index))
        scope.ops.affine(mean, 1 / self.count)
        return mean


@dataclass(frozen=True, kw_only=True)
class SinkhornStreams(Streams):
    """DeepSeek's mHC, where the streams also pass into each other through a doubly stochastic matrix."""

    name: str
    hf_name: str
    rounds: int
    epsilon: float

    def add_tensors(self, rows: LayerRows) -> None:
        """The mixing weights are those for reading; and with a sublayer, those for writing and for the matrix too."""
        weights, scales = ((2 + self.count) * self.count, 3) if self.sublayer else (self.count, 1)
        rows.row(f"{self.name}_fn.weight", f"{self.hf_name}_fn", weights, self.count * rows.hidden)
        rows.row(f"{self.name}_base.weight", f"{self.hf_name}_base", weights)
        rows.row(f"{self.name}_scale.weight", f"{self.hf_name}_scale", scales)
        if self.sublayer:
            self.sublayer.add_tensors(rows)

    def forward(self, scope: LayerScope, x: Slot) -> Slot:
        ops, count, streams = scope.ops, self.count, x.split(self.count)
        (logits,) = scope.linear(ops.rms_norm(x, None, scope.epsilon), f"{self.name}_fn")

        def weights(kind: int, start: int, size: int) -> Slot:
            own, at = logits.columns(start, start + size), scope.prefix + self.name
            scale = Vector(f"{at}_scale.weight", range(kind, kind + 1))
            ops.affine(own, scale, Vector(f"{at}_base.weight", range(start, start + size)))
            return own

        ops.map(reading := weights(0, 0, count), "sigmoid")
        ops.affine(reading, shifts=self.epsilon)
        mixed = self._read(scope, streams, reading)
        if not self.sublayer:
            return mixed
        ops.map(writing := weights(1, count, count), "sigmoid")
        ops.affine(writing, 2.0)
        passing = weights(2, 2 * count, count * count).split(count)
        ops.emit(Sinkhorn(passing, self.rounds, self.epsilon))
        change = ops.mix_heads(self.sublayer.forward(scope, mixed), writing)
        ops.add(change, ops.mix_heads(streams, passing))
        ops.add(change, streams, -1.0)
        return change.split(1)

    def _read(self, scope: LayerScope, streams: Slot, weights: Slot) -> Slot:
        return scope.ops.mix_heads(streams, weights.split(self.count))


@dataclass(frozen=True, kw_only=True)
class SinglePassStreams(SinkhornStreams):
    """DeepSeek-V4.1's mHC, where a sublayer reads the streams with the weights that the one before it computed.

    The first sublayer reads the first stream. The merge reads as a further sublayer would, and has no tensors.
    """

    is_first: bool = False

    def carried(self, layer: int) -> dict[str, int]:
        return {_READING: self.count}

    def add_tensors(self, rows: LayerRows) -> None:
        if self.sublayer:
            super().add_tensors(rows)

    def forward(self, scope: LayerScope, x: Slot) -> Slot:
        if self.sublayer:
            return super().forward(scope, x)
        return super()._read(scope, x.split(self.count), scope.carried[_READING])

    def _read(self, scope: LayerScope, streams: Slot, weights: Slot) -> Slot:
        mixed = streams.head(0) if self.is_first else super()._read(scope, streams, scope.carried[_READING])
        scope.ops.copy(weights, scope.carried[_READING])
        return mixed


@dataclass(frozen=True, kw_only=True)
class GatedStreams(Streams):
    """Qwen's hyper-connections, which read each value of each stream through a gate of low rank."""

    name: str
    hf_name: str
    rank: int

    def add_tensors(self, rows: LayerRows) -> None:
        name, hf_name, width = self.name, self.hf_name, self.count * rows.hidden
        rows.norm(f"{name}_norm", f"{hf_name}.hc_norm", width)
        down = rows.linear(f"{name}_down", f"{hf_name}.input_mix_weight_down", self.rank, width)
        rows.linear(f"{name}_up", f"{hf_name}.input_mix_weight_up", width, self.rank)
        if self.sublayer:
            inject = rows.linear(f"{name}_inject", f"{hf_name}.block_inject_weight", self.count, width)
            rows.store("gguf", f"{name}_down_inject.weight", [down, inject])
            self.sublayer.add_tensors(rows)

    def forward(self, scope: LayerScope, x: Slot) -> Slot:
        ops, name = scope.ops, self.name
        normalized = scope.grouped_norm(x, self.count, f"{name}_norm")
        names = [f"{name}_down", f"{name}_inject"] if self.sublayer else [f"{name}_down"]
        low_rank, *writing = scope.linear(normalized, *names)
        for shares in writing:
            ops.affine(shares, 1 / self.count)
            ops.map(shares, "sigmoid")
            ops.affine(shares, 2.0)
        ops.affine(low_rank, 1 / self.count)
        ops.map(low_rank, "silu")
        ops.gate(normalized, scope.linear(low_rank, f"{name}_up")[0], "sigmoid")
        mixed = MeanOfStreams(count=self.count).forward(scope, normalized)
        if not self.sublayer:
            return mixed
        return ops.mix_heads(self.sublayer.forward(scope, mixed), writing[0]).split(1)
