"""Where a model's vision tower is found, which is never taken, and what a faulty one does."""

import json
import logging
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.converting import command, contents, convert, gguf_types, saved_tensors
from support.feeding import logits_of
from support.mock_hub import serving_hub
from support.ollama import pull
from support.rewriting import GgufContents, edited_gguf
from support.tiny import edit_json
from support.towers import assert_same_weights, tower_of

import hybridload
from hybridload import HybridLoadError
from hybridload.architecture.spec import spec_differences
from hybridload.checkpoint.scan import scan
from hybridload.checkpoint.tower_files import find_tower, open_tower
from hybridload.options import SourceOptions

# The replacements of Ollama's converters (convert/convert_*.go) for a tower inside the model's blob, and its keys.
_SIZES = {"block_count": 2, "embedding_length": 64, "attention.head_count": 4, "patch_size": 4, "num_channels": 3}
_QKV = {f"{x}_proj": f"attn_{x}" for x in "qkv"}
_MLP = {f"{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")}
_QWEN_NAMES = {
    "model.visual": "v",
    "patch_embed.proj": "patch_embed",
    "blocks": "blk",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "deepstack_merger_list": "deepstack_merger",
}
_QWEN_KEYS = {**_SIZES, "block_count": 3, "spatial_merge_size": 2, "shortest_edge": 256, "longest_edge": 2048}
OLLAMA = {
    "gemma3": (
        {"vision_tower.embeddings": "v", "vision_tower": "v", "encoder.layers": "blk", "self_attn.": "", **_QKV}
        | {"out_proj": "attn_output", "projection_weight": "projection.weight", "multi_modal_projector": "mm"},
        {**_SIZES, "feed_forward_length": 80, "image_size": 32, "attention.layer_norm_epsilon": 1e-6},
        {"mm.tokens_per_image": 16},
    ),
    "mistral3": (
        {"transformer.layers": "blk", "vision_tower": "v", "ln_pre": "encoder_norm", "attention_norm": "attn_norm"}
        | {
            "attention.": "",
            "feed_forward.": "",
            **_QKV,
            **_MLP,
            "o_proj": "attn_output",
            "multi_modal_projector": "mm",
        },
        {
            **_SIZES,
            "block_count": 3,
            "feed_forward_length": 80,
            "image_size": 40,
            "attention.key_length": 16,
            "rope.freq_base": 1e4,
        },
        {"spatial_merge_size": 2},
    ),
    "gemma4": (
        {".linear.": ".", "model.vision_tower.encoder.layers": "v.blk", "self_attn.": "", "mlp.": "", **_QKV, **_MLP}
        | {"model.vision_tower.patch_embedder.input_proj": "v.patch_embd", "o_proj": "attn_out"}
        | {"model.vision_tower.patch_embedder.position_embedding_table": "v.position_embd.weight"}
        | {
            "model.embed_vision.embedding_projection": "mm.input_projection",
            "model.vision_tower.std_bias": "v.std_bias",
        }
        | {
            "input_layernorm": "ln1",
            "pre_feedforward_layernorm": "ln2",
            "q_norm": "attn_q_norm",
            "k_norm": "attn_k_norm",
        }
        | {"post_attention_layernorm": "attn_post_norm", "post_feedforward_layernorm": "ffn_post_norm"},
        {**_SIZES, "feed_forward_length": 80, "projector.scale_factor": 3, "image_max_pixels": 70 * 144},
        {},
    ),
    "qwen3_vl": (_QWEN_NAMES, {**_QWEN_KEYS, "deepstack_visual_indexes": [0, 2]}, {}),
    "qwen3_5": (_QWEN_NAMES, _QWEN_KEYS, {}),
}
OLLAMA["gemma4_e2b"] = OLLAMA["gemma4"]


