"""Every failure that input or the environment can cause, with its facts as attributes."""

import contextlib
import importlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Controls but tab and newline, overrides of the writing direction, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey rather than show."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def listed(items: Iterable[object], most: int = 6) -> str:
    """Joins the first few items with commas, and ends in "and N more"."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


class HybridLoadError(Exception):
    """A failure caused by input or the environment. The message names the cause and the remedy."""

    def __init__(self, message: str, **facts: Any) -> None:
        super().__init__(printable(message))
        self.__dict__.update(facts)

    def __str__(self) -> str:
        return str(self.args[0])


class SourceNotFoundError(HybridLoadError, FileNotFoundError):
    """A file, folder or repository is absent, or holds no model."""


class AmbiguousSourceError(HybridLoadError, ValueError):
    """There are several models to choose from; `candidates` has their selectors."""


class FormatError(HybridLoadError, ValueError):
    """The file at `path` is damaged, or is not what its name says."""

    @classmethod
    def at(cls, path: Path, problem: str) -> "FormatError":
        """The error whose message is the path, followed by `problem`."""
        return cls(f"{path} {problem}", path=path)


class ValidationError(HybridLoadError, ValueError):
    """The files do not make one whole model; `problems` has every reason."""

    @classmethod
    def of(cls, subject: object, problems: Sequence[str], **facts: Any) -> "ValidationError":
        """The error that lists each of a model's problems on a line."""
        lines = "".join(f"\n  - {problem}" for problem in problems)
        return cls(f"{subject} cannot be loaded:{lines}", problems=tuple(problems), **facts)


class UnsupportedError(HybridLoadError, ValueError):
    """The input is sound, but needs something that hybridload lacks."""


class UnknownTensorError(HybridLoadError, KeyError):
    """A checkpoint has no tensor called `name`."""


class OptionError(HybridLoadError, ValueError):
    """An argument has a value that cannot work."""


class ContextError(HybridLoadError, ValueError):
    """There are `tokens` tokens, and room for `limit`."""


class BudgetError(HybridLoadError, ValueError):
    """The model needs `needed` bytes, and may use `budget`."""


class TemplateError(HybridLoadError, ValueError):
    """A chat template is absent or broken, or refuses the messages."""


class UnavailableError(HybridLoadError, RuntimeError):
    """A device, an extra or the Hub is not there."""


class DeviceLostError(UnavailableError):
    """The GPU `device` has failed for the rest of the process, which closes the model."""


class MachineLostError(UnavailableError):
    """The cluster's `machine` is gone, with its KV cache. The model works again once it is back."""


class PassInterruptedError(UnavailableError):
    """A GPU stopped waiting for the CPU, and has spoilt the pass's recurrent states. The scheduler runs it again."""


class LibraryError(HybridLoadError, RuntimeError):
    """The installed `library` is broken, or its interface is not the one that we call."""


class WriteError(HybridLoadError, OSError):
    """The destination at `path` exists, or cannot be written."""


class ComputeError(HybridLoadError, ArithmeticError):
    """The model produced values that are not finite."""


@contextlib.contextmanager
def blaming_library(library: str, *further: type[Exception]) -> Iterator[None]:
    """Turns the errors of a library whose interface has changed into a LibraryError.

    It goes around calls whose arguments are known to have the right types, so that no file is blamed for these.
    """
    kinds: tuple[type[Exception], ...] = (AttributeError, TypeError, ImportError, *further)
    try:
        yield
    except HybridLoadError:
        raise
    except kinds as error:
        from importlib import metadata  # slow to import

        version = next((each.version for each in metadata.distributions(name=library)), "(not installed)")
        raise LibraryError(
            f"The library {library} {version} does not work as hybridload expects ({type(error).__name__}: {error}). "
            f"In hybridload's folder, install a tested version with: pip install -c constraints.txt {library}",
            library=library,
        ) from error


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Imports the modules of an optional extra, or raises an error that says how to install it."""
    for module in modules:
        try:
            importlib.import_module(module)
        except (ImportError, OSError, RuntimeError) as error:  # the last two come from a binary that cannot load
            raise UnavailableError(
                f'{purpose} needs the {extra} extra ({error}). In hybridload\'s folder, run: pip install ".[{extra}]"',
                extra=extra,
            ) from error


@contextlib.contextmanager
def naming_item(argument: str, index: int) -> Iterator[None]:
    """Says in an error which item of a list it is about, in its message and as its `index`."""
    try:
        yield
    except HybridLoadError as error:  # a new one, since other callers may have been given this one too
        raise type(error)(f"{argument}[{index}]: {error}", **vars(error) | {"index": index}) from error.__cause__


def check_each(argument: str, items: Iterable[Item], check: Callable[[Item], Result]) -> list[Result]:
    """Calls `check` on each item of a list argument. An error says which item it is about."""
    results = []
    for index, item in enumerate(items):
        with naming_item(argument, index):
            results.append(check(item))
    return results
