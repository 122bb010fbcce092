"""The short cuts that a transformers model takes in small steps must not show."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import peft
import pytest
import torch
import transformers
from tiny import FAMILIES, TOKEN_IDS

import hybridload
from hybridload import HybridLoadError

IDS = torch.tensor([TOKEN_IDS])
GREEDY = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": [], "return_dict_in_generate": True}


def load(path):
    return hybridload.load_transformers(path, threads=1, device="cpu")


def generated_logits(model):
    return torch.cat(model.generate(IDS[:, :8], output_logits=True, **GREEDY).logits)


def gradient_of_a_square(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.square().sum(), x)[0]


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def test_torch_has_one_thread_during_a_small_step_and_gets_the_others_back(tiny, two_threads):
    model, seen = load(tiny().gguf), []
    model.model.norm.register_forward_hook(lambda *_: seen.append(torch.get_num_threads()))
    with torch.no_grad():
        model(IDS[:, :1])
        model(IDS.repeat(1, 4))
        with pytest.raises(HybridLoadError, match="outside the vocabulary"):
            model(torch.tensor([[320]]))
    assert torch.get_num_threads() == 2
    model.generate(IDS.repeat(1, 4), max_new_tokens=2, eos_token_id=[])
    assert (seen, torch.get_num_threads()) == ([1, 2, 2, 1], 2)
    model.model.norm.register_forward_hook(mock.Mock(side_effect=KeyboardInterrupt))
    with torch.no_grad(), pytest.raises(KeyboardInterrupt):
        model(IDS[:, :1])
    assert torch.get_num_threads() == 2


def test_a_step_is_not_small_once_the_cache_is_long(tiny, two_threads):
    model, seen = load(tiny().gguf), []
    model.model.norm.register_forward_hook(lambda *_: seen.append(torch.get_num_threads()))
    model.generate(IDS.repeat(128, 3), max_new_tokens=2, eos_token_id=[])
    assert seen == [2, 2]


def test_a_thread_that_starts_during_a_step_gets_all_threads_afterwards(tiny, two_threads):
    model, first = load(tiny().gguf), threading.get_ident()

    @torch.no_grad()
    def step():
        model(IDS[:, :1])
        return torch.get_num_threads()

    def start_another(*_):
        if threading.get_ident() == first:
            counts.append(pool.submit(step).result())

    with ThreadPoolExecutor(1) as pool:
        counts = []
        model.model.norm.register_forward_hook(start_another)
        counts.append(step())
    assert counts == [2, 2]


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "minicpm"])
def test_short_cuts_change_no_bit(tiny, family):
    model = load(tiny(family).gguf)
    with_short_cuts = generated_logits(model)
    model.model.norm.register_forward_hook(lambda *_: None)
    assert torch.equal(with_short_cuts, generated_logits(model))


def test_a_stock_model_skips_autograd_also_with_an_adapter(tiny, monkeypatch):
    model = peft.get_peft_model(load(tiny().gguf), peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))
    tracked, silu = [], torch.nn.functional.silu
    monkeypatch.setattr(torch.nn.functional, "silu", lambda x: tracked.append(x[0]._is_view()) or silu(x))
    generated_logits(model)
    assert set(tracked) == {False}
    model(IDS)
    assert tracked[-1]


def test_a_stock_model_finds_its_children_at_the_first_attempt(tiny, monkeypatch):
    model, missed, find = load(tiny().gguf), set(), torch.nn.Module.__getattr__
    monkeypatch.setattr(torch.nn.Module, "__getattr__", lambda self, name: missed.add(name) or find(self, name))
    generated_logits(model)
    assert "q_proj" not in missed
    model(IDS)
    assert "q_proj" in missed


def test_an_adapter_gets_gradients_after_generating_in_the_same_autocast(tiny):
    model = peft.get_peft_model(load(tiny().gguf), peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))
    with torch.autocast("cpu", torch.bfloat16):
        generated_logits(model)
        loss = model(IDS, labels=IDS).loss
    loss.backward()
    assert {each.grad is not None for each in model.parameters() if each.requires_grad} == {True}


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # the oldest transformers has no other name
def test_autograd_notices_a_write_to_the_callers_cache(tiny):
    model = load(tiny().gguf)
    cache = transformers.StaticCache(model.config, 32)
    with torch.no_grad():
        model(IDS[:, :4], past_key_values=cache)
    loss = (cache.layers[0].keys * torch.ones((), requires_grad=True)).sum()
    model.generate(IDS[:, :8], past_key_values=cache, **GREEDY)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_attention_function_of_the_callers_can_take_gradients(tiny, monkeypatch):
    model, functions = load(tiny().gguf), transformers.AttentionInterface._global_mapping
    plain, sdpa = generated_logits(model), functions["sdpa"]

    def attend(module, queries, *others, **options):
        return sdpa(module, gradient_of_a_square(queries) / 2, *others, **options)

    monkeypatch.setitem(functions, "sdpa", attend)
    assert torch.equal(generated_logits(model), plain)


def test_what_generate_returns_can_be_trained_on(tiny):
    output = load(tiny().gguf).generate(IDS[:, :8], output_hidden_states=True, **GREEDY)
    for tensor in (output.hidden_states[-1][1], output.past_key_values.layers[0].keys):
        factors = torch.ones_like(tensor, requires_grad=True)
        (tensor * factors).sum().backward()
        assert torch.equal(factors.grad, tensor)


class Steered(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return gradient_of_a_square(self.inner(x))


@pytest.mark.parametrize("through", ["hook", "global hook", "method", "module"])
def test_the_callers_code_can_take_gradients_inside_generate(tiny, through, request):
    model = load(tiny().gguf)
    norm, plain = model.model.norm, generated_logits(model)

    def hook(module, _, output):
        return gradient_of_a_square(output) if module is norm else None

    match through:
        case "hook":
            norm.register_forward_hook(hook)
        case "global hook":
            request.addfinalizer(torch.nn.modules.module.register_module_forward_hook(hook).remove)
        case "method":
            norm.forward = lambda x: gradient_of_a_square(type(norm).forward(norm, x))
        case "module":
            model.model.norm = Steered(norm)
    torch.testing.assert_close(generated_logits(model), 2 * plain)


def test_a_module_can_be_exchanged_after_an_interrupted_generate(tiny):
    model, other = load(tiny().gguf), torch.nn.Identity()
    with pytest.raises(KeyboardInterrupt):
        model.generate(IDS[:, :8], streamer=mock.Mock(**{"put.side_effect": [None, KeyboardInterrupt]}), **GREEDY)
    model.model.add_module("norm", other)
    assert model.model.norm is other


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_torch_compile_steps_around_the_leaves(tiny):
    model = load(tiny("mixtral").gguf)
    expected = generated_logits(model)
    model.forward = torch.compile(model.forward, backend="eager")
    assert torch.equal(generated_logits(model), expected)
