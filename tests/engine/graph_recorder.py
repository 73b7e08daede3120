"""Records the graphs, weights and inputs that llama.cpp gives the kernels, for native/replay.c."""

import ctypes
import struct
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_size_t, c_void_p

import gguf
import pytest

from localspec.engine import ggml, pinned
from localspec.engine.kernels import binding
from localspec.engine.llama.passes import Passes
from localspec.engine.native import lib

TYPE, BUFFER, BYTES, TENSOR, PASS = range(5)
WEIGHTS, COMPUTE = 1, 2  # uses of a buffer; the rest are caches, which start as zeros


class Tensor(ctypes.Structure):
    _fields_ = (*pinned.Node._fields_, ("name", ctypes.c_char * 64), ("extra", c_void_p * 2))


def _call(name, result, pointer):
    return ctypes.CFUNCTYPE(result, c_void_p)(ggml.address(ggml.function(name)))(pointer)


class Recorder:
    """`data` is the recording. Tensors keep their offsets, so a replay shares memory just as ggml planned."""

    def __init__(self):
        self.data = bytearray()
        self._tensors, self._buffers, self._types = {None: 0}, {}, set()
        self._lasting, self._seen, self._nodes, self._logits = set(), set(), [], 0

    def offer(self, pointer):
        self._nodes.append(self._tensor(pointer))
        if Tensor.from_address(pointer).name == b"result_output":
            self._logits = self._nodes[-1]

    def end_pass(self):
        self._add(PASS, self._logits, len(self._nodes), struct.pack(f"<{len(self._nodes)}I", *self._nodes))
        self._seen, self._nodes = set(), []

    def _add(self, kind, number, more, data=b""):
        self.data += struct.pack("<4Q", kind, number, more, len(data)) + data

    def _tensor(self, pointer):
        number = self._tensors.setdefault(pointer, len(self._tensors))
        if not pointer or pointer in self._seen or pointer in self._lasting:
            return number
        self._seen.add(pointer)
        t = Tensor.from_buffer_copy(Tensor.from_address(pointer))
        self._type(t.type)
        if t.buffer:
            buffer, base, usage = self._buffer(t.buffer)
            if not t.op and not t.view_src and usage in (WEIGHTS, COMPUTE):
                size = _call("ggml_nbytes", c_size_t, pointer)
                self._add(BYTES, buffer, t.data - base, ctypes.string_at(t.data, size))
            if not t.op and usage != COMPUTE:
                self._lasting.add(pointer)
            t.buffer, t.data = buffer, (t.data or base) - base
        t.src[:] = [self._tensor(source) for source in t.src]
        t.view_src = self._tensor(t.view_src)
        self._add(TENSOR, number, 0, bytes(t) + _call("ggml_op_desc", c_char_p, pointer) + b"\0")
        return number

    def _buffer(self, pointer):
        base = _call("ggml_backend_buffer_get_base", c_void_p, pointer)
        size = _call("ggml_backend_buffer_get_size", c_size_t, pointer)
        usage = _call("ggml_backend_buffer_get_usage", c_int, pointer)
        if (base, size) not in self._buffers:
            self._buffers[base, size] = len(self._buffers) + 1
            self._add(BUFFER, len(self._buffers), size, bytes([usage]))
        return self._buffers[base, size], base, usage

    def _type(self, number):
        if number not in self._types:
            self._types.add(number)
            kind = gguf.GGMLQuantizationType(number)
            block, size = gguf.GGML_QUANT_SIZES[kind]
            grid = binding.grid_of(kind.name).tobytes() if binding.library().ls_expands(number) else b""
            self._add(TYPE, number, block << 32 | size, grid)


@contextmanager
def recording():
    """Yields the `Recorder` of the one model that is loaded, run and closed inside the block."""
    recorder, run = Recorder(), Passes.run
    offer = ctypes.cast(binding.library().ls_offer, lib.ggml_backend_sched_eval_callback)

    @lib.ggml_backend_sched_eval_callback
    def recorded_offer(node, ask, hook):
        recorder.offer(node)
        return offer(node, ask, hook)

    def recorded_run(*arguments, **options):
        run(*arguments, **options)
        recorder.end_pass()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLAMA_GRAPH_REUSE_DISABLE", "1")  # a reused graph comes back rewritten
        patch.setattr(binding.library(), "ls_offer", recorded_offer)
        patch.setattr(Passes, "run", recorded_run)
        yield recorder
