"""A cluster's pipeline, on which a prompt's chunks, and the passes of different requests, overlap.

A pass has its tokens looked up here, goes through the other machines, and comes back for the last layers and the head.
All work on this machine is done in the scheduler's steps. Threads only wait for the others, and hand passes on.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Collection, Generator, Sequence
from dataclasses import astuple
from queue import SimpleQueue

from hybridload.backends.interface import ExpertCounts, Span
from hybridload.backends.layerwise import PassResult, run_by_layer
from hybridload.backends.pipeline import Pass, Pipeline, joined_bytes
from hybridload.cluster.remote_stage import RemoteStage
from hybridload.formats.file_watch import FileWatch
from hybridload.planning.plan import Plan
from hybridload.utils import Bytes

_Steps = Generator[PassResult | None, None, None]

_WAIT_SECONDS = 0.005  # in one step, after which the scheduler looks for new requests


class ClusterPipeline(Pipeline):
    """The pipeline of a model on several machines. Each of its stages is all that one machine does at a stretch."""

    def __init__(
        self,
        plan: Plan,
        lookup: Pipeline,
        others: Sequence[RemoteStage],
        own: Pipeline,
        handovers: Sequence[int],
        aux_layers: Sequence[int],
    ) -> None:
        """Aux hidden states come in the order of their layers, and are wanted in that of `aux_layers`."""
        super().__init__([lookup, *others, own], FileWatch(()), handovers, aux_layers)  # each stage has its own watch
        self.others, self.own, self.overlap = others, own, len(others) + 1
        self.chunk = self.stage_chunk = min(self.stage_chunk, own.stage_chunk)
        self.group_size = max(1, plan.prefill_tokens // self.chunk)  # passes that share each fetch of a missing expert
        self.has_news = threading.Event()  # set when passes come back from the other machines, or fail there

    def recover(self) -> bool:
        return any([stage.recover() for stage in self.others])  # noqa: C419 - each of them

    def expert_counts(self) -> ExpertCounts:
        return ExpertCounts(*map(sum, zip(*(astuple(stage.expert_counts()) for stage in self.stages[1:]))))


class OverlappedPasses:
    """Passes in progress on a cluster. They travel in *groups*, and each machine can be at work on another one."""

    def __init__(
        self, pipeline: ClusterPipeline, passes: Sequence[Sequence[Span]], saved: Collection[int], *, by_layer: bool
    ) -> None:
        """Several passes must be of one sequence, whose state is read after those whose numbers are in `saved`."""
        self._pipeline, self._passes, self._by_layer = pipeline, [Pass(spans) for spans in passes], by_layer
        self._states: dict[int, list[Bytes]] = {number: [] for number in saved}  # [pass][stage]
        numbers, size = range(len(passes)), pipeline.group_size
        self._not_begun = deque(numbers[first : first + size] for first in numbers[::size])
        self._under_way = 0  # groups
        self._ended = [0] * len(pipeline.stages)  # passes that have been through each stage
        self._inboxes = [SimpleQueue[range | None]() for _ in pipeline.others]
        self._arrived = deque[range]()
        self._own_steps: _Steps | None = None  # of the group that is in this machine's layers
        self._own_end = 0  # and the number after its last pass
        self._error: BaseException | None = None
        self._is_closed = False
        self._threads = [
            threading.Thread(target=self._hand_on, args=[index], name="hybridload machine", daemon=True)
            for index in range(len(pipeline.others))
        ]
        for thread in self._threads:
            thread.start()

    @property
    def progress(self) -> float:
        return sum(self._ended[1:]) / (len(self._passes) * self._pipeline.overlap)

    @property
    def _may_begin(self) -> bool:
        return bool(self._not_begun) and self._under_way < self._pipeline.overlap

    @property
    def is_waiting(self) -> bool:
        return not (self._error or self._may_begin or self._own_steps or self._arrived)

    def step(self) -> PassResult | None:
        """Sends a group on its way, or works on one that has come back, or else waits for a moment."""
        if self._error:
            raise self._error
        if self.is_waiting:
            self._pipeline.has_news.wait(_WAIT_SECONDS)
            self._pipeline.has_news.clear()
        elif self._may_begin:
            self._begin(self._not_begun.popleft())
        elif self._own_steps or self._arrived:
            return self._own_step()
        return None

    def _begin(self, group: range) -> None:
        for _ in self._run(0, group):
            pass
        self._under_way += 1
        self._inboxes[0].put(group)

    def _own_step(self) -> PassResult | None:
        if not self._own_steps:
            group = self._arrived.popleft()
            self._own_steps, self._own_end = self._run(len(self._ended) - 1, group), group.stop
        result = next(self._own_steps)
        if self._ended[-1] == self._own_end:
            self._own_steps.close()
            self._own_steps, self._under_way = None, self._under_way - 1
        return result

    def _hand_on(self, index: int) -> None:
        """Takes each group through one of the other machines."""
        try:
            while group := self._inboxes[index].get():
                with contextlib.closing(self._run(1 + index, group)) as steps:
                    if self._is_closed or any(self._is_closed for _ in steps):
                        return
                if index + 1 < len(self._inboxes):
                    self._inboxes[index + 1].put(group)
                else:
                    self._arrived.append(group)
                    self._pipeline.has_news.set()
        except BaseException as error:
            self._error = error
            self._pipeline.has_news.set()

    def _run(self, stage: int, group: range) -> _Steps:
        """Takes a group through a stage, and yields after each piece of the work. Only the last stage has results."""
        is_last = stage == len(self._ended) - 1
        passes = [[x if is_last else x._replace(n_logits=0) for x in self._passes[number].spans] for number in group]
        saved = [index for index, number in enumerate(group) if number in self._states]
        with contextlib.closing(self._steps(stage, passes, saved)) as steps:
            for result in steps:
                if result:
                    running = self._passes[number := self._ended[stage]]
                    self._pipeline.hand_over(running, stage, result.outputs)
                    if result.state is not None:
                        self._states[number].append(result.state)
                    self._ended[stage] += 1
                yield self._result_of(number) if result and is_last else None

    def _steps(self, stage: int, passes: Sequence[Sequence[Span]], saved: Collection[int]) -> _Steps:
        backend = self._pipeline.stages[stage]
        if self._by_layer and isinstance(backend, RemoteStage):
            yield from backend.run_by_layer(passes, saved)
        elif self._by_layer and backend is self._pipeline.own:
            yield from run_by_layer(self._pipeline.own, passes, saved)
        else:
            for number, spans in enumerate(passes):
                outputs, span = backend.forward(spans), spans[0]
                state = backend.states.read_state(span.sequence, span.end, span.end) if number in saved else None
                yield PassResult(outputs, state)

    def _result_of(self, number: int) -> PassResult:
        ended, state = self._passes[number], self._states.pop(number, None)
        outputs, ended.outputs = ended.outputs, []  # the logits of a whole prompt would be large
        return PassResult(outputs, joined_bytes(state) if state else None)

    def close(self) -> None:
        """Returns once no machine works on these passes any more, so that their pages can be used again."""
        self._is_closed = True
        for inbox in self._inboxes:
            inbox.put(None)
        for thread in self._threads:
            thread.join()
        if self._own_steps:
            self._own_steps.close()
