"""`localspec pull` and `rm`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from localspec.cli import terminal
from localspec.cli.flags import option
from localspec.cli.model_names import complete_model, complete_stored
from localspec.cli.progress import Progress
from localspec.errors import InputError, LocalSpecError

if TYPE_CHECKING:
    from localspec.models.ref import ModelRef


def pull(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL",
            help="A registry key, key:quant or owner/repo[:quant]. Default: smollm2_1_7b.",
            show_default=False,
            autocompletion=complete_model,
        ),
    ] = None,
    target: Annotated[str | None, option("--target", "MODEL", "The model to convert a head for.")] = None,
) -> None:
    """Download or convert a model or a head, and print its path."""
    from localspec.heads import ORDINARY, obtain, resolve_head
    from localspec.models.fetch import fetch
    from localspec.models.ref import DEFAULT_MODEL, resolve

    ref, progress = resolve(DEFAULT_MODEL if model is None else model), Progress()
    if target is not None:
        head = resolve_head(None, ref, fetch(resolve(target), progress), progress)
        if head is None:
            raise InputError(f"{ref.name} is not a head, so it needs no --target.")
        path = head[1]
    elif (found := obtain(ref, None, progress)).checkpoint and found.method != ORDINARY:
        terminal.note(f"notice: {ref.name} is a head for {found.method}. --target MODEL also converts it.")
        path = found.checkpoint.files[0].parent
    else:
        path = fetch(ref, progress)
        _pull_draft(ref, path, progress)
    terminal.write(f"{path}\n")


def _pull_draft(target: "ModelRef", path: Path, progress: Progress) -> None:
    """A registry key comes with the draft that "auto" would use for it, and any model with its own head."""
    from localspec.gguf_header import read_header
    from localspec.heads import bundled, judge, obtain
    from localspec.models.fetch import fetch
    from localspec.models.universal_draft import suitable_draft

    header = read_header(path)
    if not (target.entry and target.entry.draft):
        bundled.fetch_published_head(target, header, progress)
    if not target.entry or target.entry.path or bundled.has_own_layers(header) or bundled.head_beside(header):
        return
    try:
        draft = suitable_draft(target)
        if draft and judge(target, None).ok and not obtain(draft, None, progress).checkpoint:
            fetch(draft, progress)
    except LocalSpecError as error:
        terminal.note(f"notice: {target.name} is here, but its draft model is not. {error}")


def rm(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL",
            help="Names as `localspec list` shows them.",
            show_default=False,
            autocompletion=complete_stored,
        ),
    ],
) -> None:
    """Delete models that localspec downloaded or converted."""
    from localspec.models.ref import resolve
    from localspec.models.store import remove

    absent = []
    for ref in dict.fromkeys(map(resolve, models)):  # a misspelt name fails before anything is deleted
        removed = remove(ref)
        if not removed:
            absent.append(ref.name)
        for path in removed:
            terminal.write(f"Removed {path}\n")
    if absent:
        raise InputError(f"Nothing is stored for {', '.join(absent)}. See `localspec list`.")
