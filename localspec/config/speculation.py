"""Decides from a file and its overrides whether to speculate, how, and with which draft."""

import logging
from pathlib import Path
from typing import Annotated, Any, cast, get_args

from pydantic import Field, field_validator

from localspec.config.layer import Layer, ModelLayer, Values, normal_key
from localspec.config.lookup import LookupFields, lookup_settings
from localspec.config.settings import (
    MODEL_FREE,
    DraftLength,
    Method,
    ModelSettings,
    OnIncompatible,
    Positive,
    SpeculativeSettings,
)
from localspec.config.validation import SettingError, brief, did_you_mean, validate
from localspec.engine.knobs import Knobs
from localspec.models.pairing import helpful_draft
from localspec.models.ref import recommended_draft

log = logging.getLogger("localspec")

METHODS: tuple[str, ...] = get_args(Method)
UNAVAILABLE_METHODS = (
    *("ngram_gpu", "medusa", "mlp_speculator", "eagle", "eagle3", "mtp"),
    *("dflash", "extract_hidden_states", "custom_class"),
)
# Fields that pass unchanged into SpeculativeSettings.
_SHARED_FIELDS = ("num_speculative_tokens", "adaptive", "max_model_len", "on_incompatible")
_SWITCHES = ("enabled", "method", "mtp", "on_incompatible")
# Words that may stand where a draft model's name does. vLLM names its ngram and suffix methods so.
_NOT_MODELS = {"none": "auto", "[ngram]": "ngram", **{method: method for method in MODEL_FREE}}

Text = Annotated[str, Field(min_length=1)]


class SpeculativeFields(LookupFields):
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

    word = _word(source)
    method = _available_method(fields, given, source)
    _check_length(fields, given, target.knobs, knobs)
    in_file = file is not None and "suffix_decoding_cache" not in overrides.speculative
    base_dir = file.draft.base_dir if file and in_file else None
    shared |= lookup_settings(method, fields, given, base_dir or Path())
    if method in MODEL_FREE or word:
        _say_draft_is_unused(method, source, overrides, given, file)
        return SpeculativeSettings(method=method, recommend_draft=False, **shared)
    if not source.name:
        _check_without_draft(fields, given, file, overrides, target)
        return SpeculativeSettings(method=method, draft_knobs=knobs, **shared)
    draft = ModelSettings(ref=source.resolve(fields.quantization, fields.revision), knobs=knobs)
    return SpeculativeSettings(method=method, draft=draft, draft_knobs=knobs, **shared)


def _word(source: ModelLayer) -> str | None:
    """The word, if one stands in place of the draft's name."""
    value = source.name["path"].value if "path" in source.name else None
    return normal_key(value) if isinstance(value, str) and normal_key(value) in _NOT_MODELS else None


def _say_draft_is_unused(
    method: str, source: ModelLayer, overrides: Layer, given: Values, file: Layer | None
) -> None:
    """Give a notice, unless an override has deliberately switched off the file's draft."""
    overridden = bool(overrides.draft.name) or "method" in overrides.speculative
    items = [] if _word(source) or (overridden and source is not overrides.draft) else [*source.name.values()]
    items += [
        *overrides.draft.knobs.values(),
        *(file.draft.knobs.values() if file and not overridden else ()),
    ]
    fields = overrides.speculative if overridden else given
    items += [fields[name] for name in ("quantization", "revision") if name in fields]
    if items:
        reason = "No draft model is used" if method == "auto" else f"The {method} method uses no draft model"
        log.warning("%s, so %s has no effect.", reason, " or ".join(item.key for item in items))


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


def _available_method(fields: SpeculativeFields, given: Values, draft: ModelLayer) -> Method:
    if fields.mtp:
        method, key = "mtp", given["mtp"].key
    elif fields.method in UNAVAILABLE_METHODS:
        method, key = fields.method, given["method"].key
    elif word := _word(draft):
        implied = _NOT_MODELS[word]
        if fields.method == "draft_model" or (
            word != "none" and fields.method not in (None, "auto", implied)
        ):
            raise SettingError(draft.name["path"].key, f"is {word}, but the method is {fields.method}.")
        return cast(Method, (fields.method or implied) if word == "none" else implied)
    else:
        return cast(Method, fields.method or ("draft_model" if draft.name else "auto"))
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
    fields: SpeculativeFields, given: Values, file: Layer | None, overrides: Layer, target: ModelSettings
) -> None:
    recommended = recommended_draft(target.ref)
    if fields.method == "draft_model":
        hint = f" For {target.ref.name}, try {recommended.name}." if recommended else ""
        raise SettingError(given["method"].key, f"is draft_model, but no draft model is given.{hint}")
    for name in ("quantization", "revision"):
        if name in given:
            raise SettingError(given[name].key, "describes the draft model, but none is given.")
    if (overrides.draft.knobs or (file and file.draft.knobs)) and helpful_draft(target.ref) is None:
        log.warning(
            "No draft model is given and %s has no recommended one that would help, "
            "so the draft's knobs have no effect.",
            target.ref.name,
        )


def _say_what_is_off(file: Layer | None, overrides: Layer, given: Values, fields: SpeculativeFields) -> None:
    """Give a notice, unless an override has deliberately switched off the file's draft."""
    switch = "method" if fields.method == "none" else "enabled"
    in_file = file is not None and (bool(file.draft.name) or fields.method not in (None, "none"))
    named = bool(overrides.draft.name) and _word(overrides.draft) != "none"
    asked_for = named or (in_file and switch not in overrides.speculative)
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
