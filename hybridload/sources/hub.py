"""Downloads only the chosen files of a Hub repository, and falls back on the cache when the Hub does not serve them."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, TypeVar

from hybridload.errors import HybridLoadError, SourceNotFoundError, UnavailableError, UnsupportedError, listed
from hybridload.formats.headers import RemoteFile, architecture_in, header_end, read_remote_header, tensor_names_in
from hybridload.formats.schemes import SETTINGS_FILES, is_four_bit
from hybridload.formats.stored import Header
from hybridload.formats.text_files import read_json
from hybridload.progress import Progress
from hybridload.sources import filesets, local, mmproj
from hybridload.sources.filesets import FileSet
from hybridload.sources.repository import RefusedError, Repository
from hybridload.utils import format_size

log = logging.getLogger(__name__)

CONFIG_FILES = ("config.json", "generation_config.json")
ADAPTER_CONFIG, HADAMARD_FILE = "adapter_config.json", "hadamard_packing.json"  # these alter the weights beside them
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
TOKENIZER_SUBSTITUTES = ("tokenizer.model", "tiktoken.model", "tekken.json")
MODULES_FILE = "modules.json"  # of sentence-transformers; it and the next say how a model embeds a text
MODULE_FILES = (
    *(MODULES_FILE, "config_sentence_transformers.json", "sentence_bert_config.json", "*_Pooling/config.json"),
    *("*_Normalize/config.json", "*_Dense/config.json", "*_Dense/model.safetensors", "*_Dense/pytorch_model.bin"),
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")  # how images are prepared; the last prevails
_READ_WITH_HEADERS = ("config.json", *PROCESSOR_FILES, *SETTINGS_FILES, ADAPTER_CONFIG, HADAMARD_FILE)
# Headers tell these from the model in a folder, but here that would cost their download.
_NOT_THE_MODEL = ("adapter_model", "consolidated")
_GGUF_START = 4096  # bytes, among which writers put the architecture
PARALLEL_REQUESTS = 8


@dataclass(frozen=True)
class Preview:
    """What can be known of a model before its weights are downloaded."""

    origin: str  # its first file
    format: str
    architecture: str | None = None  # of a GGUF
    config: Mapping[str, Any] | None = None
    tensor_names: frozenset[str] = frozenset()  # empty if they are not known
    has_hadamard_file: bool = False
    settings_files: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # of a 4-bit model, by name
    gguf_files: FileSet | None = None  # with their headers, if those could be read apart


AnyPath = TypeVar("AnyPath", bound=PurePath)
TensorTest = Callable[[str], bool]  # of a tensor's stored name
Vet = Callable[[Preview], None]  # raises if the weights are not worth downloading


def has_text_files(folder: Path) -> bool:
    """Whether a folder has a config or any file of a tokenizer."""
    return any(any(folder.glob(pattern)) for pattern in (*CONFIG_FILES, *TOKENIZER_FILES, *TOKENIZER_SUBSTITUTES))


def modules_folder(folder: AnyPath) -> AnyPath:
    """Where the MODULE_FILES of a folder's model lie. The oldest have the transformer in a folder of its own."""
    return folder.parent if folder.name == "0_Transformer" else folder


def _matching(sizes: Mapping[str, int], folder: PurePosixPath, patterns: Iterable[str]) -> list[str]:
    inside = [path.relative_to(folder) for path in map(PurePosixPath, sizes) if path.is_relative_to(folder)]
    return [
        str(folder / path)
        for pattern in patterns
        for path in inside
        if str(path).count("/") == pattern.count("/") and path.match(pattern)
    ]


def _module_files(sizes: Mapping[str, int], folder: PurePosixPath) -> list[str]:
    return [name for each in {folder, modules_folder(folder)} for name in _matching(sizes, each, MODULE_FILES)]


def _text_files(sizes: Mapping[str, int], folder: PurePosixPath) -> list[str]:
    substitutes = () if str(folder / "tokenizer.json") in sizes else TOKENIZER_SUBSTITUTES
    patterns = dict.fromkeys((*CONFIG_FILES, *_READ_WITH_HEADERS, *TOKENIZER_FILES, *substitutes))
    return _matching(sizes, folder, patterns) + _module_files(sizes, folder)


def _choose(repo_id: str, sizes: Mapping[str, int], sets: list[FileSet], selector: str | None) -> FileSet:
    """Chooses one of a repository's models by the files' names, as the headers are not here yet."""
    if not sets:
        empty = SourceNotFoundError(f"{repo_id} holds no GGUF, safetensors or PyTorch weights.", path=repo_id)
        raise filesets.byte_split_error(repo_id, sizes) or empty
    likely = [each for each in sets if not any(word in each.label.lower() for word in _NOT_THE_MODEL)] or sets
    models = filesets.without_side_files(likely)
    if selector:
        found = filesets.matching(models, selector) or filesets.selected(repo_id, sets, selector)
    else:
        ggufs = [each for each in models if each.format == "gguf"]
        top_level = [each for each in models if each.format != "gguf" and each.is_top_level]
        others = [each for each in top_level if each.format == "safetensors"] or top_level
        others = (
            [each for each in others if each.index and not each.absent]
            or [each for each in others if not each.absent]
            or others
        )
        found = ggufs if len(ggufs) == 1 else ggufs + others or models
    if len(found) > 1:
        raise filesets.ambiguous(repo_id, found, models)
    return found[0]


