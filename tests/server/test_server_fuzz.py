"""Mutated bodies for every route get an answer or a short refusal, and never a server error."""

import json

import pytest
from fuzzing import fuzz, mutate_bytes, mutate_json
from hf_checkpoints import write_embedder, write_reranker
from server_support import (
    CHAT,
    LEGACY,
    MESSAGES,
    RESPONSES,
    events_of,
    serving,
    settings,
    write_coder,
)
from tiny import THINKING

from localspec.decode.request import Request

pytestmark = pytest.mark.slow

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "d", "strict": True}
TEXT = [{"type": "text", "text": "Hi"}]
SAMPLING = {"model": "default", "stream": False, "temperature": 1, "top_p": 0.9, "seed": 1}
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
OLLAMA = {"model": "plain:latest", "stream": False, "keep_alive": "1h", "options": {"seed": 1, "stop": ["x"]}}
ANTHROPIC = {
    "system": TEXT,
    "messages": [
        {"role": "user", "content": [*TEXT, {"type": "document", "source": {"type": "text", "data": "x"}}]},
        {
            "role": "system",
            "content": [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "f"}}],
        },
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, *TEXT]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {"a": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": TEXT}]},
    ],
    "tools": [{**FUNCTION, "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
    "thinking": {"type": "disabled"},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    "stop_sequences": ["x"],
}
BODIES = {
    CHAT: {
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": TEXT},
            {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "a", "content": "1"},
        ],
        "tools": [{"type": "function", "function": {**FUNCTION, "parameters": SCHEMA}}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}},
        "chat_template_kwargs": {"enable_thinking": True, "style": "a"},
        **{"reasoning_effort": "low", "top_logprobs": 1, "logit_bias": {"9": 1}, **SAMPLING},
    },
    LEGACY: {"prompt": ["Hi", [9, 10]], "suffix": "", "echo": True, "stop": ["x"], "regex": "a+", **SAMPLING},
    RESPONSES: {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
            {"type": "function_call", "call_id": "a", "name": "f", "namespace": "n", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "b", "name": "g", "input": "x"},
            {"type": "function_call_output", "call_id": "a", "output": "1"},
            {
                "type": "additional_tools",
                "tools": [{"type": "custom", "name": "g", "format": {"definition": "d"}}],
            },
        ],
        "tools": [
            {
                "type": "namespace",
                "name": "n",
                "tools": [{"type": "function", **FUNCTION, "parameters": SCHEMA}],
            }
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "g"}]},
        "text": {"verbosity": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
        **{"reasoning": {"effort": "low", "summary": "auto"}, "include": [], "metadata": {}, **SAMPLING},
    },
    MESSAGES: {**ANTHROPIC, "max_tokens": 2, **SAMPLING},
    MESSAGES + "/count_tokens": ANTHROPIC,
    "/infill": {"input_prefix": "a", "input_suffix": "b", "input_extra": TEXT, "n_predict": 2, **SAMPLING},
    "/tokenize": {"content": "Hi", "add_special": True, "parse_special": False, "with_pieces": True},
    "/v1/embeddings": {
        "model": "embedder",
        "input": ["Hi", [2, 5, 3]],
        "encoding_format": "float",
        "dimensions": 4,
    },
    "/detokenize": {"tokens": [1, 9]},
    "/v1/rerank": {"model": "reranker", "query": "a", "documents": ["b", {"text": "c"}], "top_n": 1},
    "/api/chat": {
        "messages": [
            {"role": "user", "content": "Hi", "images": []},
            {
                "role": "assistant",
                "thinking": "Hm",
                "tool_calls": [{"function": {"name": "f", "arguments": {}}}],
            },
            {"role": "tool", "tool_name": "f", "content": "1"},
        ],
        "tools": [{"type": "function", "function": {**FUNCTION, "parameters": SCHEMA}}],
        **{"format": SCHEMA, "think": "low", "logprobs": True, "top_logprobs": 1, **OLLAMA},
    },
    "/api/generate": {
        "prompt": "Hi",
        "system": "Be brief.",
        "suffix": "",
        "context": [],
        "raw": False,
        **OLLAMA,
    },
    "/api/embed": {"model": "embedder", "input": ["Hi"], "truncate": True, "dimensions": 4, "keep_alive": 99},
    "/api/embeddings": {"model": "embedder", "prompt": "Hi", "options": {}},
    "/api/show": {"model": "plain", "verbose": False},
    "/api/pull": {"model": "plain", "stream": False},
}
WORDS = [
    *("type", "role", "content", "text", "name", "id", "n", "stream", "suffix", "prompt", "tools", "tool"),
    *("system", "assistant", "item_reference", "previous_response_id", "continue_final_message", "image"),
    *("tool_removal", "tool_definition", "definition", "source", "search_result", "required", "<|im_end|>"),
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    small = {"n_layer": 1, "n_embd": 32, "n_ff": 32, "n_head": 1, "n_head_kv": 1}
    path = write_coder(tmp_path_factory.mktemp("fuzz") / "model.gguf", chat_template=THINKING, **small)
    catalog = {
        "plain": settings(path),
        "embedder": settings(write_embedder(tmp_path_factory.mktemp("embedder"))),
        "reranker": settings(write_reranker(tmp_path_factory.mktemp("reranker"))),
    }
    with serving(catalog) as running:
        yield running


@pytest.mark.parametrize("path", BODIES)
def test_fuzz_request_bodies(site, path, monkeypatch, caplog):
    monkeypatch.setattr(
        Request,
        "remaining",
        property(lambda request: min(3 - request.generated, request._end - len(request.tokens))),
    )
    site.post(path, BODIES[path])

    def case(rng):
        body = BODIES[path] | ({"stream": rng.random() < 0.5} if "stream" in BODIES[path] else {})
        whole = rng.random() < 0.9
        data = json.dumps(mutate_json(rng, body, WORDS) if whole else body).encode()
        response = site.raw(path, data if whole else mutate_bytes(rng, data))
        if response.status != 200:
            assert response.status in (400, 404), caplog.text[-300:]
            error = json.loads(response.text)["error"]
            assert len(error.strip() if path.startswith("/api/") else error["message"]) < 1000
        elif response.getheader("content-type") == "application/x-ndjson":
            assert json.loads(response.text.split("\n")[-2]).get("done"), caplog.text[-300:]
        elif response.getheader("content-type") != "application/json":
            assert not any("error" in event for event in events_of(response.text)), caplog.text[-300:]

    fuzz(case, 60)
