"""Plays the decode loop's part for a head on a real target, and records the logits of its guesses."""

import random
from contextlib import contextmanager
from importlib import import_module

from tiny import N_VOCAB

from localspec.engine.knobs import Knobs
from localspec.engine.llama.model import LlamaModel
from localspec.engine.protocol import Part


@contextmanager
def opened(method, path, target_path, slots=1, **knobs):
    target = LlamaModel(target_path, Knobs(n_threads=1), slots=slots)
    try:
        head = import_module(f"localspec.heads.{method}").open_head(path, target, Knobs(**knobs))
        try:
            yield head, target
        finally:
            head.close()
    finally:
        target.close()


def random_tokens(count, seed):
    return random.Random(seed).choices(range(N_VOCAB), k=count)


def states_of(target, tokens):
    """At every position, from the target's last slot."""
    slot, every_row = len(target.cached) - 1, target.tap.every_row
    target.rollback(0, slot)
    target.tap.every_row = True
    states = target.score_parts([Part(slot, tokens, 1)])[0].states
    target.tap.every_row = every_row
    return states


class Spy:
    """Stands in for the sampler."""

    def guess(self, logits, pending):
        self.logits = logits.copy()
        return int(logits.argmax()), 0.5


class Reply:
    """A request whose tokens are all known in advance. The target had cached the first `reused`."""

    def __init__(self, drafter, target, script, prompt_length, reused=0):
        self.drafter, self.script, self.tokens = drafter, script, script[:prompt_length]
        self.states = states_of(target, script)
        drafter.begin(self.tokens)
        first = reused if target.tap.every_row else prompt_length - 1
        for start in range(first, prompt_length, 200):
            drafter.absorb(start, self.states[start : min(start + 200, prompt_length)].copy())

    def first_token(self):
        self.tokens.append(self.script[len(self.tokens)])
        return self

    def verify(self, emitted):
        known = len(self.tokens)
        self.tokens += self.script[known : known + emitted]
        self.drafter.absorb(known - 1, self.states[known - 1 : known - 1 + emitted].copy())

    def ask(self, pending):
        """The logits, and the reference's arguments for them."""
        spy = Spy()
        assert self.drafter.guess(self.tokens, pending, spy)
        return spy.logits, (self.states[: len(self.tokens) - 1], list(self.tokens), pending)

    def rounds(self, count, seed):
        """Asks for branches in any order around the true continuation, and skips some rounds."""
        rng = random.Random(seed)
        for _ in range(count):
            (right, then), wrong = self.script[len(self.tokens) :][:2], rng.randrange(N_VOCAB)
            branches = [[], [right], [wrong], [right, then], [wrong, then], [right, wrong]]
            if rng.random() < 0.8:
                yield from map(self.ask, rng.sample(branches, 4))
            self.verify(rng.randint(1, 3))
