"""Products with packed weights, as functions of torch tensors. Gradients reach their inputs, never the weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as functional
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from hybridload import _native
from hybridload._native import GPU_MOST_TOP_K
from hybridload.architecture.decoder import record_experts
from hybridload.backends.cpu_lowering import CpuProgram
from hybridload.backends.cpu_weights import CpuWeights, gate_up_down
from hybridload.backends.cuda_lowering import CudaFunction
from hybridload.backends.cuda_weights import GpuExperts
from hybridload.backends.gpu import Gpu
from hybridload.backends.lowering import native
from hybridload.backends.scratch import CHUNK
from hybridload.checkpoint.parts import Parts
from hybridload.errors import OptionError
from hybridload.formats.file_watch import FileWatch, files_of
from hybridload.program.operations import Program
from hybridload.program.recorder import MATRIX, Recorder, record_linear
from hybridload.program.settings import Gating
from hybridload.views import View, row_slabs

SLAB = 2**22  # values of a weight that are unpacked at once


def plain(x: Tensor) -> Tensor:
    """Returns a contiguous, ordinary tensor. A subclass may have no memory, and DLPack would still give an address."""
    if type(x) is Tensor:
        return x.contiguous()
    values = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    values.copy_(x)
    return values


def gated(gates: Tensor, values: Tensor, gating: Gating) -> Tensor:
    """Applies an MLP's activation in torch, for the backward pass."""
    values = values if gating.gated else torch.ones_like(values)
    match gating.activation:
        case "silu":
            return functional.silu(gates) * values
        case "sigmoid":
            return torch.sigmoid(gates) * values
        case "gelu":
            return functional.gelu(gates) * values
        case "gelu_tanh":
            return functional.gelu(gates, approximate="tanh") * values
        case "clamped_swiglu":
            gates = gates.clamp(max=gating.limit)
            return (values.clamp(-gating.limit, gating.limit) + 1) * gates * torch.sigmoid(gating.alpha * gates)
        case "clamped_silu":
            return functional.silu(gates.clamp(max=gating.limit)) * values.clamp(-gating.limit, gating.limit)
        case "silu_then_clamp":
            return functional.silu(gates).clamp(max=gating.limit) * values.clamp(-gating.limit, gating.limit)
        case "situ":
            capped_gates = gating.alpha * torch.tanh(gates / gating.alpha)
            return capped_gates * torch.sigmoid(gates) * gating.limit * torch.tanh(values / gating.limit)
        case "relu2":
            return functional.relu(gates).square() * values


class _Differentiated(torch.autograd.Function):
    """Joins a packed layer to autograd. It keeps only the inputs, and the backward pass unpacks the weights again."""

    @staticmethod
    def forward(context: Any, layer: "TorchLinear | TorchExperts", *inputs: Tensor) -> Tensor:
        context.layer = layer
        if isinstance(layer, TorchExperts):
            context.save_for_backward(*inputs)
        with torch.autocast(inputs[0].device.type, enabled=False):
            return layer.forward(*inputs).detach()  # autograd would forbid changing a view in place

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(gradient.device.type, enabled=False):
            return None, *context.layer.backward(gradient, *context.saved_tensors)


def _apply(layer: "TorchLinear | TorchExperts", columns: int, x: Tensor, *others: Tensor) -> Tensor:
    if x.shape[-1] != columns:
        raise OptionError(f"The input is {x.shape[-1]} wide, and the weight takes {columns}.", width=columns)
    flat = [each.reshape(-1, each.shape[-1]).to(layer.device, torch.float32) for each in (x, *others)]
    if any(each.requires_grad for each in flat) or torch.is_autocast_enabled(layer.device.type):
        result: Tensor = _Differentiated.apply(layer, *flat)  # type: ignore[no-untyped-call]
    else:
        result = layer.forward(*flat)
    return result.view(*x.shape[:-1], result.shape[1]).to(x.device, x.dtype)


class TorchLinear(ABC):
    """The product with one packed matrix."""

    def __init__(self, shape: tuple[int, int], device: torch.device) -> None:
        self.shape, self.device = shape, device

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor:
        """Float32 [tokens, columns] to [tokens, rows], both on its device."""

    @abstractmethod
    def backward(self, gradient: Tensor) -> tuple[Tensor]:
        """Returns the gradient of the input, from that of the output."""

    def __call__(self, x: Tensor) -> Tensor:
        """[..., columns] to [..., rows], with x's type and on x's device."""
        return _apply(self, self.shape[1], x)


