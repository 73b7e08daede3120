"""Answers a prompt plainly and speculatively, and finds the first position at which they differ."""

from dataclasses import dataclass

from localspec.bench.modes import Ours
from localspec.config.options import RequestOptions
from localspec.decode.request import Request
from localspec.session.session import Session
from localspec.text.prompt import Messages


@dataclass(frozen=True)
class Comparison:
    tokens: int
    drafted: int
    accepted: int
    difference: str | None


def verify(loaded: Session, prompt: str | Messages, options: RequestOptions) -> Comparison:
    """Both runs start cold and share a seed."""
    plain = loaded.request(prompt, options)
    speculative = loaded.request(prompt, options.merged(seed=plain.sampler.seed))
    for request, methods in ((plain, ()), (speculative, loaded.methods)):
        mode = Ours("verify", loaded, methods)
        mode.prepare(0, cold=True)
        mode.run(request)
    stats = speculative.stats
    counts = stats.completion_tokens, stats.spec_draft_token_num, stats.spec_accept_token_num
    return Comparison(*counts, _first_difference(plain, speculative))


def _first_difference(plain: Request, speculative: Request) -> str | None:
    logits = _first_unequal(plain.row_digests, speculative.row_digests)
    if logits is None:
        return None if plain.tokens == speculative.tokens else "the logits are equal but the tokens are not"
    start = plain.stats.prompt_tokens
    at = _first_unequal(plain.tokens, speculative.tokens)
    if at is None:
        return f"the logits differ from token {logits + 1} on, though the tokens are equal"
    was, now = (
        f"{r.vocabulary.piece(r.tokens[at]).decode(errors='replace')!r} ({r.tokens[at]})"
        for r in (plain, speculative)
    )
    return f"the logits differ from token {logits + 1} on, and token {at - start + 1} is {now}, not {was}"


def _first_unequal(left: list[int] | list[bytes], right: list[int] | list[bytes]) -> int | None:
    return next((i for i, (a, b) in enumerate(zip(left, right, strict=False)) if a != b), None)
