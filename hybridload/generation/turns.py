"""Lets several threads take turns with one model."""

import contextlib
import threading
import time
import weakref
from collections.abc import Iterator

# A stream keeps its turn between two tokens for this many seconds. One that pauses longer may lose its cache to
# another caller, and rebuilds it if it ever goes on.
_PATIENCE = 0.5


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._busy = False
        self._holder: weakref.ref[object] | None = None
        self._thread = 0
        self._expiry = 0.0

    def _must_wait(self, holder: object) -> bool:
        current = self._holder() if self._holder else None
        reserved = current not in (None, holder) and self._thread != threading.get_ident()
        return self._busy or (reserved and time.monotonic() < self._expiry)

    @contextlib.contextmanager
    def step(self, holder: object) -> Iterator[bool]:
        """Gives `holder` the model for one step. Yields whether it also had the step before."""
        with self._changed:
            while self._must_wait(holder):
                self._changed.wait(_PATIENCE / 10)
            undisturbed = self._holder is not None and self._holder() is holder
            self._holder, self._thread = weakref.ref(holder), threading.get_ident()
            self._busy = True
        try:
            yield undisturbed
        finally:
            self._expiry, self._busy = time.monotonic() + _PATIENCE, False

    def release(self, holder: object) -> None:
        with self._changed:
            if self._holder is not None and self._holder() is holder:
                self._holder = None
                self._changed.notify_all()
