"""Gemma 4's MTP head. It reads the target's cache, writes to none, and drafts every token at one position."""

from localspec.drafters.heads.nextn.drafter import FeedbackDrafter, Path
from localspec.engine.protocol import Logits, States


class AssistantDrafter(FeedbackDrafter):
    def read(self, tokens: list[int]) -> None:
        """The target has read them for it."""

    def _most_states(self) -> int:
        return 1

    def _cost(self, tokens: list[int], path: Path) -> int | None:
        if not len(self._target.cached[self._slot]) == len(tokens) - 1 == self._positions[-1] + 1:
            return None
        return 1 + sum(path[:depth] not in self._after for depth in range(len(path)))

    def _step(self, tokens: list[int], path: Path) -> tuple[Logits, States] | None:
        token, state = (path[-1], self._after[path[:-1]]) if path else (tokens[-1], self._states[-1])
        return self._context.run(self._slot, len(tokens) - 1, [token], state[None])
