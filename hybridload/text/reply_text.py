"""Turns a reply's tokens into pieces of answer, thinking and tool calls, as they come."""

import codecs
import re
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from hybridload.text.dialects import HARMONY, SKIPPING_TAGS, THINKING_TAGS, XTML, XTML_BRACKETS, words
from hybridload.text.stops import Role, StopStrings, undecided
from hybridload.text.tokenizer import Tokenizer
from hybridload.text.tool_calls import CallPiece, CallReader, TrailingCalls
from hybridload.text.tools import ToolConfig

TAGS = tuple(words(tag)[0] for pair in THINKING_TAGS.items() for tag in pair)
_FIRST_TAGS = (*THINKING_TAGS, *SKIPPING_TAGS)
_CHANNEL, _BODY, _HEADER_STARTS = "<|channel|>", "<|message|>", ("<|end|>", "<|start|>", "<|channel|>")
_FORMAT, _RECIPIENT = "<|constrain|>", "to=functions."
_END_TOKENS = 24  # enough to hold whatever a template writes to open a reply
_MEANINGFUL = {*TAGS, "<tool_call>", "</tool_call>"}  # control tokens that stay in the text


@dataclass(frozen=True)
class Opening:
    """How a prompt opens the reply: inside the thinking, inside the answer, or before either."""

    awaited_tag: str | None = None  # what ends the thinking, if the prompt has begun it and has not ended it
    awaits_channel: bool = False  # whether the reply starts with the header of one of gpt-oss's messages
    closed_tag: str | None = None  # the tag with which the prompt has just ended the thinking
    answer: str = ""  # the start of the answer, if the prompt ends in one
    template: str = ""  # of a chat

    @classmethod
    def of(cls, prompt: Sequence[int], tokenizer: Tokenizer, template: str = "", continued: str = "") -> "Opening":
        """Reads the end of a prompt. `continued` is the assistant's text that the prompt ends in."""
        last = prompt[-_END_TOKENS - len(continued.encode(errors="replace")) :]
        end = b"".join(map(tokenizer.token_bytes, last)).decode(errors="replace")
        awaits_channel = tokenizer.has_channels and not continued and end.endswith("<|start|>assistant")
        before = (end.rpartition(continued.strip())[0] if continued.strip() else end).rstrip()
        for start, closing in [HARMONY.thinking] if tokenizer.has_channels else THINKING_TAGS.items():
            if before.endswith(start) or continued.lstrip().startswith(start):
                _, is_closed, answer = continued.partition(closing)
                if not is_closed:
                    return cls(awaited_tag=closing, template=template)
                return cls(closed_tag=closing, answer=answer.lstrip("\n"), template=template)
        closed = next((closing for closing in THINKING_TAGS.values() if before.endswith(closing)), None)
        return cls(None, awaits_channel, closed, continued, template)


class TagSplitter:
    """Splits a reply that opens with a tag such as <think> into thinking and answer. Later tags are only text."""

    markers = TAGS

    def __init__(self, opening: Opening, *, is_continued: bool) -> None:
        self._closing = opening.awaited_tag
        self._at_start = not (self._closing or is_continued)
        # The line breaks after a tag belong to neither side.
        self._trimming = bool(self._closing) and not is_continued
        self._held = ""

    @property
    def is_thinking(self) -> bool:
        return bool(self._closing)

    @property
    def thinking_end(self) -> str:
        """The closing tag, with the line breaks that templates put around </think> and around no other tag."""
        return f"\n{self._closing}\n\n" if self._closing == "</think>" else self._closing or ""

    def feed(self, text: str, *, last: bool) -> tuple[str, str]:
        """Returns what is now sure to be thinking, and what is sure to be answer."""
        text, self._held, thinking = self._held + text, "", ""
        if self._at_start:
            bare = text.lstrip()
            if opening := next((start for start in _FIRST_TAGS if bare.startswith(start)), None):
                text, self._closing, self._trimming = bare.removeprefix(opening), THINKING_TAGS.get(opening), True
            elif not last and any(start.startswith(bare) for start in _FIRST_TAGS):
                self._held = text
                return "", ""
            self._at_start = False
        if self._closing:
            thinking, closed, text = self._trimmed(text).partition(self._closing)
            if closed:
                thinking, self._closing, self._trimming = thinking.rstrip(), None, True
            elif not last:
                sure = len(thinking[: len(thinking) - undecided(thinking, [self._closing])].rstrip())
                thinking, self._held = thinking[:sure], thinking[sure:]
        return thinking, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._trimming:
            text = text.lstrip("\n")
            self._trimming = not text
        return text


