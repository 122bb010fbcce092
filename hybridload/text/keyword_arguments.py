"""Parses a tool call's arguments in Python's notation, as in f(city='Ulm', days=3), and passes them on as JSON."""

import ast
import re
from collections.abc import Collection

from hybridload.text.call_arguments import Cursor, JsonReader, MismatchError, Reading, Sink, as_json, escaping

_KEY = re.compile(r"[^\n=,()'\"]*")
_FUNCTION = re.compile(r"[\w.-]*")
_PLAIN = re.compile(r"""[^'"\\]*""")
_QUOTES = ("'", '"')
_ESCAPE = re.compile(
    r"""\\([\\'"abfnrtv]|0[0-7]{0,2}|x[\da-fA-F]{2}|u[\da-fA-F]{4}|U00(0[\da-fA-F]|10)[\da-fA-F]{4})"""
)
_UNFINISHED_ESCAPE = re.compile(r"\\([xuU][\da-fA-F]{0,7}|0[0-7]?)?\Z")


class KeywordReader(JsonReader):
    """Reads keyword arguments, whose values are literals of Python or of JSON."""

    def __init__(self, cursor: Cursor, functions: Collection[str]) -> None:
        super().__init__(cursor)
        self._functions = functions

    def arguments(self, sink: Sink) -> Reading[None]:
        """Passes on what is in the parentheses, as a JSON object without its braces."""
        cursor, comma = self.cursor, ""
        yield from cursor.expect("(")
        while not ((yield from cursor.take(")")) or (comma and (yield from cursor.take(", )")))):
            if comma:
                yield from cursor.expect(",")
            if not (key := (yield from self._keyword())):
                raise MismatchError
            sink(f"{comma}{as_json(key)}: ")
            yield from self.value(sink)
            comma = ", "

    def value(self, sink: Sink, depth: int = 0) -> Reading[None]:
        if (quote := (yield from self.cursor.skip_blank())) in _QUOTES:
            yield from self._python_string(sink, quote, is_argument=depth == 0)
        else:
            yield from super().value(sink, depth)

    def _keyword(self) -> Reading[str]:
        """Reads an argument's name and its equals sign. Returns nothing if they do not come."""
        yield from self.cursor.skip_blank()
        key = (yield from self.cursor.run(_KEY)).rstrip()
        return key if (yield from self.cursor.take("=")) else ""

    def _python_string(self, sink: Sink, quote: str, *, is_argument: bool) -> Reading[None]:
        """Passes on a string.

        Templates write an argument without escaping its quotes, and models learn that. So what follows a quote decides
        whether it ends the argument.
        """
        cursor, write = self.cursor, escaping(sink)
        if (yield from cursor.take_exactly(3 * quote)):
            quote *= 3
        else:
            cursor.at += 1
        sink('"')
        while True:
            yield from cursor.stream(_PLAIN, write)
            if not (character := (yield from cursor.peek())):
                raise MismatchError
            if character == "\\":
                yield from self._escape(sink)
                continue
            start = cursor.at
            is_quote = yield from cursor.take_exactly(quote)
            if is_quote and (not is_argument or (yield from self._sees_end_of_argument())):
                sink('"')
                return
            cursor.at = start + 1
            write(character)

    def _escape(self, sink: Sink) -> Reading[None]:
        """Passes on what a backslash stands for. As in Python, one that starts no escape stands for itself."""
        cursor = self.cursor
        while not cursor.has_ended and _UNFINISHED_ESCAPE.match(cursor.text, cursor.at):
            yield
        if not (escape := _ESCAPE.match(cursor.text, cursor.at)):
            cursor.at += 1
            sink("\\\\")
            return
        cursor.at = escape.end()
        if escape[1][0] == "u":  # JSON's too, and perhaps half of a surrogate pair
            sink(escape[0])
        else:
            escaping(sink)(ast.literal_eval(f"'{escape[0]}'"))

    def _sees_end_of_argument(self) -> Reading[bool]:
        """Whether another keyword comes next, or the end of the calls, or the next call."""
        cursor, start = self.cursor, self.cursor.at
        has_comma = yield from cursor.take(",")
        if not (yield from cursor.take(")")):
            found = has_comma and bool((yield from self._keyword()))
        elif (yield from cursor.take(",")):
            found = yield from self._takes_start_of_call()
        else:
            found = (yield from cursor.sees("] <|")) or not (yield from self._more_than_bracket())
        cursor.at = start
        return found

    def _takes_start_of_call(self) -> Reading[bool]:
        """Takes the name of a tool, or any name that is called as tools are: models make some up."""
        cursor = self.cursor
        yield from cursor.skip_blank()
        if (yield from cursor.take_name(self._functions, "(")) is not None:
            return True
        if not ((yield from cursor.run(_FUNCTION)) and (yield from cursor.take("("))):
            return False
        return (yield from cursor.take(")")) or bool((yield from self._keyword()))

    def _more_than_bracket(self) -> Reading[bool]:
        """Whether the text goes on, after a closing bracket if there is one. Models leave out the last tags."""
        yield from self.cursor.take("]")
        return bool((yield from self.cursor.skip_blank()))
