"""The settings that come with a model: in its file, in its checkpoint or in Ollama's Modelfile."""

from contextlib import suppress
from typing import Any

import numpy as np

from localspec.engine import longest_context, trained_context
from localspec.errors import ModelFileError
from localspec.gguf_header import Header
from localspec.models import external
from localspec.models.fetch import checkpoint_of
from localspec.models.ref import ModelRef

FILE, CHECKPOINT, MODELFILE = "model file", "generation_config.json", "Modelfile"

_IN_GGUF = {
    "temp": "temperature",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
    **{name: name for name in ("top_k", "top_p", "min_p")},
}
_IN_MODELFILE = {
    **{name: name for name in (*_IN_GGUF.values(), "frequency_penalty", "presence_penalty", "seed", "stop")},
    "num_predict": "max_tokens",
}
# Samplers that we lack, with the value that turns each off.
_LACKING = {"mirostat": 0, "xtc_probability": 0, "typical_p": 1, "tfs_z": 1}


def metadata_of(ref: ModelRef, header: Header) -> dict[str, Any]:
    """The file's, with what its checkpoint says and an earlier release's converter left out."""
    if folder := checkpoint_of(ref, header.shards[0]):
        from localspec.models.convert.companions import companion_metadata

        with suppress(ModelFileError):
            return companion_metadata(folder, ref.name) | header.metadata
    return header.metadata


def request_options(ref: ModelRef, header: Header) -> dict[str, tuple[Any, str]]:
    """Each option's value, not yet validated, and its source. A sampler that we lack keeps its own name."""
    source, prefix = CHECKPOINT if checkpoint_of(ref, header.shards[0]) else FILE, "general.sampling."
    stored = {k.removeprefix(prefix): v for k, v in metadata_of(ref, header).items() if k.startswith(prefix)}
    found = {name: (_as_written(value), source) for name, value in _renamed(stored, _IN_GGUF).items()}
    modelfile = external.modelfile(ref.manifest)
    for name, value in _renamed(modelfile.parameters, _IN_MODELFILE).items():
        unset = name in ("seed", "max_tokens") and isinstance(value, int) and value < 0
        found[name] = None if unset else value, MODELFILE
    return found | ({"system": (modelfile.system, MODELFILE)} if modelfile.system else {})


def context_length(ref: ModelRef, header: Header) -> tuple[int, str]:
    """The model's own, and its source."""
    wanted = external.modelfile(ref.manifest).parameters.get("num_ctx")
    if type(wanted) is int and wanted > 0:
        return min(wanted, longest_context(header), 2**24), MODELFILE
    return min(trained_context(header), 2**24), FILE


def _renamed(given: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    used = {name: value for name, value in given.items() if value != _LACKING.get(name, value)}
    return used | {names[name]: value for name, value in given.items() if name in names}


def _as_written(value: Any) -> Any:
    """A file has 32 bits, and 0.6 must sample as `--temperature 0.6` does."""
    return float(str(np.float32(value))) if isinstance(value, float) else value
