"""Models that other programs have downloaded: `ollama:NAME` and `hybridload list`."""

import contextlib
import hashlib
import json
import shutil
import sqlite3

import numpy as np
import pytest
from support.adapters import write_gguf_adapter
from support.converting import command, contents
from support.feeding import logits_of
from support.mock_hub import serving_hub
from support.ollama import placed, pull
from support.rewriting import edited_gguf
from support.sources import companion
from support.tiny import assert_close, edit_json, errors

import hybridload
from hybridload import HybridLoadError, system
from hybridload.sources import ollama

HELLO = [{"role": "user", "content": "Hello"}]
SHORT = {"max_new_tokens": 8, "ignore_eos": True}


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path / "AppData/Local"))
    for name in ("OLLAMA_MODELS", "LLAMA_CACHE", "XDG_CACHE_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(ollama, "SERVICE_STORE", tmp_path / "service")
    return tmp_path


def test_a_name_is_found_as_ollama_finds_it_and_the_store_is_only_read(tiny, home, monkeypatch):
    pull(home / ".ollama/models", model=tiny().gguf, license="Any.", projector="not read")
    pull(home / "service", "registry.ollama.ai/someone/Tiny/1b", model=tiny().gguf)
    pull(home / "service", "hf.co/org/repo/Q8_0", model=tiny().gguf)
    before = contents(home)
    assert_close(logits_of("ollama:tiny"), tiny().logits())
    for name in ("library/tiny:latest", "registry.ollama.ai/library/tiny", "someone/tiny:1B", "hf.co/org/repo:Q8_0"):
        with hybridload.open(f"ollama:{name}") as checkpoint:
            assert checkpoint["output.weight"].files[0].parent.name == "blobs"
    assert hybridload.load_tokenizer("ollama:tiny").encode("<|im_end|>") == [2]
    assert contents(home) == before
    with pytest.raises(FileNotFoundError, match=r"It has ollama:tiny:latest, .*`ollama pull tiny:2b`"):
        hybridload.load("ollama:tiny:2b")
    monkeypatch.setenv("OLLAMA_MODELS", str(home / "service"))
    with pytest.raises(FileNotFoundError, match="is not in Ollama's store"):
        hybridload.load("ollama:tiny")


def test_the_location_that_was_chosen_in_its_app_comes_first(tiny, home, monkeypatch):
    pull(home / "Modelle für Ollama", model=tiny().gguf)
    pull(home / "other", model="no model")
    monkeypatch.setenv("OLLAMA_MODELS", str(home / "other"))
    settings = placed(system.data_folder("Ollama") / "db.sqlite")
    with contextlib.closing(sqlite3.connect(settings, isolation_level=None)) as database:
        database.execute("CREATE TABLE settings AS SELECT 1 AS id, ? AS models", [str(home / "Modelle für Ollama")])
    assert ollama.find("ollama:tiny").weights.read_bytes() == tiny().gguf.read_bytes()
    settings.write_text("no database")
    assert ollama.find("ollama:tiny").weights.read_text() == "no model"


def test_a_folder_called_ollama_still_takes_a_selector(tiny, home, monkeypatch):
    shutil.copy(tiny().gguf, placed(home / "ollama/tiny-Q8_0.gguf"))
    monkeypatch.chdir(home)
    assert_close(logits_of("ollama:Q8_0"), tiny().logits())


def test_its_parameters_are_the_defaults(tiny, home, caplog):
    with hybridload.load(tiny().gguf) as plain:
        settings = {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "presence_penalty": 1.0, "seed": 3}
        sampled, greedy = plain.chat(HELLO, **settings, **SHORT), plain.chat(HELLO, temperature=0, **SHORT)
    parameters = {"temperature": 1.5, "presence_penalty": 1, "seed": 3, "num_predict": 8, "num_ctx": 100, "num_gpu": 9}
    pull(home / "service", model=tiny().gguf, params=parameters)
    with hybridload.load("ollama:tiny") as model:
        assert model.plan.context == 100
        assert model.chat(HELLO, ignore_eos=True).token_ids == sampled.token_ids != greedy.token_ids
        assert model.chat(HELLO, temperature=0, presence_penalty=0, **SHORT).token_ids == greedy.token_ids
    assert json.loads(command("inspect", "ollama:tiny", "--json").stdout)["plan"]["context"] == 100
    assert "WARNING" not in caplog.text

    parameters = {"temperature": 0, "stop": [greedy.text[2:]], "num_ctx": 10**6, "mirostat": 2, "top_p": 7, "seed": -1}
    pull(home / "service", model=tiny().gguf, params=parameters)
    with hybridload.load("ollama:tiny") as model:
        assert model.chat(HELLO, **SHORT).stop_reason == "stop"
        assert model.plan.context == tiny().reference.config.max_position_embeddings
    assert "sets mirostat, which hybridload does not apply" in caplog.text
    assert "left out: top_p=7" in caplog.text


def test_its_system_prompt_and_messages_open_each_chat(tiny, home):
    examples = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Arr"}]
    pirate, brief = ({"role": "system", "content": text} for text in ("Be a pirate.", "Be brief."))
    pull(home / "service", model=tiny().gguf, system=pirate["content"], messages=examples, template="{{ .Prompt }}")
    with hybridload.load("ollama:tiny") as model:
        for given, meant in ((HELLO, [pirate, *examples, *HELLO]), ([brief, *HELLO], [brief, *examples, *HELLO])):
            prompt, reply = model.tokenizer.encode_chat(meant), model.chat(given, temperature=0, **SHORT)
            assert reply.stats.prompt_tokens == len(prompt)
            assert reply.token_ids == model.generate(prompt, temperature=0, **SHORT).token_ids


def test_its_adapter_is_applied(tiny, home):
    with edited_gguf(tiny().gguf, home / "base.gguf") as base:
        lora = write_gguf_adapter(base, home / "adapter.gguf")
    pull(home / "service", model=tiny().gguf, adapter=lora)
    tuned = logits_of("ollama:tiny")
    assert np.array_equal(tuned, logits_of(tiny().gguf, lora=lora))
    assert np.median(errors(tuned, tiny().logits())) > 0.3
    with pytest.raises(HybridLoadError, match="would have 2 adapters"):
        hybridload.load("ollama:tiny", lora=lora)


def test_what_cannot_be_used_is_named(tiny, home, caplog):
    def refusal():
        with pytest.raises(HybridLoadError) as caught:
            hybridload.load("ollama:tiny")
        return str(caught.value)

    store = home / "service"
    pull(store)
    assert "has no weights on this machine" in refusal()
    pull(store, tensor="one of many")
    assert "tensor by tensor" in refusal()
    pull(store, model=tiny().gguf, messages=[1])
    assert "is no list of messages" in refusal()
    manifest = pull(store, model=tiny().gguf)
    shutil.rmtree(store / "blobs")
    assert "is missing, and ollama:tiny:latest needs it. Mend it with: ollama pull tiny:latest" in refusal()
    manifest.write_text(manifest.read_text().replace("sha256:", "../"))
    assert "which is no hash" in refusal()
    with edited_gguf(tiny().gguf, home / "bare.gguf") as bare:
        del bare.keys["tokenizer.chat_template"]
    pull(store, model=home / "bare.gguf", template="{{ .Prompt }}")
    hybridload.open("ollama:tiny").close()
    assert "has its chat template only in Go" in caplog.text


def listed():
    return {row["name"]: row for row in json.loads(command("list", "--json").stdout)}


def test_the_list_has_every_store_and_says_what_runs(tiny, home, monkeypatch):
    with serving_hub(home, monkeypatch) as hub:
        assert "There is no model" in command("list").stderr
        tiny().copy(hub.repo)
        shutil.copy(tiny().gguf, placed(home / "hub/org/quants/main/tiny-Q8_0.gguf"))
        tiny().copy(home / "hub/org/looked-at/main")
        for name in ("org/repo", "org/quants"):
            hybridload.open(name).close()
        command("inspect", "org/looked-at")
        hub.stop()

        pull(home / ".ollama/models", model=tiny().gguf)
        pull(home / ".ollama/models", "registry.ollama.ai/library/far/cloud")
        (home / ".lmstudio-home-pointer").write_text(f"{home / 'studio'}\n")
        placed(home / "studio/settings.json").write_text(json.dumps({"downloadsFolder": str(home / "disk")}))
        shutil.copy(tiny().gguf, in_studio := placed(home / "disk/maker/tiny-GGUF/tiny-F16.gguf"))
        companion(in_studio.with_name("mmproj-F16.gguf"), architecture="clip")
        edit_json((unknown := tiny().copy(home / ".lmstudio/models/maker/new")) / "config.json", model_type="invented")
        (cut := placed(home / ".cache/llama.cpp/org_repo_tiny.gguf")).write_bytes(tiny().gguf.read_bytes()[:-100])
        with edited_gguf(tiny().gguf, mute := home / ".cache/llama.cpp/models--a--b/snapshots/0a/b.gguf") as edited:
            edited.keys["tokenizer.ggml.pre"] = "invented"

        rows, text = listed(), command("list").stdout
        assert {name: (row["store"], row["runs"]) for name, row in rows.items()} == {
            "org/repo": ("Hub", True),
            "org/quants:Q8_0": ("Hub", True),
            "ollama:tiny:latest": ("Ollama", True),
            "ollama:far:cloud": ("Ollama", False),
            str(in_studio): ("LM Studio", True),
            str(unknown): ("LM Studio", False),
            str(cut): ("llama.cpp", False),
            str(mute): ("llama.cpp", False),
        }
        assert (rows[str(in_studio)]["family"], rows[str(in_studio)]["bytes"]) == ("llama", in_studio.stat().st_size)
        for reason in ("model_type 'invented'", "ends 100 bytes before", "pre-tokenizer 'invented'", "no weights"):
            assert reason in text
        for name in (name for name, row in rows.items() if row["runs"]):
            assert_close(logits_of(name), tiny().logits())


def link_to_blob(store, place, document):
    """As Ollama's newer layout keeps a name. Without a place, it only stores the blob. Returns its digest."""
    digest = hashlib.sha256(data := json.dumps(document).encode()).hexdigest()
    (store / f"blobs/sha256-{digest}").write_bytes(data)
    if place:
        placed(store / "manifests-v2" / place).symlink_to(f"../../../../blobs/sha256-{digest}")
    return f"sha256:{digest}"


def test_ollamas_newer_layout_comes_first_and_may_list_a_manifest_for_each_runner(tiny, home):
    store = home / ".ollama/models"
    newer, for_mlx = (json.loads(pull(store, **each).read_text()) for each in ({"model": tiny().gguf}, {"tensor": "x"}))
    pull(store, model=tiny(seed=1).gguf)
    link_to_blob(store, "ollama.com/library/tiny/latest", newer)
    by_runner = [
        {"digest": link_to_blob(store, None, for_mlx), "runner": "mlx", "format": "safetensors"},
        {"digest": "sha256:" + "7" * 64, "runner": "llamacpp", "format": "gguf"},  # not pulled
        {"digest": link_to_blob(store, None, newer), "runner": "ggml", "format": "gguf"},
    ]
    for tag, manifests in {"all": by_runner, "mlx": by_runner[:2], "none": by_runner[1:2]}.items():
        link_to_blob(store, f"ollama.com/someone/listed/{tag}", {"manifests": manifests})
    (store / "manifests-v2/ollama.com/someone/listed/gone").symlink_to("nowhere")
    for name in ("tiny", "ollama.com/library/tiny:latest", "someone/listed:all"):
        assert_close(logits_of(f"ollama:{name}"), tiny().logits())
    for tag, message in {"mlx": "for MLX", "none": "ollama pull someone/listed:none", "gone": "ollama pull"}.items():
        with pytest.raises(HybridLoadError, match=message):
            hybridload.load(f"ollama:someone/listed:{tag}")
    assert len(ollama.manifests()) == 5


def test_a_name_without_its_prefix_is_pointed_to_ollamas_model(tiny, home):
    pull(home / ".ollama/models", "registry.ollama.ai/library/tiny/135m", model=tiny().gguf)
    with pytest.raises(FileNotFoundError, match="give ollama:tiny:135m"):
        hybridload.load("tiny:135m")
