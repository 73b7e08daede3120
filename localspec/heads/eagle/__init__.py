"""EAGLE (arXiv 2401.15077) and EAGLE-2, which has the same weights: the method and its checkpoint.

`fc` reads a token's embedding and then a state. Llama layers follow under `layers.N`, the first without an
input norm. Names may start with `model.`, and the config may be nested under `model`. Biases, grouped
queries, Qwen3's norms of queries and keys, and linear, Llama 3 and YaRN rope carry over. Missing embeddings
and output matrices are copied from the target, but not its output bias, scale or soft cap.

Refused: a final norm, norms before `fc`, an activation other than SiLU, dynamic or partial rope, and experts.
"""

from pathlib import Path

from localspec.engine import HEAD_FORMAT
from localspec.heads.conversion import Conversion
from localspec.heads.eagle.drafter import open_head
from localspec.heads.method import Evidence, Method, Signs
from localspec.heads.published import HeadCheckpoint

_FUSIONS = {"fc.weight", "model.fc.weight", "fusion_fc.weight"}


def _evidence(signs: Signs) -> Evidence:
    found = "eagle" in signs.kind + signs.classes or _FUSIONS.intersection(signs.tensors)
    return Evidence.FAMILY if found else Evidence.NONE


def convert(checkpoint: HeadCheckpoint, target: Path, out: Path) -> None:
    keys = {key.removeprefix("model."): key for key in checkpoint.shapes}
    work = Conversion(checkpoint, target, keys, coarse_outputs=True)
    nested = checkpoint.config.get("model")  # vLLM wraps the decoder's config
    config = {**checkpoint.config, **(nested if isinstance(nested, dict) else {})}
    width, joined = work.matrix_shape("fc.weight")
    work.require_width(width)
    if joined == 3 * width:
        raise work.refusal("it reads three hidden states, so its method is eagle3, not eagle")
    work.require_vocabulary(work.setting(config, "vocab_size", work.n_vocab, most=2**31))
    if config.get("hidden_act", "silu") != "silu":
        raise work.refusal("its activation function is not silu")

    layers = work.numbered(r"layers\.#\..*", "layers")
    if layers and (stated := work.setting(config, "num_hidden_layers", layers)) != layers:
        raise work.refusal(f"config.json names {stated} layers, but it has {layers}")
    heads = work.setting(config, "num_attention_heads")
    size, rest = divmod(work.matrix_shape("layers.0.self_attn.q_proj.weight")[0], heads)
    kv_heads = work.setting(config, "num_key_value_heads", heads)
    if rest or size % 2 or size > 1024 or heads % kv_heads:
        raise work.refusal("the numbers of attention heads in config.json do not fit its tensors")
    inner = work.matrix_shape("layers.0.mlp.gate_proj.weight")[0]

    work.layer("fc", "fc", width, 2 * width)
    for layer in range(layers):
        old, new = f"layers.{layer}", f"blk.{layer}"
        if layer:
            work.layer(f"{old}.input_layernorm", f"{new}.attn_norm", width)
        for part, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
            work.layer(f"{old}.self_attn.{part}_proj", f"{new}.attn_{part}", count * size, width)
            if part != "v" and f"{old}.self_attn.{part}_norm.weight" in work.shapes:
                work.layer(f"{old}.self_attn.{part}_norm", f"{new}.attn_{part}_norm", size)
        work.layer(f"{old}.self_attn.o_proj", f"{new}.attn_output", width, heads * size)
        work.layer(f"{old}.post_attention_layernorm", f"{new}.ffn_norm", width)
        for part, shape in (("gate", (inner, width)), ("up", (inner, width)), ("down", (width, inner))):
            work.layer(f"{old}.mlp.{part}_proj", f"{new}.ffn_{part}", *shape)
    work.ignore(r"layers\.0\.input_layernorm\.weight|.*\.inv_freq")  # the first layer has no input norm

    table, output = (key if key in work.shapes else None for key in ("embed_tokens.weight", "lm_head.weight"))
    work.embeddings(table, "token_embd", width)
    work.output(output, "output", width, scale=work.factor(config, "logit_scale", 1.0))
    metadata = {
        "block_count": layers,
        "feed_forward_length": inner,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": size,
        "attention.layer_norm_rms_epsilon": work.factor(config, "rms_norm_eps", 1e-6),
        **work.rope(config, size),
    }
    work.write(out, "eagle", metadata)


METHOD = Method(_evidence, open_head, convert, HEAD_FORMAT)
