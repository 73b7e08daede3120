"""The tokens that a draft model may guess: only their rows of its output head are computed."""

from pathlib import Path
from typing import Any, Literal

from localspec.engine.model import LlamaModel


class DraftVocabulary:
    def describe(self) -> dict[str, Any]:
        return {}


def open_draft_vocabulary(
    choice: Path | Literal["auto", "none"], draft: LlamaModel, target: LlamaModel
) -> DraftVocabulary | None:
    if isinstance(choice, Path):
        raise NotImplementedError("draft_vocab")
    return None
