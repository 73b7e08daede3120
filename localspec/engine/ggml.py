"""The parts of ggml that llama-cpp-python does not bind."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from localspec.engine import pinned
from localspec.engine.native import lib, start
from localspec.errors import EngineError


@cache
def _libraries() -> list[ctypes.CDLL]:
    """Elsewhere llama's handle finds its dependencies' symbols too; Windows needs each library by name."""
    start()
    llama: ctypes.CDLL = lib._lib
    if sys.platform != "win32":
        return [llama]
    folder = Path(llama._name).parent
    names = (f"{prefix}ggml{part}.dll" for prefix in ("", "lib") for part in ("", "-base", "-cpu"))
    return [llama, *(ctypes.CDLL(str(folder / name)) for name in names if (folder / name).exists())]


@cache
def function(name: str) -> Any:
    """An exported ggml function. Without a signature in `pinned` it is good only for its address."""
    for library in _libraries():
        try:
            found = library[name]
        except AttributeError:
            continue
        if name in pinned.GGML_SIGNATURES:
            found.restype, *found.argtypes = pinned.GGML_SIGNATURES[name]
        return found
    raise EngineError(f"This build of llama.cpp does not export {name}.")


def address(pointer: Any) -> int | None:
    return ctypes.cast(pointer, c_void_p).value


@cache
def type_number(name: str) -> int:
    """ggml's number for a tensor type that it has, such as "Q8_0"."""
    traits = function("ggml_get_type_traits")
    return next(
        n
        for n in range(pinned.GGML_TYPE_COUNT)
        if (traits(n).contents.name or b"").decode().upper() == name.upper()
    )


def row_bytes(kind: str, length: int) -> int | None:
    """The size of a row in this type, or None if the type's blocks do not fill it exactly."""
    traits = function("ggml_get_type_traits")(type_number(kind)).contents
    return None if length % traits.block else int(length // traits.block * traits.block_bytes)


@contextmanager
def without_accelerators() -> Iterator[None]:
    """Hide libraries such as BLAS from a new context. They would take large products before our kernels."""
    devices = [function("ggml_backend_dev_get")(i) for i in range(function("ggml_backend_dev_count")())]
    taking = [
        device
        for device in devices
        if function("ggml_backend_dev_type")(device) == pinned.GGML_BACKEND_DEVICE_TYPE_ACCEL
    ]
    backends = {function("ggml_backend_dev_backend_reg")(device) for device in taking}
    for backend in backends:
        function("ggml_backend_unload")(backend)  # of one that is linked in, this only drops the entry
    try:
        yield
    finally:
        for backend in backends:
            function("ggml_backend_register")(backend)
