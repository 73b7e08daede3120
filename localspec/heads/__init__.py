"""Learned drafters: small networks that read the target's hidden states."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from localspec.config.head_methods import HEAD_METHODS, may_be_in_target
from localspec.drafters.heads.base import Head
from localspec.models.gate import judge, require_runnable
from localspec.models.heads.detect import ORDINARY, identify
from localspec.models.heads.resolve import obtain, resolve_head

if TYPE_CHECKING:
    from localspec.engine.knobs import Knobs
    from localspec.engine.model import LlamaModel

__all__ = [
    "ORDINARY", "Head", "identify", "judge", "may_be_in_target", "obtain", "open_head", "require_runnable",
    "resolve_head", "target_needs",
]  # fmt: skip


class TargetNeeds(NamedTuple):
    """How a target must be loaded for a drafter."""

    rows: int  # the fewest drafted rows that a pass must have room for
    load_mtp: bool


def target_needs(method: str, head: Path, target: Path) -> TargetNeeds:
    """What the drafter in the file `head` needs of `target`. One that is no head needs nothing."""
    rows = HEAD_METHODS[method].rows if method in HEAD_METHODS else 0
    return TargetNeeds(rows, may_be_in_target(method) and head == target)


def open_head(method: str, path: Path, target: "LlamaModel", knobs: "Knobs") -> Head:
    """Load a file from `resolve_head`, on the engine's thread."""
    head: Head = import_module(f"localspec.drafters.heads.{method}").open_head(path, target, knobs)
    return head
