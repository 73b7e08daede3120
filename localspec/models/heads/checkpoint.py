"""A head's published checkpoint: a folder with config.json and safetensors or PyTorch weights."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.errors import ModelFileError
from localspec.models.convert.checkpoint import Stored, read_file, read_json
from localspec.models.heads.files import weight_files
from localspec.models.heads.torch_file import Pickled, read_torch_file

# How each type is stored, by its name in safetensors. numpy has no bfloat16.
_TYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U8": "u1", "BOOL": "u1",
}  # fmt: skip


class HeadCheckpoint:
    """Opening one reads the config and the tables of tensors. A tensor is read when it is asked for."""

    def __init__(self, folder: Path, name: str | None = None) -> None:
        self.name = name or str(folder)
        self.config = read_json(folder / "config.json")
        self._tensors: dict[str, Stored | Pickled] = {}
        files = weight_files([path.name for path in folder.iterdir() if path.is_file()], self.name)
        if not files:
            raise ModelFileError(f"{self.name} has no weights: no .safetensors, .bin or .pt file.")
        self.files = [folder / name for name in ("config.json", *files)]
        for file in self.files[1:]:
            read = read_file if file.suffix.lower() == ".safetensors" else read_torch_file
            self._tensors.update(read(file))
        self.shapes = {key: stored.shape for key, stored in self._tensors.items()}

    def tensor(self, name: str) -> NDArray[Any]:
        """The values, as float32 if they are floating-point, and otherwise as integers."""
        stored = self._tensors.get(name)
        if stored is None:
            raise ModelFileError(f"{self.name} has no tensor {name}.")
        if stored.dtype not in _TYPES:
            raise ModelFileError(
                f"{name} in {self.name} has the type {stored.dtype}. Use a checkpoint that is not quantised."
            )
        kind = np.dtype(_TYPES[stored.dtype])
        try:
            values = stored.read(kind) if isinstance(stored, Pickled) else _read(stored, kind)
        except OSError as error:
            raise ModelFileError(f"Cannot read {stored.path}: {error.strerror or error}.") from error
        if stored.dtype == "BF16":
            values = values.astype(np.uint32)
            values <<= 16
            values = values.view(np.float32)
        if values.dtype.kind != "f":
            return values
        values = values.astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise ModelFileError(
                f"{name} in {self.name} holds NaN or infinity, so the checkpoint is damaged."
            )
        return values


def _read(stored: Stored, kind: np.dtype[Any]) -> NDArray[Any]:
    count = math.prod(stored.shape)
    if count * kind.itemsize > stored.path.stat().st_size - stored.offset:
        raise ModelFileError(f"{stored.path} is cut short. Download it again.")
    return np.fromfile(stored.path, kind, count, offset=stored.offset).reshape(stored.shape)
