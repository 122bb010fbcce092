"""Guesses a reply's next tokens, so that one pass can check several; and decides when that pays."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from hybridload.backends.backend import Backend
from hybridload.formats.stored import Floats
from hybridload.generation.sequence import CachedSequence

LONGEST_DRAFT = 12


class Draft(ABC):
    def reusable(self, tokens: Sequence[int]) -> int:
        """How many of a new prompt's tokens the target may skip without leaving the draft behind."""
        return len(tokens)

    def observe(self, tokens: Sequence[int], position: int, features: Floats) -> None:  # noqa: B027
        """The target has run `tokens` from `position` on, and reported these features."""

    @abstractmethod
    def propose(self, tokens: Sequence[int], count: int) -> list[int]:
        """Up to `count` tokens that may follow. The target has run all of `tokens` but the last."""


class NgramDraft(Draft):
    """Proposes whatever followed the longest earlier occurrence of the last few tokens."""

    _SHORTEST, _LONGEST = 2, 8

    def __init__(self) -> None:
        self._known: list[int] = []
        self._array = np.empty(0, np.int32)

    def propose(self, tokens: Sequence[int], count: int) -> list[int]:
        kept = len(self._known) if tokens[: len(self._known)] == self._known else 0
        self._array, self._known = np.append(self._array[:kept], np.array(tokens[kept:], np.int32)), list(tokens)
        ends, matched = np.flatnonzero(self._array[:-1] == tokens[-1]), 1
        while matched < self._LONGEST:
            longer = ends[ends >= matched]
            longer = longer[self._array[longer - matched] == tokens[-1 - matched]] if len(longer) else longer
            if not len(longer):
                break
            ends, matched = longer, matched + 1
        if not len(ends) or matched < self._SHORTEST:
            return []
        # A short match is often chance, so it earns a short guess.
        return list(tokens[ends[-1] + 1 :][: count if matched == self._LONGEST else min(count, matched - 1)])


class ModelDraft(Draft):
    """A smaller model's greedy continuation. It catches up only when asked, and so costs nothing while it rests."""

    def __init__(self, backend: Backend, vocabulary: int) -> None:
        """Both models have rows for the first `vocabulary` ids."""
        self._sequence, self._vocabulary = CachedSequence(backend), vocabulary

    def propose(self, tokens: Sequence[int], count: int) -> list[int]:
        if max(tokens) >= self._vocabulary:
            return []
        *_, output = self._sequence.catch_up(tokens)
        self._sequence.save(briefly=True)
        proposal: list[int] = []
        while True:
            proposal.append(int(output.logits[0, : self._vocabulary].argmax()))
            if len(proposal) == count:
                return proposal
            output = self._sequence.extend(proposal[-1:], 1)


class Pacer:
    """Chooses each draft's length from measured times and acceptance, and pauses while drafting loses.

    On a mixture of experts every extra token reads more experts, so a draft can lose even when it is often right.
    """

    _MEMORY = 0.8  # how much of an average survives one more measurement
    _RISK = 0.02  # the share of the time that failed attempts may cost

    def __init__(self) -> None:
        self._plain: float | None = None  # seconds for a step without a draft
        self._extra = 0.0  # seconds for each drafted token, proposing and checking together
        self._accepted, self._judged = 1.0, 1.5
        self._credit = 0.0  # seconds that drafting may still lose

    def length(self) -> int:
        if self._plain is None or self._credit < 0:
            return 0
        if not self._extra:
            return 1
        chance, plain = self._accepted / self._judged, self._plain

        def speed(length: int) -> float:
            return sum(chance**index for index in range(length + 1)) / (plain + length * self._extra)

        return max(range(1, LONGEST_DRAFT + 1), key=speed)

    def record(self, drafted: int, accepted: int, seconds: float) -> None:
        if not drafted or self._plain is None:
            self._plain = seconds if self._plain is None else self._averaged(self._plain, seconds)
            self._credit += self._RISK * seconds if self._credit < 0 else 0
            return
        extra = max(seconds - self._plain, 0.01 * self._plain) / drafted
        self._extra = self._averaged(self._extra, extra) if self._extra else extra
        self._accepted = self._MEMORY * self._accepted + accepted
        self._judged = self._MEMORY * self._judged + accepted + (accepted < drafted)
        # Old gains are forgotten, or a long quotation would pay for a long run of bad guesses after it.
        self._credit = min(self._credit + (accepted + 1) * self._plain - seconds, 2 * self._plain)

    def _averaged(self, average: float, measured: float) -> float:
        return self._MEMORY * average + (1 - self._MEMORY) * min(measured, 3 * average)
