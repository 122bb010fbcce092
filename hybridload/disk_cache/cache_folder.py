"""The folder of entries, which any number of processes and models share under one cap.

Readers take no lock: an entry gets its name only when it is whole. Writers take turns under a lock on the folder, and
evict before they write, so the cap holds at every moment. There is no index that could go stale: a file's mtime is the
time of its last use.
"""

import contextlib
import os
import shutil
import stat
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hybridload import system
from hybridload.disk_cache.encryption import FILE_NAME, OVERHEAD, file_name, read_encrypted, write_encrypted
from hybridload.utils import Bytes

_MOST_BY_DEFAULT = 10 * 2**30
_UNFINISHED = ".partial"
_LONG_AGO_NS = 10**18  # in 2001, which every file system can store
_BLOCK = 4096  # a file takes whole blocks of its disk
_LOCK_TRIES, _LOCK_PAUSE_SECONDS = 500, 0.01  # a process that was suspended with the lock must not hold us for ever


class CacheFile(NamedTuple):
    """One of our files. They sort by their last use."""

    used_ns: int
    name: str
    size: int  # on the disk


def bytes_on_disk(size: int) -> int:
    """Returns the room that an entry with so much data takes."""
    return _in_blocks(size + OVERHEAD)


def _in_blocks(size: int) -> int:
    return size + -size % _BLOCK


class CacheFolder:
    """The entries under one `cache_dir`. Any thread may use it. It never touches a file that is not named as ours."""

    def __init__(self, cache_dir: Path, cap: int | None = None) -> None:
        self.path, self._cap = system.long_path(cache_dir.absolute() / "prompt-cache"), cap

    def cap(self) -> int:
        """Returns the most bytes that the entries may take: by default 10 GiB, or a tenth of the free space."""
        if self._cap is not None:
            return self._cap
        existing = next(each for each in (self.path, *self.path.parents) if each.exists())
        return min(_MOST_BY_DEFAULT, shutil.disk_usage(existing).free // 10)

    def files(self) -> list[CacheFile]:
        """Returns our files, the least recently used first."""
        files = []
        for name in os.listdir(self.path) if self.path.exists() else ():  # noqa: PTH208 - a Path for each is slow
            with contextlib.suppress(FileNotFoundError, PermissionError):  # Windows denies a file that is being deleted
                is_ours = FILE_NAME.fullmatch(name.removesuffix(_UNFINISHED))
                if is_ours and stat.S_ISREG((status := os.lstat(f"{self.path}{os.sep}{name}")).st_mode):
                    files.append(CacheFile(status.st_mtime_ns, name, _in_blocks(status.st_size)))
        return sorted(files)

    def has(self, secret: bytes) -> bool:
        """Returns whether there is a file for that entry."""
        return os.path.isfile(f"{self.path}{os.sep}{file_name(secret)}")  # noqa: PTH113 - never raises

    def read(self, secret: bytes) -> Bytes | None:
        """Returns an entry's data, or None. A damaged entry is deleted, so that it will be written again."""
        with contextlib.suppress(OSError, MemoryError):
            with system.open_private(self.path / file_name(secret)) as stream:
                if system.is_own_file(stream) and (data := read_encrypted(stream, secret)) is not None:
                    return data
            self.delete(secret)
        return None

    def write(
        self, entries: Mapping[bytes, Sequence[Bytes]], used: Sequence[bytes] = (), superseded: Sequence[bytes] = ()
    ) -> None:
        """Writes the entries that fit. They go by their secrets, and their data is in pieces.

        The `used` entries are not evicted for these, and later on they go from last to first. The `superseded` go
        before any other. Raises a BlockingIOError if another process keeps the lock, or else the disk's OSError.
        """
        for folder in (self.path.parent, self.path):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        with self._locked():
            for secret in superseded:
                self._set_last_use(secret, _LONG_AGO_NS)
            for secret in self._make_room(entries, set(map(file_name, used))):
                self._write_one(secret, entries[secret])
            now = time.time_ns()
            for index, secret in enumerate(used):
                self._set_last_use(secret, now - 1000 * index)

    def _set_last_use(self, secret: bytes, nanoseconds: int) -> None:
        follows_links = os.utime not in os.supports_follow_symlinks  # only where it must
        with contextlib.suppress(FileNotFoundError):
            os.utime(self.path / file_name(secret), ns=(nanoseconds, nanoseconds), follow_symlinks=follows_links)

    def delete(self, secret: bytes) -> None:
        """Deletes an entry, if there is one."""
        system.delete(self.path / file_name(secret))

    def clear(self) -> None:
        """Deletes all our files."""
        if self.path.is_dir():
            with self._locked():
                for each in self.files():
                    system.delete(self.path / each.name)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        for _ in range(_LOCK_TRIES):
            with contextlib.suppress(BlockingIOError):
                lock = system.lock_folder(self.path)
                break
            time.sleep(_LOCK_PAUSE_SECONDS)
        else:
            raise BlockingIOError("another process keeps it locked")
        try:
            yield
        finally:
            lock.release()

    def _make_room(self, entries: Mapping[bytes, Sequence[Bytes]], kept: Collection[str]) -> list[bytes]:
        """Evicts for the first entries, as many as fit beside the `kept` files, and returns their secrets."""
        files, room, fitting = self.files(), self.cap(), []
        spare = room - sum(each.size for each in files if each.name in kept)
        for secret, pieces in entries.items():
            size = bytes_on_disk(sum(map(len, pieces)))
            if (spare := spare - size) >= 0:
                fitting.append(secret)
                room -= size
        # Whoever began an unfinished file has died, or it would still have the lock.
        files.sort(key=lambda each: (not each.name.endswith(_UNFINISHED), each.name in kept))
        excess = sum(each.size for each in files) - room
        for each in files:
            if excess > 0 or each.name.endswith(_UNFINISHED):
                system.delete(self.path / each.name)
                excess -= each.size
        return fitting

    def _write_one(self, secret: bytes, pieces: Sequence[Bytes]) -> None:
        """It needs no fsync: whatever a power cut leaves of the file fails its authentication."""
        path = self.path / file_name(secret)
        unfinished = path.with_name(path.name + _UNFINISHED)
        try:
            with system.create_private(unfinished) as stream:
                write_encrypted(stream, secret, pieces)
            system.replace(unfinished, path)
        except OSError:
            unfinished.unlink(missing_ok=True)
            raise
