"""GLM-5.3-Flash: KDA and sparse latent attention without RoPE, with hyper-connections that end in an average."""

from dataclasses import replace

from hybridload.architecture import readers
from hybridload.architecture.family import Family, Fields, GgufFields
from hybridload.architecture.mtp_spec import MtpSpec
from hybridload.architecture.spec import Layer, Spec
from hybridload.architecture.tensors import build_table
from hybridload.blocks.attention import LatentAttention
from hybridload.blocks.base import Block
from hybridload.blocks.feed_forward import FeedForward
from hybridload.blocks.recurrent import KimiDelta
from hybridload.blocks.streams import MeanOfStreams
from hybridload.families import hyper_connections
from hybridload.families.deepseek import (
    DEEPSEEK_V3,
    SIGMOID,
    feed_forwards,
    grouped_experts,
    latent_attention_without_rope,
    latent_to_gguf,
    routing_from_gguf,
)
from hybridload.families.deepseek_v32 import INDEXER_KEYS, lightning_indexer
from hybridload.families.glm_moe_dsa import indexer_types
from hybridload.families.kimi_linear import kimi_delta, least_log_decay
from hybridload.schema.config import Config
from hybridload.schema.rows import Naming
from hybridload.schema.table import Table

_KINDS = ("linear_attention", "full_attention", "indexed_attention", "deepseek_sparse_attention")  # three are one
_FIXED = {
    "mhc": True,
    "mla_use_nope": True,
    "qk_rope_head_dim": 0,
    "index_kpool_compress": True,
    "index_kpool_always_select_tail": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
}
_KEYS = {
    **DEEPSEEK_V3.gguf_keys,
    **INDEXER_KEYS,
    **hyper_connections.KEYS,
    "q_lora_rank": ("attention.q_lora_rank", int),
    "qk_nope_head_dim": ("attention.key_length_mla", int),
    "v_head_dim": ("attention.value_length_mla", int),
    "index_kpool": ("attention.indexer.kpool", int),
    "index_kpool_always_select_tail": ("attention.indexer.kpool_select_tail", bool),
}
_INDEXER_EPSILON = 1e-6


def _linear(config: Config) -> KimiDelta:
    """Reads Kimi Delta Attention, with a lower bound on its decay.

    The release nests its fields, and transformers saves them flat too. The nested ones prevail.
    """
    nested = config.section(config.block("linear_attn_config"))
    flat_bound = config.get("linear_lower_bound", None) if "linear_lower_bound" in config.values else -5.0
    bound = nested.values.get("gate_lower_bound", flat_bound)
    if bound is None and config.has("linear_attn_config") and nested.flag("safe_gate", True):
        bound = -5.0
    return replace(kimi_delta(config), least_log_decay=least_log_decay(config, bound))


def _mixers(config: Config) -> list[Block]:
    kinds = readers.kinds_of_layers(config, "layer_types", _KINDS, lambda index: index % 4 == 3)
    ratio, top_k = readers.selected_blocks(config, "index_kpool", "index_topk")
    indexer = replace(lightning_indexer(config, None), ratio=ratio, top_k=top_k)
    latent = latent_attention_without_rope(config)
    config.only("num_key_value_heads", latent.heads)
    selecting, reusing = replace(latent, indexer=indexer), replace(latent, reused_selection=indexer.selection_width)
    linear = _linear(config)
    mixers: list[Block] = []
    for kind, share in zip(kinds, indexer_types(config)):
        mixers.append(linear if kind == "linear_attention" else reusing if share == "shared" else selecting)
        # transformers hands a selection on only from a layer with an indexer to the very next.
        valid = mixers[-1] is not reusing or mixers[-2:-1] == [selecting]
        config.require(valid, "has a 'shared' in indexer_types that does not follow a layer with an indexer")
    return mixers


def _describe(config: Config) -> Spec:
    for name, value in _FIXED.items():
        config.only(name, value)
    mixers, streams, experts = _mixers(config), hyper_connections.sinkhorn_streams(config), grouped_experts(config)
    shared = experts.shared and hyper_connections.clamped(config, experts.shared)
    experts = replace(experts, expert=hyper_connections.clamped(config, experts.expert), shared=shared)
    second = [
        hyper_connections.clamped(config, block) if isinstance(block, FeedForward) else block
        for block in feed_forwards(config, experts)
    ]

    def layer_at(index: int) -> Layer:
        return hyper_connections.in_streams(streams, Layer.of(mixers[index], second[index]))

    return replace(readers.model(config, layer_at), merge=MeanOfStreams(count=streams.count))


