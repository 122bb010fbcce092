"""Parses a tool call's arguments as nested XML elements, as MiniMax-M3 writes them, and passes them on as JSON."""

import re
from collections.abc import Mapping

from hybridload.text.call_arguments import DEEPEST, Cursor, MismatchError, Reading, Sink, as_json, escaping, typed_text
from hybridload.text.dialects import ITEM
from hybridload.text.tools import Schema, alternatives, declared_arguments, other_arguments, types_of

_NAME = re.compile(r"[^<>\n]*")


class ElementReader:
    """Reads elements that are named after their keys. Only the tool's schema tells 3 from "3", and [] from ""."""

    def __init__(self, cursor: Cursor, namespace: str, parameters: Schema) -> None:
        self._cursor, self._root = cursor, parameters
        self._opening, self._closing = f"{namespace}<", f"{namespace}</"

    def members(self, sink: Sink, schema: Schema, depth: int = 0) -> Reading[None]:
        """Passes on the elements up to a closing tag, as a JSON object without its braces."""
        declared, comma = declared_arguments(schema, self._root), ""
        while not (yield from self._cursor.sees(self._closing)):
            key = yield from self._name(self._opening)
            sink(f"{comma}{as_json(key)}: ")
            own = declared.get(key) or other_arguments(schema, self._root)
            # A grammar cannot make the closing tag of any key repeat it.
            yield from self._value(sink, own, self._closing + (f"{key}>" if key in declared else ""), depth)
            comma = ", "

    def _items(self, sink: Sink, schema: Schema, depth: int) -> Reading[None]:
        listed = (each.get("items") for each in alternatives(schema, self._root))
        items, comma = {"anyOf": [each for each in listed if isinstance(each, Mapping)]}, ""
        while (yield from self._cursor.take(f"{self._opening}{ITEM}>")):
            sink(comma)
            yield from self._value(sink, items, f"{self._closing}{ITEM}>", depth)
            comma = ", "

    def _name(self, start: str) -> Reading[str]:
        """Takes a tag that begins so, and returns its name."""
        yield from self._cursor.expect(start)
        name = yield from self._cursor.run(_NAME)
        yield from self._cursor.expect(">")
        return name

    def _value(self, sink: Sink, schema: Schema, end: str, depth: int) -> Reading[None]:
        """Passes on what an element holds, and takes its closing tag, which begins with `end`."""
        cursor, types = self._cursor, types_of(schema, self._root)
        if depth > DEEPEST:
            raise MismatchError
        if types == {"string"}:
            sink('"')
            yield from cursor.until([end], escaping(sink))
            sink('"')
        elif (yield from cursor.sees(self._opening)) and not (yield from cursor.sees(self._closing)):
            may_be_array = "array" in types or "object" not in types
            is_array = may_be_array and (yield from cursor.sees(f"{self._opening}{ITEM}>"))
            sink("[" if is_array else "{")
            yield from (self._items if is_array else self.members)(sink, schema, depth + 1)
            sink("]" if is_array else "}")
        else:
            parts: list[str] = []
            yield from cursor.until([end], parts.append)
            text = "".join(parts)
            if not text.strip() and "string" not in types and types & {"array", "object"}:
                text = "[]" if "array" in types else "{}"
            sink(typed_text(text, schema, self._root))
        yield from self._name(self._closing)
