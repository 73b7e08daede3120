"""Checks that a loaded model's logits do not depend on how many rows are scored together."""

import hashlib
import json
from contextlib import suppress
from functools import cache
from importlib.metadata import version

import numpy as np

from localspec import storage
from localspec.engine.kernels import binding
from localspec.engine.machine import cpu_name
from localspec.engine.model import LlamaModel
from localspec.errors import StorageError

ROWS = 9  # llama.cpp's own kernels change at 2, 4 and 8 rows
_SPLITS = (1, 1, 3, 4)
_FORMAT = 1


def why_not_exact(model: LlamaModel) -> str | None:
    """None if speculation cannot change this model's logits; otherwise the reason. Empties its cache."""
    if model.knobs.gpu_layers:
        return "it runs on a GPU"
    if not model.hook:
        return f"{binding.CHOICE_VARIABLE} turns our kernels off"
    marker = storage.home() / "selftest" / f"v{_FORMAT}" / fingerprint(model)
    with suppress(OSError):
        if marker.exists():
            return None
    if not rows_agree(model):
        return "its logits depend on the batch size, even on our kernels"
    with suppress(StorageError), storage.atomic_path(marker) as partial:  # only a pass is remembered
        partial.touch()
    return None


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


def fingerprint(model: LlamaModel) -> str:
    """Names this file, these settings, these libraries and this CPU."""
    files = [(str(shard), shard.stat().st_size, shard.stat().st_mtime_ns) for shard in model.header.shards]
    facts = [files, model.knobs.model_dump(), model.kernel_paths(), _libraries(), cpu_name()]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


@cache
def _libraries() -> list[str]:
    return [version("llama-cpp-python"), hashlib.sha256(binding.LIBRARY.read_bytes()).hexdigest()]
