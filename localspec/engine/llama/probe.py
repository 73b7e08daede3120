"""Asks llama.cpp what it makes of an architecture or a tokenizer.

The answers depend on a few metadata keys alone. So llama.cpp loads, with `vocab_only`, a stand-in file of
a hundred bytes: that takes a millisecond, and works for models that are not downloaded.
"""

import functools
import struct
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from localspec.engine.native import lib, load_vocabulary
from localspec.errors import ModelFileError, StorageError

_Value = str | bool | list[str]


@dataclass(frozen=True)
class Traits:
    recurrent: bool
    hybrid: bool
    diffusion: bool
    has_encoder: bool


@functools.cache
def traits(architecture: str) -> Traits | None:
    """What kind of model an architecture is, or None if llama.cpp cannot load it."""
    with _stand_in({"general.architecture": architecture, "tokenizer.ggml.model": "none"}) as model:
        if not model:
            return None
        return Traits(
            recurrent=lib.llama_model_is_recurrent(model),
            hybrid=lib.llama_model_is_hybrid(model),
            diffusion=lib.llama_model_is_diffusion(model),
            has_encoder=lib.llama_model_has_encoder(model),
        )


def added_tokens(metadata: Mapping[str, Any]) -> tuple[bool, bool] | None:
    """Whether a model's tokenizer adds BOS and EOS, or None if llama.cpp does not know the tokenizer.

    Files may leave these flags out, and the defaults differ from one pre-tokenizer to the next.
    """
    keys: dict[str, _Value] = {
        "general.architecture": "llama",
        "tokenizer.ggml.tokens": ["\n", "a", "aa", "<0x0A>"],
        "tokenizer.ggml.merges": ["a a"],
    }
    for name in ("model", "pre", "add_bos_token", "add_eos_token"):
        if isinstance(value := metadata.get(f"tokenizer.ggml.{name}"), str | bool):
            keys[f"tokenizer.ggml.{name}"] = value
    with _stand_in(keys) as model:
        if not model:
            return None
        vocab = lib.llama_model_get_vocab(model)
        return lib.llama_vocab_get_add_bos(vocab), lib.llama_vocab_get_add_eos(vocab)


@contextmanager
def _stand_in(metadata: Mapping[str, _Value]) -> Iterator[Any]:
    data = b"GGUF" + struct.pack("<IQQ", 3, 0, len(metadata))
    data += b"".join(_string(key) + _typed(value) for key, value in metadata.items())
    model = None
    try:
        with tempfile.TemporaryDirectory(prefix="localspec-") as folder, suppress(ModelFileError):
            path = Path(folder, "probe.gguf")
            path.write_bytes(data + bytes(-len(data) % 32))
            model = load_vocabulary(path)
        yield model
    except OSError as error:
        raise StorageError(f"Cannot write a temporary file: {error.strerror or error}.") from error
    finally:
        if model:
            lib.llama_model_free(model)


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _typed(value: _Value) -> bytes:
    if isinstance(value, bool):
        return struct.pack("<I?", 7, value)
    if isinstance(value, str):
        return struct.pack("<I", 8) + _string(value)
    return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(_string, value))
