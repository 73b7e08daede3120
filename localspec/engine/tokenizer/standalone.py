"""A model's tokenizer without its weights."""

from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from localspec.engine.isolation import trial
from localspec.engine.native import lib, load_vocabulary
from localspec.engine.tokenizer.splitter import Splitter
from localspec.gguf_header import read_header, validate


class Tokenizer:
    """Threads may share one."""

    def __init__(self, path: Path) -> None:
        trial.require_trial([read_header(path)], None, _try_tokenizer, path)
        self._model = load_vocabulary(validate(path))
        self._splitter = Splitter(self._model)

    def split(self, text: str) -> NDArray[np.int32]:
        """The tokens of plain text, with none added."""
        return np.array(
            self._splitter.tokens(text.encode(errors="replace").decode(), control=False), np.int32
        )

    def close(self) -> None:
        if self._model:
            lib.llama_model_free(self._model)
        self._model = None


def _try_tokenizer(path: Path) -> None:
    with closing(Tokenizer(path)) as tokenizer:
        trial.try_texts(tokenizer.split)
