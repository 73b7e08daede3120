"""From a prompt and its options to a request that is ready to decode."""

import json
import time
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from localspec.config.options import RequestOptions
from localspec.config.tools import Function, callable_functions
from localspec.decode.request import Request, check_room
from localspec.decode.result import Promise
from localspec.decode.thought import ThoughtBudget
from localspec.drafters.base import Conversation
from localspec.engine.protocol import common_prefix
from localspec.errors import LocalSpecError
from localspec.grammar.compiler import Grammar, Grammars
from localspec.text.calls.parameters import arguments_schema
from localspec.text.forgetting import newest_turns
from localspec.text.prompt import Messages, Prompt, PromptEncoder
from localspec.text.reply import Calling, ReplyParser

if TYPE_CHECKING:
    from localspec.engine import Vocabulary

_MOST_COUNTED = 1 << 18  # tokens, unless the context has more
_PREDICTED = 16  # characters of a prediction that are used, for each token of the context


class RequestMaker:
    """One model's factory of requests. It keeps the chat template and the compiled grammars."""

    def __init__(
        self,
        vocabulary: "Vocabulary",
        context_length: int,
        promise: Callable[[], Promise],
        examples: Messages = (),
    ) -> None:
        self._vocabulary, self._context_length, self._promise = vocabulary, context_length, promise
        self._prompts = PromptEncoder(vocabulary, context_length, examples)
        self._has_examples = bool(examples)
        self._grammars = Grammars(vocabulary)
        self._checked = lru_cache(4)(partial(_checked, self._grammars))  # agents resend their tools

    def make(self, prompt: str | Messages, options: RequestOptions) -> Request:
        """Everything that can be wrong with a request is refused here, before any token is made."""
        mode, functions = callable_functions(options.tools, options.tool_choice)
        encoded = self._prompts.encode(prompt, options)
        check_room(encoded.tokens, self._context_length)  # before the work on grammars
        parser = self._parser(encoded, options, mode, functions)
        grammar: Grammar | None
        if parser and parser.grammar:
            self._grammars.check_biases(options)
            grammar = self._grammars.lark(parser.grammar, "tools" if functions else str(options.constraint))
        else:
            grammar = self._grammars.for_options(options)
        vocabulary, length = self._vocabulary, self._context_length
        budget = self._prompts.reasoning_budget(options) if encoded.thinking else None
        thought = ThoughtBudget(budget, parser, vocabulary.markup) if parser and budget is not None else None
        request = Request(
            encoded.tokens,
            options,
            vocabulary,
            length,
            promise=self._promise,
            grammar=grammar,
            parser=parser,
            thought=thought,
        )
        request.conversation = Conversation(prompt, options)
        request.stage = encoded.stage if encoded.thinking else None
        if options.prediction:
            request.sampler.prediction = vocabulary.continuation(options.prediction[: _PREDICTED * length])
        return request

    def count(self, prompt: str | Messages, options: RequestOptions) -> int:
        """The length of the prompt in tokens, which may be more than the context."""
        return len(self._prompts.encode(prompt, options, _MOST_COUNTED).tokens)

    def fit(self, messages: Messages, options: RequestOptions, room: int | None) -> Messages:
        """By default it leaves room for `max_tokens`, up to half of the context, or else for an eighth."""
        context = self._context_length
        room = min(options.max_tokens or context // 8, context // 2) if room is None else room
        return newest_turns(
            messages, lambda each: len(self._prompts.encode(each, options).tokens), context, max(room, 1)
        )

    def opening(self, options: RequestOptions) -> list[int]:
        """The template's own tokens before a first message. Of the options, only their thinking counts."""
        if (
            options.raw
            or options.system is not None
            or self._has_examples
            or not self._vocabulary.chat_template
        ):
            return []
        bare = RequestOptions(enable_thinking=options.thinks)
        try:
            one, other = (self._prompts.encode([{"role": "user", "content": text}], bare) for text in "A1")
        except LocalSpecError:  # the request will say why
            return []
        return one.tokens[: common_prefix(one.tokens, other.tokens)]

    def _parser(
        self, prompt: Prompt, options: RequestOptions, mode: str, functions: list[Function]
    ) -> ReplyParser | None:
        thinking, calling = prompt.thinking, None
        if functions:
            checked = self._checked(json.dumps(functions))
            several = options.parallel_tool_calls and mode != "function"
            calling = Calling(self._prompts.dialect.tool_use.format, checked, mode != "auto", several)
        elif not thinking:
            return None
        answer = self._grammars.expression(options)
        return ReplyParser(self._prompts.dialect.symbols, thinking, prompt.stage, calling, answer)


def _checked(grammars: Grammars, functions: str) -> list[Function]:
    """The functions in this JSON text, each with its schema as the grammar will enforce it."""
    checked, began = [], time.thread_time()
    for function in json.loads(functions):
        where, strict = f"tools ({function['name']})", "strict" in function
        expression = grammars.check_arguments(arguments_schema(function), where, strict, began)
        parameters = json.loads(expression.removeprefix("%json "))
        checked.append({"name": function["name"], "parameters": parameters})
    return checked
