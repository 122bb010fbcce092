"""`hybridload diff`: whether two checkpoints are the same model, whatever their formats and types."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hybridload.architecture.spec import spec_differences
from hybridload.architecture.tensors import EMBEDDING, HEAD
from hybridload.checkpoint.lora.lora_parts import with_lora_parts
from hybridload.checkpoint.opened import Checkpoint
from hybridload.checkpoint.parts import Parts
from hybridload.conversion.gguf_tokenizer import padding_token
from hybridload.errors import OptionError, SourceNotFoundError, UnsupportedError
from hybridload.formats.tensor_types import FLOATS, TensorType
from hybridload.loading.load import start_engine
from hybridload.options import LoadOptions
from hybridload.planning.planner import longest_context
from hybridload.progress import Progress
from hybridload.text.tokenizer import Tokenizer
from hybridload.text.tokenizer_differences import behaviour_differences
from hybridload.text.vocabulary import SPACE
from hybridload.utils import Floats
from hybridload.views import View

_LARGEST_TO_DIAGNOSE = 2**26  # values; a diagnosis holds both tensors as floats
_FLOAT_ROUNDING = {"F64": 1e-6, "F32": 1e-6, "F16": 1e-3, "BF16": 4e-3, "F8_E4M3": 0.05, "F8_E5M2": 0.1}
_SAME_FLOATS = 1e-4  # copies in one float type are equal, but for the smallest values after a detour through F16
_MOST_ROUNDING = 0.8  # unrelated values are 1.41 apart, and zeros 1
_ROW_LEEWAY = 3  # one row may be this much further off than its whole tensor
MOST_TOKENS = 512  # of a text; the logits of each are kept twice
SAMPLE_TEXT = (
    "A lighthouse keeper once had to climb the tower every few hours, trim the wicks and wind the clockwork that "
    "turned the lens. Electric lamps and automatic switches ended that work, and by 1990 few lights were still "
    "staffed. Ships now find their position by satellite, yet many towers are kept lit, because a light needs no "
    "receiver. In Python, `sorted(towers, key=lambda tower: tower.height)` would list them from lowest to highest."
)


def _rounding(stored: TensorType) -> float:
    """The relative error that storing normal values in a type may leave, with room to spare."""
    bits = 8 * stored.block_bytes / stored.block_values
    return _FLOAT_ROUNDING.get(stored.name, 0.2 if "P4" in stored.name or "F4" in stored.name else 4 * 2**-bits)


def _allowed(first: View, second: View) -> float:
    if first.type and first.type == second.type and first.type.name in FLOATS:
        return _SAME_FLOATS
    return min(sum(max(_rounding(each.type) for each in view.tensors()) for view in (first, second)), _MOST_ROUNDING)


@dataclass(frozen=True)
class TensorDifference:
    """How far one part of two checkpoints is apart, and whether rounding explains that."""

    name: str
    types: tuple[str, str]
    error: float  # the norm of the difference, over the larger of the two norms
    allowed: float  # what the two types' rounding explains
    diagnosis: str = ""  # only for a difference that rounding does not explain

    @property
    def is_same(self) -> bool:
        return self.error <= self.allowed and not self.diagnosis


def _error(first: Floats, second: Floats) -> float:
    apart, *own = (float(np.linalg.norm(each)) for each in (first - second, first, second))
    return apart / max(*own, 1e-30)


def _diagnose(first: View, second: View, allowed: float) -> str:
    if math.prod(first.shape) > _LARGEST_TO_DIAGNOSE:
        return ""
    ours, theirs = first.values(), second.values()
    if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return "not finite"
    if min(ours.shape) > 1 and _error(ours, theirs.reshape(ours.shape[::-1]).T) <= allowed:
        return "transposed"
    rows = np.argsort(np.linalg.norm(ours - theirs, axis=1))[-64:]  # the worst: are they somewhere else?
    nearest = (2 * ours[rows] @ theirs.T - np.einsum("ij,ij->i", theirs, theirs)).argmax(axis=1)
    moved = ours.shape[1] > 1 and len(set(nearest)) == len(rows) and _error(ours[rows], theirs[nearest]) <= allowed
    return "rows permuted" if moved else ""


def _measure(first: View, second: View, offset: float, allowed: float) -> tuple[float, int]:
    """The relative error, and how many rows are far off: a little damage hardly shows in a large tensor's error."""
    sums = []
    for pair in zip(first.slabs(), second.slabs()):
        ours, theirs = (slab.values() + np.float32(offset) if offset else slab.values() for slab in pair)
        with np.errstate(invalid="ignore", over="ignore"):
            sums.append([np.einsum("ij,ij->i", each, each) for each in (ours - theirs, ours, theirs)])
    apart, *own = np.concatenate(sums, axis=1, dtype=np.float64)
    if not np.isfinite(apart).all():
        return math.inf, 0
    larger = np.maximum(*own)
    # Rows far smaller than the rest may be rounded away altogether.
    stray = apart > min(_ROW_LEEWAY * allowed, 0.9) ** 2 * np.maximum(larger, larger.mean() / 4)
    return math.sqrt(apart.sum() / float(np.sum(own, axis=1).max(initial=1e-60))), int(stray.sum())


