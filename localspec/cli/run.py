"""`localspec run`: one answer, or a chat."""

import functools
import os
from pathlib import Path
from typing import Annotated

import typer

from localspec.cli import resume_collecting, stdin, terminal
from localspec.cli.answer import print_answer
from localspec.cli.flags import (
    CACHE_FLAG,
    LOGPROB_FLAGS,
    MODEL_FLAGS,
    REQUEST_FLAGS,
    SHAPING_FLAGS,
    Flags,
    JsonOption,
    option,
    with_flags,
)
from localspec.cli.measuring import check_writable
from localspec.cli.model_names import complete_first_word, split_model
from localspec.cli.progress import Progress
from localspec.encoding import decode_text
from localspec.errors import ConfigError, PromptError


@with_flags(REQUEST_FLAGS, SHAPING_FLAGS, LOGPROB_FLAGS, [CACHE_FLAG], MODEL_FLAGS)
def run(
    flags: Flags,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PROMPT",
            help="What to ask; - reads stdin. A model's name may come first.",
            show_default=False,
            autocompletion=complete_first_word,
        ),
    ] = None,
    as_json: JsonOption = False,
    highlight: Annotated[
        bool, typer.Option("--highlight", help="Colour each token by the drafter that guessed it.")
    ] = False,
    no_markdown: Annotated[
        bool, typer.Option("--no-markdown", help="On a terminal too, print the text as the model wrote it.")
    ] = False,
    no_history: Annotated[
        bool, typer.Option("--no-history", help="Neither read nor store the history of what is typed.")
    ] = False,
    use_stdin: Annotated[
        bool | None,
        typer.Option(
            "--stdin/--no-stdin",
            help="Read stdin to its end, or never. Default: read it unless it is a terminal.",
            show_default=False,
        ),
    ] = None,
    receipt: Annotated[
        Path | None, option("--receipt", "FILE", "Record the reply, for `verify --receipt` to replay.")
    ] = None,
) -> None:
    """Answer a prompt, or chat.

    Piped input is added to the prompt. With neither, a chat starts.
    """
    model, words = split_model(words) if words and "model" not in flags.values else (None, words)
    # More slots would only cost memory.
    settings = flags.settings(model).model_copy(update={"n_parallel": 1, "keep_opening": True})
    raw = settings.request.raw
    as_json = as_json or settings.request.logprobs
    if highlight and as_json:
        raise ConfigError("--highlight colours text, so it cannot be used with --json or log probabilities.")
    if raw and "system" in flags.values:
        raise ConfigError("--system needs the chat template, so it cannot be used with --raw.")
    if flags.values.get("raw"):  # the flag beats the file's system message
        settings = settings.model_copy(update={"request": settings.request.merged(system=None)})
    if words == ["-"]:
        words, use_stdin = None, True
    typed = _argument_text(" ".join(words or ()))
    chatting = not words and not use_stdin and stdin.is_terminal()
    if chatting and raw:
        raise PromptError("--raw needs a prompt: a chat cannot do without the chat template.")
    if chatting and receipt:
        raise PromptError("--receipt needs a prompt: it records one reply, not a chat.")
    if receipt:
        check_writable(receipt)

    # Without a prompt stdin is all there is, so it is read first and an empty one fails before any download.
    if use_stdin is None and not chatting and not typed.strip() and not stdin.is_terminal():
        use_stdin = True
    text = _join(typed, stdin.read_all() if use_stdin else "", raw)
    if not chatting and not (text if raw else text.strip()):
        raise PromptError("The prompt is empty. Give one as an argument or on standard input.")

    is_prose = not (no_markdown or as_json or highlight or raw or settings.request.constraint)
    markdown = is_prose and terminal.can_draw()

    from localspec.runner import Runner
    from localspec.session.plan import Plan

    with Runner.from_plan(Plan.of(settings), progress=Progress()) as runner:
        resume_collecting()
        answer = functools.partial(
            print_answer,
            runner,
            as_json=as_json,
            stream=settings.stream_output,
            highlight=highlight,
            markdown=markdown,
        )
        if chatting:
            from localspec.cli.chat import Chat

            Chat(runner, answer).run(keep_history=not no_history)
            return
        if use_stdin is None and not stdin.is_terminal():  # after loading, while a slow producer worked
            text = _join(typed, stdin.read_all(), raw)
        answer(text if raw else [{"role": "user", "content": text}], receipt=receipt)


def _argument_text(argument: str) -> str:
    """An argument that is not valid in the locale's encoding arrives with surrogates in it."""
    try:
        argument.encode()
    except UnicodeEncodeError:
        return decode_text(os.fsencode(argument))
    return argument


def _join(typed: str, piped: str, raw: bool) -> str:
    if not raw:
        piped = piped.replace("\r\n", "\n").rstrip("\n") if piped.strip() else ""
    return "\n\n".join(part for part in (typed, piped) if part)
