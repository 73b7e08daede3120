"""Hang-ups, the queue, loading and unloading, and the command itself."""

import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import closing

import openai
import pytest
from mock_hub import hub, private_hub_cache  # noqa: F401
from server_support import (
    CHAT,
    ENDLESS,
    HELLO,
    LEGACY,
    PATIENCE,
    Site,
    Turnstile,
    outcome,
    serving,
    settings,
    wait_until,
)
from systems import OWN_CONSOLE, STOPPED, ask_to_stop
from typer.testing import CliRunner

from localspec.cli.app import build_app
from localspec.decode.prepare import RequestMaker
from localspec.decode.request import Request
from localspec.errors import EngineError
from localspec.models.fetch import fetch
from localspec.models.ref import resolve
from localspec.server import pool
from localspec.session.fetching import fetched
from localspec.session.fitting import estimate
from localspec.session.plan import Plan

LONG = {"messages": HELLO, **ENDLESS}


@pytest.fixture(scope="module")
def site(tiny):
    with serving({"plain": settings(tiny(quant="q8_0"), n_parallel=1)}, max_queue=1) as running:
        yield running


@pytest.fixture
def turnstile(monkeypatch):
    return Turnstile(monkeypatch)


def wait_for_requests(site, running, waiting=0, model="plain"):
    names = ("requests_running", "requests_waiting")
    wait_until(lambda: [site.metric(name, model=model) for name in names] == [running, waiting])


@pytest.mark.parametrize("stream", [True, False])
def test_a_hang_up_stops_the_work_within_a_round(site, turnstile, stream):
    cold = site.chat(seed=1)
    before, cancelled = turnstile.tokens, site.metric("choices_total", model="plain", reason="cancelled")
    with turnstile.held_after(5):
        with closing(site.send(CHAT, {**LONG, "stream": stream})):
            wait_until(lambda: turnstile.tokens == before + 5)
        wait_for_requests(site, 0)
    assert outcome(site.chat(seed=1).choices[0]) == outcome(cold.choices[0])
    assert turnstile.tokens - before - cold.usage.completion_tokens in (5, 6)
    assert site.metric("choices_total", model="plain", reason="cancelled") == cancelled + 1


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_is_a_429_and_a_queued_hang_up_never_runs(site, turnstile, stream):
    with turnstile.held_after(1):
        first = site.send(CHAT, {**LONG, "max_tokens": 4})
        wait_until(lambda: turnstile.tokens)
        with closing(site.send(CHAT, {**LONG, "stream": stream})):
            wait_for_requests(site, 1, 1)
            with pytest.raises(openai.RateLimitError) as caught:
                site.chat(stream=stream)
        wait_for_requests(site, 1)
        third = site.send(CHAT, {**LONG, "max_tokens": 3})
    assert int(caught.value.response.headers["retry-after"]) >= 1
    for connection in (first, third):
        with closing(connection):
            assert connection.getresponse().status == 200
    assert turnstile.tokens == 4 + 3


def test_a_hang_up_in_the_middle_of_a_body(site):
    before = site.metric("responses_total", status=499)
    site.send(CHAT, b'{"mess', {"Content-Length": "100"}).close()
    wait_until(lambda: site.metric("responses_total", status=499) == before + 1)


def test_a_failure_while_generating_is_reported_without_its_details(site, monkeypatch, caplog):
    def fail(*_):
        raise EngineError("/secret/model.gguf failed.")

    with monkeypatch.context() as patch:
        patch.setattr(Request, "emit", fail)
        with pytest.raises(openai.InternalServerError) as whole:
            site.chat()
        with pytest.raises(openai.APIError) as streamed:
            list(site.chat(stream=True))
    assert whole.value.body == streamed.value.body and "secret" not in str(whole.value.body)
    assert "/secret/model.gguf" in caplog.text
    assert site.chat().choices


