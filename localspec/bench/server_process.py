"""One llama-server process on a loopback port."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from localspec.errors import ConfigError, EngineError
from localspec.storage import expanded

_HOST = "127.0.0.1"
_START_SECONDS = 600
_HELP_SECONDS = 60
_STOP_SECONDS = 3
_LOG_TAIL = 4096  # bytes


def find_binary(given: Path) -> Path:
    """A program's path, or its name on PATH."""
    path = expanded(given)
    found = shutil.which(Path(path).absolute()) or shutil.which(path)
    if found is None:
        raise ConfigError(f"{given} is not a program. Give the path of llama.cpp's llama-server.")
    return Path(found).absolute()


def help_text(binary: Path) -> str:
    try:
        with tempfile.TemporaryDirectory() as folder:
            asked = subprocess.run(
                [str(binary), "--help"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_HELP_SECONDS,
                cwd=folder,
            )
    except OSError as error:
        raise ConfigError(f"Cannot start {binary}: {error.strerror}.") from None
    except subprocess.TimeoutExpired:
        raise ConfigError(f"{binary} does not answer --help. Give the path of a llama-server.") from None
    return asked.stdout.decode(errors="replace")


class ServerProcess:
    """Ready to answer once made. If it cannot be made, nothing is left running."""

    def __init__(self, binary: Path, arguments: Sequence[str]) -> None:
        with socket.socket() as probe:
            probe.bind((_HOST, 0))
            self._port = probe.getsockname()[1]
        # llama-server also reads its settings, and an API key, from these variables.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("LLAMA_ARG_", "LLAMA_API_"))}
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (it lives as long as the process)
        self._folder = tempfile.TemporaryDirectory()  # ik_llama.cpp's server writes llama.log where it runs
        try:
            self._process = subprocess.Popen(
                [str(binary), *arguments, "--host", _HOST, "--port", str(self._port)],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                env=inherited,
                cwd=self._folder.name,
            )
        except OSError as error:
            self._log.close()
            self._folder.cleanup()
            raise ConfigError(f"Cannot start {binary}: {error.strerror}.") from None
        try:
            self._wait_until_ready()
        except BaseException:
            self.close()
            raise

    def complete(self, body: Mapping[str, Any]) -> Any:
        try:
            status, data = self._exchange("POST", "/completion", json.dumps(body), None)
            answer = json.loads(data)
        except (OSError, http.client.HTTPException, ValueError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_SECONDS)
            raise self._failure("did not answer") from None
        if status != http.client.OK:
            with suppress(KeyError, TypeError):
                answer = answer["error"]["message"]
            raise EngineError(f"llama-server refused a request ({status}): {str(answer)[:200]!r}")
        return answer

    def close(self) -> None:
        try:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_SECONDS)
        finally:
            self._process.kill()
            self._process.wait()
            self._log.close()
            self._folder.cleanup()

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError, http.client.HTTPException):
                if self._exchange("GET", "/health", None, 5)[0] == http.client.OK:
                    return
            time.sleep(0.05)
        raise self._failure(f"was not ready in {_START_SECONDS} s")

    def _exchange(self, method: str, path: str, body: str | None, timeout: float | None) -> tuple[int, bytes]:
        with closing(http.client.HTTPConnection(_HOST, self._port, timeout)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()

    def _failure(self, if_running: str) -> EngineError:
        status = self._process.poll()
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        what = if_running if status is None else f"exited with status {status}"
        last = f"Its last line: {lines[-1].strip()[:300]}" if lines else "It logged nothing."
        return EngineError(f"llama-server {what}. {last}")
