"""Puts new files in place only once all of them are whole.

They are written in a hidden folder, under names that no loader takes for a model. Committing moves the old files
aside and the new ones in. If a run is killed, the next one finishes that step, provided that nobody has changed
those files since, or removes the leftovers.
"""

import contextlib
import json
import logging
import os
import shutil
import signal
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

from hybridload import system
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


def _is_config(name: str) -> bool:
    """Whether a file is config.json, which is removed first and added last, so that a folder with it is whole."""
    return name == "config.json"


def _stamp(path: Path) -> str | None:
    """Tells a file from another that was put under its name. It survives renaming."""
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return f"{status.st_size} bytes at {status.st_mtime_ns}"


@dataclass(frozen=True)
class _Journal:
    """What a commit will move. Both are by name in the destination's folder, and in order."""

    old: dict[str, str | None]  # stamps of the files that go
    new: dict[str, str | None]  # and of those that come


class Staging:
    """A locked, hidden folder in which a conversion writes its files until `commit` moves them to their place."""

    def __init__(self, folder: Path, label: str, *, force: bool = False) -> None:
        """The files will end up in `folder`. `label` tells this destination from others there."""
        self.folder, self._force = folder, force
        self._root = system.long_path(folder / f".{label[:200]}.partial", room=len(label) + 100)
        self._new, self._old, self._whole = self._root / "new", self._root / "old", self._root / "whole"
        self._created: list[Path] = []

    def __enter__(self) -> "Staging":
        self._created = [each for each in (self.folder, *self.folder.parents) if not each.exists()]
        self._root.mkdir(parents=True, exist_ok=True)
        self._lock = self._take_lock()
        try:
            if self._whole.exists():
                self._recover()
        except BaseException:
            self._lock.release()
            raise
        for leftover in (self._new, self._old):
            shutil.rmtree(leftover, ignore_errors=True)
        return self

    def __exit__(self, *_: object) -> None:
        with _uninterrupted():
            if not self._whole.exists():
                shutil.rmtree(self._root, ignore_errors=True)
            self._lock.release()
            with contextlib.suppress(OSError):  # they go only if they are empty
                for folder in self._created:
                    folder.rmdir()

    def _take_lock(self) -> system.FolderLock:
        try:
            return system.lock_folder(self._root)
        except BlockingIOError:
            message = f"Another conversion is writing to the same destination in {self.folder}. Wait for it."
            raise WriteError(message, path=self.folder) from None

    def _staged(self, name: str) -> Path:
        return self._new / (name + _UNFINISHED)

    def _is_as_left(self, journal: _Journal) -> bool:
        """Whether no new file is lost, and the commit would touch only files that it has seen."""
        placed = {name: _stamp(self.folder / name) for name in journal.old | journal.new}
        known = all(stamp in (None, journal.old.get(name), journal.new.get(name)) for name, stamp in placed.items())
        return known and all(stamp in (placed[name], _stamp(self._staged(name))) for name, stamp in journal.new.items())

    def _recover(self) -> None:
        """Deals with a commit that was killed."""
        try:
            journal = _Journal(**json.loads(self._whole.read_bytes()))
        except (ValueError, TypeError):  # cut short by a power failure, or written by an older version
            journal = None
        if journal and self._is_as_left(journal):
            self._move_in(journal)
            log.warning("An interrupted conversion in %s has now been completed.", self.folder)
        elif any(self._old.glob("*")) and not self._force:
            raise WriteError(
                f"An interrupted conversion in {self.folder} cannot be completed, as the files there have changed. "
                f"It had moved an older model's files to {self._old}. To discard those, delete {self._root}, or pass "
                "`force` (--force).",
                path=self._root,
            )
        else:
            system.delete(self._whole)

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        """Opens a new file for writing. It is on the disk when the block ends."""
        path = self._staged(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())

    def commit(self, names: Sequence[str], outdated: Sequence[Path]) -> None:
        """Puts the files that were created in place of the outdated ones."""
        with _uninterrupted():
            old_names = [str(path.relative_to(self.folder)) for path in outdated]
            if len(names) == 1 and old_names in ([], list(names)):
                system.replace(self._staged(names[0]), self.folder / names[0])  # so that a model is always there
                return
            journal = _Journal(
                old={name: _stamp(self.folder / name) for name in sorted(old_names, key=_is_config, reverse=True)},
                new={name: _stamp(self._staged(name)) for name in sorted(names, key=_is_config)},
            )
            (listing := self._root / "listing").write_text(json.dumps(asdict(journal)))
            system.replace(listing, self._whole)
            self._move_in(journal)

    def _move_in(self, journal: _Journal) -> None:
        """Moves the old files out, and then the new ones in.

        It can be repeated after a kill at any point. Old and new files are never in place together.
        """
        for name in journal.old:
            is_already_new = name in journal.new and not self._staged(name).exists()
            if os.path.lexists(self.folder / name) and not is_already_new:
                (self._old / name).parent.mkdir(parents=True, exist_ok=True)
                system.replace(self.folder / name, self._old / name)
        for name in journal.new:
            if self._staged(name).exists():
                (self.folder / name).parent.mkdir(exist_ok=True)
                system.replace(self._staged(name), self.folder / name)
        system.delete(self._whole)
