import json
from random import Random

import pytest
from fuzzing import fuzz, mutate_bytes, mutate_json, mutate_text


@pytest.mark.parametrize(
    ("mutate", "sample"),
    [(mutate_bytes, bytes(range(40))), (mutate_text, "root ::= [a-z]+"), (mutate_json, {"a": [1, "b"]})],
)
def test_mutators_repeat_by_seed_and_leave_the_sample_alone(mutate, sample):
    before = repr(sample)
    first, second = ([repr(mutate(Random(seed), sample)) for seed in range(200)] for _ in range(2))
    assert first == second and len(set(first)) > 120 and repr(sample) == before


def test_a_finding_names_its_seed():
    def case(rng):
        json.loads(mutate_text(rng, '{"a": 1}'))

    fuzz(case, 50, allowed=(ValueError,))
    with pytest.raises(AssertionError, match=r"at seed \d+: JSONDecodeError"):
        fuzz(case, 50)


def test_a_case_that_refuses_everything_fails():
    with pytest.raises(AssertionError, match="Every input was refused"):
        fuzz(lambda _: json.loads("{"), 5, allowed=(ValueError,))
