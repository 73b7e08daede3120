"""A head's own llama.cpp context, beside its target's. Use it on the target's thread."""

import ctypes
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from localspec.engine import pinned
from localspec.engine.kernels import binding
from localspec.engine.kernels.kept_rows import KeptRows
from localspec.engine.knobs import Knobs
from localspec.engine.llama import params
from localspec.engine.llama.model import LlamaModel
from localspec.engine.llama.passes import Passes, floats_at
from localspec.engine.native import captured_errors, lib, load_model, reason
from localspec.engine.protocol import Logits, States
from localspec.errors import EngineError
from localspec.gguf_header import Header

log = logging.getLogger("localspec")

_ENCODER_ROWS = 32  # a graph with an encoder holds logits for every row of a call, asked for or not
_OF_WEIGHTS = ("gpu_layers", "use_mlock", "tensor_split", "split_mode", "main_gpu")
_OF_CACHE = (
    "context_length", "cache_type_k", "cache_type_v", "flash_attn", "offload_kqv", "rope_freq_base",
    "rope_freq_scale",
)  # fmt: skip


class GraphKind(NamedTuple):
    """How llama.cpp's graph for a head is driven."""

    heads: int = 1  # how many layers take turns. Each has its own sequence in each of the target's slots.
    encoder: bool = False  # it fuses the target's states first, and takes the result as a token's embedding
    shares_cache: bool = False  # it attends to the target's cache, and writes to none
    output_states: bool = False  # it gives the states of output rows only, rather than every row's


