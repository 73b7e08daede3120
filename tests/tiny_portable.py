"""Weights that are the same bytes everywhere: no maths library, NumPy generator or quantiser makes them."""

import hashlib
import math

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from tiny_archs import Net

# A block's scale is at this offset, and its random bytes decode to about this many scales.
# The last number times the scale is a second half float, which centres the values on zero.
_BLOCKS = {
    Type.Q4_0: (0, 5, None),
    Type.Q4_1: (0, 5, -7.5),
    Type.Q5_0: (0, 9, None),
    Type.Q5_1: (0, 9, -15.5),
    Type.Q8_0: (0, 74, None),
    Type.IQ4_NL: (0, 67, None),
    Type.Q2_K: (80, 14, 1.5),
    Type.Q3_K: (108, 43, None),
    Type.Q4_K: (0, 260, 7.5),
    Type.Q5_K: (0, 530, 15.5),
    Type.Q6_K: (208, 1370, None),
    Type.IQ4_XS: (0, 1240, None),
    Type.IQ2_XS: (0, 50, None),
    Type.IQ3_S: (0, 150, None),
}
# ggml looks up the rows of a gridded embedding table, and a replay has no ggml.
TABLE_TYPES = {Type.IQ2_XS: Type.Q2_K, Type.IQ3_S: Type.Q3_K}


def _random_bytes(key: bytes, *shape) -> np.ndarray:
    return np.frombuffer(hashlib.shake_128(key).digest(math.prod(shape)), np.uint8).reshape(shape).copy()


def _coarse(number: float) -> np.float32:
    """To 8 bits, so that the last bit of a power cannot matter."""
    fraction, exponent = math.frexp(number)
    return np.float32(math.ldexp(round(fraction * 256), exponent - 8))


class PortableNet(Net):
    def normal(self, name, *shape):
        """The sum of three bytes is close enough to normal, with a spread of 128."""
        assert not self.noise
        sums = _random_bytes(f"{self.seed} {name}".encode(), *shape, 3).sum(-1, np.int32)
        return (2 * sums - 765).astype(np.float32) / np.float32(256)

    def floats(self, name, *shape, mean=0.0, spread=0.1):
        self.tensors[name] = _coarse(mean) + _coarse(spread) * self.normal(name, *shape)


def raw_blocks(matrix: np.ndarray, kind: Type) -> np.ndarray:
    """As `tiny_quant.encode`, but a quantised block is random bytes, scaled to the size of its floats."""
    floats = np.ascontiguousarray(matrix, "<f4")
    if kind in (Type.F32, Type.F16):
        return floats if kind == Type.F32 else floats.astype(np.float16)
    if kind == Type.BF16:
        return floats.view("<u2")[..., 1::2].copy().view(np.uint8)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    largest = np.abs(floats.reshape(-1, block)).max(1)
    packed = _random_bytes(floats.tobytes(), len(largest), size)
    if kind == Type.MXFP4:
        packed[:, 0] = np.frexp(largest)[1] + 124
        packed[largest == 0] = 0
    else:
        at, spread, centre = _BLOCKS[kind]
        scales = largest / np.float32(2.5 * spread)
        halves = np.stack([scales, scales * np.float32(centre)] if centre else [scales], 1).astype("<f2")
        packed[:, at : at + 2 * halves.shape[1]] = halves.view(np.uint8)
    return packed.reshape(*floats.shape[:-1], -1)
