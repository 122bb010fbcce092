"""Respells the GGUFs of Ollama's converter, old and new, as llama.cpp's converter would have written them.

No key says who wrote a file. So each rule applies only to a spelling that llama.cpp's converter never uses.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hybridload.families import all_families
from hybridload.findings import Findings
from hybridload.formats.headers import Metadata
from hybridload.formats.stored import StoredTensor
from hybridload.schema.table import UNCHANGED, Transform
from hybridload.text.tokenizer_files import END_IDS_KEY, TEMPLATE_KEY

_ARCHITECTURES = {"gptoss": "gpt-oss", "glm4moelite": "deepseek2", "nemotron_h_omni": "nemotron_h_moe"}
_NOT_FOR_TEXT = (
    *("vision.", "vision_", "audio.", "mm.", "image_token_id", "image_token_index", "spatial_merge_size"),
    *("mrope_", "rope.mrope_", "source_quantization", "source_fp8_tensors"),
)
OTHER_MODALITIES = ("v.", "mm.", "a.")  # how a GGUF names them; Ollama keeps them in the text model's file
# It writes zero, or an empty string, for a field that the config lacks.
_ZERO_IF_ABSENT = (
    *("feed_forward_length", "attention.head_count_kv", "expert_gating_func"),
    *("rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length"),
    *("rope.scaling.beta_fast", "rope.scaling.beta_slow", "rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"),
)
_PRE_TOKENIZER = "tokenizer.ggml.pre"
_TOKENIZER_KIND, _SPACE_PREFIX = "tokenizer.ggml.model", "tokenizer.ggml.add_space_prefix"
_LLAMA3_END_OF_TURN = 128_009
# Qwen3.5's MTP layer in its first blobs: patterns for what follows "mtp.", and what follows "blk.N." in llama.cpp.
_QWEN_MTP_NAMES = {
    r"layers\.0\.mlp\.experts\.(\d+)\.(gate|up|down)_proj\.": r"ffn_\2.\1.",
    r"layers\.0\.": "",
    r"fc\.": "nextn.eh_proj.",
    r"pre_fc_norm_embedding\.": "nextn.enorm.",
    r"pre_fc_norm_hidden\.": "nextn.hnorm.",
    r"embed_tokens\.": "nextn.embed_tokens.",
    r"shared_head\.head\.": "nextn.shared_head_head.",
    r"(shared_head\.)?norm\.": "nextn.shared_head_norm.",
}
_SCALED_GEMMA3_LAYERS, _SCALED_GEMMA3_CONTEXT = (34, 48, 62), 131_072  # 4B, 12B and 27B
# Gemma 3 has only the roles "user" and "model". Ollama gives a system prompt as a turn of the user's.
_GEMMA3_TURN = "<start_of_turn>"
_GEMMA3_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}<start_of_turn>{{ 'model' if turn.role == 'assistant' else 'user' }}\n"
    "{{ turn.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


@dataclass
class _Gguf:
    """A GGUF's keys and tensors, which a rule changes in place."""

    architecture: str
    keys: dict[str, Any]  # those of the architecture, without its prefix
    others: Metadata
    tensors: dict[str, StoredTensor]
    multimodal: bool
    findings: Findings
    transforms: dict[str, Transform] = field(default_factory=dict)  # see `Source.transforms`

    def rename_key(self, old: str, new: str) -> None:
        if old in self.keys:
            self.keys.setdefault(new, self.keys.pop(old))

    def rename_tensors(self, old: str, new: str) -> None:
        """Renames a tensor in every layer.

        `old` is a pattern for a name without its layer's prefix, and `new` has "{}" for the layer's number.
        """
        pattern = re.compile(rf"blk\.(\d+)\.{old}")
        for match in list(filter(None, map(pattern.fullmatch, self.tensors))):
            if (name := new.format(match[1])) not in self.tensors:
                self.tensors[name] = self.tensors.pop(match[0])

    def tokens(self) -> list[Any]:
        return tokens if isinstance(tokens := self.others.get("tokenizer.ggml.tokens"), list) else []

    def lacks_pre_tokenizer(self) -> bool:
        """Whether its tokenizer is byte-level BPE, with a rule for splitting text that the converter did not know."""
        return self.others.get(_TOKENIZER_KIND) == "gpt2" and self.others.get(_PRE_TOKENIZER) in (None, "", "default")


