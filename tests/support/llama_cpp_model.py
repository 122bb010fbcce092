"""The reference for a family that transformers lacks: a module that holds the weights, and has llama.cpp run them.

It stands where a transformers model does, so `TinyModel`, the flips of near ties and the tests that change weights all
take it. llama.cpp reads it from an F32 GGUF of ours, which test_against_llama_cpp.py holds against the one that
llama.cpp's own converter writes.
"""

import contextlib
import ctypes
import json
import tempfile
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace

import llama_cpp
import numpy as np
import torch
from llama_cpp._internals import LlamaBatch, LlamaContext, LlamaModel
from llama_cpp._logger import set_verbose
from safetensors.torch import load_file, save, save_file

import hybridload

_HUGE = 1e29  # a larger score stands for infinity


class _Tensor(ctypes.Structure):
    """The beginning of a ggml_tensor."""

    _fields_ = [
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("sizes", ctypes.c_int64 * 4),
        ("strides", ctypes.c_size_t * 4),
        ("operation", ctypes.c_int),
        ("parameters_and_flags", ctypes.c_int32 * 17),
        ("sources", ctypes.c_void_p * 10),
        ("view", ctypes.c_size_t * 2),
        ("data", ctypes.c_void_p),
    ]

    def rows(self, kind):
        rows = np.prod(self.sizes[1:])
        return np.ctypeslib.as_array(ctypes.cast(self.data, ctypes.POINTER(kind)), (rows, self.sizes[0]))


def _choices_by_torch(experts_per_token):
    """Makes a callback through which each router and indexer chooses with `torch.topk`, which `Routing` can see."""
    operation_name = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int)(("ggml_op_name", llama_cpp.llama_cpp._lib))

    @llama_cpp.ggml_backend_sched_eval_callback
    def after_operation(address, is_asking, _):
        tensor = _Tensor.from_address(address)
        name = operation_name(tensor.operation)
        if is_asking:
            return name in (b"TOP_K", b"ARGSORT")
        scores, chosen = _Tensor.from_address(tensor.sources[0]).rows(ctypes.c_float), tensor.rows(ctypes.c_int32)
        count = experts_per_token if name == b"ARGSORT" else chosen.shape[1]
        scores = np.where(abs(scores) < _HUGE, scores, np.copysign(np.inf, scores))
        chosen[:, :count] = torch.topk(torch.tensor(scores), count).indices
        return True

    return after_operation


@lru_cache(4)
def _as_gguf(weights, config, tokenizer):
    """A folder with model.gguf, which is deleted once it leaves the cache."""
    folder = tempfile.TemporaryDirectory()
    source = Path(folder.name, "hf")
    tokenizer.save_pretrained(source)
    (source / "model.safetensors").write_bytes(weights)
    (source / "config.json").write_text(config)
    hybridload.convert(source, Path(folder.name, "model.gguf"), type="F32", threads=1)
    return folder


class LlamaCppModel(torch.nn.Module):
    """A subclass says which tensors a config calls for, by their names in safetensors."""

    @staticmethod
    def shapes(config):
        raise NotImplementedError

    def __init__(self, config):
        super().__init__()
        self.config = SimpleNamespace(**config) if isinstance(config, dict) else config
        for name, shape in self.shapes(self.config):
            *path, last = name.split(".")
            module = self
            for step in path:
                if not hasattr(module, step):
                    module.add_module(step, torch.nn.Module())
                module = getattr(module, step)
            module.register_buffer(last, torch.ones(shape))

    @classmethod
    def from_pretrained(cls, folder, config=None, dtype=None):
        stored = json.loads((folder / "config.json").read_text())
        model = cls(config or stored.get("text_config", stored))
        files = map(load_file, folder.glob("*.safetensors"))
        model.load_state_dict({name: each for file in files for name, each in file.items()})
        return model

    def save_pretrained(self, folder, state_dict):
        folder.mkdir(parents=True, exist_ok=True)
        save_file(state_dict, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(vars(self.config)))

    def forward(self, input_ids):
        from support.tiny import tokenizer

        (token_ids,) = input_ids.tolist()
        folder = _as_gguf(save(self.state_dict()), json.dumps(vars(self.config)), tokenizer())
        set_verbose(False)
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = settings.n_ubatch = max(len(token_ids), 64)
        settings.n_threads = settings.n_threads_batch = 1
        settings.type_k = settings.type_v = llama_cpp.GGML_TYPE_F32
        settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        settings.cb_eval = _choices_by_torch(getattr(self.config, "num_experts_per_tok", 0))
        with contextlib.ExitStack() as stack:

            def opened(kind, **options):
                return stack.enter_context(contextlib.closing(kind(**options, verbose=False)))

            path = str(Path(folder.name, "model.gguf"))
            model = opened(LlamaModel, path_model=path, params=llama_cpp.llama_model_default_params())
            context = opened(LlamaContext, model=model, params=settings)
            batch = opened(LlamaBatch, n_tokens=len(token_ids), embd=0, n_seq_max=1)
            batch.set_batch(token_ids, 0, logits_all=True)
            context.decode(batch)
            logits = np.ctypeslib.as_array(context.get_logits(), (1, len(token_ids), model.n_vocab()))
            return SimpleNamespace(logits=torch.tensor(logits))
