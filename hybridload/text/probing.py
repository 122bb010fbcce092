"""Finds out what a chat template takes, and which dialect it writes, by showing it small made-up chats."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from hybridload.errors import TemplateError
from hybridload.text.control_tokens import ControlTokens
from hybridload.text.dialects import DIALECTS, Dialect, ToolCall
from hybridload.text.history import (
    IN_HIDDEN_TAGS,
    IN_PARTS,
    IN_TAGS,
    Rewriter,
    TemplateForm,
    last_question,
)
from hybridload.text.messages import THINKING, THINKING_FIELDS, Message, canonical_messages
from hybridload.text.reasoning_effort import EFFORT, effort_name, levels_of
from hybridload.text.template import render
from hybridload.text.tools import Tools
from hybridload.text.turn_order import ANSWER, ANSWERS, CALLS, EMPTY, REMARK, THOUGHT, Outline

_VALUE, _RESULT, _REASONING, _REMARK = "probed value", "probed result", "probed reasoning", "probed remark"
_CALLS = [ToolCall("probeid01", "probe", {"key": _VALUE}), ToolCall("probeid02", "probe", {"key": "second value"})]
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "A tool.", "parameters": _PARAMETERS}}]
_BARE_TOOLS = [
    {"type": "function", "function": {"name": "probe"}},
    {"type": "function", "function": {"name": "other", "description": None, "parameters": {"type": "object"}}},
]
_QUESTION = {"role": "user", "content": "A question."}
_ANSWER = {"role": "assistant", "content": "An answer."}
_NO_CONTROLS = ControlTokens(())


def _dialect_in(text: str) -> Dialect | None:
    """Finds the dialect that writes the probe's call as the template did: exactly, or else but for blank space."""
    # DeepSeek-V3's template closes its calls only if there are several.
    texts = {each: each.written(_CALLS[:1]).removesuffix(each.closing) for each in DIALECTS.values()}
    longest_first = sorted(texts, key=lambda dialect: -len(texts[dialect]))
    exact = (each for each in longest_first if texts[each] in text)
    close = (each for each in longest_first if "".join(texts[each].split()) in "".join(text.split()))
    return next(exact, None) or next(close, None)


def _in_form(messages: Sequence[Message], form: TemplateForm) -> list[Message]:
    rewriter = Rewriter(form, _NO_CONTROLS)
    with_calls = rewriter.with_calls(list(rewriter.with_thinking_as_text(canonical_messages(messages))))
    return [rewriter.with_thinking_in_place(each) for each in with_calls]


def _made_up(kind: str, index: int) -> tuple[Message, list[str]]:
    """A message of that kind, and the texts of it that a prompt must have."""
    text, other = f"probed text {index}.", f"probed other {index}."
    if kind in (CALLS, REMARK):
        calls = [ToolCall(f"probeid{index:02}", "probe", {"key": other})]
        if kind == CALLS:
            return {"role": "assistant", "tool_calls": calls}, [other]
        return {"role": "assistant", "content": text, "tool_calls": calls}, [text, other]
    if kind == THOUGHT:
        return {"role": "assistant", "content": text, THINKING: other}, [other, text]
    if kind == EMPTY:
        return {"role": "assistant", "content": ""}, []
    return {"role": kind, "content": text}, [text]


