"""How each family writes its thinking, its tool calls and the end of its turn.

One row drives the reading of calls, their writing, and the grammar that forces them. A new notation is a new row.
"""

import json
import re
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from string import Template
from typing import Any

_XTML_TAG = r"<\|(?:open|close)\|>\w+(?:<\|sep\|>)?"  # Kimi-K3's, which has tokens in place of angle brackets
_SPACED_TAG = r"</?｜DSML｜ \w+>?"  # DeepSeek-V4.1's, which has a space before its name
_MINIMAX = "]<]minimax[>["  # a token that comes before each tag of MiniMax-M3's calls
_WORD = re.compile(rf"{_XTML_TAG}|{_SPACED_TAG}|\[/?[A-Z_]+\]|(?:{re.escape(_MINIMAX)})?<[^<>\s]*>?|[^\s<\[]+|\[")
_SLOT = re.compile(r"(\$[a-z_]+)")
ITEM = "item"  # the element of an array's item
JSON_TYPES: dict[str, type | tuple[type, ...]] = {
    "string": str,
    "boolean": bool,
    "number": (int, float),
    "null": type(None),
    "object": Mapping,
    "array": list,
}


def type_slots(kind: str) -> dict[str, str]:
    """What the tags of an argument say of a value of one of the `JSON_TYPES`."""
    return {"type": kind, "is_text": json.dumps(kind == "string")}


def words(markup: str) -> list[str]:
    """Splits markup into its tags and what lies between them. A model may put blank space before any of these."""
    return _WORD.findall(markup)


def slots(pattern: str) -> list[str]:
    """Splits a pattern into markup and slots such as "$name" in turn, with markup first and last."""
    return _SLOT.split(pattern)


