"""From counted tokens and a cost to the tokens to keep, with the figures behind that choice."""

from dataclasses import asdict, dataclass
from typing import Any

from localspec.errors import InputError
from localspec.trim.cost import Cost
from localspec.trim.counts import Counts, Shares
from localspec.trim.search import choose


@dataclass(frozen=True)
class Trimmed:
    tokens: list[int]
    expected: Shares  # the coverage of each size
    held_out: Shares | None
    report: dict[str, Any]  # what `--json` prints


def trim_vocabulary(
    counts: Counts, cost: Cost, whole: int, *, floor: float, weight: float, seed: int
) -> Trimmed:
    """`whole` is the height of the untrimmed head, with any padding."""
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
