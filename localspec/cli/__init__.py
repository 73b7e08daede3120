"""The `localspec` command.

`--help` must be quick, so modules here import the rest of the package only inside functions.
"""

import gc
import os
import sys

_WHILE_STARTING, _WHILE_RUNNING = (
    1_000_000,
    50_000,
)  # new objects between collections; imports leave no garbage


def resume_collecting() -> None:
    """Call once `run` has loaded. What it has made by then lasts, so no collection need look at it."""
    if gc.get_threshold()[0] == _WHILE_STARTING:
        gc.freeze()
        gc.set_threshold(_WHILE_RUNNING)


def main() -> None:
    """Run the command line and exit with its status."""
    command = sys.argv[1] if len(sys.argv) > 1 else None
    if command == "run":  # where the time to the first token counts most
        gc.set_threshold(_WHILE_STARTING)
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's threads would spin while the model loads
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # finding them reads every package's metadata
    try:
        from localspec.cli.app import build_app
        from localspec.cli.model_names import complete_in_bash

        app = build_app(command)
        if os.environ.get("_LOCALSPEC_COMPLETE") == "complete_bash":
            complete_in_bash(lambda: app(prog_name="localspec"))
        else:
            app(prog_name="localspec")
    except KeyboardInterrupt:
        raise SystemExit(130) from None