class TorchExperts(ABC):
    """One layer's routed experts."""

    def __init__(self, parts: Parts, layer: int, device: torch.device) -> None:
        self.parts, self.layer, self.block, self.device = parts, layer, parts.spec.experts[layer], device

    @abstractmethod
    def forward(self, x: Tensor, numbers: Tensor, weights: Tensor) -> Tensor:
        """Mixes the chosen experts. All are float32 on its device: x [tokens, hidden], the others [tokens, top_k]."""

    def _expert(self, number: int, x: Tensor) -> Tensor:
        def product(name: str, inputs: Tensor) -> Tensor:
            weight, bias = self.parts.view(f"{name}.weight", number).values(), self.parts.bias(name, number)
            result = inputs @ torch.from_numpy(weight).to(x.device).T
            return result if bias is None else result + torch.from_numpy(bias).to(x.device)

        gate, up, down = gate_up_down(self.block.names(self.layer))
        return product(down, gated(product(gate, x), product(up, x), self.block.expert.gating))

    def backward(self, gradient: Tensor, x: Tensor, numbers: Tensor, weights: Tensor) -> tuple[Tensor, None, Tensor]:
        """Computes each expert again, so that only one is ever unpacked."""
        to_x, to_weights = torch.zeros_like(x), torch.zeros_like(weights)
        for number in set(numbers[numbers >= 0].long().tolist()):
            tokens, choices = torch.where(numbers == number)
            with torch.enable_grad():
                inputs = x[tokens].detach().requires_grad_()
                outputs = self._expert(number, inputs)
            to_weights[tokens, choices] = (outputs.detach() * gradient[tokens]).sum(1)
            (to_inputs,) = torch.autograd.grad(outputs, inputs, gradient[tokens] * weights[tokens, choices, None])
            to_x.index_add_(0, tokens, to_inputs)
        return to_x, None, to_weights

    def __call__(self, x: Tensor, numbers: Tensor, weights: Tensor) -> Tensor:
        """x is [..., hidden], and the others [..., top_k]. A choice with a negative number is left out."""
        return _apply(self, self.block.latent or self.parts.spec.hidden, x, numbers, weights)


_CPU = torch.device("cpu")

# Native methods are bound in advance, since torch.compile loses their `self` at a call.
_Function = Callable[..., object | None]


def _function(program: Program, parts: Parts, cpu: CpuWeights) -> _Function:
    lowered, (x, *choices) = CpuProgram(program, parts, cpu, None), program.inputs
    slots = native(x), native(program.outputs[0]), native(choices[0]) if choices else None
    return _native.Function(lowered.native, lowered.matrices, cpu.machine, *slots, lowered.row_width, CHUNK).run


def _run(function: _Function, *inputs: Tensor) -> Tensor:
    result = function(*(to_dlpack(plain(each)) for each in inputs))
    assert result is not None, "the inputs are float32 on the host, and of the right width"
    return from_dlpack(result)


class Embedding:
    """Looks up rows of a packed embedding, always on the host. `name` is that of its part."""

    def __init__(self, cpu: CpuWeights, name: str) -> None:
        ops = Recorder(cpu.parts.table.parts)
        self._lowered = CpuProgram(ops.program(ops.embed(name.removesuffix(".weight"), 1.0)), cpu.parts, cpu, None)
        table = cpu.parts.view(name)
        self.shape, self._watch = table.shape, FileWatch(files_of(table.tensors()))
        self._lease = cpu.lease  # every model has an embedding, so its share of RAM lasts as long as it does
        self._look_up = partial(self._lowered.native.run, cpu.machine)

    def __call__(self, token_ids: Tensor) -> Tensor:
        """[...] to float32 [..., hidden], on the same device."""
        flat, (size, hidden) = token_ids.cpu().numpy().ravel(), self.shape
        if len(outside := flat[(flat < 0) | (flat >= size)]):
            raise OptionError(f"The token id {int(outside[0])} is outside the vocabulary of {size:,}.", limit=size)
        rows = np.empty((len(flat), hidden), np.float32)
        if len(flat):
            with self._watch.reading():
                self._look_up(rows, [_native.Span(0, 0, len(flat), 0)], token_ids=flat.astype(np.int32))
        return torch.from_numpy(rows.reshape(*token_ids.shape, hidden)).to(token_ids.device)


