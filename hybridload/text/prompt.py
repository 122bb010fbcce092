"""Turns a conversation in the chat-completions form into its prompt, for the library and for every API."""

import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from hybridload.errors import TemplateError
from hybridload.text.control_tokens import BREAK
from hybridload.text.dialects import HARMONY, THINKING_TAGS
from hybridload.text.history import IN_HIDDEN_TAGS, Rewriter, TemplateForm
from hybridload.text.image_tokens import ChatImages, ImageRules, rules_for
from hybridload.text.messages import THINKING, Message, canonical_messages, checked_messages, text_of
from hybridload.text.partings import Partings, partings_of_chat
from hybridload.text.reasoning_effort import (
    EFFORT,
    GPT_OSS_LEVELS,
    LEVELS,
    effort_name,
    nearest,
    with_switches,
    with_thinking_mode,
)
from hybridload.text.tokenizer import Tokenizer, refuse_past_context
from hybridload.text.tools import ToolChoice, ToolConfig, Tools, tool_config_of
from hybridload.text.turn_order import Takes, alternates, in_accepted_order
from hybridload.utils import collector_paused
from hybridload.vision.image_runs import ImageRun

if TYPE_CHECKING:
    from hybridload.text.probing import Prober

_WHOLE_WORDS = re.compile(r"(?<!\S)\w[\w ,.]{0,80}(?!\S)")  # which no template escapes, trims or takes for a command
_SHORT = 256  # tokens; running so few again costs too little to ask the template where the next prompt will part


@dataclass(frozen=True)
class ChatPrompt:
    """A conversation that is ready for the model."""

    prompt: list[int]
    tool_config: ToolConfig | None  # what the reply may call
    template: str
    continued: str = ""  # the assistant's text that the reply goes on from
    partings: Partings | None = None  # None for a short prompt
    images: Sequence[ImageRun] = ()


def prepared_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    tools: Tools | None,
    tool_choice: ToolChoice,
    template_args: Mapping[str, Any] | None,
    *,
    single_call: bool,
    context: int,
    continue_final_message: bool = False,
    late_tools: Tools = (),
    has_states: bool = False,
    open_tower: Callable[[], ImageRules] | None = None,
) -> ChatPrompt:
    """Fits a conversation to the model's template, so that no message, thinking or tool is lost or refused.

    `continue_final_message` has an effect only if the last message is the assistant's, and has no calls.
    `late_tools` may be called too, but only the messages describe them.
    `has_states` says that the model has recurrent or sliding-window states, which are saved at the `partings`.
    `open_tower` is called if there are images. Without it, they are left out.
    """
    with collector_paused():  # Jinja is slow to import, and would set off a full collection before the first token
        from hybridload.text.template import time_limit

    refuse_past_context(len(checked_messages(messages)), context)  # every message is a token at least
    rules = rules_for(messages, open_tower) if open_tower else None
    images = ChatImages(tokenizer, rules, context) if rules else None
    messages = canonical_messages(messages, images.mark if images else None)
    tool_config = tool_config_of([*(tools or ()), *late_tools] if late_tools else tools, tool_choice, single_call)
    last = messages[-1]
    continues = continue_final_message and last["role"] == "assistant" and "tool_calls" not in last
    with time_limit(tokenizer.settings.origin, len(messages)):
        writer = _PromptWriter(tokenizer, tools if tool_config else None, template_args or {}, context, images)
        if late_tools and not tools:
            messages = Rewriter(writer.form, tokenizer.controls).with_calling_explained(messages, late_tools[0])
        text = writer.continuing(messages) if continues else writer.prompt(messages)
    tool_config = tool_config and replace(tool_config, dialect=writer.form.dialect)

    def render(other: Sequence[Message]) -> str:
        with time_limit(tokenizer.settings.origin, len(other)):
            return writer.prompt(other)

    def encode(text: str, context: int | None = None) -> tuple[list[int], Sequence[ImageRun]]:
        return images.encode(text, context) if images else (tokenizer.encode_rendered(text, context), ())

    (prompt, runs), partings = encode(text, context), None
    if len(prompt) > _SHORT:
        partings = partings_of_chat(messages, text, prompt, render, lambda text: encode(text)[0], has_states=has_states)
    return ChatPrompt(prompt, tool_config, writer.template, text_of(last) if continues else "", partings, runs)


def _excerpts(messages: Sequence[Message], tools: Tools | None) -> Iterator[str]:
    """A few words of each thing that the prompt must have. A template may leave out the thinking of finished turns."""
    texts, thinking = list[str](), list[str]()
    for message, following in zip_longest(messages, messages[1:]):
        text = text_of(message)
        if message["role"] == "assistant":  # its text may hold thinking, in tags of any spelling
            text = "" if text.lstrip().startswith(("<", "[")) else text.rpartition(">")[2].rpartition("]")[2]
        values = (each for call in message.get("tool_calls", ()) for each in call["function"]["arguments"].values())
        texts += [text, *(value for value in values if isinstance(value, str))]
        is_answer = message["role"] == "assistant" and "tool_calls" not in message
        if message["role"] == "user" or (is_answer and not (following and "tool_calls" in following)):
            thinking = []
        if following is None or "tool_calls" in message or "tool_calls" in following:
            thinking.append(message.get(THINKING, ""))
    texts += [tool["function"]["name"] for tool in tools or () if "function" in tool]
    return (found[0].strip() for text in (*texts, *thinking) if (found := _WHOLE_WORDS.search(text)))


