"""Reads any model file's header. Its first bytes, not its name, decide how."""

from pathlib import Path

from hybridload.errors import FormatError
from hybridload.formats.diagnosis import impostor
from hybridload.formats.gguf_header import MAGIC, read_gguf
from hybridload.formats.pytorch_header import read_pytorch
from hybridload.formats.safetensors_header import looks_like_safetensors, read_safetensors
from hybridload.formats.stored import Header, MappedFile

PYTORCH_SUFFIXES = (".bin", ".pt", ".pth")
_ZIP, _PICKLE = b"PK\x03\x04", b"\x80\x02"


def read_header(path: Path) -> Header:
    try:
        if path.exists() and not path.is_file():
            raise FormatError.at(path, "is not a regular file, so it cannot be mapped. Save it to disk first.")
        file = MappedFile(path)
        with path.open("rb") as stream:
            start = stream.read(1024)
            if start.startswith(MAGIC):
                return read_gguf(file)
            if looks_like_safetensors(start):
                stream.seek(0)
                return read_safetensors(file, stream)
    except OSError as error:
        raise FormatError.at(path, f"cannot be read: {error.strerror}.") from error
    if path.suffix.lower() in PYTORCH_SUFFIXES and start.startswith((_ZIP, _PICKLE)):
        return read_pytorch(file, zipped=start.startswith(_ZIP))
    raise impostor(path, start, "a GGUF, safetensors or PyTorch file")
