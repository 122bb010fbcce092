"""A tensor table: every name under which a model's parts may be stored, and how each name lays them out.

A *part* is the smallest piece that any format stores on its own. It has its GGUF name, and the layout and values
that Hugging Face gives it. An *entry* is one stored name: some parts, joined along their rows and then transformed.
Entries are invertible, so one table drives loading, validation and conversion.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from hybridload.utils import Shape
from hybridload.views import Function, Index, View, as_array

Convention = Literal["hf", "gguf"]


def _inverse(order: NDArray[np.intp]) -> NDArray[np.intp]:
    """The last place of each number."""
    return len(order) - 1 - np.unique(order[::-1], return_index=True)[1]


@dataclass(frozen=True, eq=False)
class Transform:
    """How joined parts become a stored tensor. Stored row i is row `rows[i]` of the parts.

    A row may be stored again as padding before itself, and the last is the one that is read.
    """

    rows: Index | None = None
    columns: Index | None = None
    transposed: bool = False
    values: tuple[Function, Function] | None = None  # there and back
    side_by_side: bool = False  # the parts are joined along their columns, and not their rows
    multiplied: bool = False  # only the parts' product is stored, which reads as the first part, and ones

    @cached_property
    def _inverses(self) -> list[Index | None]:
        return [None if order is None else _inverse(as_array(order)) for order in (self.rows, self.columns)]

    def apply(self, view: View) -> View:
        """Turns the parts into the stored tensor."""
        view = view if self.rows is None else view.take(self.rows)
        view = view if self.columns is None else view.take_columns(self.columns)
        view = view.transpose() if self.transposed else view
        return view.apply(self.values[0]) if self.values else view

    def undo(self, view: View) -> View:
        """Turns the stored tensor into the parts."""
        view = view.apply(self.values[1]) if self.values else view
        view = view.transpose() if self.transposed else view
        rows, columns = self._inverses
        view = view if columns is None else view.take_columns(columns)
        return view if rows is None else view.take(rows)


UNCHANGED = Transform()


@dataclass(frozen=True, slots=True)
class Part:
    """One weight of the model, whatever file holds it: a vector, a matrix, or a stack of either."""

    name: str  # such as "blk.3.attn_q.weight"
    layer: int | None  # None for what belongs to no layer, such as the head
    role: str  # such as "attn_q"; a matrix and its bias have the same
    rows: int
    columns: int = 0  # 0 for a vector
    count: int = 0  # of matrices or vectors in a stack; 0 for a single one
    used_transposed: bool = False  # the forward pass multiplies by its transpose
    is_looked_up: bool = False  # a token reads a few of its rows, on the CPU, so it stays mapped and takes no budget
    holds_indices: bool = False  # whole numbers, which no conversion may round
    may_be_padded: bool = False  # a vector that a file may have with more values, which mean nothing

    @property
    def is_expert(self) -> bool:
        """Whether it is a stack of routed experts."""
        return self.role.endswith("_exps")


@dataclass(frozen=True, eq=False, slots=True)
class Entry:
    """A name under which a format may store some parts, and their layout there."""

    name: str  # with "{}" for the number, if each item of a stack is stored on its own
    convention: Convention
    parts: tuple[Part, ...]
    transform: Transform
    shape: Shape  # of one stored tensor
    item_shape: Shape  # of one item as stored; a vector has one dimension

    @property
    def per_item(self) -> bool:
        """Whether each item of a stack, such as an expert, is a tensor of its own."""
        return "{}" in self.name

    def names(self) -> list[str]:
        """The names of its stored tensors."""
        return [self.name.format(item) for item in range(self.parts[0].count)] if self.per_item else [self.name]

    def transposed(self) -> "Entry":
        """The same entry, with the rows and columns of each matrix exchanged."""
        transform = replace(self.transform, transposed=not self.transform.transposed)
        *stack, rows, columns = self.shape
        return replace(self, transform=transform, shape=(*stack, columns, rows), item_shape=self.item_shape[::-1])

    def part_of(self, stored: View, part: Part) -> View:
        """Takes one part out of one item as stored."""
        whole = self.transform.undo(stored)
        if len(self.parts) == 1:  # perhaps not `part` itself, but the one that it is tied to
            return whole
        if self.transform.multiplied:
            return whole if part == self.parts[0] else whole.apply(np.ones_like)
        if self.transform.side_by_side:
            start = self.parts.index(part) * part.columns
            return whole.take_columns(range(start, start + part.columns))
        start = sum(each.rows for each in self.parts[: self.parts.index(part)])
        return whole.take(range(start, start + part.rows))


@dataclass
class Table:
    """A model's parts, and all the entries that may hold them."""

    parts: dict[str, Part] = field(default_factory=dict)
    entries: dict[str, list[Entry]] = field(default_factory=dict)  # a name may be in both conventions
    optional: set[str] = field(default_factory=set)  # parts that a checkpoint may lack
    unused: set[str] = field(default_factory=set)  # stored names that inference does not need
    constants: dict[str, tuple[int, ...]] = field(default_factory=dict)  # safetensors that repeat what the config says
    maybe_transposed: set[str] = field(default_factory=set)  # stored names that a file has all transposed, or none
    stem: frozenset[str] = frozenset({"token_embd.weight"})  # the parts before the first layer, which stay on the CPU
    _usual: dict[tuple[Convention, str], Entry] = field(default_factory=dict)
    _in_gguf: dict[str, list[Entry]] = field(default_factory=lambda: defaultdict(list))

    def part(
        self,
        name: str,
        rows: int,
        columns: int = 0,
        count: int = 0,
        *,
        layer: int | None = None,
        **uses: bool,
    ) -> Part:
        """Adds a part. `name` is without the layer's prefix, and `uses` are the flags of a `Part`."""
        role = name.removesuffix(".weight").removesuffix(".bias")
        full_name = name if layer is None else f"blk.{layer}.{name}"
        self.parts[full_name] = Part(full_name, layer, role, rows, columns, count, **uses)
        return self.parts[full_name]

    def store(
        self,
        convention: Convention,
        name: str,
        parts: Sequence[Part],
        transform: Transform = UNCHANGED,
        *,
        usual: bool = True,
        shape: Shape | None = None,
    ) -> None:
        """Adds an entry. The last `usual` one for a part is the form that is listed and written."""
        rows, first = sum(part.rows for part in parts) if transform.rows is None else len(transform.rows), parts[0]
        item: Shape = (first.rows if transform.multiplied else rows,)
        if transform.side_by_side:
            item = (first.rows, len(parts) * first.columns)
        elif first.columns:
            item = (first.columns, rows) if transform.transposed else (rows, first.columns)
        whole = (first.count, *item) if first.count and "{}" not in name else item
        entry = Entry(name, convention, tuple(parts), transform, whole if shape is None else shape, item)
        self.entries[name] = [*(each for each in self.entries.get(name, ()) if each.convention != convention), entry]
        for part in parts if convention == "gguf" else ():
            self._in_gguf[part.name].append(entry)
        if usual:
            self._usual.update({(convention, part.name): entry for part in parts})

    def row(
        self,
        gguf: str,
        hf: str,
        rows: int,
        columns: int = 0,
        count: int = 0,
        to_gguf: Transform = UNCHANGED,
        *,
        layer: int | None = None,
    ) -> Part:
        """Adds a part that both formats store on its own. Only `gguf` is without the layer's prefix."""
        part = self.part(gguf, rows, columns, count, layer=layer)
        self.store("hf", hf, [part])
        self.store("gguf", part.name, [part], to_gguf)
        return part

    def add_aliases(self, *spellings: Mapping[str, str]) -> None:
        """Adds other spellings of the safetensors names.

        Each spelling replaces pieces of a name, in its order. An empty piece is the name's start.
        """
        originals = [each for entries in self.entries.values() for each in entries if each.convention == "hf"]
        for spelling, entry in product(spellings, originals):
            name = entry.name
            for old, new in spelling.items():
                name = name.replace(old, new, 1)
            if name != entry.name:
                self.store("hf", name, entry.parts, entry.transform, usual=False, shape=entry.shape)

    def renamed(self, beginnings: Mapping[Convention, Mapping[str, str]]) -> "Table":
        """A copy in which each name has the longest of these beginnings replaced, or is left out if it has none."""
        table, renamed = Table(parts=self.parts, stem=self.stem), {}
        for entry in (each for entries in self.entries.values() for each in entries):
            new = beginnings[entry.convention]
            if old := max(filter(entry.name.startswith, new), key=len, default=None):
                renamed[entry] = replace(entry, name=new[old] + entry.name.removeprefix(old))
                table.entries.setdefault(renamed[entry].name, []).append(renamed[entry])
        table._usual = {key: renamed[entry] for key, entry in self._usual.items()}
        return table

    def named(self, name: str, preferred: Convention) -> Entry | None:
        """Finds the entry of a stored name, in the preferred convention if both have it."""
        entries = self.entries.get(name)
        return (entries and (entries[0] if entries[0].convention == preferred else entries[-1])) or None

    def gguf_holders(self, part: str) -> list[Entry]:
        """The GGUF tensors that may hold a whole matrix or stack, alone or fused. The usual one is first."""
        usual = self.usual("gguf", part)
        others = (each for each in self._in_gguf[part] if each is not usual and not each.per_item)
        return [usual, *(each for each in others if each.shape[:-2] == usual.shape[:-2])]

    def usual(self, convention: Convention, part: str) -> Entry:
        """The entry under which a part is listed and written."""
        return self._usual[convention, part]
