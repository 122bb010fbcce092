"""Paths and files as Windows has them."""

import contextlib
import ctypes
import io
import json
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from support.converting import command
from support.feeding import logits_of
from support.ollama import placed
from support.rewriting import GgufContents

import hybridload
from hybridload import HybridLoadError, system
from hybridload.cli.saved_chats import save_chat
from hybridload.disk_cache.cache_folder import CacheFolder
from hybridload.errors import FormatError
from hybridload.server.failures import Explainer
from hybridload.system import win32
from hybridload.utils import user_path

EXTENDED = "\\\\?\\"


def test_a_drive_is_no_selector_and_a_selector_may_have_backslashes(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("C/tiny-Q8_0.gguf", "C/small/tiny-Q4_0.gguf"):
        shutil.copy(tiny().gguf, placed(tmp_path / name))
    assert tmp_path.drive == "C:"
    with hybridload.open(rf"{tmp_path}\C:Q8_0") as checkpoint:
        assert checkpoint["output.weight"].files[0].name == "tiny-Q8_0.gguf"
    with hybridload.open("C", select=r"small\tiny-Q4_0.gguf") as checkpoint:
        assert checkpoint["output.weight"].files[0].name == "tiny-Q4_0.gguf"
    for absent in (r"C:\absent\model.gguf", "C:Q8_0"):
        with pytest.raises(FileNotFoundError, match="does not exist"):
            hybridload.open(absent)


def test_a_shard_may_be_named_in_another_case(tiny, tmp_path):
    GgufContents(tiny().gguf).write(tmp_path / "Tiny.gguf", split_max_tensors=12)
    np.testing.assert_array_equal(logits_of(tmp_path / "tiny-00001-of-00002.GGUF"), logits_of(tiny().gguf))
    hybridload.convert(tiny().folder, tmp_path / "TINY.gguf", force=True)
    assert [each.name for each in tmp_path.iterdir()] == ["TINY.gguf"]


def test_an_index_may_not_name_another_drive(tiny, tmp_path):
    index = tiny().copy(tmp_path) / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "D:model.safetensors"}}))
    with pytest.raises(HybridLoadError, match="outside its folder"):
        hybridload.open(tmp_path)


@pytest.fixture
def short_paths_only(monkeypatch):
    """Wine takes a path of any length. Windows, as it is installed, takes one of 260 characters only after \\\\?\\."""

    def limited(call):
        def check(*arguments, **options):
            for path in (str(each) for each in arguments[:2] if isinstance(each, str | Path)):
                if not path.startswith(EXTENDED) and len(os.path.abspath(path)) >= 260:  # noqa: PTH100
                    raise ctypes.WinError(3)  # ERROR_PATH_NOT_FOUND
                assert not (path.startswith(EXTENDED) and "/" in path)
            return call(*arguments, **options)

        return check

    for name in ("stat", "lstat", "open", "mkdir", "scandir", "listdir", "replace", "unlink", "rmdir"):
        monkeypatch.setattr(os, name, limited(getattr(os, name)))
    monkeypatch.setattr(io, "open", limited(io.open))
    monkeypatch.setattr(win32, "CreateFile", limited(win32.CreateFile))
    monkeypatch.setattr(win32, "are_long_paths_enabled", lambda: False)


@pytest.mark.parametrize("depth", [0, 3, 7])
def test_long_paths_in_any_script(tiny, tmp_path, short_paths_only, depth):
    folder = tmp_path.joinpath(*["模型 für Ωμέγα 🦙 " + "x" * 20] * depth)
    gguf = folder / f"{'é' * 90}.gguf"
    hybridload.convert(tiny().folder, gguf)
    hybridload.convert(gguf, folder / "back")
    np.testing.assert_array_equal(logits_of(f"{folder.as_posix()}/back"), logits_of(tiny().folder))
    (cache := CacheFolder(user_path(folder))).write({b"secret": [np.frombuffer(b"data", np.uint8)]})
    assert (len(cache.files()), cache.has(b"secret"), cache.read(b"secret").tobytes()) == (1, True, b"data")
    assert len(list(user_path(folder).iterdir())) == 3


def test_only_a_long_path_changes_its_form(short_paths_only):
    long = "x" * 200
    assert str(user_path(r"D:\models\a.gguf")) == r"D:\models\a.gguf"
    assert str(user_path(f"D:/models/../{long}")) == rf"\\?\D:\{long}"
    assert str(user_path(rf"\\nas\share\{long}")) == rf"\\?\UNC\nas\share\{long}"


