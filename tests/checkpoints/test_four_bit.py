"""INT4, NVFP4, AWQ and GPTQ safetensors. `four_bit.py` says where the expected values come from."""

import json
import logging

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.converting import command, convert, gguf_tensors, saved_tensors
from support.exercising import refusal
from support.feeding import fed
from support.four_bit import SCHEMES, Awq, Gptq, quantize
from support.gpu_products import assert_products
from support.gpus import fix_crossover, vram_for
from support.mock_hub import serving_hub
from support.peer import llama_cpp_logits
from support.products import assert_same_sums, exact_inputs, product
from support.rewriting import edited_safetensors
from support.streaming import assert_same_bits
from support.tiny import ROUNDED, TOKEN_IDS, assert_close, edit_json, errors

import hybridload
from hybridload import HybridLoadError, _native
from hybridload.backends.layout import runnable_layout
from hybridload.formats import stored
from hybridload.formats.companions import join_companions
from hybridload.formats.headers import read_header
from hybridload.views import View

SIZES = [38, 4, *[1] * 6]
CALM = {"embedding_gain": 8, "hidden_size": 128}
SHAPES = {
    "llama": CALM,
    "qwen2": CALM,
    "qwen3_moe": {**CALM, "moe_intermediate_size": 256},
    "deepseek_v3": {
        **CALM,
        "num_hidden_layers": 2,
        "routed_scaling_factor": 1.0,
        "embedding_gain": 16,
        "kv_lora_rank": 64,
        "q_lora_rank": 64,
        "moe_intermediate_size": 64,
    },
    "phi3": CALM,
    "qwen3_5": {
        "hidden_size": 128,
        "linear_key_head_dim": 32,
        "embedding_gain": 32,
        "linear_value_head_dim": 32,
        "linear_num_value_heads": 8,
    },
}
ONE_OF_EACH = ["int4-32", "int4-64-zeros", "nvfp4", "awq-128", "gptq-64", "gptq-32-act-order"]
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def packed(tiny, tmp_path_factory):
    made = {}

    def get(scheme, family="llama"):
        if (scheme, family) not in made:
            root = tmp_path_factory.mktemp("four_bit")
            made[scheme, family] = quantize(tiny(family, **SHAPES[family]), root, SCHEMES[scheme])
        return made[scheme, family]

    return get


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as server:
        yield server


def load(path, **options):
    return hybridload.load(path, **{"device": "cpu", "threads": 1, "context": 48, **options})


def one_matrix(scheme, folder, rows=168, columns=640):
    """More than a tile of rows or a load of scales, and no multiple of either."""
    tensors, values = scheme.pack(torch.randn(rows, columns, generator=torch.Generator().manual_seed(0)))
    save_file({f"m.{name}": each.contiguous() for name, each in tensors.items()}, folder / "m.safetensors")
    joined = join_companions(read_header(folder / "m.safetensors").tensors, scheme.settings(), problems := [])
    assert (problems, list(joined)) == ([], ["m.weight"])
    return joined["m.weight"], values.double().numpy()


def assert_same_values(found, expected):
    """NVFP4's two scales may be multiplied in either order."""
    np.testing.assert_allclose(found, expected, rtol=3e-7, atol=0)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_instruction_set_multiplies_any_rows(scheme, tmp_path, monkeypatch):
    tensor, weights = one_matrix(SCHEMES[scheme], tmp_path)
    for kernels in map(_native.Kernels.named, _native.instruction_sets()):
        monkeypatch.setattr(stored, "kernels", lambda kernels=kernels: kernels)
        for rows in (range(168), range(3, 150), range(21, 160, 2)):
            assert_same_values(tensor.row_values(rows), weights[rows])
            together = product(kernels, tensor.matrix(rows), inputs := exact_inputs(13, 640))
            assert_same_sums(together, inputs, weights[rows])
            for tokens in (1, 3):
                np.testing.assert_array_equal(product(kernels, tensor.matrix(rows), inputs[:tokens]), together[:tokens])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_gpu_multiplies_any_rows(scheme, tmp_path, gpu):
    tensor, weights = one_matrix(SCHEMES[scheme], tmp_path, 40, 384)
    rows = np.random.default_rng(0).permutation(37) + 3
    assert_products(View.of(tensor).take(rows), weights[rows], (3, 17))


