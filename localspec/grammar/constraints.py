"""The forms in which a constraint on the reply may be given, and the limits on its size."""

import json
from collections.abc import Mapping
from typing import Any

from localspec.errors import brief

CONSTRAINTS = ("json_schema", "json_object", "regex", "choices", "grammar")
MAX_CHARACTERS = 256 * 1024
MAX_DEPTH = 64

_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep. Flatten it with $defs and $ref."
_TOO_LONG = f"is longer than {MAX_CHARACTERS:,} characters. Shorten it."


def bounded(text: str) -> str:
    """`text`, or a ValueError that can follow the option's name."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(_TOO_LONG)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("must be valid Unicode text.") from None
    return text


def schema_text(schema: Any) -> str:
    """A mapping, a boolean or JSON text as compact JSON, or a ValueError that can follow its name."""
    if isinstance(schema, str):
        try:
            schema = json.loads(bounded(schema).lstrip("\ufeff"))
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise ValueError(f"is not valid JSON at {place}: {error.msg}.") from None
        except RecursionError:
            raise ValueError(_TOO_DEEP) from None
    if not isinstance(schema, Mapping | bool):
        raise ValueError(f'must be a JSON object, such as {{"type": "string"}}, not {brief(schema)}.')
    room = MAX_CHARACTERS

    def plain(value: Any, place: str, depth: int) -> Any:
        nonlocal room
        room -= 1 + (len(value) if isinstance(value, str) else 0)  # YAML aliases can multiply a small file
        if room < 0 or depth > MAX_DEPTH:
            raise ValueError(_TOO_LONG if room < 0 else _TOO_DEEP)
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {key: plain(item, pointer(place, key), depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item, f"{place}/{at}", depth + 1) for at, item in enumerate(value)]
        if value is None or isinstance(value, str) or (isinstance(value, int | float) and abs(value) < 1e309):
            return value
        raise ValueError(f"at {place} has {brief(value)}, which JSON cannot hold.")

    return bounded(json.dumps(plain(schema, "#", 0), ensure_ascii=False, separators=(",", ":")))


def pointer(place: str, key: str) -> str:
    """The JSON pointer to `key` inside `place`, fit to print."""
    step = key.replace("~", "~0").replace("/", "~1")
    return f"{place}/{step if step.isprintable() and len(step) <= 80 else brief(step)}"
