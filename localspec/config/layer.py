"""One source of settings (a file, keywords or flags), sorted by purpose but not yet validated."""

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from localspec.config.validation import Given, SettingError, brief, unknown_key
from localspec.errors import ConfigError
from localspec.models.ref import ModelRef, find_by_selector, resolve

SELECTOR = ("family", "size", "quant")
Values = dict[str, Given]


@dataclass
class ModelLayer:
    """What one source says about one model."""

    name: Values = field(default_factory=dict)  # "path", or the parts of SELECTOR
    knobs: Values = field(default_factory=dict)
    base_dir: Path | None = None  # where a relative path starts

    def resolve(self, quant: str | None = None, revision: str | None = None) -> ModelRef:
        """The model that `name` stands for."""
        if "path" in self.name:
            spec = self.name["path"]
            if not isinstance(spec.value, str | os.PathLike) or not str(spec.value).strip():
                raise SettingError(spec.key, f"must be a model key or a path, not {brief(spec.value)}.")
            try:
                return resolve(spec.value, base_dir=self.base_dir, quant=quant, revision=revision)
            except ConfigError as error:
                if self.base_dir is None:
                    raise
                raise SettingError(spec.key, f"is wrong. {error}") from error
        key = next(iter(self.name.values())).key
        if missing := [part for part in SELECTOR if part not in self.name]:
            raise SettingError(key, f"needs {' and '.join(missing)} beside it; or give a path.")
        if quant or revision:
            raise SettingError(key, "cannot be combined with quantization or revision; give a path.")
        try:
            return find_by_selector(*(str(self.name[part].value) for part in SELECTOR))
        except ConfigError as error:
            raise SettingError(key.rpartition(".")[0], f"is wrong. {error}") from error


@dataclass
class Layer:
    """What one source says about a runner."""

    target: ModelLayer = field(default_factory=ModelLayer)
    draft: ModelLayer = field(default_factory=ModelLayer)
    speculative: Values = field(default_factory=dict)
    request: Values = field(default_factory=dict)
    runner: Values = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)  # keys that belong to other programs


def entries(
    section: Given, known: Collection[str] | None = None, keep_empty: bool = False
) -> Iterator[tuple[str, Given]]:
    """The keys of a section that have a value, in lower case. One outside `known` is an error."""
    if section.value is None:
        return
    if not isinstance(section.value, Mapping):
        raise SettingError(section.key, f"must be a mapping of keys to values, not {brief(section.value)}.")
    seen = set()
    for written, value in section.value.items():
        name = normal_key(written)
        key = f"{section.key}.{written}" if section.key else str(written)
        if known is not None and name not in known:
            raise unknown_key(key, name, known)
        if name in seen:
            raise SettingError(key, "is given twice.")
        seen.add(name)
        if value is not None or keep_empty:
            yield name, Given(value, key)


def normal_key(written: object) -> str:
    """Keys compare without regard to letter case, and a hyphen is as good as an underscore."""
    return str(written).strip().lower().replace("-", "_")


def put(values: Values, name: str, item: Given) -> None:
    """Store a value that has several spellings; two that disagree are an error."""
    if name in values and values[name].value != item.value:
        raise SettingError(item.key, f"and {values[name].key} are the same setting; keep one.")
    values[name] = item