@pytest.mark.parametrize("scheme", [Awq(64), Gptq(64, desc_act=True), SCHEMES["nvfp4"]])
def test_the_last_group_or_step_may_be_partial(scheme, tmp_path, gpu):
    tensor, weights = one_matrix(scheme, tmp_path, 8, 96)
    assert_same_values(View.of(tensor).values(), weights)
    assert_products(View.of(tensor), weights, (1, 9))


@pytest.mark.parametrize(
    ("scheme", "family"),
    [
        *((scheme, "llama") for scheme in ONE_OF_EACH),
        ("nvfp4-modelopt", "qwen2"),  # biases
        ("awq-32", "phi3"),  # fused rows
        ("awq-32", "deepseek_v3"),  # a matrix for each head
        ("int4-32-act-order", "deepseek_v3"),
    ],
)
def test_models_give_transformers_logits(packed, scheme, family, device):
    with load(packed(scheme, family).folder, device=device) as model:
        assert_close(fed(model, TOKEN_IDS, SIZES), packed(scheme, family).logits(), ROUNDED)


@pytest.mark.parametrize("scheme", ONE_OF_EACH)
def test_experts_stream_from_disk_with_their_scales(packed, scheme):
    reference = packed(scheme, "qwen3_moe")
    assert_same_bits(reference.folder, 0.5)
    in_file = sum(each.nbytes for name, each in saved_tensors(reference.folder).items() if ".experts." in name)
    with load(reference.folder) as model:
        assert 0.99 * in_file < model.plan.ram.experts <= in_file
        assert_close(model.logits(TOKEN_IDS), reference.logits(), ROUNDED)


@pytest.mark.parametrize(
    ("scheme", "missing", "from_disk"),
    [
        ("int4-64-zeros", "shared", True),
        ("nvfp4", "streamed", False),
        ("awq-128", "streamed", True),
        ("gptq-32-act-order", "shared", False),
    ],
)
def test_experts_stream_to_the_gpu(packed, scheme, missing, from_disk, gpu, monkeypatch):
    fix_crossover(monkeypatch, missing)
    reference, options = packed(scheme, "qwen3_moe"), {"device": "cuda", "context": 48, "threads": 1}
    options["vram"] = vram_for(reference.folder, experts=0.6, **options)
    if from_disk:
        with load(reference.folder, **options) as roomy:
            cpu = roomy.plan.stages[0]
            options["ram"] = cpu.memory.total - (cpu.cache_slots - 2) * cpu.slot_bytes  # the least that streams
    with load(reference.folder, **options) as model:
        stats = model.generate(TOKEN_IDS[::-1][:40], max_new_tokens=2).stats
        assert stats.bytes_to_gpu > 0
        assert (stats.disk_reads > 0) == from_disk
        assert_close(fed(model, TOKEN_IDS, SIZES), reference.logits(), ROUNDED)


def test_an_expert_in_order_runs_on_the_gpu_beside_shuffled_ones(tiny, tmp_path, gpu):
    class SomeInOrder(Gptq):
        def pack(self, weight):
            return Gptq(32, desc_act=bool(weight[0, 0] > 0)).pack(weight)

    reference = quantize(tiny("qwen3_moe", **SHAPES["qwen3_moe"]), tmp_path, SomeInOrder(32, desc_act=True), "experts.")
    with load(reference.folder, device="cuda") as model:
        assert model.generate(TOKEN_IDS[:4], max_new_tokens=2).stats.gpu_hits > 0
        assert_close(model.logits(TOKEN_IDS[:12]), reference.logits()[:12], ROUNDED)


@pytest.mark.parametrize(
    ("scheme", "type"), [("int4-32", "INT4"), ("awq-128", "AWQ"), ("gptq-64", "GPTQ"), ("nvfp4", "NVFP4")]
)
def test_weights_are_read_inspected_and_priced(packed, scheme, type):
    reference = packed(scheme)
    with hybridload.open(reference.folder) as checkpoint:
        weight = checkpoint[f"{UP}.weight"]
        assert (weight.type, weight.shape) == (type, (128, 128))
        assert_same_values(weight.numpy(), reference.reference.get_parameter(f"{UP}.weight").detach())
        with pytest.raises(HybridLoadError, match=f"is {type} in .*numpy"):
            weight.raw()
    report = json.loads(command("inspect", reference.folder, "--json", "--deep", "--device", "cpu").stdout)
    assert (report["problems"], report["parameters"]) == ([], reference.reference.num_parameters())
    in_file = saved_tensors(reference.folder)
    assert report["plan"]["repacked"] == sum(each.nbytes for name, each in in_file.items() if "qweight" in name)
    assert ("are repacked" in command("inspect", reference.folder, "--device", "cpu").output) == ("Q" in type)


