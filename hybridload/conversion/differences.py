"""How two models' blocks, tokenizers and tensors differ."""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hybridload.conversion.tensors import slabs
from hybridload.formats.stored import Floats
from hybridload.schema.blocks import Spec
from hybridload.text.tokenizer import Tokenizer
from hybridload.views import View

_CLOSE = 1e-5  # GGUF keeps a config's numbers as float32
_TEXT = "Hello, World! It's 2024: 12345 tokens…\n\n\tdef f(x):  return x**2 # naïve 中文 😀"
_LARGEST_TO_DIAGNOSE = 2**26


def _differences(path: str, first: Any, second: Any) -> Iterator[str]:
    if dataclasses.is_dataclass(first) and type(first) is type(second):
        for field in dataclasses.fields(first):
            yield from _differences(
                f"{path}.{field.name}".lstrip("."), getattr(first, field.name), getattr(second, field.name)
            )
    elif isinstance(first, tuple) and isinstance(second, tuple):
        if len(first) != len(second):
            yield f"{path}: {len(first)} against {len(second)}"
        else:
            for index, pair in enumerate(zip(first, second)):
                yield from _differences(f"{path}[{index}]", *pair)
    elif not (math.isclose(first, second, rel_tol=_CLOSE) if isinstance(first, float) else first == second):
        names = [type(each).__name__ if dataclasses.is_dataclass(each) else each for each in (first, second)]
        yield f"{path}: {names[0]} against {names[1]}"


def spec_differences(first: Spec, second: Spec) -> list[str]:
    """In the mathematics, not in spelling. Ties and padding show in the tensors. Each kind is named once."""
    second = replace(second, tied=first.tied, vocabulary=first.vocabulary)
    by_kind: dict[str, str] = {}
    for line in _differences("", first, second):
        by_kind.setdefault(re.sub(r"\[\d+\]|:.*", "", line), line)
    return [line for kind, line in by_kind.items() if not kind.endswith(".reach")]


def tokenizer_differences(first: Tokenizer, second: Tokenizer, rows: int) -> list[str]:
    padding = {*first._settings.unused_ids, *second._settings.unused_ids}
    pairs = (
        (index, first._pipeline.id_to_token(index), second._pipeline.id_to_token(index))
        for index in range(rows)
        if index not in padding
    )
    unlike = [pair for pair in pairs if pair[1] != pair[2]]
    found = [
        f"{len(unlike):,} tokens differ, such as {index}: {ours!r} against {theirs!r}"
        for index, ours, theirs in unlike[:1]
    ]
    if first.encode(_TEXT) != second.encode(_TEXT):
        found.append("they encode the same text differently")
    if first._settings.templates.get("default", "").strip() != second._settings.templates.get("default", "").strip():
        found.append("their chat templates differ")
    return found


def _rounding(view: View) -> float:
    """The relative error that storing normal values in a view's type may leave, with room to spare."""

    def of(name: str, bits: float) -> float:
        floats = {"F64": 1e-6, "F32": 1e-6, "F16": 1e-3, "BF16": 4e-3, "F8_E4M3": 0.05, "F8_E5M2": 0.1}
        return floats.get(name, 0.2 if "FP4" in name or "F4" in name else min(0.7, 4 * 2**-bits))

    return max(of(each.type.name, 8 * each.type.block_bytes / each.type.block_values) for each in view.tensors())


@dataclass(frozen=True)
class TensorDifference:
    name: str
    types: tuple[str, str]
    error: float  # the norm of the difference, over the larger of the two norms
    allowed: float  # what the two types' rounding explains
    diagnosis: str = ""

    @property
    def is_same(self) -> bool:
        return self.error <= self.allowed


def _error(first: Floats, second: Floats) -> float:
    return float(np.linalg.norm(first - second) / max(np.linalg.norm(first), np.linalg.norm(second), 1e-30))


def _diagnose(first: View, second: View, allowed: float) -> str:
    if math.prod(first.shape) > _LARGEST_TO_DIAGNOSE:
        return ""
    ours, theirs = first.values(), second.values()
    if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return "not finite"
    if min(ours.shape) > 1 and _error(ours, theirs.reshape(ours.shape[::-1]).T) <= allowed:
        return "transposed"
    rows = np.linspace(0, len(ours) - 1, min(len(ours), 64)).astype(int)
    nearest = (2 * ours[rows] @ theirs.T - (theirs**2).sum(axis=1)).argmax(axis=1)
    if ours.shape[1] > 1 and len(set(nearest)) == len(rows) and _error(ours[rows], theirs[nearest]) <= allowed:
        return "rows permuted"
    return ""


def tensor_difference(
    name: str, first: Sequence[View], second: Sequence[View], offset: float = 0.0
) -> TensorDifference:
    """A stack is as far off as its worst item. `offset` is what a format adds to a norm before rounding it."""
    types = ("/".join(sorted({t.type.name for view in views for t in view.tensors()})) for views in (first, second))
    result = TensorDifference(name, (next(types), next(types)), 0.0, 0.0)
    if (len(first), first[0].shape) != (len(second), second[0].shape):
        return replace(
            result,
            error=math.inf,
            diagnosis=f"{len(first)} of {list(first[0].shape)} against {len(second)} of {list(second[0].shape)}",
        )
    worst = -1.0
    for ours, theirs in zip(first, second):
        squares = np.zeros(3)
        for pair in zip(slabs(ours), slabs(theirs)):
            a, b = (slab.values().ravel() + np.float32(offset) if offset else slab.values().ravel() for slab in pair)
            squares += [np.einsum("i,i", each, each) for each in (a - b, a, b)]
        error = math.sqrt(squares[0] / max(squares[1], squares[2], 1e-60)) if np.isfinite(squares).all() else math.inf
        allowed = min(_rounding(ours) + _rounding(theirs), 0.8)  # unrelated values are 1.41 apart, and zeros 1
        if error / allowed > worst:
            diagnosis = _diagnose(ours, theirs, allowed) if error > allowed else ""
            worst, result = error / allowed, replace(result, error=error, allowed=allowed, diagnosis=diagnosis)
    return result
