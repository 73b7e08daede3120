"""llama-cpp-python as its users run it: the baseline of the benchmark."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from localspec.engine import ggml
from localspec.engine.kernels import binding
from localspec.engine.knobs import Knobs
from localspec.engine.llama import params
from localspec.engine.llama.model import LlamaModel, copy_cache
from localspec.engine.native import captured_errors, lib, reason
from localspec.errors import CancelledError, EngineError

_LOOKUP_TOKENS = 2  # what its README recommends for CPUs
_SHARED = (
    *("n_ctx", "n_batch", "n_ubatch", "n_threads", "n_threads_batch"),
    *("type_k", "type_v", "rope_freq_base", "rope_freq_scale", "offload_kqv"),
)


class StockLlama:
    """Takes the same settled knobs as our model, so that only the engine differs."""

    def __init__(self, path: Path, knobs: Knobs, lookup: bool = False) -> None:
        self.interrupted = False
        shared = params.context_params(knobs, 1, 1, 0)
        with captured_errors() as errors:
            try:
                self._llama: Any = llama_cpp.Llama(
                    str(path),
                    n_gpu_layers=knobs.gpu_layers,
                    flash_attn=knobs.flash_attn,
                    logits_all=lookup,
                    draft_model=LlamaPromptLookupDecoding(num_pred_tokens=_LOOKUP_TOKENS) if lookup else None,
                    verbose=False,
                    **{name: getattr(shared, name) for name in _SHARED},
                )
            except (ValueError, RuntimeError) as error:
                raise EngineError(f"llama-cpp-python cannot load {path}: {reason(errors)}.") from error

    def forget(self) -> None:
        self._llama.reset()

    def copy_cache_from(self, model: LlamaModel) -> None:
        copy_cache(model, self._llama.ctx)
        self._llama.n_tokens = len(model.tokens)
        self._llama.input_ids[: len(model.tokens)] = model.tokens
        self._llama._requires_eval = True  # it has no logits for them

    def generate(
        self, prompt: Sequence[int], limit: int, seed: int, **sampling: Any
    ) -> tuple[list[int], list[float]]:
        """Up to `limit` tokens, and the seconds from the call to each."""
        vocab = lib.llama_model_get_vocab(self._llama.model)
        self._llama.set_seed(seed % 2**32)
        tokens, times, started = [], [], time.perf_counter()
        for token in self._llama.generate(prompt, **sampling):
            tokens.append(token)
            times.append(time.perf_counter() - started)
            if self.interrupted:
                raise CancelledError("The benchmark was cancelled.")
            if len(tokens) == limit or lib.llama_vocab_is_eog(vocab, token):
                break
        return tokens, times

    def close(self) -> None:
        self._llama.close()


def unused_instructions() -> str | None:
    """Instructions that this CPU has and llama.cpp was built without, as in a portable wheel."""
    available = binding.instruction_sets()
    for ours, name in (("avx2", "avx2"), ("neon", "dotprod")):
        if ours in available and not ggml.function(f"ggml_cpu_has_{name}")():
            return name.upper()
    return None
