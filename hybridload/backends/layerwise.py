"""Layer-wise prefill: runs the passes of a prompt through one layer before the next, a piece at a time.

A *piece* is one pass through one segment of a stage's program, which is usually a layer. Between two pieces, other
sequences may have passes of their own. A layer's experts stay in their caches until all passes have been through it,
so each missing expert is read from disk, or sent to a GPU, once for the whole prompt.
"""

import contextlib
from collections import deque
from collections.abc import Collection, Generator, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from hybridload import system
from hybridload.backends.interface import Output, Rows, Span
from hybridload.backends.kv_cache import StatePool
from hybridload.backends.micro_batches import run_side_by_side
from hybridload.backends.pipeline import Pass, Pipeline
from hybridload.backends.scratch import PREFILL_TOKENS
from hybridload.errors import UnavailableError
from hybridload.program.operations import Program
from hybridload.program.segments import Segment, carried_width, segments_of, tokens_per_expert
from hybridload.program.slots import Slot
from hybridload.utils import Bytes


class LayerwiseBackend(Protocol):
    """A back end that can stop a pass between two layers, as all but llama.cpp's can."""

    program: Program
    states: StatePool[Any]

    def forward_segment(
        self, spans: Sequence[Span], segment: Segment, taken: Rows | None, given: Rows | None
    ) -> list[Output]:
        """Runs a pass through a segment, whose slots of those names are read from `taken` and written to `given`.

        Only the last segment has outputs and logits.
        """

    def keep_experts(self, layer: int | None, uses: Mapping[int, float], passes: int, floats: int) -> None:
        """Evicts none of a layer's experts, nor the next one's if there is room, until the next call.

        `uses` has the tokens that an average expert of each will get in that many `passes`, so that the missing ones
        can be fetched early. A GPU also sets aside up to that many `floats` for `own_rows`.
        """

    def release_experts(self) -> None:
        """Lets its cache evict any expert again."""

    def own_rows(self, start: int, floats: int) -> Rows | None:
        """Some floats of the device's own memory, if it has that many. They last for as long as it keeps experts."""


class PassResult(NamedTuple):
    """What a pass gives once it has been through every layer."""

    outputs: list[Output]
    state: Bytes | None  # as `States.read_state` would have given it after the pass, if that was asked for


class PassesInProgress(Protocol):
    """Passes that run a step at a time, so that other work can come between two steps."""

    @property
    def progress(self) -> float:
        """The share of the work that is done."""

    @property
    def is_waiting(self) -> bool:
        """Whether a step could only wait for another machine."""

    def step(self) -> PassResult | None:
        """Does the next piece of the work. Passes end in their order, and at most one in a step."""

    def close(self) -> None:
        """Ends the work. Passes that have not ended leave their states spoilt."""


class _Piece(NamedTuple):
    """One pass through one segment."""

    segment: Segment
    number: int  # of the pass
    group: range  # the passes that go through the segment one after another


