"""Adds the flags that several commands share, and turns them into settings.

    @with_flags(MODEL_FLAGS, REQUEST_FLAGS)
    def command(flags: Flags, repeats: int = 3) -> None:
        settings = flags.settings()

Every flag defaults to None, "not given", so that the file's value or the default shows through.
Ranges and choices are checked by `localspec.config`, like those of YAML and keywords.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from localspec.cli.flag_table import (
    KNOB_FLAGS,
    LOGPROB_FLAGS,
    LOOKUP_FLAGS,
    METHOD_FLAG,
    MODEL_FLAGS,
    PARALLEL_FLAGS,
    REQUEST_FLAGS,
    SHAPING_FLAGS,
    SOURCE_FLAGS,
    SPECULATION_FLAGS,
    Flag,
)
from localspec.errors import ConfigError

if TYPE_CHECKING:
    from localspec.config.settings import RunnerSettings

__all__ = [
    "KNOB_FLAGS",
    "LOGPROB_FLAGS",
    "LOOKUP_FLAGS",
    "METHOD_FLAG",
    "MODEL_FLAGS",
    "PARALLEL_FLAGS",
    "REQUEST_FLAGS",
    "SHAPING_FLAGS",
    "SOURCE_FLAGS",
    "SPECULATION_FLAGS",
    "Flags",
    "JsonOption",
    "ModelArgument",
    "with_flags",
]

ModelArgument = Annotated[
    str | None, typer.Argument(metavar="MODEL", help="The same as --model.", show_default=False)
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


class Flags:
    """The shared flags that the user gave."""

    def __init__(self, given: Mapping[Flag, Any]) -> None:
        self.values = {flag.key: value for flag, value in given.items()}
        self._names = {flag.key: flag.names[0].split("/")[0] for flag in given}

    def model(self, argument: str | None = None) -> str | None:
        """The model named by `--model` or by the command's own argument."""
        flag: str | None = self.values.get("model")
        if None not in (flag, argument) and flag != argument:
            raise ConfigError(f"Two models are given, {argument} and --model {flag}; keep one.")
        return argument if flag is None else flag

    def settings(self, model: str | None = None, *, n_parallel: int = 1) -> "RunnerSettings":
        """The config file, if any, with the flags on top. `model` is the command's MODEL argument.

        `n_parallel` applies if neither a flag nor the file sets it.
        """
        from localspec.config.build import from_file, from_keywords
        from localspec.config.request_files import read_text
        from localspec.config.validation import Given, SettingError

        overrides = _nested(self.values)
        config = overrides.pop("config", None)
        overrides.pop("model", None)
        try:
            for key in overrides.keys() & {"json_schema", "grammar", "prediction"}:
                overrides[key] = read_text(Given(overrides[key], key))
            if "logit_bias" in overrides:
                overrides["logit_bias"] = dict(map(_bias, overrides["logit_bias"]))
            if config is not None:
                if "model" in overrides.get("speculative_config", ()):  # -d replaces the file's method too
                    overrides["speculative_config"].setdefault("method", "auto")
                return from_file(config, self.model(model), overrides, n_parallel=n_parallel)
            speculative = {"method": "auto", **overrides.pop("speculative_config", {})}
            return from_keywords(self.model(model), speculative, overrides, n_parallel=n_parallel)
        except SettingError as error:
            raise SettingError(self._names.get(error.key, error.key), error.problem) from None


def with_flags(*groups: Iterable[Flag]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add flags to a command, which gets them as its parameter `flags`."""
    shared = [flag for group in groups for flag in group]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_shared(**arguments: Any) -> None:
            values = {flag: arguments.pop(flag.parameter) for flag in shared}
            given = {flag: value for flag, value in values.items() if value not in (None, [], ())}
            command(flags=Flags(given), **arguments)

        # typer reads a command's flags from its signature and annotations.
        own = inspect.signature(command, eval_str=True).parameters.values()
        parameters = [*(item for item in own if item.name != "flags"), *map(_parameter, shared)]
        with_shared.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_shared.__annotations__ = {item.name: item.annotation for item in parameters}
        return with_shared

    return decorate


def _parameter(flag: Flag) -> inspect.Parameter:
    option = typer.Option(None, *flag.names, help=flag.help, metavar=flag.metavar, show_default=False)
    return inspect.Parameter(
        flag.parameter, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=flag.type | None
    )


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.replace(":", "=").partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise ConfigError(
            f"--logit-bias takes a token id and a number, such as 42=-5, not {text!r}."
        ) from None


def _nested(values: Mapping[str, Any]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for key, value in values.items():
        *parents, name = key.split(".")
        place = root
        for parent in parents:
            place = place.setdefault(parent, {})
        place[name] = value
    return root
