"""Checks that a loaded model's logits do not depend on how many rows are scored together."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from localspec import storage
from localspec.engine.kernels import binding
from localspec.engine.machine import cpu_name
from localspec.engine.model import LlamaModel
from localspec.engine.protocol import Part
from localspec.engine.trial import libraries, marker_folder
from localspec.errors import StorageError

ROWS = 9  # llama.cpp's own kernels change at 2, 4 and 8 rows
DECLINED = "it has a product or an attention that our kernels do not know"
_SPLITS = (1, 1, 3, 4)


def why_not_exact(model: LlamaModel) -> str | None:
    """None if speculation cannot change this model's logits; otherwise the reason. Empties its cache."""
    if model.knobs.gpu_layers:
        return "it runs on a GPU"
    if not model.hook:
        return f"{binding.CHOICE_VARIABLE} turns our kernels off"
    if model.hook.declined:
        return DECLINED
    return (
        None
        if _passes("rows", rows_agree, model)
        else "its logits depend on the batch size, even on our kernels"
    )


def can_mix_rows(model: LlamaModel) -> bool:
    """Whether an exact model stays so with a tree or a second request in the pass. Empties its cache."""
    return _passes("sequences", sequences_agree, model)


def _passes(name: str, test: Callable[[LlamaModel], bool], model: LlamaModel) -> bool:
    return remembered(f"{fingerprint(model)}-{name}", lambda: test(model))


def remembered(name: str, test: Callable[[], bool]) -> bool:
    """Whether the test of this name has passed before, or passes now."""
    marker = marker_folder() / name
    with suppress(OSError):
        if marker.exists():
            return True
    if not test():
        return False
    with suppress(StorageError), storage.atomic_path(marker) as partial:  # only a pass is remembered
        partial.touch()
    return True


def rows_agree(model: LlamaModel) -> bool:
    """Score the same tokens in one pass and in several, and compare the bits."""
    tokens = [(7919 * i + 13) % model.n_vocab for i in range(min(ROWS, model.context_length))]
    model.rollback(0)
    together = model.score(tokens, len(tokens)).copy()
    model.rollback(0)
    parts = [part.tolist() for part in np.split(np.array(tokens), np.cumsum(_SPLITS)[:-1])]
    apart = np.concatenate([model.score(part, len(part)).copy() for part in parts])
    model.rollback(0)
    return together.tobytes() == apart.tobytes()


def sequences_agree(model: LlamaModel) -> bool:
    """Score a chain alone, and then as a side branch and beside another slot, where the model has those."""
    if model.context_length < ROWS:
        return False
    a, b, c, d, other = ((7919 * i + 13) % model.n_vocab for i in range(5))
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


def fingerprint(model: LlamaModel) -> str:
    """Names this file, these settings, these libraries and this CPU."""
    knobs = model.knobs.model_dump() | {"context_length": min(model.context_length, ROWS)}
    shape = len(model.cached) > 1, model.max_branches > 0
    return name_of([model.files.identities, knobs, shape, model.kernel_paths(), libraries(), cpu_name()])


def name_of(facts: object) -> str:
    """A file name that stands for any facts that JSON can hold."""
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
