"""Kimi-K3: Kimi-Linear with attention residuals, experts in a latent space, SiTU and more gates. K3.1 adds DSA."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hybridload.architecture import readers
from hybridload.architecture.family import Fields, GgufFields
from hybridload.architecture.spec import Layer, Spec
from hybridload.blocks.attention_residuals import AttentionResidual
from hybridload.blocks.base import Sublayer
from hybridload.blocks.indexers import LightningIndexer
from hybridload.blocks.recurrent import KimiDelta
from hybridload.families.deepseek import SIGMOID, feed_forwards, grouped_experts, latent_attention_without_rope
from hybridload.families.kimi_linear import (
    BLOCK,
    KIMI_LINEAR,
    hybrid_from_gguf,
    kimi_delta,
    kinds_of_attention,
    least_log_decay,
)
from hybridload.formats import limits
from hybridload.program.settings import Gating
from hybridload.schema.config import Config

_RESIDUALS = (("attn_res", "self_attention_res"), ("ffn_res", "mlp_res"))  # of a layer's two sublayers
_INDEXER_KEYS = {"index_num_heads": "head_count", "index_head_dim": "key_length", "index_topk": "top_k"}


def _is_k3(values: Mapping[str, Any]) -> bool:
    """The releases' text models call themselves kimi_linear."""
    is_kimi = values.get("model_type") in ("kimi_linear", "kimi_k3", "kimi_k31")
    return is_kimi and bool(values.get("attn_res_block_size"))


def _linear(config: Config) -> KimiDelta:
    block = config.section(config.block(BLOCK))
    bound = least_log_decay(config, block.get("gate_lower_bound", None))
    return replace(kimi_delta(config), least_log_decay=bound, low_rank_gate=not block.flag("use_full_rank_gate"))


def _indexer(config: Config, kinds: list[str]) -> LightningIndexer:
    block = config.section(config.block("dsa_config"))
    block.only("dsa_layers", [number for number, kind in enumerate(kinds, 1) if kind == "full_attention"])
    block.only("index_k_norm_type", "layernorm")
    block.only("index_topk_freq", 1)
    block.refuse("index_rope_dim")
    indexer = LightningIndexer(
        heads=block.integer("index_num_heads", most=limits.HEAD_WIDTH),
        head_dim=block.integer("index_head_dim", most=limits.HEAD_WIDTH),
        top_k=block.integer("index_topk", most=limits.SELECTED),
        rope=None,
        q_lora_rank=config.integer("q_lora_rank"),
        epsilon=block.number("index_norm_eps", config.number("rms_norm_eps")),
    )
    block.refuse(*sorted(block.values.keys() - block.asked - {"index_skip_topk_offset"}))  # where sharing would start
    return indexer


