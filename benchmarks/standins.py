"""Writes a popular model at its full size with random weights, which is right for time and memory alone.

Weights have the types of Q4_K_M. Experts are chosen almost at random, which is their worst case.
"""

import argparse
import math
from functools import cache
from pathlib import Path

import gguf
import numpy as np

from localspec.engine import encode_rows
from localspec.models.convert.writer import append_tensors, write_header

rng = np.random.default_rng(0)
CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


def attention_keys(width, heads, kv_heads, size):
    sizes = dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), size)
    return sizes | {
        "context_length": 131072,
        "embedding_length": width,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }


def six_bits(layer, layers):
    """Q4_K_M spends more on the first and last eighth of the layers, and on every third between."""
    return "Q4_K" if layers // 8 <= layer < layers - layers // 8 and (layer - layers // 8) % 3 < 2 else "Q6_K"


def attention(width, queries, keys, values_type, gated=False):
    """Tensors are {name: (type, *shape)}. A bare number is a norm's size."""
    cached = {"attn_k": ("Q4_K", keys, width), "attn_v": (values_type, keys, width)} if keys else {}
    return {
        "attn_q": ("Q4_K", queries * (1 + gated), width),
        "attn_output": ("Q4_K", width, queries),
        **cached,
    }


def feed_forward(width, inner, down, suffix="", experts=(), kind="Q4_K"):
    ins = {f"ffn_{part}{suffix}": (kind, *experts, inner, width) for part in ("gate", "up")}
    router = {"ffn_gate_inp": ("F32", *experts, width)} if experts else {}
    return {**router, **ins, f"ffn_down{suffix}": (down, *experts, width, inner)}


def qwen3_4b(layers, mtp):
    layers = layers or 36
    blocks = [
        {"attn_norm": 2560, "ffn_norm": 2560, "attn_q_norm": 128, "attn_k_norm": 128}
        | attention(2560, 4096, 1024, six_bits(n, layers))
        | feed_forward(2560, 9728, six_bits(n, layers))
        for n in range(layers)
    ]
    keys = attention_keys(2560, 32, 8, 128) | {"feed_forward_length": 9728}
    return "qwen3", keys, {"token_embd": ("Q6_K", 151936, 2560), "output_norm": 2560}, blocks


def qwen3_5(layers, mtp, width, kv_heads, inner, experts=0):
    blocks = []
    for n in range(layers + mtp):
        block, finer = {"attn_norm": width, "post_attention_norm": width}, six_bits(n, layers)
        if n % 4 == 3 or n == layers:
            block |= attention(width, 4096, 256 * kv_heads, finer, gated=True)
            block |= {"attn_q_norm": 256, "attn_k_norm": 256}
        else:
            block |= {"attn_qkv": ("Q5_K", 8192, width), "attn_gate": ("Q4_K", 4096, width), "ssm_norm": 128}
            block |= dict.fromkeys(("ssm_alpha", "ssm_beta"), ("Q8_0", 32, width))
            block |= {"ssm_conv1d": ("F32", 8192, 4), "ssm_dt.bias": ("F32", 32), "ssm_a": ("F32", 32)}
            block |= {"ssm_out": ("Q5_K", width, 4096)}
        if experts:
            block |= feed_forward(width, inner, finer, "_exps", [experts])
            block |= feed_forward(width, inner, finer, "_shexp") | {"ffn_gate_inp_shexp": ("F32", width)}
        else:
            block |= feed_forward(width, inner, finer)
        blocks.append(block)
    keys = attention_keys(width, 16, kv_heads, 256) | {"feed_forward_length": inner}
    keys |= {
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": 4,
    }
    keys |= {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.inner_size": 4096}
    keys |= {"ssm.group_count": 16, "ssm.time_step_rank": 32}
    ends = {"token_embd": ("Q4_K" if experts else "Q6_K", 248320, width), "output_norm": width}
    if mtp:
        keys["nextn_predict_layers"] = 1
        blocks[-1] |= {f"nextn.{name}": width for name in ("enorm", "hnorm", "shared_head_norm")}
        blocks[-1]["nextn.eh_proj"] = "Q8_0", width, 2 * width
    if experts:
        keys |= {"expert_count": experts, "expert_used_count": 8}
        keys |= {"expert_feed_forward_length": inner, "expert_shared_feed_forward_length": inner}
        ends["output"] = "Q6_K", 248320, width
    return "qwen35moe" if experts else "qwen35", keys, ends, blocks


def gemma4(windowed, width, heads, inner, cached):
    blocks = []
    for n, has_window in enumerate(windowed):
        size, finer = 256 if has_window else 512, six_bits(n, len(windowed))
        block = dict.fromkeys(("attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm"), width)
        block |= {"attn_q_norm": size, "layer_output_scale": 1} | (
            {"attn_k_norm": size} if n < cached else {}
        )
        block |= attention(width, heads * size, 2 * size * (n < cached), finer)
        blocks.append(block | feed_forward(width, inner, finer))
    keys = attention_keys(width, heads, 2, 512) | {"feed_forward_length": inner}
    keys |= {"attention.sliding_window": 512, "attention.sliding_window_pattern": windowed}
    keys |= dict.fromkeys(
        ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), 256
    )
    keys["attention.shared_kv_layers"] = len(windowed) - cached
    return keys, {"token_embd": ("Q6_K", 262144, width), "output_norm": width, "rope_freqs": 256}, blocks


