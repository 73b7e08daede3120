"""Token recycling (arXiv 2408.08696): the target's likeliest tokens the last times that it saw such text.

Every row of a pass, rejected ones too, updates the eight best candidates for its context. A guess mixes those
of the same last one to three tokens, those after a guess that was just rejected (a synonym has the same
sequel), what the previous row passed over, and common phrases. Of a prompt only the last row is used: logits
for the others would add the output matrix to the cost of reading each token.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from localspec.config.settings import SpeculativeSettings
from localspec.drafters.base import Drafter, Guess
from localspec.drafters.phrases import Phrases, Seen, TokenText
from localspec.drafters.seen_table import SeenTable
from localspec.engine import Ranked, likeliest
from localspec.engine.protocol import Logits
from localspec.sampling.sampler import Sampler

MAX_CONTEXTS = 50_000
CANDIDATES = 8
_FAR = 8.0  # a token this far below the best logit is no candidate
_MEMORY = 6  # a context's probabilities are a running mean over about this many visits
_ANY = -1  # in a context, in place of its last token
_CHANCE = itemgetter(1)


class Weights(NamedTuple):
    """How one source counts. A token's score is the sum of its votes times the `backing` of each voter."""

    vote: float  # for a token of probability 1, after one visit
    growth: float  # the vote grows as visits to this power
    backing: float
    doubt: float  # adds to the score of "none of these"


# From `benchmarks/replay fit`. The order is that of `Recycle.evidence`.
SOURCES = {
    "last three": Weights(1.81, 0.34, 0.53, 0.32),
    "last two": Weights(0.91, -0.02, 0.72, 0.34),
    "last one": Weights(0.77, -0.51, 2.22, 1.68),
    "in its place": Weights(0.88, -0.14, 0.7, 0.23),
    "after a gap": Weights(0.12, 0.28, 1.57, 0.08),
    "passed over": Weights(0.2, 0.0, 3.35, 0.1),
    "after its rival": Weights(0.15, 0.0, 0.97, 0.1),
    "phrase of three": Weights(0.69, 0.09, 1.28, 0.3),
    "phrase of two": Weights(0.68, 0.18, 0.96, 1.53),
    "phrase of one": Weights(0.45, 0.09, 2.21, 0.29),
    "common": Weights(0.3, 0.14, 0.82, 0.08),
}


class Recycle(Drafter):
    """Learns from every row of every pass, rejected ones too, and keeps that between requests."""

    name = "recycle"

    def __init__(self, max_contexts: int = MAX_CONTEXTS, phrases: Phrases | None = None) -> None:
        self._table, self._phrases = SeenTable(max_contexts, CANDIDATES), phrases

    def begin(self, prompt: Sequence[int]) -> None:
        """It keeps nothing for a request, so one can serve every slot."""

    def guess(self, tokens: list[int], pending: list[int], sampler: Sampler) -> Guess | None:
        ranked = combine(self.evidence(tuple((tokens[-4:] + pending)[-4:])))
        return Guess(*sampler.guess_among(ranked, len(pending))) if ranked else None

    def evidence(self, context: tuple[int, ...]) -> list[Seen | None]:
        """What each of the `SOURCES` knows of the token after these, which are at most four."""
        get, before, phrases = self._table.get, context[:-1], self._phrases
        # A token that the target passed over often comes next instead, or is followed by the same words.
        passed_over = after_rival = None
        if rivals := [pair for pair in (get(before) or (0, []))[1] if pair[0] != context[-1]]:
            total = sum(map(_CHANCE, rivals)) + 0.05
            passed_over = 1, [(token, chance / total) for token, chance in rivals]
            after_rival = get(rivals[0][:1]) or (phrases.after(rivals[0][:1]) if phrases else None)
        ends = context[-3:], context[-2:], context[-1:]
        return [
            *map(get, ends),
            get((*before, _ANY)),  # mostly the row of the guess that has just been rejected
            get((*before[-1:], _ANY)),
            passed_over,
            after_rival,
            *(map(phrases.after, (*ends, ())) if phrases else [None] * 4),
        ]

    def observe(self, contexts: Sequence[tuple[int, ...]], logits: Logits) -> None:
        for context, ranked in zip(contexts, likeliest(logits, CANDIDATES, _FAR), strict=True):
            if ranked:
                before = context[:-1]
                ends = context[-3:], context[-2:], context[-1:]
                for key in dict.fromkeys((*ends, (*before, _ANY), (*before[-1:], _ANY))):
                    self._learn(key, ranked)

    def _learn(self, context: tuple[int, ...], ranked: Ranked) -> None:
        visits, old = self._table.get(context) or (0, [])
        visits = min(visits + 1, _MEMORY)
        if old:
            keep = 1 - 1 / visits
            mean = {token: keep * chance for token, chance in old}
            for token, chance in ranked:
                mean[token] = mean.get(token, 0.0) + chance / visits
            ranked = sorted(mean.items(), key=_CHANCE, reverse=True)[:CANDIDATES]
        self._table.put(context, visits, ranked)


def combine(evidence: Sequence[Seen | None]) -> Ranked:
    """The likeliest tokens with their probabilities. These leave room for a token that no source names."""
    votes: dict[int, float] = {}
    backings: dict[int, float] = {}
    total = 1.0
    for seen, (vote, growth, backing, doubt) in zip(evidence, SOURCES.values(), strict=True):
        if seen:
            vote *= seen[0] ** growth
            total += doubt
            for token, chance in seen[1]:
                if token in votes:
                    votes[token] += vote * chance
                    backings[token] *= backing
                else:
                    votes[token], backings[token] = vote * chance, backing
    scores = [(token, vote * backings[token]) for token, vote in votes.items()]
    total += sum(map(_CHANCE, scores))
    scores.sort(key=_CHANCE, reverse=True)
    return [(token, score / total) for token, score in scores[:CANDIDATES]]


def for_slots(settings: SpeculativeSettings, slots: int, vocabulary: TokenText) -> list[Drafter]:
    return [Recycle(phrases=Phrases(vocabulary))] * slots
