"""The operations that a back end supplies."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from hybridload.schema.blocks import DeltaNet, Gating, Router

Value = TypeVar("Value")


class Ops(Protocol[Value]):
    """A value is float32 [tokens, heads, width]. Weights go by their parts' names, without ".weight".

    A product adds its bias if the model has one. A layer's state goes by that layer's prefix.
    """

    def scope(self) -> AbstractContextManager[object]:
        """Values made inside are not used after it."""

    def split(self, x: Value, heads: int) -> Value:
        """The same values as that many heads. Shares memory with x."""

    def columns(self, x: Value, start: int, stop: int) -> Value:
        """A slice of each head. Shares memory with x."""

    def join(self, *parts: Value) -> Value:
        """A copy of the parts, head by head, side by side."""

    def embed(self, name: str, scale: float) -> Value: ...

    def features(self, width: int) -> Value:
        """What the caller passed beside each token."""

    def report(self, *values: Value) -> None:
        """Hands these to the caller, side by side. They must not change afterwards."""

    def normalize(self, x: Value, name: str, epsilon: float, offset: float = 0.0, scale: float = 1.0) -> Value:
        """RMS norm of each head, times (weight + offset) * scale."""

    def linear(self, x: Value, *names: str) -> Sequence[Value]:
        """Each matrix times all of x's heads together."""

    def linear_by_head(self, x: Value, name: str, *, transposed: bool = False) -> Value:
        """Each head times its own matrix of a stack."""

    def add(self, x: Value, y: Value, scale: float = 1.0) -> None:
        """x += scale * y"""

    def gate(self, x: Value, gates: Value, activation: str) -> None:
        """x *= activation(gates), by "sigmoid" or "silu". A head may have a single gate."""

    def angles(self, frequencies: Sequence[float], scale: float) -> Value:
        """Two heads: the cosines and the sines for each token's position."""

    def rotate(self, x: Value, angles: Value, interleaved: bool) -> None:
        """Turns the first pairs of each head."""

    def attend(
        self,
        layer: str,
        queries: Value,
        keys: Value,
        values: Value | int,
        scale: float,
        window: int = 0,
        sinks: str | None = None,
    ) -> Value:
        """Caches the keys and values, and attends causally. A number means: that many of each key's values."""

    def delta_net(self, layer: str, block: DeltaNet, mixed: Value, rates: Value, decays: Value) -> Value:
        """Convolves `mixed` in place, and runs the gated delta rule on its queries, keys and values."""

    def route(self, logits: Value, router: Router, bias: str | None) -> Value:
        """Two heads: the chosen experts' numbers, and their weights."""

    def feed_forward(self, x: Value, names: Sequence[str], gating: Gating, choices: Value | None = None) -> Value:
        """down(activation(gate(x)) * up(x)) for the three names: of one block, or mixed over the chosen experts."""

    def keep_wanted(self, x: Value) -> Value:
        """From here on, only the tokens whose logits were asked for are computed."""

    def result(self, x: Value, name: str) -> None:
        """The product that the pass returns."""
