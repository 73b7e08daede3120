"""`localspec trim`: a smaller vocabulary for a draft model."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from localspec.cli import terminal
from localspec.cli.flags import (
    MODEL_FLAGS,
    PARALLEL_FLAGS,
    REQUEST_FLAGS,
    Flag,
    Flags,
    JsonOption,
    option,
    with_flags,
)
from localspec.cli.progress import Progress, steps
from localspec.config.methods import UNIVERSAL
from localspec.errors import ConfigError, IncompatibleError

if TYPE_CHECKING:
    from localspec.config.settings import ModelSettings, RunnerSettings
    from localspec.trim.counts import Counts

_REPLY_TOKENS, _PARALLEL = 256, 4
_HELP = {
    "model": "The target that answers --prompts. Default: smollm2_1_7b.",
    "seed": "For the search and for sampling. Default: 0.",
    "max_tokens": f"The most tokens in a reply. Default: {_REPLY_TOKENS}.",
    "speculative_config.model": "The draft model to trim. Default: the target's recommended one.",
}


def _shared(keys: str) -> list[Flag]:
    known = {flag.key: flag for flag in (*MODEL_FLAGS, *PARALLEL_FLAGS, *REQUEST_FLAGS)}
    return [known[key]._replace(help=_HELP.get(key, known[key].help)) for key in keys.split()]


_GENERATING = _shared("context_length gpu_layers n_parallel max_tokens temperature system raw")


@with_flags(_shared("model speculative_config.model config n_threads seed"), _GENERATING)
def trim(
    flags: Flags,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")],
    data: Annotated[
        list[Path] | None, option("--data", "FILE", "Chats as JSON or JSON lines, or text. May be repeated.")
    ] = None,
    prompts: Annotated[
        Path | None, option("--prompts", "FILE", "Count the replies of --model to these prompts.")
    ] = None,
    floor: Annotated[
        float, option("--min-coverage", "X", "The least share of reply tokens to cover. Default: 0.9.")
    ] = 0.9,
    weight: Annotated[
        float, option("--coverage-weight", "X", "Of coverage against time saved, from 0 to 1. Default: 0.3.")
    ] = 0.3,
    cost: Annotated[
        str, option("--cost", "NAME", "A draft step's cost: flops (default), or time to measure it.")
    ] = "flops",
    plot: Annotated[
        Path | None,
        option("--plot", "FILE", "The chart, as .svg or .png. Default: the output's name + .svg."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Choose the tokens that a draft model needs for one domain.

    Give the file to --draft-vocab. The draft gets faster, and no output changes.
    """
    from localspec.bench.plots import check_plot
    from localspec.drafters.vocabulary_file import TokenTable
    from localspec.engine import on_engine_thread
    from localspec.gguf_header import read_header
    from localspec.machine import physical_cores
    from localspec.trim.chart import plot_tradeoff
    from localspec.trim.cost import count_flops, measure_seconds
    from localspec.trim.counts import Counts
    from localspec.trim.report import trim_vocabulary

    cost, data = cost.strip().lower(), data or []
    _check_flags(
        flags, bool(data), bool(prompts), {"--min-coverage": floor, "--coverage-weight": weight}, cost
    )
    check_plot(plot)
    sources = [*data, *filter(None, [prompts])]
    _check_files(sources, output, plot)
    settings = flags.settings(n_parallel=_PARALLEL)
    draft, path = _draft(settings, judged=bool(prompts or flags.model()))
    _check_files([path], output, plot)
    header, seed = read_header(path), settings.request.seed or 0
    table, step = TokenTable(header), count_flops(header)
    threads = draft.knobs.n_threads or settings.target.knobs.n_threads or physical_cores()
    if cost == "time":
        knobs = draft.knobs.model_copy(update={"n_threads": threads})
        step = on_engine_thread(lambda: measure_seconds(path, header, knobs))

    counts = Counts(table.size, table.special)
    for file in data:
        _count_file(counts, file, path, threads)
    if prompts:
        _count_generated(counts, prompts, settings, seed, path, threads)
    found = trim_vocabulary(counts, step, table.padded_size, floor=floor, weight=weight, seed=seed)
    table.write(output, found.tokens)

    if plot is None and importlib.util.find_spec("matplotlib"):
        plot = output.with_name(f"{output.name}.svg")
    if plot:
        plot_tradeoff(plot, step, found.expected, found.held_out, len(found.tokens), floor)
    else:
        terminal.note("notice: There is no chart without matplotlib. Install it with: pip install matplotlib")
    report = {**found.report, "file": output, "plot": plot}
    if as_json:
        terminal.write_json(report)
    else:
        terminal.write_table(_lines(report))


