"""Whether a head and a target belong together, going by configs and headers alone.

The converters and the loaders check every tensor. This names the usual mismatches without reading weights.
"""

import re
from collections.abc import Mapping
from typing import Any

from localspec.engine.header import Header
from localspec.engine.nextn import eagle3_file, mtp_file, support
from localspec.errors import IncompatibleError
from localspec.models import vocabulary
from localspec.models.heads.detect import Draft

MTP_CHECKPOINT = "is an MTP checkpoint, which localspec does not convert. Name a GGUF file of it instead"
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_MEDUSA_OUTPUT = re.compile(r"(medusa_head\.)?\d+\.\d+\.weight")


def target_problem(method: str, architecture: str, name: str) -> str | None:
    """A sentence that says why a target of this architecture cannot use the method."""
    problem = support.layer_inputs_problem(architecture) if method == "eagle3" else None
    return problem and f"The target {name} {problem}."


def mtp_layers_problem(target: Header, name: str) -> str | None:
    """A sentence that says why a target cannot draft with MTP layers of its own."""
    if problem := support.mtp_layers_problem(target):
        return f"The target {name} {problem}."
    return _file_problem("mtp", target, target)


def head_problem(head: Draft, name: str, target: Header) -> str | None:
    """A sentence that says why this head cannot serve this target."""
    if head.header and head.method in ("eagle3", "mtp"):
        return _file_problem(head.method, head.header, target)
    if head.method == "mtp" and head.config is not None:
        return f"{name} {MTP_CHECKPOINT}."
    width, tokens = _stated_sizes(head)
    our_width, our_tokens = support.whole_number(target, "embedding_length"), vocabulary.size(target)
    if width and width != our_width:
        problem: str | None = f"is for a hidden size of {width}, and the target's is {our_width}"
    elif tokens and tokens != our_tokens:
        problem = f"is for a vocabulary of {tokens} tokens, and the target's has {our_tokens}"
    elif head.method == "eagle3" and head.config is not None:
        problem = support.layer_ids_problem(target, eagle3_layers(head.config, target) or ())
    else:
        problem = None
    return (
        problem and f"The {head.method} head {name} {problem}. Use a head that was trained for this target."
    )


def eagle3_layers(config: Mapping[str, Any], target: Header) -> list[int] | None:
    """The layers whose inputs an EAGLE-3 checkpoint reads. None if its config names them wrongly.

    speculators and vLLM name those layers. SpecForge, under `eagle_config`, names the ones before them.
    """
    layers, shift, nested = config.get(LAYER_IDS), 0, config.get("eagle_config")
    if layers is None and isinstance(nested, dict):
        layers, shift = nested.get(LAYER_IDS), 1
    if layers is None:
        count = support.trunk_layers(target)
        return [2, count // 2, count - 3]
    if not isinstance(layers, list) or len(layers) != 3 or any(type(each) is not int for each in layers):
        return None
    return [layer + shift for layer in layers]


def _file_problem(method: str, head: Header, target: Header) -> str | None:
    try:
        (eagle3_file if method == "eagle3" else mtp_file).check(head, target)
    except IncompatibleError as error:
        return str(error)
    return None


def _stated_sizes(head: Draft) -> tuple[int, int]:
    """The target's hidden size and vocabulary according to the head, each 0 if it does not say."""
    if head.header:
        return support.whole_number(head.header, "embedding_length"), support.whole_number(
            head.header, "vocab_size"
        )
    for name, shape in head.checkpoint.shapes.items() if head.checkpoint else ():
        if _MEDUSA_OUTPUT.fullmatch(name) and len(shape) == 2:  # the original config gives no sizes
            return shape[1], shape[0]
    config = dict(head.config or {})
    for key in ("model", "transformer_layer_config"):  # vLLM's and the speculators library's nestings
        if isinstance(config.get(key), dict):
            config = config[key] | {name: value for name, value in config.items() if value is not None}
    return _count(config, "target_hidden_size", "emb_dim", "hidden_size"), _count(config, "vocab_size")


def _count(config: Mapping[str, Any], *keys: str) -> int:
    return next((config[key] for key in keys if type(config.get(key)) is int and config[key] > 0), 0)
