"""macOS."""

import subprocess

from hybridload.system.posix import Posix


def _sysctl(name: str) -> str:
    try:
        return subprocess.run(["sysctl", "-n", name], capture_output=True, text=True, check=False).stdout.strip()
    except OSError:
        return ""


class MacOs(Posix):
    """macOS, on Apple's chips or on Intel's."""

    library_suffix = ".dylib"
    peak_memory_unit = 1

    def performance_cores(self) -> int:
        return int(_sysctl("hw.perflevel0.physicalcpu") or super().performance_cores())

    def cpu_name(self) -> str:
        return _sysctl("machdep.cpu.brand_string")