class CpuLinear(TorchLinear):
    """A product on the CPU, straight from the mapped file."""

    def __init__(self, view: View, cpu: CpuWeights) -> None:
        super().__init__(view.shape, _CPU)
        self._view, self._watch = view, FileWatch(files_of(view.tensors()))
        self._multiply = _function(record_linear(*view.shape), cpu.parts.with_view(f"{MATRIX}.weight", view), cpu)

    def forward(self, x: Tensor) -> Tensor:
        with self._watch.reading():
            return _run(self._multiply, x)

    def __call__(self, x: Tensor) -> Tensor:
        """Decoding makes hundreds of these calls a token, and any operation of torch's would be felt."""
        revision = self._watch.begin()
        if type(x) is not Tensor or x.requires_grad or (result := self._multiply(to_dlpack(x))) is None:
            return super().__call__(x)
        self._watch.end(revision)
        return from_dlpack(result)

    def backward(self, gradient: Tensor) -> tuple[Tensor]:
        result = gradient.new_zeros(len(gradient), self.shape[1])
        for rows in row_slabs(*self.shape, SLAB):
            result.addmm_(gradient[:, rows.start : rows.stop], torch.from_numpy(self._view.take(rows).values()))
        return (result,)


class CpuExperts(TorchExperts):
    """A layer's experts on the CPU, mapped or streamed from disk."""

    def __init__(self, layer: int, cpu: CpuWeights) -> None:
        super().__init__(cpu.parts, layer, _CPU)
        self.cpu, self._watch = cpu, FileWatch(cpu.expert_files(layer), cpu.forget_experts)
        self._functions: dict[int, _Function] = {}  # by the number of choices

    def forward(self, x: Tensor, numbers: Tensor, weights: Tensor) -> Tensor:
        top_k = numbers.shape[1]
        if top_k not in self._functions:
            self._functions[top_k] = _function(record_experts(self.parts.spec, self.layer, top_k), self.parts, self.cpu)
        with self._watch.reading(), self.cpu.reading():
            return _run(self._functions[top_k], x, torch.stack([numbers, weights], 1))


def device_of(gpu: Gpu) -> torch.device:
    """Returns torch's name for a GPU. The emulator's memory is the host's."""
    return torch.device("cpu" if gpu.is_emulated else gpu.name)


def _run_on_gpu(gpu: Gpu, function: CudaFunction, width: int, *inputs: Tensor) -> Tensor:
    ready = [plain(each).detach() for each in inputs]
    output = ready[0].new_empty(len(ready[0]), width)
    if output.is_cuda:  # our streams do not wait for torch's, which may still be using this memory too
        torch.cuda.current_stream(output.device).synchronize()
    with gpu.running():
        function.run(ready, output)
    return output


class CudaLinear(TorchLinear):
    """A product with a matrix that was copied to a GPU."""

    def __init__(self, view: View, parts: Parts, gpu: Gpu) -> None:
        super().__init__(view.shape, device_of(gpu))
        self._gpu, self._function = gpu, CudaFunction.linear(view, parts, gpu)

    def forward(self, x: Tensor) -> Tensor:
        return _run_on_gpu(self._gpu, self._function, self.shape[0], x)

    def backward(self, gradient: Tensor) -> tuple[Tensor]:
        """Unit vectors bring out the weight's columns, much faster than they could come from the host."""
        result = gradient.new_empty(len(gradient), self.shape[1])
        for columns in row_slabs(self.shape[1], max(self.shape), SLAB):
            units = gradient.new_zeros(len(columns), self.shape[1])
            units.diagonal(columns.start).fill_(1)
            result[:, columns.start : columns.stop] = gradient @ self.forward(units).T
        return (result,)


class CudaExperts(TorchExperts):
    """A layer's experts on a GPU. Those that its pool lacks are copied in, or run on the CPU."""

    def __init__(self, layer: int, experts: GpuExperts) -> None:
        super().__init__(experts.cpu.parts, layer, device_of(experts.gpu))
        self._cpu, self._gpu, self.cache = experts.cpu, experts.gpu, experts
        self._watch = FileWatch(self._cpu.expert_files(layer), experts.forget_experts)
        self._functions: dict[int, CudaFunction] = {}  # by the number of choices

    def forward(self, x: Tensor, numbers: Tensor, weights: Tensor) -> Tensor:
        top_k = numbers.shape[1]
        if top_k > GPU_MOST_TOP_K:
            raise OptionError(f"A token chooses {top_k} experts, and the GPU's kernels take {GPU_MOST_TOP_K}.")
        if not (numbers < self.block.count).all():
            raise IndexError("a token chose an expert past the last")
        if top_k not in self._functions:
            program = record_experts(self.parts.spec, self.layer, top_k)
            with self._gpu.running():
                self._functions[top_k] = CudaFunction(program, self.parts, self._gpu, self.cache.expert_layers)
        with self._watch.reading(), self._cpu.reading():
            choices = torch.stack([numbers.clamp(min=-1), weights], 1)
            return _run_on_gpu(self._gpu, self._functions[top_k], x.shape[1], x, choices)
