"""`Checkpoint`: a model's files once they have passed validation, with its weights by name, config and tokenizer."""

import copy
import difflib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np

from hybridload import system
from hybridload.architecture.tensors import HEAD
from hybridload.checkpoint.assembly import Assembly
from hybridload.checkpoint.find_tokenizer import build_tokenizer, text_beside_adapter, tokenizer_source
from hybridload.checkpoint.parts import Parts, find_entry
from hybridload.checkpoint.scan import scan
from hybridload.checkpoint.weight import Weight
from hybridload.errors import OptionError, UnknownTensorError, ValidationError, printable
from hybridload.formats.stored import MappedFile, StoredTensor
from hybridload.options import SourceOptions
from hybridload.schema.table import Convention, Entry
from hybridload.text.generation_config import end_ids_in
from hybridload.text.tokenizer import Tokenizer
from hybridload.utils import PathLike, collector_paused

log = logging.getLogger(__name__)


class Checkpoint(Mapping[str, Weight]):
    """A mapping from names to a model's weights, under both conventions. An unknown family has its stored names only.

    Public: the mapping, `names`, `config`, `tokenizer`, `close` and use in a `with` block.
    """

    def __init__(self, assembly: Assembly) -> None:
        if assembly.findings.problems:
            raise assembly.error()
        self.assembly, self.name = assembly, assembly.name
        places, self._adapter_text = assembly.text_from, None
        if assembly.adapter and places[0] == assembly.adapter.path.parent:
            places, self._adapter_text = places[1:], text_beside_adapter(assembly.adapter.path.parent)
        self._tokenizer_source = tokenizer_source(places)
        log.info("Using %s.", printable(" with ".join(source.label for source in assembly.sources)))
        for note in assembly.findings.texts("note"):
            log.info("%s", printable(note))
        for warning in assembly.findings.texts("warning"):
            log.warning("%s", printable(warning))

    @cached_property
    def base_parts(self) -> Parts:
        """The weights as they are stored, with any LoRA beside them and not merged."""
        return self.assembly.parts()

    @cached_property
    def parts(self) -> Parts:
        """The weights with any LoRA merged in."""
        return self.base_parts.merged()

    @property
    def files(self) -> list[MappedFile]:
        """The mapped files of all its sources."""
        return [header.file for source in self.assembly.sources for header in source.headers]

    def entries(self, convention: Convention) -> list[Entry]:
        """The tensor table's entries that a file of this convention would hold."""
        table, tied = self.parts.table, self.parts.tied
        held = (name for name, stored_items in self.parts.tensor_map.items() if stored_items[0])
        return list(dict.fromkeys(table.usual(convention, name) for name in held if not (tied and name == HEAD)))

    def names(self, convention: Convention = "hf") -> list[str]:
        """The names that a file of that format has on disk. A tied head is not among them."""
        if convention not in ("hf", "gguf"):
            raise OptionError(f"The conventions are 'hf' and 'gguf', not {convention!r}.", option="convention")
        if not self.assembly.identity.spec:
            return [tensor.name for tensor in self.assembly.sources[0].tensors.values()]
        weights = [name for entry in self.entries(convention) for name in entry.names()]
        return [*weights, *self.assembly.table.constants] if convention == "hf" else weights

    @cached_property
    def _stored(self) -> dict[str, StoredTensor]:
        return {tensor.name: tensor for tensor in self.assembly.sources[0].tensors.values()}

    def find(self, name: object) -> Weight | None:
        """The weight of that name in either convention, or None."""
        if not isinstance(name, str):
            return None
        if numbers := self.assembly.table.constants.get(name):
            return Weight.of_array(name, np.array(numbers, np.int64), "I64", self.assembly.sources[0].path)
        if not (found := find_entry(self.assembly.table, name)):
            return Weight.as_stored(name, self._stored[name]) if name in self._stored else None
        (entry, item), parts = found, self.parts
        items = range(entry.parts[0].count or 1) if item is None else range(item, item + 1)
        stored_items = [parts.tensor_map[part.name][each] for part in entry.parts for each in items]
        if not (first := stored_items[0]):
            return None
        has_lora = any((part.name, each) in parts.replaced for part in entry.parts for each in items)
        if first.entry is entry and all(each is first for each in stored_items) and not has_lora:
            return Weight.as_stored(name, first.tensor)
        return Weight(name, entry.shape, len(items), lambda index: parts.as_entry(entry, items[index]))

    def __getitem__(self, name: str) -> Weight:
        if weight := self.find(name):
            return weight
        similar = difflib.get_close_matches(str(name), [*self.names("hf")[:2000], *self.names("gguf")[:2000]], 1)
        remedy = f"Did you mean {similar[0]!r}?" if similar else "See names('hf') and names('gguf')."
        raise UnknownTensorError(f"{self.name} has no tensor {name!r}. {remedy}", name=name)

    def __contains__(self, name: object) -> bool:
        return self.find(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self.names())

    def __len__(self) -> int:
        return len(self.names())

    @cached_property
    def config(self) -> Mapping[str, Any]:
        """The model's config in config.json's spelling, even for a GGUF."""
        return MappingProxyType(copy.deepcopy(self.assembly.identity.values))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, which is built on first use. It can be replaced."""
        with collector_paused():
            tokenizer = build_tokenizer(self._tokenizer_source, self._adapter_text, self.assembly.text_from)
        system.return_free_memory()  # building a large one takes three times what it keeps
        return tokenizer

    def read_tokenizer_fields(self) -> "Checkpoint":
        """Completes the config with what follows from the tokenizer. It comes before `parts`, to run or convert."""
        identity = self.assembly.identity
        assert identity.family is not None and identity.spec is not None
        if lacking := {name: of for name, of in identity.family.from_tokenizer.items() if name not in identity.values}:
            identity.values = identity.values | {name: of(self.tokenizer.pipeline) for name, of in lacking.items()}
            reader = identity.config()
            identity.spec = replace(identity.spec, layers=identity.family.describe(reader).layers)
            if problems := reader.findings.problems:
                raise ValidationError.of(self.name, problems, path=self.name)
        return self

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """The tokens that end a reply, by the tokenizer or the config."""
        return self.tokenizer.end_ids | set(end_ids_in(self.config.get("eos_token_id"), f"The config of {self.name}"))

    def generation_config(self) -> dict[str, Any]:
        """The special tokens and the sampling defaults, as generation_config.json has them."""
        settings, id_of = self.tokenizer.settings, self.tokenizer.pipeline.token_to_id
        named = {
            f"{name}_id": id_of(settings.named[name]) for name in ("bos_token", "pad_token") if name in settings.named
        }
        ends = list(dict.fromkeys([*settings.end_ids, *sorted(self.end_ids)]))
        return {**named, "eos_token_id": ends or None, **settings.sampling.as_generation_config()}

    def close(self) -> None:
        """Lets go of the files. Arrays that were already returned stay valid."""
        for source in self.assembly.sources:
            source.close()

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Checkpoint {self.name!r}>"


def open_whole(path: PathLike, options: SourceOptions, *, precise: bool = False) -> Checkpoint:
    """Opens a checkpoint that can run: unlike `open`, it refuses unknown families and types.

    With `precise`, it takes the most precise of several copies.
    """
    assembly = scan(path, options, to_run=True, precise=precise)
    if assembly.findings.refusals:
        raise assembly.error()
    return Checkpoint(assembly).read_tokenizer_fields()
