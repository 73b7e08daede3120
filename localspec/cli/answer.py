"""Prints an answer and its line of statistics."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

from localspec.cli import terminal
from localspec.config.methods import MODEL_FREE
from localspec.errors import EngineError

if TYPE_CHECKING:
    from localspec.decode.result import Result
    from localspec.runner import Runner

Messages = list[dict[str, str]]

# Green, cyan and yellow, then their bright forms, for the model-free drafters; red and blue.
_COLOURS = dict(zip(MODEL_FREE, cycle((32, 36, 33, 92, 96, 93)))) | {"grammar": 31, "prediction": 34}
_MODEL_COLOUR = 35  # magenta, for a draft model or a head
_PER_REQUEST = ("grammar", "prediction")  # in the legend only if they guessed a token


def print_answer(
    runner: "Runner",
    prompt: str | Sequence[Mapping[str, Any]],
    *,
    as_json: bool,
    stream: bool,
    highlight: bool = False,
    receipt: Path | None = None,
    markdown: bool = False,
    options: Mapping[str, Any] | None = None,
    shown: list[str] | None = None,
) -> "Result":
    """Generate with `options` on top of the runner's, and print the answer. Reasoning goes to stderr.

    The text is added to `shown` as it streams, so that it outlasts Ctrl-C.
    """
    result, held = None, []
    drafters = runner.describe()["drafters"] if highlight else ()
    colours = {name: _COLOURS.get(name, _MODEL_COLOUR) for name in drafters if name not in _PER_REQUEST}
    with closing(runner.stream(prompt, **options or {})) as chunks, _writer(markdown) as write:
        for chunk in chunks:
            if highlight and chunk.drafter:
                colours.setdefault(chunk.drafter, _COLOURS.get(chunk.drafter, _MODEL_COLOUR))
            colour = colours.get(chunk.drafter, 0) if highlight else None
            if stream and not as_json:
                terminal.aside(chunk.reasoning)
                write(chunk.text, colour)
                if shown is not None:
                    shown.append(chunk.text)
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
        with _writer(markdown) as write:
            for text, colour in held:
                write(text, colour)
    terminal.finish_line()
    if highlight:
        terminal.legend({**colours, "nobody (the target's own)": 0})
    if shortfall := _shortfall(result, runner.describe()["target"]["settings"]["context_length"]):
        terminal.note(f"notice: {shortfall}")
    terminal.note(statistics_line(fields))
    if receipt:
        from localspec.bench.receipt import receipt_for, write_receipt

        write_receipt(receipt, receipt_for(runner._loaded, chunks._ticket.request, result))
    return result


def _shortfall(result: "Result", context: int) -> str:
    """Why an answer is missing or was cut by something other than `max_tokens`, if it is."""
    cut, answered = result.finish_reason == "length", result.text.strip() or result.tool_calls
    said = []
    if cut and result.stats.prompt_tokens + result.stats.completion_tokens >= context:
        said += [
            f"The reply was cut: the context of {context} is full. Send less, or raise --context-length."
        ]
    if not answered and cut and result.reasoning:
        said += [
            "The model was still thinking, so there is no answer. --reasoning-budget N leaves room for one."
        ]
    elif not answered:
        cause = (
            f"the stop text {result.stop_text!r} came" if result.stop_text else "the model ended its reply"
        )
        said += [f"There is no answer: {'the length limit came' if cut else cause} first."]
    return " ".join(said)


@contextmanager
def _writer(markdown: bool) -> Iterator[Callable[[str, int | None], None]]:
    """Yields `write(text, colour)`."""
    if not markdown:
        yield terminal.write
        return
    from localspec.cli.markdown import MarkdownWriter

    with closing(MarkdownWriter()) as writer:
        yield lambda text, _: writer.write(text)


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
