"""Quantises a GGUF file with llama.cpp.

The work is one native call that can take minutes. It runs in a child process, so that Ctrl-C stops it at
once and the caller can report progress.
"""

import ctypes
import os
import re
from collections.abc import Callable
from pathlib import Path

from localspec.engine.isolation import child
from localspec.errors import EngineError

# The smaller IQ types are absent because they need an importance matrix.
FILE_TYPES = (
    "f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1",
    "q4_0", "iq4_nl", "iq4_xs", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k",
)  # fmt: skip
_BUFFER_BYTES = 256 << 20


def file_type(quant: str) -> int:
    """Its llama_ftype."""
    from gguf import LlamaFileType

    return LlamaFileType[("ALL_" if quant == "f32" else "MOSTLY_") + quant.upper()].value


def quantize(source: Path, target: Path, quant: str, on_written: Callable[[int], None]) -> None:
    """Write `source` to `target` as `quant`, telling `on_written` the size of `target` as it grows.

    A failed write raises `OSError`.
    """

    # On Windows llama.cpp can write only to a path in the system's code page.
    plain = target.with_name(re.sub(r"[^ -~]", "_", target.name))

    def report() -> None:
        on_written(plain.stat().st_size if plain.exists() else 0)

    try:
        child.call(_quantize, source.absolute(), plain, quant, tick=report)
        plain.replace(target)
    except (child.Died, EngineError) as error:
        if "iostream" in str(error):
            raise OSError("the write failed, probably because the disk is full") from None
        raise EngineError(f"Quantising to {quant} failed: {str(error).rstrip('.')}.") from None
    finally:
        if plain != target:
            plain.unlink(missing_ok=True)


def _quantize(source: Path, target: Path, quant: str) -> None:
    from localspec.engine.native import captured_errors, lib, reason, start

    start()
    os.chdir(target.parent)

    params = lib.llama_model_quantize_default_params()
    params.ftype = file_type(quant)
    params.max_buf_size = _BUFFER_BYTES
    with captured_errors() as errors:
        failed = lib.llama_model_quantize(bytes(source), target.name.encode(), ctypes.byref(params))
    if failed:
        raise EngineError(reason(errors))
