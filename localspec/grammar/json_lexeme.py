"""Writes llguidance's `%json` expression for a checked schema."""

import json
from typing import Any

# One line, as json.dumps writes it: a model cannot loop on blanks, and all between two values is forced.
STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ONE = {"items", "additionalItems", "additionalProperties", "not", "if", "then", "else", "contains"}
ONE |= {"propertyNames"}
LISTS = {"prefixItems", "anyOf", "oneOf", "allOf"}
MAPS = {"properties", "patternProperties"}


def json_expression(schema: Any, definitions: dict[str, Any], style: dict[str, Any] = STYLE) -> str:
    """`definitions` has the target of each `$ref`, which is of the form `#/$defs/NAME`."""
    schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
    needed, parts = {}, [schema]
    unlisted = escaped = False
    for part in parts:  # which grows meanwhile
        if not isinstance(part, dict):
            continue
        if "$ref" in part and (name := part["$ref"].rpartition("/")[2]) not in needed:
            needed[name] = definitions.get(name, True)
            parts.append(needed[name])
        names = part.get("properties") or part.get("patternProperties")
        unlisted |= bool(names) and part.get("additionalProperties") is not False
        fixed = [part.get("const"), part.get("enum"), list(part.get("properties", ()))]
        escaped |= "\\u00" in json.dumps(fixed, ensure_ascii=False)
        for key, value in part.items():
            if key in MAPS:
                parts += value.values()
            elif key in LISTS or key in ONE:
                parts += value if isinstance(value, list) else [value]
    # llguidance takes "\u0061" for an unlisted key though "a" is listed, and then allows it any value.
    if unlisted and not escaped:
        style = {**style, "json_allowed_escapes": 'nrbtf\\"'}
    return "%json " + json.dumps({"x-guidance": style, **schema, "$defs": needed}, ensure_ascii=False)
