"""Quantises a GGUF file with llama.cpp.

The work is one native call that can take minutes. It runs in a child process, so that Ctrl-C stops it at
once and the caller can report progress.
"""

import ctypes
from collections.abc import Callable
from pathlib import Path

from localspec.engine import child
from localspec.errors import EngineError

# llama_ftype. The smaller IQ types are absent because they need an importance matrix.
FILE_TYPES = {
    "f32": 0, "f16": 1, "bf16": 32, "q8_0": 7, "q6_k": 18, "q5_k_m": 17, "q5_k_s": 16, "q5_1": 9, "q5_0": 8,
    "q4_k_m": 15, "q4_k_s": 14, "q4_1": 3, "q4_0": 2, "iq4_nl": 25, "iq4_xs": 30, "q3_k_l": 13, "q3_k_m": 12,
    "q3_k_s": 11, "q2_k": 10,
}  # fmt: skip

_BUFFER_BYTES = 256 << 20


def quantize(source: Path, target: Path, quant: str, on_written: Callable[[int], None]) -> None:
    """Write `source` to `target` as `quant`, telling `on_written` the size of `target` as it grows.

    A failed write raises `OSError`.
    """

    def report() -> None:
        on_written(target.stat().st_size if target.exists() else 0)

    try:
        child.call(_quantize, source, target, quant, tick=report)
    except (child.Died, EngineError) as error:
        if "iostream" in str(error):
            raise OSError("the write failed, probably because the disk is full") from None
        raise EngineError(f"Quantising to {quant} failed: {str(error).rstrip('.')}.") from None


def _quantize(source: Path, target: Path, quant: str) -> None:
    from localspec.engine.native import captured_errors, encode_path, lib, reason

    params = lib.llama_model_quantize_default_params()
    params.ftype = FILE_TYPES[quant]
    params.max_buf_size = _BUFFER_BYTES
    with captured_errors() as errors:
        failed = lib.llama_model_quantize(encode_path(source), encode_path(target), ctypes.byref(params))
    if failed:
        raise EngineError(reason(errors))
