"""Embeddings of hashed n-grams, which some layers add to their streams: Qwen's, and DeepSeek's Engram."""

import itertools
import math
from dataclasses import dataclass

from hybridload.blocks.base import Block, LayerScope
from hybridload.program.operations import EmbedNgrams
from hybridload.program.settings import NgramHash
from hybridload.program.slots import Slot
from hybridload.schema.rows import LayerRows
from hybridload.schema.states import RecurrentState, convolution_state
from hybridload.schema.table import Transform

_BEFORE_LAYERS = -1  # the layer of a state that belongs with the embedding
NGRAM_TABLE = "per_layer_token_embd"


def hash_multipliers(count: int, vocabulary: int, seed: int) -> list[int]:
    """Draws odd numbers from SplitMix64, past its first, whose products with token ids fit in 63 bits."""
    multipliers = []
    for step in range(2, count + 2):
        state = (seed + step * 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            state = (state ^ state >> shift) * factor % 2**64
        multipliers.append(state % ((2**63 - 1) // vocabulary // 2) * 2 + 1)
    return multipliers


def primes_from(least: int, count: int) -> list[int]:
    """Lists the first `count` primes from `least` on."""
    primes = (n for n in itertools.count(max(least, 2)) if all(n % each for each in range(2, math.isqrt(n) + 1)))
    return list(itertools.islice(primes, count))


def _gated(scope: LayerScope, queries: Slot, keys: Slot, value: Slot) -> Slot:
    """Gives each stream as much of the value as its query agrees with its key."""
    gates = scope.ops.dot(queries, keys).split(1)
    scope.ops.affine(gates, scope.hidden**-0.5)
    scope.ops.map(gates, "signed_sqrt")
    scope.ops.map(gates, "sigmoid")
    return scope.ops.mix_heads(value, gates).split(1)


@dataclass(frozen=True, kw_only=True)
class NgramEmbedding(Block):
    """An embedding of the last few tokens, added to a hidden state of several streams.

    Each head looks up a hash of those tokens. Each stream takes what agrees with it, and convolves that.
    """

    streams: int
    hidden: int
    multipliers: tuple[int, ...]  # for a token's id, and for those of the tokens before it
    head_sizes: tuple[int, ...]  # rows of the table; as many heads for each length of n-gram, from 2 on
    head_offsets: tuple[int, ...]
    head_dim: int
    shards: int
    shard_rows: int
    end_id: int  # n-grams start again after it
    conv_kernel: int

    @property
    def width(self) -> int:
        return len(self.head_sizes) * self.head_dim

    @property
    def dilation(self) -> int:
        return len(self.multipliers)

    @property
    def constants(self) -> dict[str, tuple[int, ...]]:
        """The hash's constants, as safetensors name them."""
        return {
            "layer_multipliers": self.multipliers,
            "ngram_heads_vocab_sizes": self.head_sizes,
            "ngram_heads_offsets": self.head_offsets,
        }

    @property
    def table_size(self) -> int:
        return self.shards

    def carried(self, layer: int) -> dict[str, int]:
        return {NGRAM_TABLE: self.width}

    def earlier_ids(self) -> RecurrentState:
        """The state that holds the ids of the tokens before."""
        return RecurrentState(_BEFORE_LAYERS, len(self.multipliers) - 1, "earlier tokens")

    def states(self, layer: int) -> tuple[RecurrentState, RecurrentState]:
        reach = (self.conv_kernel - 1) * self.dilation + 1
        return self.earlier_ids(), convolution_state(layer, self.streams * self.hidden, reach, "convolution of n-grams")

    def add_tensors(self, rows: LayerRows) -> None:
        wide, outside = self.streams * rows.hidden, rows.outside_layers()
        table = outside.part(f"{NGRAM_TABLE}.weight", self.shard_rows, self.head_dim, self.shards, is_looked_up=True)
        rows.store("hf", "ple.ple_embedding.ngram_embedding.shard_{}.weight", [table])
        whole = (self.shards * self.shard_rows, self.head_dim)
        rows.store("hf", "ple.ple_embedding.ngram_embedding.weight", [table], usual=False, shape=whole)
        outside.store("gguf", table.name, [table], shape=whole)
        for name, values in self.constants.items():
            rows.constant(f"ple.ple_embedding.{name}", values)
        rows.linear("ple_key", "ple.key_proj", wide, self.width)
        rows.linear("ple_value", "ple.value_proj", rows.hidden, self.width)
        for name in ("key", "query", "conv"):
            rows.norm(f"ple_norm_{name}", f"ple.norm_{name}", wide)
        rows.convolution("ple_conv1d", "ple.conv1d", wide, self.conv_kernel)

    def look_up(self, scope: LayerScope) -> None:
        rule = NgramHash(
            multipliers=self.multipliers,
            head_sizes=self.head_sizes,
            head_offsets=self.head_offsets,
            pad_id=self.end_id,
            end_id=self.end_id,
        )
        output = scope.carried[NGRAM_TABLE].split(len(self.head_sizes))
        scope.ops.emit(EmbedNgrams(rule, NGRAM_TABLE, self.earlier_ids(), output))

    def forward(self, scope: LayerScope, x: Slot) -> Slot:
        ops, count = scope.ops, self.streams
        keys, value = scope.linear(scope.carried[NGRAM_TABLE], "ple_key", "ple_value")
        keys, queries = scope.grouped_norm(keys, count, "ple_norm_key"), scope.grouped_norm(x, count, "ple_norm_query")
        change = _gated(scope, queries.split(count), keys.split(count), value)
        convolved = scope.grouped_norm(change, count, "ple_norm_conv")
        ops.convolve(self.states(scope.layer)[1], convolved, scope.prefix + "ple_conv1d", self.dilation)
        ops.add(change, convolved)
        return change


@dataclass(frozen=True, kw_only=True)
class Engram(Block):
    """DeepSeek's embedding of the last few tokens. Each layer that has one has its own table and hash.

    A GGUF has all those tables in one tensor, which the family adds.
    """

    streams: int
    hashing: NgramHash
    head_dim: int
    rows: int

    def table(self, layer: int) -> str:
        """The name of its table, and of the rows that are carried from the lookup to its layer."""
        return f"blk.{layer}.engram_embd"

    def carried(self, layer: int) -> dict[str, int]:
        return {self.table(layer): len(self.hashing.head_sizes) * self.head_dim}

    def states(self, layer: int) -> tuple[RecurrentState]:
        return (RecurrentState(_BEFORE_LAYERS, len(self.hashing.multipliers) - 1, f"tokens before, for layer {layer}"),)

    def add_tensors(self, rows: LayerRows) -> None:
        table = rows.part("engram_embd.weight", self.rows, self.head_dim, is_looked_up=True)
        rows.store("hf", "engram.embed.weight", [table])
        width, shape = len(self.hashing.head_sizes) * self.head_dim, (self.streams, rows.hidden)
        rows.linear("engram_kv", "engram.wkv", (self.streams + 1) * rows.hidden, width)
        norms = [rows.part(f"engram_{x}_norm.weight", self.streams * rows.hidden) for x in "qk"]
        for x, part in zip("qk", norms):
            rows.store("hf", f"engram.{x}_weight", [part], shape=shape)
        rows.store("gguf", "engram_gate.weight", norms, Transform(multiplied=True), shape=shape)

    def look_up(self, scope: LayerScope) -> None:
        name, (state,) = self.table(scope.layer), self.states(scope.layer)
        scope.ops.emit(EmbedNgrams(self.hashing, name, state, scope.carried[name].split(len(self.hashing.head_sizes))))

    def forward(self, scope: LayerScope, x: Slot) -> Slot:
        count = self.streams
        keys, value = scope.linear(scope.carried[self.table(scope.layer)], "engram_kv")[0].cut(x.width, scope.hidden)
        queries, keys = scope.grouped_norm(x, count, "engram_q_norm"), scope.grouped_norm(keys, count, "engram_k_norm")
        return _gated(scope, queries.split(count), keys.split(count), value.split(1))
