"""Two real Ray nodes on one Linux machine, started with the manual's commands. It needs util-linux and iproute2.

Ray reaches for outside addresses by default. So it is started only in network namespaces that have no route out, with
an empty home, and with none of the caller's environment.
"""

import contextlib
import os
import re
import select
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from unittest import mock

from benchmarks.measuring import ROOT

# The first process of a PID namespace takes all others with it when it ends.
_OWN_MACHINE = ["--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
ISOLATED = ["unshare", "--map-root-user", *_OWN_MACHINE]
HEAD, OTHER = "192.168.1.10", "192.168.1.11"  # as in the manual


def is_isolated() -> bool:
    """Whether this process was started by `ISOLATED`, and so has no network and can leave no process behind."""
    devices = subprocess.run(["ip", "link", "show", "up"], capture_output=True, check=True).stdout
    return os.getpid() == 1 and not devices


def manuals_commands() -> list[str]:
    """The settings for every shell, the commands for the head, and those for any other machine."""
    section = (ROOT / "docs/cluster.md").read_text().partition("## Setting up")[2].partition("\n## ")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)


def _shell(command: str, *prefix: str) -> None:
    done = subprocess.run([*prefix, "sh", "-ec", command], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command}\n{done.stdout}{done.stderr}")


class OtherMachine:
    """The machine "attic", with processes, a network and a `home` of its own, which it sees at the path of ours."""

    def __init__(self, home: Path, cpus: Collection[int]) -> None:
        self.home, self._cpus = home, ",".join(map(str, cpus))
        self._machine: subprocess.Popen[str] | None = None

    def switch_on(self) -> None:
        """Boots it, and has it join the cluster."""
        boot = f'mount --bind {self.home} "$HOME" && hostname attic && echo on && exec cat'
        command = ["unshare", *_OWN_MACHINE, "sh", "-c", boot]
        self._machine = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self._machine.stdout and self._machine.stdout.readline() == "on\n"
        _shell(f"ip link add cable master switch up type veth peer name eth0 netns {self._machine.pid}")
        self.run(f"ip link set lo up; ip address add {OTHER}/24 dev eth0; ip link set eth0 up")
        _shell(f"ip neighbour flush {OTHER}")
        self.run(manuals_commands()[2])

    def run(self, command: str) -> None:
        """Runs a shell command there."""
        assert self._machine
        spaces = f"/proc/{self._machine.pid}/ns"
        kinds = {"net": "net", "uts": "uts", "mount": "mnt", "pid": "pid_for_children"}
        entered = (f"--{flag}={spaces}/{file}" for flag, file in kinds.items())
        _shell(command, "taskset", "--cpu-list", self._cpus, "nsenter", *entered)

    def set_cable(self, *, plugged: bool) -> None:
        """Without it, packets vanish, and neither side is told."""
        _shell(f"ip link set cable {'master switch' if plugged else 'nomaster'}")

    def switch_off(self) -> None:
        """Cuts its power: it goes silent, and its processes end."""
        if machine := self._machine:
            _shell("ip link delete cable")
            machine.kill()
            machine.communicate()
            self._machine = None


@contextlib.contextmanager
def _watched_proxy() -> Iterator[str]:
    """Gives a shell command that sends web requests to a socket of ours. If one has come by the end, it raises."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        yield f"export http_proxy={url} https_proxy={url} no_proxy=localhost,127.0.0.1,{HEAD},{OTHER}"
        if select.select([proxy], [], [], 0)[0]:
            with proxy.accept()[0] as request:
                raise RuntimeError(f"Ray reached for an outside address: {request.recv(100)!r}")


@contextlib.contextmanager
def two_nodes(other_cpus: Collection[int] = ()) -> Iterator[OtherMachine]:
    """Makes this process's machine, "desk", the head of a cluster, and gives the other machine."""
    if not is_isolated():
        raise SystemExit(f"Ray is started only without a network. Run this under: {' '.join(ISOLATED)}")
    import ray

    settings, head, _ = manuals_commands()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (home := Path(folder, "desk")).mkdir()
        places = [Path(sys.executable).parent, Path(ray.__file__).parent.parent / "bin", os.environ["PATH"]]
        environment = {
            **{name: value for name, value in os.environ.items() if name.startswith("HYBRIDLOAD_")},
            **dict(each.split("=") for each in settings.split()[1:]),
            "PATH": os.pathsep.join(map(str, places)),
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(Path(ray.__file__).parent.parent)]),
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
        }
        with mock.patch.dict(os.environ, environment, clear=True), contextlib.ExitStack() as checks:
            _shell("hostname desk; ip link set lo up; ip link add switch up type bridge")
            _shell(f"ip link set switch address 02:00:00:00:00:10; ip address add {HEAD}/24 dev switch")
            _shell("ip link add spare master switch up type veth; ip link set veth0 up")  # or it would have no carrier
            _shell(f"{checks.enter_context(_watched_proxy())}\n{head}")
            other = OtherMachine(Path(folder, "attic"), other_cpus or os.sched_getaffinity(0))
            shutil.copytree(home / ".ray", other.home / ".ray")
            try:
                other.switch_on()
                yield other
            finally:
                ray.shutdown()
                other.switch_off()