def test_models_load_on_demand_and_unload_when_idle_but_not_in_use(tiny, turnstile, tmp_path, caplog):
    (broken := tmp_path / "broken.gguf").write_text("<html>")
    catalog = {"a": settings(tiny(quant="q8_0")), "b": settings(tiny(quant="q8_0")), "c": settings(broken)}
    with serving(catalog, idle_seconds=0.2) as site:
        assert site.loaded() == set()
        first = site.chat("b", seed=1)
        site.chat("a")
        with turnstile.held_after(1), closing(site.send(CHAT, {**LONG, "model": "a"})):
            wait_for_requests(site, 1, model="a")
            loads = site.metric("model_loads_total", model="a")
            wait_until(lambda: site.loaded() == {"a"})
        wait_until(lambda: not site.loaded())
        assert site.metric("model_loads_total", model="a") == loads
        assert site.chat("b", seed=1).logits_digest == first.logits_digest
        status, error = site.refusal(CHAT, {**LONG, "model": "c"})
    assert (status, error["code"]) == (500, "model_not_loaded")
    assert "broken" not in error["message"] and str(broken) in caplog.text


def test_a_model_waits_for_room_and_the_least_recently_used_makes_it(tiny, turnstile):
    model = settings(tiny(quant="q8_0"))
    size = estimate(fetched(Plan.of(model)), 0).total
    assert estimate(Plan.of(model), 0).caches == 4 * 2048 * 2 * 2 * 128 * 2  # slots, layers, K and V
    assert size > tiny(quant="q8_0").stat().st_size + estimate(Plan.of(model), 0).caches
    with serving(dict.fromkeys("abc", model), max_memory=2.5 * size / 1e9) as site:
        for name in "abac":
            site.chat(name)
        assert site.loaded() == {"a", "c"}
        with turnstile.held_after(0):
            busy = {name: site.send(CHAT, {**LONG, "model": name}) for name in "ac"}
            for name in busy:
                wait_for_requests(site, 1, model=name)
            waiting = site.send(CHAT, {**LONG, "model": "b", "max_tokens": 1})
            wait_for_requests(site, 0, 1, model="b")
            assert site.loaded() == {"a", "c"}
            busy["c"].close()
            wait_until(lambda: site.loaded() == {"a"})
        with closing(waiting), closing(busy["a"]):
            assert waiting.getresponse().status == 200
        assert site.loaded() == {"a", "b"}


def test_an_unused_model_is_unloaded_when_the_system_is_short_of_memory(tiny, monkeypatch):
    monkeypatch.setattr(pool, "_CHECK_SECONDS", 0.05)
    with serving({"plain": settings(tiny(quant="q8_0"))}, idle_seconds=0) as site:
        assert site.loaded() == {"plain"}
        monkeypatch.setattr(pool, "spare_bytes", lambda: -1)
        wait_until(lambda: not site.loaded())
        assert site.chat().choices


def failure_of(*arguments):
    result = CliRunner().invoke(build_app(), ["serve", *map(str, arguments)])
    [line] = result.stderr.splitlines()
    return result.exit_code, line


