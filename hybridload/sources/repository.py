"""One commit of a Hub repository. No other module calls huggingface_hub."""

import contextlib
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

from hybridload import system
from hybridload.errors import LibraryError, SourceNotFoundError, UnavailableError, blaming_library
from hybridload.formats import limits

_PATIENCE = 15  # seconds for an answer that is not a download
_PASSING = (408, 429, 500, 502, 503, 504)  # HTTP statuses after which the same request may well succeed
_PAUSES = (1, 2)  # seconds between tries for metadata; few, since a cached model can be used instead
_COMMIT = re.compile("[0-9a-f]{40}")
Answer = TypeVar("Answer")
_cache_only = threading.Event()
_used_commits: dict[tuple[str, str | None], str | None] = {}  # by repository and revision, as the cache may not know


class RefusedError(SourceNotFoundError):
    """The Hub does not offer a repository, or its files, to this user."""


def _status_of(error: Exception) -> int | None:
    """The HTTP status behind an error. The Hub library's exceptions differ by version, but all keep their response."""
    return getattr(getattr(error, "response", None), "status_code", None)


def _retried(request: Callable[[], Answer]) -> Answer:
    """Makes a request, and again after a passing failure. For the calls that huggingface_hub makes only once."""
    for pause in _PAUSES:
        try:
            return request()
        except Exception as error:
            if _status_of(error) not in _PASSING:
                raise
        time.sleep(pause)
    return request()


@contextlib.contextmanager
def _progress_bars(*, wanted: bool) -> Iterator[None]:
    from huggingface_hub import utils

    silenced = not (wanted and sys.stderr and sys.stderr.isatty()) and not utils.are_progress_bars_disabled()
    try:
        if silenced:
            utils.disable_progress_bars()
        yield
    finally:
        if silenced:
            utils.enable_progress_bars()


@contextlib.contextmanager
def cache_only() -> Iterator[None]:
    """Keeps every thread from asking the Hub. Within the block, a repository is what the cache has of it."""
    _cache_only.set()
    try:
        yield
    finally:
        _cache_only.clear()


def snapshots_in_cache() -> list[tuple[str, Path, bool]]:
    """Lists the Hub's cache, latest first: each snapshot's repository, its folder, and whether it is `main`."""
    from huggingface_hub import constants, errors, scan_cache_dir

    with blaming_library("huggingface_hub"), contextlib.suppress(errors.CacheNotFound):
        repositories = [each for each in scan_cache_dir(constants.HF_HUB_CACHE).repos if each.repo_type == "model"]
        return [
            (repository.repo_id, system.long_path(commit.snapshot_path), "main" in commit.refs)
            for repository in sorted(repositories, key=lambda each: each.repo_id.lower())
            for commit in sorted(repository.revisions, key=lambda each: -each.last_modified)
        ]
    return []