def _check_complete(repo_id: str, chosen: FileSet) -> None:
    filesets.check_count(repo_id, chosen)
    if chosen.absent:
        raise SourceNotFoundError(
            f"{repo_id} lacks {listed(chosen.absent)}: {len(chosen.absent)} of the model's {len(chosen.names)} files. "
            "Its upload may be unfinished. Try again later, or choose another `revision` (--revision).",
            path=repo_id,
        )


def _preview(repository: Repository, chosen: FileSet, sizes: Mapping[str, int], text_files: list[str]) -> Preview:
    origin = f"{repository.id}/{chosen.label}"
    if chosen.format == "gguf":
        preview = Preview(origin, chosen.format, architecture_in(repository.first_bytes(chosen.label, _GGUF_START)))
        with contextlib.suppress(HybridLoadError):  # some mirrors serve no ranges; of a worse fault, the download tells
            return replace(preview, gguf_files=_without_weights(repository, chosen, sizes, []).sets[0])
        return preview

    def documents(*wanted: str) -> dict[str, dict[str, Any]]:
        paths = {name: str(PurePosixPath(chosen.label).with_name(name)) for name in wanted}
        return {
            name: read_json(repository.download([path]) / path) for name, path in paths.items() if path in text_files
        }

    config = documents("config.json").get("config.json")
    names = chosen.promised
    if not names and chosen.format == "safetensors" and (end := header_end(repository.first_bytes(chosen.label, 16))):
        names = tensor_names_in(repository.first_bytes(chosen.label, end))
    folded = str(PurePosixPath(chosen.label).with_name(HADAMARD_FILE)) in text_files
    settings = documents(*SETTINGS_FILES) if is_four_bit(names) else {}
    return Preview(origin, chosen.format, None, config, names, has_hadamard_file=folded, settings_files=settings)


def _remote_headers(repository: Repository, folder: Path, sizes: Mapping[str, int]) -> dict[str, Header]:
    def header_of(name: str) -> Header:
        size = sizes[name] or repository.size_of(name)
        return read_remote_header(RemoteFile(folder / name, size, functools.partial(repository.read, name)))

    headers = {}
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool, Progress("Reading headers", len(sizes), "files") as progress:
        for name, header in zip(sizes, pool.map(header_of, sizes)):
            headers[name] = header
            if threading.current_thread() is threading.main_thread():  # a survey of quants has a bar of its own
                progress.advance(1)
    return headers


def _without_weights(
    repository: Repository, chosen: FileSet, sizes: Mapping[str, int], text_files: list[str]
) -> local.Location:
    """Fetches the headers and the config, which is all that validating and planning read."""
    if chosen.format == "pytorch":
        raise UnsupportedError(
            f"{repository.id} has only PyTorch files, whose headers cannot be read apart. "
            f"To download them ({format_size(chosen.size)}) and look inside, pass --deep.",
            path=repository.id,
        )
    settings = [name for name in text_files if PurePosixPath(name).name in _READ_WITH_HEADERS]
    if modules := _module_files(sizes, beside := PurePosixPath(chosen.label).parent):
        settings += modules + _matching(sizes, beside, ["tokenizer_config.json"])  # which may have the longest input
    folder = repository.download(settings) if settings else Path(repository.id)
    headers = _remote_headers(repository, folder, {name: sizes[name] for name in chosen.names})
    size = sum(header.file.size for header in headers.values())
    return local.Location(repository.id, folder, [replace(chosen, size=size, remote_headers=headers)])


def _unlisted_mtp_file(sets: list[FileSet], model: FileSet) -> list[str]:
    """The safetensors with a model's MTP layer, where its index leaves them out. They are a part of the model."""
    alike = (each.label for each in filesets.mtp_files(sets, model) if each.format == model.format != "gguf")
    folder = PurePosixPath(model.label).parent
    return [name for name in alike if PurePosixPath(name).parent == folder and name not in model.names][:1]


def _fetch_side_file(
    repository: Repository, sizes: Mapping[str, int], files: FileSet, headers_only: bool
) -> tuple[Path, FileSet]:
    if headers_only and not all(map(repository.has_cached, files.names)):
        location = _without_weights(repository, files, sizes, [])
        return location.folder, location.sets[0]
    return repository.download(files.names, progress=True), files


