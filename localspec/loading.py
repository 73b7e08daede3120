"""From settings to loaded models: the gate, downloads, the self-test and the drafters."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from localspec.config.request import RequestOptions
from localspec.config.settings import ModelSettings, RunnerSettings
from localspec.config.tuned import InForce, in_force
from localspec.decode.loop import Decoder
from localspec.decode.planner import Planner
from localspec.decode.request import Request
from localspec.drafters.base import Drafter
from localspec.drafters.draft_model import DraftModel
from localspec.drafters.ngram import Ngram
from localspec.drafters.recycle import Recycle
from localspec.drafters.reply_cache import ReplyCache
from localspec.drafters.suffix import Suffix
from localspec.engine import params, selftest
from localspec.engine.header import read_header
from localspec.engine.model import LlamaModel
from localspec.engine.worker import on_engine_thread
from localspec.errors import IncompatibleError, LocalSpecError
from localspec.models.fetch import fetch
from localspec.models.gate import judge, require_runnable
from localspec.models.progress import Progress
from localspec.text.prompt import Messages, PromptEncoder

log = logging.getLogger("localspec")


class Loaded:
    """The models of one runner. Make it on the engine's thread."""

    def __init__(
        self, chosen: InForce, speculate: bool, path: Path, draft: tuple[ModelSettings, Path] | None
    ) -> None:
        started = time.perf_counter()
        self.settings = settings = chosen.settings
        self._timings, self._tuned_file = chosen.timings, chosen.file
        self.draft_name = draft[0].ref.name if draft else None
        rows = settings.speculative.num_speculative_tokens + 1 if speculate else 1
        self.target = LlamaModel(path, settings.target.knobs, max(rows, selftest.ROWS))
        self.draft: LlamaModel | None = None
        self._stored: tuple[ReplyCache, Suffix] | None = None
        try:
            self.exact = _check_exact(settings, self.target)
            if draft:
                self.draft = _open_draft(settings, *draft, self.target)
            model_free = settings.speculative.model_free if speculate else ()
            self.methods = (*model_free, "draft_model") if draft else model_free
            self._pass_seconds = _one_row_seconds(self.target) if self.methods else 0.0
            self._step_seconds = _one_row_seconds(self.draft) if self.draft else 0.0
        except BaseException:
            self.close()
            raise
        self._prompts = PromptEncoder(self.target.vocabulary, self.target.context_length)
        self.seconds = time.perf_counter() - started

    def request(self, prompt: str | Messages, options: RequestOptions) -> Request:
        tokens, target = self._prompts.encode(prompt, options), self.target
        request = Request(tokens, options, target.vocabulary, target.context_length, exact=self.exact)
        request.stats.load_seconds = self.seconds
        return request

    def decoder(self, methods: Sequence[str] | None = None) -> Decoder:
        """A decoder with fresh drafters for these methods, by default all that the settings call for."""
        speculative = self.settings.speculative
        drafters = [self._drafter(method) for method in (self.methods if methods is None else methods)]
        planner = Planner(
            drafters,
            self._pass_seconds,
            speculative.num_speculative_tokens,
            adaptive=speculative.adaptive,
            max_length=speculative.max_model_len,
            timings=self._timings,
        )
        return Decoder(self.target, planner if drafters else None, reuse_prompts=self.settings.prompt_cache)

    def lasting_decoder(self) -> Decoder:
        """The decoder for a user's requests: it starts from the suffix cache, and `close` saves that."""
        decoder, path = self.decoder(), self.settings.speculative.suffix.cache
        for drafter in decoder.planner.drafters if decoder.planner else ():
            if path and isinstance(drafter, Suffix):
                tokens = self.target.header.metadata["tokenizer.ggml.tokens"]
                cache = ReplyCache(path, tokens.raw(), self.target.n_vocab)
                drafter.remember(cache.read())
                self._stored = cache, drafter
        return decoder

    def _drafter(self, method: str) -> Drafter:
        speculative = self.settings.speculative
        if method == "ngram":
            return Ngram(speculative.prompt_lookup_min, speculative.prompt_lookup_max)
        if method == "suffix":
            return Suffix(speculative.suffix)
        if method == "recycle":
            return Recycle()
        assert self.draft
        return DraftModel(self.draft, self.target.n_vocab, self._step_seconds, self.settings.prompt_cache)

    def models(self) -> list[LlamaModel]:
        return [self.target, self.draft] if self.draft else [self.target]

    def interrupt(self, on: bool) -> None:
        for model in self.models():
            model.interrupt(on)

    def close(self) -> None:
        for model in self.models():
            model.close()
        if self._stored:
            (cache, suffix), self._stored = self._stored, None
            cache.write(suffix.replies())

    def describe(self) -> dict[str, Any]:
        speculative = self.settings.speculative
        return {
            "method": speculative.method if self.methods else "none",
            "drafters": list(self.methods),
            "exact": self.exact,
            "n_draft": speculative.num_speculative_tokens,
            "adaptive": speculative.adaptive,
            "tuned": self._tuned_file and str(self._tuned_file),
            "target": _describe(self.target, self.settings.target.ref.name),
            "draft": self.draft and _describe(self.draft, self.draft_name),
        }


