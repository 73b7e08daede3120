"""Compares the plan's estimate with how far the resident set grows, from before loading to full caches."""

import argparse
import json
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil

# The target, its draft, context_length and n_parallel.
CASES = [
    ("smollm2_135m:q8_0", None, 512, 1),
    ("smollm2_135m:q4_0", None, 1024, 4),
    ("smollm2_360m:q4_0", "smollm2_135m:q4_0", 1024, 1),
    ("smollm2_1_7b:q4_k_m", "smollm2_135m:q4_0", 512, 1),
]
UNFILLED = ("smollm2_1_7b:q4_k_m", None, 8192, 4)
TOLERANCE = 0.15


def measure(model: str, draft: str | None, context: int, slots: int, fill: bool) -> dict[str, int]:
    from localspec import Runner

    def peak() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    config = {"model": draft, "adaptive": False} if draft else {"method": "none"}
    before = psutil.Process().memory_info().rss
    with Runner(model, speculative_config=config, context_length=context, n_parallel=slots) as runner:
        loaded = peak()
        prompts = [str(slot) * (context - 24) for slot in range(slots * fill)]  # each digit is a token
        with ThreadPoolExecutor(slots) as pool:
            list(pool.map(lambda prompt: runner.generate(prompt, temperature=0), prompts))
        estimate = runner.describe()["memory"]["total_bytes"]
    return {"estimate": estimate, "loaded": loaded - before, "full": peak() - before}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    if one := parser.parse_args().one:
        print(json.dumps(measure(*one)))
        return
    worst = 0.0
    for case in (*CASES, UNFILLED):
        command = [sys.executable, __file__, "--one", json.dumps([*case, case in CASES])]
        found = {name: size / 1e6 for name, size in json.loads(subprocess.check_output(command)).items()}
        line = f"{case}: estimate {found['estimate']:.0f} MB, peak {found['loaded']:.0f} MB once loaded"
        if case in CASES:
            error = found["estimate"] / found["full"] - 1
            worst = max(worst, abs(error))
            line += f" and {found['full']:.0f} MB when full: {error:+.0%}"
        print(line, flush=True)
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
