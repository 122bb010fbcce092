"""Makes the command-line flags from the declarations in options.py.

Each group of flags reaches its command as one dict of the library's keywords.
"""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import click

from hybridload import options, system
from hybridload.options import Declaration, GenerationOptions, LoadOptions, Options, SourceOptions, options_of

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]


class TokenCount(click.ParamType):  # type: ignore[type-arg]  # older versions of click take no arguments there
    """A number of tokens, written as 8192, 8,192 or 8k. As in the names of models, k is 1,024 and M is 1,024 k."""

    name = "tokens"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        """Returns the number, or raises click's BadParameter."""
        if not (match := re.fullmatch(r"\s*([-+]?\d{1,18}(?:[,_]\d{3}){0,5})([kKmM]?)\s*", str(value))):
            self.fail(f"{value!r:.40} is not a number of tokens, such as 8192 or 8k.", param, ctx)
        return int(match[1].replace(",", "")) * {"": 1, "k": 2**10, "m": 2**20}[match[2].lower()]


def _pair(flag: click.Parameter, text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise click.BadParameter(f"{text!r} should be written as {flag.metavar}.")
    return name, value


def _merged(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any] | None:
    """The pairs of a repeatable flag as a dict, or None if there are none. A name may have only one value."""
    merged: dict[str, Any] = {}
    for name, value in pairs:
        if merged.setdefault(name, value) is not value and merged[name] != value:
            raise click.BadParameter(f"{name!r} is given twice, with different values. Give it once.")
    return merged or None


def _text_pairs(_: click.Context, flag: click.Parameter, given: tuple[str, ...]) -> dict[str, str] | None:
    return _merged(_pair(flag, each) for each in given)


def json_or_text(text: str) -> Any:
    """Reads a typed value as JSON, or else keeps it as text. A broken object or list is refused."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith(("{", "[")):
            raise click.BadParameter(f"{text!r:.80} is not valid JSON: {error}.") from None
        return text


def fields(_: click.Context, flag: click.Parameter, given: tuple[str, ...]) -> dict[str, Any] | None:
    """Reads any number of NAME=VALUE pairs and JSON objects into one dict."""
    pairs: list[tuple[str, Any]] = []
    for each in given:
        if each.lstrip().startswith("{"):
            pairs += json_or_text(each).items()
        else:
            name, text = _pair(flag, each)
            pairs.append((name, json_or_text(text)))
    return _merged(pairs)


def switch(name: str, **settings: Any) -> Decorator:
    """A flag that is given alone, or with true or false."""
    return click.option(name, type=bool, is_flag=False, flag_value=True, metavar="[true|false]", **settings)


# How click reads each kind of option. Any other is one piece of text.
_READING: dict[type[options.ValueKind], dict[str, Any]] = {
    options.Number: {"type": float},
    options.Whole: {"type": int, "metavar": "N"},
    options.Tokens: {"type": TokenCount()},
    options.Sizes: {"multiple": True},
    options.Texts: {"multiple": True},
    options.Dictionary: {"multiple": True, "callback": fields},
    options.Overlay: {"multiple": True, "callback": _text_pairs},
}


def _flag(name: str, declared: Declaration) -> click.Option:
    word, short = name.replace("_", "-"), [declared.short_flag] if declared.short_flag else []
    if isinstance(declared.default, bool):
        spelling = f"--{word}/--no-{word}" if declared.default else f"--{word}"
        return click.Option([spelling], is_flag=True, default=None, help=declared.help)
    settings: dict[str, Any] = {"metavar": declared.kind.metavar} | _READING.get(type(declared.kind), {})
    return click.Option([f"--{word}", *short], help=declared.help, **settings)


def flags_of(
    kind: type[Options], only: Collection[str] | None = None, *, keyword: str = "options", **helps: str
) -> Decorator:
    """A decorator that adds a flag for each option, and passes those that were given as the dict `keyword`.

    `helps` replace the help of options that mean something else in this command.
    """
    wanted = {name: each for name, each in kind.declarations().items() if each.help and (only is None or name in only)}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathered(**arguments: Any) -> Any:
            values = {name: arguments.pop(name) for name in wanted}
            given = {name: value for name, value in values.items() if value is not None and value != ()}
            return command(**arguments, **{keyword: given})

        flags = [_flag(name, each._replace(help=helps.get(name, each.help))) for name, each in wanted.items()]
        gathered.__click_params__ = [*getattr(command, "__click_params__", ()), *reversed(flags)]  # type: ignore[attr-defined]
        return gathered

    return decorate


source_flags = flags_of(SourceOptions)
load_flags = flags_of(LoadOptions)
_NOT_IN_A_PLAN = {"draft_vocab", "sparse", "chat_template"}
plan_flags = flags_of(LoadOptions, LoadOptions.declarations().keys() - _NOT_IN_A_PLAN)


def with_disk_cache(given: dict[str, Any]) -> LoadOptions:
    """Makes the options of `chat` and `serve`, which keep a prompt cache in the user's cache folder by default."""
    chosen = options_of(LoadOptions, given)
    if chosen.cache_dir is not None or chosen.backend == "llama.cpp" or chosen.cluster:
        return chosen
    return dataclasses.replace(chosen, cache_dir=system.cache_folder())


def reply_flags(command: Command) -> Command:
    """Adds the sampling and template flags of `chat` and `serve`.

    The command gets `sampling`, a dict of the generation options that were given, and `template_args`, a dict or None.
    """
    template_args = click.option(
        "--template-args", metavar="NAME=VALUE", multiple=True, callback=fields, help="Such as enable_thinking=false."
    )
    return flags_of(GenerationOptions, keyword="sampling")(template_args(command))
