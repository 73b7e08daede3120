"""Runs the fuzzers in tests/ for longer than CI does, each in its own process."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def targets() -> list[str]:
    """The pytest id of every test whose name starts with `test_fuzz_`."""
    return [
        f"{path.relative_to(ROOT).as_posix()}::{name}"
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        for name in re.findall(r"^def (test_fuzz_\w+)", path.read_text(encoding="utf-8"), re.MULTILINE)
    ]


def run(target: str, seconds: float, seed: int) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        progress = Path(folder, "seed")
        settings = {"SECONDS": seconds, "SEED": seed, "PROGRESS": progress}
        env = os.environ | {f"LOCALSPEC_FUZZ_{name}": str(value) for name, value in settings.items()}
        command = [sys.executable, "-m", "pytest", "-qsx", "--tb=short", target]
        print(target, flush=True)
        passed = subprocess.run(command, cwd=ROOT, env=env, check=False).returncode == 0
        if not passed and progress.exists():
            print(f"Repeat it with: --seed {progress.read_text()} --seconds 0", flush=True)
        return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the targets' names (default: every target)")
    parser.add_argument("--seconds", type=float, default=60, help="for each case of a target; 0 is as in CI")
    parser.add_argument("--seed", type=int, default=1_000_000, help="the first round's; CI starts at 0")
    parser.add_argument("--list", action="store_true", help="only name the targets")
    args = parser.parse_args()
    chosen = [target for target in targets() if any(name in target for name in args.names or [""])]
    if not chosen:
        parser.error("no target has such a name: see --list")
    if args.list:
        print("\n".join(chosen))
    elif failed := [target for target in chosen if not run(target, args.seconds, args.seed)]:
        sys.exit("Failed: " + ", ".join(failed))


if __name__ == "__main__":
    main()
