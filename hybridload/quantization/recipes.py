"""Which type each tensor gets under a name such as Q4_K_M. The mixes are of llama.cpp's sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hybridload.architecture.spec import Spec
from hybridload.architecture.tensors import EMBEDDING, HEAD
from hybridload.blocks.attention import Attention
from hybridload.errors import OptionError
from hybridload.formats.tensor_types import FLOATS, TYPES, TensorType
from hybridload.schema.table import Part

Layers = Callable[[int, int], bool]  # of a layer's index and their number


def _first_eighth(index: int, count: int) -> bool:
    return index < count // 8


def _ends_and_every_third(index: int, count: int) -> bool:
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


@dataclass(frozen=True)
class Recipe:
    """A mix of types such as Q4_K_M: `base`, but with more bits where errors cost most."""

    file_type: int  # GGUF's general.file_type
    base: str
    head: str | None = "Q6_K"
    embedding: str | None = None  # if it is not the head too
    values: str | None = None  # attention's V
    shared_values: str | None = None  # instead, where four or more query heads share one
    attention_output: str | None = None
    down: str | None = None
    favoured: tuple[Layers, str] | None = None  # these layers' V and down matrices
    experts: str | None = None


def _uniform(file_type: int, name: str) -> Recipe:
    return Recipe(file_type, name, head=None)


def _tiny(file_type: int, base: str, better: str, attention_output: str | None = None) -> Recipe:
    return Recipe(file_type, base, "Q5_K", better, better, "Q4_K", attention_output, favoured=(_first_eighth, better))


RECIPES = {
    "F32": _uniform(0, "F32"),
    "F16": _uniform(1, "F16"),
    "BF16": _uniform(32, "BF16"),
    "Q8_0": _uniform(7, "Q8_0"),
    "Q4_0": Recipe(2, "Q4_0", head="Q8_0"),  # llama.cpp gives the head Q6_K, for which we would need the extra
    "Q4_1": Recipe(3, "Q4_1"),
    "Q5_0": Recipe(8, "Q5_0"),
    "Q5_1": Recipe(9, "Q5_1"),
    "Q2_K": Recipe(10, "Q2_K", values="Q3_K", shared_values="Q4_K", attention_output="Q3_K", down="Q3_K"),
    "Q3_K_S": Recipe(11, "Q3_K"),
    "Q3_K_M": Recipe(
        12, "Q3_K", values="Q4_K", attention_output="Q4_K", down="Q4_K", favoured=(lambda i, n: i < n // 16, "Q5_K")
    ),
    "Q3_K_L": Recipe(13, "Q3_K", values="Q5_K", attention_output="Q5_K", down="Q5_K"),
    "Q4_K_S": Recipe(14, "Q4_K", favoured=(_first_eighth, "Q5_K")),
    "Q4_K_M": Recipe(15, "Q4_K", favoured=(_ends_and_every_third, "Q6_K")),
    "Q5_K_S": Recipe(16, "Q5_K"),
    "Q5_K_M": Recipe(17, "Q5_K", favoured=(_ends_and_every_third, "Q6_K")),
    "Q6_K": Recipe(18, "Q6_K"),
    "IQ1_S": _tiny(24, "IQ1_S", "Q2_K", "IQ2_XXS"),
    "IQ1_M": _tiny(31, "IQ1_M", "Q2_K", "IQ2_XXS"),
    "IQ2_XXS": _tiny(19, "IQ2_XXS", "Q2_K"),
    "IQ2_XS": _tiny(20, "IQ2_XS", "Q2_K"),
    "IQ2_S": _tiny(28, "IQ2_XS", "IQ3_S", "IQ3_S"),
    "IQ2_M": _tiny(29, "IQ2_S", "IQ3_S", "IQ3_S"),
    "IQ3_XXS": _tiny(23, "IQ3_XXS", "IQ3_S", "IQ3_S"),
    "IQ3_S": Recipe(26, "IQ3_S", shared_values="Q4_K"),
    "IQ3_M": Recipe(27, "IQ3_S", values="Q4_K", attention_output="Q4_K", favoured=(_first_eighth, "Q4_K")),
    "IQ4_NL": Recipe(25, "IQ4_NL", shared_values="Q5_K", favoured=(_first_eighth, "Q5_K")),
    "IQ4_XS": Recipe(30, "IQ4_XS", shared_values="Q5_K", favoured=(_first_eighth, "Q5_K")),
    "MXFP4_MOE": Recipe(38, "Q8_0", head=None, experts="MXFP4"),
}
_SHORT_NAMES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "MXFP4": "MXFP4_MOE"}
# For rows that are no multiple of 256: a type with blocks of 32 and no fewer bits.
_NARROW = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "Q2_K": "Q4_0", "Q3_K": "Q4_0"}
_KEPT_PRECISE = (
    *("ffn_gate_inp", "ffn_gate_inp_shexp", "ffn_gate_tid2eid", "indexer.proj"),
    *("hc_attn_fn", "hc_ffn_fn", "output_hc_fn", "attn_compressor_ape", "indexer_compressor_ape"),
    *("position_embd", "token_types", "cls", "cls.output"),
    *("ple_conv1d", "shortconv.conv", "ssm_conv1d", *(f"ssm_conv1d_{x}" for x in "qkv")),
)
# Small matrices whose errors would change an indexer's selection or a draft token, reach every layer, or pile up in a
# recurrent state, get at least 8 bits.
_SENSITIVE = ("indexer", "per_layer_model_proj", "nextn.", "attn_compressor", "ssm_f_", "ssm_g_")


def recipe_named(name: str, option: str) -> Recipe:
    """The recipe of that name. An error names `option`."""
    if recipe := RECIPES.get(_SHORT_NAMES.get(str(name).upper(), str(name).upper())):
        return recipe
    raise OptionError(f"{option}={name!r} should be one of: {', '.join(RECIPES)}.", option=option)


def experts_recipe(name: str) -> Recipe:
    """The recipe that `experts_type` names. A plain type's name means that type, and no mix."""
    plain = TYPES.get(str(name).upper())
    recipe = recipe_named(name, "experts_type")
    return Recipe(recipe.file_type, plain.name) if plain else recipe