def _llama(gguf: _Gguf) -> None:
    if "attention.head_dim" in gguf.keys:  # its rotary width is hidden / heads, whatever the head's width
        gguf.keys["rope.dimension_count"] = gguf.keys.pop("attention.head_dim")
    if gguf.lacks_pre_tokenizer() and gguf.tokens()[_LLAMA3_END_OF_TURN:][:1] == ["<|eot_id|>"]:
        gguf.others[_PRE_TOKENIZER] = "llama-bpe"
    # It gives Mixtral's up and down matrices each other's names, which their shapes show.
    for name, gate in list(gguf.tensors.items()):
        if name.endswith(".ffn_gate_exps.weight"):
            up_name, down_name = name.replace("_gate_", "_up_"), name.replace("_gate_", "_down_")
            up, down = gguf.tensors.get(up_name), gguf.tensors.get(down_name)
            if up and down and down.shape == gate.shape != up.shape:
                gguf.tensors[up_name], gguf.tensors[down_name] = down, up


def _phi3(gguf: _Gguf) -> None:
    for name in ("rope_factors_short.weight", "rope_factors_long.weight"):
        if (factors := gguf.tensors.get(name)) and factors.shape == (0,):
            del gguf.tensors[name]
        elif factors and len(factors.shape) == 1:  # its rotary width ignores partial_rotary_factor
            gguf.keys["rope.dimension_count"] = 2 * factors.shape[0]


def _gemma3(gguf: _Gguf) -> None:
    keys = gguf.keys
    if gguf.others.get(_TOKENIZER_KIND) == "llama":  # without the key, such a tokenizer puts a space before a text
        gguf.others.setdefault(_SPACE_PREFIX, False)
    is_marked = gguf.multimodal or "rope.local.freq_base" in keys or "tokenizer.ggml.add_padding_token" in gguf.others
    if not is_marked and "attention.layer_norm_rms_epsilon" in keys:
        return  # llama.cpp's converter wrote it, and what it leaves out is not there
    if TEMPLATE_KEY not in gguf.others and _GEMMA3_TURN in gguf.tokens():
        gguf.others[TEMPLATE_KEY] = _GEMMA3_TEMPLATE
        gguf.findings.add(
            "note", "Ollama's converter left out Gemma 3's chat template, so one with the same turns is used."
        )
    if "rope.global.freq_base" in keys and keys.get("final_logit_softcapping") == 30:  # Gemma 2's, filled in by mistake
        del keys["final_logit_softcapping"]
    gguf.rename_key("rope.global.freq_base", "rope.freq_base")
    gguf.rename_key("rope.local.freq_base", "rope.freq_base_swa")
    gguf.rename_key("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast")
    gguf.rename_key("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow")
    gguf.rename_key("rope.scaling.extrapolation_factor", "rope.scaling.yarn_ext_factor")
    scaled = keys.get("block_count") in _SCALED_GEMMA3_LAYERS or keys.get("context_length") == _SCALED_GEMMA3_CONTEXT
    if scaled and not keys.keys() & {"rope.scaling.type", "rope.scaling.factor"}:
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
        gguf.findings.add(
            "note", "Ollama's converter leaves out Gemma 3's RoPE scaling, so the release's is used: linear, 8."
        )


def _gemma4(gguf: _Gguf) -> None:
    if gguf.others.get(_TOKENIZER_KIND) == "llama":
        gguf.others.setdefault(_SPACE_PREFIX, False)
        if gguf.others.get(_PRE_TOKENIZER) == "gemma4" and "tokenizer.ggml.merges" in gguf.others:
            gguf.others[_TOKENIZER_KIND] = "gemma4"  # which goes by the merges; the scores here are only the ids
    gguf.rename_tensors(r"ffn_gate_inp\.per_expert_scale", "blk.{}.ffn_down_exps.scale")


