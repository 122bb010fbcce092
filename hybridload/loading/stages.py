"""Starts the stages of a plan: puts the weights on their devices, and joins their back ends into pipelines."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from hybridload.architecture.decoder import encoder_outputs, record_head, record_share, record_stages
from hybridload.architecture.tower_family import TowerSpec
from hybridload.backends.cpu_backend import CpuBackend, cpu_states
from hybridload.backends.cpu_weights import CpuWeights
from hybridload.backends.cuda_backend import CudaBackend
from hybridload.backends.cuda_weights import GpuExperts
from hybridload.backends.encoder import Encoder
from hybridload.backends.gpu import Gpu
from hybridload.backends.gpu_checks import check_limits, check_types
from hybridload.backends.interface import Backend
from hybridload.backends.kv_cache import StatePool
from hybridload.backends.micro_batches import micro_batches_for
from hybridload.backends.pipeline import Network, Pipeline
from hybridload.backends.resources import RESOURCES, Lease
from hybridload.backends.scratch import CHUNK, GpuSizes
from hybridload.backends.weight_copies import WeightCopies, copy_mode
from hybridload.checkpoint.parts import Parts
from hybridload.errors import BudgetError
from hybridload.formats.file_watch import FileWatch
from hybridload.loading.read_ahead import read_ahead
from hybridload.options import LoadOptions
from hybridload.planning.best_plan import plan_for
from hybridload.planning.footprint import weight_sizes
from hybridload.planning.plan import Plan, Stage, TowerMemory
from hybridload.program.operations import Program
from hybridload.speculative.draft import Draft
from hybridload.utils import format_size

log = logging.getLogger(__name__)


class StartedNetwork:
    """A model or a draft whose devices are ready, and whose experts are on them.

    Its dense weights go to a GPU as programs are lowered there: by `pipelines`, or one layer at a time for torch.
    """

    def __init__(self, network: Network, plan: Plan, stages: Sequence[Stage], cpu: CpuWeights) -> None:
        self.network, self.plan, self.stages, self.cpu = network, plan, stages, cpu
        self.gpu_experts: dict[str, GpuExperts] = {}  # by device, for each stage on a GPU
        self.states: list[StatePool[Any]] = []  # of each stage, once there are pipelines
        self.model: StartedNetwork | None = None  # whose last stage's KV cache it reads, if it is such a draft

    def stage_of(self, layer: int) -> int:
        """Returns the number of the stage that runs a layer. What comes after the last layer is in the last stage."""
        return next((index for index, each in enumerate(self.stages) if layer in each.layers), len(self.stages) - 1)

    def pipelines(self) -> list[Pipeline]:
        """Allocates the KV cache, and returns a pipeline for each of the network's lists of programs."""
        network = self.network
        states = [self._allocate_states(stage, each) for stage, each in zip(self.stages, network.programs[0])]
        self.states = states = [*states[:-1], self.model.states[-1]] if self.model else states
        watch = FileWatch(network.parts.files(), self._forget_weights)
        return [
            Pipeline(
                [self._backend(*each) for each in zip(self.stages, programs, states, strict=True)],
                watch,
                handovers=[program.inputs[0].width for program in programs[1:]],
                aux_stages=[self.stage_of(layer) for layer in network.aux_layers],
                micro_batches=micro_batches_for(len(self.gpu_experts)),
            )
            for programs in network.programs
        ]

    def lookup(self) -> Pipeline:
        """Returns what looks up the embedding for the other machines of a cluster."""
        program, cpu = self.network.lookup, self.stages[0]
        assert program
        watch = FileWatch(self.network.parts.files())
        return Pipeline([self._backend(cpu, program, self._allocate_states(cpu, program))], watch)

    def encoder(self) -> Encoder:
        """Returns what runs an encoder. Its head goes to the device of the last layers."""
        parts, stage, (pipeline,) = self.network.parts, self.stages[-1], self.pipelines()
        program = record_head(parts.spec, parts.table)
        head = self._backend(stage, program, self._allocate_states(stage, program, CHUNK)) if program else None
        states = [state for each in self.network.programs[0] for state in each.states]
        return Encoder(pipeline, head, self.plan.state_layout(states))

    def _allocate_states(self, stage: Stage, program: Program, most_tokens: int | None = None) -> StatePool[Any]:
        layout = self.plan.state_layout(program.states)
        layout = replace(layout, chunk=min(layout.chunk, most_tokens or layout.chunk))
        if not stage.gpu:
            return cpu_states(layout)
        gpu = self.gpu_experts[stage.device].gpu
        with gpu.loading():
            return StatePool(layout, gpu.allocate)

    def _backend(self, stage: Stage, program: Program, states: StatePool[Any]) -> Backend:
        if not stage.gpu:
            return CpuBackend(program, self.cpu, states)
        experts = self.gpu_experts[stage.device]
        with experts.gpu.loading():
            return CudaBackend(program, experts, states)

    def _forget_weights(self) -> None:
        self.cpu.copies.restart()
        self.cpu.forget_experts()
        for experts in self.gpu_experts.values():
            experts.forget_experts()


