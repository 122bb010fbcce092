"""Kimi-Linear: three layers of Kimi Delta Attention to one of latent attention without RoPE."""

from dataclasses import replace

from hybridload.architecture import readers
from hybridload.architecture.family import Fields, GgufFields
from hybridload.architecture.spec import Layer, Spec
from hybridload.architecture.tensors import build_table
from hybridload.blocks.recurrent import KimiDelta
from hybridload.families.deepseek import (
    DEEPSEEK_V3,
    feed_forwards,
    grouped_experts,
    latent_attention_without_rope,
    latent_from_gguf,
    latent_to_gguf,
)
from hybridload.families.llama import MIXTRAL_NAMES
from hybridload.schema.config import Config
from hybridload.schema.rows import Naming
from hybridload.schema.table import Table

BLOCK = "linear_attn_config"
# The names in that block, and those that transformers also takes outside it.
_SIZES = {
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}
_OF_KIMI_K3 = ("mla_use_output_gate", "routed_expert_hidden_size", "dsa_config")
_BY_HEAD = (1, 1, -1, 1)


def kimi_delta(config: Config) -> KimiDelta:
    """Reads Kimi Delta Attention, from linear_attn_config or from the flat fields."""
    block = config.section(config.block(BLOCK))
    heads, head_dim, kernel = (
        block.integer(name, most=1024) if block.has(name) else config.integer(outside, most=1024)
        for name, outside in _SIZES.items()
    )
    return KimiDelta(heads=heads, head_dim=head_dim, conv_kernel=kernel)


def least_log_decay(config: Config, bound: object) -> float | None:
    """Checks a config's lower bound on the logarithm of the decay, if it has one."""
    valid = isinstance(bound, int | float) and -1e30 < bound < 0
    config.require(valid or bound is None, f"bounds its decay at {bound!r:.40}, which should be a negative number")
    return float(bound) if valid and isinstance(bound, int | float) else None


def kinds_of_attention(config: Config, *further: str) -> list[str]:
    """Reads each layer's kind of attention. The lists in linear_attn_config count from 1.

    Beside those and the sizes, that block may only have the `further` fields.
    """
    block = config.section(config.block(BLOCK))
    for name, value in block.values.items():
        if value and name not in (*_SIZES, "kda_layers", "full_attn_layers", *further):
            config.complain(f"sets {name!r:.60} in {BLOCK}, which is not supported", config.WITHOUT_SUPPORT)
    if config.has("layer_types") or not (block.has("kda_layers") and block.has("full_attn_layers")):
        return readers.layer_types(config, "linear_attention", lambda index: index == 0 or index % 4 > 0)
    linear, full, count = (
        block.items("kda_layers", int),
        block.items("full_attn_layers", int),
        readers.layer_count(config),
    )
    config.require(
        sorted(linear + full) == list(range(1, count + 1)),
        f"should have each layer from 1 to {count} once in kda_layers or full_attn_layers",
    )
    return readers.layer_types(config, "linear_attention", lambda index: index + 1 in linear)


def _describe(config: Config) -> Spec:
    config.only("hidden_act", "silu", "swish")  # the convolution's too
    config.only("mla_use_nope", True)
    config.only("moe_router_activation_func", "sigmoid")
    config.refuse(*_OF_KIMI_K3)
    kinds = kinds_of_attention(config)
    mixers = {"linear_attention": kimi_delta(config), "full_attention": latent_attention_without_rope(config)}
    second = feed_forwards(config, grouped_experts(config))
    return readers.model(config, lambda index: Layer.of(mixers[kinds[index]], second[index]))


def _table(spec: Spec, naming: Naming) -> Table:
    table = build_table(spec, naming)
    table.add_aliases({".block_sparse_moe.": ".mlp."})  # as transformers names the experts in memory
    table.add_aliases({".mlp.": ".block_sparse_moe."})  # and as it saves even the dense layers
    return table


def hybrid_from_gguf(fields: GgufFields) -> Fields:
    """Turns the keys of both kinds of attention, and of the experts, into config fields."""
    numbered = list(enumerate(fields.by_layer("attention.head_count_kv"), 1))
    block = {
        "num_heads": fields.integer("attention.head_count"),
        "head_dim": fields.integer("kda.head_dim"),
        "short_conv_kernel_size": fields.integer("ssm.conv_kernel"),
        "kda_layers": [number for number, kv_heads in numbered if not kv_heads],
        "full_attn_layers": [number for number, kv_heads in numbered if kv_heads],
    }
    return latent_from_gguf(fields, may_lack_keys=False) | {BLOCK: block, "rope_parameters": None}


def _from_gguf(fields: GgufFields) -> Fields:
    fields.only("expert_weights_norm", True)  # which llama.cpp does without the key
    return hybrid_from_gguf(fields) | {"norm_topk_prob": True}


def _to_gguf(config: Config, spec: Spec) -> Fields:
    linear = kimi_delta(config)
    return latent_to_gguf(latent_attention_without_rope(config), config, spec) | {
        "attention.head_count_kv": [0 if layer.find(KimiDelta) else 1 for layer in spec.layers],
        "kda.head_dim": linear.head_dim,
        "ssm.conv_kernel": linear.conv_kernel,
    }


KIMI_LINEAR = replace(
    DEEPSEEK_V3,
    name="kimi_linear",
    model_types=("kimi_linear",),
    class_name="KimiLinearForCausalLM",
    architecture="kimi-linear",
    describe=_describe,
    defaults={
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 2**20,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.446,
    },
    naming=Naming(
        hf={usual: own for usual, own in MIXTRAL_NAMES.items() if usual != "mlp."}
        | {f"mlp.{module}.": f"block_sparse_moe.{module}." for module in ("gate", "shared_experts")},
        shapes=dict.fromkeys(("self_attn.A_log", "self_attn.forget_gate.A_log", "ssm_a"), _BY_HEAD),
    ),
    aliases={
        "max_position_embeddings": "model_max_length",
        "norm_topk_prob": "moe_renormalize",
        "n_group": "num_expert_group",
        "num_experts_per_tok": "num_experts_per_token",
        "n_shared_experts": "num_shared_experts",
    },
    gguf_keys={name.replace("n_routed_", "num_"): key for name, key in DEEPSEEK_V3.gguf_keys.items()},
    harmless_fields=(
        *DEEPSEEK_V3.harmless_fields,
        *("rope_theta", "rope_scaling", "rope_parameters", "use_grouped_topk"),  # nothing reads these
        *_SIZES.values(),  # beside the block
    ),
    harmless_keys=("attention.key_length", "rope."),
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
    claims=None,
    table=_table,
    head_required_in_gguf=True,
    mtp=None,
)
