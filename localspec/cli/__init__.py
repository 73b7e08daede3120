"""The `localspec` command.

`--help` must be quick, so modules here import the rest of the package only inside functions.
"""


def main() -> None:
    """Run the command line and exit with its status."""
    try:
        from localspec.cli.app import build_app

        build_app()(prog_name="localspec")
    except KeyboardInterrupt:
        raise SystemExit(130) from None
