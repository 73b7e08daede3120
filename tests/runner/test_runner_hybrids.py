"""Hybrid and recurrent models: speculation by rollback, and prompts reused through checkpoints."""

import random
import shutil
from contextlib import closing

import pytest
from runner_support import (
    GREEDY,
    PROMPT,
    SEEDED,
    assert_accepted_and_rejected,
    drafted,
    outcome,
    plain,
    prompt_of,
)
from tiny import CHATML, FIRST_BYTE, HYBRIDS, WINDOWED

from localspec import ConfigError, IncompatibleError, Runner
from localspec.cache import checkpoints
from localspec.config.build import from_file, from_keywords
from localspec.drafters.base import Guess
from localspec.drafters.ngram import Ngram
from localspec.engine.knobs import Knobs
from localspec.engine.llama.model import LlamaModel
from localspec.engine.llama.slots import Slots
from localspec.errors import CancelledError
from localspec.session.fetching import fetched
from localspec.session.fitting import estimate
from localspec.session.plan import Plan

ROLLBACK = {"hybrid": "rollback"}
# Like Qwen3.5's, it opens a reply with words that the next turn does not repeat.
FORGETFUL = CHATML + "{% if add_generation_prompt %}(thinking it over){% endif %}"


@pytest.fixture(autouse=True)
def localspec_home(_session_home):
    """One for all of these tests, which spares them each model's trial and self-tests."""


def always(n_draft, **fields):
    return {"method": "ngram", "adaptive": False, "num_speculative_tokens": n_draft, **ROLLBACK, **fields}


@pytest.mark.parametrize("arch", HYBRIDS)
@pytest.mark.parametrize("options", [GREEDY, SEEDED])
def test_a_rejection_at_every_position_leaves_the_bits_of_plain(tiny, monkeypatch, arch, options):
    path, n_draft, prompt = tiny(arch, quant="q4_0"), 5, prompt_of(140)
    with plain(path) as runner:
        expected = runner.generate(prompt, max_tokens=60, **options)
    right, passes = [], []

    def guess(_, tokens, pending, sampler):
        """Right for one token more in each round, up to the whole draft."""
        if not pending:
            right.append(len(right) % (n_draft + 1))
        return Guess(expected.token_ids[len(tokens) - 140 + len(pending)] ^ (len(pending) >= right[-1]), 0.9)

    monkeypatch.setattr(Ngram, "guess", guess)
    with Runner(path, speculative_config=always(n_draft), n_threads=2) as runner:
        target, score = runner._loaded.target, LlamaModel.score_parts
        monkeypatch.setattr(target, "score_parts", lambda parts: passes.extend(parts) or score(target, parts))
        result = runner.generate(prompt, max_tokens=60, **options)
    assert outcome(result) == outcome(expected) and result.exact
    stats = result.stats
    assert len(right) > 12 and sum(right[:-1]) <= stats.spec_accept_token_num <= sum(right)
    # Nothing was read twice, as it would be after going back to a checkpoint.
    assert sum(len(part.tokens) for part in passes) == 140 + stats.spec_verify_ct + stats.spec_draft_token_num


@pytest.mark.parametrize("knobs", [{"n_ubatch": 4}, {"flash_attn": False, "n_parallel": 2}])
def test_a_draft_model_drafts_for_a_hybrid(tiny, knobs, caplog):
    with plain(tiny("qwen35"), **knobs) as runner:
        expected = runner.generate(PROMPT, max_tokens=48, temperature=8, seed=1)
    with drafted(tiny("qwen35"), tiny(), 4, ROLLBACK, **knobs) as runner:
        result = runner.generate(PROMPT, max_tokens=48, temperature=8, seed=1)
        assert runner.describe()["n_draft"] == (2 if "n_ubatch" in knobs else 4)
    assert outcome(result) == outcome(expected)
    assert_accepted_and_rejected(result)
    assert ("at most 2 drafted tokens" in caplog.text) == ("n_ubatch" in knobs)


