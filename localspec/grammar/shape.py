"""One kind of JSON value with the rules that it must meet, and what can be read off them."""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

from localspec.grammar.formula import ANYTHING, NOTHING, Formula
from localspec.grammar.string_formats import FORMATS

Term = tuple[Formula, ...]  # all of them hold
Possible = Callable[
    [dict[str, Any]], bool
]  # whether a schema of scalars, in llguidance's keywords, has a value

COMPARISONS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}
_KINDS = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string"}


def term(*formulas: Formula) -> Term:
    return tuple(dict.fromkeys(formula for formula in formulas if formula is not ANYTHING))


def kind_of(scalar: object) -> str:
    return _KINDS[type(scalar)]


def matches(text: str, pattern: str, possible: Possible) -> bool:
    """By llguidance, since Python's `re` has another syntax and can take exponential time."""
    return possible({"type": "string", "pattern": pattern, "const": text})


def passes(value: Any, rule: dict[str, Any], possible: Possible) -> bool:
    """Whether a scalar meets a rule that allows its kind. `format` is left aside."""
    kind = kind_of(value)
    if "enum" in rule and not any(kind_of(other) == kind and other == value for other in rule["enum"]):
        return False
    if kind == "string":
        fits = rule.get("minLength", 0) <= len(value) <= rule.get("maxLength", math.inf)
        return fits and ("pattern" not in rule or matches(value, rule["pattern"], possible))
    return kind != "number" or (
        ("number" in rule.get("type", ["number"]) or value == int(value))
        and ("multipleOf" not in rule or Fraction(str(value)) % Fraction(str(rule["multipleOf"])) == 0)
        and all(holds(value, rule[key]) for key, holds in COMPARISONS.items() if key in rule)
    )


def member_of(rule: dict[str, Any], name: str, possible: Possible) -> Term:
    """What one rule asks of the value under a key. `absent` and `flawed` do so without listing it."""
    if rule.get("absent") == name:
        return (NOTHING,)
    if name in rule.get("flawed", ()):
        return term(rule["flawed"][name])
    found = [
        part
        for pattern, part in rule.get("patternProperties", {}).items()
        if matches(name, pattern, possible)
    ]
    found += [rule["properties"][name]] if name in rule.get("properties", ()) else []
    return term(*found or [rule.get("additionalProperties", ANYTHING)])


def item_of(rule: dict[str, Any], index: int) -> Formula:
    first = rule.get("prefixItems", [])
    formula: Formula = first[index] if index < len(first) else rule.get("items", ANYTHING)
    return formula


@dataclass(frozen=True)
class Shape:
    kind: str
    rules: Term = ()
    barred: Term = ()  # negations that are still to be applied
    values: tuple[Any, ...] | None = None  # the only ones left, if they can be listed

    def each(self, keyword: str) -> Iterator[Any]:
        return (formula.rule[keyword] for formula in self.rules if keyword in formula.rule)

    def span(self, of: str) -> tuple[int, float]:
        """The least and the most "Items", "Length" or "Properties"."""
        return max(self.each(f"min{of}"), default=0), min(self.each(f"max{of}"), default=math.inf)

    @cached_property
    def required(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.each("required") for name in names))

    @cached_property
    def listed(self) -> list[str]:
        """The keys that some rule describes."""
        return list(dict.fromkeys(name for names in self.each("properties") for name in names))

    @property
    def whole(self) -> bool:
        """Whether a number must be an integer."""
        return any("number" not in kinds for kinds in self.each("type"))

    @property
    def typed(self) -> bool:
        """Whether the schema asked for this kind, and did not merely leave it open."""
        return any("type" in formula.rule or "enum" in formula.rule for formula in self.rules)

    @property
    def prefix_length(self) -> int:
        return max(map(len, self.each("prefixItems")), default=0)

    def member(self, name: str, possible: Possible) -> Term:
        return term(*(part for formula in self.rules for part in member_of(formula.rule, name, possible)))

    def item(self, index: int) -> Term:
        return term(*(item_of(formula.rule, index) for formula in self.rules))

    def scalar_schema(self) -> dict[str, Any]:
        """A string's or a number's rules in llguidance's keywords."""
        schema: dict[str, Any] = {"type": "integer" if self.kind == "number" and self.whole else self.kind}
        if self.kind == "string":
            bounds = {"minLength": max, "maxLength": min}
            more = [{"pattern": pattern} for pattern in dict.fromkeys(self.each("pattern"))]
            more += [FORMATS[name] for name in dict.fromkeys(self.each("format"))]
        else:
            bounds = {key: max if "inimum" in key else min for key in COMPARISONS}
            more = [{"multipleOf": step} for step in dict.fromkeys(self.each("multipleOf"))]
        schema |= {
            key: tightest(given) for key, tightest in bounds.items() if (given := list(self.each(key)))
        }
        return schema | (more[0] if len(more) == 1 else {"allOf": more} if more else {})
