"""Hub ids, through the real client library, against a Hub of our own on loopback."""

import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from rewriting import GgufContents, edited_gguf
from test_resolver import companion, requantized
from tiny import edit_json


class Handler(BaseHTTPRequestHandler):
    """Serves the folders ROOT/ORG/REPO/REVISION."""

    def do_GET(self):
        words = unquote(urlsplit(self.path).path).strip("/").split("/")
        if words[0] == "api":
            self.list_files(self.server.root.joinpath(*words[2:4], words[5] if words[5:] else "main"))
        else:
            self.send_file("/".join(words[4:]), self.server.root.joinpath(*words[:2], words[3]))

    do_HEAD = do_GET

    def list_files(self, folder):
        files = [path for path in folder.rglob("*") if path.is_file()]
        siblings = [{"rfilename": str(path.relative_to(folder)), "size": path.stat().st_size} for path in files]
        self.answer(200 if files else 404, json.dumps({"id": "org/repo", "siblings": siblings}).encode())

    def send_file(self, name, folder):
        if not (folder / name).is_file():
            return self.answer(404, b"")
        data, commit = (folder / name).read_bytes(), hashlib.sha1(str(folder).encode()).hexdigest()
        if self.command == "GET" and "Range" not in self.headers:
            self.server.downloads.append(name)
        return self.answer(200, data, {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": commit})

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, cli):
    """`hub.repo` is the main branch of org/repo, and `hub.run` runs a command that knows no other Hub."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.repo, server.downloads = tmp_path / "hub", tmp_path / "hub/org/repo/main", []
    settings = {name: value for name, value in os.environ.items() if not name.upper().endswith("_PROXY")}
    settings = {name: value for name, value in settings.items() if not name.startswith("HF_")}
    settings |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
    server.run = lambda *arguments, **more: cli(*arguments, env=settings | more, cwd=tmp_path)
    server.ask = lambda *arguments, **more: server.run("chat", *arguments, "-p", "Hi", "-n", "1", **more)
    server.repo.mkdir(parents=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_chosen_quant_is_downloaded_and_it_then_works_offline(tiny, hub):
    requantized(tiny().gguf, hub.repo / "tiny-Q4_0.gguf", "Q4_0")
    GgufContents(tiny().gguf).write(hub.repo / "BF16/tiny-BF16.gguf", split_max_tensors=12)
    companion(hub.repo / "mmproj-BF16.gguf", architecture="clip")

    refusal = hub.ask("org/repo").stderr
    assert "select='Q4_0'" in refusal
    assert "or as org/repo:BF16" in refusal
    assert hub.downloads == []

    assert hub.ask("org/repo:BF16").returncode == 0
    assert hub.downloads == [f"BF16/tiny-BF16-0000{number}-of-00002.gguf" for number in (1, 2)]
    assert hub.ask("org/repo:BF16", HF_HUB_OFFLINE="1").returncode == 0
    hub.shutdown()
    hub.server_close()
    assert hub.ask("org/repo:BF16").returncode == 0
    assert "could not be fetched from the Hub" in hub.ask("org/other").stderr


def test_one_copy_of_the_safetensors_is_downloaded(tiny, hub):
    tiny().save(hub.repo, max_shard_size="200KB")
    for name in ("consolidated.safetensors", "pytorch_model.bin", "onnx/model.safetensors"):
        (hub.repo / name).parent.mkdir(exist_ok=True)
        (hub.repo / name).write_bytes(b"another copy")
    assert hub.ask("org/repo").returncode == 0
    assert [name for name in hub.downloads if name.endswith((".safetensors", ".bin"))] == [
        f"model-0000{number}-of-00002.safetensors" for number in (1, 2)
    ]


def test_a_config_by_hub_id_fetches_no_weights(tiny, hub):
    tiny().copy(hub.repo)
    assert hub.ask(tiny().gguf, "--config", "org/repo").returncode == 0
    assert {"config.json", "tokenizer.json"} <= set(hub.downloads)
    assert "model.safetensors" not in hub.downloads


def test_what_cannot_run_is_refused_before_its_weights_are_downloaded(tiny, hub):
    edit_json(tiny().copy(hub.repo) / "config.json", model_type="invented")
    edit_json(tiny().copy(hub.repo.with_name("awq")) / "config.json", quantization_config={"quant_method": "awq"})
    with edited_gguf(tiny().gguf, hub.repo.with_name("gguf") / "model.gguf") as contents:
        contents.keys["general.architecture"] = "invented"
    assert "model_type 'invented'" in hub.ask("org/repo").stderr
    assert "quantized with AWQ" in hub.ask("org/repo", "--revision", "awq").stderr
    assert "architecture 'invented'" in hub.ask("org/repo", "--revision", "gguf").stderr
    assert not any(name.startswith("model.") for name in hub.downloads)


def test_an_absent_repository_is_explained(hub):
    result = hub.ask("org/absent")
    assert result.returncode == 1
    assert "org/absent is not a file or folder here, and the Hub does not offer it" in result.stderr


def test_the_deep_check_compares_the_hubs_hash(tiny, hub, tmp_path):
    shutil.copy(tiny().gguf, hub.repo)
    assert hub.run("inspect", "org/repo", "--deep").returncode == 0
    with next((tmp_path / "home").rglob("model.gguf")).open("r+b") as cached:
        cached.seek(-1000, os.SEEK_END)
        cached.write(b"\1\1")
    assert "does not have the SHA-256 that the Hub gave" in hub.run("inspect", "org/repo", "--deep").stdout
