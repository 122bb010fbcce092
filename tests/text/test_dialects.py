"""Tool calls in each family's notation: reading them from replies, and giving them back to templates."""

import json

import pytest
from support.dialects import (
    TEMPLATES,
    byte_tokenizer,
    calls_in,
    chat_of,
    content_of,
    read_reply,
    real_tokenizer,
    tool,
    written_by_template,
)
from support.tiny import TEMPLATE

from hybridload import HybridLoadError
from hybridload.text.prompt import prepared_chat
from hybridload.text.reply_text import Piece
from hybridload.text.tool_calls import CallReader, whole_calls

QUESTION = {"role": "user", "content": "Will it rain?"}
PROPERTIES = {
    "postcode": {"type": "string"},
    "note": {"type": "string"},
    "days": {"type": "integer"},
    "hourly": {"type": "boolean"},
    "place": {"type": "object"},
}
TOOLS = [tool("forecast", PROPERTIES, ["postcode"]), tool("get-time", {})]
ARGUMENTS = {
    "postcode": "12345",
    "note": ' Köln 🦙 "a" \\n <b>\n\tx = {1: [2]}\n',
    "days": 3,
    "hourly": True,
    "place": {"at": [1.5, -2], "near": {"name": "Bonn"}, "tags": []},
}
CALLS = [("forecast", ARGUMENTS), ("get-time", {})]
every_template = pytest.mark.parametrize("name", TEMPLATES)


def calls_for(name):
    if "LFM2" in name:  # its template does not escape a backslash, so that would be read as Python reads it
        return [("forecast", ARGUMENTS | {"note": ARGUMENTS["note"].replace("\\", "")}), CALLS[1]]
    if name == "MiniMax-M3":  # an empty element is an empty list only if the schema says so
        return [("forecast", ARGUMENTS | {"place": ARGUMENTS["place"] | {"tags": ["a"]}}), CALLS[1]]
    return CALLS[:1] if ("Llama-3" in name and "Hermes" not in name) or "gpt-oss" in name else CALLS


