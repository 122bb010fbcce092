"""Collects a LoRA adapter's weights by the parts that they adapt, and reads them from a GGUF adapter."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from hybridload.architecture.tensors import EMBEDDING
from hybridload.checkpoint.parts import Loras, find_entry
from hybridload.checkpoint.source import Source
from hybridload.checkpoint.validation import folded
from hybridload.formats.stored import StoredTensor
from hybridload.schema.config import Config
from hybridload.schema.table import Entry, Part, Table, Transform
from hybridload.utils import Shape
from hybridload.views import Lora, View

_GGUF_LORA_NAME = re.compile(r"(.*)\.lora_([ab])")


def _is_multiplied(part: Part) -> bool:
    return (
        bool(part.columns)
        and not part.is_looked_up
        and not part.role.startswith("ssm_conv1d")
        and not part.role.endswith("_ape")
    )


def matrix_shape(entry: Entry) -> tuple[int, int]:
    """The numbers of outputs and of inputs of one of an entry's items."""
    return sum(part.rows for part in entry.parts), entry.parts[0].columns


class AdapterWeights:
    """The LoRAs and the whole weights of an adapter, as they are read, and the tensors that do not fit the model."""

    def __init__(self, source: Source, table: Table) -> None:
        self.source, self.table = source, table
        self.loras: Loras = {}
        self.saved: dict[str, StoredTensor] = {}  # whole weights, by the model's names for them
        self.overwrites_tied = False  # a saved embedding or head then stands for both, if the base ties them
        self._complaints: dict[str, list[str]] = defaultdict(list)

    def refuse(self, name: str, complaint: str) -> None:
        """Records that a tensor cannot be used. `complaint` follows its name in the message."""
        self._complaints[complaint].append(name)

    def refuse_unknown(self, name: str) -> None:
        """Records that a tensor has no place in the model."""
        self.refuse(name, "for which this model has no place. Use the base model that it was trained on")

    def refuse_kind(self, name: str) -> None:
        """Records that a tensor belongs to a method other than plain LoRA."""
        self.refuse(name, "which is not plain LoRA of a matrix. Merge it with PEFT's merge_and_unload")

    def problems(self) -> Iterator[str]:
        """One message for all the tensors that were refused for each reason."""
        for complaint, names in self._complaints.items():
            yield f"{self.source.label} has {folded(names, 3)}, {complaint}."

    def are_paired(self, pair: Mapping[str, StoredTensor]) -> bool:
        """Whether a matrix has both lora_a and lora_b, under "a" and "b". A lone one is refused."""
        if len(pair) < 2:
            self.refuse(next(iter(pair.values())).name, "without the other half of its LoRA. Save the adapter again")
        return len(pair) == 2

    def fit(self, entry: Entry, *expected: tuple[StoredTensor, Shape]) -> bool:
        """Whether an entry can have a LoRA, and its tensors have the expected shapes. If not, they are refused."""
        if not all(map(_is_multiplied, entry.parts)):
            self.refuse_kind(expected[0][0].name)
            return False
        for tensor, shape in expected:
            if tensor.shape != shape or not all(shape):
                self.refuse(
                    tensor.name,
                    f"of shape {list(tensor.shape)}, where this model and the adapter's rank call for {list(shape)}. "
                    "Use the base model that it was trained on",
                )
                return False
            if not tensor.type.runnable:
                self.refuse(tensor.name, f"of the type {tensor.type.name}. Save the adapter in float32 or bfloat16")
                return False
        return True

    def add(self, entry: Entry, by_item: Mapping[int, Lora]) -> None:
        """Adds the LoRAs of some items of an entry. Each has the entry's order of rows and columns, not transposed."""
        by_rows = replace(entry, transform=Transform(rows=entry.transform.rows))
        by_columns = Transform(columns=entry.transform.columns)
        for item, lora in by_item.items():
            lora_a = by_columns.undo(lora.lora_a)
            for part in entry.parts:
                if (part.name, item) in self.loras:
                    self.refuse(
                        next(lora_a.tensors()).name, "which adapts a matrix a second time. Save the adapter again"
                    )
                self.loras[part.name, item] = replace(lora, lora_a=lora_a, lora_b=by_rows.part_of(lora.lora_b, part))

    def add_matrix(
        self, entry: Entry, item: int | None, a: StoredTensor, b: StoredTensor, rank: int, scale: float
    ) -> None:
        """Adds the LoRA of a plain matrix, or of the expert `item`. One matrix may hold all the items of a stack."""
        (rows, columns), count = matrix_shape(entry), entry.parts[0].count
        if not self.fit(entry, (a, (rank, columns)), (b, (entry.shape[0] if count else rows, rank))):
            return
        whole = lora_of(a, b, scale)
        if item is not None:
            self.add(entry, {item: whole})
            return
        own_rows = [range(each * rows, (each + 1) * rows) for each in range(count or 1)]
        self.add(entry, {each: replace(whole, lora_b=whole.lora_b.take(own)) for each, own in enumerate(own_rows)})