def _table(spec: Spec, naming: Naming) -> Table:
    table = build_table(spec, naming)
    table.add_aliases(hyper_connections.IN_MEMORY)
    return table


def _from_gguf(fields: GgufFields) -> Fields:
    fields.only("expert_gating_func", 0, SIGMOID)
    epsilon = fields.number("attention.layer_norm_epsilon", _INDEXER_EPSILON)
    fields.require(
        abs(epsilon / _INDEXER_EPSILON - 1) < 1e-3, f"has attention.layer_norm_epsilon = {epsilon}, not 1e-06"
    )
    count, heads = fields.layer_count(), fields.integer("attention.head_count")
    kv_heads = fields.by_layer("attention.head_count_kv")
    own_indexers = fields.items("attention.indexer.types", bool)[:count] or [True] * len(kv_heads)
    routing, bound = routing_from_gguf(fields), fields.get("kda.gate_lower_bound", None)
    return routing | {
        "num_key_value_heads": heads,
        "head_dim": 0,
        "rope_parameters": None,
        "layer_types": ["full_attention" if each else "linear_attention" for each in kv_heads],
        "mlp_layer_types": [
            "dense" if n < routing["first_k_dense_replace"] else "sparse" for n in range(len(kv_heads))
        ],
        "indexer_types": ["full" if each else "shared" for each in own_indexers],
        "linear_attn_config": {
            "num_heads": heads,
            "head_dim": fields.integer("kda.head_dim"),
            "short_conv_kernel_size": fields.integer("ssm.conv_kernel"),
            "gate_lower_bound": bound,
            "safe_gate": bound is not None,
        },
        "mla_use_nope": True,
        "swiglu_limit": hyper_connections.limit_from_gguf(fields, count),
    }


def _to_gguf(config: Config, spec: Spec) -> Fields:
    linear, blocks = _linear(config), [layer.find(LatentAttention) for layer in spec.layers]
    keys: Fields = {
        **hyper_connections.limit_to_gguf(config, spec),
        **latent_to_gguf(latent_attention_without_rope(config), config, spec),
        "attention.head_count_kv": [int(block is not None) for block in blocks],
        "attention.indexer.types": [
            not (block and block.reused_selection) for block in blocks[: readers.layer_count(config)]
        ],
        "attention.indexer.kpool_select_tail": True,
        "attention.layer_norm_epsilon": _INDEXER_EPSILON,
        "rope.dimension_count": 0,
        "kda.head_dim": linear.head_dim,
        "ssm.conv_kernel": linear.conv_kernel,
    }
    return keys | ({} if linear.least_log_decay is None else {"kda.gate_lower_bound": linear.least_log_decay})


GLM5_NEXT = Family(
    name="glm5_next",
    model_types=("glm5_next_text", "glm5_next"),
    class_name="Glm5NextForConditionalGeneration",
    architecture="glm5-next",
    describe=_describe,
    defaults={
        **hyper_connections.DEFAULTS,
        "rms_norm_eps": 1e-5,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "n_shared_experts": 1,
        "first_k_dense_replace": 3,
        "qk_rope_head_dim": 0,
        "linear_num_heads": 64,
        "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "index_topk": 2048,
        "index_kpool": 16,
    },
    gguf_keys=_KEYS,
    harmless_fields=(
        *("head_dim", "qk_head_dim"),  # these follow from the others
        *("linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim"),  # beside linear_attn_config
        *("rope_", "indexer_rope_interleave"),  # nothing is rotated
        *("index_share_for_mtp_iteration", "moe_router_dtype"),
    ),
    harmless_keys=("rope.", "attention.key_length", "attention.indexer.index_share_mtp"),
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
    also_claims={"glm5next": lambda _: True},  # as GGUFs were published before llama.cpp settled on its name
    table=_table,
    mtp=MtpSpec(),
    head_required_in_gguf=True,
    wrapper_type="glm5_next",
)
