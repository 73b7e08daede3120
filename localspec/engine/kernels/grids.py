"""The value grids of the IQ1, IQ2 and IQ3 types, in the form that grids.h reads."""

from functools import cache

import numpy as np
from numpy.typing import NDArray


@cache
def grid_of(type_name: str) -> NDArray[np.int8]:
    from gguf import quants

    codec = getattr(quants, type_name.upper())
    codec.init_grid()
    grid = codec.grid.reshape(-1)
    if type_name.upper().startswith("IQ1"):  # each weight is offset by plus or minus an eighth
        grid = np.concatenate([8 * grid + 1, 8 * grid - 1])
    return np.ascontiguousarray(grid, np.int8)
