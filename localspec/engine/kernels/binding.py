"""Loads the kernel library, tells it about this build of ggml, and makes the hook for a context."""

import ctypes
import os
import sys
from collections.abc import Iterable
from ctypes import c_bool, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from localspec.engine import ggml
from localspec.engine.kernels.grids import grid_of
from localspec.errors import ConfigError, EngineError

LIBRARY = Path(__file__).with_name("liblocalspec.dll" if sys.platform == "win32" else "liblocalspec.so")
CHOICE_VARIABLE = "LOCALSPEC_KERNELS"

_TYPE_LIMIT, _TYPE_COUNT = 64, 44  # room in ls_engine; GGML_TYPE_COUNT of the pinned release
_REPACK, _LOCK, _SPARE_BIG, _GRIDS = 1, 2, 4, 8
_FAILED_MEMORY, _FAILED_LOCK = 1, 2
_F32, _F16 = 0, 1

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ls_isa_name": (c_char_p, c_int),
    "ls_repacks": (c_bool, c_int),
    "ls_expands": (c_bool, c_int),
    "ls_layout_matches": (c_bool, c_void_p, c_void_p, c_void_p),
    "ls_hook_new": (c_void_p, c_void_p, c_int, c_int),
    "ls_hook_adopt": (c_bool, c_void_p, c_void_p),
    "ls_read_memory": (ctypes.c_uint64, c_void_p, c_size_t, c_size_t),
    "ls_final_states": (c_void_p, c_void_p, c_int64, c_int64),
    "ls_head_reserve": (c_bool, c_void_p, c_int64, c_int64),
    "ls_head_keep": (c_bool, c_void_p, c_int64, c_int32),
    "ls_head_trim": (None, c_void_p, c_bool),
    "ls_likeliest": (None, c_void_p, c_int, c_int32, c_int, ctypes.c_float, c_void_p, c_void_p),
    "ls_hook_free": (None, c_void_p),
    "ls_hook_take_failures": (c_int, c_void_p),
}


class _Type(ctypes.Structure):
    _fields_ = (
        ("block", c_int64),
        ("block_bytes", c_size_t),
        *((name, c_void_p) for name in ("to_float", "from_float", "dot")),
        ("dot_type", c_int32),
        ("grid", c_void_p),
    )


class _Engine(ctypes.Structure):
    _fields_ = (
        ("ops", c_int32 * 4),
        ("buffer_usage", c_void_p),
        ("buffer_name", c_void_p),
        ("types", _Type * _TYPE_LIMIT),
    )


@cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(str(LIBRARY))
        for name, signature in _SIGNATURES.items():
            function = getattr(loaded, name)
            function.restype, *function.argtypes = signature
    except (OSError, AttributeError) as error:
        raise EngineError(f"Cannot load the kernels ({error}). Install localspec again.") from error
    return loaded


def instruction_sets() -> list[str]:
    """Those that this CPU runs, fastest first. The last is always "scalar"."""
    return [name.decode() for name in takewhile(bool, map(library().ls_isa_name, count()))]


def chosen_instruction_set() -> str | None:
    """The fastest, or the one in LOCALSPEC_KERNELS; None if that says "off"."""
    available = instruction_sets()
    wanted = os.environ.get(CHOICE_VARIABLE, "").strip().lower() or available[0]
    if wanted not in (*available, "off"):
        raise ConfigError(f"{CHOICE_VARIABLE} must be one of {', '.join(available)} or off, not {wanted!r}.")
    return None if wanted == "off" else wanted


@cache
def _type_numbers() -> dict[str, int]:
    traits = ggml.function("ggml_get_type_traits")
    return {(traits(number).contents.name or b"").decode().upper(): number for number in range(_TYPE_COUNT)}


@cache
def _engine() -> _Engine:
    engine = _Engine()
    engine.ops[:] = [ggml.op_number(name) for name in ("MUL_MAT", "MUL_MAT_ID", "FLASH_ATTN_EXT", "SET_ROWS")]
    engine.buffer_usage = ggml.address(ggml.function("ggml_backend_buffer_get_usage"))
    engine.buffer_name = ggml.address(ggml.function("ggml_backend_buffer_name"))
    for number in range(_TYPE_COUNT):
        base = ggml.function("ggml_get_type_traits")(number).contents
        cpu = ggml.function("ggml_get_type_traits_cpu")(number).contents
        fields = base.block, base.block_bytes, base.to_float, cpu.from_float, cpu.dot, cpu.dot_type
        engine.types[number] = _Type(*fields)
    return engine


class Hook:
    """The kernels' state for one context: repacked weights, scratch memory and work queues."""

    def __init__(self, isa: str, types: Iterable[str], *, fits_in_memory: bool, lock: bool) -> None:
        """`types` names the ggml types of the model's matrices."""
        self.isa = isa
        self.lock_failed = False
        # Where the scalar definition is all that the CPU runs, ggml's dot products are much faster.
        tuned = len(instruction_sets()) > 1
        repack = tuned and fits_in_memory
        self.paths = dict.fromkeys(types, "row by row")
        for name in self.paths:
            number = _type_numbers().get(name.upper(), -1)
            if repack and library().ls_repacks(number):
                self.paths[name] = "repacked tiles"
            elif tuned and library().ls_expands(number):
                self.paths[name] = "expanded tiles"
                _engine().types[number].grid = grid_of(name).ctypes.data
        options = _REPACK * repack | _GRIDS * tuned | _LOCK * lock | _SPARE_BIG * ggml.has_accelerator()
        engine = ctypes.addressof(_engine())
        self.pointer: int | None = library().ls_hook_new(engine, instruction_sets().index(isa), options)
        if not self.pointer:
            raise EngineError("Out of memory while starting the kernels.")
        if not self._adopt_custom_op():
            self.close()
            raise EngineError("This llama.cpp lays out tensors differently. Install localspec again.")

    def _adopt_custom_op(self) -> bool:
        """Have ggml build one custom node, to check our idea of its layout and to copy its parameters."""
        call, compute = ggml.function, ggml.address(library().ls_compute)
        arena = call("ggml_init")(ggml.InitParams(1 << 16, None, False))
        try:
            source = c_void_p(call("ggml_new_tensor_1d")(arena, _F32, 1))
            probe = call("ggml_custom_4d")(arena, _F16, 2, 3, 5, 7, source, 1, compute, -1, self.pointer)
            call("ggml_set_name")(probe, b"probe")
            matches = library().ls_layout_matches(probe, source, call("ggml_get_data")(probe))
            return bool(matches and library().ls_hook_adopt(self.pointer, probe))
        finally:
            call("ggml_free")(arena)

    def ran_out_of_memory(self) -> bool:
        """Whether the last pass is void for lack of memory. Clears the report."""
        failures = library().ls_hook_take_failures(self.pointer)
        self.lock_failed |= bool(failures & _FAILED_LOCK)
        return bool(failures & _FAILED_MEMORY)

    def close(self) -> None:
        if self.pointer:
            library().ls_hook_free(self.pointer)
        self.pointer = None
