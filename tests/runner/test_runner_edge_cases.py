"""Kinds of request that break speculative decoders."""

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
from tiny import BOS, CHATML, N_VOCAB, WINDOWED, write_model

from localspec import EngineError, IncompatibleError, ModelFileError
from localspec.engine.llama.model import LlamaModel


@pytest.fixture(scope="module")
def target(tiny):
    return tiny(quant="q8_0")


@pytest.fixture(scope="module")
def alone(target):
    with plain(target) as runner:
        yield runner


@pytest.fixture(scope="module")
def self_drafted(target):
    with drafted(target, target, 8) as runner:
        yield runner


@pytest.fixture(scope="module")
def badly_drafted(tiny, target):
    with drafted(target, tiny(quant="q8_0", seed=1), 3) as runner:
        yield runner


@pytest.fixture
def agreed(alone, self_drafted, badly_drafted):
    """The plain result, once a perfect and a useless draft have given the same."""

    def generate(prompt=PROMPT, **options):
        expected = alone.generate(prompt, **options)
        for runner in (self_drafted, badly_drafted):
            assert outcome(runner.generate(prompt, **options)) == outcome(expected)
        return expected

    return generate


def test_statistics_count_drafted_and_accepted_tokens(alone, self_drafted, badly_drafted):
    none, good, bad = (
        runner.generate(PROMPT, max_tokens=28, **GREEDY).stats
        for runner in (alone, self_drafted, badly_drafted)
    )
    assert (none.spec_verify_ct, none.spec_accept_rate, none.spec_accept_length) == (0, 0, 1)
    assert (good.spec_verify_ct, good.spec_draft_token_num, good.spec_accept_token_num) == (3, 24, 24)
    assert (good.spec_accept_rate, good.spec_accept_length) == (1, 9)
    assert bad.spec_draft_token_num > 60 and bad.spec_accept_rate < 0.1
    assert 0 < good.prefill_seconds < good.prefill_seconds + good.decode_seconds <= good.e2e_latency


def test_rejected_drafts_use_no_random_numbers(agreed):
    first, again, other = (agreed(temperature=2, seed=seed, max_tokens=10) for seed in (42, 42, 43))
    assert first.token_ids == again.token_ids != other.token_ids


@pytest.mark.parametrize("limit", range(1, 11))
def test_a_reply_never_overshoots(agreed, limit):
    result = agreed(" the dog" * 12, max_tokens=limit, **GREEDY)
    assert len(result.token_ids) == result.stats.completion_tokens == limit
    assert result.finish_reason == "length"


def test_a_stop_string_that_spans_three_tokens(agreed, alone, self_drafted):
    texts = [chunk.text for chunk in alone.stream(PROMPT, max_tokens=100, **GREEDY)]
    runs = (n for n in range(2, 97) if all(text and text.isascii() for text in texts[n - 1 : n + 3]))
    start = next(runs)
    options = {"max_tokens": 100, "stop": "".join(texts[start : start + 3]), "top_logprobs": 2, **GREEDY}
    result = agreed(**options)
    assert (result.text, result.finish_reason) == ("".join(texts[:start]), "stop")
    assert len(result.token_ids) == len(result.logprobs) == start + 3
    chunks = list(self_drafted.stream(PROMPT, **options))
    assert "".join(chunk.text for chunk in chunks) == result.text
    assert [entry for chunk in chunks for entry in chunk.logprobs] == result.logprobs
    assert [chunk.result is not None for chunk in chunks] == [False] * (start + 2) + [True]
    assert outcome(chunks[-1].result) == outcome(result)
    assert {chunk.drafter for chunk in chunks} == {None, "draft_model"}


def test_chunks_join_to_the_text_wherever_a_character_is_cut(alone, self_drafted):
    whole = alone.generate(PROMPT, max_tokens=400, **SEEDED)
    model = self_drafted._loaded.target
    pieces = [model.vocabulary.piece(token) for token in whole.token_ids]
    split = next(character for character in whole.text if character > "\x7f" and character != "\ufffd")
    inside = next(n for n in range(400) if split in b"".join(pieces[: n + 1]).decode(errors="replace"))
    for limit in (inside, inside + 1):
        chunks = self_drafted.stream(PROMPT, max_tokens=limit, **SEEDED)
        joined = b"".join(chunk.text.encode() for chunk in chunks).decode()
        assert joined == b"".join(pieces[:limit]).decode(errors="replace")


