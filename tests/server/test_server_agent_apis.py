"""The Responses and Messages APIs, through their official clients and beside chat completions."""

import json

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from server_support import (
    CHAT,
    HELLO,
    LEGACY,
    MESSAGES,
    RESPONSES,
    dictate,
    events_of,
    forced,
    serving,
    settings,
)
from tiny import THINKING

from localspec.decode.request import Request
from localspec.errors import EngineError
from localspec.server import api_errors
from localspec.server.apis import responses_store

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The sky."}
TOOLS = {
    CHAT: [{"type": "function", "function": {**WEATHER, "parameters": CITY}}],
    RESPONSES: [{"type": "function", **WEATHER, "parameters": CITY}],
    MESSAGES: [{**WEATHER, "input_schema": CITY}],
}
CITIES = [{"city": "Oslo"}, {"city": "Lima"}]
SEED = {"seed": 3}


def calls(name, *arguments):
    return f"<tool_call>{json.dumps([{'name': name, 'arguments': each} for each in arguments])}</tool_call>"


TURN = "Hm é.\n</think>\n\nLet me see.\n" + calls("weather", *CITIES)


@pytest.fixture(scope="module")
def site(tiny):
    path = tiny(quant="q8_0")
    catalog = {
        "plain": settings(path),
        "fast": settings(path, forced(tiny(quant="q8_0", noise=0.05))),
        "thinker": settings(tiny(quant="q8_0", chat_template=THINKING)),
    }
    with serving(catalog) as running:
        yield running


@pytest.fixture
def notices(caplog):
    api_errors.noticed.clear()
    return caplog


def respond(site, stream=False, **fields):
    fields = {"model": "plain", "max_output_tokens": 200, **fields, "extra_body": SEED}
    if not stream:
        return site.client.responses.create(**fields)
    with site.client.responses.stream(**fields) as events:
        return list(events)[-1].response


def message(site, stream=False, **fields):
    fields = {"model": "plain", "max_tokens": 200, "messages": HELLO, **fields, "extra_body": SEED}
    if not stream:
        return site.anthropic.messages.create(**fields)
    with site.anthropic.messages.stream(**fields) as events:
        [delta] = [event for event in events if event.type == "message_delta"]
        final = events.get_final_message()
    final.token_ids, final.logits_digest = delta.token_ids, delta.logits_digest
    return final


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.slow
def test_sampled_text_is_the_same_through_every_api(site, stream):
    system = [{"role": "system", "content": "Be brief."}]
    [chat] = site.chat(messages=system + HELLO, max_tokens=24, **SEED).choices
    response = respond(
        site, stream, model="fast", instructions="Be brief.", input="Hello world", max_output_tokens=24
    )
    said = message(site, stream, model="fast", system="Be brief.", max_tokens=24)
    assert chat.message.content == response.output_text == said.content[0].text
    for other in (response, said):
        assert (other.token_ids, other.logits_digest) == (chat.token_ids, chat.logits_digest)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.slow
