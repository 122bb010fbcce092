"""Divides a model's layers among the machines of a cluster.

Each machine first gets a share of the weights in proportion to its RAM and VRAM. Layers then move from one machine to
another for as long as that gives a better plan: one that fits, then a longer context up to the aim, then more speed.
"""

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, pairwise, permutations

from hybridload.architecture.decoder import record_share
from hybridload.checkpoint.parts import Parts
from hybridload.errors import BudgetError, OptionError
from hybridload.options import LoadOptions
from hybridload.planning.best_plan import plan_for
from hybridload.planning.budgets import FREE_SHARE, GpuMemory
from hybridload.planning.footprint import DraftMemory, weight_sizes
from hybridload.planning.plan import ClusterPlan, Plan, TowerMemory
from hybridload.planning.planner import AGENT_CONTEXT, longest_context
from hybridload.utils import parse_size

Counts = tuple[int, ...]  # of each machine's layers

_STEPS = (4, 1)  # layers that move at once


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """A machine as the planner sees it."""

    name: str
    free_ram: int
    gpus: tuple[GpuMemory, ...] = ()
    threads: int = 1
    numa_nodes: int = 1

    def budget(self, options: LoadOptions) -> int:
        """The bytes of RAM and VRAM together that a plan may take here."""
        ram = int(FREE_SHARE * self.free_ram) if options.ram is None else parse_size(options.ram, "ram")
        return ram + sum(gpu.budget(options.vram_of(gpu.name)) for gpu in self.gpus)


def _in_proportion(parts: Parts, budgets: Sequence[int], fewest: Counts, outside_layers: int) -> Counts:
    """The last machine also has the bytes `outside_layers`."""
    weights, experts = weight_sizes(parts), parts.experts
    for_experts = weights.experts // max(len(experts), 1)
    sizes = [dense + for_experts * (layer in experts) for layer, dense in enumerate(weights.dense_by_layer)]
    middles = [end - size // 2 for end, size in zip(accumulate(sizes), sizes)]
    total, cuts = sum(sizes) + weights.embedding + weights.head + outside_layers, [0]
    for index, budget in enumerate(accumulate(budgets[:-1])):
        cut = bisect.bisect(middles, total * budget // max(sum(budgets), 1))
        cuts.append(min(max(cut, cuts[-1] + fewest[index]), len(sizes) - sum(fewest[index + 1 :])))
    return tuple(stop - start for start, stop in pairwise([*cuts, len(sizes)]))


def _moves(counts: Counts, fewest: Counts, step: int) -> Iterator[Counts]:
    for giver, taker in permutations(range(len(counts)), 2):
        if counts[giver] - step >= fewest[giver]:
            yield tuple(count + step * ((index == taker) - (index == giver)) for index, count in enumerate(counts))


def plan_on_machines(
    parts: Parts,
    options: LoadOptions,
    machines: Sequence[Hardware],
    speed_of: Callable[[Plan], float],
    aux_layers: Sequence[int] = (),
    draft: DraftMemory | None = None,
    towers: Sequence[TowerMemory] = (),
) -> ClusterPlan:
    """Plans a model on all of these machines, in their order. The last also has the draft and the vision tower."""
    fewest = *(1 for _ in machines[1:]), max(1, draft.model_layers if draft else 0)
    if sum(fewest) > (depth := len(parts.spec.layers)):
        remedy = "Leave some out, by starting Ray there with --num-cpus 0."
        raise OptionError(f"This model has {depth} layers, and each machine needs one. {remedy}", option="cluster")
    aim = options.context or min(longest_context(parts.spec, None), AGENT_CONTEXT)

    def plan_on(machine: Hardware, layers: range) -> Plan:
        share = parts.only(layers)
        return plan_for(
            share,
            record_share(parts.spec, parts.table, layers, aux_layers),
            replace(options, threads=machine.threads),
            machine.gpus,
            draft=draft if share.has_last_layer else None,
            towers=towers if share.has_last_layer else (),
            free_ram=machine.free_ram,
            numa_nodes=machine.numa_nodes,
        )

    @cache
    def attempt(machine: Hardware, layers: range) -> Plan | BudgetError:
        try:
            return plan_on(machine, layers)
        except BudgetError as error:
            if vars(error)["option"] == "vram" and options.device == "auto" and options.vram is None:
                return attempt(replace(machine, gpus=()), layers)  # as loading would fall back
            facts = vars(error) | {"machine": machine.name}
            return BudgetError(f"On {machine.name}, for {len(layers)} of {depth} layers: {error}", **facts)

    def attempts(counts: Counts) -> list[Plan | BudgetError]:
        return [attempt(each, range(*ends)) for each, ends in zip(machines, pairwise(accumulate(counts, initial=0)))]

    def joined(counts: Counts) -> ClusterPlan:
        plans = {}
        for machine, each in zip(machines, attempts(counts)):
            if isinstance(each, BudgetError):
                raise each
            plans[machine.name] = each
        return ClusterPlan.of(plans)

    def shortfall(counts: Counts) -> tuple[float, ...]:
        """Less is better. Speeds are rounded, so that the shares stay in proportion unless there is a gain."""
        if refusals := [vars(each) for each in attempts(counts) if isinstance(each, BudgetError)]:
            return (sum(max(1, each["needed"] - each["budget"]) for each in refusals),)
        plan = joined(counts)
        return 0, max(0, aim - plan.context), bool(towers and not plan.tower), -float(f"{speed_of(plan):.3g}")

    beside = (draft.weights.dense + draft.weights.experts if draft else 0) + sum(each.ram.dense for each in towers[:1])
    counts = _in_proportion(parts, [machine.budget(options) for machine in machines], fewest, beside)
    if any(machine.gpus for machine in machines) or any(shortfall(counts)[:3]) or joined(counts).disk.experts:
        for step in _STEPS:
            while better := next(
                (each for each in _moves(counts, fewest, step) if shortfall(each) < shortfall(counts)), None
            ):
                counts = better
    return joined(counts)
