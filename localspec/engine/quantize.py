"""Quantises a GGUF file with llama.cpp.

The work is one native call that can take minutes. It runs in a child process, so that Ctrl-C stops it at
once and the caller can report progress.
"""

import ctypes
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from localspec.errors import EngineError

# llama_ftype. The smaller IQ types are absent because they need an importance matrix.
FILE_TYPES = {
    "f32": 0, "f16": 1, "bf16": 32, "q8_0": 7, "q6_k": 18, "q5_k_m": 17, "q5_k_s": 16, "q5_1": 9, "q5_0": 8,
    "q4_k_m": 15, "q4_k_s": 14, "q4_1": 3, "q4_0": 2, "iq4_nl": 25, "iq4_xs": 30, "q3_k_l": 13, "q3_k_m": 12,
    "q3_k_s": 11, "q2_k": 10,
}  # fmt: skip

_CHILD = f"import sys; sys.path[:] = sys.argv[4:]; from {__name__} import _child; _child(*sys.argv[1:4])"
_BUFFER_BYTES = 256 << 20


def quantize(source: Path, target: Path, quant: str, on_written: Callable[[int], None]) -> None:
    """Write `source` to `target` as `quant`, telling `on_written` the size of `target` as it grows.

    A failed write raises `OSError`.
    """
    command = [sys.executable, "-c", _CHILD, str(source), str(target), quant, *map(str, sys.path)]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as child:
        try:
            while True:
                try:
                    _, output = child.communicate(timeout=0.2)
                    break
                except subprocess.TimeoutExpired:
                    on_written(target.stat().st_size if target.exists() else 0)
        finally:
            child.kill()
    if child.returncode:
        lines = output.decode(errors="replace").strip().splitlines()
        cause = lines[-1] if lines else f"the process ended with status {child.returncode}"
        if "iostream" in cause:
            raise OSError("the write failed, probably because the disk is full")
        raise EngineError(f"Quantising to {quant} failed: {cause}.")


def _child(source: str, target: str, quant: str) -> None:
    from localspec.engine.native import captured_errors, encode_path, lib, reason

    params = lib.llama_model_quantize_default_params()
    params.ftype = FILE_TYPES[quant]
    params.max_buf_size = _BUFFER_BYTES
    with captured_errors() as errors:
        failed = lib.llama_model_quantize(
            encode_path(Path(source)), encode_path(Path(target)), ctypes.byref(params)
        )
    if failed:
        sys.exit(reason(errors))
