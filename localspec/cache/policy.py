"""When a slot's state is saved and its tokens go to disk."""

from contextlib import suppress
from dataclasses import dataclass

from localspec.cache.checkpoints import checkpoint
from localspec.cache.disk import DiskCache
from localspec.cache.entries import BLOCK
from localspec.engine.protocol import Loaded
from localspec.errors import CancelledError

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
    """A recurrent state exists only between passes, so those end at the marks."""

    def __init__(self, target: Loaded, disk: DiskCache | None) -> None:
        self._target, self._disk = target, disk
        self._saves_states = bool(target.state and target.state.size)
        self._needs_marks = self._saves_states or bool(target.header.count("attention.sliding_window"))
        self._marks: dict[int, _Marks] = {}  # by slot

    def begin(self, slot: int, tokens: list[int]) -> None:
        """Before a request's first pass: its slot gets any longer prefix that is on disk."""
        marks = self._marks[slot] = self._find_marks(tokens) if self._needs_marks else _Marks(0, 0)
        self._target.keep_windows(slot, (marks.first, marks.last))
        if self._disk:
            self._disk.restore(slot, tokens[:-1])
        marks.seen = len(self._target.cached[slot])
        checkpoint(self._target, marks.first)  # so that a cancelled pass loses no more than itself

    def pass_end(self, slot: int, stop: int) -> int:
        """Where a pass should end that could read the slot's prompt up to `stop`."""
        if not self._saves_states:
            return stop
        marks, done = self._marks[slot], len(self._target.cached[slot])
        regular = done - done % _STATE_EVERY + _STATE_EVERY
        return min(at for at in (marks.first, marks.last, regular, stop) if at > done)

    def after_pass(self, slot: int, prompt_tokens: int, finished: bool) -> None:
        """Call once the pass's logits have been used, because saving may run another."""
        marks, length = self._marks[slot], len(self._target.cached[slot])
        before, marks.seen = marks.seen, length
        with suppress(CancelledError):  # whoever cancelled has marked the requests
            if self._saves_states:
                marked = length in (marks.first, marks.last)
                if marked or length // _STATE_EVERY > before // _STATE_EVERY:
                    checkpoint(self._target, marks.first)
                if self._disk and (marked or length // _STORED_STATE_EVERY > before // _STORED_STATE_EVERY):
                    self._disk.store(slot)
            elif self._disk and (finished or before < prompt_tokens <= length):
                self._disk.store(slot)
            elif self._disk and length // BLOCK > before // BLOCK:
                self._disk.store(slot, whole_blocks=True)

    def _find_marks(self, tokens: list[int]) -> _Marks:
        end_tokens = set(filter(self._target.vocabulary.is_end, set(tokens)))
        ends = [at + 1 for at, token in enumerate(tokens[:-1]) if token in end_tokens]
        if not ends:
            return _Marks(0, max(len(tokens) - _TAIL, 0))
        return _Marks(ends[0], ends[-1] if len(tokens) - ends[-1] <= _OPENING else len(tokens) - _TAIL)
