"""The Hugging Face cache on disk: where it is, what it holds, and removal. Nothing here uses the network."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from localspec import storage
from localspec.gguf_header import shard_names
from localspec.models.quants import choose_file
from localspec.models.registry import Source


def roots() -> list[Path]:
    """The caches to read. Only the first is written to."""
    for variable, below in (("HF_HUB_CACHE", ""), ("HUGGINGFACE_HUB_CACHE", ""), ("HF_HOME", "hub")):
        if chosen := os.environ.get(variable):
            return [(storage.expanded(os.path.expandvars(chosen)) / below).absolute()]
    default = Path(os.environ.get("XDG_CACHE_HOME") or storage.expanded("~/.cache"), "huggingface", "hub")
    return [storage.home() / "hub", default] if os.environ.get("LOCALSPEC_HOME") else [default]


def repo_folder(repo: str, root: Path | None = None) -> Path:
    return (root or roots()[0]) / f"models--{repo.replace('/', '--')}"


def lock_file(repo: str, blob: str) -> Path:
    """The lock that huggingface_hub also takes while it downloads this blob."""
    return roots()[0] / ".locks" / repo_folder(repo).name / f"{blob}.lock"


def repos() -> list[str]:
    found = {folder.name for root in roots() for folder in root.glob("models--*--*")}
    return sorted(name.removeprefix("models--").replace("--", "/", 1) for name in found)


def snapshots(source: Source) -> Iterator[Path]:
    """The cached snapshots of a revision. With no revision, all of them, `main` first."""
    for root in roots():
        folder = repo_folder(source.repo, root)
        commit = source.revision or "main"
        with suppress(OSError, ValueError):
            commit = (folder / "refs" / commit).read_text().strip() or commit
        if (named := folder / "snapshots" / commit).is_dir():
            yield named
        if source.revision is None:
            yield from sorted(other for other in folder.glob("snapshots/*") if other != named)


def files_in(snapshot: Path) -> set[str]:
    return {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}


def find_gguf(source: Source, quant: str | None) -> Path | None:
    """The first shard of a cached model, if all its shards are cached."""
    for snapshot in snapshots(source):
        files = files_in(snapshot)
        whole = {file for file in files if files.issuperset(shard_names(file))}
        chosen = shard_names(source.file)[0] if source.file else choose_file(whole, quant, source.repo)
        if chosen in whole:
            return snapshot / str(chosen)
    return None


def is_writable(path: Path) -> bool:
    return path.is_relative_to(roots()[0])


def delete(repo: str, files: list[Path]) -> None:
    """Delete files from a repository's snapshots, and their contents unless another snapshot shares them."""
    folder = repo_folder(repo)
    blobs = {_blob_of(file) for file in files}
    for file in files:
        file.unlink(missing_ok=True)
    in_use = {_blob_of(file) for file in (folder / "snapshots").rglob("*")}
    for blob in blobs - in_use:
        if blob:
            link = folder / "blobs" / blob
            shared = link.resolve() if link.is_symlink() else None
            link.unlink(missing_ok=True)
            if shared:
                _release_shared(shared)


def _release_shared(content: Path) -> None:
    """Delete a file of huggingface_hub 2's store, to which the blobs of several repositories may link."""
    from filelock import FileLock

    root, log = roots()[0].resolve(), logging.getLogger("localspec")
    marker = root / "blobs" / ".huggingface-shared-blobs"  # holds the version of the layout
    if not content.is_file():
        return
    if content.parent.parent != marker.parent or not marker.is_file() or marker.read_bytes().strip() != b"1":
        log.warning("The contents stay in %s, which localspec does not manage. Delete that file.", content)
        return
    with FileLock(f"{content}.lock"):  # huggingface_hub holds it while it adds a link
        users = sorted(
            {link.parents[1].name for link in root.glob("*--*/blobs/*") if link.resolve() == content}
        )
        if users:
            names = " ".join(user.replace("s--", "/", 1).replace("--", "/", 1) for user in users)
            log.warning("Another download shares the contents. `hf cache rm %s` frees the space.", names)
            return
        content.unlink(missing_ok=True)
        Path(f"{content}.refs").unlink(missing_ok=True)


def delete_unfinished(repo: str) -> list[Path]:
    """Delete what interrupted downloads left. Running ones are left alone."""
    from filelock import FileLock, Timeout

    deleted = []
    for partial in repo_folder(repo).glob("blobs/*.incomplete"):
        with suppress(Timeout), FileLock(lock_file(repo, partial.name.partition(".")[0]), timeout=0):
            partial.unlink(missing_ok=True)
            deleted.append(partial)
    return deleted


def _blob_of(file: Path) -> str | None:
    return file.readlink().name if file.is_symlink() else None
