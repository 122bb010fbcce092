"""The settings that a family gives its blocks, and that the blocks pass on to operations unchanged."""

from dataclasses import dataclass
from typing import Literal

from hybridload.schema.states import KvState

# With a limit, clamped_silu bounds the gate before SiLU, and silu_then_clamp after it. Both clamp the values too.
# situ is Kimi-K3's: silu with the gate's linear factor and the values soft-capped, as cap * tanh(x / cap).
Activation = Literal[
    "silu", "sigmoid", "gelu", "gelu_tanh", "clamped_swiglu", "clamped_silu", "silu_then_clamp", "situ", "relu2"
]

_COARSENING = 4


@dataclass(frozen=True)
class Gating:
    """The activation function of a feed-forward block or a gate."""

    activation: Activation = "silu"
    alpha: float = 1.0  # of clamped_swiglu, which is gpt-oss's and also adds 1 to the values; situ's cap of the gate
    limit: float = 0.0  # of the clamped ones; situ's cap of the values
    gated: bool = True  # otherwise there is no gate, and the activation is applied to the values themselves


@dataclass(frozen=True)
class Router:
    """How a token's experts are chosen and weighed, given their logits."""

    top_k: int
    renormalize: bool
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    scale: float = 1.0
    groups: int = 1
    top_k_groups: int = 1
    group_votes: int = 1  # a group is ranked by the sum of this many of its best scores
    bias: bool = False  # on the logits
    choice_bias: bool = False  # sways which experts are chosen, but not their weights
    by_token_id: bool = False  # a table chooses, and the scores only weigh; for sqrtsoftplus alone


@dataclass(frozen=True, kw_only=True)
class NgramHash:
    """How the ids of the last few tokens choose a row of an embedding table, for each of several heads."""

    multipliers: tuple[int, ...]  # for a token's id, and for those of the tokens before it
    head_sizes: tuple[int, ...]  # rows of the table; as many heads for each length of n-gram, from 2 on
    head_offsets: tuple[int, ...]
    pad_id: int  # is hashed in place of the tokens before a text's start
    end_id: int = -1  # n-grams start again after it
    # What is hashed for each token id, if not the id. One past its end is a start too. None until a tokenizer gives it.
    token_map: tuple[int, ...] | None = ()


@dataclass(frozen=True, kw_only=True)
class BlockRule:
    """Which blocks of positions a KV head sees in block-sparse attention: the first, the latest, and the best others.

    They are scored as `InfLlm` describes, unless it goes `by_products`.
    """

    block: int  # positions
    local_blocks: int  # the token's own among them
    top_k: int  # of the others
    dense_until: int  # the first position that leaves anything out
    first_blocks: int = 0
    kernel: int = 1  # the keys whose mean is scored as one
    stride: int = 1  # positions between two such means
    coarsening: int = 1  # the means in a coarser one, for the softmax's denominator
    by_products: bool = False  # each query head chooses alone, by its largest product with a block's keys

    @property
    def blocks(self) -> int:
        return self.first_blocks + self.top_k + self.local_blocks


@dataclass(frozen=True, kw_only=True)
class InfLlm:
    """The settings of InfLLM v2, MiniCPM4's sparse attention, which has no weights of its own.

    A *compressed key* is the mean of `kernel_size` keys, and one starts every `kernel_stride` positions. Each query
    head takes a softmax over them, and the heads that share a key head add up their shares. A block's score is the
    largest such sum among the compressed keys that start in it and the one before those. Those heads then see the
    first blocks, a local window of blocks, and the best of the others.

    The fields and their defaults are those of `sparse_config`, and the last is CPM.cu's.
    """

    kernel_size: int = 32
    kernel_stride: int = 16
    block_size: int = 64
    init_blocks: int = 1
    window_size: int = 2048  # positions before the token's own block
    topk: int = 64  # blocks outside that window: the first ones and the token's own count among them
    dense_len: int = 8192  # a shorter sequence sees everything
    use_nope: bool = False  # blocks are scored before RoPE
    use_compress_lse: bool = True  # the softmax's denominator comes from keys that are compressed further

    @property
    def rule(self) -> BlockRule:
        """The same settings as the kernels take them."""
        local, scored = self.window_size // self.block_size + 1, max(0, self.topk - self.init_blocks - 1)
        return BlockRule(
            block=self.block_size,
            local_blocks=local,
            top_k=scored,
            dense_until=max(self.dense_len - 1, (self.init_blocks + scored + local) * self.block_size),
            first_blocks=self.init_blocks,
            kernel=self.kernel_size,
            stride=self.kernel_stride,
            coarsening=_COARSENING if self.use_compress_lse else 1,
        )

    def compressed_keys(self, keys: KvState) -> KvState:
        """Returns the cache of compressed keys that goes with a layer's KV cache."""
        return KvState(keys.layer, keys.heads, keys.key_dim, 0, ratio=self.kernel_stride, name="compressed keys")

    def source_keys(self, keys: KvState) -> KvState:
        """Returns the cache that the compressed keys are made from."""
        return KvState(keys.layer, keys.heads, keys.key_dim, 0, name="unrotated keys") if self.use_nope else keys
