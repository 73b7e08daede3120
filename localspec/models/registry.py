"""The bundled `models.yaml`, with the user's own entries on top."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from localspec import storage
from localspec.errors import ConfigError, did_you_mean
from localspec.models.quants import parse_quant, quant_of

FORMAT_VERSION = 1
REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_KEY = re.compile(r"[a-z0-9][a-z0-9_.-]*")
_TEXT_FIELDS = ("description", "architecture", "licence", "family", "size", "quant", "tokenizer", "draft")
_ENTRY_FIELDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys((*_TEXT_FIELDS, "path"), (str,)),
    **dict.fromkeys(("gguf", "safetensors"), (dict,)),
    "aliases": (list,),
    "size_gb": (float, int),
    "vocab_size": (int,),
}


@dataclass(frozen=True)
class Source:
    """A Hugging Face repository."""

    repo: str
    revision: str | None = None
    file: str | None = None


@dataclass(frozen=True)
class Entry:
    """What is recorded about a key, and so known before any download."""

    key: str
    aliases: tuple[str, ...] = ()
    description: str | None = None
    architecture: str | None = None
    licence: str | None = None
    family: str | None = None
    size: str | None = None  # a label such as "1.7b"
    quant: str | None = None  # the default
    size_gb: float | None = None  # of the default quantisation, roughly
    tokenizer: str | None = None  # a label shared by entries with the same tokens
    vocab_size: int | None = None
    draft: str | None = None
    gguf: Source | None = None
    safetensors: Source | None = None
    path: Path | None = None


def user_file() -> Path:
    return storage.home() / "models.yaml"


def entries() -> dict[str, Entry]:
    """Every entry by key. A user's entry replaces a bundled one with the same key."""
    path = user_file()
    return {**_bundled(), **(_load(path) if path.exists() else {})}


def names() -> dict[str, Entry]:
    """Every entry by key and by alias."""
    by_key = entries()
    return {alias: entry for entry in by_key.values() for alias in entry.aliases} | by_key


@functools.cache
def _bundled() -> dict[str, Entry]:
    installed = Path(__file__).with_name("models.yaml")
    return _load(installed if installed.exists() else Path(__file__).parents[2] / "models.yaml")


def _load(path: Path) -> dict[str, Entry]:
    try:
        document = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror or error}.") from error
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if document is None:
        return {}
    try:
        if isinstance(document, dict) and document.get("version", FORMAT_VERSION) != FORMAT_VERSION:
            raise ConfigError(f"this localspec reads version {FORMAT_VERSION}, not {document['version']!r}.")
        models = _checked(document, {"version": (int,), "models": (dict,)}, "the file").get("models", {})
        loaded = [_entry(str(key).lower(), fields, path.parent) for key, fields in models.items()]
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return {entry.key: entry for entry in loaded}


def _entry(key: str, raw: object, folder: Path) -> Entry:
    fields = _checked(raw, _ENTRY_FIELDS, key)
    fields["aliases"] = tuple(str(alias).lower() for alias in fields.get("aliases", ()))
    for name in (key, *fields["aliases"]):
        if not _KEY.fullmatch(name):
            raise ConfigError(f"the key {name!r} may only hold letters, digits, '_', '.' and '-'.")
    if ("path" in fields) == ("gguf" in fields or "safetensors" in fields):
        raise ConfigError(f"{key} needs either `path`, or one or both of `gguf` and `safetensors`.")
    if "path" in fields:
        fields["path"] = folder / Path(fields["path"]).expanduser()
    for kind, allowed in (("gguf", ("repo", "revision", "file")), ("safetensors", ("repo", "revision"))):
        if kind in fields:
            source = _checked(fields[kind], dict.fromkeys(allowed, (str,)), f"{key}.{kind}")
            if not REPO.fullmatch(source.get("repo", "")):
                raise ConfigError(f"{key}.{kind} needs `repo: owner/name`.")
            fields[kind] = Source(**source)
    if "quant" in fields:
        fields["quant"] = parse_quant(fields["quant"])
    elif "gguf" in fields and fields["gguf"].file:
        fields["quant"] = quant_of(fields["gguf"].file)
    return Entry(key, **fields)


def _checked(raw: object, allowed: Mapping[str, tuple[type, ...]], where: str) -> dict[str, Any]:
    if not isinstance(raw, dict):
        raise ConfigError(f"{where} must be a mapping.")
    for name, value in raw.items():
        if name not in allowed:
            hint = did_you_mean(name, allowed, verbatim=True)
            raise ConfigError(f"{where} has an unknown field {name!r}.{hint}")
        if value is not None and type(value) not in allowed[name]:
            raise ConfigError(f"`{name}` in {where} must be a {allowed[name][0].__name__}, not {value!r}.")
    return {name: value for name, value in raw.items() if value is not None}