class HeadContext:
    """Runs rows of (token, state). `header` must have passed its checks, and may be the target's own."""

    def __init__(self, header: Header, target: LlamaModel, knobs: Knobs, kind: GraphKind) -> None:
        self.header, self.path = header, header.shards[0]
        self.heads = min(kind.heads, pinned.LLAMA_MAX_SEQ // len(target.cached))
        self.inside_target = header.shards == target.header.shards
        self.n_vocab = target.n_vocab
        self._encoder, self._masked, self._shares_cache = kind.encoder, kind.output_states, kind.shares_cache
        sequences = self.heads * len(target.cached)
        self.knobs = self._settle(knobs, target, sequences)
        self._own_hook: binding.Hook | None = None
        self._own_model: Any = None
        self._context: Any = None
        self._batch: Any = None
        try:
            self._hook = self._choose_hook(target)
            self._passes = Passes(self.path.name, self._hook, self.knobs.n_threads)
            if not self.inside_target:
                self._own_model = load_model(self.path, params.model_params(self.knobs, not self._hook, True))
            model = self._own_model or target.handle
            self.width: int = lib.llama_model_n_embd_out(model)
            self._open(model, target, sequences)
        except BaseException:
            self.close()
            raise

    def _settle(self, knobs: Knobs, target: LlamaModel, sequences: int) -> Knobs:
        """Weights or a cache that the head shares with the target keep the target's settings."""
        shared = _OF_WEIGHTS * self.inside_target + _OF_CACHE * self._shares_cache
        for name, value in knobs.model_dump(include=set(shared), exclude_defaults=True).items():
            if value != getattr(target.knobs, name):
                log.warning("This head shares the target's %s, so the draft's has no effect.", name)
        if not knobs.gpu_layers and (self._encoder or self._shares_cache):  # it reads the target's tensors
            shared += ("gpu_layers", "tensor_split", "split_mode", "main_gpu")
        unset = [name for name in ("n_threads", "context_length") if not getattr(knobs, name)]
        knobs = knobs.model_copy(update={name: getattr(target.knobs, name) for name in (*shared, *unset)})
        knobs = params.settle(knobs, self.header, self.path.name)
        rows = max(min(knobs.n_ubatch, _ENCODER_ROWS) if self._encoder else knobs.n_ubatch, sequences)
        return knobs.model_copy(update={"n_batch": rows, "n_ubatch": rows})

    def _choose_hook(self, target: LlamaModel) -> binding.Hook | None:
        """A head that multiplies by a matrix of the target's uses its hook, which has that one repacked."""
        if not target.hook or self.knobs.gpu_layers or target.knobs.gpu_layers:
            return None
        tensors = self.header.tensors
        if self.inside_target or (self._encoder and all(each.name != "output.weight" for each in tensors)):
            return target.hook
        types, lock = self.header.matrix_types, self.knobs.use_mlock
        self._own_hook = binding.Hook(target.hook.isa, types, fits_in_memory=target.repack, lock=lock)
        return self._own_hook

    def _open(self, model: Any, target: LlamaModel, sequences: int) -> None:
        settings = params.context_params(self.knobs, self.knobs.n_batch if self._encoder else 1, sequences, 0)
        settings.ctx_type = lib.LLAMA_CONTEXT_TYPE_DEFAULT if self._encoder else lib.LLAMA_CONTEXT_TYPE_MTP
        settings.ctx_other = target.context
        self._context = self._passes.new_context(model, settings)
        lib.llama_set_embeddings_nextn(self._context, True, self._masked)
        self._rows = min(lib.llama_n_batch(self._context), lib.llama_n_ubatch(self._context))
        self._batch = lib.llama_batch_ext_init(self._context)

    def inputs(self, states: States) -> States:
        """The target's states as `run` takes them: an encoder fuses several layers into one."""
        self._require_open()
        if not self._encoder:
            return states
        # The encoder caches nothing and uses no positions, but llama.cpp checks that they follow the cache's.
        position = lib.llama_memory_seq_pos_max(lib.llama_get_memory(self._context), 0) + 1
        fused = np.empty((len(states), self.width), np.float32)
        for start in range(0, len(states), self._rows):
            chunk = states[start : start + self._rows]
            self._process(lib.LLAMA_PROCESS_TYPE_ENCODE, 0, position, None, chunk, len(chunk))
            fused[start : start + len(chunk)] = self._states(len(chunk))
        return fused

    def run(
        self, sequence: int, position: int, tokens: Sequence[int], states: States, *, wanted: bool = True
    ) -> tuple[Logits, States] | None:
        """Add rows from `position` on, in place of any that are there. A shared cache gets none.

        If `wanted`, returns the last row's logits, valid until the next call, and its own state.
        """
        self._require_open()
        if not self._shares_cache:
            lib.llama_memory_seq_rm(lib.llama_get_memory(self._context), sequence, position, -1)
        lib.llama_set_nextn_layer_offset(self._context, sequence % self.heads)
        rows = outputs = 0
        for start in range(0, len(tokens), self._rows):
            stop = min(start + self._rows, len(tokens))
            rows = stop - start
            if wanted and stop == len(tokens):
                outputs = rows if self._encoder else 1  # that graph takes its first rows for the outputs
            chunk = tokens[start:stop], states[start:stop]
            self._process(lib.LLAMA_PROCESS_TYPE_DECODE, sequence, position + start, *chunk, outputs)
        if not outputs:
            return None
        logits = floats_at(lib.llama_get_logits(self._context), outputs, self.n_vocab)[-1]
        if not np.isfinite(logits.max()):
            raise EngineError(f"{self.path.name} gave logits that are not numbers.")
        return logits, self._states(outputs if self._masked else rows)[-1].copy()

    def _require_open(self) -> None:
        if not self._context:
            raise EngineError("The head is closed.")

    def _states(self, rows: int) -> States:
        return floats_at(lib.llama_get_embeddings_nextn(self._context), rows, self.width)

    def _process(
        self,
        kind: int,
        sequence: int,
        position: int,
        tokens: Sequence[int] | None,
        states: States,
        outputs: int,
    ) -> None:
        batch, states = self._batch, np.ascontiguousarray(states, np.float32)
        attach = lib.llama_batch_ext_set_embd_token if self._encoder else lib.llama_batch_ext_set_embd_state
        address, floats = states.ctypes.data, ctypes.POINTER(ctypes.c_float)
        with captured_errors() as errors:
            lib.llama_batch_ext_clear(batch)
            for row in range(len(states)):
                if tokens is None:
                    lib.llama_batch_ext_add(batch, sequence)
                else:
                    lib.llama_batch_ext_add_token(batch, sequence, tokens[row])
                state = lib.llama_embd(
                    ctypes.cast(address + row * states[0].nbytes, floats), 1, states.shape[1]
                )
                if not attach(batch, row, state):
                    raise EngineError(f"{self.path.name} cannot take the target's states: {reason(errors)}.")
                lib.llama_batch_ext_set_pos(batch, row, (ctypes.c_int32 * 4)(position + row))
                lib.llama_batch_ext_set_output_logits(batch, row, row >= len(states) - outputs)
        self._passes.run(
            len(states), lambda: lib.llama_process(self._context, kind, batch), timed=tokens is not None
        )

    def keep_rows(self, tokens: Sequence[int], room: int) -> KeptRows:
        """The hook may be the target's, so they must be used only for the length of a `run`."""
        return KeptRows(self._hook, self.path.name, self.n_vocab, tokens, room)

    def interrupt(self, on: bool = True) -> None:
        self._passes.interrupt(on)

    def kernel_paths(self) -> dict[str, Any]:
        return self._hook.describe() if self._hook else {"isa": "off"}

    def close(self) -> None:
        if self._batch:
            lib.llama_batch_ext_free(self._batch)
        if self._context:
            lib.llama_free(self._context)
        if self._own_hook:
            self._own_hook.close()
        if self._own_model:
            lib.llama_model_free(self._own_model)
        self._batch = self._context = self._own_model = None
