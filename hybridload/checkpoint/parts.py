"""Matches stored tensors to a model's parts, and gives each part as a view that hides the format that it came from."""

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from hybridload.architecture.metadata import ROPE_TENSORS
from hybridload.architecture.spec import Spec
from hybridload.architecture.tensors import EMBEDDING, HEAD
from hybridload.blocks.feed_forward import Experts
from hybridload.checkpoint.source import Source
from hybridload.formats.file_watch import files_of
from hybridload.formats.stored import MappedFile, StoredTensor
from hybridload.formats.tensor_types import TYPES
from hybridload.schema.table import UNCHANGED, Convention, Entry, Part, Table
from hybridload.utils import Floats, Shape
from hybridload.views import Lora, View

_LAST_NUMBER = re.compile(r"(.*[._])(\d{1,9})(\..*)")
LAYER = re.compile(r"(?:blk|layers|model\.layers|backbone\.layers)\.(\d{1,9})\.")
_DERIVED = ("rotary_emb.inv_freq", *ROPE_TENSORS)  # from the config, or read with it
_OLD_LATENT = "attn_kv_b.weight"  # some files hold it beside the new pair, for older readers
_MTP_MARK = "eh_proj.weight"  # only an MTP layer has this


class StoredEntry(NamedTuple):
    """A stored tensor that holds a part, or one item of it, with the entry that tells how it is laid out."""

    entry: Entry
    tensor: StoredTensor
    source: Source

    def stored_item(self, item: int) -> View:
        """One item, such as an expert, as a matrix in the entry's layout."""
        tensor, shape = self.tensor, self.entry.item_shape
        if self.entry.parts[0].count and not self.entry.per_item:
            if len(tensor.shape) == len(shape) == 2:  # the items lie on top of each other
                return View.of(tensor).take(range(item * shape[0], (item + 1) * shape[0]))
            tensor = tensor.item(item)
        if len(shape) == 1:
            return View.of(tensor.reshaped(1, *shape)).transpose()
        return View.of(tensor if tensor.shape == shape else tensor.reshaped(*shape))

    def view(self, part: Part, item: int) -> View:
        """One item of a part, in the layout that the model computes with."""
        return self.entry.part_of(self.stored_item(item), part)


TensorMap = dict[str, list[StoredEntry | None]]  # for each part's name, the stored entry of each of its items
Loras = dict[tuple[str, int], Lora]  # by a part's name and an item's number


@dataclass
class Match:
    """The result of matching one source's tensors to a tensor table, with those that have no place or share one."""

    tensor_map: TensorMap
    surplus: list[str] = field(default_factory=list)
    duplicates: list[tuple[StoredTensor, StoredTensor]] = field(default_factory=list)
    mtp_tensors: int = 0


