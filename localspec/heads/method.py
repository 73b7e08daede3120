"""The contract of a head: the `Method` that each module provides, and the `Head` that it opens."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from localspec.drafters.base import CostlyDrafter
from localspec.drafters.trimmed import DraftVocabulary
from localspec.errors import EngineError
from localspec.gguf_header import Header
from localspec.heads.published import HeadCheckpoint

if TYPE_CHECKING:
    from localspec.engine import HeadContext, Knobs, LlamaModel, Network

log = logging.getLogger("localspec")


class Head:
    """A learned drafter's weights, which the slots share. Only `interrupt` is safe from other threads."""

    depth: int | None  # the most tokens that it can predict; None if it has no limit
    _drafters: Sequence[CostlyDrafter]

    def __init__(
        self, engine: "Network | HeadContext", architecture: str, used: set[str] | None = None
    ) -> None:
        """`used`: the knobs that apply to it, if not all do."""
        self._engine, self._architecture, self._used = engine, architecture, used

    def drafter(self, slot: int) -> CostlyDrafter:
        """The drafter for a slot of the target: always the same, since it alone knows the slot's cache."""
        return self._drafters[slot]

    def trim(self) -> DraftVocabulary | None:
        """Compute only the likely rows of its output matrix from now on, if that pays."""
        return None

    def interrupt(self, on: bool = True) -> None:
        """While on, its work ends at once with CancelledError."""
        self._engine.interrupt(on)

    def describe(self) -> dict[str, Any]:
        """What is loaded and the settings in force, as JSON values."""
        return {
            "path": str(self._engine.path),
            "architecture": self._architecture,
            "depth": self.depth,
            "settings": self._engine.knobs.model_dump(mode="json", include=self._used),
            "kernels": self._engine.kernel_paths(),
        }

    def close(self) -> None:
        """Free it, before the target."""
        self._engine.close()


class Signs(NamedTuple):
    """What a checkpoint shows of its method. Until its weights are here, it has no tensors."""

    config: Mapping[str, Any]
    kind: str  # its model type, in lower case and with underscores
    classes: str  # its architectures, in lower case
    tensors: Collection[str]
    parts: set[str]  # of the tensors' names, between the dots


class Evidence(IntEnum):
    """How strongly `Signs` point to a method. The strongest wins, and among equals the first in the table."""

    NONE = 0
    HINT = 1
    FAMILY = 2  # signs that the method's later variants have too
    VARIANT = 3
    PROOF = 4


@dataclass
class Method:
    """A way of drafting with a head. Each module that the table names has one, as `METHOD`.

    A "problem" is the rest of a sentence that starts with the name of the model at fault, or None.
    """

    evidence: Callable[[Signs], Evidence]
    open_head: "Callable[[Path, LlamaModel, Knobs], Head]"
    convert: Callable[[HeadCheckpoint, Path, Path], None] | None = None  # checkpoint, target, file to write
    format: int = 0  # of what `convert` writes; files of another are converted again
    # The rest refuse a misfit before any weights are read.
    stated_sizes: Callable[[HeadCheckpoint], tuple[int, int] | None] = lambda _: None  # width and vocabulary
    target_problem: Callable[[str], str | None] = lambda _: None  # of a target, from its architecture
    config_problem: Callable[[Mapping[str, Any], Header], str | None] = lambda *_: None  # with this target
    layers_problem: Callable[[Header], str | None] = lambda _: None  # of a model named for layers inside it
    check_file: Callable[[Header, Header], object] | None = None  # head, target; raises IncompatibleError


def method_named(name: str) -> Method:
    """The method of this name in the table. Importing it loads llama.cpp."""
    method: Method = import_module(f"localspec.heads.{name}").METHOD
    return method


class LearnedDrafter(CostlyDrafter):
    """A head's drafter for one slot. Its failure costs only speed."""

    _failed = False

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except (EngineError, MemoryError) as error:
            log.warning("The %s head failed, so this reply goes on without it. %s", self.name, error)
            self._failed = True
