"""The grammar of a reply's tool calls."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from string import Template
from typing import Any, NamedTuple

from hybridload.constraints.json_schemas import RESTRICTIONS, prepared
from hybridload.constraints.lark import ANY_TEXT, BLANK, LINE_BREAK, Rules, choice, json_text, quoted, regex
from hybridload.text.call_arguments import ArgumentTags
from hybridload.text.dialects import ITEM, JSON_TYPES, Dialect, slots, type_slots, words
from hybridload.text.tools import Schema, Tool, ToolConfig, alternatives, type_name, type_of, types_of

_OF_OBJECTS = ("properties", "required", "additionalProperties")
_OF_ARRAYS = ("items", "minItems", "maxItems")
_OF_STRINGS = ("pattern", "minLength", "maxLength")
_SINGLE_QUOTED = r"""/'([^'\\]|\\[\\'"nrt])*'/"""
_STARTS = {"array": r"\[", "object": r"\{", "integer": "[-0-9]", "number": "[-0-9]", "boolean": "(true|false)"}
_REFERENCE_BY_NAME = re.compile(r'"\$ref": "(?!#/|#")')  # to an `$anchor` or an `$id`, which only llguidance resolves

# From the grammar of a key and the schema of its value, that of the member: with a comma, and with the object's end.
Member = Callable[[str, Any], tuple[str, str]]


class _Keys(NamedTuple):
    """How a notation writes keys."""

    written: Callable[[str], str]
    undeclared: str = "/[A-Za-z_][A-Za-z0-9_-]{0,63}/"  # a terminal

    def other_than(self, declared: Collection[str]) -> str:
        taken = choice(quoted(self.written(key)) for key in declared)
        return f"{self.undeclared} & ~{taken}" if declared else self.undeclared


_TAG_KEYS = _Keys(str)
_JSON_KEYS = _Keys(partial(json.dumps, ensure_ascii=False), r'/"[^"\\\x00-\x1f]*"/')
_GEMMA_KEYS = _Keys(lambda key: key if re.fullmatch(r'[^\s:{}<"]+', key) else _JSON_KEYS.written(key))


def _rebased(value: Any) -> Any:
    """Copies a schema, with its references pointing into `$defs.root`."""
    if isinstance(value, list):
        return [_rebased(each) for each in value]
    if not isinstance(value, Mapping):
        return value
    new = {key: _rebased(each) for key, each in value.items() if not (key == "$id" and isinstance(each, str))}
    if isinstance(reference := new.get("$ref"), str) and reference.startswith("#"):
        new["$ref"] = f"#/$defs/root{reference[1:]}"
    return new


def _has_keys_to_order(schema: Schema) -> bool:
    """Whether it is an object with properties, or an array that may hold such, and simple enough for our own rules."""
    restrictions = schema.keys() & {*RESTRICTIONS, "const"}
    if type_of(schema) == "object":
        return "properties" in schema and restrictions <= set(_OF_OBJECTS)
    has_objects = isinstance(items := schema.get("items"), Mapping) and re.search(
        r"properties|\$ref", json.dumps(items)
    )
    return type_of(schema) == "array" and bool(has_objects) and restrictions <= set(_OF_ARRAYS)


class Arguments:
    """Writes the rules for one function.

    Raises a ValueError for what it cannot enforce in a strict function, and leaves that out in any other.
    """

    def __init__(self, rules: Rules, dialect: Dialect, function: Tool) -> None:
        self._rules, self._dialect, self._is_strict = rules, dialect, function.is_strict
        self._root = root = prepared({"type": "object", **(function.parameters or {"properties": {}})})
        if root["type"] != "object" or root.keys() & {"const", "enum"}:
            raise ValueError("`parameters` should describe an object by its properties")
        if root.get("properties") == {} and not root.get("required") and root.keys() & RESTRICTIONS <= set(_OF_OBJECTS):
            root.setdefault("additionalProperties", False)  # a function without arguments
        self._blank = "" if dialect.quote else f"{BLANK}?"
        self._keys = _GEMMA_KEYS if dialect.quote else _JSON_KEYS
        self._values: dict[str, str] = {}  # rules, by their schemas as JSON
        self._contents: dict[str, str] = {}  # likewise, for what XML elements hold

    def expression(self) -> str:
        """Writes the function's arguments. Where they are in tags, that includes the first tag that closes the call."""
        if self._dialect.parameter:
            tags, markup = ArgumentTags(self._dialect), self._rules.markup
            empty = f"{LINE_BREAK} {markup(tags.closings[0])}"  # DeepSeek-V4 writes an empty line for no arguments
            objects = alternatives(self._root, self._root)
            opening = markup(tags.opening)
            return choice(self._members(each, self._tagged_member, _TAG_KEYS, opening, empty) for each in objects)
        if self._dialect.namespace:
            return choice(map(self._elements, alternatives(self._root, self._root)))
        if self._dialect.keywords:
            objects = alternatives(self._root, self._root)
            return choice(self._object(each, _TAG_KEYS, "(=)") for each in objects)
        if not self._dialect.quote and _REFERENCE_BY_NAME.search(json.dumps(self._root)):
            return self._rules.define(json_text(self._root, is_strict=self._is_strict))
        return self._value(self._root)

    def _allow_only(self, schema: Schema, *enforced: str) -> None:
        if self._is_strict and (others := schema.keys() & RESTRICTIONS - set(enforced)):
            raise ValueError(f"this model does not write calls as JSON, so `{min(others)}` is not supported here")

    def _json(self, schema: Schema) -> str:
        """Writes a value by llguidance's own rules, in which keys come in the schema's order."""
        if schema is not self._root and '"$ref"' in json.dumps(schema):
            schema = {"$ref": "#/$defs/value", "$defs": _rebased({"root": self._root, "value": schema})}
        return self._rules.define(json_text(schema, is_strict=self._is_strict))

    def _alternatives(self, schema: Any) -> list[Schema]:
        found = alternatives(schema, self._root)
        return [
            each for each in found if "const" not in each or each.get("type") != "string" or type_of(each) == "string"
        ]

    def _members(self, schema: Schema, member: Member, keys: _Keys, opening: str, empty: str) -> str:
        """Writes an object: `opening` and its members, or else `empty` if it requires none."""
        self._allow_only(schema, *_OF_OBJECTS)
        further, required = schema.get("additionalProperties", True), dict.fromkeys(schema.get("required", ()))
        properties = {**dict.fromkeys(required, further), **schema.get("properties", {})}
        if forbidden := [key for key in required if properties[key] is False]:
            raise ValueError(f"{forbidden[0]!r} is required, and no value fits it")
        members = {
            key: member(quoted(keys.written(key)), value) for key, value in properties.items() if value is not False
        }
        others = [] if further is False else [member(self._rules.terminal(keys.other_than(properties)), further)]
        if not (members or others):
            return empty
        optional = [each for key, each in members.items() if key not in required]
        some = self._rules.in_any_order([members[key] for key in required], optional, others)
        return f"{opening} {some}" if required else choice([f"{opening} {some}", empty])

    def _string(self, schema: Schema) -> str:
        """Writes the body of a terminal for the strings that fit a schema."""
        self._allow_only(schema, *_OF_STRINGS)
        if "const" in schema:
            return quoted(schema["const"])
        conditions = []
        if schema.keys() & {"minLength", "maxLength"}:
            conditions.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})/")
        if pattern := schema.get("pattern"):
            is_closed = pattern.endswith("$") and not pattern.endswith(r"\$")
            inner = (pattern[:-1] if is_closed else pattern).removeprefix("^")
            conditions.append(
                regex(f"{'' if pattern[0] == '^' else '(?s:.*)'}(?:{inner}){'' if is_closed else '(?s:.*)'}")
            )
        return " & ".join(conditions) or ANY_TEXT

    def _bare_string(self, schema: Schema, others: Iterable[Schema]) -> str:
        """Writes a string without quotes. If it looked like one of the `others`, it would escape their restrictions."""
        starts = {_STARTS.get(type_of(each) or "") for each in others if each.keys() & {*RESTRICTIONS, "const"}}
        unlike = "".join(rf" & ~/\s*{start}(?s:.*)/" for start in sorted(filter(None, starts)))
        return self._string(schema) + ("" if "const" in schema else unlike)

    def _elements(self, schema: Schema) -> str:
        """Writes an object's members as XML elements."""
        return self._members(schema, lambda key, value: (self._element(key, value),) * 2, _TAG_KEYS, "", '""')

    def _element(self, name: str, schema: Any) -> str:
        rules, known = self._rules, json.dumps(schema)
        if known not in self._contents:
            content = self._contents[known] = rules.reserve()  # it may hold itself
            found = self._alternatives(schema)
            rules.define(choice(self._content(each, found) for each in found), content)
        return rules.define(
            f'{rules.markup(self._dialect.namespace + "<")} {name} ">" {self._contents[known]} {name} ">"'
        )

    def _content(self, schema: Schema, siblings: Iterable[Schema]) -> str:
        """Writes what an element holds for one of a schema's alternatives, and its closing tag up to the name."""
        rules, kind, namespace = self._rules, type_of(schema), self._dialect.namespace
        end = rules.markup(f"{namespace}</")
        if kind == "string":
            text = self._bare_string(schema, (each for each in siblings if type_of(each) != "string"))
            return rules.joined(rules.text_without([namespace], text), f"{namespace}</")
        if "const" in schema:
            return f"{rules.markup(self._dialect.value(schema['const']))} {end}"
        if kind is None:  # any text is read as some value
            self._allow_only(schema)
            return choice(self._content({"type": each}, ()) for each in ("string", "object"))
        if kind == "object":
            return f"{self._elements(schema)} {end}"
        if kind == "array":
            least, most = self._item_counts(schema)
            counts = f"{{{least},{most or ''}}}"
            return end if most == 0 else f"{self._element(quoted(ITEM), schema.get('items'))}{counts} {end}"
        return f"{self._json(schema)} {end}"

    def _tagged_member(self, key: str, schema: Any) -> tuple[str, str]:
        """Writes an argument in tags. The tag that opens the next one stands for a comma."""
        tags = ArgumentTags(self._dialect)
        inner, last = (self._tagged_value(tags, schema, following) for following in (tags.opening, tags.closings[0]))
        return f"{key} {inner}", f"{key} {last}"

    def _tagged_value(self, tags: ArgumentTags, schema: Any, following: str) -> str:
        """Writes an argument in tags, from the end of its key to `following`, the tag after its closing tag."""
        rules, tail = self._rules, tags.tail

        def head(is_text: bool) -> str:
            pattern, kinds = Template("".join(tags.head[1:])), (x for x in JSON_TYPES if (x == "string") == is_text)
            return choice(dict.fromkeys(rules.markup(pattern.safe_substitute(type_slots(kind))) for kind in kinds))

        def closing(rest: str) -> str:
            """Ling 3 leaves out the line break between two arguments."""
            return f"{rules.markup(rest.removesuffix(tags.line_break))} {tags.line_break and LINE_BREAK} {after}"

        after = rules.markup(following)
        if (types := types_of(schema, self._root)) and "string" not in types:
            return f"{head(False)} {self._value(schema)} {closing(tail)}"
        found = self._alternatives(schema)
        others = [each for each in found if type_of(each) not in ("string", None)]
        ways = [f"{head(False)} {self._value(each)} {closing(tail)}" for each in others]
        if not types and head(False) != head(True):  # where the tags tell a value's type, text cannot stand for all
            ways.append(f"{head(False)} {self._value(schema)} {closing(tail)}")
        for each in (each for each in found if type_of(each) in ("string", None)):
            body = self._bare_string(each, others)
            text = rules.text_without([tail.strip(), *tags.early_ends], body)
            end = words(tail)[0] if body == ANY_TEXT else tail.rstrip()  # any text may hold the line break before it
            ways.append(f"{head(True)} {rules.joined(text, end)} {closing(tail.partition(end)[2])}")
            if body == ANY_TEXT:  # a model that leaves out the closing tag would be stuck inside the value
                ways.append(f"{head(True)} {rules.joined(text, tags.line_break + following)}")
        return rules.define(choice(ways))

    def _value(self, schema: Any) -> str:
        """A value in JSON, in Gemma's variant of it, or as a literal of Python or JSON."""
        if (known := json.dumps(schema)) not in self._values:
            name = self._values[known] = self._rules.reserve()  # it may hold itself
            if self._dialect.quote or self._dialect.keywords:
                self._rules.define(choice(map(self._variant_value, self._alternatives(schema))), name)
            else:
                self._rules.define(self._json_value(schema if isinstance(schema, Mapping) else {}), name)
        return self._values[known]

    def _json_value(self, schema: Schema) -> str:
        """Writes a JSON value.

        Our rules and llguidance's cannot share a bracket, so either has all objects and arrays.
        """
        found = alternatives(schema, self._root)
        nested = [each for each in found if type_of(each) in ("object", "array", None)]
        if not (nested and all(map(_has_keys_to_order, nested))):
            return self._json(found[0] if len(found) == 1 and "$ref" in schema else schema)
        scalars = [each for each in found if type_of(each) not in ("object", "array")]
        ways = [self._object(each, self._keys) if type_of(each) == "object" else self._array(each) for each in nested]
        return choice([*ways, *([self._json({"anyOf": scalars})] if scalars else [])])

    def _variant_value(self, schema: Schema) -> str:
        """Writes a value of one type, in a notation whose strings are not JSON's."""
        rules, quote = self._rules, self._dialect.quote
        if "const" in schema and type_name(schema["const"]) in ("array", "object"):
            return rules.markup(self._dialect.value(schema["const"]))
        match type_of(schema):
            case None:
                self._allow_only(schema)
                return self._value({"type": list(JSON_TYPES)})
            case "string" if quote:
                return f"{rules.markup(quote)} {rules.text_before(quote, self._string(schema))}"
            case "string" | "boolean" | "null" if not quote:
                return choice([self._json(schema), *self._python_literals(schema)])
            case "object":
                return self._object(schema, self._keys)
            case "array":
                return self._array(schema)
        return self._json(schema)

    def _python_literals(self, schema: Schema) -> list[str]:
        """Writes Python's other ways to spell the strings, booleans or null that fit a schema."""
        if "const" in schema:
            return [quoted(repr(schema["const"]))] if '"' not in repr(schema["const"]) else []
        if type_of(schema) != "string":
            return list(map(quoted, ["True", "False"] if type_of(schema) == "boolean" else ["None"]))
        if not (restrictions := schema.keys() & RESTRICTIONS):
            return [_SINGLE_QUOTED]
        if restrictions <= set(_OF_STRINGS):  # without escapes, since the restrictions are on the text itself
            text = self._rules.text_without(["'", "\\"], self._string(schema))
            return [self._rules.terminal(f'"\'" {text} "\'"')]
        return []

    def _object(self, schema: Schema, keys: _Keys, punctuation: str = "{:}") -> str:
        blank, (opening, colon, closing) = self._blank, map(quoted, punctuation)

        def member(key: str, value: Any) -> tuple[str, str]:
            pair = self._rules.define(f"{key} {blank} {colon} {blank} {self._value(value)} {blank}")
            return f'{pair} "," {blank}', f"{pair} {closing}"

        return f"{opening} {blank} {self._members(schema, member, keys, '', closing)}"

    def _item_counts(self, schema: Schema) -> tuple[int, int | None]:
        """Reads how many items an array has at least, and at most."""
        self._allow_only(schema, *_OF_ARRAYS)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most is not None and least > most:
            raise ValueError(f"no array has at least {least} items and at most {most}")
        return least, 0 if schema.get("items") is False else most

    def _array(self, schema: Schema) -> str:
        blank, (least, most) = self._blank, self._item_counts(schema)
        if most == 0:
            return f'"[" {blank} "]"'
        item = f"{self._value(schema.get('items'))} {blank}"
        more = f'("," {blank} {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}' if most != 1 else ""
        return f'"[" {blank} ({item} {more}){"" if least else "?"} "]"'


