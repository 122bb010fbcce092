"""Decides which experts the GPU keeps. It moves no bytes."""

import numpy as np
from numpy.typing import NDArray

# An expert's score is its uses, halved after this many tokens; a chunk of a prompt counts as a few tokens at most.
# The cache in RAM does the same. benchmarks/eviction.py compares both with other policies.
_HALF_LIFE = 32
_MOST_TOKENS_COUNTED = 16
# A copy costs the host more than computing the expert once does, so a newcomer must be clearly ahead.
_LEAD = 2.0


class Residency:
    """Experts go by their bank and their number in it."""

    def __init__(self, banks: int, experts: int, slots: int) -> None:
        self._scores = np.zeros((banks, experts))
        self.slots = np.full((banks, experts), -1, np.int32)  # -1 for those that are not kept
        self._owners = np.full(slots, -1)  # flat indices into the two above
        self.free = slots

    def count(self, bank: int, uses: NDArray[np.intp], tokens: int) -> None:
        counted = min(tokens, _MOST_TOKENS_COUNTED)
        self._scores[bank] *= 0.5 ** (counted / _HALF_LIFE)
        self._scores[bank] += uses * (counted / tokens)

    def hottest(self, bank: int, numbers: NDArray[np.intp]) -> list[int]:
        return list(numbers[np.argsort(-self._scores[bank, numbers], kind="stable")].tolist())

    def vacate_for(self, bank: int, number: int) -> int | None:
        """Empties a slot, unless all that are kept deserve theirs as much as this expert."""
        if self.free:
            return int(self._owners.argmin())
        if not len(self._owners):
            return None
        slot = int(self._scores.take(self._owners).argmin())
        if self._scores[bank, number] < self._scores.flat[self._owners[slot]] + _LEAD:
            return None
        self.slots.flat[self._owners[slot]] = self._owners[slot] = -1
        self.free += 1
        return slot

    def keep(self, bank: int, number: int, slot: int) -> None:
        self.slots[bank, number], self._owners[slot] = slot, bank * self.slots.shape[1] + number
        self.free -= 1
