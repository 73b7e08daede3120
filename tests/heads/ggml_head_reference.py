"""The published architectures in plain NumPy, on a checkpoint's own tensors, with no cache.

Each function takes the target's states at positions 0 to len(tokens) - 2, and returns the logits of the
token after `tokens` and `pending`. A `fault` makes one of the mistakes that the tests must be able to see.
"""

import functools
import math

import gguf
import numpy as np
from ggml_head_checkpoints import in_four_bits

TOLERANCE = 0.06  # of `distance`; 8-bit activations and weights account for about 0.02


def distance(logits, expected):
    """The root-mean-square error, as a share of the logits' own. The same tokens must be ruled out."""
    possible = np.isfinite(expected)
    if not np.array_equal(np.isfinite(logits), possible):
        return math.inf
    return np.linalg.norm(logits[possible] - expected[possible]) / np.linalg.norm(expected[possible])


@functools.cache
def target_matrix(path, name):
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    tensor = tensors.get(name, tensors["token_embd.weight"])
    values = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
    return in_four_bits(values) if name == "output.weight" else values  # as all but the best logits see it


def reference_logits(saved, target, states, tokens, pending, fault=None, **options):
    assert len(states) == len(tokens) - 1
    if fault == "earlier state":
        states = np.roll(states, 1, axis=0)
    weights = {}
    for key, value in saved.tensors.items():
        if not (fault == "no bias" and key.endswith(".bias")):
            weights[key.removeprefix("medusa_head.").removeprefix("speculator.").removeprefix("model.")] = (
                value
            )
    method = {"medusa": _medusa, "mlp_speculator": _mlp, "eagle": _eagle}[saved.method]
    return method(saved.config, weights, target, states, tokens, pending, fault, **options)


def _linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def _silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def _rms(x, epsilon):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)


def _medusa(config, weights, target, states, tokens, pending, fault):
    head, x = (len(pending) + (fault == "next head")) % 3, states[-1]
    if "medusa_num_layers" in config:
        for layer in range(layers := config["medusa_num_layers"]):
            x = x + _silu(_linear(weights, f"{head}.{layer}.linear", x))
        return x @ weights.get(f"{head}.{layers}.weight", target_matrix(target, "output.weight")).T
    x = x + _silu(_linear(weights, f"blocks.{head}.layers.0", x))
    scores = _linear(weights, f"lm_heads.{0 if config.get('original_lm_head') else head}", x)
    scores *= config.get("logit_scale", 1.0)
    if "token_map" not in weights:
        return scores
    logits, kept = np.full(config["vocab_size"], -np.inf), weights["token_map"]
    logits[kept] = scores if len(scores) == len(kept) else scores[kept]
    return logits


def _mlp(config, weights, target, states, tokens, pending, fault):
    x, tied = states[-1], config.get("tie_weights")
    if bool(config.get("scale_input")) != (fault == "other scaling"):
        x = _rms(x, 1e-6) / math.sqrt(2)
    kept = 0.5 ** (0.5 / config["n_predict"])
    added = math.sqrt((1 - kept**2) * (config["inner_dim"] or config["emb_dim"]) / 2) / kept
    for stage, token in enumerate([tokens[-2 if fault == "earlier token" else -1], *pending]):
        own = 0 if tied else stage
        x = _linear(weights, f"proj.{min(stage, 1) if tied else stage}", x)
        x = _rms(x + added * weights[f"emb.{own}.weight"][token], 1e-6)
        x = x * weights[f"ln.{own}.weight"] + weights.get(f"ln.{own}.bias", 0)
        x = x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2
    return _linear(weights, f"head.{own}", x)


def _eagle(config, weights, target, states, tokens, pending, fault, without=()):
    """without: positions whose states the head never had."""
    config = config.get("model", config)
    table = weights.get("embed_tokens.weight", target_matrix(target, "token_embd.weight"))
    following = tokens[:-1] + pending if fault == "earlier token" else tokens[1:] + pending
    for _ in range(len(pending) + 1):
        positions = np.setdiff1d(np.arange(len(states)), without)
        halves = [table[np.array(following)[positions]], states[positions]]
        x = _linear(weights, "fc", np.hstack(halves[::-1] if fault == "swapped halves" else halves))
        for layer in range(config["num_hidden_layers"]):
            x = _decoder_layer(config, weights, layer, x, positions, fault)
        states = np.vstack([states, x[-1:]])
    return states[-1] @ weights.get("lm_head.weight", target_matrix(target, "output.weight")).T


def _decoder_layer(config, weights, layer, x, positions, fault):
    name, epsilon = f"layers.{layer}", config["rms_norm_eps"]
    normed = x
    if layer or fault == "input norm":
        normed = _rms(x, epsilon) * weights.get(f"{name}.input_layernorm.weight", 1)
    parts = {}
    for part in "qkv":
        heads = config["num_attention_heads" if part == "q" else "num_key_value_heads"]
        y = _linear(weights, f"{name}.self_attn.{part}_proj", normed).reshape(len(x), heads, -1)
        if (scale := weights.get(f"{name}.self_attn.{part}_norm.weight")) is not None:
            y = _rms(y, epsilon) * scale
        y = y if part == "v" else _rotate(config, y, positions, fault)
        parts[part] = np.repeat(y, config["num_attention_heads"] // heads, axis=1).swapaxes(0, 1)
    scores = parts["q"] @ parts["k"].swapaxes(1, 2) / math.sqrt(parts["q"].shape[-1])
    scores = np.where(positions[:, None] >= positions, scores, -np.inf)
    chances = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = chances / chances.sum(-1, keepdims=True) @ parts["v"]
    x = x + _linear(weights, f"{name}.self_attn.o_proj", mixed.swapaxes(0, 1).reshape(len(x), -1))
    y = _rms(x, epsilon) * weights[f"{name}.post_attention_layernorm.weight"]
    y = _silu(_linear(weights, f"{name}.mlp.gate_proj", y)) * _linear(weights, f"{name}.mlp.up_proj", y)
    return x + _linear(weights, f"{name}.mlp.down_proj", y)


def _rotate(config, x, positions, fault):
    size, base, gain = x.shape[-1], config.get("rope_theta", 10000), 1.0
    speeds = base ** (-np.arange(0, size, 2) / size)
    scaling = config.get("rope_scaling") if fault != "no rope scaling" else None
    if scaling:
        kind, factor = scaling["rope_type"], scaling["factor"]
        turns = scaling.get("original_max_position_embeddings", 0) * speeds / (2 * math.pi)
        slowed = 1.0
        if kind == "llama3":
            ends = scaling["low_freq_factor"], scaling["high_freq_factor"]
            slowed = np.interp(turns, ends, (1, 0))
        elif kind == "yarn":
            fast, slow = (size * math.log(turns[0] / count) / (2 * math.log(base)) for count in (32, 1))
            slowed = np.interp(np.arange(size // 2), (max(math.floor(fast), 0), math.ceil(slow)), (0, 1))
            gain = 1 + 0.1 * math.log(factor)
        speeds = speeds * (1 - slowed + slowed / factor)
    turn = (gain * np.exp(1j * positions[:, None, None] * speeds)).astype(np.complex64)
    pairs = (x[..., ::2], x[..., 1::2]) if fault == "neighbours rotate" else np.split(x, 2, axis=-1)
    turned = (pairs[0] + 1j * pairs[1]) * turn
    return np.concatenate([turned.real, turned.imag], axis=-1)
