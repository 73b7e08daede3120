"""A checked schema as logic: rules about one value, joined by all, any and not."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from localspec.grammar.schema import Schema

KEYWORDS = {  # those that a rule can have for each kind of value, besides `type` and `enum`
    "object": {"properties", "patternProperties", "additionalProperties", "propertyNames", "required"}
    | {"minProperties", "maxProperties"},
    "array": {"prefixItems", "items", "minItems", "maxItems", "uniqueItems", "contains"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"},
    "boolean": set[str](),
    "null": set[str](),
}
_LOCAL = {"type"}.union(*KEYWORDS.values())


@dataclass(eq=False)
class Formula:
    """An "assumed" part has to hold, but a value that fails it may still be valid under the real schema."""

    operator: Literal["all", "any", "not", "assumed", "rule"]
    parts: list["Formula"] = field(default_factory=list)
    rule: dict[str, Any] = field(default_factory=dict)  # with formulas for subschemas; `enum` has scalars
    place: str = "#"
    keyword: str = "not"  # for a negation, the keyword that it comes from

    @cached_property
    def opposite(self) -> "Formula":
        """Always the same object, so that the work on a recursive schema comes to an end."""
        return self.parts[0] if self.operator == "not" else Formula("not", [self], place=self.place)


ANYTHING, NOTHING = Formula("all"), Formula("any")


def rule(**keywords: Any) -> Formula:
    return Formula("rule", rule=keywords)


def formula_of(schema: Schema) -> Formula:
    return _Writer(schema).formula(schema.root)


class _Writer:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._defined: dict[str, Formula] = {}

    def formula(self, node: Any) -> Formula:
        if isinstance(node, bool):
            return ANYTHING if node else NOTHING
        place, read = self._schema.places[id(node)], self.formula

        def without(part: Formula, keyword: str) -> Formula:
            return Formula("not", [part], place=place, keyword=keyword)

        local = self._local(node)
        parts = [Formula("rule", rule=local, place=place)] if local else []
        parts += [_one_of([node["const"]])] if "const" in node else []
        parts += [_one_of(node["enum"])] if "enum" in node else []
        parts += map(read, node.get("allOf", ()))
        if "anyOf" in node:
            parts.append(Formula("any", list(map(read, node["anyOf"]))))
        if "oneOf" in node:
            branches = list(map(read, node["oneOf"]))
            barred = [without(branch, "oneOf") for branch in branches]
            only = [Formula("all", [one, *barred[:at], *barred[at + 1 :]]) for at, one in enumerate(branches)]
            parts.append(Formula("any", only))
        if "not" in node:
            parts.append(without(read(node["not"]), "not"))
        if "if" in node and node.keys() & {"then", "else"}:
            test, then, other = (read(node.get(key, True)) for key in ("if", "then", "else"))
            parts.append(_either(test, then, without(test, "if"), other))
        for name, needs in node.get("dependencies", ()):
            then = rule(required=needs) if isinstance(needs, list) else read(needs)
            present = rule(type=["object"], required=[name])
            parts.append(_either(present, then, without(present, "dependencies"), ANYTHING))
        if id(node) in self._schema.incomplete:
            parts.append(Formula("assumed", [ANYTHING]))
        if "$ref" in node:
            if parts and self._schema.old_draft:  # where all that stands beside a $ref is ignored
                parts = [Formula("assumed", parts)]
            parts.insert(0, self._reference(node["$ref"].rpartition("/")[2]))
        return parts[0] if len(parts) == 1 else Formula("all", parts, place=place) if parts else ANYTHING

    def _reference(self, name: str) -> Formula:
        if name not in self._defined:
            self._defined[name] = Formula("all")
            self._defined[name].parts.append(self.formula(self._schema.definitions[name]))
        return self._defined[name]

    def _local(self, node: dict[str, Any]) -> dict[str, Any]:
        local = {key: value for key, value in node.items() if key in _LOCAL}
        if isinstance(local.get("items"), list):
            local["prefixItems"], local["items"] = local["items"], node.get("additionalItems", True)
        if isinstance(local.get("type"), str):
            local["type"] = [local["type"]]
        for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(local.get(exclusive), bool) and local.pop(exclusive) and bound in local:
                local[exclusive] = local.pop(bound)
        for key, value in local.items():
            if key in ("properties", "patternProperties"):
                local[key] = {name: self.formula(child) for name, child in value.items()}
            elif key == "prefixItems":
                local[key] = list(map(self.formula, value))
            elif key in ("items", "additionalProperties", "propertyNames", "contains"):
                local[key] = self.formula(value)
        return local


def _either(test: Formula, then: Formula, fails: Formula, other: Formula) -> Formula:
    return Formula("any", [Formula("all", [test, then]), Formula("all", [fails, other])])


def _one_of(values: list[Any]) -> Formula:
    scalars = [value for value in values if not isinstance(value, dict | list)]
    parts = [rule(enum=scalars)] if scalars else []
    for value in values:
        if isinstance(value, dict):
            members = {name: _one_of([member]) for name, member in value.items()}
            parts.append(
                rule(type=["object"], properties=members, required=list(value), additionalProperties=NOTHING)
            )
        elif isinstance(value, list):
            items = [_one_of([item]) for item in value]
            parts.append(rule(type=["array"], prefixItems=items, items=NOTHING, minItems=len(value)))
    return parts[0] if len(parts) == 1 else Formula("any", parts)
