"""The models that a request may name."""

import logging
from collections.abc import Callable

from localspec.config.build import tiers_of
from localspec.config.layer import normal_key
from localspec.config.settings import RunnerSettings
from localspec.errors import InputError

log = logging.getLogger("localspec")

Catalog = dict[str, RunnerSettings]
"""Settings by model name. The first is the default."""


def build_catalog(
    settings_of: Callable[[str | None], RunnerSettings], config: str | None, model: str | None
) -> Catalog:
    """Every tier of the config file or, without tiers or with a `model`, one model."""
    tiers = [] if config is None else tiers_of(config)
    if model is not None or not tiers:
        settings = settings_of(model)
        named = [tier for tier in tiers if normal_key(tier) == normal_key(model)]
        return {named[0] if named else _public_name(settings, model): settings}
    catalog = {tiers[0]: settings_of(tiers[0])}
    for tier in tiers[1:]:
        try:
            catalog[tier] = settings_of(tier)
        except InputError as error:  # an agent's file may list models that this machine lacks
            log.warning("The tier %s is not served. %s", tier, error)
    return catalog


def _public_name(settings: RunnerSettings, given: str | None) -> str:
    """Never a path."""
    ref = settings.target.ref
    if ref.origin == "file" and ref.path:
        return ref.path.stem
    if ref.origin == "folder" and ref.folder:
        return ref.folder.resolve().name
    return given or ref.name