def test_a_conversation_with_reasoning_and_calls_is_the_same_through_every_api(site, monkeypatch, stream):
    dictate(monkeypatch, TURN)
    chat = site.chat("thinker", tools=TOOLS[CHAT], max_tokens=200)
    response = respond(site, stream, model="thinker", tools=TOOLS[RESPONSES], input=HELLO)
    said = message(site, stream, model="thinker", tools=TOOLS[MESSAGES])
    assert chat.logits_digest == response.logits_digest == said.logits_digest
    thought, text, *asked = response.output
    assert (thought.content[0].text, text.content[0].text, response.status) == (
        "Hm é.",
        "Let me see.",
        "completed",
    )
    assert [json.loads(call.arguments) for call in asked] == CITIES
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < 20
    thought, text, *used = said.content
    assert (thought.thinking, text.text, said.stop_reason) == ("Hm é.", "Let me see.", "tool_use")
    assert thought.signature and [call.input for call in used] == CITIES

    monkeypatch.undo()
    turn, skies = chat.choices[0].message, ("Rain", "Sun")
    results = [
        {"role": "tool", "tool_call_id": c.id, "content": s}
        for c, s in zip(turn.tool_calls, skies, strict=True)
    ]
    expected = site.chat("thinker", [*HELLO, turn, *results], tools=TOOLS[CHAT], **SEED)
    outputs = [
        {"type": "function_call_output", "call_id": c.call_id, "output": s}
        for c, s in zip(asked, skies, strict=True)
    ]
    references = [{"type": "item_reference", "id": item.id} for item in response.output]
    for history in (
        {"input": [*HELLO, *response.output, *outputs]},
        {"input": [*HELLO, *references, *outputs]},
        {"input": outputs, "previous_response_id": response.id},
    ):
        again = respond(site, stream, model="thinker", tools=TOOLS[RESPONSES], max_output_tokens=8, **history)
        assert (again.token_ids, again.logits_digest) == (
            expected.choices[0].token_ids,
            expected.logits_digest,
        )
    results = [
        {"type": "tool_result", "tool_use_id": c.id, "content": s} for c, s in zip(used, skies, strict=True)
    ]
    history = [*HELLO, {"role": "assistant", "content": said.content}, {"role": "user", "content": results}]
    fields = {"model": "thinker", "tools": TOOLS[MESSAGES], "messages": history}
    again = message(site, stream, max_tokens=8, **fields)
    assert again.logits_digest == expected.logits_digest
    counted = site.anthropic.messages.count_tokens(**fields).input_tokens
    assert (
        counted
        == again.usage.input_tokens + again.usage.cache_read_input_tokens
        == expected.usage.prompt_tokens
    )


@pytest.mark.slow
def test_stream_events_follow_each_apis_types_and_order(site, monkeypatch):
    dictate(monkeypatch, TURN)
    body = {"model": "thinker", "stream": True, "max_tokens": 200}
    own = {"input": "Hi", "tools": TOOLS[RESPONSES], "reasoning": {"summary": "auto"}}
    events = events_of(site.raw(RESPONSES, body | own).text)
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    kinds = [event["type"].removeprefix("response.") for event in events if "delta" not in event]
    assert kinds[:2] + kinds[-1:] == ["created", "in_progress", "completed"]
    assert [kind for kind in kinds if "item" in kind] == ["output_item.added", "output_item.done"] * 4
    final = Response.model_validate(events[-1]["response"])
    assert [event["item"] for event in events if event["type"].endswith("item.done")] == events[-1][
        "response"
    ]["output"]

    def joined(kind):
        return "".join(event["delta"] for event in events if event["type"] == f"response.{kind}.delta")

    assert (
        joined("reasoning_text")
        == joined("reasoning_summary_text")
        == final.output[0].summary[0].text
        == "Hm é."
    )
    assert joined("output_text") == final.output_text
    assert joined("function_call_arguments") == "".join(call.arguments for call in final.output[2:])

    events = events_of(site.raw(MESSAGES, body | {"messages": HELLO, "tools": TOOLS[MESSAGES]}).text)
    for event in events:
        pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(event)
    kinds = [event["type"] for event in events if event["type"] != "content_block_delta"]
    assert kinds == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 4,
        "message_delta",
        "message_stop",
    ]
    first, last = events[0]["message"]["usage"], events[-2]["usage"]
    assert first["input_tokens"] == last["input_tokens"] + last["cache_read_input_tokens"] > 0


