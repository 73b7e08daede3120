"""Drives a head as the decode loop does, and compares each of its guesses with a reference."""

import random
from contextlib import contextmanager

import numpy as np
from tiny import N_VOCAB

from localspec.engine.knobs import Knobs
from localspec.engine.llama.model import LlamaModel
from localspec.engine.protocol import Part, common_prefix

SLOTS = 2


class Recorder:
    """Stands in for a sampler, to see a drafter's logits."""

    def guess(self, logits, pending):
        self.logits = logits.copy()
        return int(logits.argmax()), 1.0, ()


@contextmanager
def loaded(path, **options):
    knobs = Knobs(n_threads=1, context_length=256, n_batch=48)
    target = LlamaModel(path, knobs, 8, slots=SLOTS, branches=2, **options)
    try:
        yield target
    finally:
        target.close()


@contextmanager
def opened(method, path, target_path, **knobs):
    with loaded(target_path, load_mtp=path == target_path) as target:
        head = method.open_head(path, target, Knobs(**knobs))
        try:
            yield target, head
        finally:
            head.close()


def some_tokens(count, seed=0):
    return random.Random(seed).choices(range(4, N_VOCAB), k=count)


def distance(found, wanted):
    assert (np.isfinite(found) == np.isfinite(wanted)).all()
    return float(np.abs(found[np.isfinite(found)] - wanted[np.isfinite(found)]).max())


class Session:
    """One slot's requests. `seen` has (tokens, pending, logits) of every guess."""

    def __init__(self, target, head, slot=0):
        self.target, self.slot, self.drafter = target, slot, head.drafter(slot)
        self.depth, self.seen, self.rng = head.depth or 4, [], random.Random(slot)

    def start(self, prompt, read=True):
        self.drafter.begin(prompt)
        self.target.rollback(common_prefix(self.target.cached[self.slot], prompt[:-1]), self.slot)
        fresh = prompt[len(self.target.cached[self.slot]) :]
        states = self.target.score_parts([Part(self.slot, fresh, 1)])[0].states
        self.drafter.absorb(len(prompt) - len(states), states)
        if read:
            self.drafter.read(list(prompt))
        self.tokens = [*prompt, self.token()]

    def token(self):
        return self.rng.randrange(4, N_VOCAB)

    def guess(self, *pending):
        recorder = Recorder()
        if self.drafter.guess(self.tokens, list(pending), recorder):
            self.seen.append((list(self.tokens), pending, recorder.logits))
            return recorder.logits
        return None

    def verify(self, accepted, rejected=()):
        """The target scores a tree, in which the accepted tokens are the side branch."""
        tree = [self.tokens[-1], *rejected, *accepted]
        parents = [-1, *range(len(tree) - 1)]
        if accepted:
            parents[1 + len(rejected)] = 0
        path = [0, *range(1 + len(rejected), len(tree))]
        scored = self.target.score_parts([Part(self.slot, tree, len(tree), parents)])[0]
        self.target.keep_branch(self.slot, path[-1])
        self.drafter.absorb(len(self.tokens) - 1, scored.states[path])
        self.tokens += [*accepted, self.token()]
        return scored.logits.copy()

    def round(self):
        """Guesses along three branches in any order, with prefixes left out, and then keeps a part of one."""
        a, b, c, d, e = (self.token() for _ in range(5))
        branches = [(a, b, c), (a, d), (e, b)]
        paths = [branch[:depth] for branch in branches for depth in range(self.depth)]
        for path in self.rng.sample(paths, self.rng.choice([0, 2, 5, 5])):
            assert self.drafter.unread(self.tokens, list(path)) >= 1
            assert self.guess(*path) is not None
        return self.verify(self.rng.choice(branches)[: self.rng.randrange(4)], (self.token(), b))


def converse(target, head):
    """Two slots take turns. Each then gets a prompt that starts like its last, and that one again."""
    sessions, logits = [Session(target, head, slot) for slot in range(SLOTS)], []
    prompts = [some_tokens(55), some_tokens(1, seed=1)]
    for rounds, read in ((5, True), (3, False), (2, True)):
        for session, prompt in zip(sessions, prompts, strict=True):
            session.start(prompt, read)
        logits += [session.round() for _ in range(rounds) for session in sessions]
        for session in sessions:
            session.drafter.finish(session.tokens)
        if read:
            prompts = [[*each.tokens[:-4], *some_tokens(6, seed=2)] for each in sessions]
    return [guess for session in sessions for guess in session.seen], logits


def assert_matches(seen, reference, tolerance, faults):
    """Every guess is within the tolerance, and with each fault some guess is five times past it."""
    assert len(seen) > 30
    assert max(distance(logits, reference.logits(*asked)) for *asked, logits in seen) < tolerance
    for fault in faults:
        far = (distance(logits, reference.logits(*asked, fault)) > 5 * tolerance for *asked, logits in seen)
        assert any(far), fault
