"""The things that a benchmark compares, behind one interface."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from localspec.decode.request import Request
from localspec.engine import LlamaModel, StockLlama, on_engine_thread
from localspec.session.session import Session


@dataclass(frozen=True)
class Sample:
    """One reply. The counts of drafting are None where the engine does not report them."""

    tokens: list[int]
    first_token_seconds: float
    decode_seconds: float  # from the first token to the last
    digest: str | None = None
    passes: int | None = None
    drafted: int | None = None
    accepted: int | None = None
    generated: int | None = None  # the engine's own count, where `tokens` only spells its text again

    @property
    def length(self) -> int:
        return self.generated or len(self.tokens)


class Mode(Protocol):
    name: str
    plain: str | None  # the mode whose output this one should equal

    def prepare(self, repeat: int, cold: bool) -> None:
        """Switch to what was learned in this repeat alone, and if `cold`, empty the prompt cache."""

    def run(self, request: Request) -> Sample:
        """Answer the request's prompt with its options."""

    def close(self) -> None: ...


class Ours:
    """localspec with some drafters. Modes of one `Session` share its models, and so its prompt cache."""

    def __init__(self, name: str, loaded: Session, methods: Sequence[str], trees: bool = True) -> None:
        self.name, self.plain = name, "plain" if methods else None
        self._loaded, self._methods, self._trees = loaded, methods, trees
        self._decoders = [loaded.decoder(methods, trees=trees)]
        self.decoder = self._decoders[0]

    def prepare(self, repeat: int, cold: bool) -> None:
        while len(self._decoders) <= repeat:
            self._decoders.append(self._loaded.decoder(self._methods, trees=self._trees))
        self.decoder = self._decoders[repeat]
        for model in self._loaded.models() if cold else ():
            model.rollback(0)

    def run(self, request: Request) -> Sample:
        while not request.finish_reason:
            on_engine_thread(lambda: self.decoder.advance(request), lambda: self._loaded.interrupt(True))
        result, stats = request.chunks[-1].result, request.stats
        assert result
        passes = stats.spec_verify_ct if self._methods else stats.completion_tokens - 1
        counts = passes, stats.spec_draft_token_num, stats.spec_accept_token_num
        return Sample(
            result.token_ids, stats.prefill_seconds, stats.decode_seconds, result.logits_digest, *counts
        )

    def close(self) -> None:
        """The models belong to the caller."""


class Stock:
    """llama-cpp-python's `Llama`, plain or with its prompt lookup."""

    def __init__(self, loaded: Session, lookup: bool) -> None:
        self.name = "stock-lookup" if lookup else "stock"
        self.plain = "stock" if lookup else None
        self._llama = on_engine_thread(lambda: StockLlama(loaded.target.path, loaded.target.knobs, lookup))

    def prepare(self, repeat: int, cold: bool) -> None:
        if cold:
            self._llama.forget()

    def copy_cache_from(self, model: LlamaModel) -> None:
        on_engine_thread(lambda: self._llama.copy_cache_from(model))

    def run(self, request: Request) -> Sample:
        options = request.options
        shared = ("top_k", "top_p", "min_p", "repeat_penalty", "frequency_penalty", "presence_penalty")
        sampling = {name: getattr(options, name) for name in shared} | {"temp": options.temperature}
        tokens, times = on_engine_thread(
            lambda: self._llama.generate(request.tokens, request.remaining, request.sampler.seed, **sampling),
            lambda: setattr(self._llama, "interrupted", True),
        )
        return Sample(tokens, times[0], times[-1] - times[0])

    def close(self) -> None:
        self._llama.close()
