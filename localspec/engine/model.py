"""A model loaded into llama.cpp with one context, running on our kernels where it can."""

import ctypes
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from localspec.engine import params
from localspec.engine.header import read_header, validate
from localspec.engine.kernels import binding
from localspec.engine.knobs import Knobs
from localspec.engine.machine import memory_bytes
from localspec.engine.native import captured_errors, encode_path, lib, reason
from localspec.engine.protocol import Logits
from localspec.engine.vocabulary import Vocabulary
from localspec.errors import CancelledError, ConfigError, EngineError, ModelFileError

log = logging.getLogger("localspec")

_ABORTED = 2  # llama_decode
_REPACK_SHARE = 0.8  # of the machine's memory: a larger model stays in its file, where it can be paged


class LlamaModel:
    """Implements `Model`. Use it from one thread at a time; only `interrupt` is safe from any.

    max_rows: the most logit rows that one `score` may ask for.
    stock_kernels: leave our kernels out, to measure llama.cpp's own.
    """

    def __init__(
        self, path: Path, knobs: Knobs, max_rows: int = 1, *, stock_kernels: bool = False, sequences: int = 1
    ) -> None:
        self.path = validate(path)
        self.header = read_header(self.path)
        self.knobs = params.settle(knobs, self.header, self.path.name)
        self.context_length = self.knobs.context_length
        self.weight_bytes = sum(tensor.n_bytes for tensor in self.header.tensors)
        self.max_rows = max_rows
        self.tokens: list[int] = []
        self.hook: binding.Hook | None = None
        self._model: Any = None
        self._context: Any = None
        self._interrupted = ctypes.c_uint64()
        try:
            self._load(None if stock_kernels or self.knobs.gpu_layers else binding.chosen_instruction_set())
            self._open_context(sequences)
            self.score([0], 1)  # repacks the weights
            self.rollback(0)
        except BaseException:
            self.close()
            raise
        if self.hook and self.hook.lock_failed:
            log.warning("use_mlock could not lock all of %s. Raise the locked-memory limit.", self.path.name)

    def _load(self, isa: str | None) -> None:
        if isa:
            fits = self.weight_bytes < _REPACK_SHARE * memory_bytes()
            self.hook = binding.Hook(
                isa, self._matrix_types(), fits_in_memory=fits, lock=self.knobs.use_mlock
            )
        with captured_errors() as errors:
            settings = params.model_params(self.knobs, stock_kernels=not isa)
            self._model = lib.llama_model_load_from_file(encode_path(self.path), settings)
        if not self._model:
            raise ModelFileError(f"Cannot load {self.path}: {reason(errors)}.")
        self.vocabulary = Vocabulary(self._model)
        self.n_vocab = self.vocabulary.size
        self._keeps_state = lib.llama_model_is_recurrent(self._model) or lib.llama_model_is_hybrid(
            self._model
        )

    def _open_context(self, sequences: int) -> None:
        settings = params.context_params(self.knobs, self.max_rows, sequences)
        settings.abort_callback = ctypes.cast(binding.library().ls_flag_is_set, lib.ggml_abort_callback)
        settings.abort_callback_data = ctypes.addressof(self._interrupted)
        if self.hook:
            settings.cb_eval = ctypes.cast(binding.library().ls_offer, lib.ggml_backend_sched_eval_callback)
            settings.cb_eval_user_data = self.hook.pointer
        with captured_errors() as errors:
            self._context = lib.llama_init_from_model(self._model, settings)
        if not self._context:
            raise ConfigError(
                f"Cannot run {self.path.name} with these settings: {reason(errors)}. "
                "Check cache_type_k, cache_type_v and context_length."
            )
        self._memory = lib.llama_get_memory(self._context)
        if not self._memory:
            raise ModelFileError(f"{self.path.name} is an embedding model and cannot generate text.")
        read_back = {
            "n_batch": lib.llama_n_batch(self._context),
            "n_ubatch": lib.llama_n_ubatch(self._context),
            "n_threads": lib.llama_n_threads(self._context),
        }
        self.knobs = self.knobs.model_copy(update=read_back)
        self._batch = _Batch(self.knobs.n_batch)

    def score(self, tokens: Sequence[int], rows: int) -> Logits:
        if (
            not 0 <= rows <= min(len(tokens), self.max_rows)
            or len(self.tokens) + len(tokens) > self.context_length
        ):
            raise EngineError(f"Cannot score {len(tokens)} tokens for {rows} rows after {len(self.tokens)}.")
        parts = [np.empty((0, self.n_vocab), np.float32)]
        for start in range(0, len(tokens), self.knobs.n_batch):
            chunk = tokens[start : start + self.knobs.n_batch]
            wanted = min(len(chunk), max(0, start + len(chunk) - (len(tokens) - rows)))
            try:
                logits = self.decode(chunk, len(self.tokens), wanted)
            except BaseException:
                self._drop_cells(len(self.tokens))
                raise
            self.tokens += chunk
            if wanted == rows > 0:
                return logits
            parts.append(logits.copy())
        return np.concatenate(parts)

    def decode(self, tokens: Sequence[int], position: int, rows: int, sequence: int = 0) -> Logits:
        """One call of llama.cpp, with at most `n_batch` tokens. Unlike `score`, it keeps no record."""
        if not self._context:
            raise EngineError("The model is closed.")
        with captured_errors() as errors:
            status = lib.llama_decode(self._context, self._batch.fill(tokens, position, rows, sequence))
        if self.hook and self.hook.ran_out_of_memory():
            raise EngineError(f"Out of memory while running {self.path.name}.")
        if status == _ABORTED:
            raise CancelledError("The request was cancelled.")
        if status:
            raise EngineError(f"llama.cpp failed to run {self.path.name} (code {status}): {reason(errors)}.")
        if not rows:
            return np.empty((0, self.n_vocab), np.float32)
        floats = ctypes.c_float * (rows * self.n_vocab)
        data = floats.from_address(ctypes.addressof(lib.llama_get_logits(self._context).contents))
        logits: Logits = np.frombuffer(memoryview(data), np.float32).reshape(rows, self.n_vocab)
        if self.vocabulary.suppressed:
            logits[:, self.vocabulary.suppressed] = -np.inf
        return logits

    def rollback(self, length: int) -> None:
        if length < len(self.tokens):
            self._drop_cells(length)

    def _drop_cells(self, length: int) -> None:
        if self._keeps_state or not lib.llama_memory_seq_rm(self._memory, 0, length, -1):
            lib.llama_memory_clear(self._memory, True)
            length = 0
        del self.tokens[length:]
        if lib.llama_memory_seq_pos_max(self._memory, 0) != len(self.tokens) - 1:
            raise EngineError(f"llama.cpp did not roll {self.path.name} back to {length} tokens.")

    def interrupt(self, on: bool = True) -> None:
        """While on, passes end at once with CancelledError."""
        self._interrupted.value = on

    def set_threads(self, n_threads: int) -> None:
        lib.llama_set_n_threads(self._context, n_threads, n_threads)
        self.knobs = self.knobs.model_copy(update={"n_threads": n_threads})

    def bytes_read(self, cached: int) -> int:
        """What one row reads: the weights that it uses, and `cached` cells like those held now."""
        sizes = {tensor.name: tensor.n_bytes for tensor in self.header.tensors}
        prefix = self.header.metadata.get("general.architecture")
        used, experts = (
            self.header.metadata.get(f"{prefix}.expert_{key}count") or 1 for key in ("used_", "")
        )
        lookups = ["per_layer_token_embd.weight"] + ["token_embd.weight"] * ("output.weight" in sizes)
        weights = sum(
            n * used // experts if "_exps." in name else n for name, n in sizes.items() if name not in lookups
        )
        return int(
            weights + lib.llama_state_seq_get_size(self._context, 0) * cached // max(len(self.tokens), 1)
        )

    def _matrix_types(self) -> list[str]:
        return sorted({tensor.type for tensor in self.header.tensors if len(tensor.shape) > 1})

    def kernel_paths(self) -> dict[str, Any]:
        """Which code multiplies each type of matrix in the file, and which attends."""
        if not self.hook:
            return {
                "isa": "off",
                "attention": "stock",
                "tensor_types": dict.fromkeys(self._matrix_types(), "stock"),
            }
        attention = "own" if self.knobs.flash_attn else "row by row"
        return {"isa": self.hook.isa, "attention": attention, "tensor_types": dict(self.hook.paths)}

    def copy_cache_from(self, other: "LlamaModel") -> None:
        other.copy_cache_to(self._context)
        self.tokens = list(other.tokens)

    def copy_cache_to(self, context: Any) -> None:
        """Replace the cache of another llama.cpp context that has the same model and cache settings."""
        state = (ctypes.c_uint8 * lib.llama_state_seq_get_size(self._context, 0))()
        size = lib.llama_state_seq_get_data(self._context, state, len(state), 0)
        if not lib.llama_state_seq_set_data(context, state, size, 0):
            raise EngineError(f"llama.cpp could not copy the cache of {self.path.name}.")

    def close(self) -> None:
        if self._context:
            lib.llama_free(self._context)
        if self.hook:
            self.hook.close()
        if self._model:
            lib.llama_model_free(self._model)
        self._context = self._model = None
        self.tokens = []


