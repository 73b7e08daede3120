"""Who is answered, and how much they may send."""

import json
from contextlib import closing

import anthropic
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from server_support import CHAT, HELLO, Site, serving, settings

from localspec.errors import ConfigError
from localspec.server import body
from localspec.server.api_errors import ApiError
from localspec.server.catalog import ServerSettings

KEY = {"Authorization": "Bearer sesame"}
PAGE = "https://app.example"
LIMIT = 1_000_000


@pytest.fixture(scope="module")
def site(tiny):
    options = {"allow_host": ["Desk.example:80"], "allow_origin": [PAGE + "/"], "max_body_bytes": LIMIT}
    with serving({"plain": settings(tiny(quant="q8_0"))}, api_key="sesame", **options) as running:
        yield running


def test_the_key_guards_everything_but_health(site):
    assert site.chat().choices and site.raw("/health").status == 200
    with pytest.raises(openai.AuthenticationError):
        Site(site.url, "sesam").chat()
    for path in ("/v1/models", "/metrics"):
        assert site.raw(path, headers={"authorization": "bearer sesame"}).status == 200
        for header in ("", "sesame", "Basic sesame", "Bearer sésame", "Bearer sesame1"):
            status, error = site.refusal(path, headers={"Authorization": header})
            assert (status, error["code"]) == (401, "invalid_api_key")


def test_anthropics_client_sends_the_key_its_own_way(site):
    assert site.anthropic.messages.count_tokens(model="plain", messages=HELLO).input_tokens
    with pytest.raises(anthropic.AuthenticationError) as caught:
        Site(site.url, "sesam").anthropic.messages.count_tokens(model="plain", messages=HELLO)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
        "error",
        "authentication_error",
    )


def test_foreign_hosts_are_refused(site):
    for host in ("localhost", "LOCALHOST.:1", f"[::1]:{site.port}", "desk.example:7"):
        assert site.raw("/health", headers={"Host": host}).status == 200
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example", ""):
        status, error = site.refusal("/health", headers={"Host": host})
        assert (status, error["code"]) == (403, "host_not_allowed")


def test_foreign_origins_are_refused_and_allowed_ones_get_cors(site):
    request = {"messages": HELLO, "max_tokens": 1}
    for origin in ("https://other.example", "null", PAGE + ".other.example", "http://localhost:1"):
        status, error = site.refusal(CHAT, request, {**KEY, "Origin": origin})
        assert (status, error["code"]) == (403, "origin_not_allowed")
    assert site.raw(CHAT, request, {**KEY, "Origin": site.url}).status == 200
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    responses = [
        site.raw(CHAT, headers={"Origin": PAGE, **asks}, method="OPTIONS"),
        site.raw(CHAT, {**request, "stream": True}, {**KEY, "Origin": PAGE}),
        site.raw(CHAT, request, {"Origin": PAGE}),
    ]
    assert [response.status for response in responses] == [200, 200, 401]
    assert {response.getheader("access-control-allow-origin") for response in responses} == {PAGE}


def test_a_large_body_is_refused_before_it_has_all_come(site):
    with closing(site.send(CHAT, b"", {**KEY, "Content-Length": str(LIMIT + 1)})) as connection:
        assert connection.getresponse().status == 413
    with closing(site.send(CHAT, b"", {**KEY, "Transfer-Encoding": "chunked"})) as connection:
        connection.send(b"%x\r\n%s\r\n" % (LIMIT + 1, b" " * (LIMIT + 1)))
        assert connection.getresponse().status == 413


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (b"", "not valid JSON"),
        (b'{"messages": [', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"a": "\xff"}', "UTF-8"),
        (b'{"temperature": NaN}', "NaN"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "digits"),
        (b'{"metadata": 1e999}', "too large"),
        (b"[" * 500_000, "nested"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, "nested"),
        (b'{"a": [' + b"0," * 200_000 + b"0]}", "values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_a_400(site, data, says):
    status, error = site.refusal(CHAT, data, KEY)
    assert status == 400 and says in error["message"]


def test_a_body_with_a_bom_and_crlf_is_read(site):
    text = json.dumps({"messages": HELLO, "max_tokens": 1}, indent=1).replace("\n", "\r\n")
    assert site.raw(CHAT, text.encode("utf-8-sig"), KEY).status == 200


@given(st.text('[]{}"\\,a', max_size=12), st.integers(body.MAX_DEPTH - 2, body.MAX_DEPTH + 2))
def test_brackets_in_text_do_not_count_as_depth(text, depth):
    value = text * 40
    for _ in range(depth):
        value = {text: value}
    if depth > body.MAX_DEPTH:
        with pytest.raises(ApiError, match="nested"):
            body.parse(json.dumps(value).encode())
    else:
        assert body.parse(json.dumps(value).encode()) == value


@pytest.mark.parametrize(
    "setting", [{"api_key": ""}, {"allow_origin": ["app.example"]}, {"allow_host": [PAGE]}, {"port": 70000}]
)
def test_a_setting_that_could_not_work_is_refused(setting):
    with pytest.raises(ConfigError, match=next(iter(setting))):
        ServerSettings(**setting)
