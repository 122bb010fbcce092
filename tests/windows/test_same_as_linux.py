"""Windows computes what Linux does. tests/on_wine.py provides Linux's results."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT
from support.on_windows import FROM_LINUX, from_linux
from support.smol_results import QUESTION, real_results
from support.tiny import DISTINCT_FAMILIES, TOKEN_IDS

import hybridload


@pytest.fixture(scope="module")
def expected():
    return json.loads((FROM_LINUX / "smol.json").read_text())


@pytest.fixture(autouse=True)
def _default_kernels(monkeypatch):
    monkeypatch.delenv("HYBRIDLOAD_ISA", raising=False)


def test_it_is_the_installed_wheel_that_runs():
    assert Path(hybridload.__file__).is_relative_to(sys.prefix)
    assert not Path(hybridload.__file__).is_relative_to(ROOT)


def test_a_real_model_converts_to_the_same_bytes_and_chats_with_the_same_tokens(expected, tmp_path):
    assert real_results(FROM_LINUX / "smol", tmp_path / "smol.gguf") == expected
    assert "Paris" in expected["BF16, greedy"][0]


def test_the_installed_command_chats(expected):
    flags = ["-p", QUESTION, "--temperature", "0", "-n", "32"]
    command = [Path(sys.executable).with_name("hybridload.exe"), "chat", FROM_LINUX / "smol.gguf", *flags]
    result = subprocess.run(command, input="", capture_output=True, encoding="utf-8", check=True)
    assert result.stdout == expected["Q8_0, greedy"][0] + "\n"


@pytest.mark.parametrize("family", DISTINCT_FAMILIES)
def test_a_familys_logits(family):
    folder = from_linux(family)
    with hybridload.load(folder / "hf", device="cpu") as model:
        np.testing.assert_array_equal(model.logits(TOKEN_IDS), np.load(folder / "logits.npy"))