def _nemotron(gguf: _Gguf) -> None:
    if gguf.lacks_pre_tokenizer():
        gguf.others[_PRE_TOKENIZER] = "tekken"
        gguf.others.setdefault("tokenizer.ggml.add_bos_token", False)  # which that name would otherwise imply
    for name, tensor in gguf.tensors.items():
        if name.endswith(".ffn_latent_in.weight") and tensor.shape:
            gguf.keys.setdefault("moe_latent_size", tensor.shape[0])
    gguf.rename_tensors(r"ffn_latent_in\.weight", "blk.{}.ffn_latent_down.weight")
    gguf.rename_tensors(r"ffn_latent_out\.weight", "blk.{}.ffn_latent_up.weight")


def _nemotron_omni(gguf: _Gguf) -> None:
    _nemotron(gguf)
    if not gguf.keys.get("expert_count"):
        gguf.architecture = "nemotron_h"


def _gptoss(gguf: _Gguf) -> None:
    if "rope.scaling.factor" in gguf.keys:
        gguf.keys.setdefault("rope.scaling.type", "yarn")
    if gguf.lacks_pre_tokenizer():
        gguf.others[_PRE_TOKENIZER] = "gpt-4o"
    for old, new in (
        (r"attn_out\.weight", "blk.{}.attn_output.weight"),
        (r"attn_out\.bias", "blk.{}.attn_output.bias"),
        (r"attn_sinks", "blk.{}.attn_sinks.weight"),
        (r"ffn_norm\.weight", "blk.{}.post_attention_norm.weight"),
        (r"ffn_down_exps", "blk.{}.ffn_down_exps.weight"),
        # Gate and up rows alternate in these, as they do in the original's tensors.
        (r"ffn_gate_up_exps(\.weight)?", "model.layers.{}.mlp.experts.gate_up_proj_blocks"),
        (r"ffn_gate_up_exps\.bias", "model.layers.{}.mlp.experts.gate_up_proj_bias"),
    ):
        gguf.rename_tensors(old, new)


def _glm4moelite(gguf: _Gguf) -> None:
    """Respells GLM-4.7-Flash's keys.

    Ollama's `_mla` keys have the latent's sizes and its plain ones a head's, the other way round from llama.cpp.
    """
    gguf.keys.pop("attention.key_length_mla", None)
    gguf.keys.pop("attention.value_length_mla", None)
    gguf.keys.setdefault("expert_group_count", 1)
    if gguf.lacks_pre_tokenizer():
        gguf.others[_PRE_TOKENIZER] = "glm4"


def _mistral3(gguf: _Gguf) -> None:
    keys = gguf.keys
    if gguf.lacks_pre_tokenizer():
        gguf.others[_PRE_TOKENIZER] = "tekken"
    if keys.get("rope.scaling_beta") and "rope.scaling.mscale_all_dim" not in keys:
        keys["rope.scaling.mscale_all_dim"] = 1.0
        gguf.findings.add(
            "note", "Ollama's converter left out Ministral 3's mscale_all_dim, so the release's is used: 1."
        )
    if keys.get("rope.scaling.mscale") == 1:  # as llama.cpp takes it to be
        del keys["rope.scaling.mscale"]
    gguf.rename_key("rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier")
    gguf.rename_key("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast")
    gguf.rename_key("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow")
    gguf.rename_key("rope.scaling_beta", "attention.temperature_scale")


def _lfm2(gguf: _Gguf) -> None:
    if gguf.lacks_pre_tokenizer():
        gguf.others[_PRE_TOKENIZER] = "lfm2"
    if norm := gguf.tensors.pop("output_norm.weight", None):
        gguf.tensors.setdefault("token_embd_norm.weight", norm)
        # It writes the config's intermediate_size, of which a dense model may have only two thirds.
        if (gate := gguf.tensors.get("blk.0.ffn_gate.weight")) and gate.shape:
            gguf.keys["feed_forward_length"] = gate.shape[0]


