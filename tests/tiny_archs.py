"""The metadata and random tensors that llama.cpp needs for each architecture.

Shapes are numpy's, (outputs, inputs). Matrices keep activations near unit size, times a gain.
"""

import zlib
from dataclasses import dataclass, field

import numpy as np
from tiny_vocab import CONTROL

_LOGIT_SPREAD = 4.0  # some positions are confident and some are close calls
_QK_GAIN = 1.3  # attention prefers a few positions without ignoring the others
_EXPERTS, _EXPERTS_USED = 4, 2


@dataclass
class Net:
    """A model under construction. Each tensor depends only on the seed, the noise, its name and shape."""

    seed: int
    noise: float
    n_vocab: int
    n_layer: int
    n_embd: int
    n_head: int
    n_head_kv: int
    head_size: int
    n_ff: int
    context: int
    window: int | None
    keys: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)
    matrices: set = field(default_factory=set)  # the tensors that may be quantised

    def normal(self, name, *shape):
        def draw(stream):
            rng = np.random.default_rng([self.seed, zlib.crc32(name.encode()), stream])
            return rng.standard_normal(shape, np.float32)

        return (draw(0) + self.noise * draw(1)) / (1 + self.noise**2) ** 0.5 if self.noise else draw(0)

    def floats(self, name, *shape, mean=0.0, spread=0.1):
        self.tensors[name] = mean + spread * self.normal(name, *shape)

    def norm(self, name, size=None, mean=1.0):
        self.floats(f"{name}.weight", size or self.n_embd, mean=mean, spread=0.1 * mean)

    def matrix(self, name, *shape, gain=1.0, bias=False):
        self.floats(f"{name}.weight", *shape, spread=gain / shape[-1] ** 0.5)
        self.matrices.add(f"{name}.weight")
        if bias:
            self.floats(f"{name}.bias", *shape[:-1])

    def blocks(self):
        return [f"blk.{i}" for i in range(self.n_layer)]


def _ends(net, *, scaled=False, tied=False, norm="output_norm"):
    """Embedding and head. Control tokens score zero, far below the best of the other tokens."""
    net.matrix("token_embd", net.n_vocab, net.n_embd, gain=1.0 if scaled else net.n_embd**0.5)
    net.norm(norm, mean=_LOGIT_SPREAD)
    if tied:  # without mixed signs, a tied head would predict its own input for ever
        net.tensors[f"{norm}.weight"][::2] *= -1
    else:
        net.matrix("output", net.n_vocab, net.n_embd)
    net.tensors["token_embd.weight" if tied else "output.weight"][: len(CONTROL)] = 0


def _attention(net, block, *, size=None, bias=False, qk_norm=0.0, own_cache=True, fused=False):
    size = size or net.head_size
    queries, keys = net.n_head * size, net.n_head_kv * size
    net.norm(f"{block}.attn_norm")
    if fused:
        net.matrix(f"{block}.attn_qkv", queries + 2 * keys, net.n_embd, gain=_QK_GAIN)
    else:
        net.matrix(f"{block}.attn_q", queries, net.n_embd, gain=_QK_GAIN, bias=bias)
    if own_cache and not fused:
        net.matrix(f"{block}.attn_k", keys, net.n_embd, gain=_QK_GAIN, bias=bias)
        net.matrix(f"{block}.attn_v", keys, net.n_embd, bias=bias)
    if qk_norm:
        for part in "qk" if own_cache else "q":
            net.norm(f"{block}.attn_{part}_norm", size, qk_norm)
    net.matrix(f"{block}.attn_output", net.n_embd, queries, gain=1.5)


def _feed_forward(net, block):
    net.norm(f"{block}.ffn_norm")
    net.matrix(f"{block}.ffn_gate", net.n_ff, net.n_embd)
    net.matrix(f"{block}.ffn_up", net.n_ff, net.n_embd)
    net.matrix(f"{block}.ffn_down", net.n_embd, net.n_ff)


