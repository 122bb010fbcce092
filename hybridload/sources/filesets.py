"""Groups file names into the sets that may each be one model, and selects among those."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from hybridload import system
from hybridload.errors import AmbiguousSourceError, FormatError, SourceNotFoundError, listed
from hybridload.formats import limits
from hybridload.formats.stored import Format, Header
from hybridload.formats.text_files import read_json
from hybridload.utils import format_size

_SHARD = re.compile(r"(?P<stem>.*[-_])(?P<number>\d{1,9})(?P<rest>-of-(?P<total>\d{1,9})\.\w+)")
_QUANT = re.compile(
    r"(?<![A-Z0-9])((?:I|T)?Q\d(?:_[A-Z0-9]{1,3}){0,3}|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])"
)
BYTE_SPLIT = re.compile(r"(?P<whole>.*\.gguf)(\.part\d+of\d+|-split-[a-z]+)", re.IGNORECASE)
INDEX_ENDING = ".index.json"
# Files that are published beside a model, often with a quant in their names too.
_SIDE_FILES = {
    "mmproj": "a vision projector",
    "eagle3": "a draft head",
    "dflash": "a draft head",
    "dspark": "a draft head",
    "mtp": "a multi-token prediction head",
    "imatrix": "an importance matrix",
}
_ALSO_IN_MODELS_NAMES = ("mtp", "imatrix")  # as in model-MTP-Q4_K_M.gguf, which is whole


class UnusableIndexError(FormatError):
    """An index that cannot be read. The shards can do without it."""


@dataclass(frozen=True)
class FileSet:
    """The files that may be one model: a single file, or all its shards."""

    format: Format
    names: tuple[str, ...]  # relative to the folder, in order, absent ones included
    size: int
    absent: tuple[str, ...] = ()
    index: str | None = None
    promised: frozenset[str] = frozenset()  # the tensors that the index lists
    remote_headers: Mapping[str, Header] = field(default_factory=dict, compare=False)  # if it was not downloaded

    @property
    def label(self) -> str:
        return self.names[0]

    @property
    def present(self) -> list[str]:
        absent = set(self.absent)
        return [name for name in self.names if name not in absent]

    @property
    def is_top_level(self) -> bool:
        return "/" not in self.label

    @property
    def quant(self) -> str | None:
        """The quant type in a GGUF's name, such as "Q4_K_M"."""
        tags = _QUANT.findall(self.label.upper())
        return str(tags[-1]) if tags and self.format == "gguf" else None


def format_of(name: str) -> Format | None:
    """The format of weights that a file's name suggests, or None."""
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


def _overlong_sets(names: Iterable[str]) -> Iterable[list[str]]:
    """The files that are here of each numbered set whose total is past the limit. Its absent ones are not listed."""
    sets = defaultdict(list)
    for name in sorted(names):
        if (match := _SHARD.fullmatch(name)) and int(match["total"]) > limits.SHARDS and format_of(name):
            sets[match["stem"], match["rest"]].append(name)
    return sets.values()


def check_count(folder: Path | str, files: FileSet) -> None:
    """Raises if a set has more files than a model may have."""
    match = _SHARD.fullmatch(files.label)
    stated = int(match["total"]) if match and len(files.names) > 1 else 0
    if (count := max(stated, len(files.names))) > limits.SHARDS:
        raise FormatError(
            f"{folder}/{files.label} is one of {count:,} files, and a model may have {limits.SHARDS:,}. "
            "Save it in larger shards.",
            path=folder,
        )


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
        if file.startswith("/") or Path(file).drive or "\\" in file or "\0" in file or ".." in file.split("/"):
            raise FormatError.at(path, f"names {file!r}, which is outside its folder. Delete the index.")
    names = [str(PurePosixPath(name).parent / file) for file in files]
    plain = _file_set(names, sizes, format_of(name.removesuffix(INDEX_ENDING)) or "safetensors")
    return FileSet(plain.format, plain.names, plain.size, plain.absent, name, frozenset(weight_map))


