"""Packed layers as functions of torch tensors, on the CPU and on a GPU, against transformers."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import hybridload
from hybridload.integrations import torch_layers as base
from hybridload.integrations.placement import placed_layers
from hybridload.loading.devices import choose_gpus
from hybridload.loading.load import open_to_run
from hybridload.options import LoadOptions


@pytest.fixture
def layers_of(device):
    def get(path):
        options = LoadOptions(device=device, threads=1)
        with placed_layers(open_to_run(path, options)[1], options, choose_gpus(options)) as layers:
            return layers

    torch.manual_seed(0)
    return get


def linear(layers, layer, role):
    return layers.linear(layers.parts.view(f"blk.{layer}.{role}.weight"), layer)


def assert_same_with_gradients(ours, theirs, *inputs):
    results = []
    for function in (ours, theirs):
        leaves = [each.clone().requires_grad_(each.is_floating_point()) for each in inputs]
        output = function(*leaves).mul_(2)  # callers change results in place
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        gradients = torch.autograd.grad(output, [each for each in leaves if each.requires_grad], direction)
        results.append([output.detach(), *gradients])
    for actual, expected in zip(*results):
        assert actual.shape == expected.shape
        assert (actual - expected).norm() < 0.01 * expected.norm()


def test_gradients_pass_through_a_linear_layer(tiny, layers_of, monkeypatch):
    monkeypatch.setattr(base, "SLAB", 1000)  # several slabs
    model = tiny("qwen3_5_moe")  # its GGUF has the output's columns in another order
    product = linear(layers_of(model.gguf), 0, "ssm_out")
    for shape in [(96,), (2, 3, 96), (600, 96)]:
        assert_same_with_gradients(product, model.reference.model.layers[0].linear_attn.out_proj, torch.randn(shape))
    x = torch.randn(1, 1, 96)
    assert torch.equal(product(x), product(x.clone().requires_grad_()))
    assert (product(x.expand(20, 1, 96) * 1e7)[-1] / 1e7 - product(x)).norm() < 0.01 * product(
        x
    ).norm()  # beyond F16's range
    assert product(torch.ones(0, 2, 96, dtype=torch.bfloat16)).dtype == torch.bfloat16
    with pytest.raises(hybridload.HybridLoadError, match="is 95 wide"):
        product(torch.ones(95))


def test_a_linear_layer_reads_its_input_however_it_lies_in_memory(tiny, layers_of):
    product = linear(layers_of(tiny().gguf), 0, "ffn_up")
    reference, values = tiny().reference.model.layers[0].mlp.up_proj, torch.randn(4, 64, 128)
    strided = [values[:, :, 0], values[1, :, 64:], values[1, :, :5].T, values[1, :1, :64].expand(3, 64)]
    for x in [*strided, values[2, 3:4, 1:65], values[0, 0, :64].double(), values[0, :0, ::2], values[:, :0, :64]]:
        assert product(x).dtype == x.dtype
        assert torch.equal(product(x), product(x.clone(memory_format=torch.contiguous_format)))
        assert (product(x) - reference(x.float())).norm() <= 0.01 * reference(x.float()).norm()
    x = values[0, :3, :64].contiguous()
    assert torch.equal(product(TwoTensor(x, x.clone())[-1:]), product(x[-1:]))  # it has an offset, but no memory


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_gradients_reach_the_inputs_and_routing_weights_of_experts(tiny, layers_of, family):
    bank, reference = layers_of(tiny(family).folder).experts(1), tiny(family).reference.model.layers[1].mlp.experts
    weights, numbers = torch.rand(520, 8).topk(2)
    assert_same_with_gradients(bank, reference, torch.randn(520, 64), numbers, weights)


def test_a_choice_with_a_negative_number_is_left_out_and_one_past_the_last_is_refused(tiny, layers_of):
    bank, reference = (
        layers_of(tiny("mixtral").folder).experts(0),
        tiny("mixtral").reference.model.layers[0].mlp.experts,
    )
    for tokens in (2, 20):
        x, weights = torch.randn(tokens, 64), torch.rand(tokens, 3)
        numbers = torch.tensor([[5, -1, 2]]).repeat(tokens, 1)
        expected = reference(x, numbers[:, ::2], weights[:, ::2])
        assert (bank(x, numbers, weights) - expected).norm() < 0.01 * expected.norm()
    with pytest.raises(IndexError, match="past the last"):
        bank(x, numbers + 3, weights)


def test_an_embedding_keeps_the_shape_of_its_ids_and_checks_them(tiny, layers_of):
    table, ids = layers_of(tiny().folder).embedding("token_embd.weight"), torch.tensor([[1, 319, 7], [0, 0, 5]])
    assert torch.equal(table(ids), tiny().reference.model.embed_tokens(ids))
    with pytest.raises(hybridload.HybridLoadError, match="320 is outside the vocabulary"):
        table(ids + 1)
