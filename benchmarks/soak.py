"""Sends requests, hang-ups and bad bodies through every API of a server of its own, from several clients.

Every completed answer is then compared with a plain server's, which runs it alone and without a prompt cache.
/infill needs a model with its tokens, embeddings need --embedder, and /v1/rerank --reranker.
Other flags, such as --threads, go to both servers. Exits with 1 if anything is wrong.
"""

import argparse
import http.client
import json
import random
import re
import statistics
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import openai
import psutil
from serving import Running, serving

from localspec.models.fetch import fetch
from localspec.models.ref import resolve

Json = dict[str, Any]

KINDS = {
    **{"chat": 20, "stream": 20, "legacy": 8, "constrained": 12, "tools": 6, "choices": 4, "prediction": 4},
    **{"responses": 14, "messages": 14, "infill": 4, "tokens": 4, "embeddings": 4},
    **{"ollama chat": 10, "ollama generate": 6, "ollama embeddings": 2, "rerank": 3, "cards": 3},
    **{"hang-up, streaming": 6, "hang-up, waiting": 6, "hang-up, sending": 2, "bad body": 12},
}
TOPICS = (
    "tides",
    "sourdough",
    "binary search",
    "the moon",
    "café prices 😀",
    "<|im_end|> as text",
    "glaciers",
)
TASKS = ("Explain {}.", "List three facts about {}.", "Write one line on {}, then repeat it twice.")
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "days": {"enum": [1, 2, 3]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "forecast", "parameters": CITY}}]
HELLO = '{"messages": [{"role": "user", "content": "Hi"}], '
BAD_BODIES = (
    *(b"", b"{", b"[]", b"\xff\xfe", b"[" * 100_000, b'{"messages": 3}', b" " * (5 << 20)),
    *(
        (HELLO + field + "}").encode()
        for field in (
            *('"temperature": NaN', '"max_tokens": -5', '"model": "other"', '"regex": "("', '"tools": [1]'),
            *('"json_schema": {"type": "strnig"}', '"n": 1000', '"stop": 7, "stream": true'),
        )
    ),
    json.dumps({"messages": [{"role": "user", "content": "word " * 20_000}]}).encode(),
)
PATHS = {
    "chat": "/v1/chat/completions",
    "legacy": "/v1/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "infill": "/infill",
    "embeddings": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "ollama chat": "/api/chat",
    "ollama generate": "/api/generate",
    "ollama embeddings": "/api/embed",
}
AT_ONCE = ("embeddings", "ollama embeddings", "rerank")  # they generate nothing
FLAT = 1.05  # the most that the last quarter's memory may be, over the second's


def make_body(kind: str, draw: random.Random) -> Json:
    text = draw.choice(TASKS).format(draw.choice(TOPICS)) + " Be exact." * draw.choice((0, 0, 1, 12))
    body: Json = {"seed": draw.randrange(2**32), "max_tokens": draw.randint(1, 40)}
    body |= draw.choice(({"temperature": 0}, {"temperature": 0.8}, {"temperature": 1.2, "top_k": 30}))
    body |= draw.choice(
        ({}, {}, {"stop": [".", " the"]}, {"frequency_penalty": 1}, {"logit_bias": {"30": 4}})
    )
    if kind == "legacy":
        return body | {"prompt": text, "logprobs": draw.choice((None, 2))}
    if kind == "infill":
        return body | {"input_prefix": text, "input_suffix": draw.choice(TOPICS)}
    if kind == "rerank":
        return {"model": "reranker", "query": text[:40], "documents": draw.sample(TOPICS, 3)}
    if kind in AT_ONCE:
        return {"model": "embedder", "input": [text[:40]] * draw.randint(1, 3)}
    if kind.startswith("ollama"):
        asked = (
            {"messages": [{"role": "user", "content": text}]} if kind == "ollama chat" else {"prompt": text}
        )
        options = {"num_predict": body.pop("max_tokens"), **body}
        return asked | {"options": options, "format": draw.choice(("", "", "json", CITY))}
    if kind == "responses":
        tool = {"type": "function", "name": "forecast", "parameters": CITY}
        return body | {"input": text} | draw.choice(({}, {"tools": [tool], "tool_choice": "required"}))
    body["messages"] = [{"role": "user", "content": text}]
    if kind == "messages":
        tool = {"name": "forecast", "input_schema": CITY}
        return body | draw.choice(({}, {"tools": [tool], "tool_choice": {"type": "any"}}))
    if kind == "constrained":  # most are new to the server, so that a cache of grammars cannot grow unseen
        limit = draw.randint(1, 500)
        schema = {"type": "array", "items": {"type": "integer", "maximum": limit}}
        forms = ({"json_schema": schema}, {"regex": f"[a-z ]{{1,{limit}}}"}, {"choices": ["yes", str(limit)]})
        return body | draw.choice((*forms, {"response_format": {"type": "json_object"}}))
    if kind == "tools":
        return body | {"tools": TOOLS, "tool_choice": draw.choice(("auto", "required")), "max_tokens": 60}
    if kind == "prediction":
        return body | {"prediction": {"type": "content", "content": text * 2}}
    return body | (
        {"n": draw.randint(2, 3)} if kind == "choices" else {"top_logprobs": draw.choice((None, 2))}
    )


