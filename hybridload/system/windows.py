"""Windows 10 and later: the machine, its memory and the console. Files and processes have modules of their own."""

from __future__ import annotations

import _winapi
import contextlib
import ctypes
import errno
import io
import mmap
import msvcrt
import os
import re
import stat
import sys
import time
import winreg
from collections.abc import Sequence
from ctypes.wintypes import DWORD
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

assert sys.platform == "win32"

from hybridload.system import win32
from hybridload.system.operating_system import Advisable
from hybridload.system.windows_files import WindowsFiles
from hybridload.system.windows_processes import WindowsProcesses

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_ADVICE = {"WILLNEED": 3, "DONTNEED": 4}  # the numbers that csrc/system_windows.cpp takes
_CORES, _MOST_CORES = 0, 2048  # RelationProcessorCore
_ESCAPE_SEQUENCES = 5  # ENABLE_PROCESSED_OUTPUT and ENABLE_VIRTUAL_TERMINAL_PROCESSING
_STANDARD_OUTPUT = -11
_POLL_SECONDS = 0.01


def _allowed_cores() -> list[win32.Core]:
    """The cores that this process may run on, each with only the allowed ones of its `cpus`."""
    records = (win32.Core * _MOST_CORES)()
    win32.GetLogicalProcessorInformationEx(_CORES, records, size := DWORD(ctypes.sizeof(records)))
    cores = list(records[: size.value // ctypes.sizeof(win32.Core)])
    if not any(core.group for core in cores):  # with more than 64 CPUs, the mask would not say of which group it is
        win32.GetProcessAffinityMask(win32.THIS_PROCESS, allowed := ctypes.c_size_t(), ctypes.c_size_t())
        for core in cores:
            core.cpus &= allowed.value
    return [core for core in cores if core.cpus]


def _console_mode(handle: int) -> int | None:
    try:
        win32.GetConsoleMode(handle, mode := DWORD())
    except OSError:
        return None
    return mode.value


class _OutputPipe(io.FileIO):
    """A pipe that raises a BrokenPipeError once its reader has left, where Python would say "Invalid argument"."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None


class Windows(WindowsFiles, WindowsProcesses):
    """Windows, on which only the CPU runs models."""

    gpu_obstacle = "On Windows, the GPU needs WSL for now."

    # The machine

    def usable_cpus(self) -> float:
        return sum(int(core.cpus).bit_count() for core in _allowed_cores())

    def performance_cores(self) -> int:
        classes = [core.efficiency_class for core in _allowed_cores()]
        return classes.count(max(classes))

    def cpu_name(self) -> str:
        place = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, place) as key:
            return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
        return super().cpu_name()

    def available_memory(self) -> int:
        """As on Linux, our own mapped files count as available, and so does what we have reserved and not written.

        Windows counts the first as used while they are in our working set, and the second against the commit limit.
        """
        win32.GlobalMemoryStatusEx(status := win32.MemoryStatus(ctypes.sizeof(win32.MemoryStatus)))
        own = win32.memory_counters()
        written = own.private_resident or min(own.resident, own.committed)
        mapped, unwritten = own.resident - written, max(0, own.committed - written)
        return int(min(status.available_ram + mapped, status.available_commit + unwritten))

    def private_memory(self) -> int:
        return int(win32.memory_counters().private_resident)

    def has_nvidia_driver(self) -> bool:
        return Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32/nvcuda.dll").exists()

    # Memory

    def reserve(self, size: int) -> NDArray[np.uint8]:
        """All of it counts against the commit limit at once, which is the size of RAM and the page file."""
        from hybridload import _native

        return _native.reserve(size)

    def advise(self, mapping: Advisable, advice: str, start: int, size: int) -> None:
        skew = start % mmap.PAGESIZE
        if advice in _ADVICE:
            with contextlib.suppress(OSError, ValueError):
                mapping.madvise(_ADVICE[advice], start - skew, size + skew)

    # The terminal

    def prepare_terminal(self) -> None:
        if (old := sys.__stdout__) and old is sys.stdout and stat.S_ISFIFO(os.fstat(old.fileno()).st_mode):
            pipe = io.BufferedWriter(_OutputPipe(old.fileno(), "w", closefd=False))
            sys.stdout = io.TextIOWrapper(pipe, old.encoding, old.errors)
        for stream in (sys.stdout, sys.stderr):  # files and pipes would get a code page, such as cp1252
            if isinstance(stream, io.TextIOWrapper) and not os.environ.get("PYTHONIOENCODING"):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
        with contextlib.suppress(OSError):  # there may be no console
            access = win32.GENERIC_READ | win32.GENERIC_WRITE
            screen = win32.CreateFile("CONOUT$", access, win32.SHARE_ALL, None, win32.OPEN_EXISTING, 0, None)
            # prompt_toolkit and rich look for the console here, even when they write to standard error. `sys.stdout`
            # keeps its own handle.
            win32.SetStdHandle(_STANDARD_OUTPUT, screen)
            win32.SetConsoleMode(screen, (_console_mode(screen) or 0) | _ESCAPE_SEQUENCES)

    def is_terminal(self, stream: IO[Any]) -> bool:
        """`isatty` alone takes NUL for one."""
        return stream.isatty() and _console_mode(msvcrt.get_osfhandle(stream.fileno())) is not None

    def has_input(self, stream: IO[Any], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        with contextlib.suppress(OSError):  # it has ended, or is no pipe
            while not _winapi.PeekNamedPipe(msvcrt.get_osfhandle(stream.fileno()))[0]:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(_POLL_SECONDS)
        return True

    def command_to_join(self, pieces: Sequence[str], whole: str) -> str:
        return f"cmd /c copy /b {' + '.join(pieces)} {whole}"

    def time_format(self, form: str) -> str:
        return re.sub("%(%|-)", lambda found: "%#" if found[1] == "-" else found[0], form)
