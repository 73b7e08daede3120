"""A reader of what `torch.save` wrote: a zip of raw storages, and a pickle that describes them.

The pickle is parsed into inert values. Python's own unpickler is never used, so no file can run code.
"""

import math
import pickletools
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.errors import ModelFileError

_MAX_PICKLE_BYTES = 4 * 2**20  # a thousand tensors take about 150 kB
_STORAGES = {
    "torch.DoubleStorage": "F64", "torch.FloatStorage": "F32", "torch.HalfStorage": "F16",
    "torch.BFloat16Storage": "BF16", "torch.LongStorage": "I64", "torch.IntStorage": "I32",
    "torch.ShortStorage": "I16", "torch.CharStorage": "I8", "torch.ByteStorage": "U8",
    "torch.BoolStorage": "BOOL",
}  # fmt: skip
_TENSOR, _PARAMETER = "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_parameter"
_WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "module")  # trainers nest weights so
_ORDERED_DICT = "collections.OrderedDict"
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = ("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE")


class UnsupportedError(Exception):
    """The file is sound, but holds what the message names."""


@dataclass(frozen=True)
class Name:
    """A class or function, by its dotted name."""

    text: str


@dataclass(frozen=True)
class Call:
    """A call that the pickle asks for, which is not made."""

    name: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Reference:
    """Points to data outside the pickle."""

    value: Any


def parse(data: bytes, allowed: Collection[str]) -> Any:
    """Dicts, lists, tuples and scalars as they are, and the `allowed` names as `Name` and `Call`.

    A damaged pickle raises `ValueError`, `LookupError`, `TypeError` or `AttributeError`.
    """
    stack: list[Any] = []
    below: list[list[Any]] = []  # the stacks that marks have put aside
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(data):
        op = opcode.name
        if op in _LITERALS or op in _CONSTANTS:
            stack.append(_CONSTANTS.get(op, argument))
        elif op in ("EMPTY_DICT", "EMPTY_LIST"):
            stack.append({} if op == "EMPTY_DICT" else [])
        elif op in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if op == "MEMOIZE" else argument] = stack[-1]
        elif op in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif op == "MARK":
            below.append(stack)
            stack = []
        elif op in ("TUPLE", "APPENDS", "SETITEMS"):
            items, stack = stack, below.pop()
            _collect(op, items, stack)
        elif op in ("TUPLE1", "TUPLE2", "TUPLE3", "APPEND", "SETITEM"):
            _collect(
                op, [stack.pop() for _ in opcode.stack_before[not op.startswith("TUPLE") :]][::-1], stack
            )
        elif op in ("GLOBAL", "STACK_GLOBAL"):
            parts = str(argument).split(" ") if op == "GLOBAL" else [stack.pop(-2), stack.pop()]
            if (name := ".".join(parts)) != _ORDERED_DICT and name not in allowed:
                raise UnsupportedError(f"the Python object {name[:80]!r}")
            stack.append(Name(name))
        elif op == "REDUCE":
            arguments, name = tuple(stack.pop()[:8]), stack.pop().text
            stack.append({} if name == _ORDERED_DICT else Call(name, arguments))
        elif op == "BINPERSID":
            stack.append(Reference(stack.pop()))
        elif op == "BUILD":  # attributes, such as the `_metadata` of a state dict
            stack.pop()
        elif op not in ("PROTO", "FRAME", "STOP"):
            raise UnsupportedError(f"the pickle instruction {op}")
    return stack.pop()


def _collect(op: str, items: list[Any], stack: list[Any]) -> None:
    if op.startswith("TUPLE"):
        stack.append(tuple(items))
    elif op.startswith("APPEND"):
        stack[-1].extend(items)
    elif all(isinstance(key, str | int) for key in items[::2]):
        stack[-1].update(zip(items[::2], items[1::2], strict=True))
    else:
        raise UnsupportedError("a dict whose keys are not names")


@dataclass(frozen=True)
class Pickled:
    """A tensor in a PyTorch file. `offset` and `strides` count items."""

    path: Path
    entry: str
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read(self, kind: np.dtype[Any]) -> NDArray[Any]:
        if 0 in self.shape:
            return np.empty(0, kind)
        span = 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        with _opened(self.path) as archive, archive.open(self.entry) as storage:
            items = min(archive.getinfo(self.entry).file_size, self.path.stat().st_size) // kind.itemsize
            if max(self.offset + span, math.prod(self.shape)) > items:
                raise ValueError
            storage.seek(self.offset * kind.itemsize)
            flat = np.frombuffer(storage.read(span * kind.itemsize), kind, span)
            steps = [step * kind.itemsize for step in self.strides]
            return np.lib.stride_tricks.as_strided(flat, self.shape, steps).copy()


def read_torch_file(path: Path) -> dict[str, Pickled]:
    """Where each tensor is. Nothing that the pickle names is imported or called."""
    with _opened(path) as archive:
        names = archive.namelist()
        (table,) = (name for name in names if name.partition("/")[2] == "data.pkl")
        folder = table.removesuffix("data.pkl")
        if f"{folder}byteorder" in names and archive.open(f"{folder}byteorder").read(8) != b"little":
            raise UnsupportedError("big-endian numbers")
        data = archive.open(table).read(_MAX_PICKLE_BYTES + 1)
        if len(data) > _MAX_PICKLE_BYTES:
            raise UnsupportedError(f"a pickle of more than {_MAX_PICKLE_BYTES >> 20} MiB")
        state = parse(data, {_TENSOR, _PARAMETER, *_STORAGES})
        state = next((state[key] for key in _WRAPPERS if isinstance(state.get(key), dict)), state)
        return {
            str(key): _tensor(value, path, folder) for key, value in state.items() if isinstance(value, Call)
        }


def _tensor(call: Call, path: Path, folder: str) -> Pickled:
    if call.name == _PARAMETER:
        call = call.arguments[0]
    storage, offset, shape, strides = call.arguments[:4]
    if call.name != _TENSOR or not isinstance(storage, Reference) or len(shape) != len(strides):
        raise ValueError
    _, kind, key = storage.value[:3]
    if not isinstance(kind, Name) or not isinstance(key, str) or len(shape) > 8:
        raise ValueError
    if not all(type(number) is int and 0 <= number < 2**48 for number in (offset, *shape, *strides)):
        raise ValueError
    return Pickled(path, f"{folder}data/{key}", _STORAGES[kind.text], offset, tuple(shape), tuple(strides))


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with path.open("rb") as file:
            if file.read(2) == b"\x80\x02":
                raise UnsupportedError("a bare pickle, as PyTorch wrote before 1.6")
            with zipfile.ZipFile(file) as archive:
                if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                    raise UnsupportedError("compressed entries")
                yield archive
    except UnsupportedError as error:
        raise ModelFileError(
            f"{path} holds {error}, and localspec reads only plain tensors from a PyTorch file. "
            "Save the weights as safetensors."
        ) from None
    except OSError as error:
        raise ModelFileError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (zipfile.BadZipFile, EOFError, ValueError, LookupError, TypeError, AttributeError, RuntimeError):
        raise ModelFileError(f"{path} is cut short or is not a PyTorch file. Download it again.") from None
