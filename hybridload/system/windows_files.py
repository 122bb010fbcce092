"""Files on Windows: who may read them, who has them open, and which names they may have."""

import contextlib
import ctypes
import io
import msvcrt
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Iterator
from ctypes import byref, c_void_p
from ctypes.wintypes import DWORD, LPWSTR
from functools import cache, partial
from pathlib import Path
from typing import IO, BinaryIO

from hybridload.system import win32
from hybridload.system.operating_system import FolderLock, System

assert sys.platform == "win32"

_LONGEST_PATH = 247  # of a folder; a file's may have 259 characters
_EXTENDED = "\\\\?\\"
_DEVICE = re.compile(r"(CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(COM|LPT)[1-9¹²³]) *(\..*)?", re.IGNORECASE)
_FORBIDDEN = re.compile(r'[<>:"|?*\x00-\x1f]')
_EVERYONE = "S-1-1-0"
_FILE_OBJECT, _TOKEN_USER, _SDDL_VERSION = 1, 1, 1
# A virus scanner or the search indexer opens a new file for a moment, during which it cannot be replaced.
_PAUSES = (0.01, 0.04, 0.15, 0.3, 0.5, 1.0)


@contextlib.contextmanager
def _freed() -> Iterator[c_void_p]:
    """A pointer for a call to fill with memory of its own."""
    try:
        yield (pointer := c_void_p())
    finally:
        win32.LocalFree(pointer)


def _sid_text(sid: c_void_p | int | None) -> str:
    win32.ConvertSidToString(sid, text := LPWSTR())
    try:
        return str(text.value)
    finally:
        win32.LocalFree(text)


@cache
def _this_user() -> str:
    answer = (c_void_p * 32)()  # a pointer to the SID, which follows
    win32.GetTokenInformation(win32.THIS_TOKEN, _TOKEN_USER, answer, ctypes.sizeof(answer), DWORD())
    return _sid_text(answer[0])


def _open(
    path: Path, access: int, share: int, disposition: int, flags: int = 0, security: c_void_p | None = None
) -> int:
    """Returns a file descriptor."""
    attributes = win32.SecurityAttributes(ctypes.sizeof(win32.SecurityAttributes), security)
    try:
        handle = win32.CreateFile(str(path), access, share, byref(attributes), disposition, flags, None)
    except OSError as error:
        error.filename = str(path)
        raise
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def _create(path: Path, security: c_void_p) -> io.BufferedWriter:
    flags = win32.OPEN_REPARSE_POINT  # or else a link to nothing would be followed
    return os.fdopen(_open(path, win32.GENERIC_WRITE, win32.SHARE_ALL, win32.CREATE_NEW, flags, security), "wb")


def _patiently(attempt: Callable[[], object]) -> None:
    for pause in _PAUSES:
        with contextlib.suppress(PermissionError):
            attempt()
            return
        time.sleep(pause)
    attempt()


class _NamedLock:
    """An event that is named after a folder's identity, and exists while its one handle is open.

    A folder cannot be locked itself, and a lock file in it would keep its holder from deleting it.
    """

    def __init__(self, folder: Path) -> None:
        status = folder.stat()
        name = f"Global\\hybridload-{status.st_dev % 2**32}-{status.st_ino}"  # older Pythons give only 32 bits
        try:
            self._event = win32.CreateEvent(None, False, False, name)
        except PermissionError:
            raise BlockingIOError("another user holds the lock") from None
        if ctypes.get_last_error() == win32.ERROR_ALREADY_EXISTS:
            self.release()
            raise BlockingIOError("another process holds the lock")

    def release(self) -> None:
        win32.CloseHandle(self._event)


def _extended(path: Path) -> str:
    """A path in the form that has no limit on its length. Windows takes that literally, so it is normalized here."""
    full = os.path.abspath(path)  # noqa: PTH100 - it leaves links alone
    if full.startswith((_EXTENDED, "\\\\.\\")):
        return full
    return f"{_EXTENDED}UNC{full[1:]}" if full.startswith("\\\\") else _EXTENDED + full


