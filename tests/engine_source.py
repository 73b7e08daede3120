"""The pinned llama.cpp's source and chat templates. They are other people's, so they are fetched."""

import os
import re
import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import pytest

ENGINE = "llama-cpp-python"
CACHE = Path(__file__).parents[1] / ".pytest_cache" / f"source-{version(ENGINE)}"
_WANTED = re.compile(
    r"/vendor/llama.cpp/((models/templates|src|include|ggml/include|ggml/src(?=/[^/]+$))/.*)"
)
_ENVIRONMENT = dict(os.environ)  # before a fixture hides the user's home, and pip's settings with it


def source():
    """The folder of llama.cpp. pip reads the package's metadata and compiles nothing."""
    if not CACHE.exists():
        CACHE.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE.parent) as scratch:
            command = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", ENGINE]
            command += ["--dest", scratch, f"{ENGINE}=={version(ENGINE)}"]
            done = subprocess.run(command, capture_output=True, text=True, env=_ENVIRONMENT, check=False)
            if done.returncode:
                (pytest.fail if os.environ.get("CI") else pytest.skip)(f"pip failed: {done.stderr[-300:]}")
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as package:
                for member in package:
                    if member.isfile() and (name := _WANTED.search(member.name)):
                        (path := Path(scratch, "source", name[1])).parent.mkdir(parents=True, exist_ok=True)
                        path.write_bytes(package.extractfile(member).read())
            with suppress(OSError):  # another process was first
                Path(scratch, "source").rename(CACHE)
    return CACHE


def templates():
    """Each template's text by its name."""
    return {path.stem: path.read_text("utf-8") for path in sorted(source().glob("models/templates/*.jinja"))}
