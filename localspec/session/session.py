"""A loaded plan: the models of one runner, and the maker of its requests and decoders."""

import logging
import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from localspec.cache.disk import DiskCache, open_disk_cache, open_opening_cache
from localspec.cache.policy import PromptCache
from localspec.config.methods import DRAFT_MODELS
from localspec.config.options import RequestOptions
from localspec.decode.loop import PROMPT_CHUNK, Decoder
from localspec.decode.prepare import RequestMaker
from localspec.decode.request import Request
from localspec.drafters.reply_cache import ReplyCache
from localspec.drafters.suffix import Replies, Suffix
from localspec.engine import (
    GPU_DIFFERS,
    SELFTEST_ROWS,
    SHAPE_ROWS,
    LlamaModel,
    ModelFile,
    Watch,
    can_mix_rows,
    decoded_bits,
    meanwhile,
    why_rows_cannot_mix,
)
from localspec.errors import IncompatibleError
from localspec.gguf_header import read_header
from localspec.heads import target_needs
from localspec.models.external import modelfile
from localspec.session.defaults import Defaults
from localspec.session.fitting import estimate
from localspec.session.plan import Plan
from localspec.session.promises import Promises
from localspec.session.speculator import Drafters, Speculator, read_draft_model, wanted_branches, wanted_rows
from localspec.text.prompt import Messages

log = logging.getLogger("localspec")

_GIVE_UP = "--no-exact allows that."


class HeadNotExact(IncompatibleError):
    """The target must be loaded again without its head."""


def _read_models(
    plan: Plan, rows: int, branches: int, load_mtp: bool
) -> tuple[LlamaModel, LlamaModel | None]:
    """The target and any draft model, not yet started. Reading takes one thread, so both go at once."""
    source, targets, drafts = plan.source, list[LlamaModel](), list[LlamaModel]()
    knobs = plan.settings.target.knobs

    def read_draft() -> None:
        if source and source.method in DRAFT_MODELS:
            drafts.append(read_draft_model(plan, source))

    at_once = source and not (knobs.gpu_layers or source.knobs.gpu_layers)
    try:
        with meanwhile(read_draft) if at_once else nullcontext():
            targets.append(
                LlamaModel(
                    plan.path,
                    knobs,
                    rows,
                    branches=branches,
                    load_mtp=load_mtp,
                    snapshots=plan.snapshots,
                    repack=plan.repack,
                    slots=0,
                )
            )
        if not at_once:
            read_draft()
    except BaseException:
        for model in targets + drafts:
            model.close()
        raise
    return targets[0], drafts[0] if drafts else None


