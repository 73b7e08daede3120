"""The bundled `models.yaml`, with the user's own entries on top."""

import functools
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from localspec import storage
from localspec.errors import ConfigError, brief, did_you_mean
from localspec.models.quants import parse_quant, quant_of
from localspec.storage import expanded
from localspec.yaml_file import load_yaml

FORMAT_VERSION = 1
REPO = re.compile(r"\w[\w.-]{0,99}/\w[\w.-]{0,99}", re.ASCII)
REVISION = re.compile(r"\w[\w.-]{0,199}(/\w[\w.-]{0,199})*", re.ASCII)
KEY = re.compile(r"[a-z0-9][a-z0-9_.-]{0,199}")
_TEXT_FIELDS = (
    "description",
    "architecture",
    "licence",
    "family",
    "size",
    "quant",
    "tokenizer",
    "draft",
    "good_for",
    "variant_of",
)
_ENTRY_FIELDS: dict[str, type] = {
    **dict.fromkeys((*_TEXT_FIELDS, "path"), str),
    **dict.fromkeys(("gguf", "safetensors", "quants"), dict),
    "aliases": list,
    "can": list,
    "rank": int,
    "size_gb": float,
    "vocab_size": int,
    "hidden_size": int,
}
_KINDS = {str: "text", dict: "a mapping", list: "a list", float: "a number", int: "a whole number"}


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
    hidden_size: int | None = None  # of a head: its target's
    draft: str | None = None
    good_for: str | None = None
    can: tuple[str, ...] = ()  # of `tools`, `thinking`, `embedding` and `rerank`
    variant_of: str | None = None  # the key under which `list` folds it
    rank: int | None = None  # among the recommended: the lowest that fits comes first
    gguf: Source | None = None
    safetensors: Source | None = None
    path: Path | None = None
    quants: tuple[tuple[str, Source], ...] = ()  # the quantisations that are published elsewhere than `gguf`


def user_file() -> Path:
    return storage.home() / "models.yaml"


def entries() -> dict[str, Entry]:
    """Every entry by key. A user's entry replaces a bundled one with the same key."""
    path = user_file()
    return {**_bundled(), **(_entries(load_yaml(path), path) if os.path.isfile(path) else {})}  # noqa: PTH113 (never raises)


def names() -> dict[str, Entry]:
    """Every entry by key and by alias."""
    by_key = entries()
    return {alias: entry for entry in by_key.values() for alias in entry.aliases} | by_key


@functools.cache
def _bundled() -> dict[str, Entry]:
    installed = Path(__file__).with_name("models.yaml")
    path = installed if installed.exists() else Path(__file__).parents[2] / "models.yaml"
    # Like `load_yaml`, this leaves scalars as text. It has no limits, and is many times faster.
    return _entries(yaml.load(path.read_bytes(), getattr(yaml, "CBaseLoader", yaml.BaseLoader)), path)


def _entries(document: object, path: Path) -> dict[str, Entry]:
    if document is None:
        return {}
    try:
        version = document.get("version") if isinstance(document, dict) else None
        if version not in (None, str(FORMAT_VERSION)):
            found = version if str(version).isdecimal() and len(version) < 9 else brief(version)
            raise ConfigError(f"this localspec reads version {FORMAT_VERSION}, not {found}.")
        models = _checked(document, {"version": int, "models": dict}, "the file").get("models", {})
        loaded = [_entry(key.lower(), fields, path.parent) for key, fields in models.items()]
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return {entry.key: entry for entry in loaded}


def _entry(key: str, raw: object, folder: Path) -> Entry:
    fields = _checked(raw, _ENTRY_FIELDS, _key(key))
    fields["aliases"] = tuple(_key(str(alias).lower()) for alias in fields.get("aliases", ()))
    fields["can"] = tuple(map(str, fields.get("can", ())))
    if ("path" in fields) == ("gguf" in fields or "safetensors" in fields):
        raise ConfigError(f"{key} needs either `path`, or one or both of `gguf` and `safetensors`.")
    if "path" in fields:
        fields["path"] = folder / expanded(fields["path"])
    for kind in ("gguf", "safetensors"):
        if kind in fields:
            fields[kind] = _source(fields[kind], f"{key}.{kind}", has_file=kind == "gguf")
    if "quants" in fields:
        if "path" in fields:
            raise ConfigError(f"{key} has a `path`, so it takes no `quants`.")
        fields["quants"] = tuple(
            (parse_quant(quant), _source(source, f"{key}.quants.{quant}", has_file=True))
            for quant, source in fields["quants"].items()
        )
    if "quant" in fields:
        fields["quant"] = parse_quant(fields["quant"])
    elif "gguf" in fields and fields["gguf"].file:
        fields["quant"] = quant_of(fields["gguf"].file)
    return Entry(key, **fields)


def _key(name: str) -> str:
    if not KEY.fullmatch(name):
        raise ConfigError(f"the key {brief(name)} may only hold up to 200 letters, digits, '_', '.' and '-'.")
    return name


def _source(raw: object, where: str, *, has_file: bool) -> Source:
    fields = _checked(raw, dict.fromkeys(("repo", "revision", *["file"] * has_file), str), where)
    if not REPO.fullmatch(fields.get("repo", "")):
        raise ConfigError(f"{where} needs `repo: owner/name`.")
    if fields.get("revision") and not REVISION.fullmatch(fields["revision"]):
        raise ConfigError(f"`revision` in {where} is not a branch, tag or commit.")
    return Source(**fields)


def _checked(raw: object, allowed: Mapping[str, type], where: str) -> dict[str, Any]:
    if not isinstance(raw, dict):
        raise ConfigError(f"{where} must be a mapping.")
    fields = {}
    for name, value in raw.items():
        if name not in allowed:
            hint = did_you_mean(name, allowed, verbatim=True)
            raise ConfigError(f"{where} has an unknown field {brief(name)}.{hint}")
        if value is not None:
            fields[name] = _typed(value, allowed[name])
            if fields[name] is None:
                raise ConfigError(f"`{name}` in {where} must be {_KINDS[allowed[name]]}, not {brief(value)}.")
    return fields


def _typed(value: Any, kind: type) -> object:
    """`value` as a `kind`, or None if it is none."""
    if kind in (int, float):
        with suppress(TypeError, ValueError):
            if 0 <= (number := kind(value)) < 2**32:
                return number
        return None
    if isinstance(value, str) and re.search("[\0\ud800-\udfff]", value):  # no path can hold these
        return None
    return value if isinstance(value, kind) else None