def test_auto_and_a_tree_draft_chains_that_can_be_undone(tiny, caplog, steady_planner):
    path, options = tiny("lfm2"), {"max_tokens": 40, **GREEDY}
    with plain(path) as runner:
        expected = runner.generate(PROMPT, **options)
    for fields, longest in (({}, 8), ({"speculative_token_tree": "[(0,), (1,), (0, 0)]"}, 2)):
        with Runner(path, speculative_config={**ROLLBACK, **fields}, n_threads=1) as runner:
            result = runner.generate(PROMPT, prediction=expected.text, **options)
            assert (runner.describe()["n_draft"], runner.describe()["trees"]) == (longest, False)
        assert outcome(result) == outcome(expected) and result.stats.spec_draft_token_num
    assert "verifies one branch" in caplog.text


def test_the_refusal_names_the_flag_wherever_the_target_can_roll_back(tiny):
    def verdict(arch, **fields):
        return Plan.of(from_keywords(arch if arch.endswith("4b") else tiny(arch), fields)).verdict

    for arch in (*HYBRIDS, "qwen3_5_4b"):
        assert not verdict(arch).ok and "--hybrid rollback" in verdict(arch).reason
        assert verdict(arch, hybrid="Rollback").ok
    unlike, hybrid = tiny(tokenizer_variant="tokens"), tiny("lfm2")
    for arch, fields in (("mamba", {}), ("lfm2", {"model": unlike}), ("llama", {"model": hybrid})):
        assert not verdict(arch, **fields, **ROLLBACK).ok
        assert not verdict(arch, **fields).ok
        assert ("--hybrid" in verdict(arch, **fields).reason) == (arch == "lfm2")


def test_the_setting_is_read_and_checked(tiny, tmp_path):
    (file := tmp_path / "a.yaml").write_text("inference: {speculative: {enabled: true, hybrid: rollback}}")
    assert from_file(file, tiny()).speculative.hybrid == "rollback"
    with pytest.raises(ConfigError, match="hybrid must be 'refuse' or 'rollback'"):
        from_keywords(tiny(), {"hybrid": "yes"})
    with pytest.raises(ConfigError, match="at least 3"):
        Runner(tiny("lfm2"), speculative_config=ROLLBACK, n_batch=2)


def test_the_self_test_catches_a_rollback_that_leaves_a_trace(tiny, tmp_path, monkeypatch, caplog):
    def rewind(slots, saved, length, failed):
        """Rolls back the cells and the position, but keeps the state after the rejected tokens."""
        if length:
            late = saved.read()
            late[12:16].view("<i4")[0] = length - 1
            assert saved.write(late)
        return real(slots, saved, length, failed)

    real, path = Slots._rewind, shutil.copy(tiny("qwen35"), tmp_path / "untested.gguf")
    monkeypatch.setattr(Slots, "_rewind", rewind)
    with pytest.raises(IncompatibleError, match="self-test of hybrid rollback"):
        Runner(path, speculative_config=ROLLBACK, n_threads=1)
    with Runner(path, speculative_config=ROLLBACK, n_threads=1, on_incompatible="plain") as runner:
        assert runner.describe()["method"] == "none" and "self-test" in caplog.text


@pytest.mark.parametrize("arch", [*HYBRIDS, "mamba", *WINDOWED])
@pytest.mark.slow
def test_later_turns_and_conversations_reuse_the_prompt(tiny, tmp_path, arch):
    path, options = tiny(arch, chat_template=FORGETFUL), {"max_tokens": 40, **GREEDY}
    options["logit_bias"] = {FIRST_BYTE + ord("7"): 100}
    (config := tmp_path / "fresh.yaml").write_text("inference: {prompt_cache: {enabled: false}}")
    system = {"role": "system", "content": prompt_of(150)}
    speculative = ROLLBACK if arch == "qwen35" else {"method": "none"}
    with (
        Runner(path, speculative_config=speculative, n_threads=1) as runner,
        Runner.from_plan(Plan.of(from_file(config, path, {"n_threads": 1}))) as fresh,
    ):
        messages, read = [system], 0
        for turn in range(3):
            messages.append({"role": "user", "content": f"Question {turn}"})
            result = runner.chat(messages, **options)
            assert result.stats.cached_tokens >= read - 32
            read = result.stats.prompt_tokens
            assert outcome(result) == outcome(fresh.chat(messages, **options))
            messages.append({"role": "assistant", "content": result.text})
        other = [system, {"role": "user", "content": "Something else"}]
        result = runner.chat(other, **options)
        assert result.stats.cached_tokens > 150 and outcome(result) == outcome(fresh.chat(other, **options))


