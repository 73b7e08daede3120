"""The base of the heads that run on our own ggml graphs: loading, timing and the drafter."""

import logging
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from localspec.drafters.base import CostlyDrafter, Guess
from localspec.engine.heads.network import Network
from localspec.engine.heads.stored import Floats
from localspec.engine.heads.taps import FinalTap
from localspec.engine.knobs import Knobs
from localspec.engine.model import LlamaModel
from localspec.engine.protocol import States
from localspec.errors import EngineError, ModelFileError
from localspec.heads.base import LearnedDrafter
from localspec.sampling.sampler import Sampler

log = logging.getLogger("localspec")

_COMMON_KNOBS = ("n_threads", "context_length", "use_mlock")


class HeadDrafter(LearnedDrafter):
    """Drafts from the last verified state. A subclass that needs earlier ones extends `absorb`."""

    depth: int | None = None

    def __init__(self, network: Network) -> None:
        self.name, self.step_seconds = network.method, 0.0
        self._context_length = network.knobs.context_length
        self._state: Floats = np.zeros(network.width, np.float32)
        self._position: int | None = None  # of that state

    @abstractmethod
    def logits(self, tokens: list[int], pending: list[int]) -> Floats:
        """For the token after `pending`. The last state must be that of position `len(tokens) - 2`."""

    @abstractmethod
    def _missing(self, pending: list[int]) -> int:
        """How many tokens `logits` must read."""

    @abstractmethod
    def _forget_round(self) -> None:
        """Drop what was computed from the last state."""

    def begin(self, prompt: Sequence[int]) -> None:
        self._position, self._failed = None, False
        self._forget_round()

    def absorb(self, start: int, states: States) -> None:
        if len(states):
            self._state, self._position = states[-1], start + len(states) - 1
            self._forget_round()

    def unread(self, tokens: list[int], pending: list[int]) -> int | None:
        if (
            self._failed
            or self._position not in (len(tokens) - 2, len(tokens) - 1)  # the latter before the first token
            or len(tokens) + len(pending) > self._context_length
            or (self.depth is not None and len(pending) >= self.depth)
        ):
            return None
        return max(1, self._missing(pending))

    def read(self, tokens: list[int]) -> None:
        """The last state is all that it needs."""

    def guess(self, tokens: list[int], pending: list[int], sampler: Sampler) -> Guess | None:
        if self.unread(tokens, pending) is not None and self._position == len(tokens) - 2:
            with self._surviving():
                return Guess(*sampler.guess(self.logits(tokens, pending), pending))
        return None


class GgmlHead:
    """A `Head` on our own graphs.

    make: from the network and the number of slots, a drafter for each.
    every_row: whether they need the states of the whole prompt.
    more_knobs: those that apply beyond the common ones.
    """

    def __init__(
        self,
        path: Path,
        method: str,
        target: LlamaModel,
        knobs: Knobs,
        make: Callable[[Network, int], Sequence[HeadDrafter]],
        *,
        every_row: bool = False,
        more_knobs: Sequence[str] = (),
    ) -> None:
        self._used = {*_COMMON_KNOBS, *more_knobs}
        if unused := [name for name in knobs.model_dump(exclude_defaults=True) if name not in self._used]:
            log.warning("The %s head has no use for the draft's %s.", method, " and ".join(unused))
        inherited = {
            "n_threads": knobs.n_threads or target.knobs.n_threads,
            "context_length": knobs.context_length or target.context_length,
        }
        self._network = Network(path, method, target, knobs.model_copy(update=inherited))
        try:
            self._drafters = make(self._network, len(target.cached))
            self.depth = self._drafters[0].depth
            seconds = self._try_out()
            target.tap = FinalTap(target, every_row=every_row)
        except BaseException:
            self.close()
            raise
        for drafter in self._drafters:
            drafter.step_seconds = seconds
        if self._network.executor.hook.lock_failed:
            log.warning("use_mlock could not lock all of %s. Raise the locked-memory limit.", path.name)

    def _try_out(self) -> float:
        """Use every weight, which checks its shape and repacks it. Returns the seconds of one guess."""
        drafter, tokens = self._drafters[0], [0, 0]
        try:
            for depths in (self.depth or 1, 1):
                drafter.begin(tokens)
                drafter.absorb(0, np.ones((1, self._network.width), np.float32))
                started = time.perf_counter()
                for depth in range(depths):
                    drafter.logits(tokens, [0] * depth)
        except EngineError as error:
            raise ModelFileError(f"Cannot use the head {self._network.weights.path}. {error}") from error
        seconds = time.perf_counter() - started
        drafter.begin([])
        return seconds

    def drafter(self, slot: int) -> CostlyDrafter:
        return self._drafters[slot]

    def interrupt(self, on: bool = True) -> None:
        self._network.interrupt(on)

    def describe(self) -> dict[str, Any]:
        network = self._network
        return {
            "path": str(network.weights.path),
            "architecture": network.method,
            "depth": self.depth,
            "settings": network.knobs.model_dump(mode="json", include=self._used),
            "kernels": network.kernel_paths(),
        }

    def close(self) -> None:
        self._network.close()