@pytest.mark.parametrize(
    ("name", "values"),
    [("frequency_penalty", (-2, 2)), ("presence_penalty", (-2, 2)), ("repeat_penalty", (0.5, 2))],
)
def test_penalties_take_effect_and_equal_plain(agreed, name, values):
    low, high = (agreed(max_tokens=40, **GREEDY, **{name: value}) for value in values)
    assert len(set(low.token_ids)) < len(set(high.token_ids))


def test_logprobs_are_the_targets(agreed):
    result = agreed(max_tokens=10, logprobs=True, top_logprobs=3, **GREEDY)
    assert [entry.token_id for entry in result.logprobs] == result.token_ids
    for entry in result.logprobs:
        assert len(entry.top) == 3
        assert 0 >= entry.logprob == entry.top[0].logprob >= entry.top[1].logprob >= entry.top[2].logprob


@pytest.mark.parametrize("pads", [(128, 0), (0, 128)])
def test_padded_vocabularies_work_both_ways_round(tiny, pads, caplog):
    target, draft = (tiny(quant="q8_0", pad_vocab=pad) for pad in pads)
    with plain(target) as alone, drafted(target, draft) as runner:
        result = runner.generate(PROMPT, max_tokens=48, **SEEDED)
        assert outcome(result) == outcome(alone.generate(PROMPT, max_tokens=48, **SEEDED))
    assert (max(result.token_ids) >= N_VOCAB) == bool(pads[0])
    assert result.stats.spec_draft_token_num >= 30 and not caplog.records


@pytest.mark.parametrize("arch", ["mamba", "lfm2"])
def test_hybrid_and_recurrent_models_only_run_plainly(tiny, target, arch, caplog):
    for pair in ((tiny(arch), target), (target, tiny(arch))):
        with pytest.raises(IncompatibleError, match=arch):
            drafted(*pair)
    with plain(tiny(arch)) as runner:
        first, second = (runner.generate(PROMPT, max_tokens=64, **GREEDY) for _ in range(2))
    with drafted(tiny(arch), target, on_incompatible="plain") as runner:
        fallback = runner.generate(PROMPT, max_tokens=64, **GREEDY)
    assert outcome(first) == outcome(second) == outcome(fallback)
    assert len(first.token_ids) == 64 and fallback.stats.spec_draft_token_num == 0
    assert "without speculation" in caplog.text


@pytest.mark.parametrize("arch", WINDOWED)
@pytest.mark.slow
def test_a_sliding_window_survives_rejections(tiny, arch):
    target = tiny(arch, quant="q8_0")
    with plain(target) as alone, drafted(target, tiny(arch, quant="q8_0", seed=1), 2) as runner:
        result = runner.generate(prompt_of(28), max_tokens=200, **GREEDY)
        assert outcome(result) == outcome(alone.generate(prompt_of(28), max_tokens=200, **GREEDY))
    assert result.stats.spec_draft_token_num - result.stats.spec_accept_token_num > 32


def test_twenty_windowed_requests_in_a_row(tiny, caplog):
    target = tiny("gemma3", quant="q8_0")
    with drafted(target, tiny("gemma3", quant="q8_0", noise=0.03), context_length=256) as runner:
        prompts = [prompt_of(40 + 37 * n % 150) + PROMPT for n in range(20)]
        results = [runner.generate(prompt, max_tokens=8, **GREEDY) for prompt in prompts]
    with plain(target) as alone:
        for prompt, result in zip(prompts, results, strict=True):
            alone.generate("!", max_tokens=1)  # leaves nothing to reuse
            assert outcome(result) == outcome(alone.generate(prompt, max_tokens=8, **GREEDY))
    assert_accepted_and_rejected(*results)
    assert not caplog.records


