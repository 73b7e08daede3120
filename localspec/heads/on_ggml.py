"""The base of the heads that run on our own ggml graphs: loading, timing and the drafter."""

import logging
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from localspec.drafters.base import Guess
from localspec.engine import FinalTap, Floats, Knobs, LlamaModel, Network
from localspec.engine.protocol import States
from localspec.errors import EngineError, ModelFileError
from localspec.heads.method import Head, LearnedDrafter
from localspec.sampling.sampler import Sampler

log = logging.getLogger("localspec")

_COMMON_KNOBS = ("n_threads", "context_length", "use_mlock")


Layers = TypeVar("Layers")


class HeadDrafter(LearnedDrafter, Generic[Layers]):
    """A drafter that starts from the last verified state. One that needs earlier ones extends `absorb`.

    layers: the method's network, which all slots share. peers: the drafters of all slots.
    """

    def __init__(self, network: Network, layers: Layers, peers: Sequence[Any]) -> None:
        self._layers, self._peers = layers, peers
        self.depth: int | None = getattr(layers, "depth", None)
        self._nodes: dict[tuple[int, ...], Any] = {}  # what each branch has computed from the last state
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

    def begin(self, prompt: Sequence[int]) -> None:
        self._position, self._failed = None, False
        self._nodes.clear()

    def absorb(self, start: int, states: States) -> None:
        if len(states):
            self._state, self._position = states[-1], start + len(states) - 1
            self._nodes.clear()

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


class GgmlHead(Head):
    """A `Head` on our own graphs.

    every_row: whether its drafters need the states of the whole prompt.
    more_knobs: those that apply beyond the common ones.
    """

    def __init__(
        self,
        method: str,
        layers: Callable[[Network], Layers],
        drafter: type[HeadDrafter[Layers]],
        path: Path,
        target: LlamaModel,
        knobs: Knobs,
        *,
        every_row: bool = False,
        more_knobs: Sequence[str] = (),
    ) -> None:
        used = {*_COMMON_KNOBS, *more_knobs}
        if unused := [name for name in knobs.model_dump(exclude_defaults=True) if name not in used]:
            log.warning("The %s head has no use for the draft's %s.", method, " and ".join(unused))
        unset = {"n_threads": target.knobs.n_threads, "context_length": target.context_length}
        knobs = knobs.model_copy(update={name: getattr(knobs, name) or unset[name] for name in unset})
        super().__init__(network := Network(path, method, target, knobs), method, used)
        try:
            shared, drafters = layers(network), list[HeadDrafter[Layers]]()
            drafters += [drafter(network, shared, drafters) for _ in target.cached]
            self._drafters, self.depth = drafters, drafters[0].depth
            seconds = _try_out(drafters[0], network)
            target.tap = FinalTap(target, every_row=every_row)
        except BaseException:
            self.close()
            raise
        for each in drafters:
            each.step_seconds = seconds
        if network.hook.lock_failed:
            log.warning("use_mlock could not lock all of %s. Raise the locked-memory limit.", path.name)


def _try_out(drafter: HeadDrafter[Any], network: Network) -> float:
    """Use every weight, which checks its shape and repacks it. Returns the seconds of one guess."""
    tokens = [0, 0]
    try:
        for depths in (drafter.depth or 1, 1):
            drafter.begin(tokens)
            drafter.absorb(0, np.ones((1, network.width), np.float32))
            started = time.perf_counter()
            for depth in range(depths):
                drafter.logits(tokens, [0] * depth)
    except EngineError as error:
        raise ModelFileError(f"Cannot use the head {network.path}. {error}") from error
    seconds = time.perf_counter() - started
    drafter.begin([])
    return seconds
