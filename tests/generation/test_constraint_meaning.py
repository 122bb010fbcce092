"""Constraints allow what their writers meant: arguments in any order, and no keys but a schema's own."""

import itertools
import json
import re

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from support.constraints import table_of
from support.dialects import byte_tokenizer, calls_in, read_reply
from support.tiny import TEMPLATE

from hybridload import HybridLoadError
from hybridload.constraints.gbnf import gbnf_to_lark
from hybridload.constraints.reply_grammar import constraint_for
from hybridload.text.dialects import DIALECTS, HERMES, ToolCall
from hybridload.text.reply_text import Opening
from hybridload.text.tools import Tool, ToolConfig

NUMBER, TEXT = {"type": "integer"}, {"type": "string"}
QWEN = DIALECTS["Qwen3-Coder"]
NOTATIONS = ["Hermes", "Llama 3", "Mistral", "Qwen3-Coder", "GLM-4.7", "DeepSeek-V4", "MiniMax-M2", "Gemma 4"]
NOTATIONS += ["MiniMax-M3", "MiMo-V2", "MiMo-V2.6"]


def having(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


READ = having(
    ["path"], path=TEXT, offset=NUMBER, limit=NUMBER, spans={"type": "array", "items": having(a=TEXT, b=TEXT)}
)


def allows(text, tool_config=None, opening=None, **output):
    tokenizer = byte_tokenizer(TEMPLATE)
    constraint = constraint_for(
        table_of(tokenizer), next(iter(output.items()), None), tool_config, opening, ends_late=False
    )
    for token in tokenizer.encode(f"{text}</s>"):
        if not np.unpackbits(constraint.allowed(lambda token=token: token), bitorder="little")[token]:
            return False
        constraint.advance(token)
    return True


def strict(dialect, parameters=READ, name="read", **more):
    return ToolConfig({name: Tool(parameters, is_strict=True)}, dialect=dialect, **more)


def written(dialect, arguments, name="read"):
    return dialect.written([ToolCall("", name, arguments)])


@pytest.mark.parametrize("name", NOTATIONS)
def test_arguments_come_in_any_order_and_each_once(name):
    dialect = DIALECTS[name]
    tool_config = strict(dialect, is_required=True)
    backwards = {"spans": [{"b": "x", "a": "y"}], "limit": 2, "offset": 1, "path": "a"}
    assert allows(written(dialect, backwards), tool_config)
    assert allows(written(dialect, {"path": "a"}), tool_config)
    assert not allows(written(dialect, {"limit": 2}), tool_config)
    assert not allows(written(dialect, {"path": "a", "other": 2}), tool_config)
    assert not allows(written(dialect, {"limit": 2, "offset": 1, "path": "a"}).replace("offset", "limit"), tool_config)


@pytest.mark.parametrize("dialect", [HERMES, QWEN])
def test_further_arguments_come_where_the_schema_allows_them(dialect):
    tool_config = strict(
        dialect, having(["path"], path=TEXT, flag={"type": "boolean"}) | {"additionalProperties": NUMBER}
    )
    assert allows(written(dialect, {"x": 1, "path": "a", "paths": 2}), tool_config)
    assert not allows(written(dialect, {"path": "a", "flag": 1}), tool_config)
    assert not allows(written(dialect, {"x": 1}), tool_config)


@pytest.mark.parametrize("required", [1, 66])
def test_a_function_may_have_more_arguments_than_a_rule_has_bits(required):
    keys = [f"k{number}" for number in range(70)]
    tool_config = strict(HERMES, having(keys[:required], **dict.fromkeys(keys, NUMBER)))
    assert allows(written(HERMES, dict.fromkeys([*keys[:required], "k69", "k67"], 1)), tool_config)
    assert not allows(written(HERMES, dict.fromkeys([*keys[: required - 1], "k69"], 1)), tool_config)


@pytest.mark.parametrize("name", ["Hermes", "Qwen3-Coder", "Gemma 4"])
def test_odd_names_and_keys_are_forced_and_read_back(name):
    dialect, arguments = DIALECTS[name], {"xml:lang": "a"}
    tool_config = strict(dialect, having(arguments, **{"xml:lang": TEXT}), "files:read all", is_required=True)
    reply = written(dialect, arguments, "files:read all").replace("{xml:lang", '{"xml:lang"')
    assert allows(reply, tool_config)
    assert calls_in(read_reply(byte_tokenizer(TEMPLATE), tool_config, reply)) == [("files:read all", arguments)]


@pytest.mark.parametrize(
    "slip",
    [
        lambda call: f"Hm.</think>{call.removeprefix('<tool_call>')}",
        lambda call: "Hm.</think>" + call.replace("a\n</parameter>", "a"),
        lambda call: f"Hm.\n{call}",
    ],
    ids=["first tag", "closing tag", "end of thinking"],
)
def test_a_strict_call_may_have_the_known_slips_and_still_has_to_fit(slip):
    tool_config, opening, arguments = strict(QWEN), Opening("</think>"), {"path": "a", "limit": 2}
    assert allows(reply := slip(written(QWEN, arguments)), tool_config, opening)
    assert calls_in(read_reply(byte_tokenizer(TEMPLATE), tool_config, reply, "<think>")) == [("read", arguments)]
    assert not allows(slip(written(QWEN, arguments | {"limit": "many"})), tool_config, opening)


def test_no_text_is_allowed_that_would_be_read_as_a_value_that_does_not_fit():
    tool_config = strict(QWEN, having(value={"anyOf": [TEXT, {"const": True}, NUMBER | {"minimum": 100}]}))
    allowed = [
        text for text in ("true", "false", "7", "100", "seven") if allows(written(QWEN, {"value": text}), tool_config)
    ]
    assert allowed == ["true", "100", "seven"]


BASE = {"$defs": {"base": having(a=NUMBER)}}


@pytest.mark.parametrize(
    ("schema", "fits"),
    [
        (having(a=NUMBER), {"a": 1}),
        (having(["b"], a=NUMBER), {"a": 1, "b": 2}),
        ({"$ref": "#/$defs/base", **BASE}, {"a": 1}),
        ({"allOf": [{"$ref": "#/$defs/base"}, having(b=NUMBER)], **BASE}, {"a": 1, "b": 2}),
        (having(a=NUMBER) | {"anyOf": [having(["b"], b=NUMBER), having(["c"], c=NUMBER)]}, {"a": 1, "c": 2}),
        ({"oneOf": [having(["a"], a=NUMBER), having(["b"], b=NUMBER)]}, {"b": 2}),
        ({"name": "answer", "strict": True, "schema": having(a=NUMBER)}, {"a": 1}),
        ({"type": "json_schema", "json_schema": {"name": "answer", "schema": having(a=NUMBER)}}, {"a": 1}),
    ],
)
def test_an_object_that_lists_its_properties_gets_no_others(schema, fits):
    before = json.dumps(schema)
    assert allows(json.dumps(fits), schema=schema)
    assert not allows(json.dumps(fits | {"z": 0}), schema=schema)
    assert json.dumps(schema) == before


@pytest.mark.parametrize(
    ("schema", "fits"),
    [
        (having(a=NUMBER) | {"additionalProperties": True}, {"a": 1, "z": 0}),
        (having(a=having()), {"a": {"z": 0}}),
        (having(a={"const": {"properties": {"z": 0}}}), {"a": {"properties": {"z": 0}}}),
        ({"type": "object", "propertyNames": TEXT, "additionalProperties": NUMBER}, {"z": 0}),
        ({"type": "array", "uniqueItems": False}, [1, 1]),
    ],
)
def test_what_a_schema_leaves_open_stays_open(schema, fits):
    jsonschema.validate(fits, schema)
    assert allows(json.dumps(fits), schema=schema)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"name": "string", "age": "int"}, "no keyword"),
        ({"oneOf": [having(["a"], a=NUMBER), having(b=NUMBER)]}, "oneOf"),
    ],
)
def test_a_schema_that_would_let_a_wrong_answer_through_is_refused(schema, cause):
    with pytest.raises(HybridLoadError, match=cause):
        allows("{}", schema=schema)


