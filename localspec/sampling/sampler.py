"""One request's choice of tokens: a pure function of the logits, the seed and the tokens so far."""

import secrets
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from localspec.config.options import RequestOptions
from localspec.engine import likeliest
from localspec.grammar.cursor import Cursor, Grammar, Place
from localspec.sampling.draw import Ranked, draw, standings, standings_among
from localspec.sampling.filters import (
    NEGLIGIBLE,
    REPEAT_WINDOW,
    Candidates,
    candidates,
    has_penalties,
    penalise,
)
from localspec.sampling.ranking import Floats, Ids, best_id, top_ids

_BAN = -1e9  # finite, for a grammar that allows nothing else
_NEAR = 12.0  # a confidence ignores tokens that are e^12 times less likely than the best

Guessed = tuple[int, float, tuple[tuple[int, float], ...]]  # a token, its confidence, and runners-up


class Sampler:
    """One request's token picker. Only `commit` changes state, so looking ahead uses up no randomness.

    `pending` is always one unverified branch after the committed tokens. Branches may come in any order.
    """

    def __init__(
        self,
        options: RequestOptions,
        prompt: Sequence[int],
        grammar: Grammar | None = None,
        banned: Sequence[int] = (),
    ) -> None:
        self.seed: int = secrets.randbits(32) if options.seed is None else options.seed
        self.runners_up = 0  # how many of them a drafter should name; the planner sets it for trees
        self.prediction: list[int] = []  # the tokens of `options.prediction`, from whoever has the tokenizer
        self.constrained = grammar is not None
        self._options = options
        self._window = REPEAT_WINDOW if options.repeat_last_n is None else options.repeat_last_n
        self._history = array("q", _last(prompt, self._window))
        self._reply_start = len(self._history)
        self._cursor = Cursor(grammar) if grammar else None
        biases = sorted(((options.logit_bias or {}) | dict.fromkeys(banned, _BAN)).items())
        self._biased = np.array([token for token, _ in biases], np.intp)
        self._biases = np.array([bias for _, bias in biases], np.float32)

    def pick(self, logits: Floats, wanted: int | None = None) -> int:
        """The token for the next position: `wanted`, if there is one and the grammar allows it."""
        if wanted is not None and (not self._cursor or self._cursor.ask(lambda place: place.allows(wanted))):
            return wanted
        scores, greedy, ids = self._scores(logits, ()), self._options.temperature == 0, None
        best = best_id(scores)
        if cursor := self._cursor:
            if greedy and cursor.ask(lambda place: place.allows(best)):  # far cheaper than a mask
                return best
            scores, ids = _among(scores, cursor.ask(Place.allowed))
            if len(ids) == 1:
                return ids.item(0)
            best = best_id(scores)
        top = float(scores[best])
        if greedy or top == np.inf:
            return best if ids is None else ids.item(best)
        return draw(self._candidates(scores, top, ids), self._key(0))

    def commit(self, token: int) -> None:
        """Add a token to the reply."""
        self._history.append(token)
        if self._cursor:
            self._cursor.advance(token)

    @property
    def ended(self) -> bool:
        """Whether the grammar is complete and takes nothing more."""
        return self._cursor is not None and self._cursor.place.ended

    def ends(self, pending: Sequence[int]) -> bool:
        """What `ended` would be after committing `pending`."""
        place = self._ahead(pending)
        return place is not None and place.ended

    def allows(self, pending: Sequence[int], token: int) -> bool:
        """Whether the grammar allows `pending` and then `token`."""
        place = self._ahead(pending)
        return place.allows(token) if place else not self.constrained

    def forced(self, pending: Sequence[int]) -> int | None:
        """The first token of the text that the grammar forces after `pending`, if it forces any."""
        place = self._ahead(pending)
        return place.likely if place else None

    def certain(self, pending: Sequence[int]) -> bool:
        """Whether the grammar allows no token but the `forced` one."""
        place = self._ahead(pending)
        return place is not None and place.only is not None

    def guess(self, logits: Floats, pending: Sequence[int]) -> Guessed:
        """What `pick` would return after committing `pending`, and the chance that a similar model agrees.

        The chance is the model's own probability of the tokens that the options allow, times the
        winner's lead among them. When greedy, that is the softmax probability of the token.
        """
        scores, ids = self._scores(logits, pending), None
        options, count = self._options, self.runners_up + 1
        best = best_id(scores)
        plain = options.temperature == 0 and not self._cursor
        if plain and (ranked := likeliest(scores[None], count, _NEAR, of_all=True)[0]):
            return *ranked[0], tuple(ranked[1:])
        if place := self._ahead(pending):
            if place.only is not None:
                return place.only, 1.0, ()
            scores, ids = _among(scores, place.allowed())
            best = int(scores.argmax())
        top = float(scores[best])
        token = best if ids is None else ids.item(best)
        if abs(top) == np.inf:  # minus infinity: the grammar wants a token that this model lacks
            return token, float(top > 0), ()
        near = np.flatnonzero(scores >= np.float32(top - _NEAR))
        chances = np.exp(scores[near] - np.float32(top))
        total = float(chances.sum())
        ranked, kept = [(token, 1 / total)], 1
        if options.temperature > 0:
            allowed = self._candidates(scores, top, ids)
            kept = int(np.count_nonzero(allowed.weights > NEGLIGIBLE))
            mass = float(np.partition(chances, -kept)[-kept:].sum()) / total if kept < len(near) else 1.0
            race = standings(allowed, self._key(len(pending)), options.temperature, count)
            ranked = [(token, min(share * mass, 1.0)) for token, share in race]
        if kept < min(count, len(near)):  # a similar model may keep tokens that the filters dropped here
            named = {token for token, _ in ranked}
            for at in top_ids(chances, min(count, len(near))):
                token = near.item(at) if ids is None else ids.item(near[at])
                if token not in named:
                    ranked.append((token, min(chances.item(at) / total, ranked[0][1])))
        return _guessed(ranked, count)

    def guess_among(self, ranked: Sequence[tuple[int, float]], ahead: int) -> Guessed:
        """Like `guess`, `ahead` positions on, from a few (token, probability), likeliest first.

        It ignores penalties, biases and the grammar.
        """
        options, top, count = self._options, ranked[0][1], self.runners_up + 1
        if options.temperature == 0:
            return ranked[0][0], top, tuple(ranked[1:count])
        first = ranked[: options.top_k] if options.top_k > 0 else ranked
        tempered = [(chance / top) ** (1 / options.temperature) for _, chance in first]
        weights, mass, room = {}, 0.0, options.top_p * sum(tempered)
        for (token, chance), weight in zip(first, tempered, strict=True):
            weights[token], mass, room = weight, mass + chance, room - weight
            if room <= 0:
                break
        kept = {
            token: weight for token, weight in weights.items() if weight >= max(options.min_p, NEGLIGIBLE)
        }
        race = standings_among(kept, self._key(ahead), count)
        found = [(token, min(share * mass, 1.0)) for token, share in race]
        found += [(token, min(chance, found[0][1])) for token, chance in ranked[len(kept) : count]]
        return _guessed(found, count)

    def _ahead(self, pending: Sequence[int]) -> Place | None:
        return self._cursor.ahead(pending) if self._cursor else None

    def _candidates(self, scores: Floats, top: float, ids: Ids | None) -> Candidates:
        """`scores` are those of `ids`, if there are any."""
        weights, kept = candidates(scores, top, self._options)
        return Candidates(weights, kept if ids is None else ids if kept is None else ids[kept])

    def _key(self, ahead: int) -> str:
        return f"{self.seed:x}/{len(self._history) - self._reply_start + ahead}"

    def _scores(self, logits: Floats, pending: Sequence[int]) -> Floats:
        if known := int(len(self._biased) and self._biased.searchsorted(len(logits))):
            logits = logits.copy()
            logits[self._biased[:known]] += self._biases[:known]
        if not has_penalties(self._options):
            return logits
        history = np.array(self._history + array("q", pending), np.intp)
        reply = history[self._reply_start :]
        if self._options.repeat_last_n is not None:
            reply = _last(reply, self._window)
        return penalise(logits, _last(history, self._window), reply, self._options)


def _last(tokens: Any, count: int) -> Any:
    """The last `count` of a sequence or an array; all for -1."""
    return tokens if count < 0 else tokens[max(len(tokens) - count, 0) :]


def _among(scores: Floats, allowed: Ids) -> tuple[Floats, Ids]:
    """The scores of the allowed tokens, and their ids. A draft's vocabulary may lack some, or all."""
    ids = allowed[: allowed.searchsorted(len(scores))]
    return (scores[ids], ids) if len(ids) else (np.full(1, -np.inf, np.float32), np.append(allowed, 0)[:1])


def _guessed(ranked: Ranked, count: int) -> Guessed:
    return *ranked[0], tuple(sorted(ranked[1:], key=lambda pair: -pair[1])[: count - 1])
