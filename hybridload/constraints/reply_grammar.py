"""The grammar of a whole reply: any thinking, and then the answer or the calls."""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hybridload.constraints.call_grammar import Calls
from hybridload.constraints.gbnf import gbnf_to_lark, is_gbnf
from hybridload.constraints.json_schemas import prepared, unwrapped
from hybridload.constraints.lark import ANY_TEXT, Rules, choice, json_text, quoted, regex
from hybridload.constraints.matcher import Constraint, Grammar, Grammars, Thinking, TokenTable
from hybridload.errors import OptionError
from hybridload.text.dialects import HARMONY, SKIPPING_TAGS, THINKING_TAGS, XTML, Dialect, words
from hybridload.text.reply_text import Opening
from hybridload.text.tools import Tool, ToolConfig

_LINE_BREAKS = r"/\n{0,2}/"
_LONGEST = 1 << 20  # characters of a regex or a grammar, or of a schema or all the tools' schemas as JSON
_BAD_INPUT = (ValueError, TypeError, AttributeError, OverflowError, RecursionError)  # a schema may hold anything
_SEARCH_SECONDS = 30  # for finding, one by one, the functions that cannot be enforced


@contextlib.contextmanager
def _refusing(option: str, subject: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except OptionError:
        raise
    except _BAD_INPUT as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error).rstrip(".")
        raise OptionError(f"{subject} cannot be enforced: {cause}. {remedy}", option=option) from None


def _within_limit(text: str) -> str:
    if len(text) > _LONGEST:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {_LONGEST:,}")
    return text


def _as_text(option: str, given: Any) -> str:
    """The value of the option "schema", "regex" or "grammar"."""
    if option == "schema" and not isinstance(given, str):
        schema = given.model_json_schema() if hasattr(given, "model_json_schema") else given
        if not isinstance(schema, Mapping):
            raise ValueError(f"{given!r:.60} is neither a JSON schema nor a pydantic class")
        given = json.dumps(dict(schema), ensure_ascii=False)
    if not isinstance(given, str) or not given.strip():
        raise ValueError(f"it should be a text that is not empty, and is {given!r:.60}")
    return _within_limit(given)


def _answer_grammar(option: str, text: str) -> str:
    if option == "schema":
        if not isinstance(schema := json.loads(text), Mapping):
            raise ValueError(f"{text!r:.60} is neither a JSON schema nor a pydantic class")
        return f"start: {json_text(prepared(unwrapped(schema)))}"
    if option == "regex":
        return f"start: {regex(text)}"
    return gbnf_to_lark(text) if is_gbnf(text) else text


def _held_to_schemas(tool_config: ToolConfig) -> list[Dialect]:
    """The notations in which a grammar may allow calls."""
    return tool_config.dialects if tool_config.is_enforced else tool_config.dialects[:1]


def _text_without_calls(rules: Rules, dialects: Sequence[Dialect]) -> str:
    """Any answer that starts no call. Bare JSON is a call only at the very start, so it is allowed elsewhere."""
    bare = [quoted(each.call.partition("$name")[0]) for each in dialects if not each.marker]
    text = rf"{ANY_TEXT} & ~(/\s*/ {choice(bare)} {ANY_TEXT})" if bare else ANY_TEXT
    return rules.text_without([each.marker for each in dialects if each.marker], text)


def _enforceable(table: TokenTable, tool_config: ToolConfig) -> ToolConfig:
    """Finds the functions whose schemas cannot be enforced, by compiling each alone.

    Such a function gets any arguments, unless it is strict.
    """
    functions, deadline = dict(tool_config.functions), time.monotonic() + _SEARCH_SECONDS
    for name, function in tool_config.functions.items():
        if time.monotonic() > deadline:
            raise ValueError(f"trying its functions takes more than {_SEARCH_SECONDS} seconds")
        try:
            with _refusing("tools", f"The schema of {name!r} in `tools`", "Change it, or leave out `strict`."):
                rules = Rules(table.controls)
                calls = Calls(rules, replace(tool_config, functions={name: function}, is_single=True))
                table.compiler.compiled(rules.source(choice(map(calls.after_marker, _held_to_schemas(tool_config)))))
        except OptionError:
            if function.is_strict:
                raise
            functions[name] = Tool({"type": "object"}, is_strict=False)
    return replace(tool_config, functions=functions)


