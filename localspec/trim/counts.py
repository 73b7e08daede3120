"""Counts the tokens of replies, ranks them, and tells what share of new replies each size would cover."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from localspec.engine import Tokenizer
from localspec.trim.corpus import cut

Ints = NDArray[np.int64]
Shares = NDArray[np.float64]

_FOLDS = 10
_HELD_OUT = 2  # the fold of the third reply and of every tenth after it
_PART = 2000  # characters: llama.cpp's tokenizer needs memory and stack in proportion
_BATCH = 100_000  # characters for a thread at a time


class Counts:
    """Token counts of replies, dealt in turn into ten folds. One is held out from every choice."""

    def __init__(self, size: int, special: Sequence[int]) -> None:
        self.size, self.special = size, list(special)
        self.replies = 0
        self._folds = np.zeros((_FOLDS, size), np.int64)

    def add(self, reply: ArrayLike) -> None:
        tokens = np.asarray(reply, np.intp)
        np.add.at(self._folds[self.replies % _FOLDS], tokens[tokens < self.size], 1)
        self.replies += 1

    def add_texts(self, replies: Iterable[str], model: Path, threads: int) -> None:
        """Count texts as the tokenizer of `model` splits them."""

        def split(batch: list[str]) -> list[NDArray[np.int32]]:
            return [np.concatenate([tokenizer.split(part) for part in cut(text, _PART)]) for text in batch]

        def collect(leave: int) -> None:
            while len(waiting) > leave:
                for tokens in waiting.popleft().result():
                    self.add(tokens)

        waiting: deque[Future[list[NDArray[np.int32]]]] = deque()
        with closing(Tokenizer(model)) as tokenizer, ThreadPoolExecutor(threads) as pool:
            for batch in _batches(replies):
                waiting.append(pool.submit(split, batch))
                collect(threads if sum(map(len, batch)) < 4 * _BATCH else 0)  # one huge reply at a time
            collect(0)

    @property
    def counted(self) -> Ints:
        counts: Ints = self._folds.sum(0) - self.held_out
        return counts

    @property
    def held_out(self) -> Ints:
        counts: Ints = self._folds[_HELD_OUT]
        return counts

    def ranking(self) -> Ints:
        """Every token, in the order in which it is kept."""
        return self._rank(self.counted)

    def expected_coverage(self) -> Shares:
        """At [n], the coverage of n tokens. Each counted fold is scored with the ranking of the others.

        Coverage of the very replies that were ranked would reach 100% at every token seen, however few.
        """
        counted = self.counted
        folds = [fold for index, fold in enumerate(self._folds) if index != _HELD_OUT and fold.any()]
        if len(folds) == 1:
            return _running_share(counted[self.ranking()])
        return _running_share(np.sum([fold[self._rank(counted - fold)] for fold in folds], axis=0))

    def held_out_coverage(self) -> Shares | None:
        return _running_share(self.held_out[self.ranking()]) if self.held_out.any() else None

    def _rank(self, counts: Ints) -> Ints:
        """Special tokens, then the most frequent. The lower id wins a tie: tokenizers learn those first."""
        keys = -counts
        keys[self.special] = np.iinfo(np.int64).min
        return np.argsort(keys, kind="stable")


def _running_share(counts: Ints) -> Shares:
    shares: Shares = np.concatenate([[0], counts.cumsum()]) / counts.sum()
    return shares


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text)
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    yield batch
