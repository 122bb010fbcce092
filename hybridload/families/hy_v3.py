"""Tencent's Hy3: Qwen3's attention, and experts that are chosen by sigmoid, with a shared one."""

from dataclasses import replace

from hybridload.architecture import readers
from hybridload.architecture.family import Family, Fields, GgufFields
from hybridload.architecture.mtp_spec import HF_NAMES, MtpSpec
from hybridload.architecture.spec import Spec
from hybridload.architecture.tensors import build_table
from hybridload.families.deepseek import SIGMOID, sparse_after_dense
from hybridload.schema.config import Config
from hybridload.schema.rows import Naming
from hybridload.schema.table import Table

_SHARED_WIDTH = "expert_shared_feed_forward_length"


def _describe(config: Config) -> Spec:
    for name in ("qk_norm", "route_norm", "moe_router_use_sigmoid", "moe_router_enable_expert_bias"):
        config.only(name, True)  # other servers read these, and transformers has no other values
    config.refuse("attention_bias", "mlp_bias")
    experts = readers.sigmoid_experts(config, "router_scaling_factor")
    config.only("expert_hidden_dim", experts.expert.width)
    shared = readers.feed_forward(config, config.integer("num_shared_experts", most=64) * experts.expert.width)
    attention = replace(readers.attention(config), qk_norm="head")
    return sparse_after_dense(config, attention, replace(experts, shared=shared))


def _table(spec: Spec, naming: Naming) -> Table:
    table = build_table(spec, naming)
    table.add_aliases({"mlp.expert_bias": "mlp.e_score_correction_bias"})  # as transformers names it in memory
    return table


def _from_gguf(fields: GgufFields) -> Fields:
    fields.only("expert_gating_func", 0, SIGMOID)
    width = fields.integer("expert_feed_forward_length")
    count, rest = divmod(fields.integer(_SHARED_WIDTH, width), width)
    fields.require(rest == 0, f"has an {_SHARED_WIDTH} that is no multiple of an expert's width")
    return {
        "mlp_layer_types": fields.mlp_layer_types(),
        "num_shared_experts": count,
        "route_norm": fields.flag("expert_weights_norm"),
        "router_scaling_factor": fields.number("expert_weights_scale", 1.0),
    }


def _to_gguf(config: Config, spec: Spec) -> Fields:
    shared = config.integer("num_shared_experts") * config.integer("moe_intermediate_size")
    return {"expert_gating_func": SIGMOID, "expert_weights_norm": True, _SHARED_WIDTH: shared}


HY_V3 = Family(
    name="hy_v3",
    model_types=("hy_v3",),
    class_name="HYV3ForCausalLM",
    architecture="hy_v3",
    describe=_describe,
    defaults={
        "rms_norm_eps": 1e-5,
        "rope_theta": 11_158_840.0,
        "head_dim": 128,
        "first_k_dense_replace": 1,
        "num_shared_experts": 1,
        "router_scaling_factor": 2.826,
    },
    naming=Naming(
        hf={
            "mlp.gate.": "mlp.router.gate.",
            "mlp.gate.e_score_correction_bias": "mlp.expert_bias",
            "mlp.shared_experts.": "mlp.shared_mlp.",
        },
        gguf={"exp_probs_b.bias": "exp_probs_b"},  # GGUFs from before llama.cpp had the family keep the suffix
        reads_usual_names=True,
    ),
    gguf_keys={
        "num_experts": ("expert_count", int),
        "moe_intermediate_size": ("expert_feed_forward_length", int),
        "router_scaling_factor": ("expert_weights_scale", float),
    },
    harmless_fields=(
        *("enable_attention_fp32_softmax", "enable_lm_head_fp32", "enable_moe_fp32_combine"),  # all are float32 here
        *("attn_impl", "use_grouped_mm", "eod_token_id"),
    ),
    harmless_keys=("leading_dense_block_count", "expert_shared_count"),  # the tensors and the width show these
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
    table=_table,
    mtp=MtpSpec(hf=HF_NAMES | {"model.norm.": "model.layers.{}.final_layernorm."}),
)