@dataclass(frozen=True)
class ToolCall:
    """A model's call of a tool, with its arguments parsed."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Dialect:
    """A notation for tool calls and thinking, as patterns with slots such as $name."""

    call: str  # with $name and $arguments, and perhaps its $id, $number in the conversation or $index in the reply
    opening: str = ""  # before a reply's calls
    separator: str = ""
    closing: str = ""
    parallel: bool = True  # whether a reply may have several calls
    # The arguments are a JSON object, unless one of these four is given.
    parameter: str = ""  # each argument in tags, with $key, $value and perhaps $is_text or JSON's $type
    quote: str = ""  # like JSON, but with bare keys, and with strings between these and not escaped
    keywords: bool = False  # Python's keyword arguments in parentheses, with Python's or JSON's literals
    namespace: str = ""  # XML elements, also for the members and items of values, with this before each tag
    past_id: str = ""  # what the template wants for the id of an earlier call, with $name, $number or $id
    thinking: tuple[str, str] = ("<think>", "</think>")
    may_skip_thinking: bool = False  # a reply that does not think begins with the closing tag
    answer: str = ""  # comes before an answer that is no call
    after_answer: str = ""  # comes after the answer, even an empty one, and before any calls
    after_reply: str = ""  # comes last, before the token that ends the turn
    endings: tuple[str, ...] = ()  # tokens that end a turn, in a vocabulary that has the first of them
    before_tools: str = ""  # shows a template to be of this dialect, if it never writes a call itself

    @property
    def marker(self) -> str:
        """The tag that starts the calls. It is empty if they start with none, as bare JSON does."""
        first = words(slots(self.opening + self.call)[0])[:1]
        return first[0] if first and first[0][0] in "<[]" else ""

    @property
    def is_object(self) -> bool:
        """Whether a call is one JSON object, with the function's name inside it."""
        return '{"name"' in self.call

    def starts(self, names: Collection[str]) -> list[str]:
        """The texts that start a call of one of these functions anywhere in an answer. Bare JSON has none."""
        if self.marker or self.is_object:
            return [self.marker] if self.marker else []
        before, _, after = self.call.partition("$name")
        following = words(slots(after.replace("$arguments", self.parameter or "{"))[0])[0]
        return [before + name + blank + following for name in names for blank in ("", "\n")]

    def without_first_tag(self) -> "Dialect":
        """The notation as a model writes it that leaves out the outer tag, as Qwen3-Coder often does <tool_call>."""
        if self.keywords:  # what is left could be any code in an answer
            return self
        if self.opening:
            return replace(self, opening="")
        return replace(self, call=self.call.removeprefix(self.marker).lstrip())

    @property
    def markup(self) -> str:
        """All its patterns together, to search for control tokens in."""
        return "".join((self.opening, self.call, self.separator, self.closing, self.parameter, self.quote))

    def id_of(self, call: ToolCall, number: int) -> str:
        """Gives the id that the template wants for an earlier call."""
        return self._filled(self.past_id, call, number) or call.id

    def written(self, calls: Sequence[ToolCall], first_number: int = 0) -> str:
        """Writes calls as the model would."""
        each = (self._filled(self.call, call, first_number + index, index) for index, call in enumerate(calls))
        return self.opening + self.separator.join(each) + self.closing

    def _filled(self, pattern: str, call: ToolCall, number: int, index: int = 0) -> str:
        short_id = call.id if re.fullmatch("[A-Za-z0-9]{9}", call.id) else f"c{zlib.crc32(ascii(call.id).encode()):08x}"
        arguments = self._arguments(call.arguments)
        places = {"number": number, "index": index + 1}
        return Template(pattern).substitute(places, name=call.name, id=short_id, arguments=arguments)

    def _arguments(self, arguments: Mapping[str, Any]) -> str:
        if self.keywords:
            return "(" + ", ".join(f"{key}={self.value(each)}" for key, each in arguments.items()) + ")"
        return self._tagged(arguments) if self.parameter else self.value(arguments)

    def _tagged(self, arguments: Mapping[str, Any]) -> str:
        tags = []
        for key, value in arguments.items():
            text = value if isinstance(value, str) else self.value(value)
            kind = next((name for name, kinds in JSON_TYPES.items() if isinstance(value, kinds)), "array")
            tags.append(Template(self.parameter).substitute(type_slots(kind), key=key, value=text))
        return "".join(tags)

    def value(self, value: Any) -> str:
        """Writes a value as JSON, or in the variant with `quote`, `keywords` or `namespace`."""
        if self.namespace and isinstance(value, Mapping | list):
            members = value.items() if isinstance(value, Mapping) else ((ITEM, each) for each in value)
            return "".join(f"{self.namespace}<{key}>{self.value(x)}{self.namespace}</{key}>" for key, x in members)
        if self.namespace and isinstance(value, str):
            return value
        if self.keywords and (value is None or isinstance(value, bool)):
            return repr(value)
        if self.quote and isinstance(value, str):
            return self.quote + value + self.quote
        if self.quote and isinstance(value, Mapping):
            return "{" + ",".join(f"{key}:{self.value(each)}" for key, each in value.items()) + "}"
        if self.quote and isinstance(value, list):
            return "[" + ",".join(map(self.value, value)) + "]"
        return json.dumps(value, ensure_ascii=False)


_OBJECT = '{"name": "$name", "arguments": $arguments}'
_GLM = Dialect(
    "<tool_call>$name\n$arguments</tool_call>",
    separator="\n",
    parameter="<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n",
    endings=("<|observation|>", "<|user|>"),  # it ends its turn by starting the next
)
# Qwen3-Coder's tags, but a line break at either end of a value belongs to it.
_MIMO = Dialect(
    "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
    parameter="<parameter=$key>$value</parameter>\n",
)
_DEEPSEEK = Dialect(
    "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
    opening="<｜tool▁calls▁begin｜>",
    closing="<｜tool▁calls▁end｜>",
)
_DSML = Dialect(
    '<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>\n',
    opening="<｜DSML｜function_calls>\n",
    closing="</｜DSML｜function_calls>",
    parameter='<｜DSML｜parameter name="$key" string="$is_text">$value</｜DSML｜parameter>\n',
)
_MISTRAL = Dialect("[TOOL_CALLS]$name[ARGS]$arguments", past_id="$id", thinking=("[THINK]", "[/THINK]"))


