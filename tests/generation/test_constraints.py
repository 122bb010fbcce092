"""Replies held to schemas, regexes, grammars and tool calls. Others judge them: jsonschema, pydantic and re."""

import json
import re
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from support.constraints import QUESTION, Walk, best_allowed, table_of
from support.dialects import (
    TEMPLATES,
    byte_tokenizer,
    calls_in,
    content_of,
    read_reply,
    real_tokenizer,
    tool,
    written_by_template,
)
from support.drafting import fix_draft_length
from support.tiny import TEMPLATE

import hybridload
from hybridload import HybridLoadError
from hybridload.constraints.reply_grammar import constraint_for
from hybridload.text.reply_text import ReplyText

SHORT = {"type": "string", "maxLength": 3}
PLACE = {
    "type": "object",
    "properties": {
        "at": {"type": "array", "items": {"$ref": "#/$defs/digit"}, "minItems": 1, "maxItems": 2},
        "name": SHORT,
    },
    "required": ["at"],
    "additionalProperties": False,
}
PROPERTIES = {
    "code": {"type": "string", "pattern": r"^\d{2}$"},
    "days": {"$ref": "#/$defs/digit", "type": "integer"},
    "hourly": {"type": "boolean"},
    "note": {"type": ["string", "null"]},
    "place": PLACE,
    "unit": {"type": "string", "enum": ["C", "Celsius"]},
}
TOOLS = [tool("get", {}, strict=True), tool("get_rain", PROPERTIES, ["code", "place"], strict=True)]
TOOLS[1]["function"]["parameters"]["$defs"] = {"digit": {"type": "integer", "minimum": 0, "maximum": 9}}
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
ARGUMENTS = {"code": "07", "days": 3, "note": "a <b>\n", "place": {"at": [1, 2], "name": "Ulm"}, "unit": "C"}
# One for each notation.
NOTATIONS = [name for name in TEMPLATES if not re.search("Nous|Qwen2.5|Qwen3.5|Nemotron-3|3.3|granite", name)]


