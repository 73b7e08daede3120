"""EAGLE's network: decoder layers that predict the next hidden state from a state and a token."""

import math
from collections.abc import Sequence

import numpy as np

from localspec.engine import MOST_LAYERS, Floats, Graph, Network, Tensor, aligned, row_bytes
from localspec.engine.protocol import Bytes
from localspec.errors import ConfigError

MOST_ROWS = 16  # in one pass; a graph is kept for each count
_FIRST_CELLS = 256
_HALVES = 2  # GGML_ROPE_TYPE_NEOX pairs value i with i + half, as the checkpoints do: no rows are permuted
_YARN_BETAS = (32.0, 1.0)


class Eagle:
    """The architecture. `EagleCache` runs it."""

    def __init__(self, network: Network) -> None:
        self.network, weights, knobs = network, network.weights, network.knobs
        self.layers = weights.count("block_count", MOST_LAYERS)
        self.inner = weights.count("feed_forward_length", 2**20)
        self.heads = weights.count("attention.head_count", 1024)
        self.kv_heads = weights.count("attention.head_count_kv", self.heads)
        self.head_size = weights.count("attention.key_length", 1024)
        self.epsilon = weights.factor("attention.layer_norm_rms_epsilon")
        if self.heads % self.kv_heads or self.head_size % 2:
            raise weights.damaged("its attention heads do not divide evenly")
        self.kv_size = self.kv_heads * self.head_size
        weights.tensor("blk.0.attn_k.weight", self.kv_size, network.width)  # before caches are sized by it
        self.cache_types = (knobs.cache_type_k.upper(), knobs.cache_type_v.upper())
        self.cell_bytes = [self._cell_bytes(kind) for kind in self.cache_types]
        yarn = weights.says("rope.scaling.type", "yarn")
        self.rope = (
            weights.optional("rope_freqs.weight", self.head_size // 2),
            self.head_size,
            _HALVES,
            weights.count("rope.scaling.original_context_length", 2**31 - 1) if yarn else 0,
            knobs.rope_freq_base or weights.factor("rope.freq_base"),
            knobs.rope_freq_scale or 1 / weights.factor("rope.scaling.factor", 1.0),
            float(yarn),
            weights.factor("rope.scaling.attn_factor", 1.0),
            *_YARN_BETAS,
        )

    def _cell_bytes(self, kind: str) -> int:
        size = row_bytes(kind, self.head_size)
        if size is None:
            raise ConfigError(
                f"The draft's cache type {kind.lower()} needs a head size that is a multiple of 32, "
                f"and this head's is {self.head_size}. Use f16."
            )
        return size * self.kv_heads


class EaglePass:
    """A graph that writes `rows` cells and, if it `predicts`, gives the feature that follows the last.

    Nothing reads the last layer's output at the other rows, so for them it computes only keys and values.
    With the usual single layer, a row of context costs a fraction of a prediction.

    caches: for each layer, its keys and its values as [cells, bytes].
    """

    def __init__(self, eagle: Eagle, caches: list[list[Bytes]], rows: int, predicts: bool) -> None:
        self._eagle, self._network, width = eagle, eagle.network, eagle.network.width
        self.graph = graph = Graph(eagle.network.passes)
        self.feature: Floats = np.empty(0, np.float32)
        with graph.building():
            tokens, self.tokens = graph.input("I32", rows)
            states, self.states = graph.input("F32", width, rows)
            self._positions, self.positions = graph.input("I32", rows)
            self._cells, self.cells = graph.input("I64", rows)
            # A row for each token that attends: 0 at the cells that it sees, -inf elsewhere.
            attending = rows if eagle.layers > 1 else 1
            self._mask, self.mask = graph.input("F16", len(caches[0][0]), attending)

            table = self._network.weights.tensor("token_embd.weight", self._network.n_vocab, width)
            joined = graph.op("concat", graph.op("get_rows", table, tokens), states, 0)
            x = self._network.linear(graph, "fc", joined, width, 2 * width)
            for layer, cache in enumerate(caches):
                block, last = f"blk.{layer}", layer == eagle.layers - 1
                normed = x
                if layer:
                    normed = self._network.norm(graph, f"{block}.attn_norm", x, width, eagle.epsilon)
                keys, values = self._remember(block, normed, rows, cache)
                if last and not predicts:
                    return
                if last:
                    x, normed, rows = graph.last_row(x), graph.last_row(normed), 1
                    self._positions = graph.op("view_2d", self._positions, 1, 1, 4, self.positions.nbytes - 4)
                    self._mask = graph.last_row(self._mask)
                x = graph.op("add", x, self._attend(block, normed, rows, keys, values))
                x = graph.op("add", x, self._feed_forward(block, x))
            self.feature = graph.output(x)

    def _rotated(self, name: str, x: Tensor, heads: int, rows: int) -> Tensor:
        eagle, network, graph = self._eagle, self._network, self.graph
        x = network.linear(graph, name, x, heads * eagle.head_size, network.width)
        x = graph.op("reshape_3d", x, eagle.head_size, heads, rows)
        if f"{name}_norm.weight" in network.weights.stored:
            x = network.norm(graph, f"{name}_norm", x, eagle.head_size, eagle.epsilon)
        return graph.op("rope_ext", x, self._positions, *eagle.rope)

    def _remember(self, block: str, x: Tensor, rows: int, cache: list[Bytes]) -> list[Tensor]:
        """Write the rows' keys and values. Returns all of each as [heads, cells, head size]."""
        eagle, graph = self._eagle, self.graph
        keys = self._rotated(f"{block}.attn_k", x, eagle.kv_heads, rows)
        values = self._network.linear(graph, f"{block}.attn_v", x, eagle.kv_size, self._network.width)
        views = []
        for new, memory, kind in zip((keys, values), cache, eagle.cache_types, strict=True):
            flat = graph.op("reshape_2d", new, eagle.kv_size, rows)
            written = graph.op("set_rows", graph.over(memory, kind, eagle.kv_size), flat, self._cells)
            graph.require(written)
            by_head = graph.op("reshape_3d", written, eagle.head_size, eagle.kv_heads, len(memory))
            views.append(graph.op("permute", by_head, 0, 2, 1, 3))
        return views

    def _attend(self, block: str, x: Tensor, rows: int, keys: Tensor, values: Tensor) -> Tensor:
        eagle, graph = self._eagle, self.graph
        size, scale = eagle.heads * eagle.head_size, 1 / math.sqrt(eagle.head_size)
        queries = graph.op("permute", self._rotated(f"{block}.attn_q", x, eagle.heads, rows), 0, 2, 1, 3)
        mixed = graph.op("flash_attn_ext", queries, keys, values, self._mask, scale, 0.0, 0.0)
        flat = graph.op("reshape_2d", mixed, size, rows)
        return self._network.linear(graph, f"{block}.attn_output", flat, self._network.width, size)

    def _feed_forward(self, block: str, x: Tensor) -> Tensor:
        network, graph, inner = self._network, self.graph, self._eagle.inner
        x = network.norm(graph, f"{block}.ffn_norm", x, network.width, self._eagle.epsilon)
        gate = network.linear(graph, f"{block}.ffn_gate", x, inner, network.width)
        up = network.linear(graph, f"{block}.ffn_up", x, inner, network.width)
        gated = graph.op("swiglu_split", gate, up)
        return network.linear(graph, f"{block}.ffn_down", gated, network.width, inner)


class EagleCache:
    """One request's keys and values. The caller decides what each cell holds. It doubles when it is full."""

    def __init__(self, eagle: Eagle) -> None:
        self._eagle = eagle
        self._capacity = 0
        self._caches: list[list[Bytes]] = []
        self._passes: dict[tuple[int, bool], EaglePass] = {}

    def copy_from(self, other: "EagleCache", cells: int) -> None:
        self._reserve(cells)
        self._fill(other._caches, cells)

    def run(
        self,
        cell: int,
        positions: Sequence[int],
        tokens: list[int],
        states: list[Floats],
        *,
        predicts: bool = True,
        trunk: int | None = None,
        path: Sequence[int] = (),
    ) -> Floats:
        """Fill cells from `cell` on, each from a state and the token after it.

        Each sees all earlier cells, or else those of `path` and the first `trunk`.
        If it `predicts`, the result is the state after the last token.
        """
        self._eagle.network.check_tokens(*tokens)
        rows, trunk = len(tokens), cell if trunk is None else trunk
        self._reserve(cell + rows)
        if (rows, predicts) not in self._passes:
            self._passes[rows, predicts] = EaglePass(self._eagle, self._caches, rows, predicts)
        step = self._passes[rows, predicts]
        step.tokens[0], step.positions[0], step.cells[0] = tokens, positions, range(cell, cell + rows)
        step.states[:] = states
        step.mask[:, :trunk] = 0
        step.mask[:, trunk:] = -np.inf
        for last, seen in enumerate(step.mask, cell + rows - len(step.mask)):
            seen[list(path) or slice(cell, last + 1)] = 0
        step.graph.run()
        return step.feature.copy()

    def _reserve(self, cells: int) -> None:
        if cells <= self._capacity:
            return
        old, sizes = self._caches, self._eagle.cell_bytes
        capacity = max(_FIRST_CELLS, 1 << (cells - 1).bit_length())
        self._caches = [
            [aligned(capacity * size).reshape(capacity, size) for size in sizes]
            for _ in range(self._eagle.layers)
        ]
        self._passes.clear()
        self._fill(old, self._capacity)
        self._capacity = capacity

    def _fill(self, source: list[list[Bytes]], cells: int) -> None:
        for ours, theirs in zip(self._caches, source, strict=False):
            for into, original in zip(ours, theirs, strict=True):
                into[:cells] = original[:cells]
