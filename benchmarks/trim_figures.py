"""Measures what trimming the draft's vocabulary gains.

replies: the target answers prompts of two domains. They are kept in --folder, and made only once.
measure: trims for each domain, then times the modes in turn on other prompts, and on chat.
memory:  counts a corpus of --megabytes, made of Python's standard library, and reports the peak memory.
"""

import argparse
import itertools
import json
import math
import resource
import statistics
import subprocess
import sys
import sysconfig
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from trim_prompts import prompts
from turns import in_turns

from localspec import Runner, storage
from localspec.config.build import from_keywords
from localspec.drafters.draft_model import DraftModel
from localspec.trim.replies import generate_replies

DOMAINS = ("extraction", "code")


def replies(args: argparse.Namespace) -> None:
    for domain in DOMAINS:
        if (file := args.folder / f"{domain}.jsonl").exists():
            continue
        settings = from_keywords(args.model, {"method": "ngram"}, {"n_parallel": 8, "context_length": 512})
        request = settings.request.merged(temperature=0, max_tokens=192)
        asked, lines, tokens = prompts(domain, args.tokens // 20, measured=False), [], 0
        results = generate_replies(settings.model_copy(update={"request": request}), [[p] for p in asked])
        for prompt, [result] in zip(asked, results, strict=True):
            chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": result.text}]
            lines.append(json.dumps({"messages": chat}) + "\n")
            if (tokens := tokens + len(result.token_ids)) >= args.tokens:
                break
        results.close()
        with storage.atomic_path(file) as partial:
            partial.write_text("".join(lines))
        print(f"{file}: {len(lines)} replies, {tokens} tokens", flush=True)


def trim(args: argparse.Namespace, data: Path) -> dict:
    command = ["trim", "-d", args.draft, "--data", data, "-o", data.with_suffix(".vocab"), "--json"]
    command += ["--min-coverage", str(args.min_coverage), "--coverage-weight", str(args.coverage_weight)]
    return json.loads(subprocess.check_output([sys.executable, "-m", "localspec", *command]))


def time_steps(seconds: dict) -> None:
    """Record each guess that reads one token, with all of its Python, under its drafter's vocabulary."""
    guess = DraftModel.guess

    def timed(self, tokens, pending, sampler):
        single, started = self.unread(tokens, pending) == 1, time.perf_counter()
        found = guess(self, tokens, pending, sampler)
        if single:
            seconds[self._vocabulary].append(time.perf_counter() - started)
        return found

    DraftModel.guess = timed


def measure(args: argparse.Namespace) -> None:
    replies(args)
    files = {}
    for domain in DOMAINS:
        report = trim(args, args.folder / f"{domain}.jsonl")
        files[f"{domain} file"] = report["file"]
        print(domain, json.dumps(report), flush=True)
    time_steps(steps := defaultdict(list))
    columns = (
        "Workload|Vocabulary|Fixed + added|Covered by fixed|Trimmed steps|Step, ms|Accepted|Tokens/s|Gain"
    )
    print(f"\n| {columns.replace('|', ' | ')} |\n" + "|---" * 9 + "|")
    for workload in args.workloads.split(","):
        chosen = {name: file for name, file in files.items() if workload in ("chat", name.split()[0])}
        compare(args, workload, {"none": "none", **chosen, "auto": "auto"}, steps)
    print("\nAll modes gave the same tokens and logits. Gain is end to end, with its standard error.")


def compare(args: argparse.Namespace, workload: str, modes: dict[str, str], steps: dict) -> None:
    """Each repeat has new prompts, since a vocabulary would have learned a reply that it had seen."""
    config = {"method": "draft_model", "model": args.draft}
    if args.n_draft:
        config |= {"adaptive": False, "num_speculative_tokens": args.n_draft}
    results = defaultdict(list)
    steps.clear()
    with ExitStack() as stack:
        runners = {
            name: stack.enter_context(
                Runner(args.model, speculative_config={**config, "draft_vocab": mode}, context_length=1024)
            )
            for name, mode in modes.items()
        }
        for prompt in prompts(workload, args.prompts * args.repeats, measured=True):
            for name, result in in_turns(runners, prompt, args.max_tokens).items():
                results[name].append(result)
        for name, runner in runners.items():
            vocabulary = runner._loaded.speculator.vocabulary
            cells = row(vocabulary, results[name], results["none"], steps[vocabulary])
            print(f"| {workload} | {name} | {cells} |")


def row(vocabulary, results: list, untrimmed: list, steps: list[float]) -> str:
    tokens = [token for result in results for token in result.token_ids]
    cells = ["all", "100%", "0%"]
    if vocabulary:
        facts = vocabulary.describe()
        cells = [
            f"{facts['fixed']:,} + {facts['added']:,} of {facts['whole']:,}",
            f"{sum(token in vocabulary.fixed for token in tokens) / len(tokens):.1%}",
            f"{facts['trimmed_steps'] / max(facts['steps'], 1):.0%}",
        ]
    stats = [result.stats for result in results]
    accepted = sum(s.spec_accept_token_num for s in stats) / max(
        sum(s.spec_draft_token_num for s in stats), 1
    )
    ours, theirs = (  # not e2e_latency, which includes the turns of the other modes
        [r.stats.prefill_seconds + r.stats.decode_seconds for r in each] for each in (results, untrimmed)
    )
    ratio = sum(theirs) / sum(ours)
    residuals = [before - ratio * after for before, after in zip(theirs, ours, strict=True)]
    error = statistics.stdev(residuals) * len(ours) ** 0.5 / sum(ours) if len(ours) > 1 else math.nan
    cells += [f"{1000 * statistics.median(steps or [math.nan]):.2f}", f"{accepted:.1%}"]
    return " | ".join([*cells, f"{len(tokens) / sum(ours):.1f}", f"{ratio - 1:+.1%} ± {error:.1%}"])


def memory(args: argparse.Namespace) -> None:
    """The corpus is one JSON array on one line."""
    corpus, started = args.folder / "large.json", time.perf_counter()
    with storage.atomic_path(corpus) as partial, partial.open("w") as file:
        for index, source in enumerate(
            itertools.cycle(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
        ):
            chat = {"messages": [{"role": "assistant", "content": source.read_text("utf-8", "replace")}]}
            file.write(("," if index else "[") + json.dumps(chat))
            if file.tell() >= args.megabytes * 1e6:
                break
        file.write("]")
    try:
        report = trim(args, corpus)
    finally:
        corpus.unlink()
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    tokens, seconds = report["counted_tokens"] + report["held_out_tokens"], time.perf_counter() - started
    print(f"{args.megabytes:g} MB, {tokens:,} tokens: {seconds:.0f} s, at most {peak / 1e6:.0f} MB resident")


def main() -> None:
    stages = {stage.__name__: stage for stage in (replies, measure, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", choices=stages)
    parser.add_argument("--model", default="smollm2_1_7b:q4_0")
    parser.add_argument("--draft", default="smollm2_135m:q4_0")
    parser.add_argument("--folder", type=Path, help="default: one for the model in LOCALSPEC_HOME")
    parser.add_argument("--tokens", type=int, default=8000, help="of replies to count, for each domain")
    parser.add_argument("--min-coverage", type=float, default=0.85)
    parser.add_argument("--coverage-weight", type=float, default=0.3)
    parser.add_argument("--workloads", default="extraction,code,chat")
    parser.add_argument("--prompts", type=int, default=4, help="for each workload and repeat")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--max-tokens", type=int, default=112)
    parser.add_argument("--n-draft", type=int, help="always draft this many, instead of what pays")
    parser.add_argument("--megabytes", type=float, default=100)
    args = parser.parse_args()
    args.folder = args.folder or storage.home() / "trim-figures" / Path(args.model).name.replace(":", "-")
    stages[args.stage](args)


if __name__ == "__main__":
    main()
