"""Says whether the installed llama.cpp can run a model whose family we lack."""

import ctypes
import os
import tempfile
from functools import cache
from pathlib import Path

from hybridload.errors import UnavailableError, printable, require_extra

_OPTION = "backend='llama.cpp' (--backend llama.cpp)"


@cache
def _knows(architecture: str) -> bool:
    """Whether llama.cpp has an architecture. It keeps no public list, so it is given a GGUF that only names one."""
    import gguf
    import llama_cpp as llama

    parameters, log, log_data = llama.llama_model_default_params(), llama.llama_log_callback(), ctypes.c_void_p()
    parameters.vocab_only = True
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "empty.gguf"), architecture)
        writer.add_tokenizer_model("none")
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        llama.llama_log_get(ctypes.byref(log), ctypes.byref(log_data))
        llama.llama_log_set(_silent := llama.llama_log_callback(lambda *_: None), None)
        try:
            if model := llama.llama_model_load_from_file(os.fsencode(path), parameters):
                llama.llama_model_free(model)
        finally:
            llama.llama_log_set(log, log_data)
    return bool(model)


def advice(name: object, *, is_gguf: bool) -> str:
    """Gives the remedy for a GGUF's unknown architecture, or for a config's unknown model_type."""
    try:
        require_extra("llama-cpp", _OPTION, "llama_cpp")
    except UnavailableError as error:
        return f"llama.cpp may run {'it' if is_gguf else 'a GGUF of it'}, but {error}"
    name = printable(str(name))
    if is_gguf and _knows(name):
        return f"The installed llama.cpp can run it: pass {_OPTION}."
    if is_gguf:
        return f"The installed llama.cpp cannot run it either. A later llama-cpp-python may, with {_OPTION}."
    # llama.cpp's name for a family is most often its model_type, with other joints.
    if known := next(filter(_knows, (name.removesuffix("_text").replace("_", each) for each in ("_", "-", ""))), None):
        return f"The installed llama.cpp has the architecture {known!r}, so it can run a GGUF of it, with {_OPTION}."
    return f"The installed llama.cpp has no architecture of that name. A GGUF of it may still run with {_OPTION}."
