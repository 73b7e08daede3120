"""The prediction drafter follows its text, and finds its place again after an edit."""

import random

import pytest

from localspec.config.options import RequestOptions
from localspec.drafters.prediction import Prediction
from localspec.sampling.sampler import Sampler

PROMPT = [900, 901]
TEXT = random.Random(0).choices(range(40), k=400)


def begun(text, drafter=None):
    sampler, drafter = Sampler(RequestOptions(), PROMPT), drafter or Prediction()
    sampler.prediction = text
    drafter.begin(PROMPT)
    return drafter, sampler


def guesses(text, reply, drafter=None):
    drafter, sampler = begun(text, drafter)
    return [drafter.guess(PROMPT + reply[:at], [], sampler) for at in range(len(reply))]


def misses(text, reply, drafter=None):
    pairs = zip(guesses(text, reply, drafter), reply, strict=True)
    return sum(not guess or guess.token != token for guess, token in pairs)


@pytest.mark.parametrize(
    ("reply", "most"),
    [
        (TEXT, 0),
        ([*TEXT[:100], 77, *TEXT[101:]], 1),
        ([*TEXT[:100], 77, 78, 79, *TEXT[100:]], 4),
        ([*TEXT[:100], 1, 2, 3, *TEXT[100:]], 5),
        (TEXT[:100] + TEXT[150:], 3),
        (TEXT[200:] + TEXT[:200], 6),
        ([77, 78, *TEXT], 3),
    ],
    ids=["same", "replaced", "inserted", "inserted known tokens", "deleted", "moved", "preamble"],
)
def test_an_edit_costs_a_few_guesses(reply, most):
    assert misses(TEXT, reply) <= most


def test_lines_that_repeat_do_not_lose_the_place():
    line = list(range(12))
    text = [token for number in range(100, 130) for token in (*line, number)]
    assert misses(text, [999 if token == 110 else token for token in text]) == 1


def test_branches_leave_no_trace_and_confidence_follows_the_run():
    reply = [*TEXT[:30], 77, *TEXT[40:70]]
    wanted, (drafter, sampler) = guesses(TEXT, reply), begun(TEXT)
    for at in range(0, 50, 5):
        for depth in (4, 1, 0, 3):
            drafter.guess(PROMPT + reply[:at], [5, 6], sampler)
            assert drafter.guess(PROMPT + reply[:at], reply[at : at + depth], sampler) == wanted[at + depth]
    assert wanted[31].confidence < 0.2 and wanted[30].confidence > 0.9


def test_nothing_without_a_prediction_past_its_end_or_from_an_earlier_request():
    drafter = Prediction()
    assert guesses([], [1, 2], drafter) == [None, None]
    assert guesses([1, 2], [1, 2, 3], drafter)[2] is None
    assert misses(TEXT, TEXT[:50] + TEXT[60:], drafter) <= 3
