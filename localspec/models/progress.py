"""How long jobs report their progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int | None], None]
"""Called with what is being done, the bytes done so far, and the total if it is known."""


def silent(what: str, done: int, total: int | None) -> None:
    """The `Progress` of a caller that gave none."""
