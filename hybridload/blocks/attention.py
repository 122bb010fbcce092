"""Attention with its own keys and values (MHA, GQA), and multi-head latent attention (MLA)."""

from dataclasses import dataclass, field
from typing import Literal

from hybridload.blocks.base import Block, Component, LayerScope
from hybridload.blocks.indexers import SELECTION, BlockIndexer, LightningIndexer, MsaIndexer
from hybridload.blocks.temperature import Ssmax, Temperature
from hybridload.program.operations import Attend
from hybridload.program.settings import BlockRule, InfLlm
from hybridload.program.slots import Slot
from hybridload.schema.rope import Rope
from hybridload.schema.rows import LayerRows, interleaved, joined, rotary_pairs
from hybridload.schema.states import KvState
from hybridload.schema.table import UNCHANGED, Transform

ANGLES = "angles"  # the carried cosines, and then sines, of a RoPE whose positions are not places in a sequence


@dataclass(frozen=True)
class Attention(Block):
    """Multi-head or grouped-query attention: causal with a KV cache, or in both directions without one."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    window: int = 0  # positions that a query sees, itself included; 0 for all
    bias: bool = False  # on queries, keys and values
    output_bias: bool = False
    qk_norm: Literal["head", "whole"] | None = None
    sinks: bool = False
    gated: bool = False  # each query head is followed by a gate for that head's output
    head_gates: bool = False  # a matrix of its own gives one gate for each head's output
    v_head_dim: int = 0  # 0 if it is head_dim
    value_scale: float = 1.0
    value_norm: bool = False  # without weights
    values_from_keys: bool = False  # as they are before their norm and RoPE
    temperature: Temperature | None = None
    indexer: BlockIndexer | MsaIndexer | None = None
    infllm: InfLlm | None = None
    causal: bool = True  # otherwise each token sees its whole sequence, which must be in one pass
    given_angles: int = 0  # the pairs of a head that are rotated by ANGLES, which an encoder's stem fills
    angle_groups: int = 1  # the equal pieces of a head that each have their pairs within them
    # The tensor-parallel shards of a fused qkv_proj in safetensors, each with its own Q, K and V.
    qkv_shards: int = field(default=1, compare=False)
    lends_kv: bool = False  # to later layers; see `SharedAttention`

    def lent_kv(self, layer: int) -> dict[str, int]:
        """The carried values in which a layer that `lends_kv` leaves each token's keys and values."""
        return {f"{name} of layer {layer}": self.kv_heads * self.head_dim for name in ("keys", "values")}

    def carried(self, layer: int) -> dict[str, int]:
        angles = {ANGLES: 2 * self.given_angles} if self.given_angles else {}
        return angles | self.lent_kv(layer) if self.lends_kv else angles

    @property
    def inner(self) -> tuple[Component, ...]:
        return (self.indexer,) if self.indexer else ()

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,) if self.rope else ()

    @property
    def table_size(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def value_dim(self) -> int:
        """The width of each head's values."""
        return self.v_head_dim or self.head_dim

    @property
    def block_rule(self) -> BlockRule | None:
        """How it selects blocks, if it is block-sparse."""
        selector = self.indexer or self.infllm
        return selector.rule if selector else None

    def cache(self, layer: int) -> KvState:
        """The layer's KV cache."""
        is_gathered = bool(self.indexer) and not self.block_rule
        return KvState(layer, self.kv_heads, self.head_dim, self.value_dim, self.window, is_gathered=is_gathered)

    def states(self, layer: int) -> tuple[KvState, ...]:
        if not self.causal:
            return ()
        own, rule = self.cache(layer), self.infllm
        return tuple(dict.fromkeys((own, rule.source_keys(own), rule.compressed_keys(own)))) if rule else (own,)

    def add_tensors(self, rows: LayerRows) -> None:
        width, naming = self.head_dim, rows.naming
        heads = {"q": self.heads * (2 if self.gated else 1), "k": self.kv_heads, "v": self.kv_heads}
        if self.values_from_keys:
            del heads["v"]
        sizes = {x: count * (self.value_dim if x == "v" else width) for x, count in heads.items()}
        in_shards = interleaved([*sizes.values()], self.qkv_shards) if self.qkv_shards > 1 else UNCHANGED
        kinds = {"weight": rows.hidden, "bias": 0} if self.bias else {"weight": rows.hidden}
        for kind, columns in kinds.items():
            permuted = naming.permuted_qk and (kind == "weight" or naming.permuted_qk_bias)
            orders = [rotary_pairs(heads[x], width) if permuted and x != "v" else UNCHANGED for x in heads]
            parts = [
                rows.row(f"attn_{x}.{kind}", f"self_attn.{x}_proj.{kind}", sizes[x], columns, order)
                for x, order in zip(heads, orders)
            ]
            rows.store("hf", f"self_attn.qkv_proj.{kind}", parts, in_shards, usual=naming.fused)
            rows.store("gguf", f"attn_qkv.{kind}", parts, joined(parts, orders), usual=naming.fused or naming.gguf_qkv)
        rows.linear("attn_output", "self_attn.o_proj", rows.hidden, self.heads * self.value_dim, self.output_bias)
        if self.head_gates:
            rows.linear("attn_gate", "self_attn.g_proj", self.heads, rows.hidden)
        if self.qk_norm:
            for x in "qk":
                rows.norm(f"attn_{x}_norm", f"self_attn.{x}_norm", width * (heads[x] if self.qk_norm == "whole" else 1))
        if self.indexer:
            self.indexer.add_tensors(rows)
        if self.sinks:
            rows.in_memory("self_attn.sinks", [rows.row("attn_sinks.weight", "self_attn.sinks", self.heads)])

    def forward(self, scope: LayerScope, x: Slot) -> Slot:
        ops, head_dim, infllm = scope.ops, self.head_dim, self.infllm
        selection = self.indexer.select(scope, x) if self.indexer else None
        names = ["attn_q", "attn_k", *["attn_v"] * (not self.values_from_keys), *["attn_gate"] * self.head_gates]
        products = dict(zip(names, scope.linear(x, *names)))
        queries, keys, values = products["attn_q"], products["attn_k"], products.get("attn_v", products["attn_k"])
        if self.qk_norm == "whole":
            queries, keys = scope.norm(queries, "attn_q_norm"), scope.norm(keys, "attn_k_norm")
        with_gates = queries.split(self.heads)
        queries, keys, values = with_gates.columns(0, head_dim), keys.split(self.kv_heads), values.split(self.kv_heads)
        if self.qk_norm == "head":
            queries, keys = scope.norm(queries, "attn_q_norm"), scope.norm(keys, "attn_k_norm")
        if self.value_norm:
            values = ops.rms_norm(values, None, scope.epsilon)
        if self.value_scale != 1:
            ops.affine(values, self.value_scale)
        if infllm and infllm.use_nope:
            selection = self._select_blocks(scope, infllm, queries, keys, None)
        if self.rope:
            scope.rope(self.rope, queries, keys)
        if self.given_angles:
            self._rotate_by_given(scope, queries, keys)
        if self.temperature:
            self.temperature.apply(scope, queries)
        if infllm and not infllm.use_nope:
            selection = self._select_blocks(scope, infllm, queries, keys, values)
        for value, name in zip((keys, values), self.lent_kv(scope.layer)) if self.lends_kv else ():
            ops.copy(value, scope.carried[name].split(self.kv_heads))
        if self.causal:
            state = self.cache(scope.layer)
            sinks = scope.vector("attn_sinks.weight") if self.sinks else None
            mixed, rule = ops.allocate(self.heads, self.value_dim), self.block_rule
            ops.emit(Attend(state, queries, keys, values, self.scale, mixed, sinks, selection, rule, ahead=scope.ahead))
        else:
            mixed = ops.attend_both_ways(queries, keys, values, self.scale)
        if self.gated:
            ops.gate(mixed, with_gates.columns(head_dim, 2 * head_dim), "sigmoid")
        if self.head_gates:
            ops.gate(mixed, products["attn_gate"].split(self.heads), "sigmoid")
        return scope.linear(mixed, "attn_output")[0]

    def _rotate_by_given(self, scope: LayerScope, *values: Slot) -> None:
        pairs = self.given_angles // self.angle_groups
        for start in range(0, self.given_angles, pairs):
            angles = scope.carried[ANGLES].split(2).columns(start, start + pairs)
            for value in values:
                scope.ops.rope(value.columns(2 * start, 2 * (start + pairs)), angles, interleaved=False)

    def _select_blocks(self, scope: LayerScope, infllm: InfLlm, queries: Slot, keys: Slot, values: Slot | None) -> Slot:
        cache = self.cache(scope.layer)
        compressed = scope.ops.compress_keys(infllm.source_keys(cache), keys, values, infllm.rule)
        return scope.ops.select_blocks(infllm.compressed_keys(cache), queries, compressed, self.scale, infllm.rule)


def _lent_keys(state: KvState) -> str:
    return f"keys of layer {state.layer}"


@dataclass(frozen=True)
class LatentAttention(Block):
    """DeepSeek's MLA: all heads' keys and values are projections of one cached vector of `kv_lora_rank` values."""

    heads: int
    kv_lora_rank: int
    q_lora_rank: int  # 0 if queries come straight from the input
    qk_nope_head_dim: int  # the part of a key that is not rotated
    qk_rope_head_dim: int
    v_head_dim: int
    scale: float
    rope: Rope | None
    temperature: Temperature | Ssmax | None = None
    indexer: LightningIndexer | None = None
    reused_selection: int = 0  # the width of an earlier layer's, if it has no indexer and sees what that one selected
    output_gate: Literal["head", "value"] | None = None  # a sigmoid of the input, for each of these
    kv_source: int | None = None  # the earlier layer whose KV cache it reads, if it has none of its own
    lends_kv: bool = False  # it is such a layer, and leaves each token's key in a carried value for later stages

    @property
    def inner(self) -> tuple[Component, ...]:
        return (self.indexer,) if self.indexer else ()

    def carried(self, layer: int) -> dict[str, int]:
        selection = {SELECTION: self.reused_selection} if self.reused_selection else {}
        (state,) = self.states(layer)
        return selection | {_lent_keys(state): state.key_dim} if self.lends_kv or state.layer != layer else selection

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,) if self.rope else ()

    @property
    def table_size(self) -> int:
        return self.heads

    def states(self, layer: int) -> tuple[KvState]:
        owner = layer if self.kv_source is None else self.kv_source
        return (KvState(owner, 1, self.kv_lora_rank + self.qk_rope_head_dim, value_dim=0),)

    def add_tensors(self, rows: LayerRows) -> None:
        queries = self.heads * (self.qk_nope_head_dim + self.qk_rope_head_dim)
        if self.q_lora_rank:
            rows.linear("attn_q_a", "self_attn.q_a_proj", self.q_lora_rank, rows.hidden)
            rows.norm("attn_q_a_norm", "self_attn.q_a_layernorm", self.q_lora_rank)
            rows.linear("attn_q_b", "self_attn.q_b_proj", queries, self.q_lora_rank)
        else:
            rows.linear("attn_q", "self_attn.q_proj", queries, rows.hidden)
        if self.kv_source is None:
            width = self.kv_lora_rank + self.qk_rope_head_dim
            rows.linear("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", width, rows.hidden)
            rows.norm("attn_kv_a_norm", "self_attn.kv_a_layernorm", self.kv_lora_rank)
        if isinstance(self.temperature, Ssmax):
            self.temperature.add_tensors(rows, self.heads)
        keys = rows.part(
            "attn_k_b.weight",
            self.qk_nope_head_dim,
            self.kv_lora_rank,
            self.heads,
            used_transposed=True,
        )
        values = rows.part("attn_v_b.weight", self.v_head_dim, self.kv_lora_rank, self.heads)
        flat = (self.heads * (keys.rows + values.rows), self.kv_lora_rank)
        rows.store("hf", "self_attn.kv_b_proj.weight", [keys, values], shape=flat)
        rows.store("gguf", "attn_kv_b.weight", [keys, values], shape=flat)
        rows.store("gguf", "attn_k_b.weight", [keys], Transform(transposed=True))
        rows.store("gguf", "attn_v_b.weight", [values])
        rows.linear("attn_output", "self_attn.o_proj", rows.hidden, self.heads * self.v_head_dim)
        if self.output_gate:
            gates = self.heads * (self.v_head_dim if self.output_gate == "value" else 1)
            rows.linear("attn_gate", "self_attn.g_proj", gates, rows.hidden)
        if self.indexer:
            self.indexer.add_tensors(rows)

    def forward(self, scope: LayerScope, x: Slot) -> Slot:
        """Queries are carried into the latent space and results out of it, so that only the latent is cached.

        Its two inner norms take the model's epsilon, as in llama.cpp, vLLM and SGLang.
        transformers fixes theirs at 1e-6.
        """
        ops, at, rank, nope = scope.ops, scope.prefix, self.kv_lora_rank, self.qk_nope_head_dim
        names = ["attn_q_a" if self.q_lora_rank else "attn_q"]
        names += ["attn_kv_a_mqa"] if self.kv_source is None else []
        names += ["attn_gate"] if self.output_gate else []
        products = dict(zip(names, scope.linear(x, *names)))
        compressed_queries = scope.norm(products["attn_q_a"], "attn_q_a_norm") if self.q_lora_rank else x
        selection = scope.carried[SELECTION] if self.reused_selection else None
        if self.indexer:
            selection = self.indexer.select(scope, x, compressed_queries)
        queries = scope.linear(compressed_queries, "attn_q_b")[0] if self.q_lora_rank else products["attn_q"]
        queries = queries.split(self.heads)
        if self.temperature:
            self.temperature.apply(scope, queries)
        rotary_queries = queries.columns(nope, nope + self.qk_rope_head_dim)
        if self.rope:
            scope.rope(self.rope, rotary_queries)
        (state,) = self.states(scope.layer)
        keys = (
            self._keys(scope, products["attn_kv_a_mqa"]) if self.kv_source is None else scope.carried[_lent_keys(state)]
        )
        if self.lends_kv:
            ops.copy(keys, scope.carried[_lent_keys(state)])
        queries = ops.concatenate(ops.batched_linear(queries.columns(0, nope), at + "attn_k_b"), rotary_queries)
        mixed, stores = ops.allocate(self.heads, rank), self.kv_source is None or state not in ops.stored
        ops.emit(Attend(state, queries, keys, None, self.scale, mixed, selection=selection, stores=stores))
        values = ops.batched_linear(mixed, at + "attn_v_b")
        if self.output_gate:
            ops.gate(values, products["attn_gate"].split(self.heads), "sigmoid")
        return scope.linear(values, "attn_output")[0]

    def _keys(self, scope: LayerScope, compressed: Slot) -> Slot:
        """Records what is cached: the normalized latent, and then the rotated part of the key."""
        rotary = compressed.columns(self.kv_lora_rank, self.kv_lora_rank + self.qk_rope_head_dim)
        if self.rope:
            scope.rope(self.rope, rotary)
        return scope.ops.concatenate(scope.norm(compressed.columns(0, self.kv_lora_rank), "attn_kv_a_norm"), rotary)