def test_a_hybrid_with_a_window_speculates_but_keeps_no_checkpoints(tiny):
    path, prompt = tiny("lfm2", window=16), prompt_of(100)
    with plain(path) as runner:
        expected = runner.generate(prompt, max_tokens=40, **GREEDY)
    with drafted(path, tiny(), 4, ROLLBACK) as runner:
        results = [runner.generate(prompt, max_tokens=40, **GREEDY) for _ in range(2)]
    assert [(outcome(r), r.stats.cached_tokens) for r in results] == [(outcome(expected), 0)] * 2


@pytest.mark.parametrize("arch", [*HYBRIDS, "mamba"])
def test_any_mix_of_rollbacks_checkpoints_and_cancelled_passes_keeps_the_bits(tiny, monkeypatch, arch):
    monkeypatch.setattr(checkpoints, "MOST_STATES", 3)
    rng, knobs = random.Random(arch), Knobs(n_threads=1, context_length=512, n_ubatch=16)
    model, fresh = LlamaModel(tiny(arch), knobs, snapshots=4), LlamaModel(tiny(arch), knobs)
    with closing(model), closing(fresh):
        for _ in range(40):
            tokens = rng.choices(range(FIRST_BYTE, 300), k=rng.choice([1, 3, 5, 20]))
            found = model.score(tokens, 1).tobytes()
            fresh.rollback(0)
            assert found == fresh.score(model.tokens, 1).tobytes()
            for step in rng.choices(["save", "back", "cancel"], [4, 4, 1], k=2):
                length, saved = len(model.tokens), list(model.state.saved)
                if step == "save":
                    checkpoints.checkpoint(model)
                elif step == "back":
                    model.rollback(length := max(length - rng.choice([1, 2, 4, 9]), 0))
                else:
                    model.interrupt()
                    with pytest.raises(CancelledError):
                        model.score(tokens, 1)
                    model.interrupt(False)
                assert max((at for at in saved if at <= length), default=0) <= len(model.tokens) <= length
                assert len(model.state.saved) <= 3


def test_checkpoints_stay_within_their_memory_and_spare_the_first_message(tiny, monkeypatch):
    with closing(LlamaModel(tiny("nemotron_h"), Knobs(n_threads=1, context_length=256))) as model:
        state = model.state
        monkeypatch.setattr(checkpoints, "MOST_BYTES", 5 * state.size + 1)
        for _ in range(40):
            model.score([7] * 4, 0)
            checkpoints.checkpoint(model, pinned=8)
        assert sum(each.nbytes for each in state.saved.values()) == 5 * state.size
        assert {8, 160} < set(state.saved)


def test_the_memory_estimate_counts_snapshots_and_checkpoints(tiny):
    def caches(**fields):
        plan = fetched(Plan.of(from_keywords(tiny("nemotron_h"), fields, {"context_length": 8})))
        return estimate(plan, 0).caches

    with closing(LlamaModel(tiny("nemotron_h"), Knobs(n_threads=1, context_length=8))) as model:
        size = model.state.size
    assert caches(method="none") == pytest.approx(17 * size, rel=0.1)
    assert caches(**always(6)) == pytest.approx(23 * size, rel=0.1)


@pytest.mark.parametrize("arch", ["qwen35", "lfm2", "nemotron_h"])
def test_rollback_is_portable(tiny, arch):
    with Runner(tiny(arch), speculative_config={"method": "ngram", "hybrid": "rollback"}) as runner:
        result = runner.generate("abcabcabc", max_tokens=12, temperature=0)
    assert result.portable and result.stats.spec_verify_ct
