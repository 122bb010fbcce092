"""A model on two Ray nodes, beside one machine. Both nodes are on this machine, and share its RAM."""

import contextlib
import os
import sys
from functools import partial
from pathlib import Path

import hybridload
from benchmarks import ray_nodes
from benchmarks.measuring import BATCH_PROMPT, Speeds, Work, medians, print_table, speed_of
from hybridload.utils import format_size

_SPARE = 2**22  # bytes


def cluster(
    model: Path, prompts: list[int], new_tokens: int, batch: list[int], threads: int | None, rounds: int
) -> None:
    """Two Ray nodes that each hold half of a model, beside one machine with all of it and one such node alone.

    It needs the ray extra and Linux, where it goes into network namespaces of its own that have no route out.
    With --threads of at most half the CPUs, each node gets CPUs of its own, so that prompts and batches can overlap.
    """
    if not ray_nodes.is_isolated():
        os.execvp("unshare", [*ray_nodes.ISOLATED, sys.executable, *sys.orig_argv[1:]])
    works = [Work(0, new_tokens), *map(Work, prompts), *(Work(BATCH_PROMPT, new_tokens, count) for count in batch)]
    context = max(256, new_tokens + 64, *(each + 1 for each in prompts))
    options = {"device": "cpu", "draft": "none", "context": context, "parallel": (most := max([1, *batch]))}
    load = partial(hybridload.load, model, threads=threads, conversations=most, **options)
    os.environ["HYBRIDLOAD_COPIES"] = "wait"  # or the first rounds would be slower
    cpus, other_cpus = sorted(os.sched_getaffinity(0)), []
    if threads and 2 * threads <= len(cpus):
        os.sched_setaffinity(0, cpus[:threads])
        other_cpus = cpus[threads : 2 * threads]
    with ray_nodes.two_nodes(other_cpus), contextlib.ExitStack() as models:
        with load(cluster="auto", ram="1T") as roomy:
            ram = max(each.ram.total for each in roomy.plan.machines.values()) + _SPARE
        contenders = {
            "One machine": models.enter_context(load()),
            f"Two nodes of {format_size(ram)}": (split := models.enter_context(load(cluster="auto", ram=ram))),
        }
        if split.plan.ram.experts:  # or else it cannot run in less
            contenders["One such node"] = models.enter_context(load(ram=ram))
        print(split.plan, flush=True)

        def speeds(loaded: hybridload.Model) -> Speeds:
            return {work: speed_of(loaded, work) for work in works}

        results = medians({name: partial(speeds, each) for name, each in contenders.items()}, rounds)
    whole = results["One machine"]
    rows = [[work, *(f"{x[work]:.1f} ({x[work] / whole[work]:.0%})" for x in results.values())] for work in works]
    print_table(["Tokens/s", *results], rows)
