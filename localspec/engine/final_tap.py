"""Reads the target's last hidden state, after the final norm: the input of its output head."""

import ctypes

import numpy as np

from localspec.engine.kernels import binding
from localspec.engine.model import LlamaModel
from localspec.engine.native import lib
from localspec.engine.protocol import States
from localspec.errors import EngineError, IncompatibleError


class FinalTap:
    """Implements `Tap`. Making one runs a pass and empties the model's first slot."""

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
        if not outputs:
            return np.empty((0, self.width), np.float32)
        if not (address := self._address(outputs)):
            raise EngineError(f"{self._model.path.name} gave no hidden states.")
        floats = (ctypes.c_float * (outputs * self.width)).from_address(address)
        return np.array(memoryview(floats), np.float32).reshape(outputs, self.width)

    def _address(self, rows: int) -> int | None:
        hook = self._model.hook
        return binding.library().ls_final_states(hook.pointer, rows, self.width) if hook else None
