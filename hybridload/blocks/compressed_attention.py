"""DeepSeek-V4's attention: a short window, and beside it the past as pooled entries, all or the best of them."""

from dataclasses import dataclass, replace

from hybridload.blocks.base import Block, Component, LayerScope
from hybridload.blocks.indexers import Indexer
from hybridload.program.operations import Attend, Select
from hybridload.program.slots import Slot
from hybridload.schema.rope import Rope
from hybridload.schema.rows import LayerRows
from hybridload.schema.states import KvState, State, pool_state


def _add_compressor(rows: LayerRows, gguf: str, hf: str, width: int, ratio: int, *, overlaps: bool) -> None:
    """Adds the weights of `_entry`.

    One that overlaps also pools the group before its own, through further projections.
    """
    projected = 2 * width if overlaps else width
    rows.linear(f"{gguf}_kv", f"{hf}.wkv", projected, rows.hidden)
    rows.linear(f"{gguf}_gate", f"{hf}.wgate", projected, rows.hidden)
    rows.row(f"{gguf}_ape.weight", f"{hf}.ape", ratio, projected)
    rows.norm(f"{gguf}_norm", f"{hf}.norm", width)


def rotary_end(x: Slot, rope: Rope) -> Slot:
    """The values of each head that are rotated."""
    return x.columns(x.width - 2 * len(rope.frequencies), x.width)


def _entry(scope: LayerScope, x: Slot, name: str, entries: KvState, rope: Rope) -> Slot:
    """Pools a group of tokens into an entry, which is whole at the last token and has the position of the first."""
    values, gates = scope.linear(x, f"{name}_kv", f"{name}_gate")
    state = pool_state(scope.layer, entries.key_dim, entries.name)
    pooled = scope.ops.pool(state, values, entries.ratio, entries.key_dim, gates, f"{scope.prefix}{name}_ape")
    entry = scope.norm(pooled, f"{name}_norm")
    scope.rope(rope, rotary_end(entry, rope), delay=entries.ratio - 1)
    return entry


@dataclass(frozen=True, kw_only=True)
class EntryIndexer(Indexer):
    """An indexer that selects the pooled entries themselves, rather than their positions."""

    q_lora_rank: int

    @property
    def selection_width(self) -> int:
        return 1 + self.top_k

    def add_tensors(self, rows: LayerRows) -> None:
        self.add_query_tensors(rows)
        _add_compressor(rows, "indexer_compressor", "attn.indexer.compressor", self.head_dim, self.ratio, overlaps=True)

    def select(self, scope: LayerScope, rope: Rope, x: Slot, compressed_queries: Slot) -> Slot:
        """Records the choice of a token's entries."""
        state, selection = self.keys(scope.layer), scope.ops.allocate(1, self.selection_width)
        queries, weights = self.queries_and_weights(scope, rope, x, compressed_queries)
        keys = _entry(scope, x, "indexer_compressor", state, rope)
        scope.ops.emit(Select(state, queries, keys, weights, self.top_k, selection, expands=False))
        return selection

    def add_query_tensors(self, rows: LayerRows) -> None:
        """Adds the weights of `queries_and_weights`."""
        rows.linear("indexer.attn_q_b", "attn.indexer.wq_b", self.heads * self.head_dim, self.q_lora_rank)
        rows.linear("indexer.proj", "attn.indexer.weights_proj", self.heads, rows.hidden)

    def queries_and_weights(self, scope: LayerScope, rope: Rope, x: Slot, compressed: Slot) -> tuple[Slot, Slot]:
        """Records a token's rotated queries, and the weight of each head."""
        queries = scope.linear(compressed, "indexer.attn_q_b")[0].split(self.heads)
        scope.rope(rope, rotary_end(queries, rope))
        return queries, scope.linear(x, "indexer.proj")[0]


