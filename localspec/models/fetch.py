"""Makes a model present: finds it, downloads it, or converts it."""

import json
import logging
import re
import shutil
from pathlib import Path

from localspec.errors import ConfigError, DownloadError, ModelFileError, StorageError
from localspec.gguf_header import read_header, shard_names, validate
from localspec.models import converted, external, hub_cache
from localspec.models.long_jobs import Progress, silent
from localspec.models.quants import (
    CONVERSION_DEFAULT,
    CONVERTIBLE,
    choose_file,
    gguf_files,
    model_files,
    quant_of,
)
from localspec.models.ref import ModelRef
from localspec.models.registry import Source

_INDEX = "model.safetensors.index.json"
_TOKENIZERS = ("tokenizer.json", "tokenizer.model")
_POOLING = ("modules.json", "1_Pooling/config.json")
_SMALL_FILES = (
    *_TOKENIZERS, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "generation_config.json", "chat_template.jinja", _INDEX, *_POOLING,
    "sentence_bert_config.json", "config_sentence_transformers.json",
)  # fmt: skip


def local_path(ref: ModelRef) -> Path | None:
    """The model's GGUF file if it is on this machine. Never uses the network."""
    if ref.path:
        return ref.path
    if (path := converted.path_of(ref)) and path.is_file():
        return path
    return hub_cache.find_gguf(ref.gguf, ref.quant) if ref.gguf else None


def checkpoint_of(ref: ModelRef, path: Path) -> Path | None:
    """The folder that the model's file was converted from, if it was and that is still here."""
    if path != converted.path_of(ref):
        return None
    found = (
        (each for each in hub_cache.snapshots(ref.safetensors) if (each / "config.json").is_file())
        if ref.safetensors
        else iter(())
    )
    return ref.folder or next(found, None)


def fetch(ref: ModelRef, progress: Progress | None = None) -> Path:
    """The validated first shard of the model, downloaded or converted first if need be."""
    require_portable(ref)
    path = local_path(ref) or _obtain(ref, progress or silent)
    try:
        return validate(path)
    except ModelFileError as error:
        if ref.path:
            raise
        raise ModelFileError(f"{error} To do so, run `localspec rm {ref.name}` first.") from None


def require_portable(ref: ModelRef) -> None:
    """Raise `ModelFileError` for a model that only Ollama can load."""
    if ref.origin == "ollama" and (problem := obstacle(ref)):
        raise ModelFileError(problem)


def obstacle(ref: ModelRef) -> str | None:
    """Why `fetch` would refuse a model, as far as the files on this machine tell."""
    if external.modelfile(ref.manifest).has_adapter:
        return (
            f"{ref.name} has a LoRA adapter, which localspec cannot apply. Use a GGUF file with it merged in."
        )
    if path := local_path(ref):
        return external.needs_ollama(ref.name, read_header(path)) if ref.origin == "ollama" else None
    source, folders = ref.safetensors, [ref.folder]
    # A repository of GGUF files may have a config.json too, and nothing is converted from it.
    if source and ref.gguf in (None, source) and "gguf" not in source.repo.lower():
        folders = [folder for folder in hub_cache.snapshots(source) if (folder / "config.json").is_file()]
    if not folders or not folders[0]:
        return None
    from localspec.models.convert.writer import require_convertible

    try:
        require_convertible(folders[0], ref.name)
    except ModelFileError as error:
        return str(error)
    return None


def _obtain(ref: ModelRef, progress: Progress) -> Path:
    if not ref.gguf:
        return _convert(ref, progress)
    from localspec.models import hub

    try:
        files = hub.describe(ref.gguf, shard_names(_published_file(ref.gguf, ref.quant)))
    except DownloadError as error:
        if not ref.safetensors or (ref.quant or CONVERSION_DEFAULT) not in CONVERTIBLE:
            raise
        if not _cached_checkpoint(ref.safetensors):
            if isinstance(error, hub.UnreachableError):
                raise
            if ref.safetensors == ref.gguf and not isinstance(error, _NoGgufError):
                raise
        if ref.safetensors != ref.gguf:
            logging.getLogger("localspec").warning(
                "No published GGUF of %s can be had, so it is converted from %s.", ref, ref.safetensors.repo
            )
        return _convert(ref, progress)
    return hub.download(ref.gguf, files, progress) / files[0].name


