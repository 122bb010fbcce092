"""Respells the vision tower that Ollama keeps inside a model's GGUF as the mmproj that llama.cpp's converter writes."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from hybridload.blocks.clipping import BOUNDS
from hybridload.checkpoint.source import Source
from hybridload.formats.stored import StoredTensor
from hybridload.schema.table import UNCHANGED
from hybridload.towers.qwen_vision import FRAMES

_QWEN = ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")
_CLIPPED = ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_gate", "ffn_up", "ffn_down")
_PROJECTOR_TYPES = {
    "gemma3": "gemma3",
    "gemma4": "gemma4v",
    "mistral3": "pixtral",
    **dict.fromkeys(_QWEN, "qwen3vl_merger"),
}
_KEYS = {  # without either file's prefix. The others under "vision." stay as they are.
    "embedding_length": "vision.projection_dim",
    "spatial_merge_size": "vision.spatial_merge_size",
    "vision.rope.freq_base": "rope.freq_base",
    "vision.shortest_edge": "vision.image_min_pixels",
    "vision.longest_edge": "vision.image_max_pixels",
}
_NAMES = {  # patterns, which are replaced in this order
    r"^vision_tower\.(?=std_)": "v.",
    r"^v\.patch_(embedding|embed|conv)\.": "v.patch_embd.",
    r"^v\.(position_embedding|pos_embed)\.": "v.position_embd.",
    r"^v\.encoder_norm\.": "v.pre_ln.",
    r"^v\.(post_layernorm|merger\.norm)\.": "v.post_ln.",
    r"^v\.merger\.linear_fc1\.": "mm.0.",
    r"^v\.merger\.linear_fc2\.": "mm.2.",
    r"^mm\.(mm_|linear_)": "mm.",
    r"^mm\.norm\.": "mm.input_norm.",
    r"\.merging_layer\.": ".",
    r"\.(layer_norm1|norm1|attn_norm)\.": ".ln1.",
    r"\.(layer_norm2|norm2|ffn_norm)\.": ".ln2.",
    r"\.attn_output\.": ".attn_out.",
    r"\.mlp\.(linear_)?fc1\.": ".ffn_up.",
    r"\.mlp\.(linear_)?fc2\.": ".ffn_down.",
    r"\.linear_fc": ".fc",
}


def _keys(metadata: Mapping[str, Any], architecture: str) -> dict[str, Any]:
    own = {key.removeprefix(f"{architecture}."): metadata[key] for key in metadata if key.startswith(architecture)}
    keys = {_KEYS.get(key, key): value for key, value in own.items() if key in _KEYS or key.startswith("vision.")}
    keys = {key: value for key, value in keys.items() if value}  # it writes 0 for what a config lacks
    keys["projector_type"] = _PROJECTOR_TYPES.get(architecture, architecture)
    sizes = [own.get(key) for key in ("vision.image_size", "vision.patch_size", "mm.tokens_per_image")]
    if all(type(each) is int and each > 0 for each in sizes):
        side, patch, tokens = map(int, filter(None, sizes))
        keys["vision.projector.scale_factor"] = side // patch // math.isqrt(tokens)
    return keys


def _unpacked_bounds(packed: StoredTensor) -> dict[str, StoredTensor]:
    """Gemma 4's clipping bounds, which some blobs have in one vector. Its last four would be the projector's."""
    count, per_layer = math.prod(packed.shape), list(product(_CLIPPED, BOUNDS))
    names = [f"v.blk.{layer}.{x}.{bound}" for layer in range(count // len(per_layer)) for x, bound in per_layer]
    return {name: packed.reshaped(count, 1).item(index) for index, name in enumerate(names)}


def as_mmproj(source: Source) -> Source:
    """The same files, with the keys of an mmproj, and its names in `other_modalities`."""
    stored = source.headers[0].metadata
    architecture = str(stored.get("general.architecture"))
    keys, tensors = _keys(stored, architecture), {}
    deepstack = listed if isinstance(listed := keys.pop("vision.deepstack_visual_indexes", []), list) else []
    keys["vision.is_deepstack_layers"] = [layer in deepstack for layer in range(len(source.other_modalities))]
    for old_name, tensor in source.other_modalities.items():
        name = old_name
        for old, new in _NAMES.items():
            name = re.sub(old, new, name)
        for index, layer in enumerate(deepstack):  # it numbers them in order, and llama.cpp by their layers
            name = name.replace(f"v.deepstack_merger.{index}.", f"v.deepstack.{layer}.")
        tensors[name] = tensor
    if (packed := tensors.get("v.clamp_data")) and packed.type.name == "F32":
        del tensors["v.clamp_data"]
        tensors |= _unpacked_bounds(packed)
    if architecture in _QWEN and (kernel := tensors.get("v.patch_embd.weight")) and kernel.shape[1:2] == (FRAMES,):
        del tensors["v.patch_embd.weight"]  # it is the original's, with the first two axes as one
        tensors["visual.patch_embed.proj.weight"] = kernel.reshaped(kernel.shape[0] // 3, 3, *kernel.shape[1:])
    return replace(
        source,
        metadata={f"clip.{key}": value for key, value in keys.items()},
        other_modalities=tensors,
        transforms={name: UNCHANGED for name in tensors if ".attn_" in name},  # it permutes no rows of Q and K
    )
