"""macOS's free memory, from a stand-in for its `vm_stat`."""

import os

import pytest

macos = pytest.importorskip("hybridload.system.macos", reason="it needs POSIX")

REPORT = """Mach Virtual Memory Statistics: (page size of 16384 bytes)
Pages free:                               70000.
Pages active:                            400000.
Pages inactive:                          395000.
Pages speculative:                         5000.
Pages wired down:                        120000.
Pages purgeable:                           3000.
"Translation faults":                 598372616.
Pages purged:                           2371028.
File-backed pages:                       200000.
Anonymous pages:                         600000.
Pages occupied by compressor:             58576.
Pages tag-storage free:                    1259.
"""


def test_free_purgeable_and_cached_pages_are_available(tmp_path, monkeypatch):
    (program := tmp_path / "vm_stat").write_text(f"#!/bin/sh\necho '{REPORT}'")
    program.chmod(0o700)
    monkeypatch.setattr(macos, "_VM_STAT", str(program))
    monkeypatch.setattr("subprocess._fork_exec", lambda *_: pytest.fail("it forks"), raising=False)
    assert macos.MacOs().available_memory() == (70_000 + 3_000 + 200_000) * 16384


def test_without_an_answer_three_quarters_of_the_ram_are(tmp_path, monkeypatch):
    monkeypatch.setattr(macos, "_VM_STAT", str(tmp_path / "absent"))
    assert macos.MacOs().available_memory() == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4
