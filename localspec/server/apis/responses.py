"""OpenAI's Responses API: its requests, as chat completion requests."""

from collections.abc import Iterator
from functools import partial

from localspec.config.validation import brief
from localspec.server.api_errors import bad, notice
from localspec.server.apis.job import (
    Generation,
    Job,
    join_assistant,
    known_fields,
    left_out,
    placeholder,
    text_part,
    tool_call,
    translated,
)
from localspec.server.apis.responses_reply import Asked, ResponseReply
from localspec.server.apis.responses_store import ResponseStore
from localspec.server.body import Json
from localspec.server.objects import Fields
from localspec.server.pool import Served

_FIELDS = (
    *("input", "instructions", "previous_response_id", "tools", "tool_choice", "parallel_tool_calls"),
    *("max_output_tokens", "text", "reasoning", "include", "top_logprobs", "truncation", "background"),
    *("context_management", "chat_template_kwargs"),
    *("stream_options", "client_metadata", "max_tool_calls"),  # the last limits only hosted tools
)
_RENAMED = {
    "messages": "input",
    "max_completion_tokens": "max_output_tokens",
    "verbosity": "text.verbosity",
    "response_format": "text.format",
    "response_format.schema": "text.format.schema",
}
_TEXTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
# A custom tool takes free text. Models know only functions, so it becomes one with a single argument.
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


def read_response(store: ResponseStore, given: Json, model: Served) -> Job:
    body = Fields(known_fields(given, _FIELDS))
    for name in filter(
        given.get, ("background", "conversation", "prompt")
    ):  # the last two are kept by OpenAI
        raise bad(name, "is not supported. Leave it out.", "unsupported_parameter")
    if body.has("truncation") and body.one_of("truncation", ("auto", "disabled")) == "auto":
        notice("truncation is not applied: a conversation that does not fit is refused.")
    if body.has("context_management"):
        notice("context_management is not applied: the model gets the whole conversation.")
    previous = body.get("previous_response_id", str, None)
    history = store.conversation(previous) if previous else []
    items = list(_items(body, store))
    for item in items:
        _add(history, item)
    if not history:
        raise bad("input", "is required.", "missing_required_parameter")
    instructions = body.get("instructions", str, "")
    text, reasoning = body.object("text"), body.object("reasoning")
    declared = [
        *body.objects("tools"),
        *(t for i in items if i.kind == "additional_tools" for t in i.objects("tools")),
    ]
    tools = {tool["function"]["name"]: (tool, callee) for tool, callee in _tools(declared)}  # the last counts
    chat = {
        "messages": [{"role": "system", "content": instructions}] * bool(instructions) + history,
        "tools": [tool for tool, _ in tools.values()] if declared else None,
        "tool_choice": _tool_choice(body),
        "max_completion_tokens": body.given.get("max_output_tokens"),
        "response_format": _format(text.object("format")),
        "verbosity": text.given.get("verbosity"),
        "logprobs": "message.output_text.logprobs" in body.get("include", list, []),
    }
    for name in ("parallel_tool_calls", "top_logprobs", "chat_template_kwargs"):
        chat[name] = body.given.get(name)
    call = translated(body.given, chat, model, _RENAMED)
    echoed = _echoed(body, model.defaults.merged(**call.options).model_dump())

    def keep(response: Json) -> None:
        conversation = list(history)
        if conversation[-1]["role"] == "assistant":  # the reply was a turn of its own
            conversation.append({"role": "assistant"})
        for item in response["output"]:
            _add(conversation, Fields(item))
        store.put(response, conversation)

    callees = {name: callee for name, (_, callee) in tools.items()}
    asked = Asked(echoed, callees, reasoning.has("summary"), keep if echoed["store"] else None)
    return Generation(call, partial(ResponseReply, asked))


def _echoed(body: Fields, options: Json) -> Json:
    """The settings that a response repeats."""
    unset = dict.fromkeys(("instructions", "previous_response_id", "max_output_tokens", "reasoning"))
    defaults: Json = {**unset, "tools": [], "tool_choice": "auto", "truncation": "disabled"}
    return {
        **{name: body.given.get(name, default) for name, default in defaults.items()},
        **{name: options[name] for name in ("temperature", "top_p", "parallel_tool_calls")},
        "text": {"format": {"type": "text"}, **body.object("text").given},
        "metadata": body.object("metadata").given,
        "store": body.get("store", bool, True),
    }