@every_template
@pytest.mark.parametrize("with_controls", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_call_that_a_real_template_wrote_is_read_back(llama_cpp_source, name, with_controls):
    tokenizer = real_tokenizer(llama_cpp_source, name, with_controls)
    reply = written_by_template(tokenizer, TEMPLATES[name], QUESTION, TOOLS, calls_for(name))
    pieces = read_reply(tokenizer, chat_of(tokenizer, [QUESTION], TOOLS).tool_config, reply)
    assert (calls_in(pieces), content_of(pieces)) == (calls_for(name), "")
    first, *later = (call for piece in pieces for call in piece.calls if call.index == 0)
    assert first.id and not any(call.id or call.name for call in later)
    assert "K" in [call.arguments for call in later]  # a string is passed on letter by letter
    without_tools = read_reply(tokenizer, None, reply)
    assert "".join(piece.text for piece in pieces) == "".join(piece.text for piece in without_tools)


@every_template
def test_where_the_template_gives_no_hint_the_reply_tells_its_notation(llama_cpp_source, name):
    tokenizer = real_tokenizer(llama_cpp_source, name, with_controls=True)
    reply = written_by_template(tokenizer, TEMPLATES[name], QUESTION, TOOLS, calls_for(name))
    tokenizer = tokenizer.with_template(TEMPLATE)
    assert calls_in(read_reply(tokenizer, chat_of(tokenizer, [QUESTION], TOOLS).tool_config, reply)) == calls_for(name)


@every_template
def test_a_call_that_is_cut_off_is_never_whole_with_arguments_missing(llama_cpp_source, name):
    tokenizer, call = (
        real_tokenizer(llama_cpp_source, name, with_controls=True),
        ("forecast", {"postcode": "1", "days": 30}),
    )
    tool_config = chat_of(tokenizer, [QUESTION], TOOLS).tool_config
    ids = tokenizer.encode(written_by_template(tokenizer, TEMPLATES[name], QUESTION, TOOLS, [call]))
    for length in range(0, len(ids), 3):
        pieces = read_reply(tokenizer, tool_config, ids[:length])
        text = "".join(piece.text for piece in pieces)
        assert calls_in(pieces) == [call] or (calls_in(pieces), content_of(pieces)) == ([], text)


def loop(**fields):
    """As a client sends it: long ids, arguments as text, no content, and the results in another order."""
    calls = [
        {"id": f"call_{index:024}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for index, (name, arguments) in enumerate([("forecast", {"postcode": "53111"}), ("get-time", {})])
    ]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": text} for call, text in zip(calls, ["wet!", "noon!"])
    ]
    return [QUESTION, {"role": "assistant", "content": None, "tool_calls": calls, **fields}, *reversed(results)]


def prompt_of(tokenizer, messages, tools=TOOLS):
    return tokenizer.decode(chat_of(tokenizer, messages, tools).prompt)


@pytest.mark.parametrize(
    "name",
    [
        *TEMPLATES,
        *("Kimi-K2-Instruct", "Kimi-K2-Thinking", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "google-gemma-2-2b-it"),
        *("ibm-granite-granite-3.3-2B-Instruct", "HuggingFaceTB-SmolLM3-3B", "LFM2-8B-A1B", "LFM2.5-Instruct"),
    ],
)
def test_tools_calls_and_results_all_reach_the_prompt(llama_cpp_source, name):
    prompt = prompt_of(real_tokenizer(llama_cpp_source, name, with_controls=True), loop())
    assert "hourly" in prompt
    assert prompt.count("53111") == 1
    assert prompt.index("53111") < prompt.index("wet!") < prompt.index("noon!")
    assert "get-time" in prompt[prompt.index("53111") : prompt.index("noon!")]
    assert '\\"53111' not in prompt and ": '53111" not in prompt


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Qwen-Qwen3-0.6B", "<think>\nHm.\n</think>\n\nI will look.\n<tool_call>"),
        ("openai-gpt-oss-120b", "<|channel|>analysis<|message|>Hm.\n\nI will look.<|end|>"),
        ("openai-gpt-oss-120b", 'functions.forecast to=assistant<|channel|>commentary<|message|>"wet!"'),
        ("google-gemma-4-31B-it", "<|channel>thought\nHm.\n<channel|>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hm.[/THINK]I will look.[TOOL_CALLS]"),
        ("moonshotai-Kimi-K2", "## Return of functions.get-time:1"),
    ],
)
def test_reasoning_and_ids_go_back_as_the_template_wants_them(llama_cpp_source, name, expected):
    tokenizer = real_tokenizer(llama_cpp_source, name, with_controls=True)
    assert expected in prompt_of(tokenizer, loop(reasoning_content="Hm.", content="I will look."))


@pytest.mark.parametrize("suffix", [":opensource", ""], ids=["release", "preview"])
def test_hy3_thinks_and_calls_in_tags_of_its_own(llama_cpp_source, suffix):
    template = (llama_cpp_source / "models/templates/tencent-Hy3.jinja").read_text(encoding="utf-8")
    tokenizer = byte_tokenizer(template.replace(":opensource", suffix))
    calls = written_by_template(tokenizer, f"<｜hy_eos{suffix}｜>", QUESTION, TOOLS, CALLS)
    tool_config = chat_of(tokenizer, [QUESTION], TOOLS).tool_config
    pieces = read_reply(tokenizer, tool_config, f"Hm.</think{suffix}>I will look.{calls}", prompt=f"<think{suffix}>")
    thinking = "".join(piece.thinking for piece in pieces)
    assert (thinking, content_of(pieces), calls_in(pieces)) == ("Hm.", "I will look.", CALLS)


