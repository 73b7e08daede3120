"""Checks that a loaded model's bits survive batching, a hybrid's rollback, and the way to disk and back."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from localspec import storage
from localspec.engine import pinned
from localspec.engine.isolation.trial import libraries, marker_folder, remembered
from localspec.engine.kernels import binding
from localspec.engine.knobs import Knobs
from localspec.engine.protocol import Loaded, Part
from localspec.errors import EngineError
from localspec.gguf_header import read_header
from localspec.machine import cpu_name

SELFTEST_ROWS = 9  # llama.cpp's own kernels change at 2, 4 and 8 rows
DECLINED = "it has a product or an attention that our kernels do not know"
GPU_DIFFERS = "its GPU gives other logits when it checks a draft"
_SPLITS = (1, 1, 3, 4)
_KEPT = (4, 1, 3, 2, 4, 2)  # of each draft of four rows


def why_not_exact(model: Loaded) -> str | None:
    """None if speculation cannot change this model's logits; otherwise the reason. Empties its cache."""
    if model.knobs.gpu_layers:
        if not model.one_shape:
            return "it has layers on a GPU"
        agree = decoded_bits(model, drafts=False) == decoded_bits(model, drafts=True)
        return None if agree else GPU_DIFFERS
    if model.kernel_paths()["isa"] == "off":
        return f"{binding.CHOICE_VARIABLE} turns our kernels off"
    if model.declined:
        return DECLINED
    if not _passes("rows", rows_agree, model):
        return "its logits depend on the batch size, even on our kernels"
    return None


def can_mix_rows(model: Loaded) -> bool:
    """Whether an exact model stays so with a tree or a second request in the pass. Empties its cache."""
    return _passes("sequences", sequences_agree, model)


def can_move_cache(model: Loaded) -> bool:
    """Whether an exact model's cached tokens leave it and come back with their bits. Empties its cache."""
    return model.is_movable and _passes("transfer", _transfers_agree, model)


def can_roll_back(
    open_model: Callable[..., Loaded], path: Path, knobs: Knobs, snapshots: int, repack: bool
) -> bool:
    """Whether a hybrid with this many snapshots undoes drafts, to the bits of one that keeps none.

    The two have different graphs, so until it has passed this loads each in turn.
    """
    files = [storage.file_identity(shard) for shard in read_header(path).shards]
    kernels = binding.chosen_instruction_set(), repack, libraries(), cpu_name()
    key = storage.name_of([files, knobs.model_dump(exclude={"context_length"}), snapshots, kernels])
    context = min(knobs.context_length or pinned.CONTEXT_STEP, pinned.CONTEXT_STEP)
    small = knobs.model_copy(update={"context_length": context, "use_mlock": False})
    opener = partial(open_model, path, small, repack=repack)
    return remembered(marker_folder() / f"{key}-rollback", lambda: _rollbacks_agree(opener, snapshots))


def _passes(name: str, test: Callable[[Loaded], bool], model: Loaded) -> bool:
    return remembered(marker_folder() / f"{_fingerprint(model)}-{name}", lambda: test(model))


def _tokens(model: Loaded, count: int) -> list[int]:
    return [(7919 * i + 13) % model.n_vocab for i in range(count)]


def rows_agree(model: Loaded) -> bool:
    """Score the same tokens in one pass and in several, and compare the bits."""
    tokens = _tokens(model, min(SELFTEST_ROWS, model.context_length))
    model.rollback(0)
    together = model.score(tokens, len(tokens)).copy()
    model.rollback(0)
    parts = [part.tolist() for part in np.split(np.array(tokens), np.cumsum(_SPLITS)[:-1])]
    apart = np.concatenate([model.score(part, len(part)).copy() for part in parts])
    model.rollback(0)
    return together.tobytes() == apart.tobytes()


