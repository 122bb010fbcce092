"""What Linux, macOS and other POSIX systems have in common."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import io
import mmap
import os
import resource
import select
import signal
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, BinaryIO

from hybridload.system.operating_system import HUGE_PAGE, Advisable, FolderLock, ForkServer, System, start_python

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

    import numpy as np
    from numpy.typing import NDArray

assert sys.platform != "win32"


class _Flock:
    """A lock on a folder's own descriptor."""

    def __init__(self, folder: Path) -> None:
        self._descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            raise
        except OSError:
            pass  # some network file systems have no locks

    def release(self) -> None:
        with contextlib.suppress(OSError):
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # closing would leave it to a forked child
        os.close(self._descriptor)


class _ForkingProcess:
    """A fork server that is one process, whose new processes are its workers."""

    def __init__(self, system: System, module: str, preparation: object) -> None:
        from multiprocessing.connection import Pipe

        self._system, (self._connection, theirs) = system, Pipe()
        with theirs:
            process = start_python(sys.executable, module, stdin=theirs.fileno(), start_new_session=True)
        # It ends once its socket has closed and its children have ended. Killing it would orphan them.
        threading.Thread(target=process.wait, name="hybridload-child", daemon=True).start()
        self._connection.send(preparation)
        self._connection.recv()

    @property
    def is_alive(self) -> bool:
        return self._system.is_connected(self._connection)

    def new_process(self) -> Connection:
        return self._system.request_worker(self._connection)


def _lower_limit(kind: int, most: int) -> None:
    soft, hard = resource.getrlimit(kind)
    with contextlib.suppress(ValueError):  # macOS refuses some
        resource.setrlimit(kind, (most if soft == resource.RLIM_INFINITY else min(most, soft), hard))


