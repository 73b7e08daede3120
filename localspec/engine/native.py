"""Starts llama.cpp once and collects its log, the only place where it says why a call failed."""

import ctypes
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # or else an abort attaches a debugger to the host

import llama_cpp

__all__ = ["VERSION", "captured_errors", "encode_path", "lib", "reason"]

lib = llama_cpp.llama_cpp
VERSION: str = llama_cpp.__version__

_ERROR, _CONTINUATION = 4, 5  # ggml_log_level
_log = logging.getLogger("localspec.engine.llama")
_thread = threading.local()


@lib.llama_log_callback  # type: ignore[untyped-decorator]
def _on_log(level: int, text: bytes | None, _: ctypes.c_void_p) -> None:
    if level != _CONTINUATION:
        _thread.level = level
    line = (text or b"").decode(errors="replace").strip()
    errors = getattr(_thread, "errors", None)
    if line and errors is not None and getattr(_thread, "level", 0) == _ERROR:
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


def encode_path(path: os.PathLike[str]) -> bytes:
    return os.fsencode(path)


lib.llama_log_set(_on_log, ctypes.c_void_p(0))
lib.llama_backend_init()