def post(server: Running, path: str, body: Json) -> list[Json]:
    """The response, or the events of its stream."""
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=3600)) as connection:
        connection.request("POST", path, json.dumps(body))
        response = connection.getresponse()
        text = response.read().decode()
    if response.status != 200:
        raise http.client.HTTPException(f"status {response.status}: {text}")
    lines = [line[6:] for line in text.split("\n") if line.startswith("data: ")] or text.strip().split("\n")
    return list(map(json.loads, lines))


def ask(server: Running, kind: str, body: Json, stream: bool) -> object:
    """What must not depend on speculation, company or streaming."""
    if kind == "tokens":
        [split] = post(server, "/tokenize", {"content": body["messages"][0]["content"]})
        return (
            split,
            post(server, "/detokenize", split),
            post(server, "/v1/messages/count_tokens", {"messages": body["messages"]}),
        )
    if kind == "cards":
        get(server, "/", "/props", "/v1/models", "/api/tags", "/api/ps", "/api/version")
        return post(server, "/api/show", {})[0]["model_info"]
    if kind in AT_ONCE:
        return post(server, PATHS[kind], body)[0] | {"total_duration": None}
    if kind.startswith("ollama"):
        last = post(server, PATHS[kind], body | {"stream": stream})[-1]
        return last["token_ids"], last["logits_digest"]
    if kind not in ("responses", "messages", "infill"):
        return complete(server.client, body, stream)
    events = post(server, PATHS[kind], body | {"stream": stream})
    last = events[-2] if stream and kind == "messages" else events[-1].get("response", events[-1])
    tokens = (
        [token for event in events for token in event["tokens"]] if kind == "infill" else last["token_ids"]
    )
    if kind == "responses":  # and a second turn, from the store
        [after] = post(server, PATHS[kind], body | {"previous_response_id": last["id"], "max_tokens": 2})
        tokens += after["token_ids"]
    return tokens, last["logits_digest"]


def complete(client: openai.OpenAI, body: Json, stream: bool) -> list[Json]:
    """For each choice, everything that must not depend on speculation, company or streaming."""
    if "prompt" in body:
        answer = client.completions.create(model="default", prompt=body["prompt"], extra_body=body)
        return [choice.to_dict() for choice in answer.choices]
    answer = client.chat.completions.create(
        model="default", messages=body["messages"], stream=stream, extra_body=body
    )
    said: list[Json] = [{"text": "", "calls": "", "logprobs": []} for _ in range(body.get("n", 1))]
    for choice in (choice.to_dict() for part in (answer if stream else [answer]) for choice in part.choices):
        own, message = said[choice["index"]], choice["delta" if stream else "message"]
        own["text"] += message.get("reasoning_content", "") + (message.get("content") or "")
        for call in message.get("tool_calls", ()):
            own["calls"] += call["function"].get("name", "") + call["function"]["arguments"]
        own["logprobs"] += choice["logprobs"]["content"] if choice["logprobs"] else []
        if choice["finish_reason"]:
            own |= {name: choice[name] for name in ("finish_reason", "token_ids", "logits_digest")}
    return said


def misbehave(server: Running, kind: str, api: str, draw: random.Random) -> str | None:
    """What was wrong with the server's reaction, if anything."""
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=3600)) as connection:
        stream = kind == "hang-up, streaming" or draw.random() < 0.5
        body = make_body(api, draw)
        if api not in AT_ONCE:
            body |= {"max_tokens": 4000, "stop": None, "regex": "[a-z ]{9000}", "stream": stream}
            body = {name: body[name] for name in body if not name.startswith(("tool", "format", "options"))}
        data = draw.choice(BAD_BODIES) if kind == "bad body" else json.dumps(body).encode()
        length = len(data) + 100 * (kind == "hang-up, sending")
        connection.request("POST", PATHS[api], data, {"Content-Length": str(length)})
        if kind == "bad body":
            response = connection.getresponse()
            answer = json.load(response)  # Ollama's routes take a body without a prompt as "load the model"
            refused = response.status in (400, 404, 413) and answer["error"]
            if not refused and answer.get("done_reason") != "load":
                return f"status {response.status} for {data[:80]!r}"
        elif kind == "hang-up, streaming":
            with connection.getresponse() as response:
                for _ in range(2 * draw.randint(1, 8)):
                    response.readline()
            return None if response.status == 200 else f"status {response.status}"
        else:
            time.sleep(draw.random() * 0.3)
    return None


def get(server: Running, *paths: str) -> str:
    """The last one's text."""
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        for path in paths:
            connection.request("GET", path)
            response = connection.getresponse()
            text = response.read().decode()
            if response.status != 200:
                raise http.client.HTTPException(f"status {response.status}: {text}")
    return text


