"""Gives every decoded token a pass of the same shape, since a GPU picks its kernels by the shape.

The width of the cache is part of it, and grows in steps. So no pass reaches across a step: the last few
positions before one are always scored alone.
"""

from collections.abc import Iterator, Sequence

from localspec.engine.llama.batch import Row
from localspec.engine.pinned import CONTEXT_STEP

SHAPE_ROWS = 4  # plain decoding pays for these too


def in_batches(rows: Sequence[Row], size: int) -> Iterator[tuple[Sequence[Row], int]]:
    """The rows of each call of llama.cpp, and how many rows of padding follow them."""
    return ((rows[start : start + size], 0) for start in range(0, len(rows), size))


def in_one_shape(rows: Sequence[Row], size: int, context: int) -> Iterator[tuple[Sequence[Row], int]]:
    """As `in_batches`, for one chain. Rows that need no logits go as usual."""
    start = sum(not row.output for row in rows)
    yield from in_batches(rows[:start], size)
    while start < len(rows):
        position = rows[start].position
        room = min(CONTEXT_STEP - position % CONTEXT_STEP, context - position)
        call = rows[start : start + max(min(SHAPE_ROWS, room - SHAPE_ROWS + 1), 1)]
        yield call, SHAPE_ROWS - len(call) if room >= SHAPE_ROWS else 0
        start += len(call)