def _describe(model: LlamaModel, name: str | None) -> dict[str, Any]:
    return {
        "name": name,
        "path": str(model.path),
        "architecture": model.header.metadata.get("general.architecture"),
        "settings": model.knobs.model_dump(mode="json"),
        "kernels": model.kernel_paths(),
    }


def load(settings: RunnerSettings, progress: Progress | None) -> Loaded:
    """Fetch and load what the settings name. On failure nothing stays loaded."""
    chosen = in_force(settings)
    speculate, draft = settings.speculative.method != "none", chosen.draft
    # The gate is asked twice: from recorded facts, to refuse before a long download, and then from the files.
    if speculate:
        speculate, draft = _admit(settings, draft)
    target_path = fetch(settings.target.ref, progress)
    require_runnable(target_path)
    draft, draft_path = _fetch_draft(settings, draft, progress)
    if speculate:
        speculate, draft = _admit(settings, draft)
    drafting = (draft, draft_path) if draft and draft_path else None
    return on_engine_thread(lambda: Loaded(chosen, speculate, target_path, drafting))


def _admit(settings: RunnerSettings, draft: ModelSettings | None) -> tuple[bool, ModelSettings | None]:
    """Whether to speculate, and with which draft model."""
    speculative, target = settings.speculative, settings.target.ref
    verdict = judge(target, draft.ref if draft else None)
    if verdict.ok:
        return True, draft
    reason = verdict.reason.rstrip(".")
    asked_for = speculative.method != "auto" or speculative.draft is not None
    if asked_for and speculative.on_incompatible == "error":
        raise IncompatibleError(f"{reason}. Use --method none, or on_incompatible: plain, to run it plainly.")
    if speculative.method == "auto" and draft and judge(target, None).ok:
        log.warning("%s. The %sdraft model is not used.", reason, "" if asked_for else "recommended ")
        return True, None
    log.warning("%s. Running without speculation.", reason)
    return False, None


def _fetch_draft(
    settings: RunnerSettings, draft: ModelSettings | None, progress: Progress | None
) -> tuple[ModelSettings | None, Path | None]:
    try:
        return draft, fetch(draft.ref, progress) if draft else None
    except LocalSpecError as error:
        if settings.speculative.draft:
            raise
        log.warning("The recommended draft model is not used. %s", error)
        return None, None


def _check_exact(settings: RunnerSettings, target: LlamaModel) -> bool:
    reason = selftest.why_not_exact(target)
    if reason is None:
        return True
    message = f"Exact output cannot be promised for {settings.target.ref.name}, because {reason}."
    if settings.exact:
        raise IncompatibleError(f"{message} Turn exact off to run it anyway.")
    log.warning("%s", message)
    return False


def _open_draft(settings: RunnerSettings, draft: ModelSettings, path: Path, target: LlamaModel) -> LlamaModel:
    """Unless it has its own, a draft takes the target's threads and as much context as it can use."""
    context = min(target.context_length, settings.speculative.max_model_len or target.context_length)
    inherited = {
        "context_length": draft.knobs.context_length
        or min(context, params.longest_context(read_header(path))),
        "n_threads": draft.knobs.n_threads or target.knobs.n_threads,
    }
    return LlamaModel(path, draft.knobs.model_copy(update=inherited))


def _one_row_seconds(model: LlamaModel) -> float:
    started = time.perf_counter()
    model.score([0], 1)
    seconds = time.perf_counter() - started
    model.rollback(0)
    return seconds
