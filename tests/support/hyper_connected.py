"""What the tiny models of the families with several streams need beyond the usual."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.glm5_next import modeling_glm5_next

from support.text_only import TextOnly

_EXPERTS = {"num_hidden_layers": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "embedding_gain": 8}
# With fewer heads, an indexer often scores several entries exactly 0.
_INDEXED = {**_EXPERTS, "n_routed_experts": 8, "q_lora_rank": 32, "index_n_heads": 16, "index_head_dim": 64}
SETTINGS = {
    "qwen4_exp": {
        **_EXPERTS,
        "num_experts": 8,
        "shared_expert_intermediate_size": 32,
        "full_attention_interval": 2,
        "head_dim": 32,
        "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "output_gate_type": "sigmoid",
        "hc_lowrank": 32,
        "ple_layer_ids": [3],
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 100,
        "make_ngram_vocab_size_divisible_by": 4,
        "split_ngram_parts": 4,
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "deepseek_v4": {
        **_INDEXED,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 96,  # llama.cpp divides by zero if it equals the indexer's
        "qk_rope_head_dim": 16,
        "o_groups": 2,
        "o_lora_rank": 32,
        "sliding_window": 8,
        "compress_ratios": [0, 4, 128, 4],
        "index_topk": 4,
        "num_hash_layers": 3,
        "swiglu_limit": 1.0,
        "rope_scaling": {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32},
    },
    "glm5_next": {
        **_INDEXED,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
        "index_topk": 16,
        "index_kpool": 4,
        "swiglu_limit": 1.0,
        "mla_use_nope": True,
        "linear_attn_config": {"num_heads": 4, "head_dim": 16, "short_conv_kernel_size": 4, "gate_lower_bound": -0.5},
        "first_k_dense_replace": 1,
    },
}
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class Glm5NextForCausalLM(TextOnly, modeling_glm5_next.Glm5NextPreTrainedModel):
    """transformers has only the class with vision. This is its text model and its head, under the same names."""

    config_class = transformers.Glm5NextTextConfig
    text_class = transformers.Glm5NextTextModel


def complete(family, settings):
    """What follows from the other settings."""
    if family == "deepseek_v4":
        del settings["intermediate_size"]  # another name for moe_intermediate_size
    elif family == "glm5_next":
        layers, dense = range(settings["num_hidden_layers"]), settings["first_k_dense_replace"]
        settings.setdefault("layer_types", ["full_attention" if n % 2 else "linear_attention" for n in layers])
        settings["mlp_layer_types"] = ["dense" if n < dense else "sparse" for n in layers]


def _fp4_codes(values):
    """The nearest codes, and an exponent for each 32 of them."""
    groups = values.float().unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes = ((groups.abs() / 2**exponents)[..., None] - _FP4).abs().argmin(-1)
    return codes + 8 * (groups < 0), exponents


def rounded_to_fp4(values):
    codes, exponents = _fp4_codes(values)
    return (torch.cat([_FP4, -_FP4])[codes] * 2**exponents).flatten(-2)


def finish_weights(model, generator):
    """After the usual random values."""
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            ranks = torch.rand(len(tensor), model.config.n_routed_experts, generator=generator).argsort()
            tensor.copy_(ranks[:, : tensor.shape[1]])
        elif name.endswith(("_hc.scale", ".hc_scale")):
            tensor.copy_((tensor + 1.5).bfloat16())
        elif model.config.model_type == "deepseek_v4" and ".experts." in name:  # exact in FP4, as the release's are
            tensor.copy_(rounded_to_fp4(tensor))


def edit(folder, tensors_from, config_from):
    weights, config = folder / "model.safetensors", folder / "config.json"
    save_file(tensors_from({name: each.clone() for name, each in load_file(weights).items()}), weights)
    config.write_text(json.dumps(config_from(json.loads(config.read_text()))))


def _released_name(saved):
    for pattern, replacement in (
        (r"^model\.", ""),
        ("^embed_tokens", "embed"),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
    ):
        saved = re.sub(pattern, replacement, saved)
    return saved


def respell(family, folder, settings):
    """From what transformers saves to what the release has, which alone llama.cpp's converter reads."""
    if family == "deepseek_v4":
        newer = ("rope_parameters", "partial_rotary_factor", "layer_types", "mlp_layer_types", "compress_rates")
        edit(
            folder,
            lambda tensors: {_released_name(name): each for name, each in tensors.items()},
            lambda config: {name: config[name] for name in config if name not in newer} | settings,
        )
    elif family == "glm5_next":
        edit(folder, dict, lambda config: config | {"architectures": ["Glm5NextForConditionalGeneration"]})


def pack_experts(folder):
    """DeepSeek-V4's, as FP4."""

    def packed(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            codes, exponents = _fp4_codes(tensors[name])
            codes = codes.flatten(1).to(torch.uint8)
            tensors[name] = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8)
            tensors[name.replace(".weight", ".scale")] = (2 ** exponents[..., 0]).to(torch.float8_e8m0fnu)
        return tensors

    edit(folder, packed, lambda config: config | {"expert_dtype": "fp4"})
    return folder
