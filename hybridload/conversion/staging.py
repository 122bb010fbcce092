"""Puts new files in place only once all of them are whole.

They are written in a hidden folder, under names that no loader takes for a model. Committing moves the old files
aside and the new ones in. If a run is killed, the next one finishes that step or removes the leftovers.
"""

import contextlib
import fcntl
import logging
import os
import shutil
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from hybridload.errors import WriteError

log = logging.getLogger(__name__)

_UNFINISHED = ".unfinished"


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the block is over."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if held:
        signal.raise_signal(signal.SIGINT)


def _is_config(path: Path) -> bool:
    """It is the first to go and the last to come, so that a folder that has it is whole."""
    return path.name.removesuffix(_UNFINISHED) == "config.json"


class Staging:
    def __init__(self, folder: Path, label: str) -> None:
        """The files will end up in `folder`. `label` tells this destination from others there."""
        self.folder, self._root = folder, folder / f".{label[:200]}.partial"
        self._new, self._old, self._whole = self._root / "new", self._root / "old", self._root / "whole"
        self._created: list[Path] = []

    def __enter__(self) -> "Staging":
        self._created = [each for each in (self.folder, *self.folder.parents) if not each.exists()]
        self._root.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(self._root, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            message = f"Another conversion is writing to the same destination in {self.folder}. Wait for it."
            raise WriteError(message, path=self.folder) from None
        except OSError:
            pass  # some network file systems have no locks
        if self._whole.exists():
            self._move_in()
            log.warning("An interrupted conversion in %s has now been completed.", self.folder)
        for leftover in (self._new, self._old):
            shutil.rmtree(leftover, ignore_errors=True)
        return self

    def __exit__(self, *_: object) -> None:
        with _uninterrupted():
            if not self._whole.exists():
                shutil.rmtree(self._root, ignore_errors=True)
            os.close(self._lock)
            with contextlib.suppress(OSError):  # they go only if they are empty
                for folder in self._created:
                    folder.rmdir()

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        path = self._new / (name + _UNFINISHED)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())

    def commit(self, outdated: list[Path]) -> None:
        with _uninterrupted():
            new = list(self._new.iterdir())
            if len(new) == 1 and outdated == [self.folder / new[0].name.removesuffix(_UNFINISHED)]:
                new[0].replace(outdated[0])  # in one step, so that there is a model under that name at all times
                return
            names = (path.relative_to(self.folder) for path in sorted(outdated, key=_is_config, reverse=True))
            (listing := self._root / "listing").write_bytes(b"\0".join(map(bytes, names)))
            listing.replace(self._whole)
            self._move_in()

    def _move_in(self) -> None:
        """Can be repeated after a kill at any point. Old and new files are never in place together."""
        self._old.mkdir(exist_ok=True)
        for number, name in enumerate(filter(None, self._whole.read_bytes().split(b"\0"))):
            old, aside = self.folder / os.fsdecode(name), self._old / str(number)
            if os.path.lexists(old) and not os.path.lexists(aside):
                old.replace(aside)
        for path in sorted(self._new.rglob(f"*{_UNFINISHED}"), key=_is_config):
            target = self.folder / str(path.relative_to(self._new)).removesuffix(_UNFINISHED)
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
        self._whole.unlink()
