"""What a pass of n rows costs on our kernels and on llama.cpp's own, beside the memory read limit."""

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from localspec.cache.checkpoints import checkpoint
from localspec.engine import Knobs, LlamaModel, on_engine_thread, read_memory
from localspec.errors import ConfigError

ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
PROMPT_TOKENS = 512
_MOST_SNAPSHOTS = 32
_PROBE_BYTES = 1 << 30  # far more than any cache holds
_SETTLE_SECONDS = 0.02  # for the other engine's threads to stop spinning
_PATTERNS = ((1, 0), (1, 1024), (4, 0), (4, 512), (8, 512))  # streams at once, and how far ahead to prefetch


@dataclass(frozen=True)
class Timing:
    """Medians of the repeats, in seconds. `spread` is the range of the paired ratios over their median."""

    cached: int
    rows: int
    ours: float
    stock: float
    spread: float

    @classmethod
    def of(cls, cached: int, rows: int, pairs: Sequence[Sequence[float]]) -> "Timing":
        ratios = [stock / ours for ours, stock in pairs]
        ours, stock = (statistics.median(side) for side in zip(*pairs, strict=True))
        return cls(cached, rows, ours, stock, (max(ratios) - min(ratios)) / statistics.median(ratios))


@dataclass(frozen=True)
class PassReport:
    isa: str
    threads: int
    read_limit: float  # bytes per second
    bytes_read: dict[int, int]  # by one row, weights and cache, for each cached length
    passes: list[Timing]
    prompt: Timing | None  # of the first PROMPT_TOKENS, if the cache is filled that far

    def share_of_limit(self, timing: Timing) -> float:
        return self.bytes_read[timing.cached] / timing.ours / self.read_limit


class ReadLimit:
    """The best rate at which these threads have pulled memory through the cache."""

    def __init__(self, threads: int) -> None:
        self.best = 0.0
        self._parts = np.array_split(np.ones(_PROBE_BYTES, np.uint8), threads)

    def measure(self) -> None:
        with ThreadPoolExecutor(len(self._parts)) as pool:
            for streams, ahead in _PATTERNS:
                started = time.perf_counter()
                list(pool.map(partial(read_memory, streams=streams, ahead=ahead), self._parts))
                self.best = max(self.best, _PROBE_BYTES / (time.perf_counter() - started))


def measure_passes(
    path: Path,
    knobs: Knobs,
    cached: Sequence[int],
    rows: Sequence[int],
    repeats: int,
    advance: Callable[[int, int], None],
) -> PassReport:
    """Time both engines in turn, pass by pass. `advance(done, total)` reports progress."""
    if min(cached) < 0 or min(rows) < 1 or max(rows) > knobs.n_batch:
        raise ConfigError(
            f"Cached lengths start at 0, and row counts run from 1 to n_batch, {knobs.n_batch}."
        )
    knobs = knobs.model_copy(update={"context_length": max(max(cached) + max(rows), knobs.context_length)})

    snapshots = min(max(rows), _MOST_SNAPSHOTS, max(knobs.n_batch - 1, 1)) - 1  # to undo a hybrid's rows

    def open_model(stock: bool) -> "closing[LlamaModel]":
        return closing(
            on_engine_thread(
                lambda: LlamaModel(path, knobs, max(rows), stock_kernels=stock, snapshots=snapshots)
            )
        )

    with open_model(False) as ours, open_model(True) as stock:
        limit = ReadLimit(ours.knobs.n_threads)
        tokens = np.random.default_rng(0).integers(ours.n_vocab, size=knobs.context_length).tolist()

        def both(start: int, count: int, outputs: int) -> list[float]:
            return [_timed(model, start, tokens[start : start + count], outputs) for model in (ours, stock)]

        passes: list[Timing] = []
        prompt, lengths = None, sorted(set(cached))
        if lengths[-1] >= PROMPT_TOKENS:
            prompt = Timing.of(0, PROMPT_TOKENS, [both(0, PROMPT_TOKENS, 1)])
        for length in lengths:
            on_engine_thread(partial(_fill, ours, stock, tokens[:length]), ours.interrupt)
            pairs: dict[int, list[list[float]]] = {count: [] for count in rows}
            for repeat in range(repeats):
                advance(len(passes) // len(pairs) * repeats + repeat, len(lengths) * repeats)
                limit.measure()
                for count in pairs:
                    pairs[count].append(both(length, count, count))
            passes += [Timing.of(length, count, timings) for count, timings in pairs.items()]
        advance(1, 1)
        bytes_read = {length: ours.bytes_read(length) for length in lengths}
        return PassReport(
            ours.kernel_paths()["isa"], ours.knobs.n_threads, limit.best, bytes_read, passes, prompt
        )


def _fill(ours: LlamaModel, stock: LlamaModel, tokens: list[int]) -> None:
    ours.rollback(len(tokens))
    ours.score(tokens[len(ours.tokens) :], 0)
    stock.rollback(0)
    checkpoint(ours)
    if tokens:  # reading them again would take the stock kernels minutes
        stock.copy_cache_from(ours)
        checkpoint(stock)


def _timed(model: LlamaModel, cached: int, tokens: list[int], rows: int) -> float:
    def run() -> float:
        model.rollback(cached)
        if len(model.tokens) < cached:
            raise ConfigError(f"{model.path.name} cannot roll its cache back, so its passes cannot be timed.")
        time.sleep(_SETTLE_SECONDS)
        started = time.perf_counter()
        model.score(tokens, rows)
        return time.perf_counter() - started

    return on_engine_thread(run, model.interrupt)
