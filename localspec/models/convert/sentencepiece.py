"""Reads `tokenizer.model`. It is a protocol buffer, of which few fields matter here."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from localspec.errors import ModelFileError

_UNIGRAM, _BPE = 1, 2


@dataclass(frozen=True)
class SentencePieceModel:
    pieces: list[tuple[str, float, int]]  # text, score and type; GGUF numbers the types alike
    adds_space: bool


def read_sentencepiece(path: Path) -> SentencePieceModel:
    pieces, adds_space, algorithm = [], True, _UNIGRAM
    try:
        for number, message in _fields(path.read_bytes()):
            fields = dict(_fields(message))
            if number == 1:
                score = struct.unpack("<f", fields.get(2, bytes(4)))[0]
                if fields.get(3, 1) not in range(1, 7) or math.isnan(score):
                    raise ValueError
                pieces.append((fields[1].decode(), score, fields.get(3, 1)))
            elif number == 2:  # the trainer's settings
                algorithm = fields.get(3, _UNIGRAM)
            elif number == 3:  # the normaliser's settings
                adds_space = bool(fields.get(3, True))
    except OSError as error:
        raise ModelFileError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (LookupError, ValueError, TypeError, AttributeError, struct.error):
        raise ModelFileError(f"{path} is cut short or is not a SentencePiece model.") from None
    if algorithm != _BPE:
        raise ModelFileError(
            f"Cannot convert {path}: only SentencePiece models of the BPE type are supported."
        )
    return SentencePieceModel(pieces, adds_space)


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        if tag & 7 == 0:
            value, at = _varint(data, at)
            yield tag >> 3, value
            continue
        length, at = _varint(data, at) if tag & 7 == 2 else ({1: 8, 5: 4}[tag & 7], at)
        at += length
        if at > len(data):
            raise ValueError
        yield tag >> 3, data[at - length : at]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        if shift > 63:  # building a longer number would take quadratic time
            raise ValueError
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1
