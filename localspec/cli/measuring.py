"""What the commands that measure have in common."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from localspec.cli import terminal
from localspec.cli.flags import LOOKUP_FLAGS, MODEL_FLAGS, SPECULATION_FLAGS, Flags
from localspec.errors import ConfigError

if TYPE_CHECKING:
    from localspec.config.request import RequestOptions
    from localspec.config.settings import RunnerSettings

PromptsOption = Annotated[
    Path | None,
    typer.Option("--prompts", metavar="FILE", help="JSON lines of prompts. Default: the built-in ones."),
]
RepeatsOption = Annotated[
    int | None,
    typer.Option(
        "--repeats", metavar="N", min=1, help="How often to repeat each measurement.", show_default=False
    ),
]
CsvOption = Annotated[
    Path | None, typer.Option("--csv", metavar="FILE", help="Also write the table to a CSV file.")
]
PlotOption = Annotated[
    Path | None, typer.Option("--plot", metavar="FILE", help="Also draw a chart, as .svg or .png.")
]

# A command that searches decides for itself how to draft.
SEARCH_FLAGS = tuple(flag for flag in MODEL_FLAGS if flag not in SPECULATION_FLAGS + LOOKUP_FLAGS)

_DEFAULTS = {"temperature": 0.0, "max_tokens": 128}
_BAR = 24  # characters


def option(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar or None, help=help, show_default=False)


def measured_options(flags: Flags, settings: "RunnerSettings") -> "RequestOptions":
    """The request options of a measurement: greedy and 128 tokens, unless a flag says otherwise."""
    if settings.request.stop:
        raise ConfigError("A measurement takes no stop strings, because the other engines would ignore them.")
    return settings.request.merged(**{key: flags.values.get(key, value) for key, value in _DEFAULTS.items()})


def numbers(
    flag: str, text: str | None, default: Sequence[int], least: int = 1, most: int = 2**24
) -> list[int]:
    """A flag's comma-separated whole numbers, each once."""
    try:
        values = list(default) if text is None else [int(part) for part in text.split(",") if part.strip()]
    except ValueError:
        values = []
    if not values or min(values) < least or max(values) > most:
        raise ConfigError(f"{flag} takes whole numbers from {least} to {most}, with commas, not {text!r}.")
    return list(dict.fromkeys(values))


def machine_facts() -> dict[str, str]:
    from localspec.engine.machine import cpu_name

    return {"cpu": cpu_name()}


@contextmanager
def steps(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields `advance(done, total)`: a bar on a terminal, and a line for each tenth in a log.

    It is drawn only between measurements, so it takes no time from them.
    """
    tenths = -1

    def advance(done: int, total: int) -> None:
        nonlocal tenths
        share = done / max(total, 1)
        if sys.stderr.isatty():
            terminal.status(f"{title} [{'#' * int(share * _BAR):<{_BAR}}] {share:.0%}")
        elif int(share * 10) > tenths:
            tenths = int(share * 10)
            terminal.note(f"{title}: {share:.0%}")

    try:
        yield advance
    finally:
        terminal.end_lines()
