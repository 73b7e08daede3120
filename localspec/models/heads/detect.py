"""Tells which method a draft is for, from its files or else from its name. Never uses the network."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from localspec.engine.header import Header, read_header
from localspec.engine.nextn.support import ASSISTANT, mtp_layers_problem
from localspec.errors import IncompatibleError, ModelFileError
from localspec.models import cache
from localspec.models.fetch import local_path
from localspec.models.heads.files import HEAD_ARCHITECTURES, weight_files
from localspec.models.ref import ModelRef

if TYPE_CHECKING:
    from localspec.models.heads.checkpoint import HeadCheckpoint

ORDINARY = "draft_model"
_MOST_LAYERS = 8  # in a head; the published ones have at most three


@dataclass(frozen=True)
class Draft:
    """What is known of a draft. It has a header or a checkpoint only if its weights are on this machine."""

    method: str
    certain: bool  # False: `method` is only what was stated, or a guess from the name
    header: Header | None = None
    checkpoint: "HeadCheckpoint | None" = None
    config: Mapping[str, Any] | None = None


def identify(ref: ModelRef, stated: str | None = None) -> Draft:
    """Raises `IncompatibleError` if the files contradict the `stated` method."""
    header, checkpoint, config = None, None, None
    found: str | None = None
    if ref.entry and ref.entry.architecture:
        found = HEAD_ARCHITECTURES.get(ref.entry.architecture, ORDINARY)
    if path := local_path(ref):
        header = read_header(path)
        found = of_header(header)
        if stated == "mtp" and found == ORDINARY and not mtp_layers_problem(header):
            found = stated  # a whole model, named for the sake of its MTP layers
    elif found != ORDINARY and (folder := _checkpoint_folder(ref)):
        from localspec.models.convert.checkpoint import read_json
        from localspec.models.heads.checkpoint import HeadCheckpoint

        config = read_json(folder / "config.json")
        found = of_checkpoint(config, ())
        if found != ORDINARY and (ref.folder or _has_weights(folder)):
            checkpoint = HeadCheckpoint(folder, ref.name)
            found = of_checkpoint(config, checkpoint.shapes)
    if stated and found and stated != found:
        kind = "an ordinary model" if found == ORDINARY else f"a head for {found}"
        raise IncompatibleError(
            f"The method is {stated}, but {ref.name} is {kind}. Give the method {found}, or leave it out."
        )
    name = ref.folder.resolve().name if ref.folder else ref.name
    return Draft(found or stated or of_name(name), bool(found), header, checkpoint, config)


def of_name(name: str) -> str:
    name = name.lower()
    return "eagle" if "eagle-" in name else "eagle3" if "eagle3" in name else ORDINARY


def of_header(header: Header) -> str:
    names = [tensor.name for tensor in header.tensors]
    has_trunk = any(name.startswith("blk.0.") and ".nextn." not in name for name in names)
    if any(".nextn." in name for name in names) and not has_trunk:
        return "mtp"
    return HEAD_ARCHITECTURES.get(header.architecture, ORDINARY)


def of_checkpoint(config: Mapping[str, Any], tensors: Collection[str]) -> str | None:
    """None if neither says: EAGLE's own config.json is that of a Llama with one layer."""
    kind = str(config.get("speculators_model_type") or config.get("model_type")).lower().replace("-", "_")
    classes = str(config.get("architectures")).lower()
    parts = {part for name in tensors for part in name.split(".")}
    if kind == "medusa" or "medusa_num_heads" in config or "medusa_head" in parts:
        return "medusa"
    if kind == "mlp_speculator":
        return kind
    if kind.rpartition("_")[2] == "mtp" or kind == ASSISTANT.replace("-", "_"):
        return "mtp"
    if "eagle3" in (kind + classes) or parts & {"midlayer", "hidden_norm"}:
        return "eagle3"
    if "eagle" in (kind + classes) or {"fc.weight", "model.fc.weight", "fusion_fc.weight"} & set(tensors):
        return "eagle"
    if "draft_vocab_size" in config:
        return "eagle3"
    layers = config.get("num_hidden_layers", config.get("n_layer"))
    if parts & {"norm", "ln_f"} or (isinstance(layers, int) and layers > _MOST_LAYERS):
        return ORDINARY
    return None


def _checkpoint_folder(ref: ModelRef) -> Path | None:
    """The local folder, or the cached snapshot that has the config and, if any has, the weights."""
    if ref.folder or not ref.safetensors:
        return ref.folder
    found = [folder for folder in cache.snapshots(ref.safetensors) if (folder / "config.json").is_file()]
    return next(filter(_has_weights, found), found[0] if found else None)


def _has_weights(snapshot: Path) -> bool:
    with suppress(ModelFileError):  # a download that stopped between two shards
        return bool(weight_files(cache.files_in(snapshot), snapshot.name))
    return False
