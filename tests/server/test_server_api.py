"""The routes, through the official client. "fast" drafts with a noisy copy of itself, "self" with itself."""

import json
import math
import re
import runpy
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pydantic
import pytest
from grammar_cases import MAX_TOKENS, cases
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from server_support import (
    CHAT,
    ENDLESS,
    HELLO,
    LEGACY,
    forced,
    gathered,
    message_of,
    outcome,
    serving,
    settings,
)
from tiny import EOS, FIRST_BYTE, THINKING

from localspec import Runner
from localspec.server import fields

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions

NO_END = ENDLESS["logit_bias"]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]


@pytest.fixture(scope="module")
def site(tiny):
    path = tiny(quant="q8_0")
    catalog = {
        "plain": settings(path, n_parallel=1),
        "fast": settings(path, forced(tiny(quant="q8_0", noise=0.05))),
        "self": settings(path, forced(path)),
        "auto": settings(path, {"method": "auto"}),
        "eager": settings(path, {"method": "ngram", "adaptive": False, "prompt_lookup_min": 8}),
        **{name: settings(path, {"method": name}) for name in ("ngram", "suffix", "recycle")},
        "preset": settings(path, system="Be brief.", seed=3, max_tokens=5, regex="[a-c]+", logprobs=True),
        "thinker": settings(tiny(quant="q8_0", chat_template=THINKING)),
    }
    with serving(catalog) as running:
        yield running


@pytest.fixture(scope="module")
def library(tiny):
    with Runner(tiny(quant="q8_0"), speculative_config={"method": "none"}, n_threads=1) as runner:
        yield runner


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"temperature": 0}, {"temperature": 0}),
        ({"seed": 5, "temperature": 1.5, "top_p": 0.5}, {"seed": 5, "temperature": 1.5, "top_p": 0.5}),
        ({"seed": 5, "top_k": 2, "min_p": 0.1}, {"seed": 5, "top_k": 2, "min_p": 0.1}),
        ({"seed": -2}, {"seed": 2**64 - 2}),
        ({"seed": 1, "top_p": 0}, {"temperature": 0}),
        ({"seed": 1, "repetition_penalty": 9}, {"seed": 1, "repeat_penalty": 9}),
        ({"seed": 1, "frequency_penalty": -2}, {"seed": 1, "frequency_penalty": -2}),
        ({"seed": 1, "logit_bias": {"70": 100}}, {"seed": 1, "logit_bias": {70: 100}}),
        ({"seed": 1, "max_tokens": None, "max_completion_tokens": 3}, {"seed": 1, "max_tokens": 3}),
        ({"seed": 1, "user": "u", "store": False, "metadata": {"a": "b"}, "tools": None}, {"seed": 1}),
        ({"seed": 1, "stop": [""], "grammar": "", "typical_p": 1.0, "audio": None, "tools": []}, {"seed": 1}),
    ],
)
@pytest.mark.slow
def test_a_response_equals_the_librarys_plain_result(site, library, sent, meant):
    expected = library.chat(HELLO, **{"max_tokens": 16, **meant})
    answer = site.chat("fast", extra_body={"max_tokens": 16, **sent})
    ChatCompletion.model_validate(answer.to_dict())
    [choice], stats = answer.choices, expected.stats
    assert outcome(choice) == (expected.token_ids, expected.logits_digest, expected.finish_reason)
    assert (choice.message.content, answer.model, answer.exact) == (expected.text, "fast", True)
    assert (answer.numerics, answer.portable) == (expected.numerics, expected.portable)
    assert (answer.logits_digest, answer.stats.keys()) == (expected.logits_digest, stats.to_dict().keys())
    assert answer.usage.prompt_tokens == stats.prompt_tokens
    assert answer.usage.total_tokens == stats.prompt_tokens + len(expected.token_ids)


