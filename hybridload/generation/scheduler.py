"""Continuous batching: each step admits the requests that it can, and gives one lane of them a turn.

A turn is one pass, or one layer of a pass of prompts. So decoding, and a prompt that has just arrived, never wait long.
On a cluster, a lane may have as many passes under way as there are machines, each with a share of its requests.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from hybridload.backends.interface import ExpertCounts
from hybridload.backends.layerwise import PassResult
from hybridload.backends.pipeline import Pipeline
from hybridload.backends.scratch import LOGIT_ROWS, PREFILL_TOKENS
from hybridload.errors import ComputeError, DeviceLostError, HybridLoadError, MachineLostError, PassInterruptedError
from hybridload.generation.image_features import ImageFeatures
from hybridload.generation.lanes import Lane, TimeShares
from hybridload.generation.prefill import Prefill, Spans, own_passes, shared_pass
from hybridload.generation.prefix_cache import PrefixCache
from hybridload.generation.request import PrefixRequest, Request
from hybridload.generation.running import RunningRequest, SchedulerDraft, SchedulerDrafter
from hybridload.planning.plan import Plan

if TYPE_CHECKING:
    from hybridload.generation.disk_prefixes import DiskPrefixes

_SHORT_PROMPT = 2048  # tokens; so few would rather fetch their own experts than wait for a long prompt's many chunks
_FEW_TOKENS = 64  # that use too few experts to be worth keeping a layer's
_BRIEF_WORK = 2**33  # tokens times the bytes of weights that each uses; so much takes two cores about 0.1 s
_WORTH_WAITING = 16  # tokens that another request is about to run; fewer cost less than a further pass
_OLDEST_EVERY = 4  # passes; so often the oldest prompt comes first, or shorter ones could keep it out for ever
_LOOK_SECONDS = 0.005  # between two looks for new requests, while all the running ones wait for their masks


class Scheduler:
    """Decides what each pass runs. It belongs to the worker's thread; others may only read its counts."""

    def __init__(
        self,
        backend: Pipeline,
        plan: Plan,
        draft: SchedulerDraft | None = None,
        drafter: SchedulerDrafter | None = None,
    ) -> None:
        self.drafter = drafter
        self.backend, self.draft, self.cache = backend, draft, PrefixCache(backend, plan, draft)
        self.waiting: list[Request] = []  # in their order of arrival, as are the running
        self.running: list[RunningRequest] = []
        self.passes = self.preemptions = 0
        self.clock = time.perf_counter
        self._plan, self._parallel = plan, plan.parallel
        self._time_shares, self._passes_begun = TimeShares(), Counter[Lane]()
        self._prefills: list[Prefill] = []  # in progress, the oldest first
        self._suspended: Prefill | None = None  # a cancelled long prompt's, for as long as there is no other work
        # It is not tried again until a request leaves, as matching a long prompt would slow each pass.
        self._short_of_pages: Request | None = None
        self.disk: DiskPrefixes | None = None  # loading sets it, if there is a `cache_dir`
        self.images: ImageFeatures | None = None  # and this, if the model has a vision tower
        self._fetching: set[Request] = set()  # those that wait for it

    def step(self) -> bool:
        """Admits requests, gives one lane a turn, and writes to the disk. Returns whether there may be more to do."""
        started = time.perf_counter()
        is_busy = self._admit_and_run()
        if self.disk:
            running = [each.entry for each in self.running]
            return self.disk.after_step(running, time.perf_counter() - started, is_idle=not is_busy) or is_busy
        return is_busy

    def _admit_and_run(self) -> bool:
        started = self.clock()
        self._drop_cancelled()
        if self.waiting and not self.running and self.backend.recover():
            self._forget_all()
        if self._suspended and (self.waiting or self.running):
            self._resume_or_drop(self._suspended)
        self._admit()
        if self.images:
            self.images.assign(self.running)
        if not (batches := self._batches(self._ready())):
            return bool(self._fetching) or self._wait_for_late()
        lane, counts = self._time_shares.choose(batches), self.backend.expert_counts()
        if lane is Lane.IMAGES:
            self._encode_image()
            self._time_shares.charge(lane, seconds := self.clock() - started)
            for each in batches[lane]:
                each.request.counts["prefill_seconds"] += seconds
            self._charge_waiting(batches, (), seconds)
            return True
        try:
            spans, result = self._turn(lane, batches[lane], is_alone=len(batches) == 1)
        except (DeviceLostError, MachineLostError):
            raise
        except Exception as error:
            self._isolate_failure(batches[lane], error)
            self._time_shares.charge(lane, self.clock() - started)
            return True
        is_prefill = {each: span.position < each.entry.prompt_length for each, span in spans.items()}
        if result:
            spans = self._commit(lane, spans, result)
        if lane is not Lane.DECODING and (prefill := self._first_in(lane)):
            prefill.show_progress()
        self._time_shares.charge(lane, seconds := self.clock() - started)
        self._charge(spans, is_prefill, seconds, self.backend.expert_counts().since(counts))
        self._charge_waiting(batches, spans, seconds)
        for each in spans if result else ():
            if each.request.is_finished:
                self._remove(each).end()
            else:
                each.request.after_pass()
        return True

    def _encode_image(self) -> None:
        """Gives the vision tower a turn. An error ends the requests that wait for this image, and no others."""
        assert self.images and self.images.next_image
        name = self.images.next_image.name
        try:
            self.images.step()
        except Exception as error:
            for each in [each for each in self.running if name in each.awaited and self._can_leave(each)]:
                self._remove(each).end(error)

    def _turn(self, lane: Lane, batch: Sequence[RunningRequest], *, is_alone: bool) -> tuple[Spans, PassResult | None]:
        """Runs a whole pass, or the next layer of one. Returns the pass's spans, and its result if it has ended."""
        if not (prefill := self._prefill_of(batch[0])):
            passes = self._next_passes(lane, batch, is_alone=is_alone)
            by_layer = self._runs_by_layer(lane, passes)
            if not by_layer and min(self.backend.overlap, len(self.running)) == 1:
                return passes[0], PassResult(self.backend.forward(list(passes[0].values())), None)
            self._prefills.append(prefill := Prefill(self.backend, lane, passes, by_layer=by_layer))
        spans, result = prefill.spans, prefill.step()
        if prefill.is_done:
            self._close(prefill)
        return spans, result

    def _close(self, prefill: Prefill) -> None:
        self._prefills.remove(prefill)
        prefill.close()

    def _next_passes(self, lane: Lane, batch: Sequence[RunningRequest], *, is_alone: bool) -> list[Spans]:
        """One pass for a lane's batch; or many for one long prompt.

        Those share each fetch of a missing expert, or follow each other from machine to machine.
        """
        self._passes_begun[lane] += 1
        for each in batch:
            each.draft_tokens = []
        tokens = max(PREFILL_TOKENS) if self.backend.overlap > 1 else self._plan.prefill_tokens
        if lane is Lane.LONG_PROMPTS and tokens:
            return own_passes(batch[0], tokens, self.backend.stage_chunk)
        may_cut = not any(run.is_bidirectional for each in batch for run in each.images_ahead)  # into micro-batches
        chunk = self.backend.chunk if is_alone and may_cut and not self._has_cpu_layers else self.backend.stage_chunk
        if self.drafter and lane is Lane.DECODING:
            self.drafter.before_pass(batch, self.cache, min(LOGIT_ROWS, max(chunk - len(batch), 0)))
        return [shared_pass(batch, chunk)]

    @property
    def _has_cpu_layers(self) -> bool:
        """Whether a CPU has layers, between which it can stop. llama.cpp cannot."""
        return self._plan.backend != "llama.cpp" and any(each.layers for each in self._plan.stages if not each.gpu)

    def _runs_by_layer(self, lane: Lane, passes: Sequence[Spans]) -> bool:
        """Whether to stop between layers: to fetch fewer experts, or as the CPU would keep others waiting."""
        work = self._plan.bytes_per_token * sum(len(span.token_ids) for span in passes[0].values())
        return len(passes) > 1 or (lane is not Lane.DECODING and self._has_cpu_layers and work > _BRIEF_WORK)

    def _commit(self, lane: Lane, spans: Spans, result: PassResult) -> Spans:
        """Hands out a pass's outputs. Returns the spans of the requests that did not fail on them."""
        self.passes += 1
        committed = {}
        for (each, span), output in zip(spans.items(), result.outputs):
            try:
                each.commit(span, output, self.draft)
                self.cache.commit(each.entry, result.state)
                committed[each] = span
            except Exception as error:
                self._fail(each, error)
        if self.drafter and committed:
            after = self.drafter.after_pass if lane is Lane.DECODING else self.drafter.after_prompt_pass
            after(list(committed))
        return committed

    def end_all(self, error: BaseException) -> None:
        """Ends every request with this error, and empties the cache."""
        requests = [each.request for each in self.running] + self.waiting
        self.running, self.waiting = [], []
        self._forget_all()
        for request in requests:
            request.end(error)

    def _forget_all(self) -> None:
        """Empties the cache, and drops the passes in progress. No request is running."""
        prefills, self._prefills, self._suspended = [*self._prefills, self._suspended], [], None
        for prefill in filter(None, prefills):
            prefill.close()
        self._short_of_pages = None
        self.cache.clear()
        if self.images:
            self.images.clear()

    def close(self, error: BaseException, is_interrupted: Callable[[], bool]) -> None:
        """Ends every request with this error, leaves on disk what has been computed, and frees the back end."""
        if self.disk:
            with contextlib.suppress(HybridLoadError):  # a GPU that has failed
                if self._suspended:
                    self._resume_or_drop(self._suspended)
                for each in [each for each in self.running if self._can_leave(each)]:
                    self._remove(each).end(error)
            self.disk.close(is_interrupted)
        self.end_all(error)
        if self.images:
            self.images.tower.close()
        self.backend.close()

    def _wait_for_late(self) -> bool:
        """Waits a moment for a request that sat out because it was not ready. Returns whether there is one."""
        late = next((each.request for each in self.running if not each.request.is_paused), None)
        if late:
            late.is_ready(_LOOK_SECONDS)
        return late is not None

    def _fail(self, each: RunningRequest, error: Exception) -> None:
        """Ends a request with an error. What it computed may be spoilt, so it leaves the cache as it found it.

        After a NaN, its cache entry is dropped whole: some back ends multiply the entries past a sequence's end by 0.
        """
        keep = 0 if isinstance(error, ComputeError) else each.request.counts["cached_tokens"]
        if self.disk and isinstance(error, ComputeError):
            self.disk.forget(each.entry)
        self._remove(each, keep).end(error)

    def _remove(self, each: RunningRequest, keep: int | None = None) -> Request:
        """Takes a request out of the batch. Its tokens stay cached: the first `keep` of them, or else all."""
        if prefill := self._prefill_of(each):
            self._close(prefill)
        if keep is None:
            keep = each.position if each.request.cache_prompt else 0
        self.cache.release(each.entry, keep)
        if self.disk:
            self.disk.after_request(each.entry, keep)
        self.running.remove(each)
        self._short_of_pages = None
        return each.request

    def _prefill_of(self, each: RunningRequest) -> Prefill | None:
        """The passes in which a request is part of the way through the layers, if any."""
        return next((prefill for prefill in self._prefills if each in prefill.batch), None)

    def _first_in(self, lane: Lane) -> Prefill | None:
        return next((prefill for prefill in self._prefills if prefill.lane is lane), None)

    def _is_in_long_prefill(self, each: RunningRequest) -> bool:
        return any(prefill.is_long and each in prefill.batch for prefill in self._prefills)

    def _can_leave(self, each: RunningRequest) -> bool:
        """A long prompt's many passes may be broken off. A single one ends soon, and others may be in it."""
        return not self._prefill_of(each) or self._is_in_long_prefill(each)

    def _drop_cancelled(self) -> None:
        for each in [each for each in self.running if each.request.is_cancelled and self._can_leave(each)]:
            if (prefill := self._prefill_of(each)) and each.request.cache_prompt:
                self._suspended = prefill
                self._prefills.remove(prefill)
                self.running.remove(each)
                prefill.disown().end()
            else:
                self._remove(each).end()
        for request in [request for request in self.waiting if request.is_cancelled]:
            self.waiting.remove(request)
            request.end()

    def _resume_or_drop(self, prefill: Prefill) -> None:
        """Goes on with a cancelled prompt if that spares a waiting request, such as a retry, more than it costs."""
        (each,), self._suspended = prefill.batch, None
        self._prefills.append(prefill)
        self.running.append(each)
        assert isinstance(each.request, PrefixRequest)
        enough = each.position + prefill.tokens_left
        each.request.wanted_by = [request for request in self.waiting if self._prefix_from(each, request) > enough]
        if not each.request.wanted_by:
            self._remove(each)

    def _preempt(self, each: RunningRequest) -> None:
        """Puts a running request back in the queue. It will resume from whatever is then still cached."""
        self.waiting.insert(0, self._remove(each, each.position))

    def _preempt_paused(self) -> bool:
        paused = next((each for each in self.running if each.request.is_paused and self._can_leave(each)), None)
        if paused:
            self._preempt(paused)
        return paused is not None

    def _admit(self) -> None:
        places = self._parallel - sum(not each.request.is_paused for each in self.running)
        next_in_line = [request for request in self.waiting if not request.is_paused][:places]
        self._fetching = self.disk.fetch(next_in_line) if self.disk else set()
        for request in next_in_line:
            has_place = len(self.running) < self._parallel
            if has_place and (request in self._fetching or self._waits_for_prefix(request) or self._start(request)):
                continue
            if self._preempt_paused():
                self._admit()  # from the start, as the disk may have more for the pages that are free now
            return

    def _waits_for_prefix(self, request: Request) -> bool:
        """Whether a running request is about to compute this one's prefix. That one then saves its state there."""
        reusable: int | None = None  # matching takes as long as this whole loop, so it is done once at most
        for leader in (each for each in self.running if each.backlog > 1 and not each.request.is_paused):
            shared = self._prefix_from(leader, request)
            least_gain = 1 if shared in leader.entry.checkpoints else _WORTH_WAITING
            if shared - leader.position < least_gain:
                continue
            reusable = self.cache.match(request).reusable if reusable is None else reusable
            if shared - reusable >= least_gain and self._is_worth_waiting(request, reusable, leader):
                leader.entry.checkpoints.add(shared)
                return True
        return False

    def _prefix_from(self, leader: RunningRequest, request: Request) -> int:
        """How many tokens a request could reuse of a running one, which can save no further state in passes begun."""
        if leader.request.cache_root != request.cache_root:
            return 0
        shared = min(leader.request.common_prefix(request), request.first_logits)
        prefill = self._prefill_of(leader)
        if self.cache.has_states and prefill and shared < prefill.ends[leader]:
            return max((each for each in leader.entry.checkpoints if each <= shared), default=0)
        return shared

    def _is_worth_waiting(self, request: Request, reusable: int, leader: RunningRequest) -> bool:
        """A short prompt does not wait for a long one's end."""
        is_short = len(request.tokens) - reusable <= _SHORT_PROMPT
        return not (is_short and self._is_in_long_prefill(leader) and leader.backlog > _SHORT_PROMPT)

    def _start(self, request: Request) -> bool:
        if request is self._short_of_pages:
            return False
        if not (entry := self.cache.take(request)):
            self._short_of_pages = request
            return False
        request.computed = len(entry.sequence.tokens)
        if "cached_tokens" not in request.counts:
            request.counts["cached_tokens"] = request.computed
            if self.drafter:
                self.drafter.begin_reply()
        self.waiting.remove(request)
        self.running.append(RunningRequest(request, entry))
        return True

    def _ready(self) -> list[RunningRequest]:
        """The requests that could begin a pass, and have pages for it. When pages run out, the youngest wait."""
        idle = [each for each in self.running if not self._prefill_of(each) and not each.request.is_paused]
        return [each for each in idle if not each.lacks_image_room and each.request.is_ready() and self._grow(each)]

    def _grow(self, each: RunningRequest) -> bool:
        while each in self.running and not self.cache.grow(each.entry, len(each.request.tokens)):
            if self._preempt_paused():
                continue
            if not self._can_leave(self.running[-1]):
                return False
            self._preempt(self.running[-1])
            self.preemptions += 1
        return each in self.running

    def _batches(self, ready: Sequence[RunningRequest]) -> dict[Lane, Sequence[RunningRequest]]:
        """The batch of each lane that has work: a new one if it may begin a pass, or else its oldest in progress.

        One that waits for another machine gets a turn only if there is no other.
        """
        batches: dict[Lane, Sequence[RunningRequest]] = {
            each.lane: each.batch for each in reversed(self._prefills) if not each.is_waiting
        }
        prompts = sum(not each.is_decoding for each in self.running)
        for lane in Lane:
            if batch := self._new_batch(lane, [each for each in ready if self._lane_for(each, prompts) is lane]):
                batches[lane] = batch
        return batches or {each.lane: each.batch for each in self._prefills[:1]}

    def _new_batch(self, lane: Lane, ready: list[RunningRequest]) -> Sequence[RunningRequest]:
        """A lane's ready requests in their order. Where passes overlap, each takes an equal share of the lane's."""
        begun = [len(each.batch) for each in self._prefills if each.lane is lane]
        passes = self.backend.overlap if lane in (Lane.DECODING, Lane.SHORT_PROMPTS) else 1
        if not ready or len(begun) >= passes:
            return ()
        if self._passes_begun[lane] % _OLDEST_EVERY < _OLDEST_EVERY - 1:
            ready.sort(key=lambda each: each.backlog)
        return [each for each in ready if each.is_suspect][:1] or ready[: -(-(len(ready) + sum(begun)) // passes)]

    def _lane_for(self, each: RunningRequest, prompts: int) -> Lane:
        """A prompt is short if it fits one pass, or would wait for all those of a long one. `prompts` are running."""
        if each.awaited:
            return Lane.IMAGES
        if each.is_decoding:
            return Lane.DECODING
        longest, long = self.backend.stage_chunk, self._first_in(Lane.LONG_PROMPTS)
        if long and long.is_long:
            longest = max(longest, _SHORT_PROMPT)
        elif self._plan.prefill_tokens and prompts == 1:  # checkpoints or logits may cut even one chunk into passes
            longest = _FEW_TOKENS
        return Lane.SHORT_PROMPTS if each.backlog <= longest else Lane.LONG_PROMPTS

    def _isolate_failure(self, batch: Sequence[RunningRequest], error: Exception) -> None:
        """Has each request of a failed pass run alone, as only one may need what is broken."""
        if prefill := next(filter(None, map(self._prefill_of, batch)), None):
            self._close(prefill)
            batch = prefill.batch
        if len(batch) == 1 and not isinstance(error, PassInterruptedError):
            self._fail(batch[0], error)
            return
        for each in batch:
            each.suspect_until = each.position + min(each.backlog, self.backend.chunk)
            self.cache.recover(each.entry)

    def _charge_waiting(
        self, batches: dict[Lane, Sequence[RunningRequest]], charged: Collection[RunningRequest], seconds: float
    ) -> None:
        """Adds a turn of others to the replies' time, since a reply's speed is the one that its reader sees."""
        under_way = (each for prefill in self._prefills if prefill.lane is Lane.DECODING for each in prefill.batch)
        for each in {*batches.get(Lane.DECODING, ()), *under_way}.difference(charged):
            each.request.counts["decode_seconds"] += seconds

    def _charge(
        self,
        spans: Spans,
        is_prefill: dict[RunningRequest, bool],
        seconds: float,
        experts: ExpertCounts,
    ) -> None:
        """Adds a turn to each request's stats: all of its time, and a share of its expert counts by tokens."""
        total = sum(len(span.token_ids) for span in spans.values())
        for each, span in spans.items():
            counts, share = each.request.counts, len(span.token_ids) / total
            counts["prefill_seconds" if is_prefill[each] else "decode_seconds"] += seconds
            for name, count in vars(experts).items():
                counts[name] += count * share