def _with_attention_residuals(spec: Spec, block_size: int) -> Spec:
    count, layers = 1 + -(-len(spec.layers) // block_size), []
    for index, layer in enumerate(spec.layers):
        sublayers: list[Sublayer] = []
        for sublayer, (name, hf_name) in zip(layer.sublayers, _RESIDUALS):
            starts = index % block_size == 0 and not sublayers
            filled = 1 + index // block_size + (not starts)
            block = AttentionResidual(
                count=count, sublayer=sublayer, name=name, hf_name=hf_name, filled=filled, starts_block=starts
            )
            sublayers.append(Sublayer(block))
        layers.append(Layer(tuple(sublayers)))
    merge = AttentionResidual(count=count, name="output_res", hf_name="model.output_attn_res", filled=count)
    return replace(spec, layers=tuple(layers), merge=merge)


def _describe(config: Config) -> Spec:
    config.only("mla_use_nope", True)
    config.only("moe_router_activation_func", "sigmoid")
    config.only("hidden_act", "situ")
    gating = Gating("situ", config.number("activation_situ_beta"), config.number("activation_situ_linear_beta"))
    kinds = kinds_of_attention(config, "gate_lower_bound", "use_full_rank_gate")
    attention = replace(
        latent_attention_without_rope(config),
        output_gate="value" if config.flag("mla_use_output_gate") else None,
        indexer=_indexer(config, kinds) if config.has("dsa_config") else None,
    )
    experts = replace(
        grouped_experts(config, gating=gating),
        latent=(latent := config.integer("routed_expert_hidden_size", 0, least=0)),
        latent_norm=config.flag("latent_moe_use_norm") and latent > 0,
    )
    mixers = {"linear_attention": _linear(config), "full_attention": attention}
    second = feed_forwards(config, experts, gating)
    spec = readers.model(config, lambda index: Layer.of(mixers[kinds[index]], second[index]))
    return _with_attention_residuals(spec, config.integer("attn_res_block_size", most=limits.LAYERS))


def _from_gguf(fields: GgufFields) -> Fields:
    fields.only("expert_gating_func", SIGMOID)
    values = hybrid_from_gguf(fields)
    values[BLOCK] |= {"use_full_rank_gate": True, "gate_lower_bound": fields.get("kda.gate_lower_bound", None)}
    return values | {
        "hidden_act": "situ",
        "mla_use_nope": True,
        "moe_router_activation_func": "sigmoid",
        "mla_use_output_gate": fields.any_layer_has("attn_gate.weight"),
        "latent_moe_use_norm": fields.any_layer_has("ffn_routed_norm.weight"),
    }


def _to_gguf(config: Config, spec: Spec) -> Fields:
    bound = _linear(config).least_log_decay
    return KIMI_LINEAR.to_gguf(config, spec) | ({"kda.gate_lower_bound": bound} if bound else {})


def _sparse_from_gguf(fields: GgufFields) -> Fields:
    values = _from_gguf(fields)
    layers = values[BLOCK]["full_attn_layers"]
    everywhere = [True] * max(fields.layer_count(), 0)
    fields.only("attention.indexer.types", everywhere, [each + 1 in layers for each in range(len(everywhere))])
    block: Fields = {name: fields.integer(f"attention.indexer.{key}") for name, key in _INDEXER_KEYS.items()}
    block |= {"dsa_layers": layers, "index_norm_eps": fields.number("attention.layer_norm_epsilon", 1e-5)}
    return values | {"dsa_config": block}


def _sparse_to_gguf(config: Config, spec: Spec) -> Fields:
    block = config.section(config.block("dsa_config"))
    keys: Fields = {f"attention.indexer.{key}": block.integer(name) for name, key in _INDEXER_KEYS.items()}
    keys["attention.layer_norm_epsilon"] = block.number("index_norm_eps", spec.epsilon)
    return _to_gguf(config, spec) | keys


KIMI_K3 = replace(
    KIMI_LINEAR,
    name="kimi_k3",
    model_types=("kimi_k3",),
    class_name="KimiK3ForConditionalGeneration",
    architecture="kimi-k3",
    describe=_describe,
    recognizes=lambda values: _is_k3(values) and not values.get("dsa_config"),
    naming=replace(
        KIMI_LINEAR.naming,
        hf={
            **KIMI_LINEAR.naming.hf,
            "mlp.fc1_latent_proj.": "block_sparse_moe.routed_expert_down_proj.",
            "mlp.fc2_latent_proj.": "block_sparse_moe.routed_expert_up_proj.",
            "mlp.latent_norm.": "block_sparse_moe.routed_expert_norm.",
        },
        gguf={"ffn_latent_": "ffn_routed_"},
        shapes={},
    ),
    gguf_keys={
        **KIMI_LINEAR.gguf_keys,
        "routed_expert_hidden_size": ("expert_latent_length", int),
        "activation_situ_beta": ("activation.situ_beta", float),
        "activation_situ_linear_beta": ("activation.situ_linear_beta", float),
        "attn_res_block_size": ("attn_res.block_size", int),
    },
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
)

KIMI_K31 = replace(
    KIMI_K3,
    name="kimi_k31",
    model_types=("kimi_k31",),
    class_name="KimiK31ForConditionalGeneration",
    architecture="kimi-k31",
    recognizes=lambda values: _is_k3(values) and bool(values.get("dsa_config")),
    from_gguf=_sparse_from_gguf,
    to_gguf=_sparse_to_gguf,
)
