"""EAGLE's drafter. The cell for position p is made from the state at p and the token at p + 1.

It reads the target's states when it is asked for a guess, or when over 512 wait. It reuses what any slot has
of a prompt's start, and attends to the positions that it has where it never saw the others.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from localspec.engine import Floats, Network
from localspec.engine.protocol import States, common_prefix
from localspec.heads.eagle.layers import MOST_ROWS, Eagle, EagleCache
from localspec.heads.on_ggml import GgmlHead, HeadDrafter

KEPT_STATES = 512  # for catching up after skipped rounds, and for a prompt that branches off near the end
_KNOBS = ("cache_type_k", "cache_type_v", "rope_freq_base", "rope_freq_scale")


class _Node(NamedTuple):
    feature: Floats  # the predicted state at the branch's last token
    cells: tuple[int, ...]  # of its pending tokens


class EagleDrafter(HeadDrafter[Eagle]):
    """A drafter with a cell for each verified position whose state it was given, then this round's nodes.

    A position whose state never came is a gap that attention passes over.
    A request starts from the slot whose drafter has most of its prompt.
    """

    def __init__(self, network: Network, eagle: Eagle, peers: Sequence["EagleDrafter"]) -> None:
        super().__init__(network, eagle, peers)
        self._cache = EagleCache(eagle)
        self._tokens: list[int] = []  # of the request, as far as seen
        self._positions: list[int] = []  # of the verified cells, rising
        self._written = 0  # how many of those cells are filled
        self._states: list[Floats] = []  # of the last of those cells, including all that are not filled

    def begin(self, prompt: Sequence[int]) -> None:
        super().begin(prompt)
        shared = {peer: common_prefix(peer._tokens, prompt) for peer in (self, *self._peers)}
        source = max(shared, key=lambda peer: bisect_left(peer._positions, shared[peer]))
        self._tokens = list(prompt)
        if source is not self:
            self._positions, self._states = list(source._positions), list(source._states)
            self._written = source._written
        self._keep(bisect_left(self._positions, shared[source]))
        # The last shared state is followed by another token now, so its cell is written again or dropped.
        self._written = min(self._written, bisect_left(self._positions, shared[source] - 1))
        if len(self._positions) - self._written > len(self._states):
            self._keep(self._written)
        if source is not self:
            cells, self._written = self._written, 0
            with self._surviving():
                self._cache.copy_from(source._cache, cells)
                self._written = cells
            if self._failed:
                self._keep(0)

    def absorb(self, start: int, states: States) -> None:
        states = states[: max(0, self._context_length - start)]
        if not len(states):
            return
        super().absorb(start, states)
        self._keep(bisect_left(self._positions, start))
        self._positions += range(start, start + len(states))
        self._states += list(states)
        if len(self._positions) - self._written > KEPT_STATES:
            self.read(self._tokens)
        # What is still too old had no known token after it, or the head has failed.
        del self._positions[self._written : max(self._written, len(self._positions) - KEPT_STATES)]
        del self._states[:-KEPT_STATES]

    def unread(self, tokens: list[int], pending: list[int]) -> int | None:
        self._follow(tokens)
        return super().unread(tokens, pending)

    def read(self, tokens: list[int]) -> None:
        """The last cell is left for the next guess, which needs its prediction too."""
        self._follow(tokens)
        if not self._failed:
            with self._surviving():
                self._write(min(len(self._positions) - 1, bisect_left(self._positions, len(tokens) - 1)))

    def finish(self, tokens: list[int]) -> None:
        self._follow(tokens)

    def logits(self, tokens: list[int], pending: list[int]) -> Floats:
        self._follow(tokens)
        node, trunk = self._nodes.get(()) or self._root(), len(self._positions)
        for depth, token in enumerate(pending):
            branch = tuple(pending[: depth + 1])
            if branch not in self._nodes:
                cells = (*node.cells, trunk + len(self._nodes) - 1)
                row = [len(tokens) - 1 + depth], [token], [node.feature]
                feature = self._cache.run(cells[-1], *row, trunk=trunk, path=cells)
                self._nodes[branch] = _Node(feature, cells)
            node = self._nodes[branch]
        return self._layers.network.project("output", node.feature)

    def _root(self) -> _Node:
        end = len(self._positions)
        self._write(end - MOST_ROWS)
        first = min(self._written, end - 1)
        root = self._nodes[()] = _Node(self._cache.run(first, *self._inputs(first, end)), ())
        self._written = end
        return root

    def _write(self, end: int) -> None:
        while self._written < end:
            stop = min(end, self._written + MOST_ROWS)
            self._cache.run(self._written, *self._inputs(self._written, stop), predicts=False)
            self._written = stop

    def _inputs(self, first: int, end: int) -> tuple[list[int], list[int], list[Floats]]:
        positions, older = self._positions[first:end], len(self._positions) - len(self._states)
        return positions, [self._tokens[p + 1] for p in positions], self._states[first - older : end - older]

    def _keep(self, cells: int) -> None:
        del self._states[max(0, len(self._states) - (len(self._positions) - cells)) :]
        del self._positions[cells:]
        self._written = min(self._written, cells)

    def _follow(self, tokens: list[int]) -> None:
        self._tokens += tokens[len(self._tokens) :]

    def _missing(self, pending: list[int]) -> int:
        branches = sum(tuple(pending[: depth + 1]) not in self._nodes for depth in range(len(pending)))
        return branches + (0 if self._nodes else max(1, len(self._positions) - self._written))


open_head = partial(GgmlHead, "eagle", Eagle, EagleDrafter, every_row=True, more_knobs=_KNOBS)