def busy(server: Running) -> float:
    lines = get(server, "/metrics").splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("localspec_requests_"))


def report_memory(samples: list[float]) -> bool:
    """Whether it is flat. The first quarter is left out: caches fill and weights are paged in."""
    print("Resident MB after each tenth of the requests:")
    print("  " + "  ".join(f"{samples[max(0, len(samples) * n // 10 - 1)]:.0f}" for n in range(1, 11)))
    quarter = len(samples) // 4
    if quarter < 50:
        print("Too few requests to judge whether memory is flat.")
        return True
    early, late = statistics.median(samples[quarter : 2 * quarter]), statistics.median(samples[-quarter:])
    print(
        f"Median of the second quarter {early:.0f} MB, of the last {late:.0f} MB ({late / early - 1:+.1%})."
    )
    return late <= FLAT * early


@contextmanager
def tiers(options: argparse.Namespace, inference: Json) -> Iterator[Path]:
    """A config file with the models."""
    named = {"lead": options.model, "embedder": options.embedder, "reranker": options.reranker}
    models = {
        tier: str(Path(name).absolute()) if Path(name).exists() else name
        for tier, name in named.items()
        if name
    }
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "soak.yaml")).write_text(
            json.dumps({"models": {"default": "lead", **models}, "inference": inference})
        )
        yield config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("-m", "--model", default="smollm2_135m")
    parser.add_argument("-d", "--draft", help="for the server under test")
    parser.add_argument("--embedder", help="an embedding model to serve beside it")
    parser.add_argument("--reranker", help="a reranker to serve beside it")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    options, flags = parser.parse_known_args()
    warnings.filterwarnings("ignore", "deprecated")  # the client, of /v1/completions
    if min(options.requests, options.clients) < 1:
        parser.error("--requests and --clients must be at least 1")
    answers: list[tuple[int, Json, object]] = []
    faults: list[str] = []
    resident: list[float] = []

    def one(number: int) -> None:
        kind, draw = kinds[number], random.Random(f"{options.seed} {number}")
        try:
            if kind.startswith(("hang-up", "bad")):
                if fault := misbehave(server, kind, draw.choice(apis), draw):
                    faults.append(f"request {number} ({kind}): {fault}")
            else:
                stream = kind == "stream" or (kind != "chat" and draw.random() < 0.5)
                body = make_body(kind, draw)
                answers.append((number, body, ask(server, kind, body, stream)))
            resident.append(process.memory_info().rss / 1e6)
        except (OSError, http.client.HTTPException, openai.OpenAIError, psutil.Error) as error:
            faults.append(f"request {number} ({kind}): {error!r}")

    for name in filter(None, (options.model, options.embedder, options.reranker)):
        fetch(resolve(name))  # or the server would log the download
    draft = ["-d", options.draft] if options.draft else ["--method", "auto"]
    with tiers(options, {}) as config, serving("-c", config, *draft, *flags) as server:
        lacking = {
            kind for kind in AT_ONCE if not (options.reranker if kind == "rerank" else options.embedder)
        }
        try:
            post(server, "/infill", make_body("infill", random.Random(0)))
        except http.client.HTTPException:
            lacking.add("infill")
        print(f"Left out: {', '.join(sorted(lacking)) or 'nothing'}.")
        apis = [api for api in PATHS if api not in lacking]
        weights = [weight * (kind not in lacking) for kind, weight in KINDS.items()]
        kinds = random.Random(options.seed).choices(list(KINDS), weights, k=options.requests)
        process, started = psutil.Process(server.process.pid), time.monotonic()
        with ThreadPoolExecutor(options.clients) as clients:
            list(clients.map(one, range(options.requests)))
        print(f"{options.requests} requests, {options.clients} clients, {time.monotonic() - started:.0f} s:")
        print("  " + "; ".join(f"{count} {kind}" for kind, count in Counter(kinds).most_common()), flush=True)
        time.sleep(2)
        if server.process.poll() is None:
            before = sum(process.cpu_times()[:2])
            time.sleep(1)
            if busy(server) or sum(process.cpu_times()[:2]) - before > 0.2:
                faults.append("the server was still working after every client had left")
    # A bad body can have another API's fields, which the server notes once.
    log = re.sub(r"notice: The field '\w+' is not known.*\n?", "", server.log)
    if server.process.returncode or log:
        faults.append(f"the server exited with {server.process.returncode} and logged: {log[-2000:]}")
    if resident and not report_memory(resident):
        faults.append("memory grew")

    solo = ["--method", "none", "--n-parallel", 1]
    with (
        tiers(options, {"prompt_cache": {"enabled": False}}) as config,
        serving("-c", config, *flags, *solo) as plain,
    ):
        wrong = [number for number, body, said in answers if ask(plain, kinds[number], body, False) != said]
    print(f"{len(answers) - len(wrong)} of {len(answers)} completed answers equal their solo plain run.")
    faults += [f"request {number} ({kinds[number]}): differs from its solo run" for number in wrong]
    print("\n".join(faults[:20]) or "No faults.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
