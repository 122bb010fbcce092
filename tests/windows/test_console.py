"""The commands in a real console and through pipes: characters, arguments and Ctrl-C."""

import _winapi
import contextlib
import ctypes
import json
import msvcrt
import os
import re
import signal
import subprocess
import sys
import threading
import time
from ctypes import byref
from ctypes.wintypes import DWORD, HANDLE

import pytest
from support.on_windows import FROM_LINUX
from support.serving import Endpoint, wait_until

from hybridload import system

TEXT = "Grüße, Ωμέγα, привет"  # no code page has them all
HYBRIDLOAD = [sys.executable, "-m", "hybridload"]
PATIENCE = 180  # seconds
CTRL_D = "\x04"
PSEUDOCONSOLE, WITH_ATTRIBUTES = HANDLE(0x20016), 0x80000  # an attribute of a new process, and the flag for those
# It connects a command to the console, which Wine 8 does not do for a pseudoconsole's first process.
SHELL = """
import os, signal, subprocess, sys
signal.signal(signal.SIGINT, lambda *_: None)
keys, output, screen = (os.open(name, os.O_RDWR) for name in ("CONIN$", sys.argv[1], "CONOUT$"))
sys.exit(subprocess.call(sys.argv[2:], stdin=keys, stdout=output, stderr=screen))
"""
kernel32 = ctypes.windll.kernel32


class StartupInfo(ctypes.Structure):
    """STARTUPINFOEXW."""

    _fields_ = (("size", DWORD), ("window", DWORD * 14), ("flags", DWORD), ("more", HANDLE * 5), ("attributes", HANDLE))


class Console:
    """A command in a pseudoconsole, which is how Windows Terminal runs one."""

    def __init__(self, command):
        (its_input, self._keys), (screen, its_output) = os.pipe(), os.pipe()
        self._console, self._output = HANDLE(), bytearray()
        handles = (HANDLE(msvcrt.get_osfhandle(each)) for each in (its_input, its_output))
        assert not kernel32.CreatePseudoConsole(1000 | 10 << 16, *handles, 0, byref(self._console))
        threading.Thread(target=self._read, args=[screen], daemon=True).start()
        attributes, process = ctypes.create_string_buffer(256), (HANDLE * 3)()
        assert kernel32.InitializeProcThreadAttributeList(attributes, 1, 0, byref(ctypes.c_size_t(256)))
        assert kernel32.UpdateProcThreadAttribute(attributes, 0, PSEUDOCONSOLE, self._console, HANDLE(8), None, None)
        startup = StartupInfo(ctypes.sizeof(StartupInfo), attributes=ctypes.addressof(attributes))
        startup.flags = subprocess.STARTF_USESTDHANDLES  # which are none, or else it would get our pipes
        line = ctypes.create_unicode_buffer(command)
        assert kernel32.CreateProcessW(None, line, None, None, 0, WITH_ATTRIBUTES, None, None, byref(startup), process)
        self._process = process[0]

    def _read(self, screen):
        with contextlib.suppress(OSError):
            while data := os.read(screen, 4096):
                self._output += data

    @property
    def text(self):
        """All that was shown, with a space for each move of the cursor to the right."""
        text = re.sub(r"\x1b\[\d*C", " ", self._output.decode(errors="replace"))
        return re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", text)

    def wait_for(self, pattern):
        deadline = time.monotonic() + PATIENCE
        while not (found := re.search(pattern, self.text)):
            assert time.monotonic() < deadline, self.text
            time.sleep(0.1)
        return found

    def type(self, text):
        os.write(self._keys, text.encode())

    def press_ctrl_c(self):
        """Joins the console to send its processes the event, as Wine 8 makes none of a key in a pseudoconsole."""
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        kernel32.FreeConsole()
        assert kernel32.AttachConsole(kernel32.GetProcessId(HANDLE(self._process)))
        os.kill(0, signal.CTRL_C_EVENT)
        time.sleep(1)  # until our own has come
        kernel32.FreeConsole()
        signal.signal(signal.SIGINT, handler)

    def status(self):
        _winapi.WaitForSingleObject(self._process, 1000 * PATIENCE)
        return _winapi.GetExitCodeProcess(self._process)

    def close(self):
        kernel32.TerminateProcess(HANDLE(self._process), 1)
        kernel32.ClosePseudoConsole(self._console)


