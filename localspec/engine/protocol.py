"""What the layers above need of a model. Importing this module loads nothing native."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from localspec.engine.knobs import Knobs
from localspec.gguf_header import Header

if TYPE_CHECKING:
    from localspec.engine.isolation.watch import Watch
    from localspec.engine.kernels.kept_rows import KeptRows
    from localspec.engine.tokenizer.vocabulary import Vocabulary

Logits = NDArray[np.float32]
States = NDArray[np.float32]  # hidden states, [positions, width]
Bytes = NDArray[np.uint8]


class Model(Protocol):
    n_vocab: int
    context_length: int

    @property
    def tokens(self) -> list[int]:
        """What the cache holds. Only `score` and `rollback` change it."""

    def score(self, tokens: Sequence[int], rows: int) -> Logits:
        """Append `tokens` to the cache. Returns [rows, n_vocab]: the logits after each of the last `rows`.

        The array belongs to the model and is valid until the next call.
        """

    def rollback(self, length: int) -> None:
        """Keep at most the first `length` tokens. A model that cannot undo only some of them keeps none."""


class Slot(Model, Protocol):
    """One of the slots of a model."""

    def score_with(self, slots: Sequence[Any], tokens: Sequence[Sequence[int]]) -> list[Logits]:
        """One pass that appends to each of these slots of the model. Returns each one's last row."""


class Part(NamedTuple):
    """One request's tokens in a shared pass."""

    slot: int
    tokens: Sequence[int]
    rows: int  # how many of the last tokens need logits
    parents: Sequence[int] | None = None  # of a tree: each token's parent, an earlier one; -1 for the first


class Scored(NamedTuple):
    logits: Logits  # [rows, n_vocab], valid until the next pass
    states: States | None = None  # with a tap: of every token, or of the last `rows`


class Target(Protocol):
    """A model with a slot for each request that it can serve at once."""

    n_vocab: int
    context_length: int  # of each slot
    cached: list[list[int]]  # the tokens in each slot
    max_rows: int  # of logits, in one pass
    max_branches: int  # of all the trees in one pass, beyond the first of each

    def score_parts(self, parts: Sequence[Part]) -> list[Scored]:
        """One pass. A chain is appended to its slot; a tree waits for `keep_branch`."""

    def keep_branch(self, slot: int, last: int) -> None:
        """Append the slot's tree from its first token down to the one at index `last`, and drop the rest."""

    def rollback(self, length: int, slot: int = 0) -> None:
        """As in `Model`."""

    def share(self, source: int, slot: int, length: int) -> None:
        """Make `slot` hold just the first `length` tokens of `source`."""


class SavedStates(Protocol):
    """A hybrid or recurrent model's. A rollback goes to the latest saved one, and drops later ones."""

    size: int  # in bytes; 0 if it cannot be saved
    saved: dict[int, Bytes]  # by the count of tokens before it. Their attention cells stay in the cache.

    def read(self) -> Bytes | None: ...


class Loaded(Target, Model, Protocol):
    """A model file that runs in llama.cpp: a `Target`, and a `Model` for its first slot."""

    path: Path
    header: Header
    knobs: Knobs
    vocabulary: "Vocabulary"
    files: "Watch"
    snapshots: int  # how many of its last pass's tokens a hybrid can undo
    one_shape: bool  # whether every decoded token gets a pass of the same shape, as a GPU needs
    token_bytes: int  # of a cached token's keys and values; 0 if they cannot be moved
    is_movable: bool  # whether those and a state are all that it keeps of its tokens

    @property
    def declined(self) -> bool: ...
    @property
    def portable(self) -> bool: ...

    @property
    def state(self) -> SavedStates | None: ...
    def rollback(self, length: int, slot: int = 0) -> None: ...
    def kernel_paths(self) -> dict[str, Any]: ...
    def bytes_read(self, cached: int) -> int: ...
    def keep_rows(self, tokens: Sequence[int], room: int) -> "KeptRows": ...
    def keep_windows(self, slot: int, lengths: Sequence[int]) -> None: ...
    def whole_from(self, slot: int) -> int: ...
    def export_rows(self, slot: int, start: int, stop: int) -> Bytes: ...
    def import_rows(self, slot: int, tokens: Sequence[int], rows: Bytes) -> None: ...
    def adopt_state(self, tokens: Sequence[int], state: Bytes) -> None: ...
    def close(self) -> None: ...


class Tap(Protocol):
    """Reads hidden states out of a target after each call of llama.cpp, which is then one micro-batch."""

    every_row: bool  # whether it wants the states of tokens whose logits nobody needs, such as a prompt's
    outputs_only: bool  # whether llama.cpp computes its state only for tokens that are flagged for logits

    def read(self, tokens: int, outputs: int) -> States:
        """A new array, with a row for each of the call's `outputs` if `outputs_only`, else for each token."""


def common_prefix(left: Sequence[int], right: Sequence[int]) -> int:
    """How many tokens the two start with in common."""
    shorter = min(len(left), len(right))
    return next((i for i in range(shorter) if left[i] != right[i]), shorter)
