"""Attention over an earlier layer's KV cache (cross-layer KV sharing)."""

from dataclasses import dataclass

from hybridload.blocks.attention import Attention
from hybridload.blocks.base import LayerScope
from hybridload.program.operations import Attend
from hybridload.program.slots import Slot
from hybridload.schema.rows import LayerRows
from hybridload.schema.states import KvState


@dataclass(frozen=True, kw_only=True)
class SharedAttention(Attention):
    """Attention with queries of its own, and the keys and values of the layer `source`, which `lends_kv`.

    A stage without that layer keeps a copy of the cache. Its first such block fills that from the carried values.
    """

    source: int
    rope_delay: int = 0  # its queries are rotated for the token's position less this

    def cache(self, layer: int) -> KvState:
        return super().cache(self.source)

    def add_tensors(self, rows: LayerRows) -> None:
        rows.linear("attn_q", "self_attn.q_proj", self.heads * self.head_dim, rows.hidden)
        rows.norm("attn_q_norm", "self_attn.q_norm", self.head_dim)
        rows.linear("attn_output", "self_attn.o_proj", rows.hidden, self.heads * self.head_dim)
        for gguf, hf in (("k", "k_proj"), ("v", "v_proj"), ("k_norm", "k_norm")):  # which the releases have even so
            rows.unused(f"attn_{gguf}.weight", f"self_attn.{hf}.weight")

    def forward(self, scope: LayerScope, x: Slot) -> Slot:
        ops, state = scope.ops, self.cache(scope.layer)
        queries = scope.norm(scope.linear(x, "attn_q")[0].split(self.heads), "attn_q_norm")
        if self.rope:
            scope.rope(self.rope, queries, delay=self.rope_delay)
        if stores := state not in ops.stored:
            keys, values = (scope.carried[name].split(self.kv_heads) for name in self.lent_kv(self.source))
        else:
            keys = values = queries.split(1).columns(0, self.kv_heads * self.head_dim).split(self.kv_heads)
        mixed = ops.allocate(self.heads, self.head_dim)
        ops.emit(Attend(state, queries, keys, values, self.scale, mixed, ahead=scope.ahead, stores=stores))
        return scope.linear(mixed, "attn_output")[0]
