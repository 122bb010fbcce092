"""Takes calls written as <tool_call>{"name": ..., "arguments": {...}}</tool_call> out of a reply, as it comes."""

import json
import uuid
from typing import Any

from hybridload.server.parameters import parse_json
from hybridload.text.reply_text import _undecided

_OPENING, _CLOSING = "<tool_call>", "</tool_call>"


def _call_in(body: str) -> dict[str, Any] | None:
    """In the API's form. None if `body` is no call."""
    try:
        written = parse_json(body)
        arguments = written.get("arguments", written.get("parameters")) or {}
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, AttributeError, RecursionError):
        return None
    if not isinstance(written.get("name"), str) or not isinstance(arguments, dict):
        return None
    function = {"name": written["name"], "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


def _body_length(text: str) -> int | None:
    """Where the closing tag is, if it has come. One inside a JSON string does not count."""
    quoted, escaped = False, False
    for index, character in enumerate(text if _CLOSING in text else ""):
        if not quoted and text.startswith(_CLOSING, index):
            return index
        quoted = (quoted != (character == '"' and not escaped)) and character != "\n"
        escaped = character == "\\" and not escaped
    return None


class ToolCalls:
    """What only looks like a call stays text. The blank space around a call is dropped with it."""

    def __init__(self, most: float) -> None:
        self.calls: list[dict[str, Any]] = []
        self._most, self._held, self._after_call = most, "", False

    @property
    def is_full(self) -> bool:
        return len(self.calls) >= self._most

    def feed(self, text: str, *, last: bool) -> str:
        """Returns the text that is now sure to be no call."""
        held, passed = self._held + text, ""
        while not self.is_full:
            if self._after_call:
                held = held.lstrip()
            before, opened, rest = held.partition(_OPENING)
            length = _body_length(rest)
            if not opened or (length is None and not last):
                sure = before if opened else before[: len(before) - _undecided(before, [_OPENING])]
                sure = held if last else sure.rstrip()
                self._held = held[len(sure) :]
                self._after_call &= not sure
                return passed + sure
            body = rest[:length]
            written = before + opened + rest[: len(body) + len(_CLOSING)]
            call = _call_in(body)
            self.calls += [call] if call else []
            passed += before.rstrip() if call else written
            held, self._after_call = held[len(written) :], call is not None
        return passed
