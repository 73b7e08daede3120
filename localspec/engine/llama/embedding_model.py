"""A model that turns each text into one vector, pooled as its file says, or into a score."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.engine.isolation import trial
from localspec.engine.knobs import Knobs
from localspec.engine.llama import params
from localspec.engine.llama.batch import Batch, Row, chain_rows
from localspec.engine.llama.model_file import ModelFile, for_trial, graph_facts
from localspec.engine.llama.passes import floats_at
from localspec.engine.native import lib
from localspec.errors import EngineError
from localspec.gguf_header import read_header

Vectors = NDArray[np.float32]

_TEXTS = 32  # in a pass


class EmbeddingModel(ModelFile):
    """It keeps nothing between calls."""

    def __init__(
        self,
        path: Path,
        knobs: Knobs,
        in_pieces: bool = False,
        repack: bool | None = None,
        ranks: bool = False,
    ) -> None:
        """`in_pieces`: it is a decoder that pools by the last token, so a text need not fit in one pass."""
        self._in_pieces, self._ranks = in_pieces, ranks
        context = knobs.context_length or min(
            params.trained_context(read_header(path)), params.EMBEDDING_CONTEXT
        )
        super().__init__(path, knobs.model_copy(update={"context_length": context}), 1, False, False, repack)

    def _require_trial(self, stock_kernels: bool) -> None:
        arguments = self.path, for_trial(self.knobs, self.header), self._in_pieces, self.repack, self._ranks
        trial.require_trial([self.header], graph_facts(self.knobs, stock_kernels), _try_embedding, *arguments)

    def _start(self, slots: int) -> None:
        self._pack = min(self.knobs.n_ubatch, self.context_length)
        rows = self._pack if self._in_pieces else self.context_length
        rows += -rows % _TEXTS  # llama.cpp plans a pass of equal texts, and aborts if rows are left over
        self.knobs = self.knobs.model_copy(update={"n_batch": rows, "n_ubatch": rows})
        settings = params.context_params(self.knobs, rows, 1, _TEXTS - 1)
        settings.embeddings = True
        # llama.cpp's mean is a product over the whole pass, whose rounding depends on where a text lies.
        self._takes_mean = self.header.setting("pooling_type") == lib.LLAMA_POOLING_TYPE_MEAN
        if self._takes_mean:
            settings.pooling_type = lib.LLAMA_POOLING_TYPE_NONE
        if self._ranks:  # older files do not say so
            settings.pooling_type = lib.LLAMA_POOLING_TYPE_RANK
        self.context = self.passes.new_context(self.handle, settings)
        self._batch = Batch(rows, 1)
        self.width: int = 1 if self._ranks else lib.llama_model_n_embd_out(self.handle)
        self.embed([[0]])

    def batches(self, texts: Sequence[list[int]]) -> Iterator[list[list[int]]]:
        """Runs of `texts` for `embed`: as many as share a pass, or one that is longer."""
        batch: list[list[int]] = []
        for text in texts:
            if batch and (len(batch) == _TEXTS or sum(map(len, batch)) + len(text) > self._pack):
                yield batch
                batch = []
            batch.append(text)
        yield batch

    def embed(self, batch: Sequence[Sequence[int]]) -> Vectors:
        """One row of length 1 for each text."""
        vectors = self._pooled(batch)
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        return np.asarray(vectors / np.where(lengths, lengths, 1), np.float32)

    def rank(self, batch: Sequence[Sequence[int]], query_length: int) -> list[float]:
        """A score for each text, which is a query and then a document."""
        types = next((each.shape for each in self.header.tensors if each.name == "token_types.weight"), ())
        if types[1:2] < (2,):
            return [float(score) for (score,) in self._pooled(batch)]
        # llama.cpp gives every token the first type, but a document's tokens have the second.
        with self.files.reading():
            first, second = self._rows_of("token_types.weight", [0, 1])
            texts = [self._rows_of("token_embd.weight", text) for text in batch]
        for text in texts:
            text[query_length:] += second - first
        return [float(score) for (score,) in self._pooled(batch, np.concatenate(texts))]

    def _rows_of(self, name: str, ids: Sequence[int]) -> Vectors:
        import gguf

        at = next(at for at, each in enumerate(self.header.tensors) if each.name == name)
        tensor, (path, start) = self.header.tensors[at], self.header.places[at]
        size = tensor.n_bytes // tensor.shape[1]
        data = np.frombuffer(
            b"".join(self.files.read(path, start + row * size, size) for row in ids), np.uint8
        )
        return np.array(
            gguf.dequantize(data.reshape(len(ids), size), gguf.GGMLQuantizationType[tensor.type]), np.float32
        )

    def _pooled(self, batch: Sequence[Sequence[int]], embedded: Vectors | None = None) -> NDArray[np.float64]:
        if not self.context:
            raise EngineError("The model is closed.")
        rows = [row for number, text in enumerate(batch) for row in chain_rows(text, 0, number, len(text))]
        if memory := lib.llama_get_memory(self.context):
            lib.llama_memory_clear(memory, False)
        for start in range(0, len(rows), self.knobs.n_ubatch):
            self._read(
                rows[start : start + self.knobs.n_ubatch], None if embedded is None else embedded[start:]
            )
        if self._takes_mean:
            each = floats_at(lib.llama_get_embeddings(self.context), len(rows), self.width)
            parts = np.split(each, np.cumsum([len(text) for text in batch[:-1]], dtype=int))
        else:
            parts = [
                floats_at(lib.llama_get_embeddings_seq(self.context, n), 1, self.width)
                for n in range(len(batch))
            ]
        vectors = np.array([part.mean(axis=0, dtype=np.float64) for part in parts])
        if not np.isfinite(vectors).all():
            raise EngineError(f"{self.path.name} gave no usable vector. Its file may be damaged.")
        return vectors

    def _read(self, rows: Sequence[Row], embedded: Vectors | None) -> None:
        with self.files.reading():
            self.passes.run(
                len(rows), lambda: lib.llama_decode(self.context, self._batch.fill(rows, embedded))
            )


def _try_embedding(*arguments: Any) -> None:
    with closing(EmbeddingModel(*arguments)) as model:
        trial.try_texts(model.vocabulary.plain)
        for batch in model.batches([[model.n_vocab - 1] * min(3, model.context_length), [0]]):
            model.rank(batch, 1) if model._ranks else model.embed(batch)
