"""How many threads run, and what they do when there is no work."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.tiny import LONG_IDS, TOKEN_IDS

import hybridload

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these read Linux's /proc and /sys")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Describes a machine with 8 cores of two threads each, and whatever further files it is given."""

    def describe(files, allowed=range(16)):
        siblings = {
            f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)
        }
        for name, text in (siblings | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr("hybridload.system.linux.ROOT", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))

    return describe


IN_A_GROUP = {"proc/self/cgroup": "0::/pod/app"}
IN_ANOTHER_ORDER = {"proc/self/cgroup": "4:cpuset:/\n3:cpuacct,cpu:/docker/1"}
OLD_GROUP = {"proc/self/cgroup": "3:cpu,cpuacct:/", "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "allowed", "threads"),
    [
        ({}, range(16), 8),
        ({}, [3], 1),
        ({}, [0, 8, 1], 2),
        ({"sys/devices/cpu_core/cpus": "0-5,8-13"}, range(16), 6),
        ({**IN_A_GROUP, "sys/fs/cgroup/pod/app/cpu.max": "150000 100000"}, range(16), 1),
        (
            {**IN_A_GROUP, "sys/fs/cgroup/pod/app/cpu.max": "max 100000", "sys/fs/cgroup/pod/cpu.max": "400000 100000"},
            range(16),
            4,
        ),
        ({**OLD_GROUP, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000"}, range(16), 3),
        ({**OLD_GROUP, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1"}, range(16), 8),
        ({**OLD_GROUP, **IN_ANOTHER_ORDER, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000"}, range(16), 2),
    ],
)
def test_the_default_is_the_least_of_cores_affinity_and_quota(tiny, machine, files, allowed, threads):
    machine(files, allowed)
    assert hybridload.load(tiny().folder).plan.threads == threads


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "qwen3_next"])
def test_64_threads_give_the_bits_of_one(tiny, family):
    folder = tiny(family, max_position_embeddings=2048).folder
    alone, many = (hybridload.load(folder, threads=threads) for threads in (1, 64))
    np.testing.assert_array_equal(many.logits(LONG_IDS[:600]), alone.logits(LONG_IDS[:600]))
    replies = [model.generate(LONG_IDS[:600], max_new_tokens=8, ignore_eos=True).token_ids for model in (alone, many)]
    assert replies[0] == replies[1]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def test_idle_threads_sleep_and_end_with_their_model(tiny):
    def tasks():
        return set(Path("/proc/self/task").iterdir())

    def switches():
        return [(task / "status").read_text().split("voluntary_ctxt_switches", 1)[1] for task in workers]

    def asleep():
        before = switches()
        time.sleep(0.1)
        return switches() == before and all("(sleeping)" in (task / "status").read_text() for task in workers)

    folder, others = tiny().folder, tasks()
    with hybridload.load(folder, threads=4) as model:
        model.logits(TOKEN_IDS)
        workers = tasks() - others
        assert len(workers) == 4  # the scheduler's is one of them
        assert eventually(asleep)
    assert eventually(lambda: not workers & tasks())
