"""Rewrites a schema whose logic llguidance cannot follow as unions of plain objects, arrays and scalars."""

import math
from itertools import permutations
from typing import Any

from localspec.grammar.constraints import pointer
from localspec.grammar.formula import ANYTHING, NOTHING, Formula, formula_of, rule
from localspec.grammar.references import never_ends
from localspec.grammar.schema import MAX_DEPTH, MAX_REFERENCES, UNSUPPORTED, Schema
from localspec.grammar.shape import Possible, Shape, Term, term
from localspec.grammar.solver import EVERYTHING, Solver, TooComplexError

MAX_UNIQUE = 5  # values of a list with uniqueItems, of which every order is written out

_BASE_STEPS, _MOST_STEPS = 5000, 200_000  # a larger schema gets more, so that many small ones cannot stall
_LOST = {
    "oneOf": "oneOf has branches that cannot be told apart. Use anyOf",
    "not": "the values that not leaves cannot be listed. Say what is allowed instead",
    "if": "the values that fail its if cannot be listed. Use anyOf",
}


def rewritten(schema: Schema, possible: Possible) -> tuple[Any, dict[str, Any]]:
    """A schema that allows only values of `schema`, unless that is lenient, and its definitions."""
    writer = _Writer(schema, possible)
    try:
        formula = formula_of(schema)
        root = writer.value(term(formula), 0)
        if root is False or never_ends(root, writer.definitions):
            raise schema.refuse(writer.place_of_fault(formula), "cannot be used: no value matches it.")
    except (TooComplexError, RecursionError):
        raise schema.refuse("#", "combines too many cases to be enforced. Simplify it.") from None
    return root, writer.definitions


