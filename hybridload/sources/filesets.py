"""Groups file names into the sets that may each be one model."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from hybridload.errors import AmbiguousSourceError, FormatError, SourceNotFoundError, listed
from hybridload.formats import limits
from hybridload.formats.stored import Format
from hybridload.formats.text_files import read_json
from hybridload.sizes import format_size

_SHARD = re.compile(r"(?P<stem>.*[-_])(?P<number>\d{1,9})(?P<rest>-of-(?P<total>\d{1,9})\.\w+)")
_QUANT = re.compile(
    r"(?<![A-Z0-9])((?:I|T)?Q\d(?:_[A-Z0-9]{1,3}){0,3}|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])"
)
BYTE_SPLIT = re.compile(r"(?P<whole>.*\.gguf)(\.part\d+of\d+|-split-[a-z]+)", re.IGNORECASE)
INDEX_ENDING = ".index.json"


class UnusableIndexError(FormatError):
    """An index that cannot be read. The shards can do without it."""


@dataclass(frozen=True)
class FileSet:
    format: Format
    names: tuple[str, ...]  # relative to the folder, in order, absent ones included
    size: int
    absent: tuple[str, ...] = ()
    index: str | None = None
    promised: frozenset[str] = frozenset()  # the tensors that the index lists

    @property
    def label(self) -> str:
        return self.names[0]

    @property
    def is_top_level(self) -> bool:
        return "/" not in self.label

    @property
    def quant(self) -> str | None:
        tags = _QUANT.findall(self.label.upper())
        return str(tags[-1]) if tags and self.format == "gguf" else None


def format_of(name: str) -> Format | None:
    path = PurePosixPath(name.lower())
    if path.name.startswith("."):  # such as the "._" twins that macOS leaves on other file systems
        return None
    if path.suffix == ".bin":
        return "pytorch" if path.name.startswith("pytorch_model") else None
    formats: dict[str, Format] = {".gguf": "gguf", ".safetensors": "safetensors"}
    return formats.get(path.suffix)


def shard_names(name: str, present: Mapping[str, int]) -> tuple[str, ...]:
    """All the names of a numbered set. One that starts at 0 has one more file than its total says."""
    match = _SHARD.fullmatch(name)
    if not match or not 0 < int(match["total"]) <= limits.SHARDS or int(match["number"]) > int(match["total"]):
        return (name,)
    width = len(match["number"]) if match["number"].startswith("0") else 1
    names = [f"{match['stem']}{number:0{width}}{match['rest']}" for number in range(int(match["total"]) + 1)]
    return tuple(names if names[0] in present else names[1:])


def _file_set(names: Sequence[str], sizes: Mapping[str, int], file_format: Format) -> FileSet:
    absent = tuple(name for name in names if name not in sizes)
    return FileSet(file_format, tuple(names), sum(sizes.get(name, 0) for name in names), absent)


def indexed_set(path: Path, name: str, sizes: Mapping[str, int]) -> FileSet:
    """The set that the index at `path`, called `name` in its listing, describes."""
    try:
        weight_map = read_json(path).get("weight_map")
    except FormatError as error:
        raise UnusableIndexError(str(error), path=path) from None
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(v, str) for v in weight_map.values()):
        raise UnusableIndexError(f"{path} has no weight_map from tensor names to file names.", path=path)
    files = sorted(set(weight_map.values()))
    for file in files:
        if file.startswith("/") or "\\" in file or "\0" in file or ".." in file.split("/"):
            raise FormatError.at(path, f"names {file!r}, which is outside its folder. Delete the index.")
    names = [str(PurePosixPath(name).parent / file) for file in files]
    plain = _file_set(names, sizes, format_of(name.removesuffix(INDEX_ENDING)) or "safetensors")
    return FileSet(plain.format, plain.names, plain.size, plain.absent, name, frozenset(weight_map))


def index_names(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.endswith(INDEX_ENDING) and format_of(name.removesuffix(INDEX_ENDING))]


def group(sizes: Mapping[str, int], indexed: Iterable[FileSet]) -> tuple[list[FileSet], list[str]]:
    """Returns the sets, and the names of indexes that describe files that are not here."""
    sets, stale = [], []
    for each in indexed:
        if len(each.absent) == len(each.names):
            stale.append(str(each.index))
        else:
            sets.append(each)
    taken = {name for each in sets for name in each.names}
    for name in sorted(sizes):
        if name not in taken and (file_format := format_of(name)):
            sets.append(_file_set(shard_names(name, sizes), sizes, file_format))
            taken.update(sets[-1].names)
    return sets, stale


def selectors(sets: Sequence[FileSet]) -> list[str]:
    """For each set, the shortest word that picks it alone."""
    return [
        next((word for word in (each.quant, each.format) if word and matching(sets, word) == [each]), each.label)
        for each in sets
    ]


def matching(sets: Sequence[FileSet], selector: str) -> list[FileSet]:
    word = re.compile(rf"(?<![a-z0-9]){re.escape(selector)}(?![a-z0-9]|_[a-z0-9]{{1,3}}(?![a-z0-9]))", re.IGNORECASE)
    exact = [each for each in sets if selector in each.names]
    by_kind = [each for each in sets if selector.upper() in (each.quant, each.format.upper())]
    return exact or by_kind or [each for each in sets if word.search(each.label)]


def _menu(sets: Sequence[FileSet], among: Sequence[FileSet]) -> tuple[list[str], str]:
    words = [word for each, word in zip(among, selectors(among)) if each in sets]
    width = max(map(len, words)) + 2
    lines = [
        f"\n  select={word!r:<{width}}  {format_size(each.size):>10}  {each.label}"
        + (f" and {len(each.names) - 1} more" if len(each.names) > 1 else "")
        for word, each in zip(words, (each for each in among if each in sets))
    ]
    return words, "".join(lines)


def ambiguous(where: str, sets: Sequence[FileSet], among: Sequence[FileSet]) -> AmbiguousSourceError:
    words, menu = _menu(sets, among)
    remedy = f"Choose one with `select` (--select on the command line), or as {where}:{words[0]}"
    return AmbiguousSourceError(f"{where} holds {len(sets)} models:{menu}\n{remedy}", candidates=words)


def selected(where: str, sets: Sequence[FileSet], selector: str) -> list[FileSet]:
    if found := matching(sets, selector):
        return found
    words, menu = _menu(sets, sets)
    raise SourceNotFoundError(f"{where} has nothing that matches {selector!r}. It holds:{menu}", candidates=words)


def byte_split_error(folder: Path | str, names: Iterable[str]) -> FormatError | None:
    wholes = defaultdict(list)
    for name in sorted(names, key=lambda name: (len(name), name)):
        if match := BYTE_SPLIT.fullmatch(name):
            wholes[match["whole"]].append(f'"{name}"')
    for whole, parts in wholes.items():
        return FormatError(
            f"{folder} holds {whole} cut into plain pieces ({listed(parts)}), which is not a split GGUF. "
            f'Join all the pieces first: cat {" ".join(parts)} > "{whole}"',
            path=folder,
        )
    return None
