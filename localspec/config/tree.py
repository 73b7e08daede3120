"""`speculative_token_tree`, in vLLM's notation: each node is the path of ranks that leads to it."""

import json
import logging
import re
from typing import Any

from localspec.config.layer import Values
from localspec.config.validation import SettingError, brief

Tree = tuple[tuple[int, ...], ...]

MAX_NODES = 64
_MAX_CHARACTERS = 20_000  # more than the longest tree takes
_EXAMPLE = "[(0,), (1,), (0, 0)]"


def parse_tree(value: object) -> Tree:
    """The paths of a text or a list, sorted by depth. Raises `ValueError` with the end of a sentence."""
    nodes = value
    if isinstance(nodes, list) and nodes and all(isinstance(part, str) for part in nodes):
        nodes = f"[{','.join(nodes)}]"  # YAML splits the text at its commas if it is not quoted
    if isinstance(nodes, str):
        nodes = _from_text(nodes)
    if not isinstance(nodes, list | tuple) or not nodes or not all(map(_is_path, nodes[: MAX_NODES + 1])):
        raise ValueError(
            f"must be a list of paths of ranks from 0 to {MAX_NODES - 1}, such as {_EXAMPLE}, "
            f"not {brief(value)}."
        )
    if len(nodes) > MAX_NODES:
        raise ValueError(f"must have at most {MAX_NODES} nodes, not {len(nodes)}.")
    tree = sorted((tuple(map(int, node)) for node in nodes), key=lambda path: (len(path), path))
    for index, path in enumerate(tree):
        if path in tree[:index]:
            raise ValueError(f"has the node {path} twice.")
        if len(path) > 1 and path[:-1] not in tree:
            raise ValueError(f"has the node {path} but not its parent, {path[:-1]}.")
    return tuple(tree)


def tree_settings(tree: Tree | None, trees: bool, length: int, given: Values) -> dict[str, Any]:
    """The `SpeculativeSettings` fields for the shape of a draft. `length` is num_speculative_tokens."""
    length_given = "num_speculative_tokens" in given
    if tree is None:
        return {"trees": trees, "length_given": length_given}
    key, depth = given["speculative_token_tree"].key, len(tree[-1])
    if not trees:
        raise SettingError(key, "cannot be used while trees are turned off.")
    if length_given and length not in (depth, len(tree)):  # vLLM's configs count the nodes
        logging.getLogger("localspec").warning(
            "The token tree is %d deep, so %s has no effect.", depth, given["num_speculative_tokens"].key
        )
    return {"token_tree": tree, "num_speculative_tokens": depth, "length_given": True}


def _from_text(text: str) -> object:
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"is too long: a tree has at most {MAX_NODES} nodes.")
    try:
        return json.loads(re.sub(r"(?<=[\d\]])\s*,\s*\]", "]", text.replace("(", "[").replace(")", "]")))
    except (ValueError, RecursionError):
        return None


def _is_path(node: object) -> bool:
    return isinstance(node, list | tuple) and 0 < len(node) <= MAX_NODES and all(map(_is_rank, node))


def _is_rank(rank: object) -> bool:
    if isinstance(rank, str) and re.fullmatch(r"[0-9]{1,2}", rank):  # YAML's scalars arrive as text
        rank = int(rank)
    return type(rank) is int and 0 <= rank < MAX_NODES
