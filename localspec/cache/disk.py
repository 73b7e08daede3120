"""The disk prompt cache of one model: what it stores of a slot, and what it brings back."""

import logging
from pathlib import Path

import numpy as np
import xxhash

from localspec import storage
from localspec.cache.checkpoints import checkpoint
from localspec.cache.entries import BLOCK, VERSION, Entry, chain, stored_bytes
from localspec.cache.folder import PromptFiles
from localspec.engine import NUMERICS, Watch, can_move_cache, libraries, takes_long_rope
from localspec.engine.protocol import Loaded, common_prefix
from localspec.errors import EngineError
from localspec.machine import cpu_name

log = logging.getLogger("localspec")

# Every other knob is part of the key, so a new one is safe until it is listed.
_SAME_BITS = {
    "n_threads", "n_batch", "n_ubatch", "context_length", "use_mlock", "tensor_split", "split_mode",
    "main_gpu", "offload_kqv",
}  # fmt: skip
_DIGEST_BYTES = 16
_LEAST_OPENING = 12  # tokens: bringing them back costs about as much as reading a few
_OPENINGS_BYTES = 256 << 20


def open_disk_cache(model: Loaded, exact: bool, directory: Path, max_bytes: int) -> "DiskCache | None":
    """None, with a notice, if this model or this folder cannot have one. Empties the model's cache."""
    if not exact:
        problem = "a stored prompt might not give the bits of a fresh one"
    elif not can_move_cache(model):
        problem = "its cache cannot be copied" + ("" if model.knobs.flash_attn else " with flash_attn off")
    else:
        try:
            return _open(model, PromptFiles(directory, max_bytes))
        except OSError as error:
            problem = f"{error.filename or directory} cannot be used: {error.strerror or error}"
    log.warning("The prompts of %s are not kept on disk, because %s.", model.path.name, problem)
    return None


def open_opening_cache(model: Loaded, opening: list[int]) -> "DiskCache | None":
    """One that stores only these tokens of an exact model, if that pays. It fails without a notice."""
    fits = stored_bytes(len(opening), len(opening) * model.token_bytes) <= _OPENINGS_BYTES
    if len(opening) < _LEAST_OPENING or model.state or not (fits and can_move_cache(model)):
        return None
    try:
        return _open(model, PromptFiles(storage.home() / "openings", _OPENINGS_BYTES, quiet=True), opening)
    except OSError:
        return None


def _open(model: Loaded, files: PromptFiles, only: list[int] | None = None) -> "DiskCache":
    try:
        return DiskCache(model, files, only)
    except BaseException:
        files.close()
        raise