class LayerwisePasses:
    """Some passes in progress. Until the last one has ended, their sequences' states stand for no one position.

    Each stage has a queue of pieces, and a step takes one from each. Several GPUs therefore work side by side, if
    there are tokens for several groups of passes.
    """

    is_waiting = False

    def __init__(self, pipeline: Pipeline, passes: Sequence[Sequence[Span]], saved: Collection[int] = ()) -> None:
        """Several passes must be of one sequence, whose state is read after those whose numbers are in `saved`."""
        self._pipeline, self._stages = pipeline, cast(Sequence[LayerwiseBackend], pipeline.stages)
        self._spans, self._passes = passes, [Pass(spans) for spans in passes]
        self._first_rows = [0, *accumulate(sum(len(span.token_ids) for span in spans) for spans in passes)]
        self._keeps_experts = len(passes) > 1
        groups = self._groups()
        self._queues = [
            deque(_Piece(segment, number, group) for group in groups for segment in segments for number in group)
            for segments in map(self._segments, range(len(self._stages)))
        ]
        self._pieces = sum(map(len, self._queues))
        self._waiting = [0] * len(self._stages)  # passes that have been handed to each stage, and not yet taken
        self._width = max(carried_width(stage.program) for stage in self._stages)
        self._carried = system.reserve(4 * self._first_rows[-1] * self._width).view(np.float32)
        self._states = {
            number: [np.empty(stage.states.state_bytes, np.uint8) for stage in self._stages] for number in saved
        }

    def _segments(self, index: int) -> list[Segment]:
        """A GPU is quick, and would wait for the host at each cut. So it stops only to send fewer experts."""
        return segments_of(self._stages[index].program, whole=index > 0 and not self._keeps_experts)

    def _groups(self) -> list[range]:
        """One group of all passes. For several GPUs, as many as can have the least of PREFILL_TOKENS each."""
        edges, total = [0], self._first_rows[-1]
        for number, row in enumerate(self._first_rows if len(self._stages) > 2 else ()):
            if min(row - self._first_rows[edges[-1]], total - row) >= min(PREFILL_TOKENS):
                edges.append(number)
        return [range(*each) for each in pairwise([*edges, len(self._passes)])]

    @property
    def progress(self) -> float:
        """The share of the pieces that have run."""
        return 1 - sum(map(len, self._queues)) / self._pieces

    def step(self) -> PassResult | None:
        """Runs the next piece of each stage that is ready. Passes end in their order, and at most one in a step."""
        with self._pipeline.watch.reading():
            if self._keeps_experts:
                self._keep_in_ram()
            pieces = self._take_ready()
            run_side_by_side([partial(self._run, index, piece) for index, piece in pieces.items()])
        if not (last := pieces.get(len(self._stages) - 1)) or last.segment.given:
            return None
        ended, state = self._passes[last.number], self._states.pop(last.number, None)
        outputs, ended.outputs = ended.outputs, []  # the logits of a whole prompt would be large
        return PassResult(outputs, np.concatenate(state) if state else None)

    def close(self) -> None:
        """Lets the caches evict any expert again. Passes that have not ended leave their states spoilt."""
        for stage in self._stages if self._keeps_experts else ():
            with contextlib.suppress(UnavailableError):  # a GPU that has failed, or is the parent's after a fork
                stage.release_experts()

    def _take_ready(self) -> dict[int, _Piece]:
        """A stage hands a pass on only once the next has taken the one before, so that few hidden states wait."""
        pieces = {}
        for index, queue in reversed(list(enumerate(self._queues))):
            if not queue:
                continue
            takes_over = index > 0 and not queue[0].segment.taken
            hands_over = index + 1 < len(self._queues) and not queue[0].segment.given
            if (takes_over and not self._waiting[index]) or (hands_over and self._waiting[index + 1]):
                continue
            pieces[index] = queue.popleft()
            self._waiting[index] -= takes_over
            if hands_over:
                self._waiting[index + 1] += 1
        return pieces

    def _keep_in_ram(self) -> None:
        """All stages share the experts in RAM, which follow the earliest that is at work."""
        ahead = (layer for queue in self._queues if queue for layer in queue[0].segment.expert_layers)
        self._stages[0].keep_experts(next(ahead, None), {}, 0, 0)

    def _keep_on_gpu(self, index: int, piece: _Piece) -> None:
        stage = self._stages[index]
        spans = [span for number in piece.group for span in self._spans[number]]
        tokens = self._first_rows[piece.group.stop] - self._first_rows[piece.group.start]
        uses = tokens_per_expert(stage.program, tokens, sum(span.n_logits for span in spans))
        ahead = piece.segment.expert_layers[:2]
        kept = {layer: uses[layer] for layer in ahead}
        stage.keep_experts(next(iter(kept), None), kept, len(piece.group), tokens * self._width)

    def _rows(self, stage: LayerwiseBackend, piece: _Piece, slot: Slot | None) -> Rows | None:
        """Where a pass keeps a slot between two segments: on the stage's own device if there is room, or in RAM."""
        if not slot:
            return None
        start, stop = self._first_rows[piece.number : piece.number + 2]
        first, tokens = start - self._first_rows[piece.group.start], stop - start
        if stage.own_rows(first * self._width, tokens * self._width) is not None:
            return stage.own_rows(first * self._width, tokens * slot.width)
        return self._carried[start * self._width :][: tokens * slot.width].reshape(tokens, slot.width)

    def _run(self, index: int, piece: _Piece) -> None:
        stage, (segment, number, group) = self._stages[index], piece
        if index and self._keeps_experts and number == group.start:
            self._keep_on_gpu(index, piece)
        running = self._passes[number]
        has_head = index == len(self._stages) - 1 and not segment.given
        spans = running.spans if has_head else [span._replace(n_logits=0) for span in running.spans]
        taken, given = (self._rows(stage, piece, slot) for slot in (segment.taken, segment.given))
        outputs = stage.forward_segment(spans, segment, taken, given)
        running.spans = [span._replace(hidden=None) for span in running.spans]
        if number in self._states:
            (span,) = spans
            state = self._states[number][index]
            stage.states.read_some_states(state, segment.states, span.sequence, span.end, span.end)
        if not segment.given:
            self._pipeline.hand_over(running, index, outputs)


def run_by_layer(
    pipeline: Pipeline, passes: Sequence[Sequence[Span]], saved: Collection[int]
) -> Generator[PassResult | None, None, None]:
    """Runs `LayerwisePasses` to their end, and yields what each step gives."""
    with contextlib.closing(LayerwisePasses(pipeline, passes, saved)) as work:
        while work.progress < 1:
            yield work.step()
