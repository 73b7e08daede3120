"""Loads and runs damaged GGUFs in this process. Each must give an answer or a short error."""

import argparse
import faulthandler
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from random import Random

from localspec import LocalSpecError

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))


def main() -> None:
    import damaged_models

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1000, help="the first file's")
    parser.add_argument("--frozen", action="store_true", help="start children as a frozen app does: quicker")
    args = parser.parse_args()
    sys.frozen = args.frozen
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as name:
        os.environ["LOCALSPEC_HOME"] = name
        models = damaged_models.originals(Path(name))
        for seed in range(args.seed, args.seed + args.count):
            print(f"\rseed {seed}", end="", file=sys.stderr, flush=True)  # a crash leaves no other trace
            faulthandler.dump_traceback_later(600, exit=True)
            try:
                damaged_models.run_one(Random(seed), models, Path(name))
                outcome = "answered"
            except LocalSpecError as error:
                outcome = "stopped by the trial" if "in a trial" in str(error) else "refused"
                if len(str(error)) > 600 or "\n" in str(error):
                    outcome = "FAILED"
            except Exception as error:
                outcome = "FAILED"
                print(f" {error!r:.200}", file=sys.stderr)
            if outcome == "FAILED":
                print(f"\nseed {seed} failed", file=sys.stderr)
            outcomes[outcome] += 1
    print(f"\n{dict(outcomes)}")
    sys.exit(outcomes["FAILED"] > 0)


if __name__ == "__main__":
    main()