def ollama_blob(model, path):
    """The text model's GGUF, with the original's tower inside it."""
    (renames, vision_keys, keys), blob = OLLAMA[model.name], GgufContents.cached(model.gguf)
    architecture = blob.keys["general.architecture"]
    blob.keys |= {f"{architecture}.vision.{key}": value for key, value in vision_keys.items()}
    blob.keys |= {f"{architecture}.{key}": value for key, value in keys.items()}
    for original, tensor in saved_tensors(model.folder).items():
        name, values = original, tensor.float().numpy()
        if "language_model" in name or "lm_head" in name:
            continue
        for old, new in renames.items():
            name = name.replace(old, new)
        if name == "v.patch_embed.weight":
            values = values.reshape(-1, *values.shape[2:])
        elif name == "v.patch_embd.weight":
            values = values.reshape(64, 4, 4, 3).transpose(0, 3, 1, 2)
        elif name == "mm.mm_soft_emb_norm.weight":
            values = values + 1
        values = np.atleast_1d(values)
        for x, piece in zip("qkv", np.split(values, 3)) if "attn_qkv" in name else [("", values)]:
            blob.put(name.replace("qkv", x), piece)
    return blob.write(path)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.mark.parametrize("name", OLLAMA)
def test_a_tower_inside_ollamas_blob(tiny_vision, tmp_path, store, name):
    model = tiny_vision(name)
    pull(store, model=ollama_blob(model, tmp_path / "blob"))
    original = tower_of(model.folder)
    for tower in (tower_of("ollama:tiny"), tower_of(model.folder, mmproj="ollama:tiny")):
        assert tower.source.path.parent == store / "blobs"
        assert_same_weights(tower, original)
        assert spec_differences(tower.spec, original.spec) == []
    assert_same_weights(tower_of(convert("ollama:tiny", tmp_path / "out/tiny.gguf")), original)


def test_gemma_4s_bounds_may_be_packed_in_ollamas_blob(tiny_vision, tmp_path, store):
    model = tiny_vision("gemma4_e2b")
    blob = GgufContents(ollama_blob(model, tmp_path / "blob"))
    matrices = ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_gate", "ffn_up", "ffn_down")
    bounds = ("input_min", "input_max", "output_min", "output_max")
    names = [f"v.blk.{layer}.{matrix}.{bound}" for layer in range(2) for matrix in matrices for bound in bounds]
    blob.put("v.clamp_data", np.float32([*(blob.values(name)[0] for name in names), -3e38, 3e38, -3e38, 3e38]))
    for name in names:
        del blob.tensors[name]
    pull(store, model=blob.write(tmp_path / "packed"))
    assert_same_weights(tower_of("ollama:tiny"), tower_of(model.folder))


def test_ollamas_projector_layer_and_a_missing_one(tiny_vision, store):
    model = tiny_vision("idefics3")
    pull(store, model=model.gguf, projector=model.mmproj)
    assert_same_weights(tower := tower_of("ollama:tiny"), tower_of(model.folder))
    tower.source.path.unlink()
    assert logits_of("ollama:tiny").any()
    with pytest.raises(HybridLoadError, match=tower.source.path.name):
        tower_of("ollama:tiny")


