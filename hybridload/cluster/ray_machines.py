"""The machines of a Ray cluster, each with one actor. No other module calls Ray."""

import contextlib
import logging
import os
import pickle
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from hybridload.cluster.machine import AFTER_FORK, LOADING_PATIENCE, PATIENCE, Machine
from hybridload.errors import LibraryError, UnavailableError, blaming_library, require_extra

log = logging.getLogger(__name__)

Node = Mapping[str, Any]  # an item of `ray.nodes()`

_PING_SECONDS = 0.5  # that a call may take before its machine is asked for a sign of life
_START_SECONDS = 30.0  # for a new process
_MANUAL = "docs/cluster.md has the commands."

_connected: set[int] = set()  # the id of the process that has used Ray, which a child of fork inherits


def _actor_class() -> Any:
    """Ray sends a local class by value. So this one also starts where hybridload is absent, or of another version."""

    class Actor:
        """Holds the worker, and hands on the warnings that it logs."""

        @staticmethod
        def version() -> str:
            """A hash of hybridload's Python files, as a version number would miss a changed checkout."""
            import hashlib
            from importlib.util import find_spec
            from pathlib import Path

            if not (found := find_spec("hybridload")) or not found.origin:
                return ""
            files = Path(found.origin).parent.rglob("*.py")
            return hashlib.sha256("".join(sorted(each.read_text("utf-8") for each in files)).encode()).hexdigest()

        def create(self, worker_type: Callable[[], object]) -> None:
            """Makes the worker, whose class can be unpickled only by the right version."""
            import logging.handlers
            import queue

            self.worker, self.warnings = worker_type(), queue.SimpleQueue[logging.LogRecord]()
            handler = logging.handlers.QueueHandler(self.warnings)
            handler.setLevel(logging.WARNING)
            logging.getLogger("hybridload").addHandler(handler)

        def call(self, request: bytes) -> bytes:
            """Returns what a method of the worker gives, and the warnings since the last call.

            Both ways are pickled here, as Ray takes a fifth less time for a call with plain bytes.
            """
            method, arguments = pickle.loads(request)
            result = getattr(self.worker, method)(*arguments)
            return pickle.dumps((result, [self.warnings.get().getMessage() for _ in range(self.warnings.qsize())]))

        def ping(self) -> None:
            pass

    return Actor


def _name_of(node: Node) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"


def _is_replaced(node: Node, nodes: Sequence[Node]) -> bool:
    """Whether a machine has joined anew since it was this node, which Ray goes on listing for about a minute."""
    address = node["NodeManagerAddress"]
    if sum(each["NodeManagerAddress"] == address for each in nodes) == 1:
        return False
    with contextlib.suppress(OSError), socket.create_connection((address, node["NodeManagerPort"]), PATIENCE):
        return False
    return True


def _other_nodes() -> list[Node]:
    """A node that was started with --num-cpus 0 takes no work, as is usual in Ray."""
    import ray

    own = ray.get_runtime_context().get_node_id()
    nodes = [each for each in ray.nodes() if each["Alive"] and each["NodeID"] != own and each["Resources"].get("CPU")]
    return sorted((each for each in nodes if not _is_replaced(each, nodes)), key=_name_of)


