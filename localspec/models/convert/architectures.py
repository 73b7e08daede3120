"""For each architecture: the GGUF metadata, and which stored tensor becomes which GGUF tensor."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from localspec.errors import ModelFileError, brief
from localspec.models.convert.checkpoint import ITEM_BYTES, Floats, Stored, positive
from localspec.models.convert.pooling import is_reranker
from localspec.models.convert.rope import rope_settings

# But for mistral, these are also GGUF's names.
_TYPES = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "granitemoe", "gpt2", "bert")
_BUFFERS = re.compile(r".*\.(inv_freq|attn\.bias|attn\.masked_bias|position_ids)")
_CHUNK_VALUES = 4 << 20
_SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim",
    "num_key_value_heads", "max_position_embeddings", "type_vocab_size", "num_local_experts",
    "n_embd", "n_inner", "n_layer", "n_head", "n_positions", "num_experts_per_tok",
)  # fmt: skip
_MAX_SIZE, _MAX_TOKENS = 1 << 24, 1 << 21  # tables of these sizes are made before any tensor is checked


@dataclass(frozen=True)
class Planned:
    """A GGUF tensor whose values are not read yet."""

    name: str
    shape: tuple[int, ...]
    stored_as: str
    chunks: Callable[[], Iterator[Floats]]


@dataclass(frozen=True)
class Plan:
    metadata: dict[str, Any]  # keys lack the architecture's prefix
    tensors: list[Planned]


def architecture_of(config: dict[str, Any], name: str) -> str:
    """The GGUF architecture of a checkpoint. Refuses one that would convert to a different model."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in _TYPES:
        problem = f"its model type is {brief(kind)}, not one of {', '.join(_TYPES)}"
    elif config.get("quantization_config"):
        problem = "its weights are already quantised"
    elif (
        config.get("hidden_act") not in (None, "gelu" if kind == "bert" else "silu")
        or config.get("activation_function", "gelu_new") != "gelu_new"
    ):
        problem = "it has an unusual activation function"
    elif config.get("scale_attn_by_inverse_layer_idx") or not config.get("scale_attn_weights", True):
        problem = "it scales attention in an unusual way"
    elif config.get("sliding_window") and config.get("use_sliding_window", kind == "mistral"):
        problem = "it uses a sliding window"
    elif (
        config.get("position_embedding_type", "absolute") != "absolute" or config.get("is_decoder")
        if kind == "bert"
        else config.get("is_causal") is False or config.get("use_bidirectional_attention")
    ):
        problem = "it attends in an unusual way"
    elif kind == "smollm3" and not _skips_rope_in_every_fourth(config):
        problem = "its layers without rope are not every fourth one"
    elif key := next((key for key in _SIZES if not _is_size(key, config.get(key))), None):
        raise ModelFileError(f"Cannot convert {name}: {key} in config.json cannot be {brief(config[key])}.")
    else:
        return "llama" if kind == "mistral" else kind
    raise ModelFileError(f"Cannot convert {name}: {problem}. Use a published GGUF file of it.")


def _is_size(key: str, value: object) -> bool:
    most = _MAX_TOKENS if key == "vocab_size" else _MAX_SIZE
    return value is None or (type(value) is int and 0 < value <= most)


def _skips_rope_in_every_fourth(config: dict[str, Any]) -> bool:
    """llama.cpp's smollm3 has no key for another pattern."""
    rotates = config.get("no_rope_layers")  # despite its name, 1 stands for a layer with rope
    if not isinstance(rotates, list):
        return bool(config.get("no_rope_layer_interval", 4) == 4)
    return all(bool(flag) == (number % 4 != 3) for number, flag in enumerate(rotates))


def plan(config: dict[str, Any], stored: dict[str, Stored], name: str) -> Plan:
    architecture = architecture_of(config, name)
    mapper = _Mapper(stored, name)
    special = {"gpt2": _gpt2, "bert": _bert}.get(architecture)
    metadata = special(config, mapper) if special else _llama(config, mapper, architecture)
    if left := [key for key in mapper.unused if not _BUFFERS.fullmatch(key)]:
        raise ModelFileError(
            f"Cannot convert {name}: {architecture} has no place for its tensor {left[0][:100]}."
        )
    return Plan(metadata, mapper.planned)