def _count_missing(excerpts: Sequence[str], prompt: str) -> int:
    prompt, missing, at = prompt.replace(BREAK, ""), 0, 0
    for excerpt in excerpts:
        if (found := prompt.find(excerpt, at)) >= 0:  # most come in order, which keeps the search linear
            at = found
        else:
            missing += excerpt not in prompt and json.dumps(excerpt)[1:-1] not in prompt
    return missing


class _PromptWriter:
    """Renders canonical messages in the first form in which the template shows them all."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        tools: Tools | None,
        arguments: Mapping[str, Any],
        context: int,
        images: ChatImages | None,
    ) -> None:
        self._tokenizer, self._tools, self._context, self._images = tokenizer, tools, context, images
        self.template = tokenizer.template_for(tools)
        self._arguments = with_thinking_mode(with_switches(arguments), self.template)
        if (name := effort_name(self.template)) and isinstance(effort := self._arguments.get(EFFORT), str):
            del self._arguments[EFFORT]
            if level := self._nearest_level(effort):
                self._arguments.setdefault(name, level)
        self._prober = self._probed()
        self.form = replace(self._prober.form, dialect=HARMONY) if tokenizer.has_channels else self._prober.form

    def _nearest_level(self, effort: str) -> str | None:
        if effort not in LEVELS:
            return effort
        return nearest(effort, GPT_OSS_LEVELS if self._tokenizer.has_channels else self._probed().effort_levels)

    def _probed(self) -> "Prober":
        from hybridload.text.probing import prober_for

        return prober_for(self.template, {**self._tokenizer.settings.named, **self._arguments})

    def _attempts(self, messages: Sequence[Message]) -> Iterator[tuple[list[Message], Tools]]:
        """Yields the chat in the form that the probes found, and then in others for a template that fails on it."""
        form, tools = self.form, bool(self._tools)
        forms = [
            form,
            replace(form, has_system=False),
            replace(form, reasoning_field=IN_HIDDEN_TAGS),
            replace(form, has_tools=form.has_tools and not tools),
        ]
        for each in dict.fromkeys(forms):
            yield self._fitted(messages, each, partial(self._prober.takes, each, tools and each.has_tools))
        plain = replace(forms[2], has_tools=False, has_system=False, has_calls=False, has_results=False)
        turns, no_tools = self._fitted(messages, plain, alternates)
        yield turns, no_tools
        if len(turns) > 1:  # for a template that shows just one message
            labelled = [text for turn in turns for text in (f"{turn['role'].title()}:", text_of(turn))]
            yield (
                [{"role": "user", "content": Rewriter(plain, self._tokenizer.controls).paragraphs(labelled)}],
                no_tools,
            )

    def _fitted(self, messages: Sequence[Message], form: TemplateForm, takes: Takes) -> tuple[list[Message], Tools]:
        rewriter, tools = Rewriter(form, self._tokenizer.controls), self._tools or ()
        if tools and not form.has_tools:
            messages, tools = rewriter.with_tools_described(messages, tools), ()
        messages = list(rewriter.with_calls(list(rewriter.with_thinking_as_text(messages))))
        messages = rewriter.with_remarks_kept(in_accepted_order(messages, rewriter, takes))
        return [rewriter.with_thinking_in_place(each) for each in messages], rewriter.completed_tools(tools)

    def _rendered(self, messages: Sequence[Message], tools: Tools, arguments: Mapping[str, Any]) -> str:
        def render(messages: Sequence[Message]) -> str:
            return self._tokenizer.chat_text(messages, tools, arguments, context=self._context, source=self.template)

        return self._images.rendered(messages, render) if self._images else render(messages)

    def prompt(self, messages: Sequence[Message], *, starts_reply: bool = True) -> str:
        """Renders the chat in the form that loses least. If the template refuses all, raises its first refusal."""
        excerpts, outcomes, refusals, tried = list(_excerpts(messages, self._tools)), [], [], []
        arguments = self._arguments if starts_reply else self._arguments | {"add_generation_prompt": False}
        for fitted in self._attempts(messages):
            if fitted in tried:
                continue
            tried.append(fitted)
            try:
                text = self._rendered(*fitted, arguments)
            except TemplateError as refusal:
                refusals.append(refusal)
                continue
            if not (missing := _count_missing(excerpts, text)):
                return text
            outcomes.append((missing, text))
        if not outcomes:
            raise refusals[0]
        return min(outcomes, key=lambda outcome: outcome[0])[1]

    def continuing(self, messages: Sequence[Message]) -> str:
        """A prompt that ends with the text of the last message, which is the assistant's."""
        *earlier, last = messages
        text = text_of(last)
        start = next((tag for tag in THINKING_TAGS if text.startswith(tag)), "")
        if THINKING in last or (text and not start):
            end = secrets.token_hex()  # shows where the text ends, and keeps the template from trimming it
            whole = self.prompt([*earlier, {**last, "content": text + end}], starts_reply=False)
            if end in whole:
                return whole[: whole.index(end)]
        # The text goes where the model would have written it. Its thinking tags are meant.
        prompt = self.prompt(earlier or [{"role": "user", "content": ""}])
        if start and (opened := re.search(rf"{re.escape(start)}\s*({re.escape(THINKING_TAGS[start])}\s*)?\Z", prompt)):
            prompt = prompt[: opened.start()]
        tags = f"({re.escape(start)}|{re.escape(THINKING_TAGS[start])})" if start else "(?!)"
        pieces = re.split(tags, text, maxsplit=2)
        return prompt + "".join(
            each if index % 2 else self._tokenizer.escaped(each) for index, each in enumerate(pieces)
        )
