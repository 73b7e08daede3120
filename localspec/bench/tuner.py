"""Finds the threads, the pass costs and the draft model for this machine, within a time budget.

Threads get 15% of it, on all, nearly all and half of the cores and on every logical CPU. Passes of 1 to 16
rows get 20%. The rest runs `auto` with and without each candidate: the draft and its other quantisations that
are here. Downloads are outside the budget, and a measurement that has started is finished.
"""

import logging
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import psutil

from localspec.bench.compare import compare
from localspec.bench.drafts import candidate_drafts, lasting_name, with_draft
from localspec.bench.modes import Ours
from localspec.bench.workloads import read_prompts
from localspec.config.methods import MODEL_FREE, UNIVERSAL
from localspec.config.settings import RunnerSettings
from localspec.engine import LlamaModel, on_engine_thread
from localspec.errors import ConfigError
from localspec.machine import physical_cores
from localspec.models.long_jobs import Progress
from localspec.models.ref import ModelRef
from localspec.planner.costs import Costs
from localspec.planner.tuning import Timing, Tuned, tuned_file, write_stored
from localspec.session.fetching import fetch_runnable
from localspec.session.loading import load
from localspec.session.plan import Plan

log = logging.getLogger("localspec")

_THREADS_UNTIL, _COSTS_UNTIL = 0.15, 0.35  # shares of the budget
_MARGIN = 1.03  # what a change must gain to count as more than noise
_ROUNDS = 7
_ROWS = (1, 2, 4, 8, 16)
_CACHED = 512
_CHUNK = 32
_LEAST_CONTEXT = 256
_PROMPTS = 4
_PROMPT_TOKENS = 80  # about, with a chat template
_REPLY_TOKENS = 64


@dataclass(frozen=True)
class Finding:
    tuned: Tuned
    file: Path
    pass_seconds: dict[int, float]  # by thread count: a pass of one row and a pass of four
    speedups: dict[str, float]  # by draft: over drafting without a model


class _Clock:
    def __init__(self, budget: float, advance: Callable[[int, int], None]) -> None:
        self._budget, self._advance, self._started = budget, advance, time.perf_counter()

    def left(self, share: float = 1.0) -> float:
        """Seconds until this share of the budget is spent."""
        spent = time.perf_counter() - self._started
        self._advance(int(min(99, 100 * spent / self._budget)), 100)
        return share * self._budget - spent


def tune(
    settings: RunnerSettings, budget: float, progress: Progress | None, advance: Callable[[int, int], None]
) -> Finding:
    """Measure and store. Downloads are outside the budget; one round of passes is run whatever it is."""
    target = settings.target
    path = fetch_runnable(target.ref, progress)
    drafts = (
        candidate_drafts(settings, progress) if settings.speculative.method not in ("none", UNIVERSAL) else []
    )
    clock = _Clock(budget, advance)
    with closing(on_engine_thread(lambda: LlamaModel(path, target.knobs, max(_ROWS)))) as model:
        load_seconds = budget - clock.left()
        if model.context_length < _LEAST_CONTEXT:
            raise ConfigError(f"Tuning needs a context_length of at least {_LEAST_CONTEXT}.")
        counts = [target.knobs.n_threads] if target.knobs.n_threads else thread_counts()
        pass_seconds = _time_threads(model, counts, clock)
        threads = min(counts, key=lambda count: pass_seconds[count] * (1 if count == counts[0] else _MARGIN))
        on_engine_thread(lambda: model.set_threads(threads))
        timings = _time_passes(model, clock)
    knobs = target.knobs.model_copy(update={"n_threads": threads})
    settings = settings.model_copy(update={"target": target.model_copy(update={"knobs": knobs})})
    costs = Costs(timings[0][2], timings)
    pair_seconds = 2 * (costs.seconds(_PROMPT_TOKENS, 0) + _REPLY_TOKENS * costs.seconds(1, _PROMPT_TOKENS))
    speedups = _compare_drafts(settings, drafts, clock, load_seconds, pair_seconds)
    winners = [name for name, speedup in speedups.items() if speedup > _MARGIN]
    draft = max(winners, key=speedups.__getitem__, default=None)
    tuned = Tuned(knobs=knobs, timings=tuple(timings), drafts_compared=bool(speedups), draft=draft)
    file = tuned_file(path, knobs)
    write_stored(file, tuned)
    advance(1, 1)
    return Finding(tuned, file, pass_seconds, speedups)


