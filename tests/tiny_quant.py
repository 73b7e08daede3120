"""Stores float matrices in ggml's tensor types, using ggml's own quantisers."""

import ctypes
import functools
import importlib.util
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

# A mix keeps the head and these matrices in a finer type, as llama.cpp's own recipes do.
_MIXES = {
    "q3_k_m": (Type.Q3_K, Type.Q5_K),
    "q4_k_m": (Type.Q4_K, Type.Q6_K),
    "q5_k_m": (Type.Q5_K, Type.Q6_K),
}
_FINER = ("output.weight", "blk.0.attn_v.weight", "blk.0.ffn_down.weight", "blk.0.ffn_down_exps.weight")
_NEED_IMPORTANCE = (Type.IQ1_S, Type.IQ1_M, Type.IQ2_XXS, Type.IQ2_XS)


def file_type(quant: str) -> int:
    name = quant.upper()
    spellings = (f"ALL_{name}", f"MOSTLY_{name}", f"MOSTLY_{name}_S", f"MOSTLY_{name}_MOE")
    return next(gguf.LlamaFileType[each] for each in spellings if each in gguf.LlamaFileType.__members__)


def tensor_type(quant: str, name: str, row_length: int) -> Type:
    """The type for one matrix. Rows that the block size does not divide fall back to Q8_0, then F16."""
    wanted = _MIXES[quant][name in _FINER] if quant in _MIXES else Type[quant.upper()]
    return next(t for t in (wanted, Type.Q8_0, Type.F16) if row_length % gguf.GGML_QUANT_SIZES[t][0] == 0)


def encode(matrix: np.ndarray, kind: Type) -> np.ndarray:
    """The matrix as GGUFWriter wants it: floats as they are, anything else as rows of bytes."""
    if kind in (Type.F32, Type.F16):
        return matrix.astype(np.float32 if kind == Type.F32 else np.float16)
    source = np.ascontiguousarray(matrix, np.float32)
    width = source.shape[-1]
    packed = np.zeros(gguf.quant_shape_to_byte_shape(source.shape, kind), np.uint8)
    importance = np.ones(width, np.float32)
    weights = importance.ctypes.data if kind in _NEED_IMPORTANCE else None
    size = _quantiser()(kind, source.ctypes.data, packed.ctypes.data, 0, source.size // width, width, weights)
    assert size == packed.size
    return packed


@functools.cache
def _quantiser():
    folder = Path(importlib.util.find_spec("llama_cpp").origin).parent / "lib"
    library = next(p for p in folder.glob("*ggml-base.*") if p.suffix in (".so", ".dylib", ".dll"))
    function = ctypes.CDLL(str(library)).ggml_quantize_chunk
    function.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    function.restype = ctypes.c_size_t
    return function
