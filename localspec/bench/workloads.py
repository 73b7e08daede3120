"""Reads a benchmark's prompts."""

import json
from dataclasses import dataclass
from pathlib import Path

from localspec.encoding import decode_text
from localspec.errors import PromptError
from localspec.storage import read_up_to

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
SIZE_LIMIT = 16 << 20
DEFAULT_WORKLOAD = "prompts"
OVERALL = "overall"


@dataclass(frozen=True)
class Prompt:
    """The user's turns of one conversation. The model's own replies go between them."""

    workload: str
    turns: tuple[str, ...]


def read_prompts(path: Path | None = None) -> list[Prompt]:
    """JSON objects with `prompt` or `turns` and perhaps `workload`, as lines or an array; or plain lines."""
    path = path or BUILT_IN
    data = read_up_to(path, SIZE_LIMIT, "the prompts", PromptError)
    text = decode_text(data).replace("\r\n", "\n").replace("\r", "\n")
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith(("{", "[{"))
    if is_json:
        prompts = [_prompt(record, f"{path}, line {line}") for line, record in _records(text, path)]
    else:
        prompts = [Prompt(DEFAULT_WORKLOAD, (line.strip(),)) for line in text.split("\n") if line.strip()]
    if not prompts:
        raise PromptError(f'{path} holds no prompts. Give one on each line, such as {{"prompt": "Hello"}}.')
    return prompts


def _records(text: str, path: Path) -> list[tuple[int, object]]:
    """Every top-level value with its line, and the items of those that are arrays."""
    records: list[tuple[int, object]] = []
    decoder, at, line = json.JSONDecoder(), 0, 1
    while at < len(text):
        end = at + 1
        if text[at] not in " \t\n\ufeff":
            try:
                value, end = decoder.raw_decode(text, at)
            except json.JSONDecodeError as error:
                raise PromptError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
            except (RecursionError, ValueError):
                raise PromptError(f"{path}, line {line}: the JSON is too deep or too large.") from None
            records += [(line, item) for item in (value if isinstance(value, list) else [value])]
        line += text.count("\n", at, end)
        at = end
    return records


def _prompt(record: object, place: str) -> Prompt:
    fields = {key.strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
    turns = [record] if isinstance(record, str) else fields.get("turns") or [fields.get("prompt")]
    if not isinstance(turns, list) or not all(isinstance(turn, str) and turn.strip() for turn in turns):
        raise PromptError(f'{place}: needs "prompt", a text, or "turns", a list of texts.')
    workload = " ".join(str(fields.get("workload") or "").lower().split())
    if workload == OVERALL:
        raise PromptError(f'{place}: "{OVERALL}" names the mean of all workloads. Choose another name.')
    return Prompt(workload or DEFAULT_WORKLOAD, tuple(turns))
