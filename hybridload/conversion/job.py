"""Plans a conversion and checks it in full, and only then writes it."""

import contextlib
import logging
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os.path import normcase
from pathlib import Path

from hybridload import system
from hybridload.checkpoint.mtp_layer import mtp_to_keep
from hybridload.checkpoint.opened import Checkpoint, open_whole
from hybridload.checkpoint.scan import NO_TOWER
from hybridload.checkpoint.source import Source
from hybridload.checkpoint.tower import Tower
from hybridload.conversion.choices import ConvertSettings, report_importance
from hybridload.conversion.kept_tower import tower_to_keep
from hybridload.conversion.staging import Staging
from hybridload.conversion.to_gguf import gguf_files, own_text_keys
from hybridload.conversion.to_safetensors import INDEX_FILE, ktransformers_files, safetensors_files, tokenizer_paths
from hybridload.conversion.writing import File, write_file, writing_to
from hybridload.errors import HybridLoadError, OptionError, UnsupportedError, WriteError, listed
from hybridload.formats.file_watch import FileWatch
from hybridload.formats.four_bit import rounds_scales
from hybridload.formats.schemes import SETTINGS_FILES
from hybridload.progress import Progress
from hybridload.quantization.quantizers import OutputTensor, report_fallbacks
from hybridload.sources import hub
from hybridload.sources.filesets import indexed_set
from hybridload.sources.mmproj import mmproj_name
from hybridload.text.vocabulary import RULE_NAMED
from hybridload.utils import PathLike, format_size, user_path

log = logging.getLogger(__name__)

_BESIDE_WEIGHTS = (
    *hub.CONFIG_FILES,
    *hub.PROCESSOR_FILES,
    *hub.TOKENIZER_FILES,
    *hub.TOKENIZER_SUBSTITUTES,
    *SETTINGS_FILES,
)


def _files_at(place: Source | Path) -> Iterator[Path]:
    """A source's weights and index, or a file that was named; and the config and tokenizer that go with them."""
    if isinstance(place, Source):
        yield from (header.file.path for header in place.headers)
        if place.files.index:
            yield place.folder / place.files.index
        if place.format == "gguf":  # it has its own config and tokenizer
            return
    path = place.path if isinstance(place, Source) else place
    yield path
    for pattern in (*_BESIDE_WEIGHTS, *hub.MODULE_FILES, hub.ADAPTER_CONFIG):
        yield from (path if path.is_dir() else path.parent).glob(pattern)


def input_files(checkpoint: Checkpoint) -> list[Path]:
    """Every file that a checkpoint is made from, whichever option named it."""
    places = dict.fromkeys([*checkpoint.assembly.sources, *checkpoint.assembly.text_from])
    return [path for place in places for path in _files_at(place)]


def _identities(paths: Iterable[Path]) -> dict[tuple[int, int], Path]:
    """The paths that exist, by device and inode, which are the same through any link."""
    statuses = ((path.stat(), path) for path in filter(os.path.exists, paths))
    return {(status.st_dev, status.st_ino): path for status, path in statuses}


def refuse_overwriting(replaced: Iterable[Path], inputs: Iterable[Path], option: str) -> None:
    """Raises if a file that is to be replaced or removed is an input. `option` is what names the destination."""
    read = _identities(inputs)
    for identity, path in _identities(replaced).items():
        if identity in read:
            message = f"{path} is a source of this command, and is never overwritten. Choose another {option}."
            raise OptionError(message, option=option)


def refuse_bad_name(path: Path, option: str) -> None:
    """Raises if the system would not create a file of that name. `option` is what names it."""
    if problem := system.naming_problem(path):
        raise OptionError(f"{path} cannot be written: {problem}. Choose another {option}.", option=option)


def refuse_in_use(replaced: Iterable[Path]) -> None:
    """Raises if a file cannot be replaced as long as some program has it open, as on Windows."""
    if path := next(filter(system.is_in_use, replaced), None):
        remedy = "Close the model in the program that uses it, or write to another place."
        raise WriteError(f"{path} cannot be replaced while it is open. {remedy}", path=path)


def _indexed_shards(folder: Path) -> list[Path]:
    """The shards that a folder's index lists, whatever their names; none if loading would refuse the index."""
    try:
        names = set(indexed_set(folder / INDEX_FILE, INDEX_FILE, {}).names)
    except HybridLoadError:
        return []
    return [path for path in folder.glob("*.safetensors") if path.name in names]


