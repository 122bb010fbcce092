"""Hub ids, through the real client library, against a Hub of our own on loopback."""

import gc
import os
import shutil

import pytest
from safetensors.torch import load_file, save_file
from support.converting import command
from support.feeding import logits_of
from support.mock_hub import serving_hub
from support.rewriting import GgufContents, edited_gguf
from support.sources import companion, requantized, used
from support.tiny import assert_close, edit_json

import hybridload
from hybridload import HybridLoadError
from hybridload.checkpoint.scan import scan
from hybridload.options import SourceOptions

SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as server:
        yield server


def weights_among(names):
    return [name for name in names if name.endswith((".safetensors", ".gguf", ".bin"))]


def test_only_the_chosen_quant_is_downloaded_and_it_then_works_offline(tiny, hub, cli):
    requantized(tiny().gguf, hub.repo / "tiny-Q4_0.gguf", "Q4_0")
    GgufContents(tiny().gguf).write(hub.repo / "BF16/tiny-BF16.gguf", split_max_tensors=12)
    companion(hub.repo / "mmproj-BF16.gguf", architecture="clip")

    with pytest.raises(HybridLoadError, match=r"(?s)select='Q4_0'.*or as org/repo:BF16"):
        hybridload.load("org/repo")
    assert hub.downloads == []

    assert_close(logits_of("org/repo:BF16"), tiny().logits())
    assert hub.downloads == [f"BF16/tiny-BF16-0000{number}-of-00002.gguf" for number in (1, 2)]
    assert cli("chat", "org/repo:BF16", "-p", "Hi", "-n", "1", env=os.environ | {"HF_HUB_OFFLINE": "1"}).returncode == 0
    hub.stop()
    assert_close(logits_of("org/repo:BF16"), tiny().logits())
    for absent in ("org/other", "org/repo:Q4_0"):
        with pytest.raises(RuntimeError, match="could not be fetched from the Hub"):
            hybridload.load(absent)


def test_one_copy_of_the_safetensors_is_downloaded(tiny, hub):
    tiny().save(hub.repo, max_shard_size="200KB")
    for name in ("consolidated.safetensors", "pytorch_model.bin", "onnx/model.safetensors"):
        (hub.repo / name).parent.mkdir(exist_ok=True)
        (hub.repo / name).write_bytes(b"another copy")
    assert_close(logits_of("org/repo"), tiny().logits())
    assert weights_among(hub.downloads) == SHARDS


def test_a_config_by_hub_id_fetches_no_weights_and_works_offline(tiny, hub):
    tiny().copy(hub.repo)
    assert_close(logits_of(tiny().gguf, config="org/repo"), tiny().logits())
    assert {"config.json", "tokenizer.json"} <= set(hub.downloads)
    assert weights_among(hub.downloads) == []
    hub.stop()
    assert hybridload.load_tokenizer("org/repo").encode("<|im_end|>") == [2]


def test_further_templates_and_a_substitute_for_the_tokenizer_are_fetched(tiny, hub):
    (tiny().copy(hub.repo) / "tokenizer.json").rename(hub.repo / "tekken.json")
    for folder in ("additional_chat_templates", "onnx/additional_chat_templates"):
        (hub.repo / folder).mkdir(parents=True)
        (hub.repo / folder / "tool_use.jinja").write_text("{{ tools }}")
    hybridload.open("org/repo").close()
    assert {"tekken.json", "additional_chat_templates/tool_use.jinja"} <= set(hub.downloads)
    assert not any(name.startswith("onnx") for name in hub.downloads)


def test_selectors_skip_side_files_and_an_absent_quant_lists_those_that_exist(tiny, hub):
    shutil.copy(tiny().gguf, hub.repo / "tiny-MXFP4.gguf")
    for name in ("mmproj-F16", "mtp-tiny-MXFP4", "dflash-tiny-MXFP4", "eagle3-tiny-Q8_0"):
        companion(hub.repo / f"{name}.gguf", architecture="clip")
    for quant in ("F16", "Q8_0"):
        with pytest.raises(FileNotFoundError, match=f"nothing that matches '{quant}'") as caught:
            hybridload.open(f"org/repo:{quant}")
        assert caught.value.candidates == ["MXFP4"]
    assert used("org/repo") == used("org/repo:MXFP4") == hub.downloads == ["tiny-MXFP4.gguf"]


def packed(folder, ending, **settings):
    """Names the tensors as a scheme that we cannot run does."""
    for path in folder.glob("*.safetensors"):
        save_file({name.replace("_proj.weight", f"_proj.{ending}"): t for name, t in load_file(path).items()}, path)
    for path in folder.glob("*.index.json"):
        path.write_text(path.read_text().replace("_proj.weight", f"_proj.{ending}"))
    edit_json(folder / "config.json", quantization_config=settings)


