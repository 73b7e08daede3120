"""Whole replies have the committed bits, through the real runner, on every instruction set of this CPU."""

import pytest
from portable_cases import CASES, expected, reply, weights_digest, write_case
from tiny import HYBRIDS, TRANSFORMERS

from localspec.engine.kernels import binding

pytestmark = pytest.mark.slow


def test_every_architecture_has_a_committed_reply_of_its_own():
    committed = expected()
    assert list(committed) == list(CASES)
    assert {case.split()[0] for case in CASES} >= {*TRANSFORMERS, *HYBRIDS, "mamba"}
    assert len({tuple(each["token_ids"]) for each in committed.values()}) == len(CASES)


@pytest.mark.parametrize("case", CASES)
def test_a_reply_has_the_committed_bits(case, tmp_path, monkeypatch):
    path, committed = write_case(case, tmp_path), expected()[case]
    assert weights_digest(path) == committed.pop("weights"), "the model has changed, not the kernels"
    for number, isa in enumerate(binding.instruction_sets()):
        monkeypatch.setenv(binding.CHOICE_VARIABLE, isa)
        knobs = {"n_threads": 1 + number % 3, "n_ubatch": (512, 37)[number % 2]}
        assert reply(case, path, **knobs) == committed, isa


@pytest.mark.parametrize("threads", [8, 64])
@pytest.mark.parametrize("case", CASES)
def test_many_threads_give_the_committed_bits(case, threads, tmp_path):
    assert reply(case, write_case(case, tmp_path), n_threads=threads).items() <= expected()[case].items()