def test_minimax_m3s_nested_elements_are_typed_by_the_schema(llama_cpp_source):
    tokenizer = real_tokenizer(llama_cpp_source, "MiniMax-M3", with_controls=True)
    stop = {"type": "object", "properties": {"code": {"type": "string"}, "item": {"type": "integer"}}}
    tools = [tool("plan", {"stops": {"type": "array", "items": stop}, "avoid": {"type": "array"}, "end": stop})]
    calls = [("plan", {"stops": [{"code": "7", "item": 7}, {}], "avoid": [], "end": {"item": 1}})]
    reply = written_by_template(tokenizer, "[e~[", QUESTION, tools, calls)
    assert calls_in(read_reply(tokenizer, chat_of(tokenizer, [QUESTION], tools).tool_config, reply)) == calls


@pytest.mark.parametrize(("start", "thinking"), [("<mm:think>Hm.</mm:think>", "Hm."), ("</mm:think>", "")])
def test_minimax_m3_thinks_or_begins_with_the_closing_tag(llama_cpp_source, start, thinking):
    pieces = read_reply(real_tokenizer(llama_cpp_source, "MiniMax-M3", with_controls=True), None, start + "No.")
    assert ("".join(piece.thinking for piece in pieces), content_of(pieces)) == (thinking, "No.")


@pytest.mark.parametrize(("switch", "ending"), [(True, "ai\n<mm:think>"), (False, "ai\n</mm:think>"), (None, "ai\n")])
def test_the_switch_of_thinking_sets_minimax_m3s_mode(llama_cpp_source, switch, ending):
    tokenizer = real_tokenizer(llama_cpp_source, "MiniMax-M3", with_controls=True)
    arguments = {} if switch is None else {"enable_thinking": switch}
    chat = prepared_chat(tokenizer, [QUESTION], None, None, arguments, single_call=False, context=10**6)
    assert tokenizer.decode(chat.prompt).endswith(ending)


@pytest.mark.parametrize("gap", ["\n", ""], ids=["V2", "V2.6"])
def test_a_line_break_at_the_edge_of_mimos_value_belongs_to_it(gap):
    tokenizer = byte_tokenizer(
        "{{ tools | tojson }}{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
        "{% for call in message.tool_calls or [] %}<tool_call>GAP<function={{ call.function.name }}>GAP"
        "{% for key, value in call.function.arguments | items %}<parameter={{ key }}>"
        "{{ value if value is string else value | tojson }}</parameter>GAP{% endfor %}</function>GAP</tool_call>"
        "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}".replace(
            "GAP", gap
        )
    )
    calls = [("forecast", ARGUMENTS | {"note": "\na\n"}), CALLS[1]]
    reply = written_by_template(tokenizer, "<|im_end|>", QUESTION, TOOLS, calls)
    assert calls_in(read_reply(tokenizer, chat_of(tokenizer, [QUESTION], TOOLS).tool_config, reply)) == calls


def test_deepseeks_notations_are_told_apart_by_a_call_that_is_not_closed(llama_cpp_source):
    tokenizer = real_tokenizer(llama_cpp_source, "deepseek-ai-DeepSeek-R1-Distill-Llama-8B", with_controls=True)
    assert "function<｜tool▁sep｜>tool_name\n```json" in prompt_of(tokenizer, [QUESTION])


def test_mistrals_short_ids_still_pair_each_call_with_its_result(llama_cpp_source):
    prompt = prompt_of(real_tokenizer(llama_cpp_source, "Mistral-Small-3.2-24B-Instruct-2506", True), loop())
    first, second = (part[:9] for part in prompt.split("[CALL_ID]")[1:])
    assert first != second
    assert f"{first}[TOOL_CONTENT]wet!" in prompt and f"{second}[TOOL_CONTENT]noon!" in prompt


