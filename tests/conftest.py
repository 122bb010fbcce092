import functools
import gc
import itertools
import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, SMOL
from support.gpus import device, emulated_cards, emulator, gpu  # noqa: F401
from support.machines import machines  # noqa: F401

from hybridload import _native, system
from hybridload.backends.resources import RESOURCES
from hybridload.speculative import policy

collect_ignore = [] if sys.platform == "win32" else ["windows"]
CACHE_VARIABLES = ("XDG_CACHE_HOME", "LOCALAPPDATA")  # the second is Windows'

# One kernel rounds activations to BF16, which makes errors ten times as large, and so would loosen every bound.
# It runs only in cpu/test_default_kernels.py, and in the tests that go through all instruction sets.
if "avx512_bf16" in _native.instruction_sets():
    os.environ.setdefault("HYBRIDLOAD_ISA", "avx512_vnni")
# Which rows come from a copy would otherwise depend on the clock. memory/test_weight_copies.py has the default.
os.environ.setdefault("HYBRIDLOAD_COPIES", "wait")
# A run in the background starts with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# With torch and transformers imported, each full collection takes half a second.
gc.set_threshold(20_000)


def pytest_collection_finish():
    """Tiny models only lose by more of torch's threads. A run whose tests do not need torch never imports it."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    gc.freeze()  # so that the tests' own collections skip all that was imported


@pytest.fixture(autouse=True)
def _no_other_models(monkeypatch):
    """Keeps the models that other tests have left open from taking RAM out of this one's plans."""
    monkeypatch.setattr(RESOURCES, "_shares", [])


@pytest.fixture(scope="session", autouse=True)
def _passes_by_no_clock():
    """The lookup goes by a drafted token's usual cost, as a measured one would make the passes depend on the clock."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy.LookupPolicy, "record", lambda *_: None)
        yield


@pytest.fixture(autouse=True)
def _drafts_where_they_matter(request, monkeypatch):
    """The tests of replies verify guesses, as the default does. The others count bytes and passes, and verify none."""
    if request.path.parent.name not in ("generation", "server"):
        monkeypatch.setattr(policy, "LEAST_SPEED", math.inf)


@pytest.fixture(scope="session", autouse=True)
def _cache_folders(tmp_path_factory):
    """Moves the user's cache folder, also for fixtures that outlive a test. The Hub's downloads stay where they are."""
    os.environ.setdefault("HF_HOME", str(system.cache_folder("huggingface")))
    os.environ.update(dict.fromkeys(CACHE_VARIABLES, str(folder := tmp_path_factory.mktemp("caches"))))
    return (folder / str(number) for number in itertools.count())


@pytest.fixture(autouse=True)
def _empty_cache_folder(_cache_folders, monkeypatch):
    """Keeps what one test has cached from the next."""
    folder = next(_cache_folders)
    for variable in CACHE_VARIABLES:
        monkeypatch.setenv(variable, str(folder))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, seed=0, **config_fields)` is a `TinyModel`, built once."""
    import torch
    from support import tiny as tiny_models

    torch.set_num_threads(1)
    built = {}

    def get(family="llama", **changes):
        if (key := json.dumps([family, changes], sort_keys=True)) not in built:
            built[key] = tiny_models.build(family, tmp_path_factory.mktemp(family), **changes)
        return built[key]

    return get


@pytest.fixture(scope="session")
def tiny_vision(tmp_path_factory):
    """`tiny_vision(model_type, seed=0, **text_config_fields)` is a `TinyVisionModel`, built once."""
    from support.tiny_vision import build

    return functools.cache(lambda name, **changes: build(name, tmp_path_factory.mktemp(name), **changes))


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """`tiny_encoder(kind, pooling="mean")` is a `TinyEncoder`, built once."""
    from support.tiny_encoders import TinyEncoder

    return functools.cache(lambda kind, **more: TinyEncoder(kind, tmp_path_factory.mktemp(kind), **more))


@pytest.fixture(scope="module")
def _dictated(tiny):
    from support.serving import AGENT_TEMPLATE, Dictated, serving

    backend = Dictated(tiny(max_position_embeddings=2048).folder, parallel=2, template=AGENT_TEMPLATE)
    with serving(backend.model) as endpoint:
        yield backend, endpoint


@pytest.fixture
def dictated(_dictated):
    """A back end whose reply the test dictates, and its server."""
    _dictated[0].reset()
    return _dictated


@pytest.fixture(scope="session")
def smol():
    """The folder of a real model. A test that uses it is marked `hub`."""
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"]))
    except errors.LocalEntryNotFoundError as error:
        pytest.skip(f"the Hub cannot be reached: {error}")


@pytest.fixture(scope="session")
def llama_cpp_source():
    """llama.cpp's vocabulary files, templates and converter, from the source package that `make test` unpacks."""
    folder = Path(os.environ.get("LLAMA_CPP_SOURCE", ROOT / ".venv/llama-cpp-source/vendor/llama.cpp"))
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent; `make test` fetches it")
    return folder


@pytest.fixture(scope="session")
def python():
    """`python(*arguments, input="")` runs a new interpreter, and returns the finished process."""

    def run(*arguments, input="", **options):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, input=input, capture_output=True, text=True, timeout=300, **options)

    return run


@pytest.fixture(scope="session")
def cli(python):
    """`cli("inspect", path)` runs the `hybridload` command."""
    return lambda *arguments, **options: python("-m", "hybridload", *arguments, **options)
