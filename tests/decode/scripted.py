"""A scripted target and drafters on a simulated clock, to test the planner's choices exactly."""

import random

import numpy as np

from localspec.config.request import RequestOptions
from localspec.decode.loop import Decoder
from localspec.decode.planner import Planner
from localspec.decode.request import Request
from localspec.drafters.base import Drafter, Guess
from localspec.drafters.draft_model import DraftModel
from localspec.errors import EngineError

VOCAB = 50


def truth(tokens):
    """The target's next token. It depends on the last two and on the length, so a stale cache shows."""
    return (7 * tokens[-1] + 3 * tokens[-2] + len(tokens)) % VOCAB


def roll(tokens, salt):
    return random.Random(f"{salt}/{len(tokens)}/{tokens[-1]}").random()


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class Words:
    def piece(self, token):
        return b"%d " % token

    def is_end(self, token):
        return False


class ScriptedModel:
    """Sure, and right with the chance `accuracy`. A pass takes `first`, and `extra` for each more row."""

    n_vocab, context_length = VOCAB, 100_000

    def __init__(self, clock, first, extra, accuracy=1.0):
        self.clock, self.first, self.extra, self.accuracy = clock, first, extra, accuracy
        self.tokens, self.passes, self.broken = [], [], False

    def score(self, tokens, rows):
        if self.broken:
            raise EngineError("Broken.")
        self.tokens += tokens
        self.passes.append(len(tokens))
        self.clock.now += self.first + self.extra * (len(tokens) - 1)
        logits = np.zeros((rows, VOCAB), np.float32)
        for row in range(rows):
            seen = self.tokens[: len(self.tokens) - rows + row + 1]
            logits[row, (truth(seen) + (roll(seen, "model") >= self.accuracy)) % VOCAB] = 6
        return logits

    def rollback(self, length):
        del self.tokens[length:]


class Lookup(Drafter):
    """Free. Guesses where `knows(position)`, is right with the chance `accuracy`, and claims `confidence`."""

    def __init__(self, name="lookup", accuracy=1.0, confidence=0.9, knows=lambda position: True):
        self.name, self.accuracy, self.confidence, self.knows = name, accuracy, confidence, knows

    def begin(self, prompt):
        pass

    def guess(self, tokens, pending, sampler):
        seen = tokens + pending
        if not self.knows(len(seen)):
            return None
        return Guess((truth(seen) + (roll(seen, self.name) >= self.accuracy)) % VOCAB, self.confidence)


class Rig:
    """A target whose one-row pass takes 1 s, with a planner. `draft` is (first, extra, accuracy)."""

    def __init__(self, *free, extra_row=0.1, draft=None, max_draft=16, **options):
        self.clock = Clock()
        self.target = ScriptedModel(self.clock, 1.0, extra_row)
        self.draft = draft and ScriptedModel(self.clock, *draft)
        drafters = [*free, DraftModel(self.draft, VOCAB, self.draft.first)] if draft else free
        self.planner = Planner(drafters, 1.0, max_draft, clock=self.clock, **options)
        self.decoder = Decoder(self.target, self.planner, clock=self.clock)
        self.requests = 0

    def run(self, max_tokens=200, prompt_length=20):
        self.requests += 1
        prompt = random.Random(self.requests).choices(range(VOCAB), k=prompt_length)
        request = Request(prompt, RequestOptions(temperature=0, max_tokens=max_tokens), Words(), 100_000)
        while not request.finish_reason:
            self.decoder.advance(request)
        expected = list(prompt)
        for _ in range(max_tokens):
            expected.append(truth(expected))
        assert request.tokens == expected
        return request

    def speed(self, requests=1, **options):
        """Decoded tokens per simulated second. Plain decoding has 1."""
        stats = [self.run(**options).stats for _ in range(requests)]
        return sum(s.completion_tokens - 1 for s in stats) / sum(s.decode_seconds for s in stats)
