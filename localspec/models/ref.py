"""Turns what a user wrote into a `ModelRef`, without the network and without llama.cpp."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from localspec.engine.header import shard_names
from localspec.errors import ConfigError, ModelFileError, did_you_mean
from localspec.models import external, registry
from localspec.models.quants import CONVERSION_DEFAULT, CONVERTIBLE, is_quant, model_files, parse_quant
from localspec.models.registry import Entry, Source

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")  # of checkpoints; the rest are PyTorch's
DEFAULT_MODEL = "smollm2_1_7b"

Origin = Literal["registry", "hub", "file", "folder", "lmstudio", "ollama"]
_REVISION = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)

MAX_SHARE = 0.2  # of the target's size


@dataclass(frozen=True)
class ModelRef:
    """A model and where to get it. It has `path`, or `folder`, or one or both of the repositories."""

    name: str
    origin: Origin
    entry: Entry | None = None
    quant: str | None = None
    path: Path | None = None  # a GGUF file
    folder: Path | None = None  # a checkpoint
    gguf: Source | None = None
    safetensors: Source | None = None

    def __str__(self) -> str:
        return self.name


def resolve(
    spec: str | os.PathLike[str],
    *,
    base_dir: Path | None = None,
    quant: str | None = None,
    revision: str | None = None,
) -> ModelRef:
    """Resolve a key, `key:quant`, a path, `owner/repo[:quant]`, or a name that `localspec list` shows.

    Relative paths start at `base_dir`. A key wins over a file or folder of the same name.
    """
    text = os.fspath(spec)
    if not text.strip() or "\0" in text:
        raise ConfigError(f"{text!r} is not a model name. See `localspec list`.")
    if revision is not None and not _REVISION.fullmatch(revision):
        raise ConfigError(f"{revision!r} is not a branch, tag or commit.")
    quant = None if quant is None else parse_quant(quant)
    stem, colon, suffix = text.rpartition(":")
    if not colon:
        stem = text

    known = registry.names()
    if isinstance(spec, str) and stem.lower() in known:
        return _from_entry(known[stem.lower()], _agreed(text, suffix if colon else None, quant), revision)
    if _exists(path := _absolute(text, base_dir)):
        return _from_path(text, path, quant, revision)
    if text.startswith(("lmstudio:", "ollama:")):
        return _from_program(text, quant, revision)
    if colon and stem and _exists(path := _absolute(stem, base_dir)):
        return _from_path(stem, path, _agreed(text, suffix, quant), revision)

    if isinstance(spec, str) and not stem.lower().endswith(".gguf"):
        if registry.REPO.fullmatch(stem):
            return _from_repo(stem, suffix if colon else None, quant, revision)
        if text.startswith(("http://", "https://")):
            raise ConfigError(f"{text} is a URL. Name a Hugging Face model as owner/repo[:quant].")
        if not re.search(r"[/\\]|^[.~]", text):
            hint = did_you_mean(stem.lower(), known, verbatim=True) or " See `localspec list`."
            raise ConfigError(f"Unknown model {stem!r}.{hint}")
    raise ModelFileError(
        f"{_absolute(stem if colon and is_quant(suffix) else text, base_dir)} does not exist."
    )


def find_by_selector(family: str, size: str, quant: str) -> ModelRef:
    """The registry's model of this family and size. Letter case and punctuation do not matter."""

    def plain(text: str | None) -> str:
        return re.sub(r"[^a-z0-9]", "", (text or "").lower())

    labelled = [entry for entry in registry.entries().values() if entry.family and entry.size]
    related = [entry for entry in labelled if plain(entry.family) == plain(family)]
    if not related:
        hint = did_you_mean(family.lower(), {str(entry.family) for entry in labelled}, verbatim=True)
        raise ConfigError(f"No model has the family {family!r}.{hint or ' See `localspec list`.'}")
    sized = [entry for entry in related if plain(entry.size) == plain(size)]
    if not sized:
        sizes = ", ".join(dict.fromkeys(str(entry.size) for entry in related))
        raise ConfigError(f"The family {family!r} has no size {size!r}. It has {sizes}.")
    wanted = parse_quant(quant)
    return _from_entry(next((entry for entry in sized if entry.quant == wanted), sized[0]), wanted, None)


def recommended_draft(ref: ModelRef) -> ModelRef | None:
    """The draft that the registry records for this model, if any."""
    if ref.entry is None or ref.entry.draft is None:
        return None
    return resolve(ref.entry.draft, base_dir=registry.user_file().parent)


