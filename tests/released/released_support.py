"""The command line and a stand-in for Hugging Face, as the tests of released behaviour use them."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

RECORDED = Path(__file__).parent / "record"
TARGET, DRAFT = RECORDED / "inputs" / "target.gguf", RECORDED / "inputs" / "draft.gguf"
COMMAND = [sys.executable, "-m", "localspec"]


def command(*arguments, **variables) -> subprocess.CompletedProcess:
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
    )


def printed(*arguments, **variables):
    """What a command prints with `--json`."""
    done = command(*arguments, "--json", **variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@contextmanager
def empty_hub():
    """The address of a hub that has nothing, and the paths that it is asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


def snapshot(cache: Path, repository: str) -> Path:
    """A new folder for a repository's files in a Hugging Face cache."""
    root, commit = cache / f"models--{repository.replace('/', '--')}", "a" * 40
    (root / "refs").mkdir(parents=True)
    (root / "refs" / "main").write_text(commit)
    (root / "snapshots" / commit).mkdir(parents=True)
    return root / "snapshots" / commit
