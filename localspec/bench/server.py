"""A llama-server as benchmark modes: plain, with a draft model and with n-grams."""

import statistics
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from localspec.bench.modes import Sample
from localspec.bench.server_dialects import MODES, dialect_of
from localspec.bench.server_process import ServerProcess
from localspec.config.options import RequestOptions
from localspec.decode.request import Request
from localspec.engine import LlamaModel, Vocabulary
from localspec.errors import EngineError
from localspec.session.session import Session

_SEARCH_PROMPTS = (  # raw, because a chat template would double the time spent reading them
    "The main reason that bread rises is",
    'Original:\nfor row in rows:\n    print(row.name, row.size, sep=", ")\ntotal = len(rows)\n\n'
    "Exact copy:\nfor row",
)
_SEARCH_TOKENS = 20
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_PENALTIES = ("repeat_penalty", "frequency_penalty", "presence_penalty")


@dataclass(frozen=True)
class Trial:
    settings: str
    tokens_per_second: float


def server_modes(loaded: Session) -> list[str]:
    """llama-server's draft must have the target's tokenizer."""
    return [name for name in MODES if "draft_model" in loaded.methods or name != "server-draft"]


class Server:
    """Tries the mode's settings, then keeps a server running with the fastest."""

    def __init__(
        self,
        name: str,
        loaded: Session,
        binary: Path,
        options: RequestOptions,
        advance: Callable[[int, int], None],
    ) -> None:
        self.name, self.plain = name, None if name == "server" else "server"
        self._binary, self._vocabulary = binary, loaded.target.vocabulary
        self.dialect = dialect_of(binary)
        self._arguments = _target_arguments(loaded.target) + self.dialect.fixed.split()
        if name == "server-draft" and loaded.draft:
            self._arguments += _draft_arguments(loaded.draft)
            if self.dialect.drafts_from_one_batch:
                self._arguments += ["--batch-size", str(loaded.target.knobs.context_length)]
        self.trials = self._search(loaded, options, advance) if self.plain else []
        best = max(self.trials, key=lambda trial: trial.tokens_per_second, default=None)
        self.settings = best.settings if best else ""
        self._cold = True
        self._process = self._start(self.settings)

    def prepare(self, repeat: int, cold: bool) -> None:
        self._cold = cold
        if repeat and "ngram-mod" in self.settings:  # its table would recall the last repeat's reply
            self._process.close()
            self._process = self._start(self.settings)

    def run(self, request: Request) -> Sample:
        cold, self._cold = self._cold, False
        return _ask(self._process, request, cold, self._vocabulary)

    def close(self) -> None:
        self._process.close()

    def _start(self, settings: str) -> ServerProcess:
        return ServerProcess(self._binary, [*self._arguments, *settings.split()])

    def _search(
        self, loaded: Session, options: RequestOptions, advance: Callable[[int, int], None]
    ) -> list[Trial]:
        short = RequestOptions(
            max_tokens=_SEARCH_TOKENS, raw=True, seed=options.seed or 0, **_sampling(options)
        )
        requests = [loaded.request(prompt, short) for prompt in _SEARCH_PROMPTS]
        trials: list[Trial] = []
        choices = self.dialect.settings[self.name]
        for settings in choices:
            advance(len(trials), len(choices))
            with closing(self._start(settings)) as process:
                samples = [_ask(process, request, True, self._vocabulary) for request in requests]
            speeds = [(s.length - 1) / s.decode_seconds for s in samples if s.length > 1]
            trials.append(Trial(settings, statistics.geometric_mean(speeds) if speeds else 0.0))
        advance(1, 1)
        return trials


def _sampling(options: RequestOptions) -> dict[str, Any]:
    """The options that llama-server takes under our names."""
    return {name: getattr(options, name) for name in (*_SAMPLING, *_PENALTIES)}


def _ask(process: ServerProcess, request: Request, cold: bool, vocabulary: Vocabulary) -> Sample:
    answer = process.complete(
        {
            "prompt": request.tokens,
            "n_predict": request.remaining,
            "seed": request.sampler.seed % (2**32 - 1),  # the top value means "random"
            "cache_prompt": not cold,
            "return_tokens": True,
            **_sampling(request.options),
        }
    )
    try:
        timings = answer["timings"]
        if "tokens" in answer:
            tokens, generated = list(answer["tokens"]), None
        else:  # ik_llama.cpp gives only text
            tokens, generated = vocabulary.continuation(answer["content"]), int(timings["predicted_n"])
        drafted, accepted = timings.get("draft_n", 0), timings.get("draft_n_accepted", 0)
        # predicted_ms starts once the first token is sampled, so it covers n - 1 tokens, as our time does.
        seconds = timings["prompt_ms"] / 1000, timings["predicted_ms"] / 1000
    except (KeyError, TypeError, AttributeError):
        raise EngineError("llama-server answered without tokens or timings. Try a newer build.") from None
    decoded = (generated or len(tokens)) - 1
    return Sample(
        tokens, *seconds, None, max(decoded - accepted, min(decoded, 1)), drafted, accepted, generated
    )


def _target_arguments(model: LlamaModel) -> list[str]:
    knobs = model.knobs
    values = {
        "--model": model.path.absolute(),
        "--threads": knobs.n_threads,
        "--threads-batch": knobs.n_threads,
        "--ctx-size": knobs.context_length,
        "--batch-size": knobs.n_batch,
        "--ubatch-size": knobs.n_ubatch,
        "--cache-type-k": knobs.cache_type_k,
        "--cache-type-v": knobs.cache_type_v,
        "--flash-attn": "on" if knobs.flash_attn else "off",
        "--gpu-layers": _layers(model),
        "--rope-freq-base": knobs.rope_freq_base or None,
        "--rope-freq-scale": knobs.rope_freq_scale or None,
        "--parallel": 1,
        "--cache-ram": 0,  # one cached prompt, as in the other modes
    }
    if knobs.gpu_layers:
        split = ",".join(map(str, knobs.tensor_split)) or None
        values |= {"--split-mode": knobs.split_mode, "--main-gpu": knobs.main_gpu, "--tensor-split": split}
    switches = ["--mlock"] * knobs.use_mlock + ["--no-kv-offload"] * (not knobs.offload_kqv)
    return [str(word) for pair in values.items() if pair[1] is not None for word in pair] + switches


def _draft_arguments(model: LlamaModel) -> list[str]:
    values = {
        "--model-draft": model.path.absolute(),
        "--threads-draft": model.knobs.n_threads,
        "--cache-type-k-draft": model.knobs.cache_type_k,
        "--cache-type-v-draft": model.knobs.cache_type_v,
        "--gpu-layers-draft": _layers(model),
    }
    return [str(word) for pair in values.items() for word in pair]


def _layers(model: LlamaModel) -> int | str:
    return "all" if model.knobs.gpu_layers < 0 else model.knobs.gpu_layers