def test_a_stream_equals_the_whole_response_with_a_stop_and_logprobs(site):
    asked = {"seed": 4, "max_tokens": 40, "logprobs": True, "top_logprobs": 3, "logit_bias": NO_END}
    text = site.chat(**asked).choices[0].message.content
    asked["stop"] = stop = re.search(r"(?<=.{6})[ -~]{4}", text)[0]
    whole = site.chat(**asked)
    chunks = list(site.chat("self", **asked, stream=True, stream_options={"include_usage": True}))
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    said = gathered(chunks)
    assert said == message_of(whole.choices[0])
    assert (said["content"], said["outcome"][2]) == (text[: text.index(stop)], "stop")
    assert [len(entry.top_logprobs) for entry in said["logprobs"]] == [3] * whole.usage.completion_tokens
    assert len({chunk.id for chunk in chunks}) == 1
    assert [chunk.usage for chunk in chunks[:-1]] == [None] * (len(chunks) - 1) and not chunks[-1].choices
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens
    assert chunks[-1].stats["spec_accept_token_num"] > 0


def test_a_stream_without_usage_ends_with_statistics_and_done(site):
    response = site.raw(CHAT, {"messages": HELLO, "max_tokens": 3, "stream": True})
    *events, done, rest = response.text.split("\n\n")
    assert response.getheader("content-type").startswith("text/event-stream")
    assert (done, rest) == ("data: [DONE]", "")
    last = json.loads(events[-1].removeprefix("data: "))
    assert last["choices"][0]["finish_reason"] and last["exact"] and "usage" not in last


def test_logprob_bytes_join_to_the_text_when_tokens_split_characters(site):
    chunks = list(site.chat("fast", max_tokens=20, logprobs=True, stream=True, extra_body={"regex": "😀歪é"}))
    said = gathered(chunks)
    assert said["content"] == "😀歪é"
    assert bytes(byte for entry in said["logprobs"] for byte in entry.bytes).decode() == "😀歪é"


def test_choices_take_seeds_in_turn_and_count_the_prompt_once(site):
    solos = [site.chat(seed=seed) for seed in range(7, 13)]
    answer = site.chat("fast", seed=7, n=6)
    chunks = list(site.chat("fast", seed=7, n=6, stream=True))
    expected = [message_of(solo.choices[0]) for solo in solos]
    assert [*map(message_of, answer.choices)] == [gathered(chunks, at) for at in range(6)] == expected
    assert len({choice.logits_digest for choice in answer.choices}) == 6
    assert answer.usage.prompt_tokens == solos[0].usage.prompt_tokens
    assert answer.usage.completion_tokens == sum(solo.usage.completion_tokens for solo in solos)


