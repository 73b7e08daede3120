"""What is kept of a request beyond its slot: a recurrent state's checkpoints, and entries on disk."""

import weakref
from collections.abc import MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from localspec.decode.prompt_entries import BLOCK
from localspec.decode.request import Request
from localspec.errors import CancelledError

if TYPE_CHECKING:
    from localspec.decode.disk_cache import DiskCache
    from localspec.engine.model import LlamaModel

_STATE_EVERY, _STORED_STATE_EVERY = 256, 1024  # tokens between checkpoints, and between those on disk
_OPENING = 64  # the most tokens with which a chat template opens a reply
_TAIL = 8  # of a raw prompt: more text after it may change its last tokens


@dataclass
class _Marks:
    """Where later prompts are likely to part from a request's, as counts of tokens."""

    first: int  # after the first message, which other conversations share; 0 in a raw prompt
    last: int  # after the last: the next turn may show the reply's opening and reasoning in another way
    seen: int = 0  # the slot's length after the last pass


class PromptCache:
    """Decides when to save. A recurrent state exists only between passes, so those end at the marks."""

    def __init__(self, target: "LlamaModel", disk: "DiskCache | None") -> None:
        self._target, self._disk = target, disk
        self._saves_states = bool(target.checkpoints and target.checkpoints.size)
        self._marks: MutableMapping[Request, _Marks] = weakref.WeakKeyDictionary()

    def begin(self, slot: int, request: Request) -> None:
        """Before a request's first pass: its slot gets any longer prefix that is on disk."""
        marks = self._marks[request] = _find_marks(request) if self._saves_states else _Marks(0, 0)
        if self._disk:
            self._disk.restore(slot, request.tokens[:-1])
        marks.seen = len(self._target.cached[slot])
        if self._saves_states and marks.seen:  # so that a cancelled pass loses no more than itself
            self._target.checkpoint(pin=marks.seen == marks.first)

    def pass_end(self, request: Request, done: int) -> int:
        """The furthest that the next pass may read of a prompt of which `done` tokens are cached."""
        if not self._saves_states:
            return len(request.tokens)
        marks, regular = self._marks[request], done - done % _STATE_EVERY + _STATE_EVERY
        return min(at for at in (marks.first, marks.last, regular, len(request.tokens)) if at > done)

    def after_pass(self, slot: int, request: Request) -> None:
        """Call once the pass's logits have been used, because saving may run another."""
        marks, length = self._marks[request], len(self._target.cached[slot])
        before, marks.seen = marks.seen, length
        with suppress(CancelledError):  # whoever cancelled has marked the requests
            if self._saves_states:
                marked = length in (marks.first, marks.last)
                if marked or length // _STATE_EVERY > before // _STATE_EVERY:
                    self._target.checkpoint(pin=length == marks.first)
                if self._disk and (marked or length // _STORED_STATE_EVERY > before // _STORED_STATE_EVERY):
                    self._disk.store(slot)
            elif self._disk and (request.finish_reason or before < request.stats.prompt_tokens <= length):
                self._disk.store(slot)
            elif self._disk and length // BLOCK > before // BLOCK:
                self._disk.store(slot, whole_blocks=True)


def _find_marks(request: Request) -> _Marks:
    tokens = request.tokens
    end_tokens = set(filter(request.vocabulary.is_end, set(tokens)))
    ends = [at + 1 for at, token in enumerate(tokens[:-1]) if token in end_tokens]
    if not ends:
        return _Marks(0, max(len(tokens) - _TAIL, 0))
    return _Marks(ends[0], ends[-1] if len(tokens) - ends[-1] <= _OPENING else len(tokens) - _TAIL)
