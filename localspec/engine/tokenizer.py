"""A model's tokenizer without its weights."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from localspec.engine.header import validate
from localspec.engine.native import captured_errors, encode_path, lib, reason
from localspec.errors import ModelFileError


class Tokenizer:
    """Threads may share one."""

    def __init__(self, path: Path) -> None:
        params = lib.llama_model_default_params()
        params.vocab_only = True
        with captured_errors() as errors:
            self._model = lib.llama_model_load_from_file(encode_path(validate(path)), params)
        if not self._model:
            raise ModelFileError(f"Cannot load the tokenizer of {path}: {reason(errors)}.")
        self._vocab = lib.llama_model_get_vocab(self._model)

    def split(self, text: str) -> NDArray[np.int32]:
        """The tokens of plain text, with none added."""
        data = text.encode(errors="replace")
        count = -len(data) - 8
        while count < 0:
            tokens = np.empty(-count, np.int32)
            pointer = tokens.ctypes.data_as(lib.llama_token_p)
            count = lib.llama_tokenize(self._vocab, data, len(data), pointer, len(tokens), False, False)
        return tokens[:count]

    def close(self) -> None:
        if self._model:
            lib.llama_model_free(self._model)
        self._model = None
