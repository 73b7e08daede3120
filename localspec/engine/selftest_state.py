"""Checks that a model's bits survive going back: a hybrid's rollback, and a cache's way out and in."""

from contextlib import closing
from pathlib import Path

import numpy as np

from localspec import storage
from localspec.engine import selftest, transfer
from localspec.engine.header import read_header
from localspec.engine.kernels import binding
from localspec.engine.knobs import Knobs
from localspec.engine.machine import cpu_name
from localspec.engine.model import LlamaModel
from localspec.engine.protocol import Logits
from localspec.engine.trial import libraries
from localspec.errors import EngineError

_CONTEXT = 256  # the least that llama.cpp allocates


def can_roll_back(path: Path, knobs: Knobs, snapshots: int, repack: bool) -> bool:
    """Whether a hybrid with this many snapshots undoes drafts, to the bits of one that keeps none.

    The two have different graphs, so until it has passed this loads each in turn.
    """
    files = [storage.file_identity(shard) for shard in read_header(path).shards]
    kernels = binding.chosen_instruction_set(), repack, libraries(), cpu_name()
    key = selftest.name_of([files, knobs.model_dump(exclude={"context_length"}), snapshots, kernels])
    return selftest.remembered(f"{key}-rollback", lambda: _rollbacks_agree(path, knobs, snapshots, repack))


def _rollbacks_agree(path: Path, knobs: Knobs, snapshots: int, repack: bool) -> bool:
    """Reject a draft at each of its positions, and compare with plain decoding."""
    context = min(knobs.context_length or _CONTEXT, _CONTEXT)
    knobs = knobs.model_copy(update={"context_length": context, "use_mlock": False})
    with closing(LlamaModel(path, knobs, repack=repack)) as plain:
        tokens = _tokens(plain, snapshots + 1)
        expected = _one_by_one(plain, tokens)
    with closing(LlamaModel(path, knobs, len(tokens), snapshots=snapshots, repack=repack)) as model:
        wrong = [(token + 1) % model.n_vocab for token in tokens]
        for kept in range(1, len(tokens)):
            model.rollback(0)
            drafted = model.score(tokens[:kept] + wrong[kept:], len(tokens))[:kept].tobytes()
            model.rollback(kept)
            if len(model.tokens) != kept:
                return False
            found = drafted + model.score([tokens[kept]], 1).tobytes()
            if model.hook and found != expected[: kept + 1].tobytes():  # llama.cpp's kernels promise no bits
                return False
    return True


def can_move_cache(model: LlamaModel) -> bool:
    """Whether an exact model's cached tokens leave it and come back with their bits. Empties its cache."""
    name = f"{selftest.fingerprint(model)}-transfer{model.snapshots or ''}"
    return transfer.is_movable(model) and selftest.remembered(name, lambda: _transfers_agree(model))


def _transfers_agree(model: LlamaModel) -> bool:
    *tokens, last = _tokens(model, min(selftest.ROWS, model.context_length))
    try:
        model.rollback(0)
        model.score(tokens, 0)
        state = transfer.export_state(model)
        rows = transfer.export_rows(model, 0, 0, len(tokens)) if transfer.token_bytes(model) else None
        expected = model.score([last], 1).tobytes()
        model.rollback(0)
        model.score(tokens[::-1], 0)  # so that the right values are not left in the cells
        model.rollback(0)
        if rows is not None:
            transfer.import_rows(model, 0, tokens, rows)
        if state is not None:
            model.adopt_state(tokens, state)
        return model.score([last], 1).tobytes() == expected
    except EngineError:
        return False
    finally:
        model.rollback(0)


def _tokens(model: LlamaModel, count: int) -> list[int]:
    return [(7919 * i + 13) % model.n_vocab for i in range(count)]


def _one_by_one(model: LlamaModel, tokens: list[int]) -> Logits:
    return np.concatenate([model.score([token], 1).copy() for token in tokens])
