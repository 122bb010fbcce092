"""`hybridload.open`: names, ties, layouts and packed bytes."""

import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.rewriting import GgufContents, edited_gguf
from support.tiny import edit_json

import hybridload
from hybridload import HybridLoadError


@pytest.fixture(scope="module")
def mixed(tiny, tmp_path_factory):
    """A Granite MoE whose gate and up experts have different types."""
    with edited_gguf(tiny("granitemoe").gguf, path := tmp_path_factory.mktemp("mixed") / "model.gguf") as contents:
        for name, type in (("blk.0.ffn_gate_exps", "Q4_0"), ("blk.0.ffn_up_exps", "Q8_0"), ("blk.0.attn_q", "Q5_1")):
            contents.put(f"{name}.weight", contents.values(f"{name}.weight"), type)
    return path


@pytest.mark.parametrize("family", ["llama", "qwen2_moe", "granitemoe", "deepseek_v3", "gpt_oss"])
def test_iteration_gives_the_names_that_hugging_face_has_on_disk(tiny, family):
    on_disk = load_file(tiny(family).folder / "model.safetensors")
    with hybridload.open(tiny(family).gguf) as checkpoint:
        assert sorted(checkpoint) == sorted(on_disk)
        assert {name: weight.shape for name, weight in checkpoint.items()} == {n: t.shape for n, t in on_disk.items()}


@pytest.mark.parametrize("source", ["folder", "gguf"])
def test_the_head_answers_to_both_names_and_a_tied_one_is_not_listed(tiny, source):
    for family, listed in (("llama", True), ("qwen3", False)):
        with hybridload.open(getattr(tiny(family), source)) as checkpoint:
            for name in ("lm_head.weight", "output.weight"):
                np.testing.assert_array_equal(checkpoint[name].numpy(), tiny(family).reference.lm_head.weight.detach())
            assert ("lm_head.weight" in list(checkpoint)) == ("output.weight" in checkpoint.names("gguf")) == listed


def test_a_tied_head_shares_the_embeddings_bytes(tiny):
    with hybridload.open(tiny("qwen3").gguf) as checkpoint:
        assert np.shares_memory(checkpoint["lm_head.weight"].raw(), checkpoint["token_embd.weight"].raw())


def test_raw_bytes_are_the_files_own_and_read_only(mixed):
    stored = GgufContents(mixed)
    with hybridload.open(mixed) as checkpoint:
        stack = checkpoint["blk.0.ffn_gate_exps.weight"]
        assert (stack.type, stack.shape, stack.files) == ("Q4_0", (8, 32, 64), (mixed,))
        np.testing.assert_array_equal(stack.raw(), stored.tensors["blk.0.ffn_gate_exps.weight"][0])
        np.testing.assert_array_equal(stack[7].numpy(), stored.values("blk.0.ffn_gate_exps.weight")[7])
        assert np.shares_memory(stack[7].raw(), stack.raw())
        assert not stack.raw().flags.writeable
        kept = stack.raw()
    np.testing.assert_array_equal(kept, stored.tensors["blk.0.ffn_gate_exps.weight"][0])
    with pytest.raises(HybridLoadError, match="has been closed"):
        stack.numpy()


def test_reordered_rows_stay_packed(mixed):
    with hybridload.open(mixed) as checkpoint:
        weight = checkpoint["model.layers.0.self_attn.q_proj.weight"]
        np.testing.assert_array_equal(gguf.dequantize(weight.raw(), gguf.GGMLQuantizationType.Q5_1), weight.numpy())
        assert not np.array_equal(weight.numpy(), checkpoint["blk.0.attn_q.weight"].numpy())


def test_a_weight_joined_from_different_types_is_mixed(mixed):
    stored = GgufContents(mixed)
    with hybridload.open(mixed) as checkpoint:
        joined = checkpoint["model.layers.0.block_sparse_moe.input_linear.weight"]
        expected = np.concatenate([stored.values(f"blk.0.ffn_{x}_exps.weight") for x in ("gate", "up")], axis=1)
        assert joined.type == "mixed"
        assert torch.equal(joined.torch(dtype=torch.float16), torch.from_numpy(expected).half())
        with pytest.raises(HybridLoadError, match="no packed form"):
            joined.raw()


