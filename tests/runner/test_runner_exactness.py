"""The same bits, however a reply is computed."""

from contextlib import closing

import numpy as np
import pytest
from runner_support import (
    GREEDY,
    PROMPT,
    SEEDED,
    assert_accepted_and_rejected,
    drafted,
    forced,
    outcome,
    plain,
    prompt_of,
)
from tiny import N_VOCAB, TRANSFORMERS

from localspec import IncompatibleError, Runner
from localspec.config import build
from localspec.engine.knobs import Knobs
from localspec.engine.llama.model import LlamaModel
from localspec.session.loading import load
from localspec.session.plan import Plan

pytestmark = pytest.mark.slow

WIDTHS = range(1, 34)


def sweep(target, draft, prompt_lengths, samplings, widths=WIDTHS):
    """Pairs of a plain and a speculative result for each draft length, from one load."""

    def finish(decoder, prompt, options):
        request = loaded.request(prompt, loaded.settings.request.merged(**options))
        while not request.finish_reason:
            decoder.advance(request)
        return request.chunks[-1].result

    with closing(load(Plan.of(build.from_keywords(target, forced(draft, 33), {"n_threads": 1})))) as loaded:
        alone, helped = loaded.decoder([]), loaded.decoder()
        for prompt in map(prompt_of, prompt_lengths):
            for sampling in samplings:
                for width in widths:
                    options = {"max_tokens": width + 4, **sampling}
                    expected = finish(alone, prompt, options)
                    helped.planner.limits.max_draft = width
                    result = finish(helped, prompt, options)
                    assert result.stats.spec_draft_token_num >= width
                    yield expected, result


@pytest.mark.parametrize("quant", ["q4_0", "q4_k_m", "q8_0", "f16"])
def test_every_draft_length_equals_plain_across_256_and_512_cached_tokens(tiny, quant):
    pairs = list(sweep(tiny(quant=quant), tiny(quant=quant, noise=0.005), (254, 510), (GREEDY, SEEDED)))
    assert len(pairs) == 4 * len(WIDTHS)
    for expected, result in pairs:
        assert outcome(result) == outcome(expected)
        assert result.exact and result.finish_reason == "length"
    assert_accepted_and_rejected(*(result for _, result in pairs))


def test_the_same_check_fails_on_the_stock_kernels(tiny, monkeypatch, caplog):
    monkeypatch.setenv("LOCALSPEC_KERNELS", "off")
    model = tiny(quant="q4_k_m")
    pairs = list(sweep(model, model, (254, 510), [GREEDY], widths=(1, 8, 33)))
    assert any(result.logits_digest != expected.logits_digest for expected, result in pairs)
    assert not any(result.exact for pair in pairs for result in pair)
    assert caplog.text.count("Exact output cannot be promised") == 1
    with pytest.raises(IncompatibleError, match="LOCALSPEC_KERNELS"):
        drafted(model, model, exact=True)


def check_against_plain(target, draft, **knobs):
    """The reply passes token 32, where a tiny model's sliding window wraps."""
    with plain(target, **knobs) as alone, drafted(target, draft, 5, **knobs) as helped:
        results = [helped.generate(prompt_of(28), max_tokens=16, **how) for how in (GREEDY, SEEDED)]
        expected = [alone.generate(prompt_of(28), max_tokens=16, **how) for how in (GREEDY, SEEDED)]
    assert list(map(outcome, results)) == list(map(outcome, expected))
    assert all(result.exact and result.finish_reason == "length" for result in results)
    assert_accepted_and_rejected(*results)


def error_against_stock(path, **knobs):
    """The median over 80 positions, because rounding can flip a mixture's choice of experts at a few."""
    tokens = np.random.default_rng(0).integers(4, N_VOCAB, 80).tolist()
    logits = []
    for stock in (False, True):
        with closing(LlamaModel(path, Knobs(n_threads=1, **knobs), 80, stock_kernels=stock)) as model:
            logits.append(model.score(tokens, 80).copy())
    ours, theirs = logits
    return np.median(np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1))


