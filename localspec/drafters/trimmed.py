"""The tokens that a draft model may guess: only their rows of its output matrix are computed.

Special tokens are always kept. Those of the prompt and the reply, and the target's best, are added as they
appear, and the longest unused makes way. When too much of the target's probability falls outside them, a
file's tokens are first joined by those of `auto`, and after that the whole matrix is used. Confidence is
lowered by that missing mass, since a softmax over the kept rows overstates it. If a grammar allows no kept
token, the step is done again with the whole matrix.
"""

import logging
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from localspec.drafters.base import Guess
from localspec.drafters.vocabulary_file import TokenTable
from localspec.engine import likeliest
from localspec.engine.protocol import Loaded, Logits
from localspec.errors import IncompatibleError, ModelFileError
from localspec.gguf_header import Header, Tensor

if TYPE_CHECKING:
    from localspec.engine import HeadContext

log = logging.getLogger("localspec")

# Chosen on the replies of SmolLM2 1.7B to the built-in prompts, with 135M as the draft.
_AUTO_SHARE = 1 / 8  # of the ids, the lowest: tokenizers learn frequent tokens first
_ROOM_SHARE, _LEAST_ROOM = 1 / 24, 256  # for tokens that are added while running
_AUTO_LEAST_TOKENS, _AUTO_LEAST_SAVING = 16_000, 0.1  # of the bytes that a step reads
_RANKED, _RANKED_ROWS = 8, 8  # the target's best tokens to add, from the first rows of a pass
_FIRST_MISSING, _FIRST_MEMORY, _MEMORY = 0.02, 24, 48  # passes in a running mean: at first, and at most
_MISSING_PER_SAVING, _LEAST_LIMIT = 1 / 3, 0.05  # missing 1% of the mass costs about as much as 3% of a step
_HEAD_LEAST_SHARE, _HEAD_FIXED, _HEAD_ROOM = 0.04, 16_384, 4096


class DraftVocabulary:
    """Fixed tokens, and up to `room` others that were seen lately. The drafters of all slots share it.

    When more than `limit` of the target's probability first falls outside it, the `common` tokens are added,
    with room of their own. While that is not enough, the whole matrix is the better deal.
    """

    def __init__(
        self,
        draft: "Loaded | HeadContext",
        fixed: Sequence[int],
        room: int,
        limit: float,
        source: str,
        common: Iterable[int] = (),
    ) -> None:
        self.missing, self._memory = _FIRST_MISSING, _FIRST_MEMORY
        self._doubt = 0.5  # the running mean of 1 - confidence
        self._size, self._limit, self._source = draft.n_vocab, limit, source
        self.fixed, self._room = frozenset(fixed), room
        self._common = [token for token in common if token not in self.fixed]
        self._rows = draft.keep_rows(fixed, room + len(self._common))
        self._added: OrderedDict[int, int] = OrderedDict()  # token: place, the longest unused first
        self._ceiling = np.full(self._size, -np.inf, np.float32)
        self._ceiling[list(fixed)] = np.inf
        self._gap = self._size - 1 - int(self._ceiling[::-1].argmin())  # a rare token, mostly left out
        self._guesses = self._trimmed_guesses = 0

    def __contains__(self, token: int) -> bool:
        return token in self.fixed or token in self._added

    def add(self, tokens: Iterable[int]) -> None:
        fixed, added = self.fixed, self._added
        for token in tokens:
            if token in added:
                added.move_to_end(token)
            elif token not in fixed and token < self._size:
                place = len(fixed) + len(added)
                if len(added) == self._room:
                    dropped, place = added.popitem(last=False)
                    self._ceiling[dropped] = -np.inf
                self._rows.keep(place, token)
                added[token], self._ceiling[token] = place, np.inf

    def observe(self, logits: Logits, spelt: Callable[[int], Sequence[int]] = lambda token: (token,)) -> None:
        """Add what the target ranks highly: it tends to come up later. Only the first row is surely real.

        `spelt` gives a token of the target in the draft's tokens.
        """
        for index, ranked in enumerate(likeliest(logits[:_RANKED_ROWS], _RANKED, math.inf)):
            if index == 0 and ranked:
                outside = sum(chance for token, chance in ranked if not all(t in self for t in spelt(token)))
                self.missing += (outside - self.missing) / self._memory
                self._memory = min(self._memory + 1, _MEMORY)
            self.add(part for token, _ in ranked for part in spelt(token))
        if self._common and self.missing > self._limit:
            self._room += len(self._common)
            self.add(reversed(self._common))
            self.missing, self._memory, self._common = _FIRST_MISSING, _FIRST_MEMORY, []

    @property
    def trims(self) -> bool:
        """Whether it misses little enough to be used."""
        return self.missing <= self._limit

    def start_step(self, whole: bool = False) -> bool:
        """Whether the draft's next pass is trimmed."""
        trimmed = not whole and self.trims
        self._rows.trim(trimmed)
        self._guesses += 1
        self._trimmed_guesses += trimmed
        return trimmed

    @contextmanager
    def step(self) -> Iterator[bool]:
        """As `start_step`, for a head that shares the target's matrix, which must then be whole again."""
        try:
            yield self.start_step()
        finally:
            self._rows.trim(False)

    def close_gaps(self, logits: Logits) -> None:
        """Restore minus infinity in a trimmed pass's gaps, which a soft cap after the matrix lifts."""
        if logits.item(self._gap) != -math.inf:
            np.minimum(logits, self._ceiling, out=logits)

    def discount(self, guess: Guess) -> Guess:
        """A softmax over kept rows lacks the missing mass, which is largest when the draft is unsure."""
        self._doubt += (1 - guess.confidence - self._doubt) / _MEMORY
        kept = max(1 - self.missing * (1 - guess.confidence) / (self._doubt or 1), 0.1)
        others = tuple((token, confidence * kept) for token, confidence in guess.others)
        return Guess(guess.token, guess.confidence * kept, others)

    def describe(self) -> dict[str, Any]:
        return {
            "source": self._source,
            "whole": self._size,
            "fixed": len(self.fixed),
            "added": len(self._added),
            "most_added": self._room,
            "missing_mass": round(self.missing, 4),
            "steps": self._guesses,
            "trimmed_steps": self._trimmed_guesses,
        }


