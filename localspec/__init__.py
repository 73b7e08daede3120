"""Exact speculative decoding for GGUF language models on CPUs."""

import logging
import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from localspec.errors import (
    CancelledError,
    ConfigError,
    DownloadError,
    EngineError,
    IncompatibleError,
    InputError,
    LocalSpecError,
    ModelFileError,
    PromptError,
    StorageError,
)

if TYPE_CHECKING:
    from localspec.aio import AsyncRunner, AsyncStream
    from localspec.decode.result import Chunk, Embeddings, Logprob, Result, Stats, ToolCall, ToolCallDelta
    from localspec.runner import Runner, Stream

__all__ = [
    "AsyncRunner",
    "AsyncStream",
    "CancelledError",
    "Chunk",
    "ConfigError",
    "DownloadError",
    "Embeddings",
    "EngineError",
    "IncompatibleError",
    "InputError",
    "LocalSpecError",
    "Logprob",
    "ModelFileError",
    "PromptError",
    "Result",
    "Runner",
    "Stats",
    "StorageError",
    "Stream",
    "ToolCall",
    "ToolCallDelta",
]
_MODULES = {"AsyncRunner": "aio", "AsyncStream": "aio", "Runner": "runner", "Stream": "runner"}

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    """Import the rest on first use, so that `localspec --help` does not wait for llama.cpp."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("localspec." + _MODULES.get(name, "decode.result")), name)


if os.environ.pop("LOCALSPEC_CHILD", None):  # a frozen app, started again to be our child process
    __spec__._initializing = False  # type: ignore[attr-defined]  # or other threads would wait for this import
    import_module("localspec.engine.isolation.child").serve()
