"""From a raw prompt or a list of messages to tokens."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from localspec.config.options import RequestOptions
from localspec.config.tools import shown
from localspec.encoding import well_formed
from localspec.errors import ContextFullError, PromptError
from localspec.text import history
from localspec.text.dialect import Dialect
from localspec.text.messages import Message, normalise
from localspec.text.reasoning import Block, Stage, Thinking
from localspec.text.repairs import fitted
from localspec.text.template import ChatTemplate, Segment
from localspec.text.tool_schemas import tool_arranger
from localspec.text.variables import TRIAL_TOOL, OptionVariables, tool_variables

if TYPE_CHECKING:
    from localspec.engine import Vocabulary

Messages = Sequence[Mapping[str, Any]]

_LONGEST_TOKEN = 256  # characters; a prompt that cannot fit even so is refused without tokenising it
_CHAT_OPTIONS = (
    "system",
    "tools",
    "enable_thinking",
    "reasoning_effort",
    "verbosity",
    "chat_template_kwargs",
)
# After a turn with both text and calls, Gemma 4's template closes the turn and opens no other.
_UNFINISHED = {"<turn|>\n": "<|turn>model\n"}


class Tokenized(str):
    """A raw prompt that comes with its `tokens`, which are used as they are."""

    tokens: list[int]
    stage: Stage | None = None  # where they leave the reasoning, if the reply is to be read for any


class Prompt(NamedTuple):
    tokens: list[int]
    thinking: Thinking | None = None  # None if the reply has no reasoning or markup to look for
    stage: Stage = Stage.OVER


class PromptEncoder:
    """One model's maker of prompts. Threads may share one."""

    def __init__(self, vocabulary: "Vocabulary", context_length: int, examples: Messages = ()) -> None:
        """`examples` come before every conversation, after its system message."""
        self._vocabulary, self._context_length = vocabulary, context_length
        self._examples = normalise(examples) if examples else []
        self._template = ChatTemplate(vocabulary.chat_template, vocabulary.bos_text, vocabulary.eos_text)
        self._variables = OptionVariables(self._template)
        self._arrange_tools = tool_arranger(self._template)
        self._warned = False

    @cached_property
    def dialect(self) -> Dialect:
        return Dialect(self._template, self._vocabulary.control_ids)

    def encode(self, prompt: str | Messages, options: RequestOptions, limit: int = 0) -> Prompt:
        """A prompt that is surely longer than both the context and `limit` tokens is refused early."""
        limit = max(limit, self._context_length)
        if isinstance(prompt, Tokenized):
            if prompt.stage is None:
                return Prompt(prompt.tokens)
            return Prompt(prompt.tokens, self.dialect.thinking, prompt.stage)
        if isinstance(prompt, str):
            return Prompt(self._tokens(self._raw(prompt, options), limit))
        messages = self._messages(prompt, options, limit)
        begun = _to_continue(messages) if options.continue_final_message else None
        segments, thinking, stage = self._chat(messages, options), self.dialect.thinking, Stage.OVER
        if thinking:
            stage = _settle_reasoning(segments, thinking, options.thinks, begun)
            thinking = None if stage is Stage.OVER and not thinking.noise else thinking
        if begun and stage is Stage.OVER:
            segments.append(Segment(begun["content"], trusted=False))
        return Prompt(self._tokens(segments, limit), thinking, stage)

    def reasoning_budget(self, options: RequestOptions) -> int | None:
        return self._variables.budget(options)

    def _tokens(self, segments: list[Segment], limit: int) -> list[int]:
        text = "".join(segment.text for segment in segments)
        if len(text) > _LONGEST_TOKEN * limit or self._vocabulary.overflows(text, limit):
            raise self._too_many(len(text), "characters")
        return self._vocabulary.encode(segments)

    def _too_many(self, size: int, unit: str) -> ContextFullError:
        return ContextFullError(
            f"The prompt has {size} {unit}, too many for a context of {self._context_length} "
            "tokens. Shorten it, or raise context_length.",
            self._context_length,
        )

    def _raw(self, prompt: str, options: RequestOptions) -> list[Segment]:
        given = [name for name in _CHAT_OPTIONS if getattr(options, name) not in (None, ())]
        for name in given + ["continue_final_message"] * options.continue_final_message:
            raise PromptError(f"{name} needs the chat template, which a raw prompt skips. Leave one out.")
        return [Segment(well_formed(prompt), trusted=True)]

    def _messages(self, prompt: Messages, options: RequestOptions, limit: int) -> list[Message]:
        if options.raw:
            raise PromptError("raw skips the chat template, so it takes a string and not messages.")
        if isinstance(prompt, list | tuple) and len(prompt) > limit:
            raise self._too_many(len(prompt), "messages")
        messages = normalise(prompt)
        if (size := sum(len(each["content"]) for each in messages)) > _LONGEST_TOKEN * limit:
            raise self._too_many(size, "characters")
        thinking = self.dialect.thinking
        messages = history.for_templates(messages, thinking.block if thinking else None)
        if options.system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": options.system})
        first = int(messages[0]["role"] == "system")
        return [*messages[:first], *self._examples, *messages[first:]]

    def _chat(self, messages: list[Message], options: RequestOptions) -> list[Segment]:
        variables = self._variables.of(options, can_think=bool(self.dialect.thinking))
        variables["tools"] = () if options.tool_choice == "none" else shown(options.tools)
        segments = self._template.render(
            messages, self._vocabulary.special_pattern, variables, self._arranged
        )
        for end, missing in _UNFINISHED.items():
            if segments and segments[-1].trusted and segments[-1].text.endswith(end):
                segments.append(Segment(missing, trusted=True))
        return segments

    def _arranged(self, variables: dict[str, Any]) -> dict[str, Any]:
        """The variables, with the messages and tools as this template needs them."""
        template, messages, tools = self._template, variables.pop("messages"), variables.pop("tools")
        use = self.dialect.tool_use
        listed = self._arrange_tools(tools) if use.tools else []
        trial = {**variables, **tool_variables(template, [TRIAL_TOOL] if listed else [])}
        messages, whole = fitted(
            history.in_plain_text(messages, tools, use),
            lambda tried: template.text({**trial, "messages": tried}),
            "trial_tool" if listed else "",
        )
        if not whole and not self._warned:
            self._warned = True
            logging.getLogger("localspec").warning(
                "The model's chat template leaves out part of this conversation, however it is arranged."
            )
        return {**tool_variables(template, listed), **variables, "messages": messages}


