"""`hybridload serve` with several models: their names and settings, their budget, and the Hub."""

import io
import re
import shutil
import sys

import pytest
from support.gpus import LARGE, vram_for
from support.mixed_clients import check_mixed_clients
from support.mock_hub import serving_hub
from support.serving import metrics_of, serve_command, wait_until
from support.tiny_vision import picture

import hybridload
from hybridload import HybridLoadError
from hybridload.cli.model_choices import ModelChoice, check_names, from_argument, from_file
from hybridload.cli.model_listings import Flags, listings_of, stored_listings
from hybridload.loading import shared_budget
from hybridload.loading.shared_budget import fit_together, memory_of
from hybridload.sources.repository import cache_only

MIB = 2**20
NO_FLAGS = Flags({}, {}, {})


@pytest.fixture
def hub(tmp_path, monkeypatch, tiny):
    monkeypatch.setenv("HOME", str(tmp_path))  # which has no other store
    for name in ("OLLAMA_MODELS", "LLAMA_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / name))
    with serving_hub(tmp_path, monkeypatch) as hub:
        tiny().copy(hub.repo)
        yield hub


@pytest.mark.posix
def test_models_take_turns_with_their_own_settings_and_find_their_conversations_again(tiny, hub, tmp_path):
    shutil.copy(tiny(seed=1).gguf, tmp_path / "other.gguf")
    (file := tmp_path / "models.toml").write_text('["qwen3.5"]\npath = "other.gguf"\ncontext = 200\nmax-new-tokens = 3')
    question = "Is it going to rain in the city today?"
    with serve_command("org/repo", "--models", file, "--ram=120M", "--context=1M", "--temperature=0", "-n5") as server:
        asked = []
        hub.verify_request = lambda *_: asked.append(1)
        assert {each.id: each.max_model_len for each in server.client.models.list()} == {"repo": 256, "qwen3.5": 200}
        answers = [server.chat(question, name) for name in ("org/repo", "qwen3.5", "repo", "qwen3.5")]
        assert metrics_of(server)["model_loads_total repo"] == 2
    assert not asked
    for first, again, model, length in [(*answers[::2], tiny(), 5), (*answers[1::2], tiny(seed=1), 3)]:
        with hybridload.load(model.folder, threads=1) as alone:
            text = alone.chat([{"role": "user", "content": question}], max_new_tokens=length).text
        assert first.choices[0].message.content == again.choices[0].message.content == text
        assert (first.timings["cache_n"], again.timings["cache_n"]) == (0, again.usage.prompt_tokens - 1)


def test_one_model_is_unloaded_when_idle_and_comes_back_under_any_name(tiny):
    with serve_command(tiny().gguf, "--idle=0") as server:
        wait_until(lambda: metrics_of(server)["model_loaded model"] == 0)
        assert server.chat("Hello", "whatever", max_tokens=1).model == "model"


def test_pull_downloads_what_load_would_and_serve_alone_offers_it(tiny, hub, cli, tmp_path):
    with pytest.raises(HybridLoadError, match="no model on this machine"):
        stored_listings(NO_FLAGS)
    with cache_only(), pytest.raises(HybridLoadError, match="hybridload pull org/repo"):
        hybridload.load("org/repo")
    assert not hub.downloads
    pulled = cli("pull", "org/repo")
    assert (pulled.returncode, pulled.stdout.count("model.safetensors")) == (0, 1)
    hub.downloads.clear()
    hybridload.load("org/repo").close()
    assert not hub.downloads
    for publisher in ("one", "two", "broken"):
        (folder := tmp_path / ".lmstudio/models" / publisher / "repo").mkdir(parents=True)
        (folder / "tiny.gguf").write_bytes(tiny().gguf.read_bytes()[: -9 if publisher == "broken" else None])
    hub.stop()
    with cache_only():
        listings, _ = stored_listings(NO_FLAGS)
        listings[0].load().close()
    assert [each.name for each in listings] == ["org/repo", "tiny", "tiny-2"]


def test_a_vision_tower_is_pulled_too_as_no_request_may_download_it(tiny_vision, hub):
    model = tiny_vision("idefics3")
    shutil.copy(model.gguf, hub.repo / "a-Q8_0.gguf")
    shutil.copy(model.mmproj, hub.repo / "mmproj-a-F16.gguf")
    (listing,), _ = listings_of([from_argument("org/repo:Q8_0")], NO_FLAGS)
    assert hub.downloads == ["a-Q8_0.gguf", "mmproj-a-F16.gguf"]
    hub.stop()
    with cache_only(), hybridload.Model(listing.load()) as loaded:
        question = [{"role": "user", "content": [{"type": "image", "image": picture()}]}]
        assert loaded.chat(question, max_new_tokens=1).stats.prompt_tokens > 20


def test_a_small_model_takes_a_small_part_of_the_budget(tiny):
    folder = str(tiny(max_position_embeddings=2**20).folder)
    listings, budget = listings_of([from_argument(folder, name) for name in "ab"], Flags({"ram": "1G"}, {}, {}))
    assert budget == {"cpu": 1024 * MIB}
    assert fit_together([each.memory for each in listings], budget)
    with listings[0].load() as first, listings[1].load() as second, hybridload.load(folder, ram="1G") as alone:
        assert memory_of(first.plan) == memory_of(second.plan) == listings[0].memory
        assert first.plan.context == listings[0].context == 32768
        assert alone.plan.ram.total > budget["cpu"] / 2


def test_a_lone_models_own_limit_lies_within_the_servers(tiny):
    choice = ModelChoice("a", str(tiny(max_position_embeddings=2**20).folder), loading={"ram": "1G"})
    (listing,), _ = listings_of([choice], Flags({"ram": "150M"}, {}, {}))
    with listing.load() as model:
        assert model.plan.ram.total <= 150 * MIB


def test_experts_leave_room_on_the_gpu_for_a_small_model(tiny, emulator, monkeypatch):
    monkeypatch.setattr(shared_budget, "_FOR_SMALL_MODELS", 0.5)
    large = tiny("qwen3_moe", **LARGE, num_experts=64).folder
    choices = [from_argument(str(large), "large"), from_argument(str(tiny(num_hidden_layers=1).folder), "small")]
    flags = {"vram": vram_for(large, experts=0.9), "threads": 1}
    listings, budget = listings_of(choices, Flags(flags, {}, {}))
    assert budget["cuda:0"] == flags["vram"]
    with listings[0].load() as first, listings[1].load() as second:
        assert [memory_of(each.plan) for each in (first, second)] == [each.memory for each in listings]
        assert (first.plan.gpu_layers, second.plan.gpu_layers) == (4, 1)
        assert 0 < emulator.allocated <= flags["vram"]
    assert fit_together([each.memory for each in listings], budget)


def test_a_model_that_cannot_run_stops_the_start_and_is_named(tiny):
    choices = [from_argument(str(tiny().gguf)), from_argument("absent.gguf")]
    with pytest.raises(HybridLoadError, match=r"^absent: absent\.gguf does not exist"):
        listings_of(choices, NO_FLAGS)
    with pytest.raises(HybridLoadError, match=r"^model: This model needs at least"):
        listings_of(choices, Flags({"ram": "10M"}, {}, {}))
    fallback = ModelChoice("b", str(tiny().gguf), loading={"backend": "llama.cpp"})
    with pytest.raises(HybridLoadError, match=r"^b: .* cannot honour ram"):
        listings_of([choices[0], fallback], Flags({"ram": "1G"}, {}, {}))
    with pytest.raises(HybridLoadError, match="would both be called 'model'"):
        check_names([from_argument("a/model.gguf"), from_argument("b/model")])


def test_a_files_paths_are_seen_from_its_folder(tmp_path):
    (tmp_path / "models").mkdir()
    (file := tmp_path / "models.toml").write_text(
        "[a]\npath = 'models:Q4_K_M'\ndraft = 'none'\ncontext = '8k'\ncache_dir = 'cache'\nstop = 'END'\n"
        "[a.template_args]\nenable_thinking = false\n[b]\npath = 'org/repo'\noverlay = {'lm_head.*' = 'models'}",
        encoding="utf-8-sig",
    )
    first, second = from_file(file)
    assert (first.path, second.path) == (f"{tmp_path}/models:Q4_K_M", "org/repo")
    assert first.loading == {"draft": "none", "context": 8192, "cache_dir": str(tmp_path / "cache")}
    assert (first.sampling, first.template_args) == ({"stop": ["END"]}, {"enable_thinking": False})
    assert second.loading == {"overlay": {"lm_head.*": str(tmp_path / "models")}}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("# nothing", "has no model"),
        ("[a]\npath = model.gguf", "is not valid TOML: Invalid value (at line 2"),
        ('[a]\npath = "C:\\models\\a.gguf"', "single quotes"),
        ("context = 8", "at 'context': This should be a model's table"),
        ("[[models]]\npath = 'x'", "at 'models': This should be a model's table"),
        ("[qwen3.5]\npath = 'x'", 'needs quotes: ["qwen3.5"]'),
        ("[a]\ncontext = 8", "needs a name and a path"),
        ("[a]\npath = 'x'\ntemprature = 1", "Did you mean temperature"),
        ("[a]\npath = 'x'\ntemperature = '0,7'", "temperature='0,7' should be a number"),
        ("[a]\npath = 'x'\nignore_eos = 'false'", "ignore_eos='false' should be"),
        ("[a]\npath = 'x'\ncontext = 'long'", "not a number of tokens"),
        ("[a]\npath = 'x'\nram = 16", "ram='16' has no unit"),
        ("[a]\npath = 'x'\ntop_k = 1\ntop-k = 2", "top_k is given twice"),
    ],
)
def test_a_mistake_in_the_file_is_explained(tmp_path, text, problem):
    (file := tmp_path / "models.toml").write_text(text)
    with pytest.raises(HybridLoadError, match=f"^{re.escape(str(file))}.*{re.escape(problem)}"):
        list(from_file(file))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_twenty_clients_of_four_kinds_of_model(tiny, tiny_vision, tiny_encoder, tmp_path):
    models = {"chat": tiny(), "vision": tiny_vision("idefics3")}
    models |= {"embedder": tiny_encoder("bert"), "reranker": tiny_encoder("bert_reranker")}
    for seed, data in enumerate(pngs := [io.BytesIO(), io.BytesIO()]):
        picture(seed=seed).save(data, "PNG")
    paths, pngs = {name: each.folder for name, each in models.items()}, [each.getvalue() for each in pngs]
    check_mixed_clients(paths, pngs, tmp_path, rounds=2, each_round=1, threads=2, growth=4 * MIB)