def test_legacy_completions_with_several_prompts_logprobs_and_echo(site, library):
    create, prompts = site.client.completions.create, ["Hello", "the quick"]
    asked = {"model": "fast", "seed": 2, "logit_bias": NO_END}
    answer = create(prompt=prompts, n=2, logprobs=2, **asked)
    Completion.model_validate(answer.to_dict())
    for choice in answer.choices:
        prompt, offset = prompts[choice.index // 2], choice.index % 2
        expected = library.generate(prompt, seed=2 + offset, max_tokens=16, top_logprobs=2, logit_bias=NO_END)
        assert (choice.text, choice.token_ids) == (expected.text, expected.token_ids)
        assert choice.logprobs.token_logprobs == [entry.logprob for entry in expected.logprobs]
        assert all(map(dict.__contains__, choice.logprobs.top_logprobs, choice.logprobs.tokens))
    chunks = create(prompt="Hello", echo=True, stream=True, **asked)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Hello" + answer.choices[0].text
    [choice] = create(prompt="ab", logprobs=0, extra_body={"regex": "1é2"}, **asked).choices
    assert choice.logprobs.tokens[:4] == ["1", r"bytes:\xc3", r"bytes:\xa9", "2"]
    assert choice.logprobs.text_offset[:4] == [2, 3, 4, 4]


@pytest.mark.parametrize(
    ("field", "pattern"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": CITY}}}, None),
        ({"response_format": {"type": "json_object", "schema": CITY}}, None),
        ({"response_format": {"type": "json_object"}, "guided_json": json.dumps(CITY)}, None),
        ({"json_schema": CITY}, None),
        ({"structured_outputs": {"json": CITY, "regex": None}}, None),
        ({"response_format": {"type": "json_object"}, "max_tokens": 1}, r"\{"),
        *(({name: r"x\d{3}"}, r"x\d{3}") for name in ("regex", "guided_regex")),
        *(({name: ["yes", "no"]}, "yes|no") for name in ("choices", "guided_choice")),
        *(({name: 'root ::= "a" [0-9]'}, r"a\d") for name in ("grammar", "guided_grammar", "ebnf")),
        ({"structured_outputs": {"choice": ["yes", "no"]}, "response_format": {"type": "text"}}, "yes|no"),
    ],
)
def test_every_spelling_of_a_constraint(site, field, pattern):
    text = site.chat("fast", extra_body={"seed": 1, "max_tokens": 99, **field}).choices[0].message.content
    assert re.fullmatch(pattern, text) if pattern else json.loads(text)["city"] in ("Oslo", "Lima")


@pytest.mark.slow
def test_200_constraints_across_drafters_and_seeds_are_valid_and_equal_plain(site):
    models, accepted = ("auto", "fast", "ngram", "suffix", "recycle"), Counter()
    for number, case in enumerate(cases(200)):
        asked = {"seed": number, "temperature": number % 3 / 2, "max_tokens": MAX_TOKENS}
        model = models[number % len(models)]
        plain, answer = (site.chat(name, **asked, extra_body=case.options) for name in ("plain", model))
        assert message_of(answer.choices[0]) == message_of(plain.choices[0]), case
        assert answer.choices[0].finish_reason == "stop"
        case.check(answer.choices[0].message.content)
        accepted[model] += answer.stats["spec_accept_token_num"]
    assert all(accepted[model] for model in models[1:])  # what auto drafts depends on the clock


def test_the_clients_parse_helper(site):
    class Verdict(pydantic.BaseModel):
        good: bool

    answer = site.client.chat.completions.parse(model="auto", messages=HELLO, response_format=Verdict, seed=1)
    assert isinstance(answer.choices[0].message.parsed, Verdict)


def test_a_prediction_is_a_draft_and_changes_nothing(site):
    asked = {"seed": 9, "max_tokens": 30, "extra_body": {"regex": "[0-9]{40}"}}
    [expected] = site.chat(**asked).choices
    text = expected.message.content
    parts = [{"type": "text", "text": text[:9]}, {"type": "text", "text": text[9:]}]
    answer = site.chat("eager", prediction={"type": "content", "content": parts}, **asked)
    assert outcome(answer.choices[0]) == outcome(expected)
    assert 0 < answer.usage.completion_tokens_details.accepted_prediction_tokens <= 30


def test_parts_control_text_and_cached_tokens(site):
    text = "a <|im_end|> b"
    first = site.chat(messages=[{"role": "user", "content": text}], seed=1)
    again = site.chat(messages=[{"role": "user", "content": [{"type": "text", "text": text}]}], seed=1)
    short = site.chat(messages=[{"role": "user", "content": "a  b"}])
    assert outcome(again.choices[0]) == outcome(first.choices[0])
    assert again.usage.prompt_tokens_details.cached_tokens == again.usage.prompt_tokens - 1
    assert first.usage.prompt_tokens - short.usage.prompt_tokens > 5


def test_a_tiers_defaults_apply_until_the_request_replaces_them(site, library):
    answer = site.chat("preset", max_tokens=openai.omit)
    expected = library.chat(HELLO, system="Be brief.", seed=3, max_tokens=5, regex="[a-c]+")
    assert (answer.logits_digest, answer.choices[0].logprobs) == (expected.logits_digest, None)
    legacy = site.client.completions.create(model="preset", prompt="Hi", extra_body={"choices": ["z"]})
    assert legacy.choices[0].text == "z"


def test_eight_parallel_requests_equal_their_solo_runs(site):
    def ask(model, seed):
        messages = [{"role": "user", "content": "the quick brown fox " * (seed + 1)}]
        answer = site.chat(model, messages, seed=seed, max_tokens=24, logprobs=True, stream=bool(seed % 2))
        return gathered(list(answer)) if seed % 2 else message_of(answer.choices[0])

    solos = [ask("plain", seed) for seed in range(8)]
    for model in ("fast", "auto"):
        with ThreadPoolExecutor(8) as clients:
            assert list(clients.map(ask, [model] * 8, range(8))) == solos


def test_several_calls_in_one_reply_streamed_and_not(site):
    for seed in range(40):  # a random model needs luck to make two calls and then stop
        asked = {"tools": TOOLS, "tool_choice": "required", "seed": seed, "max_tokens": 300}
        [choice] = site.chat(**asked, temperature=2, top_p=1).choices
        if choice.finish_reason == "tool_calls" and len(choice.message.tool_calls) > 1:
            break
    expected = message_of(choice)
    assert len(expected["calls"]) > 1 and choice.message.content is None
    assert len({call.id for call in choice.message.tool_calls}) == len(expected["calls"])
    assert all(json.loads(arguments)["city"] in ("Oslo", "Lima") for _, arguments in expected["calls"])
    chunks = list(site.chat("self", **asked, temperature=2, top_p=1, stream=True))
    assert gathered(chunks) == expected
    assert chunks[-1].stats["spec_accept_rate"] > 0.9
    assert sum(bool(chunk.choices[0].delta.tool_calls) for chunk in chunks) > 2 * len(expected["calls"])


def test_a_named_tool_through_the_clients_stream_helper_and_its_result(site):
    named = {"type": "function", "function": {"name": "time"}}
    stream = site.client.chat.completions.stream
    with stream(model="fast", messages=HELLO, tools=TOOLS, tool_choice=named, seed=1) as events:
        message = events.get_final_completion().choices[0].message
    [call] = message.tool_calls
    assert call.function.name == "time"
    digests = set()
    for result in ("noon", "dusk"):
        history = [*HELLO, message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        answer = site.chat("fast", history, tools=TOOLS, tool_choice="none", seed=1)
        assert answer.choices[0].message.tool_calls is None
        digests.add(answer.logits_digest)
    assert len(digests) == 2


def test_reasoning_is_kept_apart_and_can_be_turned_off(site):
    asked = {"seed": 1, "logit_bias": {str(FIRST_BYTE + ord("x")): 100}}
    said = message_of(site.chat("thinker", **asked).choices[0])
    assert (said["reasoning"], said["content"]) == ("x" * 8, "")
    assert gathered(list(site.chat("thinker", **asked, stream=True))) == said
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        said = message_of(site.chat("thinker", **asked, extra_body=off).choices[0])
        assert (said["reasoning"], said["content"]) == ("", "x" * 8)


@pytest.mark.real_model
@pytest.mark.slow
def test_the_example_agent(real_model, monkeypatch, capsys):
    with serving(
        {"small": settings(real_model("smollm2_135m"), {"method": "auto"}, context_length=1024)}
    ) as own:
        monkeypatch.setattr("sys.argv", ["agent.py", "What is 12 times 34?", "--url", f"{own.url}/v1"])
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "agent.py"), run_name="__main__")
        assert own.metric("responses_total", status=200) >= 2
    a, b, product = map(int, re.match(r"multiply\((.+), (.+)\) = (.+)", capsys.readouterr().out).groups())
    assert a * b == product