def _to_continue(messages: list[Message]) -> Message:
    """Take the last message off the conversation."""
    begun = messages.pop()
    if begun["role"] != "assistant" or "tool_calls" in begun or not messages:
        raise PromptError(
            "continue_final_message needs an assistant's text as the last of two or more messages."
        )
    return begun


def _settle_reasoning(
    segments: list[Segment], thinking: Thinking, thinks: bool | None, begun: Message | None
) -> Stage:
    """Add what the options and a `begun` reply need of a reasoning block. Returns where that leaves it."""
    block = thinking.block
    tail = segments[-1].text.rstrip() if segments and segments[-1].trusted else ""
    opened = tail.endswith(block.opener + block.label)
    closed = tail.endswith(block.closer) and not thinking.noise  # where it ends any message, it says nothing
    thought, answered = _begun_reasoning(begun, block) if begun else ("", False)
    if not opened and (thought or (thinks is False and not block.switch)) and not (closed and answered):
        segments.append(Segment(block.opener + block.label + "\n" * bool(block.label or block.gap), True))
        opened = True
    if opened and thought:
        segments.append(Segment(thought, trusted=False))
        if not answered:
            return Stage.INSIDE
    if opened and (answered or thinks is False):  # some templates always open the block
        line_break = "\n" if thought and block.gap else ""
        segments.append(Segment(line_break + block.closer + block.gap + block.turn, trusted=True))
        opened, closed = False, True
    if answered:
        segments.append(Segment(block.lead, trusted=True))
    if closed or answered:
        return Stage.OVER
    return Stage.OPENED if opened else Stage.BARRED if thinks is False else Stage.BEFORE


def _begun_reasoning(begun: Message, block: Block) -> tuple[str, bool]:
    """The reasoning of a reply that is to be continued, and whether its answer has begun."""
    if "reasoning" not in begun and begun["content"].startswith(block.opener):  # a block that is still open
        return begun["content"].removeprefix(block.opener).removeprefix(block.label).lstrip() or "\n", False
    return begun.get("reasoning", ""), bool(begun["content"])
