"""What each method's `open_head(path, target, knobs)` returns."""

from typing import Any, Protocol

from localspec.drafters.base import CostlyDrafter


class Head(Protocol):
    """A learned drafter's weights, which the slots share. Only `interrupt` is safe from other threads."""

    @property
    def depth(self) -> int | None:
        """The most tokens that it can predict; None if it has no limit."""

    def drafter(self, slot: int) -> CostlyDrafter:
        """The drafter for one of the target's slots. Its name is the method's."""

    def interrupt(self, on: bool = True) -> None:
        """While on, its work ends at once with CancelledError."""

    def describe(self) -> dict[str, Any]:
        """What is loaded and the settings in force, as JSON values."""

    def close(self) -> None:
        """Free it, before the target."""
