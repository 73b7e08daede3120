"""Finds the vocabulary size that best weighs coverage against the time that a draft step saves."""

import importlib.util
from dataclasses import dataclass

from localspec.trim.counts import Shares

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
