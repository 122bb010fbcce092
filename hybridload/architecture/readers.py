"""Reads the blocks that most families spell alike. A family changes the rest with `dataclasses.replace`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hybridload._native import PAGE
from hybridload.architecture.spec import ImageInputs, Layer, Spec
from hybridload.blocks.attention import Attention
from hybridload.blocks.feed_forward import Experts, FeedForward
from hybridload.formats import limits
from hybridload.program.settings import Gating, Router
from hybridload.schema.config import Config
from hybridload.schema.rope import MOST_POSITIONS, read_rope, rope_parameters

_ACTIVATIONS = {"silu": Gating(), "swish": Gating(), "gelu_pytorch_tanh": Gating("gelu_tanh")}
EXPERT_COUNT = ("num_local_experts", "num_experts", "n_routed_experts")


def layer_count(config: Config) -> int:
    """Reads the number of layers."""
    return config.integer("num_hidden_layers", most=limits.LAYERS)


def head_width(config: Config) -> int:
    """Reads head_dim, which by default is the hidden size shared among the heads."""
    implied = config.integer("hidden_size") // config.integer("num_attention_heads")
    return min(config.integer("head_dim", implied, most=limits.HEAD_WIDTH), limits.HEAD_WIDTH) or 1


def attention_without_rope(config: Config) -> Attention:
    """Reads the heads and biases of attention."""
    heads, width = config.integer("num_attention_heads"), head_width(config)
    kv_heads = config.integer("num_key_value_heads", heads)
    config.require(heads % kv_heads == 0, f"has {heads} attention heads, which {kv_heads} KV heads cannot share")
    bias = config.flag("attention_bias")
    return Attention(heads, kv_heads, width, width**-0.5, None, bias=bias, output_bias=bias)


def attention(config: Config, rope_fields: Mapping[str, Any] | None = None) -> Attention:
    """Reads attention with its RoPE, from `rope_fields` if those are not the config's usual ones."""
    block = attention_without_rope(config)
    return replace(block, rope=read_rope(config, block.head_dim, rope_fields or rope_parameters(config)))


def mrope(config: Config, usual: Sequence[int]) -> ImageInputs:
    """Reads the sections of Qwen's M-RoPE."""
    sections = config.section(rope_parameters(config)).items("mrope_section", int) or usual
    return ImageInputs(rope_sections=(*sections, 0, 0)[:3])


def window(config: Config) -> int:
    """Reads the sliding window's length, which is 0 for none."""
    return config.integer("sliding_window", 0, least=0, most=MOST_POSITIONS)


def compression_ratio(config: Config, name: str) -> int:
    """Reads how many positions are pooled into one entry. A page of the cache must hold whole entries."""
    ratio = config.integer(name, least=2, most=PAGE)
    config.require(PAGE % ratio == 0, f"has {name} = {ratio}, which should divide {PAGE}")
    return ratio


def selected_blocks(config: Config, ratio_field: str, positions_field: str) -> tuple[int, int]:
    """Reads how many positions a block has, and how many blocks an indexer selects."""
    ratio, positions = compression_ratio(config, ratio_field), config.integer(positions_field, most=limits.SELECTED)
    config.require(positions % ratio == 0, f"has {positions_field} = {positions}, which is no multiple of {ratio}")
    return ratio, positions // ratio


def hash_constants(
    config: Config, name: str, count: int, most: int, usual: Callable[[], Sequence[int]]
) -> tuple[int, ...]:
    """Reads `count` constants of a hash of n-grams. A config may leave them out if they are the `usual` ones."""
    if stated := config.items(name, int):
        valid = len(stated) == count and all(0 <= each <= most for each in stated)
        config.require(valid, f"should have {count} numbers from 0 to {most:,} in {name}")
    return (1,) * count if config.findings.problems else tuple(stated or usual())


def kinds_of_layers(config: Config, name: str, kinds: Sequence[str], kind_at: Callable[[int], int]) -> list[str]:
    """Reads each layer's kind from the list `name`. Without it, `kind_at(layer)` gives an index into `kinds`."""
    count = layer_count(config)
    implied = [kinds[kind_at(index)] for index in range(count)]
    named = config.items(name, str)
    if unknown := set(named) - set(kinds):
        config.complain(f"has the unsupported layer type {min(unknown)!r:.60}")
    elif named:
        config.require(len(named) == count, f"has num_hidden_layers = {count}, but {len(named)} {name}")
    return named if len(named) == count and not unknown else implied


