"""`hybridload diff`: whether two checkpoints are the same model, whatever their formats and types."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from hybridload.checkpoint.checkpoint import Checkpoint
from hybridload.checkpoint.parts import Parts
from hybridload.conversion.differences import (
    TensorDifference,
    spec_differences,
    tensor_difference,
    tokenizer_differences,
)
from hybridload.errors import OptionError, SourceNotFoundError
from hybridload.formats.stored import Floats
from hybridload.loading.devices import Placement
from hybridload.loading.load import model_of
from hybridload.options import LoadOptions
from hybridload.planning.plan import longest_context
from hybridload.progress import Progress
from hybridload.schema.tensors import EMBEDDING, HEAD
from hybridload.views import View

MOST_TOKENS = 512  # of a text; the logits of each are kept twice
SAMPLE_TEXT = (
    "A lighthouse keeper once had to climb the tower every few hours, trim the wicks and wind the clockwork that "
    "turned the lens. Electric lamps and automatic switches ended that work, and by 1990 few lights were still "
    "staffed. Ships now find their position by satellite, yet many towers are kept lit, because a light needs no "
    "receiver. In Python, `sorted(towers, key=lambda tower: tower.height)` would list them from lowest to highest."
)


@dataclass
class Comparison:
    config: list[str]
    tokenizer: list[str] | None  # None if either has none
    tensors: list[TensorDifference] = field(default_factory=list)  # worst first
    unpaired: list[str] = field(default_factory=list)
    divergence: float | None = None  # mean KL of the second's predictions from the first's
    agreement: float | None = None  # on the likeliest token

    @property
    def is_same(self) -> bool:
        return not (self.config or self.tokenizer or self.unpaired) and all(each.is_same for each in self.tensors)


def log_probabilities(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)), np.float32)


def mean_divergence(reference: Floats, other: Floats) -> float:
    pairs = ((log_probabilities(ours), log_probabilities(theirs)) for ours, theirs in zip(reference, other))
    return float(np.mean([(np.exp(ours) * (ours - theirs)).sum() for ours, theirs in pairs]))


def _logits(checkpoint: Checkpoint, ids: list[int]) -> Floats:
    return model_of(checkpoint, checkpoint._parts, LoadOptions(context=len(ids)), Placement("native")).logits(ids)


def _views(parts: Parts, name: str, rows: int) -> list[View]:
    """Without the padding of the vocabulary, which one of them may have cut."""
    return (
        [parts.view(name).take(range(rows))]
        if name in (EMBEDDING, HEAD) and not parts.spec.eagle
        else parts.views(name)
    )


def _tensor_differences(first: Parts, second: Parts, names: list[str], rows: int) -> Iterator[TensorDifference]:
    sizes = [(part := first.table.parts[name]).rows * (part.columns or 1) * (part.count or 1) * 4 for name in names]
    with Progress("Comparing", sum(sizes), "bytes") as progress:
        for name, size in zip(names, sizes):
            offset = first.spec.norm_offset if "norm" in name else 0.0
            yield tensor_difference(name, _views(first, name, rows), _views(second, name, rows), offset)
            progress.advance(size)


def compare(first: Checkpoint, second: Checkpoint, text: str | None = None) -> Comparison:
    files = [
        {header.file.identity for source in each._assembly.sources for header in source.headers}
        for each in (first, second)
    ]
    if files[0] == files[1] and first.config == second.config:
        raise OptionError(
            f"Both names lead to {first._assembly.sources[0].label}, which cannot differ from itself. "
            "To compare two copies in one folder, name them like FOLDER:safetensors and FOLDER:Q4_K_M.",
            option="path",
        )
    ours, theirs = first._parts, second._parts
    rows = min(ours.spec.vocabulary, theirs.spec.vocabulary)
    try:
        largest = min(
            max(ours.spec.vocabulary, theirs.spec.vocabulary), max(first.tokenizer._size, second.tokenizer._size)
        )
        tokenizer = tokenizer_differences(first.tokenizer, second.tokenizer, rows if largest - rows < 2 else largest)
    except SourceNotFoundError:
        tokenizer = None
    names = [
        {part.name: None for part in parts if part.name != HEAD or not (ours.tied and theirs.tied)}
        for parts in (ours, theirs)
    ]
    result = Comparison(
        spec_differences(ours.spec, theirs.spec), tokenizer, unpaired=sorted(names[0].keys() ^ names[1].keys())
    )
    shared = [name for name in names[0] if name in names[1]]
    result.tensors = sorted(
        _tensor_differences(ours, theirs, shared, rows), key=lambda each: (each.is_same, -each.error)
    )
    if text is not None:
        ids = first.tokenizer.encode(text)[
            : min(MOST_TOKENS, *(longest_context(each.spec, None) for each in (ours, theirs)))
        ]
        if not ids:
            raise OptionError("The text for comparing logits is empty.", option="text")
        reference, other = (_logits(each, ids)[:, :rows] for each in (first, second))
        result.divergence = mean_divergence(reference, other)
        result.agreement = float(np.mean(reference.argmax(axis=1) == other.argmax(axis=1)))
    return result
