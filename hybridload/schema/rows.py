"""How a block adds its tensors to a table, under the usual names or a family's own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from hybridload.schema.table import UNCHANGED, Convention, Part, Table, Transform
from hybridload.utils import Shape
from hybridload.views import Index, as_array


@cache
def rotary_pairs(heads: int, width: int) -> Transform:
    """The row order of Q and K in a GGUF that makes each rotary pair neighbours."""
    return Transform(np.arange(heads * width).reshape(heads, 2, width // 2).swapaxes(1, 2).ravel())


def negative_exponential(rows: Index | None = None) -> Transform:
    """The transform from log(-A) of a state space, which safetensors hold, to GGUF's A."""
    return Transform(rows, values=(lambda x: -np.exp(x), lambda x: np.log(-x)))


def interleaved(sizes: Sequence[int], groups: int) -> Transform:
    """Cuts each of several joined parts into `groups` pieces, and deals them out in turn."""
    parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    return Transform(np.hstack([part.reshape(groups, -1) for part in parts]).ravel())


def joined(parts: Sequence[Part], transforms: Sequence[Transform]) -> Transform:
    """The transform of parts that are stacked on each other, each in its own row order."""
    if all(transform.rows is None for transform in transforms):
        return UNCHANGED
    starts = np.cumsum([0, *(part.rows for part in parts)])
    orders = [range(part.rows) if each.rows is None else each.rows for part, each in zip(parts, transforms)]
    return Transform(np.concatenate([start + as_array(order) for start, order in zip(starts, orders)]))


@dataclass(frozen=True, kw_only=True)
class Naming:
    """Where a family's tensor names and layouts depart from the usual ones."""

    layers: str = "model.layers"  # these four are safetensors' names
    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    gguf_layers: str = "blk"
    # The beginnings of usual names within a layer, and the family's own. The longest that matches is replaced.
    hf: Mapping[str, str] = field(default_factory=dict)
    gguf: Mapping[str, str] = field(default_factory=dict)
    reads_usual_names: bool = False  # beside its own; transformers has those in memory, and may save them
    # Stores routed experts for safetensors, if not one by one. It gets their parts by name, such as "up.weight".
    expert_rows: Callable[["LayerRows", Mapping[str, Part]], None] | None = None
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # by usual name, with -1 for the length of a vector
    permuted_qk: bool = False  # llama.cpp's converter permutes the rows of Q and K, as for Llama
    permuted_qk_bias: bool = True
    first_position: int = 0  # the row of a learned position embedding, in safetensors, for a text's first token
    fused: bool = False  # both formats join Q, K and V, and gate and up
    gguf_qkv: bool = False  # GGUF alone joins Q, K and V
    grouped_delta_net: bool = False  # its projections are joined, key head by key head

    def own(self, convention: Convention, usual: str) -> str:
        """Turns a usual name into the family's."""
        renames = self.hf if convention == "hf" else self.gguf
        start = max(filter(usual.startswith, renames), key=len, default=None)
        return usual if start is None else renames[start] + usual.removeprefix(start)


class LayerRows:
    """Adds one layer's tensors to the tensor table, each as a row of that table.

    Names are the usual ones, without the layer's prefix. With no layer, they are those of tensors outside the layers.
    """

    def __init__(
        self, table: Table, naming: Naming, layer: int | None, hidden: int, vocabulary: int, to_gguf_norm: Transform
    ) -> None:
        self.naming, self.hidden, self.vocabulary = naming, hidden, vocabulary
        self._table, self._layer, self._to_gguf_norm = table, layer, to_gguf_norm
        self._prefixes = {"gguf": f"{naming.gguf_layers}.{layer}.", "hf": f"{naming.layers}.{layer}."}
        if layer is None:
            self._prefixes = {"gguf": "", "hf": ""}

    def outside_layers(self) -> "LayerRows":
        """The same, for tensors that belong to no layer."""
        return LayerRows(self._table, self.naming, None, self.hidden, self.vocabulary, self._to_gguf_norm)

    def part(self, name: str, rows: int, columns: int = 0, count: int = 0, **uses: bool) -> Part:
        """Adds a part, which `store` must then give a name in each format."""
        return self._table.part(name, rows, columns, count, layer=self._layer, **uses)

    def unused(self, gguf: str, hf: str) -> None:
        """Adds the names of a tensor that a file may have, and that the model does not need."""
        self._table.unused |= {self._prefixes["gguf"] + gguf, self._prefixes["hf"] + hf}

    def constant(self, hf: str, values: tuple[int, ...]) -> None:
        """Adds a stored tensor that only repeats the config. Its name ends in the field that can state it."""
        self._table.constants[self._prefixes["hf"] + hf] = values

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
        """Adds a name under which a format may store these parts. See `Table.store`."""
        if name in self.naming.shapes:
            shape = tuple(parts[0].rows if size == -1 else size for size in self.naming.shapes[name])
        prefix, own = self._prefixes[convention], self.naming.own(convention, name)
        self._table.store(convention, prefix + own, parts, transform, usual=usual, shape=shape)
        if self.naming.reads_usual_names and own != name:
            self._table.store(convention, prefix + name, parts, transform, usual=False, shape=shape)

    def in_memory(self, name: str, parts: Sequence[Part]) -> None:
        """Adds a name that transformers may give the parts once it has loaded them, with or without renames."""
        for each in {self._prefixes["hf"] + spelling for spelling in (name, self.naming.own("hf", name))}:
            if each not in self._table.entries:
                self._table.store("hf", each, parts, usual=False)

    def row(
        self,
        gguf: str,
        hf: str,
        rows: int,
        columns: int = 0,
        to_gguf: Transform = UNCHANGED,
        gguf_shape: Shape | None = None,
    ) -> Part:
        """Adds a part that both formats store on its own."""
        part = self.part(gguf, rows, columns)
        self.store("hf", hf, [part])
        self.store("gguf", gguf, [part], to_gguf, shape=gguf_shape)
        return part

    def convolution(
        self,
        gguf: str,
        hf: str,
        channels: int,
        kernel: int,
        gguf_shape: Shape | None = None,
        to_gguf: Transform = UNCHANGED,
    ) -> Part:
        """Adds the weights of a depthwise convolution."""
        part = self.part(f"{gguf}.weight", channels, kernel)
        self.store("hf", f"{hf}.weight", [part], shape=(channels, 1, kernel))
        self.store("gguf", f"{gguf}.weight", [part], to_gguf, shape=gguf_shape)
        return part

    def norm(self, gguf: str, hf: str, width: int) -> None:
        """Adds the weights of a norm. GGUF stores them with the model's `norm_offset` added."""
        self.row(f"{gguf}.weight", f"{hf}.weight", width, to_gguf=self._to_gguf_norm)

    def linear(self, gguf: str, hf: str, rows: int, columns: int, bias: bool = False) -> Part:
        """Adds a matrix, and perhaps its bias. The names are without ".weight"."""
        if bias:
            self.row(f"{gguf}.bias", f"{hf}.bias", rows)
        return self.row(f"{gguf}.weight", f"{hf}.weight", rows, columns)
