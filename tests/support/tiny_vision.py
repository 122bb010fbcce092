"""Tiny random models that take images, made by transformers, which also gives the expected features and logits."""

import copy
import importlib
import json
import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers

import hybridload
from support import tiny

_SIZES = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4, "patch_size": 4}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}
_GEMMA4_COLOURS = {"image_mean": [0.0, 0.0, 0.0], "image_std": [1.0, 1.0, 1.0]}
_TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]


@dataclass(frozen=True)
class _Recipe:
    text: dict  # fields, beside `tiny.COMMON`
    vision: dict
    wrapper: dict
    processor: tuple[str, str]  # transformers' package and class
    preprocessing: dict
    tokens: dict[str, str]  # each special token, and the config's field for its id, if any
    placeholder: str  # what the template writes for an image


def _qwen(text, **vision):
    sizes = {"hidden_size": 64, "intermediate_size": 80, "depth": 3, "num_heads": 4, "patch_size": 4}
    return _Recipe(
        text,
        {**sizes, "out_hidden_size": 64, "num_position_embeddings": 25, **vision},
        {},
        ("qwen2_vl", "Qwen2VLImageProcessor"),
        {**_COLOURS, "patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2048}},
        {
            "<|vision_start|>": "vision_start_token_id",
            "<|vision_end|>": "vision_end_token_id",
            "<|image_pad|>": "image_token_id",
            "<|video_pad|>": "video_token_id",
        },
        "<|vision_start|><|image_pad|><|vision_end|>",
    )


def _gemma4(text, vision):
    return _Recipe(
        {**text, "use_bidirectional_attention": "vision"},
        vision,
        {},
        ("gemma4", "Gemma4ImageProcessor"),
        {**_GEMMA4_COLOURS, "patch_size": 4, "pooling_kernel_size": 3, "max_soft_tokens": 70},
        {"<|image>": "boi_token_id", "<image|>": "eoi_token_id", "<|image|>": "image_token_id"},
        "<|image|>",
    )


_TEXT = tiny.FAMILIES
_DENSE_GEMMA4 = {name: value for name, value in _TEXT["gemma4"].items() if "expert" not in name and "moe" not in name}
_GEMMA4_TOWER = {**_SIZES, "num_key_value_heads": 4, "head_dim": 16, "position_embedding_size": 840}
RECIPES = {
    "idefics3": _Recipe(
        {**_TEXT["llama"], "model_type": "llama"},
        {**_SIZES, "image_size": 16},
        {"scale_factor": 2},
        ("idefics3", "Idefics3ImageProcessor"),
        {**_COLOURS, "size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        {
            "<image>": "image_token_id",
            **dict.fromkeys(["<fake_token_around_image>", "<global-img>", *_TILE_TOKENS], ""),
        },
        "<image>",
    ),
    "qwen3_vl": _qwen({**_TEXT["qwen3_vl"], "num_hidden_layers": 3}, deepstack_visual_indexes=[0, 2]),
    "qwen3_5": _qwen(_TEXT["qwen3_5"]),
    "gemma3": _Recipe(
        _TEXT["gemma3"],
        {**_SIZES, "image_size": 32, "vision_use_head": False},
        {"mm_tokens_per_image": 16},
        ("gemma3", "Gemma3ImageProcessor"),
        {**_COLOURS, "size": {"height": 32, "width": 32}, "image_seq_length": 16},
        {
            "<start_of_image>": "boi_token_index",
            "<end_of_image>": "eoi_token_index",
            "<image_soft_token>": "image_token_index",
        },
        "<start_of_image>",
    ),
    "gemma4": _gemma4(_DENSE_GEMMA4, {**_GEMMA4_TOWER, "standardize": True}),
    "gemma4_e2b": replace(
        _gemma4({}, {**_GEMMA4_TOWER, "use_clipped_linears": True}),
        text={**_TEXT["gemma4_e2b"], **tiny.kinds_of_layers("gemma4_e2b", 6), "vocab_size_per_layer_input": 352},
    ),
    "gemma4_unified": _gemma4(
        _DENSE_GEMMA4, {"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 280}
    ),
    "mistral3": _Recipe(
        {**_TEXT["ministral3"], "model_type": "ministral3"},
        {
            **_SIZES,
            "model_type": "pixtral",
            "num_hidden_layers": 3,
            "image_size": 40,
            "head_dim": 16,
            "hidden_act": "silu",
        },
        {"spatial_merge_size": 2},
        ("pixtral", "PixtralImageProcessor"),
        {**_COLOURS, "patch_size": 4, "size": {"longest_edge": 40}},
        {"[IMG]": "image_token_index", "[IMG_BREAK]": "", "[IMG_END]": ""},
        "[IMG]",
    ),
}
# These differ from one above in their text model or their sizes, and meet only some tests.
VARIANTS = {
    "smolvlm": replace(  # as in the 2.2B, its patches do not fill a tile
        RECIPES["idefics3"],
        vision={**_SIZES, "image_size": 26},
        wrapper={"scale_factor": 3},
        preprocessing={**_COLOURS, "size": {"longest_edge": 52}, "max_image_size": {"longest_edge": 26}},
    ),
    "qwen3_vl_moe": _qwen(_TEXT["qwen3_vl_moe"], deepstack_visual_indexes=[1]),
    "qwen3_5_moe": _qwen(_TEXT["qwen3_5_moe"]),
}


def picture(width=53, height=31, seed=0):
    """Blotches of colour, so that no two patches are alike."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 3 + 1, width // 3 + 1, 3), np.uint8)
    return PIL.Image.fromarray(coarse).resize((width, height), PIL.Image.Resampling.BILINEAR)


@dataclass
class TinyVisionModel:
    name: str  # of its recipe
    folder: Path  # BF16 safetensors, both configs and the tokenizer. Tests share it, so change only a copy.
    reference: transformers.PreTrainedModel  # in float32
    tokenizer: transformers.PreTrainedTokenizerFast

    @cached_property
    def gguf(self):
        """The text model in BF16, alone in its folder with its mmproj."""
        path = self.folder.with_name("gguf") / "tiny-BF16.gguf"
        hybridload.convert(self.folder, path, threads=1)
        return path

    @property
    def mmproj(self):
        return self.gguf.with_name(f"mmproj-{self.gguf.name}")

    def pixel_inputs(self, images):
        """The arguments for these images that transformers' processor would give the model."""
        recipe = (RECIPES | VARIANTS)[self.name]
        package, name = recipe.processor
        module = importlib.import_module(f"transformers.models.{package}.image_processing_pil_{package}")
        processor = getattr(module, f"{name}Pil")(**recipe.preprocessing)
        options = {"patch_size": 8} if self.name == "mistral3" else {}  # as PixtralProcessor passes it: merged
        if self.name == "gemma4_unified":  # its own processor needs torchvision, and cuts the same pixels so
            options = {"patch_size": 12, "pooling_kernel_size": 1}
        inputs = processor([images] if package == "idefics3" else images, return_tensors="pt", **options)
        return {key: value for key, value in inputs.items() if not key.startswith("num_")}

    def features(self, image):
        """A row for each of the image's tokens: its embedding, and then its deepstack features."""
        with torch.no_grad():
            output = self.reference.model.get_image_features(**self.pixel_inputs([image]), return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or [])]
        return np.hstack([level[0].numpy() for level in levels])


def _template(placeholder):
    parts = "{% for part in message.content %}{{ part.text if part.type == 'text' else '" + placeholder + "' }}"
    content = "{% if message.content is string %}{{ message.content }}{% else %}" + parts + "{% endfor %}{% endif %}"
    return tiny.TEMPLATE.replace("{{ message.content }}", content)


def _randomize(reference, seed, embedding_gain):
    """As `tiny.randomize`, for the names and shapes that only towers have."""
    tiny.randomize(reference, seed, embedding_gain)
    for name, tensor in reference.state_dict().items():
        if name.endswith(("ln_pre.weight", "patch_ln1.weight", "patch_ln2.weight", "std_scale")):
            tensor.copy_((tensor + 1).bfloat16())
        elif name.endswith(("put_min", "put_max")):  # bounds that some values of each matrix reach
            tensor.copy_(((1.2 + tensor) * (1 if name.endswith("max") else -1)).bfloat16())
        elif tensor.ndim > 3:  # a convolution
            tensor.copy_((tensor / math.sqrt(math.prod(tensor.shape[1:-1]))).bfloat16())
        elif ("pos" in name and "embed" in name.rpartition("pos")[2]) or name.endswith("std_bias"):
            tensor.mul_(8)


def build(name, root, seed=0, **changes):
    """`name` is a key of `RECIPES` or `VARIANTS`, and `changes` are fields of the text model's config."""
    recipe, tokenizer = (RECIPES | VARIANTS)[name], copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens(list(recipe.tokens), special_tokens=True)
    tokenizer.chat_template = _template(recipe.placeholder)
    text = copy.deepcopy(tiny.COMMON | recipe.text | {"vocab_size": 352} | changes)
    embedding_gain = text.pop("embedding_gain", 1)
    config = transformers.AutoConfig.for_model(
        name.removesuffix("_e2b"),
        text_config=text,
        vision_config=dict(recipe.vision),
        tie_word_embeddings=text["tie_word_embeddings"],
        **recipe.wrapper,
        **{field: tokenizer.convert_tokens_to_ids(token) for token, field in recipe.tokens.items() if field},
    )
    reference = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    _randomize(reference, seed, embedding_gain)
    folder = root / "hf"
    copy.deepcopy(reference).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    preprocessing = {"image_processor_type": recipe.processor[1], **recipe.preprocessing}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return TinyVisionModel(name, folder, reference, tokenizer)
