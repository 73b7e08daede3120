"""Saved copies of a recurrent state, to which a hybrid or recurrent model can go back."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.engine.native import captured_errors, lib

MOST_STATES, MOST_BYTES = 16, 512 << 20  # but the newest state is kept whatever its size
_RECURRENT_ONLY = lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY

State = NDArray[np.uint8]  # as llama.cpp writes it, with its position


def keeps_state(model: Any) -> bool:
    """Whether a llama_model is hybrid or recurrent."""
    return bool(lib.llama_model_is_recurrent(model) or lib.llama_model_is_hybrid(model))


def room_for(state_bytes: int) -> int:
    """How many states of this size are kept."""
    return max(1, min(MOST_STATES, MOST_BYTES // max(state_bytes, 1)))


class Checkpoints:
    """The states of a context's one sequence after some of its tokens, by the count of those.

    Attention cells stay where they are in the cache, so a state is good only while its tokens are there.
    """

    def __init__(self, context: Any) -> None:
        self.states: dict[int, State] = {}
        self.size = 0  # of a state, once `measure` has found that they can be kept
        self._context = context
        self._pinned = 0

    def measure(self, add_token: Callable[[], object]) -> None:
        """Call with a token cached. No states are kept if they grow with the next.

        Those hold the cells of a sliding window too, which would come back in places unknown to the kernels.
        """
        before = lib.llama_state_seq_get_size_ext(self._context, 0, _RECURRENT_ONLY)
        add_token()
        self.size = before * (before == lib.llama_state_seq_get_size_ext(self._context, 0, _RECURRENT_ONLY))

    def save(self, length: int, *, pin: bool = False) -> None:
        """Keep the state, which is that after `length` tokens. A pinned one is the last to give way."""
        if not (self.size and length):
            return
        self._pinned = length if pin else self._pinned
        if length not in self.states:
            self._thin(length, room_for(self.size) - 1)
            state = np.empty(self.size, np.uint8)
            if lib.llama_state_seq_get_data_ext(
                self._context, _pointer(state), len(state), 0, _RECURRENT_ONLY
            ):
                self.states[length] = state

    def load(self, state: State) -> bool:
        """Replace the context's state. After a failure it has none."""
        with captured_errors():
            data = _pointer(state)
            return bool(lib.llama_state_seq_set_data_ext(self._context, data, len(state), 0, _RECURRENT_ONLY))

    def go_back(self, length: int) -> int:
        """Load the latest state of at most `length` tokens, and return its length, or 0."""
        found = max((at for at in self.states if at <= length), default=0)
        return found if found and self.load(self.states[found]) else 0

    def forget_after(self, length: int) -> None:
        self.states = {at: state for at, state in self.states.items() if at <= length}
        self._pinned *= self._pinned <= length

    def _thin(self, end: int, room: int) -> None:
        """Gaps may grow with the distance from the end, since most prompts part from the cache near there."""
        while len(self.states) > room:
            places = [0, *sorted(self.states), end]
            losses = [
                (at == self._pinned, (after - before) / (end - before), at)
                for before, at, after in zip(places, places[1:], places[2:], strict=False)
            ]
            del self.states[min(losses)[2]]


def _pointer(state: State) -> Any:
    return state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
