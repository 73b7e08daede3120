"""The cells of layers with a sliding window: which stay for a rollback, and which are freed.

llama.cpp reuses any cell behind the window that only one sequence holds, even with swa_full. So each slot has
an anchor, a second sequence that holds its cells too, and we free those that no rollback is likely to need.
"""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from localspec.engine import pinned
from localspec.engine.llama.recurrent_state import keeps_state
from localspec.engine.native import captured_errors, lib

RECENT, STEP = 1024, 512  # tokens that can always be rolled back; the fewest that are freed at once
_MARKS = 2
_WINDOWED_ONLY = lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


def count_anchors(model: Any, slots: int, branches: int) -> int:
    """One for each slot of a windowed model, while there are enough sequences."""
    windowed = lib.llama_model_n_swa(model) and not keeps_state(model)
    return min(slots, pinned.LLAMA_MAX_SEQ - slots - branches) if windowed else 0


def most_cells(window: int, pass_rows: int) -> int:
    """That a slot holds in a windowed layer."""
    return (1 + _MARKS) * window + RECENT + STEP + pass_rows


class Windows:
    """Those of a context's slots. For a model without a window it does nothing."""

    def __init__(self, model: Any, context: Any, slots: int, branches: int) -> None:
        self.freed: list[list[tuple[int, int]]] = [[] for _ in range(slots)]  # ranges of positions, in order
        self.marks: list[Sequence[int]] = [() for _ in range(slots)]  # lengths whose window stays
        self._context, self._memory = context, lib.llama_get_memory(context)
        self._window: int = lib.llama_model_n_swa(model)
        self._anchors = [slots + branches + slot for slot in range(count_anchors(model, slots, branches))]
        self._anchored = [0] * slots  # up to which position each anchor holds its slot's cells

    @property
    def anchored_slots(self) -> range:
        return range(len(self._anchors))

    def anchor(self, slot: int, length: int) -> None:
        if length > self._anchored[slot]:
            lib.llama_memory_seq_cp(self._memory, slot, self._anchors[slot], self._anchored[slot], length)
            self._anchored[slot] = length

    def reachable(self, slot: int, length: int) -> int:
        """The greatest length up to this one whose window is all there."""
        if self._window and slot not in self.anchored_slots:
            first = lib.llama_memory_seq_pos_min(self._memory, slot)
            return length if 0 <= first <= max(0, length - self._window + 1) else 0
        for start, stop in reversed(self.freed[slot]):
            if start < length < stop + self._window:
                length = start
        return length

    def cut(self, slot: int, length: int) -> None:
        """After the slot has gone back to a length that was reachable."""
        self.freed[slot] = [each for each in self.freed[slot] if each[1] <= length]
        if self._anchored[slot] > length:
            lib.llama_memory_seq_rm(self._memory, self._anchors[slot], length, -1)
            self._anchored[slot] = length

    def free_behind(self, slot: int, length: int) -> None:
        """Between passes, when the slot holds `length` tokens."""
        if slot not in self.anchored_slots or (end := length - RECENT - self._window) < STEP:
            return
        gaps, start = list(self.freed[slot]), 0
        for mark in (
            *sorted(mark for mark in self.marks[slot] if mark - self._window < end),
            end + self._window,
        ):
            gaps.append((start, mark - self._window))
            start = mark
        gaps = _united(gaps)
        if _size(gaps) - _size(self.freed[slot]) < STEP:
            return
        memory, anchor = self._memory, self._anchors[slot]
        self.anchor(slot, length)
        # Sequences change in all layers at once, so the slot gives up what the anchor keeps, for a moment.
        for (_, kept_from), (kept_to, resumes) in zip(
            [(0, 0), *gaps], [*gaps, (length, length)], strict=True
        ):
            lib.llama_memory_seq_rm(memory, anchor, kept_to, resumes)
            lib.llama_memory_seq_rm(memory, slot, kept_from, kept_to)
        self._clear_windowed(slot)
        lib.llama_memory_seq_cp(memory, anchor, slot, -1, -1)
        self.freed[slot] = gaps

    def _clear_windowed(self, slot: int) -> None:
        """No call does just that. Reading a state of those layers starts with it; this one then fails."""
        state = struct.pack("<IiIIiI", pinned.STATE_MAGIC, slot, 1, 1, 0, 0)  # one cell, of no sequence
        data = (ctypes.c_uint8 * len(state)).from_buffer_copy(state)
        with captured_errors():
            lib.llama_state_seq_set_data_ext(self._context, data, len(data), slot, _WINDOWED_ONLY)


def _united(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    united: list[tuple[int, int]] = []
    for start, stop in sorted(each for each in ranges if each[0] < each[1]):
        if united and start <= united[-1][1]:
            start, stop = united[-1][0], max(stop, united.pop()[1])
        united.append((start, stop))
    return united


def _size(ranges: list[tuple[int, int]]) -> int:
    return sum(stop - start for start, stop in ranges)