def lay_out(model, folder, files):
    """Copies of the model and its mmproj. Each file's name may be followed by "=" and its general.name."""
    for name, _, general_name in (each.partition("=") for each in files.split()):
        copy = GgufContents.cached(model.mmproj if "mmproj" in name else model.gguf)
        copy.retype("general.name", general_name or None)
        copy.write(folder / name)
    return folder / files.split()[0].partition("=")[0]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("a-4B-Q4_K_M.gguf a-4B-UD-Q8_K_XL.gguf mmproj-F32.gguf mmproj-Q8_0.gguf mmproj-F16.gguf", "mmproj-F16.gguf"),
        ("a-4B.Q4_0.gguf a-4B.mmproj-Q8_0.gguf b-4B.Q4_0.gguf b-4B.mmproj-f16.gguf", "a-4B.mmproj-Q8_0.gguf"),
        ("a-4B-tuned.gguf mmproj-a-4B-f16.gguf mmproj-a-4B-tuned-Q8_0.gguf", "mmproj-a-4B-tuned-Q8_0.gguf"),
        ("a-4B-tuned.gguf=Tuned-A-4B mmproj-model-f16.gguf=A-4B", "mmproj-model-f16.gguf"),
        ("a.gguf=Qwen3.5-27B b.gguf mmproj-F16.gguf=qwen3.5_27b", "mmproj-F16.gguf"),
        ("Q4_K_M/a-Q4_K_M.gguf mmproj-BF16.gguf", "mmproj-BF16.gguf"),
        ("a-8B-Instruct.gguf mmproj-a-8B-Thinking-F16.gguf", None),
        ("a.gguf b.gguf mmproj-F16.gguf", None),
        ("model.gguf b.gguf mmproj-F16.gguf", None),
        ("a.gguf=Qwen3.6-27B mmproj-F16.gguf=Qwen3.5-27B", None),
        ("a.gguf=Qwen3-VL-8B-Instruct mmproj-F16.gguf=Qwen3-VL-8B-Thinking", None),
        ("a-4B-tuned.gguf a-4B.gguf mmproj-a-4B-f16.gguf", None),
        ("mine/a.gguf mmproj-BF16.gguf", None),
    ],
)
def test_which_mmproj_beside_a_model_is_its_own(tiny_vision, tmp_path, files, expected):
    path = lay_out(tiny_vision("idefics3"), tmp_path, files)
    if expected:
        assert tower_of(path).source.path == tmp_path / expected
    else:
        with pytest.raises(HybridLoadError, match=r"has no vision tower.*--mmproj"):
            tower_of(path)


def test_the_option_names_a_file_a_folder_or_the_original(tiny_vision, tmp_path):
    model = tiny_vision("mistral3")
    text, eyes = shutil.copy(model.gguf, tmp_path), shutil.copy(model.mmproj, tmp_path / "eyes.gguf")
    assert tower_of(text, mmproj=eyes).source.path == eyes
    assert tower_of(text, mmproj=model.gguf.parent).source.path == model.mmproj
    assert tower_of(text, mmproj=model.folder).source.path == model.folder / "model.safetensors"
    for source, message in {"none": "loaded with mmproj='none'", text: "holds no vision tower"}.items():
        with pytest.raises(HybridLoadError, match=message):
            tower_of(model.folder, mmproj=source)
    with pytest.raises(FileNotFoundError, match="Did you mean"):
        hybridload.open(text, mmproj=tmp_path / "eye.gguf")
    lay_out(model, tmp_path, "two/mmproj-a.gguf two/mmproj-b.gguf")
    with pytest.raises(HybridLoadError, match="towers of several models"):
        tower_of(text, mmproj=tmp_path / "two")


def test_an_mmproj_on_the_hub_is_downloaded_only_when_it_is_needed(tiny_vision, tmp_path, monkeypatch):
    model = tiny_vision("idefics3")
    with serving_hub(tmp_path, monkeypatch) as hub:
        lay_out(model, hub.repo, "Q8_0/a-Q8_0.gguf a-Q4_0.gguf mmproj-F32.gguf=A mmproj-F16.gguf")
        assembly = scan("org/repo:Q8_0", SourceOptions())
        assert find_tower(assembly).spec == tower_of(model.gguf).spec
        assert logits_of("org/repo:Q8_0").any()
        assert hub.downloads == ["Q8_0/a-Q8_0.gguf"]
        assert_same_weights(open_tower(assembly), tower_of(model.folder))
        assert tower_of(model.folder, mmproj="org/repo:F32").source.path.name == "mmproj-F32.gguf"
        assert hub.downloads[1:] == ["mmproj-F16.gguf", "mmproj-F32.gguf"]
        hub.stop()
        assert tower_of("org/repo:Q8_0").source.path.name == "mmproj-F16.gguf"


