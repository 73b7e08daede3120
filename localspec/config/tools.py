"""The `tools` and `tool_choice` options, in OpenAI's shapes."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

from localspec.config.validation import SettingError, brief, did_you_mean

Function = dict[str, Any]  # name, and perhaps description, parameters and strict (only if true)

MAX_TOOLS = 128
MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 64

_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_TOOL = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
_CHOICES = '"none", "auto", "required" or {"type": "function", "function": {"name": ...}}'


def too_deep(value: object, levels: int = MAX_DEPTH) -> bool:
    """Whether JSON-like data nests more than `levels` deep."""
    if not isinstance(value, Mapping | list | tuple):
        return False
    items = value.values() if isinstance(value, Mapping) else value
    return levels == 0 or any(too_deep(item, levels - 1) for item in items)


def json_data(value: object) -> Any:
    """A copy of an option's value, which must be JSON data within the limits."""
    if too_deep(value):
        raise ValueError(f"is nested more than {MAX_DEPTH} levels deep.")
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain).encode()
    except (TypeError, ValueError) as error:
        raise ValueError(f"must hold only JSON data: {error}.") from None
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"has {len(text)} bytes of JSON; the limit is {MAX_CHARACTERS}.")
    return json.loads(text)


def _tools(value: object) -> tuple[dict[str, Any], ...]:
    if value is None:
        return ()
    if not isinstance(value, list | tuple):
        raise ValueError(f"must be a list of {_TOOL}, not {brief(value)}.")
    if len(value) > MAX_TOOLS:
        raise ValueError(f"has {len(value)} entries; the limit is {MAX_TOOLS}.")
    functions: dict[str, Function] = {}
    for number, tool in enumerate(json_data(value)):
        function = _function(tool, f"entry {number}")
        if functions.setdefault(function["name"], function) is not function:
            raise ValueError(f"has two functions named {function['name']}.")
    return tuple({"type": "function", "function": function} for function in functions.values())


def _plain(value: object) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{brief(value)} is not")


def _function(tool: object, where: str) -> Function:
    name = _name(tool)
    if not isinstance(tool, dict) or name is None:
        raise ValueError(f"{where} must be of the form {_TOOL}, not {brief(tool)}.")
    if not _NAME.fullmatch(name):
        raise ValueError(f"{where} is named {brief(name)}. Use 1 to 128 of A-Z, a-z, 0-9, _, . and -.")
    function = {key: item for key, item in tool["function"].items() if item is not None}
    if not isinstance(function.get("strict", False), bool):
        raise ValueError(f"{where} ({name}) needs a strict that is true or false.")
    if function.get("strict") is False:
        del function["strict"]
    if not isinstance(function.get("description", ""), str):
        raise ValueError(f"{where} ({name}) needs a description that is text.")
    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict) or parameters.get("type", "object") not in ("object", ["object"]):
        raise ValueError(f'{where} ({name}) needs parameters that are a JSON schema of type "object".')
    return function


def shown(tools: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The tools as the model sees them: `strict` only decides what is refused."""
    return [
        {**tool, "function": {key: item for key, item in tool["function"].items() if key != "strict"}}
        for tool in tools
    ]


def _name(tool: object) -> str | None:
    if isinstance(tool, Mapping) and tool.get("type", "function") == "function":
        function = tool.get("function")
        if isinstance(function, Mapping) and isinstance(name := function.get("name"), str):
            return name
    return None


def _read_choice(choice: object) -> tuple[str, list[str] | None]:
    """The mode, and the names it is limited to. A named function has the mode "function"."""
    if isinstance(choice, str) and choice in ("none", "auto", "required"):
        return choice, None
    if (name := _name(choice)) is not None:
        return "function", [name]
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = choice.get("allowed_tools")
        mode, tools = (allowed.get("mode"), allowed.get("tools")) if isinstance(allowed, Mapping) else ("", 0)
        if mode in ("auto", "required") and isinstance(tools, list | tuple) and tools:
            names = [name for tool in tools if (name := _name(tool)) is not None]
            if len(names) == len(tools):
                return mode, names
        raise ValueError('needs allowed_tools with a mode of "auto" or "required" and a list of tools.')
    raise ValueError(f"must be {_CHOICES}, not {brief(choice)}.")


def _choice(value: object) -> object:
    if value is not None:
        _read_choice(value)
    return dict(value) if isinstance(value, Mapping) else value


Tools = Annotated[tuple[dict[str, Any], ...], BeforeValidator(_tools)]
ToolChoice = Annotated[str | dict[str, Any] | None, BeforeValidator(_choice)]  # None: "auto"


def callable_functions(tools: Sequence[dict[str, Any]], choice: object) -> tuple[str, list[Function]]:
    """The mode ("none", "auto", "required" or "function") and the functions that the model may call."""
    mode, names = _read_choice(choice or "auto")
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    if not functions and mode in ("required", "function"):
        raise SettingError("tool_choice", "asks for a call, but no tools are given.")
    for name in names or ():
        if name not in functions:
            hint = did_you_mean(name[:128], functions)
            raise SettingError("tool_choice", f"names {brief(name)}, which is not among the tools.{hint}")
    if mode == "none" or not functions:
        return "none", []
    return mode, [function for name, function in functions.items() if names is None or name in names]
