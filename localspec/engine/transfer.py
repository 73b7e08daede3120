"""Moves a slot's cached tokens out of llama.cpp and back, in order of position and with their exact bits.

llama.cpp's own saved states list cells in the order of the cache, and the kernels would not learn their
positions. So tokens come back through passes that compute nothing, and leave through one such pass.
Such a pass spoils a recurrent state, so a hybrid's state is put back after it.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from localspec.engine.checkpoints import State
from localspec.engine.kernels.binding import library
from localspec.engine.model import LlamaModel
from localspec.engine.native import lib
from localspec.errors import EngineError

Rows = NDArray[np.uint8]  # [tokens, token_bytes]: the keys and values of every layer


def token_bytes(model: LlamaModel) -> int:
    """The size of a cached token, or 0 if they cannot be moved. A recurrent state is no part of it."""
    return model.hook.token_bytes if model.hook else 0


def is_movable(model: LlamaModel) -> bool:
    """Whether rows and a state together are all that the model keeps of its tokens."""
    if model.checkpoints and not model.checkpoints.size:
        return False
    return bool(token_bytes(model) or lib.llama_model_is_recurrent(model.handle))


def export_state(model: LlamaModel) -> State | None:
    """The recurrent state after the cached tokens, if the model has one. Do not change it."""
    model.checkpoint()
    return model.checkpoints.states.get(len(model.tokens)) if model.checkpoints else None


def export_rows(model: LlamaModel, slot: int, start: int, stop: int) -> Rows:
    """Those of the slot's tokens from `start` to `stop`. The slot needs room for one more."""
    length = len(model.cached[slot])
    rows = np.empty((stop - start, token_bytes(model)), np.uint8)
    if not (0 <= start < stop <= length and rows.size):
        raise EngineError(f"Cannot copy tokens {start} to {stop} out of the cache of {model.path.name}.")
    model.checkpoint()
    _move(model, slot, [0], rows, start, out=True)
    model.rollback(length, slot)
    return rows


def import_rows(model: LlamaModel, slot: int, tokens: Sequence[int], rows: Rows) -> None:
    """Append tokens to a slot, with the rows that they had after the same tokens.

    A hybrid then needs `adopt_state`, or a rollback to where it was.
    """
    if rows.shape != (len(tokens), token_bytes(model)) or not rows.size:
        raise EngineError(f"These rows do not fit the cache of {model.path.name}.")
    start, step, rows = len(model.cached[slot]), model.knobs.n_ubatch, np.ascontiguousarray(rows)
    for done in range(0, len(tokens), step):
        _move(model, slot, tokens[done : done + step], rows, start, out=False)


def _move(model: LlamaModel, slot: int, tokens: Sequence[int], rows: Rows, start: int, *, out: bool) -> None:
    assert model.hook
    transfer, hook = library().ls_hook_transfer, model.hook.pointer
    transfer(hook, rows.ctypes.data, start, start + len(rows), len(model.cached[slot]), out)
    try:
        model.append_unscored(slot, tokens)
    finally:
        transfer(hook, None, 0, 0, 0, False)