class _Batch:
    """A llama_batch over numpy arrays, for consecutive tokens of one sequence."""

    def __init__(self, size: int) -> None:
        self._tokens, self._positions = np.zeros(size, np.int32), np.zeros(size, np.int32)
        self._steps, self._ones = np.arange(size, dtype=np.int32), np.ones(size, np.int32)
        self._outputs = np.zeros(size, np.int8)
        self._sequence = ctypes.c_int32()
        self._sequences = np.full(size, ctypes.addressof(self._sequence), np.uintp)
        self._batch = lib.llama_batch()
        arrays: dict[str, Any] = {
            "token": self._tokens,
            "pos": self._positions,
            "n_seq_id": self._ones,
            "seq_id": self._sequences,
            "logits": self._outputs,
        }
        for name, array in arrays.items():
            setattr(self._batch, name, array.ctypes.data_as(type(getattr(self._batch, name))))

    def fill(self, tokens: Sequence[int], position: int, rows: int, sequence: int) -> Any:
        count = self._batch.n_tokens = len(tokens)
        self._tokens[:count] = tokens
        np.add(self._steps[:count], position, out=self._positions[:count])
        self._outputs[: count - rows] = 0
        self._outputs[count - rows : count] = 1
        self._sequence.value = sequence
        return self._batch