@pytest.mark.parametrize("stream", [False, True])
def test_how_a_reply_ended(site, monkeypatch, stream):
    dictate(monkeypatch, "one two three")
    said = message(site, stream, stop_sequences=["four", " two"])
    assert (said.content[0].text, said.stop_reason, said.stop_sequence) == ("one", "stop_sequence", " two")
    assert (message(site, stream).stop_reason, message(site, stream, max_tokens=2).stop_reason) == (
        "end_turn",
        "max_tokens",
    )
    monkeypatch.undo()
    dictate(monkeypatch, whole := calls("weather", CITIES[0]))
    cut = respond(site, stream, input="Hi", tools=TOOLS[RESPONSES], max_output_tokens=whole.index("Oslo"))
    assert (cut.status, cut.output[0].status, cut.incomplete_details.reason) == (
        "incomplete",
        "incomplete",
        "max_output_tokens",
    )
    said = message(site, tools=TOOLS[MESSAGES], max_tokens=whole.index("Oslo"))
    assert (said.stop_reason, said.content[0].input) == ("max_tokens", {})


def test_formats_forced_tools_and_logprobs(site):
    class Verdict(pydantic.BaseModel):
        good: bool

    parsed = site.client.responses.parse(model="fast", input="Hi", text_format=Verdict, extra_body=SEED)
    said = site.anthropic.messages.parse(
        model="fast", max_tokens=99, messages=HELLO, output_format=Verdict, extra_body=SEED
    )
    assert isinstance(parsed.output_parsed, Verdict) and isinstance(said.parsed_output, Verdict)
    [call] = respond(
        site, input="Hi", tools=TOOLS[RESPONSES], tool_choice={"type": "function", "name": "weather"}
    ).output
    for choice in ({"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}):
        [used] = message(site, tools=TOOLS[MESSAGES], tool_choice=choice).content
        assert call.name == used.name == "weather"
    fields = {"max_tokens": 6, "top_logprobs": 2, "regex": "[a-z]{40}", **SEED}
    expected = site.post(CHAT, {"messages": HELLO, **fields})["choices"][0]["logprobs"]["content"]
    assert site.post(RESPONSES, {"input": HELLO, **fields})["output"][0]["content"][0]["logprobs"] == expected


def test_thinking_can_be_turned_off(site, monkeypatch):
    dictate(monkeypatch, "Yes")
    assert message(site, model="thinker", thinking={"type": "disabled"}).content[0].text == "Yes"
    assert message(site, model="thinker", thinking={"type": "adaptive"}).content[0].thinking == "Yes"
    assert respond(site, model="thinker", input="Hi", reasoning={"effort": "none"}).output_text == "Yes"


def test_a_last_message_of_the_assistant_is_continued(site):
    messages = [*HELLO, {"role": "assistant", "content": "Well"}]
    raw = "<|im_start|>user\nHello world<|im_end|>\n<|im_start|>assistant\nWell"
    expected = site.post(LEGACY, {"prompt": raw, "max_tokens": 4, **SEED})["logits_digest"]
    body = {"messages": messages, "max_tokens": 4, **SEED}
    continued = site.post(CHAT, body | {"continue_final_message": True, "add_generation_prompt": False})
    assert continued["logits_digest"] == site.post(MESSAGES, body)["logits_digest"] == expected
    assert site.post(CHAT, body)["logits_digest"] != expected


def test_the_templates_fields_reach_the_template(tiny):
    template = "{{ reasoning_effort }} {{ verbosity }} {{ style }} {{ messages[0].content }}"
    with serving({"plain": settings(tiny(quant="q8_0", chat_template=template))}) as site:
        shared = {"max_tokens": 1, "chat_template_kwargs": {"style": "terse"}}
        chat = site.post(CHAT, {"messages": HELLO, "reasoning_effort": "low", "verbosity": "high", **shared})
        own = {"reasoning": {"effort": "low"}, "text": {"verbosity": "high"}}
        response = site.post(RESPONSES, {"input": HELLO, **own, **shared})
        raw = site.post(LEGACY, {"prompt": "low high terse Hello world", "max_tokens": 1})
    assert chat["logits_digest"] == response["logits_digest"] == raw["logits_digest"]


def test_custom_and_namespaced_tools_come_back_as_they_were_declared(site, monkeypatch):
    tools = [
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "sky", "description": "", "tools": TOOLS[RESPONSES]},
    ]
    for name, arguments, expected in (
        ("patch", {"input": "a\n+b"}, {"type": "custom_tool_call", "name": "patch", "input": "a\n+b"}),
        ("sky.weather", CITIES[0], {"type": "function_call", "name": "weather", "namespace": "sky"}),
    ):
        with monkeypatch.context() as patch:
            dictate(patch, calls(name, arguments))
            [item] = respond(site, True, input=HELLO, tools=tools).output
        assert expected.items() <= item.to_dict().items()
        output = {"type": f"{item.type}_output", "call_id": item.call_id, "output": "done"}
        call = {"id": "a", "function": {"name": name, "arguments": json.dumps(arguments)}}
        same = [
            *HELLO,
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": "done"},
        ]
        again = respond(site, input=[*HELLO, item, output], max_output_tokens=8)
        assert again.logits_digest == site.chat(messages=same, **SEED).logits_digest


def test_what_coding_agents_add_changes_no_token_and_is_logged_once(site, notices):
    expected = site.chat(messages=[{"role": "system", "content": "Be brief."}, *HELLO], max_tokens=4, **SEED)
    codex = {
        **{"model": "gpt-5-codex", "instructions": "Be brief.", "store": False, "prompt_cache_key": "k"},
        **{"include": ["reasoning.encrypted_content"], "client_metadata": {"a": "b"}, "tool_choice": "auto"},
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hello world"}]}
        ],
        "tools": [{"type": "web_search", "external_web_access": False}],
    }
    cached = {"type": "text", "cache_control": {"type": "ephemeral"}}
    claude = {
        **{"model": "claude-sonnet-4-5", "metadata": {"user_id": "u"}, "context_management": {"edits": []}},
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cch=1;"},
            {**cached, "text": "Be brief."},
        ],
        "messages": [{"role": "user", "content": [{**cached, "text": "Hello world"}]}],
        "tools": [{"type": "web_search_20250305", "name": "web_search"}],
    }
    for path, body in [(RESPONSES, codex), (MESSAGES + "?beta=true", claude)] * 2:
        answer = site.post(path, {**body, "max_tokens": 4, **SEED})
        assert (answer["model"], answer["logits_digest"]) == ("plain", expected.logits_digest)
    for said in ("'web_search' is left out", "'gpt-5-codex' are answered by plain", "context_management"):
        assert notices.text.count(said) == 1
    assert site.refusal(RESPONSES, {"model": "gpt-oss-20b", "input": "Hi"})[0] == 404


