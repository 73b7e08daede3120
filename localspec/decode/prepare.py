"""From a prompt and its options to a request that is ready to decode."""

from typing import TYPE_CHECKING

from localspec.config.request import RequestOptions
from localspec.decode.request import Request
from localspec.text.prompt import Messages, PromptEncoder

if TYPE_CHECKING:
    from localspec.engine.vocabulary import Vocabulary


class RequestMaker:
    def __init__(self, vocabulary: "Vocabulary", context_length: int, exact: bool) -> None:
        self._vocabulary, self._context_length, self._exact = vocabulary, context_length, exact
        self._prompts = PromptEncoder(vocabulary, context_length)

    def make(self, prompt: str | Messages, options: RequestOptions) -> Request:
        tokens = self._prompts.encode(prompt, options)
        return Request(tokens, options, self._vocabulary, self._context_length, exact=self._exact)