def in_console(*arguments, output="CONOUT$"):
    command = [sys.executable, "-c", SHELL, output, *HYBRIDLOAD, *arguments]
    return contextlib.closing(Console(subprocess.list2cmdline(map(str, command))))


def test_a_chat_takes_and_shows_any_character_and_ctrl_c_stops_only_the_reply(tmp_path):
    endless = ["--regex", f"{TEXT}( [a-z]+){{2000}}"]  # which a child process computes, and Ctrl-C must spare that
    with in_console("chat", FROM_LINUX / "smol.gguf", "--threads", 1, *endless) as console:
        console.wait_for("Type a message")
        console.type("Καλημέρα\r")
        console.wait_for(TEXT)
        console.press_ctrl_c()
        console.wait_for("Stopped")
        console.type(f'/save "{tmp_path}\\größe.json"\r')
        console.wait_for("Saved 2 messages")
        console.type(CTRL_D)
        assert console.status() == 0
    question, answer = (each["content"] for each in json.loads((tmp_path / "größe.json").read_bytes()))
    assert (question, answer[: len(TEXT)]) == ("Καλημέρα", TEXT)


def test_a_chat_at_the_keyboard_can_write_its_replies_to_a_file(tiny, tmp_path):
    (tmp_path / "out").touch()
    with in_console("chat", tiny().gguf, "--regex", "a reply", output=tmp_path / "out") as console:
        console.wait_for("Type a message")
        console.type("Hello\r/exit\r")
        assert console.status() == 0, console.text
    assert (tmp_path / "out").read_text() == "a reply\n"


def test_ctrl_c_ends_the_server_quietly_and_the_next_finds_its_prompt_cache():
    cached = []
    for _ in range(2):
        with in_console("serve", FROM_LINUX / "smol.gguf", "--port", 0, "--threads", 1) as console:
            usage = Endpoint(console.wait_for(r"http://\S+/v1")[0]).chat("hello " * 300, max_tokens=1).usage
            cached.append(usage.prompt_tokens_details.cached_tokens)
            console.press_ctrl_c()
            assert console.status() == 0
            assert "Traceback" not in console.text
    assert cached[0] == 0 and cached[1] >= 256


def test_ctrl_c_leaves_nothing_of_a_conversion(tmp_path):
    with in_console("convert", FROM_LINUX / "smol", tmp_path / "a.gguf", "--type", "Q8_0", "--threads", 1) as console:
        wait_until(lambda: any(tmp_path.rglob("*.unfinished")))
        console.press_ctrl_c()
        assert console.status() == 130
    assert not list(tmp_path.iterdir())


def test_a_pipe_gets_utf_8_and_an_argument_is_not_expanded(tiny, tmp_path):
    (tmp_path / "a file").touch()
    command = [*HYBRIDLOAD, "chat", tiny().gguf, "-p", "Hi", "--regex", f"{TEXT} %OS% ~"]
    result = subprocess.run(command, input=b"", capture_output=True, check=True, cwd=tmp_path)
    assert result.stdout == f"{TEXT} %OS% ~\r\n".encode()


def test_a_reader_that_leaves_early_ends_a_command_quietly():
    with subprocess.Popen([*HYBRIDLOAD, "--version"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        run.stdout.close()
        assert run.stderr.read() == b""


def test_nul_is_no_keyboard():
    with open(os.devnull) as nul:  # noqa: PTH123
        assert nul.isatty() and not system.is_terminal(nul)


@pytest.mark.parametrize(("written", "is_closed"), [(b"", False), (b"text", False), (b"", True)])
def test_whether_a_pipe_has_input(written, is_closed):
    source, sink = map(os.fdopen, os.pipe(), ("rb", "wb"))
    with source, sink:
        sink.write(written)
        sink.flush()
        if is_closed:
            sink.close()
        assert system.has_input(source, 0.05) == bool(written or is_closed)
