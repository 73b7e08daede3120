"""The slot scheduler: which slot each request has, and which of its prompt's tokens a pass reads."""

import weakref
from collections.abc import Iterable, MutableMapping, Sequence

from localspec.cache.policy import PromptCache
from localspec.decode.request import Request
from localspec.engine.protocol import Part, Target, common_prefix

SHARED_CHUNK = 48  # tokens of prompt in a pass while other requests are decoding, which wait for it


class SlotScheduler:
    """The target's slots. A request starts with as much of its prompt as any of them has cached."""

    def __init__(
        self, target: Target, slots: int, reuse_prompts: bool, prompt_chunk: int, cache: PromptCache | None
    ) -> None:
        self.slot: MutableMapping[Request, int] = weakref.WeakKeyDictionary()
        self._target, self._reuse_prompts, self._prompt_chunk = target, reuse_prompts, prompt_chunk
        self._cache = cache
        self._by_age = list(range(slots))  # the least recently taken first
        self._fresh: weakref.WeakSet[Request] = weakref.WeakSet()

    def admit(self, requests: Sequence[Request]) -> list[Request]:
        """Give each request a slot, and free those of all others. Returns the requests that had none."""
        for request in [request for request in self.slot if request not in requests]:
            del self.slot[request]
        arrivals = [request for request in requests if request not in self.slot]
        for request in arrivals:
            slot = self.slot[request] = self._choose(request.tokens)
            self._by_age.remove(slot)
            self._by_age.append(slot)
            self._fresh.add(request)
            self._reuse_prefix(request)
        return arrivals

    def schedule(self, requests: Sequence[Request]) -> tuple[dict[int, Request], list[Part]]:
        """One pass's work: the requests that are decoding, by slot, and the next of the oldest prompts."""
        cached, slots = self._target.cached, {self.slot[request]: request for request in requests}
        decoding = {s: r for s, r in slots.items() if r.generated and len(cached[s]) == len(r.tokens) - 1}
        reading, room = [], min(SHARED_CHUNK, self._prompt_chunk) if decoding else self._prompt_chunk
        for slot, request in slots.items():
            if room and slot not in decoding:
                if request in self._fresh:  # others may have read some of its prompt since it was admitted
                    self._fresh.remove(request)
                    self._reuse_prefix(request)
                    if self._cache:
                        self._cache.begin(slot, request.tokens)
                    request.stats.cached_tokens = min(len(cached[slot]), request.stats.prompt_tokens)
                done = len(cached[slot])
                stop = self._cache.pass_end(slot, done + room) if self._cache else done + room
                tokens = request.tokens[done:stop]
                reading.append(Part(slot, tokens, int(done + len(tokens) == len(request.tokens))))
                room -= len(tokens)
        return decoding, reading

    def after_pass(self, requests: Iterable[Request]) -> None:
        """These requests had a part in the pass, and its logits are no longer needed."""
        if self._cache:
            for request in requests:
                self._cache.after_pass(
                    self.slot[request], request.stats.prompt_tokens, bool(request.finish_reason)
                )

    def _choose(self, tokens: list[int]) -> int:
        """A free slot whose text this prompt mostly continues, or else the one that has rested longest."""
        free = [slot for slot in self._by_age if slot not in self.slot.values()]
        kept = {slot: common_prefix(self._target.cached[slot], tokens) for slot in free}
        continued = [slot for slot in free if 2 * kept[slot] > len(self._target.cached[slot])]
        return max(continued, key=kept.__getitem__, default=free[0])

    def _reuse_prefix(self, request: Request) -> None:
        """Share the longest cached prefix. The last token is always read, because its logits are needed."""
        slot, cached, wanted = self.slot[request], self._target.cached, request.tokens[:-1]
        kept = {
            s: common_prefix(cached[s], wanted) if self._reuse_prompts else 0 for s in (slot, *self._by_age)
        }
        source = max(kept, key=kept.__getitem__)
        self._target.share(source, slot, kept[source])
