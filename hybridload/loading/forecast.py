"""How a model would be placed and how fast it could be, from its headers, on this machine or on a described one."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from hybridload.architecture.decoder import encoder_outputs, record_decoder
from hybridload.architecture.spec import Spec
from hybridload.backends.gpu import Gpu
from hybridload.blocks.text_embedding import Pooler
from hybridload.checkpoint.assembly import Assembly
from hybridload.checkpoint.lora.lora_parts import with_lora_parts
from hybridload.checkpoint.opened import Checkpoint
from hybridload.checkpoint.parts import Parts
from hybridload.errors import OptionError
from hybridload.generation.modelfile import with_modelfile
from hybridload.loading.devices import choose_gpus, named_gpus, wanted_device
from hybridload.loading.lazy_tower import with_tower
from hybridload.loading.other_machines import OtherMachines
from hybridload.options import LoadOptions
from hybridload.planning.best_plan import plan_for
from hybridload.planning.budgets import GpuMemory
from hybridload.planning.footprint import DraftMemory, WeightSizes, weight_sizes
from hybridload.planning.machine_shares import Hardware, plan_on_machines
from hybridload.planning.plan import Plan
from hybridload.quantization.in_memory import as_if_quantized
from hybridload.speculative.draft import Draft
from hybridload.speculative.opening import if_worth_its_room, open_draft
from hybridload.utils import format_size

# In GB/s: a consumer GPU, two channels of DDR4, and an NVMe drive on PCIe 3.
USUAL_BANDWIDTHS = {"gpu": 500.0, "ram": 50.0, "disk": 3.0}
_NO_ROOM_FOR_MTP = "The multi-token prediction layer would take memory from the model, so only `--draft mtp` runs it."


@dataclass(frozen=True)
class DecodeEstimate:
    """A ceiling on decode speed, and the figures that it follows from."""

    tokens_per_second: float
    bytes_per_token: dict[str, int]  # by tier
    gigabytes_per_second: dict[str, float]


def _expert_shares(weights: WeightSizes, plan: Plan) -> dict[str, float]:
    """Of a token's experts, if all are chosen equally often."""
    tiers = {"gpu": plan.gpu, "ram": plan.ram, "disk": plan.disk}
    return {name: tier.experts / max(weights.experts, 1) for name, tier in tiers.items()}


def estimate_decode(weights: WeightSizes, plan: Plan, bandwidths: Mapping[str, float]) -> DecodeEstimate:
    """Estimates decode speed. Dense weights are read in turn, and a layer's experts from all tiers at once."""
    layers, all_dense = [x for each in plan.stages if each.gpu for x in each.layers], weights.dense - weights.embedding
    on_gpu = sum(weights.dense_by_layer[layer] for layer in layers) + (weights.head if plan.stages[-1].gpu else 0)
    dense = {"gpu": on_gpu, "ram": all_dense - on_gpu, "disk": 0}
    experts = {tier: round(weights.experts_per_token * share) for tier, share in _expert_shares(weights, plan).items()}
    nanoseconds = sum(size / bandwidths[tier] for tier, size in dense.items())
    nanoseconds += max(size / bandwidths[tier] for tier, size in experts.items())
    return DecodeEstimate(1e9 / nanoseconds, {tier: dense[tier] + experts[tier] for tier in dense}, dict(bandwidths))


@dataclass(frozen=True)
class Forecast:
    """A model's plan, the speed that it allows, and remarks: on an encoder's use, and on `quant` and `draft`."""

    plan: Plan
    decode: DecodeEstimate | None  # None for a model that generates nothing
    notes: list[str]
    spec: Spec  # as it would run
    aux_layers: Sequence[int] = ()  # of its draft


def _quant_notes(quant: str, parts: Parts, size: int, plan: Plan) -> list[str]:
    if not parts.replaced:
        return [f"--quant {quant} changes nothing: there are no float matrices of another type."]
    notes = [f"The plan is for {quant}, in which the weights take {format_size(size)}."]
    if plan.disk.experts:
        notes.append(f"Only a file's experts can be streamed, so first run `hybridload convert --type {quant}`.")
    return notes


