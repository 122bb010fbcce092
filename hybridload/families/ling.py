"""Ling 3: Kimi Delta Attention with gates of full rank, and in the last layer of each group, gated latent attention."""

from dataclasses import replace

import numpy as np

from hybridload.architecture import readers
from hybridload.architecture.family import Fields, GgufFields
from hybridload.architecture.mtp_spec import GGUF_NAMES, MtpSpec
from hybridload.architecture.spec import Layer, Spec
from hybridload.architecture.tensors import build_table
from hybridload.blocks.attention import LatentAttention
from hybridload.blocks.feed_forward import Experts
from hybridload.blocks.recurrent import KimiDelta
from hybridload.families.deepseek import (
    SIGMOID,
    feed_forwards,
    grouped_experts,
    latent_attention,
    latent_from_gguf,
    latent_to_gguf,
)
from hybridload.families.kimi_linear import KIMI_LINEAR, least_log_decay
from hybridload.formats import limits
from hybridload.schema.config import Config
from hybridload.schema.rope import rope_parameters
from hybridload.schema.rows import Naming
from hybridload.schema.table import Table, Transform

_LIMITS = {"expert_swiglu_limit_list": "swiglu_clamp_exp", "share_expert_swiglu_limit_list": "swiglu_clamp_shexp"}
_FLASH, _FLASH_LIMITS = (42, 512), ([0] * 35 + [4] * 7, [0] * 34 + [5] * 6 + [7] * 2)  # its layers and experts
_AS_RELEASED = {  # transformers has no other values for these
    "no_kda_lora": True,
    "linear_silu": True,
    "gated_attention_proj_granularity_type": "head_wise",
    "moe_router_enable_expert_bias": True,
    "score_function": "sigmoid",
}
_SWITCHED_OFF = """
    use_kda_lora use_mla_nope use_nGPT use_bias use_qkv_bias scale_router_input value_norm up_proj_norm norm_head
    num_kv_heads_for_linear_attn mtp_use_kda
""".split()  # noqa: SIM905
_UNSIGNED = Transform(values=(np.exp, lambda x: np.log(np.abs(x))))
_NAMES = {"self_attn.": "attention.", "mlp.gate.e_score_correction_bias": "mlp.gate.expert_bias"}
_NAMING = Naming(
    embedding="model.word_embeddings",
    hf=_NAMES,
    gguf={"ssm_f.": "ssm_f_a.", "ssm_g.": "ssm_g_a."},
    reads_usual_names=True,
)


def _linear(config: Config) -> KimiDelta:
    """Reads the linear attention. transformers saves its sizes under other names, and RoPE's width as head_dim."""
    heads, head_dim, kernel = (
        config.integer(saved, config.integer(released, most=1024), most=1024)
        for saved, released in (
            ("linear_num_heads", "num_attention_heads"),
            ("linear_head_dim", "head_dim"),
            ("linear_conv_kernel_dim", "short_conv_kernel_size"),
        )
    )
    bound = least_log_decay(config, config.get("kda_lower_bound"))
    return KimiDelta(
        heads=heads,
        head_dim=head_dim,
        conv_kernel=kernel,
        least_log_decay=bound if config.flag("kda_safe_gate") else None,
        low_rank_decay=False,
        low_rank_gate=False,
    )


def _attention(config: Config) -> LatentAttention:
    """Its partial_rotary_factor is a share of head_dim, and so only repeats qk_rope_head_dim."""
    rope_fields = {name: value for name, value in rope_parameters(config).items() if name != "partial_rotary_factor"}
    return replace(latent_attention(config, rope_fields or {"rope_type": "default"}), output_gate="head")


