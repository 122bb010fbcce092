"""Parses a tool call's arguments, in JSON or in tags, and passes them on as JSON while they stream in."""

import contextlib
import json
import math
import re
import sys
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

from hybridload.text.dialects import Dialect, slots, type_slots, words
from hybridload.text.tools import Schema, alternatives, declared_arguments, other_arguments, type_name, types_of

T = TypeVar("T")
Reading = Generator[None, None, T]  # a parser that yields whenever it needs more text
Sink = Callable[[str], None]

_BLANK = re.compile(r"\s*")
DEEPEST = 64
_PLAIN = re.compile(r'[^"\\]*')
_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})')
_SCALAR = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^:{}<]*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates print them, so models learn them


class MismatchError(Exception):
    """The text is not in the notation that was tried."""


class Cursor:
    """A parser's position in a text that grows at its end."""

    def __init__(self) -> None:
        self.text, self.at, self.has_ended = "", 0, False

    def peek(self) -> Reading[str]:
        """The next character, or none at the end."""
        while self.at == len(self.text) and not self.has_ended:
            yield
        return self.text[self.at : self.at + 1]

    def stream(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Passes on a run of such characters as it comes."""
        while (yield from self.peek()) and (found := characters.match(self.text, self.at)) and found[0]:
            self.at = found.end()
            sink(found[0])

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Takes a run of such characters, and returns it."""
        start = self.at
        yield from self.stream(characters, lambda _: None)
        return self.text[start : self.at]

    def skip_blank(self) -> Reading[str]:
        """Skips blank space, and returns the character that follows."""
        yield from self.run(_BLANK)
        return (yield from self.peek())

    def take_exactly(self, wanted: str) -> Reading[bool]:
        """Takes that text if it comes next."""
        while not (found := self.text.startswith(wanted, self.at)):
            if self.has_ended or not wanted.startswith(self.text[self.at : self.at + len(wanted)]):
                return False
            yield
        self.at += len(wanted)
        return found

    def take(self, markup: str) -> Reading[bool]:
        """Takes all of some markup, with any blank space before its words, or else nothing."""
        start = self.at
        for word in words(markup):
            yield from self.skip_blank()
            if not (yield from self.take_exactly(word)):
                self.at = start
                return False
        return True

    def sees(self, markup: str) -> Reading[bool]:
        """Tells whether that markup comes next, without taking it."""
        start = self.at
        found = yield from self.take(markup)
        self.at = start
        return found

    def sees_any(self, markups: Iterable[str]) -> Reading[bool]:
        for markup in markups:
            if (yield from self.sees(markup)):
                return True
        return False

    def take_name(self, names: Iterable[str], following: str) -> Reading[str | None]:
        """Takes the longest of the names that comes next with the markup `following` after it."""
        start = self.at
        for name in sorted(names, key=len, reverse=True):
            if (yield from self.take_exactly(name)) and (yield from self.sees(following)):
                return name
            self.at = start
        return None

    def expect(self, markup: str) -> Reading[None]:
        """Takes that markup, or raises a `MismatchError`."""
        if not (yield from self.take(markup)):
            raise MismatchError

    def take_closing(self, markup: str) -> Reading[bool]:
        """Takes those words of the markup that follow, since models leave some out. Returns whether any did."""
        start = self.at
        for word in words(markup):
            yield from self.take(word)
        return self.at > start

    def until(self, ends: Sequence[str], sink: Sink) -> Reading[str]:
        """Passes on what precedes the first of `ends`, and returns that one, or none at the end of the text."""
        first_characters = re.compile("|".join({re.escape(end[0]) for end in ends}) or "(?!)")
        while True:
            sure, found = self._first_of(ends, first_characters)
            text, self.at = self.text[self.at : sure], sure
            if text:
                sink(text)
            if found or self.has_ended:
                return found
            yield

    def _first_of(self, ends: Sequence[str], first_characters: re.Pattern[str]) -> tuple[int, str]:
        """Where the first of `ends` starts, and which it is; or else where one may yet turn out to start."""
        text, longest = self.text, max(map(len, ends), default=0)
        for candidate in first_characters.finditer(text, self.at):
            rest = text[candidate.start() : candidate.start() + longest]
            if found := next((end for end in ends if rest.startswith(end)), ""):
                return candidate.start(), found
            if not self.has_ended and any(end.startswith(rest) for end in ends):
                return candidate.start(), ""
        return len(text), ""


def as_json(value: Any) -> str:
    """Writes a value as strict JSON, with its letters unescaped."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def escaping(sink: Sink) -> Sink:
    """Wraps a sink, to give it plain text as the inside of a JSON string."""
    return lambda text: sink(as_json(text)[1:-1])


def _refuse(_: str) -> NoReturn:
    raise ValueError


def _finite(number: str) -> float:
    """Parses a float. JSON has numbers beyond any, such as 9e999, but cannot write Python's infinity."""
    value = float(number)
    return value if math.isfinite(value) else math.copysign(sys.float_info.max, value)


def parsed(text: str) -> Any:
    """The value of a JSON text. Raises a ValueError for all that is not JSON, such as NaN."""
    try:
        return json.loads(text, parse_constant=_refuse, parse_float=_finite, strict=False)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


class JsonReader:
    """Reads JSON values. With a `quote`, it reads Gemma's variant too."""

    def __init__(self, cursor: Cursor, quote: str = "") -> None:
        self.cursor, self._quote = cursor, quote

    def members(self, sink: Sink, depth: int = 0) -> Reading[None]:
        """Passes on an object, without its braces."""
        cursor, comma = self.cursor, ""
        yield from cursor.expect("{")
        while not (yield from cursor.take("}")):
            if comma:
                yield from cursor.expect(",")
            sink(f"{comma}{as_json((yield from self.key()))}: ")
            yield from self.value(sink, depth + 1)
            comma = ", "

    def key(self) -> Reading[str]:
        """Reads a member's key and its colon."""
        cursor = self.cursor
        if (yield from cursor.skip_blank()) not in '"<' and self._quote:
            key = (yield from cursor.run(_BARE_KEY)).rstrip()
        else:
            key = yield from self.whole_value()
        yield from cursor.expect(":")
        if not isinstance(key, str):
            raise MismatchError
        return key

    def whole_value(self) -> Reading[Any]:
        """Reads and returns a plain value, such as a name."""
        if (first := (yield from self.cursor.skip_blank())) == "{":  # which no key, name or id is
            raise MismatchError
        parts: list[str] = []
        yield from (self._string(parts.append) if first == '"' else self.value(parts.append, DEEPEST))
        return parsed("".join(parts))

    def value(self, sink: Sink, depth: int = 0) -> Reading[None]:
        """Passes on any value, as JSON."""
        cursor = self.cursor
        first = yield from cursor.skip_blank()
        if depth > DEEPEST:
            raise MismatchError
        if first == "{":
            sink("{")
            yield from self.members(sink, depth)
            sink("}")
        elif first == "[":
            yield from self._array(sink, depth)
        elif first == '"':
            yield from self._string(sink)
        elif self._quote and (yield from cursor.take(self._quote)):
            sink('"')
            yield from cursor.until([self._quote], escaping(sink))
            yield from cursor.expect(self._quote)
            sink('"')
        else:
            word = yield from cursor.run(_SCALAR)
            try:
                value = parsed(word := _PYTHON_WORDS.get(word, word))
            except ValueError:
                raise MismatchError from None
            sink(as_json(value) if isinstance(value, float) and math.isinf(float(word)) else word)

    def _array(self, sink: Sink, depth: int) -> Reading[None]:
        cursor, is_first = self.cursor, True
        yield from cursor.expect("[")
        sink("[")
        while not (yield from cursor.take("]")):
            if not is_first:
                yield from cursor.expect(",")
                sink(", ")
            yield from self.value(sink, depth + 1)
            is_first = False
        sink("]")

    def _string(self, sink: Sink) -> Reading[None]:
        """Passes on a string. Models put real line breaks in strings, which are escaped here."""
        cursor = self.cursor
        yield from cursor.expect('"')
        sink('"')
        yield from cursor.stream(_PLAIN, escaping(sink))
        while not (yield from cursor.take_exactly('"')):
            while not (escape := _ESCAPE.match(cursor.text, cursor.at)):
                if cursor.has_ended or len(cursor.text) - cursor.at >= len(r"\u0000"):
                    raise MismatchError
                yield
            cursor.at = escape.end()
            sink(escape[0])
            yield from cursor.stream(_PLAIN, escaping(sink))
        sink('"')


def _typed(text: str, types: Collection[str]) -> str:
    """Turns a value's text into JSON. What does not fit its type stays text, so that the tool can complain."""
    with contextlib.suppress(ValueError):
        word = text.strip()
        value = parsed(word if "string" in types else _PYTHON_WORDS.get(word, word))
        if type_name(value) in types if "string" in types else True:
            return as_json(text if isinstance(value, str) and (not types or "string" in types) else value)
    return as_json(text)


def typed_text(text: str, schema: Schema, root: Schema) -> str:
    """Turns a value's text into JSON, in a notation that does not say whether the value is a string."""
    is_listed = any(each.get("const") == text for each in alternatives(schema, root))
    return as_json(text) if is_listed else _typed(text, types_of(schema, root))


class ArgumentTags:
    """The tags around the arguments of a notation that has one for each. The reader and the grammar share them."""

    def __init__(self, dialect: Dialect) -> None:
        head, self.tail = dialect.parameter.split("$value")
        self.opening, *self.head = slots(head)  # the markup before the key; then each slot and the markup after it
        self.line_break = "\n" if self.tail.endswith("\n") else ""  # before the next argument, or the call's end
        self.closings = words(slots(dialect.call)[-1] + dialect.closing)  # of the call, and of all the calls
        self.next_calls = [each for each in words(slots(dialect.call)[0])[:2] if each.startswith("<")]

    @property
    def early_ends(self) -> list[str]:
        """What may end a value whose closing tag is left out."""
        return [self.line_break + tag for tag in (self.opening, *self.closings)]


class TagReader:
    """Reads arguments that are each in tags of their own, where only the tool's schema tells 3 from "3"."""

    def __init__(self, cursor: Cursor, dialect: Dialect, parameters: Schema) -> None:
        self._cursor, self._tags, self._parameters = cursor, ArgumentTags(dialect), parameters
        self._declared = declared_arguments(parameters)
        self._unused = set(self._declared)
        self._call_ends = [*self._tags.closings, *self._tags.next_calls]
        self._closing_at = 0  # of the last closing tag that was found by looking ahead

    def members(self, sink: Sink) -> Reading[None]:
        """Passes on the arguments as a JSON object without its braces."""
        cursor, tags, comma = self._cursor, self._tags, ""
        while not (yield from cursor.sees_any(self._call_ends if comma else tags.closings)):
            yield from cursor.expect(tags.opening)
            found = {}
            for slot, following in zip(tags.head[::2], tags.head[1::2]):
                word = (yield from cursor.take_name(self._declared, following)) if slot == "$key" else None
                found[slot] = word or (yield from cursor.run(re.compile(f"[^\n{re.escape(following[0])}]*"))).strip()
                yield from cursor.expect(following)
            if tags.head[-1].endswith("\n"):
                yield from cursor.take_exactly("\n")
            self._unused.discard(key := found["$key"])
            sink(f"{comma}{as_json(key)}: ")
            schema = self._declared.get(key) or other_arguments(self._parameters)
            is_text = type_slots(found["$type"])["is_text"] if "$type" in found else found.get("$is_text")
            yield from self._value(sink, schema, is_text)
            comma = ", "

    def _value(self, sink: Sink, schema: Schema, is_text: str | None) -> Reading[None]:
        """Passes on one argument's value, as JSON.

        `is_text` is "true" or "false" in the notations that say whether a value is a string.
        """
        types = types_of(schema, self._parameters)
        if types == {"string"} or (is_text == "true" and (not types or "string" in types)):
            sink('"')
            yield from self._text(escaping(sink))
            sink('"')
            return
        parts: list[str] = []
        yield from self._text(parts.append)
        text = "".join(parts)
        sink(_typed(text, types) if is_text else typed_text(text, schema, self._parameters))

    def _text(self, sink: Sink) -> Reading[None]:
        """Passes on a value's text. It may hold any markup, so what follows a tag decides whether that ends it."""
        cursor, tags = self._cursor, self._tags
        closings = [tags.tail.rstrip(), tags.tail.strip()]
        while end := (yield from cursor.until([*closings, *tags.early_ends], sink)):
            start, cursor.at = cursor.at, cursor.at + len(end)
            if end in closings:
                if (yield from cursor.sees_any([tags.opening, *self._call_ends])):
                    return
            elif (yield from self._ends_early(end)):
                cursor.at = start
                return
            cursor.at = start + len(end)
            sink(end)
        raise MismatchError

    def _ends_early(self, end: str) -> Reading[bool]:
        """Whether the tag just passed opens a declared argument that is still missing, or really ends the call."""
        cursor, tags = self._cursor, self._tags
        if end == tags.line_break + tags.opening:
            return (yield from cursor.take_name(self._unused, tags.head[1])) is not None
        if cursor.at <= self._closing_at:
            return False
        is_outermost = end == tags.line_break + tags.closings[-1]
        if not (is_outermost or not (yield from cursor.skip_blank()) or (yield from cursor.sees_any(self._call_ends))):
            return False
        # A closing tag that comes before any further argument is this value's own. The value then only quotes a call.
        if (yield from cursor.until([tags.tail.strip(), tags.opening], lambda _: None)) == tags.tail.strip():
            self._closing_at = cursor.at
            return False
        return True