def test_a_view_that_would_need_floats_is_refused(tmp_path):
    tensor, _ = one_matrix(SCHEMES["int4-32"], tmp_path)
    with pytest.raises(HybridLoadError, match="is INT4"):
        runnable_layout(View.of(tensor).take_columns(range(64)))


@pytest.mark.parametrize(("scheme", "family"), [("awq-128", "qwen3_moe"), ("int4-32-act-order", "deepseek_v3")])
def test_transformers_runs_them_packed(packed, scheme, family):
    model = hybridload.load_transformers(packed(scheme, family).folder, threads=1, device="cpu")
    with torch.inference_mode():
        assert_close(model(torch.tensor([TOKEN_IDS])).logits[0].numpy(), packed(scheme, family).logits(), ROUNDED)


@pytest.mark.parametrize(
    ("scheme", "family", "type"),
    [
        ("int4-32", "llama", "Q4_0"),
        ("gptq-128-symmetric", "llama", "Q4_0"),
        ("int4-64-zeros", "llama", "Q5_0"),
        ("awq-128", "qwen3_moe", "Q5_0"),
        ("awq-32", "qwen3_5", "Q5_0"),  # its columns move
        ("nvfp4", "deepseek_v3", "NVFP4"),
        ("nvfp4-modelopt", "qwen2", "NVFP4"),
        ("gptq-32-act-order", "llama", "F32"),
    ],
)
def test_a_gguf_has_the_same_values_and_llama_cpp_runs_it(packed, scheme, family, type, tmp_path, caplog):
    reference = packed(scheme, family)
    path = convert(reference.folder, tmp_path / "model.gguf")
    tensors = gguf_tensors(path)
    types = {name: each.tensor_type.name for name, each in tensors.items()}
    assert {types[name] for name in types if name.endswith(("up.weight", "up_exps.weight", "ssm_out.weight"))} == {type}
    assert ("become" in caplog.text) == (type == "F32" or family == "deepseek_v3")
    assert "round" not in caplog.text
    assert "quantized again" not in caplog.text

    with hybridload.open(reference.folder.with_name("plain")) as plain:
        for name in plain.names("gguf"):
            values = gguf.dequantize(tensors[name].data, tensors[name].tensor_type)
            if scale := tensors.get(name.removesuffix(".weight") + ".scale"):
                values = (values.T * scale.data).T
            assert_same_values(values, plain[name].numpy())
    # llama.cpp rounds to 8 bits too, and may flip a near tie between experts.
    assert np.median(errors(llama_cpp_logits(path), reference.logits())) < ROUNDED / 2
    with load(path) as model:
        assert model.plan.repacked == 0
        assert_close(model.logits(TOKEN_IDS), reference.logits(), ROUNDED)
    assert command("diff", reference.folder, path).exit_code == 0


def test_other_conversions_dequantize_or_say_what_they_lose(packed, tmp_path, caplog):
    reference = packed("gptq-32-act-order")
    floats = saved_tensors(convert(reference.folder, tmp_path / "floats", type="F32"))
    assert all(torch.equal(floats[name], each) for name, each in reference.reference.state_dict().items())
    assert "quantization_config" not in json.loads((tmp_path / "floats/config.json").read_text())
    convert(packed("awq-128").folder, tmp_path / "smaller.gguf", type="Q4_0")
    assert "quantized again" in caplog.text
    convert(packed("int4-32-f32").folder, tmp_path / "rounded.gguf")
    assert "keeps scales as F16" in caplog.text
    with pytest.raises(HybridLoadError, match="global scales of NVFP4"):
        convert(packed("nvfp4", "qwen3_moe").folder, tmp_path / "merged", format="ktransformers")


def moved_settings(folder, name, respell):
    config = json.loads((folder / "config.json").read_text())
    (folder / name).write_text(json.dumps(respell(config["quantization_config"])))
    edit_json(folder / "config.json", drop=["quantization_config"])


