"""A head that runs on our own ggml graphs: its weights, kernels, common layers and output matrices."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.engine import ggml, pinned
from localspec.engine.heads.graph import Graph, Tensor, tensor_context
from localspec.engine.heads.stored import Floats, stored_tensors
from localspec.engine.kernels import binding
from localspec.engine.knobs import Knobs
from localspec.engine.llama.model import LlamaModel
from localspec.engine.llama.passes import Passes
from localspec.engine.native import lib
from localspec.engine.protocol import Bytes
from localspec.errors import EngineError, IncompatibleError, ModelFileError
from localspec.gguf_header import read_header

HEAD_FORMAT = 1
MOST_LAYERS = 16  # and stages; they keep a graph within ggml's default size

_MATRIX_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K")
RESCORED = 32  # rows at most
_NEAR = 8.0  # below the best logit: rows further down are not worth it


def require_size(head: str, what: str, found: int, target: str, wanted: int) -> None:
    if found != wanted:
        raise IncompatibleError(
            f"{head} is for a {what} of {found}, but {target} has {wanted}. "
            "Use a head that was trained for this model."
        )


class Weights:
    """A converted head's file, checked against the target, mapped, and given to ggml as weights.

    Every accessor checks what it returns, so that ggml never sees a shape that does not fit.
    """

    def __init__(self, path: Path, method: str, *, target: str, width: int, n_vocab: int) -> None:
        header = read_header(path)
        self.path, self.header = path, header
        if header.architecture != method:
            raise IncompatibleError(
                f"{path.name} has the architecture {header.architecture!r}, so it is no {method} head."
            )
        if (version := header.metadata.get(f"{method}.format")) != HEAD_FORMAT:
            raise ModelFileError(
                f"{path.name} is a head in format {version}, and this localspec reads format {HEAD_FORMAT}. "
                "Give the checkpoint's folder or repository instead, to have it converted."
            )
        sizes = (("hidden size", "embedding_length", width), ("vocabulary size", "vocab_size", n_vocab))
        for what, key, wanted in sizes:
            require_size(path.name, what, self.count(key, 2**31), target, wanted)
        self.stored = stored_tensors(path)
        self._tensors: dict[str, Tensor] = {}
        self._arenas: list[Bytes] = []
        self._buffers: list[int] = []

    def count(self, key: str, most: int, least: int = 1) -> int:
        value = self.header.setting(key)
        if type(value) is not int or not least <= value <= most:
            raise self.damaged(f"{key} must be a whole number from {least} to {most}")
        return value

    def factor(self, key: str, default: float | None = None) -> float:
        value = self.header.setting(key, default)
        if not isinstance(value, float) or not 0 < value < math.inf:
            raise self.damaged(f"{key} must be a positive number")
        return value

    def says(self, key: str, value: str | bool) -> bool:
        return bool(self.header.setting(key) == value)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A vector or a matrix of this shape, in numpy's order."""
        stored = self.stored.get(name)
        if stored is None:
            raise self.damaged(f"it lacks the tensor {name}")
        if stored.shape != shape:
            raise self.damaged(f"{name} has the shape {stored.shape}, not {shape}")
        if stored.type not in (_MATRIX_TYPES if len(shape) == 2 else ("F32",)):
            raise self.damaged(f"{name} cannot be of type {stored.type}")
        if stored.data.ctypes.data % 32:
            raise self.damaged("its alignment is under 32 bytes")
        if name not in self._tensors:
            self._tensors[name] = self._describe(stored.data, stored.type, shape)
        return self._tensors[name]

    def optional(self, name: str, *shape: int) -> Tensor | None:
        return self.tensor(name, *shape) if name in self.stored else None

    def damaged(self, problem: str) -> ModelFileError:
        return ModelFileError(f"{self.path} is damaged: {problem}. Delete it and convert the head again.")

    def _describe(self, data: Bytes, kind: str, shape: tuple[int, ...]) -> Tensor:
        call = ggml.function
        with tensor_context(1) as (context, arena):
            rows = math.prod(shape[:-1])
            tensor: Tensor = call("ggml_new_tensor_2d")(context, ggml.type_number(kind), shape[-1], rows)
        self._arenas.append(arena)
        self._buffers.append(call("ggml_backend_cpu_buffer_from_ptr")(data.ctypes.data, data.size))
        call("ggml_backend_buffer_set_usage")(self._buffers[-1], pinned.GGML_BACKEND_BUFFER_USAGE_WEIGHTS)
        node = pinned.Node.from_address(tensor)
        node.buffer, node.data = self._buffers[-1], data.ctypes.data
        return tensor

    def close(self) -> None:
        while self._buffers:
            ggml.function("ggml_backend_buffer_free")(self._buffers.pop())
        self.stored, self._tensors, self._arenas = {}, {}, []


