"""The list of commands, and how their failures become exit statuses."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import typer

from localspec.cli import terminal
from localspec.cli.bench import bench
from localspec.cli.listing import list_
from localspec.cli.pull_rm import pull, rm
from localspec.cli.run import BriefHelp, run
from localspec.cli.serve import serve
from localspec.cli.show import check, show
from localspec.cli.sweep import sweep
from localspec.cli.trim import trim
from localspec.cli.tune import tune
from localspec.cli.verify import verify
from localspec.errors import InputError, LocalSpecError

COMMANDS: dict[str, Callable[..., None]] = {
    "run": run,
    "serve": serve,
    "check": check,
    "verify": verify,
    "pull": pull,
    "list": list_,
    "show": show,
    "rm": rm,
    "bench": bench,
    "sweep": sweep,
    "tune": tune,
    "trim": trim,
}


def build_app(only: str | None = None) -> typer.Typer:
    """If `only` names a command, the others are left out, because declaring their flags takes time."""
    app = typer.Typer(
        add_completion=only not in COMMANDS,  # its flags would make a command's --help import pydantic
        add_help_option=False,  # _root has its own: typer's, when not given, imports pydantic
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # plain help, which spares importing rich
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_root)
    for name, command in COMMANDS.items():
        if name == only or only not in COMMANDS:
            app.command(name, cls=BriefHelp if name == "run" else None)(_guarded(command))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import PackageNotFoundError, version

        try:
            print(f"localspec {version('localspec')}")
        except PackageNotFoundError:
            print("localspec (not installed)")
        raise typer.Exit


def _print_help(context: typer.Context, wanted: bool) -> None:
    if wanted:
        print(context.get_help())
        raise typer.Exit


def _root(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version."
    ),
    help: bool = typer.Option(
        False, "-h", "--help", callback=_print_help, is_eager=True, help="Show this message and exit."
    ),
) -> None:
    """Exact speculative decoding for GGUF language models."""


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def guarded(**arguments: Any) -> None:
        terminal.set_up()
        try:
            command(**arguments)
            sys.stdout.flush()
        except (typer.Exit, typer.BadParameter):
            raise
        except KeyboardInterrupt:
            terminal.end_lines()
            raise typer.Exit(130) from None
        except BrokenPipeError:  # the reader has seen enough
            _discard_output()
        except Exception as error:
            if os.environ.get("LOCALSPEC_DEBUG"):
                raise
            terminal.note(f"error: {_explain(error)}")
            _discard_output()
            raise typer.Exit(2 if isinstance(error, InputError) else 1) from None

    return guarded


def _explain(error: Exception) -> str:
    if isinstance(error, LocalSpecError):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return f"Unexpected {type(error).__name__}: {error} (set LOCALSPEC_DEBUG=1 for the traceback)"


def _discard_output() -> None:
    """Python flushes stdout as it exits, and would report a failed write a second time."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