def lora_of(lora_a: StoredTensor, lora_b: StoredTensor, scale: float) -> Lora:
    """The LoRA whose two matrices are stored just as they are multiplied."""
    return Lora(lora_a=View.of(lora_a), lora_b=View.of(lora_b), scale=scale)


def _add_stack(
    weights: AdapterWeights, entry: Entry, a: StoredTensor, b: StoredTensor, rank: int, scale: float
) -> None:
    """Adds the LoRAs of stacked experts. Either of lora_a and lora_b may have one item, which all share."""
    count, (rows, columns) = entry.parts[0].count, entry.item_shape
    a_count, b_count = (1 if each.shape[:1] == (1,) else count for each in (a, b))
    if weights.fit(entry, (a, (a_count, rank, columns)), (b, (b_count, rows, rank))):
        stored = (lora_of(a.item(i % a_count), b.item(i % b_count), scale) for i in range(count))
        weights.add(
            entry, {i: each.transpose() if entry.transform.transposed else each for i, each in enumerate(stored)}
        )


def _add(
    weights: AdapterWeights, entry: Entry, item: int | None, a: StoredTensor, b: StoredTensor, alpha: float
) -> None:
    rank, (rows, columns) = b.shape[-1] if b.shape else 0, matrix_shape(entry)
    scale = alpha / rank if alpha and rank else 1.0
    if entry.name == EMBEDDING:  # `a` is looked up by token
        if weights.fit(entry, (a, (rows, rank)), (b, (columns, rank))):
            weights.add(entry, {0: Lora(lora_a=View.of(b).transpose(), lora_b=View.of(a), scale=scale)})
    elif len(entry.shape) == 3 and entry.parts[0].count:
        _add_stack(weights, entry, a, b, rank, scale)
    else:
        weights.add_matrix(entry, item, a, b, rank, scale)


def read_gguf_adapter(weights: AdapterWeights, config: Config, architectures: Sequence[str]) -> None:
    """Reads an adapter GGUF into `weights`. `config` has its metadata, and `architectures` fit the base."""
    config.only("adapter.type", "lora")
    config.refuse("adapter.alora.invocation_tokens")
    if (own := config.get("general.architecture", None)) not in architectures:
        remedy = "Use the base model that it was trained on."
        config.complain(f"is for the architecture {own!r:.60}, and this model's is {architectures[0]!r}", remedy)
    alpha = config.number("adapter.lora.alpha", 0, zero=True)
    pairs: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in weights.source.stored.items():
        if match := _GGUF_LORA_NAME.fullmatch(name):
            pairs[match[1]][match[2]] = tensor
        else:
            weights.saved[name] = tensor
    for name, pair in pairs.items():
        if not weights.are_paired(pair):
            continue
        if found := find_entry(weights.table, name, "gguf"):
            _add(weights, *found, pair["a"], pair["b"], alpha)
        elif name not in weights.table.unused:
            weights.refuse_unknown(pair["a"].name)
