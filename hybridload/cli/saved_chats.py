"""Writes and reads the JSON files of a chat's /save and /load."""

import errno
import json
import os
import stat
import uuid
from pathlib import Path

from hybridload import system
from hybridload.errors import FormatError, OptionError, WriteError
from hybridload.formats import limits
from hybridload.formats.text_files import read_text
from hybridload.text.messages import Message, canonical_messages

_FORM = 'A saved chat is a JSON list such as [{"role": "user", "content": "Hello"}].'


def _replace(path: Path, data: bytes, *, has_old: bool) -> None:
    """Writes a new file, with the permissions of any old one, which stays whole until the new one is."""
    if has_old and not os.access(path, os.W_OK):  # renaming over it would succeed
        raise PermissionError(errno.EACCES, "it is read-only")
    unfinished = path.with_name(f".chat-{uuid.uuid4().hex}.unfinished")
    try:
        with system.create_like(unfinished, path) if has_old else unfinished.open("xb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        system.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


def save_chat(messages: list[Message], path: Path) -> None:
    """Writes the messages as JSON. A link, a pipe or a device at `path` stays what it is, and is written through."""
    if problem := system.naming_problem(path):
        raise WriteError(f"{path} was not written: {problem}. Choose another file.", path=path)
    data = (json.dumps(messages, ensure_ascii=False, indent=2) + "\n").encode(errors="backslashreplace")
    if len(data) > limits.JSON_BYTES:
        problem = f"would have {len(data):,} bytes, and /load reads {limits.JSON_BYTES:,}"
        raise WriteError(f"{path} was not written: it {problem}. Take some images back with /undo.", path=path)
    try:
        try:
            old = path.stat()
        except FileNotFoundError:
            old = None
        if old and (not stat.S_ISREG(old.st_mode) or old.st_nlink > 1):
            with system.open_in_place(path) as stream:
                stream.write(data)
        else:
            _replace(path.resolve(), data, has_old=bool(old))
    except OSError as error:
        cause = "nothing reads from it" if error.errno == errno.ENXIO else error.strerror
        raise WriteError(f"{path} could not be written: {cause}. Choose another file.", path=path) from error


def load_chat(path: Path) -> list[Message]:
    """The messages of a saved chat, checked and otherwise just as the file has them."""
    text = read_text(path)
    try:
        messages = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError.at(path, f"is not valid JSON ({error}). {_FORM}") from None
    if not isinstance(messages, list):
        raise FormatError.at(path, f"holds no list. {_FORM}")
    try:
        if messages:
            canonical_messages(messages)
    except OptionError as error:
        raise FormatError.at(path, f"is no chat: {error}") from None
    return messages
