"""Measures drafts by fixed draft length by threads, each beside plain decoding."""

import logging
import statistics
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from localspec.bench.compare import Record, check_prompts, compare
from localspec.bench.drafts import fetch_pair
from localspec.bench.modes import Ours
from localspec.bench.summary import summarise
from localspec.bench.workloads import Prompt
from localspec.config.options import RequestOptions
from localspec.config.settings import RunnerSettings
from localspec.engine import NUMERICS, chosen_instruction_set, on_engine_thread
from localspec.models.fetch import fetch
from localspec.models.long_jobs import Progress
from localspec.models.ref import ModelRef
from localspec.planner.tuning import read_stored, stored_file, write_stored
from localspec.session.loading import load
from localspec.session.plan import Plan
from localspec.session.session import Session
from localspec.storage import file_identity

log = logging.getLogger("localspec")

LENGTHS = (1, 2, 4, 6, 8, 10, 12)
_PLAIN = "plain"


@dataclass(frozen=True)
class Grid:
    """What a sweep measures."""

    settings: RunnerSettings
    drafts: Sequence[ModelRef]
    lengths: Sequence[int]
    threads: Sequence[int]
    prompts: Sequence[Prompt]
    options: RequestOptions
    repeats: int

    def fetch(self, progress: Progress | None) -> list[Plan]:
        """The fetched plan of each draft, so that a bad one is refused before anything is measured."""
        fixed = {"adaptive": False, "token_tree": None, "num_speculative_tokens": max(self.lengths)}
        return [fetch_pair(self.settings, draft, progress, **fixed) for draft in self.drafts]

    def file(self) -> Path:
        target, speculative = self.settings.target, self.settings.speculative
        facts = [
            [file_identity(fetch(ref)) for ref in (target.ref, *self.drafts)],
            [part.model_dump() for part in (target.knobs, speculative.draft_knobs, self.options)],
            [list(self.lengths), list(self.threads), self.repeats, list(map(asdict, self.prompts))],
            [speculative.max_model_len, self.settings.prompt_cache, chosen_instruction_set(), NUMERICS],
        ]
        return stored_file("sweeps", facts)


@dataclass(frozen=True)
class SweepRow:
    """A plain baseline has no draft and a length of 0."""

    draft: str | None
    n_draft: int
    threads: int
    tokens_per_second: float | None
    speedup: float | None = None  # over the plain runs that were interleaved with it
    speedup_low: float | None = None
    speedup_high: float | None = None
    accept_rate: float | None = None
    tokens_per_pass: float | None = None
    identical: int | None = None
    replies: int | None = None


class _Saved(BaseModel):
    version: Literal[1] = 1
    steps: dict[str, list[Record]] = {}


class _Fixed(Ours):
    """Always drafts `length` tokens. It keeps the prompt cache, because a sweep times only decoding."""

    def __init__(self, loaded: Session, length: int) -> None:
        super().__init__(str(length or _PLAIN), loaded, loaded.methods[-1:] if length else ())
        self._length = length

    def prepare(self, repeat: int, cold: bool) -> None:
        super().prepare(repeat, cold=False)
        if self.decoder.planner:
            self.decoder.planner.limits.max_draft = self._length


def sweep(
    grid: Grid, plans: Sequence[Plan], advance: Callable[[int, int], None], fresh: bool = False
) -> list[SweepRow]:
    """Measure the plans of `grid.fetch`.

    A step is one draft, thread count and prompt. Each is saved, and reused unless `fresh`.
    """
    file = grid.file()
    saved = (None if fresh else read_stored(file, _Saved, "The sweep starts again.")) or _Saved()
    steps = list(product(grid.threads, range(len(grid.prompts))))
    total = len(grid.drafts) * len(steps)
    indexes = {_key(number, *step): step[1] for number in range(len(plans)) for step in steps}
    saved.steps = {k: rs for k, rs in saved.steps.items() if k in indexes and _is_whole(grid, indexes[k], rs)}
    if saved.steps:
        log.warning(
            "Resuming with %d of %d steps done. --fresh measures them again.", len(saved.steps), total
        )

    def within_step(done: int, runs: int) -> None:
        advance(len(saved.steps) * runs + done, total * runs)

    for number, plan in enumerate(plans):
        missing = [step for step in steps if _key(number, *step) not in saved.steps]
        if not missing:
            continue
        with closing(load(plan)) as loaded:
            check_prompts(loaded, grid.prompts, grid.options)
            for threads, index in missing:
                on_engine_thread(partial(_set_threads, loaded, threads))
                modes = [_Fixed(loaded, length) for length in (0, *grid.lengths)]
                modes = modes[index % len(modes) :] + modes[: index % len(modes)]
                records = compare(
                    loaded, modes, [grid.prompts[index]], grid.options, grid.repeats, within_step
                )
                saved.steps[_key(number, threads, index)] = [replace(r, prompt=index) for r in records]
                write_stored(file, saved)
    return [row for threads in grid.threads for row in _rows(grid, saved, threads)]


def best(rows: Sequence[SweepRow]) -> SweepRow | None:
    """The fastest setting that beat its baseline in every repeat, and the fastest baseline as well."""
    plain = max(row.tokens_per_second or 0 for row in rows if row.draft is None)
    winners = [row for row in rows if (row.speedup_low or 0) > 1 and (row.tokens_per_second or 0) > plain]
    return max(winners, key=lambda row: row.tokens_per_second or 0, default=None)


def _key(draft: int, threads: int, prompt: int) -> str:
    return f"draft {draft}, {threads} threads, prompt {prompt}"


def _is_whole(grid: Grid, index: int, records: Sequence[Record]) -> bool:
    """Whether a stored step has each reply of that prompt, with figures that a measurement can give."""
    prompt, modes = grid.prompts[index], [str(length or _PLAIN) for length in (0, *grid.lengths)]
    expected = product(modes, [prompt.workload], [index], range(len(prompt.turns)), range(grid.repeats))
    if sorted(expected) != sorted((r.mode, r.workload, r.prompt, r.turn, r.repeat) for r in records):
        return False
    for record in records:
        sample = record.sample
        figures = sample.first_token_seconds, sample.decode_seconds, sample.passes, sample.drafted
        if not all(0 <= (figure or 0) < 1e9 for figure in (*figures, sample.accepted)):
            return False
        timed = len(sample.tokens) == 1 or (sample.tokens and sample.decode_seconds > 1e-9)
        if not timed or not (record.cold or record.repeat):
            return False
    return True


def _set_threads(loaded: Session, threads: int) -> None:
    loaded.target.set_threads(threads)
    if loaded.draft and not loaded.settings.speculative.draft_knobs.n_threads:
        loaded.draft.set_threads(threads)


def _rows(grid: Grid, saved: _Saved, threads: int) -> list[SweepRow]:
    plain_of: dict[str, str | None] = {_PLAIN: None, **{str(length): _PLAIN for length in grid.lengths}}
    rows, baselines = [], []
    for number, draft in enumerate(grid.drafts):
        records = [r for i in range(len(grid.prompts)) for r in saved.steps[_key(number, threads, i)]]
        plain, *drafted = summarise(records, plain_of)[-len(plain_of) :]
        baselines += [plain.tokens_per_second] if plain.tokens_per_second else []
        for row in drafted:
            figures = {name: value for name, value in asdict(row).items() if name in SweepRow.__annotations__}
            rows.append(SweepRow(draft.name, int(row.mode), threads, **figures))
    return [SweepRow(None, 0, threads, statistics.fmean(baselines) if baselines else None), *rows]
