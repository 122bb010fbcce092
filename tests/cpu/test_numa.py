"""Threads and weights on several NUMA nodes, in a described topology. `make test-numa` asks a real kernel."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from support.streaming import WIDE, load, load_short
from support.tiny import LONG_IDS, TOKEN_IDS

from hybridload import system

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these read Linux's /proc and /sys")


@pytest.fixture
def describe_nodes(tmp_path, monkeypatch):
    """Takes each node's list of CPUs, and those that the process may use."""

    def describe(cpu_lists, allowed):
        for node, cpus in enumerate(cpu_lists):
            (folder := tmp_path / f"sys/devices/system/node/node{node}").mkdir(parents=True)
            (folder / "cpulist").write_text(f"{cpus}\n")
        monkeypatch.setattr("hybridload.system.linux.ROOT", tmp_path)
        monkeypatch.setattr("hybridload.system.linux._allowed_cpus", lambda: set(allowed))

    return describe


@pytest.mark.parametrize(
    ("cpu_lists", "allowed", "threads", "expected"),
    [
        (["0-3", "4-7"], range(8), 8, [(0, [0, 1, 2, 3], 4), (1, [4, 5, 6, 7], 4)]),
        (["0,2", "", "1,3"], range(4), 2, [(0, [0, 2], 1), (2, [1, 3], 1)]),  # one node has only memory
        (["0-3", "4-7"], [1, 2, 3, 7], 4, [(0, [1, 2, 3], 3), (1, [7], 1)]),
        (["0-3", "4-7"], range(4, 8), 4, []),  # as after taskset, or in a container's cpuset
        (["0-1", "2-3", "4-5"], range(6), 2, []),
        (["0-7"], range(8), 8, []),
    ],
)
def test_threads_are_divided_among_the_allowed_cores(describe_nodes, cpu_lists, allowed, threads, expected):
    describe_nodes(cpu_lists, allowed)
    assert system.numa_nodes(threads) == expected


def test_a_nodes_cached_files_count_as_available(describe_nodes, tmp_path):
    describe_nodes(["0"], [0])
    sizes = {"MemTotal": 900, "MemFree": 100, "Active(anon)": 500, "Active(file)": 20, "Inactive(file)": 7, "Dirty": 3}
    lines = (f"Node 0 {name}:   {size} kB" for name, size in sizes.items())
    (tmp_path / "sys/devices/system/node/node0/meminfo").write_text("\n".join(lines))
    assert system.available_on_node(0) == 124 * 1024


def results(model):
    reply = model.generate([5, 6], max_new_tokens=8, seed=0, ignore_eos=True)
    return model.logits(LONG_IDS[:100]), reply.token_ids


@pytest.mark.parametrize(
    ("family", "cpu_lists"),
    [("qwen3_moe", ["0-1", "2-3"]), ("deepseek_v3", ["0-2", "3", "4-5"]), ("gpt_oss", ["0", "1", "2", "3-4"])],
)
def test_any_number_of_nodes_gives_the_bits_of_one(tiny, describe_nodes, monkeypatch, family, cpu_lists):
    folder, threads = tiny(family, **WIDE).folder, int(cpu_lists[-1][-1]) + 1
    with monkeypatch.context() as patch:
        patch.setenv("HYBRIDLOAD_COPIES", "off")
        with load(folder, threads=1) as alone:
            expected = results(alone)
    describe_nodes(cpu_lists, range(threads))
    with load(folder, threads=threads) as divided, load_short(folder, 0.4, threads=threads) as streamed:
        assert f"divided among {len(cpu_lists)} NUMA nodes" in str(divided.plan)
        assert divided.plan.weights["blk.1.attn_output.weight"] == "copied"
        for model in (divided, streamed):
            np.testing.assert_equal(results(model), expected)


def test_each_thread_stays_on_its_node_and_the_caller_only_during_a_pass(tiny, describe_nodes):
    def threads():
        return {int(task.name) for task in Path("/proc/self/task").iterdir()}

    if len(allowed := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("it needs two CPUs")
    path, others, (first, second) = tiny().gguf, threads(), allowed[:2]
    describe_nodes([first, second], [first, second])
    with load(path, threads=4) as model:
        model.logits(TOKEN_IDS)
        pins = sorted(sorted(os.sched_getaffinity(thread)) for thread in threads() - others)
    assert pins == sorted([allowed, [first], [second], [second]])
    assert sorted(os.sched_getaffinity(0)) == allowed
