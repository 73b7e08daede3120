"""A scripted target and drafters on a simulated clock, to test the planner's choices exactly."""

import random
from types import MappingProxyType

import numpy as np

from localspec.config.options import RequestOptions
from localspec.decode.loop import Decoder
from localspec.decode.request import Request
from localspec.decode.result import Promise
from localspec.drafters.base import Drafter, Guess
from localspec.drafters.draft_model import DraftModel
from localspec.engine.protocol import Scored
from localspec.errors import EngineError
from localspec.planner.round import Limits
from localspec.planner.search import Planner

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


def promise():
    return Promise(True, 1, False)


class Words:
    def piece(self, token):
        return b"%d " % token

    ends, control_ids = (), MappingProxyType({})

    def is_end(self, token):
        return False


class ScriptedModel:
    """Right with the chance `accuracy`, by a `lead`. A pass takes `first`, and `extra` for each more row."""

    n_vocab, context_length = VOCAB, 100_000

    def __init__(self, clock, first, extra, accuracy=1.0, lead=6):
        self.clock, self.first, self.extra, self.accuracy, self.lead = clock, first, extra, accuracy, lead
        self.tokens, self.passes, self.broken = [], [], False
        self.skipped = lambda: 0  # tokens that its drafter left out, which `truth` must still count

    def score(self, tokens, rows):
        if self.broken:
            raise EngineError("Broken.")
        self.tokens += tokens
        self.passes.append(len(tokens))
        self.clock.now += self.first + self.extra * (len(tokens) - 1)
        logits = np.zeros((rows, VOCAB), np.float32)
        for row in range(rows):
            seen = [0] * self.skipped() + self.tokens[: len(self.tokens) - rows + row + 1]
            logits[row, (truth(seen) + (roll(seen, "model") >= self.accuracy)) % VOCAB] = self.lead
        return logits

    def score_with(self, slots, tokens):
        self.clock.now -= (len(slots) - 1) * (self.first - self.extra)
        return [slot.score(own, 1)[0] for slot, own in zip(slots, tokens, strict=True)]

    def rollback(self, length):
        del self.tokens[length:]


class ScriptedTarget(ScriptedModel):
    """Always right. It has slots and trees, and refuses what the real one would."""

    max_rows, max_branches = 1000, 64

    def __init__(self, clock, extra, slots):
        super().__init__(clock, 1.0, extra)
        self.cached, self.trees, self.parts = [self.tokens] + [[] for _ in range(slots - 1)], {}, []

    def score_parts(self, parts):
        assert not self.trees
        self.parts.append(parts)
        self.passes.append(sum(len(part.tokens) for part in parts))
        self.clock.now += self.first + self.extra * (self.passes[-1] - 1)
        scored = []
        for slot, tokens, rows, parents in parts:
            unscored = len(tokens) - rows
            before, texts = self.cached[slot] + tokens[:unscored], []
            for token, parent in zip(tokens[unscored:], parents or range(-1, rows - 1), strict=True):
                texts.append([*(texts[parent] if parent >= 0 else before), token])
            logits = np.zeros((rows, VOCAB), np.float32)
            for row, text in zip(logits, texts, strict=True):
                row[truth(text)] = 6
            if parents:
                self.trees[slot] = texts
            else:
                self.cached[slot] += tokens
            scored.append(Scored(logits))
        return scored

    def keep_branch(self, slot, last):
        self.cached[slot][:] = self.trees.pop(slot)[last]

    def rollback(self, length, slot=0):
        self.trees.pop(slot, None)
        del self.cached[slot][length:]

    def share(self, source, slot, length):
        self.cached[slot][:] = self.cached[source][:length]


class Torn(Drafter):
    """Free. The truth is its first guess or its runner-up, at even odds."""

    name = "torn"

    def begin(self, prompt):
        pass

    def guess(self, tokens, pending, sampler):
        seen = tokens + pending
        pair = [truth(seen), (truth(seen) + 1) % VOCAB][:: 1 if roll(seen, "torn") < 0.5 else -1]
        return Guess(pair[0], 0.5, ((pair[1], 0.49),)[: sampler.runners_up])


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
    """A target whose one-row pass takes 1 s, with a planner. `draft` is a ScriptedModel's arguments."""

    def __init__(self, *free, extra_row=0.1, draft=None, slots=1, vetted=False, **limits):
        self.clock = Clock()
        self.target = ScriptedTarget(self.clock, extra_row, slots)
        drafts = [draft and ScriptedModel(self.clock, *draft) for _ in range(slots)]
        self.draft = drafts[0]
        teams = [[*free, DraftModel(model, VOCAB, model.first)] if model else free for model in drafts]
        for model, team in zip(drafts, teams, strict=True) if draft else ():
            model.skipped = lambda reader=team[-1]._reader: -reader.length([], [])
        self.planner = Planner(teams, 1.0, Limits(**limits), vetted=vetted, clock=self.clock)
        self.decoder = Decoder(self.target, self.planner, slots=slots, prompt_chunk=1000, clock=self.clock)
        self.requests = 0

    def request(self, max_tokens=200, prompt_length=20, prefix=()):
        self.requests += 1
        prompt = [*prefix, *random.Random(self.requests).choices(range(VOCAB), k=prompt_length)]
        return Request(
            prompt, RequestOptions(temperature=0, max_tokens=max_tokens), Words(), 100_000, promise=promise
        )

    def run(self, max_tokens=200, prompt_length=20):
        return self.serve([self.request(max_tokens, prompt_length)])[0]

    def serve(self, requests):
        while queue := [request for request in requests if not request.finish_reason]:
            running = queue[: self.decoder.slots]
            assert not self.decoder.advance(*running)
        for request in requests:
            expected = request.tokens[: request.stats.prompt_tokens]
            for _ in range(request.options.max_tokens):
                expected.append(truth(expected))
            assert request.tokens == expected
        return requests

    def speed(self, requests=1, **options):
        """Decoded tokens per simulated second. Plain decoding has 1."""
        stats = [self.run(**options).stats for _ in range(requests)]
        return sum(s.completion_tokens - 1 for s in stats) / sum(s.decode_seconds for s in stats)
