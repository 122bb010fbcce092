"""What llama.cpp computes from a GGUF."""

import llama_cpp
import numpy as np

from hybridload.formats.headers import read_header
from support.rewriting import edited_gguf
from support.tiny import TOKEN_IDS, assert_close


def llama_cpp_logits(path, token_ids=TOKEN_IDS, context=64):
    """llama.cpp runs MiniMax's sparse attention only with flash attention, which rounds more than its other kind."""
    is_sparse = read_header(path).metadata["general.architecture"] == "minimax-m3"
    threads = {"n_threads": 1, "n_threads_batch": 1}
    model = llama_cpp.Llama(str(path), n_ctx=context, logits_all=True, flash_attn=is_sparse, verbose=False, **threads)
    model.eval(token_ids)
    logits = np.array(model.scores[: len(token_ids)])
    model.close()
    return logits


def assert_llama_cpp_agrees(model, folder):
    """Beside BF16 weights llama.cpp rounds its activations, which could hide a mistake. So `gguf` widens them."""
    with edited_gguf(model.gguf, folder / "widened.gguf") as contents:
        contents.widen()
    assert_close(llama_cpp_logits(folder / "widened.gguf"), model.logits(), bound=0.003)
