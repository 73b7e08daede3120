"""Prints the time that each model-free drafter takes with 32,000 tokens of context.

A round is three guesses and one look at the logits of a four-row pass. Times are medians.
"""

import statistics
import time
from itertools import pairwise

import numpy as np

from localspec.config.options import RequestOptions
from localspec.config.settings import SpeculativeSettings
from localspec.drafters.base import Drafter
from localspec.drafters.ngram import Ngram
from localspec.drafters.recycle import Recycle
from localspec.drafters.suffix import Suffix
from localspec.sampling.sampler import Sampler

CONTEXT, ROUNDS, DRAFT, EMITTED = 32_000, 300, 3, 2


def texts(vocabulary: int) -> dict[str, list[int]]:
    size = CONTEXT + ROUNDS * EMITTED + DRAFT
    words = np.random.default_rng(0).zipf(1.2, size) % vocabulary
    return {"varied": words.tolist(), "a loop": np.resize(words[:50], size).tolist(), "one token": [7] * size}


def measure(drafter: Drafter, text: list[int], vocabulary: int, temperature: float) -> tuple[float, float]:
    """Seconds to begin, and for a round."""
    scores = 3 * np.random.default_rng(0).standard_normal((DRAFT + 1, vocabulary), np.float32)
    tokens, rounds = text[:CONTEXT], []
    sampler = Sampler(RequestOptions(temperature=temperature, seed=0), tokens)
    started = time.perf_counter()
    drafter.begin(tokens)
    begin = time.perf_counter() - started
    for _ in range(ROUNDS):
        ahead = text[len(tokens) : len(tokens) + DRAFT]
        started = time.perf_counter()
        for depth in range(DRAFT):
            drafter.guess(tokens, ahead[:depth], sampler)
        drafter.observe(list(pairwise(tokens[-2:] + ahead)), scores)
        rounds.append(time.perf_counter() - started)
        tokens += ahead[:EMITTED]
    return begin, statistics.median(rounds)


def main() -> None:
    auto = SpeculativeSettings()
    print(f"{'drafter':9}{'text':11}{'vocabulary':>10}{'temperature':>13}{'begin, ms':>11}{'round, ms':>11}")
    for vocabulary, temperature in ((49_152, 0.0), (49_152, 0.7), (151_936, 0.0)):
        for kind, text in texts(vocabulary).items():
            suffix = Suffix(auto.suffix)
            drafters: list[Drafter] = [Recycle()]
            if (vocabulary, temperature) == (49_152, 0):  # the others depend on neither
                suffix.replies.remember([text[at : at + 500] for at in range(0, CONTEXT, 500)])
                drafters += [Ngram(auto.prompt_lookup_min, auto.prompt_lookup_max), suffix]
            for drafter in drafters:
                begin, each = measure(drafter, text, vocabulary, temperature)
                setting = f"{drafter.name:9}{kind:11}{vocabulary:10}{temperature:13}"
                print(f"{setting}{1e3 * begin:11.1f}{1e3 * each:11.3f}")


if __name__ == "__main__":
    main()
