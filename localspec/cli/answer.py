"""Answers on a terminal: one with its line of statistics, or a chat."""

import sys
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

from localspec.cli import terminal
from localspec.config.methods import MODEL_FREE
from localspec.errors import EngineError, PromptError

if TYPE_CHECKING:
    from localspec.runner import Runner

Messages = list[dict[str, str]]

# Green, cyan and yellow, then their bright forms, for the model-free drafters; red and blue.
_COLOURS = dict(zip(MODEL_FREE, cycle((32, 36, 33, 92, 96, 93)))) | {"grammar": 31, "prediction": 34}
_MODEL_COLOUR = 35  # magenta, for a draft model or a head
_PER_REQUEST = ("grammar", "prediction")  # in the legend only if they guessed a token
HELP = "/clear forgets the conversation, /exit or Ctrl-D ends it, and a final \\ continues the line."


def print_answer(
    runner: "Runner",
    prompt: str | Messages,
    *,
    as_json: bool,
    stream: bool,
    highlight: bool = False,
    receipt: Path | None = None,
) -> str:
    """Generate with the runner's default options, print the answer, and return its text.

    A model's reasoning goes to stderr, and is not part of that text.
    """
    result, held = None, []
    drafters = runner.describe()["drafters"] if highlight else ()
    colours = {name: _COLOURS.get(name, _MODEL_COLOUR) for name in drafters if name not in _PER_REQUEST}
    with closing(runner.stream(prompt)) as chunks:
        for chunk in chunks:
            if highlight and chunk.drafter:
                colours.setdefault(chunk.drafter, _COLOURS.get(chunk.drafter, _MODEL_COLOUR))
            colour = colours.get(chunk.drafter, 0) if highlight else None
            if stream and not as_json:
                terminal.aside(chunk.reasoning)
                terminal.write(chunk.text, colour)
            else:
                held.append((chunk.text, colour))
            result = chunk.result
    if result is None:
        raise EngineError("Generation ended without a result.")
    fields = result.to_dict()
    if as_json:
        terminal.write_json(fields)
    elif not stream:
        terminal.aside(result.reasoning)
        for text, colour in held:
            terminal.write(text, colour)
    terminal.finish_line()
    if highlight:
        terminal.legend({**colours, "nobody (the target's own)": 0})
    terminal.note(statistics_line(fields))
    if receipt:
        from localspec.bench.receipt import receipt_for, write_receipt

        write_receipt(receipt, receipt_for(runner._loaded, chunks._ticket.request, result))
    return result.text


def statistics_line(result: dict[str, Any]) -> str:
    """A summary of the `--json` object."""
    stats = result["stats"]
    tokens, seconds = stats["completion_tokens"], stats["decode_seconds"]
    answer = f"{tokens} token{'s' * (tokens != 1)}"
    if tokens > 1 and seconds > 0:  # decode_seconds starts at the first token
        answer += f" at {(tokens - 1) / seconds:.1f}/s"
    if result["finish_reason"] == "length":
        answer += ", cut at the length limit"
    prompt = f"prompt {stats['prompt_tokens']} in {stats['prefill_seconds']:.2f} s"
    if stats["cached_tokens"]:
        prompt += f" ({stats['cached_tokens']} cached)"
    drafted = stats["spec_draft_token_num"]
    draft = "nothing drafted"
    if drafted:
        accepted = stats["spec_accept_token_num"]
        draft = f"{accepted} of {drafted} drafted accepted ({accepted / drafted:.0%})"
    return " | ".join([answer, prompt, draft, "exact" if result["exact"] else "not exact"])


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
