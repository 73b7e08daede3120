"""The tensors of a GGUF file, mapped into memory, and conversion between floats and ggml's types."""

import ctypes
import mmap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from localspec.engine import ggml
from localspec.engine.protocol import Bytes
from localspec.errors import ModelFileError
from localspec.gguf_header import read_header

Floats = NDArray[np.float32]

_ToFloat = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


@dataclass(frozen=True)
class Stored:
    """The file stays mapped for as long as `data` is in use."""

    type: str
    shape: tuple[int, ...]  # numpy's order: the row length comes last
    data: Bytes

    def raw(self) -> Bytes:
        """A matrix as [rows, bytes]."""
        return self.data.reshape(self.shape[0], -1)

    def take(self, rows: slice | NDArray[np.intp]) -> Floats:
        """These rows of a matrix, dequantised."""
        raw = self.raw()[rows]
        if self.type == "F32":
            return raw.view(np.float32)
        to_float = ggml.function("ggml_get_type_traits")(ggml.type_number(self.type)).contents.to_float
        if not to_float:
            raise ModelFileError(f"A matrix of type {self.type} cannot be read as floats.")
        values = np.empty((len(raw), *self.shape[1:]), np.float32)
        _ToFloat(to_float)(raw.ctypes.data, values.ctypes.data, values.size)
        return values


def stored_tensors(path: Path) -> dict[str, Stored]:
    """Every tensor of a model, over all its shards."""
    header = read_header(path)
    files = {shard: _map(shard) for shard in {shard for shard, _ in header.places}}
    stored = {}
    for tensor, (shard, offset) in zip(header.tensors, header.places, strict=True):
        stored[tensor.name] = Stored(tensor.type, tensor.shape[::-1], files[shard][offset:][: tensor.n_bytes])
    return stored


def _map(shard: Path) -> Bytes:
    try:
        with shard.open("rb") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    except OSError as error:
        raise ModelFileError(f"Cannot read {shard}: {error.strerror or error}.") from error


def encode_rows(values: Floats, kind: str) -> Bytes:
    """Rows of floats as rows of a type that needs no importance matrix and whose blocks fill them."""
    rows = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1])
    size = ggml.row_bytes(kind, rows.shape[1])
    if size is None:
        raise ValueError(f"rows of {rows.shape[1]} values are not whole {kind} blocks")
    encoded = np.empty((len(rows), size), np.uint8)
    quantise = ggml.function("ggml_quantize_chunk")
    quantise(ggml.type_number(kind), rows.ctypes.data, encoded.ctypes.data, 0, *rows.shape, None)
    return encoded
