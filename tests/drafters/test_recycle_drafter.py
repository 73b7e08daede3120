import numpy as np
import pytest

from localspec.config.options import RequestOptions
from localspec.drafters.phrases import Phrases
from localspec.drafters.recycle import CANDIDATES, Recycle
from localspec.engine.kernels.logits import likeliest
from localspec.sampling.sampler import Sampler

GREEDY = Sampler(RequestOptions(temperature=0), [])


def rows(*best):
    return 20 * np.eye(50, dtype=np.float32)[list(best)]


@pytest.mark.parametrize("size", [2, 63, 300, 4096, 4097, 151_936])
def test_likeliest_equals_a_full_sort(size):
    logits = np.random.default_rng(size).standard_normal((5, size), np.float32)
    logits[0, -1] = logits[0].max() + 1
    for row, ranked in zip(logits, likeliest(logits, CANDIDATES, 9.0), strict=True):
        best = np.argsort(-row)[:CANDIDATES]
        assert [token for token, _ in ranked] == best.tolist()
        assert [chance for _, chance in ranked] == pytest.approx(
            np.exp(row[best]) / np.exp(row[best]).sum(), 1e-4
        )


def test_logits_that_are_not_finite_teach_nothing_and_logits_are_unchanged():
    logits = rows(1, 2, 3, 4)
    logits[0, 5], logits[1, 5], logits[2] = np.nan, np.inf, -np.inf
    before = logits.tobytes()
    assert likeliest(logits, CANDIDATES, 5.0) == [[(1, 1.0)], [], [], [(4, 1.0)]]
    assert logits.tobytes() == before


def test_two_tokens_beat_one_and_agreement_raises_confidence():
    drafter = Recycle()
    assert drafter.guess([1, 2], [], GREEDY) is None
    drafter.observe([(1, 2)], rows(10))
    for _ in range(3):
        drafter.observe([(9, 3), (3, 2)], rows(2, 11))
    once, often, alone = (drafter.guess([first], [2], GREEDY) for first in (1, 3, 4))
    assert (once.token, often.token, alone.token) == (10, 11, 11)
    assert alone.confidence < once.confidence < often.confidence < 1


def test_the_context_seen_longest_ago_is_forgotten():
    drafter = Recycle(max_contexts=6)  # a row of two tokens has three
    for token in (1, 2, 1, 3):
        drafter.observe([(token + 20, token)], rows(token + 10))
    assert [bool(drafter.guess([token], [], GREEDY)) for token in (1, 2, 3)] == [True, False, True]


def test_what_followed_a_rejected_token_is_guessed_after_the_right_one():
    drafter = Recycle()
    drafter.observe([(1, 2, 3, 4)], rows(10))
    assert drafter.guess([1, 2, 3, 5], [], GREEDY).token == 10


def test_a_token_that_was_passed_over_is_guessed_next():
    drafter = Recycle()
    drafter.observe([(1, 2, 3)], rows(7) + 0.95 * rows(8))
    assert drafter.guess([1, 2, 3, 7], [], GREEDY).token == 8


def test_common_phrases_are_known_in_any_tokens_before_any_row():
    class Words:
        pieces = ("", " such", " as", " su", "ch")

        def piece(self, token):
            return self.pieces[token].encode()

        def continuation(self, text):
            return [self.pieces.index(text)] if text in self.pieces else []

    phrases = Phrases(Words())
    for tokens in ([0, 1], [3, 4]):
        assert Recycle(phrases=phrases).guess(tokens, [], GREEDY).token == 2
    assert phrases.after([1, 0]) is None


@pytest.mark.parametrize("options", [{}, {"top_p": 1.0}, {"top_k": 2}, {"min_p": 0.4}, {"temperature": 1e-9}])
def test_a_known_distribution_is_sampled_as_the_target_will(options):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        logits = np.full((1, 1000), -100, np.float32)
        logits[0, rng.choice(1000, CANDIDATES, replace=False)] = rng.uniform(0, 2, CANDIDATES)
        drafter, sampler = Recycle(), Sampler(RequestOptions(seed=seed, **options), [])
        drafter.observe([(1, 5)], logits)
        guess = drafter.guess([1], [5], sampler)
        sampler.commit(5)
        assert guess.token == sampler.pick(logits[0]) and 0 < guess.confidence < 1
