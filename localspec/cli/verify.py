"""`localspec verify`: plain decoding beside speculative."""

from contextlib import closing
from dataclasses import asdict
from typing import Annotated

import typer

from localspec.cli import terminal
from localspec.cli.flags import MODEL_FLAGS, REQUEST_FLAGS, SHAPING_FLAGS, Flags, JsonOption, with_flags
from localspec.cli.progress import Progress
from localspec.errors import ConfigError

_MAX_TOKENS = 64
_BUILT_IN = ("chat", "edit")  # one with many rejections and one with long accepted runs


@with_flags(MODEL_FLAGS, REQUEST_FLAGS, SHAPING_FLAGS)
def verify(
    flags: Flags,
    words: Annotated[list[str] | None, typer.Argument(metavar="[PROMPT]", show_default=False)] = None,
    as_json: JsonOption = False,
) -> None:
    """Check that speculation changes no token and no logit.

    Answers PROMPT, or two built-in prompts, both ways and names the first difference. It generates 64 tokens
    unless told otherwise, and exits with 1 if anything differs.
    """
    from localspec.bench.prompts import read_prompts
    from localspec.bench.verify import verify as compare
    from localspec.session.plan import Plan
    from localspec.session.session import load

    settings = flags.settings()
    options = settings.request.merged(max_tokens=flags.values.get("max_tokens", _MAX_TOKENS))
    built_in = {prompt.workload: prompt.turns[0] for prompt in read_prompts()}
    texts = [" ".join(words)] if words else [built_in[workload] for workload in _BUILT_IN]
    with closing(load(Plan(settings), Progress())) as loaded:
        if not loaded.methods:
            raise ConfigError("Speculation is off, so there is nothing to compare. Give a draft with -d.")
        prompts = (text if options.raw else [{"role": "user", "content": text}] for text in texts)
        results = [compare(loaded, prompt, options) for prompt in prompts]
    identical = not any(result.difference for result in results)
    if as_json:
        terminal.write_json(
            {"identical": identical, "exact": loaded.exact, "prompts": list(map(asdict, results))}
        )
    for number, result in enumerate([] if as_json else results, 1):
        verdict = f"different: {result.difference}" if result.difference else "identical tokens and logits"
        counts = f"{result.tokens} tokens, {result.accepted} of {result.drafted} drafted accepted"
        terminal.write(f"prompt {number}: {verdict} ({counts})\n")
    if not any(result.drafted for result in results):
        terminal.note(
            "notice: Nothing was drafted, so this shows little. Add --no-adaptive to force drafting."
        )
    if not identical:
        raise typer.Exit(1)
