"""From settings to loaded models: the gate, downloads, the self-test and the drafters."""

import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from localspec.config.settings import ModelSettings, RunnerSettings
from localspec.decode.loop import Decoder
from localspec.decode.planner import Planner
from localspec.drafters.base import Drafter
from localspec.drafters.draft_model import DraftModel
from localspec.engine import params, selftest
from localspec.engine.header import read_header
from localspec.engine.model import LlamaModel
from localspec.engine.worker import on_engine_thread
from localspec.errors import IncompatibleError, LocalSpecError
from localspec.models.fetch import fetch
from localspec.models.gate import judge, require_runnable
from localspec.models.progress import Progress

log = logging.getLogger("localspec")


@dataclass
class Loaded:
    settings: RunnerSettings
    target: LlamaModel
    draft: LlamaModel | None
    draft_name: str | None
    decoder: Decoder
    exact: bool
    seconds: float  # without downloads

    def interrupt(self, on: bool) -> None:
        for model in filter(None, (self.target, self.draft)):
            model.interrupt(on)

    def close(self) -> None:
        for model in filter(None, (self.draft, self.target)):
            model.close()

    def describe(self) -> dict[str, Any]:
        speculative, planner = self.settings.speculative, self.decoder.planner
        return {
            "method": speculative.method if planner else "none",
            "drafters": [drafter.name for drafter in planner.drafters] if planner else [],
            "exact": self.exact,
            "n_draft": speculative.num_speculative_tokens,
            "adaptive": speculative.adaptive,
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
    speculate = settings.speculative.method != "none"
    draft = settings.speculative.draft_for(settings.target.ref)
    # The gate is asked twice: from recorded facts, to refuse before a long download, and then from the files.
    if speculate:
        speculate, draft = _admit(settings, draft)
    target_path = fetch(settings.target.ref, progress)
    require_runnable(target_path)
    draft, draft_path = _fetch_draft(settings, draft, progress)
    if speculate:
        speculate, draft = _admit(settings, draft)
    return on_engine_thread(lambda: _open(settings, speculate, target_path, draft, draft_path))


def _admit(settings: RunnerSettings, draft: ModelSettings | None) -> tuple[bool, ModelSettings | None]:
    """Whether to speculate, and with which draft model."""
    speculative, target = settings.speculative, settings.target.ref
    verdict = judge(target, draft.ref if draft else None)
    if verdict.ok:
        return True, draft
    reason = verdict.reason.rstrip(".")
    if speculative.method != "auto" and speculative.on_incompatible == "error":
        raise IncompatibleError(f"{reason}. Use --method none, or on_incompatible: plain, to run it plainly.")
    if speculative.method == "auto" and draft and judge(target, None).ok:
        log.warning("%s. The recommended draft model is not used.", reason)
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


def _open(
    settings: RunnerSettings,
    speculate: bool,
    target_path: Path,
    draft: ModelSettings | None,
    draft_path: Path | None,
) -> Loaded:
    started, speculative = time.perf_counter(), settings.speculative
    with ExitStack() as undo:
        rows = max(speculative.num_speculative_tokens + 1 if speculate else 1, selftest.ROWS)
        target = LlamaModel(target_path, settings.target.knobs, rows)
        undo.callback(target.close)
        exact = _check_exact(settings, target)

        drafters: list[Drafter] = []
        draft_model = None
        if draft and draft_path:
            draft_model = _open_draft(settings, draft, draft_path, target)
            undo.callback(draft_model.close)
            step = _one_row_seconds(draft_model)
            drafters.append(DraftModel(draft_model, target.n_vocab, step, settings.prompt_cache))
        planner = None
        if drafters:
            planner = Planner(
                drafters,
                _one_row_seconds(target),
                speculative.num_speculative_tokens,
                adaptive=speculative.adaptive,
                max_length=speculative.max_model_len,
            )
        decoder = Decoder(target, planner, reuse_prompts=settings.prompt_cache)
        undo.pop_all()
    name = draft.ref.name if draft else None
    return Loaded(settings, target, draft_model, name, decoder, exact, time.perf_counter() - started)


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
