"""Rearranges a conversation until its chat template takes it and leaves out no message.

Templates differ too much to be sorted into kinds. So each conversation is tried as an outline, with a label
in place of every text, and gets only the repairs without which the template fails or drops a label.
"""

import re
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import count

import xxhash

from localspec.errors import PromptError
from localspec.text.abridge import abridged
from localspec.text.history import as_user, joined, result_as_text
from localspec.text.messages import Message

Repair = Callable[[list[Message]], list[Message]]

_LABEL = re.compile(r"label(\d+)end")
_FILLER = "..."  # some templates refuse an empty turn


def fitted(
    messages: list[Message], render: Callable[[list[Message]], str], tool: str
) -> tuple[list[Message], bool]:
    """The conversation in a form that the template takes, and whether all of it reaches the model.

    `tool` is the name of a tool that `render` must show too, or empty.
    """

    def lost(tried: list[Message]) -> int:
        try:
            text = render(tried)
        except PromptError:
            return labels + 2
        return labels - len(set(_LABEL.findall(text))) + (tool not in text)

    outline, labels = _outline(abridged(messages))
    if len(outline) < len(messages) and not lost(outline):
        return messages, True
    outline, labels = _outline(messages)
    best: list[Repair] = []
    applied: list[Repair] = []
    least, current = lost(outline), outline
    for repair in _REPAIRS:
        if least and (changed := repair(current)) != current:
            applied, current = [*applied, repair], changed
            if (loss := lost(current)) < least:
                best, least = applied, loss
    for repair in best[:-1]:  # one fault can hide another, so some were applied that are not needed
        others = [each for each in best if each is not repair]
        if lost(_apply(others, outline)) <= least:
            best = others
    return _apply(best, messages), not least


def _apply(repairs: Sequence[Repair], messages: list[Message]) -> list[Message]:
    return reduce(lambda done, repair: repair(done), repairs, messages)


def _outline(messages: list[Message]) -> tuple[list[Message], int]:
    """The messages with labels for their texts and arguments, and the number of labels."""
    numbers = count()
    outline = []
    for message in messages:
        short = {**message, "content": message["content"].strip() and f"label{next(numbers)}end"}
        if "tool_calls" in message:
            short["tool_calls"] = [
                {**call, "function": {**call["function"], "arguments": {"a": f"label{next(numbers)}end"}}}
                for call in message["tool_calls"]
            ]
        outline.append(short)
    return outline, next(numbers)


def _later_roles_as_user(messages: list[Message]) -> list[Message]:
    """A later system message stays in its place, where it was meant, and so the cached prefix is kept."""
    done = [
        message
        if message["role"] in ("user", "assistant", "tool") or (at, message["role"]) == (0, "system")
        else as_user(message["content"])
        for at, message in enumerate(messages)
    ]
    return joined(done, only_added=True)


def _short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates insist on nine letters or digits."""

    def short(identity: str) -> str:
        fits = len(identity) == 9 and identity.isalnum()
        return identity if fits else xxhash.xxh3_64_hexdigest(identity.encode())[:9]

    done = [dict(message) for message in messages]
    for message in done:
        if message["role"] == "tool":
            message["tool_call_id"] = short(message["tool_call_id"])
        if "tool_calls" in message:
            message["tool_calls"] = [{**call, "id": short(call["id"])} for call in message["tool_calls"]]
    return done


def _with_reasoning(messages: list[Message]) -> list[Message]:
    return [{"reasoning_content": "", **each} if each["role"] == "assistant" else each for each in messages]


def _stray_results_as_user(messages: list[Message]) -> list[Message]:
    """A client that shortens a history may keep a result and drop its call."""
    done: list[Message] = []
    waiting: set[str] = set()
    for message in messages:
        if message["role"] != "tool":
            waiting = {call["id"] for call in message.get("tool_calls", ())}
        elif message["tool_call_id"] not in waiting:
            message, waiting = result_as_text(message), set()
        done.append(message)
    return joined(done, only_added=True)


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Each call in a message of its own, followed by its result."""
    done: list[Message] = []
    waiting: dict[str, list[Message]] = {}  # by id
    text: Message = {}  # what was said beside the calls goes with the first

    def add(turns: list[Message]) -> None:
        for turn in turns:
            done.append({**text, **turn} if text else {"role": "assistant", "content": "", **turn})
            text.clear()

    for message in messages:
        if message["role"] == "tool":
            turns = waiting.get(message["tool_call_id"])
            add([turns.pop(0)] if turns else [])
        else:
            add([turn for turns in waiting.values() for turn in turns])
            waiting, text = {}, dict(message)
            for call in message.get("tool_calls", ()):
                waiting.setdefault(call["id"], []).append({"tool_calls": [call]})
        if "tool_calls" not in message:
            done.append(message)
    add([turn for turns in waiting.values() for turn in turns])
    return done


def _text_apart_from_calls(messages: list[Message]) -> list[Message]:
    done = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            done.append({"role": "assistant", "content": message["content"]})
            message = {**message, "content": ""}
        done.append(message)
    return done


def _with_a_question(messages: list[Message]) -> list[Message]:
    """The user speaks first, and no assistant's message is empty."""
    done = [m for m in messages if m["role"] != "assistant" or m["content"].strip() or "tool_calls" in m]
    at = int(bool(done) and done[0]["role"] == "system")
    if at == len(done) or done[at]["role"] != "user":
        done.insert(at, {"role": "user", "content": _FILLER})
    return done


def _system_as_user(messages: list[Message]) -> list[Message]:
    done = [as_user(message["content"]) if message["role"] == "system" else message for message in messages]
    return joined(done, only_added=True)


def _alternating(messages: list[Message]) -> list[Message]:
    """The user and the assistant take turns. Calls and results do not count as turns."""
    done: list[Message] = []
    last = "assistant"
    for message in joined(messages):
        if message["role"] in ("user", "assistant") and "tool_calls" not in message:
            if message["role"] == last:
                done.append({"role": "assistant" if last == "user" else "user", "content": _FILLER})
            last = message["role"]
        done.append(message)
    return done


def _ending_with_a_question(messages: list[Message]) -> list[Message]:
    return (
        [*messages, {"role": "user", "content": _FILLER}] if messages[-1]["role"] == "assistant" else messages
    )


# From the least to the most intrusive.
_REPAIRS: list[Repair] = [
    _later_roles_as_user,
    _short_ids,
    _with_reasoning,
    _stray_results_as_user,
    _one_call_each,
    _with_a_question,
    _text_apart_from_calls,
    _alternating,
    _ending_with_a_question,
    _system_as_user,
]
