"""`Drafter`, which gives each decoding pass its draft tokens: from a draft with weights, from the lookup, or none."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from weakref import WeakKeyDictionary

from hybridload.generation.cached_sequence import CachedSequence
from hybridload.generation.prefix_cache import PrefixCache
from hybridload.generation.running import RunningRequest
from hybridload.speculative.draft import Draft, in_lockstep
from hybridload.speculative.ngram import Guess, Lookup
from hybridload.speculative.ngram_index import History
from hybridload.speculative.policy import LONGEST_DRAFT, DraftLengthPolicy, LookupPolicy, PlainSteps


@dataclass
class _BegunPass:
    """What the policies need to know of a decoding pass when it ends. On a cluster, others may begin meanwhile."""

    requests: int
    started: float
    is_repeating: bool  # a recurrent state is running accepted tokens again, after a rejected one
    has_proposed: bool = False  # its draft tokens, or the rejected ones, came from the draft with weights


class Drafter:
    """The scheduler's hooks for speculative decoding. Each pass takes the source that promises more speed."""

    def __init__(self, draft: Draft | None, lookup_policy: LookupPolicy, *, looks_up: bool) -> None:
        self._draft, self._draft_policy = draft, DraftLengthPolicy()
        self._looks_up, self._lookup_policy = looks_up, lookup_policy
        self._history, self._lookups = History(), WeakKeyDictionary[RunningRequest, Lookup]()
        self._plain_steps = PlainSteps()
        self._begun = WeakKeyDictionary[RunningRequest, _BegunPass]()  # each request's latest

    def begin_reply(self) -> None:
        """Notes that a new request has been admitted."""
        self._plain_steps.forget()
        self._draft_policy.begin()

    def before_pass(self, batch: Sequence[RunningRequest], cache: PrefixCache, most_draft_tokens: int) -> None:
        """Gives decoding requests their draft tokens, of which there may be that many in all."""
        earlier = [self._begun[each] for each in batch if each in self._begun]
        if any(each.requests != len(batch) for each in earlier):
            self._plain_steps.forget()
        is_repeating = any(each.backlog > 1 for each in batch)
        begun = _BegunPass(len(batch), time.perf_counter(), is_repeating, any(each.has_proposed for each in earlier))
        self._begun.update(dict.fromkeys(batch, begun))
        if is_repeating or self._plain_steps.is_due:
            return
        guesses = [self._guess(each) for each in batch]
        lengths, speed = self._lookup_policy.lengths([each.chances for each in guesses], most_draft_tokens)
        length = min(self._draft_policy.length(), most_draft_tokens // len(batch)) if self._draft else 0
        begun.has_proposed = length > 0 and not (any(lengths) and speed > self._draft_policy.speed(length))
        if self._draft and begun.has_proposed:
            self._propose(self._draft, batch, cache, length)
            return
        for each, guess, count in zip(batch, guesses, lengths):
            if count and cache.grow(each.entry, len(each.request.tokens) + count):
                each.draft_tokens = guess.tokens[:count]

    def _guess(self, each: RunningRequest) -> Guess:
        request = each.request
        if not self._looks_up or (most := min(request.most_draft_tokens, LONGEST_DRAFT)) < 1:
            return Guess()
        if each not in self._lookups:
            earlier = self._history.of(request.cache_salt) if request.cache_prompt else None
            self._lookups[each] = Lookup(request.tokens, earlier)
        return self._lookups[each].guess(most, request.forced_tokens())

    def _propose(self, draft: Draft, batch: Sequence[RunningRequest], cache: PrefixCache, length: int) -> None:
        for each in batch:
            self._timed_catch_up(draft, each.entry.sequence, each.request.tokens)
        self._begun[batch[0]].started = time.perf_counter()
        proposing = {}
        for each in batch:
            tokens, count = each.request.tokens, min(length, each.request.most_draft_tokens)
            if count and cache.grow(each.entry, len(tokens) + count):
                proposing[each] = draft.propose(each.entry.sequence, tokens, count)
        for each, draft_tokens in zip(proposing, in_lockstep(list(proposing.values()))):
            each.draft_tokens = draft_tokens

    def after_pass(self, batch: Sequence[RunningRequest]) -> None:
        """Tells the policies what a decoding pass cost and gained."""
        self._record(batch, self._begun[batch[0]])
        self._remember_finished(batch)

    def after_prompt_pass(self, batch: Sequence[RunningRequest]) -> None:
        """Has a draft with weights read the same chunks, unless it is paused."""
        if self._draft and self._draft_policy.has_credit:
            for each in batch:
                self._timed_catch_up(self._draft, each.entry.sequence, each.entry.sequence.tokens)
        self._remember_finished(batch)

    def _remember_finished(self, batch: Sequence[RunningRequest]) -> None:
        for request in (each.request for each in batch):
            if self._looks_up and request.is_finished and request.cache_prompt:
                # What came from the prefix cache was kept by the request that computed it.
                self._history.add(request.cache_salt, request.tokens[request.counts["cached_tokens"] :])

    def _record(self, batch: Sequence[RunningRequest], begun: _BegunPass) -> None:
        drafted, seconds = sum(len(each.draft_tokens) for each in batch), time.perf_counter() - begun.started
        if not (drafted or begun.is_repeating):
            self._plain_steps.record(seconds)
            self._draft_policy.record_plain(seconds)
            return
        cost = self._plain_steps.cost_of(seconds)
        if begun.is_repeating:
            if begun.has_proposed:
                self._draft_policy.record_repeat(cost)
        elif begun.has_proposed:
            self._draft_policy.record(drafted / len(batch), fmean(each.accepted_tokens for each in batch), cost)
        else:
            self._lookup_policy.record(len(batch), drafted, cost)

    def _timed_catch_up(self, draft: Draft, sequence: CachedSequence, tokens: Sequence[int]) -> None:
        started = time.perf_counter()
        if count := draft.catch_up(sequence, tokens):
            self._draft_policy.record_catch_up(count, time.perf_counter() - started)
