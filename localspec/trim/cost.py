"""What one step of a draft model costs for each size of its vocabulary."""

import math
import statistics
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from localspec.drafters.trimmed import output_matrix
from localspec.engine import Knobs, LlamaModel, longest_context
from localspec.errors import EngineError
from localspec.gguf_header import Header
from localspec.trim.counts import Shares

CACHED = 256  # tokens before the step
_TIMED_SHARES = (1 / 64, 1 / 4, 1 / 2, 1)  # of the vocabulary
_ROUNDS, _STEPS = 5, 5


@dataclass(frozen=True)
class Cost:
    unit: str  # "flops" or "seconds"
    fixed: float
    per_token: float  # of the vocabulary

    def at(self, size: int) -> float:
        return self.fixed + self.per_token * size

    def shares(self, most: int, whole: int) -> Shares:
        """For sizes from 0 to `most`, as a share of the cost at `whole`."""
        return (self.fixed + self.per_token * np.arange(most + 1, dtype=np.float64)) / self.at(whole)


def count_flops(header: Header) -> Cost:
    """A multiplication and an addition for each weight that a token meets, and for each cached value."""

    matrix = output_matrix(header)
    used = (
        header.count("expert_used_count") / header.count("expert_count")
        if header.count("expert_count")
        else 1.0
    )
    weights = attention = 0.0
    for tensor in header.tensors:
        if tensor.name.startswith("blk.") and tensor.name.endswith(".weight") and len(tensor.shape) > 1:
            weights += math.prod(tensor.shape) * (used if "_exps." in tensor.name else 1)
        if tensor.name.endswith(".attn_output.weight"):  # its input is as wide as all heads together
            attention += 2 * CACHED * tensor.shape[0]
    return Cost("flops", 2 * (weights + attention), 2 * matrix.shape[0])


def measure_seconds(path: Path, header: Header, knobs: Knobs) -> Cost:
    """A line through timed steps at a few sizes, which take turns. Call it on the engine's thread."""
    context = min(CACHED + _STEPS, longest_context(header))
    with closing(LlamaModel(path, knobs.model_copy(update={"context_length": context}))) as model:
        cached = max(context - _STEPS, 0)
        model.score([0] * cached, 0)
        times: dict[int, list[float]] = {math.ceil(share * model.n_vocab): [] for share in _TIMED_SHARES}
        for _ in range(_ROUNDS):
            for size, seconds in times.items():
                rows = model.keep_rows(range(size), 0)
                rows.trim(True)
                for _ in range(context - cached):
                    started = time.perf_counter()
                    model.score([0], 1)
                    seconds.append(time.perf_counter() - started)
                model.rollback(cached)
    slope, fixed = np.polyfit(list(times), [statistics.median(each) for each in times.values()], 1)
    if fixed <= 0:
        raise EngineError("The draft's step times were too uneven to use. Try again, or use --cost flops.")
    return Cost("seconds", float(fixed), max(float(slope), 0.0))
