"""Describes the Python that the extensions are built for: the running one, or the one installed at HYBRIDLOAD_PYTHON.

Of that other one only the headers are read, and on Windows the DLL is linked. So it may be for another system.
"""

import os
import platform
import re
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

STABLE_ABI = (3, 12)  # the oldest whose stable ABI nanobind can be linked for


@dataclass(frozen=True)
class TargetPython:
    prefix: Path
    headers: tuple[Path, ...]  # folders
    version: tuple[int, int]
    is_windows: bool
    is_running: bool

    @property
    def machine(self) -> str:
        return "x86_64" if self.is_windows else platform.machine()

    @property
    def platform_tag(self) -> str:
        """The platform, as in a wheel's name."""
        return "win_amd64" if self.is_windows else re.sub(r"\W", "_", sysconfig.get_platform())

    @property
    def has_stable_abi(self) -> bool:
        """Whether one build serves this Python and all later ones."""
        is_ordinary = sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
        return self.version >= STABLE_ABI and (is_ordinary or not self.is_running)

    @property
    def digits(self) -> str:
        """The oldest version that the build serves, such as 311."""
        return "{}{}".format(*(STABLE_ABI if self.has_stable_abi else self.version))

    @property
    def suffix(self) -> str:
        """The end of an extension's file name."""
        if self.has_stable_abi:
            return ".pyd" if self.is_windows else ".abi3.so"
        if self.is_running:
            return sysconfig.get_config_var("EXT_SUFFIX")
        if self.is_windows:
            return f".cp{self.digits}-win_amd64.pyd"
        return f".cpython-{self.digits}-{self.machine}-linux-gnu.so"

    @property
    def compiler_flags(self) -> list[str]:
        flags = [f"-isystem{folder}" for folder in self.headers]
        if self.has_stable_abi:
            flags.append("-DPy_LIMITED_API=0x{:02X}{:02X}0000".format(*STABLE_ABI))
        if self.is_windows:
            flags.append("-DMS_WIN64=")  # before 3.12, Python's headers define it for Microsoft's compiler alone
        return flags

    @property
    def libraries(self) -> list[str]:
        """What an extension is linked with. Only Windows wants Python's symbols found before they are loaded."""
        name = "python3.dll" if self.has_stable_abi else f"python{self.digits}.dll"
        return [str(self.prefix / name)] if self.is_windows else []


def find() -> TargetPython:
    if not (chosen := os.environ.get("HYBRIDLOAD_PYTHON")):
        headers = tuple({Path(sysconfig.get_path(name)): None for name in ("include", "platinclude")})
        return TargetPython(Path(sys.base_prefix), headers, sys.version_info[:2], sys.platform == "win32", True)
    prefix = Path(chosen)
    if not (header := next(prefix.glob("include/**/patchlevel.h"), None)):
        raise SystemExit(
            f"HYBRIDLOAD_PYTHON is {chosen}, which lacks Python's headers. Name the folder above include/."
        )
    major, minor = re.findall(r"#define PY_M(?:AJ|IN)OR_VERSION\s+(\d+)", header.read_text())
    return TargetPython(prefix, (header.parent,), (int(major), int(minor)), (prefix / "python3.dll").exists(), False)
