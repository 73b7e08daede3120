"""Times this checkout beside another, such as the last release, the two taking turns in one run.

python benchmarks/versus.py OTHER passes|prompt|busy|memory|start MODEL... [--repeats N] [--rows 1,4,8]

OTHER is a checkout with its kernels built. Each side runs this file as a worker, on its own package.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from pathlib import Path

CACHED, PROMPT_TOKENS, TURN_SECONDS = 256, 512, 0.25
QUESTIONS = ["Explain how a bicycle's gears work.", "Why do leaves change colour?", "Plan a day in Lisbon."]


class Worker:
    """Answers one JSON request a line. It uses only what both checkouts have."""

    def open_model(self, path, snapshots=0):
        from localspec.engine.knobs import Knobs

        try:
            from localspec.engine import LlamaModel
        except ImportError:  # the release has no facade
            from localspec.engine.model import LlamaModel

        self.model = LlamaModel(Path(path), Knobs(context_length=4096), 32, snapshots=snapshots)
        self.is_hybrid = bool(getattr(self.model, "state", None))  # the release has no such attribute

    def time_pass(self, cached, rows, outputs):
        """The median of as many as fit in a turn."""
        model, times = self.model, []
        tokens = [(7919 * i + 13) % model.n_vocab for i in range(cached + rows)]
        while sum(times) < TURN_SECONDS:
            if not (self.is_hybrid and cached):  # a hybrid cannot undo a whole pass, so it goes on
                model.rollback(cached)
            if len(model.tokens) < cached:
                model.score(tokens[len(model.tokens) : cached], 0)
            started = time.perf_counter()
            model.score(tokens[cached:], outputs)
            times.append(time.perf_counter() - started)
        return statistics.median(times)

    def open_runner(self, path, config):
        from localspec import Runner

        self.runner = Runner(path, speculative_config=config)

    def time_reply(self, question, seconds):
        """For a token, over a reply that is cut off after `seconds`."""
        times = []
        for _ in self.runner.stream([{"role": "user", "content": question}], temperature=0, max_tokens=256):
            times.append(time.perf_counter())
            if times[-1] - times[0] > seconds:
                break
        return (times[-1] - times[0]) / (len(times) - 1)

    def peak_bytes(self):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def workers(other):
    """Yields `ask(method, *arguments)`, which gives the other checkout's answer and then this one's."""
    with ExitStack() as stack:
        children = []
        for root in (other.resolve(), Path(__file__).resolve().parents[1]):
            home = stack.enter_context(tempfile.TemporaryDirectory())  # so that nothing learned earlier helps
            variables = os.environ | {"PYTHONPATH": str(root), "LOCALSPEC_HOME": home}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            children.append(
                stack.enter_context(subprocess.Popen([sys.executable, __file__], env=variables, **pipes))
            )

        def ask(*request):
            answers = []
            for child in children:
                time.sleep(0.03)  # the other side's threads stop spinning
                print(json.dumps(request), file=child.stdin, flush=True)
                answers.append(json.loads(child.stdout.readline()))
            return answers

        yield ask


@contextmanager
def one_busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as child:
        try:
            yield
        finally:
            child.kill()


def report(what, pairs):
    ratios = sorted(theirs / ours for theirs, ours in pairs)
    theirs, ours = (statistics.median(side) * 1e3 for side in zip(*pairs, strict=True))
    spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
    print(f"  {what}: other {theirs:.2f} ms, this {ours:.2f} ms, {statistics.median(ratios):.2f}x ({spread})")


def passes(given, path, draft):
    with workers(given.other) as ask:
        counts = [int(rows) for rows in given.rows.split(",")]
        ask("open_model", path, max(counts) - 1)
        for rows in counts:
            report(f"{rows} rows", [ask("time_pass", CACHED, rows, rows) for _ in range(given.repeats)])


def prompt(given, path, draft):
    with workers(given.other) as ask:
        ask("open_model", path)
        report("prompt", [ask("time_pass", 0, PROMPT_TOKENS, 1) for _ in range(given.repeats)])


def busy(given, path, draft):
    """Idle and busy replies alternate on one runner, so each starts with the threads that suited the last."""
    for config in ({"method": "none"}, {"method": "auto", "model": draft}):
        idle, disturbed = [], []
        with workers(given.other) as ask:
            ask("open_runner", path, config)
            for repeat in range(given.repeats):
                reply = "time_reply", QUESTIONS[repeat % len(QUESTIONS)], 3
                idle.append(ask(*reply))
                with one_busy_process():
                    disturbed.append(ask(reply[0], "Tell me more. " + reply[1], reply[2]))
        report(f"{config['method']}, a token when idle", idle)
        report(f"{config['method']}, a token when busy", disturbed)
        kept = [statistics.median(a[i] / b[i] for a, b in zip(idle, disturbed, strict=True)) for i in (0, 1)]
        print(f"  of the idle speed: other {kept[0]:.0%}, this {kept[1]:.0%}")


def memory(given, path, draft):
    with workers(given.other) as ask:
        ask("open_runner", path, {"method": "auto", "model": draft})
        ask("time_reply", " ".join(QUESTIONS * 12), 2)
        print("  peak: other {:.0f} MB, this {:.0f} MB".format(*(size / 1e6 for size in ask("peak_bytes"))))


def start(given, name):
    """From starting a warm `localspec run` to its first output. Both sides use the user's stored models."""
    command = [
        sys.executable,
        "-m",
        "localspec",
        "run",
        "-m",
        name,
        "--max-tokens",
        "24",
        "--temperature",
        "0",
    ]

    def seconds(root, bytecode, question):
        variables = os.environ | {"PYTHONPATH": str(root), "PYTHONPYCACHEPREFIX": bytecode}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started = time.perf_counter()
        with subprocess.Popen([*command, question], cwd=root, env=variables, **pipes) as child:
            first, taken = child.stdout.read(1), time.perf_counter() - started
            errors = child.communicate()[1]
        if child.returncode or not first:
            sys.exit(f"{root} gave no answer: {errors.decode()}")
        return taken

    with tempfile.TemporaryDirectory() as bytecode:
        roots = given.other.resolve(), Path(__file__).resolve().parents[1]
        pairs = [
            [seconds(root, bytecode, each) for root in roots]
            for each in islice(cycle(QUESTIONS), given.repeats + 1)
        ]
    report("first token", pairs[1:])  # the first pair fills the caches and passes the self-tests


def main():
    from localspec.models.fetch import fetch
    from localspec.models.ref import recommended_draft, resolve

    cases = {case.__name__: case for case in (passes, prompt, busy, memory, start)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path)
    parser.add_argument("case", choices=cases)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--rows", default="1,4,8")
    given = parser.parse_args()
    for name in given.models:
        print(name, flush=True)
        if given.case == "start":  # by name, so that each side chooses its own draft
            start(given, name)
            continue
        draft = recommended_draft(resolve(name)) if given.case in ("busy", "memory") else None
        cases[given.case](given, str(fetch(resolve(name))), draft and str(fetch(draft)))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main()
    else:
        worker = Worker()
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            print(json.dumps(getattr(worker, method)(*arguments)), flush=True)