@pytest.mark.parametrize("shard_size", ["200KB", "1GB"])
@pytest.mark.parametrize(
    ("ending", "method", "scheme"),
    [
        ("qweight", "exl2", "EXL2"),
        ("weight_packed", "compressed-tensors", "compressed-tensors"),
        ("pre_quant_scale", "modelopt", "ModelOpt"),
    ],
)
def test_a_scheme_is_refused_by_its_tensors_names_before_the_download(tiny, hub, shard_size, ending, method, scheme):
    packed(tiny().save(hub.repo, max_shard_size=shard_size), ending, quant_method=method)
    for options in ({}, {"config": tiny().folder}, {"overrides": {"rope_theta": 500.0}}):
        with pytest.raises(HybridLoadError, match=f"quantized with {scheme}"):
            hybridload.load("org/repo", **options)
    with pytest.raises(HybridLoadError, match=f"quantized with {scheme}"):
        hybridload.load(tiny().gguf, overlay={"lm_head.*": "org/repo"})
    assert weights_among(hub.downloads) == []


@pytest.mark.parametrize(
    "settings", [{"format": "int-quantized"}, {"config_groups": {"a": {"weights": {"type": "int"}}}}]
)
def test_integer_weights_are_refused_before_the_download(tiny, hub, settings):
    packed(tiny().copy(hub.repo), "weight_scale", quant_method="compressed-tensors", **settings)
    with pytest.raises(HybridLoadError, match="W8A8"):
        hybridload.load("org/repo")
    assert weights_among(hub.downloads) == []


@pytest.mark.parametrize("shard_size", ["200KB", "1GB"])
@pytest.mark.parametrize(
    "leftover", [{"quant_method": "bitsandbytes"}, {"quant_method": "compressed-tensors", "format": "int-quantized"}]
)
def test_a_leftover_quantization_config_refuses_nothing(tiny, hub, shard_size, leftover):
    edit_json(tiny().save(hub.repo, max_shard_size=shard_size) / "config.json", quantization_config=leftover)
    assert_close(logits_of("org/repo"), tiny().logits())


@pytest.mark.parametrize(
    ("fields", "fact"),
    [
        ({"model_type": "invented"}, "model_type 'invented'"),
        ({"rope_parameters": {"rope_type": "invented"}}, "invented"),
        ({"num_hidden_layers": 5000}, "num_hidden_layers"),
        (None, "has no config.json"),
    ],
)
def test_a_config_that_cannot_run_is_refused_before_the_download(tiny, hub, fields, fact):
    config = tiny().copy(hub.repo) / "config.json"
    edit_json(config, **fields) if fields else config.unlink()
    with pytest.raises(HybridLoadError, match=fact):
        hybridload.load("org/repo")
    assert weights_among(hub.downloads) == []
    assert_close(logits_of("org/repo", config=tiny().folder), tiny().logits())


@pytest.mark.parametrize("obeys_ranges", [True, False])
def test_an_unknown_architecture_is_refused_before_the_download(tiny, hub, obeys_ranges):
    hub.obeys_ranges = obeys_ranges
    with edited_gguf(tiny().gguf, hub.repo.with_name("other") / "model.gguf") as contents:
        contents.keys["general.architecture"] = "invented"
    with pytest.raises(HybridLoadError, match="architecture 'invented'"):
        hybridload.load("org/repo", revision="other")
    assert hub.downloads == []


def test_a_variant_that_only_a_ggufs_keys_show_is_refused_before_the_download(tiny, hub):
    with edited_gguf(tiny("lfm2").gguf, hub.repo / "model.gguf") as contents:
        contents.keys["lfm2.attention.sliding_window"] = 8
    with pytest.raises(HybridLoadError, match=r"model\.gguf sets attention\.sliding_window = 8"):
        hybridload.load("org/repo")
    assert hub.downloads == []
    assert_close(logits_of("org/repo", config=tiny("lfm2").folder), tiny("lfm2").logits())


def test_a_set_that_lacks_a_part_is_refused_before_the_download(tiny, hub):
    (tiny().save(hub.repo, max_shard_size="200KB") / SHARDS[1]).unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks {SHARDS[1]}"):
        hybridload.load("org/repo")
    assert weights_among(hub.downloads) == []


@pytest.mark.parametrize("after", ["model.safetensors.index.json", SHARDS[0]])
def test_a_commit_during_the_download_changes_nothing_now_or_offline(tiny, hub, after):
    tiny().save(hub.repo, max_shard_size="200KB")
    hub.after_download[after] = lambda: tiny(seed=1).save(hub.repo, max_shard_size="200KB")
    assert_close(logits_of("org/repo"), tiny().logits())
    assert not hub.after_download
    hub.stop()
    assert_close(logits_of("org/repo"), tiny().logits())