@dataclass
class Conversion:
    """A planned conversion: the files to write, and the inputs that must not be overwritten."""

    checkpoint: Checkpoint
    destination: Path
    is_gguf: bool
    files: list[File]
    options: ConvertSettings
    inputs: list[Path]
    tower: Tower | None

    @property
    def folder(self) -> Path:
        return self.destination.parent if self.is_gguf else self.destination

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def __str__(self) -> str:
        tensors = [tensor for file in self.files for tensor in file.tensors]
        sizes, counts = Counter[str](), Counter(tensor.type.name for tensor in tensors)
        for tensor in tensors:
            sizes[tensor.type.name] += tensor.size
        lines = [f"{format_size(file.size):>10}  {self.folder / file.name}" for file in self.files]
        lines += [f"{format_size(size):>10}  in {counts[name]:,} {name} tensors" for name, size in sizes.most_common()]
        copied = f"{sum(tensor.is_copy for tensor in tensors):,} of {len(tensors):,} tensors are copied as they are"
        return "\n".join([*lines, f"{format_size(self.size):>10}  in all ({self.size:,} bytes); {copied}"])

    def _outdated(self) -> list[Path]:
        """The files of an earlier model at this destination. Anything else there is left alone."""
        if not self.folder.is_dir():
            return []
        stem, suffix = (self.destination.stem, self.destination.suffix) if self.is_gguf else ("model", ".safetensors")
        weights = re.compile(re.escape(normcase(stem)) + r"(-\d{5}-of-\d{5,6})?" + re.escape(normcase(suffix)))
        found = {path for path in self.folder.iterdir() if weights.fullmatch(normcase(path.name))}
        found |= set(filter(os.path.lexists, (self.folder / file.name for file in self.files)))
        if self.is_gguf and found and self.options.mmproj == NO_TOWER:
            found |= set(filter(os.path.lexists, [self.folder / mmproj_name(self.destination.name)]))
        elif not self.is_gguf:
            processor = hub.PROCESSOR_FILES if self.tower else ()
            found |= {
                *filter(os.path.lexists, (self.folder / name for name in (INDEX_FILE, *processor))),
                *tokenizer_paths(self.folder),
                *(path for pattern in hub.MODULE_FILES for path in self.folder.glob(pattern)),
                *_indexed_shards(self.folder),
            }
        return sorted(found)

    def _replaceable(self) -> list[Path]:
        """The outdated files, provided that all of them may go."""
        outdated = self._outdated()
        if path := next(filter(Path.is_dir, outdated), None):
            raise WriteError(f"{path} is a folder, where a file must go. Choose another destination.", path=path)
        refuse_overwriting(outdated, self.inputs, "destination")
        if outdated and not self.options.force:
            message = f"The destination already exists: {listed(outdated, 3)}. To replace it, pass `force` (--force)."
            raise WriteError(message, path=outdated[0])
        refuse_in_use(outdated)
        return outdated

    def check(self) -> None:
        """Raises whatever would keep the files from being written."""
        self._replaceable()
        existing = next(each for each in (self.folder, *self.folder.absolute().parents) if each.exists())
        if (free := shutil.disk_usage(existing).free) < self.size:
            raise WriteError(
                f"{self.destination} needs {format_size(self.size)}, and its disk has {format_size(free)} free. "
                "Make room, or choose another disk or a smaller type.",
                path=self.destination,
                needed=self.size,
            )

    def run(self) -> list[Path]:
        """Writes the files and puts them in place. Returns their paths."""
        label, threads = self.destination.name if self.is_gguf else "conversion", self.options.threads
        with writing_to(self.destination), Staging(self.folder, label, force=self.options.force) as staging:
            self.check()  # only now, as the leftovers of a killed run are gone
            watch = FileWatch([*self.checkpoint.files, *(self.tower.parts.files() if self.tower else ())])
            with watch.reading(), Progress("Writing", self.size, "bytes") as progress:
                for file in self.files:
                    write_file(staging, file, threads or system.default_threads(), progress.advance)
            outdated = self._replaceable()  # again, as hours may have passed
            staging.commit([file.name for file in self.files], outdated)
        return [self.folder / file.name for file in self.files]


