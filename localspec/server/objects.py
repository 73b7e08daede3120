"""Reads the objects in a request by type, with errors that name the place."""

from typing import Any

from localspec.config.validation import brief
from localspec.server.api_errors import bad

_KINDS: dict[type, str] = {str: "a text", bool: "true or false", list: "a list", dict: "an object"}


class Fields:
    """An object in a request, whose entries are read by type. `path` names it in errors. Null is absent."""

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            raise bad(path, f"must be an object, not {brief(value)}.")
        self.given: dict[str, Any] = {key: item for key, item in value.items() if item is not None}
        self.path = path

    @property
    def kind(self) -> str:
        return str(self.get("type", str, ""))

    def has(self, name: str) -> bool:
        return name in self.given

    def get(self, name: str, kinds: type | tuple[type, ...], default: Any) -> Any:
        if name in self.given and not isinstance(self.given[name], kinds):
            wanted = " or ".join(map(_KINDS.__getitem__, kinds if isinstance(kinds, tuple) else [kinds]))
            raise bad(self._path_of(name), f"must be {wanted}, not {brief(self.given[name])}.")
        return self.given.get(name, default)

    def required(self, name: str, kinds: type | tuple[type, ...]) -> Any:
        if name not in self.given:
            raise bad(self._path_of(name), "is required.", "missing_required_parameter")
        return self.get(name, kinds, None)

    def one_of(self, name: str, words: tuple[str, ...]) -> str:
        if (word := self.required(name, str)) not in words:
            raise bad(self._path_of(name), f"must be one of {', '.join(words)}, not {brief(word)}.")
        return str(word)

    def object(self, name: str) -> "Fields":
        return Fields(self.given.get(name, {}), self._path_of(name))

    def objects(self, name: str) -> list["Fields"]:
        path = self._path_of(name)
        return [Fields(item, f"{path}[{at}]") for at, item in enumerate(self.get(name, list, []))]

    def blocks(self, name: str) -> list["Fields"]:
        """Content, for which a text is short for one text block."""
        value = self.get(name, (str, list), [])
        return [Fields({"type": "text", "text": value})] if isinstance(value, str) else self.objects(name)

    def _path_of(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name