def test_a_large_weight_agrees_with_gguf_and_can_be_changed(tmp_path):
    contents = GgufContents()
    contents.keys["general.architecture"] = "invented"
    contents.put("large", np.random.default_rng(0).standard_normal((301, 4096)), "Q4_0")
    with hybridload.open(contents.write(tmp_path / "model.gguf")) as checkpoint:
        values = checkpoint["large"].numpy()
    values *= 2
    np.testing.assert_array_equal(values, 2 * contents.values("large"))


def test_an_unknown_name_is_a_key_error_with_a_suggestion(tiny):
    with hybridload.open(tiny().gguf) as checkpoint:
        with pytest.raises(KeyError, match=r"Did you mean 'lm_head\.weight'") as caught:
            checkpoint["lm_head.weigth"]
        assert isinstance(caught.value, HybridLoadError)
        assert checkpoint.get("attn_q.weight") is None
        assert "blk.2.attn_q.weight" not in checkpoint


def test_a_ggufs_config_is_read_only_and_in_hugging_faces_spelling(tiny):
    with hybridload.open(tiny("granitemoe").gguf) as checkpoint:
        for name in ("model_type", "hidden_size", "num_local_experts", "rms_norm_eps", "residual_multiplier"):
            assert checkpoint.config[name] == getattr(tiny("granitemoe").reference.config, name)
        with pytest.raises(TypeError):
            checkpoint.config["hidden_size"] = 1


def test_an_unknown_family_opens_by_its_stored_names(tmp_path):
    contents = GgufContents()
    contents.keys["general.architecture"] = "invented"
    contents.put("some.tensor", np.arange(64).reshape(2, 32), "F16")
    with hybridload.open(contents.write(tmp_path / "model.gguf")) as checkpoint:
        assert list(checkpoint) == ["some.tensor"]
        np.testing.assert_array_equal(checkpoint["some.tensor"].numpy(), np.arange(64).reshape(2, 32))
    with pytest.raises(HybridLoadError, match=r"architecture 'invented'.*backend='llama\.cpp'"):
        hybridload.load(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("architecture", "model_type", "of_gguf", "of_config"),
    [
        ("falcon-h1", "falcon_h1", "llama.cpp can run it", "has the architecture 'falcon-h1'"),
        ("falcon-h", "falcon_h", "llama.cpp cannot run it either", "has no architecture of that name"),
    ],
)
def test_an_unknown_familys_error_says_whether_llama_cpp_has_it(
    tiny, tmp_path, capfd, monkeypatch, architecture, model_type, of_gguf, of_config
):
    contents = GgufContents()
    contents.keys["general.architecture"] = architecture
    contents.put("some.tensor", np.ones((2, 32)))
    path, folder = contents.write(tmp_path / "model.gguf"), tiny("llama").copy(tmp_path / "hf")
    edit_json(folder / "config.json", model_type=model_type)
    for source, expected in ((path, of_gguf), (folder, of_config)):
        with pytest.raises(HybridLoadError, match=expected):
            hybridload.load(source)
    assert capfd.readouterr() == ("", "")
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    with pytest.raises(HybridLoadError, match=r"llama\.cpp may run it, but .* needs the llama-cpp extra"):
        hybridload.load(path)


def test_the_core_runs_without_importing_torch_or_the_terminal_libraries(tiny, tmp_path):
    (tmp_path / "flash_attn.py").write_text("raise RuntimeError('a broken neighbour')")
    program = (
        "import sys, hybridload\n"
        "for path in sys.argv[1:]:\n"
        "    hybridload.load(path, device='cpu').chat([{'role': 'user', 'content': 'Hi'}], max_new_tokens=2)\n"
        "print(sorted({'torch', 'transformers', 'gguf', 'rich', 'click', 'huggingface_hub'} & sys.modules.keys()))"
    )
    command = [sys.executable, "-c", program, tiny().folder, tiny().gguf]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[]\n", "")
