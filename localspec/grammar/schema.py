"""Reads a JSON schema into only the keywords that constrain a value, and refuses what would be lost."""

import json
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote

from localspec.errors import SettingError, brief
from localspec.grammar.constraints import pointer
from localspec.grammar.json_lexeme import LISTS, MAPS, ONE, json_expression
from localspec.grammar.references import Located, Resolver, base_at, never_ends
from localspec.grammar.string_formats import FORMATS

MAX_REFERENCES = 1000  # different ones
MAX_DEPTH = 100  # of schemas inside schemas, with each $ref followed
UNSUPPORTED = "is not supported here. Remove it, and check it yourself."
_MAX_TRIALS = 200  # parts compiled alone to find where an error lies

_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_SCALAR = {"type", "pattern", "multipleOf", *_BOUNDS}  # those whose values llguidance may object to
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_LOGIC = {"not", "if", "then", "else", "contains", "propertyNames", "uniqueItems", *_DEPENDENCIES}
_ENFORCED = {"$ref", "const", "enum", "required", "format", *_COUNTS, *_SCALAR, *ONE, *LISTS, *MAPS, *_LOGIC}
_COMBINING = {"$ref", "anyOf", "oneOf", "allOf", "const", "enum"}
_UNSUPPORTED = {"unevaluatedItems", "unevaluatedProperties", "minContains", "maxContains", "x-guidance"}
_UNSUPPORTED |= {"$dynamicRef", "$recursiveRef", "extends", "disallow", "divisibleBy"}
_IDLE: dict[str, tuple[Any, ...]] = {  # values that ask for nothing
    "uniqueItems": (False,),
    "minContains": (1,),
    "propertyNames": (True, {}, {"type": "string"}),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (True, {})),
    **dict.fromkeys(_DEPENDENCIES, ({},)),
}
_NEEDS = {"then": "if", "else": "if", "minContains": "contains", "maxContains": "contains"}


class _Part(NamedTuple):
    place: str
    schema: Any
    parts: list["_Part"]


