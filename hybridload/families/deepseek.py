"""DeepSeek-V2, DeepSeek-V3 and Kimi-K2: latent attention, shared experts and grouped routing."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hybridload.architecture import readers
from hybridload.architecture.family import Family, Fields, GgufFields
from hybridload.architecture.metadata import rope_from_gguf
from hybridload.architecture.mtp_spec import MtpSpec
from hybridload.architecture.spec import Layer, Spec
from hybridload.architecture.tensors import EMBEDDING
from hybridload.blocks.attention import LatentAttention
from hybridload.blocks.base import Block
from hybridload.blocks.feed_forward import Experts
from hybridload.families.llama import DEFAULTS
from hybridload.formats import limits
from hybridload.program.settings import Gating
from hybridload.schema.config import Config
from hybridload.schema.rope import read_rope, rope_parameters, yarn_magnitude

EXPERT_KEYS = {
    "n_routed_experts": ("expert_count", int),
    "n_shared_experts": ("expert_shared_count", int),
    "moe_intermediate_size": ("expert_feed_forward_length", int),
    "first_k_dense_replace": ("leading_dense_block_count", int),
    "routed_scaling_factor": ("expert_weights_scale", float),
    "norm_topk_prob": ("expert_weights_norm", bool),
    "n_group": ("expert_group_count", int),
    "topk_group": ("expert_group_used_count", int),
}
SOFTMAX, SIGMOID = 1, 2  # GGUF's expert_gating_func
_KEYS = {
    **EXPERT_KEYS,
    "kv_lora_rank": ("attention.kv_lora_rank", int),
    "qk_rope_head_dim": ("rope.dimension_count", int),
}

# What older GGUFs leave out, by a release's layers and experts. DeepSeek-V2-Lite and Moonlight share a shape.
_RELEASES: dict[tuple[int, int], tuple[str, Fields, Fields]] = {
    (24, 128): ("Ling-3.0-tiny", {"n_group": 8, "topk_group": 4}, {}),
    (27, 64): ("DeepSeek-V2-Lite", {}, {}),
    (36, 128): ("Mistral Small 4", {}, {}),
    (42, 512): ("Ling-3.0-flash", {"n_group": 8, "topk_group": 4}, {}),
    (47, 64): ("GLM-4.7-Flash", {}, {}),
    (60, 160): ("DeepSeek-V2", {"n_group": 8, "topk_group": 3}, {}),
    (61, 256): ("DeepSeek-V3", {"n_group": 8, "topk_group": 4}, {}),
    (61, 384): ("Kimi-K2", {}, {"beta_fast": 1.0}),
    (78, 256): ("GLM-5", {}, {}),
}
_GLM_VOCABULARY = 154_880


def grouped_experts(
    config: Config, scoring: str = "sigmoid", method: str = "noaux_tc", *, gating: Gating | None = None
) -> Experts:
    """Reads DeepSeek's experts, routed by groups. `scoring` and `method` stand where the config names none."""
    experts = readers.experts(config, "moe_intermediate_size", renormalize=config.flag("norm_topk_prob"), gating=gating)
    method = config.choice("topk_method", ("greedy", "group_limited_greedy", "noaux_tc"), method)
    groups, kept = (1, 1) if method == "greedy" else (config.integer("n_group", 1), config.integer("topk_group", 1))
    config.require(
        experts.count % groups == 0 and kept <= groups and experts.router.top_k <= experts.count // groups * kept,
        f"cannot choose {experts.router.top_k} of {experts.count} experts from {kept} of {groups} groups",
    )
    router = replace(
        experts.router,
        scoring="sigmoid" if config.choice("scoring_func", ("softmax", "sigmoid"), scoring) == "sigmoid" else "softmax",
        scale=config.number("routed_scaling_factor", 1.0),
        groups=groups,
        top_k_groups=kept,
        group_votes=2 if method == "noaux_tc" else 1,
        choice_bias=method == "noaux_tc",
    )
    shared = config.integer("n_shared_experts", 0, least=0, most=64) * experts.expert.width
    return replace(experts, router=router, shared=readers.feed_forward(config, shared, gating) if shared else None)


def feed_forwards(config: Config, experts: Experts, gating: Gating | None = None) -> list[Block]:
    """Lists each layer's feed-forward block: the experts, or a dense MLP."""
    dense, step = config.integer("first_k_dense_replace", least=0), config.integer("moe_layer_freq", 1)
    kinds = readers.kinds_of_layers(
        config, "mlp_layer_types", ("sparse", "dense"), lambda index: index < dense or index % step > 0
    )
    return [experts if kind == "sparse" else readers.feed_forward(config, gating=gating) for kind in kinds]


