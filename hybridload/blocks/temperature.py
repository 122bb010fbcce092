"""Factors on attention's queries that grow with the position, and so keep attention sharp in a long context."""

from dataclasses import dataclass

from hybridload.blocks.base import LayerScope
from hybridload.program.operations import ApplyTemperature
from hybridload.program.slots import Slot
from hybridload.schema.rows import LayerRows


@dataclass(frozen=True)
class Temperature:
    """An attention temperature: queries are multiplied by 1 + beta * ln(1 + position // length)."""

    beta: float
    length: int

    def apply(self, scope: LayerScope, queries: Slot) -> None:
        """Records that, in place."""
        scope.ops.emit(ApplyTemperature(queries, (1.0,), (self.beta,), self.length))


@dataclass(frozen=True)
class Ssmax:
    """Scalable softmax (SSMax): each head's query is multiplied by its own bias + scale * ln(1 + position)."""

    name: str
    hf_name: str

    def add_tensors(self, rows: LayerRows, heads: int) -> None:
        """Adds its weights to the tensor table."""
        rows.row(f"{self.name}.weight", f"{self.hf_name}.scale", heads)
        rows.row(f"{self.name}.bias", f"{self.hf_name}.bias", heads)

    def apply(self, scope: LayerScope, queries: Slot) -> None:
        """Records that, in place."""
        biases, scales = scope.vector(f"{self.name}.bias"), scope.vector(f"{self.name}.weight")
        scope.ops.emit(ApplyTemperature(queries, biases, scales, 1))
