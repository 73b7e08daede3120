"""The heads that `auto` takes unasked: in a model's file, beside it, or in its repository."""

import logging
import re
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path

from localspec.errors import LocalSpecError
from localspec.gguf_header import Header, read_header
from localspec.heads.detect import Draft, head_problem, of_header, own_layers_problem
from localspec.models.fetch import fetch
from localspec.models.long_jobs import Progress
from localspec.models.quants import gguf_files
from localspec.models.ref import ModelRef
from localspec.models.registry import Source

_NAMED = re.compile(r"(?<![a-z])(mtp|assistant)(?![a-z])", re.IGNORECASE)
_PUBLISHED = re.compile(r"(^|/)mtp-", re.IGNORECASE)
_HAVE_ASSISTANTS = ("gemma4",)


def has_own_layers(target: Header) -> bool:
    if not target.count("nextn_predict_layers"):
        return False
    with suppress(LocalSpecError):
        return own_layers_problem("mtp", target, "") is None
    return False


def head_beside(target: Header) -> Path | None:
    """Of the heads that fit, in the model's folder, the one above or one named MTP: the nearest in name."""
    model, found = target.shards[0], list[Path]()
    for folder in (model.parent, model.parent.parent):
        for pattern in ("*.[gG][gG][uU][fF]", "[mM][tT][pP]/*.[gG][gG][uU][fF]"):
            with suppress(OSError):
                found += [path for path in folder.glob(pattern) if _NAMED.search(path.name)]
    found.sort(key=lambda path: (-SequenceMatcher(None, path.name, model.name).ratio(), path))
    return next(filter(lambda path: _fits(path, target), found), None)


def _fits(path: Path, target: Header) -> bool:
    with suppress(LocalSpecError):
        head = read_header(path)
        return of_header(head) == "mtp" and not head_problem(Draft("mtp", True, head), "", target)
    return False


def fetch_published_head(ref: ModelRef, target: Header, progress: Progress | None) -> None:
    """Download the head in the model's repository, if it needs one. A failure costs only speed."""
    if not ref.gguf or target.architecture not in _HAVE_ASSISTANTS or head_beside(target):
        return
    from localspec.models import hub

    try:
        if files := gguf_files(name for name in hub.list_files(ref.gguf) if _PUBLISHED.search(name)):
            file = files[0]  # a publisher's default has the shortest name
            source = Source(ref.gguf.repo, ref.gguf.revision, file)
            fetch(ModelRef(f"{source.repo}:{file}", ref.origin, gguf=source), progress)
    except LocalSpecError as error:
        logging.getLogger("localspec").warning("%s is here, but its head is not. %s", ref.name, error)
