"""Turns a formula into a union of shapes, which needs no negation.

A value is kept from matching a schema by giving it a flaw: a missing key, a number out of range. Every flaw
is added as a rule, so no shape has an invalid value. Where no flaw can be written, valid values are left out.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from localspec.grammar.formula import ANYTHING, KEYWORDS, NOTHING, Formula, rule
from localspec.grammar.gbnf import regex_literal
from localspec.grammar.shape import (
    COMPARISONS,
    Possible,
    Shape,
    Term,
    item_of,
    kind_of,
    member_of,
    passes,
    term,
)

MAX_SHAPES = 300  # for one value
_POSITIONS = 3  # the item that `contains` asks for is among the first few
_LONGEST_BARRED = 100  # characters of a string that can be excluded

_VALUES: dict[str, tuple[Any, ...]] = {"null": (None,), "boolean": (True, False)}
EVERYTHING = [Shape(kind, values=_VALUES.get(kind)) for kind in KEYWORDS]
_OPPOSITES = dict(zip(COMPARISONS, reversed(COMPARISONS), strict=True))


class TooComplexError(Exception):
    """A schema takes more steps to solve than it is given, or has more than `MAX_SHAPES`."""


class Union(NamedTuple):
    shapes: list[Shape]
    lost: Formula | None = None  # a negation that took away a whole shape which may have had valid values


class Solver:
    """With `lenient`, a negation that would lose a shape is not applied to it, so invalid values remain."""

    def __init__(self, possible: Possible, lenient: bool, steps: int) -> None:
        self.possible, self._lenient = possible, lenient
        self._solved: dict[frozenset[Formula], Union | None] = {}
        self._steps_left = steps
        self._inexact = False  # whether the negation at hand has left out values

    def solve(self, formulas: Term) -> Union | None:
        """None while the same formulas are being solved further up."""
        key = frozenset(formulas)
        if key not in self._solved:
            self._solved[key], outer = None, self._inexact
            self._solved[key] = self._solve(formulas)
            self._inexact = outer
        return self._solved[key]

    def is_empty(self, formulas: Term) -> bool:
        """Whether no value is found and none was lost. That is still no proof that none exists."""
        union = self.solve(formulas)
        return union is not None and not union.shapes and not union.lost

    def step(self) -> None:
        self._steps_left -= 1
        if self._steps_left < 0:
            raise TooComplexError

    def _solve(self, formulas: Term) -> Union:
        whole, found, lost, untyped = Formula("all", list(formulas)), [], None, None
        for start in EVERYTHING:
            for shape in filter(self._can_be, self._meet(start, whole)):
                shapes = [replace(shape, barred=())]
                for negation in shape.barred:
                    self._inexact = False
                    left = _few(new for old in shapes for new in self._fail(old, negation.parts[0]))
                    if shapes and not left and self._inexact:
                        if self._lenient:
                            continue
                        lost, untyped = (lost or negation, untyped) if shape.typed else (lost, negation)
                    shapes = left
                found += shapes
        return Union(_few(found), lost or (None if found else untyped))

    def _meet(self, shape: Shape, formula: Formula) -> list[Shape]:
        """The part of `shape` that meets `formula`. Negations wait until all the rules are known."""
        self.step()
        if formula.operator == "not":
            return [replace(shape, barred=term(*shape.barred, formula))]
        if formula.operator == "any":
            return _few(new for part in formula.parts for new in self._meet(shape, part))
        if formula.operator == "rule":
            return self._with_rule(shape, formula)
        shapes = [shape]
        for part in formula.parts:
            shapes = _few(new for old in shapes for new in self._meet(old, part))
        return shapes

    def _with_rule(self, shape: Shape, formula: Formula) -> list[Shape]:
        given, values = formula.rule, shape.values
        if not _allows(given, shape.kind):
            return []
        if not given.keys() & {"type", "enum", *KEYWORDS[shape.kind]} or formula in shape.rules:
            return [shape]
        rules, checks = (*shape.rules, formula), [formula]
        if values is None and "enum" in given:
            values, checks = tuple(v for v in given["enum"] if kind_of(v) == shape.kind), list(shape.rules)
        if values is not None:
            values = tuple(v for v in values if all(passes(v, one.rule, self.possible) for one in checks))
        shape = replace(shape, rules=rules, values=values)
        if shape.kind == "array" and "contains" in given:
            return [_with(shape, _item_at(index, given["contains"])) for index in range(_POSITIONS)]
        return [] if values == () else [shape]

    def _can_be(self, shape: Shape) -> bool:
        self.step()
        if shape.values is not None:
            return bool(shape.values)
        if shape.kind == "object":
            least, most = shape.span("Properties")
            needed = (shape.member(name, self.possible) for name in shape.required)
            return max(least, len(shape.required)) <= most and not any(map(self.is_empty, needed))
        if shape.kind == "array":
            least, most = shape.span("Items")
            needed = (shape.item(index) for index in range(min(least, shape.prefix_length + 1)))
            return least <= most and not any(map(self.is_empty, needed))
        schema = shape.scalar_schema()
        return len(schema) == 1 or self.possible(schema)

    def _fail(self, shape: Shape, formula: Formula) -> list[Shape]:
        """Parts of `shape` that are sure to fail `formula`."""
        self.step()
        if formula.operator == "assumed":
            self._inexact = True
            return []
        if formula.operator == "rule":
            return self._break_rule(shape, formula.rule)
        if formula.operator == "all":
            found = []
            for part in formula.parts:
                flawed = self._fail(shape, part)
                if shape in flawed:
                    return [shape]
                found += flawed
            return _few(found)
        if formula.operator == "any":
            return self._fail_all([shape], formula.parts)
        met = filter(self._can_be, self._meet(shape, formula.parts[0]))
        return _few(
            new
            for old in met
            for new in self._fail_all([replace(old, barred=())], [one.parts[0] for one in old.barred])
        )

    def _fail_all(self, shapes: list[Shape], formulas: list[Formula]) -> list[Shape]:
        for formula in formulas:
            shapes = _few(new for old in shapes for new in self._fail(old, formula))
        return shapes

    def _break_rule(self, shape: Shape, given: dict[str, Any]) -> list[Shape]:
        if not _allows(given, shape.kind):
            return [shape]
        # A validator may take these for annotations, or they fail in ways that no rule can describe.
        self._inexact |= bool(
            {"format", "uniqueItems", "propertyNames"} & KEYWORDS[shape.kind] & given.keys()
        )
        if shape.values is not None:
            values = tuple(value for value in shape.values if not passes(value, given, self.possible))
            return [replace(shape, values=values)] if values else []
        if shape.kind == "object":
            return self._break_object(shape, given)
        if shape.kind == "array":
            return self._break_array(shape, given)
        if "enum" in given:
            named = [value for value in given["enum"] if kind_of(value) == shape.kind]
            barred = [v for v in named if all(passes(v, own.rule, self.possible) for own in shape.rules)]
            return self._flawed(shape, self._other_than(barred)) if barred else [shape]
        if shape.kind == "string":
            if "pattern" in given and given["pattern"] not in shape.each("pattern"):
                # llguidance's formats are narrower than the real ones, but it writes no other strings.
                if not self._can_be(_with(shape, rule(pattern=given["pattern"]))):
                    return [shape]
                self._inexact = True
            return self._flawed(shape, _outside(shape, given, "Length"))
        self._inexact |= "multipleOf" in given or not (
            "number" in given.get("type", ["number"]) or shape.whole
        )
        bounds = {key: given[key] for key in COMPARISONS if key in given}
        self._inexact |= any(abs(bound) > 2**53 for bound in bounds.values())  # those were rounded
        flaws = [rule(**{_OPPOSITES[key]: bound}) for key, bound in bounds.items() if abs(bound) <= 2**53]
        return self._flawed(shape, flaws)

    def _other_than(self, values: list[Any]) -> list[Formula]:
        if not isinstance(values[0], str):
            edges = pairwise([None, *sorted(set(values)), None])
            gaps = [{"exclusiveMinimum": low, "exclusiveMaximum": high} for low, high in edges]
            return [rule(**{key: edge for key, edge in gap.items() if edge is not None}) for gap in gaps]
        if max(map(len, values)) > _LONGEST_BARRED:
            self._inexact = True
            return []
        return [rule(pattern=_all_but(values))]

    def _break_object(self, shape: Shape, given: dict[str, Any]) -> list[Shape]:
        missing = [name for name in given.get("required", ()) if name not in shape.required]
        for name in missing:  # a key that this shape has no use for: one flaw covers it all
            unused = bool(shape.listed) and name not in shape.listed
            if self.is_empty(shape.member(name, self.possible)) or unused:
                return [_with(shape, _absent(name))]
        flaws = [*map(_absent, missing), *_outside(shape, given, "Properties")]
        for name in dict.fromkeys([*shape.required, *shape.listed]):
            own = shape.member(name, self.possible)
            for part in member_of(given, name, self.possible):
                self.step()
                if part not in own and self._has_values((*own, part.opposite)):
                    flaws.append(_member(name, part.opposite))
                    if name in shape.required and self.is_empty((*own, part)):
                        return self._flawed(shape, flaws[-1:])
        if found := self._flawed(shape, flaws):
            return found
        # Only now a key that the shape does not list, with a value that is wrong for the other schema.
        if given.keys() & {"additionalProperties", "patternProperties"}:
            self._inexact |= NOTHING not in shape.each("additionalProperties") or any(
                shape.each("patternProperties")
            )
        others = [
            (name, part) for name, part in given.get("properties", {}).items() if name not in shape.listed
        ]
        usable = [
            (n, p) for n, p in others if self._has_values((*shape.member(n, self.possible), p.opposite))
        ]
        return self._flawed(shape, [_member(name, part.opposite) for name, part in usable])

    def _break_array(self, shape: Shape, given: dict[str, Any]) -> list[Shape]:
        flaws = _outside(shape, given, "Items")
        if "contains" in given:
            flaws.append(rule(items=given["contains"].opposite))
        for index in range(max(shape.prefix_length, len(given.get("prefixItems", ()))) + 1):
            own, part = shape.item(index), item_of(given, index)
            if part is not ANYTHING and part not in own and self._has_values((*own, part.opposite)):
                flaws.append(_item_at(index, part.opposite))
        return self._flawed(shape, flaws)

    def _has_values(self, formulas: Term) -> bool:
        union = self.solve(term(*formulas))
        self._inexact |= bool(union and union.lost)
        return union is None or (bool(union.shapes) and not union.lost)

    def _flawed(self, shape: Shape, flaws: list[Formula]) -> list[Shape]:
        return [new for flaw in flaws if self._can_be(new := _with(shape, flaw))]


def _few(shapes: Iterable[Shape]) -> list[Shape]:
    found: dict[Shape, None] = {}
    for shape in shapes:
        found[shape] = None
        if len(found) > MAX_SHAPES:
            raise TooComplexError
    return list(found)


def _allows(given: dict[str, Any], kind: str) -> bool:
    if "enum" in given and kind not in map(kind_of, given["enum"]):
        return False
    return "type" not in given or kind in given["type"] or (kind == "number" and "integer" in given["type"])


def _with(shape: Shape, flaw: Formula) -> Shape:
    return replace(shape, rules=(*shape.rules, flaw))


def _absent(name: str) -> Formula:
    return rule(absent=name)


def _member(name: str, value: Formula) -> Formula:
    return rule(required=[name], flawed={name: value})


def _item_at(index: int, value: Formula) -> Formula:
    return rule(minItems=index + 1, prefixItems=[*[ANYTHING] * index, value])


def _outside(shape: Shape, given: dict[str, Any], of: str) -> list[Formula]:
    """Rules for too few and too many "Items", "Length" or "Properties"."""
    least, most = given.get(f"min{of}", 0), given.get(f"max{of}", math.inf)
    few = [rule(**{f"max{of}": least - 1})] if least else []
    return few + ([rule(**{f"min{of}": most + 1})] if most < shape.span(of)[1] else [])


def _all_but(texts: list[str]) -> str:
    """A pattern for every other string: one that stops short of these, or leaves them at some character."""
    following: dict[str, set[str]] = {}
    for text in texts:
        for end in range(len(text) + 1):
            following.setdefault(text[:end], set()).update(text[end : end + 1])

    def choices() -> Iterator[str]:
        for start, characters in following.items():
            other = f"[^{regex_literal(''.join(sorted(characters)))}]" if characters else "."
            yield f"{regex_literal(start)}(?:{other}.*){'' if start in texts else '?'}"

    return f"^(?s:{'|'.join(choices())})$"
