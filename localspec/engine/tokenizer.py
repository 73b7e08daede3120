"""A model's tokenizer without its weights."""

from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from localspec.engine import trial
from localspec.engine.header import read_header, validate
from localspec.engine.native import captured_errors, encode_path, lib, reason
from localspec.engine.splitter import Splitter
from localspec.errors import ModelFileError


class Tokenizer:
    """Threads may share one."""

    def __init__(self, path: Path) -> None:
        trial.require([read_header(path)], None, _try_tokenizer, path)
        params = lib.llama_model_default_params()
        params.vocab_only = True
        with captured_errors() as errors:
            self._model = lib.llama_model_load_from_file(encode_path(validate(path)), params)
        if not self._model:
            raise ModelFileError(f"Cannot load the tokenizer of {path}: {reason(errors)}.")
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
