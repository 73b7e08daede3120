"""Reads `tokenizer.model`."""

import math
from pathlib import Path
from typing import NamedTuple

from localspec.errors import ModelFileError


class SentencePieceModel(NamedTuple):
    pieces: list[tuple[str, float, int]]  # text, score and type; GGUF numbers the types alike
    adds_space: bool


def read_sentencepiece(path: Path) -> SentencePieceModel:
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

    try:
        model = ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise ModelFileError(f"Cannot read {path}: {error.strerror or error}.") from error
    except DecodeError:
        model = ModelProto()
    pieces = [(each.piece, each.score, each.type) for each in model.pieces]
    if not pieces or not all(text and isinstance(text, str) and not math.isnan(n) for text, n, _ in pieces):
        raise ModelFileError(f"{path} is cut short or is not a SentencePiece model.")
    if model.trainer_spec.model_type != TrainerSpec.BPE:
        raise ModelFileError(f"Cannot convert {path}: only SentencePiece's BPE type is supported.")
    return SentencePieceModel(pieces, model.normalizer_spec.add_dummy_prefix)
