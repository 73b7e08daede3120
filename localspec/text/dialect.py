"""How a model writes its reasoning and its tool calls, found by trying its chat template."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from localspec.errors import PromptError
from localspec.text.calls.formats import FORMATS, TAUGHT
from localspec.text.calls.syntax import CallFormat
from localspec.text.markup import Markers
from localspec.text.reasoning import BLOCKS, Thinking
from localspec.text.template import ChatTemplate
from localspec.text.variables import TRIAL_TOOL, tool_variables

Row = TypeVar("Row")

_CALL = {"id": "trial0001", "type": "function", "function": {"name": "trial_call", "arguments": {"a": "b"}}}
_QUESTION = {"role": "user", "content": "Hello"}
_EXCHANGE: list[dict[str, Any]] = [
    _QUESTION,
    {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "trial_result", "tool_call_id": "trial0001", "name": "f"},
]


class ToolUse(NamedTuple):
    """A model's call format, and which parts of a conversation its template writes. We write the others."""

    format: CallFormat
    tools: bool = False
    calls: bool = False
    results: bool = False


class Dialect:
    """The markers and formats of one model."""

    def __init__(self, template: ChatTemplate, control_ids: Mapping[str, int]) -> None:
        self._template, self._markers = template, Markers(control_ids)
        self.symbols = self._markers.symbols
        self._sample = self._trial(_EXCHANGE) or self._trial([_QUESTION])
        # Quotes may be escaped inside Jinja's strings, and some templates piece their markers together.
        self._signs = template.source.replace("\\", "") + self._sample
        block = self._first(BLOCKS)
        self.thinking = Thinking(block, self._markers) if block else None
        self.tool_use = self._tool_use()

    def _tool_use(self) -> ToolUse:
        """The template's own format, if we know it and the template shows the model its tools."""
        tools, calls, results = (f"trial_{what}" in self._sample for what in ("tool", "call", "result"))
        syntax = self._first(FORMATS)
        form = CallFormat(syntax, self._markers) if syntax and tools else None
        if form and (calls or form.can_write):
            return ToolUse(form, tools, calls, results)
        return ToolUse(CallFormat(TAUGHT, self._markers))

    def _first(self, table: Sequence[tuple[tuple[str, ...], Row]]) -> Row | None:
        return next((row for signs, row in table if all(sign in self._signs for sign in signs)), None)

    def _trial(self, messages: Sequence[Mapping[str, Any]]) -> str:
        try:
            return self._template.text({"messages": messages, **tool_variables(self._template, [TRIAL_TOOL])})
        except PromptError:
            return ""
