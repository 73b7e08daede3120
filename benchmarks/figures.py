"""Measures figures that `localspec bench` does not.

python benchmarks/figures.py perplexity|digests|start|scaling|long|overhead MODEL...
"""

import json
import statistics
import subprocess
import sys
import time
from contextlib import closing
from pydoc_data.topics import topics

import numpy as np
import psutil

from localspec import Runner
from localspec.bench.pass_costs import ReadLimit
from localspec.bench.workloads import read_prompts
from localspec.config.options import RequestOptions
from localspec.decode.request import Request
from localspec.decode.result import Promise
from localspec.engine.knobs import Knobs
from localspec.engine.llama.model import LlamaModel
from localspec.machine import physical_cores
from localspec.models.fetch import fetch
from localspec.models.ref import recommended_draft, resolve

TEXT = "\n\n".join(prompt.turns[0] for prompt in read_prompts())
MEGABYTE = 1e6


def perplexity(spec: str) -> None:
    """Over the start of Python's own language reference, in windows of 512 tokens."""
    losses = []
    for stock in (False, True):
        with closing(
            LlamaModel(fetch(resolve(spec)), Knobs(context_length=512), 512, stock_kernels=stock)
        ) as model:
            tokens, parts = model.vocabulary.encode([("\n".join(topics.values()), False)])[:8193], []
            for start in range(0, len(tokens) - 1, 512):
                window = tokens[start : start + 513]
                model.rollback(0)
                logits = model.score(window[:-1], len(window) - 1).astype(np.float64)
                top = logits.max(1)
                parts.append(
                    np.log(np.exp(logits.T - top).sum(0)) + top - logits[range(len(top)), window[1:]]
                )
            losses.append(np.concatenate(parts))
    ours, theirs = losses
    error = (ours - theirs).std() / len(ours) ** 0.5
    print(f"ours {np.exp(ours.mean()):.3f}, stock {np.exp(theirs.mean()):.3f}", end=", ")
    print(f"{np.expm1((ours - theirs).mean()):+.2%} with a standard error of {error:.2%}, {len(ours)} tokens")


def digests(spec: str) -> None:
    found = {}
    for threads, n_batch in ((1, 512), (2, 1), (3, 7)):
        with Runner(
            spec, speculative_config={"method": "none"}, n_threads=threads, n_batch=n_batch
        ) as runner:
            for state in ("cold", "warm"):
                result = runner.generate(TEXT[:150], max_tokens=6, temperature=0)
                assert bool(result.stats.cached_tokens) == (state == "warm")
                found[threads, n_batch, state] = result.logits_digest
    print(f"{len(set(found.values()))} distinct digest(s) from {list(found)}")


STARTS = {
    "ours": "import localspec; localspec.Runner(target, speculative_config=dict(model=draft, method='auto'))"
    ".generate('Hello', max_tokens=1)",
    "stock": "from llama_cpp import Llama; models = [Llama(path, n_ctx=4096, n_threads=threads, "
    "n_threads_batch=threads, flash_attn=True, verbose=False) for path in (target, draft)]\n"
    "for model in models: model('Hello', max_tokens=1)",
}


def start(spec: str) -> None:
    """A new process that loads the model and its draft and makes one token. The first round only warms up."""
    ref = resolve(spec)
    paths = str(fetch(ref)), str(fetch(recommended_draft(ref)))
    before = f"target, draft = {paths!r}; threads = {physical_cores()}\n"
    after = (
        "\nimport resource, sys; print(resource.getrusage(0).ru_maxrss * (sys.platform == 'darwin' or 1024))"
    )
    runs = {name: [] for name in STARTS}
    for _ in range(6):
        for name, code in STARTS.items():
            started = time.perf_counter()
            peak = json.loads(subprocess.check_output([sys.executable, "-c", before + code + after]))
            runs[name].append((time.perf_counter() - started, peak / MEGABYTE))
    for name, (_, *warm) in runs.items():
        seconds, peaks = zip(*warm, strict=True)
        times = f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
        print(f"{name} {times}, peak {max(peaks):.0f} MB", end="; ")
    print()


def scaling(spec: str) -> None:
    with closing(LlamaModel(fetch(resolve(spec)), Knobs())) as model:
        tokens, loaded = model.vocabulary.encode([(TEXT * 3, False)]), psutil.Process().memory_info().rss
        for length in (200, 2000):
            model.rollback(0)
            started = time.perf_counter()
            model.score(tokens[:length], 1)
            seconds, grown = time.perf_counter() - started, psutil.Process().memory_info().rss - loaded
            cache = model.bytes_read(length) - model.bytes_read(0)
            print(
                f"{length}: {seconds:.1f} s, {grown / MEGABYTE:+.0f} MB, cache {cache / MEGABYTE:.0f} MB",
                end="; ",
            )
    print()


def long(spec: str) -> None:
    """One row with 8,000 tokens cached, beside the read limit. The cache repeats 250 tokens' rows."""
    with closing(LlamaModel(fetch(resolve(spec)), Knobs(context_length=8192))) as model:
        tokens, limit, times = model.vocabulary.encode([(TEXT, False)])[:250], ReadLimit(physical_cores()), []
        model.score(tokens, 0)
        rows = model.export_rows(0, 0, len(tokens))
        while len(model.tokens) < 8000:
            model.import_rows(0, tokens, rows)
        size = model.bytes_read(8000)
        for _ in range(5):
            limit.measure()
            for _ in range(5):
                model.rollback(8000)
                started = time.perf_counter()
                model.score(tokens[:1], 1)
                times.append(time.perf_counter() - started)
    seconds = statistics.median(times)
    print(f"{seconds * 1e3:.1f} ms, {size / seconds / limit.best:.0%} of {limit.best / 1e9:.1f} GB/s")


def overhead(spec: str) -> None:
    """Time for each token outside llama.cpp, and in sampling from this model's logits widened to 150,000."""
    inside, rows, decode = [], [], LlamaModel._decode

    def timed(*arguments):
        started = time.perf_counter()
        logits = decode(*arguments)
        rows.extend(logits.copy())
        inside.append(time.perf_counter() - started)
        return logits

    LlamaModel._decode = timed
    for method in ("auto", "none"):
        with Runner(spec, speculative_config={"method": method}) as runner:
            runner.generate("Hello", max_tokens=2)
            inside.clear()
            rows.clear()
            stats = runner.generate(TEXT[:300], max_tokens=200, temperature=0).stats
        outside = (stats.e2e_latency - sum(inside)) / stats.completion_tokens
        print(f"greedy, {method}: {outside * 1e3:.2f} ms", end="; ")
    LlamaModel._decode = decode
    with closing(LlamaModel(fetch(resolve(spec)), Knobs())) as model:
        request, times = (
            Request(
                [0], RequestOptions(seed=0), model.vocabulary, 4096, promise=lambda: Promise(True, 0, False)
            ),
            [],
        )
        for row in rows:
            wide = np.concatenate([row, np.resize(np.minimum(row, row.max() - 15), 150_000 - len(row))])
            started = time.perf_counter()
            request.emit(wide)
            times.append(time.perf_counter() - started)
    print(f"default sampling from 150,000: {statistics.fmean(times) * 1e3:.2f} ms")


if __name__ == "__main__":
    figures = {figure.__name__: figure for figure in (perplexity, digests, start, scaling, long, overhead)}
    if len(sys.argv) < 3 or sys.argv[1] not in figures:
        sys.exit(__doc__)
    for name in sys.argv[2:]:
        print(name, end=": ", flush=True)
        figures[sys.argv[1]](name)
