"""The grammar of nested values, for syntaxes that are like JSON but spell strings and keys otherwise."""

from abc import ABC, abstractmethod
from typing import Any

from localspec.grammar.lark import Lark
from localspec.text.calls.parameters import Parameters, Schema, bounds, members, scalars

_MOST_RULES = 400  # llguidance follows one rule into the next on the native stack
_ANYTHING: list[dict[str, Any]] = [
    {"enum": [None, True, False]},
    *({"type": t} for t in ("string", "number", "array", "object")),
]


class Values(ABC):
    """Rules for the values of one function. Each schema gets its name first, since it may contain itself."""

    comma: str
    any_key: str  # with its colon

    def __init__(self, lark: Lark, parameters: Parameters) -> None:
        self._lark, self._parameters = lark, parameters
        self._names: dict[int, str] = {}
        self._todo: list[Schema] = []
        self._members = 0

    @abstractmethod
    def scalar(self, value: object) -> str | None:
        """None if it has to be written as JSON."""

    @abstractmethod
    def string(self, shortest: int, longest: int | None) -> str: ...

    @abstractmethod
    def key(self, name: str) -> str:
        """With its colon."""

    def rule(self, schema: Schema) -> str:
        name = self._name(schema)
        while self._todo:
            self._define(self._todo.pop(0))
        return name

    def _name(self, schema: Schema) -> str:
        if id(schema) not in self._names:
            self._names[id(schema)] = self._lark.new_name()
            self._todo.append(schema)
        return self._names[id(schema)]

    def _define(self, schema: Schema) -> None:
        branches = self._parameters.branches(schema)
        written = [(branch, self._branch(branch)) for branch in (_ANYTHING if {} in branches else branches)]
        choices = [expression for _, expression in written if expression]
        if (others := [branch for branch, expression in written if not expression]) or not choices:
            choices.append(self._lark.rule(self._parameters.json({"anyOf": others})))
        self._lark.define(self._names[id(schema)], " | ".join(choices))

    def _branch(self, branch: dict[str, Any]) -> str | None:
        """None if it has to be written as JSON."""
        if (fixed := [self.scalar(value) for value in scalars(branch) or ()]) and all(fixed):
            return " | ".join(map(str, fixed))
        if lengths := bounds(branch, "string"):
            return self.string(*lengths)
        if len(self._names) + self._members > _MOST_RULES:
            return None
        if (counts := bounds(branch, "array")) and branch.get("items") is not False:
            return self._sequence("[]", self._name(branch.get("items", True)), *counts)
        if (listed := members(branch)) is not None:
            self._members += len(listed)
            each = [(f"{self.key(name)} {self._name(schema)}", required) for name, schema, required in listed]
            return f'"{{" {self._lark.any_order(each, self.comma)} "}}"'
        if branch.get("type") == "object" and branch.keys() <= {"type", "additionalProperties"}:
            values = branch.get("additionalProperties", True)
            if values is not False:
                return self._sequence("{}", f"{self.any_key} {self._name(values)}", 0, None)
        return None

    def _sequence(self, brackets: str, item: str, least: int, most: int | None) -> str:
        count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        more = f"({self.comma} {item}){count}" if most != 1 else ""
        inside = "" if most == 0 else f"({item} {more}){'' if least else '?'}"
        return f'"{brackets[0]}" {inside} "{brackets[1]}"'
