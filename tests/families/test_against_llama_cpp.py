"""Files that llama.cpp's own tools wrote, and the types that only llama.cpp knows."""

import copy
import ctypes
import json

import gguf
import llama_cpp
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import mimo_v2, minimax_m3
from support.feeding import logits_of
from support.hyper_connected import pack_experts
from support.kimi_k3 import with_queries_folded
from support.mistral_format import in_mistrals_format
from support.peer import llama_cpp_logits
from support.products import (
    assert_same_sums,
    exact_inputs,
    product,
)
from support.rewriting import dequantized, edited_gguf
from support.tiny import DISTINCT_FAMILIES, FAMILIES, MOE_FAMILIES, ROUNDED, RUN_BY_LLAMA_CPP, TinyModel, assert_close

import hybridload
from hybridload import _native
from hybridload.formats.tensor_types import TYPES

pytestmark = pytest.mark.slow


def widened(family):
    """Settings under which the rows are multiples of 256, as K-quants need."""
    widths = ("hidden_size", "intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
    settings = {
        name: 256
        for name in (*widths, "kv_lora_rank", "q_lora_rank", "routed_expert_hidden_size")
        if FAMILIES[family].get(name)
    }
    settings |= {"hidden_size": 256, "intermediate_size": 256, "embedding_gain": 16}
    if "head_dim" in FAMILIES[family]:
        settings |= {"head_dim": 32} | ({"query_pre_attn_scalar": 32} if family == "gemma3" else {})
    if family == "minimax_m3":
        settings |= {"dense_intermediate_size": 256, "shared_intermediate_size": 256, "rotary_dim": 16}
    if "moe_latent_size" in FAMILIES[family]:
        settings |= {"moe_latent_size": 256}
    if "final_logit_softcapping" in FAMILIES[family]:  # the gain would leave nothing of the logits but their signs
        settings |= {"final_logit_softcapping": 30.0 if family == "mistral_large4" else None}
    if "attn_res_block_size" in FAMILIES[family]:  # a softmax often gives the embedding a small share
        settings |= {"embedding_gain": 64}
    if "linear_num_value_heads" in FAMILIES[family]:
        settings |= {"linear_num_value_heads": 8, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
        settings |= {"embedding_gain": 32}  # linear attention carries rounding errors along
    return settings


@pytest.mark.parametrize("family", DISTINCT_FAMILIES)
def test_q4_k_m_gives_the_logits_of_transformers_on_the_dequantized_weights(tiny, tmp_path, family):
    model, path = tiny(family, **widened(family)), tmp_path / "Q4_K_M.gguf"
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M, 1
    assert llama_cpp.llama_model_quantize(bytes(model.gguf), bytes(path), ctypes.byref(settings)) == 0
    with hybridload.open(path) as checkpoint:
        assert checkpoint[f"blk.1.ffn_up{'_exps' * (family in MOE_FAMILIES)}.weight"].type == "Q4_K"
    assert_close(logits_of(path), dequantized(model, path).logits(), 0.07)  # 8-bit activations, in up to six layers


TOKENS = 300  # for some families, the converter cuts off the padding beyond these
CONVERT_ALL = """
import json, runpy, sys
source, jobs = sys.argv[1], json.loads(sys.argv[2])
sys.path[:0] = [source, source + "/gguf-py"]
from conversion.base import ModelBase, TextModel
from conversion.deepseek import DeepseekV32Model
from conversion.gemma import Gemma4Model
from conversion.mistral import MistralMoeModel
from conversion.phi import Phi3MiniModel
from gguf import TensorNameMap
TextModel.get_vocab_base_pre = lambda *_: "smollm"  # it knows tokenizers by their hashes, and not the tiny one
TextModel._set_vocab_sentencepiece = TextModel._set_vocab_glm = Phi3MiniModel.set_vocab = TextModel._set_vocab_gpt2
Gemma4Model.set_vocab = DeepseekV32Model.set_vocab = TextModel._set_vocab_gpt2
MistralMoeModel.set_vocab = TextModel._set_vocab_gpt2  # which alone would need mistral-common
sys.modules["conversion"]._mistral_common_installed = sys.modules["conversion.base"]._mistral_common_installed = True
load_hparams = ModelBase.load_hparams
def as_released(*arguments, **options):
    # transformers gives a dense Nemotron the fields of experts, which mislead the converter
    fields = load_hparams(*arguments, **options)
    if fields.get("model_type") in ("bailing_hybrid", "step3p5"):  # and renames fields that the converter reads
        fields = json.loads((arguments[0] / "config.json").read_text())
    if "mlp" in fields.get("layers_block_type", ()):
        fields = {name: value for name, value in fields.items() if "expert" not in name}
        fields["hybrid_override_pattern"] = "M-*"
    return fields
ModelBase.load_hparams = staticmethod(as_released)
names = dict(TensorNameMap.block_mappings_cfg)
for folder, path in jobs:
    TensorNameMap.block_mappings_cfg = dict(names)  # an architecture's own names would stay for the next
    sys.argv = ["convert", folder, "--outfile", path, "--outtype", "f32"]
    sys.argv += ["--no-mtp"] * path[:-5].endswith(("qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen4_exp", "mimo_v2"))
    sys.argv += ["--mistral-format"] * path.endswith("mistral_large4.gguf")
    runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""


@pytest.fixture(scope="module")
def converted(tiny, tiny_encoder, llama_cpp_source, python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    sources = {family: tiny(family).folder for family in FAMILIES}
    sources["deepseek_v4"] = pack_experts(tiny("deepseek_v4").copy(folder / "packed"))  # the converter takes only FP4
    for family, module in {"minimax_m3": minimax_m3, "mimo_v2": mimo_v2}.items():
        sources[family] = module.as_released(tiny(family), folder / family)
    sources["mistral_large4"] = in_mistrals_format(tiny("mistral_large4"), folder / "consolidated")
    for family, kind in RUN_BY_LLAMA_CPP.items():
        sources[family] = kind.as_released(tiny(family).copy(folder / family))
    sources["bert"] = tiny_encoder("bert").folder
    jobs = [(str(source), str(folder / f"{family}.gguf")) for family, source in sources.items()]
    result = python("-c", CONVERT_ALL, llama_cpp_source, json.dumps(jobs))
    assert result.returncode == 0, result.stderr[-2000:]
    for family in ("deepseek_v4", *RUN_BY_LLAMA_CPP):
        with edited_gguf(folder / f"{family}.gguf", folder / "widened.gguf") as contents:
            contents.widen()
        (folder / "widened.gguf").replace(folder / f"{family}.gguf")
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_a_gguf_from_llama_cpps_converter_runs_alone(tiny, converted, family):
    assert_close(logits_of(converted / f"{family}.gguf")[:, :TOKENS], tiny(family).logits()[:, :TOKENS])


@pytest.mark.parametrize("family", RUN_BY_LLAMA_CPP)
def test_a_reference_that_llama_cpp_runs_owes_nothing_to_our_converter(tiny, converted, family):
    assert_close(llama_cpp_logits(converted / f"{family}.gguf"), tiny(family).logits(), 0.003)


def test_an_encoder_from_llama_cpps_converter_runs_alone(tiny_encoder, converted):
    texts = ["The quick fox, café", "Hello \ufb01sh"]
    with hybridload.load(converted / "bert.gguf", threads=1, device="cpu") as model:
        np.testing.assert_allclose(model.embed(texts), tiny_encoder("bert").embeddings(texts), atol=2e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_name_gives_the_layout_of_that_format_whichever_file_holds_it(tiny, converted, family):
    path, folder = converted / f"{family}.gguf", tiny(family).folder
    with hybridload.open(folder) as from_folder, hybridload.open(path) as from_gguf:
        stored = {each.name: each.data for each in gguf.GGUFReader(path).tensors if "rope_f" not in each.name}
        for name, expected in stored.items():
            values = np.atleast_1d(from_folder[name].numpy().squeeze())
            np.testing.assert_allclose(
                values[:TOKENS], np.atleast_1d(expected.squeeze())[:TOKENS], rtol=1e-6, err_msg=name
            )
        for name, expected in with_queries_folded(load_file(folder / "model.safetensors")).items():
            values = from_gguf[name.replace("language_model.", "")].numpy()
            np.testing.assert_allclose(values[:TOKENS], expected.float()[:TOKENS], rtol=1e-6, atol=2e-7, err_msg=name)


class _Traits(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in ("block_values", "interleave", "block_bytes")),
        ("is_quantized", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)),
    ]


def ggml_traits(type):
    find = ctypes.CFUNCTYPE(ctypes.POINTER(_Traits), ctypes.c_int)(("ggml_get_type_traits", llama_cpp.llama_cpp._lib))
    return find(TYPES[type].ggml_id).contents


@pytest.mark.parametrize("type", ["Q1_0", "Q2_0", "F8_E4M3"])
@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_types_that_gguf_lacks_agree_with_ggml(instruction_set, type):
    kernels = _native.Kernels.named(instruction_set)
    traits, (rows, columns) = ggml_traits(type), (37, 256)
    assert traits.name.decode().upper() == type
    blocks = np.random.default_rng(0).integers(
        0, 256, (rows * columns // traits.block_values, traits.block_bytes), np.uint8
    )
    if traits.block_values > 1:
        blocks[:, 1] = blocks[:, 1] & 0x8F | 0x30  # a moderate scale
    else:
        blocks[blocks & 0x7F == 0x7F] = 0  # not a number
    expected, values = np.empty((2, rows, columns), np.float32)
    traits.to_float(blocks.ctypes.data, expected.ctypes.data, expected.size)
    matrix = kernels.matrix(type, blocks.ravel(), columns, 0, 1, rows)
    matrix.dequantize(values)
    np.testing.assert_array_equal(values, expected)
    for tokens in (1, 9):
        inputs = exact_inputs(tokens, columns)
        assert_same_sums(product(kernels, matrix, inputs), inputs, expected.astype(np.float64))


def test_scale_siblings_multiply_as_in_llama_cpp(tiny, tmp_path):
    model, path = tiny("qwen3_moe"), tmp_path / "scaled.gguf"
    with edited_gguf(model.gguf, path) as scaled:
        scaled.put("blk.0.attn_v.scale", [3.0])
        scaled.put("blk.1.attn_output.scale", [0.25])
        scaled.put("blk.0.ffn_up_exps.scale", np.linspace(0.5, 4, 8))
        scaled.put("blk.1.ffn_down_exps.scale", np.linspace(4, 0.5, 8))
    reference = copy.deepcopy(model.reference).requires_grad_(False)
    first, second = reference.model.layers
    first.self_attn.v_proj.weight *= 3
    second.self_attn.o_proj.weight *= 0.25
    first.mlp.experts.gate_up_proj[:, 32:] *= torch.linspace(0.5, 4, 8)[:, None, None]
    second.mlp.experts.down_proj *= torch.linspace(4, 0.5, 8)[:, None, None]
    expected = TinyModel(None, reference).logits()
    assert_close(llama_cpp_logits(path), expected, ROUNDED)
    assert_close(logits_of(path), expected)
