"""Checks an EAGLE-3 GGUF file against its target, before llama.cpp sees it. Loads nothing native."""

from localspec.engine.header import Array, Header
from localspec.engine.nextn import checks
from localspec.engine.nextn.support import layer_ids_problem, layer_inputs_problem, setting, whole_number
from localspec.errors import IncompatibleError


def check(head: Header, target: Header) -> list[int]:
    """Returns the layers of the target whose inputs the head reads."""
    if head.architecture != "eagle3":
        raise IncompatibleError(f"{head.shards[0]} is a {head.architecture[:64]} file, not an eagle3 head.")
    if problem := layer_inputs_problem(target.architecture):
        raise IncompatibleError(f"The target {target.shards[0].name} {problem}.")
    hidden, width = whole_number(target, "embedding_length"), checks.count(head, "embedding_length")
    checks.require_equal(head, target, "the hidden size", setting(head, "target_hidden_size"), hidden)
    checks.check_common(head, target)
    if setting(head, "block_count") != 1 or setting(head, "nextn_predict_layers"):
        checks.damaged(head, "an eagle3 head has exactly one layer")
    if setting(head, "embedding_length_out") not in (None, 0, width):
        checks.damaged(head, "its input and output widths differ")
    checks.head_size(head)
    checks.key_heads(head)
    checks.per_layer(head, "feed_forward_length")
    _check_ends(head, target, borrowable=width == hidden)

    stored = setting(head, "target_layers")
    if not isinstance(stored, Array) or len(stored) != 3:
        checks.damaged(head, "it does not name three layers of the target")
    layers = stored.read()
    if problem := layer_ids_problem(target, layers):
        checks.mismatched(head, target, problem)
    return layers


def _check_ends(head: Header, target: Header, *, borrowable: bool) -> None:
    """A head may lack embeddings or an output matrix, and then uses the target's."""
    tensors, n_vocab = {tensor.name: tensor for tensor in head.tensors}, checks.vocabulary_size(target)
    for name in ("token_embd.weight", "output.weight"):
        if name not in tensors and not borrowable:
            checks.mismatched(head, target, f"has no {name}, and the target's has another width")
    if (embeddings := tensors.get("token_embd.weight")) and embeddings.shape[1:2] < (n_vocab,):
        checks.damaged(head, f"it has embeddings for fewer than {n_vocab} tokens")
    if (d2t := tensors.get("d2t")) and (
        d2t.type != "I64" or not d2t.n_bytes or "output.weight" not in tensors
    ):
        checks.damaged(head, "d2t must hold 64-bit ids, one for each row of the head's own output matrix")
