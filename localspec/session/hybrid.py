"""What speculation asks of a hybrid target: a snapshot of its state for each drafted token."""

import logging

from localspec.config.settings import RunnerSettings
from localspec.engine import trained_context, traits
from localspec.errors import ConfigError
from localspec.gguf_header import Header

log = logging.getLogger("localspec")

_USUAL_DRAFT, _LONGEST_DRAFT = 8, 32  # a snapshot of a 4B model is about 50 MiB


def has_state(header: Header) -> bool:
    """Whether a model is hybrid or recurrent."""
    found = traits(header.architecture)
    return bool(found and (found.hybrid or found.recurrent))


def fit_drafts(settings: RunnerSettings, header: Header) -> tuple[RunnerSettings, int]:
    """Settings whose drafts the target can undo, and the snapshots for that: 0 if it is no hybrid."""
    if not has_state(header):
        return settings, 0
    speculative, knobs, name = settings.speculative, settings.target.knobs, settings.target.ref.name
    context = knobs.context_length or trained_context(header)
    # llama.cpp aborts unless a micro-batch has room for the draft, the token before it and one more.
    most = min(_LONGEST_DRAFT, min(knobs.n_ubatch or knobs.n_batch, knobs.n_batch, context) - 2)
    if most < 1:
        raise ConfigError("hybrid rollback needs n_batch, n_ubatch and context_length of at least 3.")
    wanted = speculative.num_speculative_tokens if speculative.length_given else min(most, _USUAL_DRAFT)
    if wanted > most:
        log.warning("%s can roll back at most %d drafted tokens here, not %d.", name, most, wanted)
    fitted = speculative.model_copy(update={"num_speculative_tokens": min(most, wanted)})
    return settings.model_copy(update={"speculative": fitted}), fitted.num_speculative_tokens
