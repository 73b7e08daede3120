"""Gives each request a slot of the target, with as much of its prompt as any slot has cached."""

import weakref
from collections.abc import MutableMapping, Sequence

from localspec.decode.request import Request
from localspec.engine.protocol import Target, common_prefix


class Seating:
    def __init__(self, target: Target, slots: int, reuse_prompts: bool) -> None:
        self.slot: MutableMapping[Request, int] = weakref.WeakKeyDictionary()
        self._target, self._reuse_prompts = target, reuse_prompts
        self._by_age = list(range(slots))  # the least recently taken first
        self._fresh: weakref.WeakSet[Request] = weakref.WeakSet()

    def seat(self, requests: Sequence[Request]) -> list[Request]:
        """Free the slots of all other requests. Returns those that had none before."""
        for request in [request for request in self.slot if request not in requests]:
            del self.slot[request]
        arrivals = [request for request in requests if request not in self.slot]
        for request in arrivals:
            slot = self.slot[request] = self._choose(request.tokens)
            self._by_age.remove(slot)
            self._by_age.append(slot)
            self._fresh.add(request)
            self._start(request)
        return arrivals

    def reuse(self, request: Request) -> int:
        """How many of the request's tokens are cached. Others may have read some since it was seated."""
        if request in self._fresh:
            self._fresh.remove(request)
            self._start(request)
        return len(self._target.cached[self.slot[request]])

    def _choose(self, tokens: list[int]) -> int:
        """A free slot whose text this prompt mostly continues, or else the one that has rested longest."""
        free = [slot for slot in self._by_age if slot not in self.slot.values()]
        kept = {slot: common_prefix(self._target.cached[slot], tokens) for slot in free}
        continued = [slot for slot in free if 2 * kept[slot] > len(self._target.cached[slot])]
        return max(continued, key=kept.__getitem__, default=free[0])

    def _start(self, request: Request) -> None:
        """The last token is always read, because its logits are needed."""
        slot, cached, wanted = self.slot[request], self._target.cached, request.tokens[:-1]
        kept = {
            s: common_prefix(cached[s], wanted) if self._reuse_prompts else 0 for s in (slot, *self._by_age)
        }
        source = max(kept, key=kept.__getitem__)
        self._target.share(source, slot, kept[source])
        request.stats.cached_tokens = min(len(cached[slot]), request.stats.prompt_tokens)
