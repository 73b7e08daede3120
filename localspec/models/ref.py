"""Turns what a user wrote into a `ModelRef`, without the network and without llama.cpp."""

import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from localspec.errors import ConfigError, ModelFileError, brief, did_you_mean
from localspec.gguf_header import shard_names
from localspec.models import external, foreign_names, registry
from localspec.models.foreign_names import plain
from localspec.models.quants import CONVERSION_DEFAULT, CONVERTIBLE, is_quant, model_files, parse_quant
from localspec.models.registry import Entry, Source
from localspec.storage import expanded

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")  # of checkpoints; the rest are PyTorch's
DEFAULT_MODEL = "smollm2_1_7b"

Origin = Literal["registry", "hub", "file", "folder", "lmstudio", "ollama"]

_MAX_NAME = 4096  # characters; the longest path on Linux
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
    manifest: Path | None = None  # Ollama's, which lists the parts of its Modelfile

    def __str__(self) -> str:
        return self.name


def resolve(
    spec: str | os.PathLike[str],
    *,
    base_dir: Path | None = None,
    quant: str | None = None,
    revision: str | None = None,
) -> ModelRef:
    """Resolve a key, `key:quant`, a path, `owner/repo[:quant]`, its address, or a name that `list` shows.

    Relative paths start at `base_dir`. A key wins over a file or folder of the same name.
    """
    text = os.fspath(spec)
    if not text.strip() or len(text) > _MAX_NAME or re.search("[\0\ud800-\udc7f]", text):  # no path has these
        raise ConfigError(f"{brief(text)} is not a model name. See `localspec list`.")
    if revision is not None and not registry.REVISION.fullmatch(revision):
        raise ConfigError(f"{revision!r} is not a branch, tag or commit.")
    quant = None if quant is None else parse_quant(quant)
    stem, colon, suffix = text.rpartition(":")
    if not colon:
        stem = text

    known = (
        _keys_beside(text, base_dir) if isinstance(spec, str) and registry.KEY.fullmatch(stem.lower()) else {}
    )
    if stem.lower() in known:
        return _from_entry(known[stem.lower()], _agreed(text, suffix if colon else None, quant), revision)
    if _exists(path := _absolute(text, base_dir)):
        return _from_path(text, path, quant, revision)
    is_local = is_quant(suffix) and _exists(_absolute(stem, base_dir))
    if isinstance(spec, str) and not is_local and (address := foreign_names.hub_address(text)):
        return _from_address(text, *address, quant, revision)
    if text.startswith(("lmstudio:", "ollama:")):
        return _from_program(text, quant, revision)
    if colon and stem and _exists(path := _absolute(stem, base_dir)):
        return _from_path(stem, path, _agreed(text, suffix, quant), revision)

    if isinstance(spec, str) and not stem.lower().endswith(".gguf"):
        if registry.REPO.fullmatch(stem):
            return _from_repo(stem, suffix if colon else None, quant, revision)
        if not re.search(r"[/\\]|^[.~]", text):
            raise _unknown(text, stem, suffix if colon else None)
    if isinstance(spec, str) and text.lower().startswith(("http://", "https://")):
        raise ConfigError(f"{text} is a URL outside Hugging Face. Download the file and give its path.")
    raise ModelFileError(
        f"{_absolute(stem if colon and is_quant(suffix) else text, base_dir)} does not exist."
    )


def _keys_beside(text: str, base_dir: Path | None) -> dict[str, Entry]:
    """The registry's names. A file runs even if the user's own registry cannot be read."""
    try:
        return registry.names()
    except ConfigError as error:
        if not _exists(_absolute(text, base_dir)):
            raise
        logging.getLogger("localspec").warning("%s", error)
        return {}


def find_by_selector(family: str, size: str, quant: str) -> ModelRef:
    """The registry's model of this family and size. Letter case and punctuation do not matter."""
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


def _unknown(text: str, stem: str, tag: str | None) -> ConfigError:
    """The error for a bare name, which may be a misspelt key or a name of Ollama's."""
    if held := _held("ollama", f"ollama:{text}"):
        key = foreign_names.key_of(text)
        return ConfigError(
            f"Unknown model {text!r}. Did you mean {held[0]!r}{f' or {key!r}' if key else ''}?"
        )
    if key := foreign_names.key_of(text):
        return ConfigError(f"Unknown model {text!r}. Did you mean {key!r}?")
    elsewhere = "Name any other as owner/repo[:quant], or as ollama:NAME once Ollama has it."
    if family := foreign_names.family_of(text):
        keys = ", ".join(entry.key for entry in family)
        return ConfigError(f"Unknown model {text!r}. The keys of that family are {keys}. {elsewhere}")
    if tag and not is_quant(tag):  # a similar key would be another model
        return ConfigError(f"Unknown model {text!r}. `localspec list` shows the keys. {elsewhere}")
    hint = did_you_mean(stem.lower(), registry.names(), verbatim=True) or " See `localspec list`."
    return ConfigError(f"Unknown model {stem!r}.{hint}")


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
        if gguf.file and not model_files([gguf.file], gguf.repo):  # a draft head, published beside its model
            raise ConfigError(f"{entry.key} comes in one quantisation only.")
        gguf = replace(gguf, file=None)
    quant = quant or entry.quant
    if quant and not revision:  # a revision belongs to the entry's own repositories
        gguf = dict(entry.quants).get(quant, gguf)
    if not gguf:
        _require_convertible(name, quant)
    return ModelRef(name, "registry", entry, quant, gguf=gguf, safetensors=safetensors)


def _from_address(
    text: str, repo: str, suffix: str | None, stated: str | None, quant: str | None, revision: str | None
) -> ModelRef:
    if stated is None:
        return _from_repo(repo, suffix, quant, revision)
    if not registry.REVISION.fullmatch(stated):
        raise ConfigError(f"{stated!r} is not a branch, tag or commit.")
    if revision not in (None, stated):
        raise ConfigError(f"{text} conflicts with the revision {revision}. Give only one of them.")
    return replace(_from_repo(repo, suffix, quant, stated), name=text)  # no shorter name holds the revision


def _from_repo(repo: str, suffix: str | None, quant: str | None, revision: str | None) -> ModelRef:
    if suffix and suffix.lower() == "latest":  # Ollama's word for the default
        suffix = None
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
    held = _held(program, name)
    if held is None:
        hint = did_you_mean(name, external.find(program), verbatim=True) or " See `localspec list`."
        raise ConfigError(f"Unknown model {name!r}.{hint}")
    manifest = external.manifest_of(held[0]) if program == "ollama" else None
    return replace(_from_path(name, held[1], quant, revision), origin=program, manifest=manifest)


def _held(program: str, name: str) -> tuple[str, Path] | None:
    """The full name and the file of another program's model. Letter case matters only to break a tie."""
    held, wanted = external.find(program), (name.lower(), f"{name}:latest".lower())
    found = name if name in held else next((known for known in held if known.lower() in wanted), None)
    return None if found is None else (found, held[found])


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
    return ((base_dir or Path()) / expanded(text)).absolute()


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
