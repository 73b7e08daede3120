"""Idle and slow clients, a shortage of descriptors, keep-alives and the log of requests."""

import http.client
import json
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest
from server_support import (
    CHAT,
    ENDLESS,
    HELLO,
    LEGACY,
    MESSAGES,
    PATIENCE,
    RESPONSES,
    Site,
    Turnstile,
    serving,
    settings,
    wait_until,
)
from systems import OWN_CONSOLE, STOPPED, ask_to_stop

from localspec.server import connection, exchange, listen

pytestmark = pytest.mark.slow

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture
def site(tiny, monkeypatch):
    monkeypatch.setattr(connection, "CLIENT_SECONDS", 0.4)
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.05)
    with serving({"plain": settings(tiny(quant="q8_0"))}) as running:
        yield running


def stalled_reader(site):
    """A client that asks for a long stream and reads none of it, once the server can write no more."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    client.connect(("127.0.0.1", site.port))
    held = site.server.server_state.connections
    wait_until(lambda: held)
    [ours] = held
    ours.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2048)
    body = json.dumps({"prompt": "Hi", "stream": True, "logprobs": 20, **ENDLESS}).encode()
    client.sendall(HEAD % len(body) + body)
    wait_until(lambda: ours.flow.write_paused or not held)
    return client


@pytest.mark.parametrize("sent", [b"", HEAD[:30], HEAD % 5000], ids=["idle", "in the head", "in the body"])
def test_a_client_that_is_idle_or_trickles_is_dropped(site, sent):
    with socket.create_connection(("127.0.0.1", site.port), 0.05) as client:
        client.sendall(sent)

        def dropped():
            try:
                client.sendall(b"x" * bool(sent))
                return client.recv(1) == b""
            except OSError as error:
                return isinstance(error, ConnectionError)

        wait_until(dropped)
    assert site.chat().choices


def test_a_reader_that_stalls_is_dropped_and_frees_its_place(site):
    with stalled_reader(site):
        wait_until(lambda: site.lines)
        assert " 499 " in site.lines[0] and site.metric("requests_running", model="plain") == 0


def test_a_stalled_reader_does_not_spoil_the_shutdown(tiny, caplog, monkeypatch):
    monkeypatch.setattr(listen, "GRACE_SECONDS", 0.1)
    monkeypatch.setattr(listen, "_LAST_SECONDS", 0.1)
    with serving({"plain": settings(tiny(quant="q8_0"))}) as site:
        client = stalled_reader(site)
    client.close()
    assert not caplog.text and " 503 " in site.lines[0]


@pytest.mark.parametrize(
    ("path", "sign"),
    [(CHAT, ": keep-alive"), (MESSAGES, "event: ping"), (RESPONSES, "event: response.in_progress")],
)
def test_a_client_that_waits_for_the_model_is_kept_alive(site, monkeypatch, path, sign):
    body = {"input" if path == RESPONSES else "messages": HELLO, "max_tokens": 2, "stream": True}
    with Turnstile(monkeypatch).held_after(0):
        client, signs = site.send(path, body), 0
        response = client.getresponse()
        while signs < 14:  # for longer than a client may be silent
            line = response.readline().decode()
            assert line
            signs += line == sign + "\n"
    with closing(client):
        assert "logits_digest" in response.read().decode()


def test_the_log_has_a_line_for_each_request_without_its_text(site):
    answer = site.post(LEGACY + "?secret", {"prompt": "secret", "max_tokens": 2})
    wait_until(lambda: site.lines)
    site.raw(CHAT, {"messages": HELLO, "top_p": 7})
    wait_until(lambda: len(site.lines) == 2)
    site.raw("/a%0Ab%1B")
    wait_until(lambda: len(site.lines) == 3)
    counts = "prompt={prompt_tokens} cached=0 completion={completion_tokens}".format(**answer["usage"])
    assert [re.fullmatch(r"\d\d:\d\d:\d\d (.*) \d+\.\d\ds", line)[1] for line in site.lines] == [
        f"POST {LEGACY} 200 model=plain {counts}",
        f"POST {CHAT} 400 invalid_value",
        "GET /a%0Ab%1B 404",
    ]


@pytest.fixture
def started(tiny):
    """A process of `serve` whose stderr is a pipe, and its site."""
    command = [sys.executable, "-m", "localspec", "serve", tiny(quant="q8_0"), "--port=0", "--threads=1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **OWN_CONSOLE) as process:
        try:
            yield process, Site(process.stderr.readline().split()[-1].removesuffix("/v1"))
        finally:
            process.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_shortage_of_descriptors_is_one_line(started):
    import resource

    process, site = started
    resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (48, 48))
    with ExitStack() as stack:
        for _ in range(70):
            stack.enter_context(socket.create_connection(("127.0.0.1", site.port)))
        assert site.raw("/health").status == 200  # while the idle clients are still there
    process.terminate()
    [notice] = [line for line in process.stderr if " GET /" not in line]
    assert "ulimit -n" in notice


def test_a_stderr_that_nobody_reads_stops_nothing(started):
    process, site = started
    with closing(http.client.HTTPConnection("127.0.0.1", site.port, timeout=PATIENCE)) as client:
        for _ in range(800):  # more lines than a pipe holds
            client.request("GET", "/" + "x" * 80)
            client.getresponse().read()
    for name in "abc":  # each gets a notice, and the first may still fit
        assert site.raw(LEGACY, {"prompt": "Hi", "max_tokens": 1, name * 200: 1}).status == 200
    ask_to_stop(process)
    assert process.wait(PATIENCE) == STOPPED
