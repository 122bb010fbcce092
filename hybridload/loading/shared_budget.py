"""Divides one budget of RAM and VRAM among a server's models, from their headers.

A model's plan does not depend on which others are loaded. So its context is known beforehand, and its layers always
lie on the same devices, without which it would not find its entries in the prompt cache on disk.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from hybridload.backends.resources import RESOURCES
from hybridload.checkpoint.assembly import Assembly
from hybridload.errors import BudgetError, OptionError, UnsupportedError
from hybridload.loading.devices import choose_gpus
from hybridload.loading.forecast import USUAL_BANDWIDTHS, Forecaster
from hybridload.options import LoadOptions
from hybridload.planning.best_plan import measured
from hybridload.planning.budgets import FREE_SHARE, GpuMemory
from hybridload.planning.plan import Plan
from hybridload.utils import parse_size

Memory = Mapping[str, int]  # bytes by device: "cpu", "cuda:0" and so on

_FOR_SMALL_MODELS = 0.1  # of the budget, at most


def memory_of(plan: Plan) -> Memory:
    """The bytes that a plan takes on each device."""
    return {stage.place: stage.memory.total for stage in plan.stages}


def fit_together(shares: Collection[Memory], budget: Memory) -> bool:
    """Whether models that take these bytes can be loaded at the same time."""
    return all(sum(share.get(device, 0) for share in shares) <= size for device, size in budget.items())


@dataclass(frozen=True)
class Share:
    """One model's part of the budget."""

    options: LoadOptions  # to load it with
    memory: Memory
    plan: Plan | None = None  # where there is none beforehand, as with llama.cpp, it asks for the whole budget
    assembly: Assembly | None = None  # from which the plan was made


class SharedBudget:
    """The `ram` and `vram` of a whole server. Where they are not given, it goes by what is free now."""

    def __init__(self, options: LoadOptions) -> None:
        ram = int(FREE_SHARE * RESOURCES.free_ram()) if options.ram is None else parse_size(options.ram, "ram")
        self.sizes = {"cpu": ram}
        self._options = options
        self._gpus: dict[str, GpuMemory] = {}
        self._own_gpus = [gpu.name for gpu in choose_gpus(options)]

    def _gpus_for(self, options: LoadOptions) -> list[GpuMemory]:
        """The GPUs that a model may use. Each is measured once, when a model first wants it."""
        gpus = choose_gpus(options)
        for gpu in gpus:
            if gpu.name not in self._gpus:
                self._gpus[gpu.name] = memory = measured(gpu)
                asked = self._options.vram_of(gpu.name) if gpu.name in self._own_gpus else None
                self.sizes[gpu.name] = memory.budget(asked)
            gpu.close()
        return [self._gpus[gpu.name] for gpu in gpus]

    def share_for(self, assembly: Assembly, options: LoadOptions, reserved: Memory | None = None) -> Share:
        """Plans a model as if it had the budget to itself, but for the `reserved` bytes. Raises if it does not fit."""
        if options.cluster:
            message = (
                "A server on a cluster has one model, with one budget. Name just that model, and give it `ram` once."
            )
            raise OptionError(message, option="cluster")
        if options.backend == "llama.cpp":
            return Share(options, self.sizes)
        gpus = self._gpus_for(options)
        sizes = {device: size - (reserved or {}).get(device, 0) for device, size in self.sizes.items()}
        options = replace(options, shared_budget=sizes)
        try:
            forecast = Forecaster(options, USUAL_BANDWIDTHS, gpus).forecast(assembly)
        except BudgetError as error:
            if vars(error)["option"] != "vram" or options.device != "auto" or options.vram is not None:
                raise
            return self.share_for(assembly, replace(options, device="cpu"), reserved)  # as loading would fall back
        if not forecast:
            message = f"{assembly.name} is a draft head, not a model. Pass it as `draft` (--draft)."
            raise UnsupportedError(message, path=assembly.name)
        return Share(options, memory_of(forecast.plan), forecast.plan, assembly)

    def with_room_for_small_models(self, shares: Sequence[Share]) -> list[Share]:
        """Has the large models leave room for the smallest, so that a request for an embedding does not unload them.

        A model with experts would otherwise fill any budget with them.
        """
        allowance = {device: int(_FOR_SMALL_MODELS * size) for device, size in self.sizes.items()}
        small: dict[int, Memory] = {}
        for index, share in sorted(enumerate(shares), key=lambda each: sum(each[1].memory.values())):
            if fit_together([*small.values(), share.memory], allowance):
                small[index] = share.memory
        reserved = _total(small.values())
        return [share if index in small else self._leaving(reserved, share) for index, share in enumerate(shares)]

    def _leaving(self, reserved: Memory, share: Share) -> Share:
        """Plans a model again so that the `reserved` bytes stay free.

        It keeps its share if that would cost it context, layers on a GPU or its vision tower, or make experts stream.
        """
        if not (share.plan and share.assembly) or fit_together([share.memory, reserved], self.sizes):
            return share
        try:
            smaller = self.share_for(share.assembly, share.options, reserved)
        except BudgetError:
            return share
        assert smaller.plan
        return smaller if _essentials(smaller.plan) == _essentials(share.plan) else share


def _total(shares: Iterable[Memory]) -> Memory:
    return sum(map(Counter, shares), Counter[str]())


def _essentials(plan: Plan) -> tuple[object, ...]:
    return plan.context, plan.gpu_layers, plan.disk.experts > 0, plan.tower
