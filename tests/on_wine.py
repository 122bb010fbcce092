"""Installs the Windows wheel under Wine, and runs tests there. `make test-windows` runs this with pytest's arguments.

Meanwhile this process computes on Linux what the tests compare with, and builds the tiny models that
support/on_windows.py orders.
"""

import contextlib
import json
import shutil
import sys
import threading
import time

import numpy as np
from huggingface_hub import snapshot_download
from support import ROOT, SMOL, wine
from support.smol_results import real_results

import hybridload

FOLDER = ROOT / "build/windows"
FROM_LINUX = FOLDER / "from-linux"
FOR_TESTS = ("pytest", "openai", "anthropic", "jsonschema", "hypothesis", "safetensors")
SUBJECTS = (
    *("tests/windows", "tests/disk_cache", "tests/memory/test_disk_streaming.py"),
    *("tests/sources/test_hub.py", "tests/sources/test_stores.py", "tests/generation/test_constraint_limits.py"),
    *("tests/server/test_server_running.py", "tests/server/test_server_constraints.py"),
)


def prepare_smol():
    folder = snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"])
    results = real_results(shutil.copytree(folder, FROM_LINUX / "smol"), FROM_LINUX / "smol.gguf")
    (FROM_LINUX / "smol.json").write_text(json.dumps(results))


def fill_orders():
    from support import tiny

    while True:
        for order in FROM_LINUX.glob("*.order"):
            family, changes = json.loads(order.read_text())
            order.unlink()
            (unfinished := order.with_suffix(".unfinished")).mkdir()
            try:
                folder = tiny.build(family, unfinished, **changes).folder
                with contextlib.suppress(hybridload.HybridLoadError), hybridload.load(folder, device="cpu") as model:
                    np.save(unfinished / "logits.npy", model.logits(tiny.TOKEN_IDS))
            except Exception as error:  # its test then fails for the lack of files
                print(f"The model {family} was not built: {error!r}")
            unfinished.rename(order.with_suffix(""))
        time.sleep(0.05)


def run_tests(scripts, arguments):
    """The working folder is not the checkout, so the tests import the installed package."""
    threading.Thread(target=fill_orders, daemon=True).start()
    arguments = arguments if any(each.startswith("tests/") for each in arguments) else [*SUBJECTS, *arguments]
    arguments = [f"Z:{ROOT}/{each}" if each.startswith("tests/") else each for each in arguments]
    flags = ["-p", "support.on_windows", "-p", "no:cacheprovider", "-rfE", "-m", "not slow and not posix"]
    settings = {"HYBRIDLOAD_FROM_LINUX": f"Z:{FROM_LINUX}", "PYTHONPYCACHEPREFIX": r"C:\bytecode"}
    with wine.started(scripts / "pytest.exe", *flags, *arguments, settings=settings) as process:
        while output := process.stdout.read1():
            sys.stdout.buffer.write(output)
            sys.stdout.flush()
    return process.returncode


if __name__ == "__main__":
    (wheel,) = FOLDER.glob("dist/*.whl")
    pinned = ["--constraint", ROOT / "constraints.txt", f"{wheel}[serve,images]", *FOR_TESTS]
    installed = wine.install(FOLDER / "python", "3.11", pinned, "tests")
    shutil.rmtree(FROM_LINUX, ignore_errors=True)
    prepare_smol()
    sys.exit(run_tests(installed, sys.argv[1:]))
