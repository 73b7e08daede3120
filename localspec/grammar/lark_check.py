"""Checks a caller's Lark grammar for what llguidance would mishandle."""

import json
import re
from collections.abc import Callable

from localspec.errors import SettingError
from localspec.grammar.constraints import MAX_DEPTH

# llguidance follows rules and brackets into each other on the native stack, which has no other guard.
MAX_RULES = 1000
MAX_BRACKETS = 2000

_WORDS = re.compile(
    r"""(?://|\#)[^\n]* | "(?:\\.|[^"\\\n])*" | /(?:\\.|[^/\\])+/ | <[^<>\s]+>
    |(?P<schema>%json\s*)
    |(?P<unsupported>\b(?:temperature|stop|max_tokens)\s*=|%llguidance\s*\{[^{}]*"no_forcing")
    |(?P<rule>:+)
    |(?P<bracket>[(\[])""",
    re.VERBOSE,
)


def checked_lark(text: str, check_schema: Callable[[str, str], str]) -> str:
    """`text`, with each `%json` schema replaced by what `check_schema` makes of it, on as many lines."""
    parts, at, counts = [], 0, {"rule": 0, "bracket": 0}
    while word := _WORDS.search(text, at):
        kept, end = word[0], word.end()
        if word.lastgroup in counts:
            counts[word.lastgroup] += 1
        elif word.lastgroup:
            line = text.count("\n", 0, word.start()) + 1
            if word.lastgroup == "unsupported":
                name = re.findall(r"\w+", word[0])[-1]
                raise SettingError("grammar", f"at line {line} uses {name}, which is not supported.")
            end = _end_of_json(text, end, line)
            try:
                expression = check_schema(text[word.end() : end], "%json")
            except SettingError as error:
                raise SettingError("grammar", f"at line {line}: {error}") from None
            kept = expression[:-1] + "\n" * text.count("\n", word.start(), end) + "}"
        parts += [text[at : word.start()], kept]
        at = end
    if counts["rule"] > MAX_RULES or counts["bracket"] > MAX_BRACKETS:
        raise SettingError(
            "grammar", f"has more than {MAX_RULES} rules or {MAX_BRACKETS} brackets. Shorten it."
        )
    return "".join(parts) + text[at:]


def _end_of_json(text: str, start: int, line: int) -> int:
    try:
        return json.JSONDecoder().raw_decode(text, start)[1]
    except json.JSONDecodeError as error:
        raise SettingError("grammar", f"at line {error.lineno} is not valid JSON: {error.msg}.") from None
    except (RecursionError, ValueError):
        problem = f"has a schema with a huge number, or more than {MAX_DEPTH} levels deep."
        raise SettingError("grammar", f"at line {line} {problem}") from None