def test_a_failing_draft_costs_only_speed(tiny, target, alone, monkeypatch, caplog):
    draft, decode = tiny(quant="q8_0", noise=0.03), LlamaModel._decode

    def failing(model, rows, outputs):
        if model.path == draft and rows[0].position > 30:
            raise EngineError("No room.")
        return decode(model, rows, outputs)

    monkeypatch.setattr(LlamaModel, "_decode", failing)
    with drafted(target, draft) as runner:
        for count in (1, 2):
            result = runner.generate(prompt_of(20), max_tokens=40, **GREEDY)
            assert outcome(result) == outcome(alone.generate(prompt_of(20), max_tokens=40, **GREEDY))
            assert result.stats.spec_draft_token_num and caplog.text.count("draft model failed") == count


@pytest.mark.parametrize(("context", "length"), [(256, 248), (256, 255), (100, 90), (2, 1)])
def test_a_draft_is_shortened_to_fit_the_context(target, context, length):
    with plain(target, context_length=context) as alone:
        expected = alone.generate(prompt_of(length), **GREEDY)
    with drafted(target, target, 16, context_length=context) as runner:
        result = runner.generate(prompt_of(length), **GREEDY)
    assert outcome(result) == outcome(expected)
    assert (len(result.token_ids), result.finish_reason) == (context - length, "length")
    assert result.stats.spec_accept_token_num == max(0, context - length - 2)


@pytest.mark.parametrize("fields", [{"draft": {"context_length": 512}}, {"max_model_len": 512}], ids=str)
def test_the_target_carries_on_past_the_drafts_context(target, alone, fields, caplog):
    with drafted(target, target, 4, fields, context_length=1024) as runner:
        for length, counts in ((500, range(1, 13)), (600, [0]), (100, [39])):
            result = runner.generate(prompt_of(length), max_tokens=50, **GREEDY)
            assert outcome(result) == outcome(alone.generate(prompt_of(length), max_tokens=50, **GREEDY))
            assert result.stats.spec_draft_token_num in counts
    assert not caplog.records


def test_adaptive_drafting_backs_off_from_a_useless_draft(tiny, target, alone):
    with drafted(target, tiny(quant="q8_0", seed=1), 8, {"adaptive": True}) as runner:
        result = runner.generate(PROMPT, max_tokens=200, **GREEDY)
    assert outcome(result) == outcome(alone.generate(PROMPT, max_tokens=200, **GREEDY))
    assert result.stats.spec_draft_token_num < 400  # a quarter of what a fixed length would draft


@pytest.mark.parametrize(
    ("options", "prompt", "count"),
    [
        ({"add_bos": True, "chat_template": "{{ bos_token }}" + CHATML}, None, 1),
        ({"add_bos": True}, None, 1),
        ({"add_bos": True}, "<s>Hello", 1),
        ({"add_bos": True}, "Hello", 1),
        ({}, None, 0),
        ({}, "Hello", 0),
    ],
)
def test_bos_is_never_doubled(tiny, options, prompt, count):
    model = tiny(quant="q8_0", **options)
    with drafted(model, model) as runner:
        *_, last = runner.stream(prompt or [{"role": "user", "content": "Hello"}], max_tokens=6, **GREEDY)
        seen = [model.tokens[: last.result.stats.prompt_tokens] for model in runner._loaded.models()]
    assert seen[0] == seen[1]
    assert seen[0].count(BOS) == seen[0][:1].count(BOS) == count


def test_a_split_model(tmp_path, alone):
    write_model(tmp_path / "split.gguf", quant="q8_0", shards=3)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    with drafted(first, second) as runner:
        result = runner.generate(PROMPT, max_tokens=8, **GREEDY)
    assert outcome(result) == outcome(alone.generate(PROMPT, max_tokens=8, **GREEDY))
    third.unlink()
    with pytest.raises(ModelFileError, match=third.name):
        plain(first)


@pytest.mark.parametrize("kind", ["empty", "1 KB", "90%", "html"])
def test_a_damaged_file_is_named(tmp_path, target, kind):
    data, broken = target.read_bytes(), tmp_path / "broken.gguf"
    cuts = {"empty": b"", "1 KB": data[:1024], "90%": data[: len(data) * 9 // 10], "html": b"<html></html>"}
    broken.write_bytes(cuts[kind])
    for pair in ((broken, target), (target, broken)):
        with pytest.raises(ModelFileError, match=r"broken\.gguf"):
            drafted(*pair)
