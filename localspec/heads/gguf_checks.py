"""Checks of a head's GGUF header. llama.cpp checks tensor shapes itself, but aborts on these faults."""

from typing import NoReturn

from localspec.engine import LLAMA_MAX_LAYERS
from localspec.errors import IncompatibleError, ModelFileError
from localspec.gguf_header import Array, Header

_NOT_WEIGHTS = ("I8", "I16", "I32", "I64", "F64", "Q8_1", "Q8_K")  # ggml multiplies by none of these
_INDEXES = ("d2t", "masked_embd_ordering")
_ALLOWED = {
    "rope.scaling.type": (None, "none", "linear", "yarn"),
    "attention.causal": (None, True),
    "pooling_type": (None, 0),
    "classifier.activation": (None,),
}
_EXPERT_KEYS = ("expert_count", "expert_used_count", "expert_group_count")


def trunk_layers(header: Header) -> int:
    """The layers of an ordinary pass, which leaves out the MTP layers."""
    return header.count("block_count") - header.count("nextn_predict_layers")


def damaged(head: Header, problem: str) -> NoReturn:
    raise ModelFileError(f"{head.shards[0]} is damaged: {problem}. Download or convert it again.")


def mismatched(head: Header, target: Header, problem: str) -> NoReturn:
    raise IncompatibleError(
        f"The head {head.shards[0].name} does not fit {target.shards[0].name}: it {problem}. "
        "Use a head that was trained for this target."
    )


def require_equal(head: Header, target: Header, what: str, ours: object, theirs: object) -> None:
    if ours != theirs:
        mismatched(head, target, f"has {what} {ours!r:.40}, and the target {theirs!r:.40}")


def count(head: Header, key: str) -> int:
    return head.count(key) or damaged(head, f"{key} is not a positive number")


def vocabulary_size(header: Header) -> int:
    """As llama.cpp counts it: a file without a tokenizer states a size."""
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    if header.metadata.get("tokenizer.ggml.model") in ("none", "no_vocab"):
        return header.count("vocab_size")
    return len(tokens) if isinstance(tokens, Array) else 0


def check_common(head: Header, target: Header, *, experts: bool = False) -> None:
    if not head.count("nextn_predict_layers") <= count(head, "block_count") <= LLAMA_MAX_LAYERS:
        damaged(head, "its layer counts are out of range")
    for key, allowed in (_ALLOWED | dict.fromkeys(() if experts else _EXPERT_KEYS, (None, 0))).items():
        if head.setting(key) not in allowed:
            damaged(head, f"a head cannot have {key} {head.setting(key)!r:.40}")
    for tensor in head.tensors:
        is_vector = all(size == 1 for size in tensor.shape[1:])
        wrong = tensor.type != "F32" if is_vector else tensor.type in _NOT_WEIGHTS
        if wrong and tensor.name not in _INDEXES:
            damaged(head, f"{tensor.name[:64]!r} has the type {tensor.type}")
    require_equal(head, target, "a vocabulary of", vocabulary_size(head), vocabulary_size(target))


def head_size(head: Header, suffix: str = "") -> int:
    """Of keys and values alike. The suffix "_swa" asks about the layers with a sliding window."""
    usual = count(head, "embedding_length") // per_layer(head, "attention.head_count")[0]
    size, values = (head.setting(f"attention.{part}_length{suffix}", usual) for part in ("key", "value"))
    turned = head.setting(f"rope.dimension_count{suffix}", head.setting("rope.dimension_count", size))
    if type(size) is not int or type(turned) is not int or size != values or turned % 2 or size % 2:
        damaged(head, "the sizes of its keys, values and rotations disagree")
    return size if 0 < turned <= size else damaged(head, f"it rotates {turned} of a head's {size} values")


def per_layer(header: Header, key: str, default: str | None = None) -> list[int]:
    """A count that is stored once or for each layer. `default` names the key that stands in for it."""
    layers, value = count(header, "block_count"), header.setting(key, header.setting(default or key))
    values = value.read() if isinstance(value, Array) else [value] * layers
    if len(values) != layers or any(type(each) is not int or each <= 0 for each in values):
        damaged(header, f"{key} is not a positive number for each layer")
    return values


def key_heads(head: Header) -> list[int]:
    """For each layer, how many heads its keys have."""
    queries = per_layer(head, "attention.head_count")
    keys = per_layer(head, "attention.head_count_kv", "attention.head_count")
    if any(many % few for many, few in zip(queries, keys, strict=True)):
        damaged(head, "its query heads do not divide among its key heads")
    return keys
