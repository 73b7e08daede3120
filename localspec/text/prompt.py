"""From a raw prompt or a list of messages to tokens."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from localspec.config.request import RequestOptions
from localspec.errors import PromptError
from localspec.text.messages import check_text, normalise
from localspec.text.template import ChatTemplate, Segment

if TYPE_CHECKING:
    from localspec.engine.vocabulary import Vocabulary

Messages = Sequence[Mapping[str, Any]]

_LONGEST_TOKEN = 256  # characters; a prompt that cannot fit even so is refused without tokenising it


class PromptEncoder:
    def __init__(self, vocabulary: "Vocabulary", context_length: int) -> None:
        self._vocabulary, self._context_length = vocabulary, context_length
        self._template = ChatTemplate(vocabulary.chat_template, vocabulary.bos_text, vocabulary.eos_text)

    def encode(self, prompt: str | Messages, options: RequestOptions) -> list[int]:
        segments = self._raw(prompt, options) if isinstance(prompt, str) else self._chat(prompt, options)
        characters = sum(len(segment.text) for segment in segments)
        if characters > _LONGEST_TOKEN * self._context_length:
            raise PromptError(
                f"The prompt has {characters} characters, too many for a context of {self._context_length} "
                "tokens. Shorten it, or raise context_length."
            )
        return self._vocabulary.encode(segments)

    def _raw(self, prompt: str, options: RequestOptions) -> list[Segment]:
        if options.system is not None:
            raise PromptError("system needs the chat template, which a raw prompt skips. Leave one out.")
        check_text(prompt, "The prompt")
        return [Segment(prompt, trusted=True)]

    def _chat(self, prompt: Messages, options: RequestOptions) -> list[Segment]:
        if options.raw:
            raise PromptError("raw skips the chat template, so it takes a string and not messages.")
        messages = normalise(prompt)
        if options.system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": options.system})
        return self._template.render(messages, self._vocabulary.control_pattern)
