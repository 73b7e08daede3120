"""Everything that a runner needs to know, validated and with model names resolved."""

from typing import Annotated, Literal

from pydantic import Field, InstanceOf

from localspec.config.request import RequestOptions
from localspec.config.validation import Checked
from localspec.engine.knobs import Knobs
from localspec.models.ref import ModelRef, recommended_draft

Method = Literal["auto", "none", "draft_model"]
OnIncompatible = Literal["error", "plain"]
DraftLength = Annotated[int, Field(ge=1, le=256)]
Positive = Annotated[int, Field(ge=1)]


class ModelSettings(Checked):
    """Which model to load, and how."""

    ref: InstanceOf[ModelRef]
    knobs: Knobs = Knobs()


class SpeculativeSettings(Checked):
    """How to draft. As built from user input, `draft` is set exactly when `method` is "draft_model"."""

    method: Method = "auto"
    draft: ModelSettings | None = None
    draft_knobs: Knobs = Knobs()  # also for the draft that "auto" takes from the registry
    num_speculative_tokens: DraftLength = 16
    adaptive: bool = True  # False: always draft num_speculative_tokens
    max_model_len: Positive | None = None  # no drafting past this many tokens
    on_incompatible: OnIncompatible = "error"

    def draft_for(self, target: ModelRef) -> ModelSettings | None:
        """The draft that was asked for or, under "auto", the one that the registry recommends."""
        if self.method == "auto" and self.draft is None and (ref := recommended_draft(target)):
            return ModelSettings(ref=ref, knobs=self.draft_knobs)
        return None if self.method == "none" else self.draft


class RunnerSettings(Checked):
    """The models of one runner and the defaults of its requests."""

    target: ModelSettings
    speculative: SpeculativeSettings = SpeculativeSettings()
    exact: bool = False  # True: refuse to run when exactness cannot be promised
    request: RequestOptions = RequestOptions()
    prompt_cache: bool = True
    stream_output: bool = True
