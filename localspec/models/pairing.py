"""Whether a model's recommended draft is small enough to speed it up."""

import re
from contextlib import suppress

from localspec.models.ref import ModelRef, recommended_draft

MAX_SHARE = 0.2  # of the target's size


def helpful_draft(target: ModelRef) -> ModelRef | None:
    """The recommended draft, unless it is known to be too large."""
    draft = recommended_draft(target)
    if draft is None:
        return None
    ours, theirs = _gigabytes(target), _gigabytes(draft)
    return None if ours and theirs and theirs > MAX_SHARE * ours else draft


def _gigabytes(ref: ModelRef) -> float | None:
    """The size of a local file, or else the recorded size, scaled to the quantisation."""
    if ref.path and not re.search(r"-of-\d+\.gguf$", ref.path.name):
        with suppress(OSError):
            return ref.path.stat().st_size / 1e9
    if ref.entry is None or ref.entry.size_gb is None:
        return None
    wanted, recorded = _bits(ref.quant), _bits(ref.entry.quant)
    return ref.entry.size_gb * (wanted / recorded if wanted and recorded else 1)


def _bits(quant: str | None) -> float | None:
    """Roughly, for each weight: the number in the name, and half a bit for scales."""
    number = re.search(r"\d+", quant or "")
    return int(number[0]) + 0.5 if number else None
