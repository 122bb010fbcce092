"""The back end that runs a stage's program on the CPU."""

from collections.abc import Generator, Mapping, Sequence

import numpy as np

from hybridload import system
from hybridload.backends.cpu_lowering import CpuProgram
from hybridload.backends.cpu_weights import CpuWeights
from hybridload.backends.image_rows import add_features, ids_to_look_up, stops_for_features, write_positions
from hybridload.backends.interface import ExpertCounts, Output, Span, joined_hidden, outputs_by_span, place_spans
from hybridload.backends.kv_cache import StateLayout, StatePool
from hybridload.backends.page_layout import erase_on_cpu
from hybridload.errors import BudgetError
from hybridload.program.operations import Program
from hybridload.program.segments import Segment, segments_of
from hybridload.utils import Bytes, Floats, format_size


class RamBuffer:
    """RAM for one layer's states, which is committed only as it is written."""

    def __init__(self, size: int) -> None:
        self.bytes = system.reserve(size)

    def copy(self, to: int, source: int, size: int) -> None:
        self.bytes[to : to + size] = self.bytes[source : source + size]

    def zero(self, start: int, size: int) -> None:
        self.bytes[start : start + size] = 0

    def read(self, start: int, into: Bytes) -> None:
        into[:] = self.bytes[start : start + len(into)]

    def write(self, start: int, data: Bytes) -> None:
        self.bytes[start : start + len(data)] = data

    erase = staticmethod(erase_on_cpu)


def cpu_states(layout: StateLayout) -> StatePool[RamBuffer]:
    """Reserves a stage's KV cache and recurrent states in RAM."""
    try:
        return StatePool(layout, RamBuffer)
    except (OSError, MemoryError, OverflowError):
        needed = layout.size
        message = f"The system refuses {format_size(needed)} for the KV cache. Pass a smaller `context`."
        raise BudgetError(message, needed=needed, budget=system.available_memory()) from None


class CpuBackend:
    """Runs one program on the CPU's threads, a pass at a time."""

    def __init__(self, program: Program, weights: CpuWeights, states: StatePool[RamBuffer]) -> None:
        chunk = states.layout.chunk
        self.program, self._weights, self.states, self.chunk = program, weights, states, chunk
        (self._whole,) = segments_of(program, whole=True)
        self._lowered = CpuProgram(program, weights.parts, weights, states)
        self._buffers = [buffer.bytes for buffer in states.buffers.values()]
        self._activations = self._new_rows(chunk)

    def _new_rows(self, tokens: int) -> Floats:
        return system.reserve(4 * tokens * self._lowered.row_width).view(np.float32).reshape(tokens, -1)

    def forward(self, spans: Sequence[Span]) -> list[Output]:
        return self.forward_segment(spans, self._whole, None, None)

    def forward_segment(
        self, spans: Sequence[Span], segment: Segment, taken: Floats | None, given: Floats | None
    ) -> list[Output]:
        program, cuts = self.program, self._lowered.cuts
        rows = self._activations[: sum(len(span.token_ids) for span in spans)]
        for slot in [segment.taken] if segment.taken else program.inputs:
            rows[:, slot.offset : slot.offset + slot.width] = joined_hidden(spans) if taken is None else taken
        if program.image_positions and not segment.taken:
            write_positions(rows, spans, program.image_positions)
        step = cuts[segment.begin]
        for op in stops_for_features(spans, segment):
            self._run([span._replace(n_logits=0) for span in spans], rows, step, step := self._lowered.stops[op])
            add_features(rows, spans, op)
        logits = self._run(spans, rows, step, cuts[segment.end])
        if given is not None:
            given[:] = rows[:, : given.shape[1]]
            return []
        hidden = [rows[:, slot.offset : slot.offset + slot.width] for slot in program.outputs]
        return outputs_by_span(spans, program, logits, hidden)

    def forward_in_chunks(self, span: Span, chunk: int) -> Generator[None, None, list[Floats]]:
        """Runs a whole sequence of an encoder without states, and yields after each piece of the work.

        Only attention takes more than `chunk` tokens at once. It returns the program's outputs as views of rows that
        this pass has to itself, and that go back to the system with those views.
        """
        rows, (given,) = self._new_rows(len(span.token_ids)), self.program.inputs
        rows[:, given.offset : given.offset + given.width] = span.hidden
        chunks, step, end = np.array_split(rows, -(-len(rows) // chunk)), 0, self._lowered.cuts[-1]
        for whole_begin, whole_end in [*self._lowered.whole_steps, (end, end)]:
            for each in chunks:
                self._run([span._replace(token_ids=span.token_ids[: len(each)])], each, step, whole_begin)
                yield
            self._run([span], rows, whole_begin, step := whole_end)
        return [rows[:, slot.offset : slot.offset + slot.width] for slot in self.program.outputs]

    def _run(self, spans: Sequence[Span], rows: Floats, begin: int, end: int) -> Floats:
        """Runs the lowered program's steps from `begin` to `end` on a pass's rows, and returns the logits."""
        logits = np.empty((sum(span.n_logits for span in spans), self.program.vocabulary), np.float32)
        with self._weights.reading():
            self._lowered.native.run(
                self._weights.machine,
                rows,
                place_spans(spans, self.states.page_tables),
                token_ids=ids_to_look_up(spans, self.program.image_positions),
                states=self._buffers,
                page_tables=self.states.page_tables,
                logits=logits,
                steps=(begin, end),
            )
        return logits

    def keep_experts(self, layer: int | None, uses: Mapping[int, float], passes: int, floats: int) -> None:
        """The cache reads ahead by itself, once a pass shows that nearly all experts are needed."""
        self._weights.keep_experts(layer)

    def release_experts(self) -> None:
        self._weights.keep_experts(None)

    def own_rows(self, start: int, floats: int) -> None:
        return None

    def expert_counts(self) -> ExpertCounts:
        return self._weights.expert_counts()

    def close(self) -> None:
        self._weights.close()
