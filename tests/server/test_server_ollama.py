"""Ollama's API, through its official clients and LangChain, and the routes that describe the server."""

import json
import shutil
import subprocess
from pathlib import Path

import ollama
import pytest
from hf_checkpoints import write_embedder
from server_support import CHAT, HELLO, LEGACY, dictate, forced, serving, settings, wait_until, write_coder
from tiny import THINKING

from localspec.decode.request import Request
from localspec.errors import EngineError
from localspec.models.fetch import fetch
from localspec.models.ref import resolve

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The sky.", "parameters": CITY}}]
CALL = '<tool_call>[{"name": "weather", "arguments": {"city": "Oslo"}}]</tool_call>'
OPTIONS = {"seed": 3, "num_predict": 24}
NAMES = ["mybot:latest", "fast:latest", "thinker:latest", "short:latest", "coder:latest", "embedder:latest"]


@pytest.fixture(scope="module")
def site(tiny, tmp_path_factory):
    path, folder = tiny(quant="q8_0"), tmp_path_factory.mktemp("models")
    catalog = {
        "ollama:mybot:latest": settings(path),
        "fast": settings(path, forced(tiny(quant="q8_0", noise=0.05))),
        "thinker": settings(tiny(quant="q8_0", chat_template=THINKING)),
        "short": settings(path, context_length=256),
        "coder": settings(write_coder(folder / "coder.gguf")),
        "embedder": settings(fetch(resolve(write_embedder(folder / "embedder")))),
    }
    with serving(catalog) as running:
        running.ollama = ollama.Client(running.url)
        yield running


def refusal(site, path, body, headers=None):
    response = site.raw(path, body, headers)
    [(key, message)] = json.loads(response.text).items()
    assert key == "error" and len(message) < 1000
    return response.status, message


def lines(site, path, body):
    response = site.raw(path, body)
    assert (response.status, response.getheader("content-type")) == (200, "application/x-ndjson")
    return list(map(json.loads, response.text.split("\n")[:-1]))


@pytest.mark.parametrize("name", ["mybot", "MyBot:latest", "ollama:mybot:latest", "fast:latest"])
def test_one_conversation_gives_the_same_tokens_as_chat_completions(site, name):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    [wanted] = site.chat("fast", messages, seed=3, max_tokens=24).choices
    parts = list(site.ollama.chat(name, messages, options=OPTIONS, stream=True))
    assert "".join(part.message.content for part in parts) == wanted.message.content
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True] and parts[-1].model == name
    generated = site.ollama.generate(name, "Hello world", system="Be brief.", options=OPTIONS)
    assert (generated.response, generated.eval_count) == (wanted.message.content, len(wanted.token_ids))
    last = lines(site, "/api/chat", {"model": name, "messages": messages, "options": OPTIONS})[-1]
    assert (last["token_ids"], last["logits_digest"]) == (wanted.token_ids, wanted.logits_digest)


def test_context_carries_the_conversation_on(site):
    first = site.ollama.generate("mybot", "Café 😀", options=OPTIONS)
    said = [("user", "Café 😀"), ("assistant", first.response), ("user", "More")]
    wanted = site.ollama.chat("mybot", [{"role": r, "content": c} for r, c in said], options=OPTIONS)
    second = site.ollama.generate("mybot", "More", context=first.context, options=OPTIONS)
    assert (second.response, second.prompt_eval_count) == (wanted.message.content, wanted.prompt_eval_count)