@pytest.mark.parametrize("name", ["nul.gguf", "COM1", "aux/model.gguf", "qwen:4b.gguf", "what?.gguf", "model."])
def test_a_name_that_would_be_no_file_is_refused(tiny, tmp_path, name):
    with pytest.raises(HybridLoadError, match=r"Windows .* Choose another destination"):
        hybridload.convert(tiny().folder, tmp_path / name)
    with pytest.raises(HybridLoadError, match=r"Windows .* Choose another file"):
        save_chat([], tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_model_is_replaced_only_once_it_is_closed(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("hybridload.system.windows_files._PAUSES", ())
    path = Path(shutil.copy(tiny().gguf, tmp_path))
    with hybridload.load(path) as model:
        with pytest.raises(OSError, match="cannot be replaced while it is open"):
            hybridload.convert(tiny().folder, path, type="Q8_0", force=True)
        assert model.generate([5, 6], max_new_tokens=2, ignore_eos=True).stats.new_tokens == 2
    assert path.read_bytes() == tiny().gguf.read_bytes()
    hybridload.convert(tiny().folder, path, type="Q8_0", force=True)
    assert path.stat().st_size < tiny().gguf.stat().st_size
    assert list(tmp_path.iterdir()) == [path]


def test_a_scanner_that_has_a_file_open_for_a_moment_is_waited_for(tmp_path):
    (path := tmp_path / "chat.json").write_text("old")
    threading.Timer(0.1, path.open("rb").close).start()
    save_chat([], path)
    assert path.read_text() == "[]\n"


def test_a_cache_entry_is_private_and_can_be_evicted_while_it_is_read(tmp_path):
    with system.create_private(path := tmp_path / "entry") as stream:
        stream.write(b"line\n\x1a")
    with pytest.raises(FileExistsError):
        system.create_private(path)
    assert "S-1-1-0" not in (rights := rights_to(path)) and ";WD)" not in rights and ";BU)" not in rights
    with system.open_private(path) as stream:
        system.delete(path)
        assert system.is_own_file(stream)
        assert stream.read() == b"line\n\x1a"
    assert not path.exists()


def rights_to(path):
    """A file's access control list, in SDDL."""
    descriptor, text = ctypes.c_void_p(), ctypes.c_wchar_p()
    win32.GetNamedSecurityInfo(str(path), 1, win32.DACL, None, None, None, None, ctypes.byref(descriptor))
    convert = ctypes.windll.advapi32.ConvertSecurityDescriptorToStringSecurityDescriptorW
    assert convert(descriptor, 1, win32.DACL, ctypes.byref(text), None)
    return text.value


def test_a_saved_chat_keeps_its_rights(tmp_path):
    system.create_private(private := tmp_path / "private.json").close()
    before = rights_to(private)
    for path in (private, usual := tmp_path / "usual.json"):
        save_chat([], path)
    assert rights_to(private) == before != rights_to(usual)


def test_a_folder_has_one_lock_by_any_of_its_names(tmp_path, python):
    attempt = "import sys, pathlib, hybridload.system; hybridload.system.lock_folder(pathlib.Path(sys.argv[1]))"
    with contextlib.ExitStack() as held:
        held.callback(system.lock_folder(tmp_path).release)
        assert "BlockingIOError" in python("-c", attempt, EXTENDED + str(tmp_path).upper()).stderr
    system.lock_folder(tmp_path).release()


def test_the_server_shows_no_path(tmp_path):
    error = FormatError(rf"{tmp_path}\other\config.json is broken, unlike D:\models\tiny\a.gguf. See \d+\.")
    message = str(Explainer("tiny", [Path(r"D:\models\tiny")])(error))
    assert message == r"a file of the server is broken, unlike tiny. See \d+\."


def test_the_remedy_for_pieces_runs_in_the_shell(tmp_path):
    for number in (1, 2):
        (tmp_path / f"my model.gguf.part{number}of2").write_bytes(b"%d\n\x1a" % number)
    remedy = command("inspect", tmp_path).output.rpartition("first: ")[2].strip()
    assert remedy == 'cmd /c copy /b "my model.gguf.part1of2" + "my model.gguf.part2of2" "my model.gguf"'
