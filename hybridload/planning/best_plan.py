"""Chooses the best of the planner's plans: which GPUs to use, and where a draft, windows and a vision tower lie."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from hybridload import system
from hybridload.architecture.decoder import record_head, record_stem
from hybridload.backends.gpu import Gpu
from hybridload.backends.layout import gpu_bytes_of
from hybridload.backends.scratch import GPU_EXPERTS_CHUNKS
from hybridload.backends.weight_copies import copy_mode
from hybridload.checkpoint.parts import Parts
from hybridload.errors import BudgetError, OptionError
from hybridload.options import LoadOptions
from hybridload.planning.budgets import GpuMemory, PlanRequest
from hybridload.planning.copying import planned_matrices
from hybridload.planning.footprint import DraftMemory, weight_sizes
from hybridload.planning.gpu_choice import Shortfall, plan_on_best_gpus
from hybridload.planning.plan import Plan, TowerMemory
from hybridload.planning.planner import AGENT_CONTEXT, Planner, longest_context, whole_contexts
from hybridload.program.operations import Program
from hybridload.schema.states import KvState

_TOWER_SHARE = 1 / 8  # of a GPU's experts, the most that a vision tower may displace


def _plan_with_draft_placed(request: PlanRequest, *, allows_rings: bool) -> Plan:
    """A draft that leaves the last GPU no room for one layer stays on the CPU, unless it reads a KV cache there."""
    if request.draft and request.gpus:
        try:
            return Planner(request, draft_on_gpu=True, allows_rings=allows_rings).plan()
        except BudgetError as error:
            if vars(error)["option"] != "vram" or request.draft.model_layers:
                raise
    return Planner(request, draft_on_gpu=False, allows_rings=allows_rings).plan()


def make_plan(request: PlanRequest) -> Plan:
    """Makes a plan on all of the request's GPUs, or raises a BudgetError.

    A vision tower goes on the last GPU if that costs text little. The plan has none if there is no room for it, or
    only at the cost of the context that is aimed at.
    """
    plans = []
    for tower in (each for each in request.towers if request.gpus or not each.gpu.total):
        with contextlib.suppress(BudgetError):
            plans.append(_plan_with_windows_placed(replace(request, tower=tower)))
    if not plans:
        return _plan_with_windows_placed(request)

    def losses(plan: Plan) -> tuple[int, ...]:
        lack = _shortfall(request, plan)
        return lack.context, lack.sequences, lack.draft_on_cpu, lack.layers_on_cpu, plan.disk.experts > 0, -plan.chunk

    on_cpu, on_gpu = plans[0], plans[-1]
    keeps_experts = on_gpu.gpu.experts >= (1 - _TOWER_SHARE) * on_cpu.gpu.experts
    best = on_gpu if keeps_experts and losses(on_gpu) <= losses(on_cpu) else on_cpu
    if _shortfall(request, best).context and (for_text := _plan_with_windows_placed(request)).context > best.context:
        return for_text
    return best


def _most_gpus(request: PlanRequest) -> int:
    return len(request.layers) - request.last_layers + 1


def _plan_with_windows_placed(request: PlanRequest) -> Plan:
    """A window's ring spares a GPU pages, but its saved copies take RAM. Where that is short, pages give more."""
    if len(request.gpus) > (most := _most_gpus(request)):
        depth = len(request.layers)
        message = f"This model has {depth} layers, and each GPU needs one. Name at most {most} in `device`."
        raise OptionError(message, option="device")
    has_windows = any(isinstance(each, KvState) and each.window for each in request.program.states)
    plans, refusals = [], []
    for allows_rings in (True, False) if has_windows and request.gpus else (True,):
        try:
            plans.append(_plan_with_draft_placed(request, allows_rings=allows_rings))
        except BudgetError as refusal:
            refusals.append(refusal)
    if not plans:
        raise refusals[0]

    def shortfall(plan: Plan) -> tuple[int, ...]:
        lack = _shortfall(request, plan)
        return lack.context, lack.sequences, lack.draft_on_cpu, lack.layers_on_cpu, -plan.chunk, -plan.context

    return min(plans, key=shortfall)


def _shortfall(request: PlanRequest, plan: Plan) -> Shortfall:
    limit, asked = longest_context(request.spec, request.options.context), whole_contexts(request.options)
    aim = request.options.context or min(limit, AGENT_CONTEXT)
    lacks_experts = any(stage.gpu.slots < stage.gpu.experts for stage in plan.stages if stage.gpu)
    return Shortfall(
        context=max(0, aim - plan.context),
        sequences=max(0, asked - plan.capacity.sequences),
        draft_on_cpu=plan.stages[0].has_draft,
        layers_on_cpu=len(plan.stages[0].layers),
        lacks_experts=lacks_experts,
        chunk=GPU_EXPERTS_CHUNKS[0] - plan.chunk if lacks_experts else 0,
        room=-(plan.gpu.experts + plan.gpu.kv_cache) if lacks_experts else 0,
        kv_tokens=max(0, asked * aim - plan.kv_tokens),
        longer_context=limit - plan.context,
    )


def plan_with_gpus(request: PlanRequest, gpus: Sequence[Gpu | GpuMemory]) -> Plan:
    """Makes a plan on all of these GPUs if `device` names them, and otherwise on those that help."""
    by_name = {gpu.name: gpu for gpu in gpus}
    if request.options.device != "auto" or len(gpus) < 2:
        return make_plan(replace(request, gpus=[*map(measured, gpus)]))
    memory_of = cache(lambda name: measured(by_name[name]))

    def plan_on(names: Sequence[str]) -> tuple[Plan, Shortfall]:
        plan = make_plan(replace(request, gpus=[*map(memory_of, names)]))
        return plan, _shortfall(request, plan)

    def budget_of(name: str) -> int:
        return min(memory_of(name).free, request.options.vram_of(name) or memory_of(name).free)

    return plan_on_best_gpus(list(by_name), budget_of, plan_on, most=_most_gpus(request))


def measured(gpu: Gpu | GpuMemory) -> GpuMemory:
    """Returns a GPU's memory as it is now."""
    if isinstance(gpu, GpuMemory):
        return gpu
    with gpu.loading():
        free, total = gpu.native.memory()
    return GpuMemory(gpu.name, free, total - free, gpu.margin)


def plan_for(
    parts: Parts,
    program: Program,
    options: LoadOptions,
    gpus: Sequence[Gpu | GpuMemory] = (),
    *,
    draft: DraftMemory | None = None,
    towers: Sequence[TowerMemory] = (),
    free_ram: int | None = None,
    with_torch: bool = False,
    may_copy: bool = True,
    numa_nodes: int | None = None,
) -> Plan:
    """Plans a model without reading its weights. By default `free_ram` and `numa_nodes` are those of this machine."""
    threads = options.threads or system.default_threads()
    numa_nodes = numa_nodes or len(system.numa_nodes(threads)) or 1
    may_copy &= copy_mode() != "off" and not with_torch  # whose backward pass reads the mapped rows
    request = PlanRequest(
        spec=parts.spec,
        share=parts.share,
        program=program,
        stem=record_stem(parts.spec, parts.table),
        head=record_head(parts.spec, parts.table),
        weights=weight_sizes(parts),
        options=options,
        threads=threads,
        numa_nodes=numa_nodes,
        matrices=planned_matrices(parts, may_copy=may_copy),
        gpu_weights=weight_sizes(parts, gpu_bytes_of) if gpus else None,
        draft=draft,
        towers=towers,
        free_ram=free_ram,
        with_torch=with_torch,
    )
    return plan_with_gpus(request, gpus)