class Session:
    """The self-tested target of a fetched plan, with its speculator. `load` makes one."""

    def __init__(self, plan: Plan) -> None:
        started = time.perf_counter()
        settings, speculate, path, source = plan.settings, plan.speculate, plan.path, plan.source
        self.plan, self.settings, self.methods = plan, settings, plan.methods
        self.speculator: Speculator | None = None
        self._stored: tuple[ReplyCache, Replies] | None = None
        self._disk: DiskCache | None = None
        self.slots = settings.n_parallel
        branches = wanted_branches(settings, self.slots) if speculate else 0
        on_gpu = "it is exact on a GPU only so (--no-exact gives that up)" if plan.exact_on_gpu else None
        if reason := on_gpu or why_rows_cannot_mix(settings.target.knobs, read_header(path), self.slots):
            self._keep_rows_apart(reason)
            branches = 0
        head_rows, load_mtp = target_needs(source.method, source.path, path) if source else (0, False)
        rows = wanted_rows(settings, self.slots, head_rows) if speculate else self.slots
        target, self.draft = _read_models(plan, max(rows, SELFTEST_ROWS), branches, load_mtp)
        self.target, self.files = target, Watch([])
        try:
            target.start(self.slots)
            self.files = Watch([*target.header.shards, *(read_header(source.path).shards if source else ())])
            self._memory, self.defaults = estimate(plan, 0), Defaults(settings, target.header)
            examples = modelfile(settings.target.ref.manifest).messages
            target.one_shape = plan.exact_on_gpu and not target.state and target.knobs.n_ubatch >= SHAPE_ROWS
            self.promises = Promises(target, settings.target.ref.name, settings.exact)
            exact = self.promises.now().exact
            if target.state:
                self._keep_rows_apart("it is a hybrid or recurrent model")
            elif exact and (self.slots > 1 or branches) and not can_mix_rows(target):
                self._keep_rows_apart("its logits would depend on the rest of the pass")
                target.max_branches = 0
            self._requests = RequestMaker(
                target.vocabulary, target.context_length, self.promises.checked, examples
            )
            if folder := settings.prompt_cache_dir:
                self._disk = open_disk_cache(target, exact, folder, settings.prompt_cache_max_bytes)
            elif settings.keep_opening and settings.prompt_cache and exact:
                self._disk = open_opening_cache(target, self._requests.opening(self.defaults.options))
            untapped = (
                decoded_bits(target, drafts=False) if target.one_shape and source and not self.draft else None
            )
            if speculate and (exact or not plan.exact_on_gpu):
                with self.files.reading():
                    self.speculator = Speculator(plan, target, self.draft, self.slots)
            if (
                untapped and exact and untapped != decoded_bits(target, drafts=True)
            ):  # a head changes the graph
                raise HeadNotExact(
                    f"{settings.target.ref.name} is not exact with this head: {GPU_DIFFERS}. {_GIVE_UP}"
                )
            if plan.exact_on_gpu and not exact:
                self._go_plain()
        except BaseException:
            self.close()
            raise
        self.seconds = time.perf_counter() - started

    def _go_plain(self) -> None:
        self.target.one_shape, self.methods = False, ()
        if self.draft:
            self.draft.close()
            self.draft = None
        if self.plan.speculate:
            self.plan = self.plan.plainly(f"A draft could change its output. {_GIVE_UP}")

    def _keep_rows_apart(self, reason: str) -> None:
        name = self.settings.target.ref.name
        if self.slots > 1:
            log.warning("%s runs one request at a time, whatever n_parallel says, because %s.", name, reason)
        if self.plan.speculate and self.settings.speculative.token_tree:
            log.warning("%s verifies one branch of speculative_token_tree, because %s.", name, reason)
        self.slots = 1

    def request(self, prompt: str | Messages, options: RequestOptions) -> Request:
        request = self._requests.make(prompt, options)
        request.stats.load_seconds = self.seconds
        return request

    def count(self, prompt: str | Messages, options: RequestOptions) -> int:
        return self._requests.count(prompt, options)

    def fit(self, messages: Messages, options: RequestOptions, room: int | None = None) -> Messages:
        return self._requests.fit(messages, options, room)

    def decoder(self, methods: Sequence[str] | None = None, *, trees: bool = True) -> Decoder:
        """A decoder with fresh drafters for these methods, by default all of the plan's."""
        return self._decoder(self._drafters(self.methods if methods is None else methods), trees)

    def lasting_decoder(self) -> Decoder:
        """The decoder for a user's requests: it starts from what is stored, and `close` updates that."""
        drafters, file = self._drafters(self.methods), self.settings.speculative.suffix.cache
        if file and "suffix" in drafters:
            suffix, tokens = drafters["suffix"][0], self.target.header.metadata["tokenizer.ggml.tokens"]
            assert isinstance(suffix, Suffix)
            stored = ReplyCache(file, tokens.raw(), self.target.n_vocab)
            suffix.replies.remember(stored.read())
            self._stored = stored, suffix.replies
        cache = PromptCache(self.target, self._disk) if self.settings.prompt_cache else None
        decoder = self._decoder(drafters, True, cache)
        if self.speculator and decoder.planner and self.settings.speculative.adaptive:
            self.speculator.recall(decoder.planner)
        return decoder

    def _drafters(self, methods: Sequence[str]) -> Drafters:
        return {method: self.speculator.drafters(method) for method in methods} if self.speculator else {}

    def _decoder(self, drafters: Drafters, trees: bool, cache: PromptCache | None = None) -> Decoder:
        target = self.target
        # Our kernels take a few rows at a time anyway. A GPU and a mixture of experts want large batches.
        tiled = not (target.declined or target.header.count("expert_count"))
        return Decoder(
            target,
            self.speculator.planner(drafters, trees) if self.speculator and drafters else None,
            slots=self.slots,
            reuse_prompts=self.settings.prompt_cache,
            prompt_chunk=PROMPT_CHUNK if tiled else max(target.knobs.n_batch, PROMPT_CHUNK),
            cache=cache,
        )

    def models(self) -> list[LlamaModel]:
        return [self.target, self.draft] if self.draft else [self.target]

    def interrupt(self, on: bool) -> None:
        self.target.interrupt(on)
        if self.speculator:
            self.speculator.interrupt(on)

    def close(self) -> None:
        if self.speculator:
            self.speculator.close()
        for model in reversed(self.models()):
            model.close()
        if self._disk:
            self._disk.files.close()
        self.files.close()
        if self._stored:
            (cache, replies), self._stored = self._stored, None
            cache.write(replies.all())

    def describe(self) -> dict[str, Any]:
        speculative, speculator = self.settings.speculative, self.speculator
        source, folder = self.plan.source, self.settings.prompt_cache_dir
        method = speculative.method if speculator else "none"
        facts: dict[str, Any] = {
            "method": source.method if source and method != "auto" else method,
            "drafters": list(self.methods),
            **self.promises.now()._asdict(),
            "n_parallel": self.slots,
            "n_draft": speculator.depth if speculator else speculative.num_speculative_tokens,
            "adaptive": speculative.adaptive,
            "trees": self.target.max_branches > 0,
            "prompt_cache_dir": self._disk and folder and str(folder),
            "tuned": self.plan.tuned_file and str(self.plan.tuned_file),
            "target": describe_model(self.target, self.settings.target.ref.name),
            "draft": None,
            "memory": self._memory.describe(),
            "head": None,
            "defaults": {
                "context_length": {"value": self.target.context_length, "source": self.plan.context_source},
                **self.defaults.describe(),
            },
        }
        if speculator and source and speculator.model:
            trimmed = speculator.vocabulary and speculator.vocabulary.describe()
            facts["draft"] = describe_model(speculator.model, source.name) | {"vocabulary": trimmed}
        elif speculator and source and speculator.head:
            facts["head"] = {"name": source.name, "path": str(source.path), **speculator.head.describe()}
            facts["head"]["vocabulary"] = speculator.vocabulary and speculator.vocabulary.describe()
        return facts


def describe_model(model: ModelFile, name: str) -> dict[str, Any]:
    return {
        "name": name,
        "path": str(model.path),
        "architecture": model.header.architecture,
        "settings": model.knobs.model_dump(mode="json"),
        "kernels": model.kernel_paths(),
    }