def test_of_the_original_on_the_hub_only_the_towers_shards_are_downloaded(tiny_vision, tmp_path, monkeypatch):
    model = tiny_vision("qwen3_vl")
    with serving_hub(tmp_path, monkeypatch) as hub:
        model.reference.save_pretrained(hub.repo, max_shard_size=200_000)
        shutil.copy(model.folder / "preprocessor_config.json", hub.repo)
        shards = json.loads((hub.repo / "model.safetensors.index.json").read_text())["weight_map"]
        own = {file for name, file in shards.items() if "visual" in name}
        with pytest.raises(HybridLoadError, match="does not go with"):
            tower_of(tiny_vision("gemma3").gguf, mmproj="org/repo")
        assert not {*hub.downloads} & {*shards.values()}
        assert_same_weights(tower_of(model.gguf, mmproj="org/repo"), tower_of(model.folder))
        assert {*hub.downloads} & {*shards.values()} == own != {*shards.values()}
        hub.stop()
        assert tower_of(model.gguf, mmproj="org/repo").settings == tower_of(model.folder).settings


def test_the_processors_settings_come_from_the_hub_and_either_file(tiny_vision, tmp_path, monkeypatch):
    model = tiny_vision("qwen3_vl")
    with serving_hub(tmp_path, monkeypatch) as hub:
        shutil.copytree(model.folder, hub.repo, dirs_exist_ok=True)
        newer = {"image_processor": {"max_pixels": 2**30, "image_mean": 0.25}}
        (hub.repo / "processor_config.json").write_text(json.dumps(newer))
        settings = tower_of("org/repo").settings
    assert (settings.min_pixels, settings.max_pixels) == (256, 4096 * 8**2)
    assert (settings.mean, settings.std) == ((0.25,) * 3, (0.3, 0.25, 0.2))


def test_an_older_mmproj_has_up_and_down_exchanged(tiny_vision, tmp_path):
    model = tiny_vision("gemma3")
    with edited_gguf(model.mmproj, tmp_path / "old.gguf") as old:
        other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        old.tensors = {
            re.sub("ffn_up|ffn_down", lambda x: other[x[0]], name): each for name, each in old.tensors.items()
        }
    assert_same_weights(tower_of(model.gguf, mmproj=tmp_path / "old.gguf"), tower_of(model.folder))


@pytest.mark.parametrize(
    ("text", "tower", "message"),
    [
        ("gemma3", "idefics3", "idefics3 tower, which does not go with a gemma3 model"),
        ("qwen3_5", "qwen3_vl", "no place in a qwen3_5 tower: v.deepstack"),
        ("qwen3_vl", "qwen3_5", "has 0 deepstack layers, and .* takes 2"),
    ],
)
def test_another_models_tower_is_refused(tiny_vision, text, tower, message):
    with pytest.raises(HybridLoadError, match=message):
        tower_of(tiny_vision(text).gguf, mmproj=tiny_vision(tower).mmproj)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.keys.update({"clip.projector_type": "internvl"}), "'internvl', which is not supported"),
        (lambda file: file.keys.update({"clip.vision.projection_dim": 96}), "is for a model of width 96"),
        (lambda file: file.keys.update({"clip.vision.attention.head_count": 5}), "5 heads, which do not divide"),
        (lambda file: file.retype("clip.vision.patch_size", "wide"), "patch_size = 'wide'"),
        (lambda file: file.retype("clip.vision.image_std", [0.0] * 3), "a number for each colour"),
        (lambda file: file.tensors.pop("v.blk.1.ln2.bias"), r"lacks v.blk.1.ln2.bias"),
        (lambda file: file.put("mm.model.fc.weight", np.ones((64, 64))), r"as \[64, 64\].*calls for \[64, 256\]"),
        (None, "Download it again"),
    ],
)
def test_a_faulty_tower_leaves_a_model_for_text(tiny_vision, tmp_path, caplog, damage, message):
    model = tiny_vision("idefics3")
    text, path = Path(shutil.copy(model.gguf, tmp_path)), tmp_path / model.mmproj.name
    if damage:
        with edited_gguf(model.mmproj, path) as file:
            damage(file)
    else:
        path.write_bytes(model.mmproj.read_bytes()[:-1000])
    assert find_tower(scan(text, SourceOptions())) is None
    assert logits_of(text).any()
    with pytest.raises(HybridLoadError, match=f"(?s){path.name}.*{message}"):
        tower_of(text)
    report = json.loads(command("inspect", text, "--json").stdout)
    assert (report["vision"], report["problems"]) == (None, [])
    assert report["warnings"][0].startswith("It takes no images.")
    with caplog.at_level(logging.WARNING):
        convert(text, tmp_path / "out/text.gguf")
    assert [*contents(tmp_path / "out")] == ["text.gguf"]
    assert "The vision tower is left out" in caplog.text
    with pytest.raises(HybridLoadError, match=message):
        convert(text, tmp_path / "other", mmproj=path)


