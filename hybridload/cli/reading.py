"""Reads what the user has to say: from the keyboard, a pipe or a file."""

import codecs
import os
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, cast

import click

from hybridload import system
from hybridload.cli.terminal import tell
from hybridload.errors import FormatError, OptionError
from hybridload.formats.text_files import decode_pieces, decode_text, read_bytes, read_stream, text_encoding
from hybridload.utils import user_path

if TYPE_CHECKING:
    from prompt_toolkit.completion import Completer

QUOTES = '"""'
_OTHER_ENCODING = "Name its encoding with --encoding, such as cp1252, gb18030 or utf-16-le."
_STANDARD_INPUT = Path("Standard input")
_UNDECODABLE = "\udc80"  # half a surrogate pair, which no sound text has

ReadLine = Callable[[str], str]  # shows a prompt; raises EOFError at the end of the input

encoding_flag = click.option("--encoding", metavar="NAME", help="Of files and pipes without a BOM, if not UTF-8.")


def at_keyboard() -> bool:
    """Whether standard input is a terminal."""
    return bool(sys.stdin) and system.is_terminal(sys.stdin)


def _without_nuls(text: str, path: Path, encoding: str | None) -> str:
    """Refuses what would reach the model as nonsense. Naming an encoding vouches for the text."""
    if "\0" in text and not encoding:
        raise FormatError.at(path, f"has NUL bytes, so it is binary or in an unmarked encoding. {_OTHER_ENCODING}")
    return text


def _text_in(data: bytes, path: Path, encoding: str | None) -> str:
    return _without_nuls(decode_text(data, path, encoding, _OTHER_ENCODING), path, encoding)


def file_text(path: Path, encoding: str | None) -> str:
    """The text of a file that the user names, which must not be empty."""
    path = user_path(path)
    if not (text := _text_in(read_bytes(path), path, encoding)).strip():
        raise OptionError(f"{path} is empty. Put the text in it first.", path=path)
    return text


def is_piped() -> bool:
    """Whether standard input is a pipe or a file. A socket, which some launchers never close, does not count."""
    mode = os.fstat(sys.stdin.fileno()).st_mode if sys.stdin else 0
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)


def piped_text(encoding: str | None) -> str:
    """All of standard input, as text."""
    if not sys.stdin:
        return ""
    if not system.has_input(sys.stdin, seconds=2):
        tell(f"Waiting for standard input to end. If there is none, add: < {os.devnull}")
    return _text_in(read_stream(sys.stdin.buffer, _STANDARD_INPUT), _STANDARD_INPUT, encoding)


def keyboard(completer: "Completer | None" = None) -> ReadLine:
    """Reads lines at the keyboard, with editing and history. Alt-Enter, or a paste, puts several lines into one."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    output = create_output(sys.stderr)
    return PromptSession[str](key_bindings=keys, output=output, completer=completer, complete_while_typing=False).prompt


def _input_lines(encoding: str | None) -> Iterator[str]:
    """The lines of standard input. Bad bytes are marked, since an error would lose the sound lines read with them."""
    codecs.register_error("hybridload.mark", lambda error: (_UNDECODABLE, cast(UnicodeDecodeError, error).end))
    pieces = iter(lambda: os.read(sys.stdin.fileno(), 2**16) if sys.stdin else b"", b"")
    rest = ""
    for text in decode_pieces(pieces, _STANDARD_INPUT, encoding, _OTHER_ENCODING, "hybridload.mark"):
        *lines, rest = (rest + text).split("\n")
        yield from lines
    if rest:
        yield rest


def piped_lines(encoding: str | None) -> ReadLine:
    """Reads standard input a line at a time, where it is not a terminal."""
    text_encoding(encoding)  # a bad name is refused before a long load
    lines = _input_lines(encoding)

    def read_line(prompt: str) -> str:
        tell(prompt, end="")
        if (line := next(lines, None)) is None:
            raise EOFError
        if _UNDECODABLE in line:
            problem = f"has a line that is not {encoding or 'UTF-8 or UTF-16'} text."
            raise FormatError.at(_STANDARD_INPUT, f"{problem} {_OTHER_ENCODING}")
        return _without_nuls(line, _STANDARD_INPUT, encoding)

    return read_line


def completed(first_line: str, read_line: ReadLine) -> str:
    """Returns a whole message. One that opens with three quotes goes on until a line ends with them."""
    if not first_line.startswith(QUOTES):
        return first_line
    text = first_line.removeprefix(QUOTES)
    while not text.rstrip().endswith(QUOTES):
        try:
            text += "\n" + read_line("... ")
        except EOFError:
            return text.strip("\n")
    return text.rstrip().removesuffix(QUOTES).strip("\n")
