"""What Windows says of the machine, its child processes, and the stores of other programs."""

import ctypes
import json
import os
import shutil
import subprocess
import threading
import time
from functools import partial

import pytest
from support.converting import command
from support.ollama import placed, pull
from support.serving import wait_until

import hybridload
from hybridload import HybridLoadError, system
from hybridload.constraints.matcher import Compiler
from hybridload.loading import devices
from hybridload.system import win32, windows, windows_processes

GIB = 2**30


def test_only_allowed_performance_cores_count(monkeypatch):
    assert 1 <= system.default_threads() <= system.running.usable_cpus() <= os.cpu_count()
    # Three cores with two threads each, and four efficiency cores. The first core is not allowed.
    cores = [(1, 0b11), (1, 0b1100), (1, 0b110000), *((0, 64 << number) for number in range(4))]

    def describe(_, records, size):
        for record, (record.efficiency_class, record.cpus) in zip(records, cores):  # noqa: B007
            size.value = len(cores) * 48

    monkeypatch.setattr(win32, "GetLogicalProcessorInformationEx", describe)
    monkeypatch.setattr(win32, "GetProcessAffinityMask", lambda _, mask, __: setattr(mask, "value", 0b1111111100))
    assert (system.default_threads(), system.running.usable_cpus()) == (2, 8)


def test_the_structures_have_the_sizes_of_the_sdk():
    structures = win32.MemoryStatus, win32.MemoryCounters, win32.Core, win32.JobLimits, win32.SecurityAttributes
    assert list(map(ctypes.sizeof, structures)) == [64, 96, 48, 144, 24]


@pytest.mark.parametrize(
    ("commit", "written", "expected"),
    [(50, 2, 10 + 7), (12, 2, 12 + 3), (50, 0, 10 + 4), (12, 0, 12)],  # an older Windows does not say what is written
)
def test_what_we_have_mapped_or_only_reserved_is_available_memory(monkeypatch, commit, written, expected):
    assert system.available_memory() > GIB // 4

    def describe(status):
        status.available_ram, status.available_commit = 10 * GIB, commit * GIB

    own = win32.MemoryCounters(resident=9 * GIB, private_resident=written * GIB, committed=5 * GIB)
    monkeypatch.setattr(win32, "GlobalMemoryStatusEx", describe)
    monkeypatch.setattr(win32, "memory_counters", lambda: own)
    assert system.available_memory() == expected * GIB


def test_a_kv_cache_past_the_commit_limit_is_refused_with_a_remedy(tiny, monkeypatch):
    monkeypatch.setattr(system, "reserve", lambda _: system.running.reserve(2**60))
    with pytest.raises(HybridLoadError, match=r"for the KV cache\. Pass a smaller `context`"):
        hybridload.load(tiny().gguf)


def test_with_an_nvidia_card_one_line_says_that_it_needs_wsl(tiny, tmp_path, monkeypatch, caplog):
    hybridload.load(tiny().gguf).close()
    assert not caplog.messages
    placed(tmp_path / "System32/nvcuda.dll").touch()
    monkeypatch.setenv("SYSTEMROOT", str(tmp_path))
    devices._warn_of_obstacle.cache_clear()
    for _ in range(2):
        with hybridload.load(tiny().gguf) as model:
            assert model.plan.device == "cpu"
    assert caplog.messages == ["Running on the CPU. On Windows, the GPU needs WSL for now."]
    with pytest.raises(HybridLoadError, match="needs WSL"):
        hybridload.load(tiny().gguf, device="cuda")
    doctor = command("doctor")
    assert doctor.exit_code == 0
    assert windows.Windows.gpu_obstacle in doctor.stdout


def test_the_stores_of_other_programs_are_found_in_the_users_profile(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path / "AppData/Local"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "absent"))
    pull(tmp_path / ".ollama/models", "hf.co/org/repo/Q8_0", model=tiny().gguf)
    placed(tmp_path / ".lmstudio/settings.json").write_text(json.dumps({"downloadsFolder": rf"{tmp_path}\Games\AI"}))
    files = [r".lmstudio\models\org\repo\a.gguf", r"Games\AI\org\repo\b.gguf", r"AppData\Local\llama.cpp\c.gguf"]
    for name in files:
        shutil.copy(tiny().gguf, placed(tmp_path / name))
    rows = json.loads(command("list", "--json").stdout)
    assert [row["name"] for row in rows] == ["ollama:hf.co/org/repo:Q8_0", *(rf"{tmp_path}\{name}" for name in files)]
    assert all(row["runs"] for row in rows)


def test_a_template_may_ask_for_a_day_without_its_zero(tiny):
    template = "{{ strftime_now('%-m, 100%%-') }}{{ messages[0].content }}"
    with hybridload.load(tiny().gguf, chat_template=template) as model:
        prompt = model.tokenizer.decode(model.tokenizer.encode_chat([{"role": "user", "content": "!"}]))
    assert prompt == f"{time.localtime().tm_mon}, 100%-!"


def test_a_child_that_dies_or_hangs_is_an_error():
    with pytest.raises(ChildProcessError, match=r"died \(status 7\)"):
        system.call_in_child(partial(os._exit, 7), 60)
    with pytest.raises(ChildProcessError, match="did not end"):
        system.call_in_child(partial(time.sleep, 600), 1)


def test_a_grammars_processes_end_once_they_are_dropped(monkeypatch):
    started, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1])
    compiler = Compiler([bytes([byte]) for byte in range(256)], [])
    started[0].kill()  # as the system may, when it is short of memory
    started[0].wait()
    grammar = compiler.compiled("start: /[ab]+/")
    assert int.from_bytes(grammar.first_state.mask, "little") == 3 << ord("a")
    wait_until(lambda: len(started) == 3)  # the spare, too
    del compiler, grammar
    assert [process.wait(60) for process in started[1:]] == [0, 0]


def test_the_stacks_of_a_grammars_replies_do_not_count_against_its_memory(monkeypatch):
    """Python has Windows commit each thread's whole stack, which Wine does not count."""
    watchdog, stack, is_over = windows_processes._Watchdog(), 8 << 20, threading.Event()
    watchdog.stack_bytes = stack
    monkeypatch.setattr(
        win32, "memory_counters", lambda: win32.MemoryCounters(committed=GIB + threading.active_count() * stack)
    )
    for _ in range(40):
        threading.Thread(target=is_over.wait, daemon=True).start()
    used = watchdog.used_memory()
    is_over.set()
    assert used == GIB
