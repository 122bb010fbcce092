"""Runs a GGUF in llama.cpp, through the C interface of llama-cpp-python."""

import ctypes
import math
import os
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np

from hybridload.backends.backend import Output, Traffic
from hybridload.errors import ComputeError, ContextError, UnavailableError, UnsupportedError
from hybridload.formats.stored import Floats
from hybridload.formats.types import TYPES
from hybridload.planning.footprint import CHUNK
from hybridload.text.loading import gguf_settings
from hybridload.text.tokenizer import BREAK, Tokenizer
from hybridload.text.vocabulary import Vocabulary

_ERROR_LEVEL = 4
_errors: deque[str] = deque(maxlen=3)


@llama.llama_log_callback  # type: ignore[untyped-decorator]
def _keep_errors(level: int, text: bytes, _: object) -> None:
    if level == _ERROR_LEVEL:
        _errors.append(text.decode(errors="replace").strip())


class _State:
    """llama.cpp's one sequence. Recurrent models cannot go back, except to the start."""

    def __init__(self, context: Any, forgets: bool) -> None:
        self._context, self.rewind_limit = context, 0 if forgets else math.inf

    def save(self) -> "ctypes.Array[ctypes.c_uint8]":
        saved = (ctypes.c_uint8 * llama.llama_state_seq_get_size(self._context, 0))()
        llama.llama_state_seq_get_data(self._context, saved, len(saved), 0)
        return saved

    def restore(self, saved: "ctypes.Array[ctypes.c_uint8] | None") -> None:
        llama.llama_memory_clear(llama.llama_get_memory(self._context), True)
        if saved is not None:
            llama.llama_state_seq_set_data(self._context, saved, len(saved), 0)


def _free(batch: Any, context: Any, model: Any) -> None:
    llama.llama_batch_free(batch)
    llama.llama_free(context)
    llama.llama_model_free(model)


class LlamaCppBackend:
    def __init__(
        self, path: Path, device: str, threads: int, context: int | None, default_context: int, kv_type: str
    ) -> None:
        llama.llama_log_set(_keep_errors, ctypes.c_void_p())
        llama.llama_backend_init()
        self.path, self.on_gpu = path, device != "cpu" and llama.llama_supports_gpu_offload()
        if device.startswith("cuda") and not self.on_gpu:
            raise UnavailableError(
                "This llama-cpp-python was built without GPU support. Pass device='cpu'.", device=device
            )
        settings = llama.llama_model_default_params()
        settings.n_gpu_layers = 999 if self.on_gpu else 0
        if ":" in device:
            settings.split_mode, settings.main_gpu = llama.LLAMA_SPLIT_MODE_NONE, int(device.split(":")[1])
        _errors.clear()
        if not (model := llama.llama_model_load_from_file(os.fsencode(path), settings)):
            raise self._refusal()
        limit = llama.llama_model_n_ctx_train(model)
        self.context = context or min(limit, default_context)
        if self.context > limit:
            llama.llama_model_free(model)
            raise ContextError(
                f"context={context:,} is past this model's limit of {limit:,} tokens.", tokens=context, limit=limit
            )
        sizes = llama.llama_context_default_params()
        sizes.n_ctx, sizes.n_batch, sizes.n_ubatch = self.context, CHUNK, CHUNK
        sizes.n_threads = sizes.n_threads_batch = threads
        sizes.type_k = sizes.type_v = TYPES[kv_type].ggml_id
        if not (handle := llama.llama_init_from_model(model, sizes)):
            llama.llama_model_free(model)
            raise self._refusal()
        self._model, self._handle, self._batch = model, handle, llama.llama_batch_init(CHUNK, 0, 1)
        self._vocabulary = llama.llama_model_get_vocab(model)
        self.vocabulary: int = llama.llama_vocab_n_tokens(self._vocabulary)
        weakref.finalize(self, _free, self._batch, handle, model)

    def _refusal(self) -> UnsupportedError:
        return UnsupportedError(f"llama.cpp cannot load {self.path} either: {' '.join(_errors)}", path=self.path)

    def new_state(self) -> _State:
        return _State(
            self._handle, llama.llama_model_is_recurrent(self._model) or llama.llama_model_is_hybrid(self._model)
        )

    def forward(
        self, state: _State, token_ids: Sequence[int], position: int, wanted: int, features: Floats | None = None
    ) -> Output:
        llama.llama_memory_seq_rm(llama.llama_get_memory(self._handle), 0, position, -1)
        batch, first_wanted = self._batch, len(token_ids) - wanted
        batch.n_tokens = len(token_ids)
        for index, token in enumerate(token_ids):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position + index, index >= first_wanted
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
        if status := llama.llama_decode(self._handle, batch):
            raise ComputeError(
                f"llama.cpp failed on {self.path} with status {status}: {' '.join(_errors)}", path=self.path
            )
        logits = np.empty((wanted, self.vocabulary), np.float32)
        for row in range(wanted):
            logits[row] = np.ctypeslib.as_array(
                llama.llama_get_logits_ith(self._handle, first_wanted + row), (self.vocabulary,)
            )
        return Output(logits)

    def traffic(self) -> Traffic:
        return Traffic()

    def tokenize(self, text: str) -> list[int]:
        data = text.encode()
        ids = (llama.llama_token * (len(data) + 8))()
        return list(ids[: llama.llama_tokenize(self._vocabulary, data, len(data), ids, len(ids), False, True)])

    def token_bytes(self, token_id: int) -> bytes:
        piece = ctypes.create_string_buffer(1024)
        return (
            piece.raw[: max(0, llama.llama_token_to_piece(self._vocabulary, token_id, piece, len(piece), 0, True))]
            if token_id < self.vocabulary
            else b""
        )

    def tokenizer(self, metadata: Mapping[str, Any]) -> Tokenizer:
        return _LlamaCppTokenizer(self, metadata)


class _LlamaCppTokenizer(Tokenizer):
    """For a kind of tokenizer that we lack. Our pipeline then only knows the tokens; llama.cpp splits and joins."""

    def __init__(self, backend: LlamaCppBackend, metadata: Mapping[str, Any]) -> None:
        tokens = metadata["tokenizer.ggml.tokens"]
        vocabulary = Vocabulary(tokens, metadata.get("tokenizer.ggml.token_type") or [1] * len(tokens))
        settings = gguf_settings(
            metadata, backend.path, vocabulary, bool(llama.llama_vocab_get_add_bos(backend._vocabulary))
        )
        settings.end_ids = [
            index for index in range(len(tokens)) if llama.llama_vocab_is_eog(backend._vocabulary, index)
        ]
        super().__init__(vocabulary.lookup_only(), settings)
        self._backend = backend

    def _ids(self, text: str, *, guarded: bool = False) -> list[int]:
        return [each for piece in (text.split(BREAK) if guarded else [text]) for each in self._backend.tokenize(piece)]

    def _text(self, ids: list[int], skip_special_tokens: bool) -> str:
        kept = (each for each in ids if not (skip_special_tokens and each in self._control_ids))
        return b"".join(map(self._token_bytes, kept)).decode(errors="replace")

    def _token_bytes(self, token_id: int) -> bytes:
        return self._backend.token_bytes(token_id)
