"""A numpy forward pass over the Hugging Face layout. It shares no code with the converter."""

import json
import math

import numpy as np
import safetensors


def reference_logits(folder, tokens):
    config, weights = _checkpoint(folder)
    return (_gpt2 if config["model_type"] == "gpt2" else _llama)(config, weights, np.array(tokens))


def reference_vector(folder, tokens, pooling):
    """The unit vector that sentence-transformers defines."""
    config, weights = _checkpoint(folder)
    if config["model_type"] == "bert":
        states = _bert(config, weights, np.array(tokens))
    else:
        states = _llama(config, weights, np.array(tokens), states=True)
    vector = {"mean_tokens": states.mean(0), "cls_token": states[0], "lasttoken": states[-1]}[pooling]
    return vector / np.linalg.norm(vector)


def _checkpoint(folder):
    weights = _Weights()
    for file in folder.glob("*.safetensors"):
        weights.update(safetensors.deserialize(file.read_bytes()))
    return json.loads((folder / "config.json").read_text()), weights


def engine_logits(path, tokens):
    """The logits of stock llama.cpp, with an F32 cache."""
    from llama_cpp import Llama

    model = Llama(
        str(path),
        n_ctx=256,
        logits_all=True,
        type_k=0,
        type_v=0,
        n_threads=1,
        n_threads_batch=1,
        verbose=False,
    )
    try:
        model.eval(tokens)
        return model.scores[: len(tokens)].copy()
    finally:
        model.close()


def relative_error(actual, expected):
    return float(
        np.linalg.norm(actual - expected) / np.linalg.norm(expected - expected.mean(-1, keepdims=True))
    )


class _Weights(dict):
    def __getitem__(self, name):
        stored = super().__getitem__(name)
        if stored["dtype"] == "BF16":
            halves = np.frombuffer(stored["data"], "<u2")
            values = np.stack([np.zeros_like(halves), halves], -1).view("<f4")
        else:
            values = np.frombuffer(stored["data"], {"F16": "<f2", "F32": "<f4"}[stored["dtype"]])
        return values.reshape(stored["shape"]).astype(np.float32)


def _attend(q, k, v, causal=True):
    """All are (position, head, size). Consecutive query heads share a key head."""
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[2])
    scores = np.where(np.tri(len(q), dtype=bool) | (not causal), scores, -np.inf)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v)
    return mixed.reshape(len(q), -1).astype(np.float32)


def _frequencies(config, size):
    """The angle per position of each pair, and the factor on cosine and sine."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    base, kind = rope.get("rope_theta") or config["rope_theta"], rope.get("rope_type") or rope.get("type")
    plain = np.array([base ** (-2 * i / size) for i in range(size // 2)])
    factor, trained = rope.get("factor"), rope.get("original_max_position_embeddings")
    if kind == "linear":
        return plain / factor, 1
    if kind == "llama3":
        low, high, scaled = rope["low_freq_factor"], rope["high_freq_factor"], []
        for frequency, wavelength in zip(plain, 2 * np.pi / plain, strict=True):
            if wavelength < trained / high:
                scaled.append(frequency)
            elif wavelength > trained / low:
                scaled.append(frequency / factor)
            else:
                smooth = (trained / wavelength - low) / (high - low)
                scaled.append((1 - smooth) * frequency / factor + smooth * frequency)
        return np.array(scaled), 1
    if kind == "yarn":
        fast, slow = (size * np.log(trained / (2 * np.pi * turns)) / (2 * np.log(base)) for turns in (32, 1))
        first, last = max(np.floor(fast), 0), min(np.ceil(slow), size - 1)
        ramp = np.clip((np.arange(size // 2) - first) / (last - first), 0, 1)
        return plain * (1 - ramp) + plain / factor * ramp, rope.get(
            "attention_factor", 0.1 * np.log(factor) + 1
        )
    return plain, 1


def _llama(config, weights, tokens, states=False):
    def norm(x, name):
        return (
            x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]
        )

    def linear(x, name):
        y = x @ weights[f"{name}.weight"].T
        return y + weights[f"{name}.bias"] if f"{name}.bias" in weights else y

    def rotate(x):
        first, second = np.split(x, 2, axis=-1)
        return gain * np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def experts(h, name):
        scores = linear(h, f"{name}.router.layer")
        shares = np.exp(scores) * (scores >= np.sort(scores)[:, [-config["num_experts_per_tok"]]])
        gate, up = np.split(h @ weights[f"{name}.input_linear.weight"].transpose(0, 2, 1), 2, -1)
        each = gate / (1 + np.exp(-gate)) * up @ weights[f"{name}.output_linear.weight"].transpose(0, 2, 1)
        return np.einsum("te,etw->tw", shares / shares.sum(-1, keepdims=True), each)

    size = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    residual, sharper = config.get("residual_multiplier", 1), config.get("attention_multiplier", size**-0.5)
    frequencies, gain = _frequencies(config, size)
    angles = np.arange(len(tokens))[:, None, None] * frequencies
    cos, sin = np.cos(angles), np.sin(angles)
    x = weights["model.embed_tokens.weight"][tokens] * config.get("embedding_multiplier", 1)
    for number, has_rope in enumerate(config.get("no_rope_layers", [1] * config["num_hidden_layers"])):
        layer = f"model.layers.{number}"
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(h, f"{layer}.self_attn.{n}_proj").reshape(len(x), -1, size) for n in "qkv")
        if config["model_type"] == "qwen3":
            q, k = norm(q, f"{layer}.self_attn.q_norm"), norm(k, f"{layer}.self_attn.k_norm")
        if has_rope:
            q, k = rotate(q), rotate(k)
        x = x + residual * linear(_attend(q * sharper * size**0.5, k, v), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        if "num_local_experts" in config:
            x = x + residual * experts(h, f"{layer}.block_sparse_moe")
            continue
        gate, up = linear(h, f"{layer}.mlp.gate_proj"), linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(gate * (1 + np.tanh(gate / 2)) / 2 * up, f"{layer}.mlp.down_proj")
    x = norm(x, "model.norm") / config.get("logits_scaling", 1)
    return x if states else linear(x, "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head")


def _gpt2(config, weights, tokens):
    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    for layer in (f"h.{n}" for n in range(config["n_layer"])):
        qkv = linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn").reshape(
            len(x), 3, config["n_head"], -1
        )
        x = x + linear(_attend(qkv[:, 0], qkv[:, 1], qkv[:, 2]), f"{layer}.attn.c_proj")
        h = linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
        x = x + linear(
            h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3))), f"{layer}.mlp.c_proj"
        )
    return norm(x, "ln_f") @ weights["wte.weight"].T


def _bert(config, weights, tokens):
    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + config["layer_norm_eps"])
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    words, places, types = (
        weights[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
    )
    x = norm(words[tokens] + places[: len(tokens)] + types[0], "embeddings")
    for layer in (f"encoder.layer.{n}" for n in range(config["num_hidden_layers"])):
        q, k, v = (
            linear(x, f"{layer}.attention.self.{name}").reshape(len(x), config["num_attention_heads"], -1)
            for name in ("query", "key", "value")
        )
        mixed = linear(_attend(q, k, v, causal=False), f"{layer}.attention.output.dense")
        x = norm(x + mixed, f"{layer}.attention.output")
        h = linear(x, f"{layer}.intermediate.dense")
        h = h * (1 + np.vectorize(math.erf)(h / math.sqrt(2))) / 2
        x = norm(x + linear(h, f"{layer}.output.dense"), f"{layer}.output")
    return x
