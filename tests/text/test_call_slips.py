"""Calls that models write not quite as their templates do, and replies that start or stop inside their thinking."""

import sys

import pytest
from support.dialects import byte_tokenizer, calls_in, content_of, read_reply, tool
from support.tiny import TEMPLATE

from hybridload.text.dialects import DIALECTS, HARMONY, HERMES, ToolCall, words
from hybridload.text.reply_text import ReplyText
from hybridload.text.tools import Tool, ToolConfig, tool_config_of

TEXT = {"type": "string"}
PARAMETERS = tool("search", {"pattern": TEXT, "folder": TEXT, "depth": {"type": "number"}})["function"]["parameters"]
ARGUMENTS = {"pattern": "TODO", "depth": 2, "folder": "src"}
CALL = ("search", ARGUMENTS)
CHANNELS = ("<|start|>", "<|end|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|call|>", "<|return|>")
QWEN = DIALECTS["Qwen3-Coder"]
IN_TAGS = [name for name, dialect in DIALECTS.items() if dialect.parameter]
WITHOUT_CHANNELS = [name for name in DIALECTS if name != "gpt-oss"]


def written(dialect, *calls):
    return dialect.written([ToolCall("", *call) for call in calls or [CALL]])


def read(dialect, reply, name="search", parameters=PARAMETERS, *, with_controls=False):
    """The thinking, the content and the calls of a reply that comes byte by byte."""
    tags = tuple(word for word in words(dialect.markup) if word[0] + word[-1] in ("<>", "[]") and "$" not in word)
    tokenizer = byte_tokenizer(TEMPLATE, CHANNELS if dialect is HARMONY else tags if with_controls else ())
    pieces = read_reply(tokenizer, ToolConfig({name: Tool(parameters, False)}, dialect=dialect), reply)
    return "".join(piece.thinking for piece in pieces), content_of(pieces), calls_in(pieces)


@pytest.mark.parametrize("with_controls", [False, True])
@pytest.mark.parametrize("name", [name for name in WITHOUT_CHANNELS if DIALECTS[name].marker and name != "Kimi-K3"])
def test_calls_that_end_a_reply_are_calls_though_they_are_in_its_thinking(name, with_controls):
    """Kimi-K3's tags are several tokens each, and have a splitter of their own: see test_kimi_k3_chat.py."""
    dialect, (start, end) = DIALECTS[name], DIALECTS[name].thinking
    thinking = f"{start}\nI should look.\n{written(dialect)}"
    for reply in (thinking, f"{thinking}\n{end}\n"):
        assert read(dialect, reply, with_controls=with_controls) == ("I should look.", "", [CALL])
    thought, content, calls = read(dialect, f"{thinking} would do.{written(dialect)}", with_controls=with_controls)
    assert (thought.count("TODO"), thought.endswith(" would do."), content, calls) == (1, True, "", [CALL])
    thought, content, calls = read(dialect, f"{thinking}{end}No need.", with_controls=with_controls)
    assert ("TODO" in thought, content, calls) == (True, "No need.", [])


def test_a_call_that_is_cut_off_in_the_thinking_stays_thinking():
    cut = written(QWEN).partition("src")[0] + "s"
    assert read(QWEN, f"<think>Hm.\n{cut}") == (f"Hm.\n{cut}", "", [])


@pytest.mark.parametrize("name", [name for name in WITHOUT_CHANNELS if DIALECTS[name].marker and name != "LFM2"])
def test_a_call_is_found_without_its_first_tag(name):
    """LFM2's would be plain Python, which stays text."""
    dialect = DIALECTS[name]
    before = "" if dialect.is_object else "I will search."
    reply = f"{before}\n{written(dialect).removeprefix(dialect.opening or dialect.marker)}"
    assert read(dialect, reply) == ("", before, [CALL])
    assert read(dialect, other := reply.replace("search", "research")) == ("", other, [])


@pytest.mark.parametrize("with_controls", [False, True])
@pytest.mark.parametrize("name", IN_TAGS)
def test_no_missing_closing_tag_merges_arguments_or_calls(name, with_controls):
    dialect = DIALECTS[name]
    whole, closing = written(dialect, CALL, CALL), dialect.parameter.split("$value")[1].rstrip()
    parts = whole.split(closing)
    replies = [closing.join(parts[:at]) + closing.join(parts[at:]) for at in range(1, len(parts))]
    replies += ["".join(parts), whole.replace(words(dialect.call)[-1], "", 1), whole.replace("</function>\n", "")]
    for reply in replies:
        assert read(dialect, reply, with_controls=with_controls) == ("", "", [CALL, CALL])


@pytest.mark.parametrize(
    "value",
    ["a <parameter=folder>\nb", "a\n<parameter=other>\nb", "a\n<parameter=pattern>\nb", "<x>\n</function>\n</x>"],
)
def test_a_value_may_hold_markup(value):
    call = ("search", {"pattern": value, "folder": "src"})
    assert read(QWEN, written(QWEN, call)) == ("", "", [call])


