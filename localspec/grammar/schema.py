"""Rewrites a JSON schema with only the keywords that llguidance enforces, and refuses what would be lost."""

import json
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote

from localspec.errors import SettingError, brief
from localspec.grammar.constraints import pointer
from localspec.grammar.references import Located, Resolver, base_at, never_ends

MAX_REFERENCES = 1000  # different ones
MAX_DEPTH = 100  # of schemas inside schemas, with each $ref followed
_MAX_TRIALS = 200  # parts compiled alone to find where an error lies

# One line, as json.dumps writes it: a model cannot loop on blanks, and all between two values is forced.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_VALUES = {"type", "const", "enum", "required", "pattern", "format", "multipleOf", *_BOUNDS, *_COUNTS}
_ONE = {"items", "additionalItems", "additionalProperties"}
_LISTS = {"prefixItems", "anyOf", "oneOf", "allOf"}
_MAPS = {"properties", "patternProperties"}
_ENFORCED = {"$ref", *_VALUES, *_ONE, *_LISTS, *_MAPS}
_COMBINING = {"$ref", "anyOf", "oneOf", "allOf", "const", "enum"}
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {  # each with the values that ask for nothing
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (True, {})),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("not", "if", "contains", "$dynamicRef", "$recursiveRef", "x-guidance"), ()),
    **dict.fromkeys(("extends", "disallow", "divisibleBy"), ()),
}


class _Part(NamedTuple):
    place: str
    schema: Any
    parts: list["_Part"]


