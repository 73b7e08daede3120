"""Runs the real decode loop, planner and model-free drafters on a recording, with a simulated clock."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np
from recording import FLOOR, Recording, Reply, row_key

from localspec.config.methods import MODEL_FREE
from localspec.config.settings import SpeculativeSettings
from localspec.decode.loop import Decoder
from localspec.decode.request import Request
from localspec.decode.result import Promise
from localspec.drafters.base import CostlyDrafter, Guess
from localspec.engine.protocol import Scored, common_prefix
from localspec.planner import learned
from localspec.planner.round import Limits
from localspec.planner.search import Planner

# Milliseconds of a pass by its rows, and of a 135M draft's step, for SmolLM2 1.7B at Q4_K_M on two cores.
# They are rounded and partly interpolated: they stand for kinds of CPU, from cheap rows to costly ones.
CPUS = {
    "zen5": ({1: 34, 4: 36, 8: 48, 16: 85, 128: 600}, 3.5),
    "zen2": ({1: 35, 2: 37, 4: 57, 8: 106, 16: 205, 128: 1550}, 4.5),
    "skylake": ({1: 70, 2: 81, 4: 105, 8: 164, 16: 247, 128: 1800}, 9.0),
    "zen1": ({1: 93, 4: 215, 8: 373, 128: 5400}, 12.0),
}
NOISE = 0.05  # of each timing
PLANNING = 0.0004  # seconds of Python for each position at which the free drafters guess
DRAFT_ROW = 0.25  # of its step: each further token that a draft reads
MAX_DRAFT = 16


class Machine:
    """The clock, and the costs that advance it. `size`: of the target, over that of SmolLM2 1.7B."""

    def __init__(self, cpu: str, size: float) -> None:
        passes, step = CPUS[cpu]
        self._rows, self._seconds = list(passes), [size * ms / 1000 for ms in passes.values()]
        self.step, self.now, self._chance = step / 1000, 0.0, random.Random(0)

    def __call__(self) -> float:
        return self.now

    def pass_seconds(self, rows: int) -> float:
        return float(np.interp(rows, self._rows, self._seconds))

    def spend(self, seconds: float) -> None:
        """Long work averages its noise out."""
        self.now += seconds * self._chance.gauss(1, NOISE * min(1, (self._seconds[0] / seconds) ** 0.5))


class Replayed:
    """A target that gives the recorded rows. One that was never recorded is empty, and teaches nothing."""

    max_rows, max_branches, context_length = MAX_DRAFT + 1, 4, 1 << 20

    def __init__(self, recording: Recording, machine: Machine) -> None:
        self.n_vocab, self.cached, self.reply = len(recording.pieces), [[]], recording.replies[0]
        self._machine, self._texts = machine, []
        self._logits = np.full((self.max_rows, self.n_vocab), FLOOR, np.float32)
        self._written = []

    def score_parts(self, parts):
        ((_, tokens, rows, parents),) = parts
        self._machine.spend(self._machine.pass_seconds(len(tokens)))
        for at, ids in enumerate(self._written):
            self._logits[at, ids] = FLOOR
        unscored = len(tokens) - rows
        before, self._texts, self._written = self.cached[0] + tokens[:unscored], [], []
        for at, (token, parent) in enumerate(
            zip(tokens[unscored:], parents or range(-1, rows - 1), strict=True)
        ):
            self._texts.append([*(self._texts[parent] if parent >= 0 else before), token])
            ids, logits = self.reply.rows.get(row_key(self._texts[-1]), ([0], [np.inf]))
            self._logits[at, ids] = logits
            self._written.append(ids)
        if not parents:
            self.cached[0] += tokens
        return [Scored(self._logits[:rows])]

    def keep_branch(self, slot, last):
        self.cached[0][:] = self._texts[last]

    def rollback(self, length, slot=0):
        del self.cached[0][length:]

    def share(self, source, slot, length):
        self.rollback(length)


class ReplayedDraft(CostlyDrafter):
    """Gives the recorded guesses. After a wrong token, where only its confidence matters, it names no token
    of the reply. `flaw` makes it useless, by guessing wrong, or costly, by taking as long as the target.
    """

    can_skip = True

    def __init__(self, name: str, target: Replayed, machine: Machine, flaw: str | None) -> None:
        self.name, self._target, self._machine, self._useless = name, target, machine, flaw == "useless"
        self.step_seconds = machine.pass_seconds(1) if flaw == "costly" else machine.step
        self._read, self._skipped = [], 0

    def begin(self, prompt):
        self._read = [] if self._skipped else self._read[: common_prefix(self._read, prompt[:-1])]
        self._skipped = 0

    def unread(self, tokens, pending):
        text = tokens + pending
        settled = max(min(len(self._read), len(tokens)) - MAX_DRAFT - 1, 0)
        return len(text) - settled - common_prefix(self._read[settled:], text[settled:-1])

    def skip(self, tokens, keep):
        self._skipped += self.unread(tokens, []) - keep
        self._read = tokens[:-keep]

    def read(self, tokens):
        self._machine.spend(self.step_seconds * (1 + DRAFT_ROW * (self.unread(tokens, []) - 1)))
        self._read = list(tokens)

    def guess(self, tokens, pending, sampler):
        text, reply = tokens + pending, self._target.reply
        self.read(text)
        kept = reply.prompt_length - self._skipped
        window = min(reply.guesses, key=lambda window: abs(math.log(int(window) / max(kept, 1))))
        guesses = reply.guesses[window]
        if not (guess := guesses[min(len(text) - reply.prompt_length, len(guesses) - 1)]):
            return None
        shift = 997 * (self._useless or reply.tokens[len(tokens) : len(text)] != pending)
        (token, confidence), *others = (((t + shift) % self._target.n_vocab, p) for t, p in guess)
        return Guess(token, confidence, tuple(others[: sampler.runners_up]))


class Pinned(Request):
    """A request that follows its recording even where the rounded logits would draw another token."""

    def __init__(self, reply: Reply, recording: Recording) -> None:
        prompt = reply.tokens[: reply.prompt_length]
        super().__init__(
            prompt,
            reply.options(recording.max_tokens),
            recording,
            Replayed.context_length,
            promise=lambda: Promise(True, 0, False),
        )
        self.sampler.pick = lambda *_: reply.tokens[len(self.tokens)]


class TimedPlanner(Planner):
    """Pays for its own Python, which the simulated clock would miss."""

    def _expand(self, *arguments):
        self._clock.spend(PLANNING)
        return super()._expand(*arguments)


class Outcome(NamedTuple):
    workload: str
    tokens: int  # decoded
    passes: int
    plain: float  # seconds of decoding them plainly
    seconds: float
    whole: float  # the whole request's speed over plain


def replay(
    recording: Recording,
    machine: Machine,
    free: Sequence[str] = MODEL_FREE,
    draft: str | None = None,
    processes: bool = False,
    stored: Path | None = None,
) -> Iterator[Outcome]:
    """draft: "vetted", "named", "useless" or "costly". processes: one for each reply, sharing `stored`."""
    decoder = None
    for reply in recording.replies:
        if processes or not decoder:
            target, settings = Replayed(recording, machine), SpeculativeSettings()
            team = [
                import_module(f"localspec.drafters.{m}").for_slots(settings, 1, recording)[0] for m in free
            ]
            team += [ReplayedDraft(recording.drafter, target, machine, draft)] if draft else []
            limits = Limits(MAX_DRAFT, branches=target.max_branches, rows=target.max_rows)
            planner = TimedPlanner(
                [team], machine.pass_seconds(1), limits, vetted=draft == "vetted", clock=machine
            )
            if stored:
                learned.recall(planner, stored)
            decoder = Decoder(target, planner, clock=machine)
        target.reply, request = reply, Pinned(reply, recording)
        while not request.finish_reason:
            decoder.advance(request)
        if stored:
            learned.remember(planner, stored)
        stats = request.stats
        chunks, rest = divmod(stats.prompt_tokens - stats.cached_tokens, 128)
        reading = chunks * machine.pass_seconds(128) + (machine.pass_seconds(rest) if rest else 0)
        plain = (stats.completion_tokens - 1) * machine.pass_seconds(1)
        whole = (reading + plain) / (stats.prefill_seconds + stats.decode_seconds)
        yield Outcome(
            reply.workload,
            stats.completion_tokens - 1,
            stats.spec_verify_ct,
            plain,
            stats.decode_seconds,
            whole,
        )


def summary(outcomes: Sequence[Outcome]) -> dict[str, float]:
    """Decoding speed over plain for each workload, their geometric mean, and the whole requests' speeds."""
    totals = defaultdict(lambda: np.zeros(2))
    for outcome in outcomes:
        totals[outcome.workload] += outcome.plain, outcome.seconds
    ratios = {workload: plain / seconds for workload, (plain, seconds) in totals.items() if seconds}
    wholes = [outcome.whole for outcome in outcomes]
    return ratios | {"overall": _mean(ratios.values()), "whole": _mean(wholes), "worst": min(wholes)}


def _mean(ratios) -> float:
    return float(np.exp(np.log(list(ratios)).mean()))
