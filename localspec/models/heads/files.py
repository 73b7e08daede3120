"""How to know a head's files: the weights in a folder or a repository, and the architectures in GGUF."""

import re
from collections.abc import Iterable

from localspec.errors import ModelFileError

# The method that each architecture drafts by.
HEAD_ARCHITECTURES = {
    **{method: method for method in ("medusa", "mlp_speculator", "eagle", "eagle3")},
    "gemma4-assistant": "mtp",
}

_KINDS = ((".safetensors",), (".bin", ".pt", ".pth"))  # the first that is present wins
WEIGHT_SUFFIXES = (*_KINDS[0], *_KINDS[1])
_USUAL = ("medusa_lm_head", "model", "pytorch_model")
_TRAINER_STATE = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state|random_states")
_SHARD = re.compile(r"(.+)-(\d{1,5})-of-(\d{1,5})")


def weight_files(names: Iterable[str], owner: str) -> list[str]:
    """The one file, or all the shards, among the file names of `owner`. Empty if there are no weights."""
    found = [name for name in sorted(names) if "/" not in name and not _TRAINER_STATE.match(name)]
    groups: dict[tuple[str, int], list[str]] = {}
    for rank, suffixes in enumerate(_KINDS):
        for name in found:
            if name.lower().endswith(suffixes) and not name.startswith("."):
                stem = name.rpartition(".")[0]
                shard = _SHARD.fullmatch(stem)
                groups.setdefault((shard[1] if shard else stem, rank), []).append(name)
    if not groups:
        return []
    usual = [(stem, rank) for stem in _USUAL for rank in range(len(_KINDS)) if (stem, rank) in groups]
    others = [key for key in groups if key[1] == min(rank for _, rank in groups)]
    if not usual and len(others) > 1:
        listed = ", ".join(groups[key][0] for key in others[:4])
        raise ModelFileError(f"{owner} has several sets of weights ({listed}). Keep only the head's.")
    return _complete(groups[(usual or others)[0]], owner)


def _complete(files: list[str], owner: str) -> list[str]:
    stem, _, suffix = files[-1].rpartition(".")  # a file that is not a shard sorts last
    shard = _SHARD.fullmatch(stem)
    if shard is None:
        return files[-1:]
    numbers = range(1, int(shard[3]) + 1)
    wanted = [f"{shard[1]}-{number:0{len(shard[2])}}-of-{shard[3]}.{suffix}" for number in numbers]
    if missing := [name for name in wanted if name not in files]:
        raise ModelFileError(f"{owner} lacks {missing[0]}, one of its {int(shard[3])} shards.")
    return wanted