@pytest.mark.parametrize(
    ("name", "file", "fields"),
    [
        ("gemma3", "preprocessor_config.json", {"do_pan_and_scan": True}),
        ("idefics3", "preprocessor_config.json", {"rescale_factor": 1.0}),
        ("mistral3", "config.json", {"vision_feature_layer": -2}),
    ],
)
def test_a_setting_that_would_change_the_features_is_refused(tiny_vision, tmp_path, name, file, fields):
    folder = shutil.copytree(tiny_vision(name).folder, tmp_path / "model")
    edit_json(folder / file, **fields)
    with pytest.raises(HybridLoadError, match=f"{file} sets {min(fields)} = .* still takes text"):
        tower_of(folder)


def test_an_adapter_that_changes_the_tower_is_not_left_out_in_silence(tiny_vision, tmp_path):
    modules = ("model.text_model.layers.0.self_attn.q_proj", "model.connector.modality_projection.proj")
    shapes = {
        (modules[0], "A"): (2, 64),
        (modules[0], "B"): (128, 2),
        (modules[1], "A"): (2, 256),
        (modules[1], "B"): (64, 2),
    }
    tensors = {f"base_model.model.{name}.lora_{x}.weight": torch.ones(shape) for (name, x), shape in shapes.items()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    assert logits_of(tiny_vision("idefics3").folder, lora=tmp_path).any()
    with pytest.raises(HybridLoadError, match="also changes the vision tower"):
        tower_of(tiny_vision("idefics3").folder, lora=tmp_path)


def test_inspect_shows_the_tower(tiny_vision):
    model = tiny_vision("idefics3")
    count = sum(each.numel() for name, each in model.reference.named_parameters() if "vision" in name or "conn" in name)
    text = command("inspect", model.gguf.parent).stdout
    assert re.search(rf"Vision +idefics3, {count:,} parameters, 2 layers, .* in {model.mmproj}", text)
    assert "Ignored" not in text


def test_a_deep_inspection_reads_the_tower_too(tiny_vision, tmp_path):
    model = tiny_vision("idefics3")
    with edited_gguf(model.mmproj, tmp_path / "eyes.gguf") as file:
        file.put("v.post_ln.bias", np.full(64, np.nan))
    result = command("inspect", model.gguf, "--mmproj", tmp_path / "eyes.gguf", "--deep")
    assert (result.exit_code, "not finite in v.post_ln.bias" in result.stdout) == (1, True)


def test_quantizing_keeps_the_tower_precise_and_no_outdated_mmproj_stays(tiny_vision, tmp_path):
    model, path, side = tiny_vision("idefics3"), tmp_path / "a.gguf", tmp_path / "mmproj-a.gguf"
    convert(model.folder, path, type="Q4_0")
    assert set(gguf_types(side).values()) == {"BF16", "F32"}
    before = side.read_bytes()
    convert(model.gguf, path, mmproj=side, force=True)
    assert side.read_bytes() == before
    convert(model.folder, path, mmproj="none", force=True)
    assert [*contents(tmp_path)] == ["a.gguf"]
    text_only = convert(model.folder, tmp_path / "text", mmproj="none")
    assert json.loads((text_only / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]


def test_a_conversion_without_a_tower_leaves_the_users_mmproj_alone(tiny_vision, tmp_path):
    model, path = tiny_vision("idefics3"), tmp_path / "out/a.gguf"
    text, side = shutil.copy(model.gguf, tmp_path), lay_out(model, path.parent, "mmproj-a.gguf")
    before = side.read_bytes()
    convert(text, path)
    convert(text, path, force=True)
    assert side.read_bytes() == before
