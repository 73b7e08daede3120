"""The server's own settings, and the catalog of models that a request may name."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import Field, field_validator

from localspec.config.build import tiers_of
from localspec.config.layer import normal_key
from localspec.config.settings import RunnerSettings
from localspec.config.validation import Checked, brief
from localspec.errors import InputError
from localspec.heads import require_runnable
from localspec.models.store import list_models
from localspec.server.api_errors import log

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*]+")
_HOST = re.compile(r"\*|[\w.-]+|\[[0-9a-f:.]+\]")

Catalog = dict[str, RunnerSettings]
"""Settings by model name. The first is the default."""


class ServerSettings(Checked):
    """Where the server listens, whom it answers, and its limits."""

    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 7732  # 0: any free port
    api_key: str | None = Field(default=None, repr=False)
    allow_host: tuple[str, ...] = ()
    allow_origin: tuple[str, ...] = ()
    max_queue: Annotated[int, Field(ge=0)] = 32  # for each model, beyond its n_parallel
    max_body_bytes: Annotated[int, Field(ge=1)] = 4 * 2**20
    idle_seconds: Annotated[float, Field(ge=0)] = 600  # 0: never unload a model for being idle
    max_memory: Annotated[float, Field(gt=0)] | None = None  # GB for all loaded models

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: str | None) -> str | None:
        if key is not None and not re.fullmatch(r"[!-~]+", key := key.strip()):
            raise ValueError("must be one or more ASCII characters, without spaces.")
        return key

    @field_validator("allow_host")
    @classmethod
    def _host_names(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        names = tuple(host_name(name) for name in given)
        for written, name in zip(given, names, strict=True):
            if not _HOST.fullmatch(name):
                raise ValueError(f"must be a name such as desk.local, or *, not {brief(written)}.")
        return names

    @field_validator("allow_origin")
    @classmethod
    def _origins(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        origins = tuple(origin.strip().lower().removesuffix("/") for origin in given)
        for written, origin in zip(given, origins, strict=True):
            if not _ORIGIN.fullmatch(origin):
                raise ValueError(
                    f"must be an origin such as http://localhost:3000, or *, not {brief(written)}."
                )
        return origins


def host_name(header: str) -> str:
    """The value of a Host header, without its port."""
    return re.sub(r":[0-9]*$", "", header.strip().lower()).removesuffix(".")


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


def with_stored(catalog: Catalog, settings_of: Callable[[str | None], RunnerSettings]) -> Catalog:
    """`catalog`, and then every model on this machine that can run, by the name that `list` shows."""
    stored: Catalog = {}
    for model in list_models():
        if (
            model.path
            and not model.problem
            and model.name not in catalog
            and not Path(model.name).is_absolute()
        ):
            with suppress(InputError):  # a head, or a damaged file
                require_runnable(model.path, or_embed=True)
                stored[model.name] = settings_of(model.name)
    return catalog | stored


def _public_name(settings: RunnerSettings, given: str | None) -> str:
    """Never a path."""
    ref = settings.target.ref
    if ref.origin == "file" and ref.path:
        return ref.path.stem
    if ref.origin == "folder" and ref.folder:
        return ref.folder.resolve().name
    return given or ref.name
