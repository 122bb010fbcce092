"""The pipeline, which runs a pass through a model's stages: some layers on one device, and the next on another."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from hybridload.backends.interface import Backend, ExpertCounts, Output, Span, States, StateSlot
from hybridload.backends.micro_batches import cut_pass, joined_outputs, run_side_by_side
from hybridload.checkpoint.parts import Parts
from hybridload.formats.file_watch import FileWatch
from hybridload.program.operations import Program
from hybridload.utils import Bytes, Floats


@dataclass(frozen=True)
class Network:
    """Weights and the programs that run on them: a model, or a draft's layers, before they are started."""

    parts: Parts
    programs: Sequence[Sequence[Program]]  # [pipeline][stage]; the pipelines share their weights and states
    aux_layers: Sequence[int] = ()  # whose hidden states the programs hand to a draft
    model_layers: int = 0  # for a draft that reads the KV caches of so many of the model's last layers
    lookup: Program | None = None  # on a cluster, the embedding lookup, after which other machines run their layers


class StateHandle(np.ndarray[Any, np.dtype[np.uint8]]):
    """A few bytes that stand for a saved state. The machine that has the state keeps it for as long as these exist."""


def joined_bytes(pieces: Sequence[Bytes]) -> Bytes:
    """Returns the pieces one after another, without a copy if only one has any bytes."""
    filled = [each for each in pieces if len(each)]
    if len(filled) == 1:
        return filled[0]
    joined = np.concatenate(pieces)
    if handles := [each for each in pieces if isinstance(each, StateHandle)]:
        weakref.finalize(joined, handles.clear)
    return joined


class StagedStates:
    """The KV caches and recurrent states of all stages, as one. A page's number means the same in each."""

    def __init__(self, stages: Sequence[States]) -> None:
        self._stages, self.rewind_limit = stages, min(stage.rewind_limit for stage in stages)

    def clear(self, sequence: int) -> None:
        for stage in self._stages:
            stage.clear(sequence)

    def copy_state_slot(self, to: StateSlot, source: StateSlot) -> None:
        for stage in self._stages:
            stage.copy_state_slot(to, source)

    def copy_page(self, to: int, source: int) -> None:
        for stage in self._stages:
            stage.copy_page(to, source)

    @property
    def page_bytes(self) -> int:
        return sum(stage.page_bytes for stage in self._stages)

    @property
    def state_bytes(self) -> int:
        return sum(stage.state_bytes for stage in self._stages)

    def read_page(self, page: int, positions: int) -> Bytes:
        return joined_bytes([stage.read_page(page, positions) for stage in self._stages])

    def write_page(self, page: int, data: Bytes) -> None:
        ends = list(accumulate(stage.page_bytes for stage in self._stages[:-1]))
        for stage, own in zip(self._stages, np.split(data, ends)):
            stage.write_page(page, own)

    def read_state(self, sequence: int, position: int, written: int) -> Bytes:
        return joined_bytes([stage.read_state(sequence, position, written) for stage in self._stages])

    def write_state(self, sequence: int, data: Bytes) -> None:
        ends = list(accumulate(stage.state_bytes for stage in self._stages[:-1]))
        for stage, own in zip(self._stages, np.split(data, ends)):
            stage.write_state(sequence, own)


