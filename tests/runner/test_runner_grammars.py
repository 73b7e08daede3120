"""Constrained replies through the runner: valid, and equal to plain with every drafter."""

import json
from collections import Counter
from contextlib import ExitStack

import jsonschema
import pytest
from grammar_cases import MAX_TOKENS, cases
from runner_support import GREEDY, PROMPT, SEEDED, drafted, forced, outcome, plain
from tiny import FIRST_BYTE, THINKING

from localspec import Runner
from localspec.errors import ConfigError, InputError

SMALL = {"n_layer": 1, "n_embd": 128, "n_ff": 128, "pad_vocab": 16}
SAMPLINGS = [
    GREEDY,
    {},
    {"temperature": 1.5, "top_k": 20},
    {"top_p": 1, "repeat_penalty": 1.3},
    {"min_p": 0.1},
]


@pytest.fixture(scope="module")
def runners(tiny):
    path, bad = tiny(**SMALL), tiny(**{**SMALL, "seed": 9, "pad_vocab": 0})
    configs = {"auto, adaptive": {"method": "auto"}, "self-draft": forced(path), "bad draft": forced(bad)}
    configs |= {
        f"{name}, adaptive": {**configs[name], "adaptive": True} for name in ("self-draft", "bad draft")
    }
    for method in ("ngram", "suffix", "recycle"):
        configs[method] = {"method": method, "adaptive": False, "num_speculative_tokens": 4}
        configs[f"{method}, adaptive"] = {"method": method}
    with ExitStack() as stack:
        made = {name: Runner(path, speculative_config=one, n_threads=1) for name, one in configs.items()}
        yield stack.enter_context(plain(path)), {name: stack.enter_context(one) for name, one in made.items()}


@pytest.mark.slow
def test_200_cases_are_valid_and_equal_to_plain(runners):
    alone, drafting = runners
    names, accepted, drafted = list(drafting), Counter(), Counter()
    for number, case in enumerate(cases(200)):
        options = {**case.options, **SAMPLINGS[number % 5], "seed": number, "max_tokens": MAX_TOKENS}
        name, prompt = names[number % len(names)], f"{PROMPT} {number}"
        result = drafting[name].generate(prompt, **options)
        assert result.finish_reason == "stop", case
        case.check(result.text)
        assert outcome(result) == outcome(alone.generate(prompt, **options)), (name, case)
        accepted[name] += result.stats.spec_accept_token_num
        drafted[name] += result.stats.spec_draft_token_num
    assert all(accepted[name] for name in names if "adaptive" not in name)
    assert accepted["bad draft"] < drafted["bad draft"]
    assert accepted["self-draft"] > 0.9 * drafted["self-draft"]  # so the draft saw each position's mask


@pytest.mark.parametrize("max_tokens", [2, 5, 9])
def test_utf8_is_whole_in_every_chunk_and_a_cut_reply_says_length(runners, max_tokens):
    options = {"regex": "😀歪é", "max_tokens": max_tokens}
    whole = runners[0].generate(PROMPT, **options)
    chunks = [chunk.text for chunk in runners[1]["self-draft"].stream(PROMPT, **options)]
    assert "".join(chunks) == whole.text == {2: "\ufffd", 5: "😀\ufffd", 9: "😀歪é"}[max_tokens]
    assert set(chunks) <= {"", "😀", "歪", "é", "\ufffd"}
    assert whole.finish_reason == ("stop" if max_tokens == 9 else "length")


def test_rejected_drafts_leave_the_grammar_untouched(runners):
    closing = {FIRST_BYTE + ord('"'): 4, FIRST_BYTE + ord("}"): 1}
    options = {**SEEDED, "json_object": True, "logit_bias": closing, "logprobs": True, "max_tokens": 400}
    result = runners[1]["bad draft"].generate("Write some prose.", **options)
    assert outcome(result) == outcome(runners[0].generate("Write some prose.", **options))
    assert isinstance(json.loads(result.text), dict)
    assert result.stats.spec_accept_token_num < result.stats.spec_draft_token_num


