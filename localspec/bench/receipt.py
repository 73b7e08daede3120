"""A receipt: the record of one reply, with all that another machine needs to repeat it."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from localspec.config.options import RequestOptions
from localspec.config.validation import Checked, Given, validate
from localspec.decode.request import Request
from localspec.decode.result import Result
from localspec.engine import Knobs, Watch, least_context
from localspec.errors import ConfigError, SettingError, brief
from localspec.session.defaults import USER
from localspec.session.session import Session
from localspec.storage import atomic_path, read_up_to
from localspec.text.reasoning import Stage

FORMAT, VERSION = "localspec receipt", 1
MAX_BYTES = 64 * 2**20
_OF_THE_MACHINE = ("n_threads", "use_mlock")

Tokens = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Receipt(Checked):
    """The fields of the file, in its order."""

    format: str = FORMAT
    version: int = VERSION
    numerics: Annotated[int, Field(ge=1, lt=2**31)]
    exact: bool
    portable: bool
    model: str  # only a way to find the file
    sha256: Annotated[list[Sha256], Field(min_length=1)]  # of each shard
    settings: dict[str, Any]  # the knobs in force
    kernels: dict[str, str]  # how each type of matrix was multiplied
    options: RequestOptions  # with the seed that was used
    text: str
    logits_digest: Digest
    reasoning: str | None  # the name of the `Stage` at which the prompt ends
    prompt_token_ids: Tokens
    token_ids: Tokens
    row_digests: list[Digest]  # of the logits behind each token

    @field_validator("settings")
    @classmethod
    def _as_knobs(cls, value: dict[str, Any]) -> dict[str, Any]:
        return settings_of(validate(Knobs, {name: Given(item, name) for name, item in value.items()}))

    @field_validator("reasoning")
    @classmethod
    def _a_stage(cls, value: str | None) -> str | None:
        if value is not None and value.upper() not in Stage.__members__:
            raise ValueError(f"cannot be {brief(value)}.")
        return value

    @field_validator("options")
    @classmethod
    def _seeded(cls, value: RequestOptions) -> RequestOptions:
        if value.seed is None:
            raise ValueError("has no seed.")
        return value


def settings_of(knobs: Knobs) -> dict[str, Any]:
    return {name: value for name, value in knobs if name not in _OF_THE_MACHINE}


def hashes_of(files: Watch) -> list[str]:
    digests = [hashlib.sha256() for _ in files.identities]
    with files.reading():
        for shard, digest in enumerate(digests):
            for block in files.contents(shard):
                digest.update(block)
    return [digest.hexdigest() for digest in digests]


def receipt_for(loaded: Session, request: Request, result: Result) -> Receipt:
    """The receipt of a finished request. It reads the whole model."""
    ref, target = loaded.settings.target.ref, loaded.target
    settings = settings_of(target.knobs)
    if loaded.plan.context_source != USER:  # a machine with less memory must be able to replay it
        needed = max(least_context(target.header), len(request.tokens) + 1)
        settings["context_length"] = min(target.context_length, needed)
    return Receipt(
        numerics=result.numerics,
        exact=result.exact,
        portable=result.portable,
        model=str(target.path) if ref.origin in ("file", "folder") else ref.name,
        sha256=hashes_of(target.files),
        settings=settings,
        kernels=target.kernel_paths()["tensor_types"],
        options=request.options.merged(seed=request.sampler.seed, prediction=None),
        text=result.text,
        logits_digest=result.logits_digest,
        reasoning=None if request.stage is None else request.stage.name.lower(),
        prompt_token_ids=request.tokens[: result.stats.prompt_tokens],
        token_ids=result.token_ids,
        row_digests=[digest.hex() for digest in request.row_digests],
    )


def write_receipt(path: Path, receipt: Receipt) -> None:
    """As JSON with a line for each field, so that two receipts can be compared by eye."""
    lines = (f'  "{name}": {json.dumps(value)}' for name, value in receipt.model_dump().items())
    with atomic_path(path) as unfinished:
        unfinished.write_bytes(("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read_receipt(path: Path) -> Receipt:
    data = read_up_to(path, MAX_BYTES, "the receipt")
    again = "`localspec run --receipt FILE` writes one."
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        raise ConfigError(f"{path} is not a receipt, or is damaged: it is not JSON. {again}") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ConfigError(f"{path} is not a receipt. {again}")
    if (version := fields.get("version")) != VERSION:
        raise ConfigError(
            f"{path} is a receipt of version {brief(version)}, and this localspec reads {VERSION}. "
            "Replay it with the localspec that wrote it."
        )
    try:
        receipt = Receipt.model_validate(fields)
    except SettingError as error:
        raise ConfigError(f"The receipt {path} is damaged: {error} Get a fresh copy.") from None
    if len(receipt.row_digests) != len(receipt.token_ids):
        raise ConfigError(
            f"The receipt {path} is damaged: it needs a digest for each token. Get a fresh copy."
        )
    return receipt