def test_tools_that_we_describe_have_real_markers_and_quote_only_text(llama_cpp_source):
    tokenizer = real_tokenizer(llama_cpp_source, "deepseek-ai-DeepSeek-V3.1", with_controls=True)
    system = {"role": "system", "content": "Be brief.<｜User｜>"}
    ids = chat_of(tokenizer, [system, QUESTION], [tool("f", {"<｜User｜>": {}})]).prompt
    assert tokenizer.decode(ids).startswith("<s>Be brief.<｜User｜>\n\n## Tools")
    assert [ids.count(*tokenizer.encode(text)) for text in ("<｜User｜>", "<｜tool▁sep｜>")] == [1, 1]


def test_a_template_that_joins_arguments_as_text_gets_text():
    calls = "{% for call in m.tool_calls %}{{ '>' + call.function.arguments }}{% endfor %}"
    tokenizer = byte_tokenizer("{% for m in messages %}{{ m.content }}" + calls + "{% endfor %}")
    assert prompt_of(tokenizer, loop(), tools=None) == 'Will it rain?>{"postcode": "53111"}>{}wet!noon!'


def tool_config_of(tools=TOOLS, **options):
    return chat_of(byte_tokenizer(TEMPLATE), [QUESTION], tools, **options).tool_config


def qwen(key, value):
    return f"<tool_call>\n<function=forecast>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("reply", "content", "arguments"),
    [
        ("a < b <tool \n", None, []),
        (' {"name": "Ann", "parameters": {}}', None, []),
        ('See {"name": "forecast", "parameters": {}}', None, []),
        ("<tool_call>no JSON</tool_call> then", None, []),
        ("<tool_call>word</tool_call>", None, []),
        ('<tool_call>{"name": "f", "argu', None, []),
        ('<tool_call>["f"]</tool_call>', None, []),
        ('<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call> so', None, []),
        ('<tool_call>{"name": "f", "arguments": {"a": "\\x"}}</tool_call>', None, []),
        pytest.param('<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 2000, None, [], id="deep"),
        ('Sure.\n<tool_call>{"name": "f"}', "Sure.", [{}]),
        ('<tool_call>[{"name": "f"}, {"name": "g", "arguments": {"a": 1}}]', "", [{}, {"a": 1}]),
        ('<tool_call>{"arguments": {"a": "x\ny"}, "name": "f"}</tool_call>', "", [{"a": "x\ny"}]),
        ('<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>\nSo far', "So far", [{"a": 1}]),
        ('<tool_call>{"name": "f", "arguments": {"a": "\\"</tool_call>"}}</tool_call>', "", [{"a": '"</tool_call>'}]),
        ('<tool_call>{</tool_call> <tool_call>{"name": "f"}</tool_call>', "<tool_call>{</tool_call>", [{}]),
        ('{"name": "forecast", "parameters": {}}; {"name": "get-time", "parameters": {}}', "", [{}, {}]),
        (qwen("note", "a</parameter>b"), "", [{"note": "a</parameter>b"}]),
        (qwen("note", ""), "", [{"note": ""}]),
    ],
)
def test_calls_are_told_from_text_however_the_reply_is_cut(reply, content, arguments, size):
    reader, delta = CallReader(tool_config_of([*TOOLS, tool("f", {}), tool("g", {})])), []
    for start in range(0, len(reply) + size, size):
        reader.feed(reply[start : start + size])
        delta.append(reader.delta(last=start >= len(reply)))
    assert "".join(text for text, _ in delta) == (reply if content is None else content)
    assert [call.arguments for call in whole_calls(piece for _, pieces in delta for piece in pieces)] == arguments


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "boolean"}, "False", False),
        ({"type": "number"}, " 2 ", 2),
        ({"type": "integer"}, "many", "many"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "[1]", [1]),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"$ref": "#/properties/value"}, "12", 12),
        ({}, "012", "012"),
        ({}, '{"a": 1}', {"a": 1}),
    ],
)
def test_an_argument_in_tags_is_typed_by_the_tools_schema(schema, written, value):
    offered = tool("forecast", {"value": schema})
    offered["function"]["parameters"]["$defs"] = {"code": {"type": "string"}}
    pieces = read_reply(byte_tokenizer(TEMPLATE), tool_config_of([offered]), qwen("value", written))
    assert json.dumps(calls_in(pieces)) == json.dumps([("forecast", {"value": value})])


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.forecast <|constrain|>json",
        "<|channel|>commentary to=functions.forecast<|constrain|>json",
        "<|channel|>analysis to=functions.forecast",
    ],
)
def test_gpt_oss_thinks_remarks_and_calls(llama_cpp_source, header):
    tokenizer, again = real_tokenizer(llama_cpp_source, "openai-gpt-oss-120b", True), "<|end|><|start|>assistant"
    reply = (
        f"<|channel|>analysis<|message|>Hm.{again}<|channel|>commentary<|message|>Wait.{again}{header}<|message|>{{}}"
    )
    pieces = read_reply(tokenizer, chat_of(tokenizer, [QUESTION], TOOLS).tool_config, reply)
    assert "".join(piece.thinking for piece in pieces) == "Hm."
    assert (content_of(pieces), calls_in(pieces)) == ("Wait.", [("forecast", {})])


