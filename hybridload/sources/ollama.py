"""Finds `ollama:NAME` in Ollama's store, which is only read. Its manifests list layers by their hashes."""

import contextlib
import difflib
import glob
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybridload import system
from hybridload.errors import FormatError, SourceNotFoundError, UnsupportedError, listed
from hybridload.formats.text_files import decode_text, read_json, read_stored
from hybridload.utils import PathLike, user_path

PREFIX = "ollama:"
SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # where Linux's installer keeps it
_LAYOUTS = ("manifests-v2", "manifests")  # where both have a name, Ollama takes the first
_DEFAULT_HOST = re.compile(r"^(ollama\.com|registry\.ollama\.ai)/")  # one for each layout
_DEFAULT_NAMESPACE, _DEFAULT_TAG = "library/", "latest"
_MEDIA_TYPE = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")


@dataclass(frozen=True)
class Modelfile:
    """What Ollama keeps of a model: its GGUF, and the settings beside it."""

    name: str  # with the prefix
    weights: Path
    adapters: list[Path]
    parameters: dict[str, Any]
    opening: list[dict[str, Any]]  # the messages before every chat, the system prompt first
    has_template: bool  # in Go's language
    projector: Path | None = None  # the vision tower, if it is a layer of its own; its blob may be missing


def _chosen_in_app() -> list[str]:
    """The "Model location" in the settings of Ollama's app for Windows and macOS, if there is one."""
    if not os.path.isfile(settings := system.data_folder("Ollama") / "db.sqlite"):  # noqa: PTH113 - never raises
        return []
    import sqlite3

    address = f"{settings.absolute().as_uri()}?mode=ro"
    with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(address, uri=True)) as database:
        return [str(folder) for (folder,) in database.execute("SELECT models FROM settings") if folder]
    return []


def stores() -> list[Path]:
    """The folders in which Ollama may keep its models. As in Ollama, the app's choice comes first."""
    usual: list[PathLike] = ["~/.ollama/models"]
    if SERVICE_STORE.is_absolute():  # on Windows it is not
        usual.append(SERVICE_STORE)
    chosen = os.environ.get("OLLAMA_MODELS")
    return list(dict.fromkeys(map(user_path, [*_chosen_in_app(), *([chosen] if chosen else usual)])))


def _full_name(name: str) -> str:
    """The prefix, and the name as `ollama list` spells it: with its tag, and without the default host and namespace."""
    name = _DEFAULT_HOST.sub("", name.removeprefix(PREFIX))
    name = name.removeprefix(_DEFAULT_NAMESPACE) if name.count("/") == 1 else name
    return PREFIX + (name if ":" in name.rpartition("/")[2] else f"{name}:{_DEFAULT_TAG}")


def manifests() -> dict[str, Path]:
    """Every manifest's path by its model's name. Each is a file or a link at LAYOUT/HOST/NAMESPACE/MODEL/TAG."""
    found: dict[str, Path] = {}
    for folder in (store / layout for store in stores() for layout in _LAYOUTS):
        for name in sorted(glob.glob("*/*/*/*", root_dir=folder)):  # noqa: PTH207 - Path.glob raises if it may not read
            found.setdefault(_full_name(":".join(Path(name).as_posix().rsplit("/", 1))), folder / name)
    return found


def _name_among(known: Iterable[str], given: str) -> str | None:
    """The known name that a given one means. Case is ignored, as in Ollama."""
    return next((name for name in known if name.lower() == _full_name(given).lower()), None)


def hint_for(given: str) -> str:
    """A sentence for an error, if what was given without the prefix is a stored model's name. Otherwise empty."""
    name = _name_among(manifests(), given)
    return f"Ollama has a model of that name. For it, give {name}" if name else ""


def _absent(name: str, known: list[str]) -> SourceNotFoundError:
    remedy = f"Run `ollama pull {name.removeprefix(PREFIX)}`, or set OLLAMA_MODELS to a store that you may read."
    if known:
        remedy = f"It has {listed(difflib.get_close_matches(name, known, len(known), 0))}. {remedy}"
    return SourceNotFoundError(f"{name} is not in Ollama's store ({listed(stores())}). {remedy}", path=name)