class Output:
    """An output matrix, which is most of a step's time: every row in four bits, then the best again in eight.

    Four bits alone reorder the likeliest tokens too often, and eight bits alone take twice as long.
    """

    def __init__(self, weights: Weights, passes: Passes, name: str, rows: int, size: int) -> None:
        fine = weights.tensor(f"{name}.weight", rows, size)
        coarse = weights.optional(f"{name}.coarse.weight", rows, size)
        self._fine = weights.stored[f"{name}.weight"] if coarse else None
        self._graph = graph = Graph(passes)
        with graph.building():
            feature, self._given = graph.input("F32", size)
            self._scores = graph.output(graph.op("mul_mat", coarse or fine, feature))

    def scores(self, feature: Floats) -> Floats:
        """One for each row, valid until the next call."""
        self._given[0], scores = feature, self._scores
        self._graph.run()
        top = float(scores.max())
        if self._fine and math.isfinite(top):
            best = np.flatnonzero(scores >= top - _NEAR)
            if len(best) > RESCORED:
                best = best[np.argpartition(scores[best], -RESCORED)[-RESCORED:]]
            # Not `@`: that would wake the threads of numpy's BLAS, which then spin beside ours.
            scores[best] = np.einsum("ij,j->i", self._fine.take(best), feature)
            top = float(scores[best].max())
        if not math.isfinite(top):
            raise EngineError("Its logits are not finite.")
        return scores


class Network:
    """A head's weights and layers. Use it from one thread at a time; only `interrupt` is safe from any."""

    def __init__(self, path: Path, method: str, target: LlamaModel, knobs: Knobs) -> None:
        if not target.hook:
            raise IncompatibleError(
                f"The method {method} needs our kernels, and {target.path.name} does not run on them here. "
                "Use another method."
            )
        self.path, self.method, self.knobs, self.n_vocab = path, method, knobs, target.n_vocab
        self.width: int = lib.llama_model_n_embd(target.handle)
        self.weights = Weights(path, method, target=target.path.name, width=self.width, n_vocab=self.n_vocab)
        self._token_map = self._read_token_map()
        self._outputs: dict[str, Output] = {}
        types = self.weights.header.matrix_types
        self.hook = binding.Hook(target.hook.isa, types, fits_in_memory=target.repack, lock=knobs.use_mlock)
        self.passes = Passes(path.name, self.hook, knobs.n_threads)

    def linear(self, graph: Graph, name: str, x: Tensor, outputs: int, inputs: int) -> Tensor:
        """`name.weight` times x, plus `name.bias` if the file has one."""
        product = graph.op("mul_mat", self.weights.tensor(f"{name}.weight", outputs, inputs), x)
        return self._biased(graph, name, product, outputs)

    def norm(self, graph: Graph, name: str, x: Tensor, size: int, epsilon: float) -> Tensor:
        """RMS norm, times `name.weight`, plus `name.bias` if the file has one."""
        scale = self.weights.tensor(f"{name}.weight", size)
        return self._biased(graph, name, graph.op("mul", graph.op("rms_norm", x, epsilon), scale), size)

    def _biased(self, graph: Graph, name: str, x: Tensor, size: int) -> Tensor:
        bias = self.weights.optional(f"{name}.bias", size)
        return graph.op("add", x, bias) if bias else x

    def check_tokens(self, *tokens: int) -> None:
        """ggml aborts when it looks up a row that does not exist."""
        if min(tokens) < 0 or max(tokens) >= self.n_vocab:
            raise EngineError("It met a token outside its vocabulary.")

    def project(self, name: str, feature: Floats) -> Floats:
        """A new array of logits for the whole vocabulary, from the output matrix of this name."""
        if name not in self._outputs:
            rows = self.n_vocab if self._token_map is None else len(self._token_map)
            self._outputs[name] = Output(self.weights, self.passes, name, rows, len(feature))
        scores = self._outputs[name].scores(feature)
        if self._token_map is None:
            return scores.copy()
        logits = np.full(self.n_vocab, -np.inf, np.float32)
        logits[self._token_map] = scores
        return logits

    def _read_token_map(self) -> NDArray[np.intp] | None:
        """The token of each row of the output matrices, if they cover only part of the vocabulary."""
        stored = self.weights.stored.get("token_map")
        if stored is None:
            return None
        if stored.type == "I32" and len(stored.shape) == 1 and stored.data.size:
            tokens = stored.data.view(np.int32).astype(np.intp)
            if tokens.min() >= 0 and tokens.max() < self.n_vocab:
                return tokens
        raise self.weights.damaged("token_map is not a list of tokens")

    def interrupt(self, on: bool = True) -> None:
        self.passes.interrupt(on)

    def kernel_paths(self) -> dict[str, Any]:
        return self.hook.describe()

    def close(self) -> None:
        self.hook.close()
        self.weights.close()
        self._outputs.clear()
