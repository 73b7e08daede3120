"""Fits a long conversation into a context, by leaving out its oldest turns."""

from bisect import bisect_left
from collections.abc import Callable

from localspec.errors import ContextFullError
from localspec.text.messages import normalise
from localspec.text.prompt import Messages


def newest_turns(messages: Messages, count: Callable[[Messages], int], context: int, room: int) -> Messages:
    """The opening system messages, and the turns that leave `room` tokens. The last turn always stays.

    A turn starts with a user's message, so a tool's result stays with its call.
    """
    roles = [message["role"] for message in normalise(messages)]
    first = next((at for at, role in enumerate(roles) if role not in ("system", "developer")), len(roles))
    starts = [first, *(at for at in range(first + 1, len(roles)) if roles[at] == "user")]

    def kept(turn: int) -> Messages:
        return [*messages[:first], *messages[starts[turn] :]]

    def fits(turn: int) -> bool:
        try:
            return count(kept(turn)) + room <= context
        except ContextFullError:
            return False

    return kept(0 if fits(0) else bisect_left(range(len(starts) - 1), True, key=fits))