class Posix(System):
    """A POSIX system."""

    knows_available_memory = False
    library_suffix = ".so"
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0)
    peak_memory_unit = 1024  # the bytes in one of `ru_maxrss`

    def available_memory(self) -> int:
        """Three quarters of the RAM, as POSIX cannot tell how much of it is free or only caches files."""
        return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE * 3 // 4

    # Memory

    def reserve(self, size: int) -> NDArray[np.uint8]:
        import numpy as np

        mapping = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | self.no_reserve)
        self.advise(mapping, "HUGEPAGE", HUGE_PAGE, size - HUGE_PAGE)
        return np.frombuffer(mapping, np.uint8, size)

    def floats_to_fill(self, rows: int, columns: int) -> NDArray[np.float32]:
        """A large one gets huge pages, as faults on small ones cost more than computing its values."""
        import numpy as np

        if (size := 4 * rows * columns) < 2 * HUGE_PAGE:
            return super().floats_to_fill(rows, columns)
        mapping = mmap.mmap(-1, size + -size % HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.advise(mapping, "HUGEPAGE", 0, len(mapping))
        return np.frombuffer(mapping, np.float32, rows * columns).reshape(rows, columns)

    def advise(self, mapping: Advisable, advice: str, start: int, size: int) -> None:
        skew = start % mmap.PAGESIZE
        with contextlib.suppress(AttributeError, OSError, ValueError):
            mapping.madvise(getattr(mmap, f"MADV_{advice}"), start - skew, size + skew)

    # Files

    def _uncache(self, stream: IO[bytes], offset: int, size: int) -> None:
        """Has some bytes of a file written if need be, and dropped from the page cache."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(stream.fileno(), offset, size, os.POSIX_FADV_DONTNEED)

    def start_writeback(self, stream: BinaryIO, flushed: int) -> int:
        if (end := stream.tell()) - flushed < 2**25:
            return flushed
        self._uncache(stream, flushed, end - flushed)
        return end

    def lock_folder(self, folder: Path) -> FolderLock:
        return _Flock(folder)

    def open_in_place(self, path: Path) -> BinaryIO:
        descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK)
        os.set_blocking(descriptor, True)
        return os.fdopen(descriptor, "wb")

    def create_like(self, path: Path, old: Path) -> io.BufferedWriter:
        status, stream = old.stat(), self.create_private(path)
        with contextlib.suppress(PermissionError):  # only root may give a file away
            os.fchown(stream.fileno(), -1, status.st_gid)
            os.fchown(stream.fileno(), status.st_uid, -1)
        with contextlib.suppress(PermissionError):  # FAT has no modes
            os.fchmod(stream.fileno(), stat.S_IMODE(status.st_mode))
        return stream

    def create_private(self, path: Path) -> io.BufferedWriter:
        return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")

    def open_private(self, path: Path) -> io.BufferedReader:
        return os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")

    def is_own_file(self, stream: IO[bytes]) -> bool:
        status = os.fstat(stream.fileno())
        return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()

    def read_once(self, path: Path, identity: object, offset: int, size: int) -> bytes:
        with path.open("rb") as stream:
            status = os.fstat(stream.fileno())
            if (status.st_dev, status.st_ino) != identity:
                raise OSError(f"{path} has been replaced")
            stream.seek(offset)
            data = stream.read(size)
            self._uncache(stream, offset, size)
            return data

    def write_back(self, path: Path) -> None:
        with contextlib.suppress(OSError), path.open("rb") as stream:  # a read-only file system may refuse
            os.fsync(stream.fileno())

    def open_files_limit(self) -> int | None:
        return limit if (limit := os.sysconf("SC_OPEN_MAX")) > 0 else None

    def load_library(self, folder: Path, name: str) -> ctypes.CDLL:
        return ctypes.CDLL(str(folder / f"lib{name}{self.library_suffix}"))

    # The terminal

    def has_input(self, stream: IO[Any], seconds: float) -> bool:
        return bool(select.select([stream], [], [], seconds)[0])

    # Processes

    def at_fork(
        self, *, before: Callable[[], None], after_in_parent: Callable[[], None], after_in_child: Callable[[], None]
    ) -> None:
        os.register_at_fork(before=before, after_in_parent=after_in_parent, after_in_child=after_in_child)

    def start_fork_server(self, module: str, preparation: object) -> ForkServer:
        return _ForkingProcess(self, module, preparation)

    def become_child(self, stack_bytes: int, work: Callable[[Connection], None]) -> None:
        from multiprocessing.connection import Connection

        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        _lower_limit(resource.RLIMIT_CORE, 0)
        _lower_limit(resource.RLIMIT_STACK, stack_bytes)
        work(Connection(sys.stdin.fileno()))

    def serve_processes(self, connection: Connection, work: Callable[[Connection], None]) -> None:
        self.serve_workers(connection, work)

    def request_worker(self, process: Connection) -> Connection:
        from multiprocessing.connection import Pipe
        from multiprocessing.reduction import send_handle

        ours, theirs = Pipe()
        with theirs, contextlib.suppress(ConnectionError, RuntimeError):  # the second is for a missing acknowledgement
            send_handle(process, theirs.fileno(), 0)  # one write, which needs no lock
        return ours

    def serve_workers(self, connection: Connection, work: Callable[[Connection], None]) -> None:
        from multiprocessing.connection import Connection
        from multiprocessing.reduction import recv_handle

        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                with Connection(recv_handle(connection)) as own:
                    if not os.fork():
                        try:
                            connection.close()
                            work(own)
                        finally:
                            os._exit(0)
        # It waits for all children, as SIGCHLD is ignored. Orphans would stay zombies where hybridload is process 1.
        with contextlib.suppress(ChildProcessError):
            os.wait()

    def is_connected(self, connection: Connection) -> bool:
        """Data may wait too, as macOS acknowledges each socket."""
        poll = select.poll()
        poll.register(connection, select.POLLIN)
        return not any(events & select.POLLHUP for _, events in poll.poll(0))

    def limit_memory_growth(self, size: int) -> None:
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * self.peak_memory_unit
        _lower_limit(resource.RLIMIT_DATA, resident + size)

    @contextlib.contextmanager
    def processor_time_limit(self, seconds: float) -> Iterator[None]:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        yield
        signal.setitimer(signal.ITIMER_PROF, 0)

    def lead_group(self) -> None:
        os.setsid()

    def end_group(self, leader: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses for a group of zombies
            os.killpg(leader, signal.SIGKILL)
