"""`Tokenizer`: turns text and chats into token ids, and ids back into text."""

import copy
import itertools
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from hybridload.errors import ContextError, OptionError, TemplateError, require_extra
from hybridload.text.control_tokens import BREAK, ControlTokens
from hybridload.text.dialects import HARMONY, XTML, XTML_BRACKETS, turn_endings
from hybridload.text.encoder_vocabularies import with_space_mark
from hybridload.text.generation_config import SamplingDefaults
from hybridload.text.hf_tokenizers import Document, TokenizerPipeline, library_tokenizer, serialized
from hybridload.text.messages import Message, checked_turns
from hybridload.text.vocabulary import SPACE, byte_alphabet, replace_step

if TYPE_CHECKING:
    import transformers

CONTROL_SHAPE = re.compile(r"<[|｜].+[|｜]>")  # such tokens delimit turns even where they are not marked special
_SURROGATE = re.compile("[\ud800-\udfff]")
_SLICE = 2**15  # characters; tokenizing so many takes some milliseconds, and some megabytes


@dataclass
class TextSettings:
    """A tokenizer's settings apart from its vocabulary: special tokens, chat templates and sampling defaults."""

    origin: str
    named: dict[str, str] = field(default_factory=dict)  # "bos_token" and the like
    before: Sequence[int] = ()  # ids put around a raw text
    after: Sequence[int] = ()
    end_ids: Sequence[int] = ()
    unused_ids: Sequence[int] = ()
    templates: dict[str, str] = field(default_factory=dict)  # "default", and any others
    sampling: SamplingDefaults = field(default_factory=SamplingDefaults)


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise OptionError(f"Only text can be encoded, not {text!r:.80}.", option="text")
    return _SURROGATE.sub("\ufffd", text)


def refuse_past_context(tokens: int, context: int) -> None:
    """Raises if a rough count of a prompt's tokens is well past the context. The exact count is judged later."""
    if tokens > 1.1 * context + 16:
        raise ContextError(
            f"The prompt has {tokens:,} tokens or more, and the context holds {context:,}. "
            "Shorten it, or load the model with a larger `context` (--context).",
            tokens=tokens,
            limit=context,
        )


