"""Makes a model compute only some rows of its output head."""

from localspec.engine.kernels.binding import Hook, library
from localspec.errors import EngineError


class KeptRows:
    """Places for rows of the head. A trimmed pass gives their usual logits, and minus infinity elsewhere.

    A soft cap after the head lifts those gaps to its lower bound. A hook has one `KeptRows` at a time.
    """

    def __init__(self, hook: Hook) -> None:
        self._hook = hook
        self._keep, self._trim = library().ls_head_keep, library().ls_head_trim

    def reserve(self, n_vocab: int, places: int) -> bool:
        """Start empty. False unless the model has already run its head in our kernels."""
        reserved = self._hook.pointer and library().ls_head_reserve(self._hook.pointer, n_vocab, places)
        if self._hook.pointer and self._hook.ran_out_of_memory():
            raise EngineError("Out of memory while trimming the draft's vocabulary.")
        return bool(reserved)

    def keep(self, place: int, token: int) -> None:
        """`place` is the next free one, or one whose token is to be dropped."""
        if not self._hook.pointer or not self._keep(self._hook.pointer, place, token):
            raise EngineError(f"Cannot keep the draft's token {token} at place {place}.")

    def trim(self, on: bool) -> None:
        """Whether the coming passes are trimmed."""
        if self._hook.pointer:
            self._trim(self._hook.pointer, on)
