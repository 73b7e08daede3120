"""Model names as other programs spell them: Hugging Face's addresses, and Ollama's `family:size`."""

import re
from urllib.parse import parse_qs, unquote

from localspec.errors import ConfigError
from localspec.models import registry
from localspec.models.quants import quant_of

_HUB = re.compile(r"(https?://)?(www\.)?(hf|huggingface)\.co/|hf:(//)?", re.IGNORECASE)
_BELOW_REPO = re.compile(r"(?:(?:blob|resolve|tree|raw)/(refs/pr/\d+|[^/]+)/?)?(.*)", re.DOTALL)


def hub_address(text: str) -> tuple[str, str | None, str | None] | None:
    """The repository, the quantisation or file, and the revision in an address. None for any other name."""
    if not (start := _HUB.match(text)):
        return None
    path, _, query = text[start.end() :].partition("#")[0].partition("?")
    path, _, tag = path.partition(":")
    owner, name, below = [*path.strip("/").split("/", 2), "", ""][:3]
    name, _, pinned = name.partition("@")
    parts = _BELOW_REPO.fullmatch(below)
    assert parts, "it matches anything"
    repo, revision = f"{owner}/{name}", unquote(parts[1] or pinned)
    if owner in ("datasets", "spaces", "collections") or not registry.REPO.fullmatch(repo):
        raise ConfigError(f"{text} is not the address of a model. Write hf.co/owner/repo[:quant].")
    file = unquote(parts[2]) or parse_qs(query).get("show_file_info", [""])[0]
    if file and not file.lower().endswith(".gguf"):
        # Large models are published with a folder for each quantisation.
        if not (quant := quant_of(f"{file}/")):
            raise ConfigError(f"{text} is not a GGUF file. Name one, or the repository: {repo}.")
        file = quant
    if file and tag:
        raise ConfigError(f"{text} says which file to take, so leave out :{tag}.")
    return repo, file or tag or None, None if revision in ("", "main") else revision


def family_of(name: str) -> list[registry.Entry]:
    """The entries of the family in Ollama's `family[:size[-variant][-quant]]`."""
    family, _, tag = name.lower().partition(":")
    wanted = plain(family) + ("base" if "-base" in tag else "")
    return [entry for entry in registry.entries().values() if entry.family and plain(entry.family) == wanted]


def key_of(name: str) -> str | None:
    """The `key[:quant]` with the family, size and quantisation in such a name."""
    tag = name.lower().partition(":")[2]
    sizes, quant = tag.split("-"), quant_of(f"{tag}.")
    entry = next((entry for entry in family_of(name) if str(entry.size).lower() in sizes), None)
    if entry is None:
        return None
    return entry.key if quant in (None, entry.quant) else f"{entry.key}:{quant}"


def plain(text: str | None) -> str:
    """A label without letter case and punctuation."""
    return re.sub(r"[^a-z0-9]", "", (text or "").lower())
