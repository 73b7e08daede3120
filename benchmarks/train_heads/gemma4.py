"""Loads a small Gemma 4 and its assistant into transformers, and prints what its own generation drafts.

python benchmarks/train_heads/gemma4.py MODEL.gguf HEAD.gguf DEPTH TOKENS < prompts as JSON lists of tokens
"""

import json
import sys

import gguf
import torch
from transformers import (
    Gemma4AssistantConfig,
    Gemma4AssistantForCausalLM,
    Gemma4ForCausalLM,
    Gemma4TextConfig,
)

NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "blk": "layers",
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}


def text_config(width, layers, **more):
    sliding = {"rope_type": "default", "rope_theta": 1e4}
    full = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e4}
    return Gemma4TextConfig(
        vocab_size=384, hidden_size=width, intermediate_size=128, num_hidden_layers=layers, head_dim=32,
        global_head_dim=64, num_attention_heads=4, num_key_value_heads=2, num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"] * (layers // 2), sliding_window=WINDOW,
        rope_parameters={"sliding_attention": sliding, "full_attention": full},
        rms_norm_eps=1e-5, eos_token_id=None, **more,
    )  # fmt: skip


def loaded(model, path):
    weights = {}
    for tensor in gguf.GGUFReader(path).tensors:
        name = "model." + ".".join(NAMES.get(part, part) for part in tensor.name.split("."))
        name = name.replace("model.nextn.", "").replace("layer_output_scale.weight", "layer_scalar")
        weights[name] = torch.tensor(tensor.data)
    del weights["model.rope_freqs.weight"]
    model.load_state_dict(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]})
    return model.eval()


def main(target_path, head_path, depth, count):
    per_layer = {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 384}
    target = loaded(
        Gemma4ForCausalLM(text_config(64, 4, final_logit_softcapping=30.0, **per_layer)), target_path
    )
    config = Gemma4AssistantConfig(
        text_config=text_config(32, 2, **dict.fromkeys(per_layer, 0)), backbone_hidden_size=64
    )
    head, drafted = loaded(Gemma4AssistantForCausalLM(config), head_path), []
    head.generation_config.update(num_assistant_tokens=int(depth), num_assistant_tokens_schedule="constant")
    head.register_forward_hook(lambda _, __, output: drafted.append(int(output.logits.argmax())))
    for prompt in json.load(sys.stdin):
        drafted.clear()
        tokens = target.generate(torch.tensor([prompt]), assistant_model=head, max_new_tokens=int(count))
        print(json.dumps([tokens[0, len(prompt) :].tolist(), drafted]))


if __name__ == "__main__":
    WINDOW = gguf.GGUFReader(sys.argv[1]).fields["gemma4.attention.sliding_window"].contents()
    main(*sys.argv[1:])
