"""Model names on the command line: telling one from a prompt, and completing one, without the network."""

import io
import os
import re
from collections.abc import Callable
from contextlib import redirect_stdout, suppress

import typer

from localspec.cli import terminal
from localspec.errors import InputError, LocalSpecError, did_you_mean

_SIZE_OR_FORMAT = re.compile(r"[-_]\d+(\.\d+)?[bm]\b|gguf|-instruct\b", re.IGNORECASE)


def split_model(words: list[str]) -> tuple[str | None, list[str]]:
    """The model and the prompt in `run [MODEL] PROMPT`.

    A prompt needs no quotes, so its first word is taken for a model only where it could hardly be a word.
    """
    first, *rest = words
    try:
        name = first if _names_model(first) else _in_ollama(first)
        is_model, resembles = name is not None, _resembles_model(first)
    except (InputError, OSError):  # such as the address of a data set
        return None, words
    if first.isalpha():  # an alias such as "primary" is a word too, unless the prompt is set apart from it
        is_model, resembles = False, is_model or resembles
        set_apart = len(rest) == 1 and (rest == ["-"] or len(rest[0].split()) > 1)
    else:
        set_apart = len(rest) == 1
    if (rest and is_model) or (set_apart and resembles):  # resolving a wrong name suggests the nearest
        return name or first, rest
    if is_model or resembles:
        part = "part of the prompt" if rest else "the prompt"
        terminal.note(f"notice: {first} is taken as {part}. To run it as a model, give -m {name or first}.")
    return None, words


def _names_model(word: str) -> bool:
    from localspec.models import foreign_names, hub_cache, registry
    from localspec.models.quants import is_quant

    stem, _, tag = word.rpartition(":") if ":" in word else (word, "", "")
    path = os.path.expanduser(stem if is_quant(tag) else word)  # noqa: PTH111 (never raises)
    is_here = os.path.exists(path)  # noqa: PTH110
    if re.search(r"\s", word) and not is_here:
        return False
    if stem.lower() in registry.names() or word.lower().endswith(".gguf"):
        return True
    if is_here:  # a project's folder may have a config.json too
        return os.path.isdir(path) and any(name.endswith(".safetensors") for name in os.listdir(path))  # noqa: PTH112, PTH208
    if re.match("(ollama|lmstudio):.", word) or foreign_names.hub_address(word):
        return True
    is_repo = registry.REPO.fullmatch(stem)
    return bool(is_repo and (is_quant(tag) or _SIZE_OR_FORMAT.search(stem) or stem in hub_cache.repos()))


def _resembles_model(word: str) -> bool:
    """Whether it is a misspelt key, or has the form of Ollama's names."""
    from localspec.models import foreign_names, registry

    if not re.fullmatch(r"[\w.-]{1,100}(:[\w.-]{1,100})?", word):
        return False
    if re.search(r"\d", word) and (
        foreign_names.family_of(word) or did_you_mean(word.partition(":")[0], registry.names(), 0.8)
    ):
        return True
    return bool(re.fullmatch(r"[a-z].*:\d+(\.\d+)?[bm](-.*)?", word))


def _in_ollama(word: str) -> str | None:
    """Our name for the model that Ollama holds under this one."""
    from localspec.models import external

    held = external.find("ollama")
    return next((name for name in (f"ollama:{word}", f"ollama:{word}:latest") if name in held), None)


def complete_model(incomplete: str) -> list[str]:
    """The keys and the models on this machine, and after a key's colon its quantisations."""
    from localspec.models import registry, store
    from localspec.models.quants import CONVERTIBLE

    with suppress(LocalSpecError, OSError):  # a message would land in the middle of the user's line
        key, colon, _ = incomplete.partition(":")
        quants = [f"{key}:{quant}" for quant in CONVERTIBLE] if colon and key in registry.names() else []
        return _starting(incomplete, [*store.names(), *quants])
    return []


def complete_stored(incomplete: str) -> list[str]:
    """The models that `rm` can delete."""
    from localspec.models import store

    with suppress(LocalSpecError, OSError):
        return _starting(incomplete, store.names(removable=True))
    return []


def complete_first_word(ctx: typer.Context, incomplete: str) -> list[str]:
    return [] if ctx.params.get("words") or ctx.params.get("flag_model") else complete_model(incomplete)


def _starting(incomplete: str, names: list[str]) -> list[str]:
    """Names come from file names, and a shell would act on some characters of those."""
    return sorted(
        {name for name in names if name.startswith(incomplete) and re.fullmatch(r"[\w./:+-]+", name)}
    )


def complete_in_bash(complete: Callable[[], object]) -> None:
    """Run typer's completion on whole words. Bash cuts them at : and =, and replaces only the last part."""
    words = [*os.environ["COMP_WORDS"].split("\n"), ""][: int(os.environ["COMP_CWORD"]) + 1]
    line = re.sub(r"\n:(\n|$)", ":", re.sub(r"\n=(\n|$)", "\n", "\n".join(words)))
    os.environ.update(COMP_WORDS=line, COMP_CWORD=str(line.count("\n")))
    kept = line.rpartition("\n")[2].rfind(":") + 1
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        complete()
    print("\n".join(name[kept:] for name in output.getvalue().splitlines()))
