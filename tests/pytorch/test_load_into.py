import re

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import ROOT
from support.kimi_k3 import with_queries_folded
from support.tiny import RUN_BY_TRANSFORMERS, TOKEN_IDS, auto_class, edit_json
from torch import nn

import hybridload
from hybridload import HybridLoadError
from hybridload.integrations import load_into as slices


def skeleton(model, device="meta", **options):
    with torch.device(device):
        config = type(model.reference.config).from_dict(model.reference.config.to_dict())
        return auto_class(config).from_config(config, **options).eval()


def holding(tensors):
    """A bare module with parameters of these names."""
    root = nn.Module()
    for name, tensor in tensors.items():
        *path, attribute = name.split(".")
        module = root
        for step in path:
            if step not in module._modules:
                module.add_module(step, nn.Module())
            module = module._modules[step]
        module.register_parameter(attribute, nn.Parameter(torch.zeros(tensor.shape)))
    return root


def assert_holds(module, expected, **tolerances):
    torch.testing.assert_close(dict(module.state_dict()), dict(expected), **{"rtol": 0, "atol": 0, **tolerances})


@pytest.mark.parametrize("source", ["folder", "gguf"])
@pytest.mark.parametrize("family", RUN_BY_TRANSFORMERS)
@pytest.mark.slow
def test_every_family_fills_its_transformers_model_on_the_meta_device(tiny, family, source):
    model = tiny(family)
    filled = hybridload.load_into(skeleton(model), getattr(model, source))
    expected = (with_queries_folded if source == "gguf" else dict)(model.reference.state_dict())
    assert_holds(filled, expected, atol=1e-6)  # GGUF stores some vectors plus 1, or exponentiated
    with torch.no_grad():
        np.testing.assert_allclose(filled(torch.tensor([TOKEN_IDS])).logits[0], model.logits(), atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "mixtral", "granitemoe", "deepseek_v2"])
def test_either_formats_names_on_disk_are_filled_from_the_other_format(tiny, family, monkeypatch):
    monkeypatch.setattr(slices, "_VALUES_AT_ONCE", 1000)
    model = tiny(family)
    in_folder = {name: tensor.float() for name, tensor in load_file(model.folder / "model.safetensors").items()}
    in_gguf = {
        each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type))
        for each in gguf.GGUFReader(model.gguf).tensors
        if not each.name.startswith("rope_")
    }
    assert_holds(hybridload.load_into(holding(in_folder), model.gguf), in_folder)
    assert_holds(hybridload.load_into(holding(in_gguf), model.folder), in_gguf)


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_tied_weights_stay_tied_and_parameters_keep_their_type_and_flags(tiny, device):
    model = tiny("qwen3")
    module = skeleton(model, device, dtype=torch.bfloat16)
    norm = module.model.norm.weight.requires_grad_(False)
    hybridload.load_into(module, model.gguf)
    assert module.lm_head.weight is module.model.embed_tokens.weight
    assert (module.lm_head.weight.requires_grad, module.model.norm.weight.requires_grad) == (True, False)
    assert (module.model.norm.weight is norm) == (device == "cpu")
    assert_holds(module, {name: tensor.bfloat16() for name, tensor in model.reference.state_dict().items()})


def test_a_tied_checkpoint_fills_an_untied_module_and_a_base_model(tiny):
    model = tiny("qwen3")
    module = skeleton(model)
    module.lm_head = nn.Linear(64, 320, bias=False)
    assert_holds(hybridload.load_into(module, model.folder), model.reference.state_dict())
    assert_holds(hybridload.load_into(skeleton(model).model, model.folder), model.reference.model.state_dict())