class WindowsFiles(System):
    """The calls of `Windows` that concern files."""

    def long_path(self, path: Path, room: int = 100) -> Path:
        units = len(str(path.absolute()).encode("utf-16-le", "surrogatepass")) // 2
        return path if units + room <= _LONGEST_PATH or win32.are_long_paths_enabled() else Path(_extended(path))

    def naming_problem(self, path: Path) -> str | None:
        for name in path.parts[bool(path.anchor) :]:
            if found := _FORBIDDEN.search(name):
                return f"Windows allows no {found[0]!r} in a name"
            if _DEVICE.fullmatch(name):
                return f"Windows keeps the name {name} for a device"
            if name != ".." and name.endswith((" ", ".")):
                return "Windows allows no space or full stop at the end of a name"
        return None

    def is_in_use(self, path: Path) -> bool:
        def open_alone() -> None:
            os.close(_open(path, win32.DELETE, win32.SHARE_NOTHING, win32.OPEN_EXISTING, win32.OPEN_REPARSE_POINT))

        try:
            _patiently(open_alone)
        except OSError as error:
            return error.winerror == win32.ERROR_SHARING_VIOLATION
        return False

    def replace(self, source: Path, destination: Path) -> None:
        _patiently(partial(source.replace, destination))

    def delete(self, path: Path) -> None:
        _patiently(partial(path.unlink, missing_ok=True))

    def lock_folder(self, folder: Path) -> FolderLock:
        return _NamedLock(folder)

    def open_in_place(self, path: Path) -> BinaryIO:
        return path.open("wb")

    def create_like(self, path: Path, old: Path) -> io.BufferedWriter:
        with _freed() as security:
            win32.GetNamedSecurityInfo(str(old), _FILE_OBJECT, win32.DACL, None, None, None, None, byref(security))
            return _create(path, security)

    def create_private(self, path: Path) -> io.BufferedWriter:
        rules = f"O:{_this_user()}D:P(A;;FA;;;{_this_user()})"  # the owner has all rights, and none is inherited
        with _freed() as security:
            win32.ConvertStringToSecurityDescriptor(rules, _SDDL_VERSION, byref(security), None)
            return _create(path, security)

    def open_private(self, path: Path) -> io.BufferedReader:
        flags = win32.OPEN_REPARSE_POINT
        return os.fdopen(_open(path, win32.GENERIC_READ, win32.SHARE_ALL, win32.OPEN_EXISTING, flags), "rb")

    def is_own_file(self, stream: IO[bytes]) -> bool:
        """On FAT and exFAT, which have no owners, every file is everyone's."""
        handle, owner = msvcrt.get_osfhandle(stream.fileno()), c_void_p()
        with _freed() as security:
            win32.GetSecurityInfo(handle, _FILE_OBJECT, win32.OWNER, byref(owner), None, None, None, byref(security))
            is_own = not owner or _sid_text(owner) in (_this_user(), _EVERYONE)
        return is_own and stat.S_ISREG(os.fstat(stream.fileno()).st_mode)

    def read_once(self, path: Path, identity: object, offset: int, size: int) -> bytes:
        from hybridload import _native  # what os.stat calls the device and the inode differs by Python's version

        # Such an open file cannot be renamed, so the path stays its own.
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_BINARY | os.O_SEQUENTIAL), "rb") as stream:
            if not (status := _native.file_status(path)) or status[:2] != identity:
                raise OSError(f"{path} has been replaced")
            stream.seek(offset)
            return stream.read(size)

    def may_change_unnoticed(self, path: Path) -> bool:
        """A file may while any program has it open or mapped for writing."""
        try:
            os.close(_open(path, win32.GENERIC_READ, win32.SHARE_ALL_BUT_WRITING, win32.OPEN_EXISTING))
        except OSError:
            return True
        return False

    def open_files_limit(self) -> int | None:
        """What `select` can wait for. Nothing else limits sockets."""
        return 512

    def cache_folder(self, program: str = "hybridload") -> Path:
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData/Local", program)

    def data_folder(self, program: str) -> Path:
        return self.cache_folder(program)

    def load_library(self, folder: Path, name: str) -> ctypes.CDLL:
        return ctypes.CDLL(str(folder / f"{name}.dll"))
