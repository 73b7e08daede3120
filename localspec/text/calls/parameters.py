"""Takes a function's JSON schema apart, for formats that do not write arguments as JSON.

Only the common shapes are recognised. Any other part stays JSON, which llguidance holds to the schema.
"""

from collections.abc import Mapping
from typing import Any

from localspec.config.tools import Function
from localspec.grammar.json_rules import arguments_json

Schema = Any  # a mapping or a boolean

_NUMERIC = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_BY_TYPE = {
    "null": set(),
    "boolean": set(),
    "integer": _NUMERIC,
    "number": _NUMERIC,
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "additionalItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"minProperties", "maxProperties"},
}
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
_KEYWORDS = {"type", "enum", "const"}.union(_COMBINING, *_BY_TYPE.values())
_SCALARS: dict[str, list[type]] = {
    "null": [type(None)],
    "boolean": [bool],
    "integer": [int],
    "number": [int, float],
    "string": [str],
}
_MOST_STEPS = 200  # in unfolding references and unions
_MOST_PROPERTIES = 200
_LONGEST_BOUND = 10_000


class Parameters:
    """The parameters of a function, as `Grammars.check_arguments` rewrites them.

    That leaves only the keywords above, and every reference names an entry of the root's `$defs`.
    """

    def __init__(self, function: Function) -> None:
        self.root = function["parameters"]

    def branches(self, schema: Schema) -> list[dict[str, Any]]:
        """`schema` as a union, without annotations. Fixed scalars become {"enum": [...]}."""
        done: list[dict[str, Any]] = []
        todo = [schema]
        for _ in range(_MOST_STEPS):
            if not todo:
                return done
            if (part := todo.pop()) is False:
                continue
            part = {} if part is True else {key: value for key, value in part.items() if key in _KEYWORDS}
            if part.keys() - {"type"} == {"$ref"} and self._adds_nothing(part):
                todo.append(self._target(part["$ref"]))
            elif part.keys() == {"anyOf"}:
                todo += reversed(part["anyOf"])
            elif part.keys() & _COMBINING:
                done.append(part)
            else:
                done += _by_type(part)
        return [{"allOf": [schema]}]

    def json(self, schema: Schema | None = None) -> str:
        """The Lark expression for `schema`, by default the whole, as JSON with keys in any order."""
        return arguments_json(self.root, schema)

    def _adds_nothing(self, part: Mapping[str, Any]) -> bool:
        target = self._target(part["$ref"])
        return "type" not in part or (isinstance(target, dict) and target.get("type") == part["type"])

    def _target(self, reference: str) -> Schema:
        return self.root["$defs"][reference.removeprefix("#/$defs/")]


def arguments_schema(function: Function) -> dict[str, Any]:
    """A function takes an object. One that lists no parameters takes none, unless it says so."""
    schema: dict[str, Any] = {**(function.get("parameters") or {"properties": {}}), "type": "object"}
    empty = schema.get("properties") == {} and _lists_all(schema)
    return {"additionalProperties": False, **schema} if empty else schema


def members(branch: Mapping[str, Any]) -> list[tuple[str, Schema, bool]] | None:
    """(name, schema, required) for each property, if the branch is an object that is just a list of them."""
    if branch.get("type") != "object" or not _lists_all(branch):
        return None
    properties, required = branch["properties"], branch.get("required", ())
    if len(properties) > _MOST_PROPERTIES or (not properties and branch.get("additionalProperties", True)):
        return None
    return [(name, schema, name in required) for name, schema in properties.items() if schema is not False]


def listed_arguments(parameters: Parameters) -> list[tuple[str, Schema, bool]] | None:
    """The `members` of a function's parameters, if they are a plain list."""
    branches = parameters.branches(parameters.root)
    return members(branches[0]) if len(branches) == 1 else None


def bounds(branch: Mapping[str, Any], kind: str) -> tuple[int, int | None] | None:
    """The limits on the length of a "string" or an "array", if the branch is one with no other rule."""
    low, high, *others = ("minLength", "maxLength") if kind == "string" else ("minItems", "maxItems", "items")
    if branch.get("type") != kind or branch.keys() - {"type", low, high, *others}:
        return None
    least, most = int(branch.get(low, 0)), int(branch[high]) if high in branch else None
    usable = least <= (_LONGEST_BOUND if most is None else most) <= _LONGEST_BOUND
    usable &= kind == "array" or least <= 1  # see Lark.enclosed
    return (least, most) if usable and not isinstance(branch.get("items"), list) else None


def scalars(branch: Mapping[str, Any]) -> list[Any] | None:
    """The values of a branch that is a fixed set of scalars."""
    fixed = branch.keys() == {"enum"} and not any(isinstance(value, dict | list) for value in branch["enum"])
    return list(branch["enum"]) if fixed else None


def _lists_all(schema: Mapping[str, Any]) -> bool:
    properties, required = schema.get("properties"), schema.get("required", [])
    others = (schema.keys() & _KEYWORDS) - {"type", "properties", "required", "additionalProperties"}
    if others or not isinstance(properties, dict) or not isinstance(required, list):
        return False
    return all(isinstance(name, str) and name in properties for name in required)


def _by_type(part: dict[str, Any]) -> list[dict[str, Any]]:
    if "const" in part and "enum" not in part:
        part["enum"] = [part.pop("const")]
    if "type" not in part or "const" in part:
        return [part]
    branches = []
    for kind in [part["type"]] if isinstance(part["type"], str) else part["type"]:
        rules = {key: value for key, value in part.items() if key in _BY_TYPE[kind]}
        values = part.get("enum", {"null": [None], "boolean": [True, False]}.get(kind))
        if values is None:
            branches.append({"type": kind, **rules})
        elif rules or kind not in _SCALARS or any(isinstance(value, float) for value in values):
            branches.append({"type": kind, "enum": values, **rules})
        elif fitting := [value for value in values if type(value) in _SCALARS[kind]]:
            branches.append({"enum": fitting})
    return branches
