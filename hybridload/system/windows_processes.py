"""Child processes on Windows, which has no fork.

A fork server's new process is a new Python that repeats the preparation. One is always started ahead, so that a caller
seldom waits for that. Its workers are threads, which share its limits.
"""

from __future__ import annotations

import _winapi
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import TYPE_CHECKING, cast

from hybridload.system import win32
from hybridload.system.operating_system import ForkServer, System, start_python

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

assert sys.platform == "win32"

_WATCH_SECONDS = 0.02
_NO_CRASH_DIALOG = 3  # SEM_FAILCRITICALERRORS and SEM_NOGPFAULTERRORBOX
_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE = 9, 0x2000
_WATCH_THREAD = 0x100800  # SYNCHRONIZE and THREAD_QUERY_LIMITED_INFORMATION
_BELOW_NORMAL = -1

# A handle of the process at the other end of each connection that a fork server has made.
_PROCESSES: weakref.WeakKeyDictionary[Connection, int] = weakref.WeakKeyDictionary()
_SENDING = threading.Lock()  # a pipe takes one sender at a time


def _pipe_to(process: int) -> tuple[Connection, int]:
    """Makes a pipe, and gives one end to a process. Returns ours, and the number of the handle in that process."""
    from multiprocessing.connection import Pipe

    (ours, theirs), number = Pipe(), 0
    with theirs, contextlib.suppress(PermissionError):  # if it has ended, `ours` reads as ended too
        this, same = _winapi.GetCurrentProcess(), _winapi.DUPLICATE_SAME_ACCESS
        number = _winapi.DuplicateHandle(this, theirs.fileno(), process, 0, False, same)
    return cast("Connection", ours), number


def _connection(number: int) -> Connection:
    from multiprocessing.connection import PipeConnection

    return cast("Connection", PipeConnection(number))


def _start_prepared(module: str, preparation: object) -> Connection:
    # A virtual environment's python.exe only starts the real one, which is what must get our handles.
    python = getattr(sys, "_base_executable", sys.executable)
    process = start_python(python, module, stdin=subprocess.PIPE, creationflags=subprocess.DETACHED_PROCESS)
    handle = _winapi.OpenProcess(_winapi.PROCESS_DUP_HANDLE, False, process.pid)
    connection, number = _pipe_to(handle)
    _PROCESSES[connection] = handle
    weakref.finalize(connection, _winapi.CloseHandle, handle)
    threading.Thread(target=process.communicate, args=[b"%d" % number], name="hybridload-child", daemon=True).start()
    connection.send(preparation)
    connection.recv()
    return connection


class _SpareProcess:
    """A fork server that keeps one prepared process, and starts the next whenever that is taken."""

    is_alive = True

    def __init__(self, system: System, module: str, preparation: object) -> None:
        self._system, self._start = system, partial(_start_prepared, module, preparation)
        self._spare: Connection | None = self._start()
        self._turn = threading.Lock()  # held while a spare is being started

    def new_process(self) -> Connection:
        self._turn.acquire()
        spare, self._spare = self._spare, None
        threading.Thread(target=self._replace_spare, name="hybridload-spare", daemon=True).start()
        return spare if spare and self._system.is_connected(spare) else self._start()

    def _replace_spare(self) -> None:
        try:
            with contextlib.suppress(OSError, EOFError):  # the next caller tries again, and gets the error
                self._spare = self._start()
        finally:
            self._turn.release()


def _processor_seconds(thread: int) -> float:
    created, ended, kernel, user = (ctypes.c_uint64() for _ in range(4))
    win32.GetThreadTimes(thread, created, ended, kernel, user)
    return (kernel.value + user.value) / 1e7


def _is_past(thread: int, deadline: float) -> bool:
    has_died = _winapi.WaitForSingleObject(thread, 0) == _winapi.WAIT_OBJECT_0  # a stack overflow does that in Wine
    return has_died or _processor_seconds(thread) > deadline


