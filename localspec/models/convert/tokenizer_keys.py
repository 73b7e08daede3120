"""Turns a checkpoint's tokenizer files into GGUF metadata."""

import re
from pathlib import Path
from typing import Any

from localspec.errors import ModelFileError, brief
from localspec.models.convert.checkpoint import read_json
from localspec.models.convert.sentencepiece import read_sentencepiece

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_Tokens = dict[int, tuple[str, float, int]]  # id: text, score, type
_Json = dict[str, Any]

_UNKNOWN_SPLIT = (
    "Cannot convert {}: its tokenizer splits text in a way that is not supported. "
    "Use a published GGUF file of it."
)
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
# llama.cpp knows ways of splitting text by name. These are the steps in tokenizer.json, and whether
# a word that is a token skips the merges.
_PRE_TOKENIZERS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_SPLIT.replace("DIGITS", r"\p{N}"),), False): "qwen2",
    ((_SPLIT.replace("DIGITS", r"\p{N}{1,3}"),), True): "llama-bpe",
    ((_SPLIT.replace("DIGITS", r"\p{N}{1,3}"),), False): "smaug-bpe",
}


def tokenizer_metadata(folder: Path, config: _Json, name: str) -> _Json:
    fast = read_json(folder / "tokenizer.json", optional=True)
    settings = _settings(folder)
    if any(step["type"] == "ByteLevel" for step in _steps(fast.get("pre_tokenizer"))):
        tokens, keys = _byte_level(fast, name)
    elif (folder / "tokenizer.model").exists():
        model = read_sentencepiece(folder / "tokenizer.model")
        tokens, keys = dict(enumerate(model.pieces)), {"model": "llama", "add_space_prefix": model.adds_space}
    elif fast and fast["model"].get("byte_fallback") and "merges" in fast["model"]:
        tokens, keys = _sentencepiece_from_json(fast)
    elif fast and fast["model"].get("type") == "WordPiece":
        tokens, keys = _wordpiece(fast, config, name)
    else:
        raise ModelFileError(
            f"Cannot convert {name}: it needs a BPE or WordPiece tokenizer.json, or a tokenizer.model."
        )
    if keys["model"] == "llama" and settings.get("add_prefix_space") is not None:
        keys["add_space_prefix"] = bool(settings["add_prefix_space"])

    _add_tokens(tokens, folder, fast, settings)
    size = config["vocab_size"]
    if odd := [index for index in tokens if type(index) is not int or index < 0]:
        raise ValueError(f"a token's id is {brief(odd[0])}")
    if max(tokens) >= size:
        raise ModelFileError(f"Cannot convert {name}: it has token {max(tokens)} but {size} embeddings.")
    rows = [tokens.get(index, (f"[PAD{index}]", -1e9, _UNUSED)) for index in range(size)]
    keys["tokens"], scores, keys["token_type"] = map(list, zip(*rows, strict=True))
    if keys["model"] == "llama":
        keys["scores"] = scores
    generation = read_json(folder / "generation_config.json", optional=True)
    keys |= _special_ids(keys["tokens"], settings, config, generation)
    keys |= _wordpiece_ends(fast) if keys["model"] == "bert" else _added_ends(fast, settings, keys)
    templates = _templates(folder, settings)
    if odd := [text for text in (*keys["tokens"], *templates.values()) if not isinstance(text, str)]:
        raise ValueError(f"a token or chat template is {brief(odd[0])}, not text")
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | templates


