"""Builds `RunnerSettings` from keywords, from a YAML file, or from both."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from localspec.config.document import read_document, read_speculative, tier_names
from localspec.config.layer import Layer, entries, put
from localspec.config.options import KnobKwargs, RequestOptions
from localspec.config.request_files import with_constraints
from localspec.config.settings import ModelSettings, RunnerSettings
from localspec.config.speculation import settle
from localspec.config.validation import Given, SettingError, validate
from localspec.engine import Knobs
from localspec.errors import ConfigError
from localspec.models.ref import DEFAULT_MODEL, resolve
from localspec.storage import expanded
from localspec.yaml_file import load_yaml

log = logging.getLogger("localspec")

StrPath = str | os.PathLike[str]
OVERRIDE_KEYS = (*KnobKwargs.__annotations__, *RequestOptions.model_fields, "speculative_config")


def from_keywords(
    model: StrPath | None = None,
    speculative_config: Mapping[str, Any] | None = None,
    knobs: Mapping[str, Any] | None = None,
    *,
    n_parallel: int = 1,
) -> RunnerSettings:
    """Settings without a file. `knobs` holds `KnobKwargs`, and any request options to be the defaults."""
    overrides = _read_overrides({**(knobs or {}), "speculative_config": speculative_config})
    if model is not None:
        overrides.target.name["path"] = Given(model, "model")
    return _build(None, overrides, n_parallel)


def from_file(
    path: StrPath,
    model: StrPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    n_parallel: int = 1,
) -> RunnerSettings:
    """Settings from YAML. `model` is a tier's name or any model.

    `overrides` beat the file. They are `KnobKwargs`, request options and `speculative_config`.
    `n_parallel` applies if neither sets it.
    """
    file = expanded(path)
    top = _read_overrides(overrides or {})
    document = load_yaml(file)
    try:
        layer = read_document(document, file.absolute().parent, model)
    except SettingError as error:
        raise ConfigError(f"{file}: {error}") from None
    if "prompt_cache_dir" in top.runner:  # which beats the file's switch
        layer.runner.pop("prompt_cache", None)
    elif "prompt_cache_dir" not in layer.runner and (
        size := layer.runner.pop("prompt_cache_max_bytes", None)
    ):
        layer.unused.append(size.key)  # an agent sizes its own cache with it
    if layer.unused:
        log.warning("%s: localspec does not use %s.", file, ", ".join(layer.unused))
    try:
        return _build(layer, top, n_parallel)
    except SettingError as error:
        if error.key.lower().startswith(("models.", "inference.", "generation.")):
            raise ConfigError(f"{file}: {error}") from None
        raise


def tiers_of(path: StrPath) -> list[str]:
    """The names of a YAML file's tiers, the default one first. Each is a `model` for `from_file`."""
    file = expanded(path)
    try:
        return tier_names(load_yaml(file))
    except SettingError as error:
        raise ConfigError(f"{file}: {error}") from None


def _read_overrides(overrides: Mapping[str, Any]) -> Layer:
    layer = Layer()
    for name, item in entries(Given(overrides, ""), OVERRIDE_KEYS):
        if name == "speculative_config":
            read_speculative(item, layer)
        elif name == "on_incompatible":
            put(layer.speculative, name, item)
        elif name in ("exact", "n_parallel", "prompt_cache_dir"):
            layer.runner[name] = item
        elif name in Knobs.model_fields:
            layer.target.knobs[name] = item
        else:
            layer.request[name] = item
    if layer.unused:
        log.warning("localspec does not use %s.", ", ".join(layer.unused))
    return layer


def _build(file: Layer | None, overrides: Layer, n_parallel: int) -> RunnerSettings:
    base = file or Layer()
    knobs = validate(Knobs, {**base.target.knobs, **overrides.target.knobs})
    request = validate(RequestOptions, with_constraints(base.request, overrides.request))
    source = overrides.target if overrides.target.name else base.target
    target = ModelSettings(ref=source.resolve() if source.name else resolve(DEFAULT_MODEL), knobs=knobs)
    parts = {"target": target, "request": request, "speculative": settle(file, overrides, target)}
    built = {name: Given(value, name) for name, value in parts.items()}
    built["n_parallel_given"] = Given("n_parallel" in {*base.runner, *overrides.runner}, "n_parallel")
    default = {"n_parallel": Given(n_parallel, "n_parallel")}
    settings = validate(RunnerSettings, {**default, **base.runner, **overrides.runner, **built})
    if (limit := settings.speculative.disable_by_batch_size) and limit > settings.n_parallel:
        log.warning(
            "n_parallel is %d, so disable_by_batch_size, %d, has no effect.", settings.n_parallel, limit
        )
    if settings.prompt_cache_dir and not settings.prompt_cache:
        log.warning("inference.prompt_cache.enabled is false, so its dir has no effect.")
        return settings.model_copy(update={"prompt_cache_dir": None})
    return settings