def tensor_difference(
    name: str, first: Sequence[View], second: Sequence[View], offset: float = 0.0
) -> TensorDifference:
    """Compares one part of two checkpoints.

    A stack is as far off as its worst item. `offset` is what a format adds to a norm before rounding it.
    """

    def type_of(views: Sequence[View]) -> str:
        return "/".join(sorted({tensor.type.name for view in views for tensor in view.tensors()}))

    def shape_of(views: Sequence[View]) -> list[int]:
        return [size for size in (len(views), *views[0].shape) if size != 1]

    types = type_of(first), type_of(second)
    if (len(first), first[0].shape) != (len(second), second[0].shape):
        return TensorDifference(name, types, math.inf, 0.0, f"{shape_of(first)} against {shape_of(second)}")

    def of_item(ours: View, theirs: View) -> TensorDifference:
        allowed = _allowed(ours, theirs)
        error, stray = _measure(ours, theirs, offset, allowed)
        damage = f"{stray:,} of {ours.shape[0]:,} rows far off" if stray and error <= allowed else ""
        return TensorDifference(name, types, error, allowed, damage)

    items = list(map(of_item, first, second))
    worst = max(range(len(items)), key=lambda item: (not items[item].is_same, items[item].error))
    if (result := items[worst]).is_same:
        return result
    diagnosis = result.diagnosis or _diagnose(first[worst], second[worst], result.allowed) or "different"
    return replace(result, diagnosis=f"{diagnosis}, in item {worst}" if len(items) > 1 else diagnosis)


def _tokens(tokenizer: Tokenizer, rows: int) -> list[str | None]:
    """The text of each token, or None for padding. llama.cpp writes the spaces of an added token plainly."""
    tokens = map(tokenizer.pipeline.id_to_token, range(rows))
    return [
        None if each in (None, padding_token(index)) else each.replace(SPACE, " ") for index, each in enumerate(tokens)
    ]


def tokenizer_differences(first: Tokenizer, second: Tokenizer, rows: int) -> list[str]:
    """Describes how two tokenizers differ in their first `rows` tokens, their behaviour and their chat templates."""
    pairs = enumerate(zip(_tokens(first, rows), _tokens(second, rows)))
    unlike = [(index, ours, theirs) for index, (ours, theirs) in pairs if ours != theirs]
    found = []
    if unlike:
        index, ours, theirs = unlike[0]
        found.append(f"{len(unlike):,} tokens differ, such as {index}: {ours!r} against {theirs!r}")
    found += behaviour_differences(first, second, rows)
    if first.settings.templates.get("default", "").strip() != second.settings.templates.get("default", "").strip():
        found.append("their chat templates differ")
    return found


@dataclass(frozen=True)
class LogitDifference:
    """How two models' predictions differ on one text."""

    tokens: int
    divergence: float  # mean KL of the second's predictions from the first's
    agreement: float  # on the likeliest token


@dataclass(frozen=True)
class Comparison:
    """All the differences between two checkpoints."""

    config: list[str]
    tokenizer: list[str] | None  # None if either has none that can be built
    tensors: list[TensorDifference]  # worst first
    unpaired: list[str]
    logits: LogitDifference | None

    @property
    def is_same(self) -> bool:
        return not (self.config or self.tokenizer or self.unpaired) and all(each.is_same for each in self.tensors)


