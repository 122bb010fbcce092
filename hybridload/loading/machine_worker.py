"""What runs on each other machine of a cluster: it opens its own copy of the model, and starts its layers."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hybridload import system
from hybridload.architecture.spec import ImageInputs
from hybridload.backends.gpu import Gpu, open_gpu
from hybridload.backends.interface import ExpertCounts
from hybridload.backends.resources import RESOURCES
from hybridload.checkpoint.opened import open_whole
from hybridload.checkpoint.parts import Parts
from hybridload.checkpoint.scan import NO_TOWER
from hybridload.cluster.remote_stage import Call, ServedStage, StageLimits
from hybridload.cluster.same_weights import Fingerprint, fingerprint
from hybridload.errors import SourceNotFoundError
from hybridload.loading.devices import choose_gpus, start_or_fall_back
from hybridload.loading.preparing import as_it_runs, quantized_with_lora
from hybridload.loading.stages import network_of_share, plan_stages, start
from hybridload.options import LoadOptions
from hybridload.planning.best_plan import measured
from hybridload.planning.machine_shares import Hardware
from hybridload.planning.plan import Plan
from hybridload.sources import ollama
from hybridload.sources.resolve import is_hub_id, parse
from hybridload.utils import PathLike, user_path

_SOURCES = ("experts", "config", "lora")  # the options that name further files of the model, beside `overlay`


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """One machine's share of a model."""

    places: Mapping[str, Sequence[str]]  # for the path and each further source, what it may be called there
    path: str
    options: LoadOptions
    layers: range
    aux_layers: Sequence[int]
    images: ImageInputs | None


def _spellings(source: PathLike) -> list[str]:
    """A local path as an absolute one, and then under `~`, which may be another folder on another machine."""
    if is_hub_id(source) or (isinstance(source, str) and source.startswith(ollama.PREFIX)):
        return [os.fspath(source)]
    path = Path(os.path.abspath(user_path(source)))  # noqa: PTH100 - resolve() would follow this machine's links
    at_home = [f"~/{path.relative_to(Path.home()).as_posix()}"] if path.is_relative_to(Path.home()) else []
    return [str(path), *at_home]


def places_of(path: PathLike, options: LoadOptions) -> dict[str, list[str]]:
    """Where another machine may find each source of a model."""
    sources = [path, *(getattr(options, name) for name in _SOURCES), *(options.overlay or {}).values()]
    return {os.fspath(each): _spellings(each) for each in sources if each is not None}


def _found(spellings: Sequence[str]) -> str:
    for each in spellings:
        try:
            parse(each)
        except SourceNotFoundError:
            continue
        return each
    remedy = "Each machine needs a copy of its own there. Or give a Hub id, which each downloads."
    raise SourceNotFoundError(f"There is no {' and no '.join(spellings)}. {remedy}", path=spellings[0])


def hardware_here(name: str, options: LoadOptions) -> Hardware:
    """Measures the machine that this process runs on."""
    gpus, threads = choose_gpus(options), options.threads or system.default_threads()
    memories = tuple(map(measured, gpus))
    for gpu in gpus:
        gpu.close()
    numa_nodes = len(system.numa_nodes(threads)) or 1
    return Hardware(name=name, free_ram=RESOURCES.free_ram(), gpus=memories, threads=threads, numa_nodes=numa_nodes)


class MachineWorker:
    """The object in each actor. It is asked for its `hardware`, to `open` and to `start`, and from then on to `run`."""

    _assignment: Assignment
    _parts: Parts
    _stage: ServedStage

    hardware = staticmethod(hardware_here)

    def open(self, assignment: Assignment) -> Fingerprint:
        """Opens this machine's copy, which it may first have to download."""
        options, here = assignment.options, {source: _found(each) for source, each in assignment.places.items()}
        sources: dict[str, Any] = {x: here[os.fspath(source)] for x in _SOURCES if (source := getattr(options, x))}
        overlay = {glob: here[os.fspath(source)] for glob, source in (options.overlay or {}).items()}
        options = replace(options, **sources, overlay=overlay or None, mmproj=NO_TOWER)
        parts = open_whole(here[assignment.path], as_it_runs(options)).base_parts
        self._assignment = assignment
        self._parts = replace(parts, spec=replace(parts.spec, images=assignment.images)).only(assignment.layers)
        return fingerprint(self._parts)

    def start(self, plan: Plan | None = None) -> tuple[Plan, StageLimits]:
        """Plans and starts its layers. After a loss it follows its earlier `plan`, on which the scheduler relies."""
        options, aux_layers = self._assignment.options, self._assignment.aux_layers
        parts = quantized_with_lora(self._parts, options)

        def start_on(gpus: Sequence[Gpu]) -> tuple[Plan, StageLimits]:
            own = plan or plan_stages(parts, options, gpus, aux_layers=aux_layers)[0]
            with start(own, network := network_of_share(parts, own, aux_layers), gpus) as (model,):
                (pipeline,) = model.pipelines()
            self._stage = ServedStage(pipeline)
            width = network.programs[0][0].inputs[0].width
            features_from = max(1, parts.layers.start) * parts.spec.hidden
            return own, StageLimits(pipeline.stage_chunk, pipeline.states.rewind_limit, width, features_from)

        if plan:
            return start_on([open_gpu(stage.device) for stage in plan.stages[1:]])
        return start_or_fall_back(choose_gpus(options), options, start_on)

    def run(self, deferred: Sequence[Call], call: Call) -> tuple[Any, ExpertCounts]:
        """See `ServedStage.run`."""
        return self._stage.run(deferred, call)

    def close(self) -> None:
        """See `ServedStage.close`."""
        self._stage.close()
