"""Times a new process's first token after a long prompt: cold, and from the disk prompt cache.

Loading is timed apart. The warm processes find the entries in the system's file cache, as after a restart of
the program; after a restart of the machine, add the time that the disk takes to read them.
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from localspec import Runner

WORDS = "always check the file before you change it and keep each answer short".split()  # noqa: SIM905


def first_token(model: str, folder: str, words: int) -> tuple[float, float, int, int, str]:
    """Seconds to load and to the first token, the tokens of the prompt and those cached, and the digest."""
    rules = " ".join(random.Random(0).choices(WORDS, k=words))
    chat = [{"role": "system", "content": rules}, {"role": "user", "content": "What are your rules?"}]
    started = time.perf_counter()
    with Runner(model, prompt_cache_dir=folder, context_length=words + 200) as runner:
        loaded = time.perf_counter()
        stream = runner.stream(chat, temperature=0, max_tokens=16)
        chunks = [next(stream)]
        seconds = time.perf_counter() - loaded
        result = [*chunks, *stream][-1].result
    assert result
    stats = result.stats
    return loaded - started, seconds, stats.prompt_tokens, stats.cached_tokens, result.logits_digest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--words", type=int, default=3980, help="of the system message; each is a token")
    parser.add_argument("--repeats", type=int, default=3, help="warm processes")
    args = parser.parse_args()
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        for name in ["cold"] + ["warm"] * args.repeats:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                runs.append(process.submit(first_token, args.model, folder, args.words).result())
            loading, seconds, tokens, cached, _ = runs[-1]
            times = f"loaded in {loading:.2f} s, first token in {seconds:.3f} s"
            print(f"{name}: {times}, {runs[0][1] / seconds:.0f}x; {cached} of {tokens} cached", flush=True)
        print(f"{sum(file.stat().st_size for file in Path(folder).glob('*/*')) / 1e6:.0f} MB on disk")
    if len({run[-1] for run in runs}) != 1:
        sys.exit("The logits differ.")


if __name__ == "__main__":
    main()
