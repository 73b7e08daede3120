"""Writes a checkpoint as a GGUF file, streaming the tensors so that memory use stays small."""

import math
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from localspec import storage
from localspec.engine import file_type, quantize
from localspec.errors import ModelFileError, StorageError
from localspec.gguf_header import validate
from localspec.models.convert.architectures import Planned, architecture_of, plan
from localspec.models.convert.checkpoint import ITEM_BYTES, Floats, read_json, read_tensors, understood
from localspec.models.convert.companions import companion_metadata
from localspec.models.convert.pooling import MODULES, pooling_type
from localspec.models.convert.tokenizer_keys import tokenizer_metadata
from localspec.models.long_jobs import Progress, silent

_ALIGNMENT = 32


def convert(folder: Path, target: Path, quant: str, *, name: str, progress: Progress = silent) -> None:
    """Convert the checkpoint in `folder`. `target` appears only when it is complete."""
    config = read_json(folder / "config.json")
    architecture = architecture_of(config, name)
    with understood(name):
        embeds = (
            {"tie_word_embeddings": True} if (folder / MODULES).exists() else {}
        )  # it needs no output matrix
        planned = plan(config | embeds, read_tensors(folder), name)
        metadata = {
            "general.name": name.rpartition("/")[2],
            "general.file_type": file_type(quant),
            **{f"{architecture}.{key}": value for key, value in planned.metadata.items()},
            **_small_metadata(folder, config, name),
        }
    # llama.cpp quantises from a GGUF file. That one keeps the stored types, so it loses nothing.
    is_float = quant.upper() in ITEM_BYTES
    tensors = [(tensor, _type_of(tensor, quant.upper() if is_float else None)) for tensor in planned.tensors]

    with storage.atomic_path(target) as partial:
        weights = sum(math.prod(tensor.shape) for tensor in planned.tensors)
        needed = sum(_n_bytes(*pair) for pair in tensors) + (0 if is_float else _least_bytes(weights, quant))
        if needed > (free := shutil.disk_usage(target.parent).free):
            raise StorageError(
                f"Converting {name} needs at least {needed / 1e6:,.0f} MB, "
                f"but {target.parent} has {free / 1e6:,.0f}."
            )
        unquantised = partial if is_float else partial.with_suffix(".source.partial")
        try:
            with understood(name):
                table = [(each.name, each.shape, dtype, _n_bytes(each, dtype)) for each, dtype in tensors]
                write_header(unquantised, architecture, metadata, table)
            append_tensors(unquantised, _encoded(tensors, name, progress))
            _check(unquantised, name)
            if not is_float:
                what = f"Quantising {name} to {quant}"
                quantize(unquantised, partial, quant, lambda done: progress(what, done, None))
                _check(partial, name)
                progress(what, partial.stat().st_size, partial.stat().st_size)
        finally:
            if not is_float:
                unquantised.unlink(missing_ok=True)


def require_convertible(folder: Path, name: str) -> None:
    """Refuse what a checkpoint's small files show to be beyond `convert`. Only the config must be there."""
    config = read_json(folder / "config.json")
    architecture_of(config, name)
    if (folder / "tokenizer.json").exists() or (folder / "tokenizer.model").exists():
        with understood(name):
            _small_metadata(folder, config, name)


def _small_metadata(folder: Path, config: dict[str, Any], name: str) -> dict[str, Any]:
    """The tokenizer and the pooling, which need no weights."""
    architecture, pooling = architecture_of(config, name), pooling_type(folder, name)
    if pooling is None and architecture == "bert":
        raise ModelFileError(
            f"Cannot convert {name}: it has no {MODULES}. Use a reranker, or a sentence-transformers BERT."
        )
    return (
        tokenizer_metadata(folder, config, name)
        | companion_metadata(folder, name)
        | ({f"{architecture}.pooling_type": pooling} if pooling else {})
    )


def _check(path: Path, name: str) -> None:
    try:
        validate(path)
    except ModelFileError as error:
        cause = str(error).replace(str(path), "the result").removesuffix(" Download it again.")
        raise ModelFileError(f"Cannot convert {name}: {cause}") from None


def _least_bytes(weights: int, quant: str) -> int:
    return weights * int(quant.lstrip("iq")[0]) // 8


def _type_of(tensor: Planned, wanted: str | None) -> str:
    """llama.cpp adds or multiplies element by element only in F32. A router is small, and decisive."""
    if len(tensor.shape) == 1 or tensor.name.endswith(
        ("position_embd.weight", "token_types.weight", "gate_inp.weight", "cls.output.weight")
    ):
        return "F32"
    return wanted or tensor.stored_as


def _n_bytes(tensor: Planned, dtype: str) -> int:
    return math.prod(tensor.shape) * ITEM_BYTES[dtype]


def write_header(
    path: Path,
    architecture: str,
    metadata: dict[str, Any],
    table: list[tuple[str, tuple[int, ...], str, int]],
) -> None:
    """Start a GGUF file. `table` has each tensor's name, shape, type and size in bytes."""
    writer = gguf.GGUFWriter(path, architecture)
    adders: dict[type, Any] = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in metadata.items():
        adders[type(value)](key, value)
    for name, shape, dtype, n_bytes in table:
        kind = gguf.GGMLQuantizationType[dtype]
        writer.add_tensor_info(name, shape, np.dtype(np.float32), n_bytes, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def append_tensors(path: Path, tensors: Iterable[Iterable[NDArray[Any]]]) -> None:
    """Finish a GGUF file with the tensors of its table, each in pieces."""
    with path.open("ab") as file:
        for chunks in tensors:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            file.writelines(chunk.tobytes() for chunk in chunks)
        file.write(bytes(-file.tell() % _ALIGNMENT))


def _encoded(
    tensors: list[tuple[Planned, str]], name: str, progress: Progress
) -> Iterator[Iterator[NDArray[Any]]]:
    def chunks(tensor: Planned, dtype: str) -> Iterator[NDArray[Any]]:
        for chunk in tensor.chunks():
            values = _encode(chunk, dtype)
            if not np.isfinite(chunk if dtype == "BF16" else values).all():
                raise ModelFileError(
                    f"Cannot convert {name}: {tensor.name} has values that are not finite in {dtype}."
                )
            yield values

    done, total = 0, sum(_n_bytes(*pair) for pair in tensors)
    for pair in tensors:
        yield chunks(*pair)
        done += _n_bytes(*pair)
        progress(f"Converting {name}", done, total)


def _encode(values: Floats, dtype: str) -> NDArray[Any]:
    if dtype == "BF16":  # to nearest, ties to even
        bits = values.view(np.uint32)
        return ((bits + (0x7FFF + ((bits >> 16) & 1))) >> 16).astype("<u2")
    with np.errstate(over="ignore"):
        return values.astype(f"<f{ITEM_BYTES[dtype]}", copy=False)
