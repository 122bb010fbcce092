"""A reply as the API's objects: whole, or chunk by chunk."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from hybridload.generation.reply import Reply
from hybridload.server.tool_calls import ToolCalls
from hybridload.text.reply_text import Piece

Document = dict[str, Any]


def _usage(reply: Reply) -> Document:
    stats = reply.stats
    return {
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": stats.new_tokens,
        "total_tokens": stats.prompt_tokens + stats.new_tokens,
        "prompt_tokens_details": {"cached_tokens": stats.cached_tokens},
    }


class Answer(ABC):
    """Is fed a reply's pieces, and hands out what is new since it was last asked."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model_name: str) -> None:
        self._heading = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model_name}

    @abstractmethod
    def feed(self, piece: Piece, *, last: bool = False) -> None: ...

    @abstractmethod
    def _news(self, *, streamed: bool) -> Document:
        """The fields of a choice that hold its text."""

    @property
    def is_complete(self) -> bool:
        """Whether the model need not go on."""
        return False

    def _finish_reason(self, reply: Reply) -> str:
        return "length" if reply.stop_reason in ("length", "context") else "stop"

    def _document(self, kind: str, news: Document, reply: Reply | None = None) -> Document:
        choice = {"index": 0, **news, "logprobs": None, "finish_reason": reply and self._finish_reason(reply)}
        return {**self._heading, "object": kind, "choices": [choice]}

    def chunks(self, reply: Reply | None, *, with_usage: bool) -> Iterator[Document]:
        """What is new, if anything; and once there is a `reply`, how it ended."""
        if any((news := self._news(streamed=True)).values()):
            yield self._document(self.chunk_object, news)
        if reply:
            yield self._document(self.chunk_object, self._news(streamed=True), reply)
        if reply and with_usage:
            yield {**self._heading, "object": self.chunk_object, "choices": [], "usage": _usage(reply)}

    def whole(self, reply: Reply) -> Document:
        return {**self._document(self.whole_object, self._news(streamed=False), reply), "usage": _usage(reply)}


class TextAnswer(Answer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    _text = ""

    def feed(self, piece: Piece, *, last: bool = False) -> None:
        self._text += piece.text

    def _news(self, *, streamed: bool) -> Document:
        text, self._text = self._text, ""
        return {"text": text}


class ChatAnswer(Answer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model_name: str, tool_calls: ToolCalls | None) -> None:
        super().__init__(model_name)
        self._tool_calls, self._calls = tool_calls, tool_calls.calls if tool_calls else []
        self._unsent = {"role": "assistant", "content": ""}
        self._calls_sent = 0

    def feed(self, piece: Piece, *, last: bool = False) -> None:
        text = self._tool_calls.feed(piece.text, last=last) if self._tool_calls else piece.text
        for name, more in (("reasoning_content", piece.thinking), ("content", text)):
            if more:
                self._unsent[name] = self._unsent.get(name, "") + more

    @property
    def is_complete(self) -> bool:
        return bool(self._tool_calls and self._tool_calls.is_full)

    def _finish_reason(self, reply: Reply) -> str:
        reason = super()._finish_reason(reply)
        return "tool_calls" if self._calls and (reason == "stop" or self.is_complete) else reason

    def _news(self, *, streamed: bool) -> Document:
        message: Document = self._unsent
        calls = list(enumerate(self._calls))[self._calls_sent :]
        self._unsent, self._calls_sent = {}, len(self._calls)
        if streamed:
            return {"delta": message | ({"tool_calls": [{"index": i, **call} for i, call in calls]} if calls else {})}
        if calls:
            message |= {"content": message["content"] or None, "tool_calls": self._calls}
        return {"message": message}