def decoded_bits(model: Loaded, drafts: bool) -> bytes:
    """The logits of a few tokens, past any window and across a step in the cache's width. Empties its cache.

    The result is not remembered, since a GPU's driver may change.
    """
    window = model.header.count("attention.sliding_window")
    step = (window // pinned.CONTEXT_STEP + 1) * pinned.CONTEXT_STEP
    tokens = _tokens(model, min(step + sum(_KEPT) // 2, model.context_length))
    start, found = max(len(tokens) - sum(_KEPT), 0), b""
    model.rollback(0)
    model.score(tokens[:start], 0)
    for kept in _KEPT if drafts else [1] * sum(_KEPT):
        right = tokens[start : start + kept]
        rows = (right + [1] * (4 - kept) * drafts)[: model.context_length - start]
        found += model.score(rows, len(rows))[: len(right)].tobytes()
        model.rollback(start := start + len(right))
    model.rollback(0)
    return found


def sequences_agree(model: Loaded) -> bool:
    """Score a chain alone, and then as a side branch and beside another slot, where the model has those."""
    if model.context_length < SELFTEST_ROWS:
        return False
    a, b, c, d, other = _tokens(model, 5)
    model.rollback(0)
    alone = model.score([a, b, c, d], 4).copy()
    model.rollback(0)
    beside = [Part(1, [other, b], 0)] if len(model.cached) > 1 else []
    if model.max_branches:
        tree = Part(0, [a, other, b, c], 4, [-1, 0, 0, 2])
        mixed = model.score_parts([*beside, tree])[-1].logits[[0, 2, 3]]
        model.keep_branch(0, 3)
    else:
        mixed = model.score_parts([*beside, Part(0, [a, b, c], 3)])[-1].logits.copy()
    agree = alone.tobytes() == mixed.tobytes() + model.score([d], 1).tobytes()
    for slot in range(len(model.cached)):
        model.rollback(0, slot)
    return agree


def _rollbacks_agree(open_model: Callable[..., Loaded], snapshots: int) -> bool:
    """Reject a draft at each of its positions, and compare with plain decoding."""
    with closing(open_model()) as plain:
        tokens = _tokens(plain, snapshots + 1)
        expected = [plain.score([token], 1).tobytes() for token in tokens]
    with closing(open_model(len(tokens), snapshots=snapshots)) as model:
        wrong = [(token + 1) % model.n_vocab for token in tokens]
        for kept in range(1, len(tokens)):
            model.rollback(0)
            drafted = model.score(tokens[:kept] + wrong[kept:], len(tokens))[:kept].tobytes()
            model.rollback(kept)
            if len(model.tokens) != kept:
                return False
            found = drafted + model.score([tokens[kept]], 1).tobytes()
            if not model.declined and found != b"".join(expected[: kept + 1]):  # or no bits are promised
                return False
    return True


def _transfers_agree(model: Loaded) -> bool:
    *tokens, last = _tokens(model, max(min(SELFTEST_ROWS, model.context_length - 1), 2))
    try:
        model.rollback(0)
        model.score(tokens, 0)
        state = model.state.read() if model.state else None
        expected = model.score([last], 1).tobytes()
        rows = model.export_rows(0, 0, len(tokens)) if model.token_bytes else None
        model.rollback(0)
        model.score(tokens[::-1], 0)  # so that the right values are not left in the cells
        model.rollback(0)
        if rows is not None:
            model.import_rows(0, tokens, rows)
        if state is not None:
            model.adopt_state(tokens, state)
        return model.score([last], 1).tobytes() == expected
    except EngineError:
        return False
    finally:
        model.rollback(0)


def _fingerprint(model: Loaded) -> str:
    """Names this file, these settings, these libraries and this CPU."""
    knobs = model.knobs.model_dump() | {"context_length": min(model.context_length, SELFTEST_ROWS)}
    shape = len(model.cached) > 1, model.max_branches > 0, model.snapshots
    return storage.name_of(
        [model.files.identities, knobs, shape, model.kernel_paths(), libraries(), cpu_name()]
    )
