"""A pytest plugin that runs the suite on a Windows without torch. tests/on_wine.py passes it with `-p`.

A test is skipped when it first calls a missing library, or makes a symbolic link, which Windows lets few users do.
The tiny models are built on Linux: a test leaves an order in a folder, and waits there for the model.
"""

import _winapi
import hashlib
import importlib.machinery
import json
import os
import shutil
import socket
import sys
import time
from functools import partial
from pathlib import Path

import pytest

MISSING = (
    *("torch", "transformers", "safetensors.torch", "peft", "compressed_tensors", "tiktoken", "llama_cpp"),
    *("hybridload._cuda_emulator", "pexpect", "pyte"),
)
FROM_LINUX = Path(os.environ["HYBRIDLOAD_FROM_LINUX"])
PATIENCE = 300  # seconds


class StandIn(type):
    """A class that stands for anything in a missing library. Until the tests begin, it can be used in any way."""

    have_tests_begun = False

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(cls, name, member := StandIn(cls.__name__, (), {}))
        return member

    def __call__(cls, *_, **__):
        if StandIn.have_tests_begun:
            pytest.skip(f"it needs {cls.__name__}")
        return cls

    def __iter__(cls):
        return iter(())


class StandInFinder:
    """Imports a missing library as a module of stand-ins."""

    def find_spec(self, name, *_):
        if any(name == each or name.startswith(f"{each}.") for each in MISSING):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = partial(getattr, StandIn(module.__name__, (), {}))
        module.set_num_threads = lambda _: None


class NoReference:
    def __getattr__(self, name):
        pytest.skip("it needs transformers' model")


def from_linux(family, **changes):
    """The folder in which Linux has put a tiny model, as "hf", and its own logits for it."""
    order = json.dumps([family, changes], sort_keys=True)
    if not (folder := FROM_LINUX / hashlib.sha256(order.encode()).hexdigest()[:16]).exists():
        folder.with_suffix(".part").write_text(order)
        folder.with_suffix(".part").replace(folder.with_suffix(".order"))
    deadline = time.monotonic() + PATIENCE
    while not folder.exists():
        assert time.monotonic() < deadline, "the model never came"
        time.sleep(0.05)
    return folder


def _build(family, root, **changes):
    from support.tiny import TinyModel

    folder = shutil.copytree(from_linux(family, **changes) / "hf", root / "hf")
    return TinyModel(Path(folder), NoReference())


def _refuse_link(target, link, *_, **__):
    if not str(link).endswith("current"):  # pytest's own, to its latest folder
        pytest.skip("it needs symbolic links")


def pytest_collection_modifyitems(config, items):
    from support import tiny

    tiny.build, StandIn.have_tests_begun = _build, True
    os.symlink = _refuse_link
    # Linux's size, as tests leave a server's log unread. Windows' 4 KiB would soon stop that server.
    _winapi.CreatePipe = lambda attributes, _, create=_winapi.CreatePipe: create(attributes, 2**16)


sys.meta_path.insert(0, StandInFinder())
for option in ("TCP_KEEPIDLE", "TCP_KEEPINTVL", "TCP_KEEPCNT"):  # Anthropic's client sets these, and Wine 8 refuses
    vars(socket).pop(option, None)