def is_quantizable(part: Part) -> bool:
    """Whether a part is ever quantized. Vectors, convolutions and whatever routes tokens or mixes streams are not."""
    return bool(part.columns) and part.role not in _KEPT_PRECISE


def wanted_type(recipe: Recipe, parts: Sequence[Part], spec: Spec, tied: bool) -> str:
    """The recipe's type for the tensor that holds `parts`: one, or several that are fused. Its rows may not fit it."""
    first, roles = parts[0], {part.role for part in parts}
    if first.name == HEAD or (tied and first.name == EMBEDDING):
        return recipe.head or recipe.base
    if first.layer is None or first.is_looked_up:
        return recipe.embedding or recipe.base
    if recipe.experts and first.is_expert:
        return recipe.experts
    attention = spec.layers[first.layer].find(Attention)
    is_values = bool(roles & {"attn_v", "attn_qkv"}) or (
        first.role == "attn_k" and attention and attention.values_from_keys
    )
    is_down = first.role in ("ffn_down", "ffn_down_exps", "ffn_down_shexp")
    options = [recipe.base]
    if is_values:
        shared = attention and attention.heads >= 4 * attention.kv_heads
        options += filter(None, [recipe.values, recipe.shared_values if shared else None])
    if is_down or first.role == "attn_output":
        options += filter(None, [recipe.down if is_down else recipe.attention_output])
    if recipe.favoured and (is_values or is_down) and recipe.favoured[0](first.layer, len(spec.layers)):
        options.append(recipe.favoured[1])
    if spec.expert_count == 8 and roles <= {"attn_k", "attn_v"}:  # nearly free beside a few large experts
        options.append("Q8_0")
    if first.role.startswith(_SENSITIVE):
        options.append("Q8_0")
    return max(options, key=lambda name: TYPES[name].block_bytes / TYPES[name].block_values)


def fitted(name: str, row_length: int) -> TensorType:
    """The type, or the nearest one whose blocks divide the rows."""
    for option in (name, _NARROW.get(name, "IQ4_NL")):
        if option in FLOATS or row_length % TYPES[option].block_values == 0:
            return TYPES[option]
    return TYPES["F16"]


def type_for(recipe: Recipe, parts: Sequence[Part], row_length: int, spec: Spec, tied: bool) -> TensorType:
    """The type that the tensor which holds `parts` really gets."""
    return fitted(wanted_type(recipe, parts, spec, tied), row_length)
