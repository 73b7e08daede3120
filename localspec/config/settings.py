"""Everything that a runner needs to know, validated and with model names resolved."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, InstanceOf, field_validator

from localspec.config.methods import MODEL_FREE, UNIVERSAL
from localspec.config.options import RequestOptions
from localspec.config.tree import Tree
from localspec.config.validation import Checked, brief
from localspec.engine import Knobs
from localspec.models.ref import ModelRef
from localspec.models.universal_draft import automatic_draft, universal_draft
from localspec.storage import expanded

OnIncompatible = Literal["error", "plain"]
Hybrid = Literal["refuse", "rollback"]
DraftLength = Annotated[int, Field(ge=1, le=256)]
Positive = Annotated[int, Field(ge=1)]
BatchSize = Annotated[int, Field(ge=2)]


class ModelSettings(Checked):
    """Which model to load, and how."""

    ref: InstanceOf[ModelRef]
    knobs: Knobs = Knobs()


class SuffixSettings(Checked):
    """The limits of suffix decoding. These defaults, for "auto", leave a draft's length to the planner."""

    max_tree_depth: Positive | None = None
    max_spec_factor: float | None = None
    min_token_prob: float = 0.0
    max_cached_requests: int = 10_000
    cache: Path | None = None


class SpeculativeSettings(Checked):
    """How to draft. `draft` is the model or head that the user named; "auto" and "mtp" may have none."""

    method: str = "auto"  # one of METHODS
    method_given: bool = False  # False: what `draft` turns out to be decides how it drafts
    draft: ModelSettings | None = None
    draft_knobs: Knobs = Knobs()  # also for the draft that "auto" takes from the registry
    num_speculative_tokens: DraftLength = 16
    length_given: bool = False  # False: a head drafts as many tokens as it can predict
    token_tree: Tree | None = None  # its depth is num_speculative_tokens
    trees: bool = True  # False: the planner drafts only chains
    disable_by_batch_size: BatchSize | None = None  # no drafting while this many requests or more run
    draft_vocab: Literal["auto", "none"] | InstanceOf[Path] = "auto"
    adaptive: bool = True  # False: always draft num_speculative_tokens
    max_model_len: Positive | None = None  # no drafting past this many tokens
    on_incompatible: OnIncompatible = "error"
    hybrid: Hybrid = "refuse"
    recommend_draft: bool = True  # False: "auto" takes no draft from the registry
    prompt_lookup_min: Positive = 1
    prompt_lookup_max: Positive = 32
    suffix: SuffixSettings = SuffixSettings()

    @property
    def model_free(self) -> tuple[str, ...]:
        """The methods in use that need no draft model."""
        return tuple(method for method in MODEL_FREE if self.method in ("auto", method))

    def draft_for(self, target: ModelRef) -> ModelSettings | None:
        """The draft that was asked for or, under "auto", one that is small enough to help."""
        if self.method == "auto" and self.draft is None and self.recommend_draft:
            ref = automatic_draft(target)
            return ModelSettings(ref=ref, knobs=self.draft_knobs) if ref else None
        if self.method == UNIVERSAL and self.draft is None:
            return ModelSettings(ref=universal_draft(), knobs=self.draft_knobs)
        return None if self.method == "none" else self.draft


class RunnerSettings(Checked):
    """The models of one runner and the defaults of its requests."""

    target: ModelSettings
    speculative: SpeculativeSettings = SpeculativeSettings()
    exact: bool | None = None  # True: refuse to run without it. False: give it up for speed on a GPU.
    request: RequestOptions = RequestOptions()
    n_parallel: Annotated[int, Field(ge=1, le=64)] = 1  # requests that share each pass
    prompt_cache: bool = True
    prompt_cache_dir: Path | None = None
    prompt_cache_max_bytes: Positive = 4 << 30  # of that folder
    stream_output: bool = True

    @field_validator("prompt_cache_dir", mode="before")
    @classmethod
    def _a_folder(cls, value: Any) -> Path | None:
        if value is None:
            return None
        if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
            raise ValueError(f"must be a folder's path, not {brief(value)}.")
        folder = expanded(value)
        if os.path.isfile(folder):  # noqa: PTH113 (never raises)
            raise ValueError(f"must be a folder, and {brief(str(value))} is a file.")
        return folder.absolute()

    n_parallel_given: bool = False  # False: a server may trade slots for a longer context
    agent_memory: int | None = None  # a server's bytes, within which an unset context_length grows
    least_context: bool = False  # measurements take a short one, since their peers fill a whole cache at once
    keep_opening: bool = False  # store what the chat template puts before every conversation

    @property
    def wants_gpu(self) -> bool:
        draft = self.speculative.draft.knobs if self.speculative.draft else self.speculative.draft_knobs
        return bool(self.target.knobs.gpu_layers or draft.gpu_layers)
