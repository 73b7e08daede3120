"""The state of a hybrid or recurrent model, as bytes that can be saved and put back."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from localspec.engine.kernels.binding import Hook
from localspec.engine.native import captured_errors, lib
from localspec.engine.protocol import Bytes

_RECURRENT_ONLY = lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


def keeps_state(model: Any) -> bool:
    """Whether a llama_model is hybrid or recurrent."""
    return bool(lib.llama_model_is_recurrent(model) or lib.llama_model_is_hybrid(model))


class RecurrentState:
    """Implements `SavedStates` for a context's one sequence."""

    def __init__(self, context: Any, hook: Hook | None) -> None:
        self.rejected = 0  # of the last pass's tokens
        self.saved: dict[int, Bytes] = {}
        self.size = 0
        self._context, self._settle = context, hook.settle_states if hook else lambda _: None

    def measure(self, add_token: Callable[[], object]) -> None:
        """Call with a token cached. A state that grows with the next one cannot be saved.

        It holds the cells of a sliding window too, which would come back in places unknown to the kernels.
        """
        before = lib.llama_state_seq_get_size_ext(self._context, 0, _RECURRENT_ONLY)
        add_token()
        self.size = before * (before == lib.llama_state_seq_get_size_ext(self._context, 0, _RECURRENT_ONLY))

    def read(self) -> Bytes | None:
        self._settle(self.rejected)
        state = np.empty(self.size, np.uint8)
        return state if self._call(lib.llama_state_seq_get_data_ext, state) else None

    def write(self, state: Bytes) -> bool:
        """Replace the context's state. After a failure it has none."""
        self.replaced()
        return self._call(lib.llama_state_seq_set_data_ext, state)

    def replaced(self) -> None:
        self.rejected = 0
        self._settle(-1)

    def go_back(self, length: int) -> int:
        """Load the latest saved state of at most `length` tokens, and return its length, or 0."""
        found = max((at for at in self.saved if at <= length), default=0)
        return found if found and self.write(self.saved[found]) else 0

    def forget_after(self, length: int) -> None:
        self.saved = {at: state for at, state in self.saved.items() if at <= length}

    def _call(self, function: Any, state: Bytes) -> bool:
        with captured_errors():
            data = state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
            return bool(function(self._context, data, len(state), 0, _RECURRENT_ONLY))
