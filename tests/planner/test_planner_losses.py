"""What drafting may lose, and what it skips when it has nothing to gain."""

import pytest
from scripted import Lookup, Rig, truth

from localspec.drafters.prediction import Prediction
from localspec.planner.costs import Costs


def whole_speed(rig, max_tokens, prompt_length):
    stats = rig.run(max_tokens, prompt_length).stats
    plain = max_tokens + rig.target.extra * (prompt_length - 1)
    return plain / (stats.prefill_seconds + stats.decode_seconds)


@pytest.mark.parametrize(("max_tokens", "prompt_length"), [(8, 20), (40, 60), (128, 20), (128, 750)])
@pytest.mark.parametrize("draft", [(0.12, 0.03, 0.0), (1.0, 0.3, 1.0)], ids=["useless", "costly"])
def test_a_first_request_loses_under_three_percent(draft, max_tokens, prompt_length):
    assert whole_speed(Rig(draft=draft, extra_row=0.3), max_tokens, prompt_length) > 0.97


def test_a_sure_lookup_that_is_wrong_loses_under_three_percent():
    assert whole_speed(Rig(Lookup(accuracy=0.0, confidence=0.99), extra_row=0.3), 64, 20) > 0.97


def test_a_vetted_draft_starts_at_once_and_a_named_one_when_it_can_afford_to():
    for vetted in (True, False):
        rig = Rig(draft=(0.2, 0.04, 0.9), vetted=vetted)
        request = rig.request(160, 60)
        rig.decoder.advance(request)
        assert bool(rig.draft.passes) is vetted
        assert rig.serve([request])[0].stats.spec_draft_token_num > 0


def test_a_rested_draft_is_mostly_left_alone(monkeypatch):
    rig, calls = Rig(draft=(0.1, 0.02, 0.0)), []
    rig.speed(requests=2)
    drafter = rig.planner.teams[0][0]
    monkeypatch.setattr(drafter, "observe", lambda *_: calls.append(1))
    rig.run(200)
    assert len(calls) < 50


@pytest.mark.parametrize(("seconds", "paused"), [(0.001, False), (0.015, True)])
def test_planning_that_finds_nothing_is_paused_if_it_is_slow(seconds, paused):
    def knows(position):
        rig.clock.now += seconds
        asked.append(position)
        return position > 320

    rig, asked = Rig(Lookup(knows=knows)), []
    stats = rig.run(400).stats
    assert (sum(position <= 320 for position in asked) < 120) is paused
    assert stats.spec_accept_token_num > 70


def test_costs_follow_a_change_of_speed_and_keep_their_shape():
    costs = Costs(0.03)
    for step in range(212):
        rows = 1 + step % 4
        costs.observe(rows, 100, (0.03 + 0.005 * (rows - 1)) * (2 if step >= 200 else 1))
    assert costs.seconds(1, 100) == pytest.approx(0.06, rel=0.1)
    assert costs.seconds(4, 100) == pytest.approx(0.09, rel=0.1)


@pytest.mark.parametrize("setback", ["a wrong drafter", "rows that were dear"])
def test_the_planner_does_not_rest_while_a_reply_follows_its_prediction(setback):
    rig = Rig(Prediction(), Lookup(accuracy=0.0, confidence=0.99), extra_row=0.1)
    if setback == "rows that were dear":
        rig.target.extra = 2.0
        rig.speed(requests=2)
        rig.target.extra = 0.1
    request = rig.request(90)
    tokens = list(request.tokens)
    for _ in range(90):
        tokens.append(truth(tokens))
    request.sampler.prediction = tokens[len(request.tokens) :]
    rig.decoder.advance(request)
    rig.planner.ledger.enter(0.0, 5.0)  # a loss that plain rounds would take the whole reply to repay
    assert rig.serve([request])[0].stats.spec_accept_token_num > 20
