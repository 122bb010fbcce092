"""macOS."""

import re
import subprocess

from hybridload.system.posix import Posix


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    except OSError:
        return ""


def _sysctl(name: str) -> str:
    return _output("/usr/sbin/sysctl", "-n", name)  # a service's PATH may lack that folder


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
        report = _output("vm_stat")
        page = re.search(r"page size of (\d+) bytes", report)
        pages = re.findall(r"^(?:Pages free|Pages purgeable|File-backed pages): +(\d+)", report, re.MULTILINE)
        return int(page[1]) * sum(map(int, pages)) if page else super().available_memory()
