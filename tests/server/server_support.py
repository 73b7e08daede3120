"""The real server on a thread and a free port, and ways to talk to it."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager
from functools import cached_property

import anthropic
import gguf
import openai
import pytest
from systems import WINDOWS
from tiny import EOS, FIRST_BYTE, N_VOCAB, write_model

from localspec.config.build import from_keywords
from localspec.server.catalog import ServerSettings
from localspec.server.listen import Server

CHAT, LEGACY = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello world"}]
ENDLESS = {"max_tokens": 4000, "logit_bias": {"1": -100, "3": -100}}  # the tiny models' end tokens
PATIENCE = 60
MARKS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]


def settings(path, speculative=None, **knobs):
    return from_keywords(path, speculative or {"method": "none"}, {"n_threads": 1, "n_parallel": 4, **knobs})


def write_coder(path, **options):
    """A tiny model whose last tokens are `MARKS`."""
    writer, control = gguf.GGUFWriter, [gguf.TokenType.CONTROL] * len(MARKS)
    add_tokens, add_types = writer.add_token_list, writer.add_token_types
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "add_token_list", lambda w, tokens: add_tokens(w, tokens[:N_VOCAB] + MARKS))
        patch.setattr(writer, "add_token_types", lambda w, kinds: add_types(w, kinds[:N_VOCAB] + control))
        return write_model(path, pad_vocab=len(MARKS), **options)


def forced(draft):
    return {"method": "draft_model", "model": str(draft), "num_speculative_tokens": 8, "adaptive": False}


def wait_until(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Site:
    def __init__(self, url, key=None):
        self.url = url
        self.port = int(url.rpartition(":")[2])
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key=key or "none", max_retries=0, timeout=PATIENCE
        )

    @cached_property
    def anthropic(self):
        options = {"api_key": self.client.api_key, "max_retries": 0, "timeout": PATIENCE}
        if WINDOWS:  # Wine lacks the socket options of this client's own transport
            options["http_client"] = self.client._client
        return anthropic.Anthropic(base_url=self.url, **options)

    def post(self, path, body):
        response = self.raw(path, body)
        assert response.status == 200, response.text
        return json.loads(response.text)

    def chat(self, model="plain", messages=HELLO, **fields):
        return self.client.chat.completions.create(
            model=model, messages=messages, **{"max_tokens": 8, **fields}
        )

    def send(self, path, body=None, headers=None, method=None):
        """A connection with the request sent and the response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def raw(self, path, body=None, headers=None, method=None):
        with closing(self.send(path, body, headers, method)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def refusal(self, path, body=None, headers=None, method=None):
        """The status and the error of a request that must fail in OpenAI's shape."""
        response = self.raw(path, body, headers, method)
        assert response.getheader("content-type") == "application/json", response.text
        error = json.loads(response.text)["error"]
        assert set(error) == {"message", "type", "param", "code"}
        return response.status, error

    def metric(self, name, **labels):
        written = ",".join(f'{key}="{value}"' for key, value in sorted(labels.items()))
        lines = [line.rpartition(" ") for line in self.raw("/metrics").text.splitlines()]
        return sum(float(value) for sample, _, value in lines if sample == f"localspec_{name}{{{written}}}")

    def loaded(self):
        return {model.id for model in self.client.models.list() if model.loaded}


@contextmanager
def serving(catalog, stored=False, **options):
    lines = []
    server = Server(catalog, ServerSettings(port=0, **options), on_request=lines.append, stored=stored)
    thread = threading.Thread(target=server.run)
    thread.start()
    site = Site(server.url, options.get("api_key"))
    site.lines, site.server = lines, server
    try:
        wait_until(lambda: server.started or not thread.is_alive())
        assert server.started
        yield site
    finally:
        site.client.close()
        server.should_exit = True
        thread.join()


def outcome(choice):
    return choice.token_ids, choice.logits_digest, choice.finish_reason


def gathered(chunks, index=0):
    """What a chat stream says about one choice, in the form of `message_of`."""
    own = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    assert [bool(choice.finish_reason) for choice in own] == [False] * (len(own) - 1) + [True]
    assert own[0].delta.role == "assistant"
    calls = []
    for call in (call for choice in own for call in choice.delta.tool_calls or ()):
        if call.index == len(calls):
            assert call.id and call.type == "function"
            calls.append([call.function.name, ""])
        calls[call.index][1] += call.function.arguments
    return {
        "content": "".join(choice.delta.content or "" for choice in own),
        "reasoning": "".join(getattr(choice.delta, "reasoning_content", "") for choice in own),
        "calls": calls,
        "logprobs": [entry for choice in own if choice.logprobs for entry in choice.logprobs.content],
        "outcome": outcome(own[-1]),
    }


def message_of(choice):
    message = choice.message
    return {
        "content": message.content or "",
        "reasoning": getattr(message, "reasoning_content", ""),
        "calls": [[call.function.name, call.function.arguments] for call in message.tool_calls or ()],
        "logprobs": choice.logprobs.content if choice.logprobs else [],
        "outcome": outcome(choice),
    }


def dictate(monkeypatch, text):
    """Make every reply want to be `text`. Its other logits, and so its digest, still depend on its prompt."""
    from localspec.decode.request import Request

    tokens, emit = [FIRST_BYTE + byte for byte in text.encode()], Request.emit

    def steered(request, logits, *rest):
        logits = logits.copy()
        logits[tokens[request.generated] if request.generated < len(tokens) else EOS] += 1000
        return emit(request, logits, *rest)

    monkeypatch.setattr(Request, "emit", steered)


def events_of(text):
    """The data of a stream's events. A named one must have its name as its type."""
    events = []
    for frame in text.split("\n\n")[:-1]:
        fields = dict(line.split(": ", 1) for line in frame.split("\n"))
        if fields.get("data", "[DONE]") != "[DONE]":
            events.append(json.loads(fields["data"]))
            assert fields.get("event") == events[-1].get("type")
    return events


class Turnstile:
    """Counts the tokens that the engine emits, and can hold it before the next one."""

    def __init__(self, monkeypatch):
        from localspec.decode.request import Request

        self.tokens, self._limit, emit = 0, None, Request.emit

        def counted(*arguments, **keywords):
            wait_until(lambda: self._limit is None or self.tokens < self._limit)
            self.tokens += 1
            return emit(*arguments, **keywords)

        monkeypatch.setattr(Request, "emit", counted)

    @contextmanager
    def held_after(self, tokens):
        self._limit = self.tokens + tokens
        try:
            yield
        finally:
            self._limit = None
