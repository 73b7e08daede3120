"""The base of the converters of heads: checks, the choice of each tensor's type, and the file.

Layers are Q8_0, or Q4_0 for a target with up to 6 bits a weight. An output matrix is kept as both: a step
scores every token with Q4_0, and up to 32 of the best with Q8_0. One that is copied from a target's Q4_0 or
Q4_K stays so. Embeddings are Q8_0, rows that are no multiple of 32 long F16, and norms and biases F32.

Only localspec reads the result: `general.architecture` is the method, and `METHOD.format` the version.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec import storage
from localspec.engine import (
    HEAD_FORMAT,
    MOST_LAYERS,
    Floats,
    encode_rows,
    require_size,
    row_bytes,
    stored_tensors,
)
from localspec.errors import IncompatibleError, ModelFileError
from localspec.heads.published import HeadCheckpoint
from localspec.models.convert.rope import rope_settings

_CHUNK_VALUES = 4 << 20
_LARGEST = float(np.finfo(np.float16).max)  # block scales are half floats
_FINE_BITS = 6  # for each weight: a target with more gets Q8_0 layers in its head


@dataclass(frozen=True)
class Planned:
    """A tensor that is still to be written."""

    name: str
    type: str
    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[NDArray[Any]]]  # its bytes, in pieces

    @property
    def n_bytes(self) -> int:
        return math.prod(self.shape[:-1]) * (row_bytes(self.type, self.shape[-1]) or 0)


class Conversion:
    """One checkpoint's way into a GGUF file. Name each tensor's place, then `write`.

    Every shape is checked before a value is read.

    keys: the checkpoint's tensors, by the names that the converter uses for them.
    coarse_outputs: whether each output matrix also gets a four-bit copy, as the engine's `Output` reads it.
    """

    def __init__(
        self, checkpoint: HeadCheckpoint, target: Path, keys: dict[str, str], *, coarse_outputs: bool = False
    ) -> None:
        self._checkpoint, self._keys, self._target_name = checkpoint, keys, target.name
        self.shapes = {name: tuple(checkpoint.shapes[key]) for name, key in keys.items()}
        self._unused = set(keys)
        self._planned: list[Planned] = []
        self._target = stored_tensors(target)
        embeddings = self._target.get("token_embd.weight")
        if embeddings is None or len(embeddings.shape) != 2:
            raise IncompatibleError(f"{target.name} has no token embeddings, so it cannot use a head.")
        self.n_vocab, self.width = embeddings.shape
        bits = 8 * sum(each.data.size for each in self._target.values())
        fine = bits > _FINE_BITS * sum(math.prod(each.shape) for each in self._target.values())
        self._layer_type = "Q8_0" if fine else "Q4_0"
        self._coarse_outputs = coarse_outputs

    def refusal(self, problem: str) -> ModelFileError:
        return ModelFileError(f"Cannot convert {self._checkpoint.name}: {problem}.")

    def require_width(self, width: int) -> None:
        require_size(self._checkpoint.name, "hidden size", width, self._target_name, self.width)

    def require_vocabulary(self, size: int) -> None:
        require_size(self._checkpoint.name, "vocabulary size", size, self._target_name, self.n_vocab)

    def matrix_shape(self, name: str) -> tuple[int, int]:
        shape = self._shape(name)
        if len(shape) != 2 or 0 in shape:
            raise self.refusal(f"{self._keys[name]} has the shape {shape}, which is not a matrix's")
        return shape[0], shape[1]

    def numbered(self, pattern: str, what: str) -> int:
        """One more than the highest number that the pattern's # stands for in a tensor's name."""
        found = (re.fullmatch(pattern.replace("#", r"(\d{1,9})"), name) for name in self.shapes)
        count = max((int(match[1]) + 1 for match in found if match), default=0)
        if count > MOST_LAYERS:
            raise self.refusal(f"it has {count} {what}, and the limit is {MOST_LAYERS}")
        return count

    def setting(self, config: dict[str, Any], key: str, default: int | None = None, most: int = 1024) -> int:
        value = default if config.get(key) is None else config[key]
        if type(value) is not int or not 1 <= value <= most:
            raise self.refusal(f"{key} in config.json must be a whole number from 1 to {most}")
        return value

    def factor(self, config: dict[str, Any], key: str, default: float) -> float:
        value = default if config.get(key) is None else config[key]
        if type(value) not in (int, float) or not 1e-30 < value < 1e30:
            raise self.refusal(f"{key} in config.json must be a positive number")
        return float(value)

    def values(self, name: str) -> NDArray[Any]:
        self._unused.discard(name)
        return self._checkpoint.tensor(self._keys[name])

    def ignore(self, pattern: str) -> None:
        self._unused -= {name for name in self._unused if re.fullmatch(pattern, name)}

    def layer(self, source: str, name: str, *shape: int, rows: NDArray[Any] | None = None) -> None:
        """Map a weight, and its bias if the checkpoint has one. `rows` reorders the weight's rows."""
        self._map(f"{source}.weight", f"{name}.weight", shape, self._layer_type, rows)
        if f"{source}.bias" in self.shapes:
            self._map(f"{source}.bias", f"{name}.bias", shape[:1], self._layer_type)

    def embeddings(self, source: str | None, name: str, size: int) -> None:
        """Without a source, the target's."""
        if source is None:
            self._borrow("token_embd.weight", f"{name}.weight", "Q8_0")
        else:
            self.require_vocabulary(self.matrix_shape(source)[0])
            self._map(source, f"{name}.weight", (self.n_vocab, size), "Q8_0")

    def output(
        self, source: str | None, name: str, size: int, tokens: NDArray[Any] | None = None, scale: float = 1.0
    ) -> None:
        """An output matrix, perhaps for only these tokens. Without a source, the target's."""
        own = "output.weight" if "output.weight" in self._target else "token_embd.weight"
        rows = self.matrix_shape(source)[0] if source else self.n_vocab
        if source and tokens is not None and rows == len(tokens):
            tokens = None  # it was saved with just these rows
        else:
            self.require_vocabulary(rows)
        for suffix, kind in (("weight", "Q8_0"), ("coarse.weight", "Q4_0")):
            if source:
                self._map(source, f"{name}.{suffix}", (rows, size), kind, tokens, scale)
            else:
                self._borrow(own, f"{name}.{suffix}", kind, tokens, scale)
            if not self._coarse_outputs or self._planned[-1].type != "Q8_0":
                break

    def array(self, name: str, values: NDArray[Any]) -> None:
        kind = {"int32": "I32", "int64": "I64", "float32": "F32"}[values.dtype.name]
        self._planned.append(Planned(name, kind, values.shape, lambda: [values]))

    def rope(self, config: dict[str, Any], size: int) -> dict[str, Any]:
        """The metadata of the rotary embedding, for attention heads of this size."""
        try:
            metadata, divisors = rope_settings({**config, "model_type": "llama"}, size, self._checkpoint.name)
        except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise self.refusal(
                f"the rope settings in config.json are incomplete or wrong ({error})"
            ) from error
        if not all(isinstance(value, str) or 0 < value < 2**31 for value in metadata.values()):
            raise self.refusal("the rope settings in config.json are out of range")
        if divisors is not None:
            self.array("rope_freqs.weight", divisors)
        return metadata

    def _shape(self, name: str) -> tuple[int, ...]:
        if name not in self.shapes:
            raise self.refusal(f"it lacks the tensor {name}")
        return self.shapes[name]

    def _map(
        self,
        source: str,
        name: str,
        shape: tuple[int, ...],
        kind: str,
        rows: NDArray[Any] | None = None,
        scale: float = 1.0,
    ) -> None:
        if self._shape(source) != shape:
            raise self.refusal(f"{self._keys[source]} has the shape {self.shapes[source]}, not {shape}")
        self._unused.discard(source)

        def read() -> Iterator[Floats]:
            values = np.atleast_2d(self.values(source))
            if values.dtype != np.float32:
                raise self.refusal(
                    f"{self._keys[source]} holds integers. Use a checkpoint that is not quantised"
                )
            return (values[part] for part in _parts(len(values), shape[-1], rows))

        self._plan(name, shape if rows is None else (len(rows), shape[1]), kind, read, scale)

    def _borrow(
        self, source: str, name: str, kind: str, rows: NDArray[Any] | None = None, scale: float = 1.0
    ) -> None:
        stored = self._target[source]
        shape = (self.n_vocab if rows is None else len(rows), self.width)
        if stored.shape != (self.n_vocab, self.width):
            raise self.refusal(f"the {source} of {self._target_name} has an unusual shape")
        if scale == 1 and stored.type in (kind, "Q4_0", "Q4_K"):  # rounding it again would only hurt
            raw = stored.raw()
            chunks = lambda: (raw[part] for part in _parts(self.n_vocab, self.width, rows))  # noqa: E731
            self._planned.append(Planned(name, stored.type, shape, chunks))
        else:
            read = lambda: map(stored.take, _parts(self.n_vocab, self.width, rows))  # noqa: E731
            self._plan(name, shape, kind, read, scale)

    def _plan(
        self, name: str, shape: tuple[int, ...], kind: str, read: Callable[[], Iterable[Floats]], scale: float
    ) -> None:
        if len(shape) == 1:
            kind = "F32"
        elif not row_bytes(kind, shape[-1]):
            kind = "F16"

        def chunks() -> Iterator[NDArray[Any]]:
            for values in read():
                if not float(np.abs(values).max()) * scale < _LARGEST:
                    raise self.refusal(f"the values for {name} are not finite, or too large")
                yield encode_rows(values * np.float32(scale), kind)

        self._planned.append(Planned(name, kind, shape, chunks))

    def write(self, out: Path, method: str, metadata: dict[str, Any]) -> None:
        """`out` appears only when it is complete. Keys but the tokenizer's get the method as a prefix."""
        from localspec.models.convert import writer

        if self._unused:
            raise self.refusal(
                f"a head of type {method} has no place for its tensor {self._keys[min(self._unused)]}"
            )
        metadata = {
            "format": HEAD_FORMAT,
            "embedding_length": self.width,
            "vocab_size": self.n_vocab,
            **metadata,
        }
        named = {
            key if key.startswith("tokenizer.") else f"{method}.{key}": metadata[key] for key in metadata
        }
        table = [(each.name, each.shape, each.type, each.n_bytes) for each in self._planned]
        # The plans refer back to us, which would keep the target mapped, and on Windows locked.
        planned, self._planned = self._planned, []
        with storage.atomic_path(out) as partial:
            writer.write_header(partial, method, named, table)
            writer.append_tensors(partial, (each.chunks() for each in planned))


def _parts(count: int, width: int, chosen: NDArray[Any] | None) -> Iterator[NDArray[Any]]:
    """The numbers of a matrix's rows, or of the chosen ones, a few megabytes' worth at a time."""
    rows, step = np.arange(count) if chosen is None else chosen, max(1, _CHUNK_VALUES // width)
    return (rows[start : start + step] for start in range(0, len(rows), step))