class Weather(pydantic.BaseModel, extra="forbid"):
    sky: Literal["clear", "grey"]
    days: list[pydantic.conint(ge=1, le=7)] = pydantic.Field(max_length=2)


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize("with_controls", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_forced_call_is_read_back_and_fits_its_schema(llama_cpp_source, name, with_controls):
    tokenizer = real_tokenizer(llama_cpp_source, name, with_controls)
    for seed, choice in enumerate(["required", "get_rain", "get_rain"]):
        pieces = Walk(tokenizer, TOOLS, choice).at_random(seed)
        assert calls_in(pieces) and not content_of(pieces)
        assert choice == "required" or [called for called, _ in calls_in(pieces)] == [choice]
        for called, arguments in calls_in(pieces):
            jsonschema.validate(arguments, SCHEMAS[called])


@pytest.mark.parametrize("name", [name for name in NOTATIONS if "gpt-oss" not in name])
@pytest.mark.parametrize("with_controls", [pytest.param(False, marks=pytest.mark.slow), True])
def test_strict_tools_allow_text_and_what_the_template_writes_and_no_wrong_call(llama_cpp_source, name, with_controls):
    tokenizer, is_llama = real_tokenizer(llama_cpp_source, name, with_controls), "Llama" in name

    def allows(calls, before="", choice=None):
        walk = Walk(tokenizer, TOOLS, choice)
        written = written_by_template(tokenizer, TEMPLATES[name], QUESTION, TOOLS, calls).strip() if calls else ""
        return walk.allows(f"{walk.closing}{before}{written}</s>")

    calls = [("get_rain", ARGUMENTS), ("get", {})][: 1 if is_llama else 2]
    assert allows(calls, choice="required")
    assert allows(calls, before="" if is_llama else "I will <look>.\n")
    assert allows([], before="No <tool> is needed.")
    assert not allows([], before="No.", choice="required")
    assert not allows([("get_rain", ARGUMENTS | {"days": 10})])
    assert not allows([("get_rain", {"code": "07"})])


def test_granite_may_slip_into_hermes_notation_and_is_still_held_to_the_schema(llama_cpp_source):
    tokenizer = real_tokenizer(llama_cpp_source, "ibm-granite-granite-3.3-2B-Instruct", with_controls=True)
    for marker in ("<|tool_call|>", "<tool_call>"):
        walk, reply = Walk(tokenizer, TOOLS), marker + '[{"name": "get", "arguments": {}}]'
        assert walk.allows(f"{reply}</s>")
        assert calls_in(read_reply(tokenizer, walk.tool_config, reply)) == [("get", {})]
        assert not Walk(tokenizer, TOOLS).allows(reply.replace("get", "get_rain"))


def test_gpt_oss_thinks_and_then_answers_or_calls_in_its_channels(llama_cpp_source):
    tokenizer = real_tokenizer(llama_cpp_source, "openai-gpt-oss-120b", with_controls=True)
    thinking = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    call = "<|channel|>commentary to=functions.get <|constrain|>json<|message|>{}<|call|>"
    answer = "<|channel|>final<|message|>yes<|return|>"
    assert Walk(tokenizer, regex="yes").allows(thinking + answer)
    assert not Walk(tokenizer, regex="no").allows(thinking + answer)
    assert all(Walk(tokenizer, TOOLS).allows(reply) for reply in (thinking + call, call, thinking + answer))
    assert not Walk(tokenizer, TOOLS, "required").allows(thinking + answer)


@pytest.mark.parametrize("with_controls", [False, True])
@pytest.mark.parametrize(
    ("name", "thinking", "is_allowed"),
    [
        ("Qwen-Qwen3-0.6B", "<think>\nno </b>\n</think>\n\n", True),
        ("Qwen-Qwen3-0.6B", "", True),
        ("Qwen-Qwen3-0.6B", "<think>a</think>b</think>", False),
        ("Qwen3.5-4B", "Hm.\n</think>\n\n", True),
        ("Qwen3.5-4B", "", False),
        ("GLM-4.6", "\n<think>Hm.</think>\n", True),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hm.[/THINK]", True),
        ("deepseek-ai-DeepSeek-V3.1", "<think>Hm.</think>", False),
        ("Qwen-Qwen2.5-7B-Instruct", "<think>Hm.</think>", False),
    ],
)
def test_the_constraint_starts_after_the_thinking(llama_cpp_source, name, thinking, is_allowed, with_controls):
    assert (
        Walk(real_tokenizer(llama_cpp_source, name, with_controls), regex="yes").allows(f"{thinking}yes</s>")
        == is_allowed
    )


@pytest.mark.parametrize("name", ["meta-llama-Llama-3.1-8B-Instruct", "Qwen3-Coder"])
def test_with_tools_and_a_schema_the_reply_is_a_call_or_fits(llama_cpp_source, name):
    tokenizer = real_tokenizer(llama_cpp_source, name, with_controls=True)
    call = written_by_template(tokenizer, TEMPLATES[name], QUESTION, TOOLS, [("get", {})])
    for reply, is_allowed in [(call, True), ('{"sky": "grey", "days": []}', True), ("{}", False), ("No.", False)]:
        assert Walk(tokenizer, TOOLS, schema=Weather).allows(f"{reply}</s>") == is_allowed


@pytest.mark.parametrize("name", ["Qwen-Qwen2.5-7B-Instruct", "Qwen3-Coder", "google-gemma-4-31B-it"])
@pytest.mark.parametrize("schema", [{"type": "array", "uniqueItems": True}, {"type": "string", "pattern": "(?=a)a"}])
def test_only_a_strict_tool_is_refused_for_its_schema(llama_cpp_source, name, schema):
    tokenizer = real_tokenizer(llama_cpp_source, name, with_controls=True)
    with pytest.raises(HybridLoadError, match=r"'odd' in `tools` cannot be enforced.*(uniqueItems|look-around)"):
        Walk(tokenizer, [*TOOLS, tool("odd", {"value": schema}, strict=True)])
    loose = [tool("odd", {"value": schema})]
    call = written_by_template(
        tokenizer, TEMPLATES[name], QUESTION, loose, [("odd", {"value": [1] if "uniqueItems" in schema else "a"})]
    )
    assert Walk(tokenizer, loose, "odd").allows(f"{call}</s>")


@pytest.mark.parametrize("parameters", [{"type": "array"}, {"required": ["a"], "additionalProperties": False}])
def test_parameters_that_no_call_can_fit_are_refused(llama_cpp_source, parameters):
    tools = [{"type": "function", "function": {"name": "odd", "parameters": parameters, "strict": True}}]
    with pytest.raises(HybridLoadError, match="'odd' in `tools` cannot be enforced"):
        Walk(real_tokenizer(llama_cpp_source, "Qwen3-Coder", with_controls=True), tools)


@pytest.mark.parametrize(
    ("output", "fits", "does_not"),
    [
        ({"schema": {"type": "object"}}, '{\n  "a": [1, 2]\n}', "{" + " " * 40 + "}"),
        ({"schema": {"type": "object"}}, "{ }", "{\n\n\n}"),
        ({"schema": {}}, "null", "nul"),
        ({"regex": r"\d+/\w"}, "12/a", "١/a"),
        ({"grammar": 'start: "(" start ")" | NAME\nNAME: /[a-z]+/'}, "((ab))", "((ab)"),
        ({"grammar": 'root ::= word "s"  # plural\nword ::= [a-z]+'}, "cats", "cat"),
        ({"grammar": r'root ::= .{2} "\x41\u00e9\"#" [^\]/a-c-]'}, '\n\nAé"#d', '\n\nAé"#-'),
        ({"grammar": 'root ::= start\n  | "b"\nstart ::= "(" ws root ")"\nws ::= | " "'}, "( (b))", "(  b)"),
        ({"grammar": 'root ::= "a" "bd" | "abc" | "(" root ")"'}, "(abd)", "(ab)"),
    ],
)
def test_what_each_kind_of_constraint_allows(output, fits, does_not):
    assert Walk(byte_tokenizer(TEMPLATE), **output).allows(f"{fits}</s>")
    assert not Walk(byte_tokenizer(TEMPLATE), **output).allows(f"{does_not}</s>")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("json", '{"a": [1.5e3, "\\n", {}],\n  "b": null}'),
        ("arithmetic", "a1 +(2*b)= 7\n"),
        ("c", "int f(int x){return x;}"),
        ("chess", "1. e4 e5\n2. Nf3 O-O\n"),
        ("japanese", "こんにちは 世界"),
        ("list", "- one\n- two\n"),
    ],
)
def test_llama_cpps_own_grammars(llama_cpp_source, name, text):
    grammar = (llama_cpp_source / f"grammars/{name}.gbnf").read_text(encoding="utf-8")
    assert Walk(byte_tokenizer(TEMPLATE), grammar=grammar).allows(f"{text}</s>")
    assert not Walk(byte_tokenizer(TEMPLATE), grammar=grammar).allows(f"{text}~</s>")