def _experts(net, block, *, bias=False):
    width = net.n_ff // _EXPERTS_USED
    net.keys |= {
        "expert_count": _EXPERTS,
        "expert_used_count": _EXPERTS_USED,
        "expert_feed_forward_length": width,
    }
    net.floats(f"{block}.ffn_gate_inp.weight", _EXPERTS, net.n_embd, spread=2 / net.n_embd**0.5)
    if bias:
        net.floats(f"{block}.ffn_gate_inp.bias", _EXPERTS)
    net.matrix(f"{block}.ffn_gate_exps", _EXPERTS, width, net.n_embd, bias=bias)
    net.matrix(f"{block}.ffn_up_exps", _EXPERTS, width, net.n_embd, bias=bias)
    net.matrix(f"{block}.ffn_down_exps", _EXPERTS, net.n_embd, width, bias=bias)


def _dense(net, **attention):
    _ends(net)
    for block in net.blocks():
        _attention(net, block, **attention)
        _feed_forward(net, block)


def _qwen3moe(net):
    _ends(net)
    for block in net.blocks():
        _attention(net, block, qk_norm=_QK_GAIN)
        net.norm(f"{block}.ffn_norm")
        _experts(net, block)


def _granitemoe(net):
    net.keys |= {"logit_scale": 0.5, "residual_scale": 1.25, "embedding_scale": 0.5, "attention.scale": 0.125}
    _ends(net)
    for block in net.blocks():
        _attention(net, block)
        net.norm(f"{block}.ffn_norm")
        _experts(net, block)
    net.keys["feed_forward_length"] = net.keys.pop("expert_feed_forward_length")


def _phi3(net):
    _ends(net)
    for block in net.blocks():
        _attention(net, block, fused=True)
        net.norm(f"{block}.ffn_norm")
        net.matrix(f"{block}.ffn_up", 2 * net.n_ff, net.n_embd)
        net.matrix(f"{block}.ffn_down", net.n_embd, net.n_ff)


def _gpt_oss(net):
    scaling = {"type": "yarn", "factor": 32.0, "original_context_length": 64}
    net.keys |= {f"rope.scaling.{key}": value for key, value in scaling.items()}
    _alternate_windows(net)
    _ends(net)
    for block in net.blocks():
        _attention(net, block, bias=True)
        net.floats(f"{block}.attn_output.bias", net.n_embd)
        net.floats(f"{block}.attn_sinks.weight", net.n_head, mean=2.0, spread=1.0)
        net.norm(f"{block}.post_attention_norm")
        _experts(net, block, bias=True)


def _alternate_windows(net):
    """Even layers see a window, of 32 tokens unless one was asked for; odd layers see everything."""
    net.keys["attention.sliding_window"] = net.window or 32
    net.keys["attention.sliding_window_pattern"] = [i % 2 == 0 for i in range(net.n_layer)]


def _gemma_block(net, block, **attention):
    _attention(net, block, **attention)
    _feed_forward(net, block)
    net.norm(f"{block}.post_attention_norm", mean=0.5)
    net.norm(f"{block}.post_ffw_norm", mean=0.7)


def _gemma2(net):
    _alternate_windows(net)
    net.keys |= {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 30.0}
    _ends(net, scaled=True, tied=True)
    for block in net.blocks():
        _gemma_block(net, block)


def _gemma3(net):
    _alternate_windows(net)
    _ends(net, scaled=True, tied=True)
    for block in net.blocks():
        _gemma_block(net, block, qk_norm=_QK_GAIN)


