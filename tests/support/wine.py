"""Runs Windows programs under Wine, with an empty home, in a network namespace that has only loopback."""

import os
import shutil
import subprocess
import sys

from support import ROOT

HOME, DOWNLOADS = ROOT / "build/windows/home", ROOT / "build/windows/downloads"
DRIVE = HOME / ".wine/drive_c"
_SETTINGS = {
    "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin",
    "HOME": str(HOME),
    "LANG": "C.UTF-8",
    "WINEDEBUG": "-all",
    # NumPy needs the C library that comes with Python. The others would open windows.
    "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winemenubuilder.exe,winedbg.exe=",
    "HF_HUB_DISABLE_SYMLINKS": "1",  # Wine 8 claims to have made one, where Windows would refuse
}
_IN_NAMESPACE = 'ip link set lo up && wine "$@"; status=$?; wineserver --kill; wineserver --wait; exit $status'
# Rust's standard library calls it, and Wine 8 lacks it.
_PROCESS_PRNG = """
#include <windows.h>
#include <ntsecapi.h>
__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE* data, SIZE_T size) { return RtlGenRandom(data, size); }
"""


def started(*command, settings=None, stderr=subprocess.STDOUT):
    """A running program, with pipes, since Python under Wine takes no files there. Only one may run at a time."""
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", _IN_NAMESPACE, "sh", *map(str, command)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
    return subprocess.Popen(isolated, cwd=HOME, env=_SETTINGS | (settings or {}), **pipes)


def run(*command):
    """Returns the output of a program, which must succeed."""
    with started(*command, stderr=subprocess.PIPE) as process:
        output, errors = (each.decode(errors="replace") for each in process.communicate())
    assert process.returncode == 0, output + errors
    return output


def _set_up():
    if not (library := DRIVE / "windows/system32/bcryptprimitives.dll").exists():
        HOME.mkdir(parents=True, exist_ok=True)
        compiler = ["x86_64-w64-mingw32-gcc-posix", "-shared", "-xc", "-", "-o", library]
        run("wineboot", "--init")
        subprocess.run(compiler, input=_PROCESS_PRNG, text=True, check=True)
    run("winecfg", "-v", "win10")


def install(python_folder, version, requirements, name):
    """Makes a new virtual environment of a Windows Python, and returns its folder of programs.

    `requirements` are pip's arguments. They are downloaded here, as Wine has no network.
    """
    _set_up()
    quietly, environment = ["--quiet", "--disable-pip-version-check"], DRIVE / name
    for_windows = ["--platform=win_amd64", f"--python-version={version}", "--only-binary=:all:", "--dest", DOWNLOADS]
    only_there = ["colorama"]  # pip goes by this system's markers, even with --platform
    subprocess.run(
        [sys.executable, "-m", "pip", "download", *quietly, *for_windows, *requirements, *only_there], check=True
    )
    shutil.rmtree(environment, ignore_errors=True)
    run(python_folder / "python.exe", "-m", "venv", f"C:\\{name}")
    offline = ["--no-compile", "--no-index", "--find-links", DOWNLOADS]
    run(environment / "Scripts/python.exe", "-m", "pip", "install", *quietly, *offline, *requirements)
    return environment / "Scripts"