@pytest.fixture(scope="module")
def model(tiny):
    with hybridload.load(tiny(max_position_embeddings=2048).folder, threads=1) as model:
        yield model


@pytest.mark.parametrize("temperature", [0, 50])
def test_every_way_to_generate_takes_a_constraint(model, temperature):
    options = {"temperature": temperature, "seed": 1}
    for reply in [
        *model.chat_many([[QUESTION]] * 2, schema=Weather, **options),
        model.chat([QUESTION], schema=Weather, **options),
    ]:
        assert Weather.model_validate_json(reply.text) and reply.stop_reason == "eos"
    for reply in model.generate_many(["a", "b"], regex=" é[0-9]{3}", **options):
        assert re.fullmatch(" é[0-9]{3}", reply.text)
    assert "".join(piece.text for piece in model.stream("a", grammar='root ::= "yes" | "no"', **options)) in (
        "yes",
        "no",
    )
    assert model.generate("a", regex="a{1,9}", ignore_eos=True, logit_bias={2: 100}, **options).text == "a" * 9


def test_the_loop_of_a_forced_call(model):
    tools = [tool("get_rain", {"place": SHORT}, ["place"])]
    with model.stream([QUESTION], tools=tools, tool_choice="get_rain", temperature=5, seed=0) as stream:
        pieces = list(stream)
    (call,) = stream.reply.tool_calls
    jsonschema.validate(call.arguments, tools[0]["function"]["parameters"])
    assert calls_in(pieces) == [("get_rain", call.arguments)]
    assert stream.reply.text.strip().startswith("<tool_call>") and not stream.reply.content
    result = {"role": "tool", "tool_call_id": call.id, "content": "wet"}
    messages = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
    prompt = model.tokenizer.decode(model._engine.chat_prompt(messages, tools=tools))
    assert f'"arguments": {json.dumps(call.arguments, ensure_ascii=False)}' in prompt
    assert model.chat(messages, tools=tools, tool_choice="none", max_new_tokens=4).tool_calls == []


