"""The `localspec` command.

`--help` must be quick, so modules here import the rest of the package only inside functions.
"""

import os
import sys


def main() -> None:
    """Run the command line and exit with its status."""
    try:
        from localspec.cli.app import build_app
        from localspec.cli.model_names import complete_in_bash

        app = build_app(sys.argv[1] if len(sys.argv) > 1 else None)
        if os.environ.get("_LOCALSPEC_COMPLETE") == "complete_bash":
            complete_in_bash(lambda: app(prog_name="localspec"))
        else:
            app(prog_name="localspec")
    except KeyboardInterrupt:
        raise SystemExit(130) from None
