"""Runs a model's passes, on our kernels and threads where it has a hook, and raises their failures."""

import ctypes
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.engine import ggml, pinned
from localspec.engine.kernels import binding
from localspec.engine.knobs import FirstCount
from localspec.engine.llama.lazy_cache import lazy_cache
from localspec.engine.llama.read_pattern import ReadPattern
from localspec.engine.llama.thread_count import Threads
from localspec.engine.native import captured_errors, lib, reason
from localspec.errors import CancelledError, ConfigError, EngineError
from localspec.machine import logical_cores


class Passes:
    """Those of one context or network, of the file `name`. Only `interrupt` is safe from any thread."""

    def __init__(self, name: str, hook: binding.Hook | None, n_threads: int) -> None:
        self.hook, self._name = hook, name
        self._interrupted = ctypes.c_uint64()
        self.set_threads(n_threads)

    def set_threads(self, n_threads: int) -> None:
        self.threads = Threads(int(n_threads), logical_cores() if isinstance(n_threads, FirstCount) else None)
        self._pattern = ReadPattern()

    def new_context(self, model: Any, settings: Any) -> Any:
        """A llama_context. With a hook llama.cpp gets one thread, so that OpenMP never starts."""
        settings.abort_callback = ctypes.cast(binding.library().ls_flag_is_set, lib.ggml_abort_callback)
        settings.abort_callback_data = ctypes.addressof(self._interrupted)
        if self.hook:
            settings.cb_eval = ctypes.cast(binding.library().ls_offer, lib.ggml_backend_sched_eval_callback)
            settings.cb_eval_user_data = self.hook.pointer
            settings.n_threads = settings.n_threads_batch = 1
            settings.op_offload = False  # a GPU would take the products of layers that are ours
        with (
            ggml.without_accelerators() if self.hook else nullcontext(),
            lazy_cache(),
            captured_errors() as errors,
        ):
            context = lib.llama_init_from_model(model, settings)
        if not context:
            raise ConfigError(
                f"Cannot run {self._name} with these settings: {reason(errors)}. "
                "Check its cache_type_k, cache_type_v and context_length."
            )
        return context

    def run(self, rows: int, call: Callable[[], int], *, timed: bool = True, graph: int = 0) -> None:
        """`call` runs a pass of `rows` and returns llama.cpp's status.

        timed: its cost is the usual one for these rows. graph: which one it runs, if there are several.
        """
        hook = self.hook
        if hook:
            hook.prepare(self.threads.choose((rows, graph)), self._pattern.far_ahead, self._interrupted)
        started = time.perf_counter()
        with captured_errors() as errors:
            status = call()
        seconds = time.perf_counter() - started
        if hook and hook.ran_out_of_memory():
            raise EngineError(f"Out of memory while running {self._name}.")
        if status == pinned.ABORTED or (hook and hook.cancelled):
            raise CancelledError("The request was cancelled.")
        if status:
            raise EngineError(f"llama.cpp failed to run {self._name} (code {status}): {reason(errors)}.")
        if hook and hook.failed:
            raise EngineError(f"The kernels cannot run a pass of {self._name}. Its file may be damaged.")
        if hook and timed:
            self.threads.observe((rows, graph), seconds)
            self._pattern.observe((rows, graph), seconds)

    def interrupt(self, on: bool = True) -> None:
        """While on, passes end at once with CancelledError."""
        self._interrupted.value = on


def floats_at(pointer: Any, rows: int, width: int) -> NDArray[np.float32]:
    """A view of one of llama.cpp's output buffers, valid until the context's next call."""
    if not rows:
        return np.empty((0, width), np.float32)
    if not pointer:
        raise EngineError("llama.cpp gave no output.")
    floats = (ctypes.c_float * (rows * width)).from_address(ctypes.cast(pointer, ctypes.c_void_p).value or 0)
    return np.frombuffer(memoryview(floats), np.float32).reshape(rows, width)