def test_a_tied_module_takes_two_copies_only_if_they_are_equal(tiny, tmp_path):
    module = skeleton(tiny())
    module.lm_head.weight = module.model.embed_tokens.weight
    with pytest.raises(HybridLoadError, match="which differ in the checkpoint"):
        hybridload.load_into(module, tiny().folder)
    weights = load_file(tiny().copy(tmp_path) / "model.safetensors")
    save_file(
        weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}, tmp_path / "model.safetensors"
    )
    hybridload.load_into(module, tmp_path)
    assert torch.equal(module.lm_head.weight, weights["model.embed_tokens.weight"].float())


def test_every_problem_is_named_and_nothing_changes(tiny):
    module = skeleton(tiny(), "cpu")
    module.extra = nn.Linear(2, 2, bias=False)
    module.lm_head = nn.Linear(64, 100, bias=False)
    module.model.norm.weight = nn.Parameter(torch.ones(64, dtype=torch.int8), requires_grad=False)
    del module.model.layers[1]
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    module.register_buffer("mask", torch.ones(4, device="meta"), persistent=False)
    with pytest.raises(HybridLoadError) as refusal:
        hybridload.load_into(module, tiny().gguf)
    for problem in (
        "lacks extra.weight",
        "[100, 64] in the module",
        "int8",
        "no place for model.layers.1",
        "holds mask",
    ):
        assert problem in str(refusal.value)
    assert refusal.value.missing == ["extra.weight"]
    assert_holds(module, before)


def test_names_that_a_gguf_keeps_for_a_vision_tower_are_ordinary_in_safetensors(tmp_path):
    stored = {"a.weight": torch.rand(2, 3), "v.weight": torch.rand(2, 3)}
    save_file(stored, tmp_path / "model.safetensors")
    with hybridload.open(tmp_path) as checkpoint:
        assert sorted(checkpoint) == sorted(stored)
    module = nn.ModuleDict({name: nn.Linear(3, 2, bias=False) for name in "av"})
    hybridload.load_into(module, tmp_path)
    torch.testing.assert_close(dict(module.state_dict()), stored)


def test_one_expert_that_has_no_place_is_noticed(tiny):
    tensors = load_file(tiny("mixtral").folder / "model.safetensors")
    del tensors[name := "model.layers.1.block_sparse_moe.experts.5.w2.weight"]
    with pytest.raises(HybridLoadError, match=re.escape(f"no place for {name}.")):
        hybridload.load_into(holding(tensors), tiny("mixtral").gguf)


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(2, 3, (4, 5)), nn.BatchNorm2d(3)
        self.scalar, self.strided = nn.Parameter(torch.rand(())), nn.Parameter(torch.rand(6, 4).T)
        self.register_buffer("steps", torch.empty(5), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        self.steps.copy_(torch.arange(5))


@pytest.mark.parametrize("config", [None, {"model_type": "unheard_of"}])
def test_any_module_is_filled_by_the_stored_names(tmp_path, config):
    original = Unusual()
    original.norm.num_batches_tracked.fill_(2**40 + 1)
    save_file({name: each.contiguous() for name, each in original.state_dict().items()}, tmp_path / "a.safetensors")
    if config:
        (tmp_path / "config.json").write_text("{}")
        edit_json(tmp_path / "config.json", **config)
    with torch.device("meta"):
        module = Unusual()
    hybridload.load_into(module, tmp_path / "a.safetensors")
    assert_holds(module, original.state_dict())
    assert module.steps.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("device", ["meta", "nowhere"])
def test_a_device_that_cannot_hold_weights_is_refused(tiny, device):
    with pytest.raises(HybridLoadError, match="device="):
        hybridload.load_into(skeleton(tiny()), tiny().folder, device=device)


@pytest.mark.slow
def test_two_ranks_read_only_their_own_slices(tiny, python, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if torch.backends.mps.is_built() else "lo")
    hybridload.convert(tiny("mixtral", vocab_size=321, intermediate_size=64).folder, tmp_path / "q.gguf", type="Q8_0")
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    finished = python(*launch, "--local-addr=127.0.0.1", ROOT / "tests/pytorch/sharded_rank.py", tmp_path / "q.gguf")
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("passed") == 2
