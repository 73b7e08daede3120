"""Which method a draft is for, and whether it fits a target. Never uses the network.

The converters and the loaders check every tensor. This names the usual mismatches without reading weights.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from localspec.config.head_methods import HEAD_METHODS, may_be_in_target
from localspec.config.methods import UNIVERSAL
from localspec.errors import IncompatibleError, ModelFileError
from localspec.gguf_header import Header, read_header
from localspec.heads.method import Signs, method_named
from localspec.heads.published import HeadCheckpoint, weight_files
from localspec.models import hub_cache, tokenizer_match
from localspec.models.convert.checkpoint import read_json
from localspec.models.fetch import local_path
from localspec.models.ref import ModelRef

ORDINARY = "draft_model"
HEAD_ARCHITECTURES = {method.architecture: name for name, method in HEAD_METHODS.items()}
_UNSUPPORTED = ("DSpark", "DFlash")  # the first extends the second, and has its signs too
_MOST_LAYERS = 8  # in a head; the published ones have at most three


@dataclass(frozen=True)
class Draft:
    """What is known of a draft. It has a header or a checkpoint only if its weights are on this machine."""

    method: str
    certain: bool  # False: `method` is only what was stated, or a guess from the name
    header: Header | None = None
    checkpoint: HeadCheckpoint | None = None
    config: Mapping[str, Any] | None = None


def identify(ref: ModelRef, stated: str | None = None) -> Draft:
    """What a draft is. Raises `IncompatibleError` if the files contradict the `stated` method."""
    header, checkpoint, config = None, None, None
    found: str | None = None
    if ref.entry and ref.entry.architecture:
        found = HEAD_ARCHITECTURES.get(ref.entry.architecture, ORDINARY)
    if path := local_path(ref):
        header = read_header(path)
        found = of_header(header)
        if (
            found == ORDINARY
            and stated
            and may_be_in_target(stated)
            and not method_named(stated).layers_problem(header)
        ):
            found = stated  # a whole model, named for the sake of the layers inside it
    elif found != ORDINARY and (folder := _checkpoint_folder(ref)):
        config = read_json(folder / "config.json")
        names = [config.get(key) for key in ("model_type", "speculators_model_type", "architectures")]
        refuse_unsupported(ref.name, f"{names} {'dflash' if 'dflash_config' in config else ''}")
        found = of_checkpoint(config, ())
        if found != ORDINARY and (ref.folder or _has_weights(folder)):
            checkpoint = HeadCheckpoint(folder, ref.name)
            if "hidden_norm.weight" in checkpoint.shapes:  # EAGLE-3 has that norm inside its layer
                refuse_unsupported(ref.name, "dflash")
            found = of_checkpoint(config, checkpoint.shapes)
    if stated and found and stated != found and (stated, found) != (UNIVERSAL, ORDINARY):
        kind = "an ordinary model" if found == ORDINARY else f"a head for {found}"
        raise IncompatibleError(
            f"The method is {stated}, but {ref.name} is {kind}. Give the method {found}, or leave it out."
        )
    name = ref.folder.resolve().name if ref.folder else ref.name
    return Draft(
        found or (ORDINARY if stated == UNIVERSAL else stated) or of_name(name),
        bool(found),
        header,
        checkpoint,
        config,
    )


def refuse_unsupported(name: str, evidence: str) -> None:
    """Raise `IncompatibleError` if `evidence` names a kind of head that no method here can run."""
    for kind in _UNSUPPORTED:
        if kind.lower() in evidence.lower():
            raise IncompatibleError(
                f"{name} is a {kind} head, which localspec cannot run. Use another draft."
            )


def of_name(name: str) -> str:
    hints = {method.name_hint: key for key, method in HEAD_METHODS.items() if method.name_hint}
    return next((key for hint, key in hints.items() if hint in name.lower()), ORDINARY)


def of_header(header: Header) -> str:
    names = [tensor.name for tensor in header.tensors]
    has_trunk = any(name.startswith("blk.0.") and ".nextn." not in name for name in names)
    if any(".nextn." in name for name in names) and not has_trunk:
        return "mtp"
    return HEAD_ARCHITECTURES.get(header.architecture, ORDINARY)


def of_checkpoint(config: Mapping[str, Any], tensors: Collection[str]) -> str | None:
    """A checkpoint's method, or None if nothing tells: a head's config may be that of a one-layer Llama."""
    kind = str(config.get("speculators_model_type") or config.get("model_type")).lower().replace("-", "_")
    classes = str(config.get("architectures")).lower()
    parts = {part for name in tensors for part in name.split(".")}
    signs = Signs(config, kind, classes, tensors, parts)
    evidence = {name: method_named(name).evidence(signs) for name in HEAD_METHODS}
    if any(evidence.values()):
        return max(evidence, key=evidence.__getitem__)
    layers = config.get("num_hidden_layers", config.get("n_layer"))
    if parts & {"norm", "ln_f"} or (isinstance(layers, int) and layers > _MOST_LAYERS):
        return ORDINARY
    return None


def _checkpoint_folder(ref: ModelRef) -> Path | None:
    """The local folder, or the cached snapshot that has the config and, if any has, the weights."""
    if ref.folder or not ref.safetensors:
        return ref.folder
    found = [folder for folder in hub_cache.snapshots(ref.safetensors) if (folder / "config.json").is_file()]
    return next(filter(_has_weights, found), found[0] if found else None)


def _has_weights(snapshot: Path) -> bool:
    with suppress(ModelFileError):  # a download that stopped between two shards
        return bool(weight_files(hub_cache.files_in(snapshot), snapshot.name))
    return False


def target_problem(method: str, architecture: str, name: str) -> str | None:
    """A sentence that says why a target of this architecture cannot use the method."""
    problem = method_named(method).target_problem(architecture)
    return problem and f"The target {name} {problem}."


def own_layers_problem(method: str, target: Header, name: str) -> str | None:
    """A sentence that says why a target cannot draft with layers of its own."""
    if problem := method_named(method).layers_problem(target):
        return f"The target {name} {problem}."
    return head_problem(Draft(method, True, target), name, target)


def checkpoint_problem(method: str, name: str) -> str | None:
    """A sentence that says why no checkpoint for this method can be used."""
    if method == ORDINARY or method_named(method).convert:
        return None
    return (
        f"{name} is an {method.upper()} checkpoint, which localspec does not convert. "
        "Name a GGUF file of it instead."
    )


def head_problem(head: Draft, name: str, target: Header) -> str | None:
    """A sentence that says why this head cannot serve this target."""
    method = method_named(head.method)
    if head.header and method.check_file:
        try:
            method.check_file(head.header, target)
        except IncompatibleError as error:
            return str(error)
        return None
    if head.config is not None and (problem := checkpoint_problem(head.method, name)):
        return problem
    width, tokens = (head.checkpoint and method.stated_sizes(head.checkpoint)) or _stated_sizes(head)
    our_width, our_tokens = target.count("embedding_length"), tokenizer_match.size(target)
    if width and width != our_width:
        problem = f"is for a hidden size of {width}, and the target's is {our_width}"
    elif tokens and tokens != our_tokens:
        problem = f"is for a vocabulary of {tokens} tokens, and the target's has {our_tokens}"
    else:
        problem = None if head.config is None else method.config_problem(head.config, target)
    return (
        problem and f"The {head.method} head {name} {problem}. Use a head that was trained for this target."
    )


def _stated_sizes(head: Draft) -> tuple[int, int]:
    """The target's hidden size and vocabulary according to the head, each 0 if it does not say."""
    if head.header:
        return head.header.count("embedding_length"), head.header.count("vocab_size")
    config = dict(head.config or {})
    for key in ("model", "transformer_layer_config"):  # vLLM's and the speculators library's nestings
        if isinstance(config.get(key), dict):
            config = config[key] | {name: value for name, value in config.items() if value is not None}
    stated = {key: value for key, value in config.items() if type(value) is int and value > 0}
    width = stated.get("target_hidden_size") or stated.get("emb_dim") or stated.get("hidden_size", 0)
    return width, stated.get("vocab_size", 0)
