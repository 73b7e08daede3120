"""A draft, and the request that it continues as the planner sees it."""

from dataclasses import dataclass, field
from typing import Protocol

from localspec.drafters.base import Conversation
from localspec.planner.calibration import Candidate
from localspec.sampling.sampler import Sampler

CONTEXT = 4  # tokens by which a drafter knows a row


class Decoding(Protocol):
    """A request under way. The planner changes only how many runners-up its sampler gives."""

    tokens: list[int]  # the prompt and the reply so far
    sampler: Sampler
    conversation: Conversation | None

    @property
    def generated(self) -> int: ...
    @property
    def remaining(self) -> int: ...
    def would_end(self, drafted: list[int]) -> bool: ...


@dataclass(eq=False, slots=True)
class Node:
    """One token of a draft."""

    index: int  # its row within the request's part of the pass
    token: int
    parent: int = -1
    path: list[int] = field(default_factory=list)  # the drafted tokens down to this one
    ranks: tuple[int, ...] = ()  # of each of them among its parent's candidates
    reach: float = 1.0  # the chance that all of them are accepted
    candidates: list[Candidate] = field(default_factory=list)  # for the next token, drafted or not
    children: dict[int, "Node"] = field(default_factory=dict)
    drafters: dict[int, str] = field(default_factory=dict)  # who guessed each child


class Draft:
    """One request's tokens for one round: a tree whose root is the newest token. Mostly it is a chain."""

    def __init__(self, newest: int) -> None:
        self.nodes = [Node(0, newest)]

    @property
    def tokens(self) -> list[int]:
        return [node.token for node in self.nodes]

    @property
    def parents(self) -> list[int] | None:
        """None for a chain."""
        branched = any(node.parent != node.index - 1 for node in self.nodes)
        return [node.parent for node in self.nodes] if branched else None

    def add(self, parent: Node, rank: int) -> Node:
        """Draft one of the parent's candidates."""
        token, chance, drafter, _ = parent.candidates[rank]
        path, ranks = [*parent.path, token], (*parent.ranks, rank)
        node = Node(len(self.nodes), token, parent.index, path, ranks, parent.reach * chance)
        parent.children[token], parent.drafters[token] = node, drafter
        self.nodes.append(node)
        return node

    def contexts(self, known: list[int]) -> list[tuple[int, ...]]:
        """The last few tokens at each row. `known` ends with the root."""
        return [(*known, *node.path)[-CONTEXT:] for node in self.nodes]
