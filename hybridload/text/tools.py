"""The tools that a request offers: what their JSON schemas allow, and which of them a reply may or must call."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hybridload.errors import OptionError, listed
from hybridload.text.dialects import Dialect, enforceable_beside, readable_beside

Schema = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]]
ToolChoice = str | Mapping[str, Any] | None  # a mode, a function's name, or one of OpenAI's objects

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MOST_STEPS, _MOST_ALTERNATIVES = 256, 10_000  # references can go round in a circle, and multiply on the way


def type_name(value: Any) -> str:
    """Gives JSON Schema's name for a value's type."""
    return _TYPES.get(type(value), "null")


def target_of(reference: Any, root: Schema) -> Any:
    """Resolves a $ref within the same schema, or gives None."""
    first, *path = str(reference).split("/")
    found: Any = root if first == "#" else None
    for step in path:
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, Mapping) else None
    return found


def _unfolded(schema: Schema, root: Schema) -> list[Schema] | None:
    """What one of its references or choices stands for, if it has any."""
    keyword = next((each for each in ("$ref", "anyOf", "enum", "type") if _is_choice(schema, each)), None)
    if keyword is None:
        return None
    given, rest = schema[keyword], {key: value for key, value in schema.items() if key != keyword}
    if keyword == "enum":
        return [rest | {"const": each} for each in given]
    if keyword == "type":
        return [rest | {"type": each} for each in given]
    parts = [target_of(given, root)] if keyword == "$ref" else given
    if all(isinstance(part, Mapping) and _agree(part, rest) for part in parts):
        return [{**part, **rest} for part in parts]
    return None


def _is_choice(schema: Schema, keyword: str) -> bool:
    return keyword in schema and (keyword == "$ref" or isinstance(schema[keyword], list))


def _agree(one: Schema, other: Schema) -> bool:
    return all(one[key] == other[key] for key in one.keys() & other.keys() - {"title", "description", "default"})


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Unfolds a schema into a choice among several, each with one type or one value as far as that can be had."""
    pending, found = [schema if isinstance(schema, Mapping) else {}], list[Schema]()
    for _ in range(_MOST_STEPS):
        if not pending or len(found) + len(pending) > _MOST_ALTERNATIVES:
            break
        if (parts := _unfolded(current := pending.pop(0), root)) is None:
            found.append(current)
        else:
            found += [part for part in parts if "const" in part]
            pending += [part for part in parts if "const" not in part]
    return found + pending


def type_of(alternative: Schema) -> str | None:
    """Gives the type of one of a schema's `alternatives`, if it states one."""
    if "const" in alternative:
        return type_name(alternative["const"])
    return kind if isinstance(kind := alternative.get("type"), str) else None


def types_of(schema: Any, root: Schema) -> set[str]:
    """Gives all the types that a schema allows, or none if it does not say."""
    found = alternatives(schema, root)
    nested = [part for each in found for key in ("oneOf", "allOf") if _is_choice(each, key) for part in each[key]]
    found += alternatives({"anyOf": [part for part in nested if isinstance(part, Mapping)]}, root)
    types = {kind for each in found if (kind := type_of(each))}
    return types | {"integer"} if "number" in types else types


def declared_arguments(parameters: Schema, root: Schema | None = None) -> dict[str, Schema]:
    """The schema of each argument that a function's parameters name, or of each member of an object within `root`."""
    schemas: dict[str, list[Schema]] = {}
    for each in alternatives(parameters, root or parameters):
        for key, schema in properties.items() if isinstance(properties := each.get("properties"), Mapping) else ():
            schemas.setdefault(key, []).append(schema if isinstance(schema, Mapping) else {})
    return {key: {"anyOf": own} for key, own in schemas.items() if isinstance(key, str)}


def other_arguments(parameters: Schema, root: Schema | None = None) -> Schema:
    """The schema of any argument or member that `declared_arguments` does not have."""
    further = (each.get("additionalProperties") for each in alternatives(parameters, root or parameters))
    return {"anyOf": [each for each in further if isinstance(each, Mapping)]}


@dataclass(frozen=True)
class Tool:
    """A function's JSON schema, and whether calls must be constrained to it."""

    parameters: Schema
    is_strict: bool


@dataclass(frozen=True)
class ToolConfig:
    """The functions that one reply may call, and whether it has to."""

    functions: Mapping[str, Tool]
    is_required: bool = False
    is_single: bool = False  # the reply ends after its first call
    forbids_others: bool = False  # the prompt has further functions, which this reply must not call
    dialect: Dialect | None = None  # if the model's own is known

    @property
    def is_enforced(self) -> bool:
        """Whether the reply is generated under a grammar."""
        return self.is_required or self.forbids_others or any(each.is_strict for each in self.functions.values())

    @property
    def dialects(self) -> list[Dialect]:
        """The dialects in which the reply may call."""
        return (enforceable_beside if self.is_enforced else readable_beside)(self.dialect)


def late_tool_text(tool: Mapping[str, Any]) -> str:
    """How a message describes a tool that it loads."""
    return json.dumps(tool, ensure_ascii=False)


def _functions(tools: Any) -> dict[str, Tool]:
    """Checks the tools, and gives the functions by name.

    Any other, such as a built-in one, is only for the template.
    """
    example = "{'type': 'function', 'function': {'name': ..., 'parameters': ...}}"
    if isinstance(tools, str | Mapping) or not isinstance(tools, Sequence):
        raise OptionError(f"`tools` should be a list of objects like {example}.", option="tools")
    functions = {}
    for tool in tools:
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(
            function.get("name", "" if function is tool else None), str
        ):
            raise OptionError(f"`tools` has {tool!r:.80}, which is not like {example}.", option="tools")
        if name := function.get("name"):
            parameters = function.get("parameters")
            functions[name] = Tool(parameters if isinstance(parameters, Mapping) else {}, bool(function.get("strict")))
    return functions


def tool_config_of(tools: Tools | None, choice: ToolChoice, single_call: bool) -> ToolConfig | None:
    """Reads a request's `tools` and `tool_choice`. Gives None if there are no tools.

    The choice acts only on decoding. The prompt has all the tools whatever it is, so it stays cached.
    """
    functions = offered = _functions(tools or ())
    match choice:
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            if unknown := _functions(allowed).keys() - offered.keys():
                problem = f"`tool_choice` names {min(unknown)!r:.80}, which is not among the tools."
                raise OptionError(problem, option="tool_choice")
            functions, choice = {name: offered[name] for name in _functions(allowed)}, mode
        case "none":
            functions, choice = {}, "auto"
    if choice in (None, "auto") and not tools:
        return None
    if choice in (None, "auto") or (choice == "required" and functions):
        return ToolConfig(functions, choice == "required", single_call, forbids_others=len(functions) < len(offered))
    match choice:
        case str(name) | {"function": {"name": str(name)}} if name in functions:
            return ToolConfig({name: functions[name]}, is_required=True, is_single=True)
    known = f"auto, none, required, or one of {listed(functions)}" if functions else "auto or none without `tools`"
    raise OptionError(f"`tool_choice` is {choice!r:.80}, and should be {known}.", option="tool_choice")
