"""The step of a plan that weighs it against memory. No choice made here changes a bit."""

import logging
from dataclasses import replace
from itertools import takewhile

from localspec.engine import EMBEDDING_CONTEXT, least_context, why_rows_cannot_mix
from localspec.errors import ConfigError
from localspec.gguf_header import Header, read_header
from localspec.models import own_settings
from localspec.models.fetch import local_path
from localspec.models.gate import embeds_in_pieces
from localspec.session import hybrid, memory
from localspec.session.defaults import USER
from localspec.session.memory import Memory, gigabytes
from localspec.session.plan import Plan

log = logging.getLogger("localspec")

_FREE_SHARE = 0.9  # of free memory that a context chosen by us may fill
_PAGED_SHARE = 0.5  # of that, beside weights that are paged


def estimate(plan: Plan, free: int) -> Memory:
    """For the files that are here, with the context that `free` bytes allow."""
    return _estimate(plan, *_shape(plan, free)[:2]) if _headers(plan) else Memory()


def context_length(plan: Plan, free: int) -> int:
    """The one that loading would choose, for a target whose file is here."""
    return _shape(plan, free)[0]


def mapped_bytes(plan: Plan) -> int:
    return sum(header.weight_bytes for header in _headers(plan))


def fitted(plan: Plan, free: int) -> Plan:
    """A fetched plan with its context, slots and `repack` settled for `free` bytes, or a refusal."""
    settings, (context, slots, source) = plan.settings, _shape(plan, free)
    knobs, name, needed = settings.target.knobs, settings.target.ref.name, _estimate(plan, context, slots)
    if plan.repack and needed.total > free and not plan.on_gpu:
        if lighter := plan.without_recommended_draft("Memory is short."):
            return fitted(lighter, free)
        short = f"{name} needs {gigabytes(needed.total)} of memory, and {gigabytes(free)} are free."
        if needed.total - needed.weights > free:
            times = f" or n_parallel ({slots})" if slots > 1 else ""
            raise ConfigError(f"{short} Lower context_length ({context}){times}, or quantise the cache.")
        if knobs.use_mlock:
            raise ConfigError(f"{short} Turn use_mlock off, or lower context_length ({context}).")
        log.warning("%s Its weights stay in their file, which is slower and gives the same reply.", short)
        return fitted(replace(plan, repack=False), free)
    short_for_agents = slots < settings.n_parallel or context < memory.AGENT_CONTEXT
    if settings.agent_memory and source == "memory" and short_for_agents:
        log.warning("Memory limits %s to context_length %d and n_parallel %d.", name, context, slots)
    target = settings.target.model_copy(
        update={"knobs": knobs.model_copy(update={"context_length": context})}
    )
    settings = settings.model_copy(update={"target": target, "n_parallel": slots})
    return replace(plan, settings=settings, context_source=source)


def _headers(plan: Plan) -> list[Header]:
    """The target's and then that of a draft or head with a file of its own, as far as they are here."""
    if plan.file:
        paths = [plan.file, plan.source.path if plan.source and plan.draft else None]
    else:
        paths = [local_path(model.ref) for model in (plan.settings.target, plan.draft) if model]
    return [read_header(path) for path in takewhile(bool, paths) if path]


def _shape(plan: Plan, free: int) -> tuple[int, int, str]:
    """The context, n_parallel, and what decided the context."""
    settings, header = plan.settings, _headers(plan)[0]
    slots, embeds = settings.n_parallel, plan.embeds
    if given := settings.target.knobs.context_length:
        return given, 1 if embeds else slots, USER
    own, source = own_settings.context_length(settings.target.ref, header)
    if embeds:
        return min(own, EMBEDDING_CONTEXT), 1, source if own <= EMBEDDING_CONTEXT else "default"
    least = min(own, least_context(header))
    if settings.least_context or plan.on_gpu:  # a GPU's cache is not lazy, and its memory is not known
        return least, slots, source if least == own else "default"
    room = min(int(_FREE_SHARE * free), settings.agent_memory or free)
    if settings.agent_memory:
        shapes = memory.shapes_for_agents(own, least, slots, slots if settings.n_parallel_given else 1)
    else:
        shapes = [(context, slots, 1.0) for context in memory.contexts(own, least)]

    def fits(context: int, count: int, share: float) -> bool:
        needed = _estimate(plan, context, count)
        spare = room - needed.weights if plan.repack else _PAGED_SHARE * room
        return needed.total - needed.weights <= share * spare

    context, count, _ = next((shape for shape in shapes if fits(*shape)), shapes[-1])
    if (context, count) == shapes[0][:2]:
        return context, count, source if context == own else "default"
    return context, count, "memory"


def _estimate(plan: Plan, context: int, slots: int) -> Memory:
    headers, knobs = _headers(plan), plan.settings.target.knobs.model_copy(update={"context_length": context})
    if why_rows_cannot_mix(knobs, headers[0], slots) or hybrid.has_state(headers[0]) or plan.exact_on_gpu:
        slots = 1
    whole = plan.embeds and not embeds_in_pieces(headers[0])
    total = memory.of_model(headers[0], knobs, context, slots, context if whole else 0, plan.snapshots)
    if len(headers) > 1 and (draft := plan.source or plan.draft):
        own = draft.knobs.context_length or min(context, plan.settings.speculative.max_model_len or context)
        total = total.plus(memory.of_model(headers[1], draft.knobs, own, slots))
    return total