@pytest.mark.parametrize("name", ["self-draft", "bad draft", "ngram"])
def test_no_stale_mask_and_no_round_after_the_grammar_ends(runners, name):
    for seed in range(3):
        result = runners[1][name].generate(PROMPT, regex=r"^user@example\.com$", temperature=0.5, seed=seed)
        assert (result.text, result.finish_reason) == ("user@example.com", "stop")
        stats = result.stats
        assert len(result.token_ids) == 13  # "user" is one token, and there is no end token
        assert stats.spec_verify_ct == 3 and stats.spec_accept_token_num == stats.spec_draft_token_num


def test_logprobs_are_those_of_the_unconstrained_model(runners):
    options = {"top_logprobs": 3, "max_tokens": 1, **GREEDY}
    free = runners[0].generate(PROMPT, **options).logprobs[0]
    held = runners[0].generate(PROMPT, choices=["~"], logit_bias={free.token_id: -50}, **options).logprobs[0]
    assert held.top == free.top and held.text == "~" and held.logprob < free.logprob


def test_a_prediction_is_only_a_draft(runners):
    options = {**SEEDED, "regex": "[0-9]{60}"}
    wanted = runners[0].generate(PROMPT, **options)
    edited = wanted.text[:20] + "no" + wanted.text[25:]
    chunks = list(runners[1]["ngram"].stream(PROMPT, prediction=edited, **options))
    assert outcome(chunks[-1].result) == outcome(wanted)
    assert [chunk.drafter for chunk in chunks].count("prediction") > 30
    assert outcome(runners[1]["auto, adaptive"].generate(PROMPT, prediction="wrong", **options)) == outcome(
        wanted
    )


def test_a_failed_constraint_leaves_the_runner_usable(runners):
    runner = runners[1]["self-draft"]
    with pytest.raises(ConfigError, match="#/items/uniqueItems"):
        runner.stream(PROMPT, json_schema={"items": {"type": "array", "uniqueItems": True}})
    with pytest.raises(InputError, match="could not be followed"):
        runner.generate(PROMPT, grammar='start: /[ab]/ /[cd]/ stuck\nstuck: stuck "x"')
    assert outcome(runner.generate(PROMPT, choices=["a", "b"], **SEEDED)) == outcome(
        runners[0].generate(PROMPT, choices=["a", "b"], **SEEDED)
    )


@pytest.mark.real_model
@pytest.mark.slow
def test_a_real_model_extracts_json(real_model, steady_planner):
    fields = {"name": {"type": "string"}, "city": {"type": "string"}, "population": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    text = "The village of Norrby lies near the city of Uppsala and has a population of 412."
    messages = [{"role": "user", "content": f"{text}\nGive its name, city and population as JSON."}]
    options = {"json_schema": schema, "max_tokens": 80, **GREEDY}
    path = real_model("smollm2_135m")
    with plain(path) as alone, Runner(path, speculative_config={"method": "auto"}, n_threads=1) as runner:
        chunks = list(runner.stream(messages, **options))
        result = chunks[-1].result
        assert outcome(result) == outcome(alone.chat(messages, **options))
    jsonschema.validate(value := json.loads(result.text), schema)
    assert value["population"] == 412 and "grammar" in [chunk.drafter for chunk in chunks]


@pytest.mark.parametrize("constraint", [{}, {"regex": "[a-z]{20}"}])
def test_a_reasoning_budget_gives_the_same_bits_under_any_drafter(tiny, constraint):
    def answer(runner):
        with runner:
            options = {"reasoning_budget": 9, "max_tokens": 40, "seed": 3, "ignore_eos": True, **constraint}
            return runner.chat([{"role": "user", "content": "Hi"}], **options)

    path = tiny(quant="q8_0", chat_template=THINKING)
    expected, guessed = answer(plain(path)), answer(drafted(path, path, 5))
    assert expected.reasoning and expected.text and guessed.stats.spec_accept_token_num
    recycled = answer(Runner(path, speculative_config={"method": "recycle", "adaptive": False}))
    assert outcome(guessed) == outcome(recycled) == outcome(expected)
