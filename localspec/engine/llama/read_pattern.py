"""Chooses between the kernels' two ways of reading weights, by measured cost. Neither changes a bit."""

from statistics import median

from localspec.engine.llama.thread_count import Size

_PAIRS, _MOST_PASSES = 5, 64  # of equal passes, one each way; after so many passes it makes do with fewer
_MOST_ROWS = 8  # more are not bound by memory


class ReadPattern:
    """The first passes of a model take turns. `far_ahead` is for the next one."""

    def __init__(self) -> None:
        self.far_ahead = False
        self._unpaired: dict[tuple[Size, bool], float] = {}
        self._ratios: list[float] = []  # of the time with far_ahead over the time without
        self._passes_left = _MOST_PASSES

    def observe(self, size: Size, seconds: float) -> None:
        if not self._passes_left or size[0] > _MOST_ROWS:
            return
        if other := self._unpaired.pop((size, not self.far_ahead), None):
            self._ratios.append(seconds / other if self.far_ahead else other / seconds)
        else:
            self._unpaired[size, self.far_ahead] = seconds
        self._passes_left = 0 if len(self._ratios) == _PAIRS else self._passes_left - 1
        self.far_ahead = not self.far_ahead if self._passes_left else median(self._ratios or [1]) < 1
