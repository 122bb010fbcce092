"""Indexers, which select the few positions that sparse attention sees.

Each caches a small key for every *entry*: a position, or `ratio` of them pooled. A token scores the entries with the
sum over its heads of weight * relu(query · key), and takes the `top_k` best. Only `MsaIndexer` scores in another way.
Positive factors that all of a token's scores have in common are left out.
"""

from dataclasses import dataclass

from hybridload.blocks.base import Component, LayerNorm, LayerScope
from hybridload.blocks.temperature import Ssmax
from hybridload.program.operations import Center, Select
from hybridload.program.settings import BlockRule
from hybridload.program.slots import Slot
from hybridload.schema.rope import Rope
from hybridload.schema.rows import LayerRows
from hybridload.schema.states import KvState, State, pool_state

SELECTION = "selection"  # the name under which a selection is carried, if later layers reuse it


@dataclass(frozen=True, kw_only=True)
class Indexer(Component):
    """What all indexers have: heads of queries, and a cache of one key for each entry."""

    heads: int
    head_dim: int
    top_k: int  # entries
    rope: Rope | None
    ratio: int = 1

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,) if self.rope else ()

    @property
    def rule(self) -> BlockRule | None:
        """How it selects blocks for each KV head; None if it selects the same positions for all."""
        return None

    @property
    def selection_width(self) -> int:
        """A selection's size: a count, the chosen entries' positions, and those of the incomplete entry."""
        return (self.top_k + 1) * self.ratio

    def keys(self, layer: int) -> KvState:
        """The cache of the entries' keys."""
        return KvState(layer, 1, self.head_dim, value_dim=0, ratio=self.ratio, name="index")

    def states(self, layer: int) -> tuple[State, ...]:
        return (self.keys(layer), pool_state(layer, self.head_dim, "index")) if self.ratio > 1 else (self.keys(layer),)

    def _best_positions(self, scope: LayerScope, queries: Slot, keys: Slot, weights: Slot | None) -> Slot:
        if self.rope:
            scope.rope(self.rope, queries)
            scope.rope(self.rope, keys, delay=self.ratio - 1)
        selection = scope.carried.get(SELECTION) or scope.ops.allocate(1, self.selection_width)
        scope.ops.emit(Select(self.keys(scope.layer), queries, keys, weights, self.top_k, selection, expands=True))
        return selection


@dataclass(frozen=True, kw_only=True)
class LightningIndexer(Indexer):
    """DeepSeek's indexer. Its queries come from latent attention's compressed ones, and it pools by learned weights."""

    q_lora_rank: int
    epsilon: float = 1e-6  # of the keys' LayerNorm

    def add_tensors(self, rows: LayerRows) -> None:
        at, width = "self_attn.indexer.", self.head_dim
        rows.linear("indexer.attn_q_b", at + "wq_b", self.heads * width, self.q_lora_rank)
        rows.linear("indexer.attn_k", at + "wk", width, rows.hidden)
        rows.row("indexer.k_norm.weight", at + "k_norm.weight", width)
        rows.row("indexer.k_norm.bias", at + "k_norm.bias", width)
        rows.linear("indexer.proj", at + "weights_proj", self.heads, rows.hidden)
        if self.ratio > 1:
            rows.row("indexer_compressor_gate.weight", at + "index_kpool_compress_gate", width, rows.hidden)
            rows.row("indexer_compressor_ape.weight", at + "index_kpool_compress_ape", self.ratio, width)

    def _queries(self, scope: LayerScope, source: Slot) -> Slot:
        return scope.linear(source, "indexer.attn_q_b")[0].split(self.heads)

    def select(self, scope: LayerScope, x: Slot, compressed_queries: Slot) -> Slot:
        """Records the choice of the positions that a token sees."""
        ops, at = scope.ops, scope.prefix
        queries = self._queries(scope, compressed_queries)
        keys, weights = scope.linear(x, "indexer.attn_k", "indexer.proj")
        ops.emit(Center(keys))
        keys = ops.rms_norm(keys, at + "indexer.k_norm", self.epsilon)
        ops.affine(keys, shifts=scope.vector("indexer.k_norm.bias"))
        if self.ratio > 1:
            (gates,) = scope.linear(x, "indexer_compressor_gate")
            state = pool_state(scope.layer, self.head_dim, "index")
            keys = ops.pool(state, keys, self.ratio, self.head_dim, gates, at + "indexer_compressor_ape")
        return self._best_positions(scope, queries, keys, weights)