class Repository:
    """A Hub repository at one revision. Its errors are ours, with their remedies."""

    def __init__(self, repo_id: str, revision: str | None) -> None:
        self.id, self.revision = repo_id, revision
        self.commit: str | None = None  # where the revision stood when the files were listed

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with blaming_library("huggingface_hub"):
                yield
        except LibraryError:
            raise
        except Exception as error:
            if (status := _status_of(error)) in (401, 403, 404):
                revision = f" at revision {self.revision}" if self.revision else ""
                raise RefusedError(
                    f"{self.id} is not a file or folder here, and the Hub does not offer it{revision} (HTTP {status}). "
                    "Check the name; for a private or gated repository, accept its terms on huggingface.co and run: "
                    "hf auth login",
                    path=self.id,
                ) from error
            remedy = "Check the connection and the free disk space, and try again."
            if status in _PASSING:
                remedy = "The Hub is busy or limits your requests. Try again in a few minutes."
            message = f"{self.id} could not be fetched from the Hub: {error}. {remedy}"
            raise UnavailableError(message, path=self.id) from error

    def list_files(self) -> dict[str, int]:
        """The sizes of its files, by name. Whatever is fetched afterwards comes from the same commit."""
        from huggingface_hub import HfApi

        if _cache_only.is_set():
            return self._cached_files()
        with self._explained():
            info = _retried(
                lambda: HfApi().model_info(self.id, revision=self.revision, files_metadata=True, timeout=_PATIENCE)
            )
        self.commit = info.sha or self.revision
        return {file.rfilename: file.size or 0 for file in info.siblings or []}

    def _cached_files(self) -> dict[str, int]:
        if not (snapshot := self.cached_snapshot()):
            message = f"{self.id} is not in the Hub's cache. Download it with: hybridload pull {self.id}"
            raise SourceNotFoundError(message, path=self.id)
        self.commit = snapshot.name
        files = (path for path in sorted(snapshot.rglob("*")) if path.is_file())
        return {path.relative_to(snapshot).as_posix(): path.stat().st_size for path in files}

    def download(self, names: Sequence[str], *, progress: bool = False) -> Path:
        """Downloads files into the Hub's cache, and returns the snapshot's folder."""
        from huggingface_hub import hf_hub_download

        with _progress_bars(wanted=progress), self._explained():
            for name in () if _cache_only.is_set() else names:
                self._link_if_unchanged(name)
            if not self.cached_snapshot():  # at once, since the branch may move before the last file is here
                self.record_commit(names[0])
            fetch = partial(hf_hub_download, self.id, revision=self.commit, local_files_only=_cache_only.is_set())
            paths = [Path(fetch(name)) for name in names]
        return system.long_path(paths[0].parents[names[0].count("/")])

    def _link_if_unchanged(self, name: str) -> None:
        """Gives this commit a hard link to another commit's file, if the Hub says that they are the same.

        Without symbolic links, as on Windows, the cache has no blobs for commits to share. Any new commit, even to a
        README, would then download all weights again.
        """
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

        def contents_at(commit: str | None) -> tuple[str | None, int | None]:
            metadata = get_hf_file_metadata(hf_hub_url(self.id, name, revision=commit), timeout=_PATIENCE)
            return metadata.etag, metadata.size

        folder = system.long_path(Path(constants.HF_HUB_CACHE, f"models--{self.id.replace('/', '--')}"), room=200)
        if not _COMMIT.fullmatch(self.commit or "") or (new := folder / f"snapshots/{self.commit}/{name}").exists():
            return
        for snapshot in folder.glob("snapshots/*"):
            if (old := snapshot / name).is_file() and not old.is_symlink():
                with contextlib.suppress(RefusedError, UnavailableError), self._explained():  # then it is downloaded
                    etag, size = contents_at(snapshot.name)
                    if etag and size == old.stat().st_size and (etag, size) == contents_at(self.commit):
                        new.parent.mkdir(parents=True, exist_ok=True)
                        new.hardlink_to(old)
                        return

    def record_commit(self, name: str) -> None:
        """Makes this the commit that is used offline. The cache learns that only from a download by branch or tag."""
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url

        snapshot, _used_commits[self.id, self.revision] = self.cached_snapshot(), self.commit
        if _cache_only.is_set() or self.commit == self.revision or (snapshot and snapshot.name == self.commit):
            return
        with contextlib.suppress(RefusedError, UnavailableError), self._explained():  # this run does not depend on it
            url = hf_hub_url(self.id, name, revision=self.revision)
            if get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).commit_hash == self.commit:
                hf_hub_download(self.id, name, revision=self.revision)

    def size_of(self, name: str) -> int:
        """Asks for a file's size, for mirrors whose listings have none."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        with self._explained():
            url = hf_hub_url(self.id, name, revision=self.commit)
            return _retried(lambda: get_hf_file_metadata(url, timeout=_PATIENCE)).size or 0

    def _range(self, name: str, offset: int, count: int) -> bytes:
        """Requests a range of bytes.

        A mirror may send the whole file instead, of which only the beginning is then read.
        """
        from huggingface_hub import hf_hub_url, utils

        url = hf_hub_url(self.id, name, revision=self.commit)
        headers = {**utils.build_hf_headers(), "Range": f"bytes={offset}-{offset + count - 1}"}
        # It is not to retry a failed connection, for which it closes the session that other threads are reading from.
        with utils.http_stream_backoff(
            "GET", url, headers=headers, timeout=_PATIENCE, retry_on_status_codes=_PASSING, retry_on_exceptions=()
        ) as response:
            response.raise_for_status()
            skipped = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else offset
            if skipped > limits.HEADER_BYTES:
                raise ConnectionError(f"it does not send parts of {name}, which only --deep does without")
            return next(response.iter_bytes(skipped + count), b"")[skipped:]

    def read(self, name: str, offset: int, count: int) -> bytes:
        """Fetches exactly `count` bytes of a file."""
        with self._explained():
            if len(data := self._range(name, offset, count)) < count:
                raise ConnectionError(f"it sent {len(data):,} of {count:,} bytes of {name}")
            return data

    def first_bytes(self, name: str, count: int) -> bytes:
        """Fetches the beginning of a file. It is empty if that fails; the download will say why."""
        with contextlib.suppress(RefusedError, UnavailableError), self._explained():
            return self._range(name, 0, count)
        return b""

    def has_cached(self, name: str) -> bool:
        """Whether a file of this commit is in the cache."""
        from huggingface_hub import try_to_load_from_cache

        with self._explained():
            return isinstance(try_to_load_from_cache(self.id, name, revision=self.commit), str)

    def cached_snapshot(self) -> Path | None:
        """The folder of the commit that was last recorded for the revision, however few of its files are there."""
        from huggingface_hub import snapshot_download

        revision = (_cache_only.is_set() and _used_commits.get((self.id, self.revision))) or self.revision
        with self._explained(), contextlib.suppress(FileNotFoundError):
            snapshot = snapshot_download(self.id, revision=revision, local_files_only=True, ignore_patterns="*")
            return system.long_path(Path(snapshot))
        return None

    def all_cached_snapshots(self) -> list[Path]:
        """The folders of all its commits in the cache, latest first."""
        with self._explained():
            return [snapshot for repo_id, snapshot, _ in snapshots_in_cache() if repo_id == self.id]
