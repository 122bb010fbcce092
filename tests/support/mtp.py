"""Multi-token prediction layers for the tiny models, under the releases' names, and llama.cpp's logits for them."""

import contextlib
import ctypes
import json
import math

import llama_cpp
import numpy as np
import torch

import hybridload
from support.drafting import GREEDY, WatchedHead
from support.rewriting import edited_safetensors
from support.tiny import TOKEN_IDS

PROMPT = TOKEN_IDS[:5]  # llama.cpp gives DeepSeek-V3.2's and GLM-5's layer no indexer, so theirs must select all
LONG_PROMPT = TOKEN_IDS[:30]
_SQUARE, _JOINING, _NORM = (64, 64), (64, 128), (64,)


def _like_deepseek(model, layer, *, copies):
    at = f"{model}.layers.{{}}."
    own = {"enorm": _NORM, "hnorm": _NORM, "eh_proj": _JOINING, "shared_head.norm": _NORM}
    shared = {f"{model}.embed_tokens.": at + "embed_tokens.", "lm_head.": at + "shared_head.head."} if copies else {}
    return {at.format(layer): at, **shared}, {at + name: shape for name, shape in own.items()}


def _with_own_ending(layer, shapes):
    at = "model.layers.{}."
    own = {"enorm": _NORM, "hnorm": _NORM, "eh_proj": _JOINING, **shapes}
    return {at.format(layer): at}, {at + name: shape for name, shape in own.items()}


_STEP_MLP = {"mlp.gate_proj": (128, 64), "mlp.up_proj": (128, 64), "mlp.down_proj": (64, 128)}
_STEP_HEAD = {"transformer.shared_head.norm": _NORM, "transformer.shared_head.output": (320, 64)}
_MIMO = "model.mtp.layers.0."
_QWEN = (
    {"model.layers.3.": "mtp.layers.0."},
    {"mtp.pre_fc_norm_embedding": _NORM, "mtp.pre_fc_norm_hidden": _NORM, "mtp.fc": _JOINING, "mtp.norm": _NORM},
)
# For each family: the beginnings of the model's own tensors that the layer has too, and the shapes of its others.
_LAYERS = {
    "deepseek_v3": _like_deepseek("model", 1, copies=True),
    "deepseek_v32": _like_deepseek("model", 1, copies=True),
    "glm4_moe": _like_deepseek("model", 1, copies=True),
    "glm4_moe_lite": _like_deepseek("model", 1, copies=True),
    "glm_moe_dsa": _like_deepseek("model", 1, copies=False),
    "glm5_next": _like_deepseek("model.language_model", 1, copies=False),
    "hy_v3": _with_own_ending(1, {"final_layernorm": _NORM}),
    "step3p5": _with_own_ending(1, _STEP_MLP | _STEP_HEAD),
    "bailing_hybrid": _with_own_ending(2, {"final_layernorm": _NORM}),
    "mimo_v2": (
        {
            **{f"model.layers.1.{name}": _MIMO + name for name in ("input_layernorm.", "self_attn.")},
            "model.layers.0.mlp.": _MIMO + "mlp.",
        },
        {f"{_MIMO}{name}": _NORM for name in ("enorm", "hnorm", "pre_mlp_layernorm", "final_layernorm")}
        | {f"{_MIMO}eh_proj": _JOINING},
    ),
    "qwen3_next": _QWEN,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen4_exp": (
        {"model.layers.1.": "mtp.layers.0.", "model.hyper_connection_mixer.": "mtp.hyper_connection_mixer."},
        {
            "mtp.pre_fc_norm_embedding": _NORM,
            "mtp.pre_fc_norm_hidden": (256,),
            "mtp.fc_embedding": _SQUARE,
            "mtp.fc_hidden": _SQUARE,
        },
    ),
    "deepseek_v4": (
        {"layers.0.": "mtp.0.", "layers.3.ffn.gate.bias": "mtp.0.ffn.gate.bias", "hc_head_": "mtp.0.hc_head_"},
        {
            f"mtp.0.{name}": _SQUARE if "proj" in name else _NORM
            for name in ("enorm", "hnorm", "norm", "e_proj", "h_proj")
        },
    ),
    "nemotron_h_moe": (
        {"backbone.layers.2.": "mtp.layers.0.", "backbone.layers.1.": "mtp.layers.1."},
        {
            "mtp.layers.0.enorm": _NORM,
            "mtp.layers.0.hnorm": _NORM,
            "mtp.layers.0.eh_proj": _JOINING,
            "mtp.layers.1.final_layernorm": _NORM,
        },
    ),
}
PREDICTING_FAMILIES = list(_LAYERS)


