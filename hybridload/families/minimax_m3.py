"""MiniMax-M3 and M3.1: block-sparse attention (MSA), gpt-oss's clamped activation, and norms with 1 added."""

from dataclasses import replace

from hybridload.architecture import readers
from hybridload.architecture.family import Family, Fields, GgufFields
from hybridload.architecture.spec import Layer, Spec
from hybridload.architecture.tensors import build_table
from hybridload.blocks.attention import Attention
from hybridload.blocks.feed_forward import Experts, FeedForward, stacked_experts
from hybridload.blocks.indexers import MsaIndexer
from hybridload.errors import listed
from hybridload.families.deepseek import SIGMOID
from hybridload.families.minimax_m2 import partly_rotated_attention
from hybridload.formats import limits
from hybridload.program.settings import Gating, Router
from hybridload.schema.config import Config
from hybridload.schema.rows import Naming
from hybridload.schema.table import Table

# The releases state these, and transformers has no other values.
_FIXED = {
    **dict.fromkeys(("use_gemma_norm", "use_qk_norm", "use_routing_bias", "norm_topk_prob"), True),
    **dict.fromkeys(("attention_output_gate", "attention_bias"), False),
    "qk_norm_type": "per_head",
    "scoring_func": "sigmoid",
}
# transformers' fields of the indexer: their names in a release's sparse_attention_config, and their GGUF keys.
_INDEXER = {
    "index_n_heads": ("sparse_num_index_heads", "head_count"),
    "index_head_dim": ("sparse_index_dim", "key_length"),
    "index_topk_blocks": ("sparse_topk_blocks", "top_k"),
    "index_block_size": ("sparse_block_size", "block_size"),
    "index_local_blocks": ("sparse_local_block", "local_blocks"),
}
_KINDS = ("full_attention", "indexed_attention")
# The usual names are those of transformers' class for the text model. The releases have these.
_RELEASED = {
    "indexer.": "index_",
    "mlp.gate.e_score": "block_sparse_moe.e_score",
    **{f"mlp.{module}.": f"block_sparse_moe.{module}." for module in ("gate", "experts", "shared_experts")},
    **{f"{{}}.{matrix}_proj.": f"{{}}.w{number}." for number, matrix in enumerate(("gate", "down", "up"), 1)},
}


def _indexer(config: Config, sparse: Config, attention: Attention) -> MsaIndexer:
    def place(name: str) -> tuple[Config, str]:
        config.has(name)  # transformers prefers the release's spelling too
        return (sparse, _INDEXER[name][0]) if sparse.has(_INDEXER[name][0]) else (config, name)

    indexer = MsaIndexer(
        heads=Config.integer(*place("index_n_heads")),
        head_dim=Config.integer(*place("index_head_dim"), most=limits.HEAD_WIDTH),
        top_k=Config.integer(*place("index_topk_blocks"), most=limits.SELECTED),
        block=readers.compression_ratio(*place("index_block_size")),
        local_blocks=Config.integer(*place("index_local_blocks")),
        rope=attention.rope,
    )
    config.require(indexer.local_blocks <= indexer.top_k, "has more local blocks than it selects")
    rotary = sum(2 * len(rope.frequencies) for rope in indexer.ropes)
    config.require(
        rotary <= indexer.head_dim, f"has index heads that are narrower than the {rotary} values that rotate"
    )
    return indexer


def _attentions(config: Config) -> list[Attention]:
    full, count = replace(partly_rotated_attention(config), qk_norm="head"), readers.layer_count(config)
    sparse = config.section(config.block("sparse_attention_config"))
    for name, value in (("use_sparse_attention", True), ("sparse_score_type", "max"), ("sparse_init_block", 0)):
        sparse.only(name, value)
    flags = readers.flags_by_layer(sparse, "sparse_attention_freq", count, lambda _: False)
    is_indexed = [
        kind == _KINDS[1] for kind in readers.kinds_of_layers(config, "layer_types", _KINDS, flags.__getitem__)
    ]
    lacks_values = readers.flags_by_layer(sparse, "sparse_disable_index_value", count, lambda _: True)
    if any(indexed and not lacks for indexed, lacks in zip(is_indexed, lacks_values)):
        sparse.refuse("sparse_disable_index_value")
    indexer = _indexer(config, sparse, full)
    config.require(
        indexer.heads == full.kv_heads or not any(is_indexed), "has other numbers of index heads and KV heads"
    )
    if unknown := sorted(sparse.values.keys() - sparse.asked):
        config.warn(
            f"{config.origin} has unknown fields in sparse_attention_config, which are ignored: {listed(unknown)}."
        )
    return [replace(full, indexer=indexer) if each else full for each in is_indexed]


