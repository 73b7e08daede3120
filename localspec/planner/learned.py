"""What a planner has learned of one model on one machine, kept for the next process.

It is numbers and drafters' names: nothing of any prompt or reply. A lost or damaged file costs only speed.
"""

import logging
from collections import deque
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from localspec.errors import StorageError
from localspec.planner.budget import BUCKET_SIZE, BUCKETS
from localspec.planner.costs import TERMS
from localspec.planner.search import Planner
from localspec.planner.tuning import read_stored, stored_file, write_stored

log = logging.getLogger("localspec")

KNOBS = {"n_threads", "flash_attn", "cache_type_k", "cache_type_v", "gpu_layers"}  # that change a pass's cost

Odds = Annotated[float, Field(ge=-100, le=100)]
Share = Annotated[float, Field(ge=0, le=1)]
# The weights of `Costs` after the first, as multiples of it. The speed itself is measured in each process.
Shape = Annotated[
    list[Annotated[float, Field(ge=-8, le=8)]], Field(min_length=TERMS - 1, max_length=TERMS - 1)
]
EachBucket = Field(min_length=BUCKETS, max_length=BUCKETS)


class BudgetMemory(BaseModel):
    costs: Shape
    tried: bool
    idle_seconds: Annotated[float, Field(ge=0, le=1e12)]
    profit: Annotated[float, Field(ge=0, le=100)] | None
    usual_reply: Annotated[float, Field(ge=0, le=2**31)]
    trust: Odds
    outcomes: Annotated[list[list[Odds]], EachBucket]
    prior_weights: Annotated[list[Annotated[float, Field(gt=1e-9, le=1)]], EachBucket]


class Memory(BaseModel):
    version: Literal[1] = 1
    costs: Shape
    edge: Share  # the ledger's saving
    # A drafter, its role, a term, and then the weight and its variance.
    calibration: list[tuple[str, str, Annotated[int, Field(ge=0, le=5)], Odds, Annotated[float, Field(ge=0)]]]
    budget: BudgetMemory | None


_PLAIN_FIELDS = ("tried", "idle_seconds", "profit", "usual_reply", "trust", "prior_weights")


def memory_file(facts: object) -> Path:
    """`facts`: all that the costs and the chances depend on, other than the CPU."""
    return stored_file("planner/v1", facts)


def recall(planner: Planner, file: Path) -> None:
    memory = read_stored(file, Memory, "It will be learned again.")
    if memory is None:
        return
    planner.costs.restore(memory.costs)
    planner.ledger.saving = memory.edge
    for name, role, term, weight, variance in memory.calibration:
        planner.calibration.restore((name, role, term), weight, variance)
    if (budget := planner.budget) and memory.budget:
        budget.costs.restore(memory.budget.costs)
        budget.outcomes = [deque(each, BUCKET_SIZE) for each in memory.budget.outcomes]
        for name in _PLAIN_FIELDS:
            setattr(budget, name, getattr(memory.budget, name))


def remember(planner: Planner, file: Path) -> None:
    """Of two processes that share a file, the last to end wins. One that decoded nothing is left out."""
    if not planner.ledger.rounds:
        return
    calibration, budget = planner.calibration, planner.budget
    values = {
        "costs": planner.costs.shape,
        "edge": planner.ledger.saving,
        "calibration": [
            (*key, value, calibration.variances[key]) for key, value in calibration.weights.items()
        ],
        "budget": budget
        and {"costs": budget.costs.shape, "outcomes": list(map(list, budget.outcomes))}
        | {name: getattr(budget, name) for name in _PLAIN_FIELDS},
    }
    try:
        write_stored(file, Memory.model_validate(values))
    except (StorageError, ValidationError) as error:  # a read-only folder; timings that made no sense
        log.debug("What the planner learned is not kept. %s", error)