@pytest.mark.parametrize("flash_attn", [True, False])
@pytest.mark.parametrize("arch", TRANSFORMERS)
def test_each_architecture_is_exact_and_matches_the_stock_kernels(tiny, arch, flash_attn):
    target = tiny(arch, quant="q8_0")
    check_against_plain(target, tiny(arch, quant="q8_0", noise=0.03), flash_attn=flash_attn)
    assert error_against_stock(target, flash_attn=flash_attn) < 0.05
    assert error_against_stock(tiny(arch), flash_attn=flash_attn) < 0.01


# A coarse cache turns a last-bit difference into a whole step of its grid.
@pytest.mark.parametrize(
    ("cache", "tolerance"), [("q8_0", 0.03), ("q4_0", 0.1), ("q5_1", 0.06), ("bf16", 0.02)]
)
@pytest.mark.parametrize("arch", TRANSFORMERS)
def test_each_cache_type_is_exact_and_matches_the_stock_kernels(tiny, arch, cache, tolerance):
    knobs = {"cache_type_k": cache, "cache_type_v": cache}
    check_against_plain(tiny(arch, quant="q8_0"), tiny(arch, quant="q8_0", noise=0.03), **knobs)
    assert error_against_stock(tiny(arch), **knobs) < tolerance


def long_reply(runner):
    with runner:
        return runner.generate(prompt_of(250), max_tokens=12, **SEEDED)


@pytest.mark.parametrize(
    "knobs",
    [
        {"n_threads": 2},
        {"n_threads": 3},
        *({"n_batch": size} for size in (1, 7, 64)),
        *({"n_ubatch": size} for size in (1, 7, 64)),
        {"n_batch": 64, "n_ubatch": 7},
        {"n_batch": 2**24, "n_ubatch": 2**24},
    ],
    ids=str,
)
def test_threads_and_batch_sizes_change_nothing(tiny, knobs):
    model = tiny(quant="q4_k_m")
    result = long_reply(drafted(model, model, 9, {"draft": {**knobs, "n_threads": 1}}, **knobs))
    assert outcome(result) == outcome(long_reply(plain(model, n_batch=512, n_ubatch=512)))
    assert result.stats.spec_accept_rate == 1


@pytest.mark.parametrize("quant", ["q4_0", "q4_k_m", "q8_0"])
def test_the_scalar_kernels_give_the_same_bits(tiny, quant, monkeypatch):
    model = tiny(quant=quant)
    with plain(model) as runner:
        expected = runner.generate(prompt_of(40), max_tokens=12, **SEEDED)
    monkeypatch.setenv("LOCALSPEC_KERNELS", "scalar")
    with drafted(model, model) as runner:
        assert runner.describe()["target"]["kernels"]["isa"] == "scalar"
        assert outcome(runner.generate(prompt_of(40), max_tokens=12, **SEEDED)) == outcome(expected)


@pytest.mark.parametrize("reuse", [True, False])
def test_a_warm_reply_equals_a_cold_one(tiny, tmp_path, monkeypatch, reuse):
    target, draft = tiny(quant="q8_0"), tiny(quant="q8_0", noise=0.03)
    config = tmp_path / "config.yaml"
    config.write_text(f"inference: {{prompt_cache: {{enabled: {reuse}}}}}")
    settings = build.from_file(config, target, {"n_threads": 1, "speculative_config": forced(draft)})
    longest_pass = {}
    score_parts = LlamaModel.score_parts

    def recording(model, parts):
        longest_pass[model.path] = max(longest_pass.get(model.path, 0), *(len(part.tokens) for part in parts))
        return score_parts(model, parts)

    monkeypatch.setattr(LlamaModel, "score_parts", recording)
    steps = [(prompt_of(100), 0), (prompt_of(100), 99), (prompt_of(60) + "!?", 60), (PROMPT, 0)]
    with Runner.from_plan(Plan.of(settings)) as runner:
        for prompt, shared in steps:
            with plain(target) as cold:
                expected = cold.generate(prompt, max_tokens=16, **SEEDED)
            longest_pass.clear()
            result = runner.generate(prompt, max_tokens=16, **SEEDED)
            assert outcome(result) == outcome(expected)
            assert result.stats.cached_tokens == (shared if reuse else 0)
            if shared:
                assert (longest_pass[target] < 10, longest_pass[draft] < 10) == (reuse, reuse)
