"""A draft model's excerpt of a long request."""

from hypothesis import given, settings
from hypothesis import strategies as st

from localspec.drafters.draft_model import DraftModel
from localspec.drafters.draft_reader import DraftReader


class Cache:
    n_vocab, context_length = 10_000, 64

    def __init__(self):
        self.tokens, self.read = [], 0

    def rollback(self, length):
        del self.tokens[length:]

    def score(self, tokens, rows):
        self.tokens += tokens
        self.read += len(tokens)


def test_it_reads_the_start_and_the_tail_and_keeps_the_gap_for_the_next_turn():
    reader, tokens = DraftReader(model := Cache(), True), list(range(700))
    reader.begin(tokens)
    reader.skip(tokens, 40)
    reader.score(tokens, [], 1)
    start = next(at for at, token in enumerate(model.tokens) if token != at)
    assert 0 < start < 40 == model.read and model.tokens == tokens[:start] + tokens[start - 40 :]

    reader.begin(tokens := list(range(710)))
    assert reader.unread(tokens, []) == 10
    reader.begin(other := [*range(100), *range(1000, 2000)])
    assert reader.unread(other, []) == len(other) - start


def test_an_excerpt_lets_a_draft_model_follow_a_prompt_beyond_its_context():
    drafter, tokens = DraftModel(model := Cache(), 10_000, 1.0), list(range(700))
    drafter.begin(tokens)
    assert drafter.unread(tokens, []) is None
    drafter.skip(tokens, 40)
    drafter.read(tokens)
    assert (model.read, model.tokens[0], model.tokens[-1], drafter.unread(tokens, [])) == (40, 0, 699, 1)


@settings(max_examples=100)
@given(
    st.lists(st.tuples(st.integers(0, 90), st.integers(0, 60), st.sampled_from("srmb"), st.integers(0, 3)))
)
def test_what_is_read_is_in_order_ends_with_the_request_and_is_what_was_promised(steps):
    reader, tokens = DraftReader(model := Cache(), True), [0]
    for grown, keep, action, ahead in steps:
        tokens += range(len(tokens), len(tokens) + grown)
        pending = [5000 + keep + at for at in range(ahead)]
        if action == "s":
            reader.skip(tokens, keep + 1)
            assert reader.unread(tokens, []) <= keep + 1
        elif action == "m":
            reader.make_room(tokens)
            assert reader.length(tokens, []) <= 32
        elif action == "b":
            reader.begin(tokens)
        else:
            promised = model.read + reader.unread(tokens, pending)
            reader.score(tokens, pending, 1)
            assert model.read == promised and len(model.tokens) == reader.length(tokens, pending)
            assert model.tokens == sorted(set(model.tokens)) and model.tokens[-1 - ahead :] == [
                tokens[-1],
                *pending,
            ]