def test_releases_load_as_they_are_really_saved(packed, tiny, tmp_path, caplog):
    def assert_loads(path, scheme, **options):
        with load(path, **options) as model:
            assert_close(model.logits(TOKEN_IDS), packed(scheme).logits(), ROUNDED)

    with edited_safetensors(folder := packed("gptq-64").copy(tmp_path / "autogptq")) as tensors:
        tensors[f"{UP}.bias"] = torch.zeros(128, dtype=torch.float16)
    moved_settings(folder, "quantize_config.json", lambda _: {"bits": 4, "group_size": 64, "desc_act": False})
    assert_loads(folder, "gptq-64")

    folder = packed("awq-128").copy(tmp_path / "autoawq")
    moved_settings(folder, "quant_config.json", lambda _: {"w_bit": 4, "q_group_size": 128, "version": "GEMM"})
    assert_loads(folder, "awq-128")
    assert_loads(packed("awq-128").folder, "awq-128", config=tiny("llama", **CALM).folder)

    folder = packed("nvfp4-modelopt").copy(tmp_path / "modelopt")
    moved_settings(folder, "hf_quant_config.json", lambda _: {"quantization": {"quant_algo": "NVFP4"}})
    with caplog.at_level(logging.INFO):
        assert_loads(folder, "nvfp4-modelopt")
    assert "activations, which are kept more precise" in caplog.text

    with edited_safetensors(folder := packed("int4-32").copy(tmp_path / "kimi")) as tensors:
        tensors |= {f"language_model.{name}": tensors.pop(name) for name in list(tensors)}
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k25", "text_config": text}))
    assert_loads(folder, "int4-32")


def test_fp4_with_exponents_is_read_in_both_further_spellings(tmp_path):
    codes, exponents = (
        torch.arange(128, dtype=torch.uint8).reshape(4, 32) * 2,
        torch.arange(124, 132).reshape(4, 2).byte(),
    )
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    values = levels[torch.stack([codes & 15, codes >> 4], -1).long().reshape(4, 2, 32)] * 2.0 ** (
        exponents[..., None] - 127.0
    )
    tensors = {
        "compressed.weight_packed": codes.clone(),
        "compressed.weight_scale": exponents.clone(),
        "deepseek.weight": codes.view(torch.int8),
        "deepseek.scale": exponents.view(torch.float8_e8m0fnu),
    }
    save_file(tensors, tmp_path / "m.safetensors")
    joined = join_companions(read_header(tmp_path / "m.safetensors").tensors, {}, [])
    assert len(joined) == 2
    for tensor in joined.values():
        np.testing.assert_array_equal(View.of(tensor).values(), values.flatten(1))


@pytest.mark.parametrize(
    ("scheme", "name", "change", "fact"),
    [
        ("awq-128", "qzeros", None, "qzeros is missing"),
        ("awq-128", "scales", lambda scales: scales.T, "scales is F16 [128, 1], and not"),
        ("gptq-64", "qzeros", lambda zeros: zeros.repeat(1, 2), "qzeros is I32 [2, 32], and not I32 [2, 16]"),
        ("gptq-32-act-order", "g_idx", None, "g_idx is missing"),
        ("gptq-32-act-order", "g_idx", lambda groups: groups + 1, "for which there are no scales"),
        ("gptq-64", "bias", lambda _: torch.ones(128), "no place"),
        ("int4-32", "weight_scale", lambda scales: scales[:, :3], "3 scales do not divide a row of 128"),
        ("int4-32", "weight_scale", None, "weight_scale is missing"),
        ("int4-32", "weight", lambda _: torch.ones(128, 128), "a plain weight as well"),
        ("int4-32-act-order", "weight_g_idx", None, "weight_g_idx is missing"),
        ("int4-64-zeros", "weight_zero_point", None, "weight_zero_point is missing"),
        ("nvfp4", "weight_global_scale", None, "weight_global_scale is missing"),
        ("nvfp4-modelopt", "weight_scale_2", None, "cannot scale U8"),
    ],
)
def test_tensors_that_do_not_fit_together_are_named(packed, scheme, name, change, fact, tmp_path):
    with edited_safetensors(packed(scheme).copy(tmp_path)) as tensors:
        old = tensors.pop(f"{UP}.{name}", None)
        tensors |= {f"{UP}.{name}": change(old)} if change else {}
    with pytest.raises(HybridLoadError) as failure:
        load(tmp_path)
    assert fact in str(failure.value)
    assert UP in str(failure.value)


def with_weights(**changes):
    return {"config_groups": {"group_0": {"weights": {"type": "int", "num_bits": 4, "group_size": 32, **changes}}}}


