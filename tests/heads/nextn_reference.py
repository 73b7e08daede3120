"""The published architectures in NumPy. They keep no keys or values: each answer starts from the tokens.

They follow vLLM's llama_eagle3.py and glm4_moe_mtp.py, and transformers' Gemma4AssistantForCausalLM.
A `fault` names a deliberate wiring error, with which the tests show that their tolerance would catch it.
"""

import functools

import numpy as np
from nextn_models import HEADS, LAYERS, SIZE, WIDTH, WINDOW


def norm(x, weight=1.0):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def speeds(turned, base=10000.0):
    return base ** -(np.arange(0, turned, 2) / turned)


def rotate(x, speed, positions=None, neighbours=False):
    """x is [rows, heads, size]. Value i turns with value i + half, or in a llama GGUF with its neighbour."""
    angles = np.outer(np.arange(len(x)) if positions is None else positions, speed)[:, None]
    half, x = len(speed), x.copy()
    first, second = (
        (np.s_[0 : 2 * half : 2], np.s_[1 : 2 * half : 2])
        if neighbours
        else (np.s_[:half], np.s_[half : 2 * half])
    )
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def attend(q, k, v, scale, window=None, positions=None):
    k, v = (np.repeat(each, q.shape[1] // k.shape[1], axis=1) for each in (k, v))
    ago = np.subtract.outer(np.arange(len(q)) if positions is None else positions, np.arange(len(k)))
    scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * scale
    scores = np.where((ago >= 0) & (ago < (window or np.inf)), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v.transpose(1, 0, 2)).transpose(1, 0, 2)


def gated(x, gate, up, down, activation=silu):
    return (activation(x @ gate.T) * (x @ up.T)) @ down.T


def part_of(weights, prefix):
    return {
        key.removeprefix(prefix).removesuffix(".weight"): v
        for key, v in weights.items()
        if key.startswith(prefix)
    }


def project(x, matrix, size=SIZE):
    return (x @ matrix.T).reshape(len(x), -1, size)


def decoder_layer(architecture, w, x, windowed=False):
    """A layer of llama, glm4moe or step35, with a GGUF file's names."""
    y = norm(x, w["attn_norm"])
    q, k, v = (project(y, w[f"attn_{part}"]) for part in "qkv")
    if "attn_q_norm" in w:
        q, k = norm(q, w["attn_q_norm"]), norm(k, w["attn_k_norm"])
    speed = speeds(SIZE if architecture == "llama" or windowed else SIZE // 2)
    q, k = (rotate(each, speed, neighbours=architecture == "llama") for each in (q, k))
    seen = attend(q, k, v, SIZE**-0.5, WINDOW if windowed else None)
    if "attn_gate" in w:
        seen = seen * sigmoid(y @ w["attn_gate"].T)[..., None]
    x = x + seen.reshape(len(x), -1) @ w["attn_output"].T
    y = norm(x, w["ffn_norm"] if "ffn_norm" in w else w["post_attention_norm"])
    if "ffn_gate" in w:
        return x + gated(y, w["ffn_gate"], w["ffn_up"], w["ffn_down"])
    scores = sigmoid(y @ w["ffn_gate_inp"].T)
    biased = scores + w["exp_probs_b.bias"]
    shares = scores * (biased >= np.sort(biased)[:, -2:-1])
    shares *= 1.5 / shares.sum(-1, keepdims=True)
    for expert, share in enumerate(shares.T):
        x = x + share[:, None] * gated(y, *(w[f"ffn_{part}_exps"][expert] for part in ("gate", "up", "down")))
    return x + gated(y, *(w[f"ffn_{part}_shexp"] for part in ("gate", "up", "down")))


def hidden_states(architecture, weights, tokens, layers):
    """As transformers numbers them: the input of each layer, and then the last one's output."""
    states = [weights["token_embd.weight"][list(tokens)].astype(float)]
    for layer in range(layers):
        windowed = architecture == "step35" and layer != 1
        states.append(decoder_layer(architecture, part_of(weights, f"blk.{layer}."), states[-1], windowed))
    return states


class Recurrent:
    """A head whose rows pair a state with the next token, and whose own state stands in while drafting."""

    def logits(self, tokens, pending, fault=None, positions=None):
        """positions: those whose states the head has, if not all."""
        positions = np.arange(len(tokens) - 1) if positions is None else np.array(positions)
        states = self.target_states(tuple(tokens), fault)[positions + (fault == "late states")]
        read = [tokens[position + 1] for position in positions]
        if fault == "no history":
            states, read = states[-1:], read[-1:]
        for depth, token in enumerate([*pending, None]):
            state, logits = self.step(depth, states, read, fault)
            states = np.vstack([states, states[-1] if fault == "no feedback" else state])
            read = [*read, token]
        return logits


class Eagle3(Recurrent):
    def __init__(self, target, config, tensors, layers):
        self.target, self.layers = target, layers
        self.target_states = functools.cache(self.target_states)
        self.config = config | config.get("transformer_layer_config", {})
        self.w = part_of(tensors, "") | part_of(tensors, "midlayer.") | part_of(tensors, "layers.0.")

    def target_states(self, tokens, fault):
        states = hidden_states("llama", self.target, tokens, LAYERS)
        joined = np.hstack([states[layer - (fault == "other layers")] for layer in self.layers])
        if self.config.get("norm_before_fc"):
            joined = norm(joined, self.w["input_norm"])
        return joined @ self.w["fc"].T

    def speeds(self):
        speed, scaling = speeds(SIZE, self.config["rope_theta"]), self.config.get("rope_scaling")
        if not scaling:
            return speed
        turns = scaling["original_max_position_embeddings"] * speed / (2 * np.pi)
        share = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
        return share * speed + (1 - share) * speed / scaling["factor"]

    def step(self, depth, states, tokens, fault):
        w = self.w
        embedded = w.get("embed_tokens", self.target["token_embd.weight"])[tokens]
        normed = norm(states, w["hidden_norm"])
        x = (
            normed
            if self.config.get("norm_before_residual", False) != (fault == "other residual")
            else states
        )
        joined = np.hstack([norm(embedded, w["input_layernorm"]), normed])
        q, k, v = (project(joined, w[f"self_attn.{part}_proj"]) for part in "qkv")
        q, k = (rotate(each, self.speeds(), neighbours=fault == "other rotation") for each in (q, k))
        x = x + attend(q, k, v, SIZE**-0.5).reshape(len(x), -1) @ w["self_attn.o_proj"].T
        x = x + gated(
            norm(x, w["post_attention_layernorm"]), *(w[f"mlp.{p}_proj"] for p in ("gate", "up", "down"))
        )
        logits = np.full(len(w["t2d"]), -np.inf)
        logits[w["t2d"]] = w.get("lm_head", self.target["output.weight"]) @ norm(x[-1], w["norm"])
        return x[-1], logits


class Mtp(Recurrent):
    """glm4moe hands its states on after the final norm, and step35 before it."""

    def __init__(self, architecture, weights, heads):
        self.architecture, self.weights, self.heads = architecture, weights, heads
        self.target_states = functools.cache(self.target_states)
        self.normed = architecture == "glm4moe"

    def target_states(self, tokens, fault):
        last = hidden_states(self.architecture, self.weights, tokens, 2)[-1]
        return norm(last, self.weights["output_norm.weight"]) if self.normed else last

    def step(self, depth, states, tokens, fault):
        w = part_of(self.weights, f"blk.{2 if fault == 'first head' else 2 + depth % self.heads}.")
        embedded = self.weights["token_embd.weight"][tokens]
        x = (
            np.hstack([norm(embedded, w["nextn.enorm"]), norm(states, w["nextn.hnorm"])])
            @ w["nextn.eh_proj"].T
        )
        state = decoder_layer(self.architecture, w, x, self.architecture == "step35")[-1]
        final = norm(state, w["nextn.shared_head_norm"])
        return final if self.normed else state, self.weights["output.weight"] @ final


class Assistant:
    """Even layers have a window. The head and the target's layers 2 and 3 use the keys of layers 0 and 1."""

    def __init__(self, target, weights):
        self.target, self.weights = target, weights
        self.run_target = functools.cache(self.run_target)

    def layer(self, weights, number, x, shared, positions=None):
        w, is_full = part_of(weights, f"blk.{number}."), number % 2
        size = SIZE * (1 + is_full)
        speed = speeds(size) / (weights["rope_freqs.weight"] if is_full else 1)
        y = norm(x, w["attn_norm"])
        if "attn_k" in w:
            keys = rotate(norm(project(y, w["attn_k"], size), w["attn_k_norm"]), speed)
            shared[is_full] = keys, norm(project(y, w["attn_v"], size))
        q = rotate(
            norm(y.dot(w["attn_q"].T).reshape(len(x), HEADS, size), w["attn_q_norm"]), speed, positions
        )
        seen = attend(q, *shared[is_full], 1.0, None if is_full else WINDOW, positions)
        x = x + norm(seen.reshape(len(x), -1) @ w["attn_output"].T, w["post_attention_norm"])
        fed = gated(norm(x, w["ffn_norm"]), w["ffn_gate"], w["ffn_up"], w["ffn_down"], gelu)
        return x + norm(fed, w["post_ffw_norm"]), w

    def run_target(self, tokens):
        t, shared, tokens = self.target, {}, list(tokens)
        x = t["token_embd.weight"][tokens].astype(float) * WIDTH**0.5
        projected = norm(
            project(x, t["per_layer_model_proj.weight"], 64) / WIDTH**0.5, t["per_layer_proj_norm.weight"]
        )
        extras = (projected + t["per_layer_token_embd.weight"][tokens].reshape(len(x), -1, 64) * 8) / 2**0.5
        for number in range(4):
            x, w = self.layer(t, number, x, shared)
            x = x + norm((gelu(x @ w["inp_gate"].T) * extras[:, number]) @ w["proj"].T, w["post_norm"])
            x = x * w["layer_output_scale"]
        return norm(x, t["output_norm.weight"]), shared

    def logits(self, tokens, pending, fault=None, positions=None):
        states, shared = self.run_target(tuple(tokens[:-1]))
        state = states[-2 if fault == "early state" else -1]
        for depth, token in enumerate([tokens[-1], *pending]):
            embedded = self.target["token_embd.weight"][token] * WIDTH**0.5
            x = np.concatenate([embedded, state])[None] @ self.weights["nextn.pre_projection.weight"].T
            for number in range(2):
                position = len(tokens) - 1 + depth * (fault == "moving position")
                x, w = self.layer(self.weights, number, x, shared, [position])
                x = x * w["layer_output_scale"]
            final = norm(x[0], self.weights["output_norm.weight"])
            state = state if fault == "no feedback" else self.weights["nextn.post_projection.weight"] @ final
        return self.weights["token_embd.weight"] @ final