def _from_entry(entry: Entry, quant: str | None, revision: str | None) -> ModelRef:
    is_default = quant in (None, entry.quant)
    name = entry.key if is_default else f"{entry.key}:{quant}"
    if entry.path:
        if not _exists(entry.path):
            raise ModelFileError(f"{entry.path}, the path of {entry.key}, does not exist.")
        if entry.path.is_dir():
            quant = quant or entry.quant
        elif is_default:
            quant = None
        local = _from_path(entry.key, entry.path, quant, revision)
        return replace(local, name=name, origin="registry", entry=entry)

    gguf, safetensors = (
        source and replace(source, revision=revision or source.revision)
        for source in (entry.gguf, entry.safetensors)
    )
    if gguf and not is_default:
        if gguf.file and not model_files([gguf.file]):  # a draft head, published beside its model
            raise ConfigError(f"{entry.key} comes in one quantisation only.")
        gguf = replace(gguf, file=None)
    quant = quant or entry.quant
    if not gguf:
        _require_convertible(name, quant)
    return ModelRef(name, "registry", entry, quant, gguf=gguf, safetensors=safetensors)


def _from_repo(repo: str, suffix: str | None, quant: str | None, revision: str | None) -> ModelRef:
    if suffix and suffix.lower().endswith(".gguf"):
        if quant:
            raise ConfigError(f"{repo}:{suffix} names one file, so a quantisation cannot be chosen.")
        return ModelRef(f"{repo}:{suffix}", "hub", gguf=Source(repo, revision, suffix))
    quant = _agreed(f"{repo}:{suffix}", suffix, quant)
    source = Source(repo, revision)
    return ModelRef(f"{repo}:{quant}" if quant else repo, "hub", quant=quant, gguf=source, safetensors=source)


def _from_path(name: str, path: Path, quant: str | None, revision: str | None) -> ModelRef:
    if revision:
        raise ConfigError(f"{name} is a local model, so it has no revision.")
    if not path.is_dir():
        if quant:
            raise ConfigError(f"{name} is a GGUF file, so its quantisation cannot be chosen.")
        return ModelRef(name, "file", path=path)
    has_weights = any(file.suffix.lower() in WEIGHT_SUFFIXES for file in path.glob("*"))
    if not (path / "config.json").is_file() or not has_weights:
        inside = min(path.glob("*.gguf"), default=None)
        hint = f"Name a file in it, such as {inside.name}" if inside else "Name a GGUF file instead"
        raise ModelFileError(f"{path} is a folder without config.json and safetensors weights. {hint}.")
    _require_convertible(name, quant)
    return ModelRef(
        f"{name}:{quant}" if quant else name, "folder", quant=quant or CONVERSION_DEFAULT, folder=path
    )


def _from_program(name: str, quant: str | None, revision: str | None) -> ModelRef:
    program: Origin = "ollama" if name.startswith("ollama:") else "lmstudio"
    held = external.find(program)
    path = held.get(name) or held.get(f"{name}:latest")
    if path is None:
        hint = did_you_mean(name, held, verbatim=True) or " See `localspec list`."
        raise ConfigError(f"Unknown model {name!r}.{hint}")
    return replace(_from_path(name, path, quant, revision), origin=program)


def _agreed(text: str, suffix: str | None, quant: str | None) -> str | None:
    if suffix is None:
        return quant
    if quant not in (None, parse_quant(suffix)):
        raise ConfigError(f"{text} conflicts with the quantisation {quant}. Give only one of them.")
    return parse_quant(suffix)


def _require_convertible(name: str, quant: str | None) -> None:
    if quant and quant not in CONVERTIBLE:
        raise ConfigError(f"{name} cannot be converted to {quant}. Choose from {', '.join(CONVERTIBLE)}.")


def _absolute(text: str, base_dir: Path | None) -> Path:
    # Links are not followed: in the Hugging Face cache only the link has the shard's name.
    return ((base_dir or Path()) / os.path.expanduser(text)).absolute()  # noqa: PTH111 (never raises)


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (never raises)


def helpful_draft(target: ModelRef) -> ModelRef | None:
    """The recommended draft, unless it is known to be too large."""
    draft = recommended_draft(target)
    if draft is None:
        return None
    ours, theirs = gigabytes(target), gigabytes(draft)
    return None if ours and theirs and theirs > MAX_SHARE * ours else draft


def gigabytes(ref: ModelRef, stored: Path | None = None) -> float | None:
    """The size of a local file, or else the recorded size, scaled to the quantisation."""
    if path := ref.path or stored:
        with suppress(OSError):
            return sum(path.with_name(name).stat().st_size for name in shard_names(path.name)) / 1e9
    if ref.entry is None or ref.entry.size_gb is None:
        return None
    wanted, recorded = _bits(ref.quant), _bits(ref.entry.quant)
    return ref.entry.size_gb * (wanted / recorded if wanted and recorded else 1)


def _bits(quant: str | None) -> float | None:
    """Roughly, for each weight: the number in the name, and half a bit for scales."""
    number = re.search(r"\d+", quant or "")
    return int(number[0]) + 0.5 if number else None
