"""The folder of encrypted entries: damage, the cap, several processes, killed writers and `hybridload cache`."""

import errno
import hashlib
import hmac
import os
import shutil
import stat
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from hybridload import system
from hybridload.cli import main
from hybridload.disk_cache import cache_folder, encryption
from hybridload.disk_cache.cache_folder import CacheFolder
from hybridload.disk_cache.encryption import file_name

ROOM = 8192  # that each of these entries takes


def secret(number):
    return hashlib.sha256(str(number).encode()).digest()


def data(number, size=5000):
    return np.random.default_rng(number).integers(0, 256, size, np.uint8)


def write(folder, *numbers, used=None):
    folder.write({secret(each): [data(each)] for each in numbers}, [secret(each) for each in used or numbers])


def found(folder, count=10):
    """Those of the first entries that can be read, all of which must be right."""
    read = {number: each for number in range(count) if (each := folder.read(secret(number))) is not None}
    assert all(np.array_equal(each, data(number)) for number, each in read.items())
    return list(read)


def bytes_in(path):
    return sum(each.stat().st_size for each in path.rglob("*") if each.is_file())


@pytest.fixture
def folder(tmp_path):
    return CacheFolder(tmp_path / "cache", 4 * ROOM)


@pytest.mark.parametrize("size", [0, 1, 2**19, 2**20 + 7])
def test_an_entry_is_aes_gcm_under_a_key_that_its_name_does_not_give(tmp_path, size):
    folder = CacheFolder(tmp_path)
    folder.write({secret(0): np.split(data(0, size), [size // 3])})
    (path,) = folder.path.iterdir()
    stored, key = path.read_bytes(), hmac.digest(secret(0), b"1 key", "sha256")
    assert AESGCM(key).decrypt(stored[24:36], stored[36:], None) == data(0, size).tobytes()
    assert not any(each[:8] in stored or each[:8].hex() in path.name for each in (key, secret(0)))
    assert np.array_equal(folder.read(secret(0)), data(0, size))


@pytest.mark.posix
def test_files_are_private_under_any_umask(folder):
    before = os.umask(0)
    try:
        write(folder, 0)
    finally:
        os.umask(before)
    paths = (folder.path.parent, folder.path, *folder.path.iterdir())
    assert [stat.S_IMODE(each.stat().st_mode) for each in paths] == [0o700, 0o700, 0o600]


def test_any_damage_is_a_miss_and_frees_the_name(folder):
    write(folder, 0, 1)
    path = folder.path / file_name(secret(0))
    whole, other = path.read_bytes(), (folder.path / file_name(secret(1))).read_bytes()
    places = [*range(40), 2000, *range(len(whole) - 17, len(whole))]
    flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places)
    for damaged in (*flipped, *(whole[:at] for at in places), whole + b"\0", bytes(len(whole)), other):
        path.write_bytes(damaged)
        assert found(folder, 2) == [1]
        assert not path.exists()


def test_another_versions_entries_are_misses_and_count_against_the_cap(folder, monkeypatch):
    write(folder, 0, 1, 2, 3)
    monkeypatch.setattr(encryption, "FORMAT_VERSION", encryption.FORMAT_VERSION + 1)
    assert found(folder) == []
    write(folder, 0, 1)
    assert (found(folder), len(folder.files())) == ([0, 1], 4)


@pytest.mark.posix
def test_what_is_no_file_of_this_user_is_a_miss(folder, tmp_path, monkeypatch):
    write(folder, 0, 1, 2, 3)
    link, pipe, subfolder = (folder.path / file_name(secret(each)) for each in range(3))
    link.symlink_to(link.rename(tmp_path / "elsewhere"))
    pipe.unlink(), os.mkfifo(pipe)
    subfolder.unlink(), subfolder.mkdir()
    assert found(folder) == [3]
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert found(folder) == []


def test_the_least_recently_used_prompt_loses_its_last_entries(folder):
    write(folder, 0, 1)
    write(folder, 2, 3)
    write(folder, used=[0, 1])
    write(folder, 4)
    assert found(folder) == [0, 1, 2, 4]


def test_a_superseded_entry_goes_before_older_ones(folder):
    write(folder, 0, 1)
    write(folder, 2, 3)
    folder.write({secret(4): [data(4)]}, superseded=[secret(2)])
    assert found(folder) == [0, 1, 3, 4]


def test_a_prompt_that_is_longer_than_the_cap_keeps_its_beginning(folder):
    for number in range(6):
        write(folder, number, used=range(number + 1))
    assert found(folder) == [0, 1, 2, 3]


def test_a_lower_cap_is_met_at_once(folder):
    write(folder, 0, 1, 2, 3)
    write(CacheFolder(folder.path.parent, ROOM), used=[0, 1, 2, 3])
    assert found(folder) == [0]


@pytest.mark.parametrize(("free", "cap"), [(30 * 2**30, 3 * 2**30), (2**40, 10 * 2**30)])
def test_the_default_cap(tmp_path, monkeypatch, free, cap):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    assert CacheFolder(tmp_path / "not" / "yet").cap() == cap


def test_a_full_disk_leaves_no_partial_file(folder, monkeypatch):
    def fill(stream, *_):
        stream.write(b"begun")
        raise OSError(errno.ENOSPC, "No space left on device")

    write(folder, 0)
    monkeypatch.setattr(cache_folder, "write_encrypted", fill)
    with pytest.raises(OSError, match="No space"):
        write(folder, 1)
    assert [each.name for each in folder.path.iterdir()] == [file_name(secret(0))]


def test_a_process_that_keeps_the_lock_stops_only_writers(folder, monkeypatch):
    write(folder, 0)
    monkeypatch.setattr(cache_folder, "_LOCK_TRIES", 2)
    lock = system.lock_folder(folder.path)
    with pytest.raises(BlockingIOError):
        write(folder, 1)
    assert found(folder) == [0]
    lock.release()


# A child of this program runs `work`, and is killed just before its Nth call of any C function, for every N.
KILLED_AT_EVERY_STEP = """
import itertools, os, pathlib, shutil, signal, sys
from test_cache_folder import *

for step in itertools.count():
    shutil.rmtree(root := pathlib.Path(sys.argv[1]), ignore_errors=True)
    write(folder := CacheFolder(root, 4 * ROOM), 0, 1, 2, 3)
    entries, calls = {secret(each): [data(each)] for each in (4, 5)}, itertools.count()

    def kill(frame, event, function):
        if event == "c_call" and touches_files(function) and next(calls) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    if not os.fork():
        sys.setprofile(kill)
        folder.write(entries, [secret(0), *entries])
        os._exit(0)
    status = os.wait()[1]
    assert bytes_in(root) <= 4 * ROOM
    print(*found(folder), "partial" if list(root.rglob("*.partial")) else "")
    write(folder, 4, 5, used=[0, 4, 5])
    assert found(folder) == [0, 1, 4, 5] or found(folder) == [0, 4, 5]
    assert not list(root.rglob("*.partial"))
    if not status:
        break
"""


def touches_files(function):
    is_of_stream = type(getattr(function, "__self__", None)).__module__ == "_io"
    return is_of_stream or (function.__module__ in ("posix", "fcntl") and function.__name__ != "fspath")


@pytest.mark.posix
def test_a_writer_may_be_killed_at_any_step(python, tmp_path, request):
    finished = python("-c", KILLED_AT_EVERY_STEP, tmp_path / "cache", cwd=request.path.parent)
    assert finished.returncode == 0, finished.stderr
    assert list(dict.fromkeys(map(str.strip, finished.stdout.splitlines()))) == [
        *("0 1 2 3", "0 1 2", "0 1"),
        *("0 1 partial", "0 1 4", "0 1 4 partial", "0 1 4 5"),
    ]


# It looks at the folder's size whenever that is greatest, which is just before an entry gets its name.
RIVAL = """
import pathlib, sys
from test_cache_folder import *

root, first, sizes = pathlib.Path(sys.argv[1]), int(sys.argv[2]), []
sys.addaudithook(lambda event, _: sizes.append(len(list(root.rglob("*.kv*"))) * ROOM) if event == "os.rename" else None)
print(flush=True), input()
for number in range(first, first + 150):
    write(folder := CacheFolder(root, 4 * ROOM), number % 10)
    found(folder)
print(max(sizes))
"""


@pytest.mark.posix
def test_two_processes_stay_under_one_cap(tmp_path, request):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": request.path.parent}
    rivals = [subprocess.Popen([sys.executable, "-c", RIVAL, tmp_path, first], **pipes) for first in "05"]
    for each in rivals:
        each.stdout.readline()
    for each in rivals:
        print(file=each.stdin, flush=True)
    assert [each.communicate(timeout=120)[0] for each in rivals] == [f"{4 * ROOM}\n"] * 2


def test_the_command_shows_the_cache_and_clears_only_its_entries():
    def run(*flags):
        result = CliRunner().invoke(main, ["cache", *flags])
        assert result.exit_code == 0, result.output
        return " ".join(result.output.split())

    folder = CacheFolder(system.cache_folder())
    assert "entries 0 size 0 B" in run()
    assert "Deleted 0 entries" in run("--clear")
    assert not system.cache_folder().exists()
    write(folder, 0, 1)
    others = {folder.path / "notes.kv", folder.path.parent / file_name(secret(2))}
    for each in others:
        each.write_text("not ours")
    assert f"folder {folder.path} entries 2 size 16.0 KiB" in run()
    assert "entries 0" in run("--cache-dir", folder.path / "other")
    assert "Deleted 2 entries (16.0 KiB)" in run("--clear")
    assert {each for each in system.cache_folder().rglob("*") if each.is_file()} == others
