"""The options of one request, and the keyword arguments that `Runner` takes."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field, ValidationInfo, field_validator

from localspec.config.validation import Checked

Penalty = Annotated[float, Field(ge=-2, le=2)]


class RequestOptions(Checked):
    """How to choose tokens and when to stop."""

    max_tokens: Annotated[int, Field(ge=1)] | None = None  # None: until the end token or a full context
    temperature: Annotated[float, Field(ge=0)] = 0.7  # 0: greedy
    top_k: Annotated[int, Field(ge=0)] = 0  # 0: off
    top_p: Annotated[float, Field(gt=0, le=1)] = 0.9
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: Annotated[int, Field(ge=0, le=2**64 - 1)] | None = None  # None: a new one for each request
    repeat_penalty: Annotated[float, Field(gt=0)] = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0  # before logprobs, whose validator reads it
    logprobs: Annotated[bool, Field(validate_default=True)] = False
    system: str | None = None
    raw: bool = False

    def merged(self, **overrides: Any) -> "RequestOptions":
        """These options with `overrides` in place, validated."""
        return RequestOptions(**{**dict(self), **overrides}) if overrides else self

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return () if value is None else (value,) if isinstance(value, str) else value

    @field_validator("top_k", mode="before")
    @classmethod
    def _minus_one_is_off(cls, value: Any) -> Any:
        """vLLM spells "off" as -1."""
        return 0 if isinstance(value, int | str) and value in (-1, "-1") else value

    @field_validator("logprobs")
    @classmethod
    def _implied_by_top_logprobs(cls, value: bool, info: ValidationInfo) -> bool:
        return value or bool(info.data.get("top_logprobs"))


class RequestKwargs(TypedDict, total=False):
    """The fields of `RequestOptions` as keyword arguments."""

    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    repeat_penalty: float
    frequency_penalty: float
    presence_penalty: float
    stop: str | Sequence[str] | None
    top_logprobs: int
    logprobs: bool
    system: str | None
    raw: bool


class KnobKwargs(TypedDict, total=False):
    """The target's knobs as keyword arguments, and what to do when exactness or a pair fails."""

    gpu_layers: int
    n_threads: int
    n_batch: int
    n_ubatch: int
    flash_attn: bool
    context_length: int
    use_mlock: bool
    cache_type_k: str
    cache_type_v: str
    tensor_split: str | Sequence[float]
    split_mode: Literal["none", "layer", "row"]
    main_gpu: int
    offload_kqv: bool
    rope_freq_base: float
    rope_freq_scale: float
    exact: bool
    on_incompatible: Literal["error", "plain"]
