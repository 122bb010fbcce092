"""Takes tool calls out of an answer, as it comes."""

import contextlib
import json
import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import compress, groupby
from typing import Any

from hybridload.text.call_arguments import Cursor, JsonReader, MismatchError, Reading, TagReader, parsed
from hybridload.text.dialects import Dialect, ToolCall, slots
from hybridload.text.element_arguments import ElementReader
from hybridload.text.keyword_arguments import KeywordReader
from hybridload.text.tools import ToolConfig, declared_arguments

_ID = re.compile(r'[^\s<>\[\]{}":]*')
_NOT_BLANK = re.compile(r"\S")
_OBJECT = re.compile(r'\{"name".*\}')  # a call that is one JSON object, whose keys may come in any order


@dataclass(frozen=True)
class CallPiece:
    """A streamed piece of a tool call.

    A call's first piece has its id and name, and the `arguments` of all its pieces join to one JSON object. A call that
    is cut off, or turns out to be malformed, never gets its last brace. Its markup then comes as content.
    """

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


def whole_calls(pieces: Iterable[CallPiece]) -> list[ToolCall]:
    """Joins streamed pieces into calls, and leaves out those that are not complete."""
    by_index: dict[int, list[CallPiece]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    calls = []
    for own in by_index.values():
        with contextlib.suppress(ValueError):
            arguments = json.loads("".join(piece.arguments for piece in own))
            calls.append(ToolCall(own[0].id or "", own[0].name or "", arguments))
    return calls


def _without_conflicts(members: list[tuple[str, Any]]) -> dict[str, Any]:
    """Makes an object, unless a key comes again with another value, which would silently replace the first."""
    found = dict(members)
    if any(found[key] != value for key, value in members):
        raise MismatchError
    return found


@dataclass
class _Call:
    """The call that is being read."""

    name: str = ""
    arguments: list[str] = field(default_factory=lambda: ["{"])  # as JSON, in parts
    sent: int = 0  # how many of those

    @property
    def is_announced(self) -> bool:
        return self.sent > 0


class CallReader:
    """Divides an answer into content and calls of the offered functions.

    What only looks like a call stays content. The blank space around a call is dropped with it.
    """

    def __init__(self, tool_config: ToolConfig) -> None:
        self._tool_config, self._cursor = tool_config, Cursor()
        self._dialects: dict[str, list[Dialect]] = {}  # by the text that starts them, which for bare JSON is none
        for dialect in tool_config.dialects:
            for start in dialect.starts(tool_config.functions) or [""]:
                self._dialects.setdefault(start, []).append(dialect)
        self.markup = "".join(dialect.markup for dialect in tool_config.dialects)
        self._is_shown = bytearray()  # for each character, whether it may be content
        self._settled = 0  # characters that have been passed on, as content or as calls
        self._content_end = 0  # of the last content that is not blank
        self._call, self._announced, self._follows_call = _Call(), 0, False
        self._content, self._pieces = "", list[CallPiece]()
        self._reading = self._read()
        self.is_full = False

    def feed(self, text: str, *, shown: bool = True) -> None:
        """Takes more of the answer. Control tokens that `Piece.text` leaves out are not `shown`."""
        self._cursor.text += text
        self._is_shown += bytes([shown]) * len(text)

    def delta(self, *, last: bool) -> tuple[str, tuple[CallPiece, ...]]:
        """Parses what was fed, and returns the content and the pieces of calls that are new."""
        self._cursor.has_ended = last
        next(self._reading, None)
        delta = self._content, tuple(self._pieces)
        self._content, self._pieces = "", []
        return delta

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        markers = [each for each in self._dialects if each]
        if (yield from cursor.skip_blank()) == "{":  # bare JSON is a call only at the start
            yield from self._try_dialects("")
        while not self.is_full and (marker := (yield from cursor.until(markers, lambda _: self._pass_content()))):
            yield from self._try_dialects(marker)
        if not self.is_full:
            self._pass_content(to_the_end=True)

    def _pass_content(self, *, to_the_end: bool = False) -> None:
        start, text = self._settled, self._cursor.text[self._settled : self._cursor.at]
        self._settled += len(text if to_the_end else text.rstrip())
        if text.strip():
            self._content_end = start + len(text.rstrip())
        content = "".join(compress(text, self._is_shown[start : self._settled]))
        content = content.lstrip() if self._follows_call else content
        self._follows_call &= not content
        self._content += content

    def _try_dialects(self, marker: str) -> Reading[None]:
        cursor, start, announced = self._cursor, self._cursor.at, self._announced
        is_inside_word = marker[:1].isalnum() and re.match(r"[\w.-]", cursor.text[start - 1 : start])
        for dialect in () if is_inside_word else self._dialects.get(marker, ()):
            with contextlib.suppress(MismatchError):
                yield from self._calls(dialect)
            if self._announced > announced:
                if not self._call.is_announced:
                    cursor.at = self._settled
                return
            cursor.at = start
        cursor.at += len(marker)

    def _calls(self, dialect: Dialect) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.expect(dialect.opening)
        while True:
            self._call = _Call()
            yield from self._one_call(dialect)
            self._settled, self._follows_call, self.is_full = cursor.at, True, self._tool_config.is_single
            if self.is_full or (yield from cursor.take_closing(dialect.closing)):
                self._settled = cursor.at
                return
            yield from cursor.take(dialect.separator)

    def _one_call(self, dialect: Dialect) -> Reading[None]:
        cursor = self._cursor
        *parts, closing = slots(_OBJECT.sub("$object", dialect.call))
        for markup, slot, following in zip(parts[::2], parts[1::2], [*parts[2::2], closing]):
            yield from cursor.expect(markup)
            if slot == "$object":
                yield from self._object(dialect)
            elif slot == "$arguments" and dialect.parameter:
                parameters = self._tool_config.functions[self._call.name].parameters
                yield from TagReader(cursor, dialect, parameters).members(self._add_arguments)
            elif slot == "$arguments" and dialect.keywords:
                yield from KeywordReader(cursor, self._tool_config.functions).arguments(self._add_arguments)
            elif slot == "$arguments" and dialect.namespace:
                parameters = self._tool_config.functions[self._call.name].parameters
                yield from ElementReader(cursor, dialect.namespace, parameters).members(self._add_arguments, parameters)
            elif slot == "$arguments":
                yield from JsonReader(cursor, dialect.quote).members(self._add_arguments)
            elif slot == "$name":
                names = {name.strip(): name for name in self._tool_config.functions}
                yield from cursor.skip_blank()
                self._set_name(names.get((yield from cursor.take_name(names, following)) or ""))
            else:
                yield from cursor.skip_blank()
                yield from cursor.run(_ID)
        if not self._tool_config.is_enforced:  # where a grammar lets a key come twice, either value fits the schema
            json.loads("".join(self._call.arguments) + "}", object_pairs_hook=_without_conflicts)
        self._add_arguments("}")
        yield from cursor.take_closing(closing)

    def _object(self, dialect: Dialect) -> Reading[None]:
        cursor, reader, has_arguments = self._cursor, JsonReader(self._cursor), False
        strays: dict[str, list[str]] = {}  # the JSON of any other member, in parts
        yield from cursor.expect("{")
        while True:
            key = yield from reader.key()
            if key == "name" and not self._call.name:
                self._set_name((yield from reader.whole_value()))
            elif key in ("arguments", "parameters") and not has_arguments:
                yield from self._arguments_of_object(reader)
                has_arguments = True
            else:
                strays[key] = []
                yield from reader.value(strays[key].append)
            if not (yield from cursor.take(",")):
                break
        is_closed = yield from cursor.take("}")
        is_sure = dialect.marker or dialect == self._tool_config.dialect  # or else it may be an answer that has a name
        if not (self._call.name and (has_arguments or (is_closed and is_sure))):
            raise MismatchError
        self._adopt(strays, has_arguments=has_arguments, has_id="$id" in dialect.call)

    def _adopt(self, strays: dict[str, list[str]], *, has_arguments: bool, has_id: bool) -> None:
        """Takes the arguments that the model put beside the name, and not in an object of their own."""
        declared = declared_arguments(self._tool_config.functions[self._call.name].parameters) if strays else {}
        for key, value in strays.items():
            is_about_call = (key == "id" and has_id) or (key == "type" and "".join(value) == '"function"')
            if key in declared and not is_about_call:
                comma = ", " if any(self._call.arguments[1:]) else ""
                self._add_arguments(f"{comma}{json.dumps(key, ensure_ascii=False)}: {''.join(value)}")
            elif not (has_arguments or is_about_call or key == "id"):
                raise MismatchError

    def _arguments_of_object(self, reader: JsonReader) -> Reading[None]:
        """Reads the arguments, which some models write as a string, as the API has them."""
        if (yield from self._cursor.skip_blank()) == "{":
            yield from reader.members(self._add_arguments)
            return
        written = (yield from reader.whole_value()) or "{}"
        with contextlib.suppress(ValueError):
            if isinstance(written, str) and isinstance(arguments := parsed(written), dict):
                self._add_arguments(json.dumps(arguments, ensure_ascii=False, allow_nan=False)[1:-1])
                return
        raise MismatchError

    def _set_name(self, name: object) -> None:
        if not (isinstance(name, str) and name in self._tool_config.functions):
            raise MismatchError
        self._call.name = name

    def _add_arguments(self, text: str) -> None:
        call = self._call
        call.arguments.append(text)
        if not call.name:
            return
        text = "".join(call.arguments[call.sent :])
        if not call.is_announced:
            self._pieces.append(CallPiece(self._announced, f"call_{uuid.uuid4().hex[:24]}", call.name, text))
            self._announced += 1
        elif self._pieces:
            self._pieces[-1] = replace(self._pieces[-1], arguments=self._pieces[-1].arguments + text)
        else:
            self._pieces.append(CallPiece(self._announced - 1, arguments=text))
        call.sent = len(call.arguments)


class TrailingCalls(CallReader):
    """Holds back the end of the thinking for as long as it may be nothing but whole calls."""

    def __init__(self, tool_config: ToolConfig) -> None:
        super().__init__(replace(tool_config, is_single=False))
        self._passed = 0  # characters that have been returned as thinking

    @property
    def is_held(self) -> bool:
        return bool(_NOT_BLANK.search(self._cursor.text, self._passed))

    def thinking(self, *, last: bool) -> str:
        """Returns what has turned out to be thinking since the last time."""
        self.delta(last=last)
        return self._pass_to(self._content_end)

    def release(self) -> str:
        """Returns all that is held as thinking, since an answer follows it."""
        return self._pass_to(len(self._cursor.text))

    def calls(self) -> list[tuple[str, bool]]:
        """Returns the markup of the calls that the thinking ended with, in parts that are shown or not."""
        held = zip(self._cursor.text[self._passed :], self._is_shown[self._passed :])
        runs = groupby(held, lambda pair: bool(pair[1]))
        return [("".join(character for character, _ in run), is_shown) for is_shown, run in runs]

    def _pass_to(self, end: int) -> str:
        start, self._passed = self._passed, end
        return "".join(compress(self._cursor.text[start:end], self._is_shown[start:end]))
