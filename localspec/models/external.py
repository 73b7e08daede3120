"""Finds the GGUF files that LM Studio and Ollama hold. Their folders are only ever read."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from localspec.models.quants import model_files

_OLLAMA_SERVICE = Path("/usr/share/ollama/.ollama/models")


def find(program: str) -> dict[str, Path]:
    """The models of `lmstudio` or `ollama`, by names that start with the program and a colon."""
    found: dict[str, Path] = {}
    for name, path in _lm_studio() if program == "lmstudio" else _ollama():
        found.setdefault(f"{program}:{name}", path)
    return found


def _lm_studio() -> Iterator[tuple[str, Path]]:
    for home in (Path.home() / ".lmstudio", Path.home() / ".cache" / "lm-studio"):
        folders = [home / "models"]
        with suppress(OSError, ValueError, KeyError, TypeError):
            folders.insert(0, Path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"]))
        for folder in filter(Path.is_absolute, folders):
            for name in sorted(model_files(_files_under(folder))):
                yield name, folder / name


def _ollama() -> Iterator[tuple[str, Path]]:
    chosen = os.environ.get("OLLAMA_MODELS")
    for folder in [Path(chosen)] if chosen else [Path.home() / ".ollama" / "models", _OLLAMA_SERVICE]:
        for manifest in sorted(_files_under(folder / "manifests")):
            model, _, tag = manifest.rpartition("/")
            model = model.removeprefix("registry.ollama.ai/").removeprefix("library/")
            with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
                for layer in json.loads((folder / "manifests" / manifest).read_bytes())["layers"]:
                    blob = folder / "blobs" / layer["digest"].replace(":", "-")
                    if layer["mediaType"] == "application/vnd.ollama.image.model" and blob.is_file():
                        yield f"{model}:{tag}", blob


def _files_under(folder: Path) -> Iterator[str]:
    for parent, _, files in os.walk(folder):
        for file in files:
            yield Path(parent, file).relative_to(folder).as_posix()
