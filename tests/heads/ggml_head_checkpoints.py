"""Medusa, MLP speculator and EAGLE checkpoints with seeded random weights, in the published layouts."""

import json
from dataclasses import dataclass
from importlib import import_module

import gguf
import numpy as np
from safetensors.numpy import save_file
from tiny import N_VOCAB

from localspec.heads.published import HeadCheckpoint

WIDTH = 256


def in_four_bits(matrix):
    """The nearest matrix that Q4_0 holds, so that quantising it again hides no fault."""
    if matrix.shape[-1] % 32:
        return matrix
    kind = gguf.GGMLQuantizationType.Q4_0
    return gguf.quants.dequantize(gguf.quants.quantize(matrix, kind), kind)


@dataclass
class Saved:
    method: str
    config: dict
    tensors: dict
    file: str = "model.safetensors"

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        save_file(self.tensors, folder / self.file)
        return folder

    def convert(self, folder, target):
        out = folder / "head.gguf"
        converter = import_module(f"localspec.heads.{self.method}")
        converter.convert(HeadCheckpoint(self.save(folder), "the-head"), target, out)
        return out


class _Random:
    def __init__(self, prefix=""):
        self.rng, self.tensors, self._prefix = np.random.default_rng(7), {}, prefix

    def vector(self, name, size, mean=0.0, spread=0.5):
        self.tensors[self._prefix + name] = mean + spread * self.rng.standard_normal(size, np.float32)

    def linear(self, name, outputs, inputs, gain=1.0, bias=0.0):
        matrix = self.rng.standard_normal((outputs, inputs), np.float32) * np.float32(gain / inputs**0.5)
        self.tensors[f"{self._prefix}{name}.weight"] = in_four_bits(matrix)
        if bias:
            self.vector(f"{name}.bias", outputs, spread=bias)


def original_medusa(layers=1, outputs=True, prefix="", width=WIDTH, vocab=N_VOCAB):
    """Three heads, although the config says two."""
    made = _Random(prefix)
    for head in range(3):
        for layer in range(layers):
            made.linear(f"{head}.{layer}.linear", width, width, bias=3.0)
        if outputs:
            made.linear(f"{head}.{layers}", vocab, width)
    config = {"medusa_num_heads": 2, "medusa_num_layers": layers}
    return Saved("medusa", config, made.tensors, "medusa_lm_head.safetensors")


def vllm_medusa(mapped=0, rows=N_VOCAB, **more):
    made = _Random()
    for head in range(3):
        made.linear(f"blocks.{head}.layers.0", WIDTH, WIDTH, bias=3.0 * more.get("medusa_fc_bias", 0))
        if head == 0 or not more.get("original_lm_head"):
            made.linear(f"lm_heads.{head}", rows, WIDTH)
    if mapped:
        made.tensors["token_map"] = made.rng.permutation(N_VOCAB)[:mapped]
    config = {"model_type": "medusa", "hidden_size": WIDTH, "vocab_size": N_VOCAB, "num_heads": 3}
    config |= {"num_hidden_layers": 1, "truncated_vocab_size": mapped or N_VOCAB, **more}
    return Saved("medusa", config, made.tensors)


def mlp(inner=0, prefix="", width=WIDTH, vocab=N_VOCAB, **more):
    made, size, tied = _Random(prefix), inner or width, more.get("tie_weights")
    for stage in range(2 if tied else 3):
        made.linear(f"proj.{stage}", size, size if stage else width, gain=1.0 if stage else 0.3)
        if not (tied and stage):
            made.linear(f"emb.{stage}", vocab, size, gain=2.0)
            made.linear(f"head.{stage}", vocab, size)
            made.vector(f"ln.{stage}.weight", size, mean=1.0)
            made.vector(f"ln.{stage}.bias", size)
    config = {"model_type": "mlp_speculator", "emb_dim": width, "inner_dim": inner, "n_predict": 3}
    return Saved("mlp_speculator", config | {"vocab_size": vocab, **more}, made.tensors)


def eagle(
    layers=1, kv_heads=4, inner=320, has=("embed_tokens",), prefix="", width=WIDTH, vocab=N_VOCAB, **more
):
    made, size = _Random(prefix), more.get("head_dim", width // 4)
    made.linear("fc", width, 2 * width, gain=0.5, bias=float(more.get("bias", True)))
    if "embed_tokens" in has:
        made.linear("embed_tokens", vocab, width, gain=2 * width**0.5)
    if "lm_head" in has:
        made.linear("lm_head", vocab, width)
    for layer in range(layers):
        name, bias = f"layers.{layer}", float(more.get("qkv_bias", False))
        for part, heads in (("q", 4), ("k", kv_heads), ("v", kv_heads)):
            made.linear(f"{name}.self_attn.{part}_proj", heads * size, width, gain=0.9, bias=bias)
            if "qk_norm" in has and part != "v":
                made.vector(f"{name}.self_attn.{part}_norm.weight", size, mean=1.3)
        made.linear(f"{name}.self_attn.o_proj", width, 4 * size, gain=2.0)
        if layer or "unused_norm" in has:
            made.vector(f"{name}.input_layernorm.weight", width, mean=1.3)
        made.vector(f"{name}.post_attention_layernorm.weight", width, mean=1.0)
        made.linear(f"{name}.mlp.gate_proj", inner, width)
        made.linear(f"{name}.mlp.up_proj", inner, width)
        made.linear(f"{name}.mlp.down_proj", width, inner, gain=1.5)
    config = {"model_type": "llama", "hidden_size": width, "vocab_size": vocab, "num_hidden_layers": layers}
    config |= {"num_attention_heads": 4, "num_key_value_heads": kv_heads, "intermediate_size": inner}
    config |= {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, **more}
    return Saved("eagle", config, made.tensors)
