"""`localspec serve`: a server of OpenAI's and Anthropic's APIs."""

import functools
import os
import sys
from contextlib import closing, redirect_stderr
from importlib.util import find_spec
from typing import Annotated

from localspec.cli import terminal
from localspec.cli.flags import (
    CACHE_FLAG,
    MODEL_FLAGS,
    PARALLEL_FLAGS,
    REQUEST_FLAGS,
    Flags,
    ModelArgument,
    option,
    with_flags,
)
from localspec.cli.lossy_stream import LossyStream
from localspec.cli.progress import Progress
from localspec.errors import LocalSpecError

KEY_VARIABLE = "LOCALSPEC_API_KEY"
DEFAULT_PARALLEL = 4
_DEFAULTS_OF_REQUESTS = [flag for flag in REQUEST_FLAGS if flag.key != "raw"]  # the route decides that


@with_flags(PARALLEL_FLAGS, [CACHE_FLAG], _DEFAULTS_OF_REQUESTS, MODEL_FLAGS)
def serve(
    flags: Flags,
    model: ModelArgument = None,
    host: Annotated[str | None, option("--host", "ADDRESS", "Where to listen. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, option("--port", "N", "0 takes any free port. Default: 7732.")] = None,
    api_key: Annotated[
        str | None, option("--api-key", "KEY", f"Require this key. Default: ${KEY_VARIABLE}.")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        option("--allow-host", "NAME", "Also answer to this Host, or to any with *. May be repeated."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        option("--allow-origin", "ORIGIN", "Answer web pages of this origin, or * for any. May be repeated."),
    ] = None,
    max_queue: Annotated[
        int | None,
        option("--max-queue", "N", "Requests that may wait for each model; more get 429. Default: 32."),
    ] = None,
    max_body_bytes: Annotated[
        int | None, option("--max-body-bytes", "N", "The largest request. Default: 4194304.")
    ] = None,
    idle_seconds: Annotated[
        float | None,
        option("--idle-seconds", "X", "Unload a model that is unused this long; 0 is never. Default: 600."),
    ] = None,
    max_memory: Annotated[
        float | None,
        option("--max-memory", "GB", "Unload models to keep all within this. Default: 80% of memory."),
    ] = None,
) -> None:
    """Serve OpenAI's and Anthropic's APIs.

    With no MODEL, it serves each tier of the config file, or else every stored model.
    Sampling flags are defaults for requests.
    """
    if not all(map(find_spec, ("starlette", "uvicorn", "prometheus_client"))):
        raise LocalSpecError(
            "serve needs three more packages. Run: pip install starlette uvicorn prometheus-client"
        )

    from localspec.config.validation import Given, validate
    from localspec.server.catalog import ServerSettings, build_catalog, with_stored
    from localspec.server.listen import Server

    own = {
        "host": host,
        "port": port,
        "api_key": api_key,
        "allow_host": allow_host,
        "allow_origin": allow_origin,
        "max_queue": max_queue,
        "max_body_bytes": max_body_bytes,
        "idle_seconds": idle_seconds,
        "max_memory": max_memory,
    }
    given = {
        name: Given(value, "--" + name.replace("_", "-")) for name, value in own.items() if value is not None
    }
    if KEY_VARIABLE in os.environ:
        given.setdefault("api_key", Given(os.environ[KEY_VARIABLE], KEY_VARIABLE))
    settings = validate(ServerSettings, given)
    settings_of = functools.partial(flags.settings, n_parallel=DEFAULT_PARALLEL)
    config, model = flags.values.get("config"), flags.model(model)
    catalog = build_catalog(settings_of, config, model)
    # A draft that is named is for one target.
    if stored := config is None and model is None and "speculative_config.model" not in flags.values:
        catalog = with_stored(catalog, settings_of)

    def announce() -> None:
        terminal.note(f"Serving {', '.join(catalog)} at {server.url}/v1")

    with closing(LossyStream(sys.stderr)) as log, redirect_stderr(log):
        server = Server(catalog, settings, Progress(), announce, terminal.note, stored)
        server.run()
    if server.interrupted:
        raise KeyboardInterrupt
