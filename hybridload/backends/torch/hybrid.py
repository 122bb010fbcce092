"""One layer's routed experts, shared out between the GPU and the CPU.

Those that the GPU keeps run there. Of the others, those with many tokens are copied to it, and the rest run on the CPU
while it works. The host waits for the GPU once, to learn which experts were chosen.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hybridload.backends.native.experts import ExpertStore
from hybridload.backends.torch.expert_slots import ExpertSlots
from hybridload.backends.torch.host import HostBank
from hybridload.backends.torch.matrices import FEW_TOKENS, Matrices
from hybridload.backends.torch.mixers import batched_product
from hybridload.backends.torch.packing import Packing, Piece
from hybridload.backends.torch.products import Bank, gated
from hybridload.backends.torch.replay import OnHost
from hybridload.errors import OptionError

# An expert stays in the layer's one batched product while its tokens times its weights are at most this: an estimate
# of what a GPU multiplies in the time that Python takes to queue an expert on its own.
_BATCHED_VALUES = 2**28


def packings_of(store: ExpertStore, names: Sequence[str]) -> list[Packing]:
    """Of the three matrices; or none, if the experts differ in type."""
    packings = [packing for name in names if (packing := Packing.of(store.layouts(name)))]
    return packings if len(packings) == len(names) else []


class HybridBank(Bank):
    def __init__(
        self, layer: int, on_cpu: HostBank, store: ExpertStore, packings: Sequence[Packing], slots: ExpertSlots
    ) -> None:
        super().__init__(on_cpu.parts, on_cpu.names, on_cpu.gating, slots.gpu)
        self.layer, self.on_cpu, self.slots = layer, on_cpu, slots
        self._store, self._packings = store, packings
        self._offsets = list(accumulate((packing.form.size for packing in packings), initial=0))
        self._matrices = [
            Matrices(slots.gpu, packing.form, slots.memory[:, offset:])
            for packing, offset in zip(packings, self._offsets)
        ]
        self._biases = [self._stacked_bias(name) for name in self.names]
        values = sum(packing.form.rows * packing.form.columns for packing in packings)
        self.most_batched = max(FEW_TOKENS, _BATCHED_VALUES // max(values, 1))  # tokens of one expert
        self.crossover = math.inf  # the tokens from which an expert is worth copying

    def _stacked_bias(self, name: str) -> Tensor | None:
        if f"{name}.bias" not in self.parts:
            return None
        rows = [self.parts.vector(f"{name}.bias", number) for number in range(self.count)]
        return self.place.from_host(torch.from_numpy(np.stack(rows)))

    def send(self, numbers: Sequence[int], *, is_use: bool = False, keep: bool = True) -> Iterator[tuple[int, int]]:
        """Copies experts to the GPU, where the hot ones stay. Yields each one's number and slot."""
        for number, lent in self._store.lend(self.names, numbers, is_use=is_use):
            pieces: list[Piece] = [
                (start + offset, rows)
                for packing, start, data in zip(self._packings, self._offsets, lent)
                for offset, rows in packing.pieces(number, data)
            ]
            kept = self.slots.residency.vacate_for(self.layer, number) if keep else None
            slot = self.slots.next_transit() if kept is None else kept
            self.slots.fill(slot, pieces)
            if kept is not None:
                self.slots.residency.keep(self.layer, number, slot)
            yield number, slot

    def adapt(self, missed: NDArray[np.intp]) -> None:
        """Sends at most one of the CPU's experts for later passes, so that copying never crowds out computing."""
        number = self.slots.residency.hottest(self.layer, missed)[0]
        if self.slots.residency.vacate_for(self.layer, number) is not None:
            list(self.send([number]))

    def _chain(self, x: Tensor, product: Callable[[int, Tensor], Tensor], numbers: Tensor | int) -> Tensor:
        def biased(index: int, inputs: Tensor) -> Tensor:
            result, bias = product(index, inputs), self._biases[index]
            return result if bias is None else result.add_(bias[numbers])

        return biased(2, gated(biased(0, x), biased(1, x), self.gating))

    def batched(self, x: Tensor, choices: Tensor, slots: Tensor) -> Tensor:
        """The mix of the choices that have a slot. It queues the same work whatever the tensors hold."""
        by_matrix = slots, slots, slots.view(-1, 1)
        numbers = choices[:, 0].flatten().long().clamp_(min=0) if any(b is not None for b in self._biases) else 0
        results = self._chain(
            x, lambda index, inputs: self._matrices[index].multiply(inputs, by_matrix[index]), numbers
        )
        weights = choices[:, 1] * (slots >= 0)
        return batched_product(weights[:, None], results.view(*slots.shape, -1))[:, 0]

    def single(self, number: int, slot: int, x: Tensor) -> Tensor:
        self.slots.await_arrival([slot])
        result = self._chain(x, lambda index, inputs: self._matrices[index].item(slot).times(inputs), number)
        self.slots.mark_read([slot])
        return result

    def submit(self, x: Tensor, choices: Tensor, on_host: OnHost) -> Callable[[], Tensor]:
        work = _Work(self, x, choices)
        on_host(work.share_out)
        mixed = self.batched(x, choices, work.batched_slots)

        def wait() -> Tensor:
            on_host(work.do_the_rest)
            return mixed.add_(work.rest)

        return wait

    def forward(self, x: Tensor, numbers: Tensor, weights: Tensor) -> Tensor:
        with self.slots.turn:
            return super().forward(x, numbers, weights)


