"""Throughput of `localspec serve` beside llama-server, each with four slots and four `openai` clients.

Both get the same file, threads, context and flash attention, and decode greedily. Each repeat starts each
server anew, so none has seen its prompts, and only one runs at a time. The order alternates.
Speed is completion tokens over wall time, prompts included. Exits with 1 if an answer of localspec's
differs from its solo plain run.
"""

import argparse
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openai
from serving import client_of, serving

from localspec import LocalSpecError, Runner
from localspec.bench.server_process import ServerProcess, find_binary
from localspec.bench.workloads import Prompt, read_prompts
from localspec.machine import cpu_name, physical_cores
from localspec.models.fetch import fetch
from localspec.models.ref import resolve

CLIENTS = 4
WARM_UP = [Prompt("warm-up", (f"Count from {start} upwards.",)) for start in range(CLIENTS)]


@dataclass
class Run:
    seconds: float
    answers: list[Any]  # of every turn, in the order of the prompts

    @property
    def tokens(self) -> int:
        return sum(answer.usage.completion_tokens for answer in self.answers)

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


def run_clients(client: openai.OpenAI, prompts: list[Prompt], max_tokens: int) -> Run:
    """A client that has finished one conversation takes the next."""

    def converse(prompt: Prompt) -> list[Any]:
        messages, answers = [], []
        for turn in prompt.turns:
            messages.append({"role": "user", "content": turn})
            create = client.chat.completions.create
            answers.append(create(model="default", messages=messages, temperature=0, max_tokens=max_tokens))
            messages.append({"role": "assistant", "content": answers[-1].choices[0].message.content})
        return answers

    with ThreadPoolExecutor(CLIENTS) as clients:
        started = time.perf_counter()
        answers = [answer for conversation in clients.map(converse, prompts) for answer in conversation]
        return Run(time.perf_counter() - started, answers)


def measure(client: openai.OpenAI, prompts: list[Prompt], max_tokens: int) -> Run:
    run_clients(client, WARM_UP, min(8, max_tokens))
    return run_clients(client, prompts, max_tokens)


def run_ours(options: argparse.Namespace, prompts: list[Prompt]) -> Run:
    knobs = ("--threads", options.threads, "--context-length", options.context_length, "--flash-attn")
    draft = ["-d", options.draft] * bool(options.draft)
    with serving("-m", options.model, "--n-parallel", CLIENTS, *knobs, *draft) as server:
        return measure(server.client, prompts, options.max_tokens)


def run_theirs(options: argparse.Namespace, prompts: list[Prompt]) -> Run:
    values = {
        "--model": fetch(resolve(options.model)),
        "--threads": options.threads,
        "--threads-batch": options.threads,
        "--parallel": CLIENTS,
        "--ctx-size": CLIENTS * options.context_length,
        "--flash-attn": "on",
        "--gpu-layers": 0,
        "--fit": "off",
    }
    arguments = [*(str(word) for pair in values.items() for word in pair), "--no-webui"]
    with closing(ServerProcess(options.llama_server, arguments)) as server, client_of(server._port) as client:
        return measure(client, prompts, options.max_tokens)


def solo_runs(options: argparse.Namespace, prompts: list[Prompt]) -> list[tuple[list[int], str]]:
    knobs = {"n_threads": options.threads, "context_length": options.context_length}
    solos = []
    with Runner(options.model, speculative_config={"method": "none"}, **knobs) as runner:
        for prompt in prompts:
            messages = []
            for turn in prompt.turns:
                messages.append({"role": "user", "content": turn})
                result = runner.chat(messages, temperature=0, max_tokens=options.max_tokens)
                messages.append({"role": "assistant", "content": result.text})
                solos.append((result.token_ids, result.logits_digest))
    return solos


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", type=Path, required=True, metavar="PATH")
    parser.add_argument("-m", "--model", default="smollm2_1_7b")
    parser.add_argument("-d", "--draft", help="localspec's draft, or none. Default: the recommended one.")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="Default: those of `localspec bench`.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=physical_cores())
    parser.add_argument("--context-length", type=int, default=2048, help="of each slot")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    options.llama_server = find_binary(options.llama_server)
    prompts = list({prompt.turns: prompt for prompt in read_prompts(options.prompts)}.values())
    print(f"{options.model}, {len(prompts)} conversations, {options.threads} threads of {cpu_name()}")

    ours: list[Run] = []
    theirs: list[Run] = []
    for repeat in range(options.repeats):
        for runs, run in [(ours, run_ours), (theirs, run_theirs)][:: -1 if repeat % 2 else 1]:
            runs.append(run(options, prompts))
        for name, last in (("localspec", ours[-1]), ("llama-server", theirs[-1])):
            read = sum(
                a.usage.prompt_tokens - a.usage.prompt_tokens_details.cached_tokens for a in last.answers
            )
            work = f"{last.tokens} tokens in {last.seconds:.1f} s, {read} prompt tokens read"
            print(f"repeat {repeat + 1}  {name:12} {last.speed:6.1f} tokens/s  ({work})", flush=True)

    ratios = [own.speed / other.speed for own, other in zip(ours, theirs, strict=True)]
    own, other = (statistics.median(run.speed for run in runs) for runs in (ours, theirs))
    print(f"Medians: localspec {own:.1f} tokens/s, llama-server {other:.1f} tokens/s")
    print(f"Ratio: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})", flush=True)
    solos = solo_runs(options, prompts)
    equal = [
        (answer.choices[0].token_ids, answer.logits_digest) == solo
        for run in ours
        for answer, solo in zip(run.answers, solos, strict=True)
    ]
    print(f"{sum(equal)} of {len(equal)} localspec answers equal their solo plain run, in tokens and logits.")
    sys.exit(not all(equal))


if __name__ == "__main__":
    try:
        main()
    except (LocalSpecError, openai.OpenAIError) as error:
        sys.exit(f"error: {error}")