class _NoGgufError(DownloadError):
    """The repository lacks the GGUF file, but has safetensors."""


def _published_file(source: Source, quant: str | None) -> str:
    from localspec.models import hub

    if source.file:
        return source.file
    files = hub.list_files(source)
    if chosen := choose_file(files, quant, source.repo):
        return chosen
    models = model_files(files, source.repo)
    offered = sorted({quant_of(file) or file for file in models}) or gguf_files(files)
    message = f"{source.repo} has no {f'{quant} ' if quant else 'default ' if offered else ''}GGUF file."
    if offered:
        message += f" Add one of these after a colon: {', '.join(offered[:30])}."
    raise (_NoGgufError if _weights(files) else hub.UnavailableError)(message)


def _convert(ref: ModelRef, progress: Progress) -> Path:
    from localspec.models.convert.writer import convert

    path = converted.path_of(ref)
    if path is None:
        raise ConfigError(f"{ref.name} has no source.")
    if ref.folder and not any(ref.folder.glob("*.safetensors")):
        raise ModelFileError(
            f"{ref.folder} has no safetensors weights. Only a head is read from PyTorch files."
        )
    try:
        with converted.locked(path, ref.name, progress):
            if path.is_file():
                return path
            for leftover in path.parents[1].glob("*/.*.partial"):  # of a process that was killed
                leftover.unlink()
            if ref.safetensors:
                checkpoint = _checkpoint(ref.safetensors, path.parent, progress)
            else:
                checkpoint = Path(ref.folder or "")
                for outdated in set(path.parents[1].glob("*")) - {path.parent}:
                    shutil.rmtree(outdated)
                converted.write_manifest(path.parent, converted.Manifest(str(checkpoint.resolve())))
            name = ref.safetensors.repo if ref.safetensors else checkpoint.name
            convert(checkpoint, path, ref.quant or CONVERSION_DEFAULT, name=name, progress=progress)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from error
    return path


def _checkpoint(source: Source, destination: Path, progress: Progress) -> Path:
    """The folder of a repository's safetensors, with a manifest for it in `destination`."""
    if snapshot := _cached_checkpoint(source):
        if not converted.read_manifest(destination):
            converted.write_manifest(destination, converted.Manifest(source.repo))
        return snapshot
    from localspec.models import hub
    from localspec.models.convert.writer import require_convertible

    files = hub.list_files(source)
    if "config.json" not in files or not _weights(files):
        raise hub.UnavailableError(f"{source.repo} has no config.json and safetensors weights to convert.")
    small = ["config.json", *(name for name in _SMALL_FILES if name in files)]
    remote = hub.describe(source, small + _weights(files))
    snapshot = hub.download(source, remote[: len(small)], progress)
    require_convertible(snapshot, source.repo)  # refuse before the large download
    ours = not any((snapshot / name).exists() for name in _weights(files))
    if ours or not converted.read_manifest(destination):
        converted.write_manifest(
            destination, converted.Manifest(source.repo, str(snapshot) if ours else None)
        )
    return hub.download(source, remote[len(small) :], progress)


def _weights(files: list[str]) -> list[str]:
    if "model.safetensors" in files:
        return ["model.safetensors"]
    return sorted(name for name in files if re.fullmatch(r"model[^/]*-\d+-of-\d+\.safetensors", name))


def _cached_checkpoint(source: Source) -> Path | None:
    for snapshot in hub_cache.snapshots(source):
        files = hub_cache.files_in(snapshot)
        needed = {"model.safetensors"}
        try:
            if _INDEX in files and not needed <= files:
                needed = set(json.loads((snapshot / _INDEX).read_bytes())["weight_map"].values())
            if json.loads((snapshot / "config.json").read_bytes()).get("model_type") == "bert":
                needed.update(_POOLING)  # which Transformers alone does not download
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            continue
        if files >= {"tokenizer_config.json", *needed} and files.intersection(_TOKENIZERS):
            return snapshot
    return None