class Pass:
    """A pass on its way through a pipeline: the next stage's spans, and what the earlier stages gave."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = spans
        self.aux: list[list[Floats]] = [[] for _ in spans]  # [span][stage]
        self.outputs: list[Output] = []  # once the last stage has run


class Pipeline:
    """Runs passes through any number of stages, and makes sure that the weights' files did not change meanwhile.

    A pass that is longer than a stage takes is cut into micro-batches, and the stages then work side by side: while
    one has the first micro-batch, the stage before it has the second (pipeline parallelism).
    """

    overlap = 1  # how many passes it can have under way at once, each on another machine

    def __init__(
        self,
        stages: Sequence[Backend],
        watch: FileWatch,
        handovers: Sequence[int] = (),
        aux_stages: Sequence[int] = (),
        micro_batches: int = 1,
    ) -> None:
        """Each stage but the last ends its output with the next one's input, whose width is in `handovers`.

        Before that come its aux hidden states. `aux_stages` has the stage that gives each, in the order wanted.
        Without those, the pipeline's own output is all aux hidden states as they come, and then any handover.
        """
        self.stages, self.watch, self.handovers = stages, watch, handovers
        self.stage_chunk = min(stage.chunk for stage in stages)  # the most tokens that a stage takes at once
        self.chunk = micro_batches * self.stage_chunk  # and the most in one pass
        self.states: States = StagedStates([stage.states for stage in stages])
        self._aux_order = np.argsort(np.argsort(aux_stages, kind="stable"))

    def forward(self, spans: Sequence[Span]) -> list[Output]:
        """Runs a pass, and returns an output for each span. If it raises, the spans' positions may hold anything."""
        with self.watch.reading():
            return self._run(spans) if self.handovers else self.stages[0].forward(spans)

    def _run(self, spans: Sequence[Span]) -> list[Output]:
        if sum(len(span.token_ids) for span in spans) > self.stage_chunk:
            return self._run_overlapped(spans)
        whole = Pass(spans)
        for stage in range(len(self.stages)):
            self._advance(whole, stage)
        return whole.outputs

    def _run_overlapped(self, spans: Sequence[Span]) -> list[Output]:
        """The stages keep in step, so that at most one micro-batch's hidden states wait for each."""
        pieces = cut_pass(spans, self.stage_chunk)
        passes = [Pass(list(each.values())) for each in pieces]
        for step in range(len(passes) + len(self.stages) - 1):
            busy = (stage for stage in range(len(self.stages)) if 0 <= step - stage < len(passes))
            run_side_by_side([partial(self._advance, passes[step - stage], stage) for stage in busy])
        outputs = [dict(zip(own, each.outputs)) for own, each in zip(pieces, passes)]
        return [joined_outputs([each[index] for each in outputs if index in each]) for index in range(len(spans))]

    def _advance(self, running: Pass, stage: int) -> None:
        spans = running.spans if stage == len(self.handovers) else [x._replace(n_logits=0) for x in running.spans]
        self.hand_over(running, stage, self.stages[stage].forward(spans))

    def hand_over(self, running: Pass, stage: int, outputs: list[Output]) -> None:
        """Takes a stage's outputs, as the next stage's input or as the result of the pass."""
        if stage == len(self.handovers):
            if len(self._aux_order) or any(each.size for earlier in running.aux for each in earlier):
                aux = (self._joined_aux(earlier, last.hidden) for earlier, last in zip(running.aux, outputs))
                outputs = [last._replace(hidden=each) for last, each in zip(outputs, aux)]
            running.spans, running.aux, running.outputs = [], [], outputs
            return
        width, hidden = self.handovers[stage], [output.hidden for output in outputs if output.hidden is not None]
        running.spans = [span._replace(hidden=x[:, -width:]) for span, x in zip(running.spans, hidden, strict=True)]
        for earlier, each in zip(running.aux, hidden):
            earlier.append(each[:, :-width].copy())  # a view would keep all of it

    def _joined_aux(self, earlier: list[Floats], last: Floats | None) -> Floats:
        if last is not None and len(self._aux_order) == 1:  # it may have only the rows with logits
            return last
        joined = np.hstack(earlier if last is None else [*earlier, last])
        if not len(self._aux_order):
            return joined
        return joined.reshape(len(joined), len(self._aux_order), -1)[:, self._aux_order].reshape(len(joined), -1)

    def expert_counts(self) -> ExpertCounts:
        """Returns where experts were found so far: in RAM, which all stages share, or on one of the GPUs."""
        in_ram, *later = [stage.expert_counts() for stage in self.stages]
        if not later:
            return in_ram
        hits, sent = sum(each.gpu_hits for each in later), sum(each.bytes_to_gpu for each in later)
        return replace(in_ram, gpu_hits=hits, bytes_to_gpu=sent)

    def recover(self) -> bool:
        """Starts again the stages of any machine that was lost. Returns whether it did, which leaves no state valid."""
        return False

    def close(self) -> None:
        """Frees at once what must not wait for the last reference to go, such as VRAM."""
        for stage in self.stages:
            stage.close()