@pytest.mark.parametrize(("ours", "theirs"), [({"raw": True}, {}), ({"suffix": "z"}, {"suffix": "z"})])
def test_a_raw_prompt_and_a_suffix_skip_the_template(site, ours, theirs):
    [wanted] = site.post(LEGACY, {"model": "coder", "prompt": "a", "seed": 3, "max_tokens": 24, **theirs})[
        "choices"
    ]
    assert site.ollama.generate("coder", "a", options=OPTIONS, **ours).response == wanted["text"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.slow
def test_thoughts_calls_and_their_results(site, monkeypatch, stream):
    dictate(monkeypatch, f"Hm é.\n</think>\n\nLet me see.\n{CALL}")
    answer = site.ollama.chat("thinker", HELLO, tools=TOOLS, think=True, stream=stream)
    parts = [part.message for part in (answer if stream else [answer])]
    assert "".join(part.thinking or "" for part in parts) == "Hm é."
    assert "".join(part.content for part in parts) == "Let me see."
    [call] = [call for part in parts for call in part.tool_calls or ()]
    assert (call.function.name, call.function.arguments) == ("weather", {"city": "Oslo"})

    def digest(path, arguments, **result):
        made = {"function": {"name": "weather", "arguments": arguments}}
        turn = [{"role": "assistant", "tool_calls": [made]}, {"role": "tool", "content": "17", **result}]
        body = {"model": "thinker", "messages": HELLO + turn, "tools": TOOLS, "stream": False}
        return site.post(path, body)["logits_digest"]

    ours = digest("/api/chat", {"city": "Oslo"}, tool_name="weather")
    assert ours == digest(CHAT, '{"city": "Oslo"}', name="weather")


def test_format_and_think_shape_the_reply(site):
    schema = {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"]}
    said = site.ollama.chat("thinker", HELLO, format=schema, think=False, options={"seed": 1})
    assert (json.loads(said.message.content), said.message.thinking, said.done_reason) == (
        {"a": 7},
        None,
        "stop",
    )
    assert site.ollama.generate("mybot", "Hi", format="json", options=OPTIONS).response.startswith("{")
    assert site.ollama.chat("thinker", HELLO, think=True, options=OPTIONS).message.thinking


def test_a_long_chat_forgets_its_oldest_turns_unless_told_not_to(site):
    turn = [{"role": "user", "content": "x y " * 10}, {"role": "assistant", "content": "z"}]
    body = {"model": "short", "messages": turn * 20 + HELLO, "options": OPTIONS, "stream": False}
    assert 150 < site.post("/api/chat", body)["prompt_eval_count"] < 256
    assert refusal(site, "/api/chat", body | {"truncate": False})[0] == 400


def test_embeddings_equal_those_of_the_other_api(site):
    [wanted] = site.client.embeddings.create(model="embedder", input="the fox", encoding_format="float").data
    assert site.ollama.embed("embedder", ["a", "the fox"]).embeddings[1] == wanted.embedding
    assert site.ollama.embeddings("embedder:latest", "the fox").embedding == wanted.embedding
    assert site.ollama.embed("embedder", "the fox " * 600).prompt_eval_count == 128
    with pytest.raises(ollama.ResponseError, match="tokens"):
        site.ollama.embed("embedder", "the fox " * 600, truncate=False)


def test_keep_alive_loads_keeps_and_unloads(site):
    def running():
        return {model.model: model for model in site.ollama.ps().models}

    assert site.ollama.generate("short", keep_alive=-1).done_reason == "load"
    assert (
        running()["short:latest"].expires_at.year > 2100 and running()["short:latest"].context_length == 256
    )
    assert site.ollama.chat("short", keep_alive=0).done_reason == "unload"
    assert "short:latest" not in running()
    site.ollama.chat("short", HELLO, options=OPTIONS, keep_alive="300ms")
    wait_until(lambda: "short:latest" not in running())


def test_what_the_server_says_of_itself_names_no_path(site, tmp_path_factory):
    site.ollama.embed("embedder", "a")
    assert [model.model for model in site.ollama.list().models] == NAMES
    shown = site.ollama.show("thinker")
    assert "thinking" in shown.capabilities and shown.modelinfo["general.architecture"] == "llama"
    cards = {card.id: card for card in site.client.models.list()}
    assert (cards["short"].context_length, cards["embedder"].capabilities) == (256, ["embedding"])
    assert "insert" in cards["coder"].capabilities and "thinking" not in cards["coder"].capabilities
    assert json.loads(site.raw("/props?model=short").text)["default_generation_settings"]["n_ctx"] == 256
    assert "/api/chat" in site.raw("/").text and site.raw("/", method="HEAD").status == 200
    pages = [site.raw(path) for path in ("/props", "/api/tags", "/api/ps", "/api/version", "/v1/models")]
    for page in (*pages, site.raw("/api/show", {"name": "mybot"})):
        assert page.status == 200 and tmp_path_factory.getbasetemp().name not in page.text


def test_pull_starts_no_download(site):
    assert site.ollama.pull("mybot").status == "success"
    with pytest.raises(ollama.ResponseError, match="localspec pull smollm2_135m"):
        site.ollama.pull("smollm2_135m")
    assert "pull MODEL" in refusal(site, "/api/pull", {"model": "x`; echo"})[1]


@pytest.mark.parametrize(
    ("path", "fields", "status", "says"),
    [
        ("chat", {"model": "absent"}, 404, "absent"),
        ("chat", {"model": __file__}, 404, "model"),
        ("chat", {"messages": [{"role": "user", "images": ["AA"]}]}, 400, "only text"),
        ("chat", {"messages": "Hi"}, 400, "messages"),
        ("chat", {"format": "xml"}, 400, "format"),
        ("chat", {"format": {"type": "strnig"}}, 400, "format"),
        ("chat", {"options": {"temperature": -1}}, 400, "temperature"),
        ("chat", {"keep_alive": "soon"}, 400, "keep_alive"),
        ("generate", {"context": [1, 2, 3]}, 400, "context"),
        ("generate", {"template": "{{ .Prompt }}"}, 400, "raw"),
        ("embed", {"input": "Hi"}, 400, "not an embedding model"),
        ("delete", {}, 404, "/api/delete"),
    ],
)
def test_errors_have_ollamas_shape(site, path, fields, status, says):
    asked = {"chat": {"messages": HELLO}, "generate": {"prompt": "Hi"}}.get(path, {})
    found, message = refusal(site, f"/api/{path}", {"model": "mybot", **asked, **fields})
    assert found == status and says in message


def test_a_failure_in_a_stream_reaches_the_client(site, monkeypatch):
    def fail(*_):
        raise EngineError("It broke.")

    monkeypatch.setattr(Request, "emit", fail)
    with pytest.raises(ollama.ResponseError):
        list(site.ollama.chat("mybot", HELLO, stream=True))


def test_the_new_routes_keep_the_guards(tiny):
    key, posts = (
        {"Authorization": "Bearer sesame"},
        ("chat", "generate", "embed", "embeddings", "show", "pull"),
    )
    routes = {f"/api/{name}": {} for name in posts} | {"/v1/rerank": {}, "/rerank": {}}
    routes |= dict.fromkeys(("/", "/props", "/api/tags", "/api/ps", "/api/version"))
    with serving({"plain": settings(tiny(quant="q8_0"))}, api_key="sesame", max_body_bytes=2000) as site:
        assert ollama.Client(site.url, headers=key).list().models
        assert refusal(site, "/api/tags", None)[0] == 401
        for path, body in routes.items():
            foreign = key | {"Host": "other.example"}, key | {"Origin": "https://other.example"}
            assert [site.raw(path, body, headers).status for headers in ({}, *foreign)] == [401, 403, 403]
            assert body is None or site.raw(path, b" " * 2001, key).status == 413


@pytest.mark.slow
def test_langchain(site, monkeypatch):
    from langchain_ollama import ChatOllama, OllamaEmbeddings

    wanted = site.ollama.chat("mybot", HELLO, options=OPTIONS).message.content
    model = ChatOllama(model="mybot", base_url=site.url, validate_model_on_init=True, **OPTIONS)
    assert model.invoke("Hello world").content == wanted
    assert len(OllamaEmbeddings(model="embedder", base_url=site.url).embed_query("a")) == 64
    dictate(monkeypatch, CALL)
    [call] = ChatOllama(model="mybot", base_url=site.url).bind_tools(TOOLS).invoke("Oslo?").tool_calls
    assert (call["name"], call["args"]) == ("weather", {"city": "Oslo"})


@pytest.fixture(scope="module")
def node_folder(pytestconfig):
    """Where the JavaScript client is installed. It comes before tests lose the user's settings for npm."""
    if not (npm := shutil.which("npm")):
        pytest.skip("needs npm")
    if not ((folder := pytestconfig.cache.mkdir("node")) / "node_modules" / "ollama").exists():
        install = [npm, "install", "--ignore-scripts", "--no-audit", "--prefix", folder, "ollama@0.6"]
        if (done := subprocess.run(install, capture_output=True, text=True)).returncode:
            pytest.skip(f"npm could not fetch the client: {done.stderr[-200:]}")
    return folder


@pytest.mark.slow
def test_the_javascript_client(site, node_folder):
    asked = {"model": "mybot:latest", "messages": HELLO, "options": OPTIONS}
    script = Path(__file__).with_name("ollama_client.mjs")
    printed = subprocess.check_output(["node", script, site.url, json.dumps(asked)], cwd=node_folder)
    found, text = json.loads(printed), site.ollama.chat(**asked).message.content
    assert found.pop("error")[0] == 404
    assert found == {
        **dict.fromkeys(("streamed", "whole", "generated"), text),
        **{"names": NAMES, "family": "llama", "vectors": 2},
    }
