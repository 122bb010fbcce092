"""Loads a model's first layers on the other machines of a cluster, and joins them with this one's into a pipeline."""

import logging
import os
from collections.abc import Sequence
from functools import partial

from hybridload.backends.pipeline import Pipeline
from hybridload.checkpoint.parts import Parts
from hybridload.cluster import ray_machines
from hybridload.cluster.machine import LOADING_PATIENCE, Machine
from hybridload.cluster.overlap import ClusterPipeline
from hybridload.cluster.remote_stage import RemoteStage
from hybridload.cluster.same_weights import Fingerprint, check_same, fingerprint
from hybridload.loading.machine_worker import Assignment, MachineWorker, hardware_here, places_of
from hybridload.loading.stages import StartedNetwork
from hybridload.options import LoadOptions
from hybridload.planning.machine_shares import Hardware
from hybridload.planning.plan import ClusterPlan, Plan
from hybridload.utils import PathLike

log = logging.getLogger(__name__)


def _load_again(machine: Machine, assignment: Assignment, ours: Fingerprint, plan: Plan) -> None:
    log.info("%s is back, and loads its layers again.", machine.name)
    check_same(machine.name, machine.result(machine.send("open", assignment), LOADING_PATIENCE), ours)
    machine.result(machine.send("start", plan), LOADING_PATIENCE)


class OtherMachines:
    """The other machines of a cluster, from the connection until their stages run."""

    def __init__(self, options: LoadOptions) -> None:
        assert options.cluster
        self._options = options
        self._own_name, self._machines = ray_machines.connect(options.cluster, MachineWorker)
        self._loading: list[tuple[Machine, Assignment, Fingerprint, object]] = []  # each with its call of `start`

    def hardware(self) -> list[Hardware]:
        """Measures all machines. The last is this one."""
        calls = [machine.send("hardware", machine.name, self._options) for machine in self._machines]
        own = hardware_here(self._own_name, self._options)
        return [*(machine.result(call, LOADING_PATIENCE) for machine, call in zip(self._machines, calls)), own]

    def begin_loading(
        self, path: PathLike, options: LoadOptions, parts: Parts, plan: ClusterPlan, aux_layers: Sequence[int]
    ) -> range:
        """Checks each machine's copy against our `parts`, and has it load its layers. Returns this machine's."""
        common = partial(Assignment, places=places_of(path, options), path=os.fspath(path), options=options)
        assignments = [
            common(layers=plan.layers_of(machine.name), aux_layers=aux_layers, images=parts.spec.images)
            for machine in self._machines
        ]
        calls = [machine.send("open", each) for machine, each in zip(self._machines, assignments)]
        for machine, assignment, call in zip(self._machines, assignments, calls):
            log.info("%s opens its copy of the model.", machine.name)
            ours = fingerprint(parts.only(assignment.layers))
            check_same(machine.name, machine.result(call, LOADING_PATIENCE), ours)
            self._loading.append((machine, assignment, ours, machine.send("start")))
        return plan.layers_of(self._own_name)

    def join(self, model: StartedNetwork, own: Pipeline, aux_layers: Sequence[int]) -> tuple[Plan, Pipeline]:
        """Waits for the others' stages. Returns the whole plan and pipeline, which end with this machine's `own`."""
        plans, stages, handovers = {}, [], []
        for machine, assignment, ours, call in self._loading:
            plans[machine.name], limits = machine.result(call, LOADING_PATIENCE)
            stages.append(
                RemoteStage(machine, limits, partial(_load_again, machine, assignment, ours, plans[machine.name]))
            )
            handovers.append(limits.input_width)
        handovers.append(model.network.programs[0][0].inputs[0].width)
        plan = ClusterPlan.of({**plans, self._own_name: model.plan})
        return plan, ClusterPipeline(plan, model.lookup(), stages, own, handovers, aux_layers)

    def close(self) -> None:
        """Ends their processes. Once there is a pipeline, closing that does it."""
        for machine in self._machines:
            machine.close()