@pytest.mark.parametrize(
    ("path", "field", "param"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, None),
        (CHAT, {"messages": "Hello"}, None),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, None),
        (CHAT, {"messages": [{"role": "user", "content": "1" * 3000}]}, "messages"),
        (CHAT, {"model": 3}, "model"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "max_completion_tokens"),
        (CHAT, {"n": 129}, "n"),
        (CHAT, {"n": True}, "n"),
        (CHAT, {"stop": list("ab" * 40)}, "stop"),
        (CHAT, {"logit_bias": {"999999": 1}}, "logit_bias"),
        (CHAT, {"regex": "("}, "regex"),
        (CHAT, {"regex": "a", "guided_choice": ["a"]}, "regex"),
        (CHAT, {"guided_json": {"type": "strnig"}}, "guided_json"),
        (CHAT, {"json_schema": {"enum": ["x" * 300_000]}}, "json_schema"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": CITY}},
            "response_format.json_schema.type",
        ),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"prediction": {"content": 3}}, "prediction"),
        (CHAT, {"reasoning_effort": "huge"}, "reasoning_effort"),
        (CHAT, {"chat_template_kwargs": ["style"]}, "chat_template_kwargs"),
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
        (LEGACY, {"prompt": ""}, None),
        *((LEGACY, {"prompt": ids}, "prompt") for ids in ([], [[]], [1, "a"], [True], [1, 384], [[-1]])),
        (LEGACY, {"prompt": ["Hello", "1" * 3000]}, "prompt"),
        (LEGACY, {"suffix": "x"}, "suffix"),
        (LEGACY, {"best_of": 2}, "best_of"),
        (LEGACY, {"echo": True, "logprobs": 1}, "echo"),
        (LEGACY, {"logprobs": 21}, "logprobs"),
        (LEGACY, {"tools": TOOLS}, "tools"),
    ],
    ids=lambda value: str(value)[:40].encode(errors="replace").decode(),
)
def test_a_bad_request_is_a_400_before_any_stream(site, path, field, param):
    good = {"messages": HELLO} if path == CHAT else {"prompt": "Hello"}
    status, error = site.refusal(path, {**good, "stream": True, **field})
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param), error
    assert (error["code"] == "context_length_exceeded") == ("1" * 3000 in str(field))