def test_what_keeps_the_command_from_starting_is_one_line(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("localspec.cli.terminal.set_up", lambda: None)
    path = tiny(quant="q8_0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        expected = f"error: Port {port} of 127.0.0.1 is in use. Choose another with --port."
        assert failure_of(path, "--port", port) == (2, expected)
    assert failure_of(path, "--port", 0, "--max-queue", -1) == (
        2,
        "error: --max-queue must be at least 0, not -1.",
    )
    (broken := tmp_path / "broken.gguf").write_text("<html>")
    status, line = failure_of(broken, "--port", 0)
    assert status == 2 and "broken.gguf" in line
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    status, line = failure_of(path, "--port", 0)
    assert status == 1 and "pip install starlette uvicorn" in line


@pytest.mark.slow
def test_the_command_serves_tiers_and_ends_cleanly_on_sigterm(tiny, tmp_path):
    path = str(tiny(quant="q8_0"))
    tiers = {"default": "Lead", "router": {"path": "unknown"}, "My-Scribe": path, "Lead": path}
    (config := tmp_path / "agent.yaml").write_text(json.dumps({"models": tiers}))
    command = [sys.executable, "-m", "localspec", "serve", "-c", config, "--port", "0", "--threads", "1"]
    environment = os.environ | {"LOCALSPEC_API_KEY": "sesame"}
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, env=environment, **OWN_CONSOLE
    ) as process:
        try:
            assert b"router is not served" in process.stderr.readline()
            ready = process.stderr.readline().decode()
            assert ready.startswith("Serving Lead, My-Scribe at http://127.0.0.1:")
            site = Site(ready.split()[-1].removesuffix("/v1"), "sesame")
            assert site.raw("/v1/models").status == 401
            stream = site.chat("my-scribe", n=128, stream=True, **ENDLESS)
            next(stream)
            ask_to_stop(process)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
            assert process.wait(60) == STOPPED
            assert [line.split()[1:-1] for line in process.stderr.read().decode().splitlines()] == [
                ["GET", "/v1/models", "401"],
                ["POST", CHAT, "503", "model=My-Scribe", "shutting_down"],
            ]
        finally:
            process.kill()


@pytest.mark.slow
def test_with_no_arguments_it_serves_what_is_stored_and_requests_download_nothing(hub, tiny):  # noqa: F811
    source = resolve("qwen3_8b").gguf  # its recommended draft is on the hub, but not stored
    hub.add(source.repo, {source.file: tiny(quant="q8_0")})
    draft = resolve("qwen3_0_6b").gguf
    hub.add(draft.repo, {draft.file: tiny(quant="q8_0", noise=0.05)})
    hub.add("org/m", {"m-Q8_0.gguf": tiny(quant="q8_0")})
    paths = [fetch(resolve(name)) for name in ("qwen3_8b", "org/m")]
    command = [sys.executable, "-m", "localspec", "serve", "--port", "0", "--threads", "1"]
    environment = os.environ | {"HF_ENDPOINT": hub.url}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            lines = []
            while not lines or lines[-1].startswith("notice"):
                lines.append(process.stderr.readline())
            assert "The default model, smollm2_1_7b, is not loaded" in "".join(lines)
            site, asked = Site(lines[-1].split()[-1].removesuffix("/v1")), len(hub.requests)
            assert [model.id for model in site.client.models.list()] == [
                "smollm2_1_7b",
                "qwen3_8b",
                "org/m:q8_0",
            ]
            assert site.chat("qwen3_8b").model == "qwen3_8b"
            paths[1].unlink()
            for name, status in (
                (str(paths[0]), 404),
                ("qwen3_0_6b", 404),
                ("default", 500),
                ("org/m:q8_0", 500),
            ):
                assert site.refusal(CHAT, {**LONG, "model": name})[0] == status
            assert len(hub.requests) == asked
        finally:
            process.kill()


def test_a_conversation_that_is_slow_to_prepare_holds_up_no_other(tiny, monkeypatch):
    make, entered, done = RequestMaker.make, threading.Event(), threading.Event()

    def slow_for_chats(maker, prompt, options):
        if not isinstance(prompt, str):
            entered.set()
            assert done.wait(PATIENCE / 2)
        return make(maker, prompt, options)

    monkeypatch.setattr(RequestMaker, "make", slow_for_chats)
    with (
        serving({"plain": settings(tiny(quant="q8_0"))}) as site,
        closing(site.send(CHAT, {**LONG, "max_tokens": 1})) as slow,
    ):
        assert entered.wait(PATIENCE)
        site.post(LEGACY, {"prompt": "Hello", "max_tokens": 1})
        done.set()
        assert slow.getresponse().status == 200
