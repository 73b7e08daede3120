"""The options of one request, and the keyword arguments that `Runner` takes."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field, ValidationInfo, field_validator, model_validator

from localspec.config.tools import ToolChoice, Tools, json_data
from localspec.config.validation import Checked, SettingError, brief
from localspec.grammar.constraints import CONSTRAINTS, bounded, schema_text

Penalty = Annotated[float, Field(ge=-2, le=2)]
Biases = dict[Annotated[int, Field(ge=0, lt=2**31)], Annotated[float, Field(ge=-100, le=100)]]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")


class RequestOptions(Checked):
    """How to choose tokens and when to stop."""

    max_tokens: Annotated[int, Field(ge=1)] | None = None  # None: until the end token or a full context
    temperature: Annotated[float, Field(ge=0)] = 0.7  # 0: greedy
    top_k: Annotated[int, Field(ge=0)] = 0  # 0: off
    top_p: Annotated[float, Field(gt=0, le=1)] = 0.9
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: Annotated[int, Field(ge=0, le=2**64 - 1)] | None = None  # None: a new one for each request
    repeat_penalty: Annotated[float, Field(gt=0)] = 1.0
    repeat_last_n: Annotated[int, Field(ge=-1)] | None = None  # the penalties' window; -1: all, 0: off
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    ignore_eos: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0  # before logprobs, whose validator reads it
    logprobs: Annotated[bool, Field(validate_default=True)] = False
    system: str | None = None
    raw: bool = False
    enable_thinking: bool | None = None  # None: as the chat template has it
    logit_bias: Biases | None = None  # by token id
    prediction: str | None = None  # text that the reply is expected to resemble; only a draft
    json_schema: str | None = None  # always JSON text, however it was given
    json_object: bool = False
    regex: str | None = None
    choices: tuple[str, ...] | None = None
    grammar: str | None = None  # GBNF or Lark
    tools: Tools = ()
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None
    reasoning_budget: Annotated[int, Field(ge=0)] | None = None  # the most tokens of thought
    verbosity: Verbosity | None = None
    chat_template_kwargs: dict[str, Any] | None = None  # more variables for the chat template

    def merged(self, **overrides: Any) -> "RequestOptions":
        """These options with `overrides` in place, validated. A new constraint replaces the old one.

        `model_fields_set` names only the options that were given, here or before.
        """
        kept = {name: value for name, value in self if name in self.model_fields_set}
        if _constraints_in(overrides):
            kept = {name: value for name, value in kept.items() if name not in CONSTRAINTS}
        return RequestOptions(**{**kept, **overrides}) if overrides else self

    @property
    def constraint(self) -> str | None:
        """The name of the option that constrains the reply, if one does."""
        return next(iter(_constraints_in(dict(self))), None)

    @property
    def thinks(self) -> bool | None:
        """Whether the model is asked to reason, by the first option that says so. None: by none."""
        effort = None if self.reasoning_effort is None else self.reasoning_effort != "none"
        asked: tuple[bool | None, ...] = (
            self.enable_thinking,
            (self.chat_template_kwargs or {}).get("enable_thinking"),
            effort,
        )
        asked += (False if self.reasoning_budget == 0 else None,)
        return next((each for each in asked if each is not None), None)

    @model_validator(mode="before")
    @classmethod
    def _boolean_schema(cls, data: Any) -> Any:
        """`true` is a schema, where any other option that is no switch refuses it."""
        if isinstance(data, Mapping) and isinstance(data.get("json_schema"), bool):
            return {**data, "json_schema": schema_text(data["json_schema"])}
        return data

    @model_validator(mode="after")
    def _one_constraint(self) -> "RequestOptions":
        given = _constraints_in(dict(self))
        if len(given) > 1:
            raise SettingError(given[0], f"cannot be combined with {given[1]}. Give only one of them.")
        return self

    @field_validator("json_schema", mode="before")
    @classmethod
    def _as_json_text(cls, value: Any) -> str | None:
        return None if value is None else schema_text(value)

    @field_validator("regex", "grammar")
    @classmethod
    def _not_too_long(cls, value: str | None) -> str | None:
        return value and bounded(value)

    @field_validator("choices")
    @classmethod
    def _some_choices(cls, value: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if value == ():
            raise ValueError("must have at least one entry.")
        bounded("|".join(value or ()))
        return value

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _ids_to_numbers(cls, value: Any) -> Any:
        if value is not None and (
            not isinstance(value, Mapping) or any(isinstance(x, bool) for pair in value.items() for x in pair)
        ):
            raise ValueError("must map token ids to numbers, as in {1234: -5}.")
        return value or None

    @field_validator("chat_template_kwargs", mode="before")
    @classmethod
    def _template_variables(cls, value: Any) -> Any:
        if value is None:
            return None
        if isinstance(value, str):  # as a flag gives it
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        if not isinstance(value, Mapping):
            raise ValueError(f"must map the names of variables to values, not {brief(value)}.")
        if name := next((name for name in _OWN_VARIABLES if name in value), None):
            raise ValueError(f"cannot set {name}, which localspec gives to the template itself.")
        if not isinstance(value.get("enable_thinking"), bool | None):
            raise ValueError("needs an enable_thinking that is true or false.")
        return json_data(value) or None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return () if value is None else (value,) if isinstance(value, str) else value

    @field_validator("top_k", mode="before")
    @classmethod
    def _minus_one_is_off(cls, value: Any) -> Any:
        """vLLM spells "off" as -1."""
        return 0 if isinstance(value, int | str) and value in (-1, "-1") else value

    @field_validator("reasoning_budget", mode="before")
    @classmethod
    def _minus_one_is_none(cls, value: Any) -> Any:
        """llama-server spells "no limit" as -1."""
        return None if isinstance(value, int | str) and value in (-1, "-1") else value

    @field_validator("logprobs")
    @classmethod
    def _implied_by_top_logprobs(cls, value: bool, info: ValidationInfo) -> bool:
        return value or bool(info.data.get("top_logprobs"))


def _constraints_in(options: Mapping[str, Any]) -> list[str]:
    given = [name for name in CONSTRAINTS if options.get(name) is not None]
    return [name for name in given if name != "json_object" or options[name]]


class RequestKwargs(TypedDict, total=False):
    """The fields of `RequestOptions` as keyword arguments."""

    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    repeat_penalty: float
    repeat_last_n: int | None
    frequency_penalty: float
    presence_penalty: float
    stop: str | Sequence[str] | None
    ignore_eos: bool
    top_logprobs: int
    logprobs: bool
    system: str | None
    raw: bool
    enable_thinking: bool | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    prediction: str | None
    json_schema: Mapping[str, Any] | bool | str | None
    json_object: bool
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    continue_final_message: bool
    reasoning_effort: Effort | None
    reasoning_budget: int | None
    verbosity: Verbosity | None
    chat_template_kwargs: Mapping[str, Any] | str | None


class KnobKwargs(TypedDict, total=False):
    """The target's knobs as keyword arguments, and the settings of the runner itself."""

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
    n_parallel: int
    exact: bool
    on_incompatible: Literal["error", "plain"]
    prompt_cache_dir: str | os.PathLike[str] | None