class Tokenizer:
    """A model's tokenizer with its chat templates.

    Public: `encode`, `decode`, `encode_chat` (without their `context`) and `to_transformers`.
    """

    def __init__(self, pipeline: TokenizerPipeline, settings: TextSettings) -> None:
        self.pipeline, self.settings = pipeline, settings
        self.added, self.size, self.is_byte_level = pipeline.added, pipeline.size, pipeline.is_byte_level

    def encode(self, text: str, add_special_tokens: bool = True, *, context: int | None = None) -> list[int]:
        """The token ids of a text. With `add_special_tokens`, the model's start token, if it wants one, comes first.

        Here and in `encode_chat`, a prompt far past `context` is refused before it is tokenized.
        """
        self._refuse_huge(text, context)
        ids = self.ids_of(_checked(text))
        return [*self.settings.before, *ids, *self.settings.after] if add_special_tokens else ids

    def _refuse_huge(self, text: object, context: int | None) -> None:
        """Raises if a text is far past the context.

        Tokenizing takes a hundred bytes for each character, so a long text is first counted a slice at a time.
        """
        if context and isinstance(text, str) and len(text) > max(_SLICE, 4 * context):
            tokens = 0
            for start in range(0, len(text), _SLICE):
                tokens += len(self.ids_of(_checked(text[start : start + _SLICE].replace(BREAK, ""))))
                refuse_past_context(tokens, context)

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """The text of some token ids."""
        numbers = [operator.index(each) for each in ids]
        if outside := [each for each in numbers if not 0 <= each < 2**32]:
            raise OptionError(f"{outside[0]} is not a token id.", option="ids")
        return self.text_of(numbers, skip_special_tokens)

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_args: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        context: int | None = None,
    ) -> list[int]:
        """The token ids of the chat template's output. Control tokens spelled out inside a message stay text."""
        text = self.chat_text(messages, tools, template_args, add_generation_prompt, context=context)
        return self.encode_rendered(text, context)

    def encode_rendered(self, text: str, context: int | None) -> list[int]:
        """The ids of what `chat_text` returned."""
        self._refuse_huge(text, context)
        return self.ids_of(_checked(text), guarded=BREAK in text)

    def chat_text(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_args: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        *,
        context: int | None = None,
        source: str | None = None,
    ) -> str:
        """Renders a chat with the model's template, or with `source`.

        A control token that does not come from the template is escaped, with a BREAK inside it.
        """
        from hybridload.text.template import render_guarded  # Jinja is slow to import

        turns, source, named = checked_turns(messages), source or self.template_for(tools), self.settings.named
        questions = (turn.joined.get("content") or "" for turn in turns if turn.joined["role"] in ("user", "tool"))
        self._refuse_huge("".join(questions), context)
        given = {"add_generation_prompt": add_generation_prompt, "documents": None, **(template_args or {})}
        tokens = named | {name: given.pop(name) for name in list(given) if name in named}
        variables = given | {"tools": tools or None}
        return render_guarded(source, self.settings.origin, messages, variables, tokens, self.controls)

    def template_for(self, tools: Sequence[Mapping[str, Any]] | None) -> str:
        """The chat template to use with these tools, or without any. Raises if the model has none."""
        templates = self.settings.templates
        if not (source := (tools and templates.get("tool_use")) or templates.get("default")):
            raise TemplateError(
                f"{self.settings.origin} has no chat template, so it is probably a base model. Use `generate`, "
                "or pass `chat_template` (--chat-template FILE).",
                path=self.settings.origin,
            )
        return source

    def to_transformers(self) -> "transformers.PreTrainedTokenizerFast":
        """The same tokenizer, with its special tokens and template, as transformers' class."""
        require_extra("torch", "Tokenizer.to_transformers()", "transformers")
        from transformers import PreTrainedTokenizerFast

        standalone = library_tokenizer(serialized(self.standalone()))
        return PreTrainedTokenizerFast(tokenizer_object=standalone, **self.transformers_settings())

    def standalone(self) -> Document:
        """A tokenizer.json that adds the start and end tokens itself."""
        before, after = self.settings.before, self.settings.after
        texts = {index: self.pipeline.id_to_token(index) for index in (*before, *after)}

        def special(ids: Sequence[int]) -> list[Document]:
            return [{"SpecialToken": {"id": texts[index], "type_id": 0}} for index in ids]

        def surrounded(sequence: str) -> list[Document]:
            return [*special(before), {"Sequence": {"id": sequence, "type_id": 0}}, *special(after)]

        processor = {
            "type": "TemplateProcessing",
            "single": surrounded("A"),
            "pair": surrounded("A") + surrounded("B"),
            "special_tokens": {text: {"id": text, "ids": [index], "tokens": [text]} for index, text in texts.items()},
        }
        document = self.pipeline.document()
        # An encoder's own processor stays, as only that knows how two texts are joined.
        has_own = before and after and self.pipeline.encode("", add_special_tokens=True) == [*before, *after]
        return document if has_own else document | {"post_processor": processor}

    def transformers_settings(self) -> dict[str, Any]:
        """The arguments that transformers' tokenizer needs beside `standalone()`."""
        named, templates = self.settings.named, self.settings.templates
        padding = {"pad_token": named["eos_token"]} if "eos_token" in named else {}
        template = templates.get("default") if len(templates) < 2 else dict(templates)
        return {
            **padding,
            **named,
            "chat_template": template,
            "padding_side": "left",
            "clean_up_tokenization_spaces": False,
        }

    def with_template(self, source: str) -> "Tokenizer":
        """A copy that has this chat template in place of its own."""
        twin = copy.copy(self)
        twin.settings = replace(self.settings, templates={"default": source})
        return twin

    def ids_of(self, text: str, *, guarded: bool = False) -> list[int]:
        """Tokenizes a text with no checks and no start token. With `guarded`, escaped control tokens stay text."""
        return (self._guarded if guarded else self.pipeline).encode(text)

    def text_of(self, ids: list[int], skip_special_tokens: bool) -> str:
        """Decodes token ids that are known to be valid."""
        texts = []
        for verbatim, run in itertools.groupby(ids, self._verbatim_ids.__contains__):
            if verbatim:
                tokens = [self.added[index] for index in run]
                texts += [token.content for token in tokens if not (skip_special_tokens and token.special)]
            else:
                texts.append(self.pipeline.decode(list(run), skip_special_tokens=bool(skip_special_tokens)))
        return "".join(texts)

    @cached_property
    def _verbatim_ids(self) -> frozenset[int]:
        """Added tokens that are not spelled in bytes. tokenizers 1.x would still take the é of " café" for a byte."""
        if not self.is_byte_level:
            return frozenset()
        return frozenset(i for i, token in self.added.items() if not byte_alphabet().keys() >= set(token.content))

    @cached_property
    def control_ids(self) -> frozenset[int]:
        """The tokens that delimit turns, and that a message must not be able to spell out."""
        return frozenset(
            i for i, token in self.added.items() if token.special or CONTROL_SHAPE.fullmatch(token.content)
        )

    @cached_property
    def controls(self) -> ControlTokens:
        """The spellings of those tokens."""
        return ControlTokens(self.added[index].content for index in self.control_ids)

    def escaped(self, value: Any) -> Any:
        """A text or a JSON value with its control tokens escaped, so that they are tokenized as text."""
        return self.controls.escaped(value)

    @cached_property
    def _guarded(self) -> TokenizerPipeline:
        """A copy of the pipeline that drops the breaks, but only once it has looked for control tokens."""
        document = self.pipeline.document()
        for token in document["added_tokens"]:
            token["normalized"] &= token["id"] not in self.control_ids
        steps = [replace_step(BREAK, ""), *filter(None, [document.pop("normalizer", None)])]
        data = serialized(document | {"normalizer": {"type": "Sequence", "normalizers": steps}})
        del document  # a large one would add 150 MiB to the peak
        return TokenizerPipeline(data)

    @cached_property
    def has_channels(self) -> bool:
        """Whether the model writes gpt-oss's Harmony format."""
        return self.pipeline.token_to_id(HARMONY.marker) is not None

    @cached_property
    def has_xtml(self) -> bool:
        """Whether the model writes Kimi-K3's XTML format."""
        return None not in map(self.pipeline.token_to_id, (*XTML_BRACKETS, *XTML.endings))

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """The tokens that end a reply."""
        by_text = {token.content: index for index, token in self.added.items()}
        controls = {self.added[index].content for index in self.control_ids}
        ends = {*self.settings.end_ids, *(by_text[text] for text in turn_endings(by_text, controls))}
        if self.has_channels:  # gpt-oss ends each channel with this, and goes on
            ends.discard(by_text.get("<|end|>", -1))
        return frozenset(ends)

    def token_bytes(self, token_id: int) -> bytes:
        """A token's own bytes, which need not be whole characters."""
        token = self.pipeline.id_to_token(token_id) or ""
        if token_id in self.control_ids or (token_id in self.added and self.is_byte_level):
            return self.added[token_id].content.encode()
        if self.is_byte_level:
            alphabet = byte_alphabet()
            return b"".join(bytes([alphabet[char]]) if char in alphabet else char.encode() for char in token)
        if self.pipeline.is_word_piece:
            token = with_space_mark(token)
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes([int(token[3:5], 16)])
        return token.replace(SPACE, " ").encode()
