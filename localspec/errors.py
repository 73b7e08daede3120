"""The errors that localspec raises. Each message names the cause and, where there is one, the fix."""

import difflib
import reprlib
from collections.abc import Iterable


class LocalSpecError(Exception):
    """Base of every error that the library raises."""


class InputError(LocalSpecError):
    """The caller can fix this: a setting, a file or a request is wrong. The CLI exits with 2."""


class ConfigError(InputError):
    """A setting, request option or model name is unknown or out of range."""


class SettingError(ConfigError):
    """One setting is wrong. `key` is kept apart so that a front end can use its own name for it."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key} {self.problem}"


class ModelFileError(InputError):
    """A model file is missing, damaged or of a kind that cannot be run."""


class ReplacedError(ModelFileError):
    """Another file took a model's name while it was being loaded."""


class IncompatibleError(InputError):
    """These models or settings cannot give exact speculative decoding."""


class PromptError(InputError):
    """A prompt or a list of messages cannot be used."""


class ContextFullError(PromptError):
    """A prompt leaves no room in the context. `tokens` is None if it was refused without being tokenised."""

    def __init__(self, message: str, limit: int = 0, tokens: int | None = None) -> None:
        super().__init__(message)
        self.limit, self.tokens = limit, tokens


class DownloadError(LocalSpecError):
    """A model could not be fetched."""


class StorageError(LocalSpecError):
    """A file could not be written, for example because the disk is full."""


class EngineError(LocalSpecError):
    """llama.cpp or the kernels failed."""


class CancelledError(LocalSpecError):
    """The request was cancelled before it finished."""


def brief(value: object) -> str:
    """`value` for a message: short, and on one line."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge number"
    return " ".join(reprlib.repr(value).split())


def did_you_mean(name: object, known: Iterable[str], cutoff: float = 0.6, *, verbatim: bool = False) -> str:
    """A sentence to append that suggests the nearest of `known`, or "". `verbatim` keeps case, and quotes."""
    close = difflib.get_close_matches(str(name) if verbatim else str(name).lower(), list(known), 1, cutoff)
    return f" Did you mean {repr(close[0]) if verbatim else close[0]}?" if close else ""
