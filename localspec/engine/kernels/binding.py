"""Loads the kernel library, tells it about this build of ggml, and makes the hook for a context."""

import ctypes
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.engine import ggml, pinned
from localspec.engine.kernels import overlap
from localspec.errors import ConfigError, EngineError

LIBRARY = Path(__file__).with_name("liblocalspec.dll" if sys.platform == "win32" else "liblocalspec.so")
CHOICE_VARIABLE = "LOCALSPEC_KERNELS"

NUMERICS = 3  # changes whenever a release changes the bits

_TYPE_LIMIT = 64  # room in ls_engine
_REPACK, _LOCK, _TILES, _BESIDE_GPU = 1, 2, 4, 8
_FAILED_MEMORY, _FAILED_LOCK, _CANCELLED, _FAILED_OTHER, _DECLINED, _NOT_PORTABLE = 1, 2, 4, 8, 16, 32
_FOREIGN = 64
_F32, _F16 = 0, 1

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ls_isa_name": (c_char_p, c_int),
    "ls_repacks": (c_bool, c_int),
    "ls_expands": (c_bool, c_int),
    "ls_layout_matches": (c_bool, c_void_p, c_void_p, c_void_p, c_size_t),
    "ls_hook_new": (c_void_p, c_void_p, c_int, c_int),
    "ls_hook_adopt": (c_bool, c_void_p, c_void_p),
    "ls_read_memory": (ctypes.c_uint64, c_void_p, c_size_t, c_size_t, c_size_t),
    "ls_final_states": (c_void_p, c_void_p, c_int64, c_int64),
    "ls_kept_reserve": (c_bool, c_void_p, c_int64, c_int64),
    "ls_kept_add": (c_bool, c_void_p, c_int64, c_int32),
    "ls_pages_zero": (c_bool, c_void_p, c_size_t),
    "ls_kept_use": (None, c_void_p, c_bool),
    "ls_likeliest": (None, c_void_p, c_int, c_int32, c_int, ctypes.c_float, c_bool, c_void_p, c_void_p),
    "ls_each_token": (None, c_void_p, c_void_p, c_int32, c_void_p),
    "ls_hook_free": (None, c_void_p),
    "ls_hook_prepare": (None, c_void_p, c_int, c_bool, c_void_p, c_void_p),
    "ls_hook_pad": (None, c_void_p, c_bool),
    "ls_hook_reports": (c_int, c_void_p),
    "ls_hook_transfer": (None, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_bool),
    "ls_settle_states": (None, c_void_p, c_int64),
    "ls_op_name": (c_char_p, c_int),
    "ls_profile_into": (None, c_void_p, c_int64, c_void_p),
    "ls_packed_bytes": (ctypes.c_uint64,),
    "ls_token_bytes": (c_size_t, c_void_p),
    "ls_run_nodes": (None, c_void_p, c_void_p, c_int),
    "ls_weigh": (None, c_void_p, c_int64, ctypes.c_float, ctypes.c_float, c_void_p),
    "ls_sums": (None, c_void_p, c_int64, c_int64, c_void_p),
    "ls_logs": (None, c_void_p, c_int64),
}


class _Type(ctypes.Structure):
    _fields_ = (
        ("block", c_int64),
        ("block_bytes", c_size_t),
        *((name, c_void_p) for name in ("to_float", "from_float", "dot")),
        ("dot_type", c_int32),
        ("grid", c_void_p),
    )


# In the order of ls_engine, after `op_name` and `graph_bytes`.
_CALLS = (
    *("ggml_init", "ggml_free", "ggml_new_graph_custom", "ggml_graph_add_node", "ggml_graph_plan"),
    *("ggml_graph_compute", "ggml_backend_buffer_get_usage", "ggml_backend_buffer_name"),
    *("ggml_backend_buffer_get_base", "ggml_backend_buffer_get_size", "ggml_backend_buffer_is_host"),
)


