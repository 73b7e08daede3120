"""Lists the models that are known or present, and removes those that localspec fetched."""

import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from localspec.errors import InputError, ModelFileError, StorageError
from localspec.gguf_header import read_header, shard_names
from localspec.models import converted, external, hub_cache, registry
from localspec.models.fetch import local_path
from localspec.models.long_jobs import silent
from localspec.models.quants import choose_file, gguf_files, quant_of
from localspec.models.ref import WEIGHT_SUFFIXES, ModelRef, resolve
from localspec.models.registry import Entry, Source

_OWNERS = {"lmstudio": "LM Studio", "ollama": "Ollama"}


@dataclass(frozen=True)
class Listing:
    name: str  # `resolve` accepts it
    origin: str  # registry, converted, hub, lmstudio or ollama
    path: Path | None
    size_bytes: int | None  # of all shards; the registry's rough figure if the model is not present
    architecture: str | None
    quant: str | None
    licence: str | None
    entry: Entry  # an empty one for a model that is not in the registry
    problem: str | None = None  # why a present file cannot be used
    needs_ollama: bool = False  # that is the problem

    @property
    def present(self) -> bool:
        return self.path is not None


def list_models() -> list[Listing]:
    """The registry's keys, then the other GGUF files on this machine. Never uses the network."""
    return [_listing(*found) for found in _all()]


def names(removable: bool = False) -> list[str]:
    """The names in `list_models`, or those of the files that localspec stored. No model file is opened."""
    return [
        name
        for name, origin, path, entry in _all()
        if not removable or (path and origin not in _OWNERS and not (entry and entry.path == path))
    ]


def _all() -> Iterator[tuple[str, str, Path | None, Entry | None]]:
    """Name, origin, path and entry."""
    entries, seen = registry.entries(), set()
    for key, own in entries.items():
        seen.add(present := _path_of(key))
        yield key, "registry", present, own
    for origin, name, path in _stored():
        if path not in seen:
            seen.add(path)
            name, entry = _by_key(path, entries) or (name, None)
            yield name, origin, path, entry
    for program in _OWNERS:
        yield from ((name, program, path, None) for name, path in external.find(program).items())


def remove(ref: ModelRef) -> list[Path]:
    """Delete a model's downloaded or converted files, and return their paths. Empty if there are none."""
    if ref.origin in _OWNERS:
        raise InputError(f"{ref.name} belongs to {_OWNERS[ref.origin]}. Remove it there.")
    try:
        if ref.path:
            if converted.root().resolve() not in ref.path.resolve().parents[2:3]:
                raise InputError(f"{ref.path} was given by path, and localspec only removes models by name.")
            return _remove_converted(ref.path.resolve())
        path = converted.path_of(ref)
        removed = _remove_converted(path, with_heads=True) if path and path.parent.is_dir() else []
        for source in (ref.gguf, ref.safetensors):
            removed += hub_cache.delete_unfinished(source.repo) if source else []
        if ref.gguf and (found := hub_cache.find_gguf(ref.gguf, ref.quant)):
            if hub_cache.is_writable(found):
                shards = [found.with_name(name) for name in shard_names(found.name)]
                hub_cache.delete(ref.gguf.repo, shards)
                removed += shards
            elif not removed:
                raise InputError(f"{found} is outside LOCALSPEC_HOME. Unset that variable to remove it.")
    except OSError as error:
        raise StorageError(f"Cannot remove {ref.name}: {error.strerror or error}.") from error
    return removed


def _remove_converted(path: Path, with_heads: bool = False) -> list[Path]:
    """With the last conversion of a checkpoint goes the checkpoint, if localspec downloaded it."""
    with converted.locked(path, path.name, silent):
        heads = sorted(path.parent.glob(f"*{converted.HEAD_SUFFIX}")) if with_heads else []
        removed = [file for file in (path, *heads) if file.is_file()]
        for file in removed:
            file.unlink()
        if any(path.parent.glob("*.gguf")):
            return removed
        manifest = converted.read_manifest(path.parent)
        shutil.rmtree(path.parent)
    if not manifest or not manifest.downloaded:
        return removed
    snapshot = Path(manifest.downloaded)
    weights = sorted(snapshot.glob("*.safetensors"))
    weights = weights or sorted(file for file in snapshot.glob("*") if file.suffix in WEIGHT_SUFFIXES)
    if weights and not hub_cache.is_writable(weights[0]):
        logging.getLogger("localspec").warning("The checkpoint stays in %s.", manifest.downloaded)
        return removed
    hub_cache.delete(manifest.source, weights)
    return removed + weights


def _stored() -> Iterator[tuple[str, str, Path]]:
    """Origin, name and path of the converted files and of the GGUF files in the Hugging Face cache."""
    for path, manifest in converted.all_files():
        if path.name.endswith(converted.HEAD_SUFFIX):
            yield "converted", manifest.source if _converts_into(manifest.source, path) else str(path), path
            continue
        name = f"{manifest.source}:{quant_of(path.name)}"
        yield "converted", name if _path_of(name) == path else str(path), path
    for repo in hub_cache.repos():
        for snapshot in hub_cache.snapshots(Source(repo)):
            files = hub_cache.files_in(snapshot)
            for file in gguf_files(files):
                if files.issuperset(shard_names(file)):
                    quant = quant_of(file)
                    label = quant if quant and choose_file(files, quant, repo) == file else file
                    yield "hub", f"{repo}:{label}", snapshot / file


def _by_key(path: Path, entries: dict[str, Entry]) -> tuple[str, Entry] | None:
    """The `key:quant` that names this file, if one does."""
    for key, entry in entries.items():
        sources = (entry.gguf, entry.safetensors, *dict(entry.quants).values())
        repos = [source.repo.replace("/", "--") for source in sources if source]
        name = f"{key}:{quant_of(path.name)}"
        if any(repo in str(path) for repo in repos) and _path_of(name) == path:
            return name, entry
    return None


def _converts_into(name: str, head: Path) -> bool:
    try:
        path = converted.path_of(resolve(name))
    except InputError:
        return False
    return path is not None and path.parent == head.parent


def _path_of(name: str) -> Path | None:
    try:
        return local_path(resolve(name))
    except InputError:  # its file or folder is gone
        return None


def _listing(name: str, origin: str, path: Path | None, entry: Entry | None) -> Listing:
    entry = entry or Entry(name)
    architecture, problem, foreign = entry.architecture, None, None
    size = round(entry.size_gb * 1e9) if entry.size_gb and not path else None
    if path:
        try:
            header = read_header(path)
            architecture, size = header.architecture, sum(shard.stat().st_size for shard in header.shards)
            problem = foreign = external.needs_ollama(name, header) if origin == "ollama" else None
        except ModelFileError as error:
            problem = str(error)
    quant = (quant_of(path.name) if path else None) or entry.quant
    return Listing(
        name, origin, path, size, architecture, quant, entry.licence, entry, problem, bool(foreign)
    )