class ChannelSplitter:
    """Splits a reply of gpt-oss, which is several messages with headers. The analysis channel is the thinking."""

    markers = (_BODY, _FORMAT, *_HEADER_STARTS)

    def __init__(self, opening: Opening, functions: Collection[str]) -> None:
        self._header: str | None = "" if opening.awaits_channel else None
        self._functions = functions
        self._is_analysis = bool(opening.awaited_tag)
        self.call_opening = ""  # if the last token ended the header of a call; its parts come in any order

    @property
    def is_thinking(self) -> bool:
        return self._is_analysis and self._header is None

    @property
    def thinking_end(self) -> str:
        """The end of an analysis message. The model then chooses the channel of its next one."""
        return HARMONY.thinking[1]

    def feed(self, text: str, *, last: bool) -> tuple[str, str]:
        """Takes one token's text, and returns it as thinking or as answer."""
        self.call_opening = ""
        if text in _HEADER_STARTS:
            self._header = (self._header or "") + text
        elif self._header is None:
            text = "" if text == _FORMAT else text
            return (text, "") if self._is_analysis else ("", text)
        elif text == _BODY:
            if name := self._recipient(self._header):
                self.call_opening = HARMONY.call.removesuffix("$arguments").replace("$name", name)
            self._is_analysis = f"{_CHANNEL}analysis" in self._header and not self.call_opening
            self._header = None
        else:
            self._header += text
        return "", ""

    def _recipient(self, header: str) -> str:
        """The offered function that the header addresses, if any. A name may hold a space."""
        rest = header.partition(_RECIPIENT)[2]
        named = (
            name for name in self._functions if rest.startswith(name) and not re.match(r"[^\s<]", rest[len(name) :])
        )
        return max(named, key=len, default="")


class XtmlSplitter:
    """Splits a reply of Kimi-K3, whose thinking and answer are elements. Only the tags of calls stay in the text."""

    markers = XTML_BRACKETS
    thinking_end = XTML.thinking[1]
    _DROPPED = (*words("".join(XTML.thinking)), XTML.after_answer, XTML.after_reply)

    def __init__(self, opening: Opening) -> None:
        self._in_thinking = bool(opening.awaited_tag)
        self._tag = ""  # what may become one that divides the reply

    @property
    def is_thinking(self) -> bool:
        return self._in_thinking and not self._tag

    def feed(self, text: str, *, last: bool) -> tuple[str, str]:
        """Takes one token's text, and returns what is now sure to be thinking, and what is sure to be answer."""
        if text in self.markers[:2]:
            text, self._tag = self._tag, text
        elif self._tag:
            tag, text, self._tag = self._tag + text, "", ""
            if tag in (*self._DROPPED, XTML.opening):
                self._in_thinking, text = tag == XTML.thinking[0], "" if tag in self._DROPPED else tag
            elif any(each.startswith(tag) for each in (*self._DROPPED, XTML.opening)):
                self._tag = tag
            else:
                text = tag
        return (text, "") if self._in_thinking else ("", text)


@dataclass(frozen=True)
class Piece:
    """What a reply has gained: whole characters of its answer, or of its thinking."""

    text: str = ""
    thinking: str = ""
    content: str = field(default="", compare=False, repr=False)  # the text without the markup of any call
    calls: tuple[CallPiece, ...] = field(default=(), compare=False, repr=False)


def joined(first: Piece, second: Piece) -> Piece:
    """Joins two consecutive pieces."""
    return Piece(
        first.text + second.text,
        first.thinking + second.thinking,
        first.content + second.content,
        first.calls + second.calls,
    )


