"""Tiny random models of every family, with the expected logits: from transformers, or else from llama.cpp."""

import copy
import json
import math
import re
import shutil
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load, save_file

import hybridload
from support import deepseek_v41, hyper_connected, kimi_k3, text_only
from support.routing import ReferenceLogits

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

TOKEN_IDS = np.random.default_rng(0).integers(3, 290, 48).tolist()  # longer than any original context or window here
LONG_IDS = np.random.default_rng(1).integers(3, 290, 1500).tolist()  # three chunks, and more than a window's ring
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# 8 heads over 2 KV heads tell a group's size from the number of groups. The vocabulary is padded past the tokenizer's.
COMMON = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
STRETCHED = {"rope_theta": 10_000.0, "factor": 8.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", **STRETCHED}
LLAMA3 = {"rope_type": "llama3", **STRETCHED, "rope_theta": 500.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_STACKED = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 32}
_QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GRANITE = {
    "attention_multiplier": 0.25,
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
_DEEPSEEK_EXPERTS = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
}
_LATENT = {
    **_DEEPSEEK_EXPERTS,
    "num_key_value_heads": 8,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "rope_parameters": {**YARN, "mscale": 0.707, "mscale_all_dim": 0.707},
}
_LINEAR = {
    "embedding_gain": 8,
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
_SPARSE = {**_LATENT, "q_lora_rank": 32, "index_n_heads": 16, "index_head_dim": 64, "index_topk": 16}
_MAMBA = {"head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 32}
_LFM2 = {"num_hidden_layers": 3, "num_attention_heads": 4, "tie_word_embeddings": True}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
_MISTRAL_YARN = {**YARN, "factor": 32.0, "original_max_position_embeddings": 8, "mscale": 1.0, "mscale_all_dim": 1.0}
_VL_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2], "mrope_interleaved": True}

# These go through every instruction set, placement, quantization and way of feeding tokens.
DISTINCT_FAMILIES = {
    "llama": {"head_dim": 16, "rope_parameters": LLAMA3},
    "mistral": {"head_dim": 16, "sliding_window": None},
    "mixtral": _STACKED,
    "qwen2": {"rope_parameters": YARN},
    "qwen2_moe": {**_QWEN_EXPERTS, "shared_expert_intermediate_size": 128},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "qwen3_moe": {**_QWEN_EXPERTS, "head_dim": 16, "norm_topk_prob": True},
    "granite": {**_GRANITE, "tie_word_embeddings": True},
    "granitemoe": {**_GRANITE, **_STACKED, "tie_word_embeddings": True},  # gate and up together are square
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 32, "num_key_value_heads": 8},
    "deepseek_v2": {**_LATENT, "q_lora_rank": None, "n_shared_experts": 2},
    "deepseek_v3": {**_LATENT, "q_lora_rank": 32, "n_group": 4, "topk_group": 2},
    "glm4_moe": {
        **_DEEPSEEK_EXPERTS,
        "head_dim": 16,
        "attention_bias": True,
        "use_qk_norm": True,
        "routed_scaling_factor": 1.5,
    },
    "minicpm": {"embedding_multiplier": 12.0, "logits_scaling": 2.0},
    "phi3": {"original_max_position_embeddings": 256},
    "gemma3": {
        "num_hidden_layers": 6,
        "head_dim": 16,
        "query_pre_attn_scalar": 16,
        "sliding_window": 8,
        "tie_word_embeddings": True,
    },
    "gpt_oss": {**_STACKED, "head_dim": 16, "sliding_window": 8, "rope_parameters": {**YARN, "truncate": True}},
    "qwen3_next": {**_LINEAR, **_QWEN_EXPERTS, "shared_expert_intermediate_size": 32},
    "qwen3_5": {**_LINEAR, "rope_parameters": _SECTIONS},
    "qwen3_5_moe": {**_LINEAR, **_QWEN_EXPERTS, "shared_expert_intermediate_size": 32, "rope_parameters": _SECTIONS},
    "ministral3": {"head_dim": 16, "rope_parameters": {**_MISTRAL_YARN, "llama_4_scaling_beta": 0.4}},
    "mistral4": {
        **_LATENT,
        "num_hidden_layers": 2,
        "first_k_dense_replace": 0,
        "q_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "rope_parameters": {**_MISTRAL_YARN, "llama_4_scaling_beta": 0.1},  # llama.cpp's converter drops the beta
    },
    "gemma4": {
        "num_hidden_layers": 3,
        "head_dim": 16,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "sliding_window": 8,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 3.0,
        "tie_word_embeddings": True,
    },
    "gemma4_e2b": {
        "num_hidden_layers": 6,
        "use_double_wide_mlp": True,
        "rms_norm_eps": 1e-3,  # so that it shows in the norm of the per-layer embeddings
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": COMMON["vocab_size"],
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": 8,
        "tie_word_embeddings": True,
    },
    "glm_moe_dsa": {**_SPARSE, "index_topk_freq": 2, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "mimo_v2": {
        **{
            name: _DEEPSEEK_EXPERTS[name]
            for name in ("n_routed_experts", "num_experts_per_tok", "moe_intermediate_size")
        },
        "num_hidden_layers": 3,
        "head_dim": 48,
        "v_head_dim": 32,
        "sliding_window": 8,
        "attention_value_scale": 0.612,
    },
    "minimax_m3": {
        **_STACKED,
        "num_hidden_layers": 3,
        "head_dim": 16,
        "rotary_dim": 8,
        "partial_rotary_factor": 0.5,
        "dense_intermediate_size": 128,
        "shared_intermediate_size": 32,
        "index_n_heads": 2,
        "index_head_dim": 32,
        "index_block_size": 4,
        "index_topk_blocks": 4,
    },
    "nemotron_h_moe": {
        **_MAMBA,
        "num_hidden_layers": 4,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 128,
        "moe_latent_size": 32,
        "routed_scaling_factor": 1.5,
    },
    "mistral_large4": {
        **{name: value for name, value in _SPARSE.items() if name != "q_lora_rank"},
        "num_hidden_layers": 4,
        "qk_nope_head_dim": 16,
        "routed_scaling_factor": 1.5,
        "final_logit_softcapping": 3.0,
        "rope_parameters": {**YARN, "attention_factor": 1.0},
        "rms_norm_eps": 0.01,
        "embedding_gain": 8,
    },
    "step3p5": {
        "num_hidden_layers": 3,
        "head_dim": 32,
        "num_attention_heads": 4,
        "attention_other_setting": {"num_attention_heads": 6},
        "sliding_window": 8,
        "rope_scaling": {name: value for name, value in LLAMA3.items() if name != "rope_theta"},
        "moe_num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "share_expert_dim": 96,
        "moe_router_scaling_factor": 1.5,
        "norm_expert_weight": True,
        "rms_norm_eps": 0.01,
    },
    "kimi_linear": {
        **{name: value for name, value in _LATENT.items() if name not in ("rope_parameters", "n_routed_experts")},
        "num_experts": 8,
        "embedding_gain": 8,
    },
    "kimi_k3": kimi_k3.SETTINGS,
    "lfm2_moe": {**_LFM2, **_QWEN_EXPERTS, "num_dense_layers": 1},
    "deepseek_v41": deepseek_v41.SETTINGS,
}
# A family that brings no new block goes here, where it meets only the tests of names, fields, keys and layouts.
FAMILIES = DISTINCT_FAMILIES | {
    "glm4_moe_lite": {**_LATENT, "q_lora_rank": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "hy_v3": {
        **_QWEN_EXPERTS,
        "num_hidden_layers": 3,
        "head_dim": 16,
        "num_shared_experts": 2,
        "router_scaling_factor": 1.5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
        "rms_norm_eps": 0.01,
    },
    "minimax_m2": {**_STACKED, "head_dim": 16, "rotary_dim": 8, "scoring_func": "sigmoid"},
    "qwen3_vl": {"head_dim": 16, "tie_word_embeddings": True, "rope_parameters": _VL_ROPE},
    "qwen3_vl_moe": {**_QWEN_EXPERTS, "head_dim": 16, "norm_topk_prob": True, "rope_parameters": _VL_ROPE},
    "deepseek_v32": {
        **_SPARSE,
        "num_hidden_layers": 2,
        "n_group": 4,
        "topk_group": 2,
        "rope_parameters": _MISTRAL_YARN,
    },
    "kimi_k31": {**kimi_k3.SETTINGS, "dsa_config": kimi_k3.INDEXER | {"dsa_layers": [2]}},
    "bailing_hybrid": {
        **{name: value for name, value in _LATENT.items() if name not in ("n_routed_experts", "n_shared_experts")},
        "num_experts": 8,
        "n_group": 4,
        "topk_group": 2,
        "q_lora_rank": 32,
        "head_dim": 32,
        "layer_group_size": 3,
        "short_conv_kernel_size": 4,
        "kda_safe_gate": True,
        "kda_lower_bound": -0.5,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "expert_swiglu_limit_list": [0, 0.5, 0],
        "share_expert_swiglu_limit_list": [0, 1.0, 0.25],
        "rope_parameters": None,
        "rope_theta": 1e4,
        "embedding_gain": 8,
    },
    "lfm2": {**_LFM2, "intermediate_size": 160, "block_multiple_of": 32},
    "nemotron_h": {**_MAMBA, "num_hidden_layers": 3},
    **hyper_connected.SETTINGS,  # test_hyper_connections.py has the other tests of their blocks
}
# The families that transformers lacks, each with the `LlamaCppModel` that takes the place of its class there.
RUN_BY_LLAMA_CPP = {"deepseek_v41": deepseek_v41.DeepseekV41}
RUN_BY_TRANSFORMERS = [family for family in FAMILIES if family not in RUN_BY_LLAMA_CPP]
MOE_FAMILIES = [family for family, fields in FAMILIES.items() if {"num_experts_per_tok", "top_k_experts"} & {*fields}]
DISTINCT_MOE_FAMILIES = [family for family in MOE_FAMILIES if family in DISTINCT_FAMILIES]
# transformers has no MiniCPM. Its Granite has the same three scales. test_releases.py has Qwen3-VL's own classes.
_MODEL_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_e2b": "gemma4_text",
    "glm5_next": "glm5_next_text",
    "qwen4_exp": "qwen4_exp_text",
    "mimo_v2": "mimo_v2_flash",
    "minimax_m3": "minimax_m3_vl_text",
    "mistral_large4": "mistral_large4_text",
    "nemotron_h_moe": "nemotron_h",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "minicpm": "granite",
    "kimi_k3": "kimi_linear",
    "kimi_k31": "kimi_linear",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}
# llama.cpp's converter knows these only by their multimodal wrappers.
_RESPELT = {
    "kimi_k3": {"architectures": ["KimiK3ForConditionalGeneration"]},
    "kimi_k31": {"architectures": ["KimiK31ForConditionalGeneration"]},
    "mistral4": {"architectures": ["Mistral3ForConditionalGeneration"]},
    "qwen3_vl": {"model_type": "qwen3_vl_text", "architectures": ["Qwen3VLForConditionalGeneration"]},
    "qwen3_vl_moe": {"model_type": "qwen3_vl_moe_text", "architectures": ["Qwen3VLMoeForConditionalGeneration"]},
}
_MINICPM_DEPTH = 1.4

# Bounds for `assert_close`, about twice the largest errors seen.
UNROUNDED = 0.008  # activations are F32 or F16, and the cache is F16
ROUNDED = 0.03  # some activations are rounded to BF16 or to 8 bits
_WIDEST_GAP = 3  # of a near tie, as a multiple of the bound
_FLIPS_TO_TRY, _FLIPS_TO_PAIR = 12, 3


def errors(logits, expected):
    """Each position's relative error."""
    logits, expected = np.asarray(logits), np.asarray(expected)
    return np.linalg.norm(logits - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def assert_close(logits, expected, bound=UNROUNDED):
    """Every position's error is under `bound`, and the median is under half of that.

    Rounding can flip a near tie between experts, which throws off that position and disturbs later ones. No position
    is excused for that. Instead, if `expected` is a `TinyModel`'s logits or a part of them, transformers is run again
    with the same flip. Two flips are allowed, and one more for every 8 tokens.
    """
    assert logits.shape == expected.shape
    assert logits.size, "There is nothing to compare."
    while not ((found := errors(logits, expected).ravel()) < bound).all():
        row = np.argmin(found < bound)
        complaint = f"The error of row {row} is {found[row]:.4f}, over {bound}"
        flipped = _flipped_towards(logits, expected, row, bound)
        assert flipped is not None, f"{complaint}, and no near tie explains it. All rows:\n{found.round(3)}"
        assert len(flipped.routing.flips) <= 2 + len(flipped.token_ids) // 8, f"{complaint}, after too many flips."
        expected = flipped
    assert np.median(found) < bound / 2, f"The median error is {np.median(found):.4f}, over {bound / 2}."


def _flipped_towards(logits, expected, row, bound):
    """`expected` with one or two more flips that bring that row within `bound`, or else nearer to `logits`; or None."""
    if not getattr(expected, "model", None):
        return None

    def error_of(reference):
        return errors(logits, reference).ravel()[row]

    def flips_of(reference, count):
        return map(reference.with_flip, reference.likely_flips(row, _WIDEST_GAP * bound)[:count])

    singles = []
    for flipped in flips_of(expected, _FLIPS_TO_TRY):
        if error_of(flipped) < bound:
            return flipped
        singles.append(flipped)
    # A flip can make a later choice a near tie too, and either of the two alone may be further off than neither.
    for flipped in (second for first in singles[:_FLIPS_TO_PAIR] for second in flips_of(first, _FLIPS_TO_PAIR)):
        if error_of(flipped) < bound:
            return flipped
    return next((each for each in singles if error_of(each) < 0.9 * error_of(expected)), None)


def edit_json(path, *, drop=(), **fields):
    document = {name: value for name, value in json.loads(path.read_text()).items() if name not in drop}
    path.write_text(json.dumps(document | fields, indent=1))


@cache
def tokenizer():
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE())
    by_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([tokenizers.pre_tokenizers.Digits(True), by_bytes])
    pipeline.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=296,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=by_bytes.alphabet(),
        show_progress=False,
    )
    pipeline.train_from_iterator(["the user and the assistant say hello in the system, and then think again"], trainer)
    pipeline.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    named = {"pad_token": "<|endoftext|>", "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=pipeline, chat_template=TEMPLATE, **named)


def auto_class(config):
    """transformers lists Mistral4ForCausalLM only among the models for pretraining."""
    if config.model_type == "glm5_next_text":
        return hyper_connected.Glm5NextForCausalLM
    if hasattr(config, "attn_res_block_size"):
        return kimi_k3.KimiK3ForCausalLM
    if config.model_type in text_only.CLASSES:
        return text_only.CLASSES[config.model_type]
    return (
        transformers.AutoModelForPreTraining if config.model_type == "mistral4" else transformers.AutoModelForCausalLM
    )


def randomize(model, seed=0, embedding_gain=1):
    """Unlike transformers' own initial values, these make every tensor matter. All are exact in BF16."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if "norm" in name or name.endswith(("router.scale", "per_expert_scale", "layer_scalar")):
            values = tensor + 0.2 * noise  # around 1, or around 0 where the family adds the 1 itself
        elif name.endswith("A_log") and {"attn_res_block_size", "kda_lower_bound"} & vars(model.config).keys():
            values = 0.5 * noise  # the slope of a sigmoid, whose bound sets the memory
        elif name.endswith("softmax_scaling.bias"):
            values = 1 + 0.2 * noise
        elif name.endswith("A_log"):
            values = 0.5 * noise - 3  # linear attention remembers for tens of tokens
        elif tensor.ndim <= 1 or name.endswith("bias"):
            values = 0.2 * noise
        else:
            values = noise / math.sqrt(tensor.shape[-1]) * (embedding_gain if ".embed" in name else 1)
        if name.endswith("k_norm.weight") and model.config.model_type.startswith("gemma4"):
            values /= math.sqrt(len(values))  # its attention has no other scale
        tensor.copy_(values.bfloat16())
    hyper_connected.finish_weights(model, generator)


@dataclass
class TinyModel:
    folder: Path  # BF16 safetensors, config and tokenizer. Tests share it, so change only a `copy`.
    reference: torch.nn.Module  # transformers' model or a `LlamaCppModel`, in float32

    def logits(self, token_ids=TOKEN_IDS):
        return ReferenceLogits.of(self.reference, token_ids)

    @cached_property
    def gguf(self):
        """In BF16, alone in its folder. The conversion tests hold these files against llama.cpp."""
        path = self.folder.with_name("gguf") / "model.gguf"
        path.parent.mkdir()
        hybridload.convert(self.folder, path, type="BF16", threads=1)
        return path

    def copy(self, destination):
        return Path(shutil.copytree(self.folder, destination, dirs_exist_ok=True))

    def save(self, folder, **options):
        """With the options of `save_pretrained`, such as `max_shard_size`."""
        weights = self.reference.state_dict()
        weights = {name: each.bfloat16() if each.is_floating_point() else each for name, each in weights.items()}
        if self.reference.config.tie_word_embeddings:
            del weights["lm_head.weight"]
        self.reference.save_pretrained(folder, state_dict=weights, **options)
        tokenizer().save_pretrained(folder)
        return folder


def _respell_as_minicpm(path, config):
    edit_json(
        path,
        drop=[*_GRANITE],
        model_type="minicpm",
        architectures=["MiniCPMForCausalLM"],
        scale_emb=config.embedding_multiplier,
        scale_depth=_MINICPM_DEPTH,
        dim_model_base=config.hidden_size / config.logits_scaling,
    )


def _respell_dense_layers(path):
    """As Kimi-Linear's release has them. transformers saves them under the experts' prefix."""
    tensors = {
        re.sub(r"block_sparse_moe(?=\.(gate|up|down)_proj)", "mlp", name): each
        for name, each in load(path.read_bytes()).items()
    }
    save_file(tensors, path)


def _respell_as_ling(folder, settings):
    """As the release has its config and its output matrices, which alone llama.cpp's converter reads."""
    fields = {"no_kda_lora": True, "gated_attention_proj_granularity_type": "head_wise", **settings}
    fields |= {"model_type": "bailing_hybrid", "architectures": ["BailingMoeV3ForCausalLM"]}
    fields["moe_shared_expert_intermediate_size"] = settings["moe_intermediate_size"]
    (folder / "config.json").write_text(json.dumps(fields))
    tensors = load((folder / "model.safetensors").read_bytes())
    for name in [name.replace("A_log", "dense.weight") for name in tensors if name.endswith("A_log")]:
        tensors[name.replace("dense", "o_proj")] = tensors.pop(name)
    save_file(tensors, folder / "model.safetensors")


def kinds_of_layers(family, count):
    """For the families whose configs must list them."""
    if family.startswith("nemotron_h"):
        return {"hybrid_override_pattern": (("ME*E" if family in MOE_FAMILIES else "M-*") * count)[:count]}
    if family.startswith("lfm2"):
        return {"layer_types": (["conv", "full_attention"] * count)[:count]}
    if family == "gemma4_e2b":  # each half ends in a global layer, and the second reads the caches of the first
        kinds = [*["sliding_attention"] * (count // 2 - 1), "full_attention"]
        return {"layer_types": kinds * 2, "num_kv_shared_layers": count // 2}
    if family == "minimax_m3":
        later = count - 1
        return {"moe_layer_freq": [0] + [1] * later, "layer_types": ["full_attention"] + ["indexed_attention"] * later}
    if family.startswith("kimi"):
        numbers, sizes = range(1, count + 1), {"num_heads": 8, "head_dim": 16, "short_conv_kernel_size": 4}
        sizes |= kimi_k3.LINEAR if family != "kimi_linear" else {}
        return {"linear_attn_config": {**sizes, "kda_layers": [*numbers[::2]], "full_attn_layers": [*numbers[1::2]]}}
    if family == "mistral_large4":  # a layer with RoPE and one without each read an earlier KV cache
        return {
            "no_rope_layers": [1 - layer % 2 for layer in range(count)],
            "kv_source_layers": [layer % 2 for layer in range(count)],
            "indexer_types": ["shared" if layer in (1, 2) else "full" for layer in range(count)],
        }
    if family == "step3p5":  # the limits are low enough to matter, and the dense layer has one too
        slides = [layer % 3 > 0 for layer in range(count)]
        return {
            "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
            "rope_theta": [50.0 if each else 500.0 for each in slides],
            "partial_rotary_factors": [1.0 if each else 0.5 for each in slides],
            "moe_layers_enum": ",".join(map(str, range(1, count))),
            "swiglu_limits": ([0.0, 0.0, 0.75] * count)[:count],
            "swiglu_limits_shared": ([1.0, 0.5, 0.0] * count)[:count],
        }
    return {}


def _respell_as_step(path, settings):
    """As the release has its config, which alone llama.cpp's converter reads."""
    names = {"num_key_value_heads": "num_attention_groups", "num_experts_per_tok": "moe_top_k"}
    fields = {names.get(name, name): value for name, value in settings.items()}
    path.write_text(json.dumps({"model_type": "step3p5", "architectures": ["Step3p5ForCausalLM"], **fields}))


def build(family, root, seed=0, **changes):
    """An `embedding_gain` makes a model calmer, so that coarse rounding does not turn its logits into noise."""
    settings = COMMON | FAMILIES[family] | changes
    settings = kinds_of_layers(family, settings["num_hidden_layers"]) | settings
    embedding_gain = settings.pop("embedding_gain", 1)
    if family in RUN_BY_LLAMA_CPP:
        model = TinyModel(root / "hf", RUN_BY_LLAMA_CPP[family](settings))
        randomize(model.reference, seed)
        model.reference.finish_weights(embedding_gain)
        model.save(model.folder)
        return model
    if family == "minicpm":
        settings["attention_multiplier"] = (settings["hidden_size"] // settings["num_attention_heads"]) ** -0.5
        settings["residual_multiplier"] = _MINICPM_DEPTH / math.sqrt(settings["num_hidden_layers"])
    hyper_connected.complete(family, settings)
    config = transformers.AutoConfig.for_model(_MODEL_TYPES.get(family, family), **copy.deepcopy(settings))
    reference = auto_class(config).from_config(config, dtype=torch.float32).eval()
    randomize(reference, seed, embedding_gain)
    model = TinyModel(root / "hf", reference)
    model.save(model.folder)
    if family == "minicpm":
        _respell_as_minicpm(model.folder / "config.json", config)
    elif family == "bailing_hybrid":
        _respell_as_ling(model.folder, settings)
    elif family.startswith("kimi"):
        _respell_dense_layers(model.folder / "model.safetensors")
    elif family == "step3p5":
        _respell_as_step(model.folder / "config.json", settings)
    if family in _RESPELT:
        edit_json(model.folder / "config.json", **_RESPELT[family])
    hyper_connected.respell(family, model.folder, settings)
    return model
