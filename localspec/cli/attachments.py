"""Text files that are added to a prompt."""

import re
from collections.abc import Sequence
from pathlib import Path

from localspec.cli.stdin import MAX_BYTES
from localspec.encoding import decode_text
from localspec.errors import PromptError
from localspec.storage import read_up_to

_NOT_TEXT = (b"%PDF-", b"\x89PNG", b"\xff\xd8\xff", b"PK\x03\x04")


def read_attachment(path: Path, raw: bool = False) -> str:
    """The file's name and its text in a fence, or for a raw prompt just the text."""
    data = read_up_to(path, MAX_BYTES, "the file", PromptError)
    if data.startswith(_NOT_TEXT) or "\0" in (text := decode_text(data)):
        raise PromptError(f"{path} is not a text file. Images and documents must be turned into text first.")
    if not text.strip():
        raise PromptError(f"{path} is empty.")
    if raw:
        return text
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`{3,}", text))])
    text = re.sub("\r\n?", "\n", text).strip("\n")
    return f"{path.name}:\n{fence}\n{text}\n{fence}"


def with_attachments(attached: Sequence[str], message: str) -> str:
    """They come first, so that another question about them reuses the cached prompt."""
    return "\n\n".join(filter(None, [*attached, message]))
