"""A conversation on a terminal."""

import sys
from collections.abc import Callable
from contextlib import suppress

from localspec.cli import terminal
from localspec.cli.answer import Messages
from localspec.errors import PromptError

HELP = "/clear forgets the conversation, /exit or Ctrl-D ends it, and a final \\ continues the line."


def chat(answer: Callable[[Messages], str]) -> None:
    """Read messages until the user leaves. `answer` prints the reply to a conversation and returns it."""
    if sys.stdout.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing and history)
    terminal.note(HELP)
    history: Messages = []
    while (message := _read_message()) not in (None, "/exit", "/quit"):
        if message == "/clear":
            history = []
        elif message == "/help":
            terminal.note(HELP)
        elif message:
            try:
                history = _take_turn(answer, [*history, {"role": "user", "content": message}])
            except PromptError as error:
                terminal.note(f"error: {error}")
            except KeyboardInterrupt:
                terminal.note("Stopped; this turn is forgotten. Ctrl-C again leaves.")


def _take_turn(answer: Callable[[Messages], str], messages: Messages) -> Messages:
    """The conversation with its reply, less as many early turns as had to go for it to fit."""
    start = 0
    while True:
        try:
            reply = answer(messages[start:])
        except PromptError:
            if start == len(messages) - 1:
                raise
            start += 2
            continue
        if start:
            terminal.note(f"notice: The context is full, so the oldest {start} messages are forgotten.")
        return [*messages[start:], {"role": "assistant", "content": reply}]


def _read_message() -> str | None:
    lines: list[str] = []
    while True:
        prompt = "... " if lines else "> "
        if not sys.stdout.isatty():  # input() would put the prompt among the answers
            print(prompt, end="", file=sys.stderr, flush=True)
            prompt = ""
        try:
            line = input(prompt)
        except EOFError:
            terminal.note("")
            return None
        except UnicodeDecodeError:
            terminal.note("error: That line is not valid text in the terminal's encoding.")
            continue
        if not line.endswith("\\"):
            return "\n".join([*lines, line]).strip()
        lines.append(line[:-1])
