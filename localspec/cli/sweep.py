"""`localspec sweep`: drafts by draft length by threads."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from localspec.cli import measuring, terminal
from localspec.cli.flags import REQUEST_FLAGS, Flags, JsonOption, option, with_flags
from localspec.cli.progress import Progress, steps
from localspec.errors import ConfigError

if TYPE_CHECKING:
    from localspec.bench.sweeper import SweepRow
    from localspec.config.settings import RunnerSettings
    from localspec.models.ref import ModelRef
    from localspec.session.plan import Plan

_MOST = 256  # threads, and drafted tokens
_HEAD = ["draft", "length", "threads", "tokens/s", "x plain", "repeats", *measuring.DRAFT_COLUMNS]


@with_flags(measuring.SEARCH_FLAGS, REQUEST_FLAGS)
def sweep(
    flags: Flags,
    drafts: Annotated[
        str | None, option("--drafts", "A,B", "Drafts, such as KEY:q8_0,KEY:q4_0. Default: --draft.")
    ] = None,
    lengths: Annotated[str | None, option("--lengths", "N,N", "Default: 1,2,4,6,8,10,12.")] = None,
    thread_counts: Annotated[str | None, option("--thread-counts", "N,N", "Default: --threads.")] = None,
    prompts: measuring.PromptsOption = None,
    repeats: measuring.RepeatsOption = None,
    fresh: Annotated[bool, option("--fresh", "", "Measure again what an earlier sweep saved.")] = False,
    csv: measuring.CsvOption = None,
    plot: measuring.PlotOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure drafts by draft length by threads.

    Every draft has a fixed length. Run an interrupted sweep again and it resumes.
    """
    from localspec.bench import sweeper as sweeping
    from localspec.bench.plots import plot_sweep
    from localspec.bench.workloads import read_prompts
    from localspec.machine import physical_cores
    from localspec.session.plan import Plan

    if thread_counts is not None and "n_threads" in flags.values:
        raise ConfigError("Give --threads or --thread-counts, not both.")
    if drafts is not None and "speculative_config.model" in flags.values:
        raise ConfigError("Give --draft or --drafts, not both.")
    measuring.check_outputs(csv, plot)
    settings, chosen = flags.settings_to_measure(), read_prompts(prompts)
    usual = Plan.of(settings).settings.target.knobs.n_threads or physical_cores()
    grid = sweeping.Grid(
        settings,
        _drafts(drafts, settings),
        sorted(measuring.numbers("--lengths", lengths, sweeping.LENGTHS, most=_MOST)),
        measuring.numbers("--thread-counts", thread_counts, [usual], most=_MOST),
        chosen if prompts else list({prompt.workload: prompt for prompt in chosen}.values()),
        measuring.measured_options(flags, settings),
        repeats or 2,
    )
    plans = grid.fetch(Progress())
    with steps("Sweep") as advance:
        rows = sweeping.sweep(grid, plans, advance, fresh)
    best, records = sweeping.best(rows), list(map(asdict, rows))
    if as_json:
        facts = {"model": settings.target.ref.name, "options": grid.options.model_dump()}
        results = {"repeats": grid.repeats, "rows": records, "best": best and asdict(best)}
        terminal.write_json({**measuring.machine_facts(), **facts, **results})
    else:
        terminal.write_table([_HEAD, *map(_cells, rows)])
        terminal.write(f"\n{_verdict(best, plans)}\n")
    if csv:
        measuring.write_csv(csv, records)
    if plot:
        plot_sweep(records, plot)


def _drafts(names: str | None, settings: "RunnerSettings") -> list["ModelRef"]:
    from localspec.bench.drafts import default_draft
    from localspec.models.ref import resolve

    if names is not None:
        return list({ref.name: ref for ref in (resolve(name.strip()) for name in names.split(","))}.values())
    if draft := default_draft(settings):
        return [draft]
    raise ConfigError("A sweep needs a draft model. Give one or more with --drafts.")


def _cells(row: "SweepRow") -> list[str]:
    setting = [row.draft or "plain", str(row.n_draft or "-"), str(row.threads)]
    return [*setting, *measuring.speed_cells(row), *measuring.draft_cells(row)]


def _verdict(best: "SweepRow | None", plans: "list[Plan]") -> str:
    if best is None:
        return "No setting beat the plain baseline."
    methods = {plan.source.name: plan.source.method for plan in plans if plan.source}
    method = methods.get(str(best.draft), "draft_model")
    return (
        f"Best, at {best.tokens_per_second:.1f} tokens/s and {best.speedup:.2f}x plain: --method {method} "
        f"--draft {best.draft} --n-draft {best.n_draft} --no-adaptive --threads {best.threads}"
    )
