"""Trees and shared passes on the scripted target. `Rig.serve` checks every reply against the truth."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import Lookup, Rig, Torn

from localspec.errors import InputError

TREE = frozenset([(0,), (1,), (0, 0), (0, 1), (1, 0)])


@settings(max_examples=40)
@given(
    shapes=st.lists(st.tuples(st.integers(1, 30), st.integers(2, 120)), min_size=1, max_size=6),
    slots=st.integers(1, 4),
    branches=st.integers(0, 4),
    rows=st.integers(4, 20),
    adaptive=st.booleans(),
)
@pytest.mark.slow
def test_any_mix_of_requests_keeps_to_the_limits_and_the_counts_add_up(
    shapes, slots, branches, rows, adaptive
):
    options = {"slots": slots, "branches": branches, "rows": rows, "adaptive": adaptive}
    rig = Rig(Torn(), draft=(0.05, 0.01, 0.7), extra_row=0.02, max_draft=6, **options)
    for request in rig.serve([rig.request(*shape) for shape in shapes]):
        stats = request.stats
        assert stats.completion_tokens == 1 + stats.spec_verify_ct + stats.spec_accept_token_num
        assert sum(chunk.drafter is not None for chunk in request.chunks) == stats.spec_accept_token_num
    for parts in rig.target.parts:
        assert sum(part.rows for part in parts) <= rows
        assert max(part.rows for part in parts) <= 7
        assert sum(len(part.parents) - len(set(part.parents)) for part in parts if part.parents) <= branches


def test_a_tree_is_drafted_where_it_beats_a_chain_and_not_where_rows_are_dear():
    chain, tree = (Rig(Torn(), extra_row=0.02, branches=n).speed(requests=2) for n in (0, 4))
    assert tree > 1.3 * chain
    dear = Rig(Torn(), extra_row=0.7, branches=4)
    assert dear.speed(requests=2) > 0.97
    assert not any(part.parents for parts in dear.target.parts[-100:] for part in parts)


def test_a_given_tree_is_drafted_as_written():
    rig = Rig(Torn(), tree=TREE, max_draft=5, max_depth=2, branches=2, adaptive=False)
    stats = rig.run().stats
    for [part] in rig.target.parts[1:-2]:
        assert sorted(part.parents.count(at) for at in range(6)) == [0, 0, 0, 1, 2, 2]
    assert stats.spec_accept_length == pytest.approx(2.75, abs=0.2)


def test_rows_go_to_the_request_whose_guesses_are_likelier():
    rig = Rig(Lookup(confidence=0.99, knows=lambda position: position > 500), slots=2, extra_row=0.2)
    hard, easy = rig.serve([rig.request(100, 20), rig.request(100, 600)])
    assert hard.stats.spec_draft_token_num == 0
    assert easy.stats.spec_accept_length > 5
    assert any(len(parts) == 2 for parts in rig.target.parts)


def test_drafting_rests_while_enough_requests_run():
    rig = Rig(Lookup(), slots=3, busy=3)
    first, *_, last = rig.serve([rig.request(20), rig.request(60), rig.request(60)])
    assert first.stats.spec_draft_token_num == 0
    assert last.stats.spec_accept_token_num > 20


def test_a_prefix_is_read_once_for_all_slots_and_a_conversation_keeps_its_slot():
    rig, system = Rig(Lookup(), slots=3), list(range(40)) * 30
    requests = rig.serve([rig.request(5, 20, system) for _ in range(3)])
    assert [request.stats.cached_tokens >= 1000 for request in requests] == [False, True, True]
    rig.serve([rig.request(5, 300)])
    [again] = rig.serve([rig.request(5, 10, requests[2].tokens)])
    assert again.stats.cached_tokens == len(requests[2].tokens) - 1


def test_a_request_that_fails_leaves_the_others_running():
    def refuse(*_):
        raise InputError("The grammar is stuck.")

    rig = Rig(Torn(), slots=2, branches=4, extra_row=0.01)
    good, bad = rig.request(50), rig.request(50)
    for _ in range(4):
        rig.decoder.advance(good, bad)
    bad.sampler.pick = refuse
    assert list(rig.decoder.advance(good, bad)) == [bad]
    rig.serve([good, rig.request(10)])