def test_anthropics_tool_runner_goes_on_without_a_thread(site, monkeypatch):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        monkeypatch.undo()
        dictate(monkeypatch, f"Rain in {city}")
        return "Rain"

    dictate(monkeypatch, calls("weather", CITIES[0]))
    runner = site.anthropic.beta.messages.tool_runner(
        model="plain", max_tokens=200, messages=HELLO, tools=[weather]
    )
    assert runner.until_done().content[0].text == "Rain in Oslo"


def test_a_conversation_may_add_and_remove_tools(site):
    def digest(tools, *changes):
        blocks = [{"type": f"tool_{change}", "tool": tool} for change, tool in changes]
        messages = [*HELLO, {"role": "system", "content": blocks}] if blocks else HELLO
        return site.post(MESSAGES, {"messages": messages, "tools": tools, "max_tokens": 1})["logits_digest"]

    [tool] = tools = TOOLS[MESSAGES]
    added, named = (
        {"type": "tool_definition", "definition": tool},
        {"type": "tool_reference", "name": "weather"},
    )
    assert (
        digest([], ("addition", added))
        == digest(tools, ("removal", named), ("addition", named))
        == digest(tools)
    )
    assert digest(tools, ("removal", named)) == digest([]) != digest(tools)


def test_an_image_from_a_tool_does_not_block_the_conversation(site):
    def count(content, **flags):
        call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": content, **flags}
        history = [*HELLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        return site.anthropic.messages.count_tokens(model="plain", messages=history).input_tokens

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "A" * 9000}}
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Seen"}}
    assert count([]) < count([image]) < count([]) + 100
    assert count([document]) == count("Seen") < count("Seen", is_error=True)
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\] is of type 'image'"):
        message(site, messages=[{"role": "user", "content": [image]}])