class Schema:
    """A checked schema. `text` is JSON within the limits of constraints.py; `where` names it in errors.

    With `unusable`, which tests one keyword, it is lenient: what would be refused is left out instead.
    Without `logic`, all that needs rewriting is left out too. `dependencies` become (name, needs) pairs.
    """

    def __init__(
        self, text: str, where: str, unusable: Callable[[Any], bool] | None = None, logic: bool = True
    ) -> None:
        self._where, self._unusable, self._logic = where, unusable, logic
        self._resolver = Resolver()
        self._numbers: dict[str, str] = {}  # the name in our $defs of each place that a $ref points to
        self._nodes: list[dict[str, Any]] = []
        self._closable: list[dict[str, Any]] = []
        self._combines_references = False
        self.lenient, self.size = unusable is not None, len(text)
        self.definitions: dict[str, Any] = {}
        self.places: dict[int, str] = {}  # by the id of a node
        self.incomplete: set[int] = set()  # the nodes of which something was left out
        self.has_logic = False  # whether it has a keyword that llguidance lacks
        document = json.loads(text)
        self.old_draft = isinstance(document, dict) and "draft-0" in str(document.get("$schema"))
        self._root = self._read(document, "#", (document, "#"), 0, False)
        self.root = self._root.schema
        if never_ends(self.root, self.definitions):
            raise self.refuse("#", "requires itself through $ref, so no value ends. Make that part optional.")

    def close(self) -> None:
        """Forbid unlisted keys where that is safe: a small model can go on inventing them."""
        if not self._combines_references:
            for schema in self._closable:
                schema["additionalProperties"] = False

    def check_scalars(self, problem_of: Callable[[Any], str | None]) -> None:
        """Refuse a type, pattern or bound that llguidance cannot read."""
        for node in self._nodes:
            for key, value in node.items():
                for trial in _trials(key, value):
                    if problem := problem_of(trial):
                        raise self.refuse(self.places[id(node)], f"cannot be used: {problem}.")

    def error(self, problem: str, problem_of: Callable[[str], str | None]) -> SettingError:
        """The error for llguidance's `problem`, at the innermost part that has the same one by itself."""
        found, waiting = self._root, list(self._root.parts)
        for _ in range(_MAX_TRIALS):
            if not waiting:
                break
            part = waiting.pop(0)
            own = problem_of(json_expression(part.schema, self.definitions))
            key = re.search(r"required property '(.*)' is unsatisfiable", problem)
            if own and (
                own == problem or (key and part.place == pointer(f"{found.place}/properties", key[1]))
            ):
                found, problem, waiting = part, own, list(part.parts)
        return self.refuse(found.place, f"cannot be used: {problem}.")

    def refuse(self, place: str, problem: str) -> SettingError:
        return SettingError(self._where, f"at {place} {problem}")

    def _read(self, node: Any, place: str, base: Located, depth: int, combined: bool) -> _Part:
        """base: what "#" means here. combined: whether a value here must also match another schema."""
        if isinstance(node, bool):
            return _Part(place, node, [])
        kept: dict[str, Any] = {}
        self._nodes.append(kept)
        self.places[id(kept)] = place
        if not isinstance(node, dict):
            self._drop(kept, place, f"must be a schema, which is an object or a boolean, not {brief(node)}.")
            return _Part(place, kept, [])
        if depth > MAX_DEPTH:
            self._drop(kept, place, f"is more than {MAX_DEPTH} schemas deep, counting those behind $ref.")
            return _Part(place, kept, [])
        base = base_at(node, place, base)
        self._keywords(node, place, kept)
        applied = _COMBINING & kept.keys()
        combined |= bool(applied) and len(kept.keys() - {"type"}) > 1
        combined |= "oneOf" in kept or "patternProperties" in kept or len(kept.get("allOf", ())) > 1
        parts: list[_Part] = []

        def read(child: Any, at: str) -> Any:
            parts.append(self._read(child, at, base, depth + 1, combined))
            return parts[-1].schema

        dependencies = []
        for key, value in list(kept.items()):
            at = pointer(place, key)
            if key == "$ref":
                self._combines_references |= combined
                self._define(kept, at, base, depth, parts)
            elif key in _DEPENDENCIES:
                for name, needs in kept.pop(key).items():
                    dependencies.append((name, needs if _is_names(needs) else read(needs, pointer(at, name))))
            elif key in MAPS:
                kept[key] = {name: read(child, pointer(at, name)) for name, child in value.items()}
            elif key in LISTS or (key == "items" and isinstance(value, list)):
                kept[key] = [read(child, f"{at}/{number}") for number, child in enumerate(value)]
            elif key in ONE:
                kept[key] = read(value, at)
        kept |= {"dependencies": dependencies} if dependencies else {}
        names = kept.get("properties")
        decided = combined or kept.keys() & {"additionalProperties", "minProperties"}
        if names and not decided and all(name in names for name in kept.get("required", ())):
            self._closable.append(kept)
        return _Part(place, kept, parts)

    def _drop(self, kept: dict[str, Any], place: str, problem: str) -> None:
        if not self.lenient:
            raise self.refuse(place, problem)
        self.incomplete.add(id(kept))

    def _keywords(self, node: dict[str, Any], place: str, kept: dict[str, Any]) -> None:
        """Keep those that constrain a value. The standard says to ignore annotations and unknown keywords."""
        for key, value in node.items():
            if value in _IDLE.get(key, ()) or _NEEDS.get(key, key) not in node:
                continue
            if key in _UNSUPPORTED or (key in _LOGIC and not self._logic):
                self._drop(kept, pointer(place, key), UNSUPPORTED)
            elif wanted := _wanted(key, value):
                self._drop(kept, pointer(place, key), f"must be {wanted}, not {brief(value)}.")
            elif self._unusable and any(map(self._unusable, _trials(key, value))):
                self.incomplete.add(id(kept))
            elif key in _ENFORCED and (key != "format" or value in FORMATS):
                kept[key] = _exact(key, value)
        if "patternProperties" in node and "patternProperties" not in kept:
            kept.pop("additionalProperties", None)  # it would bar the keys that the patterns allow
        if not isinstance(kept.get("items"), list):
            kept.pop("additionalItems", None)  # it means nothing here, and llguidance would drop prefixItems
        elif "prefixItems" in kept:
            self._drop(kept, f"{place}/items", "must be one schema when there is prefixItems.")
            del kept["prefixItems"]
        repeats = kept.get("minProperties", 0) > len(set(kept.get("required", ()))) + 1  # a key could repeat
        if self._logic:
            self.has_logic |= repeats or not _LOGIC.isdisjoint(kept)
            return
        if "oneOf" in kept:
            kept.setdefault("anyOf", kept.pop("oneOf"))
        for key in ("minProperties", "maxProperties"):
            kept.pop(key, None)
        if "format" in kept and FORMATS[kept["format"]] != {"format": kept["format"]}:
            del kept["format"]

    def _define(self, kept: dict[str, Any], at: str, base: Located, depth: int, parts: list[_Part]) -> None:
        """Point the node's $ref at an entry of our own definitions."""
        ref = kept["$ref"]
        found = self._resolver.resolve(unquote(ref[1:]), base) if ref.startswith("#") else None
        # A place is shortened for print, so it may not be unique.
        key = f"{found[1]} {id(found[0])}" if found else ""
        if not ref.startswith("#"):
            self._drop(kept, at, f"points outside the schema, to {brief(ref)}. Copy that part into $defs.")
        elif found is None:
            self._drop(kept, at, f"points to {brief(ref)}, which is not in the schema.")
        elif key not in self._numbers and len(self._numbers) == MAX_REFERENCES:
            self._drop(kept, at, f"is one too many: a schema can refer to {MAX_REFERENCES} parts.")
        elif key not in self._numbers:
            self._numbers[key] = str(len(self._numbers))
            parts.append(self._read(*found, depth + 1, False))
            self.definitions[self._numbers[key]] = parts[-1].schema
        if key in self._numbers:
            kept["$ref"] = f"#/$defs/{self._numbers[key]}"
        else:
            del kept["$ref"]


def _trials(key: str, value: Any) -> list[dict[str, Any]]:
    """Schemas that llguidance compiles only if it can read this keyword's value."""
    if key == "patternProperties":
        return [{"pattern": pattern} for pattern in value]
    return [{key: value}] if key in _SCALAR else []


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _wanted(key: str, value: Any) -> str | None:
    """What the keyword's value should be, if it is not."""
    if key in MAPS and not isinstance(value, dict):
        return "an object of schemas"
    if (key in LISTS or key == "enum") and not (isinstance(value, list) and (value or key == "prefixItems")):
        return "a list with at least one entry"
    if key == "required" and not _is_names(value):
        return "a list of names"
    if key in _DEPENDENCIES and not isinstance(value, dict):
        return "an object"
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
