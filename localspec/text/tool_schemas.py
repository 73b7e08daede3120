"""Shows the model every field of its tools. Many templates print only some shapes of a schema."""

import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import count
from typing import Any

from localspec.errors import PromptError
from localspec.text.template import ChatTemplate
from localspec.text.variables import tool_variables

Tool = dict[str, Any]

_UNIONS = ("anyOf", "oneOf", "allOf")
_NESTED = ("items", "prefixItems", "additionalProperties", *_UNIONS)  # each holds a schema or a list of them
_DEFINITIONS = ("$defs", "definitions")
_MOST_PARTS, _MOST_LEVELS = 2000, 24  # of one function's schema, once its references are written out


def tool_arranger(template: ChatTemplate) -> Callable[[list[Tool]], list[Tool]]:
    """Gives each tool in the first of these forms that the template prints whole.

    As it is; with references and optional values written out; with the schema in its description too.
    """

    @lru_cache(256)  # agents resend their tools
    def arranged(text: str) -> Tool:
        tool: Tool = json.loads(text)
        function = tool["function"]
        if not (schema := function.get("parameters")) or _prints_all(template, function, schema):
            return tool
        plain = _plain(schema, schema, (), count())
        if _is_closed(plain) and _prints_all(template, function, plain):
            return {**tool, "function": {**function, "parameters": plain}}
        said = f"{function.get('description', '')}\nJSON schema of the arguments: "
        described = {
            "description": said.lstrip() + json.dumps(schema, ensure_ascii=False),
            "parameters": plain,
        }
        return {**tool, "function": function | described}

    return lambda tools: [arranged(json.dumps(tool)) for tool in tools]


def _prints_all(template: ChatTemplate, function: dict[str, Any], schema: dict[str, Any]) -> bool:
    """Tried with a mark in place of each name, description and value, which could occur by chance."""
    marks: list[str] = []

    def mark() -> str:
        marks.append(f"mark{len(marks)}x")
        return marks[-1]

    def marked(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(marked, part))
        if not isinstance(part, dict):
            return part
        made = {key: marked(value) if key in _NESTED else value for key, value in part.items()}
        for key, value in part.items():
            if key == "properties" and isinstance(value, dict):
                made[key] = {mark(): marked(each) for each in value.values()}
            elif key in _DEFINITIONS and isinstance(value, dict):
                made[key] = {name: marked(each) for name, each in value.items()}
            elif key == "enum" and isinstance(value, list):
                made[key] = [mark() if isinstance(each, str) else each for each in value]
            elif key in ("description", "const") and isinstance(value, str) and part is not schema:
                made[key] = mark()
        return made

    tool = {"type": "function", "function": {**function, "parameters": marked(schema)}}
    try:
        text = template.text(
            {"messages": [{"role": "user", "content": "Hi"}], **tool_variables(template, [tool])}
        )
    except PromptError:
        return False
    return set(marks) <= set(re.findall(r"mark\d+x", text))


def _plain(part: Any, root: dict[str, Any], trail: tuple[object, ...], parts: Iterator[int]) -> Any:
    """`part` in the shapes that most templates know. `trail` has the references on the way to it."""
    if isinstance(part, list):
        return [_plain(each, root, trail, parts) for each in part]
    if not isinstance(part, dict) or next(parts) > _MOST_PARTS or len(trail) > _MOST_LEVELS:
        return part
    made = {key: value for key, value in part.items() if key not in _DEFINITIONS}
    if (reference := made.get("$ref")) and reference not in trail and (target := _target(root, reference)):
        del made["$ref"]
        return _plain(target | made, root, (*trail, reference), parts)
    for union in (key for key in _UNIONS if isinstance(made.get(key), list)):
        branches = [each for each in made[union] if each != {"type": "null"}]
        if len(branches) == 1 and isinstance(branches[0], dict):
            nullable = {"nullable": True} if len(made.pop(union)) > 1 else {}
            return _plain(branches[0] | made | nullable, root, (*trail, None), parts)
    if isinstance(kinds := made.get("type"), list) and len(kinds) == 2 and "null" in kinds:
        made |= {"type": kinds[kinds[0] == "null"], "nullable": True}
    if "const" in made:
        made["enum"] = [made.pop("const")]
    below = (*trail, None)
    if isinstance(properties := made.get("properties"), dict):
        made["properties"] = {name: _plain(each, root, below, parts) for name, each in properties.items()}
    return made | {key: _plain(made[key], root, below, parts) for key in _NESTED if key in made}


def _target(root: dict[str, Any], reference: object) -> dict[str, Any] | None:
    found: Any = root
    for step in str(reference).split("/")[1:]:
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found if isinstance(found, dict) and str(reference).startswith("#") else None


def _is_closed(schema: dict[str, Any]) -> bool:
    """False if a reference is left, as in a recursive schema."""
    return '"$ref"' not in json.dumps(schema)
