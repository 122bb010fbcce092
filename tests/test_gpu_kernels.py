"""The kernels of csrc/cuda against `gguf` and NumPy: on the emulator, and with `-m cuda` on a GPU."""

import importlib
import os

import numpy as np
import pytest
import torch
from emulated_gpu import EITHER, emulated
from test_kernels import FLOATS, QUANTIZED, assert_same_sums, random_matrix

from hybridload.backends.torch.matrices import Matrices
from hybridload.backends.torch.packing import Form
from hybridload.formats.types import TYPES
from hybridload.kernels import kernels

FP8 = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
EVERY_TYPE = [name for name, type in TYPES.items() if type.runnable]


@pytest.fixture(params=EITHER)
def gpu(request):
    return request.param()


def packed_and_values(type, rows, columns, seed=0):
    generator = np.random.default_rng(seed)
    if type in QUANTIZED + FLOATS:
        return random_matrix(type, rows, columns, seed)
    if type in FP8:
        values = torch.from_numpy(generator.standard_normal((rows, columns))).to(FP8[type])
        return values.view(torch.uint8).numpy().ravel(), values.double().numpy()
    if type == "F4_E2M1":
        codes = generator.integers(0, 16, (rows, columns), np.uint8)
        return (codes[:, ::2] | codes[:, 1::2] << 4).ravel(), E2M1[codes]
    bits = {"Q1_0": 1, "Q2_0": 2}[type]  # an f16 scale, then 16 bytes of codes from the lowest bit up
    codes = generator.integers(0, 2**bits, (rows * columns * bits // 128, 16, 8 // bits))
    scales = generator.standard_normal((len(codes), 1)).astype(np.float16)
    data = np.hstack([scales.view(np.uint8), (codes << np.arange(0, 8, bits)).sum(2).astype(np.uint8)])
    levels = codes.reshape(len(codes), -1) * (2 if bits == 1 else 1) - 1
    return data.ravel(), (levels * scales.astype(np.float64)).reshape(rows, columns)


def upload(gpu, form, *matrices):
    """With a gap between them, as between the `up` matrices of a cache's slots."""
    memory = np.full((len(matrices), form.size + 48), 255, np.uint8)
    for row, data in zip(memory, matrices):
        row[: data.size] = data
    return Matrices(gpu, form, gpu.from_host(torch.from_numpy(memory)))


def multiply(matrices, inputs, slots=None):
    gpu = matrices.gpu
    slots = None if slots is None else gpu.from_host(torch.tensor(slots, dtype=torch.int32))
    return gpu.to_host(matrices.multiply(gpu.from_host(torch.from_numpy(inputs)), slots)).numpy()


def assert_dequantizes(matrices, rows, expected):
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        values = matrices.gpu.to_host(matrices.dequantize(rows, dtype)).double().numpy()
        rounding = max(1e-6, 0.501 * torch.finfo(dtype).eps)
        np.testing.assert_allclose(values, expected, rtol=rounding, atol=1e-6 * np.abs(expected).max())


def random_inputs(tokens, columns):
    return np.random.default_rng(tokens).standard_normal((tokens, columns), np.float32)


@pytest.mark.parametrize("type", EVERY_TYPE)
def test_every_type_is_dequantized_and_multiplied(gpu, type):
    data, weights = packed_and_values(type, 37, 768)
    matrix, inputs = upload(gpu, Form(type, 37, 768), data), random_inputs(3, 768)
    assert_dequantizes(matrix, range(2, 37), weights[None, 2:])
    assert_same_sums(multiply(matrix, inputs), inputs, weights)


@pytest.mark.parametrize(
    ("type", "rows", "columns"),
    [("Q4_K", 1, 256), ("Q6_K", 9, 33 * 256), ("Q8_0", 300, 32), ("Q5_0", 5, 96), ("BF16", 50, 70), ("F8_E4M3", 3, 1)],
)
def test_matrices_may_have_any_shape(gpu, type, rows, columns):
    data, weights = packed_and_values(type, rows, columns)
    matrix, inputs = upload(gpu, Form(type, rows, columns), data), random_inputs(2, columns)
    assert_dequantizes(matrix, range(rows), weights[None])
    assert_same_sums(multiply(matrix, inputs), inputs, weights)
    assert multiply(matrix, inputs[:0]).shape == (0, rows)


@pytest.mark.parametrize("type", ["Q4_K", "Q6_K", "MXFP4", "F16"])
def test_the_batched_product_takes_each_tokens_own_matrices(gpu, type):
    packed, weights = zip(*(packed_and_values(type, 20, 256, seed) for seed in range(4)))
    matrices, inputs = upload(gpu, Form(type, 20, 256), *packed), random_inputs(3, 256)
    slots = [[3, 0], [-1, 3], [1, 2]]
    products = multiply(matrices, inputs, slots).reshape(3, 2, 20)
    for token, choice in np.ndindex(3, 2):
        chosen = weights[slots[token][choice]] * (slots[token][choice] >= 0)
        assert_same_sums(products[token, choice], inputs[token], chosen)
    assert_dequantizes(matrices, range(5, 9), np.stack(weights)[:, 5:9])


@pytest.mark.parametrize(
    ("type", "columns", "block", "exponents"),
    [("F8_E4M3", 160, (16, 64), False), ("F8_E5M2", 70, (1, 70), False), ("F4_E2M1", 96, (1, 32), True)],
)
def test_scales_may_lie_apart(gpu, type, columns, block, exponents):
    data, weights = packed_and_values(type, 40, columns)
    powers = np.random.default_rng(0).integers(120, 130, (-(-40 // block[0]), -(-columns // block[1])), np.uint8)
    scales = 2.0 ** (powers - 127.0) * (1 if exponents else 1.25)
    weights = weights * np.kron(scales, np.ones(block))[:40, :columns]
    start = Form(type, 40, columns).size
    stored = (powers if exponents else scales.astype(np.float32)).ravel().view(np.uint8)
    data = np.concatenate([np.resize(data, start), stored])
    matrix, inputs = upload(gpu, Form(type, 40, columns, start, exponents, *block), data), random_inputs(2, columns)
    assert_dequantizes(matrix, range(17, 40), weights[None, 17:])
    assert_same_sums(multiply(matrix, inputs), inputs, weights)


def test_gpu_and_cpu_dequantize_any_bytes_alike(gpu):
    """Random bytes have NaN, infinite and subnormal scales too."""
    for type in EVERY_TYPE:
        data = np.random.default_rng(0).integers(0, 256, TYPES[type].bytes_of(64 * 256), np.uint8)
        kernels().matrix(type, data, 256, 0, 1, 64).dequantize(expected := np.empty((64, 256), np.float32))
        values = gpu.to_host(upload(gpu, Form(type, 64, 256), data).dequantize(range(64), torch.float32))[0].numpy()
        np.testing.assert_allclose(values, expected, rtol=1e-3, err_msg=type)  # a GPU rounds a * b - c only once


def test_launchers_refuse_what_would_fault():
    gpu, data = emulated(), np.zeros(340, np.uint8)
    matrix = upload(gpu, Form("Q8_0", 10, 32), data)
    for matrices, rows, problem in [
        (matrix, range(5, 11), "outside the matrix"),
        (Matrices(gpu, matrix.form, matrix.memory[:, 2:]), range(1), "not aligned"),
        (Matrices(gpu, Form("Q8_0", 5, 48), matrix.memory), range(1), "split a block"),
        (Matrices(gpu, Form("Q8_K", 1, 256), matrix.memory), range(1), "no such type"),
    ]:
        with pytest.raises(ValueError, match=problem):
            matrices.dequantize(rows, torch.float32)


@pytest.mark.skipif(os.environ.get("HYBRIDLOAD_CUDA") != "1", reason="HYBRIDLOAD_CUDA=1 builds the CUDA extension")
def test_the_cuda_extension_imports_and_has_the_emulators_interface():
    for name in ("dequantize", "multiply"):
        built = getattr(importlib.import_module("hybridload._cuda"), name)
        assert built.__doc__ == getattr(emulated().kernels, name).__doc__