_SLOTS = {"$id": "/[A-Za-z0-9]{9}/", **dict.fromkeys(("$number", "$index"), "/[0-9]{1,6}/")}


class Calls:
    """Writes the rules for calls of the offered functions. Notations share those of the arguments."""

    def __init__(self, rules: Rules, tool_config: ToolConfig) -> None:
        self._rules, self._tool_config = rules, tool_config
        self._arguments: dict[tuple[str, str, str, bool], str] = {}

    def after_marker(self, dialect: Dialect) -> str:
        """Writes a reply's calls without the dialect's marker, which ends whatever text comes first."""
        markup, own = self._rules.markup, self._tool_config.dialects[0]
        calls = self._any_call(dialect)
        if dialect.parallel and not self._tool_config.is_single:
            later = own if dialect == own.without_first_tag() else dialect  # models leave the tag out only once
            repeated = "" if later.opening else later.marker
            separator = LINE_BREAK if later.separator == "\n" else markup(later.separator)  # Step leaves it out
            calls += f" ({separator} {markup(repeated)} {self._any_call(later)})*"
        closing = markup(dialect.closing)
        if dialect.closing.startswith("]</"):  # models leave out the tag after a list
            closing = f'"]" ({markup(dialect.closing[1:])})?'
        return self._rules.define(
            f"{markup(dialect.opening.removeprefix(dialect.marker))} {calls} {closing} {LINE_BREAK}"
        )

    def _any_call(self, dialect: Dialect) -> str:
        pattern = dialect.call if dialect.opening else dialect.call.removeprefix(dialect.marker)
        if dialect.parameter:  # the arguments' rules take the tag that follows them
            pattern = pattern.replace("$arguments" + words(slots(pattern)[-1])[0], "$arguments")
        return self._rules.define(
            choice(" ".join(self._call(dialect, pattern, name)) for name in self._tool_config.functions)
        )

    def _call(self, dialect: Dialect, pattern: str, name: str) -> Iterator[str]:
        markup = self._rules.markup
        written = json.dumps(name, ensure_ascii=False)[1:-1] if dialect.is_object else name
        for index, part in enumerate(slots(pattern.replace("$name", "\0"))):
            if index % 2:
                yield _SLOTS.get(part) or self._arguments_of(dialect, name)
            elif part.startswith('{"name":'):  # in the terminals of any JSON, so that the answer may be JSON instead
                yield from map(markup, ("{", '"name"', ":", part.removeprefix('{"name":').replace("\0", written)))
            else:
                yield markup(part.replace("\0", written))

    def _arguments_of(self, dialect: Dialect, name: str) -> str:
        if (
            key := (name, dialect.parameter, dialect.namespace + dialect.quote, dialect.keywords)
        ) not in self._arguments:
            arguments = Arguments(self._rules, dialect, self._tool_config.functions[name])
            self._arguments[key] = self._rules.define(arguments.expression())
        return self._arguments[key]
