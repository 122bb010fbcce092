"""Renders chat templates as transformers does, in a sandbox."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from functools import cache, lru_cache, partial
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from hybridload import system
from hybridload.errors import LibraryError, TemplateError, blaming_library
from hybridload.formats import limits
from hybridload.text.control_tokens import BREAK, ControlTokens
from hybridload.text.messages import IMAGE_TYPES, Message, Turn, checked_turns
from hybridload.text.sandbox import Clock, ExceededError, OutOfTimeError, Sandbox, allowance_for, joined, metered

Render = Callable[[Sequence[Message]], str]
_PROBE = "a question in plain text"

_REMEDY = "To use another template, pass `chat_template` (--chat-template FILE)."
_ESCAPED_BREAK = json.dumps(BREAK).strip('"')  # as a template prints it in ASCII
_clock: ContextVar[Clock | None] = ContextVar("clock", default=None)


class _Generation(Extension):
    """{% generation %} marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _RefusalError(Exception):
    """The template has called raise_exception."""


def _refuse(message: str) -> NoReturn:
    raise _RefusalError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """The tojson filter. Unlike Jinja's own, it keeps the order of keys and does not escape for HTML."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return joined(encoder.iterencode(value))


def _strftime_now(form: str) -> str:
    return datetime.now().strftime(system.time_format(form))


@cache
@blaming_library("jinja2")
def _environment() -> Sandbox:
    sandbox = Sandbox(
        {"tojson": _to_json}, trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": metered("strftime_now", _strftime_now)}
    return sandbox


@lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    return _environment().metered_template(_environment().parse(source))


def _failure(origin: str, problem: object) -> TemplateError:
    return TemplateError(f"The chat template of {origin} {problem}. {_REMEDY}", path=origin)


def _render_once(source: str, origin: str, variables: Mapping[str, Any], messages: Sequence[Message]) -> str:
    try:
        return _compiled(source).render(variables, messages=messages)
    except (LibraryError, ExceededError, OutOfTimeError):
        raise
    except _RefusalError as refusal:
        raise TemplateError(f"The chat template refuses these messages: {refusal}", path=origin) from None
    except jinja2.TemplateSyntaxError as error:
        problem = f"has a mistake on line {error.lineno}: {error.message}"
    except Exception as error:  # a template is a program, and can fail in any way
        problem = f"failed on these messages: {error}"
    raise _failure(origin, problem)


class _WatchedPart(dict[str, Any]):
    """A part of a message that notes whether the template asks for its text, or for an image's type.

    Printing all of it does not count.
    """

    _was_read = False

    def _note(self, key: str) -> None:
        self._was_read |= key == "text" or (key == "type" and super().get(key) in IMAGE_TYPES)

    def __getitem__(self, key: str) -> Any:
        self._note(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None, /) -> Any:
        self._note(key)
        return super().get(key, default)


def _try_parts(render: Render, turns: Sequence[Turn], whole: set[int]) -> tuple[str, set[int]]:
    """Renders with the turns at `whole` in parts. Also returns those of them whose parts were read."""
    parts = {index: [_WatchedPart(part) for part in turns[index].parts or ()] for index in whole}
    text = render([{**turn.joined, "content": parts[i]} if i in whole else turn.joined for i, turn in enumerate(turns)])
    return text, {index for index in whole if any(part._was_read for part in parts[index])}


def _read_role_by_role(render: Render, turns: Sequence[Turn], offered: set[int]) -> set[int]:
    """Finds whose parts are read, one role at a time: a template may read a user's, and fail on a system prompt's."""
    read: set[int] = set()
    for role in {turns[index].joined["role"] for index in offered}:
        try:
            read |= _try_parts(render, turns, {index for index in offered if turns[index].joined["role"] == role})[1]
        except TemplateError:
            continue
    return read


def _with_parts_where_read(render: Render, turns: Sequence[Turn]) -> str:
    if not (offered := {index for index, turn in enumerate(turns) if turn.parts}):
        return render([turn.joined for turn in turns])
    try:
        text, read = _try_parts(render, turns, offered)
        if read == offered:
            return text
    except TemplateError:
        read = _read_role_by_role(render, turns, offered)
    return _try_parts(render, turns, read)[0]


def _in_parts(turn: Turn) -> Turn:
    content = turn.joined.get("content")
    return turn if turn.parts or not content else Turn(turn.joined, [{"type": "text", "text": content}])


def _reads_only_parts(render: Render) -> bool:
    try:
        return _PROBE not in render([{"role": "user", "content": _PROBE}])
    except TemplateError:
        return False


def _in_readable_form(render: Render, turns: Sequence[Turn]) -> str:
    """Renders with a message's parts if the template reads them, and otherwise with their joined text."""
    if any(turn.parts for turn in turns) and _reads_only_parts(render):  # the parts could hide that it loses the texts
        turns = [_in_parts(turn) for turn in turns]
    text = _with_parts_where_read(render, turns)
    question = next((turn for turn in reversed(turns) if turn.joined["role"] == "user"), None)
    if question and not question.parts and (words := (question.joined.get("content") or "").strip()) not in text:
        # A template that reads nothing but parts finds none in a text, and leaves the message out.
        again = _with_parts_where_read(render, [_in_parts(turn) for turn in turns])
        return again if words in again else text
    return text


@contextmanager
def time_limit(origin: str, message_count: int) -> Iterator[Clock]:
    """Gives all renderings inside it one limit of time. Inside another such limit, the outer one holds."""
    if clock := _clock.get():
        yield clock
        return
    seconds = min(limits.TEMPLATE_SECONDS + message_count // 100, limits.TEMPLATE_SECONDS_AT_MOST)  # some are quadratic
    token = _clock.set(clock := Clock(seconds))
    try:
        yield clock
    except OutOfTimeError as error:
        raise _failure(origin, error) from None
    finally:
        _clock.reset(token)


def render(source: str, origin: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    """Renders messages as they are, without escaping. Errors name the file `origin`."""
    if len(source) > limits.TEMPLATE_LENGTH:
        raise _failure(origin, f"has {len(source):,} characters, and may have {limits.TEMPLATE_LENGTH:,}")
    if "{{" not in source and "{%" not in source:  # llama.cpp writes names such as mistral-v7-tekken
        raise _failure(origin, f"is only the name or text {source.strip()!r:.60}, and would leave out every message")
    turns = checked_turns(messages)
    given = {**variables, "messages": [turn.joined for turn in turns], "template": source}
    try:
        with time_limit(origin, len(turns)) as clock, allowance_for(given, clock):
            clock.check()
            return _in_readable_form(partial(_render_once, source, origin, variables), turns)
    except ExceededError as error:
        raise _failure(origin, error) from None


def render_guarded(
    source: str,
    origin: str,
    messages: Sequence[Message],
    variables: Mapping[str, Any],
    named_tokens: Mapping[str, Any],
    controls: ControlTokens,
) -> str:
    """Renders a chat so that only the template and `named_tokens` give control tokens.

    A template that cuts or joins texts can make a control token of what was none. So the chat is rendered again from
    texts that cannot become one, and that output is taken if its control tokens differ.
    """

    def output(messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        return render(source, origin, messages, {**named_tokens, **variables})

    with time_limit(origin, len(messages)):
        given = controls.escaped([list(messages), variables])
        text = controls.with_needed_breaks(output(*given))
        if (isolated := controls.isolated(given, source)) == given:
            return text
        safe = controls.with_needed_breaks(output(*isolated).replace(_ESCAPED_BREAK, BREAK))
        return text if controls.listed(text) == controls.listed(safe) else safe