def sparse_after_dense(config: Config, mixer: Block, experts: Experts) -> Spec:
    """Reads a model with the same attention in every layer, and experts in all but its dense layers."""
    second = feed_forwards(config, experts)
    return readers.model(config, lambda index: Layer.of(mixer, second[index]))


def latent_attention_without_rope(config: Config) -> LatentAttention:
    """Reads the sizes of latent attention."""
    config.refuse("attention_bias")
    plain, value = (config.integer(name, most=limits.HEAD_WIDTH) for name in ("qk_nope_head_dim", "v_head_dim"))
    rotary = config.integer("qk_rope_head_dim", least=0, most=limits.HEAD_WIDTH)
    return LatentAttention(
        heads=config.integer("num_attention_heads", most=limits.HEAD_WIDTH),
        kv_lora_rank=config.integer("kv_lora_rank"),
        q_lora_rank=config.integer("q_lora_rank", 0, least=0),
        qk_nope_head_dim=plain,
        qk_rope_head_dim=rotary,
        v_head_dim=value,
        scale=(plain + rotary) ** -0.5,
        rope=None,
    )


def latent_attention(config: Config, rope_fields: Mapping[str, Any] | None = None) -> LatentAttention:
    """Reads latent attention with its RoPE, whose YaRN also scales the scores."""
    block, parameters = latent_attention_without_rope(config), rope_fields or rope_parameters(config)
    scale = block.scale
    if parameters.get("rope_type", "default") != "default":
        fields = config.section(parameters)
        scale *= yarn_magnitude(fields.number("factor", 1.0), fields.number("mscale_all_dim", 0, zero=True)) ** 2
    rope = read_rope(config, block.qk_rope_head_dim, parameters, interleaved=config.flag("rope_interleave", True))
    return replace(block, scale=scale, rope=rope)


def routing_from_gguf(fields: GgufFields) -> Fields:
    """Reads the router's keys. An absent key has another default than an absent config field."""
    return {
        "norm_topk_prob": fields.flag("expert_weights_norm"),
        "routed_scaling_factor": fields.number("expert_weights_scale", 1.0),
        "first_k_dense_replace": fields.integer("leading_dense_block_count", 0, least=0),
        "n_group": fields.integer("expert_group_count", 1, least=0) or 1,
        "topk_group": fields.integer("expert_group_used_count", 1, least=0) or 1,
    }


def scoring_from_gguf(fields: GgufFields, usual: int) -> str:
    """Reads the router's scoring function, which is `usual` where the key is absent or 0."""
    scoring = fields.integer("expert_gating_func", 0, least=0, most=SIGMOID) or usual
    return "sigmoid" if scoring == SIGMOID else "softmax"


def _complete_older_file(fields: GgufFields, routing: Fields, rope: Fields) -> None:
    """Fills in the expert groups and YaRN's betas, which Ollama's and earlier converters leave out."""
    states_groups = bool(fields.get("expert_group_count", 0))
    if release := _RELEASES.get((fields.layer_count(), fields.integer("expert_count", 0, least=0))):
        name, groups, betas = release
        groups = {} if states_groups else groups
        betas = {} if "beta_fast" in rope or rope["rope_type"] != "yarn" else betas
        routing |= groups
        rope |= betas
        if taken := ", ".join(f"{field} = {value}" for field, value in (groups | betas).items()):
            fields.note(f"{fields.origin} has the shape of {name}, and lacks its {taken}, which is used.")
    elif not states_groups:
        fields.report_guess(
            f"{fields.origin} has no expert_group_count, so experts are chosen without groups. That is wrong if the "
            "original's n_group is above 1."
        )


