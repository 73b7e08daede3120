"""Drafts with a small model whose tokenizer differs from the target's.

The draft continues the text in its own tokens. Each way in which it may go on is a `_Way`, and adds its
probability to the target's token that its bytes start with. A way costs a further pass only while it is
likely and the target's token may be longer than its bytes.

The draft reads messages in its own chat template, or else the text of the target's prompt. Texts are compared
as bytes. Control tokens cross by name, and end tokens as end tokens. The guess is drawn in the target's ids
with the target's random numbers. `auto` does not trim its vocabulary: the rare words would cost it as much as
the quicker step saves.
"""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from localspec.drafters.base import Conversation, CostlyDrafter, Guess
from localspec.drafters.bridge import Bridge
from localspec.drafters.draft_reader import DraftReader
from localspec.drafters.habits import Habits
from localspec.drafters.trimmed import DraftVocabulary
from localspec.engine import Ranked, likeliest
from localspec.engine.protocol import Logits, Model
from localspec.errors import EngineError
from localspec.sampling.filters import has_penalties
from localspec.sampling.sampler import Sampler

log = logging.getLogger("localspec")

ROWS = 4  # of logits in a pass: after the text, and before each of its last tokens that a longer may replace
_LOOSE = 4  # the draft's last tokens, which later text may still split otherwise
_RANKED, _FAR = 24, 7.0  # the draft's tokens that count at a position: how many, and how far below the best
_LOOKS = 3  # passes beyond the text, for one guess
_WORTH_A_LOOK = 0.2  # the probability that a pass must be expected to move to other tokens
_UNLIKELY = 0.02  # the weight of a token that the target would have joined to its last
_LEAST = 1e-9  # of a chance
_BACKLOG = 24  # a longer one is counted in the target's tokens, to keep a rested drafter free

Path = tuple[int, ...]  # the draft's tokens after the firm ones


class _Row(NamedTuple):
    """The draft's prediction at one position."""

    ranked: Ranked
    logits: Logits

    def chance(self, token: int) -> float:
        best, chance = self.ranked[0]
        return chance * math.exp(self.logits.item(token) - self.logits.item(best))


class _Way(NamedTuple):
    chance: float
    path: Path
    beyond: bytes  # what the path spells after the target's text


