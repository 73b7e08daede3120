"""The scalar fields of `speculative_config`, each checked by itself, and the lookup methods' defaults."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from localspec.config.layer import Values, normal_key
from localspec.config.methods import METHODS
from localspec.config.settings import (
    BatchSize,
    DraftLength,
    Hybrid,
    OnIncompatible,
    Positive,
    SpeculativeSettings,
    SuffixSettings,
)
from localspec.config.tree import Tree, parse_tree
from localspec.config.validation import Checked, SettingError, brief, did_you_mean
from localspec.storage import expanded

log = logging.getLogger("localspec")

_PREFIXES = {"ngram": "prompt_lookup_", "suffix": "suffix_decoding_"}
# vLLM's defaults, for when the method is chosen by name.
_WINDOW = 5
_SUFFIX = {"max_tree_depth": 24, "max_spec_factor": 1.0, "min_token_prob": 0.1}

UNAVAILABLE_METHODS = ("ngram_gpu", "dflash", "extract_hidden_states", "custom_class")

Text = Annotated[str, Field(min_length=1)]


class LookupFields(Checked):
    """The fields of the ngram and suffix methods, as the user gives them. None is "not given"."""

    prompt_lookup_min: Positive | None = None
    prompt_lookup_max: Positive | None = None
    suffix_decoding_max_tree_depth: Positive | None = None
    suffix_decoding_max_cached_requests: Annotated[int, Field(ge=0)] | None = None
    suffix_decoding_max_spec_factor: Annotated[float, Field(ge=0)] | None = None
    suffix_decoding_min_token_prob: Annotated[float, Field(ge=0, le=1)] | None = None
    suffix_decoding_cache: Path | None = None

    @field_validator("suffix_decoding_cache", mode="before")
    @classmethod
    def _a_file_name(cls, value: Any) -> Path:
        if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
            raise ValueError(f"must be a file's path, not {brief(value)}.")
        return expanded(value)


def lookup_settings(method: str, fields: LookupFields, given: Values, base_dir: Path) -> dict[str, Any]:
    """The `SpeculativeSettings` fields of the methods in use. `base_dir` starts a relative cache path."""
    for owner, prefix in _PREFIXES.items():
        keys = [item.key for name, item in given.items() if name.startswith(prefix)]
        if keys and method not in ("auto", owner):
            log.warning("The method is %s, so %s has no effect.", method, " or ".join(keys))
    settings: dict[str, Any] = {}
    if method in ("auto", "ngram"):
        settings["prompt_lookup_min"], settings["prompt_lookup_max"] = _window(method, fields, given)
    if method in ("auto", "suffix"):
        settings["suffix"] = _suffix(method, fields, given, base_dir)
    return settings


def _window(method: str, fields: LookupFields, given: Values) -> tuple[int, int]:
    low, high = fields.prompt_lookup_min, fields.prompt_lookup_max
    if low and high and low > high:
        raise SettingError(
            given["prompt_lookup_min"].key, f"must be at most prompt_lookup_max, {high}, not {brief(low)}."
        )
    if method == "ngram":
        return low or high or _WINDOW, high or low or _WINDOW
    auto = SpeculativeSettings()
    return low or auto.prompt_lookup_min, high or max(low or 0, auto.prompt_lookup_max)


def _suffix(method: str, fields: LookupFields, given: Values, base_dir: Path) -> SuffixSettings:
    values = {name: getattr(fields, _PREFIXES["suffix"] + name) for name in SuffixSettings.model_fields}
    chosen = {name: value for name, value in values.items() if value is not None}
    if "cache" in chosen:
        if chosen.get("max_cached_requests") == 0:
            raise SettingError(
                given["suffix_decoding_cache"].key, "needs suffix_decoding_max_cached_requests above 0."
            )
        chosen["cache"] = (base_dir / chosen["cache"]).absolute()
    return SuffixSettings(**{**(_SUFFIX if method == "suffix" else {}), **chosen})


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
    hybrid: Hybrid = "refuse"
    speculative_token_tree: Tree | None = None
    trees: bool = True
    disable_by_batch_size: BatchSize | None = None
    draft_vocab: str = "auto"

    @field_validator("speculative_token_tree", mode="before")
    @classmethod
    def _paths_of_ranks(cls, value: Any) -> Tree:
        return parse_tree(value)

    @field_validator("draft_vocab", mode="before")
    @classmethod
    def _word_or_path(cls, value: Any) -> str:
        if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
            raise ValueError(f"must be auto, none or a file from `localspec trim`, not {brief(value)}.")
        return str(value) if isinstance(value, str) else str(Path(value).absolute())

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

    @field_validator("on_incompatible", "hybrid", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return normal_key(value) if isinstance(value, str) else value
