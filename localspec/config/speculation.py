"""Decides from a file and its overrides whether to speculate, how, and with which draft."""

import logging
from pathlib import Path

from localspec.config.head_methods import HEAD_METHODS, may_be_in_target
from localspec.config.layer import Layer, ModelLayer, Values, normal_key
from localspec.config.methods import DRAFT_MODELS, METHODS, MODEL_FREE, UNIVERSAL
from localspec.config.settings import (
    ModelSettings,
    SpeculativeSettings,
)
from localspec.config.speculative_fields import (
    UNAVAILABLE_METHODS,
    SpeculativeFields,
    lookup_settings,
)
from localspec.config.tree import tree_settings
from localspec.config.validation import SettingError, brief, validate
from localspec.engine import Knobs
from localspec.models.ref import recommended_draft
from localspec.models.universal_draft import automatic_draft
from localspec.storage import expanded

log = logging.getLogger("localspec")

# Fields that pass unchanged into SpeculativeSettings.
_SHARED_FIELDS = ("num_speculative_tokens", "adaptive", "max_model_len", "on_incompatible", "hybrid")
_SWITCHES = ("enabled", "method", "mtp", "on_incompatible")
# Words that may stand where a draft model's name does. vLLM names its ngram and suffix methods so.
_NOT_MODELS = {"none": "auto", "[ngram]": "ngram", **{method: method for method in MODEL_FREE}}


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
    shared |= lookup_settings(method, fields, given, _base_dir("suffix_decoding_cache", file, overrides))
    shared |= tree_settings(fields.speculative_token_tree, fields.trees, fields.num_speculative_tokens, given)
    shared["method_given"] = fields.mtp or fields.method not in (None, "auto")
    shared["disable_by_batch_size"] = fields.disable_by_batch_size
    has_model = method in DRAFT_MODELS or (
        method == "auto" and not word and bool(source.name or automatic_draft(target.ref))
    )
    shared["draft_vocab"] = _draft_vocab(fields, given, has_model, _base_dir("draft_vocab", file, overrides))
    if method in MODEL_FREE or (word and not may_be_in_target(method)):
        _say_draft_is_unused(method, source, overrides, given, file)
        return SpeculativeSettings(method=method, recommend_draft=False, **shared)
    if word or not source.name:
        _check_without_draft(method, given, file, overrides, target)
        return SpeculativeSettings(method=method, draft_knobs=knobs, **shared)
    draft = ModelSettings(ref=source.resolve(fields.quantization, fields.revision), knobs=knobs)
    return SpeculativeSettings(method=method, draft=draft, draft_knobs=knobs, **shared)


def _base_dir(name: str, file: Layer | None, overrides: Layer) -> Path:
    """Where this field's relative path starts: beside the config file, if that is where it was given."""
    return (file.draft.base_dir if file and name not in overrides.speculative else None) or Path()


def _draft_vocab(fields: SpeculativeFields, given: Values, has_model: bool, base_dir: Path) -> str | Path:
    word = normal_key(fields.draft_vocab)
    if word in ("auto", "none"):
        return word
    if fields.mtp or fields.method in HEAD_METHODS:
        raise SettingError(given["draft_vocab"].key, "trims a draft model, so it cannot be used with a head.")
    if not has_model:
        log.warning("No draft model is used, so %s has no effect.", given["draft_vocab"].key)
    return (base_dir / expanded(fields.draft_vocab)).absolute()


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
        replaced = ("enabled", "method", "mtp", "quantization", "revision", "draft_vocab")
    elif "method" in overrides.speculative:
        replaced = ("enabled", "mtp")
    if "speculative_token_tree" in overrides.speculative:
        replaced += ("num_speculative_tokens", "trees")
    elif "trees" in overrides.speculative and not validate(SpeculativeFields, overrides.speculative).trees:
        replaced += ("speculative_token_tree",)
    return {name: item for name, item in file.speculative.items() if name not in replaced}


def _available_method(fields: SpeculativeFields, given: Values, draft: ModelLayer) -> str:
    if fields.method in UNAVAILABLE_METHODS:
        raise SettingError(
            given["method"].key,
            f"asks for the {fields.method} method, which is not available. Available: {', '.join(METHODS)}.",
        )
    if fields.mtp and fields.method not in (None, "auto", "mtp"):
        raise SettingError(given["mtp"].key, f"is true, but the method is {fields.method}; keep one.")
    method, word = "mtp" if fields.mtp else fields.method, _word(draft)
    if word is None:
        return method or ("draft_model" if draft.name else "auto")
    implied = _NOT_MODELS[word]
    draftless = (*MODEL_FREE, *filter(may_be_in_target, METHODS))
    if method not in (None, "auto", *(draftless if word == "none" else (implied,))):
        raise SettingError(draft.name["path"].key, f"is {word}, but the method is {method}.")
    return (method or implied) if word == "none" else implied


def _check_length(fields: SpeculativeFields, given: Values, target: Knobs, draft: Knobs) -> None:
    for role, knobs in (("target", target), ("draft", draft)):
        if fields.max_model_len and 0 < knobs.context_length < fields.max_model_len:
            raise SettingError(
                given["max_model_len"].key,
                f"must be at most the {role}'s context_length, {knobs.context_length}, "
                f"not {brief(fields.max_model_len)}.",
            )


def _check_without_draft(
    method: str, given: Values, file: Layer | None, overrides: Layer, target: ModelSettings
) -> None:
    recommended = recommended_draft(target.ref)
    if method in HEAD_METHODS and not may_be_in_target(method):
        raise SettingError(given["method"].key, f"is {method}, but no head is given as the draft model.")
    if method == "draft_model":
        hint = f" For {target.ref.name}, try {recommended.name}." if recommended else ""
        hint = hint or f" The method {UNIVERSAL} needs none."
        raise SettingError(given["method"].key, f"is draft_model, but no draft model is given.{hint}")
    for name in ("quantization", "revision"):
        if name in given:
            raise SettingError(given[name].key, "describes the draft model, but none is given.")
    has_knobs = overrides.draft.knobs or (file and file.draft.knobs)
    if has_knobs and method == "auto" and automatic_draft(target.ref) is None:
        log.warning(
            "No draft model is given and %s has no recommended one that would help, "
            "so the draft's knobs have no effect.",
            target.ref.name,
        )


def _say_what_is_off(file: Layer | None, overrides: Layer, given: Values, fields: SpeculativeFields) -> None:
    """Give a notice, unless an override has deliberately switched off the file's draft."""
    switch = "method" if fields.method == "none" else "enabled"
    in_file = file is not None and (
        bool(file.draft.name) or fields.mtp or fields.method not in (None, "none")
    )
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