@dataclass(frozen=True, kw_only=True)
class SsmaxIndexer(LightningIndexer):
    """Mistral's indexer. Its queries come from a LayerNorm of the hidden state, and are scaled by SSMax."""

    _NORM = LayerNorm("indexer.q_norm", "self_attn.indexer.q_input_norm")
    _SSMAX = Ssmax("indexer.ssmax", "self_attn.indexer.softmax_scaling")

    def add_tensors(self, rows: LayerRows) -> None:
        super().add_tensors(rows)
        self._NORM.add_tensors(rows)
        self._SSMAX.add_tensors(rows, self.heads)

    def _queries(self, scope: LayerScope, source: Slot) -> Slot:
        queries = super()._queries(scope, scope.ops.layer_norm(source, scope.prefix + self._NORM.name, self.epsilon))
        self._SSMAX.apply(scope, queries)
        return queries


@dataclass(frozen=True, kw_only=True)
class BlockIndexer(Indexer):
    """Qwen's indexer. It pools by the mean, and its heads have equal weights."""

    def add_tensors(self, rows: LayerRows) -> None:
        queries = rows.part("indexer.q_proj.weight", self.heads * self.head_dim, rows.hidden)
        keys = rows.part("indexer.k_proj.weight", self.head_dim, rows.hidden)
        rows.store("hf", "self_attn.indexer.index_qk_proj.weight", [queries, keys])
        for x, part in (("q", queries), ("k", keys)):
            rows.store("gguf", f"indexer.{x}_proj.weight", [part])
            rows.norm(f"indexer.{x}_norm", f"self_attn.indexer.{x}_layernorm", self.head_dim)

    def select(self, scope: LayerScope, x: Slot) -> Slot:
        """Records the choice of the positions that a token sees."""
        queries, keys = scope.linear(x, "indexer.q_proj", "indexer.k_proj")
        if self.ratio > 1:
            keys = scope.ops.pool(pool_state(scope.layer, self.head_dim, "index"), keys, self.ratio, self.head_dim)
        queries, keys = scope.norm(queries.split(self.heads), "indexer.q_norm"), scope.norm(keys, "indexer.k_norm")
        return self._best_positions(scope, queries, keys, None)


@dataclass(frozen=True, kw_only=True)
class MsaIndexer(Indexer):
    """The indexer of MiniMax Sparse Attention (MSA). Each of its heads selects `top_k` blocks for one KV head.

    A block's score is the largest product of the head's query with the keys in it.
    """

    block: int  # positions
    local_blocks: int  # the latest ones, which are always among the `top_k`

    @property
    def rule(self) -> BlockRule:
        return BlockRule(
            block=self.block,
            local_blocks=self.local_blocks,
            top_k=self.top_k - self.local_blocks,
            dense_until=self.top_k * self.block,
            by_products=True,
        )

    def add_tensors(self, rows: LayerRows) -> None:
        for x, heads in (("q", self.heads), ("k", 1)):
            rows.linear(f"indexer.{x}_proj", f"self_attn.indexer.{x}_proj", heads * self.head_dim, rows.hidden)
            rows.norm(f"indexer.{x}_norm", f"self_attn.indexer.{x}_norm", self.head_dim)

    def select(self, scope: LayerScope, x: Slot) -> Slot:
        """Records the choice of the blocks that a token sees."""
        queries, keys = scope.linear(x, "indexer.q_proj", "indexer.k_proj")
        queries, keys = scope.norm(queries.split(self.heads), "indexer.q_norm"), scope.norm(keys, "indexer.k_norm")
        if self.rope:
            scope.rope(self.rope, queries, keys)
        return scope.ops.select_blocks(self.keys(scope.layer), queries, keys, 1.0, self.rule)
