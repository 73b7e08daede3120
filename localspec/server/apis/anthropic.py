"""Anthropic's Messages API: its requests, as chat completion requests."""

from localspec.aio import AsyncRunner
from localspec.config.validation import brief
from localspec.server.api_errors import NO_THREADS, bad, notice
from localspec.server.apis.anthropic_reply import MessageReply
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
from localspec.server.body import Json
from localspec.server.call import Call
from localspec.server.objects import Fields
from localspec.server.pool import Served

_FIELDS = (
    *("messages", "system", "tools", "tool_choice", "stop_sequences", "chat_template_kwargs"),
    *("output_config", "output_format", "context_management", "thread"),
    # These choose among the ways in which Anthropic hosts and bills a request.
    *("cache_control", "inference_geo", "speed", "billing_policy", "diagnostics", "fallbacks"),
    *("server_timeout_minutes", "anthropic_version", "anthropic_beta"),
)
_RENAMED = {"stop": "stop_sequences", "json_schema": "output_config.format.schema"}
_RENAMED["reasoning_effort"] = "output_config.effort"
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Claude Code's first system block. It differs between requests, so no prompt's cache would be reused.
_BILLING = "x-anthropic-billing-header:"


def read_message(given: Json, model: Served) -> Job:
    if given.get("max_tokens") is None:
        raise bad("max_tokens", "is required.", "missing_required_parameter")
    return Generation(_call(given, model), MessageReply)


def read_count(given: Json, model: Served) -> Job:
    [(prompt, options)] = _call(given, model).choices()
    merged = model.defaults.merged(**options)

    async def count(runner: AsyncRunner) -> Json:
        return {"input_tokens": await runner.with_session(lambda session: session.count(prompt, merged))}

    return count


def _call(given: Json, model: Served) -> Call:
    body = Fields(known_fields(given, _FIELDS))
    if body.has("thread"):  # on this code, Anthropic's client goes on without one
        raise bad("thread", "is not supported. Send the whole conversation.", NO_THREADS)
    messages = _conversation(body)
    output, thinks = (
        body.object("output_config"),
        body.object("thinking").kind not in ("disabled", "between_tools"),
    )
    form = output.object("format") if output.has("format") else body.object("output_format")
    if body.has("context_management"):
        notice("context_management is not applied: the model gets the whole conversation.")
    chat = {
        "messages": messages,
        "continue_final_message": messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
        "chat_template_kwargs": body.given.get("chat_template_kwargs"),
        "stop": body.given.get("stop_sequences"),
        "reasoning_effort": output.given.get("effort") if thinks else None,
        "json_schema": form.required("schema", dict) if form.given else None,
        **_tools(body),
    }
    return translated(body.given, chat, model, _RENAMED)


def _conversation(body: Fields) -> list[Json]:
    system = [part for part in _parts(body, "system") if not part["text"].startswith(_BILLING)]
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for turn in body.objects("messages"):
        role = turn.one_of("role", ("user", "assistant", "system"))
        turn.required("content", (str, list))
        for block in turn.blocks("content") or [Fields(text_part(""))]:
            if block.kind in _TOOL_CHANGES:
                continue
            if role == "assistant":
                _add_to_assistant(messages, block)
            elif block.kind == "tool_result":
                messages.append(_result(block))
            elif messages and messages[-1]["role"] == role:
                messages[-1]["content"].append(_part(block))
            else:
                messages.append({"role": role, "content": [_part(block)]})
    if len(messages) == bool(system):
        raise bad("messages", "needs at least one message.", "missing_required_parameter")
    return messages


def _add_to_assistant(messages: list[Json], block: Fields) -> None:
    if block.kind == "tool_use":
        call = tool_call(block.required("id", str), block.required("name", str), block.get("input", dict, {}))
        join_assistant(messages, "tool_calls", [call])
    elif block.kind == "thinking":
        join_assistant(messages, "reasoning_content", block.required("thinking", str))
    elif block.kind == "redacted_thinking" or block.kind.endswith(("_tool_use", "_tool_result")):
        left_out("A block", block.kind)
        join_assistant(messages, "content", [])
    else:
        join_assistant(messages, "content", [_part(block)])


def _result(block: Fields) -> Json:
    parts = _parts(block, "content", of_tool=True)
    failed = [text_part("The tool failed:")] if block.get("is_error", bool, False) else []
    return {"role": "tool", "tool_call_id": block.required("tool_use_id", str), "content": failed + parts}


def _parts(parent: Fields, name: str, of_tool: bool = False) -> list[Json]:
    return [_part(block, of_tool) for block in parent.blocks(name)]


def _part(block: Fields, of_tool: bool = False) -> Json:
    if block.kind == "text":
        return text_part(block.required("text", str))
    if block.kind == "tool_reference":
        return text_part(block.required("tool_name", str))
    if block.kind in ("document", "search_result"):
        holder = block.object("source") if block.kind == "document" else block
        plain = holder.kind == "text"
        if plain or holder.has("content"):
            texts = [block.get(name, str, "") for name in ("title", "context")]
            texts += [part["text"] for part in _parts(holder, "data" if plain else "content", of_tool)]
            return text_part("\n".join(filter(None, texts)))
    if of_tool:
        return text_part(placeholder(block.kind))
    raise bad(block.path, f"is of type {brief(block.kind)}, but only text is supported.")


def _offered(body: Fields) -> list[Fields]:
    """The tools, after the changes that the conversation makes. Deferred ones are offered from the start."""
    defined: dict[str, Fields] = {}
    removed: set[str] = set()
    for block in (block for turn in body.objects("messages") for block in turn.blocks("content")):
        if block.kind in _TOOL_CHANGES:
            tool = block.object("tool")
            if tool.kind == "tool_definition":
                tool = tool.object("definition")
                defined[_name(tool)] = tool
            (removed.add if block.kind == "tool_removal" else removed.discard)(_name(tool))
    tools = [*(tool for tool in body.objects("tools") if _name(tool) not in defined), *defined.values()]
    return [tool for tool in tools if _name(tool) not in removed]


def _name(tool: Fields) -> str:
    return str(tool.get("name", str, ""))


def _tools(body: Fields) -> Json:
    tools = []
    for tool in _offered(body):
        if tool.kind not in ("", "custom"):  # Anthropic keeps the schemas of its own tools
            left_out("A hosted tool", tool.kind)
            continue
        function = {"name": tool.required("name", str), "description": tool.get("description", str, None)}
        function |= {
            "parameters": tool.get("input_schema", dict, None),
            "strict": tool.get("strict", bool, None),
        }
        tools.append({"type": "function", "function": function})
    fields: Json = {"tools": tools if tools or body.has("tools") else None}
    if (choice := body.object("tool_choice")).given:
        kind = choice.one_of("type", (*_CHOICES, "tool"))
        fields["tool_choice"] = _CHOICES.get(kind) or {"function": {"name": choice.required("name", str)}}
        fields["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use", bool, False)
    return fields