class _Layers:
    """The blobs that a model's manifest lists: its weights, its parameters and so on."""

    def __init__(self, name: str, manifest: Path) -> None:
        self._name, self._manifest = name, manifest
        if not os.path.exists(manifest):  # noqa: PTH110
            raise self._damaged(manifest, "is a link to a manifest that is gone")
        document = read_json(manifest)
        if by_runner := self._entries(document, "manifests"):
            document = read_json(self._best_of(by_runner))
        self._layers = self._entries(document, "layers")

    def _entries(self, document: dict[str, Any], key: str) -> list[dict[str, Any]]:
        entries = document.get(key) or []
        if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
            raise self._damaged(self._manifest, f"has no list of {key}")
        return entries

    def _best_of(self, by_runner: list[dict[str, Any]]) -> Path:
        """Chooses among a name's manifests, one for each of Ollama's runners: one that is pulled, at best a GGUF's."""
        ranked = sorted(by_runner, key=lambda each: (each.get("format") != "gguf", each.get("runner") != "llamacpp"))
        digests = [each.get("digest") for each in ranked]
        return self._blob(next((each for each in digests if os.path.isfile(self._path(each))), digests[0]))  # noqa: PTH113

    def _damaged(self, path: Path, problem: str) -> FormatError:
        return FormatError.at(path, f"{problem}. Mend it with: ollama pull {self._name.removeprefix(PREFIX)}")

    def _path(self, digest: object) -> Path:
        if not (match := _DIGEST.fullmatch(str(digest))):
            raise self._damaged(self._manifest, f"names a layer by {digest!r:.80}, which is no hash")
        return self._manifest.parents[4] / "blobs" / f"sha256-{match[1]}"

    def _blob(self, digest: object) -> Path:
        if not os.path.isfile(path := self._path(digest)):  # noqa: PTH113
            raise self._damaged(path, f"is missing, and {self._name} needs it")
        return path

    def _digests(self, kind: str) -> list[object]:
        return [each.get("digest") for each in self._layers if each.get("mediaType") == _MEDIA_TYPE + kind]

    def of_kind(self, kind: str) -> list[Path]:
        return [*map(self._blob, self._digests(kind))]

    def projector(self) -> Path | None:
        return next(map(self._path, self._digests("projector")), None)

    def parameters(self) -> dict[str, Any]:
        return {name: value for path in self.of_kind("params") for name, value in read_json(path).items()}

    def _messages(self, path: Path) -> list[dict[str, Any]]:
        try:
            return [
                {"role": str(each["role"]), "content": str(each["content"])} for each in json.loads(read_stored(path))
            ]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise self._damaged(path, "is no list of messages") from None

    def opening(self) -> list[dict[str, Any]]:
        prompts = [decode_text(read_stored(path), path) for path in self.of_kind("system")[-1:]]
        examples = [message for path in self.of_kind("messages")[-1:] for message in self._messages(path)]
        return [*({"role": "system", "content": text} for text in prompts if text), *examples]


def find(given: str) -> Modelfile:
    """The stored model of that name."""
    known = manifests()
    if not (name := _name_among(known, given)):
        raise _absent(_full_name(given), list(known))
    layers = _Layers(name, known[name])
    if not (weights := layers.of_kind("model")):
        place = "is stored tensor by tensor, for MLX" if layers.of_kind("tensor") else "has no weights on this machine"
        raise UnsupportedError(f"{name} {place}. Pull a tag that is a GGUF.", path=name)
    has_template = bool(layers.of_kind("template") or layers.of_kind("prompt"))
    adapters, parameters = layers.of_kind("adapter"), layers.parameters()
    return Modelfile(name, weights[-1], adapters, parameters, layers.opening(), has_template, layers.projector())
