"""Brings a conversation from OpenAI's shapes into those that chat templates take."""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from localspec.config.tools import too_deep
from localspec.encoding import well_formed
from localspec.errors import PromptError
from localspec.text.dialect import ToolUse
from localspec.text.messages import Message, map_strings
from localspec.text.reasoning import Block

_ROLES = {"developer": "system", "function": "tool"}
_REASONING = ("reasoning_content", "reasoning", "thinking")  # templates and clients use all three
_INSTRUCTIONS = """You can call these functions:
<tools>{tools}</tools>

To call one or more of them, reply in exactly this form:
<tool_call>[{{"name": "function_name", "arguments": {{"parameter": "value"}}}}]</tool_call>
Results come back between <tool_response> tags. If no function is needed, answer in plain text."""


def for_templates(messages: list[Message], block: Block | None) -> list[Message]:
    """`messages` must be normalised. Arguments become mappings, and each result gets its call's id and name.

    The system messages at the start become one.
    """
    done: list[Message] = []
    names: dict[str, str] = {}
    unanswered: deque[str] = deque()
    for number, given in enumerate(messages, 1):
        message = {key: value for key, value in given.items() if value is not None}
        message["role"] = _ROLES.get(given["role"], given["role"])
        legacy = message.pop("function_call", None)
        if calls := message.pop("tool_calls", None) or (legacy and [legacy]):
            if message["role"] != "assistant" or not isinstance(calls, list):
                raise PromptError(f"Message {number} can have 'tool_calls' only as an assistant's list.")
            message["tool_calls"] = [_call(call, number, index) for index, call in enumerate(calls)]
            names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
            unanswered = deque(call["id"] for call in message["tool_calls"])
        if message["role"] == "tool":
            in_turn = unanswered.popleft() if unanswered else ""
            message["tool_call_id"] = str(message.get("tool_call_id") or in_turn)
            if name := names.get(message["tool_call_id"]):
                message.setdefault("name", name)
        if message["role"] == "assistant":
            _set_reasoning(message, block, f"Message {number}")
        done.append(message)
    first = next((at for at, message in enumerate(done) if message["role"] != "system"), len(done))
    if first > 1:
        done[:first] = [{**done[0], "content": "\n\n".join(each["content"] for each in done[:first])}]
    return done


def _call(call: object, number: int, index: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if (
        not isinstance(call, dict)
        or not isinstance(function, dict)
        or not isinstance(function.get("name"), str)
    ):
        raise PromptError(f"Message {number} has a tool call without a function's 'name'.")
    made = {"name": function["name"], "arguments": _arguments(function.get("arguments") or {}, number)}
    return {"id": str(call.get("id") or f"call_{number}_{index}"), "type": "function", "function": made}


def _arguments(given: object, number: int) -> dict[str, Any]:
    """Text that is no JSON object, as when a call was cut short, is kept so that the model sees its fault."""
    if not isinstance(given, str):
        if too_deep(given):
            raise PromptError(f"Message {number} has a tool call whose arguments are nested too deeply.")
        return given if isinstance(given, dict) else {"invalid_json": given}
    try:
        arguments = json.loads(given.strip() or "{}")
        if isinstance(arguments, dict) and not too_deep(arguments):
            return dict(map_strings(arguments, well_formed))
    except (ValueError, RecursionError):
        pass
    return {"invalid_json": given}


def _set_reasoning(message: Message, block: Block | None, where: str) -> None:
    """Templates cannot see the markers of a block in the content, so the block is taken out of it."""
    reasoning = next(filter(None, [message.pop(name, None) for name in _REASONING]), None)
    if reasoning and not isinstance(reasoning, str):
        raise PromptError(f"{where} has reasoning that is not a string.")
    if block and not reasoning and message["content"].startswith(block.opener):
        inside, closed, rest = message["content"].partition(block.closer)
        if closed:
            reasoning = inside.removeprefix(block.opener).removeprefix(block.label).strip()
            message["content"] = rest.lstrip("\n")
    if reasoning:
        message |= dict.fromkeys(_REASONING, reasoning)


def in_plain_text(messages: list[Message], tools: Sequence[Mapping[str, Any]], use: ToolUse) -> list[Message]:
    """The conversation, with the tools, calls and results that the template leaves out written as text."""
    done = []
    for message in messages:
        if message["role"] == "tool" and not use.results:
            message = result_as_text(message)
        elif "tool_calls" in message and not use.calls:
            message = dict(message)
            written = use.format.write([call["function"] for call in message.pop("tool_calls")])
            message["content"] = f"{message['content']}\n{written}".lstrip("\n")
        done.append(message)
    if tools and not use.tools:
        described = _INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False))
        if done[0]["role"] == "system":
            described = f"{done.pop(0)['content']}\n\n{described}"
        done.insert(0, {"role": "system", "content": described})
    return joined(done, only_added=True)


def result_as_text(message: Message) -> Message:
    return as_user(f"<tool_response>{message['content']}</tool_response>")


def as_user(content: str) -> Message:
    """A user's turn that we add. It shares a turn with the user's message after it."""
    return _Added(role="user", content=content)


class _Added(dict[str, Any]):
    pass


def joined(messages: list[Message], *, only_added: bool = False) -> list[Message]:
    """Neighbours of one role, without calls, as one message."""
    groups: list[list[Message]] = []
    for message in messages:
        last = groups[-1][-1] if groups else {}
        alike = last.get("role") == message["role"] != "tool" and "tool_calls" not in {**last, **message}
        if alike and (isinstance(last, _Added) or not only_added):
            groups[-1].append(message)
        else:
            groups.append([message])
    return [
        {**group[-1], "content": "\n".join(each["content"] for each in group if each["content"])}
        for group in groups
    ]
