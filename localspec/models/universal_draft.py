"""The draft model for any target that has no better one."""

from contextlib import suppress

from localspec import storage
from localspec.errors import LocalSpecError
from localspec.models.fetch import local_path
from localspec.models.ref import ModelRef, gigabytes, helpful_draft, resolve

KEY = "smollm2_135m"
NAME = f"{KEY}:q4_0"
_MAX_SHARE = 0.12  # of the target's size: less than for a sibling, which agrees with its target more often


def universal_draft() -> ModelRef:
    """In the quickest quantisation, unless only the registry's default is stored."""
    quick, default = resolve(NAME), resolve(KEY)
    return default if local_path(default) and not local_path(quick) else quick


def is_universal(draft: ModelRef) -> bool:
    return draft.entry is not None and draft.entry.key == KEY


def suitable_draft(target: ModelRef) -> ModelRef | None:
    """The recommended draft if it helps, or else the universal one if the target is large enough."""
    if draft := helpful_draft(target):
        return draft
    if size := gigabytes(target, local_path(target)):
        with suppress(LocalSpecError, OSError):  # the user's registry may have redefined the key
            draft = universal_draft()
            return draft if (gigabytes(draft) or size) <= _MAX_SHARE * size else None
    return None


def automatic_draft(target: ModelRef) -> ModelRef | None:
    """The draft of "auto". The universal one is downloaded only along with a target from the registry."""
    draft = suitable_draft(target)
    if draft is None or local_path(draft) or helpful_draft(target):
        return draft
    return draft if target.entry and not target.entry.path and not local_path(target) else None


def first_hint() -> bool:
    """True once for each data folder. Never if that cannot be written, lest the hint come on every run."""
    folder = storage.home() / "hints" / "v1"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "universal").touch(exist_ok=False)
    except OSError:
        return False
    return True
