"""Repeats the reply of a receipt, and says why if it comes out otherwise."""

from contextlib import closing
from dataclasses import dataclass
from typing import Literal

from localspec.bench.receipt import Receipt, hashes_of, settings_of
from localspec.config.settings import RunnerSettings
from localspec.decode.request import Request
from localspec.engine import NUMERICS, Watch, on_engine_thread
from localspec.errors import ConfigError, InputError, brief
from localspec.gguf_header import read_header
from localspec.models.fetch import local_path
from localspec.models.long_jobs import Progress
from localspec.models.ref import resolve
from localspec.session.fetching import fetched
from localspec.session.loading import load
from localspec.session.plan import Plan
from localspec.session.session import Session
from localspec.text.prompt import Tokenized
from localspec.text.reasoning import Stage


@dataclass(frozen=True)
class Verdict:
    """Everything is None if the replay matches."""

    cause: Literal["numerics", "file", "settings", "output"] | None = None
    difference: str | None = None
    position: int | None = None  # of the first token of the reply that differs, counted from 1


def recorded_model(receipt: Receipt) -> str:
    """Its model's name. A receipt may be a stranger's, so it can start a download only from the registry."""
    try:
        ref = resolve(receipt.model)
        if ref.origin == "registry" or local_path(ref):
            return receipt.model
    except InputError:
        pass
    raise ConfigError(f"The receipt's model, {receipt.model[-200:]!r}, is not here. Give its file with -m.")


def replay(receipt: Receipt, settings: RunnerSettings, progress: Progress | None = None) -> Verdict:
    """Answer the receipt's prompt with `settings`, as far as the first difference."""
    other = f"other numerics: the receipt has {receipt.numerics}, and this localspec has {NUMERICS}."
    renumbered = Verdict("numerics", f"{other} Replay it with the localspec that wrote it.")
    if receipt.numerics > NUMERICS:
        return renumbered
    plan = fetched(Plan.of(settings), progress)
    with closing(Watch(read_header(plan.path).shards)) as files:
        hashes = hashes_of(files)
    if hashes != receipt.sha256:
        here, there = (" + ".join(each[:12] for each in side[:9]) for side in (hashes, receipt.sha256))
        return Verdict(
            "file",
            f"another file: {plan.path} has the SHA-256 {here}, and the receipt's model has {there}. "
            "Give that one with -m.",
        )
    if plan.embeds:
        raise ConfigError(f"The receipt is damaged: {plan.path} is an embedding model, which gives no reply.")
    with closing(load(plan, progress)) as loaded:
        found = _first_difference(receipt, _answer(loaded, receipt))
        if not found:
            return Verdict()
        if receipt.numerics != NUMERICS:  # most replies keep their bits from one to the next
            return renumbered
        position, what = found
        sides = {"receipt": receipt.portable, "replay": loaded.promises.now().portable}
        if loose := " and the ".join(side for side, portable in sides.items() if not portable):
            what += f" Not portable, so the bits may depend on the machine: the {loose}."
        if changed := _changed_settings(loaded, receipt):
            return Verdict("settings", f"other settings: {changed}. So {what}", position)
        return Verdict("output", what, position)


def _answer(loaded: Session, receipt: Receipt) -> Request:
    if (largest := max(receipt.prompt_token_ids)) >= loaded.target.n_vocab:
        raise ConfigError(f"The receipt is damaged: its model has no token {largest}. Get a fresh copy.")
    prompt = Tokenized()
    prompt.tokens = receipt.prompt_token_ids
    prompt.stage = Stage[receipt.reasoning.upper()] if receipt.reasoning else None
    request, decoder = loaded.request(prompt, loaded.settings.request), loaded.decoder()
    while not request.finish_reason and not _differs_at(receipt, request, request.generated - 1):
        on_engine_thread(lambda: decoder.advance(request), lambda: loaded.interrupt(True))
    return request


def _differs_at(receipt: Receipt, request: Request, at: int) -> str | None:
    if at < 0:
        return None
    if at >= len(receipt.token_ids):
        return f"the receipt ends after token {len(receipt.token_ids)}, and the replay goes on."
    was, now = receipt.token_ids[at], request.tokens[len(receipt.prompt_token_ids) + at]
    if request.row_digests[at].hex() != receipt.row_digests[at]:
        return f"the logits first differ at token {at + 1}."
    return None if now == was else f"token {at + 1} is {now}, not {was}, though its logits are equal."


def _first_difference(receipt: Receipt, request: Request) -> tuple[int | None, str] | None:
    for at in range(request.generated):
        if what := _differs_at(receipt, request, at):
            return at + 1, what
    if request.generated < len(receipt.token_ids):
        return (
            request.generated + 1,
            f"the replay ends after token {request.generated}, and the receipt goes on.",
        )
    result = request.chunks[-1].result
    assert result
    for name in ("logits_digest", "text"):
        if getattr(result, name) != getattr(receipt, name):
            return None, f"the tokens and their logits are equal, but the receipt has another {name}."
    return None


def _changed_settings(loaded: Session, receipt: Receipt) -> str:
    then = receipt.settings | dict(receipt.options)
    now = settings_of(loaded.target.knobs) | dict(loaded.settings.request)
    for kind, path in loaded.target.kernel_paths()["tensor_types"].items():
        if "tiles" not in path or "tiles" not in receipt.kernels.get(
            kind, ""
        ):  # all tiles give the same bits
            name = f"the kernel for {kind}"
            then[name], now[name] = receipt.kernels.get(kind), path
    changed = [name for name in then if then[name] != now[name] and name != "prediction"]
    return "; ".join(f"{name} is {brief(now[name])}, not {brief(then[name])}" for name in changed)
