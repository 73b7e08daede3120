"""From a request's options to the variables that its chat template reads."""

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from localspec.config.request import RequestOptions
from localspec.errors import PromptError
from localspec.text.template import ChatTemplate

_BLANK_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}
TRIAL_TOOL = {"type": "function", "function": {"name": "trial_tool", **_BLANK_FUNCTION}}

_COMMON_EFFORTS = ("low", "medium", "high")
_NEAREST_EFFORTS = {
    "none": ("none", "no_think", "minimal", "low"),
    "minimal": ("minimal", "low"),
    "low": ("low", "medium"),
    "medium": ("medium", "high"),
    "high": ("high",),
    "xhigh": ("xhigh", "max", "high"),
    "max": ("max", "xhigh", "high"),
}
_MOST_NOTICES = 64  # the names come from clients


def tool_variables(template: ChatTemplate, tools: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """`tools` under each name that the template knows them by."""
    # Templates take it for granted that a function has a description and parameters.
    filled = [{**tool, "function": _filled(tool["function"])} for tool in tools]
    variables: dict[str, Any] = {"tools": filled} if tools else {}
    if template.reads("xml_tools") and not template.reads("tools"):  # SmolLM3's first template
        variables["xml_tools"] = filled
    if template.reads("functions") and not template.reads("tools"):  # FireFunction
        variables["functions"] = json.dumps(filled, ensure_ascii=False)
    return variables


def _filled(function: Mapping[str, Any]) -> dict[str, Any]:
    return {**function, **{key: value for key, value in _BLANK_FUNCTION.items() if not function.get(key)}}


class OptionVariables:
    """One template's use of the options. An option that it has no use for is logged, once."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._noticed: set[str] = set()
        self._efforts: dict[str, str | None] = {}

    def of(self, options: RequestOptions, can_think: bool) -> dict[str, Any]:
        given = {"verbosity": options.verbosity} if options.verbosity else {}
        given |= options.chat_template_kwargs or {}
        variables: dict[str, Any] = {}
        reads = self._template.reads
        if (thinks := options.thinks) is not None:
            switch = "thinking" if reads("thinking") and not reads("enable_thinking") else "enable_thinking"
            variables[switch] = thinks
            if thinks and not can_think:
                self._notice(
                    "Reasoning is asked for, but the chat template has no reasoning block of a known kind."
                )
        if wanted := options.reasoning_effort or (thinks is False and "none"):
            if effort := self._effort(wanted):
                variables["reasoning_effort"] = effort
            elif wanted != "none":
                self._notice(
                    "The chat template has no levels of reasoning_effort, so it only turns reasoning on."
                )
        for name, value in given.items():
            if name == "enable_thinking":
                continue
            if reads(name):
                variables[name] = value
            else:
                self._notice(f"The chat template has no variable {name[:60]!r}, so that has no effect.")
        return variables

    def _effort(self, wanted: str) -> str | None:
        """The nearest level that the template takes."""
        if wanted not in self._efforts:
            levels = _NEAREST_EFFORTS[wanted] if self._template.reads("reasoning_effort") else ()
            self._efforts[wanted] = next(filter(self._takes, levels), None)
        return self._efforts[wanted]

    def _takes(self, effort: str) -> bool:
        try:
            self._template.text({"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": effort})
        except PromptError:
            return False
        return effort in _COMMON_EFFORTS or self._template.quotes(effort)  # some print whatever they get

    def _notice(self, text: str) -> None:
        if text not in self._noticed and len(self._noticed) < _MOST_NOTICES:
            self._noticed.add(text)
            logging.getLogger("localspec").warning("%s", text)
