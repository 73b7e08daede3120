"""Saves a stage's result so that an interrupted run leaves no half-written file."""

from pathlib import Path

import torch


def save(value: object, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    torch.save(value, partial)
    partial.replace(path)
