"""Every kernel under every instruction set, against `gguf` and NumPy. It needs nothing else, so wheels run it too."""

import gguf
import numpy as np
import pytest
from support.products import FLOATS, QUANTIZED, assert_same_sums, exact_inputs, product, random_matrix, run, slot

from hybridload import _native


@pytest.fixture(params=_native.instruction_sets())
def kernels(request):
    return _native.Kernels.named(request.param)


def test_the_list_has_every_type_that_gguf_can_dequantize():
    known = {each.name for each in gguf.quants._type_traits}
    assert known - {"Q1_0", "Q2_0", "F8_E4M3"} <= {*QUANTIZED, *FLOATS}


@pytest.mark.parametrize("type", QUANTIZED + FLOATS)
def test_dequantizing_agrees_with_gguf(kernels, type):
    data, expected = random_matrix(type, 37, 768)
    values = np.empty((37, 768), np.float32)
    kernels.matrix(type, data, 768, 0, 1, 37).dequantize(values)
    np.testing.assert_allclose(values, expected, rtol=1e-6, atol=1e-6 * np.abs(expected).max())


@pytest.mark.parametrize("type", QUANTIZED + FLOATS)
def test_products_agree_with_gguf_for_any_number_of_tokens(kernels, type):
    data, weights = random_matrix(type, 75, 512)
    matrix = kernels.matrix(type, data, 512, 0, 1, 75)
    for tokens in (1, 2, 3, 4, 5, 7, 13, 40):
        inputs = exact_inputs(tokens, 512)
        assert_same_sums(product(kernels, matrix, inputs), inputs, weights)


@pytest.mark.parametrize("type", ["Q8_0", "Q6_K", "Q4_K", "IQ4_XS", "Q2_K"])
def test_the_largest_codes_do_not_overflow(kernels, type):
    stored_type = gguf.GGMLQuantizationType[type]
    row_bytes = gguf.quant_shape_to_byte_shape((256,), stored_type)[0]
    data = np.repeat(np.array([0x80, 0xBF, 0x3F, 0xEF, 0x30], np.uint8), row_bytes).reshape(5, -1)
    inputs = np.array([[127.0] * 256, [-127.0] * 256] * 4)
    result = product(kernels, kernels.matrix(type, data.ravel(), 256, 0, 1, 5), inputs)
    assert_same_sums(result, inputs, gguf.dequantize(data, stored_type).astype(np.float64))


@pytest.mark.parametrize("type", ["Q4_K", "Q6_K", "Q8_0", "BF16"])
def test_neither_batching_nor_threads_change_a_bit(kernels, type):
    matrix = kernels.matrix(type, random_matrix(type, 200, 512)[0], 512, 0, 1, 200)
    inputs = np.random.default_rng(0).standard_normal((300, 512))
    together = product(kernels, matrix, inputs)
    np.testing.assert_array_equal(product(kernels, matrix, inputs, threads=64), together)
    for tokens in (1, 2, 3, 9):
        np.testing.assert_array_equal(product(kernels, matrix, inputs[:tokens], threads=3), together[:tokens])


@pytest.mark.parametrize("type", QUANTIZED + FLOATS)
def test_every_contender_of_the_automatic_choice_gives_the_same_bits(type):
    """The products are so many that each instruction set and each way of reading gets its turn."""
    data, inputs = random_matrix(type, 1000, 1024)[0], np.random.default_rng(0).standard_normal((9, 1024))
    best, automatic = _native.Kernels.named(_native.instruction_sets()[0]), _native.Kernels.automatic()
    expected = product(best, best.matrix(type, data, 1024, 0, 1, 1000), inputs)
    matrix = automatic.matrix(type, data, 1024, 0, 1, 1000)
    for tokens in [1, 3, 9] * 12:
        np.testing.assert_array_equal(product(automatic, matrix, inputs[:tokens], threads=1), expected[:tokens])


