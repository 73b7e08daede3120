"""Weights that stay in their file, beside repacked ones and stock llama.cpp: mapped.py GGUF..."""

import statistics
import sys
import time
from pathlib import Path

from localspec.engine.knobs import Knobs
from localspec.engine.llama.model import LlamaModel
from localspec.machine import physical_cores

ROWS, REPEATS = (1, 4, 128), 5
KINDS = {"stock": {"stock_kernels": True}, "mapped": {"repack": False}, "repacked": {"repack": True}}


def seconds(model, rows):
    time.sleep(0.05)  # the threads of the model before spin for a while
    times = []
    for _ in range(1 if rows > 16 else 5):
        started = time.perf_counter()
        model.score(list(range(10, 10 + rows)), 1 if rows > 16 else rows)
        model.rollback(0)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or sys.exit(__doc__)):
        models = [
            LlamaModel(path, Knobs(context_length=256, n_threads=physical_cores()), 16, **how)
            for how in KINDS.values()
        ]
        for rows in ROWS:
            runs = [[seconds(model, rows) for model in models] for _ in range(REPEATS)]
            stock = rows / statistics.median(run[0] for run in runs)
            mapped, repacked = (statistics.median(run[0] / run[at] for run in runs) for at in (1, 2))
            print(f"{path.name}, {rows}: stock {stock:.1f}/s, mapped {mapped:.2f}x, repacked {repacked:.2f}x")
        for model in models:
            model.close()