class _Engine(ctypes.Structure):
    _fields_ = (
        ("op_name", c_void_p),
        ("graph_bytes", c_size_t),
        ("calls", c_void_p * len(_CALLS)),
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


@cache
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
def _engine() -> _Engine:
    engine = _Engine()
    engine.op_name = ggml.address(ggml.function("ggml_op_desc"))
    engine.graph_bytes = ggml.function("ggml_graph_overhead_custom")(1, False)
    engine.calls[:] = [ggml.address(ggml.function(name)) for name in _CALLS]
    for number in range(pinned.GGML_TYPE_COUNT):
        base = ggml.function("ggml_get_type_traits")(number).contents
        cpu = ggml.function("ggml_get_type_traits_cpu")(number).contents
        fields = base.block, base.block_bytes, base.to_float, cpu.from_float, cpu.dot, cpu.dot_type
        engine.types[number] = _Type(*fields)
    return engine


class Hook:
    """The kernels' state for one context: repacked weights, the compiled pass and scratch memory.

    Of all its passes so far: `declined` says that a product or attention was left to llama.cpp, whose bits
    depend on the batch, `foreign` that any operation was, and `portable` that no bits depend on the CPU.
    """

    def __init__(
        self, isa: str, types: Iterable[str], *, fits_in_memory: bool, lock: bool, beside_gpu: bool = False
    ) -> None:
        """`types` names the ggml types of the model's matrices."""
        self.isa = isa
        self.lock_failed = self.declined = self.foreign = False
        self.portable = True
        self.cancelled = self.failed = False  # in the last pass
        # Where the scalar definition is all that the CPU runs, ggml's dot products are much faster.
        tuned = len(instruction_sets()) > 1 or bool(os.environ.get(CHOICE_VARIABLE))
        repack = tuned and fits_in_memory
        self.paths = dict.fromkeys(types, "row by row")
        for name in self.paths:
            number = ggml.type_number(name)
            if tuned and library().ls_repacks(number):
                self.paths[name] = "repacked tiles" if repack else "mapped tiles"
            elif tuned and library().ls_expands(number):
                self.paths[name] = "expanded tiles"
                _engine().types[number].grid = grid_of(name).ctypes.data
        options = _REPACK * repack | _TILES * tuned | _LOCK * lock | _BESIDE_GPU * beside_gpu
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
        arena = call("ggml_init")(pinned.InitParams(1 << 16, None, False))
        try:
            source = c_void_p(call("ggml_new_tensor_1d")(arena, _F32, 1))
            probe = call("ggml_custom_4d")(arena, _F16, 2, 3, 5, 7, source, 1, compute, -1, self.pointer)
            call("ggml_set_name")(probe, b"probe")
            size = call("ggml_tensor_overhead")() - pinned.OBJECT_BYTES
            matches = library().ls_layout_matches(probe, source, call("ggml_get_data")(probe), size)
            return bool(matches and library().ls_hook_adopt(self.pointer, probe))
        finally:
            call("ggml_free")(arena)

    def prepare(self, threads: int, far_ahead: bool, cancel: ctypes.c_uint64) -> None:
        """For the next pass, which stops early if `cancel` is set."""
        if not self.pointer:
            raise EngineError("The model is closed.")
        library().ls_hook_prepare(
            self.pointer, threads, far_ahead, ctypes.addressof(cancel), overlap.waiting()
        )

    def pad(self, on: bool) -> None:
        """Whether products and attention skip the second of a pass's two tokens."""
        library().ls_hook_pad(self.pointer, on)

    def ran_out_of_memory(self) -> bool:
        """Whether the last pass is void for lack of memory. Takes the rest of its report too."""
        reports = library().ls_hook_reports(self.pointer)
        self.lock_failed |= bool(reports & _FAILED_LOCK)
        self.cancelled, self.failed = bool(reports & _CANCELLED), bool(reports & _FAILED_OTHER)
        self.declined, self.portable = bool(reports & _DECLINED), not reports & (_DECLINED | _NOT_PORTABLE)
        self.foreign = bool(reports & _FOREIGN)
        return bool(reports & _FAILED_MEMORY)

    def token_bytes(self) -> int:
        """Of a token in all the caches of the last pass, or 0 if they cannot be moved."""
        return int(library().ls_token_bytes(self.pointer))

    @contextmanager
    def moving(self, rows: NDArray[np.uint8], start: int, length: int, out: bool) -> Iterator[None]:
        """Meanwhile a pass after `length` tokens only moves `rows`, which are those from `start` on."""
        library().ls_hook_transfer(self.pointer, rows.ctypes.data, start, start + len(rows), length, out)
        try:
            yield
        finally:
            library().ls_hook_transfer(self.pointer, None, 0, 0, 0, False)

    def settle_states(self, rejected: int) -> None:
        """Write the recurrent state that llama.cpp is about to read. With -1: it has replaced the state."""
        library().ls_settle_states(self.pointer, rejected)

    def describe(self) -> dict[str, Any]:
        return {"isa": self.isa, "tensor_types": dict(self.paths)}

    def close(self) -> None:
        if self.pointer:
            library().ls_hook_free(self.pointer)
        self.pointer = None


def read_memory(data: NDArray[np.uint8], streams: int, ahead: int) -> None:
    """Only pulls it through the cache, from several places at once, and prefetching `ahead` bytes."""
    library().ls_read_memory(data.ctypes.data, data.size, streams, ahead)


@cache
def grid_of(type_name: str) -> NDArray[np.int8]:
    """The values of an IQ1, IQ2 or IQ3 type, in the form that grids.h reads."""
    from gguf import quants

    codec = getattr(quants, type_name.upper())
    codec.init_grid()
    grid = codec.grid.reshape(-1)
    if type_name.upper().startswith("IQ1"):  # each weight is offset by plus or minus an eighth
        grid = np.concatenate([8 * grid + 1, 8 * grid - 1])
    return np.ascontiguousarray(grid, np.int8)