class DiskCache:
    """Moves prefixes between a model's slots and `files`. Use it on the engine's thread, between passes.

    only: it stores no token beyond these, and nothing of a text that does not start with them.
    """

    def __init__(self, model: Loaded, files: PromptFiles, only: list[int] | None = None) -> None:
        self._model, self.files, self._only = model, files, only
        with model.files.reading():  # so that the digest is that of the weights which are loaded
            self._root = storage.name_of(_what_sets_the_bits(model, files))
        self._token_bytes = model.token_bytes
        self._state_bytes = model.state.size if model.state else 0
        self._works = True
        self._said_full = False

    def restore(self, slot: int, tokens: list[int]) -> None:
        """Extend a slot that holds the start of `tokens` to the longest prefix of them that is stored."""
        if not self._works:
            return
        wanted, cached = chain(self._root, tokens), self._model.cached[slot]
        rows, length = self._stored_rows(wanted) if self._token_bytes else ([], len(tokens))
        try:
            if not self._state_bytes:
                self._import(slot, tokens[:length], rows)
            for state in self._stored_states(wanted, length) if self._state_bytes else ():
                if state.stop <= len(cached) or self._import_with_state(tokens[: state.stop], rows, state):
                    rows = [*rows[: state.block + 1], state]
                    break
        except EngineError as error:
            self._give_up(error)
            self._model.rollback(0, slot)
        self.files.touch(rows)

    def _stored_rows(self, wanted: list[Entry]) -> tuple[list[Entry], int]:
        """The entries that hold the longest prefix, and its length. The last may go on in another way."""
        for at, entry in enumerate(wanted):
            if not self.files.is_stored(entry):
                best = self.files.index.nearest(entry)
                count = common_prefix(best.tokens, entry.tokens) if best else 0
                return wanted[:at] + ([best] if best and count else []), entry.start + count
        return wanted, wanted[-1].stop if wanted else 0

    def _stored_states(self, wanted: list[Entry], length: int) -> list[Entry]:
        """Those after a prefix of at most `length` tokens, the latest first."""
        starts = (self.files.index.starts_of(entry._replace(kind="state")) for entry in wanted)
        states = [state for found in starts for state in found if state.stop <= length]
        return sorted(states, key=lambda state: -state.stop)

    def _import(self, slot: int, tokens: list[int], rows: list[Entry]) -> bool:
        """False if an entry was lost on the way. The slot then keeps what came before it."""
        cached = self._model.cached[slot]
        for entry in rows:
            start, stop = len(cached), min(entry.stop, len(tokens))
            if start < stop:
                if (data := self.files.read(entry, len(entry.tokens) * self._token_bytes)) is None:
                    return False
                own = data.reshape(len(entry.tokens), -1)[start - entry.start : stop - entry.start]
                self._model.import_rows(slot, tokens[start:stop], own)
        return True

    def _import_with_state(self, tokens: list[int], rows: list[Entry], state: Entry) -> bool:
        """Rows are no use without the state after them, so this takes all of the tokens or none."""
        model, start = self._model, len(self._model.tokens)
        if (data := self.files.read(state, self._state_bytes)) is None:
            return False
        checkpoint(model)
        try:
            if whole := self._import(0, tokens, rows):
                model.adopt_state(tokens, data)
                start = len(tokens)
        finally:
            model.rollback(start)
        return whole

    def store(self, slot: int, *, whole_blocks: bool = False) -> None:
        """Hand the slot's tokens that are not stored to the writer. They stay in the slot."""
        model, cached = self._model, self._model.cached[slot]
        length = len(cached) - len(cached) % BLOCK * whole_blocks
        if self._only:
            length = len(self._only) * (cached[: len(self._only)] == self._only)
        if not (self._works and length):
            return
        rows = chain(self._root, cached[:length])
        state = rows[-1]._replace(kind="state")
        try:
            if self._state_bytes and not self._fits(length):
                return
            data = checkpoint(model)  # moving rows spoils a state
            if self._token_bytes and not self._store_rows(slot, rows):
                return
            if data is not None and not self.files.has(state) and self.files.has_room(data.nbytes):
                self.files.write(state, data, rows)
        except EngineError as error:
            self._give_up(error)

    def _store_rows(self, slot: int, rows: list[Entry]) -> bool:
        """False if some had to be left out. The last becomes the longer entry that holds it, if one does."""
        for at, entry in enumerate(rows):
            if self.files.has(entry):
                continue
            if longer := self._longer(entry):
                rows[at] = longer
            elif entry.start < self._model.whole_from(slot):
                return False
            elif self._fits(entry.stop) and self.files.has_room(len(entry.tokens) * self._token_bytes):
                data = self._model.export_rows(slot, entry.start, entry.stop)
                self.files.write(entry, data.reshape(-1), rows[:at])
            else:
                return False
        return True

    def _longer(self, entry: Entry) -> Entry | None:
        other = self.files.index.nearest(entry) if len(entry.tokens) < BLOCK else None
        holds_it = other and other.tokens[: len(entry.tokens)] == entry.tokens and self.files.is_stored(other)
        return other if holds_it else None

    def _fits(self, length: int) -> bool:
        size = stored_bytes(length, length * self._token_bytes + self._state_bytes)
        if size > self.files.max_bytes and not self._said_full:
            self._said_full = True
            log.warning(
                "%d tokens of %s take %d bytes, so they are not all kept on disk. "
                "Raise inference.prompt_cache.max_bytes.",
                *(length, self._model.path.name, size),
            )
        return size <= self.files.max_bytes

    def _give_up(self, error: EngineError) -> None:
        self._works = False
        log.warning("The prompts of %s are no longer kept on disk. %s", self._model.path.name, error)


def _what_sets_the_bits(model: Loaded, files: PromptFiles) -> list[object]:
    return [
        VERSION,
        NUMERICS,
        libraries(),
        [_digest(model.files, index, files) for index in range(len(model.header.shards))],
        model.knobs.model_dump(exclude=_SAME_BITS),
        takes_long_rope(model.header, model.context_length * len(model.cached)),
        model.portable or [cpu_name(), model.kernel_paths()],
    ]


def _digest(loaded: Watch, shard: int, files: PromptFiles) -> str:
    """Of all the bytes of the file that was loaded. It is remembered until that is touched in any way."""
    entry = Entry("model", 0, storage.name_of(loaded.identities[shard]), [])
    if (digest := files.read(entry, _DIGEST_BYTES)) is not None:
        files.touch([entry])
        return digest.tobytes().hex()
    whole = xxhash.xxh3_128()
    for block in loaded.contents(shard):
        whole.update(block)
    files.write(entry, np.frombuffer(whole.digest(), np.uint8))
    return whole.hexdigest()