def _draft_note(draft: DraftMemory, plan: Plan) -> str:
    weights, cache = draft.weights, " and its KV cache" if draft.programs[0].states else ""
    on_gpu = "on the GPU" if plan.stages[-1].has_draft else "in RAM, but not on the GPU"
    return (
        f"The draft fits {on_gpu if plan.stages[-1].gpu else 'in RAM'}. The plan includes its "
        f"{format_size(weights.dense + weights.experts)} of weights{cache}; the estimate of speed is without it."
    )


@dataclass(frozen=True)
class Forecaster:
    """Makes forecasts for any number of models with the same options, and opens the GPUs at most once."""

    options: LoadOptions
    bandwidths: Mapping[str, float]
    gpus: Sequence[GpuMemory] | None = None  # by default, those of the options
    machines: Sequence[Hardware] = ()  # by default, those of the options' cluster

    @cached_property
    def _machines(self) -> Sequence[Hardware]:
        if self.machines or not self.options.cluster:
            return self.machines
        with contextlib.closing(OtherMachines(self.options)) as others:
            return others.hardware()

    @cached_property
    def _gpus(self) -> Sequence[Gpu | GpuMemory]:
        """`vram` describes GPUs, whatever this machine has: those that `device` names, or else one for each size."""
        if self.gpus is not None:
            return self.gpus
        if self._machines:
            return self._machines[-1].gpus
        options, device = self.options, wanted_device(self.options)
        if not (sizes := options.vram_sizes) or device == "cpu":
            return choose_gpus(options)
        is_list = device == "auto" and len(sizes) > 1
        names = [f"cuda:{number}" for number, size in enumerate(sizes) if size] if is_list else named_gpus(options)
        return [GpuMemory(name, options.vram_of(name) or 0) for name in names]

    def forecast(self, assembly: Assembly) -> Forecast | None:
        """Plans a model as loading would. Returns None for one that cannot run by itself."""
        if assembly.findings.refusals or not (spec := assembly.identity.spec) or spec.draft_kind:
            return None
        if spec.head and self.options.cluster:
            message = f"{assembly.name} embeds or reranks texts, which only one machine can do. Leave out `cluster`."
            raise OptionError(message, option="cluster")
        options, parts = with_modelfile(self.options, assembly), assembly.parts()
        if options.quant:
            parts = as_if_quantized(parts, options.quant)
        adapted, towers = with_tower(with_lora_parts(parts, reads=False), assembly, options, has_gpu=bool(self._gpus))

        weights = weight_sizes(adapted)

        def speed_of(plan: Plan) -> float:
            """Reads count in turn, as one machine's tiers cannot work beside another's on the same token."""
            sizes = estimate_decode(weights, plan, USUAL_BANDWIDTHS).bytes_per_token
            return 1 / sum(size / USUAL_BANDWIDTHS[tier] for tier, size in sizes.items())

        @cache
        def plan_with(draft: Draft | None) -> Plan:
            aux_layers = draft.aux_layers if draft else encoder_outputs(spec)
            memory = draft.memory(with_gpu=bool(self._gpus)) if draft else None
            if self._machines:
                return plan_on_machines(adapted, options, self._machines, speed_of, aux_layers, memory, towers)
            program = record_decoder(adapted.spec, adapted.table, aux_layers)
            return plan_for(adapted, program, options, self._gpus, draft=memory, towers=towers)

        opened = open_draft(Checkpoint(assembly), adapted, options, headers_only=True)
        draft = if_worth_its_room(opened, options, plan_with)
        plan = plan_with(draft)
        notes = _quant_notes(options.quant, parts, weights.dense + weights.experts, plan) if options.quant else []
        if isinstance(spec.head, Pooler):
            return Forecast(plan, None, [spec.head.summary, *notes], adapted.spec)
        if opened:
            notes.append(_draft_note(draft.memory(with_gpu=False), plan) if draft else _NO_ROOM_FOR_MTP)
        decode = estimate_decode(weights, plan, self.bandwidths)
        return Forecast(plan, decode, notes, adapted.spec, draft.aux_layers if draft else ())
