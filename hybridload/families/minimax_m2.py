"""MiniMax-M2: experts chosen by sigmoid, norms across all heads' queries and keys, and RoPE on a part of each head."""

from dataclasses import replace

from hybridload.architecture import readers
from hybridload.architecture.family import Family, Fields, GgufFields
from hybridload.architecture.spec import Layer, Spec
from hybridload.architecture.tensors import build_table
from hybridload.blocks.attention import Attention
from hybridload.families.deepseek import SIGMOID
from hybridload.families.llama import MIXTRAL_NAMES
from hybridload.schema.config import Config
from hybridload.schema.rope import rope_parameters, rotary_share
from hybridload.schema.rows import Naming
from hybridload.schema.table import Table

# The release's own code reads these, and transformers has no other values.
_FIXED = {
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "shared_intermediate_size": 0,
    "layernorm_full_attention_beta": 1,
    "layernorm_mlp_beta": 1,
}


def partly_rotated_attention(config: Config) -> Attention:
    """Reads attention whose RoPE spans rotary_dim values of each head."""
    config.refuse("sliding_window")
    rope, width = rope_parameters(config), readers.head_width(config)
    if rotary := config.integer("rotary_dim", 0, most=width):
        rope.setdefault("partial_rotary_factor", rotary_share(rotary, width))
        share = config.section(rope).number("partial_rotary_factor")
        config.require(int(share * width) == rotary, f"has rotary_dim = {rotary}, but partial_rotary_factor = {share}")
    return readers.attention(config, rope)


def _describe(config: Config) -> Spec:
    for name, value in _FIXED.items():
        config.only(name, value)
    config.only("attn_type_list", [1] * len(config.items("attn_type_list", int)))  # 0 is MiniMax-M1's linear attention
    attention = replace(partly_rotated_attention(config), qk_norm="whole")
    experts = readers.experts(config, "intermediate_size", renormalize=True)
    router = replace(experts.router, scoring="sigmoid", choice_bias=True)
    return readers.uniform(config, Layer.of(attention, replace(experts, router=router)))


def _table(spec: Spec, naming: Naming) -> Table:
    table = build_table(spec, naming)
    for layer in spec.experts:  # as transformers names it in memory
        bias = table.parts[f"blk.{layer}.exp_probs_b.bias"]
        table.store("hf", f"model.layers.{layer}.mlp.e_score_correction_bias", [bias], usual=False)
    return table


def _from_gguf(fields: GgufFields) -> Fields:
    fields.only("expert_gating_func", SIGMOID)
    return {"scoring_func": "sigmoid"}  # without which llama.cpp's converter writes a file that it cannot run


def _to_gguf(config: Config, spec: Spec) -> Fields:
    return {"expert_gating_func": SIGMOID, "expert_feed_forward_length": config.integer("intermediate_size")}


MINIMAX_M2 = Family(
    name="minimax_m2",
    model_types=("minimax_m2",),
    class_name="MiniMaxM2ForCausalLM",
    architecture="minimax-m2",
    describe=_describe,
    defaults={"rms_norm_eps": 1e-6, "rope_theta": 5e6, "head_dim": 128},
    naming=Naming(hf={**MIXTRAL_NAMES, "mlp.gate.e_score_correction_bias": "block_sparse_moe.e_score_correction_bias"}),
    gguf_keys={"num_local_experts": ("expert_count", int), "rotary_dim": ("rope.dimension_count", int)},
    harmless_fields=(
        *("use_mtp", "num_mtp_modules"),
        *("mlp_intermediate_size", "shared_moe_mode", "layernorm_linear_attention_beta"),  # of blocks that it lacks
    ),
    harmless_keys=("expert_feed_forward_length",),
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
    table=_table,
    head_required_in_gguf=True,
)
