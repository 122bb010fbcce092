"""Replaces a transformers model's layers with packed ones, each on the device that the plan gives it."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hybridload.backends.cuda_weights import GpuExperts
from hybridload.backends.gpu import Gpu
from hybridload.checkpoint.parts import Parts
from hybridload.checkpoint.weight import Weight
from hybridload.errors import UnavailableError
from hybridload.integrations.torch_layers import (
    CpuExperts,
    CpuLinear,
    CudaExperts,
    CudaLinear,
    Embedding,
    TorchExperts,
    TorchLinear,
    device_of,
)
from hybridload.integrations.torch_modules import Packed, PackedEmbedding, PackedExperts, PackedLinear, PackedWeight
from hybridload.loading.stages import StartedNetwork, plan_stages, start
from hybridload.options import LoadOptions
from hybridload.planning.plan import Stage
from hybridload.schema.table import Entry
from hybridload.views import View, as_array

log = logging.getLogger(__name__)


class PlacedLayers:
    """Makes a started model's linear layers, experts and embedding, as functions of torch tensors.

    The caller computes on `device`. A layer that is elsewhere fetches its input, and sends its result back.
    """

    def __init__(self, model: StartedNetwork) -> None:
        self._model, self.parts = model, model.network.parts
        with_head = self._on_gpu(None)
        self.device = device_of(with_head.gpu) if with_head else torch.device("cpu")

    def embedding(self, name: str) -> Embedding:
        """Returns the lookup in the part of that name."""
        return Embedding(self._model.cpu, name)

    def linear(self, view: View, layer: int | None) -> TorchLinear:
        """Returns the product with a matrix of that layer. One that belongs to no layer lies with the head."""
        if on_gpu := self._on_gpu(layer):
            with on_gpu.gpu.loading():
                return CudaLinear(view, self.parts, on_gpu.gpu)
        return CpuLinear(view, self._model.cpu)

    def experts(self, layer: int) -> TorchExperts:
        """Returns the routed experts of that layer."""
        if on_gpu := self._on_gpu(layer):
            return CudaExperts(layer, on_gpu)
        return CpuExperts(layer, self._model.cpu)

    def _on_gpu(self, layer: int | None) -> GpuExperts | None:
        model = self._model
        return model.gpu_experts.get(model.stages[-1 if layer is None else model.stage_of(layer)].device)


@contextlib.contextmanager
def placed_layers(parts: Parts, options: LoadOptions, gpus: Sequence[Gpu] = ()) -> Iterator[PlacedLayers]:
    """Plans and starts a model for torch. The caller makes its layers inside the block."""
    for gpu in gpus:
        _check_torch(gpu)
    plan, network = plan_stages(parts, replace(options, parallel=1, conversations=1), gpus, with_torch=True)
    log.info("%s", plan)
    with start(replace(plan, stages=[*map(_without_kv_cache, plan.stages)]), network, gpus) as (model,):
        yield PlacedLayers(model)


def _without_kv_cache(stage: Stage) -> Stage:
    """The KV cache is the caller's, so its room on a GPU is left free."""
    return replace(stage, gpu=stage.gpu and replace(stage.gpu, reserved=stage.gpu.reserved - stage.memory.kv_cache))


def _check_torch(gpu: Gpu) -> None:
    if gpu.is_emulated:
        return
    if not torch.backends.cuda.is_built():
        command = "pip install --force-reinstall torch"
        raise UnavailableError(f"This torch was built without CUDA. For the GPU, run: {command}", device=gpu.name)
    if gpu.index >= torch.cuda.device_count():
        message = f"torch cannot use {gpu.name}. Check that the driver is new enough for torch, or pass device='cpu'."
        raise UnavailableError(message, device=gpu.name)


def _packable(path: str, module: nn.Module) -> list[str]:
    if isinstance(module, nn.Linear | nn.Embedding):
        return ["weight"]
    return list(module._parameters) if path.endswith(".experts") else []


def packable_names(model: nn.Module) -> set[str]:
    """Returns the names of the parameters that `replace_layers` leaves packed in their files."""
    return {f"{path}.{name}" for path, module in model.named_modules() for name in _packable(path, module)}


def _stored_whole(parts: Parts, entry: Entry) -> View | None:
    """The one matrix that holds all of an entry's parts in its very layout, if there is one."""
    first, *others = (stored for part in entry.parts for stored in parts.tensor_map[part.name])
    if (
        not first
        or any(each is not first for each in others)
        or any((x.name, 0) in parts.replaced for x in entry.parts)
    ):
        return None
    same = first.entry.parts == entry.parts and first.entry.transform is entry.transform
    return View.of(first.tensor) if same and first.tensor.shape == entry.shape else None


def _product(layers: PlacedLayers, entry: Entry, weight: Weight) -> Callable[[Tensor], Tensor]:
    layer = entry.parts[0].layer
    if whole := _stored_whole(layers.parts, entry):
        return layers.linear(whole, layer)
    if entry.parts[0].count:  # a GGUF has latent attention's keys transposed, so this one is copied
        return layers.linear(View.join(list(weight.views())), layer)
    products = [layers.linear(layers.parts.view(part.name), layer) for part in entry.parts]
    if len(products) == 1:
        return products[0]
    order = slice(None) if entry.transform.rows is None else torch.from_numpy(as_array(entry.transform.rows))
    return lambda x: torch.cat([product(x) for product in products], dim=-1)[..., order]


def replace_layers(model: nn.Module, layers: PlacedLayers) -> None:
    """Puts packed modules in the place of a model's own. Its names and shapes must have been checked already."""
    parts = layers.parts
    made: dict[Tensor, Any] = {}  # by the meta tensor, which tied layers share

    def entry_of(name: str) -> Entry:
        entry = parts.table.named(name, "hf")
        assert entry is not None
        return entry

    def parameter(name: str) -> Any:
        old, entry = model.get_parameter(name), entry_of(name)
        if old not in made:
            weight = Weight(name, entry.shape, entry.parts[0].count or 1, lambda item: parts.as_entry(entry, item))
            made[old] = nn.Parameter(PackedWeight(Packed(weight), old.dtype, layers.device), requires_grad=False)
        return made[old]

    for path, module in list(model.named_modules()):
        weights = {name: parameter(f"{path}.{name}") for name in _packable(path, module)}
        if isinstance(module, nn.Linear):
            packed = weights["weight"].packed
            packed.product = _product(layers, entry_of(f"{path}.weight"), packed.weight)
            model.set_submodule(path, PackedLinear(weights["weight"], module.bias))
        elif isinstance(module, nn.Embedding):
            weights["weight"].packed.lookup = layers.embedding(entry_of(f"{path}.weight").parts[0].name)
            scale = getattr(module, "scalar_embed_scale", 1.0)
            model.set_submodule(path, PackedEmbedding(weights["weight"], module.padding_idx, scale))
        elif weights:
            layer = entry_of(f"{path}.down_proj").parts[0].layer
            assert layer is not None
            weights["down_proj"].packed.mix = layers.experts(layer)
            model.set_submodule(path, PackedExperts(weights))
