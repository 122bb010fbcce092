"""The parts of the Win32 API that Python does not offer, declared for ctypes. A call that fails raises an OSError."""

import ctypes
import sys
from ctypes import POINTER, c_size_t, c_uint64, c_void_p
from ctypes.wintypes import BOOL, BYTE, DWORD, HANDLE, INT, LPCWSTR, LPWSTR, UINT, WORD
from typing import Any

assert sys.platform == "win32"

_INVALID_HANDLE = HANDLE(-1).value
_LIBRARIES = {name: ctypes.WinDLL(name, use_last_error=True) for name in ("kernel32", "advapi32", "ntdll")}

GENERIC_READ, GENERIC_WRITE, DELETE = 0x80000000, 0x40000000, 0x10000
SHARE_NOTHING, SHARE_ALL_BUT_WRITING, SHARE_ALL = 0, 5, 7
CREATE_NEW, OPEN_EXISTING = 1, 3
OPEN_REPARSE_POINT = 0x200000
OWNER, DACL = 1, 4  # parts of a security descriptor
ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION, ERROR_ALREADY_EXISTS = 5, 32, 183


class MemoryStatus(ctypes.Structure):
    """MEMORYSTATUSEX."""

    _fields_ = (
        *(("length", DWORD), ("load", DWORD), ("total_ram", c_uint64), ("available_ram", c_uint64)),
        *(("commit_limit", c_uint64), ("available_commit", c_uint64), ("address_space", c_uint64 * 3)),
    )


class MemoryCounters(ctypes.Structure):
    """PROCESS_MEMORY_COUNTERS_EX2. Only a Windows that was updated after 2023 fills in `private_resident`."""

    _fields_ = (
        *(("length", DWORD), ("faults", DWORD), ("peak_resident", c_size_t), ("resident", c_size_t)),
        *(("pools", c_size_t * 4), ("committed", c_size_t), ("peak_committed", c_size_t), ("private", c_size_t)),
        *(("private_resident", c_size_t), ("shared_committed", c_uint64)),
    )


class Core(ctypes.Structure):
    """SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for a core. A higher efficiency class is a faster core."""

    _fields_ = (
        *(("relationship", DWORD), ("length", DWORD), ("flags", BYTE), ("efficiency_class", BYTE)),
        *(("reserved", BYTE * 20), ("groups", WORD), ("cpus", c_size_t), ("group", WORD), ("padding", WORD * 3)),
    )


class JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    _fields_ = (("times", c_uint64 * 2), ("flags", DWORD), ("other_limits", c_uint64 * 15))


class SecurityAttributes(ctypes.Structure):
    """SECURITY_ATTRIBUTES."""

    _fields_ = (("length", DWORD), ("descriptor", c_void_p), ("is_inherited", BOOL))


def _raise_last_error(result: Any, *_: Any) -> Any:
    if not result or result == _INVALID_HANDLE:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def _raise_result(result: Any, *_: Any) -> Any:
    if result:
        raise ctypes.WinError(result)


def _declare(library: str, name: str, result: Any, *arguments: Any, check: Any = _raise_last_error) -> Any:
    function = _LIBRARIES[library][name]
    function.restype, function.argtypes = result, arguments
    if check:
        function.errcheck = check
    return function


THIS_PROCESS, THIS_THREAD, THIS_TOKEN = HANDLE(-1), HANDLE(-2), HANDLE(-4)  # pseudo-handles

AssignProcessToJobObject = _declare("kernel32", "AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
CloseHandle = _declare("kernel32", "CloseHandle", BOOL, HANDLE)
CreateEvent = _declare("kernel32", "CreateEventW", HANDLE, c_void_p, BOOL, BOOL, LPCWSTR)
CreateFile = _declare("kernel32", "CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, c_void_p, DWORD, DWORD, HANDLE)
CreateJobObject = _declare("kernel32", "CreateJobObjectW", HANDLE, c_void_p, LPCWSTR)
GetConsoleMode = _declare("kernel32", "GetConsoleMode", BOOL, HANDLE, POINTER(DWORD))
GetLogicalProcessorInformationEx = _declare(
    "kernel32", "GetLogicalProcessorInformationEx", BOOL, INT, c_void_p, POINTER(DWORD)
)
GetProcessAffinityMask = _declare(
    "kernel32", "GetProcessAffinityMask", BOOL, HANDLE, POINTER(c_size_t), POINTER(c_size_t)
)
GetProcessMemoryInfo = _declare("kernel32", "K32GetProcessMemoryInfo", BOOL, HANDLE, POINTER(MemoryCounters), DWORD)
GetThreadTimes = _declare("kernel32", "GetThreadTimes", BOOL, HANDLE, *[POINTER(c_uint64)] * 4)
GlobalMemoryStatusEx = _declare("kernel32", "GlobalMemoryStatusEx", BOOL, POINTER(MemoryStatus))
LocalFree = _declare("kernel32", "LocalFree", c_void_p, c_void_p, check=None)
OpenThread = _declare("kernel32", "OpenThread", HANDLE, DWORD, BOOL, DWORD)
SetConsoleMode = _declare("kernel32", "SetConsoleMode", BOOL, HANDLE, DWORD)
SetErrorMode = _declare("kernel32", "SetErrorMode", UINT, UINT, check=None)
SetInformationJobObject = _declare("kernel32", "SetInformationJobObject", BOOL, HANDLE, INT, c_void_p, DWORD)
SetStdHandle = _declare("kernel32", "SetStdHandle", BOOL, INT, HANDLE)
SetThreadPriority = _declare("kernel32", "SetThreadPriority", BOOL, HANDLE, INT)

ConvertSidToString = _declare("advapi32", "ConvertSidToStringSidW", BOOL, c_void_p, POINTER(LPWSTR))
ConvertStringToSecurityDescriptor = _declare(
    "advapi32", "ConvertStringSecurityDescriptorToSecurityDescriptorW", BOOL, LPCWSTR, DWORD, c_void_p, c_void_p
)
GetNamedSecurityInfo = _declare(
    "advapi32", "GetNamedSecurityInfoW", DWORD, LPCWSTR, INT, DWORD, *[c_void_p] * 5, check=_raise_result
)
GetSecurityInfo = _declare(
    "advapi32", "GetSecurityInfo", DWORD, HANDLE, INT, DWORD, *[c_void_p] * 5, check=_raise_result
)
GetTokenInformation = _declare("advapi32", "GetTokenInformation", BOOL, HANDLE, INT, c_void_p, DWORD, POINTER(DWORD))


def are_long_paths_enabled() -> bool:
    """Whether both the registry and this program allow paths of more than 260 characters."""
    try:
        return bool(_declare("ntdll", "RtlAreLongPathsEnabled", BYTE, check=None)())
    except AttributeError:  # Wine lacks it
        return False


def memory_counters() -> MemoryCounters:
    """This process's use of memory."""
    GetProcessMemoryInfo(THIS_PROCESS, counters := MemoryCounters(), ctypes.sizeof(counters))
    return counters
