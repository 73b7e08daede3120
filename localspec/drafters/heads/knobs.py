"""Most of a draft model's knobs mean nothing to a head."""

import logging
from collections.abc import Collection

from localspec.engine.knobs import Knobs

log = logging.getLogger("localspec")


def note_unused(knobs: Knobs, method: str, used: Collection[str]) -> None:
    """Give a notice of every knob that was changed from its default and is not among `used`."""
    if unused := [name for name in knobs.model_dump(exclude_defaults=True) if name not in used]:
        log.warning("The %s head has no use for the draft's %s.", method, " and ".join(unused))
