"""The file that `localspec trim` writes, and what it needs to know of a tokenizer."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from localspec.errors import ConfigError, ModelFileError
from localspec.gguf_header import Array, Header
from localspec.storage import atomic_path, read_up_to

_FORMAT, _VERSION = "localspec draft vocabulary", 1
_MAX_BYTES = 16 << 20
_SPECIAL_TYPES = (2, 3, 4)  # unknown, control, user-defined
_PADDING_TYPE = 5
_REMEDY = "Make one for this draft with `localspec trim`."


class TokenTable:
    """A model's tokens without the padding at their end, in which models of one family differ."""

    def __init__(self, header: Header) -> None:
        self._metadata = metadata = header.metadata
        self._name = header.shards[0].name
        if not isinstance(tokens := metadata.get("tokenizer.ggml.tokens"), Array) or not tokens:
            raise ModelFileError(f"{header.shards[0]} has no tokenizer.")
        types = metadata.get("tokenizer.ggml.token_type")
        kinds = types.read()[: len(tokens)] if isinstance(types, Array) else []
        self.size = self.padded_size = len(tokens)
        while 1 < self.size <= len(kinds) and kinds[self.size - 1] == _PADDING_TYPE:
            self.size -= 1
        named = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos", "eot", "eom")]
        special = {token for token, kind in enumerate(kinds) if kind in _SPECIAL_TYPES}
        self.special = sorted(special | {t for t in named if isinstance(t, int) and 0 <= t < self.size})

    def _digest(self) -> str:
        tokens = self._metadata["tokenizer.ggml.tokens"].read()[: self.size]
        return hashlib.sha256(b"".join(b"%d:%b" % (len(token), token) for token in tokens)).hexdigest()

    def write(self, path: Path, tokens: Sequence[int]) -> None:
        fields = {"format": _FORMAT, "version": _VERSION, "model": self._name, "tokenizer": self._digest()}
        with atomic_path(path) as partial:
            text = json.dumps({**fields, "tokens": sorted(tokens)}, separators=(",", ":"))
            partial.write_text(text + "\n", "utf-8")

    def read(self, path: Path) -> list[int]:
        """The kept tokens, in order."""
        fields = _fields(path)
        if fields.get("tokenizer") != self._digest():
            raise ConfigError(
                f"{path} was made for another tokenizer: that of {str(fields.get('model'))[:100]}, "
                f"which differs from {self._name}'s. {_REMEDY}"
            )
        tokens = fields.get("tokens")
        if not (
            tokens and isinstance(tokens, list) and all(type(t) is int and 0 <= t < self.size for t in tokens)
        ):
            raise ConfigError(f"{path} is damaged: its tokens must be ids below {self.size}. {_REMEDY}")
        return sorted(set(tokens))


def _fields(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(read_up_to(path, _MAX_BYTES, "the draft vocabulary"))
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
        raise ConfigError(f"{path} is not a draft vocabulary, or is damaged. {_REMEDY}")
    if (version := fields.get("version")) != _VERSION:
        raise ConfigError(
            f"{path} has format version {str(version)[:20]}, and this localspec reads {_VERSION}. {_REMEDY}"
        )
    return fields
