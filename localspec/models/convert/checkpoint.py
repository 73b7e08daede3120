"""Reads a safetensors checkpoint a few rows at a time. The safetensors package has no bfloat16 for numpy."""

import json
import math
import struct
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.errors import ModelFileError, brief

Floats = NDArray[np.float32]

ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2}


@dataclass(frozen=True)
class Stored:
    """A tensor in a safetensors file."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def rows(self, start: int, stop: int) -> Floats:
        width, size = math.prod(self.shape[1:]), ITEM_BYTES[self.dtype]
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start * width * size)
                data = file.read((stop - start) * width * size)
        except OSError as error:
            raise ModelFileError(f"Cannot read {self.path}: {error.strerror or error}.") from error
        if self.dtype == "BF16":
            values = (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
        else:
            values = np.frombuffer(data, f"<f{size}").astype(np.float32, copy=False)
        return values.reshape(stop - start, *self.shape[1:])


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    value = {} if optional and not path.exists() else read_json_value(path)
    if not isinstance(value, dict):
        raise ModelFileError(f"{path} does not hold a JSON object.")
    return value


def read_json_value(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise ModelFileError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"{path} is not valid JSON: {error}.") from error


def positive(fields: dict[str, Any], key: str, default: float | None = None) -> float:
    """A field that must be a positive number in F32's range. Raises `KeyError` or `ValueError`."""
    value = fields[key] if default is None else fields.get(key, default)
    with suppress(TypeError, ValueError, OverflowError):
        if 1e-30 < float(value) < 1e30:
            return float(value)
    raise ValueError(f"{key} cannot be {brief(value)}")


def read_tensors(folder: Path) -> dict[str, Stored]:
    """Where each tensor of a checkpoint is, over all its shards."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists():
        files = [folder / "model.safetensors"]
    elif index.exists():
        names = sorted(set(read_json(index)["weight_map"].values()))
        if odd := [name for name in names if len(name) > 255 or "\0" in name or Path(name).name != name]:
            raise ModelFileError(f"{index} lists {brief(odd[0])}, which is not a file of this checkpoint.")
        files = [folder / name for name in names]
    else:
        files = sorted(folder.glob("*.safetensors"))
    return {name: stored for file in files for name, stored in read_file(file).items()}


def read_file(path: Path) -> dict[str, Stored]:
    """Where each tensor of one safetensors file is."""
    damaged = ModelFileError(f"{path} is cut short or is not a safetensors file. Download it again.")
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > min(size - 8, 100 << 20):
                raise damaged
            table = json.loads(file.read(length))
        table.pop("__metadata__", None)
        tensors = {}
        for name, facts in table.items():
            (start, stop), dtype, shape = facts["data_offsets"], facts["dtype"], tuple(facts["shape"])
            if not isinstance(dtype, str) or len(shape) > 8:
                raise damaged
            if not all(type(number) is int and 0 <= number < 2**48 for number in (start, stop, *shape)):
                raise damaged
            if 8 + length + stop > size or (
                dtype in ITEM_BYTES and stop - start != math.prod(shape) * ITEM_BYTES[dtype]
            ):
                raise damaged
            tensors[name] = Stored(path, 8 + length + start, dtype, shape)
    except OSError as error:
        raise ModelFileError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise damaged from None
    return tensors


@contextmanager
def understood(name: str) -> Iterator[None]:
    """For code that takes the fields of a checkpoint's JSON files as they should be."""
    try:
        yield
    except KeyError as error:
        raise ModelFileError(
            f"Cannot convert {name}: its JSON files lack the field {str(error)[:100]}."
        ) from error
    except (
        TypeError,
        ValueError,
        AttributeError,
        ArithmeticError,
        IndexError,
        RecursionError,
        struct.error,
    ) as error:
        cause = textwrap.shorten(str(error), 200)
        raise ModelFileError(
            f"Cannot convert {name}: a field of its JSON files is wrong ({cause})."
        ) from error
