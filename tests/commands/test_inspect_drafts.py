"""`hybridload inspect --draft`"""

import json

import pytest
from support.assistant import build_assistant
from support.converting import command
from support.eagle_head import EagleHead
from support.mock_hub import serving_hub
from support.mtp import with_mtp
from support.rewriting import GgufContents

import hybridload

DEEP = {"num_hidden_layers": 8, "max_position_embeddings": 2048}


def report_of(path, *flags, ram="1G"):
    result = command("inspect", path, "--json", "--threads", 1, "--device", "cpu", "--ram", ram, *flags)
    return json.loads(result.stdout[result.stdout.index("{") :])


@pytest.mark.parametrize("kind", ["model", "eagle3", "assistant", "mtp"])
def test_the_plan_is_that_of_loading_and_no_weights_are_downloaded(tiny, tmp_path, monkeypatch, kind):
    with serving_hub(tmp_path, monkeypatch) as hub:
        target, draft, on_hub = tiny(**DEEP).folder, hub.repo, "org/repo"
        if kind == "model":
            tiny().copy(hub.repo)
        elif kind == "eagle3":
            hub.repo.rmdir()
            EagleHead.random().save(hub.repo)
        elif kind == "assistant":
            target = tiny("gemma4_e2b").folder
            build_assistant(tiny("gemma4_e2b"), hub.repo)
        else:
            folder = with_mtp(tiny, "glm4_moe", tmp_path / "hf")
            (whole,) = hybridload.convert(folder, tmp_path / "whole.gguf", threads=1)
            main, side = GgufContents(tiny("glm4_moe").gguf), GgufContents(whole)
            side.tensors = {name: each for name, each in side.tensors.items() if name not in main.tensors}
            main.write(hub.repo / "tiny-BF16.gguf")
            side.write(hub.repo / "mtp-tiny-BF16.gguf")
            target, draft, on_hub = "org/repo", "mtp", "mtp"
        report = report_of(target, "--draft", on_hub)
        assert report["problems"] == []
        assert set(hub.downloads) <= {"config.json"}
        (note,) = (each for each in report["notes"] if each.startswith("The draft fits in RAM."))
        assert ("its KV cache" in note) == (kind != "assistant")
        assert report["plan"]["ram"]["dense"] > report_of(target, "--draft", "none")["plan"]["ram"]["dense"]
        with hybridload.load(target, draft=draft, threads=1, device="cpu", ram="1G") as model:
            assert report["plan"] == model.plan.as_dict()


def test_a_draft_that_does_not_fit_is_a_problem(tiny):
    path, flags = tiny().gguf, ("--context", 256, "--parallel", 1)
    needed = sum(report_of(path, *flags)["plan"]["ram"].values())
    assert not report_of(path, *flags, ram=needed)["problems"]
    assert "ram" in report_of(path, *flags, "--draft", tiny(**DEEP).folder, ram=needed)["problems"][0]
    assert "no multi-token prediction layer" in report_of(path, "--draft", "mtp")["problems"][0]
