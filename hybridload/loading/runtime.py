"""Checks a checkpoint against a machine, plans it, and starts its back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from hybridload import _native, system
from hybridload.backends.backend import Backend
from hybridload.backends.native.backend import NativeBackend
from hybridload.backends.native.experts import ExpertStore
from hybridload.backends.split import SplitBackend
from hybridload.checkpoint.parts import Parts
from hybridload.decoder.decoder import Decoder
from hybridload.decoder.ops import Ops
from hybridload.errors import BudgetError, UnavailableError
from hybridload.kernels import kernels
from hybridload.loading.devices import Placement, fall_back
from hybridload.options import LoadOptions
from hybridload.planning.footprint import Weights, weigh
from hybridload.planning.plan import NO_GUEST, Guest, Plan, Request, make_plan, slot_bytes
from hybridload.sizes import parse_size

if TYPE_CHECKING:
    from hybridload.backends.torch.leaves import Leaves

Forward = Callable[[Ops[Any]], None]
Started = TypeVar("Started")


def plan_for(
    parts: Parts,
    weights: Weights,
    options: LoadOptions,
    placement: Placement,
    sequences: int = 1,
    guest: Guest = NO_GUEST,
) -> Plan:
    vram = None if options.vram is None else parse_size(options.vram, "vram")
    request = Request(
        backend=placement.backend,
        device=placement.device,
        threads=options.threads or system.default_threads(),
        kv_type=options.kv_type,
        context=options.context,
        ram=None if options.ram is None else parse_size(options.ram, "ram"),
        vram=vram,
        free_vram=placement.gpu.free_memory() if placement.gpu else None,
        most_sequences=sequences,
        guest=guest,
    )
    return make_plan(parts.spec, weights, request)


@dataclass
class Runtime:
    """One model's weights on one machine. It can start several forward passes over them."""

    parts: Parts
    weights: Weights
    plan: Plan
    placement: Placement
    shared_machine: _native.Machine | None = field(default=None, repr=False)

    @cached_property
    def machine(self) -> _native.Machine:
        return self.shared_machine or _native.Machine(kernels(), self.plan.threads)

    @cached_property
    def experts(self) -> ExpertStore:
        return ExpertStore(
            self.parts, self.plan.ram.experts if self.plan.disk.experts else None, slot_bytes(self.weights)
        )

    @cached_property
    def leaves(self) -> "Leaves":
        from hybridload.backends.torch.leaves import Leaves

        return Leaves(self.parts, self.plan, self.machine, self.experts, self.placement.gpu)

    def backend(self, forward: Forward) -> Backend:
        if self.placement.backend == "native":
            return NativeBackend(self.parts, self.plan, self.machine, self.experts, forward)
        from hybridload.backends.torch.backend import TorchBackend

        return TorchBackend(self.leaves, forward)

    def decoder(self, tapped: Sequence[int] = ()) -> Backend:
        """Layers that do not fit the GPU run as a native program, which is as fast as they can be on the CPU."""
        spec, context, depth = self.parts.spec, self.plan.context, len(self.parts.spec.layers)

        def forward(layers: range) -> Forward:
            return lambda ops: Decoder(ops, spec, context).run(tapped, layers)

        if self.plan.gpu_layers in (0, depth):
            return self.backend(forward(range(depth)))
        boundary = depth - self.plan.gpu_layers
        early = replace(self.parts, spec=replace(spec, layers=spec.layers[:boundary]))
        on_cpu = NativeBackend(early, self.plan, self.machine, self.experts, forward(range(boundary)))
        return SplitBackend(on_cpu, self.backend(forward(range(boundary, depth))), boundary, tapped, spec.hidden)


def _is_the_gpus_fault(error: UnavailableError | BudgetError, options: LoadOptions) -> bool:
    """A budget that the user set, or one that the CPU would not meet either, is no reason to fall back."""
    return isinstance(error, UnavailableError) or (options.vram is None and vars(error).get("option") == "vram")


def start(
    parts: Parts,
    options: LoadOptions,
    placement: Placement,
    finish: Callable[[Runtime], Started],
    sequences: int = 1,
    guest: Guest = NO_GUEST,
) -> Started:
    """Plans, fills any GPU, and calls `finish`. If a GPU that was not insisted on fails, it all repeats without."""
    weights = weigh(parts)

    def attempt(placement: Placement) -> Started:
        runtime = Runtime(parts, weights, plan_for(parts, weights, options, placement, sequences, guest), placement)
        if placement.gpu:
            runtime.leaves.fill_gpu()
        return finish(runtime)

    if not (gpu := placement.gpu):
        return attempt(placement)
    try:
        with gpu.loading():
            return attempt(placement)
    except (UnavailableError, BudgetError) as error:
        if not _is_the_gpus_fault(error, options):
            raise
        placement = fall_back(placement, options, error)
    gpu.give_back()  # the error held the tensors until here
    return attempt(placement)
