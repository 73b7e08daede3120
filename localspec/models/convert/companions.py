"""GGUF metadata from a checkpoint's small files: how to sample, and how an embedding model reads a text."""

import json
from pathlib import Path
from typing import Any

from localspec.errors import ModelFileError
from localspec.models.convert.checkpoint import read_json, understood
from localspec.models.convert.pooling import MODULES, POOLING, is_reranker
from localspec.models.convert.tokenizer_keys import ends_of_a_text
from localspec.models.converted import READING_KEY, TOKENIZER_KEY

_SAMPLING = {
    "temperature": "temp",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def companion_metadata(folder: Path, name: str) -> dict[str, Any]:
    with understood(name):
        reads = (folder / MODULES).exists() or is_reranker(read_json(folder / "config.json"))
        return _reading(folder, name) if reads else _sampling(folder)


def _sampling(folder: Path) -> dict[str, Any]:
    given = read_json(folder / "generation_config.json", optional=True)
    if given.get("do_sample") is False:
        given["temperature"] = 0
    found: dict[str, Any] = {
        key: float(given[name]) for name, key in _SAMPLING.items() if given.get(name) is not None
    }
    if given.get("top_k") is not None:
        found["top_k"] = max(int(given["top_k"]), 0)
    return {f"general.sampling.{key}": value for key, value in found.items()}


def _reading(folder: Path, name: str) -> dict[str, Any]:
    """llama.cpp's tokenizers only approximate a checkpoint's, so the file keeps that too."""
    model = read_json(folder / "config_sentence_transformers.json", optional=True)
    prompt = model["prompts"][model["default_prompt_name"]] if model.get("default_prompt_name") else ""
    if prompt and read_json(folder / POOLING).get("include_prompt") is False:
        raise ModelFileError(f"Cannot convert {name}: it leaves its prompt out of the pooling.")
    lowercase = bool(read_json(folder / "sentence_bert_config.json", optional=True).get("do_lower_case"))
    reading: dict[str, Any] = {"prompt": str(prompt), "lowercase": lowercase}
    if not (fast := read_json(folder / "tokenizer.json", optional=True)):
        return {READING_KEY: json.dumps(reading)}
    reading["ends"] = ends_of_a_text(folder, fast)
    bare = fast | dict.fromkeys(("padding", "truncation", "post_processor"))
    return {READING_KEY: json.dumps(reading), TOKENIZER_KEY: json.dumps(bare, ensure_ascii=False)}
