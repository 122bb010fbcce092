"""Leaves that run on our CPU kernels, each as a small native program over the mapped weights."""

import threading
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hybridload import _native
from hybridload.backends.native.experts import ExpertStore
from hybridload.backends.native.recorder import ProgramBuilder, Slot
from hybridload.backends.torch.gpu import HOST
from hybridload.backends.torch.products import Bank, Linear, Stack
from hybridload.backends.torch.replay import OnHost
from hybridload.checkpoint.parts import Parts
from hybridload.errors import OptionError
from hybridload.formats.stored import Floats
from hybridload.planning.footprint import CHUNK
from hybridload.planning.layout import runnable_layout
from hybridload.schema.blocks import Gating
from hybridload.views import View

_NO_RESULT = np.empty((0, 0), np.float32)


class _Program(ProgramBuilder):
    def __init__(self, machine: _native.Machine) -> None:
        super().__init__()
        self.machine = machine

    def run(self, inputs: dict[Slot, Floats], output: Slot, token_ids: Tensor | None = None) -> Tensor:
        """Takes and returns [tokens, all heads' values]. It works in chunks, which bounds the kernels' own memory."""
        tokens = len(next(iter(inputs.values())) if token_ids is None else token_ids)
        result = np.empty((tokens, output.heads * output.width), np.float32)
        activations = np.empty((min(tokens, CHUNK), self.row_width), np.float32)
        for start in range(0, tokens, CHUNK):
            chunk, rows = slice(start, start + CHUNK), activations[: tokens - start]
            for slot, values in inputs.items():
                rows[:, slot.offset : slot.offset + values.shape[1]] = values[chunk]
            ids = None if token_ids is None else token_ids[chunk].numpy().astype(np.int32)
            self.program.run(self.machine, rows, _NO_RESULT, ids, 0, [])
            result[chunk] = rows[:, output.offset : output.offset + result.shape[1]]
        return torch.from_numpy(result)


class _OneToken:
    """A program's buffers for a single token. Decoding is hundreds of small products, so every call here counts."""

    def __init__(self, program: _Program, source: Slot, output: Slot) -> None:
        row, self._turn = np.empty((1, program.row_width), np.float32), threading.Lock()
        with torch.inference_mode(False):
            values = torch.from_numpy(row)[None]
            self._input, self._output = (values[..., each.offset :][..., : each.width] for each in (source, output))
        self._run = partial(program.program.run, program.machine, row, _NO_RESULT, None, 0, [])
        self.shape = self._input.shape

    def run(self, x: Tensor) -> Tensor:
        """[1, 1, columns] to [1, 1, rows]"""
        with self._turn:
            self._input.copy_(x)
            self._run()
            return self._output.clone()


class Embedding:
    """It is always looked up on the host."""

    def __init__(self, machine: _native.Machine, view: View) -> None:
        self.shape, self._program = view.shape, _Program(machine)
        self._output = self._program.allocate(1, view.shape[1])
        table = self._program.matrix(runnable_layout(view, in_order=True))
        self._program.program.embed(table, 1.0, self._output.native)

    def __call__(self, token_ids: Tensor) -> Tensor:
        """[...] to float32 [..., hidden], on the same device."""
        flat, (size, hidden) = token_ids.flatten().cpu(), self.shape
        if len(outside := flat[(flat < 0) | (flat >= size)]):
            raise OptionError(f"The token id {int(outside[0])} is outside the vocabulary of {size:,}.", limit=size)
        return self._program.run({}, self._output, flat).view(*token_ids.shape, hidden).to(token_ids.device)


class HostLinear(Linear):
    place = HOST

    def __init__(self, machine: _native.Machine, view: View, bias: Floats | None) -> None:
        self.shape, self._view, self._program = view.shape, view, _Program(machine)
        self._input = self._program.allocate(1, view.shape[1])
        (self._output,) = self._program.products(self._input, [view], [bias])
        self._one_token = _OneToken(self._program, self._input, self._output)

    def forward(self, x: Tensor) -> Tensor:
        if len(x) == 1:
            return self._one_token.run(x)[0]
        return self._program.run({self._input: x.detach().numpy()}, self._output)

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape != self._one_token.shape or x.requires_grad or x.dtype is not torch.float32 or not x.is_cpu:
            return super().__call__(x)
        return self._one_token.run(x)

    def unpacked(self, rows: range) -> Tensor:
        return torch.from_numpy(self._view.take(rows).values())


class HostStack(Stack):
    place = HOST

    def __init__(self, machine: _native.Machine, views: Sequence[View]) -> None:
        self._program = _Program(machine)
        self._input = self._program.allocate(len(views), views[0].shape[1])
        self._output = self._program.allocate(len(views), views[0].shape[0])
        matrices = [self._program.matrix(runnable_layout(view, in_order=True)) for view in views]
        self._program.program.linear(
            [
                (each, self._input.head(head).native, self._output.head(head).native)
                for head, each in enumerate(matrices)
            ]
        )

    def forward(self, x: Tensor) -> Tensor:
        result = self._program.run({self._input: x.flatten(1).numpy()}, self._output)
        return result.view(len(x), self._output.heads, self._output.width)


class HostBank(Bank):
    def __init__(
        self, machine: _native.Machine, store: ExpertStore, parts: Parts, names: Sequence[str], gating: Gating
    ) -> None:
        super().__init__(parts, names, gating, HOST)
        self._machine, self._store = machine, store
        self._programs: dict[int, tuple[_Program, Slot, Slot, Slot]] = {}  # by the number of choices
        store.bank(names)  # in the order of the layers, which reading ahead follows

    def mix(self, x: Floats, choices: Floats) -> Tensor:
        chosen = choices.shape[2]
        if chosen not in self._programs:
            program = _Program(self._machine)
            slots = program.allocate(1, x.shape[1]), program.allocate(2, chosen), program.allocate(1, x.shape[1])
            self._store.record(program.program, self.names, self.gating, *(slot.native for slot in slots))
            self._programs[chosen] = program, *slots
        program, x_slot, choices_slot, output = self._programs[chosen]
        with self._store.reading():
            return program.run({x_slot: x, choices_slot: choices.reshape(len(x), 2 * chosen)}, output)

    def submit(self, x: Tensor, choices: Tensor, on_host: OnHost) -> Callable[[], Tensor]:
        return lambda: self.mix(x.detach().numpy(), choices.detach().numpy())
