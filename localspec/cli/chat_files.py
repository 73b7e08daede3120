"""A chat's files, which only their owner can read: a saved conversation, and the typed history."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from localspec import storage
from localspec.cli.answer import Messages
from localspec.encoding import decode_text
from localspec.errors import ConfigError, InputError, brief

VERSION = 1  # of both files
MAX_BYTES = 16 * 2**20
HISTORY_ENTRIES, HISTORY_ENTRY_CHARACTERS = 500, 5000  # even as escapes, they fit in MAX_BYTES


class Saved(NamedTuple):
    """A conversation, with the system message first if there is one, and the options of `/set`."""

    model: str
    options: dict[str, Any]
    messages: Messages


def save_chat(path: Path, chat: Saved) -> None:
    """Write `chat`. Only a saved chat or an empty file is replaced."""
    if path.exists() and not (path.is_file() and path.stat().st_size == 0):
        try:
            load_chat(path)
        except InputError:
            raise ConfigError(f"{path} exists and is not a saved chat. Choose another name.") from None
    _write(path, chat._asdict())


def load_chat(path: Path) -> Saved:
    fields = _read(path)
    options, messages = fields.get("options", {}), fields.get("messages")
    if not isinstance(messages, list) or not isinstance(options, dict):
        raise ConfigError(f"{path} is not a saved chat: `messages` must be a list, and `options` an object.")
    checked: Messages = []
    for number, message in enumerate(messages, 1):
        parts = _lowered(message) if isinstance(message, dict) else {}
        role, content = str(parts.get("role")).strip().lower(), parts.get("content")
        if role not in ("system", "user", "assistant") or not isinstance(content, str):
            raise ConfigError(
                f"{path}: message {number} needs a `role` (system, user or assistant) and text as `content`."
            )
        checked.append({"role": role, "content": content})
    return Saved(str(fields.get("model") or ""), _lowered(options), checked)


def history_file() -> Path:
    """Not prompt_toolkit's `FileHistory`, which has no bound and no version, and which others can read."""
    return storage.home() / "history.json"


def read_history() -> list[str]:
    """Oldest first."""
    path = history_file()
    entries = _read(path).get("entries") if path.exists() else []
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise ConfigError(f"{path}: `entries` must be a list of texts.")
    return entries


def add_to_history(entry: str) -> None:
    """The file is read again each time, because another chat may have added to it."""
    if len(entry) <= HISTORY_ENTRY_CHARACTERS:
        _write(history_file(), {"entries": [*read_history(), entry][-HISTORY_ENTRIES:]})


def _lowered(fields: dict[str, Any]) -> dict[str, Any]:
    return {name.lower(): value for name, value in fields.items()}


def _read(path: Path) -> dict[str, Any]:
    if path.exists() and not path.is_file():
        raise ConfigError(f"{path} is not a file.")
    text = decode_text(storage.read_up_to(path, MAX_BYTES, "the file"))
    try:
        document = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from None
    fields = _lowered(document) if isinstance(document, dict) else {}
    if "version" not in fields:
        raise ConfigError(f"{path} has no `version`, so it is not a file of localspec's chat.")
    if fields["version"] not in (VERSION, str(VERSION)):
        raise ConfigError(f"{path}: this localspec reads version {VERSION}, not {brief(fields['version'])}.")
    return fields


def _write(path: Path, fields: dict[str, Any]) -> None:
    text = json.dumps({"version": VERSION, **fields}, ensure_ascii=False, indent=1) + "\n"
    data = text.encode(errors="backslashreplace")  # which spells a lone surrogate as JSON does
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} would be larger than {MAX_BYTES >> 20} MiB, too large to read again.")
    with storage.atomic_path(path.resolve()) as partial:
        partial.touch(0o600)
        partial.write_bytes(data)