class ImmovableBank(HybridBank):
    """Its experts have no one form for the kernels to take, so the CPU's share is all of them."""

    def adapt(self, missed: NDArray[np.intp]) -> None:
        """None is ever sent."""

    def batched(self, x: Tensor, choices: Tensor, slots: Tensor) -> Tensor:
        return torch.zeros_like(x)


class _Work:
    """One pass through a bank: the host's two steps, and the tensors that they fill. A replay repeats the steps."""

    def __init__(self, bank: HybridBank, x: Tensor, choices: Tensor) -> None:
        self._bank, self._slots, self._gpu = bank, bank.slots, bank.slots.gpu
        self._x, self._choices, self._inputs = x, choices, torch.cat([x, choices.flatten(1)], 1)
        self.batched_slots = self._gpu.empty(len(x), choices.shape[2], dtype=torch.int32)
        self.rest = self._gpu.empty(*x.shape)  # the mix of all that is not batched

        def like(tensor: Tensor, buffer: Tensor) -> Tensor:
            if tensor.numel() > len(buffer):
                raise OptionError("A token chooses more experts than it did when the model was loaded.")
            return buffer[: tensor.numel()].view(tensor.shape)

        self._host_inputs, self._host_rest = like(self._inputs, self._slots.inputs), like(x, self._slots.results)
        self._host_slots = like(self.batched_slots, self._slots.slot_numbers)

    def share_out(self) -> None:
        bank, slots, (tokens, hidden) = self._bank, self._slots, self._x.shape
        self._gpu.copy(self._host_inputs, self._inputs)
        self._gpu.mark().synchronize()
        self._host_choices = self._host_inputs.numpy()[:, hidden:].reshape(tokens, 2, -1)
        # With one more expert at the end, which stands for no choice.
        self._numbers = np.fmax(self._host_choices[:, 0], -1).astype(np.intp)
        self._uses = np.bincount(self._numbers.ravel() + 1, minlength=bank.count + 1)[1:]
        if len(self._uses) > bank.count:
            raise IndexError("a token chose an expert past the last")
        slots.residency.count(bank.layer, self._uses, tokens)
        self._kept_in = slots.residency.slots[bank.layer].copy()
        batched = np.append(np.where(self._uses <= bank.most_batched, self._kept_in, -1), -1)[self._numbers]
        self._batched: list[int] = batched[batched >= 0].tolist()
        slots.await_arrival(self._batched)
        self._host_slots.numpy()[:] = batched
        self._gpu.copy(self.batched_slots, self._host_slots)

    def do_the_rest(self) -> None:
        bank, slots, uses, is_kept = self._bank, self._slots, self._uses, self._kept_in >= 0
        slots.mark_read(self._batched)
        slots.hits += int(np.count_nonzero(uses[is_kept]))
        is_sent = ~is_kept & (uses >= bank.crossover)
        is_left = ~is_kept & ~is_sent & (uses > 0)
        singles = self._run_singly(np.flatnonzero(is_kept & (uses > bank.most_batched)), np.flatnonzero(is_sent))
        if is_left.any():
            choices = self._host_choices.copy()
            choices[:, 0] = np.where(np.append(is_left, False)[self._numbers], self._numbers, -1)
            self._host_rest.copy_(bank.on_cpu.mix(self._host_inputs[:, : self._x.shape[1]], torch.from_numpy(choices)))
            self._gpu.copy(self.rest, self._host_rest)
            bank.adapt(np.flatnonzero(is_left))
        else:
            self.rest.zero_()
        if singles is not None:
            self.rest.add_(singles)

    def _run_singly(self, kept: NDArray[np.intp], sent: NDArray[np.intp]) -> Tensor | None:
        if not len(kept) and not len(sent):
            return None
        bank, flat = self._bank, self._numbers.ravel()
        order = np.argsort(flat, kind="stable")  # the choices, expert by expert
        starts = np.searchsorted(flat[order], np.arange(bank.count + 1))
        visits = self._gpu.from_host(torch.from_numpy(order))
        tokens, weights = visits // self._numbers.shape[1], self._choices[:, 1].flatten()[visits, None]
        mixed = torch.zeros_like(self._x)

        def run(number: int, slot: int) -> None:
            own = slice(int(starts[number]), int(starts[number + 1]))
            mixed.index_add_(0, tokens[own], bank.single(number, slot, self._x[tokens[own]]).mul_(weights[own]))

        for number in kept.tolist():
            run(number, int(self._kept_in[number]))
        for number, slot in bank.send(self._slots.residency.hottest(bank.layer, sent), is_use=True):
            run(number, slot)
        return mixed
