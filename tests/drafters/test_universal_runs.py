"""Through the runner, a draft with another tokenizer changes nothing."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from other_tokenizers import BRACKETS, write_other

from localspec import Runner
from localspec.drafters.vocabulary_file import TokenTable
from localspec.gguf_header import read_header

SHAPES = {
    "chain": {"adaptive": False, "num_speculative_tokens": 3},
    "tree": {"adaptive": False, "speculative_token_tree": [(0,), (1,), (0, 0), (0, 1), (1, 0)]},
    "planned": {},
}
TEXTS = st.lists(
    st.sampled_from([" the", " theory", "2024", ".\n\n", "  ", "é", "日本", "🙂", "<|im_end|>", "</s>", "x"]),
    min_size=1,
    max_size=8,
).map("".join)
OPTIONS = st.tuples(
    st.sampled_from([{"temperature": 0}, {"temperature": 0.7}, {"temperature": 1.5, "top_k": 5}]),
    st.sampled_from([{}, {}, {"repeat_penalty": 1.3}, {"logit_bias": {40: 5}}]),
    st.sampled_from([{}, {}, {"regex": "( the| and|é|[0-9]){9}"}, {"json_schema": {"type": "array"}}]),
    st.fixed_dictionaries({"seed": st.integers(0, 99), "max_tokens": st.integers(1, 16)}),
).map(lambda parts: {key: value for part in parts for key, value in part.items()})


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    others = {kind: write_other(folder / f"{kind}.gguf", kind) for kind in ("wide", "sentencepiece")}
    return {"tiny": tiny(n_layer=1), **others}


def runner(target, draft=None, knobs=None, /, **fields):
    config = {"method": "universal", "model": str(draft), **fields} if draft else {"method": "none"}
    return Runner(target, speculative_config=config, n_threads=1, **(knobs or {}))


def bits(result):
    return result.token_ids, result.logits_digest, result.text, result.finish_reason


@pytest.mark.parametrize(
    ("target", "draft", "shape"),
    [
        ("wide", "tiny", "tree"),
        ("wide", "tiny", "planned"),
        ("tiny", "sentencepiece", "chain"),
        ("sentencepiece", "wide", "tree"),
    ],
)
@pytest.mark.slow
def test_any_request_equals_plain(models, target, draft, shape, caplog, steady_planner):
    drafted = []

    @settings(max_examples=20)
    @given(TEXTS, st.booleans(), OPTIONS)
    def check(text, chat, options):
        expected, result = (
            each.chat([{"role": "user", "content": text}], **options)
            if chat
            else each.generate(text, **options)
            for each in (alone, helped)
        )
        assert bits(result) == bits(expected)
        drafted.append(result.stats.spec_draft_token_num)

    with runner(models[target]) as alone, runner(models[target], models[draft], **SHAPES[shape]) as helped:
        check()
    assert sum(drafted)
    assert "failed" not in caplog.text


def test_slots_equal_plain_and_accept_drafts(tiny):
    prompts = ["Hello world", "Hello world, the quick", "1234", "日本"]
    knobs = {"n_parallel": 3}
    with ExitStack() as stack:
        alone = stack.enter_context(runner(tiny()))
        helped = stack.enter_context(
            runner(tiny(), tiny(tokenizer_variant="tokens"), knobs, **SHAPES["tree"])
        )
        options = {"max_tokens": 24, "temperature": 0.7, "seed": 1, "regex": "[0-9]{30}"}
        results = list(
            stack.enter_context(ThreadPoolExecutor(4)).map(lambda p: helped.generate(p, **options), prompts)
        )
        assert [bits(result) for result in results] == [bits(alone.generate(p, **options)) for p in prompts]
    assert all(result.stats.spec_accept_token_num for result in results)


def test_drafting_goes_on_past_the_drafts_own_context(models):
    options = {"max_tokens": 60, "temperature": 0, "regex": "[a-z ]{200}"}
    small = {"draft": {"context_length": 32}, "adaptive": False, "num_speculative_tokens": 1}
    with runner(models["wide"]) as alone, runner(models["wide"], models["tiny"], **small) as helped:
        assert helped.describe()["draft"]["settings"]["context_length"] == 32
        result = helped.generate("the water " * 40, **options)
        assert bits(result) == bits(alone.generate("the water " * 40, **options))
    assert result.stats.spec_draft_token_num > result.stats.spec_verify_ct / 2 > 10


def test_reasoning_and_tools_equal_plain_with_a_draft_that_knows_neither(tmp_path, models, caplog):
    template = BRACKETS + "{% if enable_thinking %}<think>{% else %}<think></think>{% endif %}"
    target = write_other(tmp_path / "thinks.gguf", "wide", chat_template=template)
    tools = [{"type": "function", "function": {"name": "water"}}]
    with runner(target) as alone, runner(target, models["tiny"], **SHAPES["chain"]) as helped:
        for options in ({"enable_thinking": True}, {"tools": tools, "tool_choice": "required"}):
            asked = [{"role": "user", "content": "Hello"}]
            expected, result = (
                each.chat(asked, max_tokens=12, seed=3, **options) for each in (alone, helped)
            )
            assert bits(result) == bits(expected) and result.stats.spec_draft_token_num
            assert bool(result.reasoning) == ("enable_thinking" in options)
    assert not caplog.records


def test_a_trimmed_draft_equals_plain(tmp_path, models):
    TokenTable(read_header(models["tiny"])).write(file := tmp_path / "kept.json", range(100, 130))
    with (
        runner(models["wide"]) as alone,
        runner(models["wide"], models["tiny"], draft_vocab=file, **SHAPES["chain"]) as helped,
    ):
        expected, result = (each.generate("the theory", max_tokens=24, seed=1) for each in (alone, helped))
        assert bits(result) == bits(expected) and helped.describe()["draft"]["vocabulary"]["trimmed_steps"]
