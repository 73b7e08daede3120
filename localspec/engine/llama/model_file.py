"""A model's file in llama.cpp, with its kernels and one context. Subclasses say what its passes are."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from localspec.engine import pinned
from localspec.engine.isolation.watch import Watch
from localspec.engine.kernels import binding
from localspec.engine.kernels.kept_rows import KeptRows
from localspec.engine.knobs import Knobs
from localspec.engine.llama import params
from localspec.engine.llama.passes import Passes
from localspec.engine.native import lib, load_model
from localspec.engine.tokenizer.vocabulary import Vocabulary
from localspec.gguf_header import Header, read_header, validate
from localspec.machine import free_bytes

log = logging.getLogger("localspec")

_TRIAL_CONTEXT = 256


class ModelFile(ABC):
    """Only `interrupt` is safe from a second thread.

    stock_kernels: leave our kernels out, to measure llama.cpp's own.
    load_mtp: also load the file's multi-token prediction layers.
    repack: False leaves the weights in their file, where they can be paged. By default, if they do not fit.
    slots: requests that it holds at once. With 0 it only reads the file, and `start` must follow.
    """

    def __init__(
        self, path: Path, knobs: Knobs, slots: int, stock_kernels: bool, load_mtp: bool, repack: bool | None
    ) -> None:
        self.path = validate(path)
        self.header = read_header(self.path)
        self.knobs = params.settle(knobs, self.header, self.path.name)
        self.context_length, self.load_mtp = self.knobs.context_length, load_mtp
        self.repack = (
            self.header.weight_bytes - self.header.table_bytes < free_bytes() if repack is None else repack
        )
        self.files = Watch(self.header.shards)
        self.hook: binding.Hook | None = None
        self.handle: Any = None  # llama_model
        self.context: Any = None  # llama_context
        try:
            self._isa = None if stock_kernels else binding.chosen_instruction_set()
            self._require_trial(stock_kernels)
            with self.files.reading():
                self._load()
            self.files.require_in_place(self.header.versions)  # llama.cpp opened them by their paths
            if slots:
                self.start(slots)
        except BaseException:
            self.close()
            raise

    def _load(self) -> None:
        self.handle = load_model(self.path, params.model_params(self.knobs, not self._isa, self.load_mtp))
        self.vocabulary = Vocabulary(self.handle)
        self.n_vocab = self.vocabulary.size

    def start(self, slots: int) -> None:
        """Two files can be read at once, but hooks and contexts set up what the whole process shares."""
        if self._isa:
            types, lock, gpu = self.header.matrix_types, self.knobs.use_mlock, bool(self.knobs.gpu_layers)
            self.hook = binding.Hook(self._isa, types, fits_in_memory=self.repack, lock=lock, beside_gpu=gpu)
        self.passes = Passes(self.path.name, self.hook, self.knobs.n_threads)
        self._start(slots)
        self.passes.set_threads(self.knobs.n_threads)  # which forgets the first pass's cost
        if self.hook and self.hook.lock_failed:
            log.warning("use_mlock could not lock all of %s. Raise the locked-memory limit.", self.path.name)

    @abstractmethod
    def _require_trial(self, stock_kernels: bool) -> None: ...

    @abstractmethod
    def _start(self, slots: int) -> None:
        """Open the context and run a first pass, which repacks the weights."""

    @property
    def declined(self) -> bool:
        """Whether llama.cpp's own kernels have run a product or an attention."""
        return not self.hook or self.hook.declined or bool(self.knobs.gpu_layers)

    @property
    def portable(self) -> bool:
        """Whether its bits so far are the same on every CPU."""
        header = self.header
        scaled = header.architecture in pinned.SCALE_BY_LOG and header.setting("rope.scaling.type") == "yarn"
        return bool(self.hook and self.hook.portable and not (scaled or self.declined))

    def kernel_paths(self) -> dict[str, Any]:
        """Which code multiplies each type of matrix in the file, and which attends, in layers on the CPU."""
        if self.hook:
            return self.hook.describe() | {"attention": "own" if self.knobs.flash_attn else "row by row"}
        types = dict.fromkeys(self.header.matrix_types, "stock")
        return {"isa": "off", "attention": "stock", "tensor_types": types}

    def keep_rows(self, tokens: Sequence[int], room: int) -> KeptRows:
        return KeptRows(self.hook, self.path.name, self.n_vocab, tokens, room)

    def interrupt(self, on: bool = True) -> None:
        """While on, passes end at once with CancelledError."""
        self.passes.interrupt(on)

    def set_threads(self, n_threads: int) -> None:
        self.passes.set_threads(n_threads)
        if not self.hook:
            lib.llama_set_n_threads(self.context, n_threads, n_threads)
        self.knobs = self.knobs.model_copy(update={"n_threads": n_threads})

    def close(self) -> None:
        if self.context:
            lib.llama_free(self.context)
        if self.hook:
            self.hook.close()
        if self.handle:
            lib.llama_model_free(self.handle)
        self.context = self.handle = None
        self.files.close()


def graph_facts(knobs: Knobs, stock_kernels: bool) -> tuple[object, ...]:
    """The settings that decide which operations a pass has, and which code runs them."""
    on_gpu = bool(knobs.gpu_layers) and params.has_gpu()
    isa = None if stock_kernels else binding.chosen_instruction_set()
    return isa, on_gpu, knobs.flash_attn, knobs.cache_type_k, knobs.cache_type_v


def for_trial(knobs: Knobs, header: Header) -> Knobs:
    context = min(params.trained_context(header), _TRIAL_CONTEXT)
    return knobs.model_copy(update={"context_length": context, "use_mlock": False})
