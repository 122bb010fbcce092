"""Mistral Small 4: DeepSeek's blocks, routed by softmax, with Ministral 3's temperature."""

import math
from dataclasses import replace

from hybridload.architecture.family import Fields, GgufFields
from hybridload.architecture.spec import Spec
from hybridload.architecture.tensors import build_table
from hybridload.blocks.attention import LatentAttention
from hybridload.blocks.feed_forward import Experts, stacked_experts
from hybridload.families.deepseek import (
    DEEPSEEK_V2,
    grouped_experts,
    is_v3,
    latent_attention,
    latent_from_gguf,
    sparse_after_dense,
)
from hybridload.families.ministral3 import ROPE_FIELDS, query_temperature
from hybridload.schema.config import Config
from hybridload.schema.rope import rope_parameters
from hybridload.schema.rows import Naming
from hybridload.schema.table import Table

_BETA, _LENGTH = "attention.temperature_scale", "attention.temperature_length"
_RELEASE_SHAPE, _RELEASE_BETA = (36, 128), 0.1  # its layers and experts


def _attention(config: Config) -> LatentAttention:
    """Reads latent attention with its temperature.

    Here partial_rotary_factor is the share that qk_rope_head_dim has of a whole head.
    """
    rope = rope_parameters(config)
    block = latent_attention(config, rope | {"partial_rotary_factor": 1.0})
    implied = block.qk_rope_head_dim / (block.qk_nope_head_dim + block.qk_rope_head_dim)
    stated = config.section(rope).number("partial_rotary_factor", implied)
    config.require(
        math.isclose(stated, implied, rel_tol=1e-3),
        f"has partial_rotary_factor = {stated}, but its qk_rope_head_dim is {implied:.3} of a head",
    )
    return replace(block, temperature=query_temperature(config))


def softmax_experts(config: Config) -> Experts:
    """Reads DeepSeek's experts as Mistral routes them: by softmax, with two votes for each group."""
    config.only("scoring_func", "softmax")
    experts = grouped_experts(config, "softmax", "group_limited_greedy")
    return replace(experts, router=replace(experts.router, group_votes=2))


def _describe(config: Config) -> Spec:
    config.refuse("sliding_window")
    return sparse_after_dense(config, _attention(config), softmax_experts(config))


def _table(spec: Spec, naming: Naming) -> Table:
    table = build_table(spec, naming)
    for layer in spec.experts:  # activations are not rounded to FP8 here
        table.unused |= {f"model.layers.{layer}.mlp.experts.{x}_proj_activation_scale" for x in ("gate_up", "down")}
    return table


def _beta_from_gguf(fields: GgufFields) -> float:
    """Reads the attention temperature, or else takes the release's. llama.cpp's converter leaves it out."""
    if fields.has(_BETA):
        return fields.number(_BETA, zero=True)
    lacking = f"{fields.origin} has no {_BETA}, so Mistral Small 4's is used: {_RELEASE_BETA}."
    shape = fields.get("block_count"), fields.get("expert_count")
    fields.report_guess(lacking, is_known_release=shape == _RELEASE_SHAPE)
    return _RELEASE_BETA


def _from_gguf(fields: GgufFields) -> Fields:
    values = latent_from_gguf(fields)
    rope = values["rope_parameters"]
    if rope.get("mscale_all_dim", 1) != 1:  # llama.cpp would scale the unrotated values otherwise than transformers
        fields.only("rope.scaling.yarn_log_multiplier", 0.1)
    length = fields.get(_LENGTH, None) or fields.get("context_length")
    fields.only(_LENGTH, rope.setdefault("original_max_position_embeddings", length))  # a config has one for both
    rope["llama_4_scaling_beta"] = _beta_from_gguf(fields)
    return values | {"head_dim": values["qk_nope_head_dim"] + values["head_dim"]}


def _to_gguf(config: Config, spec: Spec) -> Fields:
    temperature = query_temperature(config)
    keys = {_BETA: temperature.beta, _LENGTH: temperature.length} if temperature else {_BETA: 0.0}
    return DEEPSEEK_V2.to_gguf(config, spec) | keys


MISTRAL4 = replace(
    DEEPSEEK_V2,
    name="mistral4",
    model_types=("mistral4",),
    class_name="Mistral4ForCausalLM",
    architecture="mistral4",
    describe=_describe,
    defaults={
        "rms_norm_eps": 1e-6,
        "q_lora_rank": 1024,
        "first_k_dense_replace": 0,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
    },
    naming=Naming(expert_rows=stacked_experts),
    rope_fields=ROPE_FIELDS,
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
    # What is converted from Mistral's own format, as Mistral Large 3 is.
    also_claims={"deepseek2": lambda fields: bool(fields.get(_BETA, 0)) and not is_v3(fields)},
    table=_table,
)
