"""ZFS's cache gives way on demand, although Linux counts it as used."""

import pytest

from hybridload import system

GIB = 2**30


@pytest.mark.parametrize(
    ("total", "cache", "expected"),
    [(64, 50, 3 + 50 - 2), (64, 1, 3), pytest.param(8, 50, 3, id="a container that sees its host's cache")],
)
def test_the_cache_above_its_minimum_is_available(tmp_path, monkeypatch, total, cache, expected):
    (folder := tmp_path / "proc/spl/kstat/zfs").mkdir(parents=True)
    (tmp_path / "proc/meminfo").write_text(f"MemTotal: {total * 2**20} kB\nMemAvailable: {3 * 2**20} kB\n")
    counters = {"c": 60, "c_min": 2, "c_max": 63, "size": cache, "compressed_size": 7, "l2_size": 400}
    rows = "".join(f"{name:<32}4    {size * GIB}\n" for name, size in counters.items())
    (folder / "arcstats").write_text(f"9 1 0x01 147 39984 1 1\nname                            type data\n{rows}")
    monkeypatch.setattr("hybridload.system.linux.ROOT", tmp_path)
    assert system.available_memory() == expected * GIB
