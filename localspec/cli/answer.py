"""Prints one answer and its line of statistics."""

from contextlib import closing
from typing import TYPE_CHECKING, Any

from localspec.cli import terminal
from localspec.errors import EngineError

if TYPE_CHECKING:
    from localspec.runner import Runner

Messages = list[dict[str, str]]

# Green, cyan, yellow, magenta, red and blue.
_COLOURS = {"ngram": 32, "suffix": 36, "recycle": 33, "draft_model": 35, "grammar": 31, "prediction": 34}
_HEAD_COLOUR = 35  # a head takes the draft model's place
_PER_REQUEST = ("grammar", "prediction")  # in the legend only if they guessed a token


def print_answer(
    runner: "Runner", prompt: str | Messages, *, as_json: bool, stream: bool, highlight: bool = False
) -> str:
    """Generate with the runner's default options, print the answer, and return its text.

    A model's reasoning goes to stderr, and is not part of that text.
    """
    result, held = None, []
    drafters = runner.describe()["drafters"] if highlight else ()
    colours = {name: _COLOURS.get(name, _HEAD_COLOUR) for name in drafters if name not in _PER_REQUEST}
    with closing(runner.stream(prompt)) as chunks:
        for chunk in chunks:
            if highlight and chunk.drafter:
                colours.setdefault(chunk.drafter, _COLOURS.get(chunk.drafter, _HEAD_COLOUR))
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
