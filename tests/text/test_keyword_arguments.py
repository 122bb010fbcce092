"""LFM2's tool calls, which are written in Python."""

import ast

import pytest
from support.dialects import calls_in, chat_of, content_of, read_reply, real_tokenizer, tool

QUESTION = {"role": "user", "content": "Run it."}
TOOLS = [tool("run", {"code": {"type": "string"}, "options": {}}), tool("stop", {})]


@pytest.fixture(params=["LFM2-8B-A1B", "LFM2.5-Instruct", "LFM2.5-8B-A1B"])
def read(llama_cpp_source, request):
    tokenizer = real_tokenizer(llama_cpp_source, request.param, with_controls=True)
    tool_config = chat_of(tokenizer, [QUESTION], TOOLS).tool_config
    assert tool_config.dialect.keywords
    return lambda reply: read_reply(tokenizer, tool_config, reply)


def in_tags(calls):
    return f"<|tool_call_start|>[{calls}]<|tool_call_end|>"


@pytest.mark.parametrize(
    "literal",
    [
        r"""'a\n\t\\ \'b\' "c" \x41\u00e9\U0001f999'""",
        r'''"it's \"so\""''',
        r"'\033[0m \0 \018'",
        "'''it's\n'so', x='y' '''",
        '"""say "so" """',
        "['', '''a''']",
        "[None, True, -1.5e3, 'a', {'b': [], \"c\": 'd, e=f'}]",
    ],
)
def test_a_literal_is_read_as_python_reads_it(read, literal):
    pieces = read(in_tags(f"run( options = {literal}, ), stop()") + "Running.")
    assert calls_in(pieces) == [("run", {"options": ast.literal_eval(literal)}), ("stop", {})]
    assert content_of(pieces) == "Running."


@pytest.mark.parametrize("code", ["it's", "print('a', 'b')", "x = [f('a')]\ny = g('b'), h('c')", r"\d+ \x"])
def test_quotes_and_backslashes_that_were_not_escaped_stay_in_the_string(read, code):
    calls = f"run(code='{code}', options=1), run(code='{code}'), run(code='{code}')"
    expected = [{"code": code, "options": 1}, {"code": code}, {"code": code}]
    assert calls_in(read(in_tags(calls))) == [("run", each) for each in expected]


@pytest.mark.parametrize("other", ["walk(to='b')", "walk()"])
def test_a_call_of_a_tool_that_does_not_exist_is_no_part_of_the_string_before_it(read, other):
    assert calls_in(read(in_tags(f"run(code='a'), {other}")))[0] == ("run", {"code": "a"})


@pytest.mark.parametrize("reply", ["Call [stop()] or stop().", in_tags("run('a')"), in_tags("run(code=a)")])
def test_what_is_no_call_by_keywords_and_literals_stays_text(read, reply):
    pieces = read(reply)
    assert calls_in(pieces) == []
    assert content_of(pieces) == "".join(piece.text for piece in pieces) != ""
