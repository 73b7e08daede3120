"""One request's keys and values in an EAGLE head, and the passes that write and read them."""

from collections.abc import Sequence

import numpy as np

from localspec.engine.heads.eagle import Eagle, EaglePass
from localspec.engine.heads.graph import aligned
from localspec.engine.heads.stored import Bytes, Floats

MOST_ROWS = 16  # in one pass; a graph is kept for each count
_FIRST_CELLS = 256


class EagleCache:
    """The caller decides what each cell holds. The cache doubles when it is full."""

    def __init__(self, eagle: Eagle) -> None:
        self._eagle = eagle
        self._capacity = 0
        self._caches: list[list[Bytes]] = []
        self._passes: dict[tuple[int, bool], EaglePass] = {}

    def write(self, cell: int, positions: Sequence[int], tokens: list[int], states: list[Floats]) -> None:
        """Fill cells from `cell` on, each from a state and the token after it. Each sees all earlier."""
        self._run(cell, cell, positions, tokens, states, predicts=False)

    def predict(self, cell: int, positions: Sequence[int], tokens: list[int], states: list[Floats]) -> Floats:
        """Like `write`. Returns the predicted state after the last token."""
        return self._feature(self._run(cell, cell, positions, tokens, states, predicts=True))

    def branch(self, trunk: int, path: Sequence[int], position: int, token: int, state: Floats) -> Floats:
        """Like `predict` for the last cell of `path`, which sees that path and the first `trunk` cells."""
        done = self._run(path[-1], trunk, [position], [token], [state], predicts=True, path=path)
        return self._feature(done)

    def copy_from(self, other: "EagleCache", cells: int) -> None:
        self._reserve(cells)
        self._fill(other._caches, cells)

    def _run(
        self,
        cell: int,
        trunk: int,
        positions: Sequence[int],
        tokens: list[int],
        states: list[Floats],
        *,
        predicts: bool,
        path: Sequence[int] = (),
    ) -> EaglePass:
        self._eagle.network.check_tokens(*tokens)
        rows = len(tokens)
        self._reserve(cell + rows)
        if (rows, predicts) not in self._passes:
            self._passes[rows, predicts] = EaglePass(self._eagle, self._caches, rows, predicts)
        step = self._passes[rows, predicts]
        step.tokens[0], step.positions[0], step.cells[0] = tokens, positions, range(cell, cell + rows)
        step.states[:] = states
        step.mask[:, :trunk] = 0
        step.mask[:, trunk:] = -np.inf
        for last, seen in enumerate(step.mask, cell + rows - len(step.mask)):
            seen[list(path) or slice(cell, last + 1)] = 0
        step.graph.run()
        return step

    @staticmethod
    def _feature(step: EaglePass) -> Floats:
        assert step.feature is not None
        return step.feature.copy()

    def _reserve(self, cells: int) -> None:
        if cells <= self._capacity:
            return
        old, sizes = self._caches, self._eagle.cell_bytes
        capacity = max(_FIRST_CELLS, 1 << (cells - 1).bit_length())
        self._caches = [
            [aligned(capacity * size).reshape(capacity, size) for size in sizes]
            for _ in range(self._eagle.layers)
        ]
        self._passes.clear()
        self._fill(old, self._capacity)
        self._capacity = capacity

    def _fill(self, source: list[list[Bytes]], cells: int) -> None:
        for ours, theirs in zip(self._caches, source, strict=False):
            for into, original in zip(ours, theirs, strict=True):
                into[:cells] = original[:cells]
