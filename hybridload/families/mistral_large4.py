"""Mistral Large 4: latent attention with GLM-5's shared indexers, and Mistral Small 4's experts.

Its RoPE has learned frequencies (LeRoPE), and some layers have none. Queries are scaled by position (SSMax), and some
layers read an earlier one's KV cache. The safetensors have Mistral's own names.
"""

import math
from dataclasses import replace

import numpy as np

from hybridload.architecture import readers
from hybridload.architecture.family import Fields, GgufFields
from hybridload.architecture.metadata import ROPE_TENSORS
from hybridload.architecture.spec import Layer, Spec
from hybridload.architecture.tensors import build_table
from hybridload.blocks.attention import LatentAttention
from hybridload.blocks.indexers import SsmaxIndexer
from hybridload.blocks.temperature import Ssmax
from hybridload.families.deepseek import DEEPSEEK_V2, feed_forwards, latent_attention, latent_from_gguf, latent_to_gguf
from hybridload.families.deepseek_v32 import INDEXER_KEYS, lightning_indexer
from hybridload.families.glm_moe_dsa import TYPES_KEY, indexer_types
from hybridload.families.mistral4 import softmax_experts
from hybridload.schema.config import Config
from hybridload.schema.rope import rope_parameters, yarn_magnitude
from hybridload.schema.rows import Naming
from hybridload.schema.table import Table, Transform

_LEROPE = ROPE_TENSORS[0]
_ROTATES, _SOURCES = "attention.rope_pattern", "attention.kv_source_map"
_LOG_MULTIPLIER, _INDEXER_EPSILON = "rope.scaling.yarn_log_multiplier", "attention.layer_norm_epsilon"
_USUAL_EPSILON = 1e-6  # of the indexers' norms
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2048.0, "original_max_position_embeddings": 512}


def _rotating_layers(config: Config) -> list[bool]:
    """Reads which layers have RoPE. In no_rope_layers, those have a 1."""
    count, period = readers.layer_count(config), config.integer("no_rope_layer_interval", 4)
    listed = config.items("no_rope_layers", int) or [(index + 1) % period for index in range(count)]
    config.require(len(listed) >= count, f"has num_hidden_layers = {count}, but {len(listed)} no_rope_layers")
    return [bool(each) for each in (listed + [1] * count)[:count]]


def _kv_sources(config: Config, rotates: list[bool]) -> list[int]:
    """Reads whose KV cache each layer attends to: its own, or that of an earlier layer which has one like it."""
    own = list(range(len(rotates)))
    sources = config.items("kv_source_layers", int) or own
    valid = len(sources) == len(own) and all(
        0 <= source <= layer and sources[source] == source and rotates[source] == rotates[layer]
        for layer, source in enumerate(sources)
    )
    config.require(valid, "has kv_source_layers that are not each the layer itself, or an earlier one of its kind")
    return sources if valid else own


def _describe(config: Config) -> Spec:
    config.only("q_lora_rank", 0)
    config.only("rope_interleave", True)
    config.only("norm_topk_prob", True)
    readers.kinds_of_layers(config, "layer_types", ("indexed_attention",), lambda _: 0)
    rotating = latent_attention(config, rope_parameters(config) or _YARN | {"attention_factor": 1.0})
    assert rotating.rope is not None
    rope, head_dim = replace(rotating.rope, learned=_LEROPE), rotating.qk_nope_head_dim + rotating.qk_rope_head_dim
    indexer = SsmaxIndexer(**vars(lightning_indexer(config, rope, "hidden_size")))
    indexer = replace(indexer, epsilon=config.number("indexer_norm_eps", _USUAL_EPSILON))
    rotating = replace(rotating, rope=rope, temperature=Ssmax("attn_ssmax", "self_attn.softmax_scaling"))
    plain = replace(rotating, rope=None, qk_nope_head_dim=head_dim, qk_rope_head_dim=0)
    rotates, kinds = _rotating_layers(config), indexer_types(config)
    sources, experts = _kv_sources(config, rotates), softmax_experts(config)
    second = feed_forwards(config, replace(experts, router=replace(experts.router, renormalize=True)))

    def layer_at(index: int) -> Layer:
        block = rotating if rotates[index] else plain
        if kinds[index] == "full":
            block = replace(block, indexer=replace(indexer, rope=block.rope))
        else:
            block = replace(block, reused_selection=indexer.selection_width)
        source = None if sources[index] == index else sources[index]
        return Layer.of(replace(block, kv_source=source, lends_kv=index in sources[index + 1 :]), second[index])

    return replace(readers.model(config, layer_at), logit_cap=config.number("final_logit_softcapping", zero=True))