def plan_stages(
    parts: Parts,
    options: LoadOptions,
    gpus: Sequence[Gpu] = (),
    draft: Draft | None = None,
    *,
    towers: Sequence[TowerMemory] = (),
    program: Program | None = None,
    with_torch: bool = False,
    aux_layers: Sequence[int] = (),
) -> tuple[Plan, Network]:
    """Plans a model in the memory that other models have left, and records a program for each stage.

    A `program` takes the place of the model's own forward pass. It cannot be cut, and so goes with no GPU.
    `aux_layers` are those of a draft on another machine.
    """
    aux_layers = draft.aux_layers if draft else aux_layers or encoder_outputs(parts.spec)
    program = program or record_share(parts.spec, parts.table, parts.layers, aux_layers)
    memory = draft.memory(with_gpu=bool(gpus)) if draft else None
    copied = _copied_bytes(parts)
    is_tower = isinstance(parts.spec, TowerSpec)  # which may lie in its model's files, but has other pages of them
    shares = not (options.quant or is_tower) and (RESOURCES.share_if_short(parts.files()) or copy_mode() == "off")
    free_ram = RESOURCES.free_ram(copied, parts.files() if shares else ())
    try:
        plan = plan_for(
            parts,
            program,
            options,
            gpus,
            draft=memory,
            towers=towers,
            free_ram=free_ram,
            with_torch=with_torch,
            may_copy=not shares,
        )
    except BudgetError as error:
        if options.ram is not None or vars(error).get("option") != "ram" or not (held := RESOURCES.held_ram()):
            raise
        remedy = "Close one, or load it with a smaller `ram`."
        message = f"{error} The other models of this process hold {format_size(held)}. {remedy}"
        raise BudgetError(message, **vars(error)) from None
    if parts.share:
        return plan, network_of_share(parts, plan, aux_layers)
    layers = [stage.layers for stage in plan.stages]
    programs = record_stages(parts.spec, parts.table, layers, aux_layers) if len(layers) > 1 else [program]
    return plan, Network(parts, [programs], aux_layers)


def network_of_share(parts: Parts, plan: Plan, aux_layers: Sequence[int]) -> Network:
    """Records one machine's stages. The first takes hidden states, and aux hidden states come in the layers' order."""
    layers = [range(0), *(stage.layers for stage in plan.stages), *([] if parts.has_last_layer else [range(0)])]
    lookup, *programs = record_stages(parts.spec, parts.table, layers, sorted(aux_layers))
    return Network(parts, [programs[: len(plan.stages)]], lookup=lookup if parts.has_last_layer else None)