def ends_of_a_text(folder: Path, fast: _Json) -> tuple[list[int], list[int]]:
    """The tokens that Transformers puts before and after a text."""
    settings, ends = _settings(folder), (list[int](), list[int]())
    for step in _steps(fast.get("post_processor")):
        if step["type"] in ("BertProcessing", "RobertaProcessing"):
            ends = [step["cls"][1]], [step["sep"][1]]
        side = 0
        for part in step["single"] if step["type"] == "TemplateProcessing" else ():
            side |= "Sequence" in part
            ends[side].extend(
                step["special_tokens"][part["SpecialToken"]["id"]]["ids"] if "SpecialToken" in part else ()
            )
    ids = fast["model"]["vocab"] | {token["content"]: token["id"] for token in fast.get("added_tokens", [])}
    flags_decide = str(settings.get("tokenizer_class")).startswith("Llama")  # it rewrites the post-processor
    for tokens, end in zip(ends, ("bos", "eos"), strict=True):
        wanted, token = settings.get(f"add_{end}_token"), settings.get(f"{end}_token")
        if wanted is not None and token and (flags_decide or not tokens):
            tokens[:] = [ids[token["content"] if isinstance(token, dict) else token]] if wanted else []
    return ends


def _settings(folder: Path) -> _Json:
    older = read_json(folder / "special_tokens_map.json", optional=True)
    return older | read_json(folder / "tokenizer_config.json", optional=True)


def _steps(node: _Json | None) -> list[_Json]:
    """The steps of a normaliser, pre-tokenizer or post-processor, with sequences flattened."""
    if not node:
        return []
    if node["type"] != "Sequence":
        return [node]
    children = node.get("pretokenizers") or node.get("normalizers") or node.get("processors") or []
    return [step for child in children for step in _steps(child)]


def _merges(fast: _Json) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in fast["model"]["merges"]]


def _byte_level(fast: _Json, name: str) -> tuple[_Tokens, _Json]:
    splits = []
    for step in _steps(fast["pre_tokenizer"]):
        if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
            splits += ["words"] if step.get("use_regex", True) else []
        elif step["type"] == "Digits" and step.get("individual_digits"):
            splits.append("digits")
        else:
            splits.append(step.get("pattern", {}).get("Regex", step["type"]))
    pre = _PRE_TOKENIZERS.get((tuple(splits), bool(fast["model"].get("ignore_merges"))))
    normalisers = {step["type"] for step in _steps(fast.get("normalizer"))}
    if pre is None or normalisers - {"NFC"}:  # llama.cpp skips NFC, which most text is in already
        raise ModelFileError(_UNKNOWN_SPLIT.format(name))
    keys: _Json = {"model": "gpt2", "pre": pre, "merges": [" ".join(pair) for pair in _merges(fast)]}
    return {index: (text, 0.0, _NORMAL) for text, index in fast["model"]["vocab"].items()}, keys


def _sentencepiece_from_json(fast: _Json) -> tuple[_Tokens, _Json]:
    """llama.cpp joins the pair with the best score, so a token scores by its earliest merge."""
    scores: dict[str, float] = {}
    for rank, pair in enumerate(_merges(fast)):
        scores.setdefault("".join(pair), -float(rank))
    tokens = {}
    for text, index in fast["model"]["vocab"].items():
        kind = _BYTE if re.fullmatch(r"<0x[0-9A-F]{2}>", text) else _NORMAL
        tokens[index] = (
            text,
            scores.get(text, -1e9),
            _UNKNOWN if text == fast["model"].get("unk_token") else kind,
        )
    adds_space = any(
        step["type"] == "Prepend"
        or (
            step["type"] == "Metaspace"
            and step.get("prepend_scheme") != "never"
            and step.get("add_prefix_space", True)
        )
        for step in _steps(fast.get("normalizer")) + _steps(fast.get("pre_tokenizer"))
    )
    return tokens, {"model": "llama", "add_space_prefix": adds_space}


