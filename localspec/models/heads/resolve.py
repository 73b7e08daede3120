"""Makes a head present as a GGUF file: detects it, downloads it, and converts it once for its target."""

import importlib
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from localspec import storage
from localspec.engine.header import read_header, validate
from localspec.errors import IncompatibleError, ModelFileError, StorageError
from localspec.models import converted
from localspec.models.fetch import fetch
from localspec.models.heads.detect import ORDINARY, Draft, identify
from localspec.models.heads.files import weight_files
from localspec.models.heads.fit import MTP_CHECKPOINT, head_problem, mtp_layers_problem, target_problem
from localspec.models.progress import Progress, silent
from localspec.models.quants import model_files
from localspec.models.ref import ModelRef

if TYPE_CHECKING:
    from localspec.models.heads.checkpoint import HeadCheckpoint


def resolve_head(
    method: str | None, ref: ModelRef | None, target: Path, progress: Progress | None = None
) -> tuple[str, Path] | None:
    """The method and file of a head that fits `target`, or None if `ref` is no head.

    `method` is the one that the user stated, if any. For MTP layers inside the target, the file is `target`.
    """
    stated = None if method == "auto" else method
    header = read_header(target)
    if ref is None:
        if stated != "mtp":
            return None
        if problem := mtp_layers_problem(header, target.name):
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
    if not source or "config.json" not in files or (ref.gguf and model_files(files)):
        fetch(ref, progress)
        return identify(ref, stated)

    weights = weight_files(files, ref.name)
    remote = hub.describe(source, ["config.json", *weights])
    snapshot = hub.download(source, remote[:1], progress or silent)
    draft = identify(ref, stated)
    only_weights_tell = not draft.certain and (draft.config or {}).get("num_hidden_layers") == 1
    if draft.method == ORDINARY and not only_weights_tell:
        return draft
    if draft.method == "mtp":
        raise ModelFileError(f"{ref.name} {MTP_CHECKPOINT}.")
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
    method: str, checkpoint: "HeadCheckpoint", ref: ModelRef, target: Path, progress: Progress
) -> Path:
    if ref.quant and ref.name.endswith(f":{ref.quant}"):
        logging.getLogger("localspec").warning(
            "A head is quantised to suit its target, so the %s in %s has no effect.", ref.quant, ref.name
        )
    converter = importlib.import_module(f"localspec.models.heads.{method}")
    folder = _folder(ref)
    try:
        sources = [*read_header(target).shards, *checkpoint.files]
        facts = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in sources]
        pair = f"{method}-{converted.digest(str(target.resolve()))}"
        path = folder / f"{pair}-{converted.digest(repr((converter.FORMAT, facts)))}{converted.HEAD_SUFFIX}"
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
