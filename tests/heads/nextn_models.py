"""Writes tiny heads with seeded weights: EAGLE-3 checkpoints, MTP layers and Gemma assistants."""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file
from tiny_archs import BUILDERS, Net
from tiny_quant import encode, tensor_type
from tiny_vocab import N_VOCAB, add_vocabulary

WIDTH, HEADS, KV_HEADS, SIZE, INNER = 64, 4, 2, 32, 96
LAYERS = 6  # of the EAGLE-3 target, so that the default ids are 2, 3 and 3
SMALL = {"n_embd": WIDTH, "n_head": HEADS, "n_head_kv": KV_HEADS, "head_size": SIZE, "n_ff": 128}
WINDOW = 12
IDS = "eagle_aux_hidden_state_layer_ids"


def new_net(layers, width=WIDTH, seed=5, pad=0):
    net = Net(seed, 0.0, N_VOCAB + pad, layers, width, HEADS, KV_HEADS, SIZE, 128, 2048, WINDOW)
    net.keys = {
        "context_length": 2048,
        "embedding_length": width,
        "feed_forward_length": 128,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": SIZE,
        "attention.value_length": SIZE,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.dimension_count": SIZE,
        "rope.freq_base": 10000.0,
    }
    return net


def write_gguf(path, architecture, keys, tensors, quant="f32", variant=None, pad=0) -> Path:
    """A key set to None is left out. Tensors that are not float64 or float32 keep their type."""
    writer = gguf.GGUFWriter(path, architecture)
    add = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in keys.items():
        if value is not None:
            add[type(value)](f"{architecture}.{key}", value)
    add_vocabulary(writer, pad, False, variant)
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype not in (np.float32, np.float64):
            writer.add_tensor(name, tensor)
        elif tensor is not None:
            is_matrix = tensor.ndim > 1 and "gate_inp" not in name and "conv1d" not in name
            kind = tensor_type(quant if is_matrix else "f32", name, tensor.shape[-1])
            writer.add_tensor(name, encode(tensor, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def weights_of(path) -> dict:
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def eagle3_checkpoint(layout="safeailab", *, width=WIDTH, output="trimmed", embeddings=False):
    """The config and tensors. output: "trimmed", "full", or "none" for the target's."""
    net = new_net(1, width)
    layer = "layers.0" if layout == "speculators" else "midlayer"
    net.matrix("fc", width, 3 * WIDTH, gain=0.5)
    for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm"):
        net.floats(f"{layer}.{name}.weight", width, mean=1.0, spread=0.3)
    for part, count, gain in (("q", HEADS, 1.3), ("k", KV_HEADS, 1.3), ("v", KV_HEADS, 1.0)):
        net.matrix(f"{layer}.self_attn.{part}_proj", count * SIZE, 2 * width, gain=gain)
    net.matrix(f"{layer}.self_attn.o_proj", width, HEADS * SIZE, gain=1.5)
    for part, shape in (("gate", (INNER, width)), ("up", (INNER, width)), ("down", (width, INNER))):
        net.matrix(f"{layer}.mlp.{part}_proj", *shape)
    net.norm("norm", mean=4.0)
    if embeddings:
        net.matrix("embed_tokens", N_VOCAB, width, gain=8.0)
    ids = np.arange(N_VOCAB)[(np.arange(N_VOCAB) % 3 != 1) | (output != "trimmed")]
    if output != "none":
        net.matrix("lm_head", len(ids), width)
    net.tensors |= {"d2t": ids - np.arange(len(ids)), "t2d": np.isin(np.arange(N_VOCAB), ids)}

    decoder = {
        "model_type": "llama",
        "vocab_size": N_VOCAB,
        "hidden_size": width,
        "intermediate_size": INNER,
        "num_hidden_layers": 1,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": SIZE,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,
    }
    own = {"draft_vocab_size": len(ids)} | ({"target_hidden_size": WIDTH} if width != WIDTH else {})
    if layout == "speculators":
        net.floats("input_norm.weight", 3 * WIDTH, mean=2.0, spread=0.5)
        scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        decoder["rope_scaling"] = {"rope_type": "llama3", "original_max_position_embeddings": 64, **scaling}
        own |= {"speculators_model_type": "eagle3", "norm_before_residual": True, "norm_before_fc": True}
        return {**own, IDS: [1, 3, 5], "transformer_layer_config": decoder}, net.tensors
    if layout == "specforge":
        own |= {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": {IDS: [0, 2, 3]}}
    return decoder | own, net.tensors


def write_checkpoint(folder, config, tensors) -> Path:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    present = {name: np.ascontiguousarray(values) for name, values in tensors.items() if values is not None}
    save_file(present, folder / "model.safetensors")
    return folder


def mtp_model(architecture, heads=1):
    """The keys and tensors of a glm4moe or step35 model: two layers, and then its MTP layers."""
    net, is_glm = new_net(2 + heads), architecture == "glm4moe"
    BUILDERS["qwen3"](net)
    net.keys |= {"block_count": net.n_layer, "nextn_predict_layers": heads, "expert_feed_forward_length": 32}
    if is_glm:
        net.keys |= {"expert_count": 4, "expert_used_count": 2, "expert_shared_count": 1}
        net.keys |= {"leading_dense_block_count": 1, "expert_weights_norm": True, "expert_weights_scale": 1.5}
        net.keys["rope.dimension_count"] = SIZE // 2
    else:  # its MTP layers have a window; its layers without one rotate half of each head
        pattern = [layer != 1 for layer in range(net.n_layer)]
        net.keys |= {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": pattern}
    for layer, block in enumerate(net.blocks()):
        if is_glm:
            net.tensors[f"{block}.post_attention_norm.weight"] = net.tensors.pop(f"{block}.ffn_norm.weight")
        else:
            net.matrix(f"{block}.attn_gate", HEADS, WIDTH)
        if is_glm and layer:
            net.matrix(f"{block}.ffn_gate_inp", 4, WIDTH, gain=2.0)
            net.floats(f"{block}.exp_probs_b.bias", 4)
            for part, shape in (("gate", (32, WIDTH)), ("up", (32, WIDTH)), ("down", (WIDTH, 32))):
                del net.tensors[f"{block}.ffn_{part}.weight"]
                net.matrix(f"{block}.ffn_{part}_exps", 4, *shape)
                net.matrix(f"{block}.ffn_{part}_shexp", *shape)
        if layer >= 2:
            net.matrix(f"{block}.nextn.eh_proj", WIDTH, 2 * WIDTH)
            for name, mean in (("enorm", 1.0), ("hnorm", 1.0), ("shared_head_norm", 4.0)):
                net.floats(f"{block}.nextn.{name}.weight", WIDTH, mean=mean, spread=0.3 * mean)
    return net.keys, net.tensors


def qwen35_with_mtp(architecture="qwen35", net=None):
    """Two layers, and an MTP layer, which is of the kind that attends."""
    net = net or new_net(4)
    BUILDERS[architecture](net)
    for name in [name for name in net.tensors if name.startswith("blk.2.")]:
        del net.tensors[name]
    net.matrix("blk.3.nextn.eh_proj", WIDTH, 2 * WIDTH)
    for name, mean in (("enorm", 1.0), ("hnorm", 1.0), ("shared_head_norm", 4.0)):
        net.floats(f"blk.3.nextn.{name}.weight", WIDTH, mean=mean, spread=0.3 * mean)
    tensors = {name.replace("blk.3.", "blk.2."): values for name, values in net.tensors.items()}
    return net.keys | {"block_count": 3, "nextn_predict_layers": 1}, tensors


def without_trunk(tensors):
    return {name: values for name, values in tensors.items() if not name.startswith(("blk.0.", "blk.1."))}


def assistant(pad=0):
    """The keys and tensors of an assistant for tiny("gemma4", window=WINDOW, **SMALL)."""
    width = 32
    net = new_net(4, width, pad=pad)
    BUILDERS["gemma4"](net)  # its last two layers have no keys or values, as an assistant's have none
    tensors = {
        name: net.tensors[f"{name}"]
        for name in ("token_embd.weight", "output_norm.weight", "rope_freqs.weight")
    }
    for new, old in enumerate((4, 5)):
        for name, values in net.tensors.items():
            part = name.removeprefix(f"blk.{old}.")
            if part != name and not part.startswith(("inp_gate", "proj", "post_norm")):
                tensors[f"blk.{new}.{part}"] = values
    tensors["nextn.pre_projection.weight"] = net.normal("pre", width, 2 * WIDTH) / 32
    tensors["nextn.post_projection.weight"] = net.normal("post", WIDTH, width) / width**0.5
    keys = net.keys | {
        "block_count": 2,
        "nextn_predict_layers": 2,
        "embedding_length_out": WIDTH,
        "attention.sliding_window_pattern": [True, False],
        "final_logit_softcapping": None,
    }
    return keys, tensors
