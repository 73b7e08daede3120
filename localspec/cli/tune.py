"""`localspec tune`: threads, draft and costs for this machine."""

from typing import TYPE_CHECKING, Annotated, Any

from localspec.cli import measuring, terminal
from localspec.cli.flags import Flags, JsonOption, option, with_flags
from localspec.cli.progress import Progress, steps
from localspec.errors import ConfigError

if TYPE_CHECKING:
    from localspec.config.settings import RunnerSettings
    from localspec.planner.tuning import Tuned

_DAY = 86400


@with_flags(measuring.SEARCH_FLAGS)
def tune(
    flags: Flags,
    budget: Annotated[float, option("--budget", "SECONDS", "How long to measure. Default: 180.")] = 180,
    as_json: JsonOption = False,
) -> None:
    """Find and store the best threads and draft for this machine.

    Later runs of the same model file use them wherever you set none. They are also printed as YAML.
    """
    import yaml

    from localspec.bench import tuner as tuning

    if not 0 < budget <= _DAY:
        raise ConfigError(f"--budget takes seconds, above 0 and up to {_DAY}, not {budget:g}.")
    settings = flags.settings_to_measure()
    with steps("Tuning") as advance:
        found = tuning.tune(settings, budget, Progress(), advance)
    config = _config(settings, found.tuned)
    if as_json:
        measured = {"pass_seconds": found.pass_seconds, "speedups": found.speedups}
        stored = {"file": found.file, "tuned": found.tuned.model_dump(), "config": config}
        terminal.write_json({**measuring.machine_facts(), **measured, **stored})
        return
    for threads, seconds in sorted(found.pass_seconds.items()):
        terminal.note(f"--threads {threads}: {seconds * 1000:.1f} ms for a pass of 1 row and one of 4")
    for name, speedup in found.speedups.items():
        terminal.note(f"--draft {name}: {speedup:.2f}x the speed without it")
    terminal.note(f"Stored in {found.file} for later runs.")
    terminal.write(yaml.safe_dump(config, sort_keys=False))


def _config(settings: "RunnerSettings", tuned: "Tuned") -> dict[str, Any]:
    from localspec.bench.drafts import lasting_name

    given = settings.speculative
    speculative: dict[str, Any] = {"enabled": False}
    if given.method != "none":
        speculative = {"enabled": True, "method": "auto" if given.method == "draft_model" else given.method}
    draft = tuned.draft if tuned.drafts_compared else given.draft and lasting_name(given.draft.ref)
    if draft:
        speculative["draft"] = {
            "path": draft,
            **given.draft_knobs.model_dump(mode="json", exclude_defaults=True),
        }
    elif tuned.drafts_compared or (given.method == "auto" and not given.recommend_draft):
        speculative["draft"] = {"path": "none"}
    knobs = tuned.knobs.model_dump(mode="json", exclude_defaults=True)
    return {
        "models": {"default": "lead", "lead": {"path": lasting_name(settings.target.ref), **knobs}},
        "inference": {"speculative": speculative},
    }
