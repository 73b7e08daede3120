"""Compares the tokenizers of two GGUF files."""

from typing import Any

from localspec import engine
from localspec.gguf_header import Array, Header

MAX_PADDING = 128  # llama.cpp's own limit; the large and small Qwen2.5 models differ by this much
_UNUSED = 5  # the token type of padding


def size(header: Header) -> int:
    tokens = _key(header, "tokens")
    return len(tokens) if isinstance(tokens, Array) else 0


def size_difference(target: int, draft: int) -> str | None:
    if abs(target - draft) <= MAX_PADDING:
        return None
    return f"the target has {target} tokens and the draft {draft}, more than {MAX_PADDING} apart"


def first_difference(target: Header, draft: Header) -> str | None:
    """Why an id would mean different things to the two models, or None.

    Merges are not compared, because only the target ever splits text.
    """
    ours, theirs = _key(target, "model"), _key(draft, "model")
    if ours != theirs:
        return f"the target's type is {ours!r} and the draft's {theirs!r}"
    return (
        _token_difference(target, draft)
        or size_difference(size(target), size(draft))
        or _ends_difference(target, draft)
    )


def _token_difference(target: Header, draft: Header) -> str | None:
    if size(target) and size(draft):
        shorter, longer = sorted((_key(header, "tokens").raw() for header in (target, draft)), key=len)
        if longer.startswith(shorter):
            return None
    padding: set[int] | None = None
    for index, pair in enumerate(zip(_items(target, "tokens"), _items(draft, "tokens"), strict=False)):
        if pair[0] != pair[1]:
            if padding is None:  # converters name padding as they like
                kinds = zip(_items(target, "token_type"), _items(draft, "token_type"), strict=False)
                padding = {at for at, both in enumerate(kinds) if both == (_UNUSED, _UNUSED)}
            if index not in padding:
                ours, theirs = (t.decode(errors="replace") if isinstance(t, bytes) else t for t in pair)
                return f"token {index} is {ours!r} in the target and {theirs!r} in the draft"
    return None


def _ends_difference(target: Header, draft: Header) -> str | None:

    added = [engine.added_tokens(header.metadata) for header in (target, draft)]
    if added[0] is None or added[1] is None:
        role, header = ("target", target) if added[0] is None else ("draft", draft)
        return f"this llama.cpp does not know the {role}'s ({_key(header, 'model')}, {_key(header, 'pre')})"
    for end, in_target, in_draft in zip(("bos", "eos"), added[0], added[1], strict=True):
        if in_target != in_draft:
            return f"only the {'target' if in_target else 'draft'} adds the {end.upper()} token to a prompt"
        ours, theirs = _key(target, f"{end}_token_id"), _key(draft, f"{end}_token_id")
        if in_target and None not in (ours, theirs) and ours != theirs:
            return f"the {end.upper()} token is {ours} in the target and {theirs} in the draft"
    return None


def _key(header: Header, name: str) -> Any:
    return header.metadata.get(f"tokenizer.ggml.{name}")


def _items(header: Header, name: str) -> list[Any]:
    value = _key(header, name)
    return value.read() if isinstance(value, Array) else []
