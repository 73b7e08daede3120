"""Charts of a benchmark's and a sweep's rows, as `--json` prints them."""

import importlib.util
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from localspec.errors import ConfigError
from localspec.storage import atomic_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Rows = Sequence[Mapping[str, Any]]

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "localspec",  # the same rows give the same file
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}
_MODE_COLOURS = {
    "stock": "#c4c4c4",
    "stock-lookup": "#8a8a8a",
    "server": "#f5d08a",
    "server-draft": "#e69f00",
    "server-ngram": "#b86200",
    "plain": "#a6d3ee",
    "no-draft": "#56a4d9",
    "auto": "#005a9c",
}
_COLOURS = ("#0072b2", "#009e73", "#cc79a7", "#d55e00", "#7b5ea7", "#8c6d31")
_MARKERS = "os^Dv"
_LABEL_LENGTH = 24


def check_plot(path: Path | None) -> None:
    """Fail before a long measurement rather than after it."""
    if path is None:
        return
    if path.suffix.lower() not in (".svg", ".png"):
        raise ConfigError(f"A chart's file must end in .svg or .png, and {path} does not.")
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("Charts need matplotlib. Install it with: pip install matplotlib")


def plot_bench(rows: Rows, path: Path) -> None:
    """Bars of speedup, grouped by workload. Whiskers span the repeats."""
    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    modes = list(dict.fromkeys(row["mode"] for row in rows))
    width = 0.84 / len(modes)
    with _figure(path, min(max(7, 2 + 0.19 * len(rows)), 40)) as figure:
        axes, handles = figure.subplots(), {}
        for index, mode in enumerate(modes):
            colour = _MODE_COLOURS.get(mode, _COLOURS[index % len(_COLOURS)])
            for row in (row for row in rows if row["mode"] == mode and row["speedup"] is not None):
                x = workloads.index(row["workload"]) + (index - (len(modes) - 1) / 2) * width
                low, high = row["speedup_low"] or row["speedup"], row["speedup_high"] or row["speedup"]
                handles[mode] = axes.bar(x, row["speedup"], width * 0.92, color=colour)[0]
                if low != high:
                    axes.vlines(x, low, high, color="#333333", linewidth=0.8)
                axes.annotate(
                    f"{row['speedup']:.1f}",
                    (x, max(high, row["speedup"])),
                    (0, 2),
                    textcoords="offset points",
                    ha="center",
                    size=6.5,
                )
        axes.axhline(1, color="#555555", linewidth=0.8, linestyle="--", zorder=0.9)
        slant: dict[str, Any] = {"rotation": 20, "ha": "right"} if max(map(len, workloads)) > 12 else {}
        axes.set_xticks(range(len(workloads)), list(map(_label, workloads)), **slant)
        axes.set_ylabel(f"Speedup over {modes[0]}")
        axes.margins(x=0.02, y=0.08)
        figure.legend(list(handles.values()), list(handles), loc="outside right upper")


def plot_sweep(rows: Rows, path: Path) -> None:
    """Acceptance and speed against draft length, with each thread count's plain speed as a dashed line."""
    drafts = list(dict.fromkeys(row["draft"] for row in rows if row["draft"]))
    threads = list(dict.fromkeys(row["threads"] for row in rows))
    with _figure(path, 10.5) as figure:
        acceptance, speed = figure.subplots(1, 2)
        handles, labels = [], []
        for place, count in enumerate(threads):
            marker = _MARKERS[place % len(_MARKERS)]
            suffix = f", {count} thread{'s' * (count != 1)}"
            for index, draft in enumerate([*drafts, None]):
                chosen = [row for row in rows if (row["draft"], row["threads"]) == (draft, count)]
                chosen.sort(key=lambda row: row["n_draft"])
                lengths = [row["n_draft"] for row in chosen]
                style: dict[str, Any] = {"marker": marker, "color": _COLOURS[index % len(_COLOURS)], "ms": 4}
                if draft:
                    acceptance.plot(lengths, [row["accept_rate"] for row in chosen], **style)
                    handles += speed.plot(lengths, [row["tokens_per_second"] for row in chosen], **style)
                else:
                    level, style["color"] = chosen[0]["tokens_per_second"] or 0, "#555555"
                    handles.append(speed.axhline(level, linestyle="--", **style))
                labels.append(_label(Path(draft).name if draft else "plain") + suffix)
        for axes, title in ((acceptance, "Share of drafted tokens accepted"), (speed, "Tokens per second")):
            axes.set(xlabel="Draft length", ylabel=title)
            axes.set_xticks(sorted({row["n_draft"] for row in rows if row["draft"]}))
        acceptance.set_ylim(0, 1.02)
        speed.set_ylim(0, 1.08 * max(row["tokens_per_second"] or 1 for row in rows))
        figure.legend(handles, labels, loc="outside right upper")


def _label(text: str) -> str:
    text = "".join(character if character.isprintable() else "?" for character in text)
    half = _LABEL_LENGTH // 2
    return text if len(text) <= _LABEL_LENGTH else f"{text[:half]}…{text[1 - half :]}"


@contextmanager
def _figure(path: Path, width: float) -> Iterator["Figure"]:
    check_plot(path)
    import matplotlib
    from matplotlib.figure import Figure

    kind = path.suffix.lower()[1:]
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, 3.8), layout="constrained")
        yield figure
        with atomic_path(path) as partial:
            figure.savefig(partial, format=kind, dpi=150, metadata={"Date": None} if kind == "svg" else None)