def test_sentencepiece_keeps_a_first_space_that_the_constraint_asks_for(llama_cpp_source):
    tokenizer = hybridload.load_tokenizer(llama_cpp_source / "models/ggml-vocab-llama-spm.gguf")
    constraint = constraint_for(table_of(tokenizer), ("regex", " [a-z]{2}🦙"), None, None, ends_late=False)
    text, random, written = (
        ReplyText(tokenizer, [1], (), split_thinking=False, keeps_space=True),
        np.random.default_rng(0),
        "",
    )
    while not written.endswith("🦙"):
        token = best_allowed(constraint, random.random(tokenizer.size, np.float32))
        assert token not in tokenizer.end_ids
        written += text.feed(token).text
    assert re.fullmatch(" [a-z]{2}🦙", written)


def test_a_draft_changes_no_constrained_reply(tiny, model, monkeypatch):
    options = {"regex": "(ab|cd){30}", "temperature": 0}
    fix_draft_length(monkeypatch, 4)
    with hybridload.load(tiny(max_position_embeddings=2048).folder, draft="ngram", threads=1) as drafted:
        reply = drafted.generate("abcd" * 8, **options)
    assert reply.token_ids == model.generate("abcd" * 8, **options).token_ids
    assert reply.stats.accepted_tokens and re.fullmatch(options["regex"], reply.text)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"schema": {"type": "string", "format": "postcode"}}, "postcode"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"schema": {"$ref": "#"}}, "no text fits"),
        ({"schema": {"const": {1}}}, "JSON"),
        ({"schema": int}, "pydantic"),
        ({"schema": "{"}, "line 1"),
        ({"regex": "(a"}, "unclosed"),
        ({"regex": 3}, "text"),
        ({"grammar": "start: other"}, "other"),
        ({"grammar": "root ::= other"}, "other"),
        ({"grammar": 'root ::= "a\n'}, "line 1"),
        ({"schema": {}, "regex": "a"}, "not both"),
    ],
)
def test_what_cannot_be_enforced_is_refused_before_the_first_token(model, options, cause):
    *_, option = options
    with pytest.raises(HybridLoadError, match=f"`{option}`.*{cause}") as refusal:
        model.stream("a", **options)
    assert refusal.value.option == option


def test_having_no_token_left_is_not_blamed_on_the_weights(model):
    with pytest.raises(HybridLoadError, match="No token is allowed next by `logit_bias` and `regex`"):
        model.generate("a", regex="ab", logit_bias=dict.fromkeys(model.tokenizer.encode("b", False), -np.inf))


def test_the_chat_takes_a_schema_from_a_file(tiny, cli, tmp_path):
    (tmp_path / "schema.json").write_text('{"enum": ["Köln", "Bonn"]}', encoding="utf-16")
    answer = cli("chat", tiny().gguf, "-p", "Hi", "--schema", tmp_path / "schema.json").stdout
    assert json.loads(answer) in ("Köln", "Bonn")


def test_llguidance_is_imported_only_for_a_constraint(tiny, python):
    program = (
        "import sys, hybridload; hybridload.load(sys.argv[1]).generate('a', max_new_tokens=1); print(*sys.modules)"
    )
    modules = python("-c", program, tiny().gguf).stdout.split()
    assert "hybridload" in modules and "llguidance" not in modules
