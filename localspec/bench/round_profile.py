"""Where a round's time goes, and from that a projection to more cores."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from localspec.bench.compare import check_prompts, first_request
from localspec.bench.workloads import Prompt
from localspec.config.options import RequestOptions
from localspec.decode.loop import Decoder
from localspec.decode.request import Request
from localspec.engine import StepTimes, on_engine_thread
from localspec.errors import ConfigError
from localspec.session.session import Session

CORES = (4, 8, 16)
OUTSIDE = "Python and llama.cpp"


@dataclass
class Step:
    name: str
    seconds: float  # in a round
    steps: float  # in a round
    items: float  # in a step
    alone: float  # the share of its time that is on one thread


@dataclass
class Run:
    """The rounds of one mode at one count of threads."""

    decoder: Decoder
    threads: int
    times: StepTimes = field(default_factory=StepTimes)
    seconds: float = 0.0
    rounds: int = 0
    tokens: int = 0

    def steps(self) -> list[Step]:
        found, outside = [], self.seconds
        for name, (seconds, steps, items) in self.times.kinds().items():
            total, count = seconds.sum(), steps.sum()
            alone = seconds[:2].sum() / total if total else 0.0
            found.append(
                Step(name, total / self.rounds, count / self.rounds, items.sum() / max(count, 1), alone)
            )
            outside -= total
        found.append(Step(OUTSIDE, outside / self.rounds, 1, 1, 1))
        return sorted(found, key=lambda step: -step.seconds)

    def token_seconds(self, cores: int | None = None) -> float:
        """As measured, or if these cores shared each step's items and memory kept up with them."""
        total = self.seconds
        for seconds, _, _ in self.times.kinds().values():
            items = np.arange(1, len(seconds))
            turns = np.ceil(items / (cores or self.threads)) / np.ceil(items / self.threads)
            total += float(seconds[1:] @ (turns - 1))
        return total / self.tokens


def profile_rounds(
    loaded: Session, prompts: Sequence[Prompt], options: RequestOptions, advance: Callable[[int, int], None]
) -> tuple[Run, Run, Run]:
    """The method in force, plain decoding, and the method on one thread. They take turns on each prompt."""
    if not loaded.target.hook or loaded.target.knobs.gpu_layers:
        raise ConfigError("--profile times our kernels, which this run has off. Leave out gpu_layers.")
    check_prompts(loaded, prompts, options)
    threads = int(loaded.target.knobs.n_threads)
    runs = Run(loaded.decoder(), threads), Run(loaded.decoder(()), threads), Run(loaded.decoder(), 1)
    for index, prompt in enumerate(prompts):
        for turn in range(len(runs)):
            advance(index * len(runs) + turn, len(prompts) * len(runs))
            _reply(loaded, runs[(index + turn) % len(runs)], first_request(loaded, prompt, options))
    advance(1, 1)
    if not all(run.rounds for run in runs):
        raise ConfigError("Every reply ended at its first token. Use other prompts, or raise --max-tokens.")
    return runs


def _reply(loaded: Session, run: Run, request: Request) -> None:
    def decode() -> None:
        assert loaded.target.hook
        for model in loaded.models():
            model.set_threads(run.threads)
        while not (request.generated or request.finish_reason):
            run.decoder.advance(request)
        started, before = time.perf_counter(), request.generated
        with run.times.counting(loaded.target.hook):
            while not request.finish_reason:
                run.decoder.advance(request)
                run.rounds += 1
        run.seconds += time.perf_counter() - started
        run.tokens += request.generated - before

    on_engine_thread(decode, lambda: loaded.interrupt(True))
