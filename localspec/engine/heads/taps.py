"""Taps, which read hidden states out of a target's pass.

llama.cpp aborts when it is asked for a state that a graph lacks, so check the target's architecture first.
"""

from collections.abc import Sequence

import numpy as np

from localspec.engine.kernels import binding
from localspec.engine.llama.model import LlamaModel
from localspec.engine.llama.passes import floats_at
from localspec.engine.native import lib
from localspec.engine.protocol import States
from localspec.errors import IncompatibleError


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
        return np.concatenate([floats_at(pointer, tokens, self._width) for pointer in pointers], axis=1)


class NextnTap:
    """Implements `Tap`: the state that an architecture hands to its MTP layers."""

    def __init__(self, model: LlamaModel, *, every_row: bool) -> None:
        self.every_row, self.outputs_only = every_row, not every_row
        self._context, self._width = model.context, lib.llama_model_n_embd_out(model.handle)
        lib.llama_set_embeddings_nextn(self._context, True, self.outputs_only)

    def read(self, tokens: int, outputs: int) -> States:
        rows = outputs if self.outputs_only else tokens
        return floats_at(lib.llama_get_embeddings_nextn(self._context), rows, self._width).copy()


class FinalTap:
    """Implements `Tap`: the last hidden state, after the final norm, which is the output matrix's input.

    Making one runs a pass and empties the model's first slot.
    """

    outputs_only = True

    def __init__(self, model: LlamaModel, *, every_row: bool) -> None:
        self.every_row = every_row
        self.width: int = lib.llama_model_n_embd(model.handle)
        self._model = model
        model.rollback(0)
        model.score([0], 1)
        model.rollback(0)
        if model.knobs.gpu_layers or not self._address(1):
            raise IncompatibleError(
                f"{model.path.name} cannot supply hidden states here, so it cannot use a learned drafter. "
                "They need our kernels on the CPU. Use another method."
            )

    def read(self, tokens: int, outputs: int) -> States:
        return floats_at(self._address(outputs), outputs, self.width).copy()

    def _address(self, rows: int) -> int | None:
        hook = self._model.hook
        return binding.library().ls_final_states(hook.pointer, rows, self.width) if hook else None
