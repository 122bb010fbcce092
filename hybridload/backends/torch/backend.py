"""Runs the decoder in torch for each chunk. On a GPU, a single token replays what an earlier one recorded."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hybridload import system
from hybridload.backends.backend import Output, Traffic
from hybridload.backends.torch import replay
from hybridload.backends.torch.gpu import HOST, Gpu, Step, first_line
from hybridload.backends.torch.leaves import Leaves
from hybridload.backends.torch.ops import Inputs, TorchOps, Value
from hybridload.decoder.ops import Ops
from hybridload.errors import BudgetError
from hybridload.formats.stored import Floats
from hybridload.planning.footprint import SEGMENT, is_bounded, rewind_limit, state_bytes
from hybridload.sizes import format_size


@dataclass(frozen=True)
class _Recording:
    ops: TorchOps  # which holds the inputs and the results
    steps: list[Step]


class TorchState:
    def __init__(self, leaves: Leaves) -> None:
        spec, plan = leaves.parts.spec, leaves.plan
        mixers = [layer.mixer for layer in spec.layers]
        sizes = [state_bytes(mixer, plan.context, plan.kv_type) for mixer in mixers]
        try:
            self.buffers = [leaves.place(f"blk.{layer}.").reserve(size) for layer, size in enumerate(sizes)]
        except (OSError, OverflowError, torch.OutOfMemoryError):
            message = f"There is no room for a KV cache of {format_size(sum(sizes))}. Pass a smaller `context`."
            raise BudgetError(message, needed=sum(sizes), budget=system.available_memory()) from None
        self._bounded = [buffer for buffer, mixer in zip(self.buffers, mixers) if is_bounded(mixer, plan.context)]
        self._on_gpu = self.buffers[: plan.gpu_layers]
        self.rewind_limit = rewind_limit(spec, plan.context)
        self.recording: _Recording | None = None

    def save(self) -> list[Tensor]:
        return [buffer.clone() for buffer in self._bounded]

    def restore(self, saved: list[Tensor] | None) -> None:
        for buffer, copy in zip(self._bounded, saved or ()):
            buffer.copy_(copy)
        if not saved:  # a replay reads past the last position, where a NaN must not linger
            for buffer in (*self._bounded, *self._on_gpu):
                buffer.zero_()


def _rounded_reach(positions: int) -> int:
    """One recording serves many positions, and reads at most an eighth more of the cache than they need."""
    step = max(SEGMENT, 2 ** positions.bit_length() // 16)
    return -(-positions // step) * step


def _as_array(value: Value) -> Floats:
    return value.place.to_host(value.tensor).flatten(1).numpy()


class TorchBackend:
    def __init__(self, leaves: Leaves, forward: Callable[[Ops[Value]], None]) -> None:
        self._leaves, self._forward = leaves, forward
        self._constants: dict[Hashable, Tensor] = {}
        self._replays = False
        if leaves.gpu:
            self.forward(self.new_state(), [0], 0, 1)  # makes every leaf, which uploads the dense weights
            self._replays = leaves.all_on_gpu

    def new_state(self) -> TorchState:
        return TorchState(self._leaves)

    def _recording(self, gpu: Gpu, state: TorchState, inputs: Inputs) -> _Recording | None:
        reach = _rounded_reach(inputs.position + 1)
        if state.recording and state.recording.ops.reach == reach:
            return state.recording
        state.recording = None  # frees its memory first
        ops = TorchOps(self._leaves, self._constants, state.buffers, inputs, 1, reach, replay.at_once)

        def run(on_host: replay.OnHost) -> None:
            ops.on_host = on_host
            self._forward(ops)

        try:
            state.recording = _Recording(ops, replay.record(gpu, run))
        except RuntimeError as error:
            gpu.warn("CUDA graphs cannot be recorded, so decoding is slower", error)
            self._replays = False
        return state.recording

    def _run(self, state: TorchState, inputs: Inputs, wanted: int) -> TorchOps:
        gpu, tokens = self._leaves.gpu, len(inputs.token_ids)
        if gpu and self._replays and tokens == wanted == 1 and (recording := self._recording(gpu, state, inputs)):
            vars(recording.ops.inputs).update(vars(inputs))
            for step in recording.steps:
                step()
            return recording.ops
        reach = inputs.position + tokens
        ops = TorchOps(self._leaves, self._constants, state.buffers, inputs, wanted, reach, replay.at_once)
        self._forward(ops)
        return ops

    def forward(
        self, state: TorchState, token_ids: Sequence[int], position: int, wanted: int, features: Floats | None = None
    ) -> Output:
        try:
            # The caller's thread may be in the middle of training something.
            with torch.no_grad(), torch.autocast((self._leaves.gpu or HOST).device.type, enabled=False):
                ops = self._run(state, Inputs(token_ids, position, features), wanted)
                assert ops.logits is not None, "a pass has a result"
                reported = np.hstack([_as_array(value) for value in ops.reported]) if ops.reported else None
                return Output(_as_array(ops.logits), reported)
        except torch.OutOfMemoryError as error:
            message = f"The GPU ran out of memory ({first_line(error)}). Pass a smaller `vram` or `context`."
            raise BudgetError(message, needed=None, budget=self._leaves.plan.gpu.total, option="vram") from None

    def traffic(self) -> Traffic:
        return self._leaves.traffic()