def test_a_constraint_goes_on_from_a_continued_answer_that_fits_it():
    schema = having(["a"], a=NUMBER)
    assert allows(" 1}", None, Opening(answer='{"a":'), schema=schema)
    assert allows('{"a": 1}', None, Opening(answer="Here: "), schema=schema)


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= "a" root | "b"', "a*b"),
        ('root ::= "a" ("b" root)?', "a(ba)*"),
        ('root ::= ("a" root?) | "b" "b"', "a+|a*bb"),
        ('root ::= "a" other | "b"\nother ::= "b" root | "a" other |', "(a+b)*(b|a+)"),
        ('root ::= list "b" list | "c" root "c"\nlist ::= "a" rest\nrest ::= | "a" list', "a(aa)*ba(aa)*"),
    ],
)
def test_right_recursion_keeps_its_language_and_needs_no_more_items_as_the_reply_grows(grammar, pattern):
    matcher = LLMatcher(
        LLTokenizer("byte"), gbnf_to_lark(grammar), log_level=0, limits=LLParserLimits(max_items_in_row=40)
    )

    def fits(text):
        copy = matcher.deep_copy()
        return all(map(copy.consume_token, text.encode())) and copy.is_accepting()

    short = ["".join(letters) for length in range(8) for letters in itertools.product("ab", repeat=length)]
    for text in [*short, "a" * 301 + "b", "ab" * 300 + "a", "a" * 301 + "ba"]:
        assert fits(text) == bool(re.fullmatch(pattern, text)), text
