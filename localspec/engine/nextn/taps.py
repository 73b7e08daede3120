"""Hidden states that llama.cpp copies out of a target's graph. Check the target with `support` first."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from localspec.engine.model import LlamaModel
from localspec.engine.native import lib
from localspec.engine.protocol import States
from localspec.errors import EngineError


def rows_at(pointer: Any, rows: int, width: int) -> States:
    """A view of one of llama.cpp's output buffers, valid until the context's next call."""
    if not rows:
        return np.empty((0, width), np.float32)
    if not pointer:
        raise EngineError("llama.cpp gave no hidden states.")
    floats = (ctypes.c_float * (rows * width)).from_address(ctypes.addressof(pointer.contents))
    return np.frombuffer(memoryview(floats), np.float32).reshape(rows, width)


class LayerTap:
    """Implements `Tap`: the inputs of some layers, side by side. The layer count means the last's output."""

    every_row = True
    outputs_only = False

    def __init__(self, model: LlamaModel, layers: Sequence[int]) -> None:
        self._context, self._layers = model.context, layers
        self._width, self._end = lib.llama_model_n_embd(model.handle), lib.llama_model_n_layer(model.handle)
        for layer in layers:
            if layer == self._end:
                lib.llama_set_embeddings_nextn(self._context, True, False)
            else:
                lib.llama_set_embeddings_layer_inp(self._context, layer, True)

    def read(self, tokens: int, outputs: int) -> States:
        pointers = (
            lib.llama_get_embeddings_nextn(self._context)
            if layer == self._end
            else lib.llama_get_embeddings_layer_inp(self._context, layer)
            for layer in self._layers
        )
        return np.concatenate([rows_at(pointer, tokens, self._width) for pointer in pointers], axis=1)


class NextnTap:
    """Implements `Tap`: the state that an architecture hands to its MTP layers."""

    def __init__(self, model: LlamaModel, *, every_row: bool) -> None:
        self.every_row, self.outputs_only = every_row, not every_row
        self._context, self._width = model.context, lib.llama_model_n_embd_out(model.handle)
        lib.llama_set_embeddings_nextn(self._context, True, self.outputs_only)

    def read(self, tokens: int, outputs: int) -> States:
        rows = outputs if self.outputs_only else tokens
        return rows_at(lib.llama_get_embeddings_nextn(self._context), rows, self._width).copy()