def find_entry(table: Table, name: str, preferred: Convention = "hf") -> tuple[Entry, int | None] | None:
    """The entry for a whole name, and the item's number if the name has one."""
    if (entry := table.named(name, preferred)) and not entry.per_item:
        return entry, None
    if (match := _LAST_NUMBER.fullmatch(name)) and (entry := table.named(f"{match[1]}{{}}{match[3]}", preferred)):
        item = int(match[2])
        if item < entry.parts[0].count and str(item) == match[2]:
            return entry, item
    return None


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _in_shape(tensor: StoredTensor, entry: Entry, flattened: bool) -> StoredTensor:
    """Gives a tensor its entry's shape, if it differs only by axes of 1 or by padding, or if its file kept no shape."""
    if flattened and tensor.type.name == "U8":  # the merge script writes no type for F32
        tensor = replace(tensor, type=TYPES["F32"], shape=(tensor.shape[0] // 4,))
    is_plain_vector = len(tensor.shape) == 1 and tensor.type.block_values == 1
    if entry.parts[0].may_be_padded and is_plain_vector and tensor.shape[0] > entry.parts[0].rows:
        tensor = replace(tensor, shape=(entry.parts[0].rows,))
    same = tensor.shape[0] == math.prod(entry.shape) if flattened else _squeezed(tensor.shape) == _squeezed(entry.shape)
    whole_blocks = math.prod(entry.shape[-1:]) % tensor.type.block_values == 0
    return tensor.reshaped(*entry.shape) if same and whole_blocks and not tensor.scales else tensor


def mtp_names(source: Source, layers: int) -> set[str]:
    """The names of the tensors of a source's MTP layers, which follow the model's own `layers`."""
    marked = (LAYER.match(name) for name in source.tensors if name.endswith(_MTP_MARK))
    in_mtp = ("mtp.", "mtp_dspark.", *(found[0] for found in marked if found and int(found[1]) >= layers))
    return {name for name in source.tensors if name.startswith(in_mtp)}


def _transposed_names(source: Source, table: Table) -> set[str]:
    """The names of the tensors that this source stores transposed. Those that are not square tell for all."""
    for name in table.maybe_transposed & source.tensors.keys():
        entry = table.entries[name][0]
        if entry.shape != source.tensors[name].shape == entry.transposed().shape:
            return table.maybe_transposed
    return set()


def _is_idle_bias(source: Source, name: str) -> bool:
    """Whether this is the bias of zeros that AutoGPTQ saved for every matrix that had none."""
    weight, bias = source.tensors.get(name.removesuffix(".bias") + ".weight"), source.tensors[name]
    return weight is not None and weight.type.name == "GPTQ" and (bias.is_remote or not bias.data().any())


def match_tensors(source: Source, tensors: Mapping[str, StoredTensor], table: Table) -> Match:
    """Finds the part that each tensor holds, by its name.

    Shapes are not judged here, since only the tensors that end up being used need the right ones.
    """
    match = Match({name: [None] * (part.count or 1) for name, part in table.parts.items()})
    transposed = _transposed_names(source, table)
    for name, tensor in tensors.items():
        if not (found := find_entry(table, name, source.convention)):
            is_known = name in table.unused or name in table.constants or name.endswith(_DERIVED)
            match.surplus += [] if is_known or _is_idle_bias(source, name) else [name]
            continue
        entry, item = found
        if name in transposed:
            entry = entry.transposed()
        # ktransformers' merged files have GGUF's names on Hugging Face's layouts.
        merged = (entry.convention, source.convention) == ("gguf", "hf")
        if merged:
            entry = replace(entry, transform=UNCHANGED)
        if name in source.transforms:
            entry = replace(entry, transform=source.transforms[name])
        if tensor.shape != entry.shape:
            may_be_flat = entry.parts[0].is_expert or not entry.parts[0].columns  # GGUF gives some vectors rows
            tensor = _in_shape(tensor, entry, merged and may_be_flat and len(tensor.shape) == 1)
        stored = StoredEntry(entry, tensor, source)
        for part in entry.parts:
            stored_items = match.tensor_map[part.name]
            earlier = next(filter(None, stored_items), None) if item is None else stored_items[item]
            if earlier:
                if not any(each.endswith(_OLD_LATENT) for each in (earlier.entry.name, name)):
                    match.duplicates.append((earlier.tensor, tensor))
            elif item is None:
                stored_items[:] = [stored] * len(stored_items)
            else:
                stored_items[item] = stored
    return match


def match_source(source: Source, table: Table, layers: int) -> Match:
    """Matches all of a source's tensors but those of its MTP layers."""
    in_mtp = mtp_names(source, layers)
    match = match_tensors(source, {name: each for name, each in source.tensors.items() if name not in in_mtp}, table)
    return replace(match, mtp_tensors=len(in_mtp))


@dataclass(frozen=True)
class Parts:
    """A whole model's weights by part, which is what the planner, the back ends and the converter read.

    A part is one matrix or vector in the layout that the model computes with, or a stack of them, such as experts.
    """

    spec: Spec
    table: Table
    tensor_map: TensorMap
    replaced: dict[tuple[str, int], View] = field(default_factory=dict)  # by copies made while loading
    loras: Loras = field(default_factory=dict)  # `view` leaves them out, unless they are `merged`
    share: range | None = None  # on a cluster, the layers that this machine runs
    _views: dict[str, tuple[View, ...]] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __contains__(self, name: str) -> bool:
        return name in self.tensor_map

    def __iter__(self) -> Iterator[Part]:
        held = (name for name, stored_items in self.tensor_map.items() if stored_items[0] or (name, 0) in self.replaced)
        parts = (self.table.parts[name] for name in held)
        return filter(self._is_in_share, parts) if self.share else parts

    def _is_in_share(self, part: Part) -> bool:
        return self.has_last_layer if part.layer is None or part.is_looked_up else part.layer in self.layers

    @property
    def layers(self) -> range:
        """The layers that this machine runs."""
        return self.share or range(len(self.spec.layers))

    @property
    def has_last_layer(self) -> bool:
        """Whether this machine runs the last layer. It then has all that is in no layer: the embedding and the head."""
        return self.layers.stop == len(self.spec.layers)

    @property
    def experts(self) -> dict[int, Experts]:
        """The mixtures of experts that this machine runs, by the index of their layer."""
        return {layer: block for layer, block in self.spec.experts.items() if layer in self.layers}

    def only(self, layers: range) -> "Parts":
        """One machine's share. It iterates over no other parts, so only its own are planned, read and quantized."""
        share = replace(self, share=layers, loras={})
        share.loras.update((key, x) for key, x in self.loras.items() if share._is_in_share(self.table.parts[key[0]]))
        share._views.update(self._views)
        return share

    @property
    def tied(self) -> bool:
        """Whether the embedding and the head are one tensor."""
        (head,) = self.tensor_map.get(HEAD, [None])  # an encoder has none
        is_one_tensor = head is not None and self.tensor_map[EMBEDDING][0] is head
        return is_one_tensor and self.replaced.get((EMBEDDING, 0)) is self.replaced.get((HEAD, 0))

    def files(self) -> list[MappedFile]:
        """The mapped files that the weights are read from."""
        sources = dict.fromkeys(each.source for items in self.tensor_map.values() for each in items if each)
        borrowed = files_of(tensor for view in self.replaced.values() for tensor in view.tensors())
        return [*(header.file for source in sources for header in source.headers), *borrowed]

    def view(self, name: str, item: int = 0) -> View:
        """One item of a part, as a matrix. A vector is one column."""
        if replacement := self.replaced.get((name, item)):
            return replacement
        stored = self.tensor_map[name][item]
        assert stored is not None, "validation has found every part"
        return stored.view(self.table.parts[name], item)

    def views(self, name: str) -> Sequence[View]:
        """All items of a part, in order."""
        if name not in self._views:  # planning and the back end both go through thousands of experts
            self._views[name] = tuple(self.view(name, item) for item in range(len(self.tensor_map[name])))
        return self._views[name]

    def views_as_used(self, name: str) -> Sequence[View]:
        """All items of a part, transposed if the forward pass multiplies by their transposes."""
        views = self.views(name)
        return [view.transpose() for view in views] if self.table.parts[name].used_transposed else views

    def with_view(self, name: str, view: View) -> "Parts":
        """A copy in which `view` stands for a part with one item."""
        return replace(self, tensor_map={name: [None], **self.tensor_map}, replaced={**self.replaced, (name, 0): view})

    def without(self, *names: str) -> "Parts":
        """A copy that lacks some parts with one item, as if they were not stored."""
        return replace(self, tensor_map={**self.tensor_map, **{name: [None] for name in names}})

    def merged(self) -> "Parts":
        """The same weights with their LoRAs merged in: each is added, in float32, to whatever rows are read."""
        sums = {key: self.view(*key).plus(lora) for key, lora in self.loras.items()}
        return replace(self, replaced=self.replaced | sums, loras={}) if sums else self

    def vector(self, name: str, item: int = 0) -> Floats:
        """The float32 values of one item, flat."""
        return np.ravel(self.view(name, item).values())

    def bias(self, matrix: str, item: int = 0) -> Floats | None:
        """The bias of a matrix, if it has one. `matrix` is a name without ".weight"."""
        return self.vector(f"{matrix}.bias", item) if f"{matrix}.bias" in self else None

    def as_entry(self, entry: Entry, item: int) -> View:
        """One item in an entry's layout, whichever entries really hold its parts."""
        views = [self.view(part.name, item) for part in entry.parts]
        if entry.transform.multiplied:
            return functools.reduce(View.times, views)
        if entry.transform.side_by_side:
            return entry.transform.apply(View.join([each.transpose() for each in views]).transpose())
        return entry.transform.apply(View.join(views))
