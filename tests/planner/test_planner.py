"""The planner's choices, on a simulated clock. `Rig.run` also checks every reply against the truth."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import Lookup, Rig

from localspec.drafters.base import Guess
from localspec.planner.calibration import Calibration
from localspec.planner.costs import Costs

CHEAP = (0.1, 0.02)


@settings(max_examples=60)
@given(
    accuracies=st.tuples(st.floats(0, 1), st.floats(0, 1)),
    max_draft=st.integers(1, 33),
    max_tokens=st.integers(1, 40),
    adaptive=st.booleans(),
)
def test_no_drafter_changes_the_reply_and_the_counts_add_up(accuracies, max_draft, max_tokens, adaptive):
    lookup = Lookup(accuracy=accuracies[0], knows=lambda position: position % 5)
    rig = Rig(lookup, draft=(*CHEAP, accuracies[1]), max_draft=max_draft, adaptive=adaptive)
    request = rig.run(max_tokens)
    stats = request.stats
    assert stats.completion_tokens == 1 + stats.spec_verify_ct + stats.spec_accept_token_num
    assert stats.spec_draft_token_num == sum(rows - 1 for rows in rig.target.passes[1:])
    assert max(rig.target.passes[1:], default=1) <= max_draft + 1
    assert sum(chunk.drafter is not None for chunk in request.chunks) == stats.spec_accept_token_num
    assert rig.target.tokens == request.tokens[:-1]


@pytest.mark.parametrize(("extra_row", "accuracy"), [(0.03, 0.9), (0.15, 0.8), (0.4, 0.85), (0.15, 0.55)])
@pytest.mark.slow
def test_it_comes_close_to_the_best_fixed_length_without_being_told(extra_row, accuracy):
    def speed(**options):
        return Rig(extra_row=extra_row, draft=(*CHEAP, accuracy), **options).speed(requests=4)

    best = max(speed(max_draft=length, adaptive=False) for length in (1, 2, 3, 4, 6, 8, 12))
    assert best > 1.15
    assert speed() > 0.92 * best


@pytest.mark.parametrize(
    "losing",
    [
        {"draft": (*CHEAP, 0.0)},
        {"draft": (1.0, 0.1, 1.0)},
        {"draft": (*CHEAP, 0.9), "extra_row": 1.0},
        {"draft": (0.12, 0.02, 0.15, 2.0), "extra_row": 0.15},
    ],
    ids=["useless", "as costly as the target", "rows cost a whole pass", "weak and aware of it"],
)
@pytest.mark.slow
def test_it_backs_off_when_drafting_loses(losing):
    assert Rig(**losing, max_draft=4, adaptive=False).speed() < 0.95
    assert Rig(**losing).speed(requests=5) > 0.98


def test_a_draft_nearly_as_costly_as_the_target_reads_no_long_prompt_even_where_rows_are_cheap():
    rig = Rig(draft=(0.95, 0.12, 1.0), extra_row=0.05)
    rig.run(64)
    for _ in range(3):
        rig.run(128, prompt_length=200)
    assert max(rig.draft.passes, default=0) < 200


def test_it_learns_to_ignore_a_confident_lookup_that_is_wrong():
    assert Rig(Lookup(accuracy=0.05, confidence=0.99), extra_row=0.3).speed(requests=3) > 0.98


def test_it_learns_to_use_a_modest_lookup_that_is_right():
    assert Rig(Lookup(confidence=0.05), extra_row=0.3).speed(requests=2) > 2


def test_it_tries_a_rested_draft_again():
    rig = Rig(draft=(*CHEAP, 0.0))
    rig.speed(requests=2)
    assert rig.run().stats.spec_draft_token_num < 10
    rig.draft.accuracy = 1.0
    rig.speed(requests=12)
    assert rig.speed() > 2.5


def test_one_drafter_extends_anothers_guess():
    even, odd = (Lookup(name, knows=lambda at, r=rest: at % 2 == r) for rest, name in enumerate("ab"))
    request = Rig(even, odd).run()
    assert request.stats.spec_accept_length > 6
    assert {chunk.drafter for chunk in request.chunks} == {"a", "b", None}


def test_the_model_is_not_asked_what_a_lookup_knows():
    rig = Rig(Lookup(confidence=0.99), draft=(0.2, 0.02, 0.9))
    rig.run(400)
    assert len(rig.draft.passes) < 20


@pytest.mark.parametrize(
    ("prompt_length", "max_tokens", "reads"), [(300, 200, 300), (20_000, 200, 32), (300, 4, 0)]
)
def test_a_draft_reads_as_much_of_a_long_prompt_as_will_pay(prompt_length, max_tokens, reads):
    rig = Rig(draft=(*CHEAP, 0.9), vetted=True)
    rig.run(max_tokens, prompt_length)
    assert max(rig.draft.passes, default=0) == pytest.approx(reads, rel=0.25)


def test_a_failing_draft_costs_only_speed(caplog):
    rig = Rig(draft=(*CHEAP, 1.0))
    rig.draft.broken = True
    assert rig.run().stats.spec_draft_token_num == 0
    assert caplog.text.count("The draft model failed") == 1


def test_drafting_stops_at_max_model_len():
    rig = Rig(Lookup(), max_length=50)
    stats = rig.run(100, prompt_length=20).stats
    assert 20 < stats.spec_accept_token_num < 30
    assert set(rig.target.passes[-70:]) == {1}


def test_costs_are_learned_by_rows_and_context_and_survive_a_stall():
    def real(rows, cached):
        return 0.05 + 0.02 * (rows - 1) + cached * (1e-5 + 3e-6 * (rows - 1))

    costs = Costs(0.04)
    for step in range(300):
        rows, cached = 1 + step * 7 % 9, step * 131 % 4000
        costs.observe(rows, cached, real(rows, cached) * (50 if step == 290 else 1))
    for rows, cached in ((1, 0), (8, 100), (1, 4000), (6, 3000)):
        assert costs.seconds(rows, cached) == pytest.approx(real(rows, cached), rel=0.1)


def test_a_chance_converges_on_what_is_accepted():
    calibration, guesses = Calibration(), {"lookup": Guess(1, 0.95)}
    for step in range(400):
        calibration.learn(calibration.candidates(guesses), truth=int(step % 10 in (0, 3, 7)))
    assert calibration.candidates(guesses)[0].chance == pytest.approx(0.3, abs=0.06)


def test_a_row_is_priced_higher_the_more_experts_it_brings_in():
    extra = [
        Costs(1.0, experts=experts).seconds(4, 0) for experts in ((0, 1), (0.6, 1), (0.6, 0.25), (0.6, 0.03))
    ]
    assert extra[0] == pytest.approx(extra[1]) and extra[1] < extra[2] < extra[3]
