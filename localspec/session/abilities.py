"""What a model can do, by its file."""

from localspec.gguf_header import Array, Header
from localspec.models import gate
from localspec.text.dialect import Dialect
from localspec.text.template import ChatTemplate

_FILL_IN = (
    b"<|fim_prefix|>",
    b"<fim_prefix>",
    b"<fim-prefix>",
    b"<PRE>",
    "<\uff5cfim\u2581begin\uff5c>".encode(),
)


def abilities(header: Header) -> list[str]:
    """In Ollama's words. `tools` means that its template knows them; any model can be told of them."""
    if gate.reranks(header):
        return ["rerank"]
    if gate.pools(header):
        return ["embedding"]
    if gate.cannot_run(header.architecture, header, None, False):
        return []
    found, source = {"completion": True}, header.metadata.get("tokenizer.chat_template")
    if isinstance(source, str) and source.strip():
        dialect = Dialect(ChatTemplate(source, "", ""), {})
        found |= {"tools": dialect.tool_use.tools, "thinking": bool(dialect.thinking)}
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    spelt = tokens.raw() if isinstance(tokens, Array) else b""
    found["insert"] = "tokenizer.ggml.fim_pre_token_id" in header.metadata or any(
        mark in spelt for mark in _FILL_IN
    )
    return [name for name, has in found.items() if has]
