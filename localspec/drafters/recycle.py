"""Token recycling (arXiv 2408.08696): the target's likeliest tokens the last times that it saw this one."""

from collections import OrderedDict
from collections.abc import Sequence
from operator import itemgetter

from localspec.config.settings import SpeculativeSettings
from localspec.drafters.base import Drafter, Guess
from localspec.engine.kernels.likeliest import Ranked, likeliest
from localspec.engine.protocol import Logits
from localspec.sampling.sampler import Sampler

MAX_CONTEXTS = 50_000
CANDIDATES = 4
_FAR = 5.0  # a token this far below the best logit is no candidate
_MEMORY = 4  # a context's probabilities are a running mean over about this many visits
_DOUBT = {2: 0.8, 1: 2.5}  # by context length: the visits after which its probabilities are half trusted


class Recycle(Drafter):
    """Learns from every row of every pass, rejected ones too, and keeps that between requests."""

    name = "recycle"

    def __init__(self, max_contexts: int = MAX_CONTEXTS) -> None:
        self._max_contexts = max_contexts
        self._table: OrderedDict[tuple[int, ...], tuple[int, Ranked]] = OrderedDict()  # visits, candidates

    def begin(self, prompt: Sequence[int]) -> None:
        """It keeps nothing for a request, so one can serve every slot."""

    def guess(self, tokens: list[int], pending: list[int], sampler: Sampler) -> Guess | None:
        pair = tuple((tokens[-2:] + pending)[-2:])
        for context in (pair, pair[-1:]):
            if known := self._table.get(context):
                visits, ranked = known
                token, chance, others = sampler.guess_among(ranked, len(pending))
                trust = visits / (visits + _DOUBT[len(context)])
                return Guess(token, chance * trust, tuple((other, p * trust) for other, p in others))
        return None

    def observe(self, contexts: Sequence[tuple[int, int]], logits: Logits) -> None:
        for pair, ranked in zip(contexts, likeliest(logits, CANDIDATES, _FAR), strict=True):
            if ranked:
                self._learn(pair[1:], ranked)
                self._learn(pair, ranked)

    def _learn(self, context: tuple[int, ...], ranked: Ranked) -> None:
        visits, old = self._table.pop(context, (0, []))
        visits = min(visits + 1, _MEMORY)
        if old:
            keep = 1 - 1 / visits
            mean = {token: keep * chance for token, chance in old}
            for token, chance in ranked:
                mean[token] = mean.get(token, 0.0) + chance / visits
            ranked = sorted(mean.items(), key=itemgetter(1), reverse=True)[:CANDIDATES]
        self._table[context] = visits, ranked
        if len(self._table) > self._max_contexts:
            self._table.popitem(last=False)


def for_slots(settings: SpeculativeSettings, slots: int) -> list[Drafter]:
    return [Recycle()] * slots
