"""What can be promised of a target's logits. Any pass may meet an operation that the self-test did not."""

import logging

from localspec.decode.result import Promise
from localspec.engine import DECLINED, NUMERICS, why_not_exact
from localspec.engine.protocol import Loaded
from localspec.errors import IncompatibleError

log = logging.getLogger("localspec")


class Promises:
    """Those of one model, which it self-tests. `required`: True makes losing exactness an error,
    and None a notice. With False the user has given it up on a GPU, and needs none there.
    """

    def __init__(self, model: Loaded, name: str, required: bool | None) -> None:
        self._model, self._name, self._required = model, name, required
        self._reason = why_not_exact(model)
        self._told = required is False and bool(model.knobs.gpu_layers)
        self.checked()

    def now(self) -> Promise:
        exact = not self._reason and (self._model.one_shape or not self._model.declined)
        return Promise(exact, NUMERICS, exact and self._model.portable)

    def checked(self) -> Promise:
        """`now`, with the error or the one notice for a model that is not exact."""
        promise = self.now()
        if not promise.exact:
            reason = self._reason or DECLINED
            message = f"Exact output cannot be promised for {self._name}, because {reason}."
            if self._required:
                raise IncompatibleError(f"{message} Turn exact off to run it anyway.")
            if not self._told:
                log.warning("%s", message)
            self._told = True
        return promise
