"""LFM2's gated short convolution, which takes the place of attention in most of its layers."""

from dataclasses import dataclass

from hybridload.blocks.base import Block, LayerScope
from hybridload.program.slots import Slot
from hybridload.schema.rows import LayerRows
from hybridload.schema.states import RecurrentState, convolution_state


@dataclass(frozen=True, kw_only=True)
class ShortConvolution(Block):
    """A causal, depthwise convolution between two gates, with no activation: out(C * convolution(B * x))."""

    width: int
    kernel: int
    bias: bool = False  # on the convolution and both projections

    def states(self, layer: int) -> tuple[RecurrentState]:
        return (convolution_state(layer, self.width, self.kernel),)

    def add_tensors(self, rows: LayerRows) -> None:
        rows.linear("shortconv.in_proj", "conv.in_proj", 3 * self.width, rows.hidden, self.bias)
        rows.convolution("shortconv.conv", "conv.conv", self.width, self.kernel)
        if self.bias:
            rows.row("shortconv.conv.bias", "conv.conv.bias", self.width)
        rows.linear("shortconv.out_proj", "conv.out_proj", rows.hidden, self.width, self.bias)

    def forward(self, scope: LayerScope, x: Slot) -> Slot:
        before, after, values = scope.linear(x, "shortconv.in_proj")[0].cut(*[self.width] * 3)
        scope.ops.multiply(values, before)
        scope.ops.convolve(self.states(scope.layer)[0], values, scope.prefix + "shortconv.conv", silu=False)
        scope.ops.multiply(values, after)
        return scope.linear(values, "shortconv.out_proj")[0]
