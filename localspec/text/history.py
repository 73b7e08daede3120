"""Brings a conversation from OpenAI's shapes into those that chat templates take."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from localspec.config.tools import MAX_DEPTH, too_deep
from localspec.errors import PromptError
from localspec.text.dialect import Thinking
from localspec.text.messages import Message

_ROLES = {"developer": "system", "function": "tool"}
_INSTRUCTIONS = """You can call these functions:
<tools>{tools}</tools>

To call one or more of them, reply in exactly this form:
<tool_call>[{{"name": "function_name", "arguments": {{"parameter": "value"}}}}]</tool_call>
Results come back between <tool_response> tags. If no function is needed, answer in plain text."""


def for_templates(messages: list[Message], thinking: Thinking | None) -> list[Message]:
    """`messages` must be normalised. Arguments become mappings, and each result gets its function's name."""
    done: list[Message] = []
    names: dict[str, str] = {}
    for number, given in enumerate(messages, 1):
        message = {key: value for key, value in given.items() if value is not None and key != "tool_calls"}
        message["role"] = _ROLES.get(given["role"], given["role"])
        if calls := given.get("tool_calls"):
            if message["role"] != "assistant" or not isinstance(calls, list):
                raise PromptError(f"Message {number} can have 'tool_calls' only as an assistant's list.")
            message["tool_calls"] = [_call(call, f"Message {number}") for call in calls]
            names |= {str(call.get("id")): call["function"]["name"] for call in message["tool_calls"]}
        if message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
            message.setdefault("name", name)
        if message["role"] == "assistant":
            _set_reasoning(message, thinking, f"Message {number}")
        if given["role"] == "developer" and done and done[-1]["role"] == "system":
            done[-1]["content"] += "\n\n" + message["content"]
        else:
            done.append(message)
    return done


def _call(call: object, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if (
        not isinstance(call, dict)
        or not isinstance(function, dict)
        or not isinstance(function.get("name"), str)
    ):
        raise PromptError(f"{where} has a tool call without a function's 'name'.")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict) or too_deep(arguments):
        raise PromptError(
            f"{where} has a tool call whose arguments are not a JSON object of at most {MAX_DEPTH} levels. "
            "Leave out a call that was cut short."
        )
    identity = {"id": call["id"]} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _set_reasoning(message: Message, thinking: Thinking | None, where: str) -> None:
    """Templates look for reasoning under two names, and cannot see the markers of a block in the content."""
    reasoning = message.pop("reasoning_content", None) or message.pop("reasoning", None)
    if reasoning and not isinstance(reasoning, str):
        raise PromptError(f"{where} has reasoning that is not a string.")
    if thinking and not reasoning and message["content"].startswith(thinking.opener.text):
        block, closed, rest = message["content"].partition(thinking.closer.text)
        if closed:
            reasoning = block.removeprefix(thinking.opener.text).removeprefix(thinking.label).strip()
            message["content"] = rest.lstrip("\n")
    if reasoning:
        message["reasoning"] = message["reasoning_content"] = reasoning


def in_plain_text(messages: list[Message], tools: Sequence[Mapping[str, Any]], system: bool) -> list[Message]:
    """For templates that know no tools. Without a `system` role, the user's first turn describes them."""
    done: list[Message] = []
    joins = False
    if tools:
        described = _INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False))
        if messages[0]["role"] == "system":
            described, messages = f"{messages[0]['content']}\n\n{described}", messages[1:]
        done, joins = [{"role": "system" if system else "user", "content": described}], True
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            role, content = "user", f"<tool_response>{content}</tool_response>"
        elif calls := [call["function"] for call in message.get("tool_calls", ())]:
            content = f"{content}\n<tool_call>{json.dumps(calls, ensure_ascii=False)}</tool_call>".lstrip(
                "\n"
            )
        if joins and done[-1]["role"] == role:  # many templates insist that roles alternate
            done[-1]["content"] += "\n" + content
        else:
            done.append({"role": role, "content": content})
        joins = message["role"] == "tool"
    return done
