"""The planner under the costs of a laptop: nearly free rows, and cores of unequal speed."""

import random

import pytest
from scripted import Lookup, Rig, Torn

from localspec.engine.llama.thread_count import Threads
from localspec.planner import asking


def test_where_rows_are_nearly_free_wide_trees_beat_narrow_ones_and_chains():
    speeds = [Rig(Torn(), extra_row=0.01, branches=count).speed(requests=2) for count in (0, 2, 8)]
    assert speeds[2] > 1.1 * speeds[1] > 1.3 * speeds[0]


def test_where_rows_are_dear_the_same_drafter_gets_few():
    rig = Rig(Torn(), extra_row=0.4, branches=8)
    assert rig.speed(requests=2) > 1
    assert max(rig.target.passes[-100:]) <= 4


def test_slow_planning_shortens_drafts_where_rows_are_free():
    def rows(seconds):
        def knows(_):
            rig.clock.now += seconds
            return True

        rig = Rig(Lookup(accuracy=0.7, confidence=0.7, knows=knows), extra_row=0.005)
        rig.speed(requests=2)
        return sum(rig.target.passes[-30:]) / 30

    assert rows(0.1) < 0.6 * rows(0.0)


@pytest.mark.slow
@pytest.mark.parametrize(("accuracy", "least"), [(0.85, 0.88), (0.0, 0.97)], ids=["good", "useless"])
def test_passes_that_now_and_then_wait_for_a_slow_core_do_not_mislead_it(accuracy, least):
    def speed(**options):
        rig, chance = Rig(extra_row=0.03, draft=(0.12, 0.01, accuracy), **options), random.Random(1)
        score = rig.target.score_parts

        def unevenly(parts):
            rig.target.first = chance.choice([0.85, 0.85, 1.3])  # 1 on average
            return score(parts)

        rig.target.score_parts = unevenly
        return rig.speed(requests=5)

    best = max(1, *(speed(max_draft=length, adaptive=False) for length in (2, 4, 6, 8)))
    assert speed() > least * best


@pytest.mark.parametrize(("slow_speed", "wanted"), [(0.5, range(12, 17)), (-0.1, range(5, 8))])
def test_slow_cores_are_used_if_they_help_and_dropped_if_they_hinder(slow_speed, wanted):
    threads = Threads(10, 16)
    for _ in range(30_000):
        count = threads.choose((1, 0))
        threads.observe((1, 0), 0.2 / (min(count, 6) + slow_speed * 2 * max(count - 6, 0)))
    assert threads.count in wanted


def test_requests_share_the_draft_models_steps():
    def steps(shares):
        rig = Rig(extra_row=0.02, draft=(0.15, 0.01, 0.85), slots=4, vetted=True)
        for (drafter,) in rig.planner.teams:
            drafter.shares_steps = shares
        rig.serve([rig.request(120) for _ in range(4)])
        return rig.clock.now

    assert steps(True) < 0.8 * steps(False)


@pytest.mark.parametrize(("threads", "sure_at", "overlaps"), [(8, 0, True), (1, 0, False), (8, 2, False)])
def test_free_drafters_are_heard_during_a_step_unless_they_often_make_it_needless(
    monkeypatch, threads, sure_at, overlaps
):
    def knows(position):
        rig.clock.now += 0.004
        return sure_at and position % sure_at

    rig = Rig(Lookup(confidence=0.99, knows=knows), draft=(0.1, 0.01, 0.85), vetted=True, threads=threads)
    rig.speed(requests=2)
    before, overlapped, real = len(rig.draft.passes), [], asking.Alongside
    monkeypatch.setattr(asking, "Alongside", lambda work: overlapped.append(work) or real(work))
    rig.run()
    assert (len(overlapped) > 0.5 * (len(rig.draft.passes) - before)) is overlaps
