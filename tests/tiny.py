"""Writes small GGUF models with seeded random weights, which llama.cpp loads and runs."""

import math
from pathlib import Path

import gguf
from tiny_archs import BUILDERS, HYBRIDS, TRANSFORMERS, WINDOWED, Net
from tiny_portable import TABLE_TYPES, PortableNet, raw_blocks
from tiny_quant import encode, file_type, tensor_type
from tiny_vocab import BOS, CHATML, EOS, FIRST_BYTE, N_VOCAB, THINKING, add_vocabulary

__all__ = [
    "BOS",
    "CHATML",
    "EOS",
    "FIRST_BYTE",
    "HYBRIDS",
    "N_VOCAB",
    "THINKING",
    "TRANSFORMERS",
    "WINDOWED",
    "write_model",
]

_KINDS = {"hybrid": "lfm2", "diffusion": "dream"}


def write_model(
    path: Path,
    arch: str = "llama",
    *,
    quant: str = "f32",
    seed: int = 0,
    pad_vocab: int = 0,
    add_bos: bool = False,
    chat_template: str | None = CHATML,
    shards: int = 1,
    window: int | None = None,
    n_layer: int = 2,
    n_embd: int = 256,
    n_head: int = 4,
    n_head_kv: int = 2,
    head_size: int | None = None,
    n_ff: int = 512,
    context: int = 2048,
    noise: float = 0.0,
    tokenizer_variant: str | None = None,
    portable: bool = False,
    metadata: tuple[tuple[str, float], ...] = (),
) -> Path:
    """Write a model and return its path, or that of its first shard.

    arch: one of TRANSFORMERS or HYBRIDS ("hybrid" is lfm2), "mamba", "bert", or "dream" (or "diffusion").
    quant: a ggml type for every matrix, or the mix "q3_k_m", "q4_k_m" or "q5_k_m".
    noise: a relative change to the weights. Greedy picks agree about 90% at 0.02 and 50% at 0.1.
    pad_vocab: extra unused tokens. They have weights like the rest, so the model does pick them.
    window: the sliding window of a WINDOWED architecture, 32 by default. lfm2 can have one too.
    tokenizer_variant: "tokens", "merges", "pre", "bos" or "eos" makes the tokenizer differ in that.
    portable: the same weights, byte for byte, on every platform.
    """
    path, arch, quant = Path(path), _KINDS.get(arch, arch), quant.lower()
    if window and arch not in (*WINDOWED, "lfm2"):
        raise ValueError(f"{arch} has no sliding window; use one of {WINDOWED}")
    size = head_size or n_embd // n_head
    net = (PortableNet if portable else Net)(
        seed, noise, N_VOCAB + pad_vocab, n_layer, n_embd, n_head, n_head_kv, size, n_ff, context, window
    )
    net.keys = {
        "context_length": context,
        "embedding_length": n_embd,
        "feed_forward_length": n_ff,
        "attention.head_count": n_head,
        "attention.head_count_kv": n_head_kv,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.dimension_count": size,
        "rope.freq_base": 10000.0,
    }
    BUILDERS[arch](net)

    path.parent.mkdir(parents=True, exist_ok=True)
    per_shard = math.ceil(len(net.tensors) / shards) if shards > 1 else 0
    writer = gguf.GGUFWriter(path, arch, split_max_tensors=per_shard)
    writer.add_name("tiny")  # llama.cpp expects particular tokens when the name mentions phi3
    writer.add_file_type(file_type(quant))
    writer.add_block_count(net.n_layer)
    add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    add[str] = writer.add_string
    for key, value in net.keys.items():
        add[type(value)](f"{arch}.{key}", value)
    for key, value in metadata:
        add[type(value)](key, value)
    add_vocabulary(writer, pad_vocab, add_bos, tokenizer_variant)
    if arch == "bert":
        writer.add_token_type_count(2)
    if chat_template is not None:
        writer.add_chat_template(chat_template)
    for name, tensor in net.tensors.items():
        kind = tensor_type(quant if name in net.matrices else "f32", name, tensor.shape[-1])
        kind = TABLE_TYPES.get(kind, kind) if portable and name == "token_embd.weight" else kind
        writer.add_tensor(name, (raw_blocks if portable else encode)(tensor, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    written = writer.format_shard_names(path)
    assert len(written) == shards, f"{len(net.tensors)} tensors do not split into {shards} equal shards"
    return written[0]