def _check_flags(flags: Flags, data: bool, prompts: bool, shares: dict[str, float], cost: str) -> None:
    for name, share in shares.items():
        if not 0 <= share <= 1:
            raise ConfigError(f"{name} takes a share from 0 to 1, such as 0.9, not {share:g}.")
    if cost not in ("flops", "time"):
        raise ConfigError(f"--cost takes flops or time, not {cost!r}.")
    if not data and not prompts:
        raise ConfigError(
            "There is nothing to count. Give --data FILE, or --prompts FILE to generate replies."
        )
    for flag in _GENERATING:
        if flag.key in flags.values and not prompts:
            raise ConfigError(f"{flag.name} is for generating replies, so it needs --prompts.")


def _check_files(sources: list[Path], output: Path, plot: Path | None) -> None:
    """Fail before a download or a long count."""
    for source in sources:
        if not source.exists():
            raise ConfigError(f"Cannot read {source}: there is no such file.")
    taken = {source.resolve() for source in sources}
    for written in filter(None, (output, plot)):
        if written.exists() and not written.is_file():
            raise ConfigError(f"Cannot write {written}: it exists and is not a file. Choose another name.")
        if written.resolve() in taken:
            raise ConfigError(f"{written} is given twice and would be overwritten. Choose another name.")
        taken.add(written.resolve())


def _draft(settings: "RunnerSettings", judged: bool) -> tuple["ModelSettings", Path]:
    from localspec.session.fetching import fetch_runnable
    from localspec.session.plan import Plan

    plan = Plan.of(settings)
    if plan.draft is None:
        raise ConfigError("There is no draft model to trim. Name one with --draft.")
    if judged and not plan.verdict.ok:
        raise IncompatibleError(plan.verdict.reason)
    return plan.draft, fetch_runnable(plan.draft.ref, Progress())


def _count_file(counts: "Counts", file: Path, model: Path, threads: int) -> None:
    from localspec.trim.corpus import read_replies

    progress, size = Progress(), file.stat().st_size
    replies = read_replies(file, lambda done: progress(f"Counting {file.name}", done, size or None))
    counts.add_texts(replies, model, threads)


def _count_generated(
    counts: "Counts", prompts: Path, settings: "RunnerSettings", seed: int, draft: Path, threads: int
) -> None:
    from localspec.bench.workloads import read_prompts
    from localspec.session.fetching import fetched
    from localspec.session.plan import Plan
    from localspec.trim.replies import generate_replies

    conversations = [prompt.turns for prompt in read_prompts(prompts)]
    request = settings.request.merged(max_tokens=settings.request.max_tokens or _REPLY_TOKENS, seed=seed)
    settings = settings.model_copy(update={"request": request})
    universal, texts = UNIVERSAL in fetched(Plan.of(settings), Progress()).methods, []
    with steps("Generating") as advance:
        for done, results in enumerate(generate_replies(settings, conversations, Progress()), 1):
            for result in results:
                if universal:  # the target's ids mean nothing to the draft
                    texts.append(result.reasoning + result.text)
                else:
                    counts.add(result.token_ids)
            advance(done, len(conversations))
    if texts:
        counts.add_texts(texts, draft, threads)


def _lines(report: dict[str, Any]) -> list[tuple[str, str]]:
    scale, unit = (1e3, "ms, measured") if report["cost_unit"] == "seconds" else (1e-6, "MFLOPs, estimated")
    step, whole = scale * report["step_cost"], scale * report["whole_step_cost"]
    held_out = "none: that takes three replies"
    if report["held_out_tokens"]:
        held_out = f"{report['held_out_coverage']:.1%} of {report['held_out_tokens']:,} tokens"
    search = "a full scan, since Optuna is not installed"
    if report["tpe_size"]:
        search = f"TPE found {report['tpe_size']:,} and a full scan {report['scan_size']:,}"
        search += f", with {report['tpe_shortfall']:.4f} more utility"
    return [
        ("Counted", f"{report['counted_tokens']:,} tokens; {report['replies']:,} replies were read"),
        ("Kept", f"{report['size']:,} of {report['whole_size']:,} tokens, a cut of {report['cut']:.1%}"),
        ("Expected coverage", f"{report['coverage']:.1%}"),
        ("Held-out coverage", held_out),
        ("Draft step", f"{step:.4g} instead of {whole:.4g} {unit}: {1 - step / whole:.1%} less"),
        ("Search", search),
        ("Written", ", ".join(str(report[key]) for key in ("file", "plot") if report[key])),
    ]
