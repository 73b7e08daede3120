"""What `localspec tune` found for a model file on this CPU, and how it fills in a runner's settings."""

import hashlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, Field

from localspec import storage
from localspec.config.settings import ModelSettings, RunnerSettings
from localspec.engine import FirstCount, Knobs
from localspec.errors import LocalSpecError
from localspec.machine import cpu_name, physical_cores
from localspec.models.fetch import local_path
from localspec.models.ref import resolve

log = logging.getLogger("localspec")

_COST_KNOBS = {"n_threads", "flash_attn", "cache_type_k", "cache_type_v"}

Stored = TypeVar("Stored", bound=BaseModel)
Timing = tuple[
    Annotated[int, Field(ge=1, le=2**24)],  # rows
    Annotated[int, Field(ge=0, le=2**24)],  # cached tokens
    Annotated[float, Field(gt=0, lt=1e6)],  # seconds
]


class Tuned(BaseModel):
    version: Literal[1] = 1
    knobs: Knobs  # as measured
    timings: tuple[Timing, ...]
    drafts_compared: bool  # False: `draft` is not a finding
    draft: str | None = None


@dataclass(frozen=True)
class InForce:
    """The user's settings with the gaps filled, the draft model to load, and seeds for the planner."""

    settings: RunnerSettings
    draft: ModelSettings | None
    timings: tuple[Timing, ...] = ()
    file: Path | None = None


def in_force(settings: RunnerSettings) -> InForce:
    speculative, target = settings.speculative, settings.target
    draft, path = speculative.draft_for(target.ref), local_path(target.ref)
    if path is None or not path.is_file():
        return InForce(settings, draft)
    file = tuned_file(path, target.knobs)
    tuned = read_stored(file, Tuned, "Run `localspec tune` to replace it.")
    if tuned is None:
        return InForce(settings, draft)
    knobs = target.knobs.model_copy(
        update={"n_threads": target.knobs.n_threads or FirstCount(tuned.knobs.n_threads)}
    )
    settings = settings.model_copy(update={"target": target.model_copy(update={"knobs": knobs})})
    unset = speculative.draft is None and speculative.recommend_draft
    if tuned.drafts_compared and speculative.method == "auto" and unset:
        draft = _tuned_draft(tuned.draft, speculative.draft_knobs, draft) if tuned.draft else None
    alike = knobs.model_dump(include=_COST_KNOBS) == tuned.knobs.model_dump(include=_COST_KNOBS)
    return InForce(settings, draft, tuned.timings if alike else (), file)


def _tuned_draft(name: str, knobs: Knobs, otherwise: ModelSettings | None) -> ModelSettings | None:
    try:
        if local_path(ref := resolve(name)):
            return ModelSettings(ref=ref, knobs=knobs)
    except LocalSpecError:
        pass
    log.warning("The tuned draft %s is gone. Run `localspec tune` again.", name)
    return otherwise


def tuned_file(model: Path, knobs: Knobs) -> Path:
    return stored_file("tuned", [storage.file_identity(model), knobs.gpu_layers])


def stored_file(folder: str, facts: object) -> Path:
    """Where to keep measurements that hold for these facts, on this CPU with the cores now available."""
    key = json.dumps([facts, cpu_name(), physical_cores()], sort_keys=True)
    return storage.home() / folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def read_stored(file: Path, kind: type[Stored], remedy: str) -> Stored | None:
    """None if there is no such file or, with a notice, if it is damaged or newer than `kind`."""
    problem = "is damaged"
    try:
        data = json.loads(file.read_bytes())
        if data["version"] > kind.model_fields["version"].default:
            problem = "is from a newer localspec"
        return kind.model_validate(data)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        problem = "cannot be read"
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    log.warning("%s %s, and is ignored. %s", file, problem, remedy)
    return None


def write_stored(file: Path, value: BaseModel) -> None:
    with storage.atomic_path(file) as partial:
        partial.write_text(json.dumps(value.model_dump()), "utf-8")
