"""`localspec check`: the gate's verdict on a target and a draft."""

import typer

from localspec.cli import terminal
from localspec.cli.flags import METHOD_FLAG, SOURCE_FLAGS, Flags, JsonOption, ModelArgument, with_flags


@with_flags(SOURCE_FLAGS, [METHOD_FLAG])
def check(flags: Flags, model: ModelArgument = None, as_json: JsonOption = False) -> None:
    """Say whether a model and a draft or head can speculate.

    Loads no weights. Exits with 2 if they are refused.
    """
    from localspec.models.gate import judge
    from localspec.planner.tuning import in_force

    settings = flags.settings(model)
    target, draft, speculative = settings.target.ref, in_force(settings).draft, settings.speculative
    verdict = judge(
        target, draft.ref if draft else None, speculative.method if speculative.method_given else None
    )
    if as_json:
        names = {"target": target.name, "draft": draft.ref.name if draft else None}
        terminal.write_json({"ok": verdict.ok, "known": verdict.known, "reason": verdict.reason, **names})
    else:
        word = "refused" if not verdict.ok else "ok" if verdict.known else "unknown"
        terminal.write(f"{word}: {verdict.reason}\n")
    if not verdict.ok:
        raise typer.Exit(2)
