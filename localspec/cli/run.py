"""`localspec run`: one answer, or a chat."""

import functools
import os
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from localspec.cli import resume_collecting, stdin, terminal
from localspec.cli.answer import print_answer
from localspec.cli.attachments import read_attachment, with_attachments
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

if TYPE_CHECKING:
    from localspec.config.settings import RunnerSettings

_COMMON = {
    *(
        "--file",
        "--json",
        "--stdin",
        "--no-markdown",
        "--model",
        "--draft",
        "--config",
        "--method",
        "--hybrid",
    ),
    *(
        "--max-tokens",
        "--temperature",
        "--seed",
        "--system",
        "--raw",
        "--enable-thinking",
        "--reasoning-budget",
    ),
    *("--json-schema", "--regex", "--threads", "--context-length", "--gpu-layers", "--help", "--help-all"),
}


class BriefHelp(TyperCommand):
    """Its help has only the common flags, unless all are asked for."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        everything = self.params
        if not ctx.meta.get("all"):
            self.params = [each for each in everything if each.name == "words" or _COMMON & set(each.opts)]
        super().format_options(ctx, formatter)
        self.params = everything


def _print_all_help(context: typer.Context, wanted: bool) -> None:
    if wanted:
        context.meta["all"] = True
        print(context.get_help())
        raise typer.Exit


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
    files: Annotated[
        list[Path] | None,
        typer.Option("--file", "-f", metavar="FILE", help="Add a text file to the prompt. May be repeated."),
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
    help_all: Annotated[
        bool, typer.Option("--help-all", callback=_print_all_help, is_eager=True, help="Show every flag.")
    ] = False,
) -> None:
    """Answer a prompt, or chat.

    Piped input is added to the prompt. With neither, a chat starts.
    """
    model, words = split_model(words) if words and "model" not in flags.values else (None, words)
    settings = _for_one_user(flags.settings(model))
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
    attached = [read_attachment(file, raw) for file in files or ()]
    _hint_at_files(words or [])

    # Without a prompt stdin is all there is, so it is read first and an empty one fails before any download.
    if use_stdin is None and not chatting and not typed.strip() and not stdin.is_terminal():
        use_stdin = True
    text = _join(typed, stdin.read_all() if use_stdin else "", raw)
    if not (chatting or attached) and not (text if raw else text.strip()):
        raise PromptError("The prompt is empty. Give one as an argument or on standard input.")

    is_prose = not (no_markdown or as_json or highlight or raw or settings.request.constraint)
    markdown = is_prose and terminal.can_draw()

    from localspec.runner import Runner
    from localspec.session.plan import Plan

    answer = functools.partial(
        print_answer, as_json=as_json, stream=settings.stream_output, highlight=highlight, markdown=markdown
    )

    def plan_for(name: str) -> Plan:
        """A draft that was named is for the first model."""
        others = {
            key: value
            for key, value in flags.given.items()
            if key.key not in ("model", "speculative_config.model")
        }
        return Plan.of(_for_one_user(Flags(others).settings(name)))

    if chatting:
        from localspec.cli.chat import Chat

        with closing(Chat(Plan.of(settings), plan_for, answer, attached)) as chat:
            resume_collecting()
            chat.run(keep_history=not no_history)
        return
    with Runner.from_plan(Plan.of(settings), progress=Progress()) as runner:
        resume_collecting()
        if use_stdin is None and not stdin.is_terminal():  # after loading, while a slow producer worked
            piped = stdin.read_all()
            if not piped.strip() and stdin.is_pipe():
                terminal.note("notice: The pipe was empty, so the model sees only the prompt.")
            text = _join(typed, piped, raw)
        text = with_attachments(attached, text)
        answer(runner, text if raw else [{"role": "user", "content": text}], receipt=receipt)


def _for_one_user(settings: "RunnerSettings") -> "RunnerSettings":
    """More slots would only cost memory."""
    return settings.model_copy(update={"n_parallel": 1, "keep_opening": True})


def _hint_at_files(words: list[str]) -> None:
    for word in (word for word in words if not word.lower().endswith(".gguf")):
        with suppress(OSError, ValueError):
            if (len(words) == 1 or not word.isalpha() or word.isupper()) and Path(word).is_file():
                terminal.note(
                    f"notice: The model sees only the name {word}. To add the file, give -f {word}."
                )
                return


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