def shards_with(folder: Path, files: FileSet, is_wanted: Callable[[str], bool]) -> FileSet:
    """Of a set with an index, only the shards that hold wanted tensors, if there are any. `size` stays the whole's."""
    if not files.index:
        return files
    weight_map, beside = read_json(folder / files.index)["weight_map"], PurePosixPath(files.index).parent
    wanted = {str(beside / file) for name, file in weight_map.items() if is_wanted(name)}
    names, absent = (tuple(name for name in each if name in wanted) for each in (files.names, files.absent))
    return FileSet(files.format, names, files.size, absent) if wanted else files


def index_names(names: Iterable[str]) -> list[str]:
    """Those of some files' names that are indexes of shards."""
    return [name for name in names if name.endswith(INDEX_ENDING) and format_of(name.removesuffix(INDEX_ENDING))]


def group(sizes: Mapping[str, int], indexed: Iterable[FileSet]) -> tuple[list[FileSet], list[str]]:
    """Groups files into sets, by their indexes or their numbers. Also returns the indexes whose files are not here."""
    sets, stale = [], []
    for each in indexed:
        if len(each.absent) == len(each.names):
            stale.append(str(each.index))
        else:
            sets.append(each)
    taken = {name for each in sets for name in each.names}
    overlong = {names[0]: names for names in _overlong_sets(sizes.keys() - taken)}
    for name in sorted(sizes):
        if name not in taken and (file_format := format_of(name)):
            sets.append(_file_set(overlong.get(name) or shard_names(name, sizes), sizes, file_format))
            taken.update(sets[-1].names)
    return sets, stale


def byte_split_error(folder: Path | str, names: Iterable[str]) -> FormatError | None:
    """The error for a GGUF that was cut into plain pieces, if some of these files are such pieces."""
    wholes = defaultdict(list)
    for name in sorted(names, key=lambda name: (len(name), name)):
        if match := BYTE_SPLIT.fullmatch(name):
            wholes[match["whole"]].append(f'"{name}"')
    if not wholes:
        return None
    whole, parts = next(iter(wholes.items()))
    command = system.command_to_join(parts, f'"{whole}"')
    return FormatError(
        f"{folder} holds {whole} cut into plain pieces ({listed(parts)}), which is not a split GGUF. "
        f"Join all the pieces first: {command}",
        path=folder,
    )


def _words(text: str) -> list[str]:
    return re.findall("[a-z0-9]+", text.lower())


def _side_word(files: FileSet) -> str | None:
    if files.format == "gguf":
        return next((word for word in _SIDE_FILES if word in _words(files.label)), None)
    is_alone = files.format == "safetensors" and len(files.names) == 1 and not files.index
    return "mtp" if is_alone and "mtp" in _words(PurePosixPath(files.label).name) else None


def _rough_parameters(files: FileSet) -> float:
    """About how many parameters a GGUF has, by its size and the bits in its quant's name."""
    return 8 * files.size / max(1, int(re.findall(r"\d+", files.quant or "F16")[0]))


def side_files(sets: Sequence[FileSet]) -> dict[FileSet, str]:
    """The sets whose names say that they accompany a model, with what each is."""
    smallest_model = min((_rough_parameters(each) for each in sets if each.quant and not _side_word(each)), default=0)
    found = {}
    for files in sets:
        if (word := _side_word(files)) and files.format != "gguf":
            if any(each.format == files.format and each.size >= files.size and not _side_word(each) for each in sets):
                found[files] = _SIDE_FILES[word]
        elif word:
            name_starts_so = _words(PurePosixPath(files.label).name)[0] == word
            is_certain = word not in _ALSO_IN_MODELS_NAMES or name_starts_so or not files.quant
            if is_certain or _rough_parameters(files) < smallest_model / 3:
                found[files] = _SIDE_FILES[word]
    if len(found) == len(sets):  # they accompany nothing, as in a draft head's own repository
        found = {files: kind for files, kind in found.items() if _side_word(files) == "mmproj"}
    return found if len(found) < len(sets) else {}


