"""Records a model's replies, and then a draft's guesses at them. Only this part needs models."""

from collections.abc import Sequence
from contextlib import closing

from recording import Recording, Reply, row_key, sparse

from localspec.bench.workloads import Prompt
from localspec.config import build
from localspec.decode.loop import Decoder
from localspec.sampling.sampler import Sampler
from localspec.session.loading import load
from localspec.session.plan import Plan

SLOTS = 8  # replies at once, since rows that share a pass are cheaper
# At each position the two likeliest guesses are scored, so that a replay finds most rows that it rejects.
REJECTED_ROWS = {
    "method": "auto",
    "model": "none",
    "adaptive": False,
    "speculative_token_tree": "[(0,),(1,)]",
}


class Listener:
    """A target that keeps the rows that it scores."""

    def __init__(self, target) -> None:
        self._target, self.heard = target, []

    def __getattr__(self, name):
        return getattr(self._target, name)

    def score_parts(self, parts):
        before = [list(self._target.cached[part.slot]) for part in parts]
        results = self._target.score_parts(parts)
        for part, start, scored in zip(parts, before, results, strict=True):
            texts = []
            for token, parent in zip(
                part.tokens, part.parents or range(-1, len(part.tokens) - 1), strict=True
            ):
                texts.append([*(texts[parent] if parent >= 0 else start), token])
            for text, row in zip(texts[len(texts) - len(scored.logits) :], scored.logits, strict=True):
                self.heard.append((part.slot, row_key(text), sparse(row)))
        return results


def record(
    model: str, prompts: Sequence[Prompt], temperature: float, max_tokens: int, threads: int, every_row: bool
) -> Recording:
    """`every_row`: also those of rejected guesses."""
    knobs = {"n_parallel": SLOTS, "context_length": 1024, "n_threads": threads}
    plan = Plan.of(build.from_keywords(model, REJECTED_ROWS if every_row else {"method": "none"}, knobs))
    with closing(load(plan)) as session:
        target, replies, running = Listener(session.target), [], {}
        decoder = Decoder(target, session.decoder().planner, slots=session.slots)
        while len(replies) < len(prompts) or running:
            while len(replies) < len(prompts) and len(running) < session.slots:
                prompt = prompts[len(replies)]
                replies.append(
                    reply := Reply(prompt.workload, temperature, len(replies), 0, [], prompt.turns[0])
                )
                request = session.request(
                    [{"role": "user", "content": reply.prompt}], reply.options(max_tokens)
                )
                reply.prompt_length, reply.tokens = len(request.tokens), request.tokens
                running[request] = reply
            decoder.advance(*running)
            by_slot = {decoder._scheduler.slot[request]: reply for request, reply in running.items()}
            for slot, key, row in target.heard:
                by_slot[slot].rows[key] = row
            target.heard.clear()
            running = {request: reply for request, reply in running.items() if not request.finish_reason}
        vocabulary, tokens = session.target.vocabulary, range(session.target.n_vocab)
        pieces = [vocabulary.piece(token).decode("latin-1") for token in tokens]
        return Recording(model, max_tokens, pieces, list(filter(vocabulary.is_end, tokens)), replies)


def add_guesses(recording: Recording, method: str, draft: str, windows: Sequence[int], threads: int) -> None:
    """The draft's guess at each token of each reply, after it has read each window of the prompt."""
    config, knobs = {"method": method, "model": draft}, {"context_length": 1024, "n_threads": threads}
    with closing(load(Plan.of(build.from_keywords(recording.model, config, knobs)))) as session:
        recording.drafter = method
        for reply in recording.replies:
            prompt, options = reply.tokens[: reply.prompt_length], reply.options(recording.max_tokens)
            for window in sorted({min(window, len(prompt)) for window in windows}):
                session.draft.rollback(0)
                (drafter,), sampler = session.speculator.drafters(method), Sampler(options, prompt)
                drafter.introduce(
                    session.request([{"role": "user", "content": reply.prompt}], options).conversation
                )
                drafter.begin(prompt)
                drafter.skip(prompt, window)
                sampler.runners_up, guesses = 3, []
                for end in range(len(prompt), len(reply.tokens)):
                    guess = drafter.guess(reply.tokens[:end], [], sampler)
                    guesses.append(guess and [guess[:2], *guess.others])
                    sampler.commit(reply.tokens[end])
                reply.guesses[str(window)] = guesses
