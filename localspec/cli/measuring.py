"""The flags, table cells and output files that the measuring commands share."""

import csv
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from localspec.cli.flags import LOOKUP_FLAGS, MODEL_FLAGS, SPECULATION_FLAGS, Flags
from localspec.errors import ConfigError

if TYPE_CHECKING:
    from localspec.bench.summary import Row
    from localspec.bench.sweeper import SweepRow
    from localspec.config.options import RequestOptions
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

DRAFT_COLUMNS = ("accepted", "tokens/pass", "identical")
_DEFAULTS = {"temperature": 0.0, "max_tokens": 128}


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
    from localspec.machine import cpu_name

    return {"cpu": cpu_name()}


def speed_cells(row: "Row | SweepRow") -> list[str]:
    """Tokens a second, the speedup, and its range over the repeats."""
    low, high = row.speedup_low, row.speedup_high
    spread = "-" if low == high else f"{low:.2f} to {high:.2f}"
    return [_cell(row.tokens_per_second, ".1f"), _cell(row.speedup, ".2f"), spread]


def draft_cells(row: "Row | SweepRow") -> list[str]:
    """The cells under `DRAFT_COLUMNS`."""
    identical = "-" if row.identical is None else f"{row.identical} of {row.replies}"
    return [_cell(row.accept_rate, ".0%"), _cell(row.tokens_per_pass, ".2f"), identical]


def _cell(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def check_outputs(table: Path | None, plot: Path | None) -> None:
    """Refuse a bad --csv or --plot before a long measurement rather than after it."""
    from localspec.bench.plots import check_plot

    for path in filter(None, (table, plot)):
        check_writable(path)
    check_plot(plot)


def check_writable(path: Path) -> None:
    folder = next(parent for parent in path.absolute().parents if parent.exists()) if path.name else path
    if (path.exists() and not path.is_file()) or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ConfigError(f"Cannot write {path}. Give a file in a folder that you can write to.")


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    from localspec.storage import atomic_path

    with (
        atomic_path(path) as partial,
        partial.open("w", newline="", encoding="utf-8", errors="replace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(rows[0])
        writer.writerows([_inert(value) for value in row.values()] for row in rows)


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    return (
        f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
    )
