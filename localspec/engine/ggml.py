"""The parts of ggml that llama-cpp-python does not bind."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from localspec.engine.native import lib
from localspec.errors import EngineError

_ACCELERATOR = 3  # ggml_backend_dev_type
TYPE_COUNT = 44  # GGMLTYPE_COUNT of the pinned release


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


class Node(ctypes.Structure):
    """The start of ggml_tensor, as in kernels/ggml_abi.h. Making a `Hook` checks this layout."""

    _fields_ = (
        ("type", c_int32),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int32),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
    )


_UNARY = (c_void_p, c_void_p, c_void_p)  # the result, the context and a tensor
_BINARY = (*_UNARY, c_void_p)
_SHAPE = (c_int, c_int64, c_int64, c_int64, c_int64)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_init": (c_void_p, InitParams),
    "ggml_free": (None, c_void_p),
    "ggml_new_tensor_1d": (c_void_p, c_void_p, c_int, c_int64),
    "ggml_custom_4d": (c_void_p, c_void_p, *_SHAPE, POINTER(c_void_p), c_int, c_void_p, c_int, c_void_p),
    "ggml_set_name": (c_void_p, c_void_p, c_char_p),
    "ggml_get_data": (c_void_p, c_void_p),
    "ggml_get_type_traits": (POINTER(TypeTraits), c_int),
    "ggml_get_type_traits_cpu": (POINTER(CpuTraits), c_int),
    "ggml_backend_dev_count": (c_size_t,),
    "ggml_backend_dev_get": (c_void_p, c_size_t),
    "ggml_backend_dev_type": (c_int, c_void_p),
    "ggml_backend_dev_backend_reg": (c_void_p, c_void_p),
    **dict.fromkeys(("ggml_backend_unload", "ggml_backend_register"), (None, c_void_p)),
    "ggml_backend_cpu_buffer_type": (c_void_p,),
    "ggml_backend_buffer_get_base": (c_void_p, c_void_p),
    "ggml_backend_buffer_get_size": (c_size_t, c_void_p),
    "ggml_quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "ggml_backend_cpu_buffer_from_ptr": (c_void_p, c_void_p, c_size_t),
    "ggml_backend_buffer_set_usage": (None, c_void_p, c_int),
    "ggml_backend_buffer_free": (None, c_void_p),
    "ggml_tensor_overhead": (c_size_t,),
    "ggml_graph_overhead": (c_size_t,),
    "ggml_nbytes": (c_size_t, c_void_p),
    "ggml_new_graph": (c_void_p, c_void_p),
    "ggml_set_output": (None, c_void_p),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_graph_nodes": (c_void_p, c_void_p),
    "ggml_graph_n_nodes": (c_int, c_void_p),
    "ggml_graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "ggml_new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "ggml_view_2d": (*_UNARY, c_int64, c_int64, c_size_t, c_size_t),
    "ggml_reshape_2d": (*_UNARY, c_int64, c_int64),
    "ggml_reshape_3d": (*_UNARY, c_int64, c_int64, c_int64),
    "ggml_permute": (*_UNARY, c_int, c_int, c_int, c_int),
    **dict.fromkeys(("ggml_silu", "ggml_gelu_erf"), _UNARY),
    **dict.fromkeys(("ggml_scale", "ggml_rms_norm"), (*_UNARY, c_float)),
    **dict.fromkeys(("ggml_add", "ggml_mul", "ggml_mul_mat", "ggml_get_rows", "ggml_swiglu_split"), _BINARY),
    "ggml_concat": (*_BINARY, c_int),
    "ggml_set_rows": (*_BINARY, c_void_p),
    "ggml_rope_ext": (*_BINARY, c_void_p, c_int, c_int, c_int, *[c_float] * 6),
    "ggml_flash_attn_ext": (*_BINARY, c_void_p, c_void_p, c_float, c_float, c_float),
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


@cache
def type_number(name: str) -> int:
    """ggml's number for a tensor type that it has, such as "Q8_0"."""
    traits = function("ggml_get_type_traits")
    return next(n for n in range(TYPE_COUNT) if (traits(n).contents.name or b"").decode().upper() == name)


def row_bytes(kind: str, length: int) -> int | None:
    """The size of a row in this type, or None if the type's blocks do not fill it exactly."""
    traits = function("ggml_get_type_traits")(type_number(kind)).contents
    return None if length % traits.block else int(length // traits.block * traits.block_bytes)


@contextmanager
def without_accelerators() -> Iterator[None]:
    """Hide libraries such as BLAS from a new context. They would take large products before our kernels."""
    devices = [function("ggml_backend_dev_get")(i) for i in range(function("ggml_backend_dev_count")())]
    taking = [device for device in devices if function("ggml_backend_dev_type")(device) == _ACCELERATOR]
    backends = {function("ggml_backend_dev_backend_reg")(device) for device in taking}
    for backend in backends:
        function("ggml_backend_unload")(backend)  # of one that is linked in, this only drops the entry
    try:
        yield
    finally:
        for backend in backends:
            function("ggml_backend_register")(backend)