def _hy3(suffix: str) -> Dialect:
    """Hy3's notation. The release ends each tag in a suffix, which its preview has not."""
    return Dialect(
        f"<tool_call{suffix}>$name<tool_sep{suffix}>\n$arguments</tool_call{suffix}>\n",
        opening=f"<tool_calls{suffix}>\n",
        closing=f"</tool_calls{suffix}>",
        parameter=_GLM.parameter.replace(">", f"{suffix}>"),
        thinking=(f"<think{suffix}>", f"</think{suffix}>"),
    )


DIALECTS = {
    "Hermes": Dialect(f"<tool_call>\n{_OBJECT}\n</tool_call>", separator="\n"),
    "Hermes, as a list": Dialect(_OBJECT, opening="<tool_call>[", separator=", ", closing="]</tool_call>"),
    "Qwen3-Coder": Dialect(
        "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
        separator="\n",
        parameter="<parameter=$key>\n$value\n</parameter>\n",
    ),
    "MiMo-V2": _MIMO,
    "MiMo-V2.6": replace(_MIMO, call=_MIMO.call.replace("\n", ""), parameter=_MIMO.parameter.replace("\n", "")),
    "GLM-4.5": _GLM,
    "GLM-4.7": replace(
        _GLM, call=_GLM.call.replace("\n", ""), separator="", parameter=_GLM.parameter.replace("\n", "")
    ),
    "gpt-oss": Dialect(
        "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
        parallel=False,
        thinking=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        answer="<|channel|>final<|message|>",
    ),
    "DeepSeek-V3.1": _DEEPSEEK,
    "DeepSeek-V3": replace(
        _DEEPSEEK,
        call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
        separator="\n",
    ),
    "DeepSeek-V3.2": _DSML,
    "DeepSeek-V4": replace(_DSML, opening="<｜DSML｜tool_calls>\n", closing="</｜DSML｜tool_calls>"),
    "Hy3": _hy3(":opensource"),
    "Hy3 preview": _hy3(""),
    "DeepSeek-V4.1": Dialect(
        '<｜DSML｜ invoke name="$name">\n$arguments</｜DSML｜ invoke>\n',
        opening="<｜DSML｜ calls>\n",
        closing="</｜DSML｜ calls>",
        parameter='<｜DSML｜ parameter name="$key" string="$is_text">$value</｜DSML｜ parameter>\n',
    ),
    "Kimi-K2": Dialect(
        "<|tool_call_begin|>functions.$name:$number<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
        past_id="functions.$name:$number",
    ),
    "Kimi-K3": Dialect(
        '<|open|>call tool="$name" index="$index"<|sep|>$arguments<|close|>call<|sep|>',
        opening="<|open|>tools<|sep|>",
        closing="<|close|>tools<|sep|>",
        parameter='<|open|>argument key="$key" type="$type"<|sep|>$value<|close|>argument<|sep|>',
        thinking=("<|open|>think<|sep|>", "<|close|>think<|sep|><|open|>response<|sep|>"),
        after_answer="<|close|>response<|sep|>",
        after_reply="<|close|>message<|sep|>",
        endings=("<|end_of_msg|>",),
    ),
    "MiniMax-M1": Dialect(_OBJECT, opening="<tool_calls>\n", separator="\n", closing="\n</tool_calls>"),
    "MiniMax-M2": Dialect(
        '<invoke name="$name">\n$arguments</invoke>\n',
        opening="<minimax:tool_call>\n",
        closing="</minimax:tool_call>",
        parameter='<parameter name="$key">$value</parameter>\n',
    ),
    "MiniMax-M3": Dialect(
        f'{_MINIMAX}<invoke name="$name">$arguments{_MINIMAX}</invoke>\n',
        opening=f"{_MINIMAX}<tool_call>\n",
        closing=f"{_MINIMAX}</tool_call>",
        namespace=_MINIMAX,
        thinking=("<mm:think>", "</mm:think>"),
        may_skip_thinking=True,
    ),
    "Mistral": _MISTRAL,
    "Mistral Small 3.2": replace(_MISTRAL, call="[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments"),
    "Mistral Nemo": replace(
        _MISTRAL,
        call='{"name": "$name", "arguments": $arguments, "id": "$id"}',
        opening="[TOOL_CALLS][",
        separator=", ",
        closing="]",
    ),
    "Llama 3": Dialect('{"name": "$name", "parameters": $arguments}', separator="; ", parallel=False),
    "Gemma 4": Dialect(
        "<|tool_call>call:$name$arguments<tool_call|>",
        quote='<|"|>',
        thinking=("<|channel>thought", "<channel|>"),
        endings=("<turn|>", "<|tool_response>"),
    ),
    "LFM2": Dialect(
        "$name$arguments",
        opening="<|tool_call_start|>[",
        separator=", ",
        closing="]<|tool_call_end|>",
        keywords=True,
        before_tools="List of tools: ",
    ),
    "Granite 3": Dialect(_OBJECT, opening="<|tool_call|>[", separator=", ", closing="]"),
    "Nemotron Nano 2": Dialect(_OBJECT, opening="<TOOLCALL>[", separator=", ", closing="]</TOOLCALL>"),
}
HERMES, HARMONY, XTML = DIALECTS["Hermes"], DIALECTS["gpt-oss"], DIALECTS["Kimi-K3"]
XTML_BRACKETS = ("<|open|>", "<|close|>", "<|sep|>")

