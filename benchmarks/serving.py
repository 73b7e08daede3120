"""What soak.py and serve_speed.py share: a `localspec serve` process on a free port."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import openai

STOP_SECONDS = 30
_REQUEST_LINE = re.compile(r"^\d\d:\d\d:\d\d [A-Z]+ /.*\n", re.MULTILINE)


@dataclass
class Running:
    process: subprocess.Popen[bytes]
    port: int
    client: openai.OpenAI
    log: str = ""  # what it wrote after it was ready, but for its lines on requests; set once it has stopped


def client_of(port: int) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=3600)


@contextmanager
def serving(*arguments: object) -> Iterator[Running]:
    command = [sys.executable, "-m", "localspec", "serve", "--port", "0", "--idle-seconds", "0"]
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        process = subprocess.Popen([*command, *map(str, arguments)], stdin=subprocess.DEVNULL, stderr=log)

        def logged() -> str:
            log.seek(0)
            return log.read()

        try:
            while "/v1\n" not in logged():
                if process.poll() is not None:
                    sys.exit(f"localspec serve did not start:\n{logged()}")
                time.sleep(0.1)
            port = int(logged().partition("/v1\n")[0].rpartition(":")[2])
            with client_of(port) as client:
                running = Running(process, port, client)
                yield running
        finally:
            process.terminate()
            try:
                process.wait(STOP_SECONDS)
            finally:
                process.kill()
        running.log = _REQUEST_LINE.sub("", logged().partition("/v1\n")[2])