def _gemma4(net):
    """Adds two layers that reuse the caches of the last two. Full-attention heads are twice as wide."""
    if net.n_layer % 2:
        raise ValueError("gemma4 needs an even n_layer")
    cached, per_layer, wide = net.n_layer, 64, 2 * net.head_size
    net.n_layer += 2
    _alternate_windows(net)
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        net.keys |= {key: wide, f"{key}_swa": net.head_size}
    net.keys |= {
        "attention.shared_kv_layers": 2,
        "embedding_length_per_layer_input": per_layer,
        "final_logit_softcapping": 30.0,
    }
    _ends(net, scaled=True, tied=True)
    net.matrix("per_layer_token_embd", net.n_vocab, per_layer * net.n_layer, gain=2.0)
    net.matrix("per_layer_model_proj", per_layer * net.n_layer, net.n_embd)
    net.norm("per_layer_proj_norm", per_layer)
    net.tensors["rope_freqs.weight"] = np.where(np.arange(wide // 2) < wide // 8, 1.0, 1e30)
    for i, block in enumerate(net.blocks()):
        size = wide if i % 2 else net.head_size
        # This architecture does not divide attention scores by the root of the head size.
        _gemma_block(net, block, size=size, qk_norm=_QK_GAIN / size**0.25, own_cache=i < cached)
        net.matrix(f"{block}.inp_gate", per_layer, net.n_embd)
        net.matrix(f"{block}.proj", net.n_embd, per_layer)
        net.norm(f"{block}.post_norm", mean=0.7)
        net.floats(f"{block}.layer_output_scale.weight", 1, mean=0.9, spread=0.05)


def _mamba(net):
    inner, state, rank, kernel = 2 * net.n_embd, 16, 32, 4
    net.keys |= {
        "attention.head_count": 0,
        "attention.head_count_kv": 0,
        "ssm.conv_kernel": kernel,
        "ssm.inner_size": inner,
        "ssm.state_size": state,
        "ssm.time_step_rank": rank,
    }
    _ends(net)
    for block in net.blocks():
        net.norm(f"{block}.attn_norm")
        net.matrix(f"{block}.ssm_in", 2 * inner, net.n_embd)
        net.floats(f"{block}.ssm_conv1d.weight", inner, kernel, spread=0.5)
        net.floats(f"{block}.ssm_conv1d.bias", inner)
        net.matrix(f"{block}.ssm_x", rank + 2 * state, inner)
        net.matrix(f"{block}.ssm_dt", inner, rank, bias=True)
        net.floats(f"{block}.ssm_a", inner, state, mean=-0.3, spread=0.03)
        net.floats(f"{block}.ssm_d", inner, mean=1.0)
        net.matrix(f"{block}.ssm_out", net.n_embd, inner, gain=2.0)


def _qwen35(net, state=32, experts=False):
    """A hybrid: even layers are gated delta nets, odd layers attend through a gate."""
    key_heads, value_heads, kernel = 2, 4, 4
    values = state * value_heads
    mixed, rotated = 2 * state * key_heads + values, net.head_size // 2
    net.keys |= {
        "full_attention_interval": 2,
        "rope.dimension_count": rotated,
        "rope.dimension_sections": [rotated // 4, rotated // 8, rotated // 8, 0],
        "ssm.conv_kernel": kernel,
        "ssm.group_count": key_heads,
        "ssm.inner_size": values,
        "ssm.state_size": state,
        "ssm.time_step_rank": value_heads,
    }
    _ends(net)
    for i, block in enumerate(net.blocks()):
        if i % 2:
            _attention(net, block, qk_norm=_QK_GAIN)
            net.matrix(f"{block}.attn_q", 2 * net.n_head * net.head_size, net.n_embd, gain=_QK_GAIN)
        else:
            net.norm(f"{block}.attn_norm")
            net.matrix(f"{block}.attn_qkv", mixed, net.n_embd)
            net.matrix(f"{block}.attn_gate", values, net.n_embd)
            net.floats(f"{block}.ssm_conv1d.weight", mixed, kernel, spread=0.5)
            net.floats(f"{block}.ssm_dt.bias", value_heads)
            net.floats(f"{block}.ssm_a", value_heads, mean=-0.1, spread=0.01)
            net.matrix(f"{block}.ssm_beta", value_heads, net.n_embd)
            net.matrix(f"{block}.ssm_alpha", value_heads, net.n_embd)
            net.norm(f"{block}.ssm_norm", state)
            net.matrix(f"{block}.ssm_out", net.n_embd, values, gain=2.0)
        _feed_forward(net, block)
        net.tensors[f"{block}.post_attention_norm.weight"] = net.tensors.pop(f"{block}.ffn_norm.weight")
        if experts:  # the dense layer becomes the shared expert
            _experts(net, block)
            net.keys["expert_shared_feed_forward_length"] = net.n_ff
            net.floats(f"{block}.ffn_gate_inp_shexp.weight", net.n_embd)
            for name in (f"{block}.ffn_{part}" for part in ("gate", "up", "down")):
                net.tensors[f"{name}_shexp.weight"] = net.tensors.pop(f"{name}.weight")
                net.matrices.add(f"{name}_shexp.weight")


def _nemotron_h(net):
    """A hybrid whose layers have one job each: twice `n_layer`, of Mamba-2 or attention, then an MLP."""
    inner, state, heads, groups, kernel = 2 * net.n_embd, 32, 8, 2, 4
    mixed = inner + 2 * groups * state
    net.n_layer *= 2
    net.keys |= {
        "attention.head_count_kv": [net.n_head_kv * (i % 4 == 2) for i in range(net.n_layer)],
        "attention.layer_norm_epsilon": 1e-5,
        "feed_forward_length": [net.n_ff * (i % 2) for i in range(net.n_layer)],
        "ssm.conv_kernel": kernel,
        "ssm.group_count": groups,
        "ssm.inner_size": inner,
        "ssm.state_size": state,
        "ssm.time_step_rank": heads,
    }
    _ends(net)
    for i, block in enumerate(net.blocks()):
        net.norm(f"{block}.attn_norm")
        if i % 2:
            net.matrix(f"{block}.ffn_up", net.n_ff, net.n_embd)
            net.matrix(f"{block}.ffn_down", net.n_embd, net.n_ff)
        elif i % 4:
            _attention(net, block)
        else:
            net.matrix(f"{block}.ssm_in", inner + mixed + heads, net.n_embd)
            net.floats(f"{block}.ssm_conv1d.weight", mixed, kernel, spread=0.5)
            net.floats(f"{block}.ssm_conv1d.bias", mixed)
            net.floats(f"{block}.ssm_dt.bias", heads)
            net.floats(f"{block}.ssm_a", heads, 1, mean=-0.1, spread=0.01)
            net.floats(f"{block}.ssm_d", heads, 1, mean=1.0)
            net.floats(f"{block}.ssm_norm.weight", groups, inner // groups, mean=1.0)
            net.matrix(f"{block}.ssm_out", net.n_embd, inner, gain=1.5)


def _lfm2(net):
    """A hybrid: even layers are short convolutions with a recurrent state, odd layers attend."""
    net.keys["shortconv.l_cache"] = 3
    if net.window:
        net.keys["attention.sliding_window"] = net.window
    net.keys["attention.head_count_kv"] = [net.n_head_kv * (i % 2) for i in range(net.n_layer)]
    _ends(net, norm="token_embd_norm")
    for i, block in enumerate(net.blocks()):
        if i % 2:
            _attention(net, block, qk_norm=_QK_GAIN)
        else:
            net.norm(f"{block}.attn_norm")
            net.floats(f"{block}.shortconv.conv.weight", net.n_embd, 3, spread=0.5)
            net.matrix(f"{block}.shortconv.in_proj", 3 * net.n_embd, net.n_embd)
            net.matrix(f"{block}.shortconv.out_proj", net.n_embd, net.n_embd)
        _feed_forward(net, block)


def _bert(net):
    net.keys |= {"attention.layer_norm_epsilon": 1e-5, "attention.causal": False}
    net.matrix("token_embd", net.n_vocab, net.n_embd)
    net.floats("token_types.weight", 2, net.n_embd)
    net.floats("position_embd.weight", net.context, net.n_embd)
    norms = ["token_embd_norm"]
    for block in net.blocks():
        _attention(net, block, bias=True)
        del net.tensors[f"{block}.attn_norm.weight"]
        net.matrix(f"{block}.ffn_up", net.n_ff, net.n_embd, bias=True)
        net.matrix(f"{block}.ffn_down", net.n_embd, net.n_ff, bias=True)
        norms += [f"{block}.attn_output_norm", f"{block}.layer_output_norm"]
    for name in norms:
        net.norm(name)
        net.floats(f"{name}.bias", net.n_embd)


TRANSFORMERS = {
    "llama": _dense,
    "qwen2": lambda net: _dense(net, bias=True),
    "qwen3": lambda net: _dense(net, qk_norm=_QK_GAIN),
    "qwen3moe": _qwen3moe,
    "granitemoe": _granitemoe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "phi3": _phi3,
    "gpt-oss": _gpt_oss,
}
WINDOWED = ("gemma2", "gemma3", "gemma4", "gpt-oss")
HYBRIDS = {
    "qwen35": _qwen35,
    "qwen35moe": lambda net: _qwen35(net, 72, experts=True),
    "lfm2": _lfm2,
    "nemotron_h": _nemotron_h,
}
BUILDERS = TRANSFORMERS | HYBRIDS | {"mamba": _mamba, "bert": _bert, "dream": _dense}
