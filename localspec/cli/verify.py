"""`localspec verify`: plain decoding beside speculative, or a receipt beside its replay."""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from localspec.cli import terminal
from localspec.cli.flags import (
    MODEL_FLAGS,
    REQUEST_FLAGS,
    SHAPING_FLAGS,
    Flags,
    JsonOption,
    option,
    with_flags,
)
from localspec.cli.progress import Progress
from localspec.errors import ConfigError

if TYPE_CHECKING:
    from localspec.bench.receipt import Receipt
    from localspec.config.settings import RunnerSettings

_MAX_TOKENS = 64
_BUILT_IN = ("chat", "edit")  # one with many rejections and one with long accepted runs


@with_flags(MODEL_FLAGS, REQUEST_FLAGS, SHAPING_FLAGS)
def verify(
    flags: Flags,
    words: Annotated[list[str] | None, typer.Argument(metavar="[PROMPT]", show_default=False)] = None,
    as_json: JsonOption = False,
    receipt: Annotated[
        Path | None, option("--receipt", "FILE", "Replay a reply that `run --receipt` recorded instead.")
    ] = None,
) -> None:
    """Check that speculation changes no token and no logit.

    Answers PROMPT, or two built-in prompts, both ways and names the first difference. It generates 64 tokens
    unless told otherwise, and exits with 1 if anything differs.
    """
    if receipt:
        if words or flags.values.keys() & {"system", "raw", "enable_thinking"}:
            raise ConfigError(
                "A receipt has its own prompt. Leave out PROMPT, --system, --raw and --enable-thinking."
            )
        return _replay(receipt, flags, as_json)

    from localspec.bench.divergence import verify as compare
    from localspec.bench.workloads import read_prompts
    from localspec.session.loading import load
    from localspec.session.plan import Plan

    settings = flags.settings()
    options = settings.request.merged(max_tokens=flags.values.get("max_tokens", _MAX_TOKENS))
    built_in = {prompt.workload: prompt.turns[0] for prompt in read_prompts()}
    texts = [" ".join(words)] if words else [built_in[workload] for workload in _BUILT_IN]
    with closing(load(Plan.of(settings), Progress())) as loaded:
        if not loaded.methods:
            raise ConfigError("Speculation is off, so there is nothing to compare. Give a draft with -d.")
        prompts = (text if options.raw else [{"role": "user", "content": text}] for text in texts)
        results = [compare(loaded, prompt, options) for prompt in prompts]
    identical = not any(result.difference for result in results)
    if as_json:
        promise = loaded.promises.now()._asdict()
        terminal.write_json({"identical": identical, **promise, "prompts": list(map(asdict, results))})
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


def _replay(path: Path, flags: Flags, as_json: bool) -> None:
    from localspec.bench.receipt import read_receipt
    from localspec.bench.replay import replay

    receipt = read_receipt(path)
    verdict = replay(receipt, _settings_for(receipt, flags), Progress())
    if as_json:
        terminal.write_json({"identical": not verdict.cause, **asdict(verdict)})
    elif verdict.cause:
        terminal.write(f"different: {verdict.difference}\n")
    else:
        terminal.write(f"identical tokens and logits ({len(receipt.token_ids)} tokens)\n")
    if verdict.cause:
        raise typer.Exit(1)


def _settings_for(receipt: "Receipt", flags: Flags) -> "RunnerSettings":
    """Flags beat the receipt, which beats a config file. Without either, nothing is drafted."""
    from localspec.bench.replay import recorded_model

    given = flags.values.keys()
    settings = flags.settings(None if given & {"model", "config"} else recorded_model(receipt))
    target, speculative = settings.target, settings.speculative
    knobs = {name: value for name, value in receipt.settings.items() if name not in given}
    options = {name: value for name, value in settings.request if name in given}
    if not any(key == "config" or key.startswith("speculative_config.") for key in given):
        speculative = speculative.model_copy(update={"method": "none"})
    changes = {
        "target": target.model_copy(update={"knobs": target.knobs.model_copy(update=knobs)}),
        "speculative": speculative,
        "request": receipt.options.merged(**options),
        "n_parallel": 1,
    }
    return settings.model_copy(update=changes)
