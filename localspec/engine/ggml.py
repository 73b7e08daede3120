"""The parts of ggml that llama-cpp-python does not bind."""

import ctypes
import sys
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from localspec.engine.native import lib
from localspec.errors import EngineError

_ACCELERATOR = 3  # ggml_backend_dev_type


class TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", c_void_p),
    )


class CpuTraits(ctypes.Structure):
    _fields_ = (("from_float", c_void_p), ("dot", c_void_p), ("dot_type", c_int))


class InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


_SHAPE = (c_int, c_int64, c_int64, c_int64, c_int64)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_init": (c_void_p, InitParams),
    "ggml_free": (None, c_void_p),
    "ggml_new_tensor_1d": (c_void_p, c_void_p, c_int, c_int64),
    "ggml_custom_4d": (c_void_p, c_void_p, *_SHAPE, POINTER(c_void_p), c_int, c_void_p, c_int, c_void_p),
    "ggml_set_name": (c_void_p, c_void_p, c_char_p),
    "ggml_get_data": (c_void_p, c_void_p),
    "ggml_op_name": (c_char_p, c_int),
    "ggml_get_type_traits": (POINTER(TypeTraits), c_int),
    "ggml_get_type_traits_cpu": (POINTER(CpuTraits), c_int),
    "ggml_backend_dev_count": (c_size_t,),
    "ggml_backend_dev_get": (c_void_p, c_size_t),
    "ggml_backend_dev_type": (c_int, c_void_p),
}


@cache
def _libraries() -> list[ctypes.CDLL]:
    """Elsewhere llama's handle finds its dependencies' symbols too; Windows needs each library by name."""
    llama: ctypes.CDLL = lib._lib
    if sys.platform != "win32":
        return [llama]
    folder = Path(llama._name).parent
    names = (f"{prefix}ggml{part}.dll" for prefix in ("", "lib") for part in ("", "-base", "-cpu"))
    return [llama, *(ctypes.CDLL(str(folder / name)) for name in names if (folder / name).exists())]


@cache
def function(name: str) -> Any:
    """An exported ggml function. Without an entry in `_SIGNATURES` it is good only for its address."""
    for library in _libraries():
        try:
            found = library[name]
        except AttributeError:
            continue
        if name in _SIGNATURES:
            found.restype, *found.argtypes = _SIGNATURES[name]
        return found
    raise EngineError(f"This build of llama.cpp does not export {name}.")


def address(pointer: Any) -> int | None:
    return ctypes.cast(pointer, c_void_p).value


def op_number(name: str) -> int:
    """ggml's number for an operation. Its table of names has no bounds check, and CUSTOM is near the end."""
    number = 0
    while (found := function("ggml_op_name")(number).decode()) != name:
        if found == "CUSTOM":
            raise EngineError(f"This build of llama.cpp has no {name} operation.")
        number += 1
    return number


def has_accelerator() -> bool:
    """Whether a library such as BLAS takes large matrix products away from the CPU backend."""
    devices = (function("ggml_backend_dev_get")(i) for i in range(function("ggml_backend_dev_count")()))
    return any(function("ggml_backend_dev_type")(device) == _ACCELERATOR for device in devices)
