"""The ways in which clients ask for reasoning, bound it, and say where it should go."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from localspec.server.objects import Fields

Shown = Literal["apart", "inline", "both", "hidden"]

_BUDGETS = (
    "reasoning_budget",
    "reasoning_budget_tokens",
    "thinking_budget",
    "thinking_budget_tokens",
    "thinking_token_budget",
)
FIELDS = ("think", "thinking", "reasoning", "reasoning_format", "include_reasoning", *_BUDGETS)
_TYPES = {"enabled": True, "adaptive": True, "auto": True, "disabled": False, "between_tools": False}
_FORMATS: dict[str, Shown] = {  # llama-server's and Groq's
    **dict.fromkeys(("auto", "deepseek", "parsed"), "apart"),
    **dict.fromkeys(("none", "raw"), "inline"),
    "deepseek-legacy": "both",
    "hidden": "hidden",
}


def settings(body: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Each field, the option that it sets, and its value. Of two switches the first counts."""
    found = list(_asked(Fields(dict(body))))
    in_variables = (
        isinstance(kwargs := body.get("chat_template_kwargs"), dict) and "enable_thinking" in kwargs
    )
    taken = {*body.keys() & {"enable_thinking", "reasoning_effort"}, *["enable_thinking"] * in_variables}
    for name, option, value in found:
        if option not in taken:
            taken.add(option)
            yield name, option, value


def _asked(body: Fields) -> Iterator[tuple[str, str, Any]]:
    yield from ((name, "reasoning_budget", body.given[name]) for name in filter(body.has, _BUDGETS))
    if body.given.get("reasoning_effort") == "none":  # as the switch, it also replaces a tier's default
        yield "reasoning_effort", "enable_thinking", False
    for name in filter(body.has, ("think", "thinking", "reasoning")):  # Ollama's, Anthropic's, OpenRouter's
        value = body.get(name, (bool, str, dict), None)
        if not isinstance(value, dict):
            yield name, "enable_thinking" if isinstance(value, bool) else "reasoning_effort", value
            continue
        inner = body.object(name)
        if inner.has("type"):
            yield f"{name}.type", "enable_thinking", _TYPES[inner.one_of("type", tuple(_TYPES))]
        if inner.has("enabled"):
            yield f"{name}.enabled", "enable_thinking", inner.given["enabled"]
        if inner.has("effort"):
            yield f"{name}.effort", "reasoning_effort", inner.given["effort"]
            if inner.given["effort"] == "none":
                yield f"{name}.effort", "enable_thinking", False
        for key in filter(inner.has, ("budget_tokens", "max_tokens")):
            yield f"{name}.{key}", "reasoning_budget", inner.given[key]


def shown(body: Mapping[str, Any]) -> Shown:
    fields = Fields(dict(body))
    inner = [fields.object(name) for name in ("reasoning", "thinking") if isinstance(body.get(name), dict)]
    excluded = any(
        each.get("exclude", bool, False) or each.given.get("display") == "omitted" for each in inner
    )
    if excluded or not fields.get("include_reasoning", bool, True):
        return "hidden"
    return (
        _FORMATS[fields.one_of("reasoning_format", tuple(_FORMATS))]
        if fields.has("reasoning_format")
        else "apart"
    )
