"""An output head, which is most of a step's time: every row in four bits, then the best again in eight.

Four bits alone reorder the likeliest tokens too often, and eight bits alone take twice as long.
"""

import math

import numpy as np

from localspec.engine.heads.graph import Executor, Graph
from localspec.engine.heads.stored import Floats
from localspec.engine.heads.weights import Weights
from localspec.errors import EngineError

RESCORED = 32  # rows at most
_NEAR = 8.0  # below the best logit: rows further down are not worth it


class Output:
    def __init__(self, weights: Weights, executor: Executor, name: str, rows: int, size: int) -> None:
        fine = weights.tensor(f"{name}.weight", rows, size)
        coarse = weights.optional(f"{name}.coarse.weight", rows, size)
        self._fine = weights.stored[f"{name}.weight"] if coarse else None
        self._graph = graph = Graph(executor)
        with graph.building():
            feature, self._given = graph.input("F32", size)
            self._scores = graph.output(graph.op("mul_mat", coarse or fine, feature))

    def scores(self, feature: Floats) -> Floats:
        """One for each row, valid until the next call."""
        self._given[0], scores = feature, self._scores
        self._graph.run()
        top = float(scores.max())
        if self._fine and math.isfinite(top):
            best = np.flatnonzero(scores >= top - _NEAR)
            if len(best) > RESCORED:
                best = best[np.argpartition(scores[best], -RESCORED)[-RESCORED:]]
            # Not `@`: that would wake the threads of numpy's BLAS, which then spin beside ggml's.
            scores[best] = np.einsum("ij,j->i", self._fine.take(best), feature)
            top = float(scores[best].max())
        if not math.isfinite(top):
            raise EngineError("Its logits are not finite.")
        return scores
