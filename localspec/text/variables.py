"""From a request's options to the variables that its chat template reads."""

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from localspec.config.options import RequestOptions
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
# Templates' names for what the options say, the usual one first.
_SWITCHES: dict[str, tuple[object, object]] = {  # with the values for off and on
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "thinking_mode": ("disabled", "enabled"),
    "disable_reasoning": (True, False),
    "reasoning": (False, True),
}
_LEVELS = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_BUDGETS = ("thinking_budget", "reasoning_budget")
# For a template without levels: the most tokens of thought, and their greatest share of max_tokens.
_EFFORT_BUDGETS = {
    "minimal": (256, 0.1),
    "low": (1024, 0.2),
    "medium": (4096, 0.5),
    "high": (16384, 0.8),
    "xhigh": (32768, 0.9),
    "max": (65536, 0.95),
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


def _asked_of_the_reply(options: RequestOptions) -> dict[str, Any]:
    """What some templates tell the model of the form that its reply must have."""
    asked: dict[str, Any] = {}
    if options.tools and options.tool_choice == "required":
        asked["tool_choice"] = "required"
    if options.json_schema is not None:
        asked["response_format"] = {
            "type": "json_schema",
            "json_schema": {"schema": json.loads(options.json_schema)},
        }
    elif options.json_object:
        asked["response_format"] = {"type": "json_object"}
    return asked


class OptionVariables:
    """One template's use of the options. An option that it has no use for is logged, once."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._noticed: set[str] = set()
        self._efforts: dict[str, dict[str, str]] = {}

    def of(self, options: RequestOptions, can_think: bool) -> dict[str, Any]:
        given = {"verbosity": options.verbosity} if options.verbosity else {}
        given |= options.chat_template_kwargs or {}
        reads, thinks, budget = self._template.reads, options.thinks, self.budget(options)
        variables = {name: value for name, value in _asked_of_the_reply(options).items() if reads(name)}
        if thinks is not None:
            switch = next(filter(reads, _SWITCHES), "enable_thinking")
            variables[switch] = _SWITCHES[switch][thinks]
        if (thinks or budget) and not can_think:
            self._notice(
                "Reasoning is asked for, but the chat template has no reasoning block of a known kind."
            )
        if wanted := options.reasoning_effort or (thinks is False and "none"):
            variables |= self._effort(wanted)
        if budget is not None or thinks is False:
            variables |= dict.fromkeys(filter(reads, _BUDGETS), 0 if thinks is False else budget)
        for name, value in given.items():
            if name == "enable_thinking":
                continue
            if reads(name):
                variables[name] = value
            else:
                self._notice(f"The chat template has no variable {name[:60]!r}, so that has no effect.")
        return variables

    def budget(self, options: RequestOptions) -> int | None:
        """The most tokens of thought: as given, or for an effort that the template has no use for."""
        effort = options.reasoning_effort
        if options.reasoning_budget is not None or effort not in _EFFORT_BUDGETS or self._effort(effort):
            return options.reasoning_budget
        most, share = _EFFORT_BUDGETS[effort]
        return min(most, int(share * options.max_tokens)) if options.max_tokens else most

    def _effort(self, wanted: str) -> dict[str, str]:
        """The variable for the nearest level that the template takes, if it takes one."""
        if wanted not in self._efforts:
            names = filter(self._template.reads, _LEVELS)
            tries = ({name: level} for name in names for level in _NEAREST_EFFORTS[wanted])
            self._efforts[wanted] = next(filter(self._takes, tries), {})
        return self._efforts[wanted]

    def _takes(self, variable: dict[str, str]) -> bool:
        """Whether the template accepts the level, and writes something else for some other one."""
        [(name, effort)] = variable.items()
        own, *others = (self._trial({name: level}) for level in (effort, *_COMMON_EFFORTS))
        known = effort in _COMMON_EFFORTS or self._template.quotes(effort)  # some print whatever they get
        return bool(own and known and any(other != own for other in others))

    def _trial(self, variables: dict[str, str]) -> str:
        given = {"messages": [{"role": "user", "content": "Hi"}], "enable_thinking": True, "thinking": True}
        try:
            return self._template.text(given | variables)
        except PromptError:
            return ""

    def _notice(self, text: str) -> None:
        if text not in self._noticed and len(self._noticed) < _MOST_NOTICES:
            self._noticed.add(text)
            logging.getLogger("localspec").warning("%s", text)
