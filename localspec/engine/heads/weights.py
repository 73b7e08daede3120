"""A converted head's file: checked against the target, mapped, and given to ggml as weights."""

import math
from pathlib import Path

from localspec.engine import ggml
from localspec.engine.header import read_header
from localspec.engine.heads.graph import Tensor, tensor_context
from localspec.engine.heads.stored import Bytes, stored_tensors
from localspec.errors import IncompatibleError, ModelFileError

FORMAT = 1
MOST_LAYERS = 16  # and stages; they keep a graph within ggml's default size

_USAGE_WEIGHTS = 1  # ggml_backend_buffer_usage: the kernels repack only these
_MATRIX_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K")


class Weights:
    """Every accessor checks what it returns, so that ggml never sees a shape that does not fit."""

    def __init__(self, path: Path, method: str, *, target: str, width: int, n_vocab: int) -> None:
        header = read_header(path)
        self.path, self.width, self.n_vocab = path, width, n_vocab
        self._method, self._metadata = method, header.metadata
        if header.architecture != method:
            raise IncompatibleError(
                f"{path.name} has the architecture {header.architecture!r}, so it is no {method} head."
            )
        if (version := header.metadata.get(f"{method}.format")) != FORMAT:
            raise ModelFileError(
                f"{path.name} is a head in format {version}, and this localspec reads format {FORMAT}. "
                "Give the checkpoint's folder or repository instead, to have it converted."
            )
        sizes = (("hidden size", "embedding_length", width), ("vocabulary size", "vocab_size", n_vocab))
        for what, key, wanted in sizes:
            if (found := self.count(key, 2**31)) != wanted:
                raise IncompatibleError(
                    f"{path.name} is for a {what} of {found}, but {target} has {wanted}. "
                    "Use a head that was trained for this model."
                )
        self.stored = stored_tensors(path)
        self.matrix_types = sorted({each.type for each in self.stored.values() if len(each.shape) == 2})
        self._tensors: dict[str, Tensor] = {}
        self._arenas: list[Bytes] = []
        self._buffers: list[int] = []

    def count(self, key: str, most: int, least: int = 1) -> int:
        value = self._metadata.get(f"{self._method}.{key}")
        if type(value) is not int or not least <= value <= most:
            raise self.damaged(f"{key} must be a whole number from {least} to {most}")
        return value

    def factor(self, key: str, default: float | None = None) -> float:
        value = self._metadata.get(f"{self._method}.{key}", default)
        if not isinstance(value, float) or not 0 < value < math.inf:
            raise self.damaged(f"{key} must be a positive number")
        return value

    def says(self, key: str, value: str | bool) -> bool:
        return bool(self._metadata.get(f"{self._method}.{key}") == value)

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
        call("ggml_backend_buffer_set_usage")(self._buffers[-1], _USAGE_WEIGHTS)
        node = ggml.Node.from_address(tensor)
        node.buffer, node.data = self._buffers[-1], data.ctypes.data
        return tensor

    def close(self) -> None:
        while self._buffers:
            ggml.function("ggml_backend_buffer_free")(self._buffers.pop())
        self.stored, self._tensors, self._arenas = {}, {}, []
