"""GLM-5: DeepSeek-V3.2's blocks. From GLM-5.2 on, most layers have no indexer, and reuse the last selection."""

from dataclasses import replace

from hybridload.architecture import readers
from hybridload.architecture.family import Fields, GgufFields
from hybridload.architecture.spec import Layer, Spec
from hybridload.architecture.tensors import build_table
from hybridload.blocks.attention import LatentAttention
from hybridload.blocks.indexers import LightningIndexer
from hybridload.families.deepseek import feed_forwards, grouped_experts
from hybridload.families.deepseek_v32 import DEEPSEEK_V32, sparse_attention
from hybridload.schema.config import Config
from hybridload.schema.rows import Naming
from hybridload.schema.table import Table

_KINDS, TYPES_KEY = ("full", "shared"), "attention.indexer.types"
_CONTEXT_OF_5_2, _SHARING_OF_5_2 = 2**20, {"index_topk_freq": 4, "index_skip_topk_offset": 3}


def indexer_types(config: Config) -> list[str]:
    """Reads whether each layer's indexer is "full" or "shared". A config may say it in three ways."""
    step = config.integer("index_topk_freq", 1, least=0) or 1
    offset = config.integer("index_skip_topk_offset", 2, least=0)
    pattern, name = config.get("index_topk_pattern", None), "indexer_types"
    if pattern is not None and not config.has(name):
        if isinstance(pattern, str):
            pattern = [{"F": "full", "S": "shared"}.get(letter, letter) for letter in pattern]
        name = "index_topk_pattern"
        config = config.section({**config.values, name: pattern})
    kinds = readers.kinds_of_layers(config, name, _KINDS, lambda index: max(index - offset + 1, 0) % step > 0)
    config.require(kinds[0] == "full", "gives its first layer no indexer, and so no selection to share")
    return kinds


def _describe(config: Config) -> Spec:
    full = sparse_attention(config, interleaved_indexer=True)
    assert full.indexer is not None
    mixers = {"full": full, "shared": replace(full, indexer=None, reused_selection=full.indexer.selection_width)}
    kinds, second = indexer_types(config), feed_forwards(config, grouped_experts(config))
    return readers.model(config, lambda index: Layer.of(mixers[kinds[index]], second[index]))


def _table(spec: Spec, naming: Naming) -> Table:
    """Builds the tensor table, which ignores an indexer in a layer that reuses an earlier selection.

    Some files have copies there, for programs that want one in each layer.
    """
    table = build_table(spec, naming)
    first = [name for name in table.entries if ".0.indexer." in name or ".0.self_attn.indexer." in name]
    for index, layer in enumerate(spec.layers):
        if not layer.find(LightningIndexer):
            table.unused |= {name.replace(".0.", f".{index}.") for name in first}
    return table


def _from_gguf(fields: GgufFields) -> Fields:
    values = DEEPSEEK_V32.from_gguf(fields)
    if has_indexer := fields.items(TYPES_KEY, bool):
        values["indexer_types"] = ["full" if each else "shared" for each in has_indexer[: fields.layer_count()]]
    elif fields.integer("context_length", most=2**31) >= _CONTEXT_OF_5_2:  # as llama.cpp tells it from GLM-5
        fields.note(f"{fields.origin} has no {TYPES_KEY}, so its layers share indexers as GLM-5.2's do.")
        values |= _SHARING_OF_5_2
    return values


def _to_gguf(config: Config, spec: Spec) -> Fields:
    blocks = [block for layer in spec.layers[: readers.layer_count(config)] if (block := layer.find(LatentAttention))]
    return DEEPSEEK_V32.to_gguf(config, spec) | {TYPES_KEY: [block.indexer is not None for block in blocks]}


GLM_MOE_DSA = replace(
    DEEPSEEK_V32,
    name="glm_moe_dsa",
    model_types=("glm_moe_dsa",),
    class_name="GlmMoeDsaForCausalLM",
    architecture="glm-dsa",
    describe=_describe,
    defaults={
        **DEEPSEEK_V32.defaults,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 2048,
        "n_group": 1,
        "topk_group": 1,
        "index_n_heads": 32,
    },
    harmless_fields=(*DEEPSEEK_V32.harmless_fields, "index_share_for_mtp_iteration", "moe_router_dtype"),
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
    table=_table,
)
