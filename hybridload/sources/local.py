"""Lists the candidates in a local file or folder."""

import contextlib
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from hybridload.errors import FormatError
from hybridload.findings import Findings
from hybridload.sources import filesets
from hybridload.sources.filesets import FileSet
from hybridload.sources.ollama import Modelfile

_DEPTH = 2  # repositories keep quants one folder down, and a few of them two


@dataclass(frozen=True)
class Listing:
    """The sets of files in a folder or a repository, which need not be on this machine yet."""

    sets: list[FileSet]
    # Gives the folder of one, downloading it if need be. If it is told that headers will do, the set brings them.
    fetch: Callable[[FileSet, bool], tuple[Path, FileSet]]


@dataclass
class Location:
    """A folder on this machine, and the sets of files in it that may be the model that was asked for."""

    name: str  # as the user gave it
    folder: Path
    sets: list[FileSet]
    named: bool = False  # the user named this very file
    selector: str | None = None
    ignored: dict[str, str] = field(default_factory=dict)  # file name -> why
    findings: Findings = field(default_factory=Findings)
    modelfile: Modelfile | None = None  # if it is in Ollama's store
    repository: Listing | None = None  # if it is on the Hub, and that could be reached


def _sizes(folder: Path, depth: int, prefix: str = "") -> dict[str, int]:
    sizes = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):  # a dangling link, or a subfolder that is not ours to read
                if not entry.is_dir():  # a pipe or a device too, so that an error can say what it is
                    sizes[prefix + entry.name] = entry.stat().st_size
                elif depth and not entry.name.startswith("."):
                    sizes |= _sizes(Path(entry.path), depth - 1, f"{prefix}{entry.name}/")
    return sizes


def _listing(folder: Path, depth: int) -> dict[str, int]:
    try:
        return _sizes(folder, depth)
    except OSError as error:
        raise FormatError.at(folder, f"cannot be listed: {error.strerror}.") from error


def _grouped(location: Location, sizes: dict[str, int], indexes: list[str]) -> list[FileSet]:
    indexed = []
    for name in indexes:
        try:
            indexed.append(filesets.indexed_set(location.folder / name, name, sizes))
        except filesets.UnusableIndexError as error:
            location.findings.add("warning", f"{error} The shards' own headers are used instead.")
    sets, stale = filesets.group(sizes, indexed)
    if any(each.format != "gguf" for each in sets):
        for name in stale:
            location.findings.add(
                "warning", f"{location.folder / name} lists files that are not there, and is ignored."
            )
    return sets


def in_folder(name: str, folder: Path, only: Collection[str] | None = None) -> Location:
    """Lists the candidates in a folder.

    `only` limits the weights to those names, as when the others were not downloaded.
    """
    location, sizes = Location(name, folder, []), _listing(folder, _DEPTH)
    if only is not None:
        sizes = {file: size for file, size in sizes.items() if file in only}
    top_level = any(filesets.format_of(file) for file in sizes if "/" not in file)
    if top_level:  # then what lies deeper is another quant at most, not training checkpoints or other exports
        deeper = [file for file in sizes if "/" in file and filesets.format_of(file) not in (None, "gguf")]
        location.ignored |= dict.fromkeys(deeper, "it is in a subfolder")
    indexes = [file for file in filesets.index_names(sizes) if not (top_level and "/" in file)]
    sets = _grouped(location, sizes, indexes)
    location.sets = [each for each in sets if each.index or each.label not in location.ignored]
    for each in location.sets:
        for file in each.names:
            location.ignored.pop(file, None)
    if not location.sets and (error := filesets.byte_split_error(folder, sizes)):
        raise error
    return location


def listing_of(folder: Path) -> Listing:
    """The sets of files that lie directly in a folder; none if it cannot be listed."""
    try:
        sizes = _sizes(folder, 0)
    except OSError:
        sizes = {}
    return Listing(filesets.group(sizes, [])[0], lambda files, _: (folder, files))


def at_file(name: str, path: Path) -> Location:
    """The one candidate that a file means: itself and its own shards, whatever else lies beside it."""
    location = Location(name, path.parent, [], named=True)
    try:
        sizes = _sizes(path.parent, 0)
    except OSError:  # a folder can be closed to listing and still open to reading
        sizes = {}
    path = next((same for name in sizes if (same := path.with_name(name)) == path), path)  # Windows ignores case
    sizes.setdefault(path.name, 0)
    if piece := filesets.BYTE_SPLIT.fullmatch(path.name):
        sizes = {file: size for file, size in sizes.items() if file.startswith(piece["whole"])}
        if error := filesets.byte_split_error(path.parent, sizes):
            raise error
    file_format = filesets.format_of(path.name.removesuffix(filesets.INDEX_ENDING))
    indexes = [
        file
        for file in filesets.index_names(sizes)
        if filesets.format_of(file.removesuffix(filesets.INDEX_ENDING)) == file_format
    ]
    sets = _grouped(location, sizes, indexes)
    own = [each for each in sets if path.name in (*each.names, each.index)]
    location.sets = own[:1] or [FileSet("gguf", (path.name,), sizes[path.name])]  # its header will tell its format
    return location
