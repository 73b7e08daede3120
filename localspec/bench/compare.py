"""Runs every mode on every prompt, interleaved so that a change in the machine's speed hits all alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from localspec.bench.modes import Mode, Ours, Sample, Stock
from localspec.bench.server import server_modes
from localspec.bench.server_dialects import MODES
from localspec.bench.workloads import Prompt
from localspec.config.methods import MODEL_FREE
from localspec.config.options import RequestOptions
from localspec.config.validation import did_you_mean
from localspec.decode.request import Request
from localspec.errors import ConfigError
from localspec.session.session import Session
from localspec.text.prompt import Messages


@dataclass(frozen=True)
class Record:
    mode: str
    workload: str
    prompt: int
    turn: int
    repeat: int
    cold: bool  # the prompt was read without help from an earlier reading
    sample: Sample


def open_mode(name: str, loaded: Session) -> Mode:
    ours = {"plain": (), **{method: (method,) for method in loaded.methods}}
    if loaded.methods:
        ours[loaded.describe()["method"]] = loaded.methods
    if model_free := tuple(method for method in loaded.methods if method in MODEL_FREE):
        ours["no-draft"] = model_free
    if loaded.methods:
        ours["chain"] = loaded.methods
    if name in ours:
        return Ours(name, loaded, ours[name], trees=name != "chain")
    if name in ("stock", "stock-lookup"):
        return Stock(loaded, lookup=name != "stock")
    if name in MODES:
        raise ConfigError(f"The mode {name} needs --llama-server{' and a draft model' * ('draft' in name)}.")
    known = ["stock", "stock-lookup", *ours]
    raise ConfigError(
        f"With these settings the modes are {', '.join(known)}, not {name!r}.{did_you_mean(name, known)}"
    )


def default_modes(loaded: Session, with_server: bool = False) -> list[str]:
    others = ["stock", "stock-lookup", *(server_modes(loaded) if with_server else ())]
    return [*others, "plain"] + [loaded.describe()["method"]] * bool(loaded.methods)


def first_request(loaded: Session, prompt: Prompt, options: RequestOptions) -> Request:
    return loaded.request(_messages(prompt.turns[:1], [], options), options)


def check_prompts(loaded: Session, prompts: Sequence[Prompt], options: RequestOptions) -> None:
    """Refuse a bad prompt now, not an hour in."""
    for prompt in prompts:
        first_request(loaded, prompt, options)


def compare(
    loaded: Session,
    modes: Sequence[Mode],
    prompts: Sequence[Prompt],
    options: RequestOptions,
    repeats: int,
    advance: Callable[[int, int], None],
    cold_prompts: int | None = None,
) -> list[Record]:
    """For each prompt, each repeat runs all the modes, in an order that rotates.

    Only the first repeat reads a one-turn prompt afresh, so later repeats cost only their decoding. Each
    repeat has drafters of its own, which never see a prompt twice. `advance(done, total)` reports progress.
    Past the first `cold_prompts` of a workload, a one-turn prompt is read once, untimed, for all the modes.
    """
    check_prompts(loaded, prompts, options)
    records = []
    total = len(prompts) * repeats * len(modes)
    for index, prompt in enumerate(prompts):
        earlier = sum(other.workload == prompt.workload for other in prompts[:index])
        shared = cold_prompts is not None and earlier >= cold_prompts and len(prompt.turns) == 1
        if shared:
            _read_for_all(loaded, modes, _messages(prompt.turns, [], options), options)
        for repeat in range(repeats):
            cold = (repeat == 0 and not shared) or len(prompt.turns) > 1
            seeded = options if options.seed is not None else options.merged(seed=index * repeats + repeat)
            for step in range(len(modes)):
                advance((index * repeats + repeat) * len(modes) + step, total)
                mode = modes[(index + repeat + step) % len(modes)]
                mode.prepare(repeat, cold)
                for turn, sample in enumerate(_converse(loaded, mode, prompt, seeded)):
                    records.append(Record(mode.name, prompt.workload, index, turn, repeat, cold, sample))
    advance(total, total)
    return records


def _read_for_all(
    loaded: Session, modes: Sequence[Mode], prompt: str | Messages, options: RequestOptions
) -> None:
    """A server keeps its own cache, so it still reads the prompt itself."""
    Ours("reader", loaded, ()).run(loaded.request(prompt, options.merged(max_tokens=1)))
    for mode in modes:
        if isinstance(mode, Stock):
            mode.copy_cache_from(loaded.target)


def _converse(loaded: Session, mode: Mode, prompt: Prompt, options: RequestOptions) -> list[Sample]:
    samples: list[Sample] = []
    for turn in range(len(prompt.turns)):
        pieces = (b"".join(map(loaded.target.vocabulary.piece, sample.tokens)) for sample in samples)
        replies = [piece.decode(errors="replace") for piece in pieces]
        samples.append(
            mode.run(loaded.request(_messages(prompt.turns[: turn + 1], replies, options), options))
        )
    return samples


def _messages(turns: Sequence[str], replies: Sequence[str], options: RequestOptions) -> str | Messages:
    texts = [text for pair in zip(turns, [*replies, ""], strict=True) for text in pair][:-1]
    if options.raw:
        return "".join(texts)
    return [{"role": "assistant" if i % 2 else "user", "content": text} for i, text in enumerate(texts)]
