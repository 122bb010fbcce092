"""The back end for all layers of another machine, and its counterpart there.

Only hidden states travel. The KV cache, and the prefix cache's saved states, stay on the machine that computed them.
Work on those needs no answer, so it is *deferred*: it goes along with the next pass, and costs no call of its own.
"""

import contextlib
import itertools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from hybridload.backends.interface import ExpertCounts, Output, PageTable, Span, StateSlot
from hybridload.backends.layerwise import PassResult, run_by_layer
from hybridload.backends.pipeline import Pipeline, StateHandle
from hybridload.cluster.machine import AFTER_FORK, Machine
from hybridload.errors import DeviceLostError, MachineLostError, UnavailableError, UnsupportedError
from hybridload.utils import Bytes, Floats
from hybridload.vision.image_runs import PromptImage, runs_within

Call = tuple[Any, ...]  # the name of a method of `ServedStage`, and its arguments

_SLICE_SECONDS = 0.05  # of work on a prompt in one call; other requests' passes wait for so long, or for one layer
_KEY_BYTES = 8
_NO_LOGITS = np.empty((0, 0), np.float32)


class StageLimits(NamedTuple):
    """What the pipeline needs to know of another machine's stages."""

    chunk: int
    rewind_limit: float
    input_width: int
    features_from: int  # the column of an image's features at which those for its layers begin, if there are any


class ServedStage:
    """One machine's pipeline, as `RemoteStage` calls it."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._states = pipeline, pipeline.states
        self._saved: dict[int, Bytes] = {}  # states, by their keys
        self._begun: dict[int, tuple[Generator[list[Floats | None] | None, None, None], list[PageTable]]] = {}

    def run(self, deferred: Sequence[Call], call: Call) -> tuple[Any, ExpertCounts]:
        """Does the deferred work, and then makes a call. Returns its result, with the counts so far."""
        try:
            for name, *arguments in deferred:
                getattr(self, name)(*arguments)
        except Exception as error:
            raise DeviceLostError(f"Its KV cache is spoilt ({error}).") from error
        return getattr(self, call[0])(*call[1:]), self._pipeline.expert_counts()

    def close(self) -> None:
        """Saves the hot experts, and frees the VRAM."""
        self._pipeline.close()

    def on_states(self, method: str, *arguments: Any) -> None:
        getattr(self._states, method)(*arguments)

    def save_state(self, key: int, sequence: int, position: int, written: int) -> None:
        self._saved[key] = self._states.read_state(sequence, position, written)

    def restore_state(self, key: int, sequence: int) -> None:
        self._states.write_state(sequence, self._saved[key])

    def forget(self, key: int) -> None:
        """Drops a saved state, or passes that were begun."""
        self._saved.pop(key, None)
        if begun := self._begun.pop(key, None):
            begun[0].close()

    def check(self) -> None:
        """Does nothing, and so shows that the process is still the same."""

    def forward(self, spans: Sequence[Span]) -> list[Floats | None]:
        return [output.hidden for output in self._pipeline.forward(spans)]

    def begin(self, key: int, passes: Sequence[Sequence[Span]], saved: Mapping[int, int]) -> None:
        """Takes passes that are to run a layer at a time. `saved` has the key for the state after some of them."""
        tables = [np.array(span.pages) for span in passes[0]]
        passes = [[span._replace(pages=table) for span, table in zip(spans, tables)] for spans in passes]
        self._begun[key] = self._steps(passes, saved), tables

    def _steps(
        self, passes: Sequence[Sequence[Span]], saved: Mapping[int, int]
    ) -> Generator[list[Floats | None] | None, None, None]:
        numbers = itertools.count()
        with contextlib.closing(run_by_layer(self._pipeline, passes, saved)) as steps:
            for result in steps:
                if result and (number := next(numbers)) in saved:
                    assert result.state is not None
                    self._saved[saved[number]] = result.state
                yield [output.hidden for output in result.outputs] if result else None

    def go_on(self, key: int, tables: Sequence[PageTable]) -> list[list[Floats | None]]:
        """Works on such passes for a moment. Returns the hidden states of those that have ended meanwhile.

        The page tables come anew, as the prefix cache may exchange a full page for one with the same tokens.
        """
        (steps, own_tables), ended, end = self._begun[key], [], time.monotonic() + _SLICE_SECONDS
        for own, table in zip(own_tables, tables):
            own[:] = table
        for hidden in steps:
            if hidden:
                ended.append(hidden)
            if time.monotonic() >= end:
                break
        return ended


def _key_of(handle: Bytes) -> int:
    return int.from_bytes(handle.tobytes(), "little")


class RemoteStates:
    """Another machine's KV cache and recurrent states. A saved state stays there, and only its key is read."""

    page_bytes, state_bytes = 0, _KEY_BYTES

    def __init__(self, deferred: deque[Call], rewind_limit: float) -> None:
        self._defer, self.rewind_limit, self._keys = deferred.append, rewind_limit, itertools.count()

    def new_handle(self) -> Bytes:
        """Returns the bytes of a new key. Whatever the machine keeps under it is dropped after them."""
        key = next(self._keys)
        handle = np.frombuffer(key.to_bytes(_KEY_BYTES, "little"), np.uint8).view(StateHandle)
        weakref.finalize(handle, self._defer, ("forget", key))
        return handle

    def clear(self, sequence: int) -> None:
        self._defer(("on_states", "clear", sequence))

    def copy_state_slot(self, to: StateSlot, source: StateSlot) -> None:
        self._defer(("on_states", "copy_state_slot", to, source))

    def copy_page(self, to: int, source: int) -> None:
        self._defer(("on_states", "copy_page", to, source))

    def read_state(self, sequence: int, position: int, written: int) -> Bytes:
        self._defer(("save_state", _key_of(handle := self.new_handle()), sequence, position, written))
        return handle

    def write_state(self, sequence: int, data: Bytes) -> None:
        self._defer(("restore_state", _key_of(data), sequence))

    def read_page(self, *_: object) -> NoReturn:
        raise UnsupportedError("Pages of the KV cache stay on their machine, so a cluster has no cache on disk.")

    write_page = read_page


