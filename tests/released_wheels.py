"""The wheels that `make wheels` left in dist/, each where there is no compiler. `make test-wheels` runs this."""

import re
import shutil
import subprocess
import zipfile

import pytest
from support import ROOT, wine
from support.environments import CHAT, Environment

PYTHONS = ROOT / "build/pythons"
WHEEL_TAGS = {"3.10": "cp310-cp310", "3.11": "cp311-cp311", "3.12": "cp312-abi3", "3.14": "cp312-abi3"}
# From Python 3.12 on, shutil and platform make calls that Wine 8 lacks. Without these two, they take other ways.
FOR_WINE = "import sys, _winapi; vars(_winapi).pop('CopyFile2', None); sys.modules['_wmi'] = None"


def wheel_for(version, platform):
    (wheel,) = ROOT.glob(f"dist/*-{WHEEL_TAGS[version]}-*{platform}*.whl")
    return wheel


@pytest.mark.parametrize("version", WHEEL_TAGS)
def test_linux_chats_and_has_the_gpu_back_end(version, smol, tmp_path):
    environment = Environment(PYTHONS / "linux-64" / version / "bin/python", tmp_path)
    environment.run("pip", "install", "--only-binary=:all:", "--no-compile", wheel_for(version, "manylinux"))
    assert "Paris" in environment.run("hybridload", "chat", smol, *CHAT)
    environment.run("python", "-c", "import hybridload._cuda")
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("extension", ["_native", "_cuda"])
def test_glibc_2_17_has_every_symbol_but_pythons(extension, tmp_path):
    """As `ldd -r`, with that glibc's own loader. auditwheel overlooks a missing symbol that has no version."""
    with zipfile.ZipFile(wheel_for("3.12", "manylinux")) as wheel:
        library = wheel.extract(f"hybridload/{extension}.abi3.so", tmp_path)
    (glibc,) = ROOT.glob("build/manylinux/*/sysroot/lib64")
    command = [glibc / "ld-2.17.so", "--library-path", f"{glibc}:{ROOT}/build/manylinux/lib", library]
    settings = dict.fromkeys(("LD_TRACE_LOADED_OBJECTS", "LD_BIND_NOW", "LD_WARN"), "1")
    report = subprocess.run(command, env=settings, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    missing = set(re.findall(r"undefined symbol: (\w+)", report))
    assert "PyEval_SaveThread" in missing
    assert not {name for name in missing if not name.startswith(("Py", "_Py"))}
    assert "not found" not in report


@pytest.mark.parametrize("version", WHEEL_TAGS)
def test_windows_chats_under_wine(version, smol, tmp_path):
    python = PYTHONS / "win-64" / version
    (python / "Lib/sitecustomize.py").write_text(FOR_WINE)
    backports = ["tomli", "exceptiongroup"] if version == "3.10" else []  # pip downloads by its own Python's markers
    programs = wine.install(python, version, [wheel_for(version, "win_amd64"), *backports], "released")
    model = shutil.copytree(smol, tmp_path / "smol")  # without the Hub's links
    assert "Paris" in wine.run(programs / "hybridload.exe", "chat", f"Z:{model}", *CHAT)
    shutil.rmtree(tmp_path)