@pytest.mark.parametrize("type", FLOATS)
def test_float_matrices_may_have_any_width_and_be_transposed_or_strided(kernels, type):
    data, weights = random_matrix(type, 50, 70)
    for tokens in (1, 9):
        inputs = exact_inputs(tokens, 70)
        assert_same_sums(product(kernels, kernels.matrix(type, data, 70, 1, 2, 25), inputs), inputs, weights[1::2])
        transposed = kernels.matrix(type, data, 70, 1, 2, 35, True)
        assert_same_sums(product(kernels, transposed, inputs[:, :50]), inputs[:, :50], weights.T[1::2])


def test_a_nan_among_the_inputs_is_not_lost_in_rounding(kernels):
    inputs = exact_inputs(1, 256)
    inputs[0, 5] = np.nan
    assert np.isnan(
        product(kernels, kernels.matrix("Q8_0", random_matrix("Q8_0", 8, 256)[0], 256, 0, 1, 8), inputs)
    ).all()


@pytest.mark.parametrize("type", ["F16", "BF16", "Q8_0", "Q4_0"])
def test_quantizing_gives_the_bytes_of_gguf(kernels, type):
    values = np.random.default_rng(0).standard_normal((20, 256), np.float32)
    values[3] = 0
    expected = gguf.quantize(values, gguf.GGMLQuantizationType[type]).view(np.uint8)
    packed = np.empty(expected.size, np.uint8)
    kernels.quantize(type, values.ravel(), packed)
    np.testing.assert_array_equal(packed, expected.ravel())


@pytest.mark.parametrize("tokens", [1, 3, 50])
@pytest.mark.parametrize(("type", "width", "bound"), [("F32", 200, 1e-5), ("Q4_K", 256, 0.03)])
def test_the_expert_operation_mixes_the_chosen_experts(kernels, type, width, bound, tokens):
    """For Q4_K, activations are rounded to 8 bits twice."""
    generator = np.random.default_rng(tokens)
    stored = [[random_matrix(type, width, width, 3 * expert + each) for each in range(3)] for expert in range(4)]
    experts = [tuple(kernels.matrix(type, data, width, 0, 1, width) for data, _ in each) for each in stored]
    inputs = generator.standard_normal((tokens, width)) / 100
    chosen, weights = np.argsort(generator.random((tokens, 4)))[:, :2], generator.random((tokens, 2))

    expected = np.zeros((tokens, width))
    for token, choice in np.ndindex(chosen.shape):
        gate, up, down = (values for _, values in stored[chosen[token, choice]])
        gates = gate @ inputs[token]
        expected[token] += weights[token, choice] * down @ (gates / (1 + np.exp(-gates)) * (up @ inputs[token]))

    program, cache = _native.Program(), _native.ExpertCache(0, 0)
    gating, choices = _native.Gating(_native.Activation.silu, 1, 0), slot(width, 2, heads=2)
    machine, rows = _native.Machine(kernels, 2), np.hstack([inputs, chosen, weights, inputs], dtype=np.float32)
    layer = _native.Experts(machine, experts, [[], [], []], gating, cache, cache.add_expert_layer([[]] * 4))
    program.start_experts(slot(0, width), layer, choices, slot(width + 4, width), None)
    program.add(_native.Operation.FinishExperts())
    program.run(machine, rows, [_native.Span(0, 0, tokens, 0)])
    mixed = rows[:, width + 4 :]
    assert np.linalg.norm(mixed - expected) < bound * np.linalg.norm(expected)


def test_token_operations_are_fused_but_not_across_a_cut(kernels):
    program, cuts = _native.Program(), []
    for scales in ([1, 2], [4]):
        for scale in scales:
            program.add(_native.Operation.Add(slot(400, 400), slot(0, 400), scale))
        cuts.append(program.cut())
    assert cuts == [1, 2]
    inputs = exact_inputs(50, 400)
    np.testing.assert_array_equal(run(kernels, program, inputs, 400, threads=3, steps=(0, 1)), 3 * inputs)
    np.testing.assert_array_equal(run(kernels, program, inputs, 400, threads=3), 7 * inputs)


