"""The one table of learned drafters. Each name is also a module of `localspec.heads`, which does the work.

It lies below that package because settings and `--help` need the names, and must not load any network.
"""

from typing import NamedTuple


class HeadMethod(NamedTuple):
    """What must be known of a method before its module is imported."""

    architecture: str  # of its own GGUF files
    name_hint: str | None = None  # in the name of a head that is not downloaded yet
    rows: int = 0  # the fewest drafted rows that a pass of the target must have room for
    in_target: bool = False  # whether its layers may be in the target's file, so that it needs no draft


HEAD_METHODS = {
    "medusa": HeadMethod("medusa"),
    "mlp_speculator": HeadMethod("mlp_speculator"),
    # It needs the last state of every prompt token, which llama.cpp gives only with logits.
    "eagle": HeadMethod("eagle", "eagle-", rows=31),
    "eagle3": HeadMethod("eagle3", "eagle3"),
    "mtp": HeadMethod("gemma4-assistant", in_target=True),
}


def may_be_in_target(method: str | None) -> bool:
    """Whether this is a head that can do without a draft."""
    return method in HEAD_METHODS and HEAD_METHODS[method].in_target
