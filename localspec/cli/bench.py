"""`localspec bench`: speed beside the stock engine."""

from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from localspec.cli import measuring, terminal
from localspec.cli.flags import MODEL_FLAGS, REQUEST_FLAGS, Flags, JsonOption, option, with_flags
from localspec.cli.progress import Progress, steps
from localspec.errors import ConfigError

if TYPE_CHECKING:
    from localspec.bench.summary import Row


@with_flags(MODEL_FLAGS, REQUEST_FLAGS)
def bench(
    flags: Flags,
    prompts: measuring.PromptsOption = None,
    repeats: measuring.RepeatsOption = None,
    modes: Annotated[
        str | None, option("--modes", "A,B", "What to compare, baseline first. Default: every engine.")
    ] = None,
    llama_server: Annotated[
        Path | None, option("--llama-server", "PATH", "Also measure this llama-server program.")
    ] = None,
    cold: Annotated[
        int | None, option("--cold", "N", "Time the first token on only N prompts of each workload.")
    ] = None,
    passes: Annotated[
        bool, typer.Option("--passes", help="Time single passes of 1 to 32 rows instead.")
    ] = False,
    cached: Annotated[
        str | None, option("--cached", "N,N", "With --passes: cached tokens. Default: 256.")
    ] = None,
    rows: Annotated[str | None, option("--rows", "N,N", "With --passes: the row counts.")] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Show where a round's time goes instead.")
    ] = False,
    csv: measuring.CsvOption = None,
    plot: measuring.PlotOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure speed beside stock llama-cpp-python.

    Unless told otherwise it decodes greedily, up to 128 tokens for each prompt.
    """
    from localspec.bench.plots import plot_bench

    given: dict[str, object] = {"--cached": cached, "--rows": rows}
    if passes:
        given = {"--prompts": prompts, "--modes": modes, "--llama-server": llama_server, "--plot": plot}
        given["--cold"] = cold
        given |= {flag.name: flags.values.get(flag.key) for flag in REQUEST_FLAGS}
    for name in (name for name, value in given.items() if value is not None):
        raise ConfigError(f"{name} {'cannot be used with' if passes else 'needs'} --passes.")
    others: dict[str, object] = {
        "--passes": passes or None,
        "--modes": modes,
        "--llama-server": llama_server,
        "--plot": plot,
    }
    others |= {"--cold": cold, "--repeats": repeats}
    for name in (name for name, value in others.items() if profile and value is not None):
        raise ConfigError(f"{name} cannot be used with --profile.")
    if cold is not None and cold < 1:
        raise ConfigError(f"--cold must be at least 1, not {cold}.")
    measuring.check_outputs(csv, plot)
    _warn_of_a_slow_baseline()
    if passes:
        report, table, notes = _passes(flags, cached, rows, repeats or 5)
    elif profile:
        report, table, notes = _profile(flags, prompts)
    else:
        report, table, notes = _compare(flags, prompts, modes, repeats or 2, llama_server, cold)
    if as_json:
        terminal.write_json(report)
    else:
        terminal.write_table(table)
        terminal.write("".join(f"{note}\n" for note in ["", *notes]))
    if csv:
        measuring.write_csv(csv, report["rows"])
    if plot:
        plot_bench(report["rows"], plot)


def _warn_of_a_slow_baseline() -> None:
    from localspec.engine import unused_instructions

    if unused := unused_instructions():
        terminal.note(
            f"notice: This llama.cpp was built without {unused}, which this CPU has, so it flatters any "
            "comparison with stock. For a fair one, build it here, as docs/install.md explains."
        )


Outcome = tuple[dict[str, Any], list[list[str]], list[str]]  # for --json, the table, and lines under it


def _compare(
    flags: Flags, path: Path | None, names: str | None, repeats: int, binary: Path | None, cold: int | None
) -> Outcome:
    from localspec.bench.compare import compare, default_modes, open_mode
    from localspec.bench.server import Server, server_modes
    from localspec.bench.server_process import find_binary
    from localspec.bench.summary import summarise
    from localspec.bench.workloads import read_prompts
    from localspec.session.loading import load
    from localspec.session.plan import Plan

    settings, prompts = flags.settings_to_measure(), read_prompts(path)
    options = measuring.measured_options(flags, settings)
    binary = binary and find_binary(binary)
    with ExitStack() as stack:
        loaded = stack.enter_context(closing(load(Plan.of(settings), Progress())))
        chosen = (
            dict.fromkeys(name.strip().lower() for name in names.split(","))
            if names
            else default_modes(loaded, binary is not None)
        )
        served = [name for name in chosen if binary and name in server_modes(loaded)]
        if binary and not served:
            raise ConfigError(f"--llama-server needs one of {', '.join(server_modes(loaded))} in --modes.")
        opened = {
            name: stack.enter_context(closing(open_mode(name, loaded)))
            for name in chosen
            if name not in served
        }
        servers = {}
        for name in served:  # after the others, so that a misspelt mode is refused before the search
            assert binary
            with steps(f"Settings for {name}") as advance:
                servers[name] = stack.enter_context(closing(Server(name, loaded, binary, options, advance)))
        modes = [servers.get(name) or opened[name] for name in chosen]
        with steps("Benchmark") as advance:
            records = compare(loaded, modes, prompts, options, repeats, advance, cold)
        report = {
            **measuring.machine_facts(),
            **loaded.describe(),
            "options": options.model_dump(),
            "repeats": repeats,
        }
    rows = summarise(records, {mode.name: mode.plain for mode in modes})
    report |= {"rows": list(map(asdict, rows)), "records": list(map(asdict, records))}
    searched = {name: server for name, server in servers.items() if server.trials}
    report["server_settings"] = {
        name: {"chosen": server.settings, "tried": list(map(asdict, server.trials))}
        for name, server in searched.items()
    }
    report["server_engine"] = engine = next((server.dialect.engine for server in servers.values()), None)
    head = ["workload", "mode", "tokens/s", f"x {modes[0].name}", "repeats", "first token", "whole"]
    threads = report["target"]["settings"]["n_threads"]
    return (
        report,
        [[*head, *measuring.DRAFT_COLUMNS], *map(_cells, rows)],
        [f"{report['cpu']}, {threads} threads, {len(prompts)} prompts."]
        + [f"The server is {engine}'s."] * bool(engine)
        + [f"{name}, the fastest of {len(one.trials)}: {one.settings}" for name, one in searched.items()],
    )


def _cells(row: "Row") -> list[str]:
    times = f"{row.first_token_seconds:.2f} s", f"{row.whole_speedup:.2f}" if row.whole_speedup else "-"
    return [row.workload, row.mode, *measuring.speed_cells(row), *times, *measuring.draft_cells(row)]


def _passes(flags: Flags, cached: str | None, rows: str | None, repeats: int) -> Outcome:
    from localspec.bench.pass_costs import PROMPT_TOKENS, ROWS, measure_passes
    from localspec.session.fetching import fetch_runnable

    target = flags.settings().target
    lengths, counts = (
        measuring.numbers("--cached", cached, [256], least=0),
        measuring.numbers("--rows", rows, ROWS),
    )
    path = fetch_runnable(target.ref, Progress())
    with steps("Passes") as advance:
        found = measure_passes(path, target.knobs, lengths, counts, repeats, advance)
    table = [["cached", "rows", "ours ms", "stock ms", "x stock", "spread", "of read limit"]]
    for one in found.passes:
        times = [f"{one.ours * 1000:.1f}", f"{one.stock * 1000:.1f}", f"{one.stock / one.ours:.2f}"]
        table.append(
            [str(one.cached), str(one.rows), *times, f"{one.spread:.0%}", f"{found.share_of_limit(one):.0%}"]
        )
    report = {**measuring.machine_facts(), "model": target.ref.name, **asdict(found)}
    report["rows"] = [
        row | {"share_of_limit": found.share_of_limit(one)}
        for row, one in zip(report.pop("passes"), found.passes, strict=True)
    ]
    notes = [
        f"{report['cpu']}, {found.isa}, {found.threads} threads. Limit {found.read_limit / 1e9:.1f} GB/s."
    ]
    if found.prompt:
        ours, stock = (PROMPT_TOKENS / seconds for seconds in (found.prompt.ours, found.prompt.stock))
        notes.append(
            f"A {PROMPT_TOKENS}-token prompt: {ours:.1f} tokens/s, stock {stock:.1f}, {ours / stock:.2f}x."
        )
    return report, table, notes


def _profile(flags: Flags, path: Path | None) -> Outcome:
    from localspec.bench.round_profile import CORES, profile_rounds
    from localspec.bench.workloads import read_prompts
    from localspec.session.loading import load
    from localspec.session.plan import Plan

    settings, prompts = flags.settings_to_measure(), read_prompts(path)
    options = measuring.measured_options(flags, settings)
    with closing(load(Plan.of(settings), Progress())) as loaded, steps("Profile") as advance:
        run, plain, single = profile_rounds(loaded, prompts, options, advance)
    rows, whole = run.steps(), run.seconds / run.rounds
    alone = sum(step.seconds * step.alone for step in rows) / plain.token_seconds()
    projected = {n: [1 / each.token_seconds(n) for each in (run, plain)] for n in (run.threads, *CORES)}
    predicted = 1 / single.token_seconds(run.threads)
    report = {**measuring.machine_facts(), "threads": run.threads, "rows": list(map(asdict, rows))}
    report |= {"alone_over_plain_token": alone, "projected": projected, "predicted_from_one": predicted}
    table = [["step", "ms a round", "share", "steps", "items", "on one thread"]]
    for step in (step for step in rows if step.seconds > whole / 1000):
        counts = f"{step.steps:.0f}", f"{step.items:.0f}", f"{step.alone:.0%}"
        table.append([step.name, f"{step.seconds * 1e3:.2f}", f"{step.seconds / whole:.1%}", *counts])
    notes = [
        f"{report['cpu']}. A round takes {whole * 1e3:.1f} ms, for {run.tokens / run.rounds:.2f} tokens.",
        f"Its time on one thread is {alone:.0%} of a plain token's.",
    ]
    for cores, (speed, slower) in projected.items():
        kind = "measured" if cores == run.threads else "a projection, if memory keeps up"
        notes.append(f"{cores} cores: {speed:.1f} tokens/s, and {slower:.1f} plainly ({kind}).")
    notes.append(f"From one core, the same method predicts {predicted:.1f} tokens/s for {run.threads}.")
    return report, table, notes
