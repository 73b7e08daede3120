"""Cells of printed tables, and CSV files."""

import csv
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from localspec.errors import ConfigError


def cell(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def spread(low: float | None, high: float | None) -> str:
    return "-" if low == high else f"{low:.2f} to {high:.2f}"


def check_writable(path: Path | None) -> None:
    """Fail before a long measurement rather than after it."""
    if path is None:
        return
    folder = next(parent for parent in path.absolute().parents if parent.exists()) if path.name else path
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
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
