"""The sampler draws from the right distribution, as a pure function of seed, position and logits."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sampling_reference import options, probabilities, realistic_logits

from localspec.config.options import RequestOptions
from localspec.errors import EngineError
from localspec.sampling.sampler import Sampler

pytestmark = pytest.mark.filterwarnings("error")

LOGITS = realistic_logits(1500)
RANKED = np.argsort(-LOGITS).tolist()
PENALTIES = {"repeat_penalty": 1.1, "frequency_penalty": 0.4, "presence_penalty": 0.3}
MIXES = [
    {},
    {"temperature": 3.0},
    {"temperature": 2.0, "top_k": 12},
    {"temperature": 2.0, "top_p": 0.8},
    {"temperature": 1.5, "min_p": 0.05},
    {"temperature": 2.0, "top_k": 200, "top_p": 0.9, "min_p": 0.01, **PENALTIES},
]


def sampler_after(chosen, prompt=(), reply=()):
    sampler = Sampler(chosen, prompt)
    for token in reply:
        sampler.commit(token)
    return sampler


def generate(chosen, count, logits=LOGITS):
    sampler, reply = Sampler(chosen, []), []
    for _ in range(count):
        reply.append(sampler.pick(logits))
        sampler.commit(reply[-1])
    return reply


def assert_follows(tokens, expected):
    """A chi-squared test at four standard deviations, with rare tokens pooled into cells of 20 draws."""
    assert (expected[tokens] > 0).all()
    order = np.argsort(-expected)
    cells = (expected[order].cumsum() - expected[order]) * len(tokens) // 20
    cells = np.minimum(cells, len(tokens) // 20 - 2).astype(int)
    wanted = np.bincount(cells, expected[order]) * len(tokens)
    seen = np.bincount(cells, np.bincount(tokens, minlength=len(expected))[order])
    used = wanted > 0
    freedom = used.sum() - 1
    assert ((seen - wanted)[used] ** 2 / wanted[used]).sum() < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.slow
def test_draws_across_seeds_follow_the_reference(mix):
    prompt, reply = RANKED[1:3], [RANKED[0], RANKED[0], RANKED[4]]
    tokens = [sampler_after(options(seed=seed, **mix), prompt, reply).pick(LOGITS) for seed in range(3000)]
    assert_follows(tokens, probabilities(LOGITS, options(**mix), prompt, reply))


def test_draws_across_positions_follow_the_reference_and_are_independent():
    tokens = np.array(generate(options(), 6000))
    expected = probabilities(LOGITS, options())
    assert_follows(tokens, expected)
    assert_follows(tokens[1:][tokens[:-1] == RANKED[0]], expected)


def test_a_seed_gives_the_same_reply_in_every_release():
    assert generate(options(seed=42), 6, np.zeros(1000, np.float32)) == [147, 246, 257, 722, 815, 257]


@pytest.mark.parametrize("mix", MIXES)
def test_looking_at_a_position_changes_nothing(mix):
    logits = LOGITS.copy()
    logits.flags.writeable = False
    sampler = Sampler(options(**mix), [])
    for token in generate(options(**mix), 20):
        sampler.guess(logits[::-1], [5, 6])
        sampler.pick(-logits)
        assert sampler.pick(logits) == token
        sampler.commit(token)


def test_a_missing_seed_is_drawn_and_reproduces_the_reply():
    samplers = [Sampler(options(seed=None, temperature=5), []) for _ in range(4)]
    assert len({sampler.seed for sampler in samplers}) > 1
    for sampler in samplers:
        assert Sampler(options(seed=sampler.seed, temperature=5), []).pick(LOGITS) == sampler.pick(LOGITS)


def test_every_integer_is_its_own_seed():
    seeds = [0, 1, -1, 2**32 + 1, 2**64 - 1, 2**64 + 1, 10**5000]
    replies = {tuple(generate(options(temperature=5).model_copy(update={"seed": s}), 8)) for s in seeds}
    assert len(replies) == len(seeds)


@given(st.lists(st.sampled_from(RANKED[:9]), max_size=90), st.lists(st.sampled_from(RANKED[:9]), max_size=90))
def test_greedy_with_penalties_equals_the_reference(prompt, reply):
    chosen = options(temperature=0, **PENALTIES)
    for logits in (LOGITS, LOGITS - 30):
        expected = probabilities(logits, chosen, prompt, reply).argmax()
        assert sampler_after(chosen, prompt, reply).pick(logits) == expected


def test_the_repeat_penalty_looks_back_exactly_64_tokens():
    chosen = options(temperature=0, repeat_penalty=2)
    prompt = [RANKED[0]] + [RANKED[-1]] * 60
    assert sampler_after(chosen, prompt, [RANKED[-1]] * 3).pick(LOGITS) == RANKED[1]
    assert sampler_after(chosen, prompt, [RANKED[-1]] * 4).pick(LOGITS) == RANKED[0]


@pytest.mark.parametrize("mix", [*MIXES, {"temperature": 0, **PENALTIES}])
def test_guess_predicts_pick_even_from_a_shorter_vocabulary(mix):
    padded = np.concatenate([LOGITS, np.full(300, -np.inf, np.float32)])
    reply = generate(options(**mix), 70, padded)
    sampler = sampler_after(options(**mix), reply=reply[:3])
    for position in range(3, 70):
        token, confidence, _ = sampler.guess(LOGITS, reply[3:position])
        assert token == reply[position]
        assert 0 <= confidence <= 1


def test_guess_skips_penalised_ids_that_the_draft_does_not_have():
    sampler = sampler_after(options(temperature=0, **PENALTIES), [1600], [1601])
    assert sampler.guess(LOGITS, [1602])[0] == RANKED[0]


@pytest.mark.parametrize("mix", [{"temperature": 0}, {"temperature": 1e-9}, {"top_k": 1}])
def test_confidence_without_chance_is_the_softmax_probability(mix):
    softmax = probabilities(LOGITS, options()).max()
    assert Sampler(options(**mix), []).guess(LOGITS, []) == (RANKED[0], pytest.approx(softmax, rel=0.01), ())


@pytest.mark.parametrize("mix", [{"temperature": 0}, {"top_k": 1}, *MIXES])
def test_runners_up_change_no_guess_and_come_likeliest_first(mix):
    ranked = list(zip(RANKED[:5], (0.4, 0.25, 0.2, 0.1, 0.05), strict=True))
    sampler = Sampler(options(**mix), [])
    for position in range(30):
        for ask in (
            partial(sampler.guess, LOGITS, [7] * position),
            partial(sampler.guess_among, ranked, position),
        ):
            sampler.runners_up = 0
            alone = ask()
            sampler.runners_up = 3
            token, confidence, others = ask()
            assert alone == (token, confidence, ())
            assert len({token, *dict(others)}) == 4
            chances = [confidence, *dict(others).values()]
            assert chances == sorted(chances, reverse=True) and chances[-1] > 0 and sum(chances) < 1.001


def test_runners_up_catch_most_of_what_a_similar_model_misses():
    rng, sampler, first, later = np.random.default_rng(0), Sampler(options(), []), 0, 0
    sampler.runners_up = 3
    for _ in range(500):
        token, _, others = sampler.guess(LOGITS + rng.normal(0, 0.7, len(LOGITS)).astype(np.float32), [])
        truth = sampler.pick(LOGITS)
        first, later = first + (token == truth), later + (truth in dict(others))
        sampler.commit(truth)
    assert later > 0.8 * (500 - first) > 0


def test_a_similar_model_mostly_guesses_right_and_knows_when():
    rng, sampler, hits, confidences = np.random.default_rng(0), Sampler(options(), []), [], []
    for _ in range(1000):
        token, confidence, _ = sampler.guess(LOGITS + rng.normal(0, 0.7, len(LOGITS)).astype(np.float32), [])
        hits.append(token == sampler.pick(LOGITS))
        confidences.append(confidence)
        sampler.commit(token)
    hits, sure = np.array(hits), np.array(confidences) > np.median(confidences)
    assert hits.mean() > 0.7  # separate random numbers would give about 0.4
    assert hits[sure].mean() > hits[~sure].mean() + 0.2


@pytest.mark.parametrize("temperature", [0, 5e-324, 1e-30, 1.0, 1e30, 1e308])
@pytest.mark.parametrize("mix", [{}, {"top_k": 5}, {"top_p": 0.999999999}, {"min_p": 1e-300}, PENALTIES])
def test_impossible_tokens_are_never_picked(temperature, mix):
    logits = np.full(1000, -np.inf, np.float32)
    logits[[3, 700, 999]] = [-3e38, 2, 1]
    chosen = options(temperature=temperature, **mix)
    assert set(generate(chosen, 30, logits)) <= {3, 700, 999}
    assert 0 < Sampler(chosen, []).guess(logits, [])[1] <= 1


def test_ties_go_to_the_lower_id_or_are_shared():
    logits = np.zeros(600, np.float32)
    logits[[20, 300, 599]] = 1
    assert set(generate(options(temperature=0), 5, logits)) == {20}
    assert set(generate(options(top_k=2), 40, logits)) == {20, 300}
    assert set(generate(options(temperature=1e-20), 40, logits)) == {20, 300, 599}


def test_an_infinite_score_wins():
    sampler = Sampler(options(repeat_penalty=1e-300, top_p=0.9), [RANKED[5]])
    assert sampler.pick(LOGITS) == RANKED[5]
    assert sampler.guess(LOGITS, []) == (RANKED[5], 1.0, ())


@pytest.mark.parametrize("mix", [{"temperature": 0}, MIXES[-1]])
def test_unusable_logits_are_an_error(mix):
    logits = LOGITS.copy()
    logits[-1] = np.nan
    sampler = Sampler(options(**mix), [1499])
    with pytest.raises(EngineError, match="NaN"):
        sampler.pick(logits)
    with pytest.raises(EngineError, match="NaN"):
        sampler.guess(logits, [])
    with pytest.raises(EngineError, match="minus infinity"):
        sampler.pick(np.full(10, -np.inf, np.float32))


@pytest.mark.parametrize(("window", "token"), [(None, 0), (0, 0), (70, 0), (71, 1), (-1, 1)])
def test_repeat_last_n_is_the_penalties_window(window, token):
    options = RequestOptions(temperature=0, repeat_penalty=2, repeat_last_n=window)
    assert Sampler(options, [0] + [2] * 70).pick(np.array([3, 2, 0], np.float32)) == token
