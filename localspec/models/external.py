"""Finds the GGUF files that LM Studio and Ollama hold. Their folders are only ever read."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from localspec.encoding import decode_text
from localspec.errors import ModelFileError
from localspec.gguf_header import Array, Header
from localspec.models import foreign_names
from localspec.models.quants import gguf_files
from localspec.storage import expanded

_DAMAGE = OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError
_OLLAMA_SERVICE = Path("/usr/share/ollama/.ollama/models")

# Ollama writes some models in a form of its own, which it translates for llama.cpp as it loads them.
_OWN_ARCHITECTURES = (
    "gptoss", "glm4moelite", "glmocr", "deepseekocr", "qwen25vl", "olmo3", "nemotron_h_omni", "mllama",
)  # fmt: skip
_OWN_TENSORS = re.compile(
    r"(v|a|mm|mtp|dense|model\.vision_tower)\.|blk\.\d+\.(ssm_dt$|ffn_latent_in\.|attn_g\.)"
)
_OWN_KEYS = {
    "gemma3": ("mm.tokens_per_image", "rope.global.freq_base", "rope.local.freq_base"),
    "mistral3": ("rope.scaling.beta_fast", "rope.scaling.mscale_all_dim", "rope.scaling_beta"),
    "laguna": ("rope.swa.dimension_count", "rope.swa.freq_base"),
    **dict.fromkeys(("qwen35", "qwen35moe"), ("ssm.v_head_reordered", "rope.mrope_interleaved")),
}
_NEEDED_KEYS = {
    "gemma3": "attention.layer_norm_rms_epsilon",
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe"), "rope.dimension_sections"),
}
_PUBLISHED = {
    **{f"gemma3:{size}": f"ggml-org/gemma-3-{size}-it-GGUF" for size in ("1b", "4b", "12b", "27b")},
    "gpt-oss:120b": "ggml-org/gpt-oss-120b-GGUF",
    "gemma3:latest": "ggml-org/gemma-3-4b-it-GGUF",
    "gpt-oss:latest": "gpt_oss_20b",
}


def find(program: str) -> dict[str, Path]:
    """The models of `lmstudio` or `ollama`, by names that start with the program and a colon."""
    found: dict[str, Path] = {}
    for name, path in _lm_studio() if program == "lmstudio" else _ollama():
        found.setdefault(f"{program}:{name}", path)
    return found


def needs_ollama(name: str, header: Header) -> str | None:
    """Two sentences, the cause and the fix, if only Ollama can load this file of Ollama's."""
    if not _is_ollamas_own(header):
        return None
    short = name.removeprefix("ollama:")
    family, _, tag = short.partition(":")
    found = foreign_names.key_of(short) or _PUBLISHED.get(f"{family}:{tag.partition('-')[0] or 'latest'}")
    keys = [found] if found else [entry.key for entry in foreign_names.family_of(short)][:3]
    example = f"such as {' or '.join(keys)}" if keys else "named as owner/repo[:quant]"
    return f"{name} needs Ollama, which keeps it in its own form. Use a published GGUF file, {example}."


def _is_ollamas_own(header: Header) -> bool:
    architecture, metadata = header.architecture, header.metadata
    shapes = {tensor.name: tensor.shape for tensor in header.tensors}
    if architecture in _OWN_ARCHITECTURES or any(map(_OWN_TENSORS.match, shapes)):
        return True
    if any(f"{architecture}.{key}" in metadata for key in _OWN_KEYS.get(architecture, ())):
        return True
    if architecture in _NEEDED_KEYS:
        return f"{architecture}.{_NEEDED_KEYS[architecture]}" not in metadata
    if architecture == "gemma3n":
        return len({shapes.get(f"{kind}token_embd.weight", ())[1:] for kind in ("", "per_layer_")}) > 1
    if architecture == "gemma4":
        return metadata.get("tokenizer.ggml.model") == "llama"
    if architecture == "lfm2":
        return "output_norm.weight" in shapes and "token_embd_norm.weight" not in shapes
    characters = metadata.get("tokenizer.ggml.precompiled_charsmap")
    return isinstance(characters, Array) and characters.n_bytes > len(characters)  # text in place of bytes


def _lm_studio() -> Iterator[tuple[str, Path]]:
    for home in (expanded("~/.lmstudio"), expanded("~/.cache/lm-studio")):
        folders = [home / "models"]
        with suppress(OSError, ValueError, KeyError, TypeError):
            folders.insert(0, Path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"]))
        for folder in filter(Path.is_absolute, folders):
            for name in sorted(gguf_files(_files_under(folder))):
                yield name, folder / name


class Modelfile(NamedTuple):
    """What an Ollama model has beside its weights. Its Go template is not used."""

    system: str
    parameters: dict[str, Any]
    messages: list[dict[str, Any]]
    has_adapter: bool


def manifest_of(name: str) -> Path | None:
    return next((manifest for held, manifest in _manifests() if f"ollama:{held}" == name), None)


def modelfile(manifest: Path | None) -> Modelfile:
    """An empty one for no manifest."""
    try:
        layers = _layers(manifest) if manifest else {}
        system, parameters, messages = (
            decode_text(layers[kind].read_bytes()) if kind in layers else ""
            for kind in ("system", "params", "messages")
        )
        examples = [
            {"role": each["role"], "content": each["content"]} for each in json.loads(messages or "[]") or ()
        ]
        return Modelfile(system, dict(json.loads(parameters or "{}") or {}), examples, "adapter" in layers)
    except _DAMAGE as error:
        problem = f"The Modelfile of {manifest} cannot be read ({error})"
        raise ModelFileError(f"{problem}. Pull or create that model again in Ollama.") from None


def _ollama() -> Iterator[tuple[str, Path]]:
    for name, manifest in _manifests():
        yield name, _layers(manifest)["model"]


def _manifests() -> Iterator[tuple[str, Path]]:
    """Those whose weights are there, by name."""
    chosen = os.environ.get("OLLAMA_MODELS")
    for folder in [Path(chosen)] if chosen else [expanded("~/.ollama/models"), _OLLAMA_SERVICE]:
        for manifest in sorted(_files_under(folder / "manifests")):
            model, _, tag = manifest.rpartition("/")
            model = model.removeprefix("registry.ollama.ai/").removeprefix("library/")
            with suppress(*_DAMAGE):
                if _layers(path := folder / "manifests" / manifest)["model"].is_file():
                    yield f"{model}:{tag}", path


def _layers(manifest: Path) -> dict[str, Path]:
    """The blob of each kind."""
    blobs = next(folder for folder in manifest.parents if folder.name == "manifests").with_name("blobs")
    return {
        layer["mediaType"].removeprefix("application/vnd.ollama.image."): blobs
        / layer["digest"].replace(":", "-")
        for layer in json.loads(manifest.read_bytes())["layers"]
    }


def _files_under(folder: Path) -> Iterator[str]:
    for parent, _, files in os.walk(folder):
        for file in files:
            yield Path(parent, file).relative_to(folder).as_posix()
