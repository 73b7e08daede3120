"""Medusa, MLP and EAGLE heads through the runner: from a checkpoint's folder to output that equals plain."""

from concurrent.futures import ThreadPoolExecutor

import ggml_head_checkpoints as made
import pytest
from ggml_head_driver import opened, states_of
from ggml_head_reference import TOLERANCE, distance, reference_logits

from localspec import Runner

pytestmark = pytest.mark.slow

# Among three letters, a head with random weights is right often enough to reach every path.
REQUESTS = [
    ("Hello world, the quick brown fox", {"temperature": 0, "regex": "[xqz]{24}"}),
    ("Hello world, the quick red hen", {"temperature": 1.5, "seed": 3, "regex": "[xqz]{24}"}),
    ("12345", {"temperature": 0, "max_tokens": 8}),
]
SHAPES = {
    "chain": ({"adaptive": False, "num_speculative_tokens": 3}, 1),
    "tree": (
        {"adaptive": False, "speculative_token_tree": "[(0,), (1,), (0, 0), (0, 1), (1, 0), (1, 0, 0)]"},
        1,
    ),
    "shared passes": ({"adaptive": False, "num_speculative_tokens": 2}, 2),
    "planned": ({}, 1),
}


def _outcomes(runner, at_once=1):
    with ThreadPoolExecutor(at_once) as pool:
        results = list(pool.map(lambda request: runner.generate(request[0], **request[1]), REQUESTS))
    return [(result.token_ids, result.logits_digest) for result in results], [r.stats for r in results]


@pytest.fixture(scope="module")
def plain_outcomes(tiny):
    with Runner(tiny(), speculative_config={"method": "none"}, n_threads=1) as runner:
        return _outcomes(runner)[0]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("make", [made.original_medusa, made.mlp, made.eagle])
def test_output_equals_plain_and_the_head_gets_the_right_states(
    make, shape, plain_outcomes, tiny, tmp_path, monkeypatch
):
    from localspec.heads.on_ggml import HeadDrafter

    saved, (fields, slots), guessed, guess = make(), SHAPES[shape], [], HeadDrafter.guess

    def recorded(drafter, tokens, pending, sampler):
        if answer := guess(drafter, tokens, pending, sampler):
            guessed.append((list(tokens), list(pending), drafter.logits(tokens, pending)))
        return answer

    monkeypatch.setattr(HeadDrafter, "guess", recorded)
    config = {"method": saved.method, "model": str(saved.save(tmp_path / "head")), **fields}
    with Runner(tiny(), speculative_config=config, n_threads=1, n_parallel=slots) as runner:
        outcomes, stats = _outcomes(runner, slots)
    assert outcomes == plain_outcomes
    if shape == "planned":  # what it drafts depends on timing
        return
    assert 0 < sum(s.spec_accept_token_num for s in stats) < sum(s.spec_draft_token_num for s in stats)
    with opened(saved.method, saved.convert(tmp_path, tiny()), tiny()) as (_, target):
        for tokens, pending, logits in guessed[:: len(guessed) // 12]:
            expected = reference_logits(saved, tiny(), states_of(target, tokens[:-1]), tokens, pending)
            assert distance(logits, expected) < TOLERANCE
