"""Downloads from Hugging Face into its cache layout.

huggingface_hub makes the requests, with its redirects and its waits at a rate limit. The loop over a file's
bytes is ours because that library discards a partial file, and model files are too large to start again.
"""

import functools
import hashlib
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx2
import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff, tqdm

from localspec import storage
from localspec.errors import DownloadError, StorageError
from localspec.models import hub_cache
from localspec.models.long_jobs import Progress, exclusive
from localspec.models.registry import Source

_ATTEMPTS = 3  # in a row that bring no new bytes
_PAUSE_SECONDS = 1.0
_BUSY = (408, 429)
_REPORT_BYTES = 1 << 20


class UnreachableError(DownloadError):
    """Hugging Face did not answer."""


class UnavailableError(DownloadError):
    """Hugging Face answered that the repository or file is absent or closed to this user."""


@dataclass(frozen=True)
class RemoteFile:
    name: str
    commit: str
    etag: str
    size: int


def list_files(source: Source) -> list[str]:
    url = f"{_endpoint()}/api/models/{source.repo}/revision/{quote(source.revision or 'main', safe='')}"
    with _get(url, source.repo) as response:
        response.read()
        try:
            return [str(sibling["rfilename"]) for sibling in response.json()["siblings"]]
        except (ValueError, KeyError, TypeError):
            raise UnreachableError(f"{_endpoint()} did not answer with the files of {source.repo}.") from None


def describe(source: Source, names: Sequence[str]) -> list[RemoteFile]:
    """Look up files, all at the commit that the revision names now."""
    files: list[RemoteFile] = []
    for name in names:
        files.append(_describe(source.repo, files[0].commit if files else source.revision or "main", name))
    return files


def download(source: Source, files: Sequence[RemoteFile], progress: Progress) -> Path:
    """Bring files into the cache, in order. Returns their snapshot folder."""
    folder = hub_cache.repo_folder(source.repo)
    commit, revision = files[0].commit, source.revision or "main"
    snapshot = folder / "snapshots" / commit
    try:
        if revision != commit:
            with storage.atomic_path(folder / "refs" / revision) as partial:
                partial.write_text(commit)
        for file in files:
            if file.size > constants.MAX_HTTP_DOWNLOAD_SIZE:
                _download_huge(source.repo, file, progress)
            blob, link = folder / "blobs" / file.etag, snapshot / file.name
            with exclusive(hub_cache.lock_file(source.repo, file.etag), file.name, progress):
                if link.exists():
                    continue
                if not blob.exists():
                    _fill(blob, source.repo, file, progress)
                _link(link, blob)
    except OSError as error:
        raise StorageError(f"Cannot write to {folder}: {error.strerror or error}.") from error
    return snapshot


def _describe(repo: str, revision: str, name: str) -> RemoteFile:
    if name.startswith("/") or "\\" in name or ".." in name.split("/"):
        raise UnavailableError(f"{name!r} is not the name of a file in {repo}.")
    ask = functools.partial(
        huggingface_hub.get_hf_file_metadata,
        _file_url(repo, revision, name),
        endpoint=_endpoint(),
        headers=_headers(),
    )
    with _explained(f"{repo}/{name}"):
        try:
            found = ask()
        except HfHubHTTPError as error:  # any retry would also make a machine that is offline wait
            if error.response.status_code not in _BUSY:
                raise
            found = ask(retry_on_errors=True)
    etag, commit = found.etag or "", found.commit_hash or ""
    if re.fullmatch(r"[\w-]+", etag) and re.fullmatch(r"\w+", commit) and found.size is not None:
        return RemoteFile(name, commit, etag, found.size)
    raise UnreachableError(f"{_endpoint()} did not describe {repo}/{name}. Is a proxy in the way?")


def _download_huge(repo: str, file: RemoteFile, progress: Progress) -> None:
    """Plain HTTP does not serve it, so the library fetches it into the same cache, through Xet."""

    class Reporter(tqdm):
        def __init__(self, **_: Any) -> None:
            super().__init__(disable=True)  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += int(n or 0)
            progress(f"Downloading {file.name}", self.n, file.size)

    where: dict[str, Any] = {
        "revision": file.commit,
        "cache_dir": hub_cache.roots()[0],
        "endpoint": _endpoint(),
    }
    try:
        with _explained(f"{repo}/{file.name}"):
            huggingface_hub.hf_hub_download(repo, file.name, tqdm_class=Reporter, **where)
    except (ValueError, RuntimeError) as error:
        raise DownloadError(f"Cannot get {repo}/{file.name}: {error}") from error