class Universal(CostlyDrafter):
    """Follows the request as bytes, and keeps the draft's predictions for as long as they can be of use."""

    name = "universal"
    can_skip = True

    def __init__(
        self,
        model: Model,
        bridge: Bridge,
        habits: Habits,
        step_seconds: float,
        reuse: bool = True,
        vocabulary: DraftVocabulary | None = None,
    ) -> None:
        self.step_seconds = step_seconds
        self._bridge, self._vocabulary, self._room = bridge, vocabulary, model.context_length
        self._reader, self._habits = DraftReader(model, reuse), habits
        self._conversation: Conversation | None = None
        self._firm: list[int] = []  # the draft's tokens, but for the last few
        self._loose = b""  # the text after them
        self._followed = self._offered = 0  # target's tokens in that text; firm ones given to the vocabulary
        self._rows: dict[Path, _Row] = {}
        self._paths: dict[Path, Path] = {}  # for each branch of this round
        self._expected: dict[Path, Ranked] = {}  # in this round, after each two tokens of the target
        self._failed = False

    def introduce(self, conversation: Conversation | None) -> None:
        self._conversation = conversation

    def begin(self, prompt: Sequence[int]) -> None:
        bridge = self._bridge
        self._rows, self._paths, self._loose, self._failed, self._offered = {}, {}, b"", False, 0
        if own := bridge.chat_prompt(self._conversation):
            self._firm, self._followed = own, len(prompt)
        else:
            self._firm = bridge.draft.vocabulary.encode([])  # each model has its own BOS, or none
            self._followed = len(bridge.target.vocabulary.encode([]))
            self._follow(list(prompt))
        self._reader.begin(self._firm)

    def unread(self, tokens: list[int], pending: list[int]) -> int | None:
        if self._failed:
            return None
        if (backlog := len(tokens) - self._followed) > _BACKLOG:
            return self._reader.unread(self._firm, []) + backlog + len(pending)
        self._fit(path := self._path(tokens, pending))
        return max(self._reader.unread(self._firm, list(path)), 1)

    def skip(self, tokens: list[int], keep: int) -> None:
        self._fit(path := self._path(tokens, []))
        self._reader.skip(self._firm, keep - len(path))

    def read(self, tokens: list[int]) -> None:
        try:
            self._score(self._path(tokens, []), 0)
        except EngineError as error:
            self._fail(error)

    def guess(self, tokens: list[int], pending: list[int], sampler: Sampler) -> Guess | None:
        if self._failed:
            return None
        if sampler.certain(pending) and (forced := sampler.forced(pending)) is not None:
            return Guess(forced, 1.0)
        try:
            if not (ranked := self._ranked(tokens, pending, sampler)):
                return None
            guess = self._pick(ranked, pending, sampler)
        except EngineError as error:
            self._fail(error)
            return None
        self._expected[tuple((tokens[-2:] + pending)[-2:])] = ranked
        return self._vocabulary.discount(guess) if self._vocabulary and self._vocabulary.trims else guess

    def observe(self, contexts: Sequence[tuple[int, ...]], logits: Logits) -> None:
        if not self._expected:
            return
        for row, context in enumerate(contexts):
            if expected := self._expected.pop(tuple(context[-2:]), None):
                self._habits.learn(context[-1], expected, likeliest(logits[row : row + 1], _RANKED, _FAR)[0])
        self._expected = {}
        if self._vocabulary:
            self._vocabulary.observe(logits, self._bridge.spelt)

    def _fail(self, error: EngineError) -> None:
        log.warning("The draft model failed, so this reply goes on without it. %s", error)
        self._failed = True

    def _follow(self, tokens: list[int]) -> None:
        """Take in the target's new tokens."""
        bridge = self._bridge
        self._loose += bridge.target.join(tokens[self._followed :])
        self._followed, path = len(tokens), bridge.to_draft(self._loose)
        firm = tuple(path[:-_LOOSE])
        self._firm += firm
        self._loose, self._paths = bridge.draft.join(path[len(firm) :]), {(): tuple(path[len(firm) :])}
        kept, self._expected = self._paths[()], {}
        self._rows = {
            rest: row
            for old, row in self._rows.items()
            if old[: len(firm)] == firm and (rest := old[len(firm) :])[: len(kept)] == kept[: len(rest)]
        }

    def _path(self, tokens: list[int], pending: list[int]) -> Path:
        if len(tokens) > self._followed:
            self._follow(tokens)
        if (branch := tuple(pending)) not in self._paths:
            bridge, parent = self._bridge, self._paths.get(branch[:-1])
            if parent and (word := bridge.word(parent[-1], branch[-1])) is not None:  # spares the tokenizer
                self._paths[branch] = (*parent, word)
            else:
                self._paths[branch] = tuple(bridge.to_draft(self._loose + bridge.target.join(pending)))
        return self._paths[branch]

    def _fit(self, path: Path) -> None:
        """The same text may take the draft more tokens than the target, and more than its context."""
        if self._reader.length(self._firm, list(path)) > self._room:
            self._reader.make_room(self._firm)

    def _ranked(self, tokens: list[int], pending: list[int], sampler: Sampler) -> Ranked:
        """The target's next tokens with their probabilities, likeliest first."""
        bridge, path = self._bridge, self._path(tokens, pending)
        last = bridge.target.pieces[(pending or tokens)[-1]] if path else b""
        ways = self._ways(path, last)
        for _ in range(_LOOKS):
            total = sum(way.chance for way in ways)
            likely = [way for way in ways if way.chance > _WORTH_A_LOOK * total]
            way = max(likely, key=lambda way: way.chance * bridge.unfinished(way.beyond), default=None)
            if not way or way.chance * bridge.unfinished(way.beyond) <= _WORTH_A_LOOK * total:
                break
            if further := self._further(way):
                ways.remove(way)
                ways += further
        chances: dict[int, float] = {}
        for chance, _, beyond in ways:
            if (token := bridge.first(beyond)) is not None:
                chances[token] = chances.get(token, 0.0) + chance
        if sampler.constrained:
            chances = {token: chance for token, chance in chances.items() if sampler.allows(pending, token)}
        return self._habits.corrected((pending or tokens)[-1], chances)

    def _ways(self, path: Path, last: bytes) -> list[_Way]:
        """Every first step past the text: a new token, or a longer one in place of the last few."""
        bridge, ways, reach = self._bridge, [], 1.0
        starts = range(max(len(path) - ROWS + 1, 0 if self._firm else 1), len(path))
        bridging = {at: bridge.bridging(bridge.draft.join(list(path[at:])), last) for at in starts}
        first = next((at for at in starts if bridging[at]), len(path))
        missing = [at for at in range(first, len(path)) if path[:at] not in self._rows]
        if missing:
            if self._vocabulary:
                self._vocabulary.add(token for at in missing for token, _ in bridging[at])
            self._score(path, len(path) - missing[0] + 1)
        for at in range(first, len(path)):
            if row := self._rows.get(path[:at]):
                ways += [_Way(reach * row.chance(t), (*path[:at], t), rest) for t, rest in bridging[at]]
                reach *= max(row.chance(path[at]), _LEAST)
        if reach > _WORTH_A_LOOK * sum(way.chance for way in ways):
            for way in self._further(_Way(reach, path, b"")):
                follows = not last or bridge.follows(last, way.beyond)
                ways.append(way if follows else way._replace(chance=way.chance * _UNLIKELY))
        return [way for way in ways if way.chance > 0]

    def _further(self, way: _Way) -> list[_Way]:
        if way.path not in self._rows:
            self._score(way.path, 1)
        row, pieces = self._rows.get(way.path), self._bridge.draft.pieces
        ranked = row.ranked if row else ()
        return [_Way(way.chance * p, (*way.path, t), way.beyond + pieces[t]) for t, p in ranked]

    def _score(self, path: Path, rows: int) -> None:
        """Read up to the end of `path`, and keep the predictions after its last `rows` positions."""
        reader, vocabulary, pending = self._reader, self._vocabulary, list(path)
        self._fit(path)
        if not max(rows, 1) <= reader.length(self._firm, pending) <= self._room:
            return
        trimmed = False
        if vocabulary and rows:
            vocabulary.add(self._firm[self._offered :] + pending)
            self._offered, trimmed = len(self._firm), vocabulary.start_step()
        logits = reader.score(self._firm, pending, rows).copy()
        if vocabulary and trimmed:
            vocabulary.close_gaps(logits)
        for at, ranked in enumerate(likeliest(logits, _RANKED, _FAR) if rows else ()):
            if ranked:
                self._rows[path[: len(path) - rows + 1 + at]] = _Row(ranked, logits[at])

    def _pick(self, ranked: Ranked, pending: list[int], sampler: Sampler) -> Guess:
        """In the target's ids, so that a draw uses the target's own random numbers."""
        options = self._conversation and self._conversation.options
        if options and (options.logit_bias or has_penalties(options)):
            logits = np.full(len(self._bridge.target.pieces), -np.inf, np.float32)
            logits[[token for token, _ in ranked]] = [math.log(chance) for _, chance in ranked]
            return Guess(*sampler.guess(logits, pending))
        token, share, rivals = sampler.guess_among(ranked, len(pending))
        # A lead in the draw and the draft's own belief are about equally telling. When greedy they are equal.
        chances = dict(ranked)
        first, *others = ((t, math.sqrt(s * chances[t])) for t, s in ((token, share), *rivals))
        return Guess(*first, tuple(sorted(others, key=lambda pair: -pair[1])))