class _Mapper:
    def __init__(self, stored: dict[str, Stored], name: str) -> None:
        self.unused = {
            re.sub(r"^(model|transformer|bert)\.", "", key): value for key, value in stored.items()
        }
        self.name = name
        self.planned: list[Planned] = []

    def layer(
        self,
        source: str,
        target: str,
        shape: tuple[int, ...],
        *,
        bias: bool = False,
        rotary_head: int = 0,
        transposed: bool = False,
    ) -> None:
        """Map a weight, and if `bias` allows one and the checkpoint has one, its bias."""
        self._tensor(f"{source}.weight", f"{target}.weight", shape, rotary_head, transposed)
        if bias and f"{source}.bias" in self.unused:
            self._tensor(f"{source}.bias", f"{target}.bias", shape[:1], rotary_head, False)

    def output(self, tied: bool, shape: tuple[int, ...]) -> None:
        if tied:  # llama.cpp then uses the embeddings
            self.unused.pop("lm_head.weight", None)
        else:
            self.layer("lm_head", "output", shape)

    def experts(self, source: str, targets: list[str], shape: tuple[int, int, int]) -> None:
        """Map a stack of experts, in which each has the rows of all `targets`, one after another."""
        count, height, width = shape
        stored = self._take(f"{source}.weight", (count, len(targets) * height, width))

        def chunks(start: int) -> Iterator[Floats]:
            return (stored.rows(expert, expert + 1)[0, start : start + height] for expert in range(count))

        for number, target in enumerate(targets):
            self.planned.append(
                Planned(f"{target}.weight", shape, stored.dtype, partial(chunks, number * height))
            )

    def _take(self, source: str, shape: tuple[int, ...]) -> Stored:
        stored = self.unused.pop(source, None)
        if stored is None:
            raise ModelFileError(f"Cannot convert {self.name}: it lacks the tensor {source}.")
        if stored.dtype not in ITEM_BYTES:
            raise ModelFileError(
                f"Cannot convert {self.name}: {source} is {stored.dtype[:20]}, not a float type."
            )
        if stored.shape != shape:
            raise ModelFileError(
                f"Cannot convert {self.name}: {source} has the shape {brief(stored.shape)}, which "
                "config.json does not imply."
            )
        return stored

    def _tensor(self, source: str, target: str, shape: tuple[int, ...], head: int, transposed: bool) -> None:
        stored = self._take(source, shape[::-1] if transposed else shape)

        def chunks() -> Iterator[Floats]:
            if transposed:
                yield stored.rows(0, stored.shape[0]).T
                return
            step = head or max(1, _CHUNK_VALUES // shape[-1])
            for start in range(0, shape[0], step):
                rows = stored.rows(start, min(start + step, shape[0]))
                # Hugging Face rotates row i of a head with row i + half; ggml's llama rotates neighbours.
                yield rows.reshape(2, head // 2, -1).swapaxes(0, 1) if head else rows

        self.planned.append(Planned(target, shape, stored.dtype, chunks))


def _llama(config: dict[str, Any], mapper: _Mapper, architecture: str) -> dict[str, Any]:
    """Also smollm3; qwen2, with biases; qwen3, with norms of queries and keys; granitemoe, with experts."""
    width, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    head = config.get("head_dim") or (128 if architecture == "qwen3" else width // heads)
    is_llama = architecture == "llama"
    rotary, qkv_bias = 0 if architecture.startswith("qwen") else head, architecture != "qwen3"

    rope, divisors = rope_settings(config, head, mapper.name)
    if divisors is not None:
        mapper.planned.append(Planned("rope_freqs.weight", divisors.shape, "F32", lambda: iter([divisors])))
    mapper.layer("embed_tokens", "token_embd", (vocab, width))
    for number in range(config["num_hidden_layers"]):
        old, new = f"layers.{number}", f"blk.{number}"
        mapper.layer(f"{old}.input_layernorm", f"{new}.attn_norm", (width,))
        for part, count, turn in (("q", heads, rotary), ("k", kv_heads, rotary), ("v", kv_heads, 0)):
            source, shape = f"{old}.self_attn.{part}", (count * head, width)
            mapper.layer(f"{source}_proj", f"{new}.attn_{part}", shape, bias=qkv_bias, rotary_head=turn)
            if architecture == "qwen3" and part != "v":
                mapper.layer(f"{source}_norm", f"{new}.attn_{part}_norm", (head,))
        mapper.layer(f"{old}.self_attn.o_proj", f"{new}.attn_output", (width, heads * head), bias=is_llama)
        mapper.layer(f"{old}.post_attention_layernorm", f"{new}.ffn_norm", (width,))
        if architecture == "granitemoe":
            moe, count = f"{old}.block_sparse_moe", config["num_local_experts"]
            mapper.layer(f"{moe}.router.layer", f"{new}.ffn_gate_inp", (count, width))
            halves = [f"{new}.ffn_gate_exps", f"{new}.ffn_up_exps"]
            mapper.experts(f"{moe}.input_linear", halves, (count, inner, width))
            mapper.experts(f"{moe}.output_linear", [f"{new}.ffn_down_exps"], (count, width, inner))
            continue
        for part, shape in (("gate", (inner, width)), ("up", (inner, width)), ("down", (width, inner))):
            mapper.layer(f"{old}.mlp.{part}_proj", f"{new}.ffn_{part}", shape, bias=is_llama)
    mapper.layer("norm", "output_norm", (width,))
    mapper.output(config.get("tie_word_embeddings", architecture == "smollm3"), (vocab, width))
    return {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": width,
        "feed_forward_length": inner,
        "vocab_size": vocab,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": positive(config, "rms_norm_eps", 1e-6),
        **rope,
        **(_granite(config) if architecture == "granitemoe" else {}),
    }


def _granite(config: dict[str, Any]) -> dict[str, Any]:
    if config["num_experts_per_tok"] > config["num_local_experts"]:
        raise ValueError("num_experts_per_tok is above num_local_experts")
    return {
        "expert_count": config["num_local_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "attention.scale": positive(config, "attention_multiplier", 1.0),
        "embedding_scale": positive(config, "embedding_multiplier", 1.0),
        "residual_scale": positive(config, "residual_multiplier", 1.0),
        "logit_scale": positive(config, "logits_scaling", 1.0),
    }


def _gpt2(config: dict[str, Any], mapper: _Mapper) -> dict[str, Any]:
    width, vocab = config["n_embd"], config["vocab_size"]
    inner = config.get("n_inner") or 4 * width
    mapper.layer("wte", "token_embd", (vocab, width))
    mapper.layer("wpe", "position_embd", (config["n_positions"], width))
    for number in range(config["n_layer"]):
        for old, new, shape in (
            ("ln_1", "attn_norm", (width,)),
            ("attn.c_attn", "attn_qkv", (3 * width, width)),
            ("attn.c_proj", "attn_output", (width, width)),
            ("ln_2", "ffn_norm", (width,)),
            ("mlp.c_fc", "ffn_up", (inner, width)),
            ("mlp.c_proj", "ffn_down", (width, inner)),
        ):
            mapper.layer(f"h.{number}.{old}", f"blk.{number}.{new}", shape, bias=True, transposed=True)
    mapper.layer("ln_f", "output_norm", (width,), bias=True)
    mapper.output(config.get("tie_word_embeddings", True), (vocab, width))
    return {
        "block_count": config["n_layer"],
        "context_length": config["n_positions"],
        "embedding_length": width,
        "feed_forward_length": inner,
        "attention.head_count": config["n_head"],
        "attention.layer_norm_epsilon": positive(config, "layer_norm_epsilon", 1e-5),
    }


def _bert(config: dict[str, Any], mapper: _Mapper) -> dict[str, Any]:
    width, inner = config["hidden_size"], config["intermediate_size"]
    for old, new, rows in (
        ("word", "token_embd", config["vocab_size"]),
        ("position", "position_embd", config["max_position_embeddings"]),
        ("token_type", "token_types", config.get("type_vocab_size", 2)),
    ):
        mapper.layer(f"embeddings.{old}_embeddings", new, (rows, width))
    mapper.layer("embeddings.LayerNorm", "token_embd_norm", (width,), bias=True)
    for number in range(config["num_hidden_layers"]):
        for old, new, shape in (
            ("attention.self.query", "attn_q", (width, width)),
            ("attention.self.key", "attn_k", (width, width)),
            ("attention.self.value", "attn_v", (width, width)),
            ("attention.output.dense", "attn_output", (width, width)),
            ("attention.output.LayerNorm", "attn_output_norm", (width,)),
            ("intermediate.dense", "ffn_up", (inner, width)),
            ("output.dense", "ffn_down", (width, inner)),
            ("output.LayerNorm", "layer_output_norm", (width,)),
        ):
            mapper.layer(f"encoder.layer.{number}.{old}", f"blk.{number}.{new}", shape, bias=True)
    if is_reranker(config):
        mapper.layer("pooler.dense", "cls", (width, width), bias=True)
        mapper.layer("classifier", "cls.output", (1, width), bias=True)
    for part in ("weight", "bias"):  # sentence-transformers pools the states themselves
        mapper.unused.pop(f"pooler.dense.{part}", None)
    return {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": width,
        "feed_forward_length": inner,
        "attention.head_count": config["num_attention_heads"],
        "attention.layer_norm_epsilon": positive(config, "layer_norm_eps", 1e-12),
        "attention.causal": False,
    }