@dataclass(frozen=True, kw_only=True)
class CompressedAttention(Block):
    """Attention over a window and over pooled entries, with one softmax.

    One vector is both key and value for all heads. Its end is rotated, and so the result's is rotated back.
    """

    heads: int
    head_dim: int
    q_lora_rank: int
    output_groups: int
    output_rank: int  # of each group
    window: int
    rope: Rope
    ratio: int = 0  # positions in an entry; 0 for the window alone
    indexer: EntryIndexer | None = None
    normalizes_queries: bool = True

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return self.rope, self.rope.inverse()

    @property
    def inner(self) -> tuple[Component, ...]:
        return (self.indexer,) if self.indexer else ()

    def recent(self, layer: int) -> KvState:
        """The sliding window's cache."""
        return KvState(layer, 1, self.head_dim, value_dim=0, window=self.window)

    def entries(self, layer: int) -> KvState:
        """The cache of pooled entries."""
        return KvState(layer, 1, self.head_dim, value_dim=0, ratio=self.ratio, name="entries")

    def states(self, layer: int) -> tuple[State, ...]:
        if not self.ratio:
            return (self.recent(layer),)
        return self.recent(layer), self.entries(layer), pool_state(layer, self.head_dim, "entries")

    def add_tensors(self, rows: LayerRows) -> None:
        width, groups = self.head_dim, self.output_groups
        rows.linear("attn_q_a", "attn.wq_a", self.q_lora_rank, rows.hidden)
        rows.norm("attn_q_a_norm", "attn.q_norm", self.q_lora_rank)
        rows.linear("attn_q_b", "attn.wq_b", self.heads * width, self.q_lora_rank)
        rows.linear("attn_kv", "attn.wkv", width, rows.hidden)
        rows.norm("attn_kv_a_norm", "attn.kv_norm", width)
        rows.row("attn_sinks.weight", "attn.attn_sink", self.heads)
        grouped = rows.part("attn_output_a.weight", self.output_rank, self.heads * width // groups, groups)
        flat = (groups * grouped.rows, grouped.columns)
        rows.store("hf", "attn.wo_a.weight", [grouped], shape=flat)
        rows.store("gguf", "attn_output_a.weight", [grouped], shape=flat)
        rows.linear("attn_output_b", "attn.wo_b", rows.hidden, groups * self.output_rank)
        if self.ratio:
            self.add_entry_tensors(rows)
        if self.indexer:
            self.indexer.add_tensors(rows)

    def add_entry_tensors(self, rows: LayerRows) -> None:
        """Adds the weights that make the entries."""
        overlaps = bool(self.indexer)
        _add_compressor(rows, "attn_compressor", "attn.compressor", self.head_dim, self.ratio, overlaps=overlaps)

    def entry_and_selection(self, scope: LayerScope, x: Slot, compressed_queries: Slot) -> tuple[Slot, Slot | None]:
        """Records a token's entry, and the choice of those that it sees, unless it sees all."""
        entry = _entry(scope, x, "attn_compressor", self.entries(scope.layer), self.rope)
        return entry, self.indexer.select(scope, self.rope, x, compressed_queries) if self.indexer else None

    def forward(self, scope: LayerScope, x: Slot) -> Slot:
        ops, rope, scale = scope.ops, self.rope, self.head_dim**-0.5
        compressed_queries, key = scope.linear(x, "attn_q_a", "attn_kv")
        compressed_queries, key = scope.norm(compressed_queries, "attn_q_a_norm"), scope.norm(key, "attn_kv_a_norm")
        queries = scope.linear(compressed_queries, "attn_q_b")[0].split(self.heads)
        if self.normalizes_queries:
            queries = ops.rms_norm(queries, None, scope.epsilon)
        scope.rope(rope, rotary_end(queries, rope), rotary_end(key, rope))
        mixed, totals = ops.allocate(self.heads, self.head_dim), ops.allocate(self.heads, 1)
        sinks = scope.vector("attn_sinks.weight")
        ops.emit(Attend(self.recent(scope.layer), queries, key, None, scale, mixed, sinks, totals=totals))
        if self.ratio:
            entries = self.entries(scope.layer)
            entry, selection = self.entry_and_selection(scope, x, compressed_queries)
            attend = Attend(entries, queries, entry, None, scale, mixed, selection=selection, earlier_totals=totals)
            ops.emit(replace(attend, stores=entries not in ops.stored))
        scope.rope(rope.inverse(), rotary_end(mixed, rope))
        grouped = ops.batched_linear(mixed.split(self.output_groups), scope.prefix + "attn_output_a")
        return scope.linear(grouped, "attn_output_b")[0]
