"""How much memory a model will take, and how much is left."""

from pathlib import Path

import psutil

from localspec.config.settings import RunnerSettings
from localspec.engine import params
from localspec.engine.header import read_header, shard_names
from localspec.engine.knobs import Knobs
from localspec.engine.machine import memory_bytes
from localspec.models.fetch import fetch, local_path
from localspec.models.progress import Progress

BUDGET_SHARE = 0.8  # of the machine's memory, for all models together
RESERVE_SHARE = 0.05  # with less than this available, memory is short


def default_budget() -> int:
    return int(BUDGET_SHARE * memory_bytes())


def spare_bytes() -> int:
    """What the system can still give, less the reserve. Negative when memory is short."""
    return int(psutil.virtual_memory().available - RESERVE_SHARE * memory_bytes())


def fetch_and_estimate(settings: RunnerSettings, progress: Progress) -> int:
    """The bytes of the weights and caches. The target is fetched; a draft counts if it is here already."""
    path, knobs = fetch(settings.target.ref, progress), settings.target.knobs
    context = knobs.context_length or min(params.trained_context(read_header(path)), params.DEFAULT_CONTEXT)
    total = _footprint(path, knobs, context * settings.n_parallel)
    draft = settings.speculative.draft_for(settings.target.ref)
    if draft and (draft_path := local_path(draft.ref)) and draft_path.suffix == ".gguf":
        total += _footprint(
            draft_path, draft.knobs, (draft.knobs.context_length or context) * settings.n_parallel
        )
    return total


def _footprint(path: Path, knobs: Knobs, tokens: int) -> int:
    weights = sum(path.with_name(name).stat().st_size for name in shard_names(path.name))
    return weights + int(tokens * params.cache_bytes_per_token(knobs, read_header(path)))
