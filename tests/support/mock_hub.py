"""A Hub on loopback, which the client library in this process is pointed at."""

import contextlib
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

from hybridload.sources import repository


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if refusals := [status for ending, status in self.server.refusals.items() if path.endswith(ending)]:
            return self.answer(refusals[0])
        for ending, statuses in self.server.passing_failures.items():
            if statuses and path.endswith(ending):
                return self.answer(statuses.pop())
        if listing := re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?", path):
            return self.list_files(*self.server.commit_at(listing[1], listing[2] or "main"))
        if file := re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            return self.send_file(file[3], *self.server.commit_at(file[1], file[2]))
        return self.answer(404)

    do_HEAD = do_GET

    def list_files(self, commit, files):
        siblings = [{"rfilename": name, "size": len(data) * self.server.lists_sizes} for name, data in files.items()]
        self.answer(200 if files else 404, json.dumps({"id": "org/repo", "sha": commit, "siblings": siblings}).encode())

    def send_file(self, name, commit, files):
        if name not in files:
            return self.answer(404)
        data, span = files[name], re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if self.command == "GET" and not span:
            self.server.downloads.append(name)
            self.server.after_download.pop(name, lambda: None)()
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": commit}
        if span and self.server.obeys_ranges:
            self.server.ranges.append((name, part := range(len(data))[int(span[1]) : int(span[2]) + 1]))
            return self.answer(206, data[part.start : part.stop], headers)
        return self.answer(200, data, headers)

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):  # the client may have read enough
                self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    """The folders ROOT/ORG/REPO/BRANCH are its branches. A change to one is a new commit, and the old ones stay."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self._root, self._commits = root, {}
        self.repo = root / "org/repo/main"
        self.downloads = []  # the names of files that were sent whole
        self.ranges = []  # the names of those that were sent in part, with the bytes' positions
        self.after_download = {}  # what happens once, when a file of this name has been read to be sent
        self.refusals = {}  # a status for the URLs with this ending
        self.passing_failures = {}  # statuses for the next few requests of such URLs
        self.obeys_ranges = self.lists_sizes = True

    def commit_at(self, repo_id, revision):
        if revision in self._commits:
            return revision, self._commits[revision]
        folder = self._root / repo_id / revision
        paths = filter(Path.is_file, folder.rglob("*"))
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join(name.encode() + files[name] for name in sorted(files))).hexdigest()
        self._commits[commit] = files
        return commit, files

    def stop(self):
        """Keeps its port, so that no other program can answer there, but hangs up on every request."""
        self.verify_request = lambda *_: False


@contextlib.contextmanager
def serving_hub(folder, monkeypatch):
    """Commands that a test starts know no other Hub either."""
    with Hub(folder / "hub") as hub:
        hub.repo.mkdir(parents=True)
        endpoint, home = f"http://127.0.0.1:{hub.server_port}", folder / "home"
        for name in [name for name in os.environ if name.startswith("HF_") or name.upper().endswith("_PROXY")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        monkeypatch.setenv("HF_HOME", str(home))
        settings = {  # which the library has read from the environment at its import
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(repository, "_PAUSES", (0, 0))
        monkeypatch.chdir(folder)
        huggingface_hub.close_session()  # it may have been made with a proxy
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            huggingface_hub.close_session()
