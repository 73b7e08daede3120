"""The universal drafter between real tokenizers, with a draft model whose predictions are scripted."""

from contextlib import ExitStack, closing
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from other_tokenizers import write_other
from tiny import EOS, N_VOCAB

from localspec.config.options import RequestOptions
from localspec.drafters.base import Conversation
from localspec.drafters.bridge import Bridge
from localspec.drafters.habits import Habits
from localspec.drafters.universal import Universal
from localspec.engine.knobs import Knobs
from localspec.engine.llama.model import LlamaModel
from localspec.errors import EngineError
from localspec.sampling.sampler import Sampler

KINDS = ("tiny", "wide", "sentencepiece")
PAIRS = list(permutations(KINDS, 2))
GREEDY = RequestOptions(temperature=0)
HELLO = [{"role": "user", "content": "Hello"}]


class Scripted:
    """A draft model. `predict(tokens)` gives the chances of the next token."""

    n_vocab, context_length = N_VOCAB, 1000

    def __init__(self, predict):
        self.tokens, self.predict, self.passes, self.read = [], predict, 0, 0

    def rollback(self, length):
        del self.tokens[length:]

    def score(self, tokens, rows):
        assert rows <= len(tokens) > 0
        self.tokens += tokens
        self.passes, self.read = self.passes + 1, self.read + len(tokens)
        logits = np.full((rows, N_VOCAB), -40, np.float32)
        for row in range(rows):
            for token, chance in self.predict(self.tokens[: len(self.tokens) - rows + 1 + row]).items():
                logits[row, token] = np.log(chance)
        return logits


@pytest.fixture(scope="module")
def bridges(tiny, tmp_path_factory):
    """For each draft and target."""
    folder = tmp_path_factory.mktemp("other")
    paths = {kind: write_other(folder / f"{kind}.gguf", kind) for kind in KINDS[1:]} | {"tiny": tiny()}
    with ExitStack() as stack:
        loaded = {
            k: stack.enter_context(closing(LlamaModel(p, Knobs(n_threads=1)))) for k, p in paths.items()
        }
        yield {(d, t): Bridge(loaded[d], loaded[t]) for d, t in PAIRS}


def started(bridge, predict, messages=HELLO, options=GREEDY):
    """A drafter at the start of a reply, its model, and a stand-in for the target's prompt."""
    drafter = Universal(model := Scripted(predict), bridge, Habits(), 1.0)
    drafter.introduce(Conversation(messages, options))
    drafter.begin(prompt := bridge.target.split(b"prompt\n"))
    return drafter, model, prompt


def by_text(bridge, script):
    """Predictions from a table: the end of the text so far, then the chances of the next pieces."""

    def predict(tokens):
        text = bridge.draft.join(tokens)
        pieces = next((pieces for end, pieces in script.items() if text.endswith(end)), {b"!": 1})
        return {bridge.draft.ids[piece]: chance for piece, chance in pieces.items()}

    return predict


@pytest.mark.parametrize(("draft", "target"), PAIRS)
@pytest.mark.parametrize("ahead", [1, 4])
def test_a_draft_that_knows_the_text_guesses_nearly_every_token_of_the_target(bridges, draft, target, ahead):
    bridge = bridges[draft, target]
    text = b"So the quick brown foxes in 2024.\n\nA theory:\n    it's water, "
    text += "日本, é🙂 and people.\n\nOK".encode()
    own = bridge.chat_prompt(Conversation(HELLO, GREEDY)) + bridge.draft.split(text)

    def predict(tokens):
        known = len(tokens) < len(own) and tokens == own[: len(tokens)]
        return {own[len(tokens)]: 1} if known else dict.fromkeys(range(40, 50), 0.1)

    drafter, model, prompt = started(bridge, predict)
    reply, guesses = bridge.target.split(text), []
    for at in range(len(reply)):
        known = at - at % ahead
        guesses.append(drafter.guess(prompt + reply[:known], reply[known:at], Sampler(GREEDY, prompt)).token)
    missed = [
        bridge.target.pieces[token] for token, guess in zip(reply, guesses, strict=True) if guess != token
    ]
    assert len(missed) <= len(reply) / 10, missed  # those that take more passes than a guess may
    assert model.passes <= 1.25 * len(bridge.draft.split(text))


def test_confidence_is_that_of_the_pieces_that_spell_a_token(bridges):
    bridge = bridges["tiny", "wide"]
    script = {b"x": {b"1": 0.8, b"7": 0.2}, b"x1": {b"4": 0.75, b"!": 0.25}}
    drafter, _, prompt = started(bridge, by_text(bridge, script))
    sampler, ids = Sampler(GREEDY, prompt), bridge.target.ids
    sampler.runners_up = 2
    guess = drafter.guess([*prompt, ids[b"x"]], [], sampler)
    assert guess.token == ids[b"14"]
    assert dict([guess[:2], *guess.others]) == pytest.approx(
        {ids[b"14"]: 0.6, ids[b"1"]: 0.2, ids[b"7"]: 0.2}, abs=0.1
    )


def test_what_the_target_would_have_joined_to_its_last_token_is_unlikely(bridges):
    bridge = bridges["tiny", "wide"]
    drafter, _, prompt = started(bridge, by_text(bridge, {b".": {b"\n": 0.8, b"x": 0.2}}))
    guess = drafter.guess([*prompt, bridge.target.ids[b"."]], [], Sampler(GREEDY, prompt))
    assert bridge.target.pieces[guess.token] == b"x"


