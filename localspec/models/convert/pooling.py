"""Reads how a sentence-transformers checkpoint turns the states of a text's tokens into one vector."""

from pathlib import Path
from typing import Any

from localspec.engine import LLAMA_POOLING_TYPE_RANK
from localspec.errors import ModelFileError
from localspec.models.convert.checkpoint import read_json, read_json_value

MODULES, POOLING = "modules.json", "1_Pooling/config.json"
_TYPES = {"mean": 1, "mean_tokens": 1, "cls": 2, "cls_token": 2, "lasttoken": 3}  # llama_pooling_type


def is_reranker(config: dict[str, Any]) -> bool:
    """Whether it is a BERT that gives one score."""
    one_label = config.get("num_labels", len(config.get("id2label") or ())) == 1
    return one_label and config.get("architectures") == ["BertForSequenceClassification"]


def pooling_type(folder: Path, name: str) -> int | None:
    """llama.cpp's number for the pooling, or None for a checkpoint of another kind."""
    if is_reranker(read_json(folder / "config.json")):
        return LLAMA_POOLING_TYPE_RANK
    if not (folder / MODULES).exists():
        return None
    steps = [module["type"].rpartition(".")[2] for module in read_json_value(folder / MODULES)]
    if steps[:2] != ["Transformer", "Pooling"] or steps[2:] not in ([], ["Normalize"]):
        problem = f"its modules are {', '.join(steps)[:80]}, not a transformer, pooling and normalisation"
    else:
        settings = read_json(folder / POOLING)
        flags = [key.removeprefix("pooling_mode_") for key, on in settings.items() if on is True]
        modes = settings.get("pooling_mode") or [flag for flag in flags if flag != "include_prompt"]
        mode = modes if isinstance(modes, str) else " and ".join(modes)
        if mode in _TYPES:
            return _TYPES[mode]
        problem = f"its pooling is {mode[:80]!r}, not by the mean, the first token or the last"
    raise ModelFileError(f"Cannot convert {name}: {problem}. Use a published GGUF file of it.")
