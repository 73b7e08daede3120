"""The errors that localspec raises. Each message names the cause and, where there is one, the fix."""


class LocalSpecError(Exception):
    """Base of every error that the library raises."""


class InputError(LocalSpecError):
    """The caller can fix this: a setting, a file or a request is wrong. The CLI exits with 2."""


class ConfigError(InputError):
    """A setting, request option or model name is unknown or out of range."""


class ModelFileError(InputError):
    """A model file is missing, damaged or of a kind that cannot be run."""


class IncompatibleError(InputError):
    """These models or settings cannot give exact speculative decoding."""


class PromptError(InputError):
    """A prompt or a list of messages cannot be used."""


class DownloadError(LocalSpecError):
    """A model could not be fetched."""


class StorageError(LocalSpecError):
    """A file could not be written, for example because the disk is full."""


class EngineError(LocalSpecError):
    """llama.cpp or the kernels failed."""


class CancelledError(LocalSpecError):
    """The request was cancelled before it finished."""
