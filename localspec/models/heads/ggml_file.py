"""Writes the GGUF file of a converted head, one piece of a tensor at a time."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from localspec import storage
from localspec.engine import ggml

_ALIGNMENT = 32


@dataclass(frozen=True)
class Planned:
    name: str
    type: str
    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[NDArray[Any]]]  # its bytes, in pieces

    @property
    def n_bytes(self) -> int:
        return math.prod(self.shape[:-1]) * (ggml.row_bytes(self.type, self.shape[-1]) or 0)


def write_head(out: Path, method: str, metadata: dict[str, Any], tensors: list[Planned]) -> None:
    """`out` appears only when it is complete. Keys but the tokenizer's get the architecture's prefix."""
    with storage.atomic_path(out) as partial:
        writer = gguf.GGUFWriter(partial, method)
        adders: dict[type, Any] = {
            bool: writer.add_bool,
            int: writer.add_uint32,
            float: writer.add_float32,
            str: writer.add_string,
            list: writer.add_array,
        }
        for key, value in metadata.items():
            adders[type(value)](key if key.startswith("tokenizer.") else f"{method}.{key}", value)
        for tensor in tensors:
            kind = gguf.GGMLQuantizationType[tensor.type]
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.n_bytes, kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        with partial.open("ab") as file:
            for tensor in tensors:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                file.writelines(chunk.tobytes() for chunk in tensor.chunks())
            file.write(bytes(-file.tell() % _ALIGNMENT))
