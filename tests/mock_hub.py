"""The part of Hugging Face's HTTP interface that downloads use."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

COMMIT = "c0ffee" + "0" * 34


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos: dict[str, dict[str, bytes]] = {}
        self.statuses: dict[str, int] = {}  # repositories that answer with an error
        self.requests: list[tuple[str, str, dict]] = []
        self.stop_at: dict[str, int] = {}  # files that are never sent beyond this offset
        self.most_per_request: int | None = None
        self.honours_ranges = True
        self.corrupts = False
        self.limits_rate = False  # the first request for each path is then refused
        self.refused: set[str] = set()

    def add(self, repo: str, files: dict[str, Path] | Path) -> None:
        if isinstance(files, Path):
            files = {path.relative_to(files).as_posix(): path for path in files.rglob("*") if path.is_file()}
        self.repos.setdefault(repo, {}).update({name: path.read_bytes() for name, path in files.items()})

    def transfers(self, name: str) -> list[str | None]:
        """The Range header of each transfer of a file."""
        wanted = [
            headers for _, path, headers in self.requests if path.startswith("/storage/") and name in path
        ]
        return [headers.get("range") for headers in wanted]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(self.path)
        hub.requests.append((self.command, path, {k.lower(): v for k, v in self.headers.items()}))
        if hub.limits_rate and path not in hub.refused:
            hub.refused.add(path)
            return self._answer(429, headers={"Retry-After": 0})
        route = re.fullmatch(
            r"(/api/models|/storage|)/([^/]+/[^/]+)/(?:revision|resolve)/([^/]+)/?(.*)", path
        )
        kind, repo, revision, name = route.groups()
        files = hub.repos.get(repo)
        if repo in hub.statuses or files is None or revision == "absent" or (name and name not in files):
            return self._answer(hub.statuses.get(repo, 404))
        commit = revision if len(revision) == 40 else COMMIT
        if kind == "/api/models":
            listing = {"sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return self._answer(200, json.dumps(listing).encode())
        data = files[name]
        if kind == "/storage":
            return self._transfer(name, data)
        if name.endswith(".json"):
            etag = f'"{hashlib.sha1(data).hexdigest()}"'
            return self._answer(200, data, {"ETag": etag, "X-Repo-Commit": commit})
        linked = {"X-Linked-Etag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Linked-Size": len(data)}
        return self._answer(302, b"", {"Location": f"/storage{self.path}", "X-Repo-Commit": commit, **linked})

    do_HEAD = do_GET

    def _transfer(self, name, data):
        hub = self.server
        asked = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", "")) if hub.honours_ranges else None
        start = int(asked[1]) if asked else 0
        body = data[start : hub.stop_at.get(name)][: hub.most_per_request]
        self._answer(206 if asked else 200, body[::-1] if hub.corrupts else body, length=len(data) - start)

    def _answer(self, status, body=b"", headers=None, length=None):
        self.send_response(status)
        for key, value in {"Content-Length": length or len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        """Keep the test output clean."""


@pytest.fixture(autouse=True)
def private_hub_cache(request, monkeypatch):
    """Keep the user's Hugging Face cache and token out of tests that use no real model."""
    if request.node.get_closest_marker("real_model"):
        return
    for name in ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("huggingface_hub.utils._headers.get_token", lambda: None)
    monkeypatch.setattr("localspec.models.external._OLLAMA_SERVICE", request.getfixturevalue("tmp_path"))


@pytest.fixture
def hub(monkeypatch):
    """An empty Hugging Face on the loopback interface, which all downloads go to."""
    with MockHub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("localspec.models.hub._PAUSE_SECONDS", 0)
        yield server
