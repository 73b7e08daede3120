"""Prints one answer and its line of statistics."""

from contextlib import closing
from typing import TYPE_CHECKING, Any

from localspec.cli import terminal
from localspec.errors import EngineError

if TYPE_CHECKING:
    from localspec.runner import Runner

Messages = list[dict[str, str]]


def print_answer(runner: "Runner", prompt: str | Messages, *, as_json: bool, stream: bool) -> str:
    """Generate with the runner's default options, print the answer, and return its text."""
    result = None
    with closing(runner.stream(prompt)) as chunks:
        for chunk in chunks:
            if stream and not as_json:
                terminal.write(chunk.text)
            result = chunk.result
    if result is None:
        raise EngineError("Generation ended without a result.")
    fields = result.to_dict()
    if as_json:
        terminal.write_json(fields)
    elif not stream:
        terminal.write(result.text)
    terminal.finish_line()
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
