"""Makes a model compute only some rows of its output matrix."""

from collections.abc import Sequence

from localspec.engine.kernels.binding import Hook, library
from localspec.errors import EngineError, IncompatibleError


class KeptRows:
    """The rows of `tokens`, and places for `room` more. A hook has one `KeptRows` at a time.

    A trimmed pass gives their usual logits, and minus infinity elsewhere, which a soft cap lifts.
    """

    def __init__(self, hook: Hook | None, name: str, n_vocab: int, tokens: Sequence[int], room: int) -> None:
        if not (hook and hook.pointer):
            raise IncompatibleError(
                f"{name} cannot be trimmed, because the kernels are off or it is on a GPU."
            )
        self._hook = hook
        reserved = library().ls_kept_reserve(hook.pointer, n_vocab, len(tokens) + room)
        if hook.ran_out_of_memory():
            raise EngineError("Out of memory while trimming the draft's vocabulary.")
        if not reserved:
            raise IncompatibleError(
                f"{name} cannot be trimmed, because our kernels do not compute its logits."
            )
        for place, token in enumerate(tokens):
            self.keep(place, token)

    def keep(self, place: int, token: int) -> None:
        """`place` is the next free one, or one whose token is to be dropped."""
        if not self._hook.pointer or not library().ls_kept_add(self._hook.pointer, place, token):
            raise EngineError(f"Cannot keep the draft's token {token} at place {place}.")

    def trim(self, on: bool) -> None:
        """Whether the coming passes are trimmed."""
        if self._hook.pointer:
            library().ls_kept_use(self._hook.pointer, on)
