"""A head's published checkpoint: a folder with config.json and safetensors or PyTorch weights."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.errors import ModelFileError
from localspec.heads.torch_file import Pickled, read_torch_file
from localspec.models.convert.checkpoint import Stored, read_file, read_json
from localspec.models.ref import WEIGHT_SUFFIXES

_KINDS = (WEIGHT_SUFFIXES[:1], WEIGHT_SUFFIXES[1:])  # safetensors win over PyTorch's files
_USUAL = ("medusa_lm_head", "model", "pytorch_model")
_TRAINER_STATE = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state|random_states")
_SHARD = re.compile(r"(.+)-(\d{1,5})-of-(\d{1,5})")
# How each type is stored, by its name in safetensors. numpy has no bfloat16.
_TYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U8": "u1", "BOOL": "u1",
}  # fmt: skip


class HeadCheckpoint:
    """A checkpoint's config and its table of tensors. A tensor is read when it is asked for."""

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


def weight_files(names: Iterable[str], owner: str) -> list[str]:
    """The one file, or all the shards, among the file names of `owner`. Empty if there are no weights."""
    found = [name for name in sorted(names) if "/" not in name and not _TRAINER_STATE.match(name)]
    groups: dict[tuple[str, int], list[str]] = {}
    for rank, suffixes in enumerate(_KINDS):
        for name in found:
            if name.lower().endswith(suffixes) and not name.startswith("."):
                stem = name.rpartition(".")[0]
                shard = _SHARD.fullmatch(stem)
                groups.setdefault((shard[1] if shard else stem, rank), []).append(name)
    if not groups:
        return []
    usual = [(stem, rank) for stem in _USUAL for rank in range(len(_KINDS)) if (stem, rank) in groups]
    others = [key for key in groups if key[1] == min(rank for _, rank in groups)]
    if not usual and len(others) > 1:
        listed = ", ".join(groups[key][0] for key in others[:4])
        raise ModelFileError(f"{owner} has several sets of weights ({listed}). Keep only the head's.")
    return _complete(groups[(usual or others)[0]], owner)


def _complete(files: list[str], owner: str) -> list[str]:
    stem, _, suffix = files[-1].rpartition(".")  # a file that is not a shard sorts last
    shard = _SHARD.fullmatch(stem)
    if shard is None:
        return files[-1:]
    numbers = range(1, int(shard[3]) + 1)
    wanted = [f"{shard[1]}-{number:0{len(shard[2])}}-of-{shard[3]}.{suffix}" for number in numbers]
    if missing := [name for name in wanted if name not in files]:
        raise ModelFileError(f"{owner} lacks {missing[0]}, one of its {int(shard[3])} shards.")
    return wanted
