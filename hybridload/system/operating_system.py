"""What hybridload asks of an operating system, with the answers that hold wherever a system has no better one."""

from __future__ import annotations

import contextlib
import io
import os
import platform
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, BinaryIO, NamedTuple, Protocol, TypeVar, cast

if TYPE_CHECKING:
    import ctypes
    from multiprocessing.connection import Connection

    import numpy as np
    from numpy.typing import NDArray

Result = TypeVar("Result")

HUGE_PAGE = 2**21
_SECONDS_TO_DIE = 10
# Runs one of our modules without hybridload/__init__.py, which would import all the others.
_CHILD_PROGRAM = """
import sys
sys.path = [folder for folder in sys.path if folder]  # without the working folder, which -c adds
import runpy, types
sys.modules["hybridload"] = package = types.ModuleType("hybridload")
package.__path__ = [sys.argv[1]]
runpy.run_module(sys.argv[2], run_name="__main__")
"""


class Advisable(Protocol):
    """A memory mapping that takes advice: Python's `mmap`, or our own `WeightFile`."""

    def madvise(self, option: int, start: int, length: int, /) -> None:
        """Passes on an advice by the system's own number."""


class NumaNode(NamedTuple):
    """One NUMA node: its number, the CPUs that this process may use there, and its share of the threads."""

    id: int
    cpus: list[int]
    threads: int


class FolderLock(Protocol):
    """An exclusive lock on a folder, between processes."""

    def release(self) -> None:
        """Gives the lock up, as the end of the process also does."""


class ForkServer(Protocol):
    """Makes child processes that have all done the same preparation. Any thread may use it. Dropping it ends it."""

    @property
    def is_alive(self) -> bool: ...

    def new_process(self) -> Connection:
        """Returns a connection to a prepared process, which is the caller's alone and ends when that closes."""


def start_python(executable: str, module: str, **options: Any) -> subprocess.Popen[bytes]:
    """Runs one of our modules in a new, silent Python process. The options are those of `Popen`."""
    return subprocess.Popen(
        [executable, "-S", "-c", _CHILD_PROGRAM, Path(__file__).parents[1], module],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        **options,
    )