def flags_by_layer(config: Config, name: str, count: int, usual: Callable[[int], bool]) -> list[bool]:
    """Reads a list that has a 0 or a 1 for each of `count` layers. Without it, `usual(layer)` says."""
    flags = config.items(name, int)
    fits = len(flags) == count and set(flags) <= {0, 1}
    config.require(fits or not flags, f"has {count} layers, but {name} is not a 0 or a 1 for each")
    return [bool(flags[index]) if fits else usual(index) for index in range(count)]


def sparse_layers(config: Config, usual: Callable[[int], bool]) -> list[bool]:
    """Reads which layers have experts: from mlp_layer_types, or from moe_layer_freq as a list."""
    flags = flags_by_layer(config, "moe_layer_freq", layer_count(config), usual)
    kinds = kinds_of_layers(config, "mlp_layer_types", ("dense", "sparse"), flags.__getitem__)
    return [kind == "sparse" for kind in kinds]


def layer_types(config: Config, other: str, is_other: Callable[[int], bool]) -> list[str]:
    """Reads each layer's kind of attention: "full_attention" or `other`."""
    return kinds_of_layers(config, "layer_types", ("full_attention", other), is_other)


def feed_forward(config: Config, width: int | None = None, gating: Gating | None = None) -> FeedForward:
    """Reads a dense MLP, of intermediate_size and with hidden_act unless `width` and `gating` say otherwise."""
    gating = gating or _ACTIVATIONS[config.choice("hidden_act", tuple(_ACTIVATIONS), "silu")]
    return FeedForward(width or config.integer("intermediate_size"), gating, config.flag("mlp_bias"))


def expert_counts(config: Config) -> tuple[int, int]:
    """Reads how many routed experts a layer has, and how many of them a token uses."""
    count = config.integer(config.spelling(*EXPERT_COUNT), most=limits.EXPERTS)
    top_k = config.integer("num_experts_per_tok")
    config.require(top_k <= count, f"chooses {top_k} of only {count} experts")
    return count, top_k


def experts(config: Config, width_field: str, *, renormalize: bool, gating: Gating | None = None) -> Experts:
    """Reads routed experts with a plain softmax router, and no shared expert."""
    count, top_k = expert_counts(config)
    expert = replace(feed_forward(config, config.integer(width_field), gating), bias=False)
    return Experts(count, expert, Router(top_k, renormalize))


def sigmoid_experts(config: Config, scale_field: str) -> Experts:
    """Reads routed experts that are chosen by sigmoid and a bias, and whose weights sum to a scale."""
    block = experts(config, "moe_intermediate_size", renormalize=True)
    router = replace(block.router, scoring="sigmoid", choice_bias=True, scale=config.number(scale_field, 1.0))
    return replace(block, router=router)


def swiglu_limits(config: Config, name: str) -> list[float]:
    """Reads each layer's limit for `clamped`, and last the MTP layer's, which may be missing. 0 and null are none."""
    count = layer_count(config)
    listed = config.get(name, None) or [0] * count
    if not (isinstance(listed, list) and len(listed) >= count):
        config.complain(f"has {name} = {listed!r:.60}, which should have a number for each of its {count} layers")
        listed = [0] * count
    return [config.section({name: each}).number(name, 0, zero=True) for each in [*listed, 0][: count + 1]]


def clamped(block: FeedForward, limit: float) -> FeedForward:
    """Clamps an MLP's values, and its gate after the SiLU, unless the limit is 0."""
    return replace(block, gating=Gating("silu_then_clamp", limit=limit)) if limit else block


def model(config: Config, layer_at: Callable[[int], Layer]) -> Spec:
    """Reads the sizes of a whole model, whose layers `layer_at` gives by their index."""
    return Spec(
        vocabulary=config.integer("vocab_size"),
        hidden=config.integer("hidden_size"),
        context=config.integer("max_position_embeddings", most=MOST_POSITIONS),
        epsilon=config.number("rms_norm_eps"),
        tied=config.flag("tie_word_embeddings"),
        layers=tuple(layer_at(index) for index in range(layer_count(config))),
    )


def uniform(config: Config, layer: Layer) -> Spec:
    """Reads a model whose layers are all alike."""
    return model(config, lambda _: layer)