# Any model may think between any of these. gpt-oss's channels are more than a pair of tags, and are read apart.
THINKING_TAGS = dict(dialect.thinking for dialect in DIALECTS.values() if dialect is not HARMONY)
SKIPPING_TAGS = tuple(dialect.thinking[1] for dialect in DIALECTS.values() if dialect.may_skip_thinking)

# Control tokens that end a turn in some family, whether or not a file says so.
_ENDINGS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>"),
    *("</s>", "<|return|>", "<|call|>", "[EOS]", "<|EOT|>", "<|role_end|>"),
)


def turn_endings(added: Collection[str], controls: Collection[str]) -> set[str]:
    """Finds those of a vocabulary's added tokens that end a turn."""
    endings = {text for text in _ENDINGS if text in controls}
    for dialect in DIALECTS.values():
        if dialect.endings and dialect.endings[0] in added:
            endings.update(text for text in dialect.endings if text in added)
    return endings


def enforceable_beside(own: Dialect | None) -> list[Dialect]:
    """The notations that a grammar allows: only a few, as each adds to it. A forced call is in the first."""
    is_alone = own and own.marker in (HERMES.marker, HARMONY.marker) and own != HERMES
    whole = [own] if own and is_alone else [own or HERMES, HERMES, DIALECTS["Hermes, as a list"]]
    return list(dict.fromkeys(whole + [slip for slip in [whole[0].without_first_tag()] if slip.marker]))


def readable_beside(own: Dialect | None) -> list[Dialect]:
    """The notations to look for in a reply.

    Models slip into Hermes and into notations that start as their own does, and they leave out their first tag.
    """
    if own is None:
        slips = (each.without_first_tag() for each in DIALECTS.values())
        return list(dict.fromkeys([*DIALECTS.values(), *(each for each in slips if each.marker)]))
    akin = (each for each in DIALECTS.values() if each.marker in (own.marker, HERMES.marker))
    return list(dict.fromkeys([own, *akin, *([] if own == HARMONY else [own.without_first_tag()])]))
