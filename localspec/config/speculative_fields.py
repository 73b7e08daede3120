"""The scalar fields of `speculative_config`, each checked by itself."""

import os
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import Field, field_validator

from localspec.config.layer import normal_key
from localspec.config.lookup import LookupFields
from localspec.config.settings import (
    BatchSize,
    DraftLength,
    Method,
    OnIncompatible,
    Positive,
)
from localspec.config.tree import Tree, parse_tree
from localspec.config.validation import brief, did_you_mean

METHODS: tuple[str, ...] = get_args(Method)
UNAVAILABLE_METHODS = ("ngram_gpu", "dflash", "extract_hidden_states", "custom_class")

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

    @field_validator("on_incompatible", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return normal_key(value) if isinstance(value, str) else value
