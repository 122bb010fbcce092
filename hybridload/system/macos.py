"""macOS."""

import re
import subprocess

from hybridload.system.posix import Posix

_SYSCTL, _VM_STAT = "/usr/sbin/sysctl", "/usr/bin/vm_stat"


def _output(*command: str) -> str:
    """Runs a program by its full path and without `close_fds`, so that Python spawns it.

    A fork would make all our memory copy-on-write, and `vm_stat` runs again and again while weights are copied.
    """
    try:
        return subprocess.run(command, capture_output=True, text=True, check=False, close_fds=False).stdout.strip()
    except OSError:
        return ""


def _sysctl(name: str) -> str:
    return _output(_SYSCTL, "-n", name)


class MacOs(Posix):
    """macOS, on Apple's chips or on Intel's."""

    knows_available_memory = True
    library_suffix = ".dylib"
    peak_memory_unit = 1

    def performance_cores(self) -> int:
        return int(_sysctl("hw.perflevel0.physicalcpu") or super().performance_cores())

    def cpu_name(self) -> str:
        return _sysctl("machdep.cpu.brand_string")

    def available_memory(self) -> int:
        """What is free, holds cached files, or may be purged. Other programs' pages could only be compressed."""
        report = _output(_VM_STAT)
        page = re.search(r"page size of (\d+) bytes", report)
        pages = re.findall(r"^(?:Pages free|Pages purgeable|File-backed pages): +(\d+)", report, re.MULTILINE)
        return int(page[1]) * sum(map(int, pages)) if page else super().available_memory()