@contextlib.contextmanager
def start(
    plan: Plan, model: Network, gpus: Sequence[Gpu] = (), draft: Network | None = None
) -> Iterator[list[StartedNetwork]]:
    """Starts a model, and its draft if it has one, on the devices of the plan. Gives them in that order.

    The caller finishes loading inside the block. If that fails, the model's share of RAM is free again at once.
    """
    lease, first = _lease(plan, model.parts), plan.stages[0]
    try:
        read_ahead(model.parts, plan)
        # A GPU's kernels wait for the CPU's experts, and would time out behind another model's prompt.
        machine = lease.machine(plan.threads, takes_turns=not gpus)
        names = {name for name, storage in plan.weights.items() if storage == "copied"}
        copies = WeightCopies(model.parts, names, plan.copied, machine)
        weights = CpuWeights(
            model.parts, machine, lease, copies, first.cache_slots, first.slot_bytes, streams=plan.disk.experts > 0
        )
        started = [StartedNetwork(model, plan, plan.stages, weights)]
        if draft:
            weights = CpuWeights(draft.parts, machine, lease, copies)  # for the matrices that it borrows
            started.append(StartedNetwork(draft, plan, _draft_stages(plan, draft), weights))
            started[-1].model = started[0] if draft.model_layers else None
        sizes = {stage.device: stage.gpu for stage in plan.stages if stage.gpu}
        for gpu in gpus:
            if gpu.name in sizes:
                with gpu.loading():
                    _start_gpu(gpu, sizes[gpu.name], started)
            else:
                gpu.close()
        if plan.left_out:
            log.warning("%s", plan.left_out_remark)
        started[0].cpu.fill_cache()
        for experts in started[0].gpu_experts.values():
            experts.pin_cache()
        if gpus and draft and not started[-1].gpu_experts:
            log.warning("The draft runs on the CPU, as the GPU has no room for it.")
        yield started
        copies.start()
        lease.offer(copies)
    except BaseException:
        lease.release()
        raise


def start_pipeline(parts: Parts, program: Program, options: LoadOptions) -> tuple[Plan, Pipeline]:
    """Plans and starts one whole program on the CPU, for a caller that runs its own passes."""
    with RESOURCES.turn_to_load():
        plan, network = plan_stages(parts, options, program=program)
        with start(plan, network) as (model,):
            return plan, model.pipelines()[0]


def start_encoder(parts: Parts, options: LoadOptions, gpus: Sequence[Gpu] = ()) -> tuple[Plan, Encoder]:
    """Plans and starts a model that has a `Head`."""
    with RESOURCES.turn_to_load():
        plan, network = plan_stages(parts, options, gpus)
        with start(plan, network, gpus) as (model,):
            return plan, model.encoder()


def _copied_bytes(parts: Parts) -> int:
    return weight_sizes(parts).loaded if parts.replaced else 0


def _lease(plan: Plan, parts: Parts) -> Lease:
    """Takes the plan's RAM. Weights are mapped, but for copies, and for the cache of experts."""
    if isinstance(parts.spec, TowerSpec):  # its model's plan has taken that already
        return RESOURCES.lease((), mapped=0, private=0)
    copied = _copied_bytes(parts)
    weights = plan.ram.dense + (0 if plan.stages[0].cache_slots else plan.ram.experts + plan.ram.copies)
    mapped = max(0, weights - copied - plan.copied)
    private = plan.ram.total - mapped - plan.stages[0].spare_kv_cache
    return RESOURCES.lease(parts.files(), mapped=mapped, private=private, copied=copied)


def _draft_stages(plan: Plan, draft: Network) -> list[Stage]:
    """The CPU looks up a draft's tokens, and the device that the plan chose runs all of its layers."""
    host = next(stage for stage in plan.stages if stage.has_draft)
    return [replace(plan.stages[0], layers=range(0)), replace(host, layers=range(len(draft.parts.spec.layers)))]


def _start_gpu(gpu: Gpu, sizes: GpuSizes, networks: Sequence[StartedNetwork]) -> None:
    """Checks the kernels, takes the planned memory, and fills the pool with the experts of the networks that use it."""
    users = {each: index for each in networks for index, stage in enumerate(each.stages) if stage.device == gpu.name}
    machine = networks[0].cpu.machine
    for each, index in users.items():
        check_limits(gpu, each.network.programs[0][index])
    check_types(gpu, machine, [each.network.parts for each in users])
    slots = gpu.reserve(machine, sizes)
    for each, index in users.items():
        each.gpu_experts[gpu.name] = GpuExperts(gpu, each.cpu, each.stages[index].layers)
    if slots:
        GpuExperts.fill([each.gpu_experts[gpu.name] for each in users], sizes, slots)