def _describe(config: Config) -> Spec:
    for name, value in _FIXED.items():
        config.only(name, value)
    config.only("hidden_act", "swigluoai", "silu")  # transformers saves the first as the second
    gating = Gating("clamped_swiglu", config.number("swiglu_alpha"), config.number("swiglu_limit"))
    routed, shared, dense = (
        FeedForward(config.integer(f"{kind}intermediate_size"), gating) for kind in ("", "shared_", "dense_")
    )
    count, top_k = readers.expert_counts(config)
    router = Router(top_k, True, "sigmoid", config.number("routed_scaling_factor"), choice_bias=True)
    experts, attentions = Experts(count, routed, router, shared), _attentions(config)
    is_sparse = readers.sparse_layers(config, lambda _: True)
    spec = readers.model(config, lambda index: Layer.of(attentions[index], experts if is_sparse[index] else dense))
    return replace(spec, norm_offset=1.0)


def _table(spec: Spec, naming: Naming) -> Table:
    table = build_table(spec, naming)
    for name in [name for name in table.entries if name.endswith("gate_up_proj.weight")]:  # transformers has no other
        table.store("hf", name, table.entries[name][0].parts)
    table.add_aliases(_RELEASED)
    return table


def _indexed_layers(fields: GgufFields) -> list[bool]:
    """Reads which layers have an indexer. In files from before that key, the tensors tell."""
    if fields.has(key := "attention.indexer.types"):
        return fields.items(key, bool)
    found = [f"blk.{layer}.indexer.q_proj.weight" in fields.tensors for layer in range(fields.layer_count())]
    if not any(found):
        fields.warn(
            f"{fields.origin} was converted without the indexers of its sparse attention. Past the first 2,048 tokens, "
            "it attends to more than the model was trained to, and more slowly. Download a newer GGUF."
        )
    return found


def _from_gguf(fields: GgufFields) -> Fields:
    fields.only("expert_gating_func", SIGMOID)
    dense, layers = fields.integer("leading_dense_block_count", 0, least=0), range(fields.layer_count())
    return {
        "layer_types": [_KINDS[each] for each in _indexed_layers(fields)],
        "mlp_layer_types": ["dense" if index < dense else "sparse" for index in layers],
        "shared_intermediate_size": fields.integer("expert_shared_count")
        * fields.integer("expert_feed_forward_length"),
        "norm_topk_prob": fields.flag("expert_weights_norm"),
        "routed_scaling_factor": fields.number("expert_weights_scale", 1.0),
    }


def _to_gguf(config: Config, spec: Spec) -> Fields:
    sparse = config.block("sparse_attention_config")
    return {
        **{
            f"attention.indexer.{key}": int(sparse.get(own) or config.get(name))
            for name, (own, key) in _INDEXER.items()
        },
        "attention.indexer.types": [bool(layer.find(MsaIndexer)) for layer in spec.layers],
        "leading_dense_block_count": min(spec.experts, default=len(spec.layers)),
        "expert_shared_count": config.integer("shared_intermediate_size") // config.integer("intermediate_size"),
        "expert_weights_scale": config.number("routed_scaling_factor"),
        "expert_weights_norm": True,
        "expert_gating_func": SIGMOID,
    }


MINIMAX_M3 = Family(
    name="minimax_m3",
    model_types=("minimax_m3_vl_text", "minimax_m3_vl", "minimax_m3"),
    class_name="MiniMaxM3VLForCausalLM",
    architecture="minimax-m3",
    describe=_describe,
    defaults={
        "rms_norm_eps": 1e-6,
        "rope_theta": 5e6,
        "head_dim": 128,
        "routed_scaling_factor": 2.0,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
        "dense_intermediate_size": 12288,
        "shared_intermediate_size": 3072,
        **dict(zip(_INDEXER, (4, 128, 16, 128, 1))),
    },
    naming=Naming(expert_rows=stacked_experts),
    gguf_keys={
        **{name: (f"attention.indexer.{key}", int) for name, (_, key) in _INDEXER.items()},
        "intermediate_size": ("expert_feed_forward_length", int),
        "dense_intermediate_size": ("feed_forward_length", int),
        "num_local_experts": ("expert_count", int),
        "rotary_dim": ("rope.dimension_count", int),
    },
    harmless_fields=("n_shared_experts", "num_mtp_modules"),  # shared_intermediate_size is that of all shared experts
    harmless_keys=("attention.indexer.first_layer",),  # see `_indexed_layers`
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
    table=_table,
    head_required_in_gguf=True,
)
