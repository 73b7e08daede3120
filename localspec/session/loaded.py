"""The loaded models of one runner, with the makers of its requests and decoders."""

import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from localspec.config.request import RequestOptions
from localspec.decode.loop import PROMPT_CHUNK, Decoder
from localspec.decode.prepare import RequestMaker
from localspec.decode.request import Request
from localspec.drafters.reply_cache import ReplyCache
from localspec.drafters.suffix import Replies
from localspec.engine import params, selftest
from localspec.engine.header import read_header
from localspec.engine.model import LlamaModel
from localspec.errors import IncompatibleError
from localspec.planner.tuning import InForce
from localspec.session.drafting import Drafting, Source, wanted_branches, wanted_rows
from localspec.text.prompt import Messages

log = logging.getLogger("localspec")


class Loaded:
    """Make it on the engine's thread."""

    def __init__(self, chosen: InForce, speculate: bool, path: Path, source: Source | None) -> None:
        started = time.perf_counter()
        self.settings = settings = chosen.settings
        self._timings, self._tuned_file = chosen.timings, chosen.file
        self._drafting: Drafting | None = None
        self._stored: tuple[ReplyCache, Replies] | None = None
        self.slots = settings.n_parallel
        branches = wanted_branches(settings, self.slots) if speculate else 0
        if reason := params.why_rows_cannot_mix(settings.target.knobs, read_header(path), self.slots):
            self._keep_rows_apart(reason, speculate)
            branches = 0
        self.target = target = LlamaModel(
            path,
            settings.target.knobs,
            max(wanted_rows(settings, self.slots, source) if speculate else self.slots, selftest.ROWS),
            slots=self.slots,
            branches=branches,
            load_mtp=bool(source and source.method == "mtp" and source.path == path),
        )
        try:
            self.exact = self._check_exact()
            if len(target.cached) < self.slots:
                self._keep_rows_apart("it is a hybrid or recurrent model", speculate)
            elif self.exact and (self.slots > 1 or branches) and not selftest.can_mix_rows(target):
                self._keep_rows_apart("its logits would depend on the rest of the pass", speculate)
                target.max_branches = 0
            if speculate:
                self._drafting = Drafting(settings, target, self.slots, source)
            self._requests = RequestMaker(target.vocabulary, target.context_length, self.exact)
        except BaseException:
            self.close()
            raise
        self.methods = self._drafting.methods if self._drafting else ()
        self.draft = self._drafting.model if self._drafting else None
        self.seconds = time.perf_counter() - started

    def _keep_rows_apart(self, reason: str, speculate: bool) -> None:
        name = self.settings.target.ref.name
        if self.slots > 1:
            log.warning("%s runs one request at a time, whatever n_parallel says, because %s.", name, reason)
        if speculate and self.settings.speculative.token_tree:
            log.warning("%s verifies one branch of speculative_token_tree, because %s.", name, reason)
        self.slots = 1

    def _check_exact(self) -> bool:
        reason = selftest.why_not_exact(self.target)
        if reason is None:
            return True
        message = f"Exact output cannot be promised for {self.settings.target.ref.name}, because {reason}."
        if self.settings.exact:
            raise IncompatibleError(f"{message} Turn exact off to run it anyway.")
        log.warning("%s", message)
        return False

    def request(self, prompt: str | Messages, options: RequestOptions) -> Request:
        request = self._requests.make(prompt, options)
        request.stats.load_seconds = self.seconds
        return request

    def decoder(
        self,
        methods: Sequence[str] | None = None,
        *,
        trees: bool = True,
        replies: Replies | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> Decoder:
        """A decoder with fresh drafters for these methods, by default all that the settings call for."""
        methods, target = self.methods if methods is None else methods, self.target
        drafting = self._drafting if methods else None
        # Our kernels take a few rows at a time anyway. A GPU and a mixture of experts want large batches.
        tiled = target.hook and not target.header.metadata.get(f"{target.header.architecture}.expert_count")
        return Decoder(
            target,
            drafting.planner(methods, self._timings, replies, trees=trees) if drafting else None,
            slots=self.slots,
            reuse_prompts=self.settings.prompt_cache,
            prompt_chunk=PROMPT_CHUNK if tiled else max(target.knobs.n_batch, PROMPT_CHUNK),
            progress=progress,
        )

    def lasting_decoder(self, progress: Callable[[int, int], None] | None = None) -> Decoder:
        """The decoder for a user's requests: it starts from the suffix cache, and `close` saves that."""
        suffix = self.settings.speculative.suffix
        replies = Replies(suffix)
        if suffix.cache and "suffix" in self.methods:
            tokens = self.target.header.metadata["tokenizer.ggml.tokens"]
            cache = ReplyCache(suffix.cache, tokens.raw(), self.target.n_vocab)
            replies.remember(cache.read())
            self._stored = cache, replies
        return self.decoder(replies=replies, progress=progress)

    def models(self) -> list[LlamaModel]:
        return [self.target, self.draft] if self.draft else [self.target]

    def interrupt(self, on: bool) -> None:
        self.target.interrupt(on)
        if self._drafting:
            self._drafting.interrupt(on)

    def close(self) -> None:
        if self._drafting:
            self._drafting.close()
        self.target.close()
        if self._stored:
            (cache, replies), self._stored = self._stored, None
            cache.write(replies.all())

    def describe(self) -> dict[str, Any]:
        speculative, drafting = self.settings.speculative, self._drafting
        source = drafting.source if drafting else None
        method = speculative.method if drafting else "none"
        facts: dict[str, Any] = {
            "method": source.method if source and method != "auto" else method,
            "drafters": list(self.methods),
            "exact": self.exact,
            "n_parallel": self.slots,
            "n_draft": drafting.depth if drafting else speculative.num_speculative_tokens,
            "adaptive": speculative.adaptive,
            "trees": self.target.max_branches > 0,
            "tuned": self._tuned_file and str(self._tuned_file),
            "target": _describe(self.target, self.settings.target.ref.name),
            "draft": None,
            "head": None,
        }
        if drafting and source and drafting.model:
            trimmed = drafting.vocabulary and drafting.vocabulary.describe()
            facts["draft"] = _describe(drafting.model, source.name) | {"vocabulary": trimmed}
        elif drafting and source and drafting.head:
            facts["head"] = {"name": source.name, "path": str(source.path), **drafting.head.describe()}
        return facts


def _describe(model: LlamaModel, name: str) -> dict[str, Any]:
    return {
        "name": name,
        "path": str(model.path),
        "architecture": model.header.architecture,
        "settings": model.knobs.model_dump(mode="json"),
        "kernels": model.kernel_paths(),
    }
