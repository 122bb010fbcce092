"""A tiny MiniMax-M3 as its releases have it: inside a multimodal model, with other names for tensors and fields."""

import json

import torch
import transformers

from support.releases import RELEASES
from support.tiny import TinyModel

VISION = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 24, "intermediate_size": 16, "patch_size": 2}


def as_released(model, folder):
    """transformers gives the tensors the releases' names, when it saves the multimodal model."""
    text = model.reference.config
    config = transformers.MiniMaxM3VLConfig(text_config=text.to_dict(), vision_config=VISION, projector_hidden_size=16)
    whole = transformers.MiniMaxM3SparseForConditionalGeneration(config).to(torch.float32)
    whole.model.language_model, whole.lm_head = model.reference.model, model.reference.lm_head
    TinyModel(folder, whole).save(folder)
    release, indexed = RELEASES["minimax_m3"], [int(kind == "indexed_attention") for kind in text.layer_types]
    fields = {name: getattr(text, name, value) for name, value in release["text_config"].items()}
    fields |= {"hidden_act": "swigluoai", "architectures": release["text_config"]["architectures"]}
    fields["moe_layer_freq"] = [int(kind == "sparse") for kind in text.mlp_layer_types]
    fields["sparse_attention_config"] = fields["sparse_attention_config"] | {
        "sparse_index_dim": text.index_head_dim,
        "sparse_num_index_heads": text.index_n_heads,
        "sparse_topk_blocks": text.index_topk_blocks,
        "sparse_block_size": text.index_block_size,
        "sparse_local_block": text.index_local_blocks,
        "sparse_attention_freq": indexed,
        "sparse_disable_index_value": indexed,
    }
    (folder / "config.json").write_text(json.dumps(release | {"text_config": fields, "vision_config": VISION}))
    return folder