@pytest.mark.parametrize(
    ("scheme", "changes", "name"),
    [
        ("gptq-64", {"bits": 8}, "GPTQ in 8 bits"),
        ("gptq-64", {"dynamic": {"-:.*gate": {}, "+:.*down": {"bits": 3}}}, "GPTQ in 3 bits"),
        ("gptq-64", {"group_size": 16}, "GPTQ with groups of 16"),
        ("gptq-64", {"checkpoint_format": "marlin"}, "GPTQ in the Marlin layout"),
        ("gptq-64", {"is_marlin_format": True}, "GPTQ in the Marlin layout"),
        ("gptq-64", {"pack_dtype": "int16"}, "GPTQ packed into int16"),
        ("gptq-64", {"rotation": "hadamard"}, "GPTQ with rotated activations"),
        ("gptq-64", {"quant_method": "auto-round"}, "auto-round"),
        ("awq-128", {"version": "GEMV"}, "AWQ in the GEMV layout"),
        ("awq-128", {"backend": "llm-awq"}, "AWQ in the layout of llm-awq"),
        ("awq-128", {"zero_point": False}, "AWQ without zero points"),
        ("awq-128", {"quant_method": None}, "AWQ or GPTQ, but without its quantization_config"),
        ("int4-32", with_weights(num_bits=8), "compressed-tensors in 8 bits"),
        ("int4-32", with_weights(strategy="block"), "compressed-tensors with scales for blocks"),
        ("int4-32", {"format": "marlin-24"}, "compressed-tensors in the format marlin-24"),
        ("int4-32", {"sparsity_config": {"format": "sparse-bitmask"}}, "compressed-tensors in the format sparse-bit"),
        (
            "nvfp4",
            {"transform_config": {"config_groups": {"v": {"apply": [{"location": "input"}]}}}},
            "compressed-tensors with rotated activations",
        ),
        ("nvfp4-modelopt", {"quant_algo": "W4A8_AWQ"}, "ModelOpt as W4A8_AWQ"),
    ],
)
def test_other_variants_are_refused_by_name_before_the_download(packed, scheme, changes, name, hub):
    edit_json(packed(scheme).copy(hub.repo) / "config.json", quantization_config=SCHEMES[scheme].settings() | changes)
    with pytest.raises(HybridLoadError, match=f"quantized with {name}"):
        load("org/repo")
    assert "model.safetensors" not in hub.downloads
    assert f"quantized with {name}" in str(refusal(hub.repo))


def test_settings_in_a_file_of_their_own_are_downloaded(packed, hub):
    moved_settings(packed("gptq-64").copy(hub.repo), "quantize_config.json", lambda settings: settings)
    with load("org/repo") as model:
        assert_close(model.logits(TOKEN_IDS), packed("gptq-64").logits(), ROUNDED)


def test_such_settings_are_vetted_whatever_the_config(packed, hub):
    moved_settings(packed("gptq-64").copy(hub.repo), "quantize_config.json", lambda _: {"bits": 3})
    with pytest.raises(HybridLoadError, match="GPTQ in 3 bits"):
        load("org/repo", config=packed("gptq-64").folder)
    assert "model.safetensors" not in hub.downloads


@pytest.mark.slow
def test_a_stack_of_experts_in_nvfp4_has_a_global_scale_for_each(tiny, tmp_path, device):
    step = tiny("step3p5", **CALM, moe_intermediate_size=256, num_hidden_layers=4)
    reference = quantize(step, tmp_path, SCHEMES["nvfp4-modelopt"], only="moe.up_proj")
    assert len(saved_tensors(reference.folder)["model.layers.1.moe.up_proj.weight_scale_2"].unique()) > 1
    with load(reference.folder, device=device) as model:
        assert_close(fed(model, TOKEN_IDS, SIZES), reference.logits(), ROUNDED)
    assert_same_bits(reference.folder, 0.5)
    tensors, name = gguf_tensors(convert(reference.folder, tmp_path / "model.gguf")), "blk.1.ffn_up_exps.weight"
    values = gguf.dequantize(tensors[name].data, gguf.GGMLQuantizationType.NVFP4)
    with hybridload.open(tmp_path / "plain") as plain:
        assert_same_values((values.T * tensors["blk.1.ffn_up_exps.scale"].data).T, plain[name].numpy())