def _table(spec: Spec, naming: Naming) -> Table:
    """LeRoPE multiplies each frequency by exp(alpha). A GGUF has what it is divided by."""
    table = build_table(spec, naming)
    if spec.ropes:
        to_divisors = Transform(values=(lambda x: np.exp(-x), lambda x: -np.log(x)))
        table.row(_LEROPE, "lerope.alpha", len(spec.ropes[0].frequencies), to_gguf=to_divisors)
    table.add_aliases(_IN_MEMORY)
    return table


def _from_gguf(fields: GgufFields) -> Fields:
    fields.refuse("attention.q_lora_rank")
    values = latent_from_gguf(fields.without_tensor(_LEROPE))
    rope = {name: value for name, value in values["rope_parameters"].items() if not name.startswith("mscale")}
    if weight := fields.number(_LOG_MULTIPLIER, 0, zero=True):  # DeepSeek's is a tenth of that
        factor = fields.number("rope.scaling.factor", 1.0)
        rope["attention_factor"] = yarn_magnitude(factor) / yarn_magnitude(factor, weight)
    has_indexer = fields.numbers_by_layer(TYPES_KEY, True)
    return values | {
        "rope_parameters": rope,
        "indexer_types": ["full" if each else "shared" for each in has_indexer],
        "no_rope_layers": [int(bool(each)) for each in fields.numbers_by_layer(_ROTATES, True)],
        "kv_source_layers": fields.get(_SOURCES, None),
        "final_logit_softcapping": fields.number("final_logit_softcapping", 0, zero=True),
    }


def _to_gguf(config: Config, spec: Spec) -> Fields:
    blocks = [block for layer in spec.layers if (block := layer.find(LatentAttention))]
    keys = latent_to_gguf(latent_attention(config, {"rope_theta": 1e4}), config, spec)
    if spec.ropes and math.isclose(spec.ropes[0].scale, 1) and "factor" in rope_parameters(config):
        keys |= {_LOG_MULTIPLIER: 1.0, "rope.scaling.yarn_attn_factor": None}  # llama.cpp obeys only the first
    return keys | {
        "expert_weights_norm": True,
        TYPES_KEY: [block.indexer is not None for block in blocks],
        _ROTATES: [block.rope is not None for block in blocks],
        _SOURCES: [index if block.kv_source is None else block.kv_source for index, block in enumerate(blocks)],
        _INDEXER_EPSILON: config.number("indexer_norm_eps", _USUAL_EPSILON),
    }


_NAMES = {
    "input_layernorm.": "attention_norm.",
    "post_attention_layernorm.": "ffn_norm.",
    "self_attn.": "attention.",
    "self_attn.q_proj.": "attention.wq.",
    "self_attn.kv_a_proj_with_mqa.": "attention.wkv_a_with_mqa.",
    "self_attn.kv_a_layernorm.": "attention.kv_a_norm.",
    "self_attn.kv_b_proj.": "attention.wkv_b.",
    "self_attn.o_proj.": "attention.wo.",
    **{
        f"self_attn.{module}softmax_scaling.{name}": f"attention.{module}ssmax_scaling.{name[0]}"
        for module in ("", "indexer.")
        for name in ("scale", "bias")
    },
    "mlp.gate.": "gate.",
    **{
        f"mlp.{usual}{matrix}_proj.": f"{usual or 'feed_forward.'}w{number}."
        for usual in ("", "experts.{}.", "shared_experts.")
        for number, matrix in enumerate(("gate", "down", "up"), 1)
    },
}
# What else differs in the names of transformers' modules.
_IN_MEMORY = {"": "model.", "tok_embeddings.": "embed_tokens.", "lerope.": "rotary_emb.", "model.output.": "lm_head."}

MISTRAL_LARGE4 = replace(
    DEEPSEEK_V2,
    name="mistral_large4",
    model_types=("mistral_large4_text", "mistral_large4"),
    class_name="MistralLarge4ForConditionalGeneration",
    architecture="mistral-large4",
    describe=_describe,
    defaults={
        "rms_norm_eps": 1e-5,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 2048,
        "final_logit_softcapping": 30.0,
    },
    naming=Naming(
        layers="layers", embedding="tok_embeddings", final_norm="norm", head="output", hf=_NAMES, reads_usual_names=True
    ),
    gguf_keys={
        **DEEPSEEK_V2.gguf_keys,
        **INDEXER_KEYS,
        "indexer_norm_eps": (_INDEXER_EPSILON, float),
        "final_logit_softcapping": ("final_logit_softcapping", float),
    },
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
    table=_table,
    head_required_in_gguf=True,
    wrapper_type="mistral_large4",
    is_nested_in_wrapper=False,
)