class Prober:
    """Probes one template with its variables. It renders nothing until it is asked, and remembers each answer."""

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self._source, self._variables = source, {"documents": None, **variables, "add_generation_prompt": True}
        self.takes = lru_cache(maxsize=1024)(self._takes)

    def _rendered(self, messages: Sequence[Message], tools: Tools | None = _TOOLS, **variables: str) -> str:
        """Renders a chat, or gives an empty text if the template fails."""
        try:
            return render(self._source, "", messages, {**self._variables, **variables, "tools": tools})
        except TemplateError:
            return ""

    @cached_property
    def effort_levels(self) -> list[str]:
        """The template's levels of reasoning effort."""
        name = effort_name(self._source) or EFFORT
        return levels_of(self._source, lambda level: self._rendered([_QUESTION], None, **{name: level}))

    @cached_property
    def form(self) -> TemplateForm:
        """What the template takes."""
        plain = self._rendered([_QUESTION], None)
        if not (offered := self._rendered([_QUESTION])):
            return TemplateForm(has_tools=not plain)
        form = self._form_of_calls()
        signs = ((each, sign) for each in DIALECTS.values() for sign in (each.marker, each.before_tools))
        mentioned = (each for each, sign in signs if sign and sign in self._source)
        form = replace(
            form,
            dialect=form.dialect or next(mentioned, None),
            has_tools=offered != plain,
            has_bare_tools=bool(self._rendered([_QUESTION], _BARE_TOOLS)),
        )
        form = self._with_reasoning(replace(form, has_results=_RESULT in self._loop(form)))
        now, later = (_REMARK in self._loop(form, then=each, content=_REMARK) for each in ([], [_ANSWER, _QUESTION]))
        return replace(form, drops_finished_remarks=now and not later)

    @cached_property
    def _renders(self) -> tuple[bool, bool]:
        """Whether it takes a question without tools, and with them."""
        return bool(self._rendered([_QUESTION], None)), bool(self._rendered([_QUESTION]))

    @cached_property
    def _shows_arguments(self) -> bool:
        return _VALUE in self._loop(self.form)

    def _loop(self, form: TemplateForm, calls: int = 1, then: Sequence[Message] = (), **fields: str) -> str:
        """The prompt for a question, some calls with these `fields`, their results, and `then`."""
        results = [{"role": "tool", "tool_call_id": call.id, "content": _RESULT} for call in _CALLS[:calls]]
        messages: list[Message] = [_QUESTION, {"role": "assistant", "tool_calls": _CALLS[:calls], **fields}, *results]
        return self._rendered(_in_form([*messages, *then], form))

    def _form_of_calls(self) -> TemplateForm:
        base = TemplateForm(needs_reasoning=not self._rendered([_QUESTION, _ANSWER, _QUESTION]))
        forms = [replace(base, arguments_as_text=a, no_content=b) for a in (False, True) for b in ("", None)]
        for form in forms:
            text = self._loop(form)
            if _VALUE in text and repr(_CALLS[0].arguments) not in text:
                has_parallel_calls = _CALLS[1].arguments["key"] in self._loop(form, calls=2)
                return replace(form, dialect=_dialect_in(text), has_parallel_calls=has_parallel_calls)
        return replace(base, has_calls="tool_calls" in self._source and bool(self._loop(forms[0])))

    def _with_reasoning(self, form: TemplateForm) -> TemplateForm:
        for field in (*THINKING_FIELDS, "tool_plan", IN_PARTS):
            if _REASONING in self._loop(tried := replace(form, reasoning_field=field), reasoning_content=_REASONING):
                takes_both = self._loop(tried, reasoning_content=_REASONING, content=_REMARK)
                return replace(tried, has_content_beside_reasoning=bool(takes_both), drops_old_reasoning=True)
        chat = [_QUESTION, {**_ANSWER, THINKING: _REASONING}, _QUESTION, _ANSWER, _QUESTION]
        form = replace(form, reasoning_field=IN_TAGS)
        if _REASONING in self._rendered(_in_form(chat, form)):
            # One that has a field for thinking, and left it out, was told not to think.
            return replace(form, drops_old_reasoning=THINKING in self._source)
        return replace(form, reasoning_field=IN_HIDDEN_TAGS, drops_old_reasoning=True)

    def _takes(self, form: TemplateForm, has_tools: bool, outline: Outline) -> bool:
        """Whether each message of such a chat is in the prompt, and in its place, now and a turn later."""
        tools, last = _TOOLS if has_tools else None, outline[-1]
        if not self._renders[has_tools]:  # it needs something that no probe has, so they tell nothing
            return True
        if form.has_calls and not self._shows_arguments and {CALLS, REMARK} & {*outline}:  # likewise
            return True
        if last in (CALLS, REMARK):
            outline = (*outline, "tool")
        elif last in ANSWERS:
            return self._shows(form, tools, (*outline, "user"), is_later=True)
        elif not {"user", "tool"} & {*outline[-2:]}:  # a system message, with nothing to answer yet
            outline = (*outline, "user")
        if last == "system" and outline[0] == "user" and self._opening(form, outline) != self._opening(form, ("user",)):
            return False  # the template would take back its default system prompt, and the whole KV cache with it
        later = (*outline, ANSWER, "user")
        return self._shows(form, tools, outline, is_later=False) and self._shows(form, tools, later, is_later=True)

    def _opening(self, form: TemplateForm, outline: Outline) -> str:
        """What comes before the first message's text."""
        messages, texts = zip(*(_made_up(kind, index) for index, kind in enumerate(outline)))
        return self._rendered(_in_form(messages, form), None).partition(texts[0][0])[0]

    def _shows(self, form: TemplateForm, tools: Tools | None, outline: Outline, *, is_later: bool) -> bool:
        messages, texts = zip(*(_made_up(kind, index) for index, kind in enumerate(outline)))
        prompt, question = self._rendered(_in_form(messages, form), tools), last_question(messages)
        places: list[int] = []
        for index, (kind, wanted) in enumerate(zip(outline, texts)):
            if index == 0 and kind == "system" and outline[1] != "system":
                # Mistral Nemo's moves it to the last question. Where it then loses it, the chat is fitted again.
                if outline[1:] == ("user",) and wanted[0] not in prompt:
                    return False
                continue
            is_moved = kind == REMARK and is_later and form.drops_finished_remarks  # by `with_remarks_kept`
            may_drop_first = is_moved or (kind == THOUGHT and index < question)  # templates drop old thinking
            if not all(text in prompt for text in wanted[may_drop_first:]):
                return False
            places += map(prompt.find, wanted[-1:])
        return bool(prompt) and places == sorted(places)


@lru_cache(maxsize=16)
def _prober(source: str, variables: tuple[tuple[str, Any], ...]) -> Prober:
    return Prober(source, dict(variables))


def prober_for(source: str, variables: Mapping[str, Any]) -> Prober:
    """Gives a template's cached `Prober`. Only switches and short words count, since only those choose its branches."""
    switches = {
        name: value
        for name, value in variables.items()
        if isinstance(value, int) or (isinstance(value, str) and len(value) < 100)
    }
    return _prober(source, tuple(switches.items()))
