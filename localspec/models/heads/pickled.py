"""Parses a pickle into inert values. Python's own unpickler is never used, so no pickle can run code."""

import pickletools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

_ORDERED_DICT = "collections.OrderedDict"
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = ("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE")


class UnsupportedError(Exception):
    """The file is sound, but holds what the message names."""


@dataclass(frozen=True)
class Name:
    """A class or function, by its dotted name."""

    text: str


@dataclass(frozen=True)
class Call:
    """A call that the pickle asks for, which is not made."""

    name: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Reference:
    """Points to data outside the pickle."""

    value: Any


def parse(data: bytes, allowed: Collection[str]) -> Any:
    """Dicts, lists, tuples and scalars as they are, and the `allowed` names as `Name` and `Call`.

    A damaged pickle raises `ValueError`, `LookupError`, `TypeError` or `AttributeError`.
    """
    stack: list[Any] = []
    below: list[list[Any]] = []  # the stacks that marks have put aside
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(data):
        op = opcode.name
        if op in _LITERALS or op in _CONSTANTS:
            stack.append(_CONSTANTS.get(op, argument))
        elif op in ("EMPTY_DICT", "EMPTY_LIST"):
            stack.append({} if op == "EMPTY_DICT" else [])
        elif op in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if op == "MEMOIZE" else argument] = stack[-1]
        elif op in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif op == "MARK":
            below.append(stack)
            stack = []
        elif op in ("TUPLE", "APPENDS", "SETITEMS"):
            items, stack = stack, below.pop()
            _collect(op, items, stack)
        elif op in ("TUPLE1", "TUPLE2", "TUPLE3", "APPEND", "SETITEM"):
            _collect(
                op, [stack.pop() for _ in opcode.stack_before[not op.startswith("TUPLE") :]][::-1], stack
            )
        elif op in ("GLOBAL", "STACK_GLOBAL"):
            parts = str(argument).split(" ") if op == "GLOBAL" else [stack.pop(-2), stack.pop()]
            if (name := ".".join(parts)) != _ORDERED_DICT and name not in allowed:
                raise UnsupportedError(f"the Python object {name[:80]!r}")
            stack.append(Name(name))
        elif op == "REDUCE":
            arguments, name = tuple(stack.pop()[:8]), stack.pop().text
            stack.append({} if name == _ORDERED_DICT else Call(name, arguments))
        elif op == "BINPERSID":
            stack.append(Reference(stack.pop()))
        elif op == "BUILD":  # attributes, such as the `_metadata` of a state dict
            stack.pop()
        elif op not in ("PROTO", "FRAME", "STOP"):
            raise UnsupportedError(f"the pickle instruction {op}")
    return stack.pop()


def _collect(op: str, items: list[Any], stack: list[Any]) -> None:
    if op.startswith("TUPLE"):
        stack.append(tuple(items))
    elif op.startswith("APPEND"):
        stack[-1].extend(items)
    elif all(isinstance(key, str | int) for key in items[::2]):
        stack[-1].update(zip(items[::2], items[1::2], strict=True))
    else:
        raise UnsupportedError("a dict whose keys are not names")
