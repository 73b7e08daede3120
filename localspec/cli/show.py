"""`localspec check` and `show`: what a runner's plan would load. Neither downloads anything."""

from contextlib import closing
from typing import TYPE_CHECKING, Any

import typer

from localspec.cli import terminal
from localspec.cli.flags import (
    CACHE_FLAG,
    HYBRID_FLAG,
    METHOD_FLAG,
    MODEL_FLAGS,
    REQUEST_FLAGS,
    SOURCE_FLAGS,
    Flags,
    JsonOption,
    ModelArgument,
    with_flags,
)
from localspec.errors import IncompatibleError

if TYPE_CHECKING:
    from localspec.config.settings import ModelSettings, RunnerSettings
    from localspec.models.gate import Verdict
    from localspec.session.plan import Plan

_ROLES = ("target", "draft")
_RECORDED = ("description", "architecture", "licence", "size_gb", "vocab_size", "draft")


@with_flags(SOURCE_FLAGS, [METHOD_FLAG, HYBRID_FLAG])
def check(flags: Flags, model: ModelArgument = None, as_json: JsonOption = False) -> None:
    """Say whether a model and a draft or head can speculate.

    Loads no weights. Exits with 2 if they are refused.
    """
    from localspec.machine import free_bytes
    from localspec.session.fitting import estimate
    from localspec.session.memory import gigabytes
    from localspec.session.plan import Plan

    plan = Plan.of(flags.settings(model))
    refusal = _refused_source(plan)
    verdict = refusal or plan.verdict
    memory = estimate(plan, free_bytes()) if verdict.ok and plan.present else None
    if as_json:
        names = {"target": plan.settings.target.ref.name, "draft": plan.draft and plan.draft.ref.name}
        facts = {"ok": verdict.ok, "known": verdict.known, "reason": verdict.reason, **names}
        facts["drafts_with"] = None if refusal else plan.drafts_with
        terminal.write_json({**facts, "memory": memory and memory.describe() | {"free_bytes": free_bytes()}})
    else:
        word = "refused" if not verdict.ok else "ok" if verdict.known else "unknown"
        terminal.write(f"{word}: {verdict.reason}\n")
        if verdict.ok or not (refusal or plan.asked_for):
            terminal.write(f"drafts with: {plan.drafts_with or 'nothing'}\n")
        if memory:
            terminal.write(f"memory: {memory}; {gigabytes(free_bytes())} are free.\n")
    if not verdict.ok:
        raise typer.Exit(2)


def _refused_source(plan: "Plan") -> "Verdict | None":
    """The refusal that fetching would end in, if the files on this machine show one."""
    from localspec.heads import ORDINARY, identify
    from localspec.models.fetch import obstacle
    from localspec.models.gate import Verdict

    for model in filter(None, (plan.settings.target, plan.draft)):
        try:
            is_head = not model.ref.path and identify(model.ref).method != ORDINARY  # with its own converter
        except IncompatibleError as error:
            return Verdict(False, str(error))
        if not is_head and (problem := obstacle(model.ref)):
            return Verdict(False, problem)
    return None


@with_flags(MODEL_FLAGS, [CACHE_FLAG], REQUEST_FLAGS)
def show(flags: Flags, model: ModelArgument = None, as_json: JsonOption = False) -> None:
    """Show a model's settings and kernels.

    Settings are read back from the loaded engine. Nothing is downloaded: for an absent model, the
    registry's facts and the requested settings are shown.
    """
    description = _describe(flags.settings(model))
    if as_json:
        terminal.write_json(description)
        return
    defaults = description.pop("defaults")
    _write_section({key: value for key, value in description.items() if key not in _ROLES}, "")
    if defaults:
        terminal.write("\ndefaults, and where they come from\n")
        rows = ((name, _text(each["value"])[:60], each["source"]) for name, each in defaults.items())
        terminal.write_table(rows, "  ")
    for role in _ROLES:
        if description[role] is not None:
            terminal.write("\n")
            _write_section({role: description[role]}, "")


def _describe(settings: "RunnerSettings") -> dict[str, Any]:
    from localspec.engine import NUMERICS
    from localspec.models.fetch import local_path
    from localspec.session.loading import load
    from localspec.session.plan import Plan

    def read_back(plan: Plan) -> dict[str, Any]:
        with closing(load(plan)) as session:
            return session.describe()

    plan, speculative = Plan.of(settings), settings.speculative
    if plan.present:
        return read_back(plan)
    if local_path(settings.target.ref):
        plain = speculative.model_copy(update={"method": "none", "draft": None})
        alone = read_back(Plan.of(settings.model_copy(update={"speculative": plain})))
        target, defaults = alone["target"], alone["defaults"]
    else:
        target, defaults = _recorded(settings.target), None
    return {
        "method": speculative.method,
        "exact": None,  # known only once both models are loaded
        "numerics": NUMERICS,
        "portable": None,
        "n_draft": speculative.num_speculative_tokens,
        "adaptive": speculative.adaptive,
        "defaults": defaults,
        "target": target,
        "draft": _recorded(plan.draft) if plan.draft else None,
    }


def _recorded(model: "ModelSettings") -> dict[str, Any]:
    from localspec.models.fetch import local_path

    ref, path = model.ref, local_path(model.ref)
    facts = {name: getattr(ref.entry, name, None) for name in _RECORDED}
    facts["recommended_draft"] = facts.pop("draft")
    if ref.entry and ref.quant != ref.entry.quant:
        facts["size_gb"] = None  # it is recorded for the default quantisation only
    source = ref.gguf or ref.safetensors
    if path is None:
        terminal.note(f"notice: {ref.name} is not on this machine. `localspec pull {ref.name}` gets it.")
    return {
        "name": ref.name,
        "path": path,
        **facts,
        "quant": ref.quant,
        "source": source.repo if source else ref.folder,
        "requested_settings": model.knobs.model_dump(mode="json"),
    }


def _write_section(section: dict[str, Any], indent: str) -> None:
    nested = {key: value for key, value in section.items() if isinstance(value, dict)}
    rows = [(key, _text(value)) for key, value in section.items() if key not in nested and value is not None]
    terminal.write_table(rows, indent)
    for key, value in nested.items():
        terminal.write(f"{indent}{key}\n")
        _write_section(value, indent + "  ")


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_text, value)) or "-"
    return str(value).lower() if isinstance(value, bool) else str(value)