def _check_rows(checkpoint: Checkpoint) -> None:
    """Refuses tokens without a row in the embedding. A control token may lack one, as Gemma's for images does."""
    tokenizer, rows = checkpoint.tokenizer, checkpoint.parts.spec.vocabulary
    beyond = [index for index in range(rows, tokenizer.size) if tokenizer.pipeline.id_to_token(index) is not None]
    names = listed(repr(tokenizer.pipeline.id_to_token(index)) for index in beyond)
    if set(beyond) - tokenizer.control_ids or set(beyond) & tokenizer.end_ids:
        raise UnsupportedError(
            f"The tokenizer of {tokenizer.settings.origin} has tokens for which the embedding's {rows:,} rows have no "
            f"room: {names}. Resize the embedding, or remove those tokens.",
            tokens=beyond,
        )
    if beyond:
        log.warning("These control tokens have no row in the embedding, and cannot be used: %s.", names)


def _warn_of_four_bits(tensors: list[OutputTensor], options: ConvertSettings) -> None:
    """Warns of 4-bit safetensors that a GGUF cannot hold as they are."""
    packed = [each for each in tensors if any(view.is_grouped_four_bit for view in each.weight.views())]
    if not options.type and (widened := [each for each in packed if each.type.name == "F32"]):
        log.warning(
            "%d 4-bit tensors, such as %s, fit no GGUF type, as those in act-order never do. To lose nothing, they "
            "become %s of F32. Run the safetensors as they are, or pass `type` (--type) for a smaller file.",
            *(len(widened), widened[0].name, format_size(sum(each.size for each in widened))),
        )
    copied = (each for each in packed if each.is_copy)
    if rounded := next((each for each in copied if any(map(rounds_scales, each.weight.tensors()))), None):
        log.warning("GGUF keeps scales as F16, which rounds some of those in %s, and perhaps in others.", rounded.name)


def _warn(tensors: list[OutputTensor], options: ConvertSettings) -> None:
    if twice := [tensor.name for tensor in tensors if tensor.requantizes]:
        log.warning(
            "%d tensors, such as %s, are already quantized, and lose more by being quantized again. "
            "Start from the original weights if you can.",
            *(len(twice), twice[0]),
        )
    if options.pre_tokenizer and options.pre_tokenizer not in RULE_NAMED:
        log.warning(
            "hybridload does not know the pre-tokenizer %r, so it will need `config` (--config) to run this file.",
            options.pre_tokenizer,
        )
    report_fallbacks(tensors)
    if options.imatrix:
        report_importance(tensors, options.imatrix)


@contextlib.contextmanager
def prepare(source: PathLike, destination: PathLike, options: ConvertSettings) -> Iterator[Conversion]:
    """Opens the source and plans its conversion, with every warning. Nothing is written until `run`."""
    if not isinstance(destination, str | os.PathLike) or destination == "":
        raise OptionError(f"The destination should be a path, not {destination!r}.", option="destination")
    path = user_path(destination)
    refuse_bad_name(Path(destination), "destination")
    is_gguf = path.suffix.lower() == ".gguf"
    if options.format and is_gguf != (options.format == "gguf"):
        raise OptionError(
            f"format={options.format!r} does not go with {path}: a GGUF's name ends in .gguf, and no other does.",
            option="format",
        )
    folder = path.parent if is_gguf else path
    if file := next(filter(os.path.isfile, (folder, *folder.parents)), None):
        raise WriteError(f"{file} is a file, where a folder must go. Choose another destination.", path=file)
    with open_whole(source, options, precise=True) as checkpoint:
        if options.experts_type and not checkpoint.parts.spec.expert_count:
            raise OptionError(f"{source} has no experts, so leave out `experts_type`.", option="experts_type")
        if checkpoint.parts.spec.eagle:
            raise UnsupportedError(f"{source} is an Eagle3 head. It runs as it is, and is not converted.", path=source)
        if not (is_gguf and own_text_keys(checkpoint, options)):
            _check_rows(checkpoint)
        mtp = None if options.format == "ktransformers" or checkpoint.parts.spec.head else mtp_to_keep(checkpoint)
        tower = None if options.format == "ktransformers" else tower_to_keep(checkpoint, is_gguf=is_gguf)
        if is_gguf:
            files = gguf_files(checkpoint, mtp, tower, path, options)
        elif options.format == "ktransformers":
            files = ktransformers_files(checkpoint, options)
        else:
            files = safetensors_files(checkpoint, mtp, tower, options)
        tensors = [tensor for file in files for tensor in file.tensors]
        _warn(tensors, options)
        if is_gguf:
            _warn_of_four_bits(tensors, options)
        inputs = [file for each in (checkpoint, mtp) if each is not None for file in input_files(each)]
        inputs += [user_path(options.imatrix)] if options.imatrix else []
        inputs += _files_at(tower.source) if tower else []
        yield Conversion(checkpoint, path, is_gguf, files, options, inputs, tower)
