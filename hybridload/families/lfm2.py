"""LFM2 and LFM2.5, dense or with experts: gated short convolutions, and attention in about every third layer."""

from dataclasses import replace

from hybridload.architecture import readers
from hybridload.architecture.family import Family, Fields, GgufFields
from hybridload.architecture.spec import Layer, Spec
from hybridload.blocks.attention import Attention
from hybridload.blocks.base import Block
from hybridload.blocks.feed_forward import FeedForward
from hybridload.blocks.short_convolution import ShortConvolution
from hybridload.families.deepseek import SIGMOID
from hybridload.schema.config import Config
from hybridload.schema.rows import Naming

_MATRICES = {"gate": "w1", "down": "w2", "up": "w3"}
_NAMES = {
    "input_layernorm.": "operator_norm.",
    "post_attention_layernorm.": "ffn_norm.",
    "self_attn.q_norm.": "self_attn.q_layernorm.",
    "self_attn.k_norm.": "self_attn.k_layernorm.",
    "self_attn.o_proj.": "self_attn.out_proj.",
    "mlp.": "feed_forward.",
    "mlp.gate.e_score_correction_bias": "feed_forward.expert_bias",
    **{
        f"mlp.{expert}{usual}_proj.": f"feed_forward.{expert}{own}."
        for usual, own in _MATRICES.items()
        for expert in ("", "experts.{}.")
    },
}


def _mixers(config: Config) -> list[Block]:
    config.refuse("sliding_window", "attention_bias", "mlp_bias")
    attention = replace(readers.attention(config), qk_norm="head")
    kernel, bias = config.integer("conv_L_cache", least=2, most=1024), config.flag("conv_bias")
    convolution = ShortConvolution(width=config.integer("hidden_size"), kernel=kernel, bias=bias)
    attending = config.items("full_attn_idxs", int)
    kinds = readers.layer_types(config, "conv", lambda index: config.has("full_attn_idxs") and index not in attending)
    return [convolution if kind == "conv" else attention for kind in kinds]


def _dense_width(config: Config) -> int:
    """Reads the MLP's width, which the config may give as that of an MLP without a gate, as Meta's Llama code does."""
    width = config.integer("block_ff_dim" if config.has("block_ff_dim") else "intermediate_size")
    multiplier, step = config.number("block_ffn_dim_multiplier", 0, zero=True), config.integer("block_multiple_of")
    if not config.flag("block_auto_adjust_ff_dim"):
        return width
    return -(-int(multiplier * (2 * width // 3)) // step) * step if multiplier else 2 * width // 3


def _dense(config: Config) -> Spec:
    mixers, dense = _mixers(config), FeedForward(_dense_width(config))
    return readers.model(config, lambda index: Layer.of(mixers[index], dense))


def _with_experts(config: Config) -> Spec:
    mixers, dense = _mixers(config), FeedForward(config.integer("intermediate_size"))
    experts = readers.experts(config, "moe_intermediate_size", renormalize=config.flag("norm_topk_prob"))
    scale, choice_bias = config.number("routed_scaling_factor"), config.flag("use_expert_bias")
    experts = replace(experts, router=replace(experts.router, scoring="sigmoid", scale=scale, choice_bias=choice_bias))
    first = config.integer("num_dense_layers", least=0)
    return readers.model(config, lambda index: Layer.of(mixers[index], dense if index < first else experts))


def _from_gguf(fields: GgufFields) -> Fields:
    fields.refuse("attention.sliding_window")
    fields.only("decision.block_count", 0)
    kv_heads = fields.by_layer("attention.head_count_kv")
    kinds = ["full_attention" if count else "conv" for count in kv_heads]
    return {"layer_types": kinds, "num_key_value_heads": max(kv_heads) or None}


def _experts_from_gguf(fields: GgufFields) -> Fields:
    fields.only("expert_gating_func", SIGMOID)
    fields.only("expert_weights_norm", True)  # which llama.cpp does without the key
    scale = fields.number("expert_weights_scale", 1.0, zero=True) or 1.0
    dense = fields.integer("leading_dense_block_count", 0, least=0)
    return _from_gguf(fields) | {"num_dense_layers": dense, "routed_scaling_factor": scale}


def _to_gguf(config: Config, spec: Spec) -> Fields:
    attentions = (layer.find(Attention) for layer in spec.layers)
    return {"attention.head_count_kv": [block.kv_heads if block else 0 for block in attentions]}


def _experts_to_gguf(config: Config, spec: Spec) -> Fields:
    return _to_gguf(config, spec) | {
        "expert_gating_func": SIGMOID,
        "expert_weights_scale": config.number("routed_scaling_factor"),
        "leading_dense_block_count": config.integer("num_dense_layers", least=0),
    }


_DEFAULTS = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "tie_word_embeddings": True, "conv_L_cache": 3}
LFM2 = Family(
    name="lfm2",
    model_types=("lfm2",),
    class_name="Lfm2ForCausalLM",
    architecture="lfm2",
    describe=_dense,
    defaults={**_DEFAULTS, "block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256},
    naming=Naming(final_norm="model.embedding_norm", hf=_NAMES, gguf={"output_norm.": "token_embd_norm."}),
    aliases={"rms_norm_eps": "norm_eps", "tie_word_embeddings": "tie_embedding"},
    gguf_keys={"conv_L_cache": ("shortconv.l_cache", int)},
    harmless_fields=("block_", "conv_", "num_heads", "use_pos_enc", "model_name"),  # for training, or repeated
    from_gguf=lambda fields: _from_gguf(fields) | {"block_auto_adjust_ff_dim": False},
    to_gguf=lambda config, spec: _to_gguf(config, spec) | {"feed_forward_length": _dense_width(config)},
)
LFM2_MOE = replace(
    LFM2,
    name="lfm2_moe",
    model_types=("lfm2_moe",),
    class_name="Lfm2MoeForCausalLM",
    architecture="lfm2moe",
    describe=_with_experts,
    defaults=_DEFAULTS
    | {"num_dense_layers": 2, "use_expert_bias": True, "norm_topk_prob": True, "routed_scaling_factor": 1.0},
    gguf_keys={
        **LFM2.gguf_keys,
        "num_experts": ("expert_count", int),
        "moe_intermediate_size": ("expert_feed_forward_length", int),
    },
    from_gguf=_experts_from_gguf,
    to_gguf=_experts_to_gguf,
)
