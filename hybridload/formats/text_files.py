"""Reads text and JSON files as people really save them."""

import codecs
import json
from pathlib import Path
from typing import Any

from hybridload.errors import FormatError, OptionError, SourceNotFoundError
from hybridload.formats import limits
from hybridload.formats.diagnosis import impostor

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _detect_encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # UTF-16 has a zero byte beside every ASCII character. A stray NUL or two in UTF-8 must not pass for that.
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    return "utf-8" if 8 * (even + odd) <= len(data[:4096]) else "utf-16-le" if odd > even else "utf-16-be"


def decode_text(data: bytes, path: Path, encoding: str | None = None, remedy: str = "Save it as UTF-8.") -> str:
    """Without `encoding`, reads UTF-8 or UTF-16. Drops a byte-order mark, and makes every line end a newline."""
    try:
        text = data.decode(encoding or _detect_encoding(data))
    except LookupError:
        raise OptionError(f"{encoding!r} is not an encoding. Try cp1252 or gb18030.", option="encoding") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        problem = f"is not {encoding or 'UTF-8 or UTF-16'} text: line {line} has the byte {data[error.start]:#04x}."
        raise FormatError.at(path, f"{problem} {remedy}") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_bytes(path: Path) -> bytes:
    try:
        if (size := path.stat().st_size) > limits.JSON_BYTES:
            raise FormatError.at(path, f"has {size:,} bytes; a text file may have {limits.JSON_BYTES:,}.")
        return path.read_bytes()
    except FileNotFoundError:
        raise SourceNotFoundError(f"{path} does not exist. Check the path.", path=path) from None
    except OSError as error:
        raise FormatError.at(path, f"cannot be read: {error.strerror}.") from error


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), path)


def _too_deep(document: Any) -> bool:
    level = [document]
    for _ in range(limits.JSON_DEPTH):
        children = (child for value in level for child in (value.values() if isinstance(value, dict) else value))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return False
    return True


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that holds one JSON object."""
    data = read_bytes(path)
    if not data or data.startswith((b"version https://git-lfs", b"<")):
        raise impostor(path, data[:1024], "JSON")
    too_deep = FormatError.at(path, f"is nested more than {limits.JSON_DEPTH} levels deep, which no model's file is.")
    try:
        document = json.loads(decode_text(data, path))
    except json.JSONDecodeError as error:
        raise FormatError(
            f"{path} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. "
            "Mend it there, or download it again.",
            path=path,
            line=error.lineno,
            column=error.colno,
        ) from None
    except RecursionError:
        raise too_deep from None
    except FormatError:
        raise
    except ValueError:
        raise FormatError.at(path, "holds a number with thousands of digits. Download it again.") from None
    if not isinstance(document, dict):
        raise FormatError.at(path, "should hold a JSON object, in braces. Mend it, or download it again.")
    if _too_deep(document):
        raise too_deep
    return document
