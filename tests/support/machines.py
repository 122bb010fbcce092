"""A cluster without Ray. Its machines are objects in this process, and all that goes to and from them is pickled."""

import pickle
from dataclasses import replace

import pytest

from hybridload.cluster import ray_machines
from hybridload.cluster.machine import Machine
from hybridload.errors import HybridLoadError


def travelled(value):
    return pickle.loads(pickle.dumps(value))


class FakeMachine(Machine):
    """A test may set `hardware`, `files` and `before_call`, and may `switch_off` and `switch_on`."""

    def __init__(self, name):
        self.name, self.worker, self.is_on = name, None, True
        self.hardware = {}  # fields that take the place of the measured ones
        self.files = {}  # its own copy, by the path that is asked for
        self.before_call = lambda name, *arguments: None  # of its stage
        self.calls, self.bytes = [], 0

    def connect(self, worker_type):
        self._worker_type, self.worker = worker_type, worker_type()
        return self

    def switch_off(self):
        self.is_on, self.worker = False, None

    def switch_on(self):
        self.is_on = True

    def send(self, method, *arguments):
        return method, travelled(arguments)

    def wait_for(self, call, patience):
        method, arguments = call
        if method == "run":
            self.calls.append(arguments[1][0])
            self.before_call(*arguments[1])
        elif method == "open":
            (assignment,) = arguments
            places = {
                name: [str(self.files[name])] if name in self.files else each
                for name, each in assignment.places.items()
            }
            arguments = [replace(assignment, places=places)]
        if not self.worker:
            raise self.lost("It is off.")
        try:
            result = getattr(self.worker, method)(*arguments)
        except HybridLoadError as error:
            raise travelled(error) from None
        self.bytes += len(pickle.dumps((arguments, result))) if method == "run" else 0
        return replace(result, **self.hardware) if method == "hardware" else travelled(result)

    def restart(self):
        if not self.is_on:
            raise self.lost("It is still off.")
        self.connect(self._worker_type)

    def close(self):
        self.worker = None


@pytest.fixture
def machines(monkeypatch):
    """The other machines of the cluster "auto". There is one, and a test may append more."""
    others = [FakeMachine("attic")]
    monkeypatch.setattr(ray_machines, "connect", lambda _, worker: ("desk", [each.connect(worker) for each in others]))
    return others
