"""`localspec list`: what is here, what can be had, and what suits this machine."""

import logging
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from localspec.cli import terminal
from localspec.cli.flags import JsonOption
from localspec.errors import LocalSpecError

if TYPE_CHECKING:
    from localspec.models.store import Listing

_RECOMMENDED = 3
_SCALE, _BESIDE = 1.15, 0.6e9  # a model's need over its file's size: for a draft, a short context and Python
_COLUMNS = "NAME", "LOCAL", "SIZE", "QUANT", "FITS", "CAN", "GOOD FOR", "DRAFT"
_CAN = {"thinking": "think", "tools": "tools", "embedding": "embed", "rerank": "rerank"}


def list_(
    everything: Annotated[bool, typer.Option("--all", "-a", help="Show each family's variants too.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List the models here and those that can be had."""
    from localspec.machine import free_bytes, memory_bytes
    from localspec.models.store import list_models

    listed, free, total = list_models(), free_bytes(), memory_bytes()
    models = [_facts(model, free, total) for model in listed]
    ranked = sorted(
        (each.entry.rank, at)
        for at, each in enumerate(listed)
        if each.entry.rank and each.origin == "registry"
    )
    recommended = [models[at] for _, at in ranked if models[at]["fits"] == "yes"][:_RECOMMENDED]
    if as_json:
        terminal.write_json([model | {"recommended": model in recommended} for model in models])
        return
    here = [model for model in models if model["present"] and model not in recommended]
    others = [model for model in models if not model["present"] and model not in recommended]
    shown = [model for model in others if everything or not model["variant_of"]]
    groups = {
        f"Recommended for the {terminal.size_text(free)} of memory that are free": recommended,
        "On this machine": here,
        "To download": shown,
    }
    rows: list[tuple[str, ...] | str] = [_COLUMNS]
    for title, group in groups.items():
        rows += [f"\n{title}:", *map(_row, group)] if group else []
    terminal.write_table(rows)
    if folded := len(others) - len(shown):
        terminal.write(f"\n--all adds {folded} other sizes and variants. NAME:q4_k_m picks a quantisation.\n")
    for model in listed:
        if model.problem:
            terminal.note(f"notice: {model.problem}")


def _facts(model: "Listing", free: int, total: int) -> dict[str, Any]:
    from localspec.config.build import from_keywords
    from localspec.config.head_methods import HEAD_METHODS
    from localspec.gguf_header import read_header
    from localspec.session.abilities import abilities
    from localspec.session.plan import LOOKUPS, Plan

    entry, can, drafter = model.entry, list(model.entry.can), None
    logging.disable(logging.WARNING)  # a run will say what it has to
    with suppress(LocalSpecError):
        if model.path and not model.problem:
            can = [each for each in abilities(read_header(model.path)) if each in _CAN]
        plan = Plan.of(from_keywords(model.name, {"method": "auto"}, {}))
        drafter = plan.drafts_with
    logging.disable(logging.NOTSET)
    is_head = model.architecture in HEAD_METHODS
    needed = _SCALE * (model.size_bytes or 0) + _BESIDE
    return {
        **{name: value for name, value in vars(model).items() if name != "entry"},
        "present": model.present,
        "draft": drafter if drafter != LOOKUPS and drafter and plan.draft else None,
        "drafts_with": drafter,
        "good_for": entry.good_for or (f"drafting: {model.architecture}" if is_head else None),
        "can": can,
        "fits": model.size_bytes
        and ("yes" if needed <= free else "tight" if needed <= 0.85 * total else "no"),
        "variant_of": entry.variant_of,
    }


def _row(model: dict[str, Any]) -> tuple[str, ...]:
    unusable = "needs Ollama" if model["needs_ollama"] else "damaged"
    local = unusable if model["problem"] else "yes" if model["present"] else "no"
    size = terminal.size_text(model["size_bytes"]) if model["size_bytes"] else None
    can = ",".join(word for name, word in _CAN.items() if name in model["can"])
    cells = (
        model["name"],
        local,
        size,
        model["quant"],
        model["fits"],
        can,
        model["good_for"],
        model["drafts_with"],
    )
    return tuple(cell or "-" for cell in cells)
