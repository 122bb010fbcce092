"""Reads which models `serve` is to offer: from its arguments, from a TOML file, or from this machine's stores."""

import dataclasses
import itertools
import json
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from hybridload import options
from hybridload.cli.command_line import did_you_mean
from hybridload.cli.flags import TokenCount
from hybridload.errors import FormatError, OptionError
from hybridload.formats.text_files import decode_text, read_bytes
from hybridload.options import Declaration, GenerationOptions, LoadOptions, options_of
from hybridload.sources import ollama
from hybridload.sources.resolve import is_hub_id, split_selector
from hybridload.sources.stores import stored_models
from hybridload.utils import user_path

_LOADING = {name: each for name, each in LoadOptions.declarations().items() if each.help}
_SAMPLING = {name: each for name, each in GenerationOptions.declarations().items() if each.help}
_KEYS = {
    "path": Declaration(None, options.PathOrText(), None, None),
    "template_args": Declaration(None, options.Dictionary(), None, None),
    **_LOADING,
    **_SAMPLING,
}
_EXAMPLE = 'Write a line such as [coder], and under it path = "model.gguf".'


@dataclass(frozen=True)
class ModelChoice:
    """A model that the user wants served, with the settings that are its own and overrule the flags."""

    name: str
    path: str
    aliases: Sequence[str] = ()
    loading: Mapping[str, Any] = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=dict)
    template_args: Mapping[str, Any] = field(default_factory=dict)


def _last_part(path: str) -> str:
    """A path without its folders. Links stay unresolved: the Hub's point to hashes."""
    return Path(os.path.normpath(user_path(path).absolute())).name.removesuffix(".gguf")


def _public_names(path: str) -> list[str]:
    """The names that a model has on the Hub or in Ollama. A path on this machine is not for clients to know."""
    if path.startswith(ollama.PREFIX):
        own = path.removeprefix(ollama.PREFIX)
        return [path, own, own.removesuffix(":latest")]
    return [path, path.partition(":")[0], _last_part(path)] if is_hub_id(path) else []


def from_argument(path: str, name: str | None = None) -> ModelChoice:
    """A model from the command line. By default it has the name of its file or folder."""
    return ModelChoice(name or _last_part(path), path, _public_names(path))


def from_stores() -> Iterator[ModelChoice]:
    """Yields the models that `hybridload list` finds on this machine, each with a name for clients."""
    for model in stored_models():
        aliases = _public_names(model.name)
        name = model.name if aliases else _last_part(model.name)
        yield ModelChoice(name, str(model.path), aliases, {"select": model.format})


def with_free_name(choice: ModelChoice, taken: Collection[str]) -> ModelChoice:
    """The choice, with a number after its name if that is taken."""
    names = itertools.chain([choice.name], (f"{choice.name}-{number}" for number in itertools.count(2)))
    return dataclasses.replace(choice, name=next(name for name in names if name not in taken))


def _tables_in(file: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    text = decode_text(read_bytes(file), file)
    try:
        tables: dict[str, Any] = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = " Put a path with backslashes in single quotes." if "\\" in text else ""
        raise FormatError.at(file, f"is not valid TOML: {error}.{hint}") from None
    if not tables:
        raise FormatError.at(file, f"has no model. {_EXAMPLE}")
    return tables


def _beside(folder: Path, path: Any, *, may_be_absent: bool = False) -> Any:
    """A path as seen from the file's folder, unless nothing is there: then it may be a Hub id, or a word."""
    if not isinstance(path, str) or not path:
        return path
    places = (folder / user_path(each) for each in (path, split_selector(path)[0]))
    is_there = may_be_absent or any(map(os.path.lexists, places))
    return str(folder / user_path(path)) if is_there else path


def _value(key: str, value: Any, folder: Path) -> Any:
    """Checks one setting of a file, which may spell it as its flag does."""
    declared = _KEYS[key]
    kind = declared.kind
    if isinstance(kind, options.Tokens) and isinstance(value, str):
        try:
            value = TokenCount().convert(value, None, None)
        except click.BadParameter as error:
            raise OptionError(f"{key}: {error.message}", option=key) from None
    if isinstance(kind, options.Size | options.Sizes):  # as a text, a small number is refused for its lack of a unit
        value = [str(each) for each in value] if isinstance(value, list) else str(value)
    if type(kind) is options.ValueKind:  # which leaves the check to the option's user
        kind = options.Switch() if isinstance(declared.default, bool) else options.Text()
    value = kind.checked(key, value)
    if isinstance(kind, options.Overlay):
        return {pattern: _beside(folder, source) for pattern, source in value.items()}
    return _beside(folder, value, may_be_absent=key == "cache_dir") if isinstance(kind, options.PathOrText) else value


def _from_table(name: str, table: Any, folder: Path) -> ModelChoice:
    if not isinstance(table, dict):
        raise OptionError(f"This should be a model's table. {_EXAMPLE} Settings for all models are flags.")
    settings: dict[str, Any] = {}
    for spelling, value in table.items():
        if (key := spelling.replace("-", "_")) in settings:
            raise OptionError(f"{key} is given twice. Give it once.")
        if key in _KEYS:
            settings[key] = _value(key, value, folder)
        elif isinstance(value, dict) and "path" not in table:
            raise OptionError(f"A name with a dot needs quotes: [{json.dumps(f'{name}.{spelling}')}].")
        else:
            remedy = did_you_mean(key, _KEYS) or " The keys are path, and the loading and sampling flags of `serve`."
            raise OptionError(f"There is no key {spelling!r}.{remedy}")
    if not (name.strip() and settings.get("path")):
        raise OptionError(f"A model needs a name and a path. {_EXAMPLE}")
    loading, sampling = ({key: settings[key] for key in settings.keys() & keys} for keys in (_LOADING, _SAMPLING))
    options_of(LoadOptions, loading)
    choice = from_argument(settings["path"], name)
    return dataclasses.replace(
        choice, loading=loading, sampling=sampling, template_args=settings.get("template_args", {})
    )


def from_file(file: Path) -> Iterator[ModelChoice]:
    """The models of a TOML file, which has a table for each."""
    for name, table in _tables_in(file).items():
        try:
            yield _from_table(name, table, file.absolute().parent)
        except OptionError as error:
            raise OptionError(f"{file}, at {name!r}: {error}", **vars(error), path=file) from None


def check_names(choices: Sequence[ModelChoice]) -> None:
    """Raises an OptionError if two models have one name."""
    first_of: dict[str, ModelChoice] = {}
    for choice in choices:
        if (first := first_of.setdefault(choice.name, choice)) is not choice:
            raise OptionError(
                f"{first.path} and {choice.path} would both be called {choice.name!r}. "
                "Give each a name of its own, in a file for --models.",
                option="name",
            )