def plain_attention(queries, keys, values, window=0, sinks=()):
    """[tokens, heads, width], with each KV head repeated for its query heads."""
    keys, values = (np.repeat(each, queries.shape[1] // keys.shape[1], axis=1) for each in (keys, values))
    scores = np.einsum("qhw,khw->hqk", queries, keys, optimize=True) * 0.125
    distance = np.subtract.outer(np.arange(len(queries)), np.arange(len(queries)))
    scores[:, (distance < 0) | (distance >= (window or len(queries)))] = -np.inf
    weights = np.exp(scores - (top := scores.max(axis=2, keepdims=True)))
    total = weights.sum(axis=2, keepdims=True) + (np.exp(np.reshape(sinks, (-1, 1, 1)) - top) if sinks else 0)
    return np.einsum("hqk,khw->qhw", weights / total, values, optimize=True).reshape(len(queries), -1)


def attention(width, state, *, is_latent=False, **fields):
    """Six query heads, two key heads and two value heads, and then the output. Latent keys double as the values."""
    inputs = slot(0, width, 6), slot(6 * width, width, 2), None if is_latent else slot(8 * width, width, 2)
    absent = dict.fromkeys(("sinks", "selection", "rule", "totals", "earlier_totals", "ahead"))
    return _native.Operation.Attend(*inputs, 0.125, state, slot(10 * width, width, 6), stores=True, **absent | fields)


def attended(kernels, heads, cuts, type="F16", *, threads=1, window=0, **fields):
    """Feeds [tokens, 10 heads, width] to a cache that is full of stale bytes, in chunks that start at `cuts`."""
    program, width = _native.Program(), heads.shape[2]
    program.add(attention(width, _native.State(0, type, window=window), **fields))
    state = {"states": [np.full(2**21, 0xFF, np.uint8)], "page_tables": np.array([[5, 0, 3]], np.int32)}
    rows = heads.reshape(len(heads), -1)
    chunks = zip([0, *cuts], np.split(rows, cuts))
    return np.vstack(
        [run(kernels, program, each, 6 * width, threads=threads, position=at, **state) for at, each in chunks]
    )


def errors_by_token(actual, expected):
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


def test_an_operation_is_checked_before_any_device_takes_it():
    attention(64, _native.State(0), selection=slot(1024, 9))
    with pytest.raises(ValueError, match="do not go together"):
        attention(64, _native.State(0, window=100), selection=slot(1024, 9))
    with pytest.raises(ValueError, match="outside its slot"):
        _native.Operation.Gather(slot(0, 2), np.int32([0, 2]), slot(16, 2))


@pytest.mark.parametrize(("window", "sinks"), [(0, []), (100, [0.5, -1, 2, 0, 1, 3])])
@pytest.mark.parametrize(("type", "bound"), [("F16", 2e-3), ("Q8_0", 0.02)])
@pytest.mark.parametrize("width", [64, 80])
def test_attention_agrees_with_numpy_across_chunks(kernels, width, type, bound, window, sinks):
    heads = np.random.default_rng(0).standard_normal((600, 10, width))
    mixed = attended(kernels, heads, [1, 300, 301, 305, 599], type, threads=2, window=window, sinks=np.float32(sinks))
    expected = plain_attention(heads[:, :6], heads[:, 6:8], heads[:, 8:], window, sinks)
    assert errors_by_token(mixed, expected).max() < bound


@pytest.mark.parametrize(("type", "bound"), [("F16", 2e-3), ("Q8_0", 0.02)])
def test_latent_attention_agrees_with_numpy_where_each_group_has_another_scale(kernels, type, bound):
    generator = np.random.default_rng(0)
    heads = generator.standard_normal((300, 10, 96))
    heads[:, 6:8] *= np.repeat(generator.uniform(0.1, 1, (300, 2, 3)), 32, axis=2)
    expected = plain_attention(heads[:, :6], heads[:, 6:8], heads[:, 6:8])
    assert errors_by_token(attended(kernels, heads, [1, 299], type, is_latent=True), expected).max() < bound


def test_attention_is_as_exact_as_an_f16_cache_with_outliers_and_an_attention_sink(kernels):
    """As in trained models: a few channels of the keys have large offsets, and the first token draws most weight."""
    generator = np.random.default_rng(0)
    heads = generator.standard_normal((600, 10, 64))
    queries, keys, values = heads[:, :6], heads[:, 6:8], heads[:, 8:]
    keys[..., [3, 35]] += [150, -90]
    queries[..., [3, 35, 7]] += [3, 5, 20]
    keys[0, :, 7] += 4
    values[..., 11] *= 10
    values *= np.exp(generator.standard_normal((600, 2, 1)))
    values[0] *= 0.01
    expected = plain_attention(queries, keys, values)
    in_f16 = plain_attention(queries, *(each.astype(np.float16).astype(float) for each in (keys, values)))
    assert errors_by_token(attended(kernels, heads, []), expected).mean() < errors_by_token(in_f16, expected).mean()


@pytest.mark.parametrize("is_latent", [False, True])
@pytest.mark.parametrize("type", ["F16", "Q8_0"])
@pytest.mark.parametrize("magnitude", [0, 127 / 4096, 127 * 256])
def test_the_largest_sums_of_attention_do_not_overflow(kernels, magnitude, type, is_latent):
    """Every query is parallel to every key, and all weights and values are the largest of their kind."""
    heads = np.full((300, 10, 128), float(magnitude))
    heads[:, :6] = 1 / (magnitude or 1)
    heads[-1, 6:] *= -1  # a wrapped sum would put its score above the others
    mixed = attended(kernels, heads, [], type, is_latent=is_latent)
    np.testing.assert_allclose(mixed, magnitude, rtol=1e-3)


@pytest.mark.parametrize("is_latent", [False, True])
@pytest.mark.parametrize("type", ["F16", "Q8_0"])
def test_neither_chunks_nor_threads_nor_the_width_of_vectors_change_a_bit_of_attention(type, is_latent):
    heads = np.random.default_rng(0).standard_normal((700, 10, 96))
    names = [name for name in _native.instruction_sets() if "avx" in name] or _native.instruction_sets()[:1]
    expected = attended(_native.Kernels.named(names[0]), heads, [], type, is_latent=is_latent)
    for name, threads in zip(names * 3, [64, 1, 3, 2]):
        cuts = [1, 63, 65, 255, 257, 258, 520, 521, 530, 699]
        mixed = attended(_native.Kernels.named(name), heads, cuts, type, threads=threads, is_latent=is_latent)
        np.testing.assert_array_equal(mixed, expected)


def test_many_heads_at_a_long_context_are_spread_in_rounds_with_the_same_bits():
    """The partial sums of three tokens of DeepSeek-V3's heads outgrow the memory for one round."""
    kernels, generator = _native.Kernels.automatic(), np.random.default_rng(0)
    heads, width, position = 128, 512, 21 * 256 - 3
    latents = generator.standard_normal((position + 3, width), np.float32).astype(np.float16)
    queries = generator.standard_normal((3, heads * width), np.float32)
    absent = dict.fromkeys(("sinks", "selection", "rule", "totals", "earlier_totals", "ahead"))
    inputs, output = (slot(0, width, heads), slot(heads * width, width), None), slot((heads + 1) * width, width, heads)
    program = _native.Program()
    program.add(_native.Operation.Attend(*inputs, 0.125, _native.State(0), output, stores=True, **absent))
    state = {"states": [latents.view(np.uint8).ravel()], "page_tables": np.arange(21, dtype=np.int32)[None]}
    rows = np.hstack([queries, latents[position:]])
    alone, spread = (run(kernels, program, rows, heads * width, threads=n, position=position, **state) for n in (1, 4))
    np.testing.assert_array_equal(spread, alone)
    weights = np.exp(0.125 * queries[-1].reshape(heads, width) @ (latents := latents.astype(np.float32)).T)
    assert errors_by_token(spread[-1].reshape(heads, width), weights @ latents / weights.sum(1)[:, None]).max() < 2e-3


def test_a_matrix_cannot_reach_past_its_bytes(kernels):
    data = np.zeros(10 * 34, np.uint8)
    for columns, first, step, rows in [(32, 0, 1, 11), (32, 9, 1, 2), (32, 0, 2, 6), (32, -1, 1, 1), (33, 0, 1, 1)]:
        with pytest.raises(ValueError):
            kernels.matrix("Q8_0", data, columns, first, step, rows)
