"""Gemma 4's tower, and the embedder without layers that the 12B ("unified") has in its place."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from hybridload.architecture.family import Fields, GgufFields, Keys
from hybridload.architecture.spec import Layer, Spec
from hybridload.architecture.tower_family import (
    EPSILON_KEY,
    LONGEST_EDGE,
    SIZE_KEYS,
    TowerFamily,
    TowerSpec,
    Wrapper,
    image_settings,
    patch_attention,
    patch_size,
    rope_theta,
    tower_naming,
    tower_spec,
)
from hybridload.blocks.base import LayerNorm, LayerScope, Norm, Sublayer
from hybridload.blocks.clipping import Clipped
from hybridload.blocks.feed_forward import FeedForward
from hybridload.blocks.vision import (
    CHANNELS,
    PATCH_EMBEDDING,
    POSITION_TABLE,
    AxialRope,
    PatchEmbedding,
    Places,
    Projector,
)
from hybridload.formats import limits
from hybridload.program.operations import Vector
from hybridload.program.settings import Gating
from hybridload.program.slots import Slot
from hybridload.schema.config import Config
from hybridload.schema.image_settings import ImageSettings
from hybridload.schema.rope import base_frequencies
from hybridload.schema.rows import LayerRows, interleaved
from hybridload.schema.table import UNCHANGED, Transform
from hybridload.utils import Floats, Shape
from hybridload.views import Index, View

_USUAL_TOKENS, _MOST_TOKENS = 280, 1120
_LAYER_NORM_EPSILON = 1e-5  # torch's default, which the unified embedder leaves
_MERGE_KEY, _PIXELS_KEY = "vision.projector.scale_factor", "vision.image_max_pixels"
_KEYS: Keys = {
    "patch_size": SIZE_KEYS["patch_size"],
    "pooling_kernel_size": (_MERGE_KEY, int),
    "rms_norm_eps": (EPSILON_KEY, float),
}
_DEFAULTS = {"patch_size": 16, "pooling_kernel_size": 3, "rms_norm_eps": 1e-6}


@dataclass(frozen=True, kw_only=True)
class _Embedding(PatchEmbedding):
    """A matrix for pixels from -1 to 1, and the sum of the position embeddings of a patch's column and of its row."""

    @property
    def channels_last(self) -> Index:
        """The order in which safetensors have a patch's pixels: (y, x, channel)."""
        return np.arange(self.pixels).reshape(CHANNELS, -1).T.ravel()

    def add_axes_table(self, rows: LayerRows, hf: str, to_hf: Transform, hf_shape: Shape) -> None:
        """Adds the position embeddings: those of all columns, and then those of all rows."""
        part = rows.part(POSITION_TABLE, self.table_rows, self.hidden, is_looked_up=True)
        rows.store("hf", hf, [part], to_hf, shape=hf_shape)
        rows.store("gguf", part.name, [part], shape=(2, self.table_rows // 2, self.hidden))

    def add_tensors(self, rows: LayerRows) -> None:
        hf, part = "vision_tower.patch_embedder", rows.part(f"{PATCH_EMBEDDING}.weight", self.hidden, self.pixels)
        rows.store("hf", f"{hf}.input_proj.weight", [part], Transform(columns=self.channels_last))
        rows.store("gguf", part.name, [part], shape=self.kernel_shape)
        self.add_axes_table(rows, f"{hf}.position_embedding_table", UNCHANGED, (2, self.table_rows // 2, self.hidden))

    def position_embeddings(self, table: View, places: Places) -> Floats:
        return table.take(places[:, 1]).values() + table.take(self.table_rows // 2 + places[:, 0]).values()

    def embed(self, scope: LayerScope, pixels: Slot, positions: Slot) -> Slot:
        scope.ops.affine(pixels, 2.0, -1.0)
        return super().embed(scope, pixels, positions)


@dataclass(frozen=True, kw_only=True)
class _UnifiedEmbedding(_Embedding):
    """A matrix between two LayerNorms, for a patch as large as a token, and a third after the position is added."""

    norms: ClassVar = (
        LayerNorm("v.patch_norm.2", "vision_embedder.patch_ln2"),
        LayerNorm("v.patch_norm.3", "vision_embedder.pos_norm"),
    )

    def add_tensors(self, rows: LayerRows) -> None:
        hf, side = "vision_embedder", self.table_rows // 2
        for kind in ("weight", "bias"):
            norm = rows.part(f"v.patch_norm.1.{kind}", self.pixels)
            rows.store("hf", f"{hf}.patch_ln1.{kind}", [norm], Transform(self.channels_last))
            rows.store("gguf", norm.name, [norm])
        matrix = rows.part(f"{PATCH_EMBEDDING}.weight", self.hidden, self.pixels)
        rows.store("hf", f"{hf}.patch_dense.weight", [matrix], Transform(columns=self.channels_last))
        rows.store("gguf", matrix.name, [matrix])
        rows.row(f"{PATCH_EMBEDDING}.bias", f"{hf}.patch_dense.bias", self.hidden)
        self.add_axes_table(rows, f"{hf}.pos_embedding", interleaved([side, side], side), (side, 2, self.hidden))
        for each in self.norms:
            each.add_tensors(rows)

    def embed(self, scope: LayerScope, pixels: Slot, positions: Slot) -> Slot:
        ops, (second, third) = scope.ops, self.norms
        (x,) = scope.linear(ops.layer_norm(pixels, "v.patch_norm.1", _LAYER_NORM_EPSILON), PATCH_EMBEDDING)
        x = ops.layer_norm(x, second.name, _LAYER_NORM_EPSILON)
        ops.add(x, positions)
        return ops.layer_norm(x, third.name, _LAYER_NORM_EPSILON)


@dataclass(frozen=True, kw_only=True)
class _Embedder(Projector):
    """An RMS norm without weights and a matrix, for the mean of a square's patches."""

    averages = True

    scale: float = 1.0
    standardizes: bool = False

    def add_tensors(self, rows: LayerRows) -> None:
        for name in ("std_bias", "std_scale") if self.standardizes else ():
            rows.row(f"v.{name}", f"vision_tower.{name}", self.hidden)
        rows.linear("mm.input_projection", "embed_vision.embedding_projection", self.text_width, self.hidden)

    def forward(self, scope: LayerScope, pooled: Slot) -> Slot:
        scope.ops.affine(pooled, self.scale, Vector("v.std_bias", factor=-1) if self.standardizes else 0.0)
        if self.standardizes:
            scope.ops.affine(pooled, Vector("v.std_scale"))
        return scope.linear(scope.ops.rms_norm(pooled, None, scope.epsilon), "mm.input_projection")[0]


def _describe(config: Config, text: Spec) -> TowerSpec:
    config.refuse("attention_bias")
    config.choice("hidden_activation", ("gelu_pytorch_tanh",), "gelu_pytorch_tanh")
    hidden, attention = config.integer("hidden_size"), patch_attention(config, rotates=True)
    attention = replace(attention, scale=1.0, qk_norm="head", value_norm=True, angle_groups=2)
    mlp = FeedForward(config.integer("intermediate_size"), Gating("gelu_tanh"))
    first = Sublayer(attention, Norm("ln1", "input_layernorm"), Norm("attn_post_norm", "post_attention_layernorm"))
    second = Sublayer(
        mlp, Norm("ln2", "pre_feedforward_layernorm"), Norm("ffn_post_norm", "post_feedforward_layernorm")
    )
    if config.flag("use_clipped_linears"):  # E2B and E4B
        first, second = (replace(each, block=Clipped(block)) for each, block in ((first, attention), (second, mlp)))
    frequencies = tuple(base_frequencies(rope_theta(config), attention.head_dim // 2).tolist())
    stem = _Embedding(
        patch_size=patch_size(config),
        hidden=hidden,
        table_rows=2 * config.integer("position_embedding_size"),
        rope=AxialRope(frequencies, frequencies, columns_first=True),
    )
    head = _Embedder(
        hidden=hidden,
        merge_size=config.integer("pooling_kernel_size", most=16),
        text_width=text.hidden,
        scale=math.sqrt(hidden),
        standardizes=config.flag("standardize"),
    )
    layers = (Layer((first, second)),) * config.integer("num_hidden_layers", most=limits.LAYERS)
    return tower_spec(stem, layers, head, config.number("rms_norm_eps"))


def _describe_unified(config: Config, text: Spec) -> TowerSpec:
    hidden, side = config.integer("mm_embed_dim"), patch_size(config) * config.integer("pooling_kernel_size", most=4)
    positions = config.integer("mm_posemb_size", most=LONGEST_EDGE)
    stem = _UnifiedEmbedding(patch_size=side, hidden=hidden, table_rows=2 * positions)
    head = _Embedder(hidden=hidden, merge_size=1, text_width=text.hidden)
    return tower_spec(stem, (), head, config.number("rms_norm_eps"))


def _positions(fields: GgufFields, name: str) -> Fields:
    table = fields.tensors.get(POSITION_TABLE)
    return {name: table.shape[1]} if table and len(table.shape) > 1 else {}


def _from_gguf(fields: GgufFields) -> Fields:
    heads = fields.integer("vision.attention.head_count")
    return _positions(fields, "position_embedding_size") | {
        "num_key_value_heads": heads,
        "head_dim": fields.integer("vision.embedding_length") // heads,
        "standardize": "v.std_bias" in fields.tensors,
        "use_clipped_linears": fields.any_layer_has("0.attn_q.input_max"),
    }


def _unified_from_gguf(fields: GgufFields) -> Fields:
    return _positions(fields, "mm_posemb_size") | {"output_proj_dims": fields.get("vision.embedding_length")}


def _to_gguf(config: Config, spec: TowerSpec, settings: ImageSettings) -> Fields:
    required = {key: 0 for key, _ in SIZE_KEYS.values()} | {"vision.image_size": 224}  # by mtmd, which ignores them
    return required | {"use_gelu": True, _PIXELS_KEY: settings.max_pixels}


def _preprocessing(fields: GgufFields) -> Fields:
    patch, merge = fields.integer("vision.patch_size"), fields.integer(_MERGE_KEY, _DEFAULTS["pooling_kernel_size"])
    tokens = fields.integer(_PIXELS_KEY, 0, most=2**40) // (patch * merge) ** 2 or _USUAL_TOKENS
    return {"patch_size": patch, "pooling_kernel_size": merge, "max_soft_tokens": tokens, "do_normalize": True}


def _settings(preprocessing: Config, config: Config, spec: TowerSpec) -> ImageSettings:
    settings = image_settings("gemma4", preprocessing, spec)
    tokens = preprocessing.integer("max_soft_tokens", _USUAL_TOKENS, most=_MOST_TOKENS)
    fits = tokens * settings.merge_size <= spec.stem.table_rows // 2
    preprocessing.require(fits, f"allows {tokens} tokens in a row, for which the tower has no position embeddings")
    return replace(settings, max_pixels=tokens * settings.token_size**2)


GEMMA4 = TowerFamily(
    name="gemma4",
    model_types=("gemma4",),
    projector_type="gemma4v",
    wrappers={"gemma4": Wrapper("gemma4", "Gemma4ForConditionalGeneration")},
    describe=_describe,
    defaults={
        **_DEFAULTS,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "position_embedding_size": 10_240,
        "rope_theta": 100.0,
    },
    token_fields={"boi_token_id": "<|image>", "eoi_token_id": "<image|>", "image_token_id": "<|image|>"},
    naming=tower_naming(
        "vision_tower.encoder.layers",
        {
            f"{module}.{x}_proj.weight": f"{module}.{x}_proj.linear.weight"
            for module, matrices in (("self_attn", "qkvo"), ("mlp", ("gate", "up", "down")))
            for x in matrices
        },
    ),
    gguf_keys={**SIZE_KEYS, **_KEYS},
    from_gguf=_from_gguf,
    to_gguf=_to_gguf,
    preprocessing={
        "image_processor_type": "Gemma4ImageProcessor",
        "resample": 3,
        "do_normalize": False,
        "image_mean": [0.0] * CHANNELS,
        "image_std": [1.0] * CHANNELS,
    },
    preprocessing_from_gguf=_preprocessing,
    read_settings=_settings,
)

GEMMA4_UNIFIED = replace(
    GEMMA4,
    name="gemma4_unified",
    model_types=("gemma4_unified",),
    projector_type="gemma4uv",
    wrappers={"gemma4": Wrapper("gemma4_unified", "Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text")},
    describe=_describe_unified,
    defaults=_DEFAULTS | {"mm_embed_dim": 3840, "mm_posemb_size": 1120},
    spellings=({"embed_vision.": "embed_vision.multimodal_embedder.", "vision_embedder.": "embed_vision."},),
    gguf_keys={**_KEYS, "mm_embed_dim": SIZE_KEYS["hidden_size"]},
    from_gguf=_unified_from_gguf,
    preprocessing={**GEMMA4.preprocessing, "image_processor_type": "Gemma4UnifiedImageProcessor"},
)
