"""A ggml graph that is built once and run many times. All its memory is in numpy arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.engine import ggml, pinned
from localspec.engine.kernels import binding
from localspec.engine.llama.passes import Passes
from localspec.engine.protocol import Bytes

Tensor = int  # the address of a ggml_tensor

_ALIGNMENT = 64
_ELEMENTS = {"F32": np.float32, "F16": np.float16, "I32": np.int32, "I64": np.int64}


def aligned(size: int) -> Bytes:
    """Zeroed memory, which the system provides only as it is written."""
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size]


@contextmanager
def tensor_context(tensors: int) -> Iterator[tuple[int, Bytes]]:
    """A ggml context, and the array that holds its tensors' descriptions, which outlast it."""
    call = ggml.function
    arena = aligned(tensors * call("ggml_tensor_overhead")() + call("ggml_graph_overhead")())
    context = call("ggml_init")(pinned.InitParams(arena.size, arena.ctypes.data, True))
    try:
        yield context, arena
    finally:
        call("ggml_free")(context)


class Graph:
    """Add tensors inside `building`; afterwards fill the inputs, `run`, and read the outputs.

    ggml aborts the process on a wrong shape, so callers check every size that comes from a file.
    """

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._memory: list[Bytes] = []
        self._data: dict[Tensor, Bytes] = {}

    @contextmanager
    def building(self) -> Iterator[None]:
        with tensor_context(pinned.GGML_DEFAULT_GRAPH_SIZE) as (self._context, arena):
            self._memory.append(arena)
            self._graph = ggml.function("ggml_new_graph")(self._context)
            yield

    def op(self, name: str, *arguments: Any) -> Tensor:
        """Call `ggml_<name>` and give its result memory, unless it is a view."""
        tensor: Tensor = ggml.function(f"ggml_{name}")(self._context, *arguments)
        node = pinned.Node.from_address(tensor)
        if not node.data:
            self._data[tensor] = aligned(ggml.function("ggml_nbytes")(tensor))
            node.data = self._data[tensor].ctypes.data
        return tensor

    def over(self, rows: Bytes, kind: str, length: int) -> Tensor:
        """A matrix in the caller's array, which has the bytes of `length` values in each row."""
        make = ggml.function("ggml_new_tensor_2d")
        tensor: Tensor = make(self._context, ggml.type_number(kind), length, len(rows))
        pinned.Node.from_address(tensor).data = rows.ctypes.data
        self._data[tensor] = rows
        return tensor

    def input(self, kind: str, length: int, rows: int = 1) -> tuple[Tensor, NDArray[Any]]:
        """A tensor, and its values as [rows, length]."""
        tensor = self.op("new_tensor_2d", ggml.type_number(kind), length, rows)
        return tensor, self._data[tensor].view(_ELEMENTS[kind]).reshape(rows, length)

    def require(self, tensor: Tensor) -> None:
        """Have each run compute this tensor."""
        ggml.function("ggml_build_forward_expand")(self._graph, tensor)

    def output(self, tensor: Tensor) -> NDArray[np.float32]:
        """Where each run leaves this tensor's values."""
        ggml.function("ggml_set_output")(tensor)
        self.require(tensor)
        return self._data[tensor].view(np.float32)

    def last_row(self, matrix: Tensor) -> Tensor:
        node = pinned.Node.from_address(matrix)
        return self.op("view_2d", matrix, node.ne[0], 1, node.nb[1], (node.ne[1] - 1) * node.nb[1])

    def run(self) -> None:
        hook = self._passes.hook
        assert hook
        nodes, count = (ggml.function(f"ggml_graph_{what}")(self._graph) for what in ("nodes", "n_nodes"))
        run = binding.library().ls_run_nodes
        self._passes.run(1, lambda: run(hook.pointer, nodes, count) or 0, graph=self._graph)
