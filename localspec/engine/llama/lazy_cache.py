"""Makes a context's cache cost memory only as it fills.

llama.cpp clears the whole cache as it makes it, which makes every page resident. So meanwhile, large CPU
buffers get a `clear` that asks the system for fresh pages.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_size_t, c_uint8, c_void_p
from functools import cache
from typing import Any

from localspec.engine import ggml, pinned
from localspec.engine.kernels import binding
from localspec.engine.native import VERSION

_LARGE = 4 << 20
_Allocate, _Clear = CFUNCTYPE(c_void_p, c_void_p, c_size_t), CFUNCTYPE(None, c_void_p, c_uint8)


@contextmanager
def lazy_cache() -> Iterator[None]:
    """For the call that makes a context."""
    if VERSION != pinned.VERSION:  # the cache is then cleared as usual
        yield
        return
    slots, stock, ours = _allocators()
    slots[pinned.ALLOCATE_SLOT] = ggml.address(ours)
    try:
        yield
    finally:
        slots[pinned.ALLOCATE_SLOT] = stock


@cache
def _allocators() -> tuple[Any, int, Any]:
    """The slots of the CPU's buffer type, its own allocator, and ours, which the cache keeps alive."""
    call = ggml.function
    slots = ctypes.cast(call("ggml_backend_cpu_buffer_type")(), POINTER(c_void_p))
    stock = slots[pinned.ALLOCATE_SLOT]

    def zero(buffer: int, value: int) -> None:
        start, size = (call(f"ggml_backend_buffer_get_{what}")(buffer) for what in ("base", "size"))
        if value or not binding.library().ls_pages_zero(start, size):
            ctypes.memset(start, value, size)

    def allocate(kind: int, size: int) -> Any:
        buffer = _Allocate(stock)(kind, size)
        if buffer and size >= _LARGE:
            ctypes.cast(buffer, POINTER(c_void_p))[pinned.CLEAR_SLOT] = ggml.address(clear)
        return buffer

    clear = _Clear(zero)
    return slots, stock, _Allocate(allocate)