def _wordpiece(fast: _Json, config: _Json, name: str) -> tuple[_Tokens, _Json]:
    """llama.cpp marks the pieces that start a word, where BERT marks those that continue one."""
    normaliser, model = fast["normalizer"], fast["model"]
    usual = normaliser["type"] == "BertNormalizer" and fast["pre_tokenizer"]["type"] == "BertPreTokenizer"
    if not (usual and normaliser["handle_chinese_chars"] and model["continuing_subword_prefix"] == "##"):
        raise ModelFileError(_UNKNOWN_SPLIT.format(name))
    tokens = {
        index: (text[2:] if text.startswith("##") and text != "##" else f"▁{text}", 0.0, _NORMAL)
        for text, index in model["vocab"].items()
    }
    lowercase, strips = bool(normaliser["lowercase"]), normaliser.get("strip_accents")
    return tokens, {
        "model": "bert",
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strips is None else bool(strips),
        "token_type_count": config.get("type_vocab_size", 2),
    }


def _wordpiece_ends(fast: _Json) -> dict[str, int]:
    """The tokens around every text, and the one for an unknown word. The second key is spelt as in GGUF."""
    processor, ids = fast["post_processor"], fast["model"]["vocab"]
    if processor["type"] == "BertProcessing":
        first, last = processor["cls"][0], processor["sep"][0]
    else:
        first, last = (processor["single"][at]["SpecialToken"]["id"] for at in (0, -1))
    unknown = ids[fast["model"]["unk_token"]]
    return {"bos_token_id": ids[first], "seperator_token_id": ids[last], "unknown_token_id": unknown}


def _add_tokens(tokens: _Tokens, folder: Path, fast: _Json, settings: _Json) -> None:
    listed = read_json(folder / "added_tokens.json", optional=True)
    added: dict[int, _Json] = {index: {"content": text} for text, index in listed.items()}
    added |= {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}
    added |= {token["id"]: token for token in fast.get("added_tokens", [])}
    for index, token in added.items():
        text = token["content"]
        _, score, kind = tokens.get(index, (text, 0.0, _NORMAL))
        if kind not in (_UNKNOWN, _BYTE):
            is_marker = token.get("special") or (text.startswith("<|") and text.endswith("|>"))
            tokens[index] = (text, score, _CONTROL if is_marker or kind == _CONTROL else _USER_DEFINED)


def _special_ids(texts: list[str], settings: _Json, config: _Json, generation: _Json) -> dict[str, int]:
    index_of = {text: index for index, text in enumerate(texts)}

    def candidates(role: str) -> list[int]:
        token = settings.get(f"{role}_token")
        found = [index_of.get(token["content"] if isinstance(token, dict) else token or "")]
        for source in (config, generation):
            value = source.get(f"{role}_token_id")
            found += value if isinstance(value, list) else [value]
        return [index for index in dict.fromkeys(found) if type(index) is int and 0 <= index < len(texts)]

    # A model may have several end tokens, and GGUF has three keys for them.
    keys = {"bos": ["bos"], "eos": ["eos", "eot", "eom"], "unk": ["unknown"], "pad": ["padding"]}
    return {
        f"{key}_token_id": index
        for role, names in keys.items()
        for key, index in zip(names, candidates(role), strict=False)
    }


def _added_ends(fast: _Json, settings: _Json, keys: _Json) -> dict[str, bool]:
    bos, eos = keys["model"] == "llama" and not fast, False
    for step in _steps(fast.get("post_processor")):
        if step["type"] == "TemplateProcessing":
            bos, eos = "SpecialToken" in step["single"][0], "SpecialToken" in step["single"][-1]
    return {
        f"add_{end}_token": bool(settings.get(f"add_{end}_token", default)) and f"{end}_token_id" in keys
        for end, default in (("bos", bos), ("eos", eos))
    }


def _templates(folder: Path, settings: _Json) -> dict[str, str]:
    file = folder / "chat_template.jinja"
    template = file.read_text(encoding="utf-8-sig") if file.exists() else settings.get("chat_template")
    if not isinstance(template, list):
        return {"tokenizer.chat_template": template} if template else {}
    return {
        "tokenizer.chat_template" + ("" if item["name"] == "default" else f".{item['name']}"): item[
            "template"
        ]
        for item in template
    }
