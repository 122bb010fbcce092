"""Puts images into a pass: their features into their tokens' hidden states, and the positions that follow from them.

A program has an `AddFeatures` wherever features may enter. A pass with images stops there, and any other runs through.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from hybridload.backends.interface import Span
from hybridload.program.operations import AddFeatures, ImagePositions
from hybridload.program.segments import Segment
from hybridload.program.slots import Slot
from hybridload.utils import Floats
from hybridload.vision.image_runs import later_tokens_seen, rope_offsets, runs_within


def _columns(slot: Slot) -> slice:
    return slice(slot.offset, slot.offset + slot.size)


def _with_images(spans: Sequence[Span]) -> Iterator[tuple[Span, int]]:
    """The spans of sequences that have images, each with its first row in the pass."""
    row = 0
    for span in spans:
        if span.images:
            yield span, row
        row += len(span.token_ids)


def _features(spans: Sequence[Span], op: AddFeatures) -> Iterator[tuple[slice, Floats]]:
    """Rows of the pass, and their features for this place. A tower may have none for it."""
    columns = slice(op.layer * op.x.width, (op.layer + 1) * op.x.width)
    for span, row in _with_images(spans):
        for run in runs_within(span.images, span.position, span.end):
            start, stop = max(run.position, span.position), min(run.end, span.end)
            own = span.features[run.image.name][run.first + start - run.position :][: stop - start, columns]
            if own.size:
                yield slice(row + start - span.position, row + stop - span.position), own


def stops_for_features(spans: Sequence[Span], segment: Segment) -> list[AddFeatures]:
    """The operations of a segment at which a pass has to stop."""
    if not any(span.features for span in spans):
        return []
    return [op for op in segment.features if any(_features(spans, op))]


def add_features(rows: Floats, spans: Sequence[Span], op: AddFeatures) -> None:
    """Does what the operation says, in a pass's rows of activations."""
    hidden = rows[:, _columns(op.x)]
    for own, features in _features(spans, op):
        hidden[own] = hidden[own] + features if op.layer else features


def ids_to_look_up(spans: Sequence[Span], slots: ImagePositions | None) -> NDArray[np.int32]:
    """The token ids of a pass, with the one that stands in for an image's tokens, if the model has one."""
    token_ids = np.array([each for span in spans for each in span.token_ids], np.int32)
    if slots and slots.token_id is not None:
        for span, row in _with_images(spans):
            own = token_ids[row : row + len(span.token_ids)]
            for run in runs_within(span.images, span.position, span.end):
                own[max(0, run.position - span.position) : run.end - span.position] = slots.token_id
    return token_ids


def write_positions(rows: Floats, spans: Sequence[Span], slots: ImagePositions) -> None:
    """Fills those slots in a pass's rows of activations."""
    for each in filter(None, (slots.rope_offsets, slots.ahead)):
        rows[:, _columns(each)] = 0
    for span, row in _with_images(spans):
        own = rows[row : row + len(span.token_ids)]
        if slot := slots.rope_offsets:
            offsets = [rope_offsets(span.images, span.position - back, span.end - back) for back in range(slot.heads)]
            own[:, _columns(slot)] = np.hstack(offsets)
        if slot := slots.ahead:
            own[:, slot.offset] = later_tokens_seen(span.images, span.position, span.end)