def gemma4_e4b(layers, mtp):
    layers = layers or 42
    keys, ends, blocks = gemma4([n % 6 != 5 for n in range(layers)], 2560, 8, 10240, layers - layers * 3 // 7)
    keys |= {"embedding_length_per_layer_input": 256, "final_logit_softcapping": 30.0}
    ends |= {"per_layer_token_embd": ("Q5_K", 262144, 256 * layers), "per_layer_proj_norm": 256}
    ends["per_layer_model_proj"] = "Q8_0", 256 * layers, 2560
    own = {"inp_gate": ("Q4_K", 256, 2560), "proj": ("Q4_K", 2560, 256), "post_norm": 2560}
    return "gemma4", keys, ends, [block | own for block in blocks]


def gemma4_e4b_assistant(layers, mtp):
    keys, ends, blocks = gemma4([True, True, True, False], 256, 4, 2048, 0)
    keys |= {"nextn_predict_layers": 4, "embedding_length_out": 2560}
    ends |= {"nextn.pre_projection": ("Q8_0", 256, 5120), "nextn.post_projection": ("Q8_0", 2560, 256)}
    return "gemma4-assistant", keys, ends, blocks


def gpt_oss_20b(layers, mtp):
    matrices = {name: ("Q8_0", *shape) for name, (_, *shape) in attention(2880, 4096, 512, "").items()}
    matrices |= feed_forward(2880, 2880, "MXFP4", "_exps", [32], "MXFP4")
    block = {"attn_norm": 2880, "post_attention_norm": 2880, "attn_sinks": 64, **matrices}
    block |= {f"{name}.bias": ("F32", *shape[:-1]) for name, (_, *shape) in matrices.items()}
    keys = attention_keys(2880, 64, 8, 64) | {"attention.sliding_window": 128, "rope.freq_base": 150000.0}
    keys |= {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }
    keys |= {"feed_forward_length": 2880, "expert_feed_forward_length": 2880}
    keys |= {"expert_count": 32, "expert_used_count": 4}
    ends = dict.fromkeys(("token_embd", "output"), ("Q8_0", 201088, 2880)) | {"output_norm": 2880}
    return "gpt-oss", keys, ends, [block] * (layers or 24)


MODELS = {
    "qwen3_4b": qwen3_4b,
    "qwen3_5_4b": lambda layers, mtp: qwen3_5(layers or 32, mtp, 2560, 4, 9216),
    "qwen3_6_a3b": lambda layers, mtp: qwen3_5(layers or 40, mtp, 2048, 2, 512, experts=256),
    "gemma4_e4b": gemma4_e4b,
    "gemma4_e4b_assistant": gemma4_e4b_assistant,
    "gpt_oss_20b": gpt_oss_20b,
}


@cache
def block_pool(kind, inputs):
    """Really quantised blocks, scaled so that a product keeps its input's size."""
    length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]
    return encode_rows(rng.standard_normal((4096, length), np.float32) / inputs**0.5, kind)


def contents(name, kind, shape):
    if kind == "F32":
        values = rng.standard_normal(shape, np.float32)
        if name.endswith("ssm_a"):  # a rate of decay
            return -abs(values) / 8
        return values / shape[-1] ** 0.5 + (len(shape) == 1 and "bias" not in name and "gate_inp" not in name)
    length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]
    return block_pool(kind, shape[-1]).take(rng.integers(4096, size=math.prod(shape) // length), axis=0)


def vocabulary(size):
    """Three control tokens, the bytes as byte-level BPE spells them, and numbered words."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *map(chr, [*visible, *range(256, 324)]), "qq"]
    tokens += [f"Ġw{number:x}" for number in range(size - len(tokens))]
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "merges": ["q q"], "add_bos_token": False}
    keys |= {"token_type": [3, 3, 3] + [1] * (size - 3), "bos_token_id": 0, "eos_token_id": 2}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {
        "tokenizer.chat_template": CHATML
    }


def write(name, path, layers=None, mtp=False):
    architecture, keys, tensors, blocks = MODELS[name](layers, mtp)
    tensors |= {f"blk.{n}.{part}": spec for n, block in enumerate(blocks) for part, spec in block.items()}
    metadata = {
        f"{architecture}.{key}": value for key, value in (keys | {"block_count": len(blocks)}).items()
    }
    table = []
    for part, spec in tensors.items():
        kind, *shape = ("F32", spec) if isinstance(spec, int) else spec
        length, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        suffix = "" if part.endswith((".bias", "ssm_a")) else ".weight"
        table.append((part + suffix, tuple(shape), kind, math.prod(shape) // length * size))
    write_header(path, architecture, metadata | vocabulary(tensors["token_embd"][1]), table)
    append_tensors(path, ([contents(part, kind, shape)] for part, shape, kind, _ in table))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("path", type=Path)
    parser.add_argument("--layers", type=int, help="fewer than the real model's, to fit in memory")
    parser.add_argument("--mtp", action="store_true", help="add Qwen3.5's MTP layer")
    write(**vars(parser.parse_args()))