def open_draft_vocabulary(
    choice: Path | Literal["auto", "none"], draft: Loaded, target: Loaded
) -> DraftVocabulary | None:
    """None for the whole matrix. "auto" trims only where it can and where the matrix is worth it."""
    if choice == "none" or (choice == "auto" and (draft.n_vocab < _AUTO_LEAST_TOKENS or draft.declined)):
        return None
    table = TokenTable(draft.header)
    shared = min(draft.n_vocab, target.n_vocab)
    common = range(int(table.size * _AUTO_SHARE) if draft.n_vocab >= _AUTO_LEAST_TOKENS else 0)
    chosen = table.read(choice) if isinstance(choice, Path) else common
    fixed = sorted(token for token in {*chosen, *table.special} if token < shared)
    room = max(int(shared * _ROOM_SHARE), _LEAST_ROOM)
    saving = output_matrix(draft.header).n_bytes / draft.bytes_read(0) * (1 - len(fixed) / draft.n_vocab)
    if choice == "auto" and saving < _AUTO_LEAST_SAVING:
        return None
    try:
        limit = max(saving * _MISSING_PER_SAVING, _LEAST_LIMIT)
        return DraftVocabulary(draft, fixed, room, limit, str(choice), common)
    except IncompatibleError as error:
        if choice != "auto":
            log.warning("%s The draft vocabulary %s is not used.", error, choice)
        return None


def open_head_vocabulary(head: "HeadContext", target: Loaded) -> DraftVocabulary | None:
    """For a head whose output matrix costs a real share of the target's pass."""
    names = {tensor.name for tensor in head.header.tensors}
    tied = "token_embd.weight" in names and head.header.architecture != "eagle3"
    matrix = output_matrix(head.header if tied or "output.weight" in names else target.header)
    own = "d2t" in names or any(name.endswith("shared_head_head.weight") for name in names)
    if own or head.n_vocab < _AUTO_LEAST_TOKENS or matrix.n_bytes < _HEAD_LEAST_SHARE * target.bytes_read(0):
        return None
    table = TokenTable(target.header)
    common = range(int(table.size * _AUTO_SHARE))
    fixed = sorted({*common[:_HEAD_FIXED], *table.special})
    with suppress(IncompatibleError):
        return DraftVocabulary(head, fixed, _HEAD_ROOM, _MISSING_PER_SAVING / 2, "auto", common)
    return None


def output_matrix(header: Header) -> Tensor:
    """The output matrix, which may be the embeddings."""
    tensors = {tensor.name: tensor for tensor in header.tensors if len(tensor.shape) == 2}
    if matrix := tensors.get("output.weight") or tensors.get("token_embd.weight"):
        return matrix
    raise ModelFileError(f"{header.shards[0]} has no output matrix, so it is not a draft model.")
