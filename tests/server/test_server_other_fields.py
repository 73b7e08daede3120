"""Fields that clients send for other servers: applied where we can, and otherwise logged."""

import json

import pytest
from server_support import CHAT, HELLO, LEGACY, MESSAGES, RESPONSES, events_of, serving, settings
from tiny import EOS, THINKING

from localspec.server import api_errors
from localspec.server.apis.tokens import MAX_BYTES

WORD = {"logit_bias": {"354": 100}, "max_tokens": 24}  # " quick", over and over
ROUTES = {CHAT: {"messages": HELLO}, MESSAGES: {"messages": HELLO}, RESPONSES: {"input": "Hello world"}}


@pytest.fixture(scope="module")
def site(tiny):
    advised = tiny(quant="q8_0", metadata=(("general.sampling.temp", 0.0),))
    with serving(
        {"thinker": settings(tiny(quant="q8_0", chat_template=THINKING)), "advised": settings(advised)}
    ) as running:
        yield running


def digest(site, route=CHAT, **fields):
    return site.post(route, ROUTES[route] | WORD | fields)["logits_digest"]


@pytest.mark.parametrize(
    ("route", "body"),
    [*ROUTES.items(), (LEGACY, {"prompt": "Hi", "enable_thinking": True}), ("/tokenize", {"content": "Hi"})],
)
def test_an_unknown_field_is_logged_once_and_the_request_answered(site, caplog, route, body):
    api_errors.noticed.clear()
    for _ in range(2):
        site.post(route, body | {"max_tokens": 1, "num_ctx": 2048, "ttl": 5, "\x1b[2J": 1})
    assert caplog.text.count("'num_ctx'") == caplog.text.count("'ttl'") == 1 and "\x1b[2J" not in caplog.text
    site.post(route, body | {"max_tokens": 1} | {f"x{number}": 0 for number in range(5000)})
    assert len(caplog.messages) < 30


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.slow
def test_every_way_to_bound_or_switch_reasoning(site, route):
    bounded, off = digest(site, reasoning_budget=4), digest(site, enable_thinking=False)
    assert len({bounded, off, digest(site)}) == 3
    for fields in (
        {"reasoning_budget": 4},
        {"thinking": {"type": "enabled", "budget_tokens": 4}},
        {"reasoning": {"max_tokens": 4}},
        {"reasoning": {"effort": "low"}},  # a fifth of max_tokens
        {"think": "low"},
    ):
        assert digest(site, route, **fields) == bounded, fields
    for fields in (
        {"think": False},
        {"thinking": {"type": "between_tools"}},
        {"reasoning": {"enabled": False}},
        {"reasoning_budget": 0},
    ):
        assert digest(site, route, **fields) == off, fields


@pytest.mark.parametrize(
    ("fields", "inline", "apart"),
    [
        ({"reasoning_format": "none"}, True, False),
        ({"reasoning_format": "deepseek-legacy"}, True, True),
        ({"reasoning_format": "auto"}, False, True),
        ({"reasoning": {"exclude": True}}, False, False),
    ],
)
def test_where_reasoning_goes(site, fields, inline, apart):
    body = ROUTES[CHAT] | WORD | {"reasoning_budget": 2, **fields}
    message = site.post(CHAT, body)["choices"][0]["message"]
    assert message["content"].startswith("<think>quick quick</think> quick" if inline else " quick")
    assert message.get("reasoning_content") == ("quick quick" if apart else None)
    deltas = [
        event["choices"][0]["delta"] for event in events_of(site.raw(CHAT, body | {"stream": True}).text)
    ]
    for key in ("content", "reasoning_content"):
        assert "".join(delta.get(key, "") for delta in deltas) == message.get(key, "")


def test_other_servers_sampling_fields(site):
    def tokens(**fields):
        return site.post(CHAT, {"model": "advised", "messages": HELLO, **fields})["choices"][0]["token_ids"]

    assert tokens(max_tokens=9) == tokens(options={"temperature": 0, "num_predict": 9, "num_ctx": 8})
    assert tokens(logit_bias={EOS: 100}) == [EOS]
    assert EOS not in tokens(logit_bias={EOS: 100}, ignore_eos=True, max_tokens=9)
    assert tokens(logit_bias={2: 100}, stop_token_ids=[2], max_tokens=9) == [2]
    assert tokens(max_tokens=30, repeat_penalty=0.2, repeat_last_n=0) == tokens(max_tokens=30)
    assert site.post(RESPONSES, {"model": "advised", "input": "Hi", "max_tokens": 1})["temperature"] == 0


@pytest.mark.parametrize("route", ROUTES)
def test_half_an_emoji_is_answered(site, route):
    def asked(half):
        return json.loads(json.dumps(ROUTES[route]).replace("world", half))

    assert digest(site, route, **asked("\\ud83d")) == digest(site, route, **asked("\\ufffd"))


def test_tokenize_has_a_limit(site):
    status, error = site.refusal("/tokenize", {"content": "1" * (MAX_BYTES + 1), "with_pieces": True})
    assert (status, error["param"]) == (400, "content")