def latent_from_gguf(fields: GgufFields, *, may_lack_keys: bool = True) -> Fields:
    """Turns the keys of latent attention and its experts into config fields.

    Unless it `may_lack_keys`, the architecture has no release with groups of experts or YaRN, so nothing is guessed.
    """
    fields.only("rope.scaling.attn_factor", 1)  # here llama.cpp applies it to the unrotated values too
    # Older files have the real sizes in the plain keys.
    suffix = "_mla" if fields.has("attention.key_length_mla") else ""
    rotary, rope = fields.integer("rope.dimension_count"), rope_from_gguf(fields)
    rope.pop("partial_rotary_factor", None)
    if weight := round(10 * fields.number("rope.scaling.yarn_log_multiplier", 0, zero=True), 6):
        rope |= {"mscale": weight, "mscale_all_dim": weight}
    routing = routing_from_gguf(fields)
    if may_lack_keys:
        _complete_older_file(fields, routing, rope)
    grouping = "group_limited_greedy" if routing["n_group"] > 1 else "greedy"
    return routing | {
        "head_dim": rotary,
        "num_key_value_heads": fields.integer("attention.head_count"),
        "qk_nope_head_dim": fields.integer(f"attention.key_length{suffix}") - rotary,
        "v_head_dim": fields.integer(f"attention.value_length{suffix}"),
        "q_lora_rank": fields.integer("attention.q_lora_rank", 0, least=0) or None,
        "scoring_func": scoring_from_gguf(fields, SIGMOID if is_v3(fields) else SOFTMAX),
        "topk_method": "noaux_tc" if is_v3(fields) else grouping,
        "rope_parameters": rope,
    }


def _from_gguf(fields: GgufFields) -> Fields:
    fields.refuse("attention.temperature_scale")
    return latent_from_gguf(fields)


def is_v3(fields: GgufFields) -> bool:
    """Tells DeepSeek-V3 from V2, by its router's bias."""
    return fields.any_layer_has("exp_probs_b.bias")


def is_glm(fields: GgufFields) -> bool:
    """Tells GLM-4.7-Flash from DeepSeek-V3, by the size of its vocabulary."""
    embedding = fields.tensors.get(EMBEDDING)
    return is_v3(fields) and embedding is not None and embedding.shape[:1] == (_GLM_VOCABULARY,)


def latent_to_gguf(block: LatentAttention, config: Config, spec: Spec) -> Fields:
    """Gives the GGUF keys of latent attention and its experts."""
    keys: Fields = {
        "attention.head_count_kv": 1,
        "attention.key_length": block.kv_lora_rank + block.qk_rope_head_dim,
        "attention.value_length": block.kv_lora_rank,
        "attention.key_length_mla": block.qk_nope_head_dim + block.qk_rope_head_dim,
        "attention.value_length_mla": block.v_head_dim,
        "attention.q_lora_rank": block.q_lora_rank,
        "leading_dense_block_count": min(spec.experts, default=len(spec.layers)),
        "expert_shared_count": config.integer("n_shared_experts", 0, least=0),
    }
    if weight := rope_parameters(config).get("mscale_all_dim"):
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * weight
    if last := spec.layers[-1].find(Experts):
        keys["expert_gating_func"] = SIGMOID if last.router.scoring == "sigmoid" else SOFTMAX
        keys |= {"expert_group_count": last.router.groups, "expert_group_used_count": last.router.top_k_groups}
    return keys


DEEPSEEK_V2 = Family(
    name="deepseek_v2",
    model_types=("deepseek_v2",),
    class_name="DeepseekV2ForCausalLM",
    architecture="deepseek2",
    describe=lambda config: sparse_after_dense(
        config, latent_attention(config), grouped_experts(config, "softmax", "greedy")
    ),
    defaults=DEFAULTS | {"q_lora_rank": 1536, "first_k_dense_replace": 0},
    gguf_keys=_KEYS,
    harmless_fields=(
        *("head_dim", "qk_head_dim", "num_key_value_heads"),  # these follow from the others
        *("n_group", "topk_group"),  # where topk_method is "greedy"
        *("aux_loss_alpha", "seq_aux", "ep_size"),
    ),
    harmless_keys=(
        *("attention.head_count_kv", "attention.key_length"),  # newer files describe llama.cpp's cache with these
        "attention.temperature_length",  # without a temperature_scale
    ),
    from_gguf=_from_gguf,
    to_gguf=lambda config, spec: latent_to_gguf(latent_attention_without_rope(config), config, spec),
)

DEEPSEEK_V3 = replace(
    DEEPSEEK_V2,
    name="deepseek_v3",
    model_types=("deepseek_v3", "kimi_k2"),
    class_name="DeepseekV3ForCausalLM",
    describe=lambda config: sparse_after_dense(config, latent_attention(config), grouped_experts(config)),
    defaults={
        **DEEPSEEK_V2.defaults,
        "first_k_dense_replace": 3,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    },
    claims=lambda fields: is_v3(fields) and not is_glm(fields),
    mtp=MtpSpec(),
)
