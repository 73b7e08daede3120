"""Trains a small Qwen3.5 and its MTP layer, from transformers' own layers, and writes them as one GGUF.

python benchmarks/train_heads/qwen35.py OUTPUT.gguf

Its language repeats a phrase of random letters, so a head must attend to the right past to guess anything.
"""

import sys
from pathlib import Path

import torch
from torch import nn
from transformers import Qwen3_5TextConfig, Qwen3_5TextModel

sys.path[:0] = [str(Path(__file__).parents[2] / folder) for folder in ("tests", "tests/heads")]
import nextn_models as models  # noqa: E402
from tiny_vocab import FIRST_BYTE, N_VOCAB  # noqa: E402

STEPS, BATCH, LENGTH, DEPTH = 900, 16, 40, 2
NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
}


def trunk(layer_types):
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [4, 2, 2],
    }
    return Qwen3_5TextModel(
        Qwen3_5TextConfig(
            vocab_size=N_VOCAB, hidden_size=64, intermediate_size=128, num_hidden_layers=len(layer_types),
            layer_types=layer_types, num_attention_heads=4, num_key_value_heads=2, head_dim=32,
            linear_key_head_dim=32, linear_value_head_dim=32, linear_num_key_heads=2, use_cache=False,
            linear_num_value_heads=2, rms_norm_eps=1e-5, rope_parameters=rope, initializer_range=0.08,
        )
    )  # fmt: skip


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = trunk(["linear_attention", "full_attention"]), trunk(["full_attention"])
        self.enorm, self.hnorm = nn.RMSNorm(64, 1e-5), nn.RMSNorm(64, 1e-5)
        self.eh_proj, self.output = nn.Linear(128, 64, bias=False), nn.Linear(64, N_VOCAB, bias=False)

    def step(self, states, tokens, fault=None):
        joined = self.eh_proj(torch.cat([self.enorm(self.body.embed_tokens(tokens)), self.hnorm(states)], -1))
        if fault == "no history":
            return self.head(inputs_embeds=joined.reshape(-1, 1, 64)).last_hidden_state.view_as(joined)
        return self.head(inputs_embeds=joined).last_hidden_state

    def forward(self, tokens, fault=None):
        """For each depth, from the trunk's at 0, the logits for the tokens from depth + 1 on."""
        states = [self.body(tokens[:, :-1]).last_hidden_state]
        for depth in range(1, DEPTH + 1):
            given = states[-1].roll(int(fault == "early state"), 1)[:, :-1]
            read = tokens.roll(int(fault == "early token"), 1)[:, depth:-1]
            states.append(self.step(given, read, fault))
        return [self.output(each) for each in states]


def phrases(count):
    letters = torch.rand(count, 26).argsort(1) + FIRST_BYTE + ord("a")
    return letters.gather(1, torch.arange(LENGTH) % torch.randint(4, 11, (count, 1)))


def tensors_of(model):
    """With a GGUF's names. transformers keeps a norm's gain less one, and the logarithm of a decay."""
    found = {"token_embd": model.body.embed_tokens.weight, "output": model.output.weight}
    found |= {
        "output_norm": model.body.norm.weight + 1,
        "blk.2.nextn.shared_head_norm": model.head.norm.weight + 1,
    }
    found |= {f"blk.2.nextn.{name}": getattr(model, name).weight for name in ("enorm", "hnorm", "eh_proj")}
    for number, layer in enumerate([*model.body.layers, *model.head.layers]):
        for old, new in NAMES.items():
            if (weight := layer.state_dict().get(f"{old}.weight")) is not None:
                found[f"blk.{number}.{new}"] = weight.squeeze() + ("norm" in new and new != "ssm_norm")
    found = {f"{name}.weight": values for name, values in found.items()}
    recurrent = model.body.layers[0].linear_attn
    found |= {"blk.0.ssm_a": -recurrent.A_log.exp(), "blk.0.ssm_dt.bias": recurrent.dt_bias}
    return {name: values.detach().numpy() for name, values in found.items()}


def main(path):
    torch.manual_seed(0)
    model = Model()
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=STEPS)
    for _ in range(STEPS):
        tokens = phrases(BATCH)
        losses = [
            nn.functional.cross_entropy(each.mT, tokens[:, n + 1 :]) for n, each in enumerate(model(tokens))
        ]
        optimiser.zero_grad()
        sum(losses).backward()
        optimiser.step()
        schedule.step()
    tokens = phrases(200)
    for fault in (None, "early state", "early token", "no history"):
        right = (model(tokens, fault)[1].argmax(-1) == tokens[:, 2:])[:, 12:]
        print(f"{fault or 'rightly wired'}: {right.float().mean():.0%} of first guesses are right")
    keys = models.qwen35_with_mtp()[0] | {"ssm.inner_size": 64, "ssm.time_step_rank": 2}
    models.write_gguf(path, "qwen35", keys, tensors_of(model))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
