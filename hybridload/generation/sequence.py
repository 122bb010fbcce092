"""A run of tokens with its caches, which can be extended, rolled back and reused for a shared prefix."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hybridload.backends.backend import Backend, Output
from hybridload.formats.stored import Floats
from hybridload.planning.footprint import CHUNK, SAVED_STATES

# The next turn of a chat usually repeats a prompt but for its last few tokens, which open the reply.
_TURN_OPENING = 16


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    size = min(len(first), len(second))
    if first[:size] == second[:size]:
        return size
    return int(np.argmax(np.array(first[:size]) != np.array(second[:size])))


class CachedSequence:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._state = backend, backend.new_state()
        self.tokens: list[int] = []
        self._written = 0  # positions that the state has seen, which may be more than it now stands for
        self._saved: dict[int, tuple[Any, int]] = {}  # position -> a copy of the state, and its `_written`

    def rewind(self, length: int) -> int:
        """Goes back to `length` tokens, or to fewer if that state is gone. Returns where it stands."""
        length = min(length, len(self.tokens))
        self._saved = {position: saved for position, saved in self._saved.items() if position <= length}
        if self._written - length > self._state.rewind_limit or not length:
            length = max(self._saved, default=0)
            saved, self._written = self._saved.get(length, (None, 0))
            self._state.restore(saved)
        del self.tokens[length:]
        return length

    def save(self, *, briefly: bool = False) -> None:
        """Makes sure that this position can be returned to; `briefly`, within the next few tokens."""
        if self._state.rewind_limit < (CHUNK if briefly else float("inf")) and self.tokens:
            if len(self._saved) == SAVED_STATES:
                del self._saved[max(self._saved) if briefly else min(self._saved)]
            self._saved[len(self.tokens)] = self._state.save(), self._written

    def extend(self, token_ids: Sequence[int], wanted: int, features: Floats | None = None) -> Output:
        """Runs at most one chunk. If that fails or is interrupted, its tokens count as overwritten."""
        self._written = max(self._written, len(self.tokens) + len(token_ids))
        output = self._backend.forward(self._state, token_ids, len(self.tokens), wanted, features)
        self.tokens += token_ids
        return output

    def shared_with(self, tokens: Sequence[int]) -> int:
        return common_prefix(self.tokens, tokens)

    def rewind_for(self, tokens: Sequence[int], wanted: int = 1) -> int:
        """Keeps as much as `tokens` can use, given that the last `wanted` must be run for their logits."""
        return self.rewind(min(self.shared_with(tokens), len(tokens) - wanted))

    def catch_up(self, tokens: Sequence[int], wanted: int = 1) -> Iterator[Output]:
        """Makes this sequence `tokens`, a chunk at a time, with logits for the last `wanted` of them."""
        position, first_wanted = self.rewind_for(tokens, wanted), len(tokens) - wanted
        forgets = self._state.rewind_limit < float("inf")
        landmark = len(tokens) - _TURN_OPENING if forgets and wanted == 1 else 0
        while position < len(tokens):
            end = min(position + CHUNK, landmark if position < landmark else len(tokens))
            output = self.extend(tokens[position:end], max(0, end - max(position, first_wanted)))
            if landmark - 2 * CHUNK < end <= landmark:
                self.save()
            position = end
            yield output


class SequencePool:
    """The caches of the most recent conversations."""

    def __init__(self, backend: Backend, size: int) -> None:
        self._backend, self._size = backend, size
        self._sequences = [CachedSequence(backend)]  # least recently used first

    def best_for(self, tokens: Sequence[int]) -> CachedSequence:
        """The one that shares most with `tokens`, unless using it would destroy more than it saves."""
        shared, best = max(((each.shared_with(tokens), each) for each in self._sequences), key=lambda pair: pair[0])
        if 2 * shared < len(best.tokens):
            if len(self._sequences) < self._size:
                self._sequences.insert(0, CachedSequence(self._backend))
            best = self._sequences[0]
        self._sequences.remove(best)
        self._sequences.append(best)
        return best
