"""What the target writes more or less often than a draft model expects."""

import math
from collections.abc import Sequence

from localspec.engine import Ranked

# Chosen on replies of SmolLM3 3B, with SmolLM2 135M as the draft.
_TOKEN_RATE, _PAIR_RATE = 0.3, 1.0
_LEAST_ERROR = 0.01  # a smaller one is not worth an entry
_MOST_BIAS = 4.0
_MOST_ENTRIES = 50_000  # then it starts afresh


class Habits:
    """A bias on the log-probability of each token, and of each token after another, by gradient descent."""

    def __init__(self) -> None:
        self._biases: dict[int | tuple[int, int], float] = {}

    def corrected(self, last: int, chances: dict[int, float]) -> Ranked:
        """The chances of the tokens after `last`, scaled to add up to 1."""
        bias = self._biases.get
        weights = [(t, c * math.exp(bias(t, 0.0) + bias((last, t), 0.0))) for t, c in chances.items()]
        total = sum(weight for _, weight in weights)
        return sorted(((t, w / total) for t, w in weights if w), key=lambda pair: -pair[1])

    def learn(self, last: int, expected: Ranked, truth: Sequence[tuple[int, float]]) -> None:
        """`expected` came from `corrected`, and `truth` is the target's view of the same position."""
        biases, real = self._biases, dict(truth)
        if len(biases) > _MOST_ENTRIES:
            biases.clear()
        shared = sum(real.get(token, 0.0) for token, _ in expected)
        for token, chance in expected:
            if abs(error := real.get(token, 0.0) - shared * chance) > _LEAST_ERROR:
                for key, rate in ((token, _TOKEN_RATE), ((last, token), _PAIR_RATE)):
                    biases[key] = min(max(biases.get(key, 0.0) + rate * error, -_MOST_BIAS), _MOST_BIAS)
