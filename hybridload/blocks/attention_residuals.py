"""Attention residuals (AttnRes): a sublayer's input is a softmax over what earlier layers gave, in place of their sum.

The layers form blocks. The hidden state has one stream for the embedding, and one for the sum of each block's results.
"""

from dataclasses import dataclass

from hybridload.blocks.base import LayerScope
from hybridload.blocks.streams import Streams
from hybridload.program.operations import ScoreHeads, Softmax
from hybridload.program.slots import Slot
from hybridload.schema.rows import LayerRows
from hybridload.schema.table import Transform


@dataclass(frozen=True, kw_only=True)
class AttentionResidual(Streams):
    """Mixes the streams by a learned query, whose keys are their RMS norms."""

    name: str
    hf_name: str
    filled: int  # the streams that hold anything yet
    starts_block: bool = False  # its result starts the next stream, and is not added to the last of those

    def add_tensors(self, rows: LayerRows) -> None:
        """GGUF has only the product of the query and the norm's weights."""
        query, norm = (rows.part(f"{self.name}_{x}.weight", rows.hidden) for x in ("score", "norm"))
        rows.store("hf", f"{self.hf_name}_proj.weight", [query], shape=(1, rows.hidden))
        rows.store("hf", f"{self.hf_name}_norm.weight", [norm])
        rows.store("gguf", f"{self.name}_score.weight", [query, norm], Transform(multiplied=True))
        if self.sublayer:
            self.sublayer.add_tensors(rows)

    def adds_to(self, x: Slot) -> Slot:
        return x.split(self.count).head(self.filled if self.starts_block else self.filled - 1)

    def forward(self, scope: LayerScope, x: Slot) -> Slot:
        ops, streams = scope.ops, x.columns(0, self.filled * scope.hidden).split(self.filled)
        norm, query = (scope.vector(f"{self.name}_{each}.weight") for each in ("norm", "score"))
        scores = ops.allocate(1, self.filled)
        ops.emit(ScoreHeads(streams, norm, query, scope.epsilon, scores))
        ops.emit(Softmax(scores))
        mixed = ops.mix_heads(streams, scores.split(self.filled))
        if self.starts_block:
            ops.affine(self.adds_to(x), 0.0)  # every stream begins as a copy of the embedding
        return self.sublayer.forward(scope, mixed) if self.sublayer else mixed
