"""DeepSeek-V3.2: DeepSeek-V3, whose attention sees only the positions that an indexer selects."""

from dataclasses import replace

from hybridload.architecture import readers
from hybridload.architecture.family import Fields, GgufFields
from hybridload.architecture.spec import Spec
from hybridload.blocks.attention import LatentAttention
from hybridload.blocks.indexers import LightningIndexer
from hybridload.families.deepseek import DEEPSEEK_V3, grouped_experts, latent_attention, sparse_after_dense
from hybridload.formats import limits
from hybridload.schema.config import Config
from hybridload.schema.rope import Rope

INDEXER_KEYS = {
    "index_n_heads": ("attention.indexer.head_count", int),
    "index_head_dim": ("attention.indexer.key_length", int),
    "index_topk": ("attention.indexer.top_k", int),
}


def lightning_indexer(config: Config, rope: Rope | None, rank_field: str = "q_lora_rank") -> LightningIndexer:
    """Reads the indexer of DeepSeek Sparse Attention. `rank_field` has the width that its queries come from."""
    width, rotary = config.integer("index_head_dim", most=limits.HEAD_WIDTH), 2 * len(rope.frequencies) if rope else 0
    config.require(rotary <= width, f"has index_head_dim = {width}, which is less than the {rotary} values that rotate")
    return LightningIndexer(
        heads=config.integer("index_n_heads", most=limits.HEAD_WIDTH),
        head_dim=width,
        top_k=config.integer("index_topk", most=limits.SELECTED),
        rope=rope,
        q_lora_rank=config.integer(rank_field),
    )


def sparse_attention(config: Config, *, interleaved_indexer: bool) -> LatentAttention:
    """Reads latent attention with an indexer. transformers fixes how both pair their rotary values."""
    config.only("rope_interleave", True)
    config.only("indexer_rope_interleave", interleaved_indexer)
    readers.kinds_of_layers(config, "layer_types", ("indexed_attention", "deepseek_sparse_attention"), lambda _: 0)
    block = latent_attention(config)
    config.require(block.q_lora_rank > 0, "has no q_lora_rank, which its indexer needs")
    rope = block.rope and replace(block.rope, interleaved=interleaved_indexer)
    return replace(block, indexer=lightning_indexer(config, rope))


def _describe(config: Config) -> Spec:
    config.refuse("use_index_cache", "index_topk_pattern")  # some servers share selections by these
    config.only("index_topk_freq", 1)
    return sparse_after_dense(config, sparse_attention(config, interleaved_indexer=False), grouped_experts(config))


def _from_gguf(fields: GgufFields) -> Fields:
    values = DEEPSEEK_V3.from_gguf(fields)
    if values["rope_parameters"].get("mscale_all_dim", 1) != 1:  # llama.cpp and transformers would scale differently
        fields.only("rope.scaling.yarn_log_multiplier", 0.1)
    return values


DEEPSEEK_V32 = replace(
    DEEPSEEK_V3,
    name="deepseek_v32",
    model_types=("deepseek_v32",),
    class_name="DeepseekV32ForCausalLM",
    architecture="deepseek32",
    describe=_describe,
    defaults={
        **DEEPSEEK_V3.defaults,
        "n_shared_experts": 1,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 2048,
    },
    gguf_keys={**DEEPSEEK_V3.gguf_keys, **INDEXER_KEYS},
    from_gguf=_from_gguf,
    claims=None,
)
