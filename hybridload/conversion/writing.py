"""Builds the headers of GGUF and safetensors files, and writes each file's tensors after its header."""

import contextlib
import errno
import json
import struct
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from hybridload import system
from hybridload.conversion.staging import Staging
from hybridload.errors import HybridLoadError, OptionError, WriteError
from hybridload.formats import limits
from hybridload.quantization.quantizers import OutputTensor, encoded

_GGUF_ALIGNMENT = 32
# Upper bounds, in either format: on what every header has, and on a tensor's record and padding beside its name.
_HEADING_BYTES, _RECORD_BYTES = 256, 128
_VALUE_TYPES = {
    bool: gguf.GGUFValueType.BOOL,
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    str: gguf.GGUFValueType.STRING,
}
# llama.cpp insists on these keys' own types.
_SPECIAL_TYPES = {
    "split.no": gguf.GGUFValueType.UINT16,
    "split.count": gguf.GGUFValueType.UINT16,
    "split.tensors.count": gguf.GGUFValueType.INT32,
    "general.sampling.top_k": gguf.GGUFValueType.INT32,
    "general.sampling.penalty_last_n": gguf.GGUFValueType.INT32,
    "general.sampling.mirostat": gguf.GGUFValueType.INT32,
    "deepseek41.attention.indexer.candidate_source_layer": gguf.GGUFValueType.INT32,
}
_WIDE_LISTS = (".ple.layer_multipliers", ".ple.head_offsets", ".ple.head_vocab_sizes")


@dataclass(frozen=True)
class File:
    """A file that is to be written: its header, and the tensors that follow. A text file is all header."""

    name: str
    header: bytes
    tensors: Sequence[OutputTensor] = ()
    alignment: int = 1  # the header and each tensor are padded to a multiple of this

    def padding(self, size: int) -> int:
        return -size % self.alignment

    @property
    def size(self) -> int:
        return sum(size + self.padding(size) for size in (len(self.header), *(tensor.size for tensor in self.tensors)))


def shards(tensors: Sequence[OutputTensor], most_bytes: int, first_header: int = 0) -> list[list[OutputTensor]]:
    """Divides tensors among files of at most `most_bytes`. A tensor that is larger gets a file to itself."""
    groups: list[list[OutputTensor]] = [[]]
    size = first_header
    for tensor in tensors:
        needed = tensor.size + len(tensor.name) + _RECORD_BYTES
        if groups[-1] and _HEADING_BYTES + size + needed > most_bytes:
            groups.append([])
            size = 0
        groups[-1].append(tensor)
        size += needed
    if len(groups) > limits.SHARDS:
        raise OptionError(
            f"That would make {len(groups):,} files, and a model may have {limits.SHARDS:,}. Raise `split_size`.",
            option="split_size",
        )
    return groups


def json_file(name: str, document: object) -> File:
    """A JSON file with these contents."""
    return File(name, (json.dumps(document, indent=2, default=str) + "\n").encode())


@contextlib.contextmanager
def _temporary_file() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, "header")
    except OSError as error:
        raise WriteError(
            f"A GGUF's header could not be prepared in the folder for temporary files: {error.strerror}. "
            "Make room there, or set TMPDIR to a folder on another disk.",
            path=tempfile.tempdir,
        ) from error


def add_keys(writer: gguf.GGUFWriter, metadata: Mapping[str, Any]) -> None:
    """Adds metadata to a GGUF's header, each value in the type that llama.cpp expects."""
    for key, value in metadata.items():
        if not isinstance(value, list):
            signed = gguf.GGUFValueType.INT32 if type(value) is int and value < 0 else None
            writer.add_key_value(key, value, _SPECIAL_TYPES.get(key) or signed or _VALUE_TYPES[type(value)])
        elif value:
            integer = gguf.GGUFValueType.UINT64 if key.endswith(_WIDE_LISTS) else gguf.GGUFValueType.INT32
            integer = gguf.GGUFValueType.UINT8 if key.endswith(".precompiled_charsmap") else integer
            element = integer if type(value[0]) is int else _VALUE_TYPES[type(value[0])]
            writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY, element)


def gguf_file(name: str, architecture: str, metadata: Mapping[str, Any], tensors: Sequence[OutputTensor]) -> File:
    """Plans one GGUF file.

    The `gguf` package writes the header. It would want each tensor whole, so the data is ours to write.
    """
    with _temporary_file() as path:
        writer = gguf.GGUFWriter(path, architecture)
        add_keys(writer, metadata)
        for tensor in tensors:
            type_id: Any = tensor.type.ggml_id
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, raw_dtype=type_id)
        with contextlib.closing(writer):
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        return File(name, path.read_bytes(), tensors, _GGUF_ALIGNMENT)


def safetensors_file(name: str, tensors: Sequence[OutputTensor]) -> File:
    """Plans one safetensors file.

    The `safetensors` package cannot write a tensor in pieces. The widest types go first, to stay aligned.
    """
    tensors = sorted(tensors, key=lambda tensor: -1 if tensor.flat else -tensor.type.block_bytes)
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in tensors:
        dtype, shape = ("U8", [tensor.size]) if tensor.flat else (tensor.type.name, list(tensor.shape))
        entries[tensor.name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, (end := end + tensor.size)]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return File(name, struct.pack("<Q", len(text)) + text, tensors)


def write_file(staging: Staging, file: File, threads: int, advance: Callable[[int], None]) -> None:
    """Encodes a file's tensors on `threads` threads, and writes it. `advance` is told the bytes of each piece."""
    with staging.create(file.name) as stream:
        stream.write(file.header + bytes(file.padding(len(file.header))))
        written = flushed = 0
        for tensor, piece in encoded(file.tensors, threads):
            stream.write(piece.data)
            advance(len(piece))
            if (written := written + len(piece)) == tensor.size:
                stream.write(bytes(file.padding(written)))
                written = 0
            flushed = system.start_writeback(stream, flushed)


@contextlib.contextmanager
def writing_to(destination: Path) -> Iterator[None]:
    """Turns an OSError in the block into a WriteError that names the destination and the remedy."""
    try:
        yield
    except HybridLoadError:
        raise
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Make room and run it again" if is_full else "Check the destination"
        message = f"{destination} could not be written: {error.strerror}. {remedy}."
        raise WriteError(message, path=destination) from error
