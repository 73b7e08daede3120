"""Writes tiny checkpoints, with random weights, in the Hugging Face layout."""

import json
import re
import string
import struct
import unicodedata
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np

N_VOCAB = 448
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
_CORPUS = (
    "the quick brown fox jumps over the lazy dog, and it's 12345 or 2024 there; hello   world's café " * 2
)
_SPECIALS = ["<unk>", "<s>", "</s>"]
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


def write_checkpoint(
    folder, kind="llama", *, dtype="F32", shards=1, tokenizer="smollm", edit=None, **changes
):
    """`changes` go into config.json. `edit` may change the dictionary of weights before it is written."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": kind, "vocab_size": N_VOCAB, "bos_token_id": 1, "eos_token_id": 2}
    if kind == "gpt2":
        config |= {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 256} | changes
    else:
        config |= {
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "num_hidden_layers": 2,
            "max_position_embeddings": 256,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500.0,
            "tie_word_embeddings": False,
            **({"head_dim": 32} if kind == "qwen3" else {}),
            **changes,
        }
    (folder / "config.json").write_text(json.dumps(config))

    weights = _random_weights((_gpt2_shapes if kind == "gpt2" else _llama_shapes)(config))
    if edit:
        edit(weights)
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    place = {
        name: files[at % shards] if shards > 1 else "model.safetensors" for at, name in enumerate(weights)
    }
    for file in set(place.values()):
        _write_safetensors(folder / file, {k: v for k, v in weights.items() if place[k] == file}, dtype)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": place}))

    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer(tokenizer)))
    return folder


def write_embedder(folder, pooling="mean_tokens", *, lowercase=True, **changes):
    """A BERT as sentence-transformers saves it: 64 wide, for texts of up to 128 tokens."""
    folder.mkdir(parents=True, exist_ok=True)
    letters = [*string.ascii_letters, *string.digits, "é", *unicodedata.normalize("NFD", "한")]
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    pieces = [*specials, *letters, *(f"##{letter}" for letter in letters), *string.punctuation, "歪", "##ing"]
    vocab = {text: index for index, text in enumerate(dict.fromkeys([*pieces, *re.findall(r"\w+", _CORPUS)]))}
    config = {"model_type": "bert", "vocab_size": len(vocab), "hidden_size": 64, "intermediate_size": 96}
    config |= {"num_attention_heads": 2, "num_hidden_layers": 2, "max_position_embeddings": 128}
    config |= {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "type_vocab_size": 2, **changes}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None}
    model = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": vocab[text], "content": text, "special": True, **flags} for text in specials],
        "normalizer": {"type": "BertNormalizer", "lowercase": lowercase, **cleaning},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {"type": "WordPiece", **model, "vocab": vocab},
    }
    for name, value in (("config", config), ("tokenizer", tokenizer), ("tokenizer_config", {})):
        (folder / f"{name}.json").write_text(json.dumps(value))
    _write_safetensors(folder / "model.safetensors", _random_weights(_bert_shapes(config)), "F32")
    return add_pooling(folder, pooling)


def write_reranker(folder):
    write_embedder(folder, architectures=["BertForSequenceClassification"], id2label={"0": "LABEL_0"})
    (folder / "modules.json").unlink()
    return folder


def add_pooling(folder, pooling, modules=("Transformer", "Pooling", "Normalize")):
    """Make a checkpoint one of sentence-transformers."""
    listed = [{"type": f"sentence_transformers.models.{module}"} for module in modules]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    modes = {"pooling_mode_max_tokens": False, f"pooling_mode_{pooling}": True, "include_prompt": True}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(modes))
    return folder


def replace_with_sentencepiece_model(folder: Path) -> None:
    """Swap the "sentencepiece" tokenizer.json for the equivalent tokenizer.model."""

    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    data = b""
    for text, index in json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"].items():
        kind = 2 if index == 0 else 3 if index < 3 else 6 if index < 259 else 1
        data += field(1, field(1, text.encode()) + b"\x15" + struct.pack("<f", -index) + bytes([0x18, kind]))
    (folder / "tokenizer.model").write_bytes(data + field(2, b"\x18\x02") + field(3, b"\x18\x01"))
    (folder / "tokenizer.json").unlink()


def _random_weights(shapes):
    random, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        values = random.standard_normal(shape, np.float32)
        is_gain = len(shape) == 1 and name.endswith("weight")
        weights[name] = (
            1 + 0.2 * values if is_gain else values * (0.3 if len(shape) == 1 else shape[-1] ** -0.5)
        )
    return weights


def _bert_shapes(config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    tables = {"word": config["vocab_size"], "position": config["max_position_embeddings"], "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (rows, width) for name, rows in tables.items()}
    square = ("self.query", "self.key", "self.value", "output.dense")
    parts = {f"attention.{name}": (width, width) for name in square}
    parts |= {"intermediate.dense": (inner, width), "output.dense": (width, inner)}
    parts |= {"attention.output.LayerNorm": (width,), "output.LayerNorm": (width,)}
    numbers = range(config["num_hidden_layers"])
    layers = {f"encoder.layer.{n}.{name}": shape for n in numbers for name, shape in parts.items()}
    for name, shape in {**layers, "embeddings.LayerNorm": (width,), "pooler.dense": (width, width)}.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    if "id2label" in config:
        shapes = {f"bert.{name}": shape for name, shape in shapes.items()}
        shapes |= {"classifier.weight": (1, width), "classifier.bias": (1,)}
    return shapes


def _llama_shapes(config):
    kind, width, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    q, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    linear = {"self_attn.q": (q, width), "self_attn.k": (kv, width), "self_attn.v": (kv, width)}
    linear |= {"self_attn.o": (width, q), "mlp.gate": (inner, width), "mlp.up": (inner, width)}
    linear |= {"mlp.down": (width, inner)}
    for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"])):
        if experts := config.get("num_local_experts"):
            linear = {name: shape for name, shape in linear.items() if "mlp" not in name}
            moe = {"input_linear": (experts, 2 * inner, width), "output_linear": (experts, width, inner)}
            moe["router.layer"] = experts, width
            shapes |= {f"{layer}.block_sparse_moe.{name}.weight": shape for name, shape in moe.items()}
        for name, shape in linear.items():
            shapes[f"{layer}.{name}_proj.weight"] = shape
            wanted = config.get("mlp_bias" if "mlp" in name else "attention_bias")
            if wanted or (kind == "qwen2" and name[-2:] in (".q", ".k", ".v")):
                shapes[f"{layer}.{name}_proj.bias"] = shape[:1]
        shapes |= {f"{layer}.{name}_layernorm.weight": (width,) for name in ("input", "post_attention")}
        if kind == "qwen3":
            shapes |= {f"{layer}.self_attn.{name}_norm.weight": (head,) for name in "qk"}
    return shapes


def _gpt2_shapes(config):
    width = config["n_embd"]
    shapes = {"wte.weight": (config["vocab_size"], width), "wpe.weight": (config["n_positions"], width)}
    parts = {"ln_1": (width,), "attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width)}
    parts |= {"ln_2": (width,), "mlp.c_fc": (width, 4 * width), "mlp.c_proj": (4 * width, width)}
    layers = {f"h.{n}.{name}": shape for n in range(config["n_layer"]) for name, shape in parts.items()}
    for name, shape in {**layers, "ln_f": (width,)}.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return shapes | {"h.0.attn.bias": (4, 4)}  # the causal mask, which real checkpoints also store


def _write_safetensors(path, weights, dtype):
    table, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in weights.items():
        values = values.astype("<f2" if dtype == "F16" else "<f4")
        raw = (values.view("<u2")[..., 1::2] if dtype == "BF16" else values).tobytes()
        table[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(data), len(data + raw)]}
        data += raw
    header = json.dumps(table).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)


@cache
def _tokenizer(style):
    """A tokenizer.json in the style of gpt2, smollm, qwen2, llama3 or sentencepiece."""

    def byte_level(regex):
        return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": regex}

    def split(digits):
        return {
            "type": "Split",
            "pattern": {"Regex": _SPLIT % digits},
            "behavior": "Isolated",
            "invert": False,
        }

    document = {"version": "1.0", "normalizer": None, "pre_tokenizer": None, "post_processor": None}
    if style == "sentencepiece":
        words = [list("▁" + word) for word in _CORPUS.split()]
        alphabet = [f"<0x{byte:02X}>" for byte in range(256)] + sorted({c for word in words for c in word})
        steps = [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]
        document["normalizer"] = {"type": "Sequence", "normalizers": steps}
    else:
        hidden = [b for b in range(256) if b < 33 or 126 < b < 161 or b == 173]
        alphabet = [chr(256 + hidden.index(b)) if b in hidden else chr(b) for b in range(256)]
        words = [[alphabet[b] for b in f" {word}".encode()] for word in _CORPUS.split()]
        steps = {
            "gpt2": [byte_level(True)],
            "smollm": [{"type": "Digits", "individual_digits": True}, byte_level(True)],
            "qwen2": [split(""), byte_level(False)],
            "llama3": [split("{1,3}"), byte_level(False)],
            "unknown": [split("{1,7}"), byte_level(False)],
        }[style]
        document["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
        document["normalizer"] = {"type": "NFC"} if style == "qwen2" else None
    if style in ("llama3", "sentencepiece"):
        single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        document["post_processor"] = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        }

    merges = _learn_merges(words)
    texts = dict.fromkeys([*_SPECIALS, *alphabet, *map("".join, merges)])
    document["model"] = {
        "type": "BPE",
        "vocab": {text: index for index, text in enumerate(texts)},
        "merges": merges if style == "qwen2" else [" ".join(pair) for pair in merges],
        "ignore_merges": style == "llama3",
        "byte_fallback": style == "sentencepiece",
        "unk_token": "<unk>" if style == "sentencepiece" else None,
    }
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    document["added_tokens"] = [
        {"id": index, "content": text, "special": text in _SPECIALS, **flags}
        for index, text in [*enumerate(_SPECIALS), (len(texts), "<think>")]
    ]
    return document


def _learn_merges(words):
    merges = []
    while pairs := Counter(pair for word in words for pair in pairwise(word)):
        left, right = max(pairs, key=lambda pair: (pairs[pair], pair[0].isdigit()))
        merges.append([left, right])
        for word in words:
            for at in range(len(word) - 1):
                if word[at : at + 2] == [left, right]:
                    word[at : at + 2] = [left + right]
    return merges