class RayMachine(Machine):
    """A node of the cluster, and our actor on it."""

    def __init__(self, node: Node, name: str, worker_type: Callable[[], object], peers: Sequence["RayMachine"]) -> None:
        """It starts the actor, and does not wait for it. `peers` are all machines of this model."""
        self.name, self._worker_type, self._peers = name, worker_type, peers
        self._start_on(node)

    def _start_on(self, node: Node) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # It claims no CPU or GPU of Ray's, as plans go by what is free. The second thread answers pings.
        place = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        as_actor = ray.remote(num_cpus=0, max_concurrency=2, scheduling_strategy=place, enable_task_events=False)
        self._node, self._actor = node, as_actor(_actor_class()).remote()

    def create_worker(self) -> None:
        """Waits for the actor, and makes sure that it runs the same code as we do."""
        if (version := self._get(self._actor.version.remote(), _START_SECONDS)) != _actor_class().version():
            problem = "has another version of hybridload than this machine" if version else "lacks hybridload"
            remedy = "Install the same one there, in the environment that `ray start` runs in."
            raise UnavailableError(f"{self.name} {problem}. {remedy}", machine=self.name)
        with self.named_in_errors():
            self._get(self._actor.create.remote(self._worker_type), LOADING_PATIENCE)

    def send(self, method: str, *arguments: Any) -> object:
        self._check_connection()
        return self._actor.call.remote(pickle.dumps((method, arguments)))

    def _check_connection(self) -> None:
        """Without a connection, any call would have Ray start a cluster of its own."""
        import ray

        if not ray.is_initialized():
            raise UnavailableError("This process has left the Ray cluster. Load the model again.", machine=self.name)

    def wait_for(self, call: object, patience: float) -> Any:
        result, warnings = pickle.loads(self._get(call, patience))
        for warning in warnings:
            log.warning("On %s: %s", self.name, warning)
        return result

    def _get(self, reference: object, patience: float) -> Any:
        """Ray sees at once that a process has ended. For a machine that has gone silent, it takes about a minute."""
        import ray

        ping, asked = None, 0.0
        while True:
            self._check_connection()
            try:
                return ray.get(reference, timeout=_PING_SECONDS)
            except ray.exceptions.GetTimeoutError:
                pass
            except ray.exceptions.RayTaskError as error:
                raise error.cause from error  # which has the traceback from there
            except ray.exceptions.RayError as error:
                raise self.lost(f"Ray reports its process as gone ({type(error).__name__}).") from error
            if ping is None or ray.wait([ping], timeout=0)[0]:
                ping, asked = self._actor.ping.remote(), time.monotonic()
            elif time.monotonic() - asked > patience:
                raise self.lost(f"It has not answered for {patience:g} seconds.")

    def restart(self) -> None:
        import ray

        self._check_connection()
        address, taken = self._node["NodeManagerAddress"], {each._node["NodeID"] for each in self._peers}
        nodes = [each for each in _other_nodes() if each["NodeManagerAddress"] == address]
        # After `ray start`, it is a new node.
        node = next((each for each in nodes if each["NodeID"] not in taken), None)
        if not node and self._node["NodeID"] not in (each["NodeID"] for each in nodes):
            raise self.lost("Ray has no node at its address.")
        if not node and not ray.wait([self._actor.ping.remote()], timeout=PATIENCE)[0]:
            raise self.lost("It does not answer.")
        self.close()
        self._start_on(node or self._node)
        self.create_worker()

    def close(self) -> None:
        import ray

        if ray.is_initialized():
            with contextlib.suppress(ray.exceptions.RayError):
                ray.kill(self._actor)


def _listening_head(address: str) -> str:
    """Returns the HOST:PORT that an address means. Where nothing listens, Ray would go on trying for many minutes."""
    with blaming_library("ray"):
        from ray._private.services import canonicalize_bootstrap_address

        head = str(canonicalize_bootstrap_address(address))
    parts = urlsplit(f"//{head}")
    if not (parts.hostname and parts.port):
        raise ValueError("RAY_ADDRESS is not HOST:PORT")
    socket.create_connection((parts.hostname, parts.port), PATIENCE).close()
    return head


def _join(address: str) -> None:
    """A program that uses Ray itself keeps its connection."""
    import ray

    if ray.is_initialized():
        return
    with blaming_library("ray"):
        # Or actors would import from our working folder, where their machine may have hybridload's unbuilt source.
        job = ray.job_config.JobConfig(_client_job=True)
    try:
        ray.init(_listening_head(address), job_config=job, logging_level=logging.ERROR, log_to_driver=False)
    except ray.exceptions.AuthenticationError as error:
        remedy = "Set RAY_AUTH_MODE=token, and use the head's ~/.ray/auth_token."
        raise UnavailableError(f"The Ray cluster does not accept this process. {remedy} {_MANUAL}") from error
    except LibraryError:
        raise
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        remedy = f"This machine must be one of its nodes, so run `ray start` here first. {_MANUAL}"
        raise UnavailableError(f"cluster={address!r} leads to no Ray cluster ({error}). {remedy}") from error
    if os.environ.get("RAY_AUTH_MODE", "").lower() not in ("token", "k8s"):
        log.warning("RAY_AUTH_MODE=token is not set, so whoever reaches Ray's ports can run code here. %s", _MANUAL)


def connect(address: str, worker_type: Callable[[], object]) -> tuple[str, list[Machine]]:
    """Joins a cluster, and starts a worker on each other machine. Returns this machine's name, and those."""
    require_extra("ray", "`cluster`", "ray")
    import ray

    if _connected - {os.getpid()}:
        raise UnavailableError(AFTER_FORK)
    _join(address)
    _connected.add(os.getpid())
    if not (nodes := _other_nodes()):
        raise UnavailableError(f"The Ray cluster has no other machine. Run `ray start` on one. {_MANUAL}")
    own = ray.get_runtime_context().get_node_id()
    names = [_name_of(each) for each in (*(each for each in ray.nodes() if each["NodeID"] == own), *nodes)]
    names = [
        f"{name} #{names[:index].count(name) + 1}" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]
    machines: list[RayMachine] = []
    with contextlib.ExitStack() as on_failure:
        for node, name in zip(nodes, names[1:]):
            machines.append(on_failure.enter_context(contextlib.closing(RayMachine(node, name, worker_type, machines))))
        for machine in machines:
            machine.create_worker()
        on_failure.pop_all()
    return names[0], [*machines]