@pytest.mark.parametrize("with_controls", [False, True])
@pytest.mark.parametrize("name", IN_TAGS)
def test_a_value_that_is_closed_may_quote_the_end_of_a_call(name, with_controls):
    dialect = DIALECTS[name]
    quoted = written(HERMES, CALL, CALL) + "\n" + ("" if with_controls else written(dialect, ("other", {})))
    call = ("search", {"pattern": f"Calls look so:\n{quoted}\nand so on", "folder": "src"})
    assert read(dialect, written(dialect, call, CALL), with_controls=with_controls) == ("", "", [call, CALL])


def test_text_may_follow_a_call_whose_last_value_is_not_closed():
    reply = "".join(written(QWEN).rsplit("\n</parameter>", 1))
    assert read(QWEN, f"{reply}\nDone.") == ("", "Done.", [CALL])


@pytest.mark.parametrize(
    ("members", "arguments"),
    [
        ('"pattern": "a", "depth": 1', {"pattern": "a", "depth": 1}),
        ('"arguments": {"pattern": "a"}, "depth": 1, "type": "function"', {"pattern": "a", "depth": 1}),
        ('"arguments": {"depth": 1, "depth": 1}', {"depth": 1}),
        ('"arguments": {"depth": 1, "depth": 2}', None),
        ('"input": {"depth": 1}', None),
    ],
)
def test_no_argument_of_a_json_call_is_lost(members, arguments):
    reply = f'<tool_call>{{"name": "search", {members}}}</tool_call>'
    assert read(HERMES, reply) == (("", "", [("search", arguments)]) if arguments else ("", reply, []))


def test_an_answer_that_only_has_a_tools_name_is_no_call():
    assert read(HERMES, '{"name": "search"}') == ("", '{"name": "search"}', [])


@pytest.mark.parametrize("name", DIALECTS)
def test_any_offered_name_is_a_call_and_no_other(name):
    dialect = DIALECTS[name]
    for offered in ("files:read", "get weather", "a.b/c[0]"):
        assert read(dialect, written(dialect, (offered, ARGUMENTS)), offered) == ("", "", [(offered, ARGUMENTS)])
    for other in ("tool_name", "search_all"):
        _, content, calls = read(dialect, written(dialect, (other, ARGUMENTS)))
        assert "TODO" in content and not calls


@pytest.mark.parametrize("name", ["none", "auto", "required"])
def test_a_function_that_is_named_like_a_mode_can_be_forced(name):
    tool_config = tool_config_of(
        [tool(name, {}), tool("other", {})], {"type": "function", "function": {"name": name}}, False
    )
    assert (list(tool_config.functions), tool_config.is_required) == ([name], True)


@pytest.mark.parametrize("name", ["Hermes", "Qwen3-Coder", "Gemma 4"])
def test_a_number_beyond_any_float_is_the_largest(name):
    reply = written(DIALECTS[name], ("search", {"depth": 7})).replace("7", "-9e999")
    assert read(DIALECTS[name], reply)[2] == [("search", {"depth": -sys.float_info.max})]


@pytest.mark.parametrize(("text", "value"), [("7", "7"), ("100", 100)])
def test_a_listed_string_that_looks_like_a_number_stays_a_string(text, value):
    parameters = {"properties": {"size": {"anyOf": [{"enum": ["7", "auto"]}, {"type": "integer", "minimum": 100}]}}}
    assert read(QWEN, written(QWEN, ("search", {"size": text})), parameters=parameters)[2][0][1] == {"size": value}


@pytest.mark.parametrize(
    ("opening", "continued", "reply", "thinking", "content"),
    [
        ("A:", "It is", " <think>Paris", "", " <think>Paris"),
        ("A:", "<think>So", "\nfar</think>Yes", "\nfar", "Yes"),
        ("A:<think>\n", "So " * 30, "far</think>Yes", "far", "Yes"),
        ("A:<think>\n", "So</think>It", " is", "", " is"),
        ("A:", "Write <think>", " first", "", " first"),
    ],
)
def test_a_reply_goes_on_where_the_continued_text_left_off(opening, continued, reply, thinking, content):
    tokenizer = byte_tokenizer(TEMPLATE)
    text = ReplyText(tokenizer, tokenizer.encode(opening + continued), (), split_thinking=True, continued=continued)
    assert text.is_thinking == bool(thinking)
    pieces = [*map(text.feed, tokenizer.encode(reply)), text.finish()]
    assert ("".join(piece.thinking for piece in pieces), content_of(pieces)) == (thinking, content)


@pytest.mark.parametrize("name", ["Hermes", "Mistral", "Gemma 4", "gpt-oss"])
def test_the_thinking_can_be_ended_from_outside_but_not_inside_a_call(name):
    dialect = DIALECTS[name]
    tokenizer, tool_config = (
        byte_tokenizer(TEMPLATE, CHANNELS * (dialect is HARMONY)),
        ToolConfig({"f": Tool({}, False)}, dialect=dialect),
    )
    text = ReplyText(
        tokenizer, tokenizer.encode("<|start|>assistant"), (), split_thinking=True, tool_config=tool_config
    )

    def is_thinking_after(more):
        for token in tokenizer.encode(more):
            text.feed(token)
        return text.is_thinking

    assert is_thinking_after(dialect.thinking[0] + "Hm.")
    if dialect is not HARMONY:
        assert not is_thinking_after(dialect.marker)
        assert is_thinking_after(" is the tag.")
    assert not is_thinking_after(text.thinking_end)
