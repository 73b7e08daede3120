"""Where the release keeps each stored file, and the runs that made the recorded ones.

Names that hash a path or the CPU cannot be committed, so the release's rules are restated here. `record.py`
checks each against the name that the release chose.
"""

import hashlib
import json
import shutil

from released_support import DRAFT, RECORDED, TARGET, printed

from localspec import Runner

HEADS = ("medusa", "mlp_speculator", "eagle", "eagle3")


REMEMBERED_RUN = ("run", "Hello world", "-m", "target.gguf", "--threads", 1, "--max-tokens", 9, "--seed", 1)


def _hash(text, length=12):
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def _identity(path):
    return str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns


def tuning_file(home, model, cpu):
    with Runner(DRAFT) as runner:
        cores = runner.describe()["target"]["settings"]["n_threads"]
    return home / "tuned" / f"{_hash(json.dumps([[_identity(model), 0], cpu, cores]), 32)}.json"


def conversion_folder(home, source):
    files = [(file.name, *_identity(file)[1:]) for file in sorted(source.iterdir())]
    return home / "converted" / "v1" / f"{source.name}-{_hash(str(source.resolve()))}" / _hash(repr(files))


def head_file(home, source, method, target):
    facts = [_identity(file) for file in (target, source / "config.json", *source.glob("*.safetensors"))]
    name = f"{method}-{_hash(str(target.resolve()))}-{_hash(repr((1, facts)))}.head.gguf"
    return conversion_folder(home, source) / name


def register(home):
    """Install the user's `models.yaml`, with the two files that it names."""
    home.mkdir(parents=True, exist_ok=True)
    for file in (RECORDED / "inputs" / "models.yaml", TARGET, DRAFT):
        shutil.copy(file, home)


def sweep():
    brief = ("--lengths", "1,2", "--threads", 1, "--repeats", 1, "--max-tokens", 6)
    return printed(
        "sweep", "-m", "mine", "--drafts", "little", "--prompts", TARGET.with_name("prompts.txt"), *brief
    )


def suffix_runner(cache):
    config = {"method": "suffix", "adaptive": False, "suffix_decoding_cache": cache}
    return Runner(TARGET, n_threads=1, speculative_config=config)
