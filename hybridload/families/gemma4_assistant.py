"""Gemma 4's assistant models: drafts of a few narrow layers, all of which read their target's KV cache."""

from dataclasses import replace

from hybridload.architecture import readers
from hybridload.architecture.family import Family, Fields, GgufFields
from hybridload.architecture.spec import Spec
from hybridload.architecture.tensors import build_table
from hybridload.blocks.shared_attention import SharedAttention
from hybridload.families.gemma4 import GEMMA4, attention_by_layer, attention_from_gguf, layer_with
from hybridload.schema.config import Config
from hybridload.schema.rows import Naming
from hybridload.schema.table import Table

_BACKBONE = "backbone_hidden_size"
# Centroids let transformers compute only some of the logits. We compute all, as llama.cpp does.
_CENTROID_FIELDS = ("use_ordered_embeddings", "num_centroids", "centroid_intermediate_top_k")
_CENTROID_TENSORS = {
    *("masked_embedding.centroids.weight", "masked_embedding.token_ordering"),
    *("masked_embd_centroids.weight", "masked_embd_ordering"),
}
_TOKEN_FIELDS = tuple(f"{name}_token_id" for name in ("audio", "boa", "eoa", "boi", "eoi"))
_ABSENT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}


def _describe(config: Config) -> Spec:
    """Which of the target's layers each `source` is, only the target can tell."""
    config.refuse("hidden_size_per_layer_input", "enable_moe_block", "use_double_wide_mlp")
    config.only("num_kv_shared_layers", 0, readers.layer_count(config))
    blocks = [SharedAttention(**vars(each), source=0) for each in attention_by_layer(config)]
    blocks = [replace(each, values_from_keys=False) for each in blocks]
    spec = readers.model(config, lambda index: layer_with(config, blocks[index], index))
    return replace(spec, backbone_hidden=config.integer(_BACKBONE))


def _table(spec: Spec, naming: Naming) -> Table:
    table = build_table(spec, naming)
    table.row("nextn.pre_projection.weight", "pre_projection.weight", spec.hidden, 2 * spec.backbone_hidden)
    table.row("nextn.post_projection.weight", "post_projection.weight", spec.backbone_hidden, spec.hidden)
    table.unused |= _CENTROID_TENSORS
    return table


def _from_gguf(fields: GgufFields) -> Fields:
    """All its layers count as MTP layers there."""
    count = fields.get("block_count")
    fields.only("nextn_predict_layers", count)
    layers = GgufFields({**fields.values, "nextn_predict_layers": 0}, fields.origin, fields.tensors)
    layers.findings, layers.asked = fields.findings, fields.asked
    fields.refuse("embedding_length_per_layer_input")
    # It has no keys or values, but only with that flag may its global layers have KV heads of their own number.
    return attention_from_gguf(layers) | _ABSENT | {"num_hidden_layers": count, "attention_k_eq_v": True}


def _to_config(values: Fields) -> Fields:
    outer = {name: values[name] for name in ("architectures", "model_type", "dtype", "tie_word_embeddings", _BACKBONE)}
    text = {name: value for name, value in values.items() if name not in (*outer, *_CENTROID_FIELDS)}
    return outer | {"text_config": text | _ABSENT | {"model_type": GEMMA4.model_types[0]}}


GEMMA4_ASSISTANT = Family(
    name="gemma4_assistant",
    model_types=("gemma4_assistant", "gemma4_unified_assistant"),
    class_name="Gemma4AssistantForCausalLM",
    architecture="gemma4-assistant",
    describe=_describe,
    defaults={**GEMMA4.defaults, **_ABSENT},
    gguf_keys={**GEMMA4.gguf_keys, _BACKBONE: ("embedding_length_out", int)},
    harmless_fields=(
        *GEMMA4.harmless_fields,
        *_CENTROID_FIELDS,
        *_TOKEN_FIELDS,
        "final_logit_softcapping",
        "top_k_experts",
    ),
    harmless_keys=("attention.shared_kv_layers",),
    from_gguf=_from_gguf,
    to_gguf=lambda config, spec: GEMMA4.to_gguf(config, spec) | {"nextn_predict_layers": len(spec.layers)},
    to_config=_to_config,
    table=_table,
)