def _fill(blob: Path, repo: str, file: RemoteFile, progress: Progress) -> None:
    partial = blob.with_name(f"{blob.name}.incomplete")
    blob.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()
    missing, free = file.size - partial.stat().st_size, shutil.disk_usage(blob.parent).free
    if missing > free:
        raise StorageError(
            f"{file.name} needs {missing / 1e6:,.0f} MB, but {blob.parent} has {free / 1e6:,.0f}."
        )

    failures, furthest = 0, partial.stat().st_size
    while partial.stat().st_size < file.size:
        cause = "The server ended the transfer early."
        try:
            _transfer(partial, repo, file, progress)
        except UnreachableError as error:
            cause = str(error)
        done = partial.stat().st_size
        failures, furthest = (0, done) if done > furthest else (failures + 1, furthest)
        if failures == _ATTEMPTS:
            raise DownloadError(
                f"The download of {file.name} stopped at {done:,} of {file.size:,} bytes. {cause} "
                "Run the command again to resume."
            )
        time.sleep(_PAUSE_SECONDS * failures)

    if partial.stat().st_size != file.size or not _matches(partial, file, progress):
        partial.unlink()
        raise DownloadError(f"{file.name} arrived damaged and was discarded. Run the command again.")
    partial.replace(blob)


def _transfer(partial: Path, repo: str, file: RemoteFile, progress: Progress) -> None:
    what, done = f"Downloading {file.name}", partial.stat().st_size
    url = _file_url(repo, file.commit, file.name)
    with _get(url, f"{repo}/{file.name}", {"range": f"bytes={done}-"} if done else {}) as response:
        if response.status_code != 206:  # the whole file is coming
            done = 0
        with partial.open("ab" if done else "wb") as output:
            progress(what, reported := done, file.size)
            for chunk in response.iter_bytes():
                done += output.write(chunk)
                if done - reported >= _REPORT_BYTES or done == file.size:
                    progress(what, reported := done, file.size)
            output.flush()
            os.fsync(output.fileno())


def _matches(path: Path, file: RemoteFile, progress: Progress) -> bool:
    """Compare with the ETag, which for a large file is its SHA-256."""
    if not re.fullmatch(r"[0-9a-f]{64}", file.etag):
        return True
    digest = hashlib.sha256()
    with path.open("rb") as content:
        while chunk := content.read(16 << 20):
            digest.update(chunk)
            progress(f"Checking {file.name}", content.tell(), file.size)
    return digest.hexdigest() == file.etag


def _link(link: Path, blob: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    with suppress(OSError):
        link.symlink_to(os.path.relpath(blob, link.parent))
    if not link.exists():  # a file system without links, which may not say so
        blob.replace(link)


@contextmanager
def _get(url: str, what: str, extra: dict[str, str] | None = None) -> Iterator[Any]:
    headers, timeout = _headers() | (extra or {}), max(constants.HF_HUB_DOWNLOAD_TIMEOUT, 30)
    retries: dict[str, Any] = {"retry_on_exceptions": (), "retry_on_status_codes": _BUSY}
    with (
        _explained(what),
        http_stream_backoff("GET", url, headers=headers, timeout=timeout, **retries) as response,
    ):
        hf_raise_for_status(response)
        yield response


def _headers() -> dict[str, str]:
    return build_hf_headers(library_name="localspec") | {"Accept-Encoding": "identity"}


@contextmanager
def _explained(what: str) -> Iterator[None]:
    if constants.HF_HUB_OFFLINE:
        raise UnreachableError(f"{what} is not downloaded, and HF_HUB_OFFLINE is set.")
    try:
        yield
    except HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403):
            raise UnavailableError(
                f"Hugging Face refused {what} (HTTP {status}). Check the name; "
                "if the model is gated or private, set HF_TOKEN."
            ) from None
        if status in (404, 410):
            raise UnavailableError(f"Hugging Face has no {what} at that revision (HTTP {status}).") from None
        raise UnreachableError(f"Hugging Face answered HTTP {status} for {what}.") from None
    except httpx2.HTTPError as error:
        cause = str(error).rstrip(".") or type(error).__name__
        raise UnreachableError(f"Cannot get {what} from {_endpoint()}: {cause}.") from error


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def _file_url(repo: str, revision: str, name: str) -> str:
    return f"{_endpoint()}/{repo}/resolve/{quote(revision, safe='')}/{quote(name)}"