def mtp_tensors(family, tensors, layers):
    (beginnings, shapes), generator, own = _LAYERS[family], torch.Generator().manual_seed(2), {}
    for old, new in beginnings.items():
        for name in (name for name in tensors if name.startswith(old) and "tid2eid" not in name):
            is_copy = "embed" in old or "lm_head" in old
            own[new.format(layers) + name.removeprefix(old)] = (
                tensors[name].clone() if is_copy else tensors[name].flip(0)
            )
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        values = 1 + 0.3 * noise if len(shape) == 1 else noise / math.sqrt(shape[1])
        own[f"{name.format(layers)}.weight"] = values.bfloat16()
    if family == "step3p5":  # its layer is dense
        return {name: each for name, each in own.items() if ".moe." not in name and "share_expert" not in name}
    if family == "glm5_next":  # its layer has no streams
        return {name: each for name, each in own.items() if "hc_" not in name and "_hc." not in name}
    if (
        family == "nemotron_h_moe"
    ):  # llama.cpp ends it in a LayerNorm, and vLLM in an RMS norm; without a mean they agree
        return {name: each - each.mean(0) if each.shape[:-1] == (64,) else each for name, each in own.items()}
    return own


def with_mtp(tiny, family, folder):
    """A copy of a tiny model. The new layer has one of the others' weights, upside down."""
    path = tiny(family).copy(folder) / "config.json"
    with edited_safetensors(folder) as tensors:
        tensors |= mtp_tensors(family, tensors, tiny(family).reference.config.num_hidden_layers)
    config = json.loads(path.read_text()) | {"num_nextn_predict_layers": 1}
    config |= {"compress_ratios": [*config["compress_ratios"], 0]} if family == "deepseek_v4" else {}
    if family == "bailing_hybrid":  # as Ling 3.1's do, its lists go on
        config |= {name: [*config[name], 0.25] for name in config if name.endswith("_swiglu_limit_list")}
    if family == "step3p5":  # its lists go on
        config |= {name: [*config[name], config[name][1]] for name in ("layer_types", "rope_theta")}
        config |= {name: [*config[name], 0.0] for name in ("swiglu_limits", "swiglu_limits_shared")}
        config["partial_rotary_factors"].append(1.0)
    path.write_text(json.dumps(config))
    return folder


def drafted_rounds(path, monkeypatch, prompt=PROMPT, *, draft="mtp", draft_vocab=None, **options):
    """The tokens, the draft tokens and their logits, for each draft in a reply that is the plain one."""
    options = {"threads": 1, "quant": "F32", "context": 256, **options}
    with hybridload.load(path, draft="none", **options) as plain:
        expected = plain.generate(prompt, **GREEDY | {"max_new_tokens": 9}).token_ids
    with hybridload.load(path, draft=draft, draft_vocab=draft_vocab, **options) as model:
        (watched := WatchedHead(model, monkeypatch)).generate(prompt, expected)
    return watched.rounds


@contextlib.contextmanager
def _context(path, kind):
    model_settings, settings = llama_cpp.llama_model_default_params(), llama_cpp.llama_context_default_params()
    model_settings.load_mtp = True
    settings.n_ctx, settings.n_threads, settings.n_threads_batch, settings.ctx_type = 256, 1, 1, kind
    settings.n_batch = settings.n_ubatch = 64
    model = llama_cpp.llama_model_load_from_file(bytes(path), model_settings)
    context = model and llama_cpp.llama_init_from_model(model, settings)
    assert context, f"llama.cpp refuses {path}"
    llama_cpp.llama_set_embeddings_nextn(context, True, True)
    yield (
        context,
        llama_cpp.llama_model_n_embd_out(model),
        llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model)),
    )
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)


def _run(opened, tokens, hidden=()):
    """The hidden states that a prediction layer would take next, and the last logits."""
    context, width, vocabulary = opened
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
    batch = llama_cpp.llama_batch_ext_init(context)
    for index, token in enumerate(tokens):
        llama_cpp.llama_batch_ext_add_token(batch, 0, token)
        llama_cpp.llama_batch_ext_set_pos(batch, index, (llama_cpp.llama_pos * 4)(*[index] * 4))
        llama_cpp.llama_batch_ext_set_output_logits(batch, index, True)
    for index, row in enumerate(hidden):
        state = llama_cpp.llama_embd(row.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, width)
        assert llama_cpp.llama_batch_ext_set_embd_state(batch, index, state)
    assert llama_cpp.llama_process(context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
    llama_cpp.llama_batch_ext_free(batch)
    states = [llama_cpp.llama_get_embeddings_nextn_ith(context, index)[:width] for index in range(len(tokens))]
    return list(np.array(states, np.float32)), llama_cpp.llama_get_logits_ith(context, len(tokens) - 1)[:vocabulary]


def llama_cpp_draft_logits(path, side_file, rounds):
    """For each draft token of each round, computed from the start."""
    llama_cpp._logger.set_verbose(False)
    logits = []
    with (
        _context(path, llama_cpp.LLAMA_CONTEXT_TYPE_DEFAULT) as target,
        _context(side_file or path, llama_cpp.LLAMA_CONTEXT_TYPE_MTP) as head,
    ):
        for tokens, draft_tokens, _ in rounds:
            hidden = _run(target, tokens[:-1])[0]
            for count in range(len(draft_tokens)):
                own, last = _run(head, tokens[1:] + draft_tokens[:count], hidden)
                hidden.append(own[-1])
                logits.append(last)
    return np.array(logits)


def logits_in(rounds):
    return np.concatenate([logits for *_, logits in rounds])