def without_side_files(sets: Sequence[FileSet]) -> list[FileSet]:
    """The sets that do not merely accompany a model."""
    beside = side_files(sets)
    return [each for each in sets if each not in beside]


def unsharded(name: str) -> str:
    """A file's name without its shard's number."""
    return re.sub(r"-\d{5}-of-\d{5}(?=\.\w+$)", "", name)


def without_quant(name: str) -> str:
    """A name in capitals, without any quant type."""
    return _QUANT.sub("", name.upper())


def side_file_name(model: str) -> str:
    """The name of the file with a model's MTP layer. The shards of a model share one."""
    return "mtp-" + unsharded(model)


def mtp_files(sets: Sequence[FileSet], model: FileSet) -> list[FileSet]:
    """The side files with an MTP layer: those named most like the model first, and of these the smallest."""
    found = [each for each in side_files(sets) if _side_word(each) == "mtp" and not each.absent]
    return sorted(found, key=lambda each: (len({*_words(each.label)} ^ {*_words(model.label)}), each.size))


def matching(sets: Sequence[FileSet], selector: str) -> list[FileSet]:
    """The sets that a selector matches: by file name, else by quant or format, else by a word in the name."""
    word = re.compile(rf"(?<![a-z0-9]){re.escape(selector)}(?![a-z0-9]|_[a-z0-9]{{1,3}}(?![a-z0-9]))", re.IGNORECASE)
    exact = [each for each in sets if selector.replace(os.sep, "/") in each.names]
    by_kind = [each for each in sets if selector.upper() in (each.quant, each.format.upper())]
    return exact or by_kind or [each for each in sets if word.search(each.label)]


def meant_by(sets: Sequence[FileSet], selector: str) -> list[FileSet]:
    """The sets that a selector means.

    A side file is meant only by a selector that says so, such as `eagle3` or the file's name.
    """
    asks_for_side_file = any(word in _SIDE_FILES for word in _words(selector))
    return matching(without_side_files(sets), selector) or (matching(sets, selector) if asks_for_side_file else [])


def _menu(sets: Sequence[FileSet], among: Sequence[FileSet]) -> tuple[list[str], str]:
    """For each of `sets`, the shortest selector that picks it alone from `among`, and a line that shows it."""
    uses = Counter(word for each in {*among, *sets} for word in (each.quant, each.format))
    words = [
        next((word for word in (each.quant, each.format) if word and uses[word] == 1), each.label) for each in sets
    ]
    width = max(map(len, words)) + 2
    lines = [
        f"\n  select={word!r:<{width}}  {format_size(each.size):>10}  {each.label}"
        + (f" and {len(each.names) - 1} more" if len(each.names) > 1 else "")
        for word, each in zip(words, sets)
    ]
    return words, "".join(lines)


def ambiguous(where: str, sets: Sequence[FileSet], among: Sequence[FileSet]) -> AmbiguousSourceError:
    """The error that lists several models, each with a selector that picks it from `among`."""
    words, menu = _menu(sets, among)
    remedy = f"Choose one with `select` (--select on the command line), or as {where}:{words[0]}"
    return AmbiguousSourceError(f"{where} holds {len(sets)} models:{menu}\n{remedy}", candidates=words, path=where)


def selected(where: str, sets: Sequence[FileSet], selector: str) -> list[FileSet]:
    """The sets that a selector means. If there is none, it raises an error that lists the choices."""
    if found := meant_by(sets, selector):
        return found
    models = without_side_files(sets)
    words, menu = _menu(models, models)
    raise SourceNotFoundError(
        f"{where} has nothing that matches {selector!r}. It holds:{menu}", candidates=words, path=where
    )
