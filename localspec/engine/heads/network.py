"""What the three networks share: weights, kernels, common layers and the output heads."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.engine.heads.graph import Executor, Graph, Tensor
from localspec.engine.heads.output import Output
from localspec.engine.heads.stored import Floats
from localspec.engine.heads.weights import Weights
from localspec.engine.kernels import binding
from localspec.engine.knobs import Knobs
from localspec.engine.machine import memory_bytes
from localspec.engine.model import LlamaModel
from localspec.engine.native import lib
from localspec.errors import EngineError, IncompatibleError

_REPACK_SHARE = 0.8  # of the machine's memory, for the target and the head together


class Network:
    """Use it from one thread at a time; only `interrupt` is safe from any."""

    def __init__(self, path: Path, method: str, target: LlamaModel, knobs: Knobs) -> None:
        if not target.hook:
            raise IncompatibleError(
                f"The method {method} needs our kernels, and {target.path.name} does not run on them here. "
                "Use another method."
            )
        self.method, self.knobs, self.n_vocab = method, knobs, target.n_vocab
        self.width: int = lib.llama_model_n_embd(target.handle)
        self.weights = Weights(path, method, target=target.path.name, width=self.width, n_vocab=self.n_vocab)
        self._token_map = self._read_token_map()
        self._outputs: dict[str, Output] = {}
        size = target.weight_bytes + sum(each.data.size for each in self.weights.stored.values())
        hook = binding.Hook(
            target.hook.isa,
            self.weights.matrix_types,
            fits_in_memory=size < _REPACK_SHARE * memory_bytes(),
            lock=knobs.use_mlock,
        )
        self.executor = Executor(hook, knobs.n_threads)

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
        """A new array of logits for the whole vocabulary, from the output head of this name."""
        if name not in self._outputs:
            rows = self.n_vocab if self._token_map is None else len(self._token_map)
            self._outputs[name] = Output(self.weights, self.executor, name, rows, len(feature))
        scores = self._outputs[name].scores(feature)
        if self._token_map is None:
            return scores.copy()
        logits = np.full(self.n_vocab, -np.inf, np.float32)
        logits[self._token_map] = scores
        return logits

    def _read_token_map(self) -> NDArray[np.intp] | None:
        """The token of each row of the output heads, if they cover only part of the vocabulary."""
        stored = self.weights.stored.get("token_map")
        if stored is None:
            return None
        if stored.type == "I32" and len(stored.shape) == 1 and stored.data.size:
            tokens = stored.data.view(np.int32).astype(np.intp)
            if tokens.min() >= 0 and tokens.max() < self.n_vocab:
                return tokens
        raise self.weights.damaged("token_map is not a list of tokens")

    def interrupt(self, on: bool = True) -> None:
        self.executor.interrupted.value = on

    def kernel_paths(self) -> dict[str, Any]:
        return {"isa": self.executor.hook.isa, "tensor_types": dict(self.executor.hook.paths)}

    def close(self) -> None:
        self.executor.hook.close()
        self.weights.close()
        self._outputs.clear()
