"""A model that scores tokens: its slots, its passes, and the way of cached tokens out and back in."""

import ctypes
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from localspec.engine.isolation import trial
from localspec.engine.knobs import Knobs
from localspec.engine.llama import params
from localspec.engine.llama.batch import Batch, Row, padding_after
from localspec.engine.llama.model_file import ModelFile, for_trial, graph_facts
from localspec.engine.llama.one_shape import in_batches, in_one_shape
from localspec.engine.llama.passes import floats_at
from localspec.engine.llama.recurrent_state import RecurrentState, keeps_state
from localspec.engine.llama.slots import Slots
from localspec.engine.llama.windows import count_anchors
from localspec.engine.native import lib
from localspec.engine.protocol import Bytes, Logits, Part, Scored, Slot, States, Tap
from localspec.errors import EngineError, ModelFileError
from localspec.gguf_header import Header

_TRIAL_ROWS = 9


class LlamaModel(ModelFile):
    """Implements `Loaded`.

    max_rows: the most logit rows that one pass may ask for. branches: the side branches of its trees.
    snapshots: how many of its last pass's tokens a hybrid can undo, where llama.cpp supports that.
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
    ) -> None:
        self.max_rows, self.max_branches, self.snapshots = max_rows, branches, snapshots
        self.cached: list[list[int]] = [[]]
        self.state: RecurrentState | None = None
        self.tap: Tap | None = None
        self.one_shape = False  # see one_shape.py. It needs one slot, no trees and no recurrent state.
        self._pads = False
        super().__init__(path, knobs, slots, stock_kernels, load_mtp, repack)

    def _require_trial(self, stock_kernels: bool) -> None:
        require_model_trial(self.header, self.knobs, stock_kernels, self.load_mtp, self.repack)

    def _start(self, slots: int) -> None:
        if keeps_state(self.handle):
            slots, self.max_branches = 1, 0  # its state cannot be shared or split
        spare = self.max_branches + count_anchors(self.handle, slots, self.max_branches)
        settings = params.context_params(self.knobs, self.max_rows, slots, spare)
        settings.n_rs_seq = self.snapshots
        self.context = context = self.passes.new_context(self.handle, settings)
        if not lib.llama_get_memory(context):
            raise ModelFileError(f"{self.path.name} is an embedding model and cannot generate text.")
        read_back = {"n_batch": lib.llama_n_batch(context), "n_ubatch": lib.llama_n_ubatch(context)}
        self.knobs = self.knobs.model_copy(update=read_back)
        self._batch = Batch(self.knobs.n_batch, 1 + self.max_branches)
        self._slots = Slots(self.handle, context, self.hook, slots, self.max_branches)
        self._frees_cells = bool(self.hook) and params.frees_cells(self.knobs)
        self.cached, self.state = self._slots.cached, self._slots.state
        self.score([0], 1)
        if self.state and self.context_length > 1:
            self.state.measure(lambda: self.score([0], 1))
        self.rollback(0)
        self.token_bytes = self.hook.token_bytes() if self.hook and not self.knobs.gpu_layers else 0
        has_all = self.token_bytes or lib.llama_model_is_recurrent(self.handle)
        self.is_movable = bool(has_all and not self.knobs.gpu_layers and (not self.state or self.state.size))

    @property
    def tokens(self) -> list[int]:
        return self.cached[0]

    def slot(self, index: int) -> Slot:
        return _Slot(self, index)

    def keep_one_graph(self) -> None:
        """For a draft model, whose steps read one token or two. llama.cpp builds a new graph whenever the
        count changes, which takes a third as long as a step. So a lone token gets padding that we skip.
        """
        self._pads = not (self.declined or self.state) and self.knobs.n_ubatch > 1

    def score(self, tokens: Sequence[int], rows: int) -> Logits:
        return self.score_parts([Part(0, tokens, rows)])[0].logits

    def score_parts(self, parts: Sequence[Part]) -> list[Scored]:
        self._prepare(parts)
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

    def _prepare(self, parts: Sequence[Part], free: bool = True) -> None:
        if not self.context:
            raise EngineError("The model is closed.")
        fits = sum(part.rows for part in parts) <= self.max_rows
        for slot, tokens, rows, _ in parts:
            cached = len(self.cached[slot])
            if not (fits and 0 <= rows <= len(tokens) <= self.context_length - cached):
                raise EngineError(f"Cannot score {len(tokens)} tokens for {rows} rows after {cached}.")
            if self._frees_cells and free:
                self._slots.free_behind_window(slot)

    def _run(self, rows: list[Row]) -> tuple[Logits, States | None]:
        """The logits of the output rows, and the states that the tap wants, a micro-batch at a time."""
        tap = self.tap
        flag_all = bool(tap and tap.every_row and tap.outputs_only)
        size = min(self.knobs.n_ubatch, self.max_rows) if flag_all else self.knobs.n_ubatch
        calls = list(
            in_one_shape(rows, size, self.context_length) if self.one_shape else in_batches(rows, size)
        )
        all_logits, all_states = [], []
        for call, padding in calls:
            wanted = [at for at, row in enumerate(call) if row.output]
            if flag_all and len(wanted) < len(call):
                logits = self._decode([row._replace(output=True) for row in call], len(call))[wanted]
            elif padding:
                logits = self._decode([*call, *padding_after(call[-1], padding, True)], len(call))
                self._slots.drop_padding(call[-1])
            else:
                logits = self._decode(call, len(wanted))
            all_logits.append(logits if call is calls[-1][0] else logits.copy())
            if tap:
                states = tap.read(len(call), len(call) if flag_all else len(wanted))
                all_states.append(states if tap.every_row or tap.outputs_only else states[wanted])
        filled = [logits for logits in all_logits if len(logits)] or [np.empty((0, self.n_vocab), np.float32)]
        return _joined(filled), _joined(all_states) if all_states else None

    def _decode(self, rows: Sequence[Row], outputs: int, timed: bool = True) -> Logits:
        self._slots.protect()
        last = rows[-1]
        pads = self._pads and len(rows) == outputs == 1 and last.position + 1 < self.context_length
        batch = self._batch.fill([last, *padding_after(last, 1, False)] if pads else rows)
        if self.hook and self._pads:
            self.hook.pad(pads)
        self.passes.run(len(rows), lambda: lib.llama_decode(self.context, batch), timed=timed)
        if pads:
            self._slots.drop_padding(last)
        logits = floats_at(outputs and lib.llama_get_logits(self.context), outputs, self.n_vocab)
        if self.vocabulary.suppressed:
            logits[:, self.vocabulary.suppressed] = -np.inf
        return logits

    def export_rows(self, slot: int, start: int, stop: int) -> Bytes:
        """The keys and values of those tokens, [tokens, token_bytes]. The slot needs room for one more.

        A hybrid ends up at its latest saved state.
        """
        length, rows = len(self.cached[slot]), np.empty((stop - start, self.token_bytes), np.uint8)
        if not (self.whole_from(slot) <= start < stop <= length and rows.size):
            raise EngineError(f"Cannot copy tokens {start} to {stop} out of the cache of {self.path.name}.")
        self._move(slot, [0], rows, start, out=True)
        self.rollback(length, slot)
        return rows

    def import_rows(self, slot: int, tokens: Sequence[int], rows: Bytes) -> None:
        """Append tokens with their exported rows. A hybrid then needs `adopt_state`, or a rollback."""
        if rows.shape != (len(tokens), self.token_bytes) or not rows.size:
            raise EngineError(f"These rows do not fit the cache of {self.path.name}.")
        start, step, rows = len(self.cached[slot]), self.knobs.n_ubatch, np.ascontiguousarray(rows)
        for done in range(0, len(tokens), step):
            self._move(slot, tokens[done : done + step], rows, start, out=False)

    def _move(self, slot: int, tokens: Sequence[int], rows: Bytes, start: int, *, out: bool) -> None:
        """A pass that gives tokens their cells and only moves rows. It spoils a recurrent state.

        llama.cpp's own saved states list cells in the cache's order, which hides their positions.
        """
        assert self.hook
        self._prepare([part := Part(slot, tokens, 0)], free=not out)
        try:
            with self.hook.moving(rows, start, len(self.cached[slot]), out):
                self._decode(self._slots.rows_of(part), 0, timed=False)
        except BaseException:
            self._slots.undo(slot)
            raise
        self._slots.commit(part)

    def whole_from(self, slot: int) -> int:
        """The position from which the slot still has the cells of its windowed layers."""
        return max((stop for _, stop in self._slots.windows.freed[slot]), default=0)

    def keep_windows(self, slot: int, lengths: Sequence[int]) -> None:
        """Let a windowed model roll back to these lengths, however far it goes on."""
        self._slots.windows.marks[slot] = lengths

    def keep_branch(self, slot: int, last: int) -> None:
        self._slots.keep_branch(slot, last)

    def rollback(self, length: int, slot: int = 0) -> None:
        if self.context:
            self._slots.rollback(length, slot)

    def share(self, source: int, slot: int, length: int) -> None:
        self._slots.share(source, slot, length)

    def adopt_state(self, tokens: Sequence[int], state: Bytes) -> None:
        self._slots.adopt(tokens, state)

    def bytes_read(self, cached: int) -> int:
        """What one row reads: the weights that it uses, and `cached` cells like those held now."""
        held = lib.llama_state_seq_get_size(self.context, 0)
        state = self.state.size if self.state else 0
        return int(
            self.header.bytes_per_token + state + max(held - state, 0) * cached // max(len(self.tokens), 1)
        )

    def copy_cache_from(self, other: "LlamaModel") -> None:
        copy_cache(other, self.context)
        self.tokens[:] = other.tokens

    def close(self) -> None:
        super().close()
        if self.state:
            self.state.forget_after(0)
        for tokens in self.cached:
            tokens.clear()


def copy_cache(model: LlamaModel, context: Any) -> None:
    """Replace the cache of another llama.cpp context that has the same model and cache settings."""
    state = (ctypes.c_uint8 * lib.llama_state_seq_get_size(model.context, 0))()
    size = lib.llama_state_seq_get_data(model.context, state, len(state), 0)
    if not lib.llama_state_seq_set_data(context, state, size, 0):
        raise EngineError(f"llama.cpp could not copy the cache of {model.path.name}.")


def require_model_trial(
    header: Header, knobs: Knobs, stock_kernels: bool, load_mtp: bool, repack: bool
) -> None:
    """Raise unless the model runs in a child process, or once did with the same graph."""
    facts = graph_facts(knobs, stock_kernels), load_mtp
    options = {"stock_kernels": stock_kernels, "load_mtp": load_mtp, "repack": repack}
    trial.require_trial([header], facts, _try_model, header.shards[0], for_trial(knobs, header), options)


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
    """Implements `Slot`."""

    def __init__(self, model: LlamaModel, index: int) -> None:
        self.n_vocab, self.context_length = model.n_vocab, model.context_length
        self.tokens = model.cached[index]
        self._model, self._index = model, index

    def score(self, tokens: Sequence[int], rows: int) -> Logits:
        return self._model.score_parts([Part(self._index, tokens, rows)])[0].logits

    def score_with(self, slots: Sequence["_Slot"], tokens: Sequence[Sequence[int]]) -> list[Logits]:
        parts = [Part(slot._index, own, 1) for slot, own in zip(slots, tokens, strict=True)]
        return [scored.logits[0] for scored in self._model.score_parts(parts)]

    def rollback(self, length: int) -> None:
        self._model.rollback(length, self._index)