def _download_model(
    repository: Repository, selector: str | None, vet: Vet | None, headers_only: bool, of_tower: TensorTest | None
) -> local.Location:
    sizes, indexed = repository.list_files(), []
    for name in filesets.index_names(sizes):
        with contextlib.suppress(filesets.UnusableIndexError):
            indexed.append(filesets.indexed_set(repository.download([name]) / name, name, sizes))
    sets, _ = filesets.group(sizes, indexed)
    towers = mmproj.selected(repository.id, sets, selector) if of_tower else []
    chosen = towers[0] if towers else _choose(repository.id, sizes, sets, selector)
    if of_tower and chosen.index:
        chosen = filesets.shards_with(repository.download([chosen.index]), chosen, of_tower)
        chosen = replace(chosen, size=sum(sizes.get(name, 0) for name in chosen.names))
    listing = local.Listing(sets, functools.partial(_fetch_side_file, repository, sizes))
    _check_complete(repository.id, chosen)
    text_files = [] if chosen.format == "gguf" else _text_files(sizes, PurePosixPath(chosen.label).parent)
    ignored = {each.label: "it was not chosen, nor downloaded" for each in sets if each is not chosen}
    if not all(map(repository.has_cached, chosen.names)):
        if headers_only:
            return replace(_without_weights(repository, chosen, sizes, text_files), ignored=ignored, repository=listing)
        if vet:
            vet(_preview(repository, chosen, sizes, text_files))
        size = f" ({format_size(chosen.size)})" if chosen.size else ""  # some mirrors list no sizes
        log.info("Downloading %s from %s%s.", chosen.label, repository.id, size)
    if text_files:
        repository.download(text_files)
    side_files = [] if headers_only or of_tower else _unlisted_mtp_file(sets, chosen)
    snapshot = repository.download([*chosen.names, *side_files], progress=True)
    repository.record_commit((text_files or chosen.names)[0])  # only now, so that a failed update loses nothing
    if of_tower:
        return local.Location(repository.id, snapshot, [chosen], named=True)
    location = local.in_folder(repository.id, snapshot, {*chosen.names, str(chosen.index)})
    return replace(location, ignored=location.ignored | ignored, repository=listing)


def _usable_snapshot(
    repository: Repository, error: RefusedError | UnavailableError, is_usable: Callable[[Path], object]
) -> Path:
    """The cached snapshot to use when the Hub fails. Another commit may be another branch's, so it is only offered."""
    if (snapshot := repository.cached_snapshot()) and is_usable(snapshot):
        was_reached = repository.commit is not None or isinstance(error, RefusedError)
        log.log(
            logging.WARNING if was_reached else logging.INFO,
            "The Hub %s; using the cached files of %s, from commit %s.",
            *("does not serve them now" if was_reached else "cannot be reached", repository.id, snapshot.name[:7]),
        )
        return snapshot
    if other := next(filter(is_usable, repository.all_cached_snapshots()), None):
        remedy = f"The cache has it from another commit. For that, pass revision={other.name!r} (--revision)."
        raise type(error)(f"{error}\n{remedy}", path=repository.id) from error
    raise error


def fetch_model(
    repo_id: str,
    revision: str | None,
    selector: str | None,
    vet: Vet | None,
    *,
    headers_only: bool = False,
    of_tower: TensorTest | None = None,
) -> local.Location:
    """Downloads the chosen model of a repository, unless it is cached.

    With `headers_only`, weights that are not in the cache stay on the Hub. `of_tower` tells a vision tower's
    tensors, and asks for that alone: an mmproj if there is one, or else the shards that hold those.
    """

    def has_model(snapshot: Path) -> bool:
        sets = local.in_folder(repo_id, snapshot).sets
        sets = [filesets.shards_with(snapshot, each, of_tower) for each in sets] if of_tower else sets
        return any(not each.absent for each in (filesets.meant_by(sets, selector) if selector else sets))

    repository = Repository(repo_id, revision)
    try:
        return _download_model(repository, selector, vet, headers_only, of_tower)
    except (RefusedError, UnavailableError) as error:
        location = local.in_folder(repo_id, _usable_snapshot(repository, error, has_model))
        location.selector = selector
        return location


def fetch_mtp_file(
    repo_id: str, revision: str | None, model: FileSet, headers_only: bool
) -> tuple[Path, FileSet] | None:
    """Downloads the side file with a model's MTP layer, and returns its folder with it; None if there is none."""
    repository = Repository(repo_id, revision)
    found = filesets.mtp_files(filesets.group(sizes := repository.list_files(), [])[0], model)
    return _fetch_side_file(repository, sizes, found[0], headers_only) if found else None


def fetch_text_files(repo_id: str, revision: str | None) -> Path | None:
    """Downloads a repository's config and tokenizer, and returns their folder; None if it has neither."""
    repository = Repository(repo_id, revision)
    try:
        if not (names := _text_files(repository.list_files(), PurePosixPath())):
            return None
        snapshot = repository.download(names)
        repository.record_commit(names[0])
    except (RefusedError, UnavailableError) as error:
        snapshot = _usable_snapshot(repository, error, lambda folder: any(folder.iterdir()))
    return snapshot if has_text_files(snapshot) else None
