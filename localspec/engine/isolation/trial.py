"""Tries a model file in a child process before this one loads it, because llama.cpp aborts on many faults.

What it aborts on is in the header, so a pass is remembered for the header's content, wherever the file lies.
"""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from localspec import storage
from localspec.engine.isolation import child
from localspec.engine.kernels import binding
from localspec.engine.native import VERSION
from localspec.errors import ModelFileError, PromptError, StorageError
from localspec.gguf_header import Header

log = logging.getLogger("localspec")

FOLDER_VARIABLE = "LOCALSPEC_TRIALS"
SECONDS, _BYTES_PER_SECOND = 120, 5e6  # a trial that takes longer than both allow has hung
_FORMAT = 1
_SOURCE_PATH = re.compile(r"^\S*[/\\](?=[\w.-]+:\d+: )")

# Every byte that UTF-8 has, mostly in characters that no vocabulary holds whole.
_FIRST_BYTES = [
    *range(0x97, 0x800, 0x40),
    0x8F7,
    *range(0x17F7, 0x10000, 0x1000),
    *range(0x3FFF7, 0x100000, 0x40000),
]
TEXTS = ["Hello 42.\n", *map(chr, [*range(0x80), *_FIRST_BYTES, *range(0x10FF80, 0x10FFC0)])]

_passed: set[Path] = set()  # for storage that cannot be written


def marker_folder() -> Path:
    """Where passed trials and self-tests leave their empty files."""
    return storage.home() / "selftest" / f"v{_FORMAT}"


@cache
def libraries() -> list[str]:
    """Names this build of llama.cpp and of the kernels."""
    binding.library()  # a short error if they are missing
    return [VERSION, hashlib.sha256(binding.LIBRARY.read_bytes()).hexdigest()]


def require_trial(
    headers: Sequence[Header], facts: object, function: Callable[..., object], *arguments: object
) -> None:
    """Raise unless `function(*arguments)` works in a child, or once did with these headers and `facts`.

    A crash is blamed on the last header. It is not remembered: lack of memory can cause one too.
    """
    if child.inside:
        return
    name = storage.name_of([[header.digest for header in headers], function.__qualname__, facts, libraries()])
    path, size = headers[-1].shards[0], sum(header.weight_bytes for header in headers)

    def test() -> bool:
        child.call(function, *arguments, seconds=SECONDS + size / _BYTES_PER_SECOND, reuse=True)
        return True

    folder = os.environ.get(FOLDER_VARIABLE)
    marker = (storage.expanded(folder) if folder else marker_folder()) / f"{name}-trial"
    try:
        remembered(marker, test)
    except child.Died as error:
        cause = "".join(filter(str.isprintable, _SOURCE_PATH.sub("", str(error))))[:200].rstrip(".")
        raise ModelFileError(
            f"{path} is damaged or unsupported: llama.cpp failed on it in a trial ({cause}). "
            "Download it again, or use another file."
        ) from None
    except child.CannotStart as error:
        log.warning("%s %s is loaded without a trial.", error, path.name)
        _passed.add(marker)


def remembered(marker: Path, test: Callable[[], bool]) -> bool:
    """Whether a test has passed before, or passes now. Only a pass is remembered."""
    with suppress(OSError):
        if marker in _passed or marker.exists():
            return True
    if not test():
        return False
    try:
        with storage.atomic_path(marker) as partial:
            partial.touch()
    except StorageError:
        _passed.add(marker)
    return True


def try_texts(tokenise: Callable[[str], object]) -> None:
    """A tokenizer's part of a trial. A text that it refuses is no fault of the file's."""
    for text in TEXTS:
        with suppress(PromptError):
            tokenise(text)
