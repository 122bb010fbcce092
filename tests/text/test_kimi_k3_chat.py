"""Kimi-K3's chat format, XTML: the template that stands in for the release's code, and reading its replies."""

import json

import pytest
from support.constraints import QUESTION, Walk
from support.dialects import calls_in, chat_of, content_of, read_reply, real_tokenizer, tool
from support.vocabularies import write_tiktoken

import hybridload
from hybridload.generation.completion import ThinkingBudget
from hybridload.text.prompt import prepared_chat
from hybridload.text.reply_text import ReplyText

TOOLS = [tool("forecast", {"zone": {"enum": ["ö", 2]}, "Any": {}}), tool("get-time", {})]
THINKING, ANSWER = "<|open|>think<|sep|>", "<|close|>think<|sep|><|open|>response<|sep|>"
END = "<|close|>response<|sep|><|close|>message<|sep|>"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Laid out as the release's: no template, and brackets that are not marked as special."""
    write_tiktoken(folder := tmp_path_factory.mktemp("kimi"))
    added = ["[EOS]", "<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>"]
    decoder = {265 + index: {"content": text, "special": index < 2} for index, text in enumerate(added)}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": decoder, "eos_token": "[EOS]"}))
    return hybridload.load_tokenizer(folder)


@pytest.mark.parametrize(
    "arguments", [{}, {"thinking": False}, {"reasoning_effort": "low"}, {"reasoning_effort": "none"}]
)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_our_template_writes_what_llama_cpps_does(tokenizer, llama_cpp_source, tools, arguments):
    values = {"zone": "ö <a>", 'a"&': 1.5, "on": True, "none": None, "list": [1, "ö"], "object": {"b": 1, "a": {}}}
    calls = [
        {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for name, given in (("forecast", values), ("get-time", {}))
    ]
    messages = [
        {"role": "system", "content": "Be brief.\n"},
        {"role": "user", "content": " Hello<|sep|>", "name": "Ann"},
        {"role": "assistant", "content": "Hi.", "reasoning_content": "Greet."},
        QUESTION,
        {"role": "assistant", "content": None, "tool_calls": calls},
        *({"role": "tool", "tool_call_id": call["id"], "content": call["id"]} for call in reversed(calls)),
    ]
    theirs = tokenizer.with_template(real_tokenizer(llama_cpp_source, "Kimi-K3", True).settings.templates["default"])
    ours, expected = (
        prepared_chat(each, messages, tools, None, arguments, single_call=False, context=10**6).prompt
        for each in (tokenizer, theirs)
    )
    assert tokenizer.decode(ours) == tokenizer.decode(expected)
    assert ours == expected
    assert ours.count(*tokenizer.encode("<|sep|>")) == tokenizer.decode(ours).count("<|sep|>") - 1  # Ann's stays text


@pytest.mark.parametrize(
    ("prompt", "reply", "thinking", "content"),
    [
        (THINKING, f"I think.{ANSWER}A response.{END}", "I think.", "A response."),
        ("<|open|>response<|sep|>", f"Yes.{END}", "", "Yes."),
        (THINKING, f"<|open|>b<|sep|>{ANSWER}<|close|>thin ice{END}", "<|open|>b<|sep|>", "<|close|>thin ice"),
        (THINKING, f"{ANSWER}Cut.<|close|>resp", "", "Cut."),
    ],
)
def test_the_elements_of_a_reply_become_thinking_and_content(tokenizer, prompt, reply, thinking, content):
    pieces = read_reply(tokenizer, None, reply, prompt, stop=["<b>"])
    assert ("".join(piece.thinking for piece in pieces), content_of(pieces)) == (thinking, content)
    assert tokenizer.encode("<|end_of_msg|>")[0] in tokenizer.end_ids


@pytest.mark.parametrize("before", [f"{ANSWER}<|close|>response<|sep|>", ""], ids=["whole", "from the thinking"])
def test_a_calls_own_type_tells_text_from_a_number(tokenizer, before):
    argument = '<|open|>argument key="Any" type="{}"<|sep|>12<|close|>argument<|sep|>'
    call = '<|open|>call tool="forecast" index="{}"<|sep|>{}<|close|>call<|sep|>'
    calls = call.format(1, argument.format("string")) + call.format(2, argument.format("number"))
    reply = f"Hm.{before}<|open|>tools<|sep|>{calls}<|close|>tools<|sep|><|close|>message<|sep|>"
    pieces = read_reply(tokenizer, chat_of(tokenizer, [QUESTION], TOOLS).tool_config, reply, THINKING)
    assert calls_in(pieces) == [("forecast", {"Any": "12"}), ("forecast", {"Any": 12})]
    assert ("".join(piece.thinking for piece in pieces), content_of(pieces)) == ("Hm.", "")
    assert Walk(tokenizer, TOOLS, "required").allows(f"{reply}<|end_of_msg|>")


def test_a_constrained_answer_may_close_its_elements(tokenizer):
    for answer, is_allowed in (("12", True), ("1a", False), ("", False)):
        assert Walk(tokenizer, regex=r"\d+").allows(f"Hm.{ANSWER}{answer}{END}<|end_of_msg|>") == is_allowed
    assert Walk(tokenizer, TOOLS, "none").allows(f"Hm.{ANSWER}No.{END}<|end_of_msg|>")


def test_a_spent_budget_closes_the_thinking_and_opens_the_response(tokenizer):
    text = ReplyText(tokenizer, tokenizer.encode(THINKING), (), split_thinking=True)
    budget, tokens = ThinkingBudget(2, text, tokenizer, None), []
    for _ in range(2 + len(tokenizer.encode(ANSWER)) + 1):
        tokens.append(budget.forced_token() or ord("a"))
        budget.count(tokens[-1])
        text.feed(tokens[-1])
    assert tokenizer.decode(tokens) == f"aa{ANSWER}a"
