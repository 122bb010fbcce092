"""Linux, with its containers and NUMA nodes. Most of what it knows is in /proc and /sys."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from hybridload.system.operating_system import Advisable, NumaNode
from hybridload.system.posix import Posix

assert sys.platform == "linux"

ROOT = Path("/")  # where /proc and /sys are looked for
_M_ARENA_MAX = -8  # a parameter of glibc's mallopt
_POPULATE_READ = 22  # madvise knows it since Linux 5.14
# Past `memory.high` a process is not killed, but it is throttled, and its mapped weights are evicted.
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's control groups and their parents, any of which may set a limit."""
    mount = ROOT / "sys/fs/cgroup"
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # version 2
            hierarchies = [mount]
        elif controller in controllers.split(","):  # the kernel may list `cpuacct,cpu` for the folder `cpu,cpuacct`
            hierarchies = [folder for folder in mount.glob("*") if controller in folder.name.split(",")]
        else:
            continue
        group = Path(name.lstrip("/"))
        yield from (hierarchy / folder for hierarchy in hierarchies for folder in (group, *group.parents))


def _cpu_quotas() -> Iterator[float]:
    for group in _control_groups("cpu"):
        version_1 = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        if match := re.fullmatch(r"(\d+) (\d+)", _read(group / "cpu.max") or version_1):
            yield int(match[1]) / int(match[2])


def _cpu_list(text: str) -> set[int]:
    runs = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {cpu for first, last in runs for cpu in range(int(first), int(last or first) + 1)}


def _allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0)


def _performance_cores(cpus: set[int]) -> int:
    folders = {cpu: ROOT / f"sys/devices/system/cpu/cpu{cpu}" for cpu in cpus}
    capacities = {cpu: int(_read(folder / "cpu_capacity") or 0) for cpu, folder in folders.items()}
    # Intel lists its performance cores. Arm rates each core, and the little ones get under half.
    fast = cpus & _cpu_list(_read(ROOT / "sys/devices/cpu_core/cpus"))
    fast = fast or {cpu for cpu in cpus if 2 * capacities[cpu] >= max(capacities.values())}
    return len({_read(folders[cpu] / "topology/thread_siblings_list") or cpu for cpu in fast})


def _field(text: str, name: str) -> int | None:
    match = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else None


def _container_headroom() -> Iterator[int]:
    for group in _control_groups("memory"):
        if limits := [int(text) for name in _MEMORY_LIMITS if (text := _read(group / name)).isdigit()]:
            used = int(_read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0)
            statistics = _read(group / "memory.stat")
            kinds = ("active_file", "inactive_file")  # version 1 counts the groups below only in its totals
            reclaimable = sum(_field(statistics, f"total_{kind}") or _field(statistics, kind) or 0 for kind in kinds)
            yield max(0, min(limits) - used + reclaimable)


def _reclaimable_zfs_cache(used: int) -> int:
    """The bytes that ZFS's cache (the ARC) gives up on demand, though Linux counts them among the `used` ones."""
    counters = dict(re.findall(r"^(\w+)\s+\d+\s+(\d+)$", _read(ROOT / "proc/spl/kstat/zfs/arcstats"), re.MULTILINE))
    size, least = int(counters.get("size", 0)), int(counters.get("c_min", 0))
    # LXC shows a container its own meminfo beside the host's cache, which is then no part of what is used.
    return max(0, size - least) if size <= used else 0


class Linux(Posix):
    """Linux, which includes WSL."""

    knows_available_memory = True
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)

    # The machine

    def usable_cpus(self) -> float:
        return min([len(_allowed_cpus()), *_cpu_quotas()])

    def performance_cores(self) -> int:
        return _performance_cores(_allowed_cpus())

    def numa_nodes(self, threads: int) -> list[NumaNode]:
        """The process's affinity, which a container's cpuset narrows too, decides which CPUs count."""
        allowed, folders = _allowed_cpus(), (ROOT / "sys/devices/system/node").glob("node[0-9]*")
        found = sorted((int(each.name[4:]), _cpu_list(_read(each / "cpulist")) & allowed) for each in folders)
        cpus = {node: own for node, own in found if own}
        if not 2 <= len(cpus) <= threads:  # pinned to the first few nodes, several processes would crowd there
            return []
        cores, shares = {node: _performance_cores(own) for node, own in cpus.items()}, dict.fromkeys(cpus, 1)
        for _ in range(threads - len(cpus)):
            shares[min(cpus, key=lambda node: (shares[node] + 1) / cores[node])] += 1
        return [NumaNode(node, sorted(own), shares[node]) for node, own in cpus.items()]

    def cpu_name(self) -> str:
        match = re.search(r"^model name\s*: (.+)", _read(ROOT / "proc/cpuinfo"), re.MULTILINE)
        return match[1] if match else super().cpu_name()

    def _host_memory(self) -> int:
        meminfo = _read(ROOT / "proc/meminfo")
        if (available := _field(meminfo, "MemAvailable")) is None:  # in KiB
            return super().available_memory()
        used = (_field(meminfo, "MemTotal") or 0) - available
        return 1024 * available + _reclaimable_zfs_cache(1024 * used)

    def available_memory(self) -> int:
        return min([self._host_memory(), *_container_headroom()])

    def available_on_node(self, node: int) -> int:
        sizes = dict(re.findall(r"(\S+): +(\d+) kB", _read(ROOT / f"sys/devices/system/node/node{node}/meminfo")))
        unused = sum(int(sizes.get(kind, 0)) for kind in ("MemFree", "Active(file)", "Inactive(file)"))
        return 1024 * (unused - int(sizes.get("Dirty", 0)))

    def private_memory(self) -> int:
        return 1024 * (_field(_read(ROOT / "proc/self/status"), "RssAnon") or 0)

    def has_nvidia_driver(self) -> bool:
        signs = ("proc/driver/nvidia/version", "dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so.1")
        return any((ROOT / path).exists() for path in signs)

    # Memory

    def read_in(self, mapping: Advisable, start: int, size: int) -> None:
        """Linux reads them into huge pages, if the mapping wants those. It does not when it is only asked."""
        skew = start % mmap.PAGESIZE
        try:
            mapping.madvise(_POPULATE_READ, start - skew, size + skew)
        except OSError:
            super().read_in(mapping, start, size)

    def return_free_memory(self) -> None:
        """Unasked, glibc keeps what lies in the middle of its heap."""
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)

    def share_one_heap(self) -> None:
        """glibc otherwise makes up to eight arenas for each core, and `return_free_memory` cannot shrink their ends."""
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)

    # Files

    def may_change_unnoticed(self, path: Path) -> bool:
        """A file on tmpfs may."""
        with contextlib.suppress(OSError, AttributeError), path.open("rb") as stream:
            fcntl.fcntl(stream, fcntl.F_GET_SEALS)  # only such files have seals
            return True
        return False

    # Processes

    def lower_thread_priority(self) -> None:
        """Only Linux has a nice value for each thread."""
        with contextlib.suppress(OSError):
            os.nice(10)