class Schema:
    """A checked schema. `text` is JSON within the limits of constraints.py; `where` names it in errors."""

    def __init__(self, text: str, where: str) -> None:
        self._where = where
        self._resolver = Resolver()
        self._numbers: dict[str, str] = {}  # the name in our $defs of each place that a $ref points to
        self._definitions: dict[str, Any] = {}
        self._closable: list[dict[str, Any]] = []
        self._combines_references = False
        document = json.loads(text)
        self._root = self._read(document, "#", (document, "#"), 0, False)
        if never_ends(self._root.schema, self._definitions):
            raise self._refuse(
                "#", "requires itself through $ref, so no value ends. Make that part optional."
            )
        if not self._combines_references:
            for schema in self._closable:
                schema["additionalProperties"] = False

    def expression(self) -> str:
        """The schema as a Lark expression."""
        return self._expression(self._root)

    def error(self, problem: str, problem_of: Callable[[str], str | None]) -> SettingError:
        """The error for llguidance's `problem`, at the innermost part that has the same one by itself."""
        found, waiting = self._root, list(self._root.parts)
        for _ in range(_MAX_TRIALS):
            if not waiting:
                break
            part = waiting.pop(0)
            own = problem_of(self._expression(part))
            key = re.search(r"required property '(.*)' is unsatisfiable", problem)
            if own and (
                own == problem or (key and part.place == pointer(f"{found.place}/properties", key[1]))
            ):
                found, problem, waiting = part, own, list(part.parts)
        if problem.startswith("oneOf"):
            problem = "oneOf is supported only where no value can match two branches. Use anyOf"
        return self._refuse(found.place, f"cannot be used: {problem}.")

    def _expression(self, part: _Part) -> str:
        schema = part.schema if isinstance(part.schema, dict) else {"allOf": [part.schema]}
        whole = {"x-guidance": _STYLE, **schema, "$defs": self._definitions}
        return f"%json {json.dumps(whole, ensure_ascii=False)}"

    def _refuse(self, place: str, problem: str) -> SettingError:
        return SettingError(self._where, f"at {place} {problem}")

    def _read(self, node: Any, place: str, base: Located, depth: int, combined: bool) -> _Part:
        """base: what "#" means here. combined: whether a value here must also match another schema."""
        if isinstance(node, bool):
            return _Part(place, node, [])
        if not isinstance(node, dict):
            raise self._refuse(
                place, f"must be a schema, which is an object or a boolean, not {brief(node)}."
            )
        if depth > MAX_DEPTH:
            raise self._refuse(place, f"is more than {MAX_DEPTH} schemas deep, counting those behind $ref.")
        base = base_at(node, place, base)
        kept = self._keywords(node, place)
        applied = _COMBINING & kept.keys()
        combined |= bool(applied) and len(kept.keys() - {"type"}) > 1
        combined |= "oneOf" in kept or "patternProperties" in kept or len(kept.get("allOf", ())) > 1
        parts: list[_Part] = []

        def read(child: Any, at: str) -> Any:
            parts.append(self._read(child, at, base, depth + 1, combined))
            return parts[-1].schema

        for key, value in kept.items():
            at = pointer(place, key)
            if key == "$ref":
                self._combines_references |= combined
                kept[key] = f"#/$defs/{self._define(value, at, base, depth, parts)}"
            elif key in _MAPS:
                kept[key] = {name: read(child, pointer(at, name)) for name, child in value.items()}
            elif key in _LISTS or (key == "items" and isinstance(value, list)):
                kept[key] = [read(child, f"{at}/{number}") for number, child in enumerate(value)]
            elif key in _ONE:
                kept[key] = read(value, at)
        # Left open, an object invites a small model to invent keys without end.
        names = kept.get("properties")
        decided = combined or kept.keys() & {"additionalProperties", "minProperties"}
        if names and not decided and all(name in names for name in kept.get("required", ())):
            self._closable.append(kept)
        return _Part(place, kept, parts)

    def _keywords(self, node: dict[str, Any], place: str) -> dict[str, Any]:
        """Those that constrain a value. The standard says to ignore annotations and unknown keywords."""
        for key, value in node.items():
            if key in _UNSUPPORTED and value not in _UNSUPPORTED[key]:
                raise self._refuse(pointer(place, key), "is not supported. Remove it, and check it yourself.")
            if key in _ENFORCED and (wanted := _wanted(key, value)):
                raise self._refuse(pointer(place, key), f"must be {wanted}, not {brief(value)}.")
        kept = {key: _exact(key, value) for key, value in node.items() if key in _ENFORCED}
        if not isinstance(kept.get("items"), list):
            kept.pop("additionalItems", None)  # it means nothing here, and llguidance would drop prefixItems
        elif "prefixItems" in kept:
            raise self._refuse(f"{place}/items", "must be one schema when there is prefixItems.")
        if kept.get("minProperties", 0) > len(set(kept.get("required", ()))) + 1:  # a key could be repeated
            raise self._refuse(f"{place}/minProperties", "can be at most one more than the required keys.")
        return kept

    def _define(self, ref: str, at: str, base: Located, depth: int, parts: list[_Part]) -> str:
        if not ref.startswith("#"):
            raise self._refuse(at, f"points outside the schema, to {brief(ref)}. Copy that part into $defs.")
        found = self._resolver.resolve(unquote(ref[1:]), base)
        if found is None:
            raise self._refuse(at, f"points to {brief(ref)}, which is not in the schema.")
        node, place, base = found
        key = f"{place} {id(node)}"  # a place is shortened for print, so it may not be unique
        if key not in self._numbers:
            if len(self._numbers) == MAX_REFERENCES:
                raise self._refuse(at, f"is one too many: a schema can refer to {MAX_REFERENCES} parts.")
            self._numbers[key] = str(len(self._numbers))
            parts.append(self._read(node, place, base, depth + 1, False))
            self._definitions[self._numbers[key]] = parts[-1].schema
        return self._numbers[key]


def _wanted(key: str, value: Any) -> str | None:
    """What the keyword's value should be, if it is not."""
    if key in _MAPS and not isinstance(value, dict):
        return "an object of schemas"
    if (key in _LISTS or key == "enum") and not (isinstance(value, list) and (value or key == "prefixItems")):
        return "a list with at least one entry"
    if key == "required" and not (isinstance(value, list) and all(isinstance(name, str) for name in value)):
        return "a list of names"
    if key in ("$ref", "pattern", "format") and not isinstance(value, str):
        return "a string"
    if key in _COUNTS and not (type(value) in (int, float) and 0 <= value < 2**32 and value == int(value)):
        return "a whole number from 0 to 4294967295"
    if key == "multipleOf" and not (type(value) in (int, float) and value > 0):
        return "a number above 0"
    if key in ("const", "enum") and _has_huge_number(value):
        return "free of numbers beyond 2^53"
    return None


def _has_huge_number(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_huge_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > 2**53


def _exact(key: str, value: Any) -> Any:
    """llguidance reads bounds as doubles. One that a double cannot hold is moved inward."""
    if key in _BOUNDS and isinstance(value, int) and 2**53 < abs(value) < 1e308:
        return int(math.nextafter(value, math.inf if key in _BOUNDS[:2] else -math.inf))
    return int(value) if key in _COUNTS else value
