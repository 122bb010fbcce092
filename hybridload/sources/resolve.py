"""Finds what a path means: a local file or folder, a Hub id, or a name in Ollama's store."""

import difflib
import os
import re
from dataclasses import replace
from pathlib import Path

from hybridload.errors import HybridLoadError, OptionError, SourceNotFoundError
from hybridload.sources import filesets, hub, local, ollama
from hybridload.sources.local import Location
from hybridload.utils import PathLike, user_path

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 - Path.exists raises on names that are too long


def _absent(given: str) -> SourceNotFoundError:
    path, remedy = user_path(given), "Check the path, or give a Hub id as ORG/REPO."
    if os.path.islink(path):  # noqa: PTH114
        remedy = "It is a link to something that is gone."
    elif hint := ollama.hint_for(given):
        remedy = hint
    elif _exists(path.parent) and os.access(path.parent, os.R_OK) and path.parent.is_dir():
        similar = difflib.get_close_matches(path.name, [each.name for each in path.parent.iterdir()], 1)
        remedy = f"Did you mean {path.parent / similar[0]}?" if similar else remedy
    return SourceNotFoundError(f"{path} does not exist. {remedy}", path=path)


def _in_ollama(path: PathLike) -> ollama.Modelfile | None:
    """The model in Ollama's store that a path names, if any. ollama:Q4_K_M may also select in a folder "ollama"."""
    if not isinstance(path, str) or not path.startswith(ollama.PREFIX) or _exists(Path(path)):
        return None
    try:
        return ollama.find(path)
    except SourceNotFoundError:
        if Path("ollama").is_dir() and local.in_folder("ollama", Path("ollama")).sets:
            return None
        raise


def split_selector(text: str) -> tuple[str, str]:
    """Splits PATH:SELECTOR. The colon of a drive is no such colon, nor is one that a folder's name has."""
    drive, rest = os.path.splitdrive(text)
    stem, _, tag = rest.rpartition(":")
    return (drive + stem, tag) if stem and "/" not in tag and os.sep not in tag else (text, "")


def parse(path: PathLike, select: str | None = None) -> tuple[Path | str, str | None]:
    """Returns an existing path or a Hub id, and the selector, which may follow either after a colon."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise OptionError(f"{path!r} is not a path. Give a file, a folder or a Hub id.", option="path")
    if not isinstance(select, str | None):
        raise OptionError(f"select={select!r} should be a word such as 'Q4_K_M'.", option="select")
    if modelfile := _in_ollama(path):
        return modelfile.weights, None
    stem, tag = split_selector(text)
    readings = [(text, select), *([(stem, select or tag)] if stem != text else [])]
    for name, selector in readings:
        if _exists(local_path := user_path(name)):
            return local_path, selector
    for name, selector in readings:
        is_file_name = filesets.format_of(name) is not None
        if _HUB_ID.fullmatch(name) and not is_file_name and not Path(name.split("/")[0]).is_dir():
            return name, selector
    raise _absent(text)


def is_hub_id(path: PathLike) -> bool:
    """Whether a path means a repository on the Hub."""
    try:
        return isinstance(parse(path)[0], str)
    except HybridLoadError:
        return False


def locate(
    path: PathLike, select: str | None, revision: str | None, vet: hub.Vet | None = None, *, headers_only: bool = False
) -> Location:
    """Lists the candidates that a path means. From the Hub, the chosen one is downloaded if `vet` lets it pass."""
    if modelfile := _in_ollama(path):
        return replace(local.at_file(modelfile.name, modelfile.weights), modelfile=modelfile)
    found, selector = parse(path, select)
    if isinstance(found, str):
        return hub.fetch_model(found, revision, selector, vet, headers_only=headers_only)
    if os.path.normcase(found.name) == "config.json":
        found = found.parent
    if not found.is_dir():
        return local.at_file(str(found), found)
    location = local.in_folder(str(found), found)
    location.selector = selector
    return location