def _qwen3_moe(gguf: _Gguf) -> None:
    gguf.rename_key("norm_top_k_prob", "expert_weights_norm")


def _qwen_mtp(gguf: _Gguf) -> None:
    """Makes the `mtp.*` tensors one more block. Unlike the model's own norms, theirs have no 1 added."""
    if "mtp.fc.weight" not in gguf.tensors or gguf.keys.get("nextn_predict_layers"):
        return
    block = f"blk.{gguf.keys.get('block_count')}."
    for name in [name for name in gguf.tensors if name.startswith("mtp.")]:
        for old, new in _QWEN_MTP_NAMES.items():
            if found := re.match(rf"mtp\.{old}", name):
                gguf.tensors[renamed := block + found.expand(new) + name[found.end() :]] = gguf.tensors.pop(name)
                if renamed.endswith("norm.weight"):
                    gguf.transforms[renamed] = UNCHANGED
                break


def _qwen_next(gguf: _Gguf) -> None:
    _qwen3_moe(gguf)
    _qwen_mtp(gguf)
    gguf.rename_tensors("ssm_dt", "blk.{}.ssm_dt.bias")
    if gguf.architecture == "qwen35moe" and any(name.endswith(".ssm_ba.weight") for name in gguf.tensors):
        gguf.architecture = "qwen3next"  # it calls both generations by the later one's name
    if isinstance(heads := gguf.keys.get("attention.head_count_kv"), list) and 0 in heads:
        gguf.keys.setdefault("attention.recurrent_layers", [count == 0 for count in heads])
        gguf.keys["attention.head_count_kv"] = [count for count in heads if count]


_RULES: dict[str, Callable[[_Gguf], None]] = {
    "llama": _llama,
    "phi3": _phi3,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gptoss": _gptoss,
    "nemotron_h_omni": _nemotron_omni,
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _nemotron),
    "mistral3": _mistral3,
    **dict.fromkeys(("lfm2", "lfm2moe"), _lfm2),
    "glm4moelite": _glm4moelite,
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), _qwen3_moe),
    **dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), _qwen_next),
}


def is_known(architecture: str) -> bool:
    """Whether a family has this GGUF architecture, in Ollama's spelling or llama.cpp's."""
    name = _ARCHITECTURES.get(architecture, architecture)
    return any(name in (family.architecture, *family.also_claims) for family in all_families())


def respelled(
    metadata: Metadata, tensors: dict[str, StoredTensor], findings: Findings
) -> tuple[Metadata, dict[str, StoredTensor], dict[str, Transform]]:
    """A GGUF's keys and tensors in llama.cpp's spelling, and the transforms of those tensors whose values differ.

    A GGUF from another converter, or of a family that we lack, comes back as it is.
    """
    architecture = str(metadata.get("general.architecture"))
    if not is_known(architecture):
        return metadata, tensors, {}
    prefix, others = f"{architecture}.", metadata.copy()
    keys = {key.removeprefix(prefix): others.pop(key) for key in metadata if key.startswith(prefix)}
    for key in list(keys):
        if key.startswith(_NOT_FOR_TEXT) or (key in _ZERO_IF_ABSENT and keys[key] in (0, "")):
            del keys[key]
    text = {name: tensor for name, tensor in tensors.items() if not name.startswith(OTHER_MODALITIES)}
    multimodal = len(text) < len(tensors)
    if ends := others.get("tokenizer.ggml.eos_token_ids"):
        others.setdefault(END_IDS_KEY, ends)
    gguf = _Gguf(_ARCHITECTURES.get(architecture, architecture), keys, others, text, multimodal, findings)
    if rule := _RULES.get(architecture):
        rule(gguf)
    others["general.architecture"] = gguf.architecture
    others.update({f"{gguf.architecture}.{key}": value for key, value in gguf.keys.items()})
    return others, gguf.tensors, gguf.transforms
