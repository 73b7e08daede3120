"""The time that the kernels spend on each kind of step, as graph/profile.c counts it."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, product, takewhile

import numpy as np
from numpy.typing import NDArray

from localspec.engine.kernels.binding import Hook, library

_WIDEST = 128  # items: any more share out evenly


class StepTimes:
    """Each kind has seconds, steps and items, by the items of a step. At 0 is what runs between steps."""

    def __init__(self) -> None:
        names = takewhile(bool, map(library().ls_op_name, count()))
        kinds = product(("draft", "target"), (name.decode().lower() for name in names), ("", " (rounding)"))
        self._names = [f"{model} {name}{stage}" for model, name, stage in kinds]
        self._table = np.zeros((len(self._names), _WIDEST + 1, 3))

    @contextmanager
    def counting(self, target: Hook) -> Iterator[None]:
        """Enter and leave between passes, on the thread that runs them."""
        library().ls_profile_into(self._table.ctypes.data, _WIDEST, target.pointer)
        try:
            yield
        finally:
            library().ls_profile_into(None, 0, None)

    def kinds(self) -> dict[str, NDArray[np.float64]]:
        return {name: rows.T for name, rows in zip(self._names, self._table, strict=True) if rows.any()}
