"""Opens a head's context, taps the target for it, and times a step."""

import time
from collections.abc import Callable
from typing import Any

from localspec.drafters.base import CostlyDrafter
from localspec.drafters.heads.nextn.assistant import AssistantDrafter
from localspec.drafters.heads.nextn.cached import CachedDrafter
from localspec.engine.header import Array, Header
from localspec.engine.knobs import Knobs
from localspec.engine.model import LlamaModel
from localspec.engine.nextn import checks
from localspec.engine.nextn.context import HeadContext
from localspec.engine.nextn.support import ASSISTANT
from localspec.engine.protocol import Part, Tap
from localspec.errors import EngineError, ModelFileError
from localspec.models.vocabulary import first_difference

_TIMINGS = 3


class NextnHead:
    """Implements `Head`. Making one empties the target's first slot. A target takes one head in its life."""

    def __init__(
        self,
        name: str,
        header: Header,
        target: LlamaModel,
        knobs: Knobs,
        tap: Callable[[], Tap],
        heads: int = 1,
    ) -> None:
        _check_tokens(header, target.header)
        self._target = target
        self._context = HeadContext(header, target, knobs, heads)
        self.depth = self._context.heads if heads > 1 else None
        try:
            target.tap = tap()
            seconds = self._time_step()
        except BaseException:
            self.close()
            raise
        kind = AssistantDrafter if header.architecture == ASSISTANT else CachedDrafter
        self._drafters = [
            kind(name, self._context, target, slot, seconds) for slot in range(len(target.cached))
        ]

    def _time_step(self) -> float:
        """The first run of each head repacks its weights."""
        target, context = self._target, self._context
        target.rollback(0)
        states = target.score_parts([Part(0, [0], 1)])[0].states
        assert states is not None
        position = 1 if context.header.architecture == ASSISTANT else 0
        seconds = []
        try:
            states = context.inputs(states)
            for sequence in [*range(context.heads), *[0] * _TIMINGS]:
                started = time.perf_counter()
                context.run(sequence, position, [0], states)
                seconds.append(time.perf_counter() - started)
        except EngineError as error:
            raise ModelFileError(f"Cannot use the head: {error}") from error
        finally:
            target.rollback(0)
        return min(seconds)

    def drafter(self, slot: int) -> CostlyDrafter:
        """Always the same one, since it alone knows what the slot's cache holds."""
        return self._drafters[slot]

    def interrupt(self, on: bool = True) -> None:
        self._context.interrupt(on)

    def describe(self) -> dict[str, Any]:
        context = self._context
        return {
            "path": str(context.path),
            "architecture": context.header.architecture,
            "depth": self.depth,
            "settings": context.knobs.model_dump(mode="json"),
            "kernels": context.kernel_paths(),
        }

    def close(self) -> None:
        self._target.tap = None
        self._context.close()


def _check_tokens(head: Header, target: Header) -> None:
    """A head never splits text, so it needs no tokenizer. One that has tokens must have the target's."""
    ours, theirs = (header.metadata.get("tokenizer.ggml.tokens") for header in (head, target))
    if ours == theirs or not isinstance(ours, Array) or not isinstance(theirs, Array):
        return
    if ours.raw() != theirs.raw() and (difference := first_difference(target, head)):
        checks.mismatched(head, target, f"has another tokenizer ({difference})")