def _experts(config: Config) -> Experts:
    experts = grouped_experts(config)
    width = config.integer("moe_shared_expert_intermediate_size", experts.expert.width)
    shared = experts.shared and replace(experts.shared, width=experts.shared.width // experts.expert.width * width)
    return replace(experts, shared=shared)


def _clamped(experts: Experts, routed: float, shared: float) -> Experts:
    own = experts.shared and readers.clamped(experts.shared, shared)
    return replace(experts, expert=readers.clamped(experts.expert, routed), shared=own)


def _describe(config: Config) -> Spec:
    config.only("hidden_act", "silu", "swish")  # the convolution's too
    if "BailingMoeV2_5ForCausalLM" in config.items("architectures", str):  # Ling 2.5 and 2.6 have this model_type too
        config.only("architectures", [LING.class_name])
    for name, value in _AS_RELEASED.items():
        config.only(name, value)
    config.refuse(*_SWITCHED_OFF)
    count, group = readers.layer_count(config), config.integer("layer_group_size", most=limits.LAYERS)
    kinds = readers.layer_types(
        config, "linear_attention", lambda index: (index + 1) % group > 0 and index < count - count % group
    )
    mixers = {"linear_attention": _linear(config), "full_attention": _attention(config)}
    seconds = feed_forwards(config, _experts(config))
    routed, shared = (readers.swiglu_limits(config, name) for name in _LIMITS)

    def layer_at(index: int) -> Layer:
        if isinstance(second := seconds[index], Experts):
            second = _clamped(second, routed[index], shared[index])
        return Layer.of(mixers[kinds[index]], second)

    return readers.model(config, layer_at)


def _mtp_layer(config: Config, _: Spec) -> Layer:
    routed, shared = (readers.swiglu_limits(config, name)[-1] for name in _LIMITS)
    return Layer.of(_attention(config), _clamped(_experts(config), routed, shared))


def _table(spec: Spec, naming: Naming) -> Table:
    table = build_table(spec, naming)
    table.add_aliases({".o_proj.": ".dense."}, {"word_embeddings": "embed_tokens"})  # as transformers has them
    for index, layer in enumerate(spec.layers):
        if layer.find(KimiDelta):  # llama.cpp's GGUFs have A without its sign, and those of forks may not
            part = table.parts[f"blk.{index}.ssm_a"]
            table.store("gguf", part.name, [part], _UNSIGNED, shape=(part.rows, 1))
        else:
            part = table.parts[f"blk.{index}.attn_output.weight"]
            table.store("hf", f"{naming.layers}.{index}.attention.dense.weight", [part])
    return table


def _from_gguf(fields: GgufFields) -> Fields:
    fields.only("kda.safe_gate", True)
    fields.only("expert_gating_func", SIGMOID)
    fields.refuse("rope.scaling.yarn_log_multiplier")  # llama.cpp would not scale the scores by it
    kinds = ["full_attention" if each else "linear_attention" for each in fields.by_layer("attention.head_count_kv")]
    values = latent_from_gguf(fields) | {
        **_AS_RELEASED,
        "layer_types": kinds,
        "layer_group_size": [*kinds, "full_attention"].index("full_attention") + 1,
        "head_dim": fields.integer("kda.head_dim"),
        "kda_safe_gate": True,
        "kda_lower_bound": fields.get("kda.gate_lower_bound"),
    }
    if width := fields.integer("expert_shared_feed_forward_length", 0, least=0):
        values["moe_shared_expert_intermediate_size"] = width // fields.integer("expert_shared_count", 1)
    if (len(kinds), fields.get("expert_count", 0)) == _FLASH and not any(map(fields.has, _LIMITS.values())):
        fields.note(f"{fields.origin} has the shape of Ling-3.0-flash, and lacks its SwiGLU limits, which are used.")
        return values | dict(zip(_LIMITS, _FLASH_LIMITS))
    listed = {name: fields.get(key, None) for name, key in _LIMITS.items()}  # which goes on for the MTP layer
    return values | {name: x if isinstance(x, list) else [x] * len(kinds) for name, x in listed.items()}


def _to_gguf(config: Config, spec: Spec) -> Fields:
    linear, shared = _linear(config), _experts(config).shared
    moes = [layer.find(Experts) for layer in spec.layers]
    return latent_to_gguf(_attention(config), config, spec) | {
        "swiglu_clamp_exp": [each.expert.gating.limit if each else 0.0 for each in moes],
        "swiglu_clamp_shexp": [each.shared.gating.limit if each and each.shared else 0.0 for each in moes],
        "attention.head_count_kv": [0 if layer.find(KimiDelta) else 1 for layer in spec.layers],
        "kda.head_dim": linear.head_dim,
        "kda.safe_gate": linear.least_log_decay is not None,
        "kda.gate_lower_bound": linear.least_log_decay or 0.0,
        "ssm.conv_kernel": linear.conv_kernel,
        "expert_shared_feed_forward_length": shared.width if shared else 0,
    }


LING = replace(
    KIMI_LINEAR,
    name="bailing_hybrid",
    model_types=("bailing_hybrid", "bailing_moe_v3", "bailing_moe_v3_vl"),
    class_name="BailingMoeV3ForCausalLM",
    architecture="bailingmoe3",
    describe=_describe,
    defaults={
        "rms_norm_eps": 1e-6,
        "rope_theta": 6e6,
        "max_position_embeddings": 2**18,
        "first_k_dense_replace": 2,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
        "layer_group_size": 6,
        "kda_safe_gate": True,
        "kda_lower_bound": -5.0,
    },
    naming=_NAMING,
    aliases={**KIMI_LINEAR.aliases, **dict(zip(_LIMITS, ("swiglu_limits", "swiglu_limits_shared")))},
    gguf_keys={
        **{name.replace("n_shared_", "num_shared_"): key for name, key in KIMI_LINEAR.gguf_keys.items()},
        "short_conv_kernel_size": ("ssm.conv_kernel", int),
    },
    harmless_fields=(
        *("qk_head_dim", "num_key_value_heads", "rotary_dim"),  # these follow from the others
        *("use_qk_norm", "group_norm_size", "max_window_layers"),  # of kinds of attention that it does not have
        *("router_dtype", "seq_aux", "embedding_dropout", "output_dropout"),
        *("mrope_section", "image_patch_token", "image_start_token", "video_patch_token", "video_start_token"),
    ),
    rope_fields=("video_rope",),
    harmless_keys=("attention.key_length",),
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
    table=_table,
    head_required_in_gguf=False,
    mtp=MtpSpec(
        layer=_mtp_layer,
        hf={"model.layers.0.": "model.layers.{}.", "model.norm.": "model.layers.{}.final_layernorm."}
        | {"model.word_embeddings.": "model.layers.{}.word_embeddings.", "lm_head.": "model.layers.{}.lm_head."},
        gguf=GGUF_NAMES | {"output_norm.": "blk.{}.layer_output_norm."},
        naming=replace(_NAMING, hf=_NAMES | {"self_attn.o_proj.": "attention.dense."}),
    ),
)
