"""Names of quantisations, and finding the file of one among a repository's files."""

import re
from collections.abc import Iterable

from localspec.engine import FILE_TYPES
from localspec.errors import ConfigError, brief, did_you_mean
from localspec.gguf_header import shard_names

CONVERTIBLE = tuple(FILE_TYPES)
CONVERSION_DEFAULT = "q8_0"

_PUBLISHED_ONLY = (
    "q2_k_s q2_k_l q2_k_xl q3_k_xl q4_k_l q4_k_xl q5_k_l q5_k_xl q6_k_l q6_k_xl q8_k_xl iq1_s iq1_m iq2_xxs "
    "iq2_xs iq2_s iq2_m iq3_xxs iq3_xs iq3_s iq3_m tq1_0 tq2_0 q1_0 q2_0 mxfp4 mxfp4_moe nvfp4"
)
_KNOWN = (*CONVERTIBLE, *_PUBLISHED_ONLY.split())
_ALIASES = {"fp16": "f16", "fp32": "f32", "q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
_PREFERRED = ("q4_k_m", "q8_0", "q4_0", "q5_k_m", "q6_k", "f16", "bf16")
_IN_NAME = re.compile(
    rf"(?:^|[-._/])({'|'.join(sorted((*_KNOWN, *_ALIASES), key=len, reverse=True))})(?=[-./])"
)
_NOT_WEIGHTS = re.compile(r"mmproj|(^|/)imatrix|[.]imatrix[.]gguf")
_HEAD_WORDS = re.compile(r"(?<![a-z0-9])(eagle-?3|dflash|dspark|medusa)(?![a-z])|(^|/)mtp[-/]")
# Whole models have these in their names too, so they count only against a file without them.
_DOUBTFUL_WORDS = re.compile(r"(?<![a-z0-9])(mtp|eagle|draft|assistant|lora|adapter)(?![a-z0-9])")


def is_quant(text: str) -> bool:
    return _plain(text) in _KNOWN


def parse_quant(text: str) -> str:
    """The lower-case name of a quantisation, such as `q4_k_m`."""
    if not is_quant(text):
        hint = did_you_mean(_plain(text), _KNOWN, verbatim=True)
        hint = hint or " Usual ones are q4_0, q4_k_m, q5_k_m, q8_0 and f16."
        raise ConfigError(f"Unknown quantisation {brief(text)}.{hint}")
    return _plain(text)


def quant_of(file: str) -> str | None:
    """The quantisation that a file's name states."""
    found = _IN_NAME.findall(file.lower())
    return _plain(found[-1]) if found else None


def gguf_files(files: Iterable[str]) -> list[str]:
    """The first shard of every GGUF model or head among `files`, plainest names first."""
    firsts = {shard_names(file)[0] for file in files if file.lower().endswith(".gguf")}
    found = (file for file in firsts if not _NOT_WEIGHTS.search(file.lower()))
    return sorted(found, key=lambda file: (_is_doubtful(file), len(file), file))


def model_files(files: Iterable[str], repo: str = "") -> list[str]:
    """Those without the heads that are published beside a model. A head's own repository keeps them."""
    found = gguf_files(files)
    models = [file for file in found if not _HEAD_WORDS.search(file.lower())]
    if models or not _HEAD_WORDS.search(repo.partition("/")[2].lower()):
        return models
    # A model may be named after the head that comes with it. The head's file then starts with its kind.
    return [file for file in found if not _HEAD_WORDS.match(file.lower().rpartition("/")[2])] or found


def choose_file(files: Iterable[str], quant: str | None, repo: str = "") -> str | None:
    """The model file of this quantisation. With none given, the most usual one, or the only model."""
    models = model_files(files, repo)
    if not quant:
        models = [file for file in models if not _is_doubtful(file)] or models
    for wanted in (quant,) if quant else _PREFERRED:
        for file in models:
            if quant_of(file) == wanted:
                return file
    return models[0] if not quant and len(models) == 1 else None


def _is_doubtful(file: str) -> bool:
    return bool(_DOUBTFUL_WORDS.search(file.lower()))


def _plain(text: str) -> str:
    name = text.strip().lower().removeprefix("ud-").removeprefix("i1-")
    return _ALIASES.get(name, name)
