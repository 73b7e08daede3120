"""Starts llama.cpp once and collects its log, the only place where it says why a call failed."""

import ctypes
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from localspec.engine import pinned
from localspec.errors import ModelFileError

os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # or else an abort attaches a debugger to the host

import llama_cpp

lib = llama_cpp.llama_cpp
VERSION: str = llama_cpp.__version__

_log = logging.getLogger("localspec.engine.llama")
_thread = threading.local()
_starting, _started = threading.Lock(), False
METAL_VARIABLE = "GGML_METAL_DEVICES"


@lib.llama_log_callback  # type: ignore[untyped-decorator]
def _on_log(level: int, text: bytes | None, _: ctypes.c_void_p) -> None:
    if level != pinned.GGML_LOG_LEVEL_CONT:
        _thread.level = level
    line = (text or b"").decode(errors="replace").strip()
    errors = getattr(_thread, "errors", None)
    if line and errors is not None and getattr(_thread, "level", 0) == pinned.GGML_LOG_LEVEL_ERROR:
        errors.append(line)
    _log.debug("%s", line)


@contextmanager
def captured_errors() -> Iterator[list[str]]:
    """Collect the error lines that llama.cpp logs on this thread."""
    outer = getattr(_thread, "errors", None)
    _thread.errors = []
    try:
        yield _thread.errors
    finally:
        _thread.errors = outer


def reason(errors: list[str]) -> str:
    """The first captured error, which is the cause, without llama.cpp's function name."""
    if not errors:
        return "llama.cpp gave no reason"
    function, _, rest = errors[0].partition(": ")
    return (rest if rest and " " not in function else errors[0]).splitlines()[0].rstrip(".")[:300]


def start(gpu: bool = False) -> None:
    """Only the first call counts. Finding a Metal device compiles its shaders, so that takes a `gpu`."""
    global _started
    if _started:
        return
    with _starting:
        hidden = not gpu and METAL_VARIABLE not in os.environ
        os.environ.update({METAL_VARIABLE: "0"} if hidden else {})
        lib.llama_backend_init()
        if hidden:
            del os.environ[METAL_VARIABLE]
        _started = True


def load_model(path: Path, settings: Any) -> Any:
    """A llama_model, which the caller frees."""
    start()
    with captured_errors() as errors:
        model = lib.llama_model_load_from_file(os.fsencode(path), settings)
    if not model:
        raise ModelFileError(f"Cannot load {path}: {reason(errors)}.")
    return model


def load_vocabulary(path: Path) -> Any:
    """As `load_model`, without the weights."""
    settings = lib.llama_model_default_params()
    settings.vocab_only = True
    return load_model(path, settings)


lib.llama_log_set(_on_log, ctypes.c_void_p(0))