def _items(body: Fields, store: ResponseStore) -> Iterator[Fields]:
    if isinstance(text := body.given.get("input"), str):
        yield Fields({"role": "user", "content": text})
        return
    for item in body.objects("input"):
        if item.kind == "item_reference" or item.given.keys() == {"id"}:
            yield Fields(store.item(item.required("id", str), item.path), item.path)
        else:
            yield item


def _add(messages: list[Json], item: Fields) -> None:
    if item.kind in ("", "message"):
        role = item.one_of("role", ("user", "assistant", "system", "developer"))
        item.required("content", (str, list))
        if role == "assistant":
            join_assistant(messages, "content", _parts(item, "content"))
        else:
            messages.append({"role": role, "content": _parts(item, "content")})
    elif item.kind == "reasoning":
        if parts := _parts(item, "content") or _parts(item, "summary"):
            join_assistant(messages, "reasoning_content", "\n".join(part["text"] for part in parts))
    elif item.kind in ("function_call", "custom_tool_call"):
        custom = item.kind == "custom_tool_call"
        arguments = {"input": item.required("input", str)} if custom else item.get("arguments", str, "")
        call = tool_call(item.required("call_id", str), _full_name(item), arguments)
        join_assistant(messages, "tool_calls", [call])
    elif item.kind in ("function_call_output", "custom_tool_call_output"):
        content = _parts(item, "output", of_tool=True)
        messages.append({"role": "tool", "tool_call_id": item.required("call_id", str), "content": content})
    elif item.kind.endswith(("_call", "_output")) or item.kind.startswith("mcp_"):
        left_out("A hosted tool's item", item.kind)
    elif item.kind != "additional_tools":
        raise bad(item.path, f"is of type {brief(item.kind)}, which is not supported. Leave it out.")


def _parts(item: Fields, name: str, of_tool: bool = False) -> list[Json]:
    def text(part: Fields) -> str:
        if part.kind in _TEXTS or part.kind == "refusal":
            return str(part.required("refusal" if part.kind == "refusal" else "text", str))
        if of_tool:
            return placeholder(part.kind)
        raise bad(part.path, f"is of type {brief(part.kind)}, but only text is supported.")

    return [text_part(text(part)) for part in item.blocks(name)]


def _full_name(item: Fields, namespace: str = "") -> str:
    return ".".join(filter(None, (namespace or item.get("namespace", str, ""), item.required("name", str))))


def _tools(tools: list[Fields], namespace: str = "") -> Iterator[tuple[Json, Json]]:
    """Each tool as a function, with the fields of an item that calls it."""
    for tool in tools:
        kind = tool.required("type", str)
        if kind == "namespace":
            yield from _tools(tool.objects("tools"), tool.required("name", str))
            continue
        if kind not in ("function", "custom"):
            left_out("A hosted tool", kind)
            continue
        function = {name: tool.given.get(name) for name in ("description", "parameters", "strict")}
        callee = {"type": "function_call", "name": tool.required("name", str)}
        if kind == "custom":
            callee["type"], function["parameters"] = "custom_tool_call", _FREE_TEXT
            if grammar := tool.object("format").get("definition", str, ""):
                said = tool.get("description", str, "")
                function["description"] = f"{said}\nThe input follows this grammar:\n{grammar}"
        if namespace:
            callee["namespace"] = namespace
        yield {"type": "function", "function": {"name": _full_name(tool, namespace), **function}}, callee


def _tool_choice(body: Fields) -> object:
    if not isinstance(body.given.get("tool_choice"), dict):
        return body.given.get("tool_choice")
    choice = body.object("tool_choice")
    if choice.one_of("type", ("function", "custom", "allowed_tools")) != "allowed_tools":
        return {"function": {"name": _full_name(choice)}}
    ours = [tool for tool in choice.objects("tools") if tool.kind in ("function", "custom")]
    mode, tools = choice.given.get("mode", "auto"), [{"function": {"name": _full_name(t)}} for t in ours]
    if not tools and mode == "auto":
        return "none"
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def _format(form: Fields) -> Json | None:
    if not form.given:
        return None
    kind = form.one_of("type", ("text", "json_object", "json_schema"))
    return {"type": kind, "schema": form.required("schema", dict) if kind == "json_schema" else None}