def test_a_draw_shares_the_targets_random_numbers(bridges):
    bridge, chances = bridges["tiny", "sentencepiece"], {b"A": 0.3, b"B": 0.3, b"C": 0.2, b" the": 0.2}
    logits = np.full(N_VOCAB, -np.inf, np.float32)
    logits[[bridge.target.ids[piece] for piece in chances]] = np.log(list(chances.values()))
    drafter, _, prompt = started(bridge, by_text(bridge, {b"": chances}))
    samplers = [Sampler(RequestOptions(temperature=1, top_p=1, seed=seed), prompt) for seed in range(40)]
    picks = [sampler.pick(logits) for sampler in samplers]
    assert len(set(picks)) == 4
    assert (
        sum(drafter.guess(prompt, [], s).token == pick for s, pick in zip(samplers, picks, strict=True)) >= 37
    )


def test_the_draft_reads_its_own_template_and_keeps_it_for_the_next_turn(bridges):
    bridge = bridges["tiny", "wide"]
    drafter, model, prompt = started(bridge, by_text(bridge, {}))
    reply = bridge.target.split(b"So the water")
    drafter.guess(prompt + reply, [], Sampler(GREEDY, prompt))
    first = bridge.draft.vocabulary.encode(
        [("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\nSo the water", True)]
    )
    assert model.tokens[: len(first)] == first

    turns = [*HELLO, {"role": "assistant", "content": "So the water"}, *HELLO]
    drafter.introduce(Conversation(turns, GREEDY))
    drafter.begin(prompt)
    unread, before = drafter.unread(prompt, []), model.read
    drafter.read(prompt)
    assert model.read - before == unread == len(model.tokens) - len(first)


def test_control_tokens_cross_by_name_or_are_left_out(bridges):
    bridge = bridges["tiny", "wide"]
    drafter = Universal(model := Scripted(lambda _: {EOS: 1}), bridge, Habits(), 1.0)
    drafter.begin(prompt := bridge.target.vocabulary.encode([("<turn>Hello</s>A<s>", True)]))
    guess = drafter.guess(prompt, [], Sampler(GREEDY, prompt))
    assert model.tokens == bridge.draft.vocabulary.encode([("Hello<|im_end|>A<s>", True)])
    assert bridge.target.vocabulary.is_end(guess.token)


def test_a_failing_draft_is_given_up_for_the_reply(bridges, caplog):
    def predict(_):
        raise EngineError("Out of memory.")

    drafter, _, prompt = started(bridges["tiny", "wide"], predict)
    assert drafter.guess(prompt, [], Sampler(GREEDY, prompt)) is None and drafter.unread(prompt, []) is None
    assert "Out of memory" in caplog.text


@settings(max_examples=60)
@given(
    st.sampled_from(PAIRS),
    st.lists(st.integers(4, 280), max_size=30),
    st.integers(1, 9),
)
def test_the_draft_reads_the_bytes_of_any_reply(bridges, pair, reply, step):
    bridge = bridges[pair]
    drafter, model, prompt = started(bridge, by_text(bridge, {}))
    start = len(bridge.chat_prompt(Conversation(HELLO, GREEDY)))
    reply = [token for token in reply if b"\xff" not in bridge.target.pieces[token]]
    for at in range(0, len(reply), step):
        drafter.guess(prompt + reply[:at], reply[at : at + 2][::-1], Sampler(GREEDY, prompt))
    drafter.read(prompt + reply)
    assert bridge.draft.join(model.tokens[start:]) == bridge.target.join(reply)


def test_bulk_decoding_gives_the_pieces_of_the_engine(bridges):
    for spelling in (bridges["tiny", "wide"].draft, bridges["tiny", "wide"].target):
        text = [t for t in range(N_VOCAB) if t not in spelling.vocabulary.control_ids.values()]
        assert [spelling.pieces[t] for t in text] == [spelling.vocabulary.piece(t) for t in text]


def test_it_learns_what_the_target_prefers(bridges):
    bridge = bridges["tiny", "wide"]
    drafter, _, prompt = started(bridge, by_text(bridge, {b"": {b"A": 0.7, b"B": 0.3}}))
    logits, guesses = np.zeros((1, N_VOCAB), np.float32), []
    logits[0, bridge.target.ids[b"B"]] = 20
    for _ in range(3):
        guesses.append(bridge.target.pieces[drafter.guess(prompt, [], Sampler(GREEDY, prompt)).token])
        drafter.observe([tuple(prompt[-2:])], logits)
    assert guesses == [b"A", b"B", b"B"]


def test_skipping_leaves_the_start_and_the_tail_of_a_long_prompt(bridges):
    bridge = bridges["tiny", "wide"]
    drafter, model, prompt = started(
        bridge, by_text(bridge, {}), [{"role": "user", "content": "7" * 700 + "?"}]
    )
    assert drafter.unread(prompt, []) > 700
    drafter.skip(prompt, 40)
    assert drafter.unread(prompt, []) == 40
    drafter.guess(prompt, [], Sampler(GREEDY, prompt))
    text = bridge.draft.join(model.tokens)
    assert model.read == 40 and b"user\n77" in text and b"77?" in text and text.endswith(b"assistant\n")
