"""Measures what a draft model that cannot help costs, beside plain decoding.

The useless draft is the recommended one with the rows of every matrix shuffled. The costly one is the target.
They take turns with plain decoding token by token, since a machine's speed drifts by more than the effect.
Each prompt gets new runners, as `localspec run` does, and a request's time includes its prompt.
"""

import argparse
import shutil
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

import gguf
import numpy as np
from turns import in_turns

from localspec import Runner
from localspec.bench.workloads import read_prompts
from localspec.models.fetch import fetch
from localspec.models.ref import recommended_draft, resolve


def shuffled(model: Path, folder: Path) -> str:
    copy = shutil.copyfile(model, folder / "useless.gguf")
    reader, generator = gguf.GGUFReader(copy, "r+"), np.random.default_rng(0)
    for tensor in reader.tensors:
        if tensor.data.ndim == 2:
            generator.shuffle(tensor.data)
    reader.data.flush()
    return str(copy)


def answer(model: str, configs: dict[str, dict], prompt: str, max_tokens: int) -> dict[str, float]:
    """Each configuration's seconds for the whole request."""
    with ExitStack() as stack:
        runners = {
            name: stack.enter_context(Runner(model, speculative_config=c)) for name, c in configs.items()
        }
        results = in_turns(runners, prompt, max_tokens)
    return {name: each.stats.prefill_seconds + each.stats.decode_seconds for name, each in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="one that has a recommended draft")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="Default: those of `localspec bench`.")
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()
    if not (draft := recommended_draft(resolve(args.model))):
        parser.error(f"{args.model} has no recommended draft")
    with tempfile.TemporaryDirectory() as folder:
        configs = {
            "plain": {"method": "none"},
            "useless": {"method": "draft_model", "model": shuffled(fetch(draft), Path(folder))},
            "costly": {"method": "draft_model", "model": args.model},
        }
        replies = [
            answer(args.model, configs, each.turns[0], args.max_tokens) for each in read_prompts(args.prompts)
        ]
    for name in ("useless", "costly"):
        pairs = [(each["plain"], each[name]) for each in replies]
        plain, drafted = map(sum, zip(*pairs, strict=True))
        ratios = [before / after for before, after in pairs if after]
        spread = f"median {statistics.median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}"
        print(f"{name}: {plain / drafted:.3f}x plain. By reply: {spread}")


if __name__ == "__main__":
    main()
