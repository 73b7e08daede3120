"""Follows `$ref` inside one JSON schema."""

from typing import Any

from localspec.grammar.constraints import pointer

Located = tuple[Any, str]  # a part of the schema, and its JSON pointer


def base_at(node: Any, place: str, outer: Located) -> Located:
    """What "#" means inside `node`: an `$id` starts a document of its own."""
    own = isinstance(node, dict) and isinstance(node.get("$id"), str) and not node["$id"].startswith("#")
    return (node, place) if own else outer


class Resolver:
    """An index of one schema, which reads a part once however many references lead through it."""

    def __init__(self) -> None:
        self._children: dict[int, dict[str, Any]] = {}
        self._anchors: dict[int, dict[str, Located]] = {}

    def resolve(self, fragment: str, base: Located) -> tuple[Any, str, Located] | None:
        """What a JSON pointer or an anchor leads to, its place, and the base there."""
        node, place = base
        if fragment[:1] not in ("", "/"):
            if id(node) not in self._anchors:
                self._anchors[id(node)] = _anchors(base)
            found = self._anchors[id(node)].get(f"#{fragment}")
            return (*found, base) if found else None
        for step in fragment.split("/")[1:]:
            if id(node) not in self._children:
                self._children[id(node)] = _children(node)
            key, children = step.replace("~1", "/").replace("~0", "~"), self._children[id(node)]
            if key not in children:
                return None
            node, place = children[key], pointer(place, key)
            base = base_at(node, place, base)
        return node, place, base


def _anchors(base: Located) -> dict[str, Located]:
    found, waiting = {}, [base]
    for node, place in waiting:
        if isinstance(node, dict) and isinstance(node.get("$id"), str):
            found[node["$id"]] = node, place
        if isinstance(node, dict) and isinstance(node.get("$anchor"), str):
            found[f"#{node['$anchor']}"] = node, place
        inner = ((child, pointer(place, key)) for key, child in _children(node).items())
        waiting += [(child, at) for child, at in inner if base_at(child, at, base) is base]
    return found


def never_ends(root: Any, definitions: dict[str, Any]) -> bool:
    """Whether every value of the schema would have to contain itself. References go to `#/$defs/NAME`."""
    finite: set[str] = set()
    while more := {name for name, one in definitions.items() if name not in finite and _ends(one, finite)}:
        finite |= more
    return not _ends(root, finite)


def _ends(schema: Any, finite: set[str]) -> bool:
    if not isinstance(schema, dict):
        return True
    needed = list(schema.get("allOf", ()))
    if schema.get("type") == "object":
        needed += [schema.get("properties", {}).get(name) for name in schema.get("required", ())]
    if schema.get("type") == "array" and schema.get("minItems"):
        needed += schema.get("prefixItems", [])[:1] or [schema.get("items")]
    return (
        ("$ref" not in schema or schema["$ref"].rpartition("/")[2] in finite)
        and all(_ends(part, finite) for part in needed)
        and all(any(_ends(part, finite) for part in schema.get(key, [True])) for key in ("anyOf", "oneOf"))
    )


def _children(node: Any) -> dict[str, Any]:
    if isinstance(node, list):
        return {str(number): child for number, child in enumerate(node)}
    return node if isinstance(node, dict) else {}
