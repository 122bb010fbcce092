"""Remembers between runs how often each routed expert was used, so that the caches start with the hot ones.

Each model has one file in the user's cache folder: a SHA-256 digest, and a float32 for each expert. The counts only
decide where experts lie, so a file that cannot be read or written is done without.
"""

import contextlib
import hashlib
import logging
import os
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from hybridload import _native, system
from hybridload.checkpoint.parts import Parts
from hybridload.utils import Floats

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 20
_FEWEST_TOKENS = 4  # that are worth saving; loading runs a few of its own
_MOST_FILES = 64
_COUNT = np.dtype("<f4")


def _identity(parts: Parts) -> bytes:
    """A digest of the experts' numbers and of one row of a router, which a model's copies and quants have in common."""
    experts = parts.experts
    shape = [(layer, block.count, block.router.top_k) for layer, block in experts.items()]
    router = parts.view(f"blk.{max(experts)}.ffn_gate_inp.weight").take(range(1)).values()
    return hashlib.sha256(repr(shape).encode() + router.tobytes()).digest()


class HotExperts:
    """The file with one model's counts. Of two processes that run the same model, the last to save wins."""

    def __init__(self, parts: Parts, experts: Mapping[int, _native.Experts]) -> None:
        self._blocks, self._experts, self._identity = parts.experts, experts, _identity(parts)
        self._path = system.cache_folder() / "experts" / self._identity[:16].hex()
        self._saved_at, self._has_news = time.monotonic(), False

    def _digest(self, counts: bytes) -> bytes:
        return hashlib.sha256(self._identity + counts).digest()

    def _read(self) -> Floats | None:
        size = _COUNT.itemsize * sum(block.count for block in self._blocks.values())
        try:
            if self._path.stat().st_size != len(self._identity) + size:  # nor is a pipe opened
                return None
            contents = self._path.read_bytes()
        except OSError:
            return None
        digest, packed = contents[:-size], contents[-size:]
        if digest != self._digest(packed):
            return None
        counts = np.frombuffer(packed, _COUNT).astype(np.float32)
        return counts if np.all(np.isfinite(counts) & (counts >= 0)) else None

    def restore(self, cache: _native.ExpertCache) -> None:
        """Gives the cache, which has these experts in order, the counts of earlier runs."""
        if (counts := self._read()) is None:
            return
        for index, block in enumerate(self._blocks.values()):
            own, counts = np.split(counts, [block.count])
            cache.remember(index, own, block.router.top_k)

    def note_pass(self) -> None:
        """Saves now and then, as a server may be killed."""
        self._has_news = True
        if time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        """Writes the counts, if a pass has run since they were last written."""
        if not self._has_news:
            return
        self._saved_at, self._has_news = time.monotonic(), False
        try:
            counts = np.concatenate([self._experts[layer].history() for layer in self._blocks])
            if counts.sum() >= _FEWEST_TOKENS * sum(block.router.top_k for block in self._blocks.values()):
                self._write(counts.astype(_COUNT).tobytes())
        except (OSError, _native.ForkError) as error:
            log.info("The hot experts cannot be saved in %s (%s).", self._path.parent, error)

    def _write(self, packed: bytes) -> None:
        """Replaces the file in one step, and deletes those of the models that were used longest ago."""
        folder = self._path.parent
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=folder, prefix=self._path.name)  # which only the user can read
        try:
            with os.fdopen(descriptor, "wb") as stream:
                stream.write(self._digest(packed) + packed)
            Path(name).replace(self._path)
        finally:
            Path(name).unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):  # another process has got there first
            ours = folder.glob("[0-9a-f]" * len(self._path.name) + "*")
            for path in sorted(ours, key=lambda each: each.stat().st_mtime_ns)[:-_MOST_FILES]:
                path.unlink()