class System(ABC):
    """An operating system. The package offers the methods of the running one as its functions."""

    knows_available_memory = True  # or else `available_memory` is a fixed share
    has_fork = True  # or else the workers of `serve_workers` are threads, and end together
    gpu_obstacle: str | None = None  # a sentence, if no GPU can be used on this system

    # The machine

    def usable_cpus(self) -> float:
        """How many logical CPUs this process may keep busy, by its affinity and any container's quota."""
        return os.cpu_count() or 1

    def performance_cores(self) -> int:
        """How many physical cores of the fastest kind this process may run on."""
        return os.cpu_count() or 1

    def default_threads(self) -> int:
        """How many threads to run: the least of physical performance cores, affinity and container quota."""
        return max(1, int(min(self.performance_cores(), self.usable_cpus())))

    def has_spare_cpu(self, threads: int) -> bool:
        """Whether one more thread can run beside so many, if only on a hyperthread."""
        return self.usable_cpus() >= threads + 1

    def numa_nodes(self, threads: int) -> list[NumaNode]:
        """Divides threads among the NUMA nodes by their cores. Returns none for only one node, or too few threads."""
        return []

    def cpu_name(self) -> str:
        """Returns the CPU's model, or else its architecture."""
        return platform.machine()

    @abstractmethod
    def available_memory(self) -> int:
        """Bytes that this process can still take, within any container limit. Its mapped files count as available."""

    def available_on_node(self, node: int) -> int:
        """Bytes of one NUMA node's memory that are free, or hold cached files which nobody is writing."""
        return self.available_memory()

    def private_memory(self) -> int:
        """Bytes of anonymous memory that this process has written to, or 0 if the system does not say."""
        return 0

    def has_nvidia_driver(self) -> bool:
        """Whether NVIDIA's driver is installed, which is found out without loading it."""
        return False

    # Memory

    @abstractmethod
    def reserve(self, size: int) -> NDArray[np.uint8]:
        """Allocates zeroed memory that takes RAM only as it is written, if possible in huge pages past 2 MiB.

        Raises an OSError or a MemoryError if the system refuses.
        """

    def floats_to_fill(self, rows: int, columns: int) -> NDArray[np.float32]:
        """Allocates a matrix that is about to be written in full."""
        import numpy as np

        return np.empty((rows, columns), np.float32)

    @abstractmethod
    def advise(self, mapping: Advisable, advice: str, start: int, size: int) -> None:
        """Tells the system how some bytes will be used, such as "WILLNEED", if it knows that kind of advice."""

    def read_in(self, mapping: Advisable, start: int, size: int) -> None:
        """Waits until these bytes are in memory, or only asks for them where that is not possible."""
        self.advise(mapping, "WILLNEED", start, size)

    def return_free_memory(self) -> None:
        """Gives freed heap memory back to the system, where the allocator would not unasked."""

    def share_one_heap(self) -> None:
        """Has new threads allocate from the main heap, for a process in which threads and models come and go."""

    # Files

    def long_path(self, path: Path, room: int = 100) -> Path:
        """The path, in a form that the system takes even with `room` more characters. A short one stays as it is."""
        return path

    def naming_problem(self, path: Path) -> str | None:
        """Why no new file should be given this path, if it has a name that the system would take for something else."""
        return None

    def is_in_use(self, path: Path) -> bool:
        """Whether some program has a file open, on a system where that keeps it from being replaced or deleted."""
        return False

    def replace(self, source: Path, destination: Path) -> None:
        """Renames a file in one step, over any other. It waits out a program that has either open for a moment."""
        source.replace(destination)

    def delete(self, path: Path) -> None:
        """Deletes a file, if there is one. It waits as `replace` does."""
        path.unlink(missing_ok=True)

    def start_writeback(self, stream: BinaryIO, flushed: int) -> int:
        """Has the disk write while we compute, and not all at the end. Returns the `flushed` for the next call."""
        return flushed

    @abstractmethod
    def lock_folder(self, folder: Path) -> FolderLock:
        """Locks a folder. Raises a BlockingIOError if another process or thread holds the lock."""

    @abstractmethod
    def open_in_place(self, path: Path) -> BinaryIO:
        """Opens an existing file, device or pipe for writing. A pipe without a reader is an error, and no wait."""

    @abstractmethod
    def create_like(self, path: Path, old: Path) -> io.BufferedWriter:
        """Creates a file with the permissions of an old one, as far as this user and the file system allow."""

    @abstractmethod
    def create_private(self, path: Path) -> io.BufferedWriter:
        """Creates a file that only this user can read. It is an error if the name is taken, even by a link."""

    @abstractmethod
    def open_private(self, path: Path) -> io.BufferedReader:
        """Opens what `create_private` made. It follows no link, waits for no pipe, and lets others delete the file."""

    @abstractmethod
    def is_own_file(self, stream: IO[bytes]) -> bool:
        """Whether this is a regular file that belongs to this user."""

    @abstractmethod
    def read_once(self, path: Path, identity: object, offset: int, size: int) -> bytes:
        """Reads bytes that should not stay in the page cache, unless they are mapped.

        Raises an OSError if the path no longer leads to the file with that (device, inode).
        """

    def may_change_unnoticed(self, path: Path) -> bool:
        """Whether a write through a mapping may leave a file's times alone, even after `write_back`."""
        return False

    def write_back(self, path: Path) -> None:
        """Has a file's dirty pages written. Until then, further writes through a mapping leave its times alone."""

    @abstractmethod
    def open_files_limit(self) -> int | None:
        """How many files and sockets this process may have open, or None for no limit."""

    def cache_folder(self, program: str = "hybridload") -> Path:
        """Returns the folder where a program keeps this user's caches. It need not exist."""
        import platformdirs

        return platformdirs.user_cache_path(program, appauthor=False)

    def data_folder(self, program: str) -> Path:
        """Returns the folder where a program keeps this user's data. It need not exist."""
        import platformdirs

        return platformdirs.user_data_path(program, appauthor=False)

    @abstractmethod
    def load_library(self, folder: Path, name: str) -> ctypes.CDLL:
        """Loads a shared library by its bare name, such as "ggml" for libggml.so."""

    # The terminal

    def prepare_terminal(self) -> None:
        """Sets up a command's standard output and error for any character, and its terminal for escape sequences."""

    def is_terminal(self, stream: IO[Any]) -> bool:
        """Whether a stream is a terminal."""
        return stream.isatty()

    @abstractmethod
    def has_input(self, stream: IO[Any], seconds: float) -> bool:
        """Waits so long for a stream to have data or to end, and says whether it did."""

    def command_to_join(self, pieces: Sequence[str], whole: str) -> str:
        """The shell command that joins some files into one. All names come quoted."""
        return f"cat {' '.join(pieces)} > {whole}"

    def time_format(self, form: str) -> str:
        """Respells a format of glibc's `strftime` for this system's."""
        return form

    # Processes

    def at_fork(
        self, *, before: Callable[[], None], after_in_parent: Callable[[], None], after_in_child: Callable[[], None]
    ) -> None:
        """Has these functions called around every fork of this process."""

    def lower_thread_priority(self) -> None:
        """Lets the calling thread give way to all others."""

    @abstractmethod
    def start_fork_server(self, module: str, preparation: object) -> ForkServer:
        """Runs one of our modules in a child process, out of the reach of Ctrl-C, and waits until it is prepared.

        The module calls `become_child`, and there receives `preparation`, answers None and calls `serve_processes`.
        Raises an OSError or an EOFError if it does not get so far.
        """

    @abstractmethod
    def become_child(self, stack_bytes: int, work: Callable[[Connection], None]) -> None:
        """Does the work of a fork server's process, with its connection to the parent and a stack of that size."""

    @abstractmethod
    def serve_processes(self, connection: Connection, work: Callable[[Connection], None]) -> None:
        """Has each of a fork server's new processes do `work`."""

    @abstractmethod
    def request_worker(self, process: Connection) -> Connection:
        """Returns a connection to a new worker of a process that is in `serve_workers`. Any thread may ask.

        If that process has ended, the connection reads as ended too.
        """

    @abstractmethod
    def serve_workers(self, connection: Connection, work: Callable[[Connection], None]) -> None:
        """Starts a worker that does `work` for each `request_worker`, until the connection closes.

        A worker is a fork where the system has those, and otherwise a thread, so it must copy what it changes.
        """

    @abstractmethod
    def is_connected(self, connection: Connection) -> bool:
        """Whether the process at a connection's other end still runs."""

    @abstractmethod
    def limit_memory_growth(self, size: int) -> None:
        """Lets this child process allocate only so many bytes more than it has used so far."""

    @abstractmethod
    def processor_time_limit(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        """Ends this child process if the block takes more processor time than that."""

    @abstractmethod
    def lead_group(self) -> None:
        """Takes this process out of the reach of Ctrl-C, and lets `end_group` end it with all that it starts."""

    @abstractmethod
    def end_group(self, leader: int) -> None:
        """Kills the process with that id and all that it has started, if it has called `lead_group`."""

    def call_in_child(self, function: Callable[[], Result], seconds: float) -> Result:
        """Calls a function in a new Python process, and returns its result or raises its error. All must be picklable.

        It raises ChildProcessError if the process dies, or has not answered in time.
        """
        import multiprocessing
        import signal

        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=self._answer, args=(function, theirs))
        with theirs:
            process.start()
        try:
            if not ours.poll(seconds):
                raise ChildProcessError(f"It did not end within {seconds:.0f} seconds.")
            result, failure = ours.recv()
        except (EOFError, BrokenPipeError):
            process.join()
            status = process.exitcode or 0
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise ChildProcessError(f"Its process died ({cause}).") from None
        finally:
            assert process.pid
            self.end_group(process.pid)
            with contextlib.suppress(PermissionError):  # Windows refuses for a process that is already ending
                process.kill()  # it may not have made its group yet
            process.join(_SECONDS_TO_DIE)  # a process that hangs in a driver cannot be killed
            ours.close()
        if failure:
            raise failure[0] from ChildProcessError(failure[1])
        return cast("Result", result)

    def _answer(self, function: Callable[[], object], connection: Connection) -> None:
        import traceback

        self.lead_group()
        threading.Thread(target=self._end_with_parent, daemon=True).start()
        try:
            answer: object = function(), None
        except Exception as error:
            answer = None, (error, traceback.format_exc())
        sys.stdout.flush()  # it is killed once it has answered
        connection.send(answer)

    def _end_with_parent(self) -> None:
        import multiprocessing

        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        self.end_group(os.getpid())
