"""MiniCPM: a Llama with three scales. MiniCPM4 may have sparse attention."""

import math
from dataclasses import asdict, replace

from hybridload.architecture import readers
from hybridload.architecture.family import Family, Fields, GgufFields
from hybridload.architecture.spec import Layer, Spec
from hybridload.blocks.attention import Attention
from hybridload.errors import listed
from hybridload.families.llama import DEFAULTS
from hybridload.program.settings import InfLlm
from hybridload.schema.config import Config
from hybridload.schema.rope import MOST_POSITIONS
from hybridload.schema.rows import Naming

_SPARSE_KEY = "attention.sparse."  # our own; llama.cpp ignores these, and attends densely
_MOST_BLOCKS, _MOST_SEEN = 2**16, 2**24  # a selection counts positions in a float


def _shape_problem(infllm: InfLlm) -> str | None:
    if any(size & (size - 1) for size in (infllm.kernel_stride, infllm.block_size)):
        return "kernel_stride and block_size are not both powers of two"
    if infllm.kernel_size % infllm.kernel_stride or infllm.block_size % infllm.kernel_stride:
        return "kernel_stride does not divide both kernel_size and block_size"
    if (blocks := infllm.rule.blocks) > _MOST_BLOCKS or blocks * infllm.block_size > _MOST_SEEN:
        return f"window and top blocks come to {blocks:,} blocks of {infllm.block_size:,}, which is too many"
    return None


def _infllm(config: Config) -> InfLlm | None:
    if not config.has("sparse_config"):
        return None
    fields, usual = config.section(config.block("sparse_config")), InfLlm()
    infllm = InfLlm(
        kernel_size=fields.integer("kernel_size", usual.kernel_size, most=4096),
        kernel_stride=fields.integer("kernel_stride", usual.kernel_stride, most=256),
        block_size=fields.integer("block_size", usual.block_size),
        init_blocks=fields.integer("init_blocks", usual.init_blocks, least=0),
        window_size=fields.integer("window_size", usual.window_size, least=0),
        topk=fields.integer("topk", usual.topk),
        dense_len=max(0, fields.integer("dense_len", usual.dense_len, least=-1, most=MOST_POSITIONS)),
        use_nope=fields.flag("use_nope", usual.use_nope),
        use_compress_lse=fields.flag("use_compress_lse", usual.use_compress_lse),
    )
    problem = _shape_problem(infllm)
    config.require(not problem, f"has a sparse_config whose {problem}")
    if unknown := sorted(fields.values.keys() - fields.asked):
        config.warn(f"{config.origin} has unknown fields in sparse_config, which are ignored: {listed(unknown)}.")
    config.note(
        f"By its sparse_config, attention is dense for {infllm.rule.dense_until:,} tokens, and then sees "
        f"{infllm.rule.blocks:,} blocks of {infllm.block_size:,}, unless sparse=False (--no-sparse)."
    )
    return infllm


def _describe(config: Config) -> Spec:
    attention = replace(readers.attention(config), infllm=_infllm(config))
    spec = readers.uniform(config, Layer.of(attention, readers.feed_forward(config)))
    depth, layers = config.number("scale_depth"), len(spec.layers)
    return replace(
        spec,
        embedding_scale=config.number("scale_emb"),
        residual_scale=depth / math.sqrt(layers),
        logit_divisor=spec.hidden / config.number("dim_model_base"),
    )


def _eagle_scales(spec: Spec) -> tuple[float, float]:
    """Gives an Eagle3 head's scales: of the model's hidden states, and of its own residuals.

    For the second, the head counts as one more layer of the model.
    """
    layers = len(spec.layers)
    return spec.residual_scale, spec.residual_scale * math.sqrt(layers / (layers + 1))


def _from_gguf(fields: GgufFields) -> Fields:
    """Turns the keys of the three scales and of sparse attention into config fields.

    The oldest files have no scales, and are all of the 2B model.
    """
    hidden, root = fields.integer("embedding_length"), math.sqrt(fields.integer("block_count"))
    sparse = {name: fields.get(_SPARSE_KEY + name) for name in asdict(InfLlm()) if fields.has(_SPARSE_KEY + name)}
    return {
        **({"sparse_config": sparse} if sparse else {}),
        "scale_emb": fields.number("embedding_scale", 12.0),
        "scale_depth": round(fields.number("residual_scale", 1.4 / root) * root, 6),
        "dim_model_base": round(hidden / fields.number("logit_scale", hidden / 256), 4),
    }


def _to_gguf(config: Config, spec: Spec) -> Fields:
    attention = spec.layers[0].find(Attention)
    sparse = asdict(attention.infllm) if attention and attention.infllm else {}
    return {
        **{_SPARSE_KEY + name: value for name, value in sparse.items()},
        "embedding_scale": spec.embedding_scale,
        "residual_scale": spec.residual_scale,
        "logit_scale": spec.logit_divisor,
    }


MINICPM = Family(
    name="minicpm",
    model_types=("minicpm",),
    class_name="MiniCPMForCausalLM",
    architecture="minicpm",
    describe=_describe,
    defaults=DEFAULTS | {"tie_word_embeddings": True},
    naming=Naming(permuted_qk=True, permuted_qk_bias=False),
    harmless_fields=("mup_denominator",),
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
    eagle_scales=_eagle_scales,
)
