"""One request to a completion route, checked as far as it can be without the model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from localspec.aio import AsyncRunner
from localspec.config.options import RequestOptions
from localspec.config.validation import SettingError, brief
from localspec.server import reasoning_fields
from localspec.server.api_errors import bad, explain
from localspec.server.fields import CHAT, LEGACY, check_fields, read_options, section
from localspec.server.objects import Fields
from localspec.server.token_prompts import Deferred, fill_in, from_ids, stop_texts, token_ids
from localspec.text.messages import normalise
from localspec.text.prompt import Messages

MAX_CHOICES = 128
LEGACY_MAX_TOKENS = 16  # OpenAI's default for /v1/completions


@dataclass(frozen=True)
class Call:
    """A checked request: its prompts, their options, and how to answer."""

    prompts: Sequence[str | Messages | Deferred]
    n: int  # choices for each prompt
    options: dict[str, Any]
    names: dict[str, str]  # the client's word for each option, and for "prompt"
    seed: int | None
    stream: bool
    include_usage: bool
    echo: bool
    shown: reasoning_fields.Shown
    stop_ids: list[int]

    @property
    def size(self) -> int:
        return len(self.prompts) * self.n

    async def tokenized(self, runner: AsyncRunner) -> "Call":
        """This call, with the prompts that had to wait for the model."""
        prompts = [await runner.with_session(p) if callable(p) else p for p in self.prompts]
        stops = await runner.with_session(partial(stop_texts, self.stop_ids)) if self.stop_ids else []
        options = {**self.options, "stop": [*self.options["stop"], *stops]} if stops else self.options
        return replace(self, prompts=prompts, options=options)

    def choices(self) -> Iterator[tuple[str | Messages, dict[str, Any]]]:
        """The prompt and options of each choice. Seeds count up, or all would be the same."""
        for prompt in self.prompts:
            assert not callable(prompt)
            for offset in range(self.n):
                yield (
                    prompt,
                    self.options | ({} if self.seed is None else {"seed": (self.seed + offset) % 2**64}),
                )


def read_call(given: Mapping[str, Any], chat: bool, defaults: RequestOptions) -> Call:
    body = {name: value for name, value in given.items() if value is not None}
    check_fields(body, CHAT if chat else LEGACY)
    source = "messages" if chat else "prompt"
    if source not in body:
        raise bad(source, "is required.", "missing_required_parameter")
    prompts: Any = [_messages(body[source])] if chat else _prompts(body)
    options, names = read_options(body, chat)
    if not chat:
        options.setdefault("max_tokens", defaults.max_tokens or LEGACY_MAX_TOKENS)
    try:
        merged = defaults.merged(**options)
    except SettingError as error:
        raise explain(error, names) from None

    n = body.get("n", 1)
    if type(n) is not int or n < 1:
        raise bad("n", f"must be a whole number of at least 1, not {brief(n)}.")
    if n * len(prompts) > MAX_CHOICES:
        raise bad("n", f"times the number of prompts must be at most {MAX_CHOICES}.")
    if body.get("best_of", 1) not in (1, n):
        raise bad("best_of", "is supported only when it equals n.", "unsupported_parameter")
    echo = _switch(body, "echo")
    if echo and merged.logprobs:
        problem = "cannot be combined with logprobs: those of the prompt are not computed."
        raise bad("echo", problem, "unsupported_parameter")
    known = ("include_usage", "include_obfuscation")
    usage = _switch(section(body.get("stream_options", {}), "stream_options", known), "include_usage")
    names["prompt"] = source
    if stop_ids := token_ids(body.get("stop_token_ids", []), "stop_token_ids"):
        options["stop"] = merged.stop
    shown = reasoning_fields.shown(body) if chat else "apart"
    return Call(
        prompts, n, options, names, merged.seed, _switch(body, "stream"), usage, echo, shown, stop_ids
    )


def _switch(body: Mapping[str, Any], name: str) -> bool:
    value = body.get(name, False)
    if not isinstance(value, bool):
        raise bad(name, f"must be true or false, not {brief(value)}.")
    return value


def _messages(value: Any) -> Any:
    normalise(value)  # refuses before a model is loaded for nothing
    return value


def _prompts(body: dict[str, Any]) -> list[str | Deferred]:
    value, suffix = body["prompt"], Fields(body).get("suffix", str, "")
    several = isinstance(value, list) and value and not isinstance(value[0], int)
    prompts: list[str | Deferred] = []
    for prompt in value if several else [value]:
        if isinstance(prompt, str):
            prompts.append(partial(fill_in, prompt, suffix, "suffix") if suffix else prompt)
        elif not isinstance(prompt, list) or not prompt:
            raise bad("prompt", "must be a text, a list of token ids, or a list of either.")
        elif suffix:
            raise bad("suffix", "needs a prompt that is a text.")
        else:
            prompts.append(partial(from_ids, token_ids(prompt, "prompt"), "prompt"))
    return prompts
