"""A short stand-in for a long conversation, with all that a chat template could stumble over.

Some templates compare each message with the others, so trying one on the whole conversation is slow.
"""

from collections.abc import Callable, Hashable
from typing import TypeVar

from localspec.text.messages import Message

Item = TypeVar("Item")
Turn = list[Message]  # a message, and the results after it


def abridged(messages: list[Message]) -> list[Message]:
    """Without the turns, and the exchanges from one user's message to the next, that repeat a shape."""
    turns = _split(messages, lambda message: message["role"] != "tool")
    exchanges = [_varied(each, _shape) for each in _split(turns, lambda turn: turn[0]["role"] == "user")]
    kept = _varied(exchanges, lambda exchange: tuple(map(_shape, exchange)))
    return [message for exchange in kept for turn in exchange for message in turn]


def _split(items: list[Item], begins: Callable[[Item], bool]) -> list[list[Item]]:
    groups: list[list[Item]] = []
    for item in items:
        if not groups or begins(item):
            groups.append([])
        groups[-1].append(item)
    return groups


def _varied(items: list[Item], shape: Callable[[Item], Hashable]) -> list[Item]:
    """The first two, the last two, and the first of each kind of neighbours."""
    shapes = list(map(shape, items))
    firsts = {(shapes[at], shapes[at + 1]): at for at in reversed(range(len(items) - 1))}
    kept = {0, len(items) - 2, *firsts.values()}
    return [item for at, item in enumerate(items) if at in kept or at - 1 in kept]


def _shape(turn: Turn) -> Hashable:
    """All but the words: roles, fields, the form of ids, and which call each result answers."""
    ids = [call["id"] for call in turn[0].get("tool_calls", ())]
    places = {identity: at for at, identity in enumerate(ids)}
    return tuple((len(each) == 9, each.isalnum()) for each in ids), *(
        (
            message["role"],
            frozenset(message),
            bool(message["content"].strip()),
            places.get(message["tool_call_id"]) if message["role"] == "tool" else None,
        )
        for message in turn
    )