class _Reply:
    """Compiles the grammars of one constraint."""

    def __init__(
        self, table: TokenTable, answer: str | None, tool_config: ToolConfig | None, opening: Opening | None
    ) -> None:
        self._table, self._answer, self._opening = table, answer, opening
        self._tool_config = (
            tool_config if tool_config and (tool_config.functions or tool_config.forbids_others) else None
        )
        self._in_channels = bool(opening and opening.awaits_channel)

    def grammars(self) -> Grammars:
        opening = self._opening
        direct = self._compiled()  # in any case, as it shows at once if no text fits
        if opening and opening.awaited_tag:
            return Grammars(self._compiled("", opening.awaited_tag))
        return Grammars(direct, list(self._ways_to_think(opening)) if opening and not opening.answer else ())

    def _ways_to_think(self, opening: Opening) -> Iterator[Thinking]:
        """Yields the thinking tags that the template has, or that are tokens. GLM-4.5 breaks the line first."""
        for start, end in () if self._in_channels else THINKING_TAGS.items():
            is_token = self._table.tokenizer.pipeline.token_to_id(words(start)[0]) is not None
            if (is_token or start in opening.template) and opening.closed_tag != end:
                yield Thinking(start.encode(), self._compiled(start, end), start in opening.template)
                if end in SKIPPING_TAGS:
                    yield Thinking(end.encode(), self._compiled(end), may_follow_line_break=False)

    def _compiled(self, thinking_start: str = "", thinking_end: str = "") -> Grammar:
        rules = Rules(self._table.controls)
        calls = Calls(rules, self._tool_config) if self._tool_config and self._tool_config.functions else None
        if self._in_channels or thinking_end == HARMONY.thinking[1]:
            start, text = rules.markup(HARMONY.thinking[0]), rules.text_before(HARMONY.thinking[1])
            rest = choice(self._answers(rules, calls, rules.markup(HARMONY.answer)))
            reply = f"{text if thinking_end else ''} ({start} {text})* {rest}"
        elif thinking_end:
            start = thinking_start and f"{_LINE_BREAKS} {rules.markup(thinking_start)}"
            reply = f"{start} {choice(self._after_thinking(rules, calls, thinking_end))}"
        else:
            reply = f"{rules.markup(thinking_start)} {choice(self._answers(rules, calls))}"
        if self._opening and self._table.tokenizer.has_xtml:
            reply += f" ({rules.markup(XTML.after_answer)})? ({rules.markup(XTML.after_reply)})?"
        written = self._opening.answer if self._opening else ""
        return self._table.compiler.compiled(rules.source(reply), self._answer, written)

    def _after_thinking(self, rules: Rules, calls: Calls | None, end: str) -> Iterator[str]:
        """Yields the ways to go on from the thinking. A call's marker ends it too, so such a call has to fit."""
        tool_config = self._tool_config
        dialects = [each for each in _held_to_schemas(tool_config) if each.marker] if tool_config else []
        text = rules.text_without([end, *(each.marker for each in dialects)])
        yield f"{rules.joined(text, end)} {_LINE_BREAKS} {choice(self._answers(rules, calls))}"
        if calls:
            yield from (f"{rules.joined(text, each.marker)} {calls.after_marker(each)}" for each in dialects)

    def _answers(self, rules: Rules, calls: Calls | None, header: str = "") -> Iterator[str]:
        """Yields the forms of an answer or of calls. `header` comes before an answer that is no call."""
        tool_config = self._tool_config
        if self._answer and not (tool_config and tool_config.is_required):
            yield f"{header} @answer"
        elif tool_config and not calls:  # tool_choice is "none"
            yield f"{header} {_text_without_calls(rules, tool_config.dialects)}"
        if not (tool_config and calls):
            return
        is_free = not (tool_config.is_required or self._answer)
        dialects = tool_config.dialects if is_free else tool_config.dialects[:1]
        text = ANY_TEXT if dialects[0].marker else r"/\s*([^\s{](?s:.*))?/"
        text = rules.text_without([each.marker for each in dialects if each.marker], text) if is_free else ""
        if text:
            yield f"{header} {text}"
        for dialect in dialects:
            start = dialect.after_answer + dialect.marker
            if text and dialect.marker and not header:
                yield f"{rules.joined(text, start)} {calls.after_marker(dialect)}"
            else:
                yield f"{'' if header else _LINE_BREAKS} {rules.markup(start)} {calls.after_marker(dialect)}"


def _compiled(
    table: TokenTable, answer: str | None, tool_config: ToolConfig | None, opening: Opening | None
) -> Grammars:
    try:
        return _Reply(table, answer, tool_config, opening).grammars()
    except _BAD_INPUT:
        if not tool_config or (enforceable := _enforceable(table, tool_config)) == tool_config:
            raise
    return _Reply(table, answer, enforceable, opening).grammars()


def constraint_for(
    table: TokenTable,
    output: tuple[str, Any] | None,
    tool_config: ToolConfig | None,
    opening: Opening | None,
    *,
    ends_late: bool,
) -> Constraint:
    """Makes the constraint that masks one reply's tokens. Replies under the same one share what is compiled.

    `output` is an option such as "schema", with its value. Without an `opening`, the reply has no thinking.
    """
    option = output[0] if output else "tool_choice" if tool_config and tool_config.is_required else "tools"
    with _refusing("tools", "`tools`", "Offer fewer or simpler ones."):
        functions = {name: vars(function) for name, function in tool_config.functions.items()} if tool_config else {}
        tools = _within_limit(json.dumps(functions, ensure_ascii=False, default=repr))
    with _refusing(option, f"`{option}`", "Change it, or leave it out."):
        if not table.end_ids:
            raise ValueError("this model has no end token to finish with")
        text = _as_text(*output) if output else ""
        key = (
            option,
            text,
            tools,
            tool_config
            and (tool_config.is_required, tool_config.is_single, tool_config.forbids_others, tool_config.dialect),
            opening,
        )
        grammars = table.cached(
            key, lambda: _compiled(table, text and _answer_grammar(option, text), tool_config, opening)
        )
    return Constraint(table, option, grammars, ends_late=ends_late)