def log_probabilities(logits: Floats) -> Floats:
    """The log-softmax over the last axis."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)), np.float32)


def mean_divergence(reference: Floats, other: Floats) -> float:
    """The mean KL divergence of `other` from `reference`, which are logits as [tokens, vocabulary]."""
    pairs = ((log_probabilities(ours), log_probabilities(theirs)) for ours, theirs in zip(reference, other))
    return float(np.mean([(np.exp(ours) * (ours - theirs)).sum() for ours, theirs in pairs]))


def _logits(checkpoint: Checkpoint, ids: list[int]) -> Floats:
    options = LoadOptions(context=len(ids), parallel=1, draft="none")
    parts = with_lora_parts(checkpoint.base_parts)
    return start_engine(checkpoint, parts, options).logits(ids)


def _logit_difference(first: Checkpoint, second: Checkpoint, text: str, rows: int) -> LogitDifference:
    if kind := first.parts.spec.draft_kind or second.parts.spec.draft_kind:
        raise OptionError(f"Without its target, {kind} has no logits. Leave out --logits.", option="logits")
    most = min(MOST_TOKENS, *(longest_context(each.parts.spec, None) for each in (first, second)))
    if not text or not (ids := [each for each in first.tokenizer.encode(text) if each < rows][:most]):
        raise OptionError("The text for comparing logits is empty.", option="text")
    reference, other = (_logits(each, ids)[:, :rows] for each in (first, second))
    agreement = float(np.mean(reference.argmax(axis=1) == other.argmax(axis=1)))
    return LogitDifference(len(ids), mean_divergence(reference, other), agreement)


def _tokenizer_differences(first: Checkpoint, second: Checkpoint) -> list[str] | None:
    if first.parts.spec.eagle:  # a head uses its target's
        return []
    try:
        rows = max(each.parts.spec.vocabulary for each in (first, second))
        return tokenizer_differences(first.tokenizer, second.tokenizer, rows)
    except (SourceNotFoundError, UnsupportedError):
        return None


def _tensor_differences(first: Parts, second: Parts, names: list[str], rows: int) -> Iterator[TensorDifference]:
    """`rows` leaves out the padding of the vocabulary, which one of them may have cut."""

    def views(parts: Parts, name: str) -> Sequence[View]:
        if (entry := parts.table.usual("gguf", name)).transform.multiplied:  # only the product counts
            return [parts.as_entry(entry, 0)]
        padded = name in (EMBEDDING, HEAD) and not parts.spec.eagle
        return [parts.view(name).take(range(rows))] if padded else parts.views(name)

    sizes = [(part := first.table.parts[name]).rows * (part.columns or 1) * (part.count or 1) * 4 for name in names]
    with Progress("Comparing", sum(sizes), "bytes") as progress:
        for name, size in zip(names, sizes):
            offset = first.spec.norm_offset if "norm" in first.table.parts[name].role else 0.0
            yield tensor_difference(name, views(first, name), views(second, name), offset)
            progress.advance(size)


def _origins(checkpoint: Checkpoint) -> dict[str, list[object]]:
    """For each part, the files that its items come from."""
    return {
        name: [stored and stored.source.headers[0].file.identity for stored in stored_items]
        for name, stored_items in checkpoint.parts.tensor_map.items()
    }


def compare(first: Checkpoint, second: Checkpoint, text: str | None = None) -> Comparison:
    """Compares two checkpoints' configs, tokenizers and tensors. With `text`, both are also run on it."""
    is_adapted = first.assembly.adapter or second.assembly.adapter
    if _origins(first) == _origins(second) and first.config == second.config and not is_adapted:
        raise OptionError(
            f"Both names lead to {first.assembly.sources[0].label}, the same file, which cannot differ from itself. "
            "To compare two copies in one folder, name them like FOLDER:safetensors and FOLDER:Q4_K_M.",
            option="path",
        )
    ours, theirs = first.parts, second.parts
    rows, skipped = min(ours.spec.vocabulary, theirs.spec.vocabulary), HEAD if ours.tied and theirs.tied else None
    our_names, their_names = ({part.name for part in parts if part.name != skipped} for parts in (ours, theirs))
    logits = None if text is None else _logit_difference(first, second, text, rows)
    tensors = _tensor_differences(ours, theirs, sorted(our_names & their_names), rows)
    return Comparison(
        spec_differences(ours.spec, theirs.spec),
        _tokenizer_differences(first, second),
        sorted(tensors, key=lambda each: (each.is_same, -each.error)),
        sorted(our_names ^ their_names),
        logits,
    )
