"""The vocabulary size that best weighs coverage against a draft step's time, with the figures behind it.

1. Rank: special tokens, then by count, then by id.
2. Coverage: replies are dealt into ten folds, and one is held out for the report. Each other is scored with
  the ranking of the remaining eight, so a small corpus gets a larger vocabulary. The floor applies to this
  expected coverage, and the held-out figure may fall below it.
3. Cost: two operations for each weight and attention over 256 tokens, or a line through steps timed at four
  sizes, since a CPU is bound by bytes read.
4. Search: the utility is `weight * coverage + (1 - weight) * share of the step saved`. Optuna's TPE gets 100
  seeded trials. Every size is also scanned, which wins if it is better by over 0.001 or Optuna is absent.
"""

import importlib.util
from dataclasses import asdict, dataclass
from typing import Any

from localspec.errors import InputError
from localspec.trim.cost import Cost
from localspec.trim.counts import Counts, Shares

TRIALS = 100
TOLERANCE = 0.001  # of utility: TPE's answer stands unless the scan's is better by more


@dataclass(frozen=True)
class Choice:
    size: int
    search: str  # whose answer that is: "tpe" or "scan"
    scan_size: int
    tpe_size: int | None  # None without Optuna
    tpe_shortfall: float | None  # of utility, below the scan's


def utility(coverage: Shares, cost: Shares, weight: float) -> Shares:
    """For each size. `cost` is a share of the untrimmed step."""
    return weight * coverage + (1 - weight) * (1 - cost)


def choose(coverage: Shares, cost: Shares, *, floor: float, weight: float, least: int, seed: int) -> Choice:
    """Coverage only grows with size, so the sizes that reach `floor` are those from some size up."""
    values = utility(coverage, cost, weight)
    least = max(least, 1, int(coverage.searchsorted(floor)))
    scanned = least + int(values[least:].argmax())
    if importlib.util.find_spec("optuna") is None:
        return Choice(scanned, "scan", scanned, None, None)
    found = _tpe(values, least, seed)
    shortfall = float(values[scanned] - values[found])
    size, search = (found, "tpe") if shortfall <= TOLERANCE else (scanned, "scan")
    return Choice(size, search, scanned, found, shortfall)


def _tpe(values: Shares, least: int, seed: int) -> int:
    import optuna

    def objective(trial: optuna.Trial) -> float:
        return float(values[trial.suggest_int("size", least, len(values) - 1, log=True)])

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        study = optuna.create_study(
            direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed % 2**32)
        )
        study.optimize(objective, n_trials=TRIALS)
    finally:
        optuna.logging.set_verbosity(verbosity)
    return int(study.best_params["size"])


@dataclass(frozen=True)
class Trimmed:
    tokens: list[int]
    expected: Shares  # the coverage of each size
    held_out: Shares | None
    report: dict[str, Any]  # what `--json` prints


def trim_vocabulary(
    counts: Counts, cost: Cost, whole: int, *, floor: float, weight: float, seed: int
) -> Trimmed:
    """`whole` is the height of the untrimmed matrix, with any padding."""
    if not counts.counted.any():
        raise InputError("The replies are empty, so there is nothing to count.")
    expected, held_out = counts.expected_coverage(), counts.held_out_coverage()
    shares = cost.shares(counts.size, whole)
    choice = choose(expected, shares, floor=floor, weight=weight, least=len(counts.special), seed=seed)
    size = choice.size
    report = {
        **asdict(choice),
        "whole_size": whole,
        "cut": 1 - size / whole,
        "replies": counts.replies,
        "counted_tokens": int(counts.counted.sum()),
        "held_out_tokens": int(counts.held_out.sum()),
        "coverage": float(expected[size]),
        "held_out_coverage": None if held_out is None else float(held_out[size]),
        "cost_unit": cost.unit,
        "step_cost": cost.at(size),
        "whole_step_cost": cost.at(whole),
    }
    return Trimmed(counts.ranking()[:size].tolist(), expected, held_out, report)
