"""A head's way to a GGUF file: it is detected, downloaded, and converted once for its target."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from localspec import storage
from localspec.config.head_methods import may_be_in_target
from localspec.errors import IncompatibleError, ModelFileError, StorageError
from localspec.gguf_header import read_header, validate
from localspec.heads.detect import (
    ORDINARY,
    Draft,
    checkpoint_problem,
    head_problem,
    identify,
    own_layers_problem,
    target_problem,
)
from localspec.heads.method import method_named
from localspec.heads.published import HeadCheckpoint, weight_files
from localspec.models import converted
from localspec.models.fetch import fetch
from localspec.models.long_jobs import Progress, silent
from localspec.models.quants import model_files
from localspec.models.ref import ModelRef


def resolve_head(
    method: str | None, ref: ModelRef | None, target: Path, progress: Progress | None = None
) -> tuple[str, Path] | None:
    """The method and file of a head that fits `target`, or None if `ref` is no head.

    `method` is the one that the user stated, if any. For layers inside the target, the file is `target`.
    """
    stated = None if method == "auto" else method
    header = read_header(target)
    if ref is None:
        if not (stated and may_be_in_target(stated)):
            return None
        if problem := own_layers_problem(stated, header, target.name):
            raise IncompatibleError(problem)
        return stated, target

    def refuse_misfit(draft: Draft) -> None:
        problem = target_problem(draft.method, header.architecture, target.name)
        if problem := problem or head_problem(draft, ref.name, header):
            raise IncompatibleError(problem)

    draft = obtain(ref, stated, progress, refuse_misfit)
    if draft.method == ORDINARY:
        return None
    refuse_misfit(draft)
    if draft.checkpoint:
        return draft.method, _converted(draft.method, draft.checkpoint, ref, target, progress or silent)
    return draft.method, fetch(ref, progress)


def obtain(
    ref: ModelRef,
    stated: str | None,
    progress: Progress | None,
    before_weights: Callable[[Draft], None] | None = None,
) -> Draft:
    """Download as much as it takes to tell what `ref` is, and all of it if it is a head."""
    draft = identify(ref, stated)
    if draft.header or draft.checkpoint or (draft.certain and draft.method == ORDINARY):
        return draft
    if draft.certain and before_weights:
        before_weights(draft)
    from localspec.models import hub

    source = ref.safetensors
    files = hub.list_files(source) if source and ref.gguf in (None, source) else []
    if not source or "config.json" not in files or (ref.gguf and model_files(files, source.repo)):
        fetch(ref, progress)
        return identify(ref, stated)

    weights = weight_files(files, ref.name)
    remote = hub.describe(source, ["config.json", *weights])
    snapshot = hub.download(source, remote[:1], progress or silent)
    draft = identify(ref, stated)
    only_weights_tell = not draft.certain and (draft.config or {}).get("num_hidden_layers") == 1
    if draft.method == ORDINARY and not only_weights_tell:
        return draft
    if problem := checkpoint_problem(draft.method, ref.name):
        raise ModelFileError(problem)
    if not weights:
        raise hub.UnavailableError(f"{source.repo} has no weights: no .safetensors, .bin or .pt file.")
    if draft.method != ORDINARY and before_weights:
        before_weights(draft)
    if not any((snapshot / name).exists() for name in weights):  # so `rm` may delete them
        converted.write_manifest(_folder(ref), converted.Manifest(source.repo, str(snapshot)))
    hub.download(source, remote[1:], progress or silent)
    return identify(ref, stated)


def _folder(ref: ModelRef) -> Path:
    path = converted.path_of(ref)
    assert path, "a checkpoint comes from a folder or from a repository of safetensors"
    return path.parent


def _converted(
    method: str, checkpoint: HeadCheckpoint, ref: ModelRef, target: Path, progress: Progress
) -> Path:
    if ref.quant and ref.name.endswith(f":{ref.quant}"):
        logging.getLogger("localspec").warning(
            "A head is quantised to suit its target, so the %s in %s has no effect.", ref.quant, ref.name
        )
    converter = method_named(method)
    assert converter.convert, "`head_problem` refuses the rest"
    folder = _folder(ref)
    try:
        sources = [*read_header(target).shards, *checkpoint.files]
        facts = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in sources]
        pair = f"{method}-{converted.digest(str(target.resolve()))}"
        path = folder / f"{pair}-{converted.digest(repr((converter.format, facts)))}{converted.HEAD_SUFFIX}"
        if _is_whole(path):
            return path
        with converted.locked(path, ref.name, progress):
            if _is_whole(path):
                return path
            for outdated in (*folder.glob(f"{pair}-*"), *folder.parent.glob("*/.*.partial")):
                outdated.unlink()
            for earlier in set(folder.parent.glob("*")) - {folder} if ref.folder else ():
                shutil.rmtree(earlier)
            if not converted.read_manifest(folder):
                origin = (
                    ref.safetensors.repo if ref.safetensors else str(checkpoint.files[0].parent.resolve())
                )
                converted.write_manifest(folder, converted.Manifest(origin))
            progress(f"Converting {ref.name}", 0, None)
            with storage.atomic_path(path) as partial:
                converter.convert(checkpoint, target, partial)
    except OSError as error:
        raise StorageError(f"Cannot write to {folder}: {error.strerror or error}.") from error
    return path


def _is_whole(path: Path) -> bool:
    try:
        return bool(validate(path))
    except ModelFileError:
        return False
