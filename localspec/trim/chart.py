"""Draws coverage against the cost of a draft step."""

from pathlib import Path

import numpy as np

from localspec.storage import atomic_path
from localspec.trim.cost import Cost
from localspec.trim.counts import Shares

_POINTS = 400


def plot_tradeoff(
    path: Path, cost: Cost, expected: Shares, held_out: Shares | None, chosen: int, floor: float
) -> None:
    """`path` ends in .svg or .png. The curves hold the coverage of each size."""
    import matplotlib
    from matplotlib.figure import Figure

    sizes = np.union1d(np.geomspace(1, len(expected) - 1, _POINTS).round().astype(int), [chosen])
    scale, unit = (1e3, "ms, measured") if cost.unit == "seconds" else (1e-6, "MFLOPs, estimated")
    steps = [scale * cost.at(size) for size in sizes]
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "localspec", "font.size": 9}):
        figure = Figure((6.4, 3.8), layout="constrained")
        axes = figure.subplots()
        axes.plot(steps, 100 * expected[sizes], color="#0072b2", label="Expected, by cross-validation")
        if held_out is not None:
            axes.plot(steps, 100 * held_out[sizes], color="#e69f00", label="Held-out replies")
        axes.axhline(100 * floor, color="#555555", linewidth=0.8, linestyle="--", label="Floor")
        point = scale * cost.at(chosen), 100 * expected[chosen]
        axes.plot(*point, "o", color="#d55e00", label=f"Chosen: {chosen:,} tokens")
        axes.set(xlabel=f"Draft step ({unit})", ylabel="Reply tokens covered (%)")
        axes.set_ylim(max(0, min(100 * floor, point[1]) - 25), 101)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower right", frameon=False)
        kind = path.suffix.lower()[1:]
        with atomic_path(path) as partial:
            figure.savefig(partial, format=kind, dpi=150, metadata={"Date": None} if kind == "svg" else None)
