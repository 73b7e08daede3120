"""What the decode loop and the drafters need of a model. Importing this module loads nothing native."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]


class Model(Protocol):
    n_vocab: int
    context_length: int
    tokens: list[int]  # what the cache holds; only `score` and `rollback` change it

    def score(self, tokens: Sequence[int], rows: int) -> Logits:
        """Append `tokens` to the cache. Returns [rows, n_vocab]: the logits after each of the last `rows`.

        The array belongs to the model and is valid until the next call.
        """

    def rollback(self, length: int) -> None:
        """Keep at most the first `length` tokens. A model that cannot undo only some of them keeps none."""


def common_prefix(left: Sequence[int], right: Sequence[int]) -> int:
    """How many tokens the two start with in common."""
    shorter = min(len(left), len(right))
    return next((i for i in range(shorter) if left[i] != right[i]), shorter)
