"""A model loaded into llama.cpp with one context, running on our kernels where it can."""

import ctypes
import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from localspec.engine import params, trial
from localspec.engine.batch import Batch, Row
from localspec.engine.checkpoints import Checkpoints, State, keeps_state
from localspec.engine.header import Header, read_header, validate
from localspec.engine.kernels import binding
from localspec.engine.knobs import Knobs
from localspec.engine.machine import free_bytes
from localspec.engine.native import captured_errors, encode_path, lib, reason
from localspec.engine.passes import Passes
from localspec.engine.protocol import Logits, Model, Part, Scored, States, Tap
from localspec.engine.slots import Slots, count_twins
from localspec.engine.vocabulary import Vocabulary
from localspec.engine.watch import Watch
from localspec.errors import ConfigError, EngineError, ModelFileError

log = logging.getLogger("localspec")

_TRIAL_CONTEXT, _TRIAL_ROWS = 256, 9


class LlamaModel:
    """Implements `Target`, and `Model` for its first slot. Only `interrupt` is safe from a second thread.

    max_rows: the most logit rows that one pass may ask for.
    slots, branches: requests that it holds at once, each with a whole context; side branches of their trees.
    stock_kernels: leave our kernels out, to measure llama.cpp's own.
    load_mtp: also load the file's multi-token prediction layers.
    snapshots: how many of its last pass's tokens a hybrid can undo, where llama.cpp supports that.
    repack: False leaves the weights in their file, where they can be paged. By default, if they do not fit.
    start: False only reads the file, which two models may do at once. `start` must then follow.
    """

    def __init__(
        self,
        path: Path,
        knobs: Knobs,
        max_rows: int = 1,
        *,
        slots: int = 1,
        branches: int = 0,
        stock_kernels: bool = False,
        load_mtp: bool = False,
        snapshots: int = 0,
        repack: bool | None = None,
        start: bool = True,
    ) -> None:
        self.path = validate(path)
        self.header = read_header(self.path)
        self.knobs = params.settle(knobs, self.header, self.path.name)
        self.context_length = self.knobs.context_length
        self.weight_bytes = sum(tensor.n_bytes for tensor in self.header.tensors)
        self.max_rows, self.max_branches = max_rows, branches
        self.load_mtp, self.snapshots = load_mtp, snapshots
        self.checkpoints: Checkpoints | None = None  # of a hybrid or recurrent model
        self.repack = self.weight_bytes < free_bytes() if repack is None else repack
        self.files = Watch(self.header.shards)
        self.cached: list[list[int]] = [[]]
        self.hook: binding.Hook | None = None
        self.tap: Tap | None = None
        self.handle: Any = None  # llama_model
        self.context: Any = None  # llama_context
        try:
            self._isa = None if stock_kernels or self.knobs.gpu_layers else binding.chosen_instruction_set()
            self._require_trial(stock_kernels)
            with self.files.reading():
                self._load()
            self.files.require_in_place(self.header.versions)  # llama.cpp opened them by their paths
            if start:
                self.start(slots)
        except BaseException:
            self.close()
            raise

    def start(self, slots: int) -> None:
        """One model at a time: hooks and contexts set up what the whole process shares."""
        if self._isa:
            self.hook = binding.Hook(
                self._isa, self._matrix_types(), fits_in_memory=self.repack, lock=self.knobs.use_mlock
            )
        self._start(slots)
        if self.hook and self.hook.lock_failed:
            log.warning("use_mlock could not lock all of %s. Raise the locked-memory limit.", self.path.name)

    def _require_trial(self, stock_kernels: bool) -> None:
        require_trial(self.header, self.knobs, stock_kernels, self.load_mtp, self.repack)

    def _load(self) -> None:
        with captured_errors() as errors:
            settings = params.model_params(self.knobs, stock_kernels=not self._isa)
            settings.load_mtp = self.load_mtp
            self.handle = lib.llama_model_load_from_file(encode_path(self.path), settings)
        if not self.handle:
            raise ModelFileError(f"Cannot load {self.path}: {reason(errors)}.")
        self.vocabulary = Vocabulary(self.handle)
        self.n_vocab = self.vocabulary.size

    def _start(self, slots: int) -> None:
        """Open the context and run its first pass."""
        if keeps_state(self.handle):
            slots, self.max_branches = 1, 0  # its state cannot be shared or split
        self._open_context(slots)
        self.score([0], 1)  # repacks the weights
        if self.checkpoints and self.context_length > 1:
            self.checkpoints.measure(lambda: self.score([0], 1))
        self.rollback(0)
        self._passes.set_threads(self.knobs.n_threads)  # which forgets that pass's cost
        if self.hook:
            self.hook.token_bytes = binding.library().ls_token_bytes(self.hook.pointer)

    def _new_context(self, settings: Any) -> None:
        self._passes = Passes(self.path.name, self.hook, self.knobs.n_threads)
        with captured_errors() as errors:
            self.context = self._passes.new_context(self.handle, settings)
        if not self.context:
            raise ConfigError(
                f"Cannot run {self.path.name} with these settings: {reason(errors)}. "
                "Check cache_type_k, cache_type_v and context_length."
            )

    def _open_context(self, slots: int) -> None:
        twins = count_twins(self.handle, slots, self.max_branches)
        settings = params.context_params(self.knobs, self.max_rows, slots, self.max_branches + twins)
        settings.n_rs_seq = self.snapshots
        self._new_context(settings)
        self._memory = lib.llama_get_memory(self.context)
        if not self._memory:
            raise ModelFileError(f"{self.path.name} is an embedding model and cannot generate text.")
        read_back = {
            "n_batch": lib.llama_n_batch(self.context),
            "n_ubatch": lib.llama_n_ubatch(self.context),
        }
        self.knobs = self.knobs.model_copy(update=read_back)
        self._batch = Batch(self.knobs.n_batch, 1 + self.max_branches)
        self._slots = Slots(self.handle, self.context, slots, self.max_branches)
        self.cached, self.checkpoints = self._slots.cached, self._slots.checkpoints

    @property
    def tokens(self) -> list[int]:
        return self.cached[0]

    def slot(self, index: int) -> Model:
        return _Slot(self, index)

    def score(self, tokens: Sequence[int], rows: int) -> Logits:
        return self.score_parts([Part(0, tokens, rows)])[0].logits

    def score_parts(self, parts: Sequence[Part]) -> list[Scored]:
        self._check(parts)
        try:
            with self.files.reading():
                logits, states = self._run([row for part in parts for row in self._slots.rows_of(part)])
        except BaseException:
            for part in parts:
                self._slots.undo(part.slot)
            raise
        scored, row, state = [], 0, 0
        for part in parts:
            self._slots.commit(part)
            count = part.rows if self.tap and not self.tap.every_row else len(part.tokens)
            own = None if states is None else states[state : state + count]
            scored.append(Scored(logits[row : row + part.rows], own))
            row, state = row + part.rows, state + count
        return scored

    def _check(self, parts: Sequence[Part]) -> None:
        if not self.context:
            raise EngineError("The model is closed.")
        fits = sum(part.rows for part in parts) <= self.max_rows
        for slot, tokens, rows, _ in parts:
            cached = len(self.cached[slot])
            if not (fits and 0 <= rows <= len(tokens) <= self.context_length - cached):
                raise EngineError(f"Cannot score {len(tokens)} tokens for {rows} rows after {cached}.")

    def _run(self, rows: list[Row]) -> tuple[Logits, States | None]:
        """The logits of the output rows, and the states that the tap wants, a micro-batch at a time."""
        tap = self.tap
        flag_all = bool(tap and tap.every_row and tap.outputs_only)
        size = min(self.knobs.n_ubatch, self.max_rows) if flag_all else self.knobs.n_ubatch
        all_logits, all_states = [], []
        for start in range(0, len(rows), size):
            call = rows[start : start + size]
            wanted = [at for at, row in enumerate(call) if row.output]
            if flag_all and len(wanted) < len(call):
                logits = self._decode([row._replace(output=True) for row in call], len(call))[wanted]
            else:
                logits = self._decode(call, len(wanted))
            all_logits.append(logits.copy() if start + size < len(rows) else logits)
            if tap:
                states = tap.read(len(call), len(call) if flag_all else len(wanted))
                all_states.append(states if tap.every_row or tap.outputs_only else states[wanted])
        filled = [logits for logits in all_logits if len(logits)] or [np.empty((0, self.n_vocab), np.float32)]
        return _joined(filled), _joined(all_states) if all_states else None

    def _decode(self, rows: Sequence[Row], outputs: int, timed: bool = True) -> Logits:
        self._slots.protect()
        self._passes.run(
            len(rows), lambda: lib.llama_decode(self.context, self._batch.fill(rows)), timed=timed
        )
        if not outputs:
            return np.empty((0, self.n_vocab), np.float32)
        floats = ctypes.c_float * (outputs * self.n_vocab)
        data = floats.from_address(ctypes.addressof(lib.llama_get_logits(self.context).contents))
        logits: Logits = np.frombuffer(memoryview(data), np.float32).reshape(outputs, self.n_vocab)
        if self.vocabulary.suppressed:
            logits[:, self.vocabulary.suppressed] = -np.inf
        return logits

    def append_unscored(self, slot: int, tokens: Sequence[int]) -> None:
        """Give up to `n_ubatch` tokens their cells, while the hook moves rows instead of computing them."""
        self._check([part := Part(slot, tokens, 0)])
        try:
            self._decode(self._slots.rows_of(part), 0, timed=False)
        except BaseException:
            self._slots.undo(slot)
            raise
        self._slots.commit(part)

    def keep_branch(self, slot: int, last: int) -> None:
        self._slots.keep_branch(slot, last)

    def rollback(self, length: int, slot: int = 0) -> None:
        if self.context:
            self._slots.rollback(length, slot)

    def share(self, source: int, slot: int, length: int) -> None:
        self._slots.share(source, slot, length)

    def checkpoint(self, *, pin: bool = False) -> None:
        """Let a hybrid or recurrent model roll back to where it is now. Any other always can."""
        if self.checkpoints:
            self.checkpoints.save(len(self.tokens), pin=pin)

    def adopt_state(self, tokens: Sequence[int], state: State) -> None:
        self._slots.adopt(tokens, state)

    def interrupt(self, on: bool = True) -> None:
        """While on, passes end at once with CancelledError."""
        self._passes.interrupt(on)

    def set_threads(self, n_threads: int) -> None:
        self._passes.set_threads(n_threads)
        if not self.hook:
            lib.llama_set_n_threads(self.context, n_threads, n_threads)
        self.knobs = self.knobs.model_copy(update={"n_threads": n_threads})

    def bytes_read(self, cached: int) -> int:
        """What one row reads: the weights that it uses, and `cached` cells like those held now."""
        sizes = {tensor.name: tensor.n_bytes for tensor in self.header.tensors}
        prefix = self.header.architecture
        used, experts = (
            self.header.metadata.get(f"{prefix}.expert_{key}count") or 1 for key in ("used_", "")
        )
        lookups = ["per_layer_token_embd.weight"] + ["token_embd.weight"] * ("output.weight" in sizes)
        weights = sum(
            n * used // experts if "_exps." in name else n for name, n in sizes.items() if name not in lookups
        )
        return int(
            weights + lib.llama_state_seq_get_size(self.context, 0) * cached // max(len(self.tokens), 1)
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
        other.copy_cache_to(self.context)
        self.tokens[:] = other.tokens

    def copy_cache_to(self, context: Any) -> None:
        """Replace the cache of another llama.cpp context that has the same model and cache settings."""
        state = (ctypes.c_uint8 * lib.llama_state_seq_get_size(self.context, 0))()
        size = lib.llama_state_seq_get_data(self.context, state, len(state), 0)
        if not lib.llama_state_seq_set_data(context, state, size, 0):
            raise EngineError(f"llama.cpp could not copy the cache of {self.path.name}.")

    def close(self) -> None:
        if self.context:
            lib.llama_free(self.context)
        if self.hook:
            self.hook.close()
        if self.handle:
            lib.llama_model_free(self.handle)
        self.context = self.handle = None
        if self.checkpoints:
            self.checkpoints.forget_after(0)
        self.files.close()
        for tokens in self.cached:
            tokens.clear()


def graph_facts(knobs: Knobs, stock_kernels: bool) -> tuple[object, ...]:
    """The settings that decide which operations a pass has, and which code runs them."""
    on_gpu = bool(knobs.gpu_layers) and params.has_gpu()
    isa = None if stock_kernels or on_gpu else binding.chosen_instruction_set()
    return isa, on_gpu, knobs.flash_attn, knobs.cache_type_k, knobs.cache_type_v


def require_trial(header: Header, knobs: Knobs, stock_kernels: bool, load_mtp: bool, repack: bool) -> None:
    """Raise unless the model runs in a child process, or once did with the same graph."""
    facts = graph_facts(knobs, stock_kernels), load_mtp
    options = {"stock_kernels": stock_kernels, "load_mtp": load_mtp, "repack": repack}
    trial.require([header], facts, _try_model, header.shards[0], for_trial(knobs, header), options)


def for_trial(knobs: Knobs, header: Header) -> Knobs:
    context = min(params.trained_context(header), _TRIAL_CONTEXT)
    return knobs.model_copy(update={"context_length": context, "use_mlock": False})


def _try_model(path: Path, knobs: Knobs, options: dict[str, Any]) -> None:
    with closing(LlamaModel(path, knobs, _TRIAL_ROWS, **options)) as model:
        trial.try_texts(lambda text: model.vocabulary.encode([(text, True)]))
        for token in range(model.n_vocab):
            model.vocabulary.piece(token)
        rows = min(_TRIAL_ROWS, model.context_length)
        model.score([model.n_vocab - 1] * rows, rows)


def _joined(arrays: list[Logits]) -> Logits:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


class _Slot:
    """Implements `Model` for one slot."""

    def __init__(self, model: LlamaModel, index: int) -> None:
        self.n_vocab, self.context_length = model.n_vocab, model.context_length
        self.tokens = model.cached[index]
        self._model, self._index = model, index

    def score(self, tokens: Sequence[int], rows: int) -> Logits:
        return self._model.score_parts([Part(self._index, tokens, rows)])[0].logits

    def rollback(self, length: int) -> None:
        self._model.rollback(length, self._index)
