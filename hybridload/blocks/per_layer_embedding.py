"""Gemma's per-layer embeddings (PLE): a short embedding of the token for each layer."""

import math
from dataclasses import dataclass

from hybridload.blocks.base import Block, LayerScope
from hybridload.program.slots import Slot
from hybridload.schema.rows import LayerRows

PER_LAYER_TABLE = "per_layer_token_embd"
_PROJECTION, _NORM = "per_layer_model_proj", "per_layer_proj_norm"


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding(Block):
    """proj(gelu(inp_gate(x)) * the layer's embedding)

    The embeddings of all layers are made at once, by the block in the first: they are the sum of a row of a table and
    a projection of the hidden state that enters that layer, divided by the root of 2.
    """

    width: int
    layers: int
    vocabulary: int  # the rows of the table
    is_first: bool

    def carried(self, layer: int) -> dict[str, int]:
        return {PER_LAYER_TABLE: self.layers * self.width}

    def add_tensors(self, rows: LayerRows) -> None:
        rows.linear("inp_gate", "per_layer_input_gate", self.width, rows.hidden)
        rows.linear("proj", "per_layer_projection", rows.hidden, self.width)
        if not self.is_first:
            return
        outside, wide = rows.outside_layers(), self.layers * self.width
        table = outside.part(f"{PER_LAYER_TABLE}.weight", self.vocabulary, wide, is_looked_up=True)
        # The files have these two outside the layers too. As parts of the first, they go to its device.
        projection, norm = (
            rows.part(f"{_PROJECTION}.weight", wide, rows.hidden),
            rows.part(f"{_NORM}.weight", self.width),
        )
        for part, hf in (
            (table, "embed_tokens_per_layer"),
            (projection, "per_layer_model_projection"),
            (norm, "per_layer_projection_norm"),
        ):
            outside.store("hf", f"model.{hf}.weight", [part])
            outside.store("gguf", f"{part.role}.weight", [part])

    def look_up(self, scope: LayerScope) -> None:
        if self.is_first:
            scope.ops.embed(PER_LAYER_TABLE, math.sqrt(self.width / 2), scope.carried[PER_LAYER_TABLE])

    def enter_layer(self, scope: LayerScope, x: Slot) -> None:
        if self.is_first:
            (projected,) = scope.linear(x, _PROJECTION)
            # Dividing the projection by the root of the hidden size first would only change what the epsilon means.
            epsilon = scope.epsilon * scope.hidden
            normalized = scope.ops.rms_norm(projected.split(self.layers), scope.prefix + _NORM, epsilon)
            scope.ops.add(scope.carried[PER_LAYER_TABLE], normalized.split(1), math.sqrt(0.5))

    def forward(self, scope: LayerScope, x: Slot) -> Slot:
        own = scope.carried[PER_LAYER_TABLE].split(self.layers).head(scope.layer)  # which no other layer reads
        scope.ops.gate(own, scope.linear(x, "inp_gate")[0], "gelu_tanh")
        return scope.linear(own, "proj")[0]
