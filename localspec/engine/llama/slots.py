"""What a context has cached: a sequence for each slot, and spare sequences for the branches of trees."""

from collections.abc import Sequence
from typing import Any

from localspec.engine.kernels.binding import Hook
from localspec.engine.llama.batch import Row, chain_rows, count_branches, tree_rows
from localspec.engine.llama.recurrent_state import RecurrentState, keeps_state
from localspec.engine.llama.windows import Windows
from localspec.engine.native import lib
from localspec.engine.protocol import Bytes, Part
from localspec.errors import EngineError


class Slots:
    """The cache is unified, so sequences share their common cells and a copy moves no data.

    A hybrid or recurrent model has one slot, and a `state`.
    """

    def __init__(self, model: Any, context: Any, hook: Hook | None, slots: int, branches: int) -> None:
        self.cached: list[list[int]] = [[] for _ in range(slots)]
        self._memory = lib.llama_get_memory(context)
        self._spare = list(range(slots, slots + branches))
        self.windows = Windows(model, context, slots, branches)
        self._trees: dict[int, tuple[Part, list[Row]]] = {}
        self.state = RecurrentState(context, hook) if keeps_state(model) else None

    def rows_of(self, part: Part) -> list[Row]:
        """Place a part after its slot's tokens. Follow with `commit`, or with `undo` if the pass fails."""
        slot, position = part.slot, len(self.cached[part.slot])
        if slot in self._trees:
            self.undo(slot)
        if part.parents is None:
            return chain_rows(part.tokens, position, slot, part.rows)
        if (extra := count_branches(part.parents) - 1) > len(self._spare):
            raise EngineError(f"Cannot score a tree of {extra + 1} branches.")
        taken = [self._spare.pop() for _ in range(extra)]
        for sequence in taken:
            lib.llama_memory_seq_cp(self._memory, slot, sequence, -1, -1)
        rows = tree_rows(part.tokens, part.parents, position, [slot, *taken])
        self._trees[slot] = part, rows
        return rows

    def protect(self) -> None:
        """Call before each micro-batch: the anchors take the cells that have been added since."""
        if self.state:
            self.state.rejected = 0
        for slot in self.windows.anchored_slots:
            length = lib.llama_memory_seq_pos_max(self._memory, slot) + 1
            self.windows.anchor(slot, min(length, len(self.cached[slot])) if slot in self._trees else length)

    def free_behind_window(self, slot: int) -> None:
        if slot not in self._trees:
            self.windows.free_behind(slot, len(self.cached[slot]))

    def drop_padding(self, last: Row) -> None:
        lib.llama_memory_seq_rm(self._memory, last.sequences[0], last.position + 1, -1)

    def commit(self, part: Part) -> None:
        if part.parents is None:
            self.cached[part.slot] += part.tokens

    def undo(self, slot: int) -> None:
        self._keep(slot, len(self.cached[slot]), failed=True)

    def keep_branch(self, slot: int, last: int) -> None:
        part, rows = self._trees[slot]
        assert part.parents
        start, branch, at = len(self.cached[slot]), [], last
        while at >= 0:
            branch.append(part.tokens[at])
            at = part.parents[at]
        if slot not in rows[last].sequences:
            lib.llama_memory_seq_rm(self._memory, slot, start, -1)
            lib.llama_memory_seq_cp(self._memory, rows[last].sequences[0], slot, start, -1)
        self.cached[slot] += reversed(branch)
        self._keep(slot, start + len(branch))

    def rollback(self, length: int, slot: int) -> None:
        if length < len(self.cached[slot]) or slot in self._trees:
            self._keep(slot, min(length, len(self.cached[slot])))

    def share(self, source: int, slot: int, length: int) -> None:
        if source != slot:
            self.rollback(0, slot)
            lib.llama_memory_seq_cp(self._memory, source, slot, -1, len(self.cached[source]))
            self.cached[slot][:] = self.cached[source]
            self.windows.freed[slot] = list(self.windows.freed[source])
        self.rollback(length, slot)

    def adopt(self, tokens: Sequence[int], state: Bytes) -> None:
        """Take the recurrent state after `tokens`, whose attention cells, if it has any, are in place."""
        assert self.state
        loaded = self.state.write(state)
        if not loaded or lib.llama_memory_seq_pos_max(self._memory, 0) != len(tokens) - 1:
            self._keep(0, 0)
            raise EngineError("llama.cpp did not take a saved recurrent state.")
        self.cached[0][:] = tokens

    def _keep(self, slot: int, length: int, *, failed: bool = False) -> None:
        self._free_branches(slot)
        memory = self._memory
        if self.state:
            length = self._rewind(self.state, length, failed)
        elif not lib.llama_memory_seq_rm(memory, slot, length := self.windows.reachable(slot, length), -1):
            lib.llama_memory_seq_rm(memory, slot, -1, -1)
            length = 0
        del self.cached[slot][length:]
        self.windows.cut(slot, length)
        if lib.llama_memory_seq_pos_max(memory, slot) != length - 1:
            raise EngineError(f"llama.cpp did not roll back to {length} tokens.")

    def _rewind(self, state: RecurrentState, length: int, failed: bool) -> int:
        """Go back by llama.cpp's snapshots of the last pass, or else to a checkpoint. Returns the length.

        A pass that failed has left some layers' states ahead of the others'.
        """
        memory = self._memory
        state.rejected += lib.llama_memory_seq_pos_max(memory, 0) + 1 - length
        if failed or not length or not lib.llama_memory_seq_rm(memory, 0, length, -1):
            state.replaced()
            length = state.go_back(length)
            if not (length and lib.llama_memory_seq_rm(memory, 0, length, -1)):
                lib.llama_memory_clear(memory, True)
                length = 0
        state.forget_after(length)
        return length

    def _free_branches(self, slot: int) -> None:
        tree = self._trees.pop(slot, None)
        taken: Sequence[int] = tree[1][0].sequences[1:] if tree else ()
        for sequence in taken:
            lib.llama_memory_seq_rm(self._memory, sequence, -1, -1)
        self._spare += taken
