"""DeepSeek-V4.1's attention, whose layers share their compressed KV cache and their selections.

A *source* layer makes each token's entry and index key. Some later layers run an indexer of their own over those keys,
and the rest see what the latest indexer selected. The entry and the key are carried, so that a stage without the source
layer can fill its own copy of the cache.
"""

from dataclasses import dataclass

from hybridload.blocks.base import LayerScope
from hybridload.blocks.compressed_attention import CompressedAttention, EntryIndexer, rotary_end
from hybridload.blocks.indexers import SELECTION
from hybridload.program.operations import Select
from hybridload.program.slots import Slot
from hybridload.schema.rope import Rope
from hybridload.schema.rows import LayerRows
from hybridload.schema.states import KvState, State, pool_state

_ENTRY, _INDEX_KEY, _CANDIDATES = "entry", "index key", "candidate blocks"  # the carried values


@dataclass(frozen=True, kw_only=True)
class SharedKeyIndexer(EntryIndexer):
    """An indexer that scores the keys of a source layer. One may narrow the choice of the later ones: see `Select`."""

    source: int
    candidates: int = 0  # blocks
    candidate_block: int = 0  # entries in each
    picks_candidates: bool = False

    def states(self, layer: int) -> tuple[State, ...]:
        return (self.keys(self.source),)

    def carried(self, layer: int) -> dict[str, int]:
        widths = {_INDEX_KEY: self.head_dim, SELECTION: self.selection_width}
        return widths | ({_CANDIDATES: self.candidates} if self.candidates else {})

    def add_tensors(self, rows: LayerRows) -> None:
        self.add_query_tensors(rows)

    def select(self, scope: LayerScope, rope: Rope, x: Slot, compressed_queries: Slot) -> Slot:
        queries, weights = self.queries_and_weights(scope, rope, x, compressed_queries)
        choice = Select(
            self.keys(self.source),
            queries,
            scope.carried[_INDEX_KEY],
            weights,
            self.top_k,
            scope.carried[SELECTION],
            expands=False,
            candidates=scope.carried[_CANDIDATES] if self.candidates else None,
            candidate_block=self.candidate_block,
            picks_candidates=self.picks_candidates,
        )
        scope.ops.emit(choice)
        return choice.selection


@dataclass(frozen=True, kw_only=True)
class SharedEntryAttention(CompressedAttention):
    """Attention over its own window, and over the selected entries of a source layer, which always has an indexer."""

    source: int
    is_source: bool

    def entries(self, layer: int) -> KvState:
        return super().entries(self.source)

    def states(self, layer: int) -> tuple[State, ...]:
        pools = [pool_state(layer, self.head_dim, "entries")] if self.is_source and self.ratio > 1 else []
        return self.recent(layer), self.entries(layer), *pools

    def carried(self, layer: int) -> dict[str, int]:
        return {_ENTRY: self.head_dim}

    def add_entry_tensors(self, rows: LayerRows) -> None:
        if not (self.is_source and self.indexer):
            return
        rows.linear("attn_compressor_kv", "attn.compressor.wkv", self.head_dim, rows.hidden)
        if self.ratio > 1:
            rows.linear("attn_compressor_gate", "attn.compressor.wgate", self.head_dim, rows.hidden)
        rows.norm("attn_compressor_norm", "attn.compressor.norm", self.head_dim)
        rows.linear("indexer.attn_k", "attn.indexer.wk", self.indexer.head_dim, self.head_dim)
        rows.norm("indexer.k_norm", "attn.indexer.k_norm", self.indexer.head_dim)

    def entry_and_selection(self, scope: LayerScope, x: Slot, compressed_queries: Slot) -> tuple[Slot, Slot]:
        if self.is_source:
            self._make_entry_and_key(scope, x)
        if self.indexer:
            self.indexer.select(scope, self.rope, x, compressed_queries)
        return scope.carried[_ENTRY], scope.carried[SELECTION]

    def _make_entry_and_key(self, scope: LayerScope, x: Slot) -> None:
        """Both are whole at the last token of their group, and have the position of its first."""
        if self.ratio > 1:
            values, gates = scope.linear(x, "attn_compressor_kv", "attn_compressor_gate")
            state = pool_state(scope.layer, self.head_dim, "entries")
            pooled = scope.ops.pool(state, values, self.ratio, self.head_dim, gates)
        else:
            (pooled,) = scope.linear(x, "attn_compressor_kv")
        entry = scope.norm(pooled, "attn_compressor_norm")
        key = scope.norm(scope.linear(entry, "indexer.attn_k")[0], "indexer.k_norm")
        scope.rope(self.rope, rotary_end(entry, self.rope), rotary_end(key, self.rope), delay=self.ratio - 1)
        scope.ops.copy(entry, scope.carried[_ENTRY])
        scope.ops.copy(key, scope.carried[_INDEX_KEY])