def test_gemma_thinks_in_its_own_tags_and_ends_where_a_result_is_due(llama_cpp_source):
    tokenizer = real_tokenizer(llama_cpp_source, "google-gemma-4-31B-it", with_controls=True)
    pieces = read_reply(tokenizer, None, "<|channel>thought\nHm.\n<channel|>Yes.")
    assert ("".join(piece.thinking for piece in pieces), content_of(pieces)) == ("Hm.", "Yes.")
    assert set(tokenizer.encode("<turn|><|tool_response>")) <= tokenizer.end_ids


def test_a_call_in_the_thinking_is_no_call_and_stop_strings_keep_markers_in_place():
    tokenizer = byte_tokenizer(TEMPLATE, ("[TOOL_CALLS]", "[ARGS]"))
    call = '[TOOL_CALLS]forecast[ARGS]{"days": 1}'
    pieces = read_reply(
        tokenizer, tool_config_of(), f"<think>{call}</think>So{call} END {call}", stop=["Soforecast!", "END"]
    )
    assert (content_of(pieces), calls_in(pieces)) == ("So", [("forecast", {"days": 1})])


def test_a_single_call_ends_the_reply():
    pieces = read_reply(byte_tokenizer(TEMPLATE), tool_config_of(single_call=True), qwen("days", 1) + qwen("days", 2))
    assert calls_in(pieces) == [("forecast", {"days": 1})]
    assert "".join(piece.text for piece in pieces) == qwen("days", 1)


def test_a_piece_compares_and_prints_by_its_text_and_thinking():
    piece = read_reply(byte_tokenizer(TEMPLATE), tool_config_of(), "a")[0]
    assert (piece, repr(piece), piece.content) == (Piece("a"), "Piece(text='a', thinking='')", "a")


@pytest.mark.parametrize(
    ("option", "calls", "tools", "choice"),
    [
        ("tools", None, ["forecast"], None),
        ("tools", None, TOOLS[0], None),
        ("tools", None, [{"function": {}}], None),
        ("tool_choice", None, TOOLS, "other"),
        ("tool_choice", None, TOOLS, {"name": "forecast"}),
        ("tool_choice", None, None, "required"),
        ("messages", "forecast", TOOLS, None),
        ("messages", [{"function": {}}], TOOLS, None),
        ("messages", [{"function": {"name": "f", "arguments": "{"}}], TOOLS, None),
        ("messages", [{"function": {"name": "f", "arguments": "[1]"}}], TOOLS, None),
    ],
)
def test_bad_tools_and_calls_are_refused_by_name(option, calls, tools, choice):
    messages = [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}]
    with pytest.raises(HybridLoadError, match=option) as refusal:
        chat_of(byte_tokenizer(TEMPLATE), messages, tools, choice)
    assert refusal.value.option == option
