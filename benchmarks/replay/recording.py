"""A recording: real replies, the best logits of every row that was scored for them, and a draft's guesses."""

import gzip
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from localspec import storage
from localspec.config.options import RequestOptions
from localspec.sampling.ranking import top_ids

VERSION = 1
KEPT = 24  # logits of a row
FLOOR = -40.0  # every other logit, below the best


def row_key(text: list[int]) -> str:
    """Names the row after this text among those of one reply."""
    return " ".join(map(str, [len(text), *text[-3:]]))


def sparse(logits: np.ndarray) -> tuple[list[int], list[float]]:
    ids = top_ids(logits, min(KEPT, len(logits)))
    return ids.tolist(), (logits[ids] - logits.max()).astype(float).round(3).tolist()


@dataclass
class Reply:
    workload: str
    temperature: float
    seed: int
    prompt_length: int
    tokens: list[int]  # the prompt and the reply
    prompt: str = ""  # as the user wrote it
    rows: dict[str, tuple[list[int], list[float]]] = field(default_factory=dict)  # by `row_key`
    # For each number of the prompt's tokens that the draft read, its guess at each token of the reply.
    guesses: dict[str, list] = field(default_factory=dict)

    def options(self, max_tokens: int) -> RequestOptions:
        return RequestOptions(
            temperature=self.temperature, seed=self.seed, max_tokens=max_tokens, enable_thinking=False
        )


@dataclass
class Recording:
    """Stands in for the model's vocabulary too."""

    model: str
    max_tokens: int
    pieces: list[str]  # each token's bytes, as Latin-1
    ends: list[int]
    replies: list[Reply]
    drafter: str | None = None  # whose guesses the replies have
    version: int = VERSION

    def __post_init__(self) -> None:
        self._ids = {piece: token for token, piece in reversed(list(enumerate(self.pieces)))}

    def piece(self, token: int) -> bytes:
        return self.pieces[token].encode("latin-1")

    def is_end(self, token: int) -> bool:
        return token in self.ends

    def continuation(self, text: str) -> list[int]:
        """By longest match, where the real tokenizer merges. They agree on a text that is one token."""
        rest, tokens = text.encode().decode("latin-1"), []
        while size := next((size for size in range(len(rest), 0, -1) if rest[:size] in self._ids), 0):
            tokens.append(self._ids[rest[:size]])
            rest = rest[size:]
        return tokens

    def write(self, file: Path) -> None:
        data = {key: value for key, value in vars(self).items() if key != "_ids"}
        with storage.atomic_path(file) as partial:
            partial.write_bytes(gzip.compress(json.dumps(data, default=vars).encode(), 1))

    @classmethod
    def read(cls, file: Path) -> "Recording":
        data = json.loads(gzip.decompress(file.read_bytes()))
        if data["version"] != VERSION:
            raise SystemExit(f"{file} has another version of the format. Record it again.")
        return cls(**data | {"replies": [Reply(**reply) for reply in data["replies"]]})