class _Writer:
    def __init__(self, schema: Schema, possible: Possible) -> None:
        self._schema, self._possible = schema, possible
        self._solver = Solver(possible, schema.lenient, min(_MOST_STEPS, _BASE_STEPS + 5 * schema.size))
        self._written: dict[frozenset[Formula], Any] = {}
        self.definitions: dict[str, Any] = {}
        self._count = 0

    def value(self, formulas: Term, depth: int) -> Any:
        key = frozenset(formulas)
        if key in self._written:
            return self._written[key]
        shapes = self._shapes(formulas)
        if shapes in ([], EVERYTHING):
            return bool(shapes)
        if not any(shape.kind in ("object", "array") and shape.rules for shape in shapes):
            self._written[key] = self._union(shapes, depth)
            return self._written[key]
        name, self._count = str(self._count), self._count + 1
        if depth > MAX_DEPTH or self._count > 2 * MAX_REFERENCES:
            raise TooComplexError
        self._written[key] = {"$ref": f"#/$defs/{name}"}
        self.definitions[name] = self._union(shapes, depth)
        return self._written[key]

    def place_of_fault(self, formula: Formula) -> str:
        """The place of the innermost part that is needed and has no value by itself."""
        needed = formula.parts if formula.operator == "all" else []
        members = formula.rule.get("properties", {})
        needed = needed + [members[name] for name in formula.rule.get("required", ()) if name in members]
        inner = next((self.place_of_fault(part) for part in needed if self._solver.is_empty((part,))), "#")
        return formula.place if inner == "#" else inner

    def _shapes(self, formulas: Term) -> list[Shape]:
        union = self._solver.solve(formulas)
        assert union is not None
        if lost := union.lost:
            raise self._schema.refuse(lost.place, f"cannot be used: {_LOST.get(lost.keyword, _LOST['not'])}.")
        return union.shapes

    def _union(self, shapes: list[Shape], depth: int) -> Any:
        values = [value for shape in shapes for value in self._values(shape) or ()]
        branches = [{"enum": list({repr(value): value for value in values}.values())}] if values else []
        for shape in shapes:
            self._solver.step()
            if shape.kind == "object":
                new = self._object(shape, depth + 1)
            elif shape.kind == "array":
                new = self._array(shape, depth + 1)
            else:
                new = [shape.scalar_schema()] if shape.values is None else []
            branches += [branch for branch in new if branch not in branches]
        return branches[0] if len(branches) == 1 else {"anyOf": branches} if branches else False

    def _values(self, shape: Shape) -> list[Any] | None:
        if shape.values is not None and shape.kind == "string" and any(shape.each("format")):
            return [v for v in shape.values if self._possible({**shape.scalar_schema(), "const": v})]
        return None if shape.values is None else list(shape.values)

    def _object(self, shape: Shape, depth: int) -> list[dict[str, Any]]:
        names = term(*shape.each("propertyNames"))
        least, most = shape.span("Properties")
        patterns = list(dict.fromkeys(key for keys in shape.each("patternProperties") for key in keys))
        extra = term(*shape.each("additionalProperties"))
        # As where no logic is involved, an object that lists its keys and says no more gets no others.
        asked = [
            name
            for formula in shape.rules
            if "flawed" not in formula.rule
            for name in formula.rule.get("required", ())
        ]
        decided = patterns or any(shape.each("additionalProperties")) or least > len(shape.listed)
        closed = NOTHING in extra or (shape.listed and not decided and set(asked) <= set(shape.listed))
        keys = [*shape.listed, *shape.required, *([] if closed and not patterns else shape.each("absent"))]

        schema: dict[str, Any] = {"type": "object"}
        others = False if closed else self.value(extra, depth)
        matched = {key: self.value(_under_pattern(shape, key), depth) for key in patterns}
        if names and (matched or others is not False):
            fixed, pattern = self._names(shape, names, bool(matched))
            keys += fixed
            if pattern != "":
                matched, others = {pattern: others} if pattern else {}, False
        members = {}
        for name in dict.fromkeys(keys):
            self._solver.step()
            barred = names and self.value((*names, rule(enum=[name])), depth) is False
            members[name] = False if barred else self.value(shape.member(name, self._possible), depth)
        if any(members[name] is False for name in shape.required):
            return []
        if others is False and not matched:
            members = {name: value for name, value in members.items() if value is not False}
            if least > len(members):
                return []
            most = math.inf if most >= len(members) else most
        elif least > len(shape.required) + 1:  # a key could be repeated
            self._cannot(shape, "minProperties", "can be at most one more than the required keys.")
            least = 0
        schema |= {"properties": members, "required": shape.required, "additionalProperties": others}
        schema |= {"patternProperties": matched} if matched else {}
        schema |= {"minProperties": least} if least > len(shape.required) else {}
        return [schema | ({"maxProperties": most} if most < math.inf else {})]

    def _names(self, shape: Shape, names: Term, has_patterns: bool) -> tuple[list[str], str | None]:
        """The fixed names that `propertyNames` allows, and a pattern for the others: "" if any will do."""
        kinds = self._shapes((*names, rule(type=["string"])))
        fixed = [name for kind in kinds for name in self._values(kind) or ()]
        patterns = [_as_pattern(kind) for kind in kinds if kind.values is None]
        if "" in patterns:
            return [], ""
        if None in patterns or has_patterns:
            self._cannot(shape, "propertyNames", UNSUPPORTED)
            return [], ""
        return fixed, "|".join(f"(?:{pattern})" for pattern in patterns) or None

    def _array(self, shape: Shape, depth: int) -> list[dict[str, Any]]:
        least, most = shape.span("Items")
        terms = [shape.item(index) for index in range(shape.prefix_length + 1)]
        *first, rest = items = [self.value(formulas, depth) for formulas in terms]
        most = min(most, items.index(False)) if False in items else most
        if least > most:
            return []
        if any(shape.each("uniqueItems")) and most > 1:
            kinds = [self._values(kind) for kind in self._shapes(terms[0])]
            values = list({(isinstance(v, bool), v): v for kind in kinds for v in kind or ()}.values())
            if not first and None not in kinds and len(values) <= MAX_UNIQUE:
                size = int(min(most, len(values)))
                orders = [[{"const": value} for value in order] for order in permutations(values, size)]
                lists = [
                    {"type": "array", "prefixItems": one, "items": False, "minItems": least} for one in orders
                ]
                return lists if least <= size else []
            self._cannot(shape, "uniqueItems", UNSUPPORTED)
        schema: dict[str, Any] = {"type": "array", **({"prefixItems": first} if first else {}), "items": rest}
        schema |= {"minItems": least} if least else {}
        return [schema | ({"maxItems": most} if most < math.inf else {})]

    def _cannot(self, shape: Shape, keyword: str, problem: str) -> None:
        if not self._schema.lenient:
            place = next(formula.place for formula in shape.rules if keyword in formula.rule)
            raise self._schema.refuse(pointer(place, keyword), problem)


def _under_pattern(shape: Shape, pattern: str) -> Term:
    """What is asked of a key that matches only this pattern. llguidance refuses patterns that overlap."""
    rules = [formula.rule for formula in shape.rules]
    return term(
        *(r.get("patternProperties", {}).get(pattern, r.get("additionalProperties", ANYTHING)) for r in rules)
    )


def _as_pattern(shape: Shape) -> str | None:
    schema = shape.scalar_schema()
    if schema.keys() <= {"type", "pattern"}:
        return str(schema.get("pattern", ""))
    if schema.keys() <= {"type", "minLength", "maxLength"}:
        return f"^(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})$"
    return None