class RemoteStage:
    """Runs passes on another machine. Any thread may call it, and calls take turns in their order of arrival.

    Once the machine is lost, every call fails until `recover`, so that no pass runs on a KV cache that is empty.
    """

    def __init__(self, machine: Machine, limits: StageLimits, load_again: Callable[[], object]) -> None:
        self._machine, self._limits, self._load_again, self.chunk = machine, limits, load_again, limits.chunk
        self._deferred: deque[Call] = deque()
        self.states = RemoteStates(self._deferred, limits.rewind_limit)
        self._counts, self._process = ExpertCounts(), os.getpid()
        self._loss: str | None = None
        self._tickets, self._serving, self._turn_ended = itertools.count(), 0, threading.Condition()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """A plain lock would let a long prompt take turn after turn."""
        if self._process != os.getpid():
            raise UnavailableError(AFTER_FORK)
        with self._turn_ended:
            ticket = next(self._tickets)
            self._turn_ended.wait_for(lambda: self._serving == ticket)
        try:
            yield
        finally:
            with self._turn_ended:
                self._serving += 1
                self._turn_ended.notify_all()

    def _call(self, *call: Any) -> Any:
        with self._turn():
            if self._loss:
                raise MachineLostError(self._loss, machine=self._machine.name)
            deferred = [self._deferred.popleft() for _ in range(len(self._deferred))]
            try:
                result, self._counts = self._machine.result(self._machine.send("run", deferred, call))
            except MachineLostError as error:
                self._loss = str(error)
                raise
            return result

    def _for_travel(self, span: Span) -> Span:
        """Leaves out the token ids and the pictures. Features go along only where its layers add them (DeepStack)."""
        runs, features = [], {}
        for run in runs_within(span.images, span.position, span.end):
            start, stop = max(run.position, span.position), min(run.end, span.end)
            rows = span.features[run.image.name][run.first + start - run.position :][: stop - start]
            if rows.shape[1] > self._limits.features_from:
                image = PromptImage(None, str(start).encode(), len(rows))  # type: ignore[arg-type]
                runs.append(replace(run, image=image, position=start, length=len(rows), first=0))
                features[image.name] = rows
        return span._replace(token_ids=bytes(len(span.token_ids)), images=runs, features=features)

    def forward(self, spans: Sequence[Span]) -> list[Output]:
        return [Output(_NO_LOGITS, each) for each in self._call("forward", [*map(self._for_travel, spans)])]

    def run_by_layer(
        self, passes: Sequence[Sequence[Span]], saved: Collection[int]
    ) -> Generator[PassResult | None, None, None]:
        """Has the machine do what `layerwise.run_by_layer` does, and yields at least once for each call."""
        key, states, ended = (
            _key_of(handle := self.states.new_handle()),
            {x: self.states.new_handle() for x in saved},
            0,
        )
        travelling = [[*map(self._for_travel, spans)] for spans in passes]
        self._deferred.append(("begin", key, travelling, {number: _key_of(each) for number, each in states.items()}))
        try:
            while ended < len(passes):
                yield None
                for hidden in self._call("go_on", key, [span.pages for span in passes[0]]):
                    yield PassResult([Output(_NO_LOGITS, each) for each in hidden], states.get(ended))
                    ended += 1
        finally:
            self._deferred.append(("forget", _key_of(handle)))  # now, as its passes may keep experts in the caches

    def recover(self) -> bool:
        """Loads the machine's layers again if it was lost, even unnoticed. Returns whether it did."""
        with contextlib.suppress(MachineLostError):
            self._call("check")
            return False
        with self._turn():
            self._machine.restart()
            self._load_again()
            self._deferred.clear()
            self._counts, self._loss = ExpertCounts(), None
        return True

    def expert_counts(self) -> ExpertCounts:
        """As of the last call."""
        return self._counts

    def close(self) -> None:
        if self._process == os.getpid():
            with contextlib.suppress(UnavailableError):
                if not self._loss:
                    self._machine.result(self._machine.send("close"))
            self._machine.close()