def thread_counts() -> list[int]:
    """The default first. More threads than cores are tried only if the whole machine is ours."""
    cores = physical_cores()
    logical = psutil.cpu_count() if cores == psutil.cpu_count(logical=False) else None
    counts = (cores, cores - 1, cores * 3 // 4, cores // 2, logical or cores)
    return list(dict.fromkeys(min(max(count, 1), 256) for count in counts))


def _time_threads(model: LlamaModel, counts: Sequence[int], clock: _Clock) -> dict[int, float]:
    seconds: dict[int, list[float]] = {count: [] for count in counts}
    for _ in range(_ROUNDS):
        for count in counts:
            seconds[count].append(sum(_time(model, rows, 0, count)[2] for rows in (1, 4)))
        if clock.left(_THREADS_UNTIL) < sum(times[-1] for times in seconds.values()):
            break
    return {count: statistics.median(times) for count, times in seconds.items()}


def _time_passes(model: LlamaModel, clock: _Clock) -> list[Timing]:
    """Each row count on an empty cache, and again on as long a cache as there is time to fill."""
    timings = [_time(model, rows, 0) for rows in _ROWS]
    round_seconds = sum(seconds for _, _, seconds in timings)
    cached, longest = 0, min(_CACHED, model.context_length - max(_ROWS))
    while cached + _CHUNK <= longest and clock.left(_COSTS_UNTIL) > 3 * round_seconds:
        timings.append(_time(model, _CHUNK, cached))
        cached = timings[-1][1] + _CHUNK
        if not timings[-1][1] and len(timings) > len(_ROWS) + 1:
            break  # this model cannot keep part of its cache
    for _ in range(2):
        if clock.left(_COSTS_UNTIL) > round_seconds:
            timings += [_time(model, rows, cached) for rows in _ROWS]
    return timings


def _time(model: LlamaModel, rows: int, cached: int, threads: int | None = None) -> Timing:
    def run() -> Timing:
        if threads:
            model.set_threads(threads)
        model.rollback(cached)
        kept, started = len(model.tokens), time.perf_counter()
        model.score([(7919 * (kept + i)) % model.n_vocab for i in range(rows)], min(rows, model.max_rows))
        return rows, kept, time.perf_counter() - started

    return on_engine_thread(run, model.interrupt)


def _compare_drafts(
    settings: RunnerSettings,
    drafts: Sequence[ModelRef],
    clock: _Clock,
    load_seconds: float,
    pair_seconds: float,
) -> dict[str, float]:
    """Each draft's speedup over `auto` without it, on the prompts that every one had time for."""
    shortest = {p.workload: p for p in sorted(read_prompts(), key=lambda p: -len(p.turns[0]))}
    prompts = sorted(shortest.values(), key=lambda prompt: len(prompt.turns[0]))[:_PROMPTS]
    options = settings.request.merged(max_tokens=_REPLY_TOKENS, temperature=0, stop=())
    ratios: dict[str, list[float]] = {}
    for number, draft in enumerate(drafts):
        if clock.left() < load_seconds + pair_seconds:
            log.warning("The budget leaves no time to try the draft %s. Raise --budget.", draft.name)
            continue
        reserved = clock.left() * (1 - 1 / (len(drafts) - number))  # for the drafts after this one
        with closing(load(Plan.of(with_draft(settings, draft, method="auto")))) as loaded:
            free = [method for method in loaded.methods if method in MODEL_FREE]
            modes = [Ours("with", loaded, loaded.methods), Ours("without", loaded, free)]
            for prompt in prompts:
                before = clock.left()
                modes.reverse()
                records = compare(loaded, modes, [prompt], options, 1, lambda *_: None)
                seconds = {r.mode: r.sample.decode_seconds for r in records if len(r.sample.tokens) > 1}
                if len(seconds) == len(modes):
                    ratios.setdefault(lasting_name(draft), []).append(seconds["without"] / seconds["with"])
                pair_seconds = before - clock.left()
                if clock.left() - reserved < pair_seconds:
                    break
    shared = min(map(len, ratios.values()), default=0)
    return {name: statistics.geometric_mean(each[:shared]) for name, each in ratios.items()}
