"""How the llama-server of llama.cpp and that of ik_llama.cpp spell the same settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from localspec.bench.server_process import help_text

_DRAFTS = (3, 0), (3, 0.6), (7, 0.5), (16, 0.75)  # length and p-min


class Dialect(NamedTuple):
    """A server takes `settings` only at its start, so each one that is tried costs a load of the model."""

    engine: str
    fixed: str
    settings: Mapping[str, tuple[str, ...]]
    drafts_from_one_batch: bool = False  # its draft model aborts on a prompt that is longer than a batch


LLAMA = Dialect(
    "llama.cpp",
    "--no-webui --fit off --poll 0",  # an idle server must not take time from the mode being measured
    {
        "server": ("",),
        "server-draft": tuple(
            f"--spec-type draft-simple --spec-draft-n-max {length} --spec-draft-p-min {p_min}"
            for length, p_min in _DRAFTS
        ),
        "server-ngram": (
            "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 3",
            "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 15",
            "--spec-type ngram-map-k --spec-ngram-map-k-size-n 3 --spec-ngram-map-k-size-m 7",
            "--spec-type ngram-mod --spec-ngram-mod-n-match 6 --spec-ngram-mod-n-min 1 "
            "--spec-ngram-mod-n-max 15",
        ),
    },
)
IK = Dialect(
    "ik_llama.cpp",
    "--webui none --run-time-repack",
    {
        "server": ("",),
        "server-draft": tuple(f"--spec-type draft:n_max={length},p_min={p_min}" for length, p_min in _DRAFTS),
        "server-ngram": (
            "--spec-type ngram-simple:ngram_size_n=2,ngram_size_m=3,n_max=3",
            "--spec-type ngram-simple:ngram_size_n=4,ngram_size_m=15,n_max=15",
            "--spec-type ngram-map-k:ngram_size_n=3,ngram_size_m=7,n_max=7",
            "--spec-type ngram-mod:ngram_size_n=6,n_min=1,n_max=15",
        ),
    },
    drafts_from_one_batch=True,
)
MODES = tuple(LLAMA.settings)


def dialect_of(binary: Path) -> Dialect:
    return IK if "--run-time-repack" in help_text(binary) else LLAMA
