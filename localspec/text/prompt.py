"""From a raw prompt or a list of messages to tokens."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from localspec.config.request import RequestOptions
from localspec.config.tools import shown
from localspec.errors import ContextFullError, PromptError
from localspec.text import history
from localspec.text.calls.base import CallFormat
from localspec.text.calls.formats import Listed
from localspec.text.dialect import Dialect, Thinking
from localspec.text.messages import Message, check_text, normalise
from localspec.text.template import ChatTemplate, Segment

if TYPE_CHECKING:
    from localspec.engine.vocabulary import Vocabulary

Messages = Sequence[Mapping[str, Any]]

_LONGEST_TOKEN = 256  # characters; a prompt that cannot fit even so is refused without tokenising it
_BLANK_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}


class Tokenized(str):
    """A raw prompt that comes with its `tokens`, which are used as they are."""

    tokens: list[int]


class Prompt(NamedTuple):
    tokens: list[int]
    thinking: Thinking | None = None  # None if the reply has no reasoning to look for
    opened: bool = False  # whether the prompt ends inside the reasoning block


class PromptEncoder:
    def __init__(self, vocabulary: "Vocabulary", context_length: int) -> None:
        self._vocabulary, self._context_length = vocabulary, context_length
        self._template = ChatTemplate(vocabulary.chat_template, vocabulary.bos_text, vocabulary.eos_text)
        self._warned = False

    @cached_property
    def dialect(self) -> Dialect:
        return Dialect(self._vocabulary.chat_template, self._vocabulary.control_ids)

    @cached_property
    def call_format(self) -> CallFormat:
        """The template's own format, if a trial shows that it renders tools, calls and results."""
        call = {"id": "a", "type": "function", "function": {"name": "trial_call", "arguments": {}}}
        messages: list[Message] = [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "trial_result", "tool_call_id": "a", "name": "f"},
        ]
        tool = {"type": "function", "function": {"name": "trial_tool", **_BLANK_FUNCTION}}
        text = self._trial(messages, [tool])
        renders = all(f"trial_{what}" in text for what in ("tool", "call", "result"))
        return self.dialect.calls if self.dialect.calls and renders else Listed()

    def encode(self, prompt: str | Messages, options: RequestOptions) -> Prompt:
        if isinstance(prompt, Tokenized):
            return Prompt(prompt.tokens)
        if isinstance(prompt, str):
            return Prompt(self._tokens(self._raw(prompt, options)))
        segments, thinking, opened = self._chat(prompt, options), self.dialect.thinking, False
        if thinking:
            tail = segments[-1].text.rstrip() if segments and segments[-1].trusted else ""
            opened = tail.endswith(thinking.opener.text + thinking.label)
            if opened and options.thinks is False:  # some templates always open the block
                segments.append(Segment(thinking.closer.text + thinking.gap, trusted=True))
                thinking, opened = None, False
            elif tail.endswith(thinking.closer.text):
                thinking = None
        elif options.thinks and not self._warned:
            self._warned = True
            logging.getLogger("localspec").warning(
                "enable_thinking is set, but the chat template has no reasoning block of a known kind."
            )
        return Prompt(self._tokens(segments), thinking, opened)

    def _tokens(self, segments: list[Segment]) -> list[int]:
        text, limit = "".join(segment.text for segment in segments), self._context_length
        if (characters := len(text)) > _LONGEST_TOKEN * limit or self._vocabulary.overflows(text, limit):
            raise ContextFullError(
                f"The prompt has {characters} characters, too many for a context of {self._context_length} "
                "tokens. Shorten it, or raise context_length.",
                self._context_length,
            )
        return self._vocabulary.encode(segments)

    def _raw(self, prompt: str, options: RequestOptions) -> list[Segment]:
        for name in ("system", "tools", "enable_thinking"):
            if getattr(options, name) not in (None, ()):
                raise PromptError(f"{name} needs the chat template, which a raw prompt skips. Leave one out.")
        check_text(prompt, "The prompt")
        return [Segment(prompt, trusted=True)]

    def _chat(self, prompt: Messages, options: RequestOptions) -> list[Segment]:
        if options.raw:
            raise PromptError("raw skips the chat template, so it takes a string and not messages.")
        messages = history.for_templates(normalise(prompt), self.dialect.thinking)
        if options.system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": options.system})
        tools = () if options.tool_choice == "none" else shown(options.tools)
        uses_tools = tools or any(m["role"] == "tool" or "tool_calls" in m for m in messages)
        form = self.call_format if uses_tools else None
        if isinstance(form, Listed):
            messages, tools = history.in_plain_text(messages, tools, self._takes_system), ()
        elif form:
            messages = form.arranged(messages)
        variables = dict(options.chat_template_kwargs or {})
        for name in ("reasoning_effort", "verbosity"):
            if value := getattr(options, name):
                variables[name] = value
        if tools:
            variables["tools"] = [{**tool, "function": _filled(tool["function"])} for tool in tools]
        if options.thinks is not None:
            variables["enable_thinking"] = options.thinks
        segments = self._template.render(messages, self._vocabulary.special_pattern, variables)
        if form and segments and segments[-1].trusted and (end := form.missing_end(segments[-1].text)):
            segments.append(Segment(end, trusted=True))
        return segments

    @cached_property
    def _takes_system(self) -> bool:
        messages = [{"role": "system", "content": "trial_system"}, {"role": "user", "content": "Hello"}]
        return "trial_system" in self._trial(messages, None)

    def _trial(self, messages: Sequence[Mapping[str, Any]], tools: list[Any] | None) -> str:
        try:
            return "".join(part.text for part in self._template.render(messages, None, {"tools": tools}))
        except PromptError:
            return ""


def _filled(function: Message) -> Message:
    """Templates take it for granted that a function has a description and parameters."""
    return {**function, **{key: value for key, value in _BLANK_FUNCTION.items() if not function.get(key)}}
