"""Where converted models live: `converted/v1/<source>/<revision>/<name>-<quant>.gguf`.

A `source.json` beside the files says what they were made from. `v1` changes with this layout, or when a
change to the converter makes older files wrong.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import quote

from localspec import storage
from localspec.errors import ModelFileError
from localspec.models.long_jobs import Progress, exclusive
from localspec.models.quants import CONVERSION_DEFAULT
from localspec.models.ref import WEIGHT_SUFFIXES, ModelRef

FORMAT_VERSION = 1
# In an embedding model: its tokenizer.json, and as JSON its `prompt`, `lowercase` and the `ends` of a text.
TOKENIZER_KEY, READING_KEY = "tokenizer.huggingface.json", "localspec.embedding.v1"
HEAD_SUFFIX = ".head.gguf"  # a head has one such file for each target


@dataclass(frozen=True)
class Manifest:
    source: str  # a repository, or the absolute path of a folder
    downloaded: str | None = None  # the snapshot, if localspec downloaded it and so may delete it


def root() -> Path:
    return storage.home() / "converted" / f"v{FORMAT_VERSION}"


def path_of(ref: ModelRef) -> Path | None:
    """Where this model's conversion is or would be. None if it has nothing to convert."""
    if ref.folder:
        real = ref.folder.resolve()
        name, folder = real.name, root() / f"{real.name}-{digest(str(real))}" / _fingerprint(real)
    elif source := ref.safetensors:
        name = source.repo.partition("/")[2]
        folder = root() / source.repo.replace("/", "--") / quote(source.revision or "main", safe="")
    else:
        return None
    return folder / f"{name}-{ref.quant or CONVERSION_DEFAULT}.gguf"


def locked(path: Path, what: str, progress: Progress) -> AbstractContextManager[None]:
    """The lock on all conversions from the same source as the one at `path`."""
    return exclusive(root() / ".locks" / f"{path.parents[1].name}.lock", what, progress)


def all_files() -> Iterator[tuple[Path, Manifest]]:
    for path in sorted(root().glob("*/*/*.gguf")):
        if manifest := read_manifest(path.parent):
            yield path, manifest


def read_manifest(folder: Path) -> Manifest | None:
    try:
        fields = json.loads((folder / "source.json").read_bytes())
        return Manifest(fields["source"], fields["downloaded"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    with storage.atomic_path(folder / "source.json") as partial:
        partial.write_text(json.dumps({"version": FORMAT_VERSION, **asdict(manifest)}))


def _fingerprint(folder: Path) -> str:
    """Changes when the checkpoint does, so that a retrained model is converted again."""
    kinds = (*WEIGHT_SUFFIXES, ".json", ".model", ".jinja")
    try:
        paths = [*sorted(folder.iterdir()), folder / "1_Pooling" / "config.json"]
        files = [(path.name, path.stat()) for path in paths if path.suffix in kinds and path.is_file()]
    except OSError as error:
        raise ModelFileError(f"Cannot read {folder}: {error.strerror or error}.") from error
    return digest(repr([(name, status.st_size, status.st_mtime_ns) for name, status in files]))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
