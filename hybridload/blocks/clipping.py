"""Clipped linear layers, as quantization-aware training leaves them: each matrix's input and output are clamped."""

from dataclasses import dataclass

from hybridload.blocks.attention import Attention
from hybridload.blocks.base import Block, Component, LayerScope
from hybridload.blocks.feed_forward import FeedForward
from hybridload.program.operations import Gate
from hybridload.program.slots import Slot
from hybridload.schema.rows import LayerRows

BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_OF_ATTENTION = {f"attn_{x}": f"self_attn.{x[0]}_proj" for x in ("q", "k", "v", "output")}
_OF_MLP = {f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")}


class _ClippingScope(LayerScope):
    """Records each product between the clamps of its input and its output."""

    def linear(self, x: Slot, *names: str) -> tuple[Slot, ...]:
        return tuple(self._clipped_product(x, name) for name in names)

    def _clipped_product(self, x: Slot, name: str) -> Slot:
        own = self.ops.concatenate(x)
        self.ops.clamp(own, self.vector(f"{name}.input_min"), self.vector(f"{name}.input_max"))
        (output,) = super().linear(own, name)
        self.ops.clamp(output, self.vector(f"{name}.output_min"), self.vector(f"{name}.output_max"))
        return output


@dataclass(frozen=True)
class Clipped(Block):
    """Attention or a gated MLP, each of whose matrices has bounds of its own."""

    block: Attention | FeedForward

    @property
    def inner(self) -> tuple[Component, ...]:
        return (self.block,)

    def add_tensors(self, rows: LayerRows) -> None:
        self.block.add_tensors(rows)
        for gguf, hf in (_OF_ATTENTION if isinstance(self.block, Attention) else _OF_MLP).items():
            for bound in BOUNDS:
                part = rows.part(f"{gguf}.{bound}", 1)
                rows.store("hf", f"{hf}.{bound}", [part], shape=())
                rows.store("gguf", f"{gguf}.{bound}", [part])

    def forward(self, scope: LayerScope, x: Slot) -> Slot:
        scope = _ClippingScope(**vars(scope))
        if isinstance(self.block, Attention):
            return self.block.forward(scope, x)
        gates, values = scope.linear(x, "ffn_gate", "ffn_up")
        scope.ops.emit(Gate(values, gates, self.block.gating))
        return scope.linear(values, "ffn_down")[0]