def test_the_store_keeps_the_most_recently_used_and_not_their_instructions(site, monkeypatch):
    monkeypatch.setattr(responses_store, "MAX_RESPONSES", 2)
    short = {"input": "Hello world", "max_output_tokens": 3}
    first, second = respond(site, instructions="Be brief.", **short), respond(site, **short)
    third = respond(site, previous_response_id=first.id, **short)
    history = [*HELLO, {"role": "assistant", "content": first.output_text}, *HELLO]
    assert third.logits_digest == site.chat(messages=history, max_tokens=3, **SEED).logits_digest
    assert site.client.responses.retrieve(first.id) == first
    site.client.responses.delete(first.id)
    unstored = respond(site, store=False, **short)
    assert respond(site, previous_response_id=third.id, **short).usage.input_tokens > third.usage.input_tokens
    monkeypatch.setattr(responses_store, "MAX_BYTES", 100)
    for gone in (first, second, unstored, respond(site, **short)):
        with pytest.raises(openai.BadRequestError) as caught:
            respond(site, previous_response_id=gone.id, **short)
        assert caught.value.code == "previous_response_not_found"


@pytest.mark.parametrize(
    ("field", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [3]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id"),
        ({"input": [{"type": "compaction"}]}, "input[0]"),
        ({"input": "1" * 3000}, "input"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"reasoning": {"effort": "huge"}}, "reasoning.effort"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "strnig"}}}}, "text.format.schema"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_response_request_names_its_own_field(site, field, param):
    status, error = site.refusal(RESPONSES, {"input": "Hi", "stream": True, **field})
    assert (status, error["param"]) == (400, param), error


def test_errors_have_anthropics_shape_on_its_routes(site):
    good = {"messages": HELLO, "max_tokens": 1}
    for body, status, kind, says in (
        ({"messages": HELLO}, 400, "invalid_request_error", "max_tokens is required"),
        (good | {"stop_sequences": [1]}, 400, "invalid_request_error", "stop_sequences"),
        (good | {"model": "other"}, 404, "not_found_error", "plain"),
        (b"{", 400, "invalid_request_error", "JSON"),
    ):
        response = site.raw(MESSAGES, body)
        error = json.loads(response.text)
        assert (response.status, error["type"], error["error"]["type"]) == (status, "error", kind)
        assert says in error["error"]["message"]
    assert [model.id for model in site.anthropic.models.list()] == ["plain", "fast", "thinker"]


def test_a_full_context_is_worded_as_each_apis_agents_expect(site):
    long = [{"role": "user", "content": "1" * 2100}]
    tokens = site.anthropic.messages.count_tokens(model="plain", messages=long).input_tokens
    with pytest.raises(
        anthropic.BadRequestError, match=f"prompt is too long: {tokens} tokens > 2047 maximum"
    ):
        message(site, messages=long)
    with pytest.raises(
        openai.BadRequestError, match=f"maximum context length is 2048 .* {tokens} .*--context-length"
    ):
        site.chat(messages=long)


def test_a_failure_ends_each_stream_with_its_own_error_event(site, monkeypatch):
    def fail(*_):
        raise EngineError("It failed.")

    monkeypatch.setattr(Request, "emit", fail)
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        message(site, True)
    with pytest.raises(openai.APIError, match="log says why"):
        respond(site, True, input="Hi")
    last = events_of(site.raw(RESPONSES, {"input": "Hi", "stream": True}).text)[-1]
    assert (last["type"], last["response"]["status"]) == ("response.failed", "failed")
