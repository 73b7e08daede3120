"""Decides from a file and its overrides whether to speculate, how, and with which draft."""

import logging
from typing import Annotated, Any, cast, get_args

from pydantic import Field, field_validator

from localspec.config.layer import Layer, Values, normal_key
from localspec.config.settings import (
    DraftLength,
    Method,
    ModelSettings,
    OnIncompatible,
    Positive,
    SpeculativeSettings,
)
from localspec.config.validation import Checked, Given, SettingError, brief, did_you_mean, validate
from localspec.engine.knobs import Knobs
from localspec.models.ref import recommended_draft

log = logging.getLogger("localspec")

METHODS: tuple[str, ...] = get_args(Method)
UNAVAILABLE_METHODS = (
    *("ngram", "ngram_gpu", "suffix", "recycle", "medusa", "mlp_speculator", "eagle", "eagle3", "mtp"),
    *("dflash", "extract_hidden_states", "custom_class"),
)
# Fields that pass unchanged into SpeculativeSettings.
_SHARED_FIELDS = ("num_speculative_tokens", "adaptive", "max_model_len", "on_incompatible")
_SWITCHES = ("enabled", "method", "mtp", "on_incompatible")

Text = Annotated[str, Field(min_length=1)]


class SpeculativeFields(Checked):
    """The scalar fields of `speculative_config`, as the user gives them."""

    enabled: bool | None = None
    method: str | None = None
    mtp: bool = False
    num_speculative_tokens: DraftLength = 16
    adaptive: bool = True
    max_model_len: Positive | None = None
    quantization: Text | None = None
    revision: Text | None = None
    draft_tensor_parallel_size: int = 1
    on_incompatible: OnIncompatible = "error"

    @field_validator("method")
    @classmethod
    def _known_method(cls, value: str) -> str:
        method = normal_key(value).strip("[]")
        method = "mtp" if method.endswith("_mtp") else method  # vLLM has a name for each model family
        if method not in METHODS + UNAVAILABLE_METHODS:
            hint = did_you_mean(method, METHODS)
            raise ValueError(f"must be one of {', '.join(METHODS)}, not {brief(value)}.{hint}")
        return method

    @field_validator("draft_tensor_parallel_size")
    @classmethod
    def _one_process(cls, value: int) -> int:
        if value != 1:
            raise ValueError(f"must be 1, the target's size, not {brief(value)}.")
        return value

    @field_validator("on_incompatible", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return normal_key(value) if isinstance(value, str) else value


def settle(file: Layer | None, overrides: Layer, target: ModelSettings) -> SpeculativeSettings:
    """Combine the two layers. Without a file speculation is on; in a file it must be enabled."""
    given = {**_still_in_force(file, overrides), **overrides.speculative}
    fields = validate(SpeculativeFields, given)
    knobs = validate(Knobs, {**(file.draft.knobs if file else {}), **overrides.draft.knobs})
    source = overrides.draft if overrides.draft.name or file is None else file.draft
    shared = {name: getattr(fields, name) for name in _SHARED_FIELDS}

    turned_on = file is None or bool(overrides.draft.name) or "method" in overrides.speculative
    if fields.method == "none" or not (turned_on if fields.enabled is None else fields.enabled):
        _say_what_is_off(file, overrides, given, fields)
        return SpeculativeSettings(method="none", draft_knobs=knobs, **shared)

    method = _available_method(fields, given, source.name.get("path"))
    _check_length(fields, given, target.knobs, knobs)
    if not source.name:
        _check_without_draft(fields, given, overrides, target)
        return SpeculativeSettings(method=method, draft_knobs=knobs, **shared)
    draft = ModelSettings(ref=source.resolve(fields.quantization, fields.revision), knobs=knobs)
    return SpeculativeSettings(method="draft_model", draft=draft, draft_knobs=knobs, **shared)


def _still_in_force(file: Layer | None, overrides: Layer) -> Values:
    """The file's fields, less those about a draft or a method that the overrides replace."""
    if file is None:
        return {}
    validate(SpeculativeFields, file.speculative)
    replaced: tuple[str, ...] = ()
    if overrides.draft.name:
        replaced = ("enabled", "method", "mtp", "quantization", "revision")
    elif "method" in overrides.speculative:
        replaced = ("enabled", "mtp")
    return {name: item for name, item in file.speculative.items() if name not in replaced}


def _available_method(fields: SpeculativeFields, given: Values, draft: Given | None) -> Method:
    if fields.mtp:
        method, key = "mtp", given["mtp"].key
    elif fields.method is None and draft and str(draft.value) in ("ngram", "[ngram]"):
        method, key = "ngram", draft.key  # vLLM's other way to choose that method
    elif fields.method in UNAVAILABLE_METHODS:
        method, key = fields.method, given["method"].key
    else:
        return cast(Method, fields.method or "auto")
    raise SettingError(
        key, f"asks for the {method} method, which is not available yet. Available: {', '.join(METHODS)}."
    )


def _check_length(fields: SpeculativeFields, given: Values, target: Knobs, draft: Knobs) -> None:
    for role, knobs in (("target", target), ("draft", draft)):
        if fields.max_model_len and 0 < knobs.context_length < fields.max_model_len:
            raise SettingError(
                given["max_model_len"].key,
                f"must be at most the {role}'s context_length, {knobs.context_length}, "
                f"not {brief(fields.max_model_len)}.",
            )


def _check_without_draft(
    fields: SpeculativeFields, given: Values, overrides: Layer, target: ModelSettings
) -> None:
    recommended = recommended_draft(target.ref)
    if fields.method == "draft_model":
        hint = f" For {target.ref.name}, try {recommended.name}." if recommended else ""
        raise SettingError(given["method"].key, f"is draft_model, but no draft model is given.{hint}")
    for name in ("quantization", "revision"):
        if name in given:
            raise SettingError(given[name].key, "describes the draft model, but none is given.")
    if recommended is not None:
        return
    if "num_speculative_tokens" in given and fields.method is None and fields.enabled is None:
        raise SettingError(given["num_speculative_tokens"].key, "needs a draft model, but none is given.")
    if fields.enabled or _tunes_drafting(overrides):
        log.warning(
            "No draft model is given and %s has no recommended one, so the draft settings have no effect.",
            target.ref.name,
        )


def _say_what_is_off(file: Layer | None, overrides: Layer, given: Values, fields: SpeculativeFields) -> None:
    """Give a notice, unless an override has deliberately switched off the file's draft."""
    switch = "method" if fields.method == "none" else "enabled"
    in_file = file is not None and (bool(file.draft.name) or fields.method not in (None, "none"))
    asked_for = bool(overrides.draft.name) or (in_file and switch not in overrides.speculative)
    if not asked_for and not _tunes_drafting(overrides):
        return
    if switch == "method":
        reason = "the method is none"
    else:
        reason = (
            f"{given['enabled'].key if 'enabled' in given else 'inference.speculative.enabled'} is not true"
        )
    unused = "the draft is not used" if asked_for else "the draft settings have no effect"
    log.warning("Speculation is off and %s, because %s.", unused, reason)


def _tunes_drafting(layer: Layer) -> bool:
    return bool(layer.draft.knobs) or any(name not in _SWITCHES for name in layer.speculative)
