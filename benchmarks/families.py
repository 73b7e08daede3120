"""Measures a model of a popular family, such as one that standins.py has written.

peer: decoding and a prompt beside ik_llama.cpp's llama-bench, the two taking turns.
head: a head's step over a target's pass, and from those an estimate of the speed at published acceptance.
memory: resident memory after a prompt of --tokens, with a context of 32,768.
"""

import argparse
import json
import random
import subprocess
import time
from contextlib import closing, nullcontext
from pathlib import Path
from statistics import median

import psutil

from localspec import Runner
from localspec.engine import Knobs, LlamaModel
from localspec.heads import mtp

PROMPT, DECODED = 128, 32
# Accepted over drafted tokens, by the length of a draft: llama.cpp's pull requests 22673 and 23398.
ACCEPTED = {"qwen35": {1: 0.88, 2: 0.82, 3: 0.71, 4: 0.64}, "gemma4": {3: 0.68}}


def seconds(model, rows, outputs):
    tokens = random.choices(range(model.n_vocab), k=rows)
    started = time.perf_counter()
    model.score(tokens, outputs)
    return time.perf_counter() - started


def peer(given):
    threads = psutil.cpu_count(logical=False)
    flags = f"-p {PROMPT} -n {DECODED} -r 1 -rtr 1 -o json -t {threads}".split()
    turns = []
    with closing(LlamaModel(given.model, Knobs(context_length=1024, n_threads=threads), 1)) as model:
        for _ in range(DECODED):
            seconds(model, 1, 1)
        for _ in range(given.repeats):
            done = subprocess.run(
                [given.llama_bench, "-m", given.model, *flags], capture_output=True, check=True
            )
            theirs = [test["avg_ts"] for test in json.loads(done.stdout[done.stdout.index(b"[\n") :])]
            model.rollback(0)
            prompt = PROMPT / seconds(model, PROMPT, 1)
            model.rollback(0)
            turns.append((theirs, [prompt, DECODED / sum(seconds(model, 1, 1) for _ in range(DECODED))]))
    for at, name in enumerate(("prompt", "decoding")):
        theirs, ours = (median(turn[side][at] for turn in turns) for side in (0, 1))
        ratios = sorted(b[at] / a[at] for a, b in turns)
        print(f"{name}: ik {theirs:.1f}, ours {ours:.1f} tokens/s, {median(ratios):.2f}x", end="")
        print(f" ({ratios[0]:.2f} to {ratios[-1]:.2f})")


def head(given):
    knobs = Knobs(context_length=1024)
    with (
        closing(LlamaModel(given.model, knobs, 5, load_mtp=not given.head, snapshots=4)) as model,
        closing(mtp.open_head(given.head or given.model, model, Knobs())) as opened,
    ):
        turns = []
        vocabulary = opened.trim()
        for _ in range(3 * given.repeats):
            whole = opened._time_step()
            with vocabulary.step() if vocabulary else nullcontext():
                trimmed = opened._time_step()
            seconds(model, 16, 1)
            one, *more = (seconds(model, rows, rows) for rows in range(1, 6))
            turns.append([each / one for each in (whole, trimmed, *more)])
        whole, step, *passes = map(median, zip(*turns, strict=True))
        print(f"a step is {step:.1%} of a pass, and {whole:.1%} untrimmed")
        for length, accepted in ACCEPTED[model.header.architecture.removesuffix("moe")].items():
            gain = (1 + length * accepted) / (passes[length - 1] + length * step)
            print(
                f"{length + 1} rows cost {passes[length - 1]:.2f}; {accepted:.0%} accepted gives {gain:.2f}x"
            )


def memory(given):
    before = psutil.Process().memory_info().rss
    with Runner(given.model, speculative_config={"method": "none"}, context_length=32768) as runner:
        text = "".join(random.choices("0123456789", k=given.tokens))
        runner.generate(text, max_tokens=1)
        print(f"resident: {(psutil.Process().memory_info().rss - before) / 1e9:.2f} GB")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (peer, head, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("model", type=Path)
    parser.add_argument("--head", type=Path, help="if it is not in the model's file")
    parser.add_argument("--llama-bench")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=4096)
    arguments = parser.parse_args()
    cases[arguments.case](arguments)
