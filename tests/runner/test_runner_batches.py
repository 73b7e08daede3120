"""Requests that share passes, and drafts that branch, answer just as a plain run alone does."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from runner_support import GREEDY, PROMPT, SEEDED, drafted, outcome, plain, prompt_of

from localspec import CancelledError, Runner

TREE = "[(0,), (1,), (2,), (0, 0), (0, 1), (1, 0), (1, 1), (0, 0, 0)]"
JOBS = [
    (prompt_of(5 + 37 * i) + "x" * i, {"max_tokens": 10 + 5 * i, "temperature": i % 3 * 0.6, "seed": i})
    for i in range(8)
]


def with_tree(target, draft, **knobs):
    config = {"model": str(draft), "adaptive": False, "speculative_token_tree": TREE}
    return Runner(target, speculative_config=config, n_threads=1, **knobs)


def watch(runner):
    """The parts of each of the target's passes, from now on."""
    target, passes = runner._loaded.target, []
    score = target.score_parts
    target.score_parts = lambda parts: passes.append(parts) or score(parts)
    return passes


def together(runner, jobs):
    streams = [runner.stream(prompt, **options) for prompt, options in jobs]
    start = threading.Barrier(len(jobs))

    def read(stream):
        start.wait()
        return list(stream)[-1].result

    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(read, streams))


@pytest.mark.parametrize("arch", ["llama", "gemma3"])
@pytest.mark.slow
def test_parallel_requests_share_passes_and_equal_their_solo_runs(tiny, arch):
    target, draft = tiny(arch), tiny(arch, noise=0.01)
    with plain(target) as alone:
        expected = [outcome(alone.generate(prompt, **options)) for prompt, options in JOBS]
    for runner in (
        plain(target, n_parallel=3),
        Runner(target, n_threads=1, n_parallel=8),
        drafted(target, draft, n_parallel=4),
        with_tree(target, draft, n_parallel=3),
    ):
        with runner:
            passes = watch(runner)
            assert [outcome(result) for result in together(runner, JOBS)] == expected
            assert 1 < max(map(len, passes)) <= runner.describe()["n_parallel"]


@pytest.mark.parametrize("sampling", [GREEDY, SEEDED])
@pytest.mark.slow
def test_a_tree_accepts_side_branches_and_later_logits_equal_plain(tiny, sampling):
    target, draft = tiny(quant="q4_k_m"), tiny(quant="q4_k_m", noise=0.02)
    options = {"max_tokens": 60, **sampling}
    with plain(target) as alone, with_tree(target, draft) as tree, drafted(target, draft, 3) as chain:
        expected, branched, straight = (r.generate(prompt_of(240), **options) for r in (alone, tree, chain))
    assert outcome(branched) == outcome(expected)
    assert branched.stats.spec_verify_ct < straight.stats.spec_verify_ct


def test_a_tree_fits_into_the_last_cells_of_the_context(tiny):
    with plain(tiny(), context_length=256) as alone, with_tree(tiny(), tiny(), context_length=256) as tree:
        expected, result = (runner.generate(prompt_of(240), **GREEDY) for runner in (alone, tree))
    assert outcome(result) == outcome(expected)


@pytest.mark.parametrize(("arch", "knobs"), [("llama", {"flash_attn": False}), ("mamba", {})])
def test_a_model_whose_rows_cannot_mix_says_so_and_serves_in_turn(tiny, caplog, arch, knobs):
    with plain(tiny(arch), **knobs) as alone, plain(tiny(arch), n_parallel=4, **knobs) as runner:
        expected = [outcome(alone.generate(prompt, **options)) for prompt, options in JOBS[:3]]
        assert [outcome(result) for result in together(runner, JOBS[:3])] == expected
        assert runner.describe()["n_parallel"] == 1
    assert "one request at a time" in caplog.text


def test_cancelling_one_request_leaves_the_one_that_shares_its_passes(tiny):
    with plain(tiny()) as alone, drafted(tiny(), tiny(), n_parallel=2) as runner:
        kept, dropped = (runner.stream(PROMPT, max_tokens=200, **how) for how in (GREEDY, SEEDED))
        next(kept), next(dropped)
        passes = watch(runner)
        dropped.close()
        assert outcome(list(kept)[-1].result) == outcome(alone.generate(PROMPT, max_tokens=200, **GREEDY))
        assert max(map(len, passes)) == 1
        with pytest.raises(CancelledError):
            next(dropped)


def test_progress_follows_the_load_and_the_prompt(tiny):
    calls = []
    with Runner(tiny(), n_threads=1, progress=lambda *call: calls.append(call)) as runner:
        runner.generate(prompt_of(300), max_tokens=3)
    size = tiny().stat().st_size
    assert calls[0] == ("load", 0, size)
    assert calls[-4:] == [("load", size, size), *(("prefill", n, 300) for n in (128, 256, 300))]