class ReplyText:
    """Decodes one reply, token by token. `continued` is the assistant's text that the prompt ends in, if any."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stop: Sequence[str],
        *,
        split_thinking: bool,
        tool_config: ToolConfig | None = None,
        keeps_space: bool = False,
        continued: str = "",
    ) -> None:
        self._tokenizer = tokenizer
        # Not tokenizers' DecodeStream, which fails for good once a stray byte token follows a character made of them.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        opening = Opening.of(prompt, tokenizer, continued=continued)
        self._splitter: ChannelSplitter | XtmlSplitter | TagSplitter | None = None
        if split_thinking and tokenizer.has_channels:
            self._splitter = ChannelSplitter(opening, tool_config.functions if tool_config else ())
        elif split_thinking and tokenizer.has_xtml:
            self._splitter = XtmlSplitter(opening)
        elif split_thinking:
            self._splitter = TagSplitter(opening, is_continued=bool(continued))
        self._calls = tool_config and CallReader(tool_config)
        if self._calls:
            self._calls.feed(opening.answer, shown=False)  # it may have begun a call
        self._trailing = TrailingCalls(tool_config) if tool_config and isinstance(self._splitter, TagSplitter) else None
        # Calls' markers that the text leaves out, each with its place in the answer, which stop strings may hold back.
        self._hidden = deque[tuple[int, str]]()
        self._answered = self._released = 0
        self._markers = self._splitter.markers if self._splitter else ()
        self._stops = StopStrings(stop, self._markers)
        # SentencePiece starts an answer with the space that it puts before any text.
        self._drops_space = not (tokenizer.is_byte_level or keeps_space or continued) and (
            prompt[-1] in tokenizer.control_ids or tokenizer.token_bytes(prompt[-1])[-1:] in b"\n"
        )

    @property
    def is_thinking(self) -> bool:
        """Whether the next token belongs to the thinking. A call that is under way inside it does not."""
        return bool(self._splitter and self._splitter.is_thinking and not (self._trailing and self._trailing.is_held))

    @property
    def thinking_end(self) -> str:
        """The text, with its control tokens spelled out, that would end the present thinking."""
        return self._splitter.thinking_end if self._splitter else ""

    @property
    def stopped(self) -> bool:
        """Whether a stop string, or the only call that is allowed, has ended the reply."""
        return self._stops.found or bool(self._calls and self._calls.is_full)

    def feed(self, token_id: int) -> Piece:
        """Takes the next token, and returns what is now sure of the reply."""
        text, role = self._read(token_id)
        self._stops.watch(text, role)
        if role is Role.HIDDEN and self._calls and text in self._calls.markup and not self.stopped:
            return self._pass_on("", last=False, hidden=text)
        is_dropped = role is Role.HIDDEN or (role is Role.MARKER and self.stopped)
        return self._pass_on("" if is_dropped else text, last=self.stopped)

    def finish(self) -> Piece:
        """Returns what was held back. The bytes of a character that the reply's end cut short are dropped."""
        return Piece() if self.stopped else self._pass_on("", last=True)

    def _read(self, token_id: int) -> tuple[str, Role]:
        data = self._tokenizer.token_bytes(token_id)
        if token_id not in self._tokenizer.control_ids:
            if self._drops_space:
                data, self._drops_space = data.removeprefix(b" "), False
            return self._decoder.decode(data), Role.TEXT
        self._decoder.reset()
        if (text := data.decode()) in self._markers:
            return text, Role.MARKER
        return text, Role.TEXT if text in _MEANINGFUL else Role.HIDDEN

    def _pass_on(self, text: str, *, last: bool, hidden: str = "") -> Piece:
        """Sends a token's text through each filter. `hidden` is a control token of a call, in place of a text."""
        # After a call's marker, no thinking can start.
        thinking, text = self._splitter.feed(text, last=last or bool(hidden)) if self._splitter else ("", text)
        if isinstance(self._splitter, ChannelSplitter):
            hidden = self._splitter.call_opening
        parts = [(text, True), (hidden, False)]
        if self._trailing:
            thinking, parts = self._less_trailing_calls(self._trailing, thinking, text, hidden, last=last)
        for part, is_shown in parts:
            if is_shown:
                self._answered += len(part)
            elif part:
                self._hidden.append((self._answered, part))
        text = self._stops.release("".join(part for part, is_shown in parts if is_shown), last=last)
        if not self._calls:
            return Piece(text, thinking, content=text)
        self._feed_calls(self._calls, text)
        return Piece(text, thinking, *self._calls.delta(last=last or self._stops.found))

    def _less_trailing_calls(
        self, trailing: TrailingCalls, thinking: str, text: str, hidden: str, *, last: bool
    ) -> tuple[str, list[tuple[str, bool]]]:
        """Returns the thinking, and the answer in parts that are shown or not.

        Models start a call without ending their thinking. If nothing follows such calls, they are the answer.
        """
        trailing.feed(thinking)
        if self._splitter and self._splitter.is_thinking:
            trailing.feed(hidden, shown=False)
            hidden = ""
        parts = [(text, True), (hidden, False)]
        if text.strip() or hidden:
            self._trailing = None
            return trailing.release(), parts
        thinking = trailing.thinking(last=last)
        if last and trailing.is_held:
            return thinking, trailing.calls() + parts
        return thinking + (trailing.release() if last else ""), parts

    def _feed_calls(self, calls: CallReader, text: str) -> None:
        start, done = self._released, 0
        self._released += len(text)
        while self._hidden and self._hidden[0][0] <= self._released:
            place, marker = self._hidden.popleft()
            calls.feed(text[done : place - start])
            calls.feed(marker, shown=False)
            done = place - start
        calls.feed(text[done:])
