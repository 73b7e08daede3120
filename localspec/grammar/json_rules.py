"""Writes a checked schema as Lark rules, so that objects take their keys in any order.

llguidance's `%json` fixes the order: a model that starts with a later key can never give an earlier one.
"""

import json
from typing import Any

from localspec.grammar.json_lexeme import STYLE, json_expression
from localspec.grammar.lark import MOST_COUNTED, Lark, literal

_OBJECT = {"properties", "required", "additionalProperties"}
_COUNTS = {"minProperties", "maxProperties"}
_ARRAY = {"items", "minItems", "maxItems"}
_FLAT = {"minLength", "maxLength", "pattern", "format", "multipleOf"}
_FLAT |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_KINDS = ["object", "array", "string", "number", "boolean", "null"]
# One spelling for each name, so that no escape can pass a listed key off as another.
_KEY = r'/"([^"\\\x00-\x1F]|\\["\\bfnrt])*"/'
_STYLE = {**STYLE, "item_separator": ", ?", "key_separator": ": ?"}  # some models write no spaces
_COMMA, _COLON = "/, ?/", "/: ?/"
_ABOUT = ("x-guidance", "$defs", "$comment")
KEEP_ORDER = {"$comment": "ordered"}  # at the root of a schema whose rules llguidance cannot compile


def arguments_json(root: dict[str, Any], part: Any = None) -> str:
    """The body of a Lark rule for a function's checked schema, or a `part` of it.

    Rare shapes of object keep the order of their keys.
    """
    definitions = root["$defs"]
    schema = {key: root[key] for key in root if key not in _ABOUT} if part is None else part
    if KEEP_ORDER.items() <= root.items():
        return json_expression(schema, definitions, _STYLE)
    lark = Lark()
    return f"%lark {{\n{lark.text(_Rules(lark, definitions).value(schema))}}}"


class _Rules:
    """The rules of one schema. Parts without keys to reorder are left to `%json`."""

    def __init__(self, lark: Lark, definitions: dict[str, Any]) -> None:
        self._lark, self._definitions = lark, definitions
        self._names: dict[str, str] = {}

    def value(self, schema: Any) -> str:
        schema = schema if isinstance(schema, dict) else {} if schema else {"allOf": [False]}
        if "$ref" in schema and len(schema) == 1:
            name = schema["$ref"].rpartition("/")[2]
            if name not in self._names:
                self._names[name] = self._lark.new_name()
                self._lark.define(self._names[name], self.value(self._definitions[name]))
            return self._names[name]
        branches = schema["anyOf"] if schema.keys() == {"anyOf"} else _by_kind(schema)
        own = [(branch, self._own(branch)) for branch in branches if branch is not False]
        if not any(rule for _, rule in own):
            return self._ordered(schema)
        others = [branch for branch, rule in own if not rule]
        rest = [self._ordered({"anyOf": others})] if others else []
        return self._lark.rule(*(rule for _, rule in own if rule), *rest)

    def _own(self, schema: Any) -> str | None:
        text = json.dumps(schema)
        if not any(f'"{key}"' in text for key in ("properties", "required", "$ref")):
            return None
        keys, kind = schema.keys() - _FLAT - {"type"}, schema.get("type")
        if kind == "object" and keys - _ARRAY <= _OBJECT | _COUNTS:
            return self._object(schema)
        if kind == "array" and keys - _OBJECT - _COUNTS <= _ARRAY and isinstance(schema.get("items"), dict):
            return self._array(self.value(schema["items"]), schema.get("minItems", 0), schema.get("maxItems"))
        nested = schema.keys() in ({"anyOf"}, {"$ref"}) or len(_by_kind(schema)) > 1
        return self.value(schema) if nested else None

    def _object(self, schema: dict[str, Any]) -> str | None:
        extra, required = schema.get("additionalProperties", True), schema.get("required", ())
        listed = dict(schema.get("properties", {}))
        listed |= {name: extra for name in required if name not in listed}
        least, most = schema.get("minProperties", 0), schema.get("maxProperties")
        if least or most is not None:
            room = sum(value is not False for value in listed.values())
            possible = max(least, len(required)) <= min(room, room if most is None else most)
            if extra is not False or room > MOST_COUNTED or not possible:
                return None
        lark = self._lark
        keys = {name: literal(json.dumps(name, ensure_ascii=False)) for name in listed}
        members = [
            (f"{keys[name]} {_COLON} {self.value(value)}", name in required)
            for name, value in listed.items()
            if value is not False or name in required
        ]
        unlisted = None
        if extra is not False:
            key = lark.terminal(f"{_KEY} & ~({' | '.join(keys.values())})" if keys else _KEY)
            unlisted = f"{key} {_COLON} {self.value(extra)}"
        inside = lark.any_order(members, _COMMA, unlisted, least, most)
        return f'"{{" {inside} "}}"'

    def _array(self, item: str, least: int, most: int | None) -> str | None:
        if most is not None and most < least:
            return None
        counts = f"{max(least - 1, 0)},{'' if most is None else most - 1}"
        more = f"({_COMMA} {item}){{{counts}}}" if most != 1 else ""
        return '"[" "]"' if most == 0 else f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _ordered(self, schema: dict[str, Any]) -> str:
        return self._lark.rule(json_expression(schema, self._definitions, _STYLE))


def _by_kind(schema: dict[str, Any]) -> list[Any]:
    """The schema as a union of one for each type."""
    kinds = schema.get("type", _KINDS)
    if isinstance(kinds, str) or schema.keys() - _OBJECT - _COUNTS - _ARRAY - _FLAT - {"type"}:
        return [schema]
    own = {"object": _OBJECT | _COUNTS, "array": _ARRAY}
    return [{"type": kind, **{k: schema[k] for k in schema if k in own.get(kind, _FLAT)}} for kind in kinds]
