"""The rows of a pass, and the llama_batch that carries them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from localspec.engine.native import lib


class Row(NamedTuple):
    token: int
    position: int
    sequences: Sequence[int]  # it is cached for all of them, and attends to what the first holds
    output: bool


def chain_rows(tokens: Sequence[int], position: int, sequence: int, outputs: int) -> list[Row]:
    first, own = len(tokens) - outputs, (sequence,)
    return [Row(token, position + i, own, i >= first) for i, token in enumerate(tokens)]


def padding_after(last: Row, count: int, output: bool) -> list[Row]:
    return [last._replace(position=last.position + 1 + i, output=output) for i in range(count)]


def count_branches(parents: Sequence[int]) -> int:
    return len(parents) + 1 - len(set(parents))


def tree_rows(
    tokens: Sequence[int], parents: Sequence[int], position: int, sequences: Sequence[int]
) -> list[Row]:
    """Each leaf takes one of the `sequences`, and any other token has those of the leaves below it."""
    below: list[list[int]] = [[] for _ in tokens]
    inner = set(parents)
    for at, sequence in zip((at for at in range(len(tokens)) if at not in inner), sequences, strict=True):
        while at >= 0:
            below[at].append(sequence)
            at = parents[at]
    rows: list[Row] = []
    for token, parent, own in zip(tokens, parents, below, strict=True):
        rows.append(Row(token, rows[parent].position + 1 if parent >= 0 else position, own, True))
    return rows


class Batch:
    """A llama_batch over numpy arrays."""

    def __init__(self, size: int, sequences: int) -> None:
        self._tokens, self._positions, self._counts = (np.zeros(size, np.int32) for _ in range(3))
        self._outputs = np.zeros(size, np.int8)
        self._sequences = np.zeros((size, sequences), np.int32)
        self._lists = (self._sequences.ctypes.data + 4 * sequences * np.arange(size)).astype(np.uintp)
        self._batch = lib.llama_batch()
        arrays: dict[str, Any] = {
            "token": self._tokens,
            "pos": self._positions,
            "n_seq_id": self._counts,
            "seq_id": self._lists,
            "logits": self._outputs,
        }
        for name, array in arrays.items():
            setattr(self._batch, name, array.ctypes.data_as(type(getattr(self._batch, name))))

    def fill(self, rows: Sequence[Row], embedded: NDArray[np.float32] | None = None) -> Any:
        """`embedded`, a row for each token, takes the place of the tokens' own embeddings."""
        count = self._batch.n_tokens = len(rows)
        self._tokens[:count], self._positions[:count], lists, self._outputs[:count] = zip(*rows, strict=True)
        self._counts[:count] = [len(own) for own in lists]
        for at, own in enumerate(lists):
            self._sequences[at, : len(own)] = own
        if embedded is None:
            return self._batch
        batch: Any = type(self._batch).from_buffer_copy(self._batch)
        batch.token, batch.embd = None, embedded.ctypes.data_as(type(batch.embd))
        return batch