@pytest.mark.parametrize("status", [401, 403, 404, 429, 500])
def test_a_cached_model_works_when_the_hub_refuses(tiny, hub, status):
    tiny().copy(hub.repo)
    hybridload.open("org/repo").close()
    hub.refusals[""] = status
    assert_close(logits_of("org/repo"), tiny().logits())


def test_an_update_takes_over_only_once_it_is_whole(tiny, hub, caplog):
    tiny().save(hub.repo, max_shard_size="200KB")
    hybridload.open("org/repo").close()
    tiny(seed=1).save(hub.repo, max_shard_size="200KB")
    hub.refusals[SHARDS[1]] = 403  # a gated repository lists its files to anyone
    assert_close(logits_of("org/repo"), tiny().logits())
    assert "using the cached files of org/repo" in caplog.text
    hub.refusals.clear()
    assert_close(logits_of("org/repo"), tiny(seed=1).logits())
    hub.stop()
    assert_close(logits_of("org/repo"), tiny(seed=1).logits())


def test_another_commit_in_the_cache_is_offered_and_not_taken(tiny, hub):
    tiny().copy(hub.repo)
    tiny(seed=1).copy(hub.repo.with_name("other"))
    hybridload.open("org/repo", revision="other").close()
    hub.stop()
    with pytest.raises(RuntimeError, match=r"pass revision='\w{40}'") as caught:
        hybridload.load("org/repo")
    assert_close(logits_of("org/repo", revision=str(caught.value).split("'")[-2]), tiny(seed=1).logits())


def test_an_absent_repository_is_explained(hub):
    with pytest.raises(FileNotFoundError, match="org/absent is not a file or folder here, and the Hub does not offer"):
        hybridload.load("org/absent")


def test_garbage_is_collected_during_a_download(tiny, hub):
    shutil.copy(tiny().gguf, hub.repo)
    collecting = []
    hub.after_download["model.gguf"] = lambda: collecting.append(gc.isenabled())
    hybridload.load("org/repo").close()
    assert collecting == [True]


@pytest.mark.posix
def test_the_deep_check_compares_the_hubs_hash(tiny, hub, tmp_path):
    shutil.copy(tiny().gguf, hub.repo)
    assert command("inspect", "org/repo", "--deep").exit_code == 0
    with next((tmp_path / "home").rglob("model.gguf")).open("r+b") as cached:
        cached.seek(-1000, os.SEEK_END)
        cached.write(b"\1\1")
    assert "does not have the SHA-256 that the Hub gave" in command("inspect", "org/repo", "--deep").stdout


def test_what_alters_the_weights_beside_it_is_noticed_in_a_repository_too(tiny, hub, caplog):
    (tiny().copy(hub.repo) / "adapter_config.json").write_text("{}")
    (hub.repo / "hadamard_packing.json").write_text("{}")
    with pytest.raises(HybridLoadError, match="Hadamard"):
        hybridload.load("org/repo")
    assert weights_among(hub.downloads) == []
    hybridload.open("org/repo").close()
    assert "adapter_config.json belongs to an adapter" in caplog.text
    with pytest.raises(HybridLoadError, match="Hadamard"):
        hybridload.load("org/repo")


@pytest.mark.parametrize(("ending", "status"), [("org/repo", 429), ("model.gguf", 429), ("model.gguf", 503)])
def test_a_passing_failure_of_the_listing_or_of_a_range_is_tried_again(tiny, hub, monkeypatch, ending, status):
    monkeypatch.setattr("time.sleep", lambda _: None)
    shutil.copy(tiny().gguf, hub.repo)
    hub.passing_failures[ending] = [status] * 2
    assert command("inspect", "org/repo").exit_code == 0
    assert (hub.passing_failures[ending], hub.downloads) == ([], [])
    hub.refusals[ending] = status
    with pytest.raises(HybridLoadError, match="The Hub is busy"):
        scan("org/repo", SourceOptions(), headers_only=True)


def test_without_symbolic_links_a_new_commit_downloads_only_what_has_changed(tiny, hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_SYMLINKS", True)
    tiny().copy(hub.repo)
    hybridload.open("org/repo").close()
    hub.downloads.clear()
    edit_json(hub.repo / "generation_config.json", temperature=0.25)
    hybridload.open("org/repo").close()
    assert hub.downloads == ["generation_config.json"]

    weights = hub.repo / "model.safetensors"
    weights.write_bytes(changed := weights.read_bytes()[:-2] + b"ab")  # of the same size
    with hybridload.open("org/repo") as checkpoint:
        assert checkpoint["output.weight"].files[0].read_bytes() == changed