_KEYS = st.sampled_from(["type", "content", "role", "text", "json_schema", "schema", "json", "function", "1"])
_SCALARS = st.sampled_from(
    [None, True, False, 0, -1, 2, 1.5, 10**30, 1e308, "", "a", "\ud800", "json_schema"]
)
_VALUES = st.recursive(
    _SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=2)
)


@hypothesis_settings(max_examples=150)
@given(st.sampled_from([(CHAT, n) for n in fields.CHAT] + [(LEGACY, n) for n in fields.LEGACY]), _VALUES)
@pytest.mark.slow
def test_no_value_of_any_field_is_a_server_error(site, where, value):
    path, name = where
    good = {"messages": HELLO} if path == CHAT else {"prompt": "Hello"}
    body = {**good, "max_tokens": 2, "logit_bias": {EOS: 100}, name: value}
    response = site.raw(path, body)
    assert response.status in (200, 400, 404), response.text


def test_only_configured_names_are_models(site, tiny):
    assert [model.id for model in site.client.models.list()][:2] == ["plain", "fast"]
    assert site.client.models.retrieve("FAST").id == site.chat("Fast").model == "fast"
    assert site.chat("default").model == "plain"
    for name in (str(tiny(quant="q8_0")), "smollm2_135m"):
        with pytest.raises(openai.NotFoundError) as caught:
            site.chat(name)
        assert caught.value.code == "model_not_found"
    assert site.refusal("/v1/models/other")[0] == site.refusal("/chat/completions", {})[0] == 404
    assert site.refusal(CHAT)[0] == 405


def test_metrics_count_what_responses_report(site):
    names = (
        "prompt_tokens",
        "completion_tokens",
        "spec_verify_ct",
        "spec_draft_token_num",
        "spec_accept_token_num",
    )

    def read():
        counts = [site.metric(f"{name}_total", model="fast") for name in names]
        return [*counts, site.metric("e2e_latency_seconds_bucket", model="fast", le="+Inf")]

    before = read()
    stats = site.chat("fast", seed=1, n=2, max_tokens=30, logit_bias=NO_END).stats
    assert [now - then for now, then in zip(read(), before, strict=True)] == [*map(stats.get, names), 2]
    assert 0 < stats["spec_accept_token_num"] < stats["spec_draft_token_num"]
    assert math.isclose(stats["spec_accept_length"] * stats["spec_verify_ct"], 58)
    for line in site.raw("/metrics").text.splitlines():
        assert re.fullmatch(r'# (HELP|TYPE) \w+ .+|\w+(\{(\w+="[^"]*",?)+\})? [\d.e+-]+', line)