class _Watchdog:
    """Ends this process once a thread has passed its limit of time, or all together that of memory.

    Windows has no timer for one thread's processor time. The work that is watched must release the GIL.
    """

    def __init__(self) -> None:
        self.most_memory, self.stack_bytes = sys.maxsize, 0
        self._deadlines: dict[int, float] = {}  # by the handles of threads, in their processor time
        self._changed = threading.Condition()
        threading.Thread(target=self._watch, daemon=True).start()

    def used_memory(self) -> int:
        """What this process has committed, apart from its threads' stacks, which Python commits in full."""
        return int(win32.memory_counters().committed) - threading.active_count() * self.stack_bytes

    def _watch(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._deadlines)
                is_late = any(_is_past(*each) for each in self._deadlines.items())
            if is_late or self.used_memory() > self.most_memory:
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(_WATCH_SECONDS)

    @contextlib.contextmanager
    def watching(self, seconds: float) -> Iterator[None]:
        thread = win32.OpenThread(_WATCH_THREAD, False, threading.get_native_id())
        with self._changed:
            self._deadlines[thread] = _processor_seconds(thread) + seconds
            self._changed.notify()
        try:
            yield
        finally:
            with self._changed:
                del self._deadlines[thread]
            win32.CloseHandle(thread)


_watchdog = cache(_Watchdog)


def _work_until_closed(work: Callable[[Connection], None], number: int) -> None:
    with _connection(number) as connection, contextlib.suppress(EOFError, ConnectionError):
        work(connection)


class WindowsProcesses(System):
    """The calls of `Windows` that concern threads and processes."""

    has_fork = False

    def lower_thread_priority(self) -> None:
        win32.SetThreadPriority(win32.THIS_THREAD, _BELOW_NORMAL)

    def start_fork_server(self, module: str, preparation: object) -> ForkServer:
        return _SpareProcess(self, module, preparation)

    def become_child(self, stack_bytes: int, work: Callable[[Connection], None]) -> None:
        win32.SetErrorMode(_NO_CRASH_DIALOG)
        _watchdog().stack_bytes = stack_bytes
        threading.stack_size(stack_bytes)  # the main thread's is fixed
        (thread := threading.Thread(target=_work_until_closed, args=(work, int(sys.stdin.read())))).start()
        thread.join()
        while workers := [each for each in threading.enumerate()[1:] if not each.daemon]:
            workers[0].join()

    def serve_processes(self, connection: Connection, work: Callable[[Connection], None]) -> None:
        work(connection)

    def request_worker(self, process: Connection) -> Connection:
        ours, number = _pipe_to(_PROCESSES[process])
        with _SENDING, contextlib.suppress(ConnectionError):
            process.send(number)
        return ours

    def serve_workers(self, connection: Connection, work: Callable[[Connection], None]) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                threading.Thread(target=_work_until_closed, args=(work, connection.recv())).start()

    def is_connected(self, connection: Connection) -> bool:
        try:
            _winapi.PeekNamedPipe(connection.fileno())
        except OSError:
            return False
        return True

    def limit_memory_growth(self, size: int) -> None:
        """It is checked within `processor_time_limit`."""
        _watchdog().most_memory = _watchdog().used_memory() + size

    def processor_time_limit(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        return _watchdog().watching(seconds)

    def lead_group(self) -> None:
        """The group is a job, which is killed as its only handle closes at the end of this process."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        win32.SetErrorMode(_NO_CRASH_DIALOG)
        job, limits = win32.CreateJobObject(None, None), win32.JobLimits(flags=_KILL_ON_JOB_CLOSE)
        win32.SetInformationJobObject(job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
        win32.AssignProcessToJobObject(job, win32.THIS_PROCESS)

    def end_group(self, leader: int) -> None:
        with contextlib.suppress(OSError):  # it has ended already
            os.kill(leader, signal.SIGTERM)
